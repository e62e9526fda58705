"""Interruptions, a full disk, concurrent commands, corrupt meshes, and files saved on Windows."""

import random
import subprocess
import sys
import time

import numpy as np
import psutil
import pytest

from common.fly.navmesh import load_map
from common.paths import ROOT
from common.processes import start_script
from common.weights import Weights

requires_linux = pytest.mark.skipif(sys.platform != "linux", reason="it sets resource limits")

FUZZ_PROGRAM = r"""
import pathlib, random, resource, sys, psutil
from common.errors import InputError
from common.fly.navmesh import load_map

original = pathlib.Path(sys.argv[1]).read_bytes()
path = pathlib.Path(sys.argv[2])
resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 2**30,) * 2)
rng = random.Random(0)
rejected_count = 0
for _ in range(150):
    data = bytearray(original)
    for _ in range(rng.randint(1, 4)):
        offset = int(len(data) ** rng.random())  # most counts are near the start
        replacements = [b"\xff" * 4, b"\xff\xff\xff\x7f", rng.randbytes(4), b""]
        data[offset : offset + 4] = rng.choice(replacements)
    path.write_bytes(data)
    try:
        load_map(path)
    except InputError:
        rejected_count += 1
assert 30 < rejected_count < 150, rejected_count
"""


def read_modification_times(workspace):
    paths = workspace.glob("outputs/online/**/*trial*")
    return {path: path.stat().st_mtime_ns for path in paths if ".partial-" not in str(path)}


def list_rewritten_files(modification_times):
    return [path.name for path, ns in modification_times.items() if path.stat().st_mtime_ns != ns]


def load_trial_weights(workspace):
    (path,) = workspace.glob("outputs/online/checkpoint/de-vertigo-*-trial-v7.pt")
    return Weights.load(path, "sensory adapter")


def test_develop_v7_resumes_after_kills_to_same_weights(
    run_script, workspace, shared_directory, share_brains, tmp_path
):
    mesh_path = shared_directory / "data/navmesh/csgo-v16/de_vertigo.nav"
    argv = ("develop_v7", "--map", mesh_path, "--recipe", "trial")
    run_script(*argv)
    selection = load_trial_weights(workspace).record["selection"]
    scores = {entry["file"]: entry["development"] for entry in selection["candidates"]}
    best = max(scores.values(), key=lambda score: (score["successes"], -score["capped_mean_s"]))
    assert len(scores) == 4 and scores[selection["selected"]] == best
    assert selection["split"]["name"] == "development"

    modification_times = read_modification_times(workspace)
    run_script(*argv)
    assert all(name.endswith("-v7.pt") for name in list_rewritten_files(modification_times))

    share_brains(tmp_path)
    rng = random.Random(0)
    modification_times = {}
    for starts_second_command in (True, False):
        with start_script(*argv, workspace=tmp_path) as process:
            target_count = len(modification_times) + rng.randint(2, 4)
            while process.poll() is None and len(modification_times) < target_count:
                time.sleep(0.05 * rng.random())
                modification_times = read_modification_times(tmp_path) | modification_times
            psutil.Process(process.pid).suspend()
            try:
                if starts_second_command:
                    result = run_script(*argv, status=2, DECISION_LAB_WORKSPACE=str(tmp_path))
                    assert "another command" in result.stderr
            finally:
                process.kill()
    run_script(*argv, DECISION_LAB_WORKSPACE=str(tmp_path))
    assert load_trial_weights(tmp_path).digest == load_trial_weights(workspace).digest
    # Only a snapshot from the middle of an interrupted training run may be written again.
    assert all(name.endswith("-10.pt") for name in list_rewritten_files(modification_times))


@requires_linux
def test_full_disk_keeps_earlier_result(run_script, tmp_path):
    import resource

    def read_tree():
        return {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")}

    run_script("prepare_online", "--count", 100, DECISION_LAB_WORKSPACE=str(tmp_path))
    expected_tree = read_tree()
    argv = ("prepare_online", "--count", 5_000)
    with start_script(*argv, workspace=tmp_path, stderr=subprocess.PIPE) as process:
        resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (1_000_000, 1_000_000))
        error_message = process.stderr.read()
    assert process.returncode == 2 and "Traceback" not in error_message
    assert read_tree() == expected_tree


@requires_linux
@pytest.mark.parametrize("name", ["csgo-v16/de_vertigo.nav", "fixtures/lobby_mapveto.nav"])
def test_load_map_survives_corrupt_mesh_within_one_gigabyte(name, shared_directory, tmp_path):
    paths = [shared_directory / "data/navmesh" / name, tmp_path / "fuzz.nav"]
    subprocess.run([sys.executable, "-c", FUZZ_PROGRAM, *paths], cwd=ROOT, check=True)


def test_load_map_ignores_bom_crlf_and_suffix_case(shared_directory, dust2, tmp_path):
    for stem in ("de_dust2", "de_dust2.spawns"):
        text = (shared_directory / f"data/navmesh/cs2/{stem}.json").read_text(encoding="utf-8")
        (tmp_path / f"{stem}.JSON").write_text(text, encoding="utf-8-sig", newline="\r\n")
    mesh = load_map(tmp_path / "de_dust2.JSON")
    assert mesh.digest == dust2.digest
    np.testing.assert_array_equal(mesh.spawns["T"], dust2.spawns["T"])
