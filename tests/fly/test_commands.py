"""The fly's evaluation and imitation commands as users type them, at small sizes."""

import csv
import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from common.fly.connectome import load_connectome
from common.fly.evaluation import evaluate_policy, get_ranking_key, load_policy
from common.fly.plots import FrameRenderer
from common.paths import ROOT
from common.storage import read_arrays
from common.weights import Weights

FIXTURES = Path(__file__).parent / "fixtures" / "v1"
ONLINE = Path("outputs/online")


def read_output(workspace, name):
    return json.loads((workspace / ONLINE / name).read_text())


def test_run_online_default_reaches_goals_without_torch(run_script, workspace):
    result = run_script("run_online", PYTHONPROFILEIMPORTTIME="1")
    imported_modules = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    assert "numba" in imported_modules
    assert "torch" not in imported_modules
    assert "V7 on Dust2 replica with model circuit" in result.stdout
    assert "v7.npz" in result.stdout
    record = read_output(workspace, "run-latest.json")
    assert record["renderer"] == "numba"
    assert record["summary"]["successes"] >= 99
    assert len(record["episodes"]) == 100
    for episode in record["episodes"]:
        path = np.array(episode["path"])
        dx, dy, dz = (path[:, :3] - episode["goal"]).T
        is_at_goal = (np.hypot(dx, dy) <= 2) & (abs(dz) < 0.6)
        assert is_at_goal.tolist() == [False] * (len(path) - 1) + [episode["success"]]
        assert episode["duration_s"] == pytest.approx((len(path) - 1) / 10)
        assert np.hypot(*np.diff(path[:, :2], axis=0).T).max(initial=0) <= 0.45 + 1e-7
    with Image.open(workspace / ONLINE / "run-latest.gif") as gif:
        assert gif.n_frames > 10


@pytest.mark.parametrize(("version", "min_successes"), [("v6", 38), ("v7", 39), ("v8", 35)])
def test_bundled_weights_reach_new_goals_on_real_mesh(
    run_script, workspace, shared_directory, version, min_successes
):
    mesh = workspace / "renamed map.json"  # weights are found by geometry
    mesh.write_bytes((shared_directory / "data/navmesh/cs2/de_dust2.json").read_bytes() + b"\r\n")
    split = workspace / f"new-{version}.json"
    run_script("make_splits", "--map", mesh, "--seed", 77, "--count", 40, "--out", split)
    loaded = load_policy(version, mesh, shared_directory / "data/steering-circuit")
    record = evaluate_policy(loaded, split).record
    assert record["brain"]["name"] == "steering-circuit (220 cells)"
    assert record["summary"]["successes"] >= min_successes


def test_run_online_records_rates_of_selected_cells(run_script, workspace):
    cases = ("--split", "development", "--offset", 1, "--count", 2)
    cells = ("--record", "EPG", "Delta*", "--silence", "Delta7")
    stdout = run_script("run_online", *cases, *cells, "--tag", "rates").stdout
    assert "V7 (Delta7 silenced)" in stdout
    paths = [episode["path"] for episode in read_output(workspace, "run-rates.json")["episodes"]]
    _, arrays = read_arrays(workspace / ONLINE / "rates-rates.npz", "rates")
    assert arrays["cases"].tolist() == [1] * (len(paths[0]) - 1) + [2] * (len(paths[1]) - 1)
    assert arrays["times_s"][-1] == pytest.approx((len(paths[1]) - 1) / 10)
    assert set(arrays["types"]) == {"EPG", "Delta7"}
    assert not arrays["rates"][:, arrays["types"] == "Delta7"].any()
    # The population vector of EPG points along the heading at the start of each action.
    preferred_directions = np.exp(1j * load_connectome().interfaces.epg_angles)
    decoded = arrays["rates"][:, arrays["types"] == "EPG"] @ preferred_directions
    headings = np.concatenate([np.array(path)[:-1, 3] for path in paths])
    assert np.abs(np.angle(decoded * np.exp(-1j * headings))).max() < 0.2


