import re
import struct

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from common.errors import InputError
from common.fly.map_formats import NAV_MAGIC, UNIT_M, read_map
from common.fly.navmesh import REPLICA_PATH, load_map
from tests.fly.rooms import write_json_mesh

SQUARE_M2 = (100 * UNIT_M) ** 2
LANDMARK_TABLE = struct.pack("<HH5sB", 1, 5, b"Yard", 1)
ROOM = "x = [0, 10], y = [0, 10], z = 0"


@pytest.fixture(scope="module")
def mesh_directory(shared_directory):
    return shared_directory / "data" / "navmesh"


@pytest.mark.parametrize(
    ("name", "area_count", "link_count"),
    [
        ("cs2/de_dust2.json", 2248, 6285),
        ("cs2/de_mirage.nav", 2519, 6349),
        ("csgo-v16/de_cbble.nav", 1180, 4576),
        ("csgo-v16/de_dust2.nav", 1120, 4552),
        ("csgo-v16/de_inferno.nav", 990, 3461),
        ("csgo-v16/de_mirage.nav", 900, 3321),
        ("csgo-v16/de_nuke.nav", 1205, 4283),
        ("csgo-v16/de_vertigo.nav", 827, 3019),
        ("fixtures/lobby_mapveto.nav", 4, 4),
    ],
)
def test_read_map_matches_known_counts(mesh_directory, name, area_count, link_count):
    areas, _ = read_map(mesh_directory / name)
    assert (len(areas), sum(len(area.links) for area in areas)) == (area_count, link_count)


def test_read_map_keeps_only_first_hull(mesh_directory):
    assert len(read_map(mesh_directory / "fixtures/workshop_example_tilemesh.nav")[0]) == 136


@pytest.mark.parametrize(
    ("sub_version", "game_data"),
    [(0, b""), (1, b"\x01" + bytes(14)), (2, struct.pack("<I", 0x21))],
)
def test_read_map_parses_source1_sub_versions(tmp_path, sub_version, game_data):
    data = struct.pack("<4IB", NAV_MAGIC, 16, sub_version, 0, 1) + LANDMARK_TABLE
    data += struct.pack("<I", 2)
    for area_id, west in ((1, 0), (2, 100)):
        data += struct.pack("<2I8f", area_id, 0, west, 0, 5, west + 100, 100, 5, 5, 5)
        data += struct.pack("<5I", 1, 3 - area_id, 0, 0, 0)  # links
        data += struct.pack("<BIH", 0, 0, 1) + bytes(8 + 24 + 8) + game_data
    path = tmp_path / "yard.nav"
    path.write_bytes(data + bytes(4))
    mesh = load_map(path)
    assert mesh.reachable_size == pytest.approx(2 * SQUARE_M2)
    assert list(mesh.landmarks) == ["Yard"]


def append_kv3_block(data, blob_count=0):
    header = bytearray(b"\x043VK".ljust(72, b"\0"))
    struct.pack_into("<3i", header, 48, 11, 0, blob_count)
    return data + bytes(-len(data) % 8) + header + bytes(11)


@pytest.mark.parametrize("has_optional_sections", [False, True])
@pytest.mark.parametrize("version", range(30, 37))
def test_read_map_parses_source2_versions(tmp_path, version, has_optional_sections):
    corners = struct.pack("<I12f", 4, 0, 0, 5, 100, 0, 5, 100, 100, 5, 0, 100, 5)
    landmarks, gravity, movable_meshes, hiding_spots = (bytes(3), bytes(4), bytes(4), bytes(1))
    if has_optional_sections:
        landmarks = LANDMARK_TABLE
        gravity = struct.pack("<2I", 1, 4) + 4 * struct.pack("<3f", 0, 0, -1)
        movable_meshes = struct.pack("<I", 1) + b"lift\0" + b"\xff" * 48
        hiding_spots = b"\x02" + b"\xff" * 34

    data = struct.pack("<3IB", NAV_MAGIC, version, 0, 1) + landmarks
    if version >= 36:
        data = append_kv3_block(data)
    if version >= 31:
        data += corners + struct.pack("<IB4I", 1, 4, 0, 1, 2, 3)
    if version >= 35:
        data += b"\xff" * 4 + gravity + movable_meshes
    elif version >= 32:
        data += gravity
    if version >= 36:
        data = append_kv3_block(data)
    data += struct.pack("<I", 2)
    for area_id in (7, 8):  # the second area checks that the first was read to its end
        data += struct.pack("<IQB", area_id, 0, 0) + (corners if version == 30 else bytes(4))
        data += bytes(4 + 4 * 4) + hiding_spots + bytes(4 + 2 * 4)
    path = tmp_path / "square.nav"
    path.write_bytes(data)
    assert [area.id for area in read_map(path)[0]] == [7, 8]
    assert load_map(path).area_sizes == pytest.approx([SQUARE_M2, SQUARE_M2])


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (struct.pack("<3I", NAV_MAGIC, 37, 0), "version 37 is not supported"),
        (struct.pack("<3I", NAV_MAGIC, 16, 3), "sub-version 3 is not supported"),
        (append_kv3_block(struct.pack("<4I", NAV_MAGIC, 36, 0, 1), 1), "KV3 block is not"),
        (b"PK\x03\x04 an archive", "not a Valve navigation mesh"),
    ],
    ids=["version", "sub-version", "kv3", "magic"],
)
def test_load_map_names_unsupported_binary(tmp_path, data, message):
    (tmp_path / "new.nav").write_bytes(data)
    with pytest.raises(InputError, match=f"new.nav: .*{message}"):
        load_map(tmp_path / "new.nav")


