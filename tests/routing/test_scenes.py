"""Scene sampling against the published figures, frozen splits, and the PASSAGE shards."""

import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import parquet

from common.errors import InputError
from common.paths import ROOT
from common.routing.benchmark import build_graph, plan_with_scipy
from common.routing.config import SPLITS
from common.routing.problem import build_network_input, compute_route_cost
from common.routing.scenes import (
    SceneConfig,
    get_scene_path,
    load_scenes,
    sample_obstacles,
    sample_scenes,
)
from common.routing.terrain import generate_terrain, load_terrain
from scripts import prepare_routes
from scripts.prepare_routes import load_or_create_splits, read_shards

FIXTURES = Path(__file__).parent / "fixtures" / "v1"
HILLS = generate_terrain(96, seed=5)


def test_obstacle_coverage_matches_the_published_mean():
    rng = np.random.default_rng(0)
    targets = rng.uniform(0, 0.3, 200)
    masks = np.array([sample_obstacles(256, target, (9, 9), (128, 99), rng) for target in targets])
    assert (masks.mean(axis=(1, 2)) <= targets).all()
    assert masks.mean() == pytest.approx(0.13, abs=0.025)
    assert not masks[:, [9, 128], [9, 99]].any()


def test_stored_scenes_keep_their_inputs_and_optimal_routes(tmp_path):
    sampled = sample_scenes([HILLS], "test", 32, 200, SceneConfig())
    sampled.save(tmp_path / "scenes.npz")
    stored = load_scenes(tmp_path / "scenes.npz")
    assert 0.15 < np.mean([not stored[index].blocked.any() for index in range(200)]) < 0.4
    for index in range(20):
        scene = stored[index]
        assert np.array_equal(build_network_input(*scene), build_network_input(*sampled[index]))
        expected = compute_route_cost(scene, plan_with_scipy(scene, build_graph(scene)))
        actual = compute_route_cost(scene, stored.placements[index].route)
        assert actual == pytest.approx(expected, rel=1e-9)


def test_v1_scenes_open_and_equal_newly_sampled_ones(tmp_path):
    stored = load_scenes(FIXTURES / "test-16.npz")
    sampled = sample_scenes([generate_terrain(24, seed=1)], "test", 16, 3, SceneConfig())
    assert stored.record.items() >= sampled.record.items()
    for index, placement in enumerate(sampled.placements):
        actual = build_network_input(*stored[index])
        np.testing.assert_allclose(actual, build_network_input(*sampled[index]), 1e-6)
        assert np.array_equal(stored.placements[index].route, placement.route)


@pytest.mark.parametrize(
    ("starts", "minimum", "maximum"), [("published", 0.65, 0.92), ("uniform", 0, 0.02)]
)
def test_published_start_rule_favors_the_summit(starts, minimum, maximum):
    """Heights above the summit's 1,500 m are 79 % of the published range."""
    scenes = sample_scenes([HILLS], "test", 32, 100, SceneConfig(starts=starts))
    start_heights = np.array([scenes[index].heights[scenes[index].start] for index in range(100)])
    assert minimum <= (start_heights > 1_499.99).mean() <= maximum


def test_sample_scenes_rejects_a_raster_full_of_holes():
    terrain = load_terrain(np.where(np.arange(96) % 20 == 0, np.nan, HILLS.heights))
    with pytest.raises(InputError, match="missing data"):
        sample_scenes([terrain], "test", 32, 3, SceneConfig())


def test_bundled_split_tests_on_south_america_and_a_mountain(shared_directory):
    terrains, path = load_or_create_splits({None: [shared_directory / "data/terrain/dem30"]})
    assert path.is_relative_to(ROOT)
    names = {terrain.name for terrain in terrains["test"]}
    assert names == {"porto_alegre.tif", "recife.tif", "sierra_nevada.tif"}
    assert sum(map(len, terrains.values())) == 13


def test_split_is_frozen_and_counts_a_copy_once(tmp_path):
    for seed in range(5):
        np.save(tmp_path / f"{seed}.npy", generate_terrain(16, seed).heights)
    shutil.copy(tmp_path / "0.npy", tmp_path / "copy.NPY")
    terrains, _ = load_or_create_splits({"test": [tmp_path / "0.npy"], None: [tmp_path]})
    assert [len(terrains[split]) for split in SPLITS] == [2, 1, 1, 1]
    assert load_or_create_splits({None: [tmp_path]})[0]["test"][0].name == "0.npy"
    with pytest.raises(InputError, match=r"keeps 1\.npy out of test"):
        load_or_create_splits({"test": [tmp_path / "1.npy"], None: [tmp_path]})
    with pytest.raises(InputError, match="choose one"):
        load_or_create_splits({"test": [tmp_path / "0.npy"], "validation": [tmp_path / "copy.NPY"]})


def test_v1_split_is_found_and_equals_a_new_one(tmp_path, workspace, monkeypatch):
    for offset in range(4):
        np.save(tmp_path / f"{offset}.npy", np.arange(16.0).reshape(4, 4) + offset)
    _, path = load_or_create_splits({None: [tmp_path]})
    assert path == workspace / "splits/terrain-bf921f66/files.json"
    assert path.read_bytes() == (FIXTURES / "files.json").read_bytes()
    monkeypatch.delattr(prepare_routes, "assign_splits")
    assert load_or_create_splits({None: [tmp_path]})[0]["test"][0].name == "3.npy"


def build_shard_row(scene, status="ok"):
    points = [{"i": row, "j": column} for row, column in (scene.start, scene.goal)]
    channels_last = build_network_input(*scene)[0].transpose(1, 2, 0).astype("<f4").tobytes()
    metadata = {
        "markers": dict(zip(("start_point", "end_point"), points, strict=True)),
        "paths": {"astar_elevation": {"obstacles": {"status": status}}},
    }
    return {"tensor": pa.compress(channels_last, "zstd", True), "metadata": metadata}


def test_prepare_routes_reads_shards_in_the_documented_layout(run_script, tmp_path):
    scenes = sample_scenes([HILLS], "test", 64, 3, SceneConfig(obstacle_free_fraction=0))
    statuses = ("ok", "infeasible", "ok")
    rows = [build_shard_row(scenes[index], status) for index, status in enumerate(statuses)]
    (path := tmp_path / "64x64/test/data-00000.parquet").parent.mkdir(parents=True)
    parquet.write_table(pa.Table.from_pylist(rows), path)
    run_script("prepare_routes", "--shards", tmp_path, "--sides", 64, "--tag", "shards")
    stored = load_scenes(get_scene_path("shards", "test", 64))
    assert len(stored) == 2
    assert np.array_equal(build_network_input(*stored[1]), build_network_input(*scenes[2]))

    rows[0]["metadata"]["markers"]["start_point"]["i"] += 1
    parquet.write_table(pa.Table.from_pylist(rows), path)
    with pytest.raises(InputError, match="disagree"):
        read_shards([path], "test", 64, 9)
    path.write_text("{}")
    with pytest.raises(InputError, match="not a PASSAGE shard"):
        read_shards([path], "test", 64, 9)
