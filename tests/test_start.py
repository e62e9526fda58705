"""start.py and the dependency groups, with tiny fake wheels in place of the packages."""

import os
import re
import shutil
import subprocess
import sys
import zipfile
from importlib.metadata import packages_distributions
from pathlib import Path

import filelock
import pytest

from common.dependencies import OPTIONAL_MODULES
from common.paths import ROOT
from scripts.start import STUDY_GROUPS, get_package_name, read_requirements

EXAMPLE_SCRIPT = """
import multiprocessing
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from common import cli

import minigrid

def main():
    lock = multiprocessing.get_context("spawn").RLock()  # as tqdm creates
    if "--train" in sys.argv:
        import torch
    print("finished", *sys.argv[1:])

cli.run_main(main)
"""


def write_wheel(directory, name):
    files = {
        f"{name}.py": "",
        f"{name}-1.dist-info/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: 1\n",
        f"{name}-1.dist-info/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n",
        f"{name}-1.dist-info/RECORD": f"{name}.py,,\n",
    }
    with zipfile.ZipFile(directory / f"{name}-1-py3-none-any.whl", "w") as wheel:
        for filename, text in files.items():
            wheel.writestr(filename, text)


@pytest.fixture
def checkout(tmp_path):
    checkout = tmp_path / "my copy"
    (checkout / "scripts").mkdir(parents=True)
    (checkout / "common").mkdir()
    for path in (ROOT / "common").glob("*.py"):
        shutil.copy(path, checkout / "common")
    shutil.copy(ROOT / "scripts/start.py", checkout / "scripts")
    shutil.copy(ROOT / ".python-version", checkout)
    (checkout / "scripts/example.py").write_text(EXAMPLE_SCRIPT)
    packages = {"base": "tqdm", "simulations": "minigrid", "training": "torch", "routes": "affine"}
    for group, name in packages.items():
        (checkout / f"requirements-{group}.txt").write_text(f"# a comment\n{name}>=1\n")
        write_wheel(tmp_path, name)
    return checkout


def test_start_installs_each_group_when_first_needed(checkout, tmp_path):
    shutil.copytree(Path(filelock.__file__).parent, tmp_path / "modules/filelock")
    environment = os.environ | {
        "PIP_NO_INDEX": "1",
        "PIP_FIND_LINKS": tmp_path.as_uri(),
        "PYTHONPATH": str(tmp_path / "modules"),
    }

    def run_python(interpreter, *arguments):
        argv = [interpreter, *arguments]
        return subprocess.run(argv, cwd=checkout, env=environment, capture_output=True, text=True)

    def list_installed_packages():
        return {path.name for path in checkout.glob(".venv/**/site-packages/*.py")}

    assert run_python(sys.executable, "scripts/start.py", "example").stdout == "finished\n"
    assert list_installed_packages() == {"tqdm.py", "minigrid.py"}

    venv_python = checkout / ".venv" / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
    result = run_python(venv_python, "scripts/example.py", "--train")
    assert result.returncode == 2
    assert result.stderr == (
        "error: torch is not installed; run: python scripts/start.py setup training\n"
    )

    arguments = ["scripts/start.py", "example", "--train", "a b"]
    result = run_python(sys.executable, *arguments)
    assert result.stdout == "finished --train a b\n" and "leaked" not in result.stderr
    assert list_installed_packages() == {"tqdm.py", "minigrid.py", "torch.py"}
    assert run_python(sys.executable, *arguments).stderr == ""  # pip does not run again


@pytest.mark.skipif(os.name == "nt", reason="its fake interpreter is a shell script")
def test_start_finds_required_python_on_path(checkout, tmp_path):
    (checkout / ".python-version").write_text("3.99\n")
    argv = [sys.executable, checkout / "scripts/start.py", "setup"]
    options = {"env": {"PATH": str(tmp_path)}, "capture_output": True, "text": True}
    assert "need Python 3.99" in subprocess.run(argv, **options).stderr
    interpreter = tmp_path / "python3.99"
    interpreter.write_text('#!/bin/sh\n[ "$1" = -c ] || ! echo "$@"\n')
    interpreter.chmod(0o755)
    assert subprocess.run(argv, **options).stdout == f"-m venv {checkout / '.venv'}\n"


def test_requirements_list_each_package_once():
    groups = [path.stem.partition("-")[2] for path in ROOT.glob("requirements-*.txt")]
    names = [get_package_name(line) for group in groups for line in read_requirements(group)]
    assert len(names) == len(set(names))
    included_groups = re.findall(r"-r requirements-(\w+)", (ROOT / "requirements.txt").read_text())
    assert included_groups == ["base", *STUDY_GROUPS]


@pytest.mark.parametrize("group", STUDY_GROUPS)
def test_optional_modules_match_requirements(group):
    distributions = packages_distributions()
    names = {
        get_package_name(name)
        for module in OPTIONAL_MODULES[group]
        for name in distributions[module]
    }
    assert names >= set(map(get_package_name, read_requirements(group)))
