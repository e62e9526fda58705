import json
from pathlib import Path

import numpy as np
import pytest
from scipy.stats import kstest

from common.errors import InputError
from common.fly.navmesh import REPLICA_PATH, load_map
from common.fly.splits import (
    STANDARD_SPLITS,
    ensure_split_file,
    load_extended_split,
    load_split,
    sample_cases,
    write_split,
)
from tests.fly import rooms

V1_FIXTURES = Path(__file__).parent / "fixtures" / "v1"


def measure_spawn_distances(mesh, cases):
    return np.linalg.norm(cases.positions.xyz[:, None] - mesh.spawns["T"], axis=2).min(axis=1)


def test_sample_cases_starts_half_near_t_spawn(dust2):
    is_near = measure_spawn_distances(dust2, sample_cases(dust2, 1, 400)) <= 6
    assert is_near[::2].all()
    assert is_near[1::2].mean() < 0.15


def test_sample_cases_is_uniform_over_main_component():
    mesh = rooms.build_rooms((0, 0, 1, 5, 0), (1, 0, 10, 5, 0), (20, 0, 22, 5, 0))
    cases = sample_cases(mesh, 2, 3000)
    for points in (cases.positions, cases.goals):
        assert kstest(points.xyz[:, 0], "uniform", (0, 10)).pvalue > 0.01
    assert kstest(cases.headings, "uniform", (-np.pi, 2 * np.pi)).pvalue > 0.01


@pytest.mark.parametrize("name", STANDARD_SPLITS)
def test_bundled_splits_match_their_seeds(replica, dust2, name):
    for mesh in (replica, dust2):
        actual = load_split(mesh, name).cases
        expected = sample_cases(mesh, *STANDARD_SPLITS[name])
        np.testing.assert_allclose(actual.positions.xyz, expected.positions.xyz, atol=1e-4)
        np.testing.assert_allclose(actual.goals.xyz, expected.goals.xyz, atol=1e-4)


def test_extended_splits_exclude_held_out_goals(replica):
    held_out_goals = load_split(replica, "held-out").cases.goals.xyz
    for name in ("development", "rl-training"):
        goals = load_extended_split(replica, name, 2000).cases.goals.xyz
        assert np.linalg.norm(goals[:, None] - held_out_goals, axis=2).min() > 1e-3


def test_load_split_ignores_windows_encodings(replica, tmp_path):
    path = tmp_path / "cases.JSON"
    write_split(path, replica, 3, 5)
    expected = load_split(replica, path).fingerprint
    for encoding in ("utf-8-sig", "utf-16"):
        document = json.loads(path.read_bytes())
        path.write_text(json.dumps(document, indent=4), encoding=encoding, newline="\r\n")
        assert load_split(replica, str(path)).fingerprint == expected


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ({"goal": [500, 0, 0]}, r"the goal \(500.00, 0.00, 0.00\) is off the mesh"),
        ({"start": [1, 2]}, r"case 1 is .*\[1, 2\]"),
        ({"heading": "north"}, "case 1 is .*north"),
        ({"heading": float("nan")}, "case 1 is .*nan"),
    ],
)
def test_load_split_names_invalid_case(replica, tmp_path, override, message):
    path = tmp_path / "cases.json"
    write_split(path, replica, 3, 2)
    document = json.loads(path.read_text())
    document["cases"][1] |= override
    path.write_text(json.dumps(document))
    with pytest.raises(InputError, match=message):
        load_split(replica, path)


@pytest.mark.parametrize(
    ("mesh_path", "split_name"),
    [(None, "split-replica.json"), (V1_FIXTURES / "gapped-mesh.json", "split-gapped-mesh.json")],
    ids=["replica", "gapped"],
)
def test_load_split_opens_v1_file(mesh_path, split_name):
    stored_cases = json.loads((V1_FIXTURES / split_name).read_text())["cases"]
    cases = load_split(load_map(mesh_path), V1_FIXTURES / split_name).cases
    assert cases.positions.xyz.round(5).tolist() == [case["start"] for case in stored_cases]
    assert cases.headings.tolist() == [case["heading"] for case in stored_cases]
    assert cases.goals.xyz.round(5).tolist() == [case["goal"] for case in stored_cases]


@pytest.mark.parametrize(
    ("length", "old_spawns", "new_spawns"),
    [
        (3001, [], [(100, 100)]),
        (3002, [(100, 100)], [(2900, 100)]),
        (3003, [(100, 100)], [(100, 100), (2900, 100)]),
    ],
    ids=["new", "moved", "added"],
)
def test_standard_split_rejects_changed_spawns(tmp_path, length, old_spawns, new_spawns):
    path = rooms.write_json_mesh(tmp_path / "hall.json", (0, 0, length, 200))
    rooms.write_spawns(path, T=old_spawns)
    frozen_path = ensure_split_file(load_map(path), "development")
    frozen_bytes = frozen_path.read_bytes()

    rooms.write_spawns(path, T=new_spawns)
    mesh = load_map(path)
    with pytest.raises(InputError, match=r"other T spawns.*--new-spawns"):
        load_split(mesh, "development")
    ensure_split_file(mesh, "development", allow_new_spawns=True)
    assert measure_spawn_distances(mesh, load_split(mesh, "development").cases)[::2].max() <= 6

    rooms.write_spawns(path, T=old_spawns)
    assert ensure_split_file(load_map(path), "development") == frozen_path
    assert frozen_path.read_bytes() == frozen_bytes


def test_bundled_split_is_found_for_map_without_spawns(replica, tmp_path):
    path = tmp_path / "copy.toml"
    path.write_text(REPLICA_PATH.read_text("utf-8").split("[spawns]")[0], "utf-8")
    assert ensure_split_file(load_map(path), "held-out") == ensure_split_file(replica, "held-out")


def test_make_splits_writes_extra_split_once(run_script, tmp_path):
    path = rooms.write_json_mesh(tmp_path / "hall.json", (0, 0, 900, 200), (0, 400, 100, 600))
    flags = ("--map", path, "--seed", 1, "--count", 20, "--out", tmp_path / "extra.json")
    assert "(10.0 %) is unreachable" in run_script("make_splits", *flags).stdout
    assert len(load_split(load_map(path), tmp_path / "extra.json").cases) == 20
    assert "never rewritten" in run_script("make_splits", *flags, status=2).stderr