def test_gif_names_lesion_only_on_its_frames(replica):
    run = evaluate_policy(load_policy("v7", replica), count=1, frame_episode_count=1)
    frame = run.episodes[0].frames[0]
    frames = [frame, frame._replace(silenced=("EPG",)), frame]
    renderer = FrameRenderer(replica, load_connectome().interfaces, frames, "title")
    before, during, after = (renderer.render(index).tobytes() for index in range(3))
    assert before == after != during


def test_prepare_brain_writes_tuning_curves(run_script, workspace):
    stdout = run_script("prepare_brain").stdout
    (table_path,) = (line[6:] for line in stdout.splitlines() if "tuning" in line and "csv" in line)
    with Path(table_path).open(encoding="utf-8") as file:
        rows = [row for row in csv.DictReader(file) if row["variable"] == "cue minus heading"]
    assert len(rows) == (24 + 12) * 24
    peaks_deg = {}
    for group in ("PFL3-left", "PFL3-right", "PFL2"):
        values = [(r["angle_degrees"], r["mean_rate"]) for r in rows if r["group"] == group]
        angles, rates = np.array(values, float).T
        peaks_deg[group] = np.angle(rates @ np.exp(1j * np.radians(angles)), deg=True)
    assert 30 < peaks_deg["PFL3-left"] < 120
    assert peaks_deg["PFL3-right"] == pytest.approx(-peaks_deg["PFL3-left"], abs=15)
    assert Path(table_path).with_suffix(".png").exists()


def test_develop_v6_selects_best_candidate(run_script, workspace):
    run_script("develop_v6", "--recipe", "trial", "--stages", 2)
    (path,) = (workspace / ONLINE).glob("checkpoint/dust2-replica-*-trial-v6.pt")
    weights = Weights.load(path, "sensory adapter")
    candidates = weights.record["selection"]["candidates"]
    sizes = [(c["settings"]["width"], c["lineage_updates"]) for c in candidates]
    assert sizes == [(32, 40), (32, 80), (64, 40), (64, 80)]
    # Scored again here, so that the ranking does not rest on the command's own record.
    keys = {}
    for candidate in candidates:
        loaded = load_policy("v6", checkpoint=path.with_name(candidate["file"]))
        summary = evaluate_policy(loaded, "development", count=8).record["summary"]
        keys[loaded.weights.digest] = get_ranking_key(summary)
    assert keys[weights.digest] == min(keys.values())
    assert "trial-v2.pt" in run_script("develop_v2", "--recipe", "trial").stdout


def test_train_online_keeps_replaced_weights(run_script, tmp_path):
    latest_path = tmp_path / ONLINE / "checkpoint/latest.pt"
    latest_path.parent.mkdir(parents=True)
    shutil.copy(FIXTURES / "sensory-adapter.pt", latest_path)
    arguments = ("--data", FIXTURES / "imitation.npz", "--steps", 1, "--resume", latest_path)
    run_script("train_online", *arguments, DECISION_LAB_WORKSPACE=str(tmp_path))
    (backup_path,) = latest_path.parent.glob("latest.replaced-*.pt")
    assert backup_path.read_bytes() == (FIXTURES / "sensory-adapter.pt").read_bytes()
    assert Weights.load(latest_path, "sensory adapter").record["lineage_updates"] == 6


def test_train_online_rejects_unwritable_output_before_training(run_script, tmp_path):
    (tmp_path / ONLINE).mkdir(parents=True)
    (tmp_path / ONLINE / "checkpoint").touch()
    arguments = ("--data", FIXTURES / "imitation.npz", "--steps", 10**9)
    result = run_script("train_online", *arguments, status=2, DECISION_LAB_WORKSPACE=str(tmp_path))
    assert "cannot write" in result.stderr