@given(
    name=st.sampled_from(["cs2/de_mirage.nav", "csgo-v16/de_nuke.nav"]),
    fraction=st.floats(0, 0.5),
)
def test_load_map_rejects_truncated_mesh(mesh_directory, tmp_path_factory, name, fraction):
    data = (mesh_directory / name).read_bytes()
    path = tmp_path_factory.getbasetemp() / "truncated.nav"
    path.write_bytes(data[: int(fraction * len(data))])
    with pytest.raises(InputError, match="truncated"):
        load_map(path)


def test_toml_map_with_bom_and_crlf_equals_replica(replica, tmp_path):
    path = tmp_path / "My Map.TOML"
    path.write_text(REPLICA_PATH.read_text("utf-8"), encoding="utf-8-sig", newline="\r\n")
    assert load_map(str(path)).content_digest == replica.content_digest


def test_toml_map_subtracts_overlapping_crates(tmp_path):
    path = tmp_path / "map.toml"
    path.write_text(f"rooms = [{{ {ROOM}, crates = [[2, 6, 2, 8], [4, 8, 3, 5]] }}]")
    assert load_map(path).reachable_size == pytest.approx(100 - 4 * 6 - 2 * 2)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (f"rooms = [{{ {ROOM} }}", "not valid UTF-8 TOML"),
        (f"room = [{{ {ROOM} }}]", "unknown key room = "),
        (f"rooms = [{{ {ROOM}, crate = [[1, 2, 1, 2]] }}]", "crate = [[1, 2, 1, 2]] in rooms[0]"),
        (f"rooms = [{{ {ROOM}, crates = [1, 2, 1, 2] }}]", "rooms[0].crates[0] = 1 must"),
        (f"rooms = [{{ {ROOM}, crates = [[1, 12, 1, 2]] }}]", "crates[0] = [1, 12, 1, 2] must"),
        (f"rooms = [{{ {ROOM}, z_along_x = [0, 1] }}]", "rooms[0] needs one of z, "),
        ("rooms = [{ x = [0, 10], y = [0, 10], z = nan }]", "rooms[0].z = nan must"),
        ("rooms = [{ x = [10, 0], y = [0, 10], z = 0 }]", "rooms[0].x = [10, 0] must"),
        ("rooms = [{ x = [0, 9000], y = [0, 10], z = 0 }]", "coordinate of 9000 m"),
        (f"rooms = [{{ {ROOM} }}, {{ x = [9, 12], y = [0, 2], z = 0 }}]", "overlap at x = 9.5"),
        (f"rooms = [{{ {ROOM} }}]\nspawns.t = [[1, 1, 0]]", "unknown key t = [[1, 1, 0]]"),
        (f"rooms = [{{ {ROOM} }}]\nspawns.T = [[1, inf, 0]]", "spawns.T[0] = [1, inf, 0] must"),
        (f"rooms = [{{ {ROOM} }}]\nspawns.T = [[50, 1, 0]]", "no T spawn is on the floor"),
    ],
)
def test_toml_map_error_names_key_and_value(tmp_path, text, message):
    (tmp_path / "map.toml").write_text(text)
    with pytest.raises(InputError, match=f"map.toml: .*{re.escape(message)}"):
        load_map(tmp_path / "map.toml")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"T": [', "is not valid JSON"),
        ('{"Ts": []}', "unknown key Ts = []"),
        ('{"T": {"x": 1}}', "T = {'x': 1} must be a list"),
        ('{"T": [{"x": NaN, "y": 1, "z": 0}]}', "T[0] = {'x': nan, 'y': 1, 'z': 0} must"),
    ],
)
def test_spawns_error_names_key_and_value(tmp_path, text, message):
    path = write_json_mesh(tmp_path / "map.json", (0, 0, 100, 100))
    (tmp_path / "map.spawns.json").write_text(text)
    with pytest.raises(InputError, match=f"map.spawns.json.*{re.escape(message)}"):
        load_map(path)


def test_spawns_file_is_found_in_any_letter_case(tmp_path):
    path = write_json_mesh(tmp_path / "map.json", (0, 0, 100, 100))
    (tmp_path / "MAP.Spawns.json").write_text('{"T": [{"x": 50, "y": 25, "z": 30}]}', "utf-8-sig")
    np.testing.assert_allclose(load_map(path).spawns["T"], [[50 * UNIT_M, 25 * UNIT_M, 0]])
