"""Sweeps against the plain commands: locally, and on two Ray nodes of which one is killed."""

import json
import os
import shutil
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest

from common.errors import InputError
from common.paths import ASSETS
from common.processes import start_script
from common.storage import read_arrays
from scripts import sweep

RAY = Path(sys.executable).with_name("ray")
PREPARE_EXAMPLES = ("prepare_online", "--count", 300)
TIMEOUT_S = 300


def read_example_digests(workspace, tag_pattern):
    paths = sorted(workspace.glob(f"outputs/online/imitation-{tag_pattern}.npz"))
    return [read_arrays(path, "examples", with_arrays=False)[0]["digest"] for path in paths]


@pytest.fixture(scope="module")
def expected_digests(run_script, workspace):
    for seed in (1, 2):
        run_script(*PREPARE_EXAMPLES, "--seed", seed, "--tag", f"plain-{seed}")
    digests = read_example_digests(workspace, "plain-*")
    assert len(set(digests)) == 2
    return digests


def test_sweep_matches_plain_commands_and_skips_complete_jobs(
    run_script, expected_digests, tmp_path
):
    argv = ("sweep", "--each", "seed", 1, 2, "x", "--", *PREPARE_EXAMPLES)
    options = {"status": 1, "DECISION_LAB_WORKSPACE": str(tmp_path)}
    output = run_script(*argv, **options).stdout
    assert "2 done, 0 done before, 1 failed" in output
    assert "FAILED, error: argument --seed" in output
    assert "attempt 2" in next(tmp_path.glob("outputs/sweeps/*-x-*.log")).read_text()
    assert read_example_digests(tmp_path, "*") == expected_digests

    next(tmp_path.glob("outputs/online/imitation-*.npz")).unlink()
    assert "1 done, 1 done before, 1 failed" in run_script(*argv, **options).stdout
    assert read_example_digests(tmp_path, "*") == expected_digests


@pytest.mark.parametrize("output_flags", [[], ["--out", "outputs/routes/trip.json"]])
def test_sweep_keeps_route_of_each_goal(run_script, output_flags, tmp_path):
    argv = ("sweep", "--each", "goal", "50,60", "70,80", "--", "plan_route", *output_flags)
    run_script(*argv, DECISION_LAB_WORKSPACE=str(tmp_path))
    routes = [json.loads(path.read_text()) for path in tmp_path.glob("outputs/routes/*.json")]
    assert sorted(route["cells"][-1] for route in routes) == [[50, 60], [70, 80]]


@pytest.fixture
def create_job(monkeypatch, tmp_path):
    """Return a function that creates one job in `tmp_path`, without running its --help."""
    accepted_flags = {"--seed", "--map", "--tag", "--device", "--out"}
    monkeypatch.setattr(sweep, "list_accepted_flags", lambda *_: accepted_flags)
    monkeypatch.setattr(sweep, "WORKSPACE", tmp_path)
    monkeypatch.setattr(sweep, "SWEEPS", tmp_path / "outputs/sweeps")
    monkeypatch.setattr(sweep, "ASSETS", tmp_path / "assets")
    shutil.copytree(ASSETS / "presets", tmp_path / "assets/presets")
    monkeypatch.chdir(tmp_path)
    return lambda command: sweep.create_jobs(command.split(), {"--seed": ["1"]})[0]


@pytest.mark.parametrize(
    ("command", "edited_file", "is_input"),
    [
        ("run_online --map mesh.json", "mesh.json", True),
        ("run_online --map=mesh.json", "mesh.json", True),
        ("run_online --map=mesh.json", "mesh.spawns.json", True),
        ("run_online", "outputs/online/checkpoint/map-brain-v8.pt", True),
        ("tabular", "assets/presets/tabular.json", True),
        ("train_routes", "outputs/routes/scenes/latest/train-256.npz", True),
        ("train_routes", "outputs/routes/scenes/other/train-256.npz", False),
        ("plan_route --out mesh.json", "mesh.json", False),
    ],
)
def test_job_name_changes_with_inputs_only(create_job, command, edited_file, is_input):
    Path("mesh.json").write_text("original")
    original_name = create_job(command).name
    Path(edited_file).parent.mkdir(parents=True, exist_ok=True)
    Path(edited_file).write_text("edited")
    assert (create_job(command).name != original_name) == is_input


