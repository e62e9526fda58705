"""start-lab.ps1 under PowerShell 7, in a copy of the project whose path has spaces."""

import os
import shutil
import signal
import subprocess
import sysconfig
from urllib.request import urlopen

import pytest

from common.paths import ROOT
from tests.fly.lab_fixtures import read_announced_url

pytestmark = [
    pytest.mark.skipif(not shutil.which("pwsh"), reason="pwsh (PowerShell 7) is not on PATH"),
    pytest.mark.skipif(os.name == "nt", reason="its fake programs are shell scripts"),
]
POWERSHELL = ["pwsh", "-NoProfile", "-NonInteractive"]


def write_program(path, script):
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(0o755)


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    directory = tmp_path_factory.mktemp("copy") / "my [first] decision lab"
    for name in ("common", "scripts", "assets"):
        shutil.copytree(ROOT / name, directory / name)
    for name in ("start-lab.ps1", ".python-version"):
        shutil.copy(ROOT / name, directory)
    # The real setup runs, but has nothing to download: the packages come from PYTHONPATH.
    (directory / "requirements-base.txt").write_text("numpy\n")
    return directory


@pytest.fixture
def start_lab(checkout, tmp_path):
    write_program(tmp_path / "browser", 'echo "opened $1"')
    environment = {
        "PYTHONPATH": sysconfig.get_path("purelib"),
        "BROWSER": str(tmp_path / "browser"),
        "POWERSHELL_TELEMETRY_OPTOUT": "1",
    }
    return lambda *options: subprocess.Popen(
        [*POWERSHELL, "-File", checkout / "start-lab.ps1", *options],
        cwd=tmp_path,
        env=os.environ | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    )


def test_start_lab_installs_base_and_opens_browser(start_lab, checkout):
    with start_lab("--port", "0") as process:
        try:
            url = read_announced_url(process)
            assert process.stdout.readline() == f"opened {url}\n"
            with urlopen(url) as response:
                assert b"Dust2 replica" in response.read()
        finally:
            os.killpg(process.pid, signal.SIGINT)
    assert (checkout / ".venv/installed-base.txt").exists()


def test_start_lab_forwards_error_and_exit_status(start_lab):
    with start_lab("--port", "many") as process:
        assert "error: argument --port" in process.stdout.read()
    assert process.returncode == 2


@pytest.mark.parametrize("launcher", ["python-gpu.exe", ".venv/Scripts/python-gpu.exe"])
def test_start_lab_prefers_gpu_launcher_and_preserves_arguments(start_lab, checkout, launcher):
    (checkout / ".venv").mkdir(exist_ok=True)
    write_program(checkout / launcher, 'printf "%s\\n" "$@"')
    with start_lab("--map", "my maps/de dust2.nav", "--no-open") as process:
        argv = process.stdout.read().splitlines()[-5:]
    (checkout / launcher).unlink()
    script = str(checkout / "scripts/serve_lab.py")
    assert argv == [script, "--open", "--map", "my maps/de dust2.nav", "--no-open"]


def test_start_lab_avoids_powershell_7_syntax():
    path = ROOT / "start-lab.ps1"
    program = (
        "$tokens = $null; $null = [Management.Automation.Language.Parser]::ParseInput("
        "[Console]::In.ReadToEnd(), [ref] $tokens, [ref] $null); $tokens.Kind"
    )
    text = path.read_text(encoding="ascii")  # 5.1 does not assume UTF-8
    token_kinds = subprocess.check_output([*POWERSHELL, "-Command", program], input=text, text=True)
    assert "Function" in token_kinds.split()
    newer_kinds = {"AndAnd", "OrOr", "Clean"}
    assert not [
        kind for kind in token_kinds.split() if kind in newer_kinds or kind.startswith("Question")
    ]
    assert "$Is" not in text  # $IsWindows and similar variables
