import json

import numpy as np
import pytest

from common.fly.environment import compute_bearing, wrap_angles
from common.fly.map_formats import UNIT_M
from common.fly.navmesh import load_map, snap_to_floor
from common.fly.pathfinding import compute_shortest_path_lengths
from tests.fly import rooms


@pytest.mark.parametrize(
    ("name", "link_count", "reachable_count", "digest"),
    [
        ("cs2/de_dust2.json", 5158, 1898, "cb14c4e8"),
        ("cs2/de_mirage.nav", 5544, 2098, "452783ba"),
        ("csgo-v16/de_dust2.nav", 4310, 1036, "e6489e11"),
    ],
)
def test_load_map_excludes_jumps_and_keeps_digest(
    shared_directory, name, link_count, reachable_count, digest
):
    mesh = load_map(shared_directory / "data" / "navmesh" / name)
    links = set(zip(mesh.portal_areas, mesh.floors.portal_targets, strict=True))
    assert (len(links), mesh.reachable.sum()) == (link_count, reachable_count)
    assert mesh.digest.startswith(digest)


def test_dust2_matches_known_size_landmarks_and_spawns(dust2):
    assert dust2.reachable_size == pytest.approx(4621, abs=1)
    assert [len(dust2.spawns[team]) for team in ("T", "CT")] == [15, 5]
    landmarks = np.array([[-750, -791, 124.5], [352, 2392, -116.0], [352, 2392, 99.3]]) * UNIT_M
    points = dust2.locate(landmarks, "landmark")
    assert (points.areas + 1).tolist() == [372, 1450, 1292]
    np.testing.assert_allclose(points.xyz, landmarks, atol=0.1 * UNIT_M)


def test_digest_depends_only_on_geometry(shared_directory, tmp_path):
    directory = shared_directory / "data" / "navmesh" / "cs2"
    binary_digest = load_map(directory / "de_mirage.nav").digest
    document = json.loads((directory / "de_mirage.json").read_text())
    document["areas"] = dict(reversed(document["areas"].items()))
    path = tmp_path / "My Map.JSON"
    path.write_text(json.dumps(document, indent=1), encoding="utf-8-sig", newline="\r\n")
    assert load_map(path).digest == binary_digest
    next(iter(document["areas"].values()))["corners"][0]["z"] += 1
    path.write_text(json.dumps(document))
    assert load_map(path).digest != binary_digest


def test_replica_is_connected_and_has_stacked_floors(replica):
    assert replica.digest.startswith("a0671a32")
    assert replica.reachable.all()
    assert set(replica.spawns) == {"T", "CT"}
    xyz = replica.sample_points(np.random.default_rng(0), 2000).xyz
    top_floors = snap_to_floor(replica.floors, xyz + np.array([0, 0, 10]), 1e-6)
    assert (top_floors.xyz[:, 2] - xyz[:, 2] > 2).any()


@pytest.mark.parametrize(
    ("spawns", "expected_reachable"),
    [
        ({"T": [], "CT": []}, [False, False, True]),
        ({"T": [(50, 50)], "CT": [(150, 50)]}, [True, True, False]),
        ({"T": [], "CT": [(150, 50)]}, [True, True, False]),
        ({"T": [(50, 50)], "CT": [(900, 50)]}, [True, True, False]),
        ({"T": [(50, 50), (900, 50)]}, [False, False, True]),
    ],
)
def test_main_component_holds_spawns(tmp_path, spawns, expected_reachable):
    yard = [(0, 0, 100, 100), (100, 0, 200, 100)]
    path = rooms.write_json_mesh(tmp_path / "map.json", *yard, (500, 0, 1500, 1000))
    rooms.write_spawns(path, **spawns)
    assert load_map(path).reachable.tolist() == expected_reachable


def test_describe_floor_reports_unreachable_floor_and_ignored_spawns(tmp_path):
    path = rooms.write_json_mesh(tmp_path / "map.json", (0, 0, 3000, 1000), (4000, 0, 5000, 1000))
    rooms.write_spawns(path, T=[(50, 50), (4500, 50)])
    assert load_map(path).describe_floor() == (
        "map: 1,935 m2 of reachable floor; 645 m2 (25.0 %) is unreachable; "
        "1 of 2 spawns are off it and ignored"
    )


@pytest.mark.parametrize("gap_units", [2, 10])
def test_small_gaps_are_walkable_at_low_speed(gap_units):
    gap = gap_units * UNIT_M
    # The path crosses the gap exactly between the two eastern rooms.
    mesh = rooms.build_rooms((0, 0, 4, 4, 0), (4 + gap, 0, 8, 2, 0.1), (4 + gap, 2, 8, 4, 0.1))
    state = rooms.create_case(mesh, (3.1, 1.05, 0), 0, (6, 3.8, 0.1))
    assert mesh.reachable.all()
    assert compute_shortest_path_lengths(mesh, state) == pytest.approx([np.hypot(2.9, 2.75)])
    state.headings = wrap_angles(compute_bearing(state.positions.xyz, state.goals.xyz))
    for _ in range(80):
        assert not state.move(mesh.floors, np.zeros(1), np.full(1, 0.5))[0]
    assert state.positions.xyz == pytest.approx(state.goals.xyz, abs=0.01)


@pytest.mark.parametrize("other_room", [(4.4, 0, 6, 4, 0), (4.1, 0, 6, 4, 1)], ids=["far", "high"])
def test_jumps_across_gaps_are_not_walkable(other_room):
    assert rooms.build_rooms((0, 0, 4, 4, 0), other_room).reachable.tolist() == [True, False]