@pytest.mark.parametrize(
    ("flags", "expected"),
    [("--device cuda", 1), ("--device=cuda", 1), ("--device=cpu", 0), ("--map cuda", 0)],
)
def test_count_gpus_reads_device_flag(create_job, flags, expected):
    assert sweep.count_gpus(create_job(f"run_online {flags}")) == expected


def test_create_jobs_rejects_unknown_flag(create_job):
    with pytest.raises(InputError, match="has no --sede"):
        create_job("run_online --sede=1")


def test_sweep_never_overwrites_named_output(create_job):
    assert "--overwrite" in create_job("plan_route").argv
    assert "--overwrite" not in create_job("plan_route --out trip.gpx").argv


def test_sweep_reports_jobs_that_replace_each_other(create_job):
    jobs = [create_job("report"), create_job("report --map a")]
    Path("table.csv").touch()
    for job in jobs:
        sweep.run_job(job, lambda _: (0, "wrote table.csv"), retry_count=0)
    with pytest.raises(InputError, match=r"both wrote table\.csv"):
        sweep.check_distinct_outputs(jobs)


def test_returned_files_replace_only_outputs_of_their_job(create_job, tmp_path):
    job = create_job("train_online_rl")
    paths = [tmp_path / f"{job.name}.pt", tmp_path / "selected-v8.pt"]
    for path in paths:
        path.write_bytes(b"local")
    conflicts = sweep.store_returned_files(job, {path.name: b"returned" for path in paths})
    assert conflicts == paths[1:]
    assert [path.read_bytes() for path in paths] == [b"returned", b"local"]


def kill_process_tree(root_process):
    with suppress(psutil.NoSuchProcess):
        for process in (*root_process.children(recursive=True), root_process):
            with suppress(psutil.NoSuchProcess):
                process.kill()


@contextmanager
def start_ray_node(directory, environment, *flags):
    directory.mkdir()
    argv = [RAY, "start", "--block", "--num-cpus=1", "--object-store-memory=100000000", *flags]
    node = psutil.Popen(argv, cwd=directory, env=os.environ | environment)
    try:
        wait_for_child(node, "raylet", node)
        yield node
    finally:
        kill_process_tree(node)


def wait_for_child(node, name, launcher):
    """Wait until a descendant of `node` has `name` in its command line, while `launcher` runs."""
    deadline = time.monotonic() + TIMEOUT_S
    while True:
        with suppress(psutil.Error):
            if any(name in " ".join(child.cmdline()) for child in node.children(recursive=True)):
                return
        assert launcher.poll() is None and time.monotonic() < deadline
        time.sleep(0.1)


def test_ray_sweep_uploads_inputs_and_survives_node_failure(expected_digests, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    # With this file Ray does not ask any cloud's metadata service where it is running.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("provider: {type: local}")
    environment = {"HOME": str(tmp_path), "RAY_USAGE_STATS_ENABLED": "0"}
    subprocess.run([RAY, "get-auth-token", "--generate"], env=os.environ | environment, check=True)
    address = f"127.0.0.2:{port}"
    head_flags = ["--head", f"--port={port}", "--include-dashboard=false"]
    head_flags.append("--node-ip-address=127.0.0.2")
    worker_flags = [f"--address={address}", "--node-ip-address=127.0.0.3"]
    shutil.copy(next(ASSETS.glob("maps/*.toml")), tmp_path / "replica.toml")
    argv = ["sweep", "--ray", address, "--each", "seed", 1, 2, "--", *PREPARE_EXAMPLES]
    argv.append("--map=replica.toml")  # relative, so a node has it only if it is uploaded
    with (
        start_ray_node(tmp_path / "head", environment, *head_flags),
        start_ray_node(tmp_path / "worker", environment, *worker_flags) as worker,
        start_script(*argv, workspace=tmp_path, environment=environment) as driver,
    ):
        try:
            wait_for_child(worker, "prepare_online.py", driver)
            kill_process_tree(worker)
            assert driver.wait(TIMEOUT_S) == 0
        finally:
            driver.kill()
    records = [json.loads(path.read_text()) for path in tmp_path.glob("outputs/sweeps/*.json")]
    assert sorted(record["attempts"] for record in records) == [1, 2]
    assert all(record["files"] for record in records)
    assert read_example_digests(tmp_path, "*") == expected_digests