def test_evaluate_online_extends_evidence_and_pairs_rows(run_script, workspace):
    rows = ("--only", "V1", "V7", "V7 anatomical")
    also = ("--also", "v2", "untrained", FIXTURES / "visual-adapter.pt")
    common_flags = ("--split", "development", "--extend")
    flags = (*common_flags, FIXTURES / "evidence.json", "--count", 8, "--fresh", 4)
    run_script("evaluate_online", *rows, *also, *flags)
    flags = (*common_flags, ONLINE / "evidence-latest.json", "--count", 4)
    run_script("evaluate_online", "--only", "v7 anatomical shuffled 1", *flags)

    evidence = read_output(workspace, "evidence-latest.json")
    rows = evidence["rows"]
    successes = {name: row["summary"]["successes"] for name, row in rows.items()}
    assert list(rows)[:4] == ["V1", "V2 untrained", "V7", "V7 silenced"]
    assert rows["V1"]["paired"]["success"]["mean"] == (successes["V1"] - successes["V7"]) / 8
    assert rows["V7 silenced"]["failures"] == [0, 1]
    assert rows["V7 silenced"]["provenance"]["command"][-2:] == ["--tag", "old"]
    assert rows["V7"]["fresh"]["summary"]["cases"] == 4
    assert evidence["training"]["V2 untrained"]["lineage_updates"] == 5
    # Without a motor network, only the unshuffled wiring steers.
    shuffled = rows["V7 anatomical shuffled 1"]
    assert (successes["V7 anatomical"], successes["V7 anatomical shuffled 1"]) == (8, 0)
    assert shuffled["paired"]["against"] == "V7 anatomical"
    assert "correlates" in shuffled["brain_checks"]["failure"]
    table = (workspace / ONLINE / "evidence-latest.md").read_text(encoding="utf-8")
    assert "first 4 cases only" in table
    assert "never moves" in table


def test_bad_input_gets_one_line_and_changes_no_file(run_script, shared_directory, tmp_path):
    nuke = shared_directory / "data/navmesh/csgo-v16/de_nuke.nav"
    truncated_path = tmp_path / "truncated.nav"
    truncated_path.write_bytes(nuke.read_bytes()[:9000])
    (replica_weights,) = ROOT.glob("assets/weights/dust2-replica-*/v7.npz")
    (split_path,) = ROOT.glob("splits/dust2-replica-*/development.json")
    split = json.loads(split_path.read_text())
    split["cases"][3]["goal"] = [400, 0, 0]
    off_mesh_path = tmp_path / "off.json"
    off_mesh_path.write_text(json.dumps(split))
    (tmp_path / ONLINE).mkdir(parents=True)
    (tmp_path / ONLINE / "run-taken.json").write_text("existing")

    def get_modification_times():
        files = (path for path in tmp_path.rglob("*") if path.is_file())
        return {path: path.stat().st_mtime_ns for path in files}

    expected_times = get_modification_times()
    for arguments, message in (
        (("run_online", "--map", truncated_path), "truncated"),
        (("run_online", "--split", off_mesh_path), "off the mesh"),
        (
            ("run_online", "--map", nuke, "--checkpoint", replica_weights),
            "trained on Dust2 replica",
        ),
        (("run_online", "--map", nuke), "python scripts/develop_v7.py --map"),
        (("run_online", "--transfer"), "--checkpoint"),
        (("run_online", "--silence", "Delta8"), "Delta7"),
        (("run_online", "--record", "PFL4"), "PFL3"),
        (("run_online", "--split", "held-out", "--collect"), "rl-training"),
        (("run_online", "--tag", "../out"), "not a tag"),
        (("run_online", "--tag", "taken"), "--overwrite"),
        (("evaluate_online", "--extend", FIXTURES / "evidence.json"), "--split development"),
    ):
        result = run_script(*arguments, status=2, DECISION_LAB_WORKSPACE=str(tmp_path))
        assert message in result.stderr
    assert get_modification_times() == expected_times


def test_copied_project_uses_its_own_code_and_outputs(tmp_path, monkeypatch):
    copy = tmp_path / "my copy"
    for directory in ("scripts", "common", "assets/maps"):
        shutil.copytree(ROOT / directory, copy / directory)
    shutil.copy(ROOT / "pyproject.toml", copy)
    monkeypatch.delenv("DECISION_LAB_WORKSPACE")
    subprocess.run([sys.executable, copy / "scripts/make_splits.py"], cwd=tmp_path, check=True)
    assert len(list(copy.glob("splits/*/*.json"))) == 3


def test_docs_agree_with_bundled_evidence(run_script):
    assert run_script("report_online", "--check").stdout.count("agrees") == 2
