"""Readers for map files: Valve's binary navigation meshes, their JSON form, TOML maps and spawns.

docs/maps.md describes the formats. The readers raise `ValueError` for invalid contents, with a
message to which `navmesh.load_map` adds the path.
"""

import math
import struct
import tomllib
from collections.abc import Collection
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from ..storage import Record, parse_json

UNIT_M = 0.0254  # one Source engine unit
NAV_MAGIC = 0xFEEDFACE
HIDING_SPOT_BYTES = 17
MAX_FILE_BYTES = 64 * 2**20  # the largest official meshes take about 1 MB
MAX_AREAS = 20_000
TEAMS = ("CT", "T")
ROOM_HEIGHT_KEYS = ("z", "z_along_x", "z_along_y")

Rectangle = tuple[float, float, float, float]  # west, east, south, north
Spawns = dict[str, np.ndarray]  # team: (count, 3) metres


@dataclass(frozen=True)
class Area:
    """A convex polygon of floor."""

    id: int
    corners: np.ndarray  # (corners, 3) metres, counterclockwise from above
    links: list[int]  # IDs of other areas, including those reached by jumps and drops
    name: str = ""  # of the landmark that it belongs to
    hull: int = 0  # a file can hold one whole mesh for each agent size


def read_map(path: Path) -> tuple[list[Area], Spawns]:
    """Return the areas of the file's first hull, sorted by ID, and any spawns that it holds."""
    suffix = path.suffix.lower()
    if suffix not in (".nav", ".json", ".toml"):
        raise ValueError("unknown map format; pass a .nav, .json or .toml file")
    if path.stat().st_size > MAX_FILE_BYTES:
        raise ValueError(f"the file exceeds the {MAX_FILE_BYTES >> 20} MB limit; check the path")
    if suffix == ".toml":
        return _read_toml_map(path)
    areas = _read_json_mesh(path) if suffix == ".json" else _read_binary_mesh(path)
    if not areas:
        raise ValueError("the mesh has no areas; generate it again")
    hull = min(area.hull for area in areas)
    return sorted((area for area in areas if area.hull == hull), key=lambda area: area.id), {}


def read_spawns(path: Path) -> Spawns:
    """Return the points of each team that has any. They may lie above the floor."""
    spawns = {}
    for team, points in _validate_teams(parse_json(path)).items():
        for index, point in enumerate(points):
            if not (isinstance(point, dict) and all(_is_number(point.get(key)) for key in "xyz")):
                raise ValueError(f"{team}[{index}] = {point!r} must have finite x, y and z")
        spawns[team] = _convert_json_points(points)
    return spawns


def _validate_teams(teams: Any) -> dict[str, list[Any]]:
    """Return the non-empty lists of `teams`, sorted by team."""
    _validate_keys(teams, TEAMS, "spawns")
    for team, points in teams.items():
        if not isinstance(points, list):
            raise ValueError(f"{team} = {points!r} must be a list of points")
    return {team: teams[team] for team in TEAMS if teams.get(team)}


def _validate_keys(table: Any, allowed_keys: Collection[str], label: str) -> None:
    key_list = ", ".join(allowed_keys)
    if not isinstance(table, dict):
        raise ValueError(f"{label} = {table!r:.80} must be a table with keys from {key_list}")
    for key, value in table.items():
        if key not in allowed_keys:
            raise ValueError(f"unknown key {key} = {value!r:.80} in {label}; use {key_list}")


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) < 1e30  # also false for NaN


def _validate_numbers(values: Any, count: int, label: str) -> None:
    if not (isinstance(values, list) and len(values) == count and all(map(_is_number, values))):
        raise ValueError(f"{label} = {values!r} must be a list of {count} finite numbers")


def _convert_to_metres(points: Any) -> np.ndarray:
    # Binary meshes store float32, so rounding to it gives JSON and binary the same geometry.
    with np.errstate(over="ignore", invalid="ignore"):
        return np.array(points, np.float32).reshape(-1, 3).astype(np.float64) * UNIT_M


def _convert_json_points(points: list[dict[str, float]]) -> np.ndarray:
    return _convert_to_metres([[float(point[axis]) for axis in "xyz"] for point in points])


def _read_json_mesh(path: Path) -> list[Area]:
    document = parse_json(path)
    try:
        return [
            Area(
                int(area["area_id"]),
                _convert_json_points(area["corners"]),
                [int(link) for link in area["connections"]],
                hull=int(area.get("hull_index", 0)),
            )
            for area in document["areas"].values()
        ]
    except (KeyError, TypeError, ValueError, AttributeError, OverflowError) as error:
        raise ValueError(
            f"not a JSON mesh ({type(error).__name__}: {error}); it needs `areas` with "
            "`area_id`, `corners` and `connections`"
        ) from error


class _BinaryReader:
    """Reads little-endian fields in sequence. Reading past the end raises `struct.error`."""

    def __init__(self, data: bytes) -> None:
        self.data = data
        self.offset = 0

    def read_fields(self, layout: str) -> tuple[Any, ...]:
        values = struct.unpack_from("<" + layout, self.data, self.offset)
        self.offset += struct.calcsize("<" + layout)
        return values

    def read_int(self, layout: str = "I") -> int:
        return self.read_fields(layout)[0]

    def read_list(self, layout: str, count_layout: str = "I", width: int = 1) -> tuple[Any, ...]:
        """Read a count, then that many records of `width` values each, flattened."""
        return self.read_fields(f"{width * self.read_int(count_layout)}{layout}")

    def skip_bytes(self, byte_count: int) -> None:
        self.read_fields(f"{byte_count}x")

    def skip_list(self, record_bytes: int, count_layout: str = "I") -> None:
        self.skip_bytes(record_bytes * self.read_int(count_layout))


def _read_binary_mesh(path: Path) -> list[Area]:
    reader = _BinaryReader(path.read_bytes())
    try:
        magic, version, sub_version = reader.read_fields("III")
        if magic != NAV_MAGIC:
            raise ValueError("not a Valve navigation mesh; check the path")
        if version == 16:
            return _read_source1_areas(reader, sub_version)
        if 30 <= version <= 36:
            return _read_source2_areas(reader, version)
    except (struct.error, IndexError) as error:
        raise ValueError(
            f"the file is truncated or corrupt near byte {reader.offset:,}; copy it again"
        ) from error
    raise ValueError(f"version {version} is not supported; use a mesh of version 16 or 30 to 36")


def _read_landmark_names(reader: _BinaryReader) -> list[str]:
    """Read the table that Valve calls the place directory."""
    names = [reader.read_list("s", "H")[0] for _ in range(reader.read_int("H"))]
    reader.skip_bytes(1)  # has unnamed areas
    return [name.rstrip(b"\0").decode(errors="replace") for name in names]


def _skip_ladder_links(reader: _BinaryReader) -> None:
    reader.skip_list(4)  # up
    reader.skip_list(4)  # down


def _read_source1_areas(reader: _BinaryReader, sub_version: int) -> list[Area]:
    if sub_version > 2:
        raise ValueError(f"version 16 sub-version {sub_version} is not supported; use 0, 1 or 2")
    reader.skip_bytes(5)  # BSP size, is analyzed
    names = ["", *_read_landmark_names(reader)]
    areas = []
    for _ in range(reader.read_int()):
        area_id, _flags, x0, y0, z00, x1, y1, z11, z10, z01 = reader.read_fields("II8f")
        links = [link for _side in range(4) for link in reader.read_list("I")]
        reader.skip_list(HIDING_SPOT_BYTES, "B")
        for _encounter_path in range(reader.read_int()):
            reader.skip_bytes(10)
            reader.skip_list(5, "B")
        name = names[reader.read_int("H")]
        _skip_ladder_links(reader)
        reader.skip_bytes(24)  # arrival times, light levels
        reader.skip_list(5)  # visible areas
        reader.skip_bytes(4)  # area to inherit visibility from
        if sub_version == 1:
            reader.skip_list(14, "B")  # Counter-Strike's approach areas
        elif sub_version == 2:
            reader.skip_bytes(4)  # Team Fortress 2's attributes
        corners = _convert_to_metres([[x0, y0, z00], [x1, y0, z10], [x1, y1, z11], [x0, y1, z01]])
        areas.append(Area(area_id, corners, links, name))
    reader.skip_list(60)  # ladders
    return areas


def _read_source2_areas(reader: _BinaryReader, version: int) -> list[Area]:
    reader.skip_bytes(1)  # is analyzed
    _read_landmark_names(reader)  # no area refers to them
    if version >= 36:
        _skip_kv3_block(reader)
    polygons = []
    if version >= 31:
        vertices = _convert_to_metres(reader.read_list("f", width=3))
        for _ in range(reader.read_int()):
            polygons.append(vertices[list(reader.read_list("I", "B"))])
            if version >= 35:
                reader.skip_bytes(4)  # movable mesh ID
    if version >= 32 and reader.read_int() & 1:
        reader.skip_list(12)  # gravity directions
    if version >= 35:
        for _movable_mesh in range(reader.read_int()):
            while reader.read_int("B"):  # its name
                pass
            reader.skip_bytes(48)
    if version >= 36:
        _skip_kv3_block(reader)

    areas = []
    for _ in range(reader.read_int()):
        area_id, _flags, hull = reader.read_fields("IQB")
        if version >= 31:
            corners = polygons[reader.read_int()]
        else:
            corners = _convert_to_metres(reader.read_list("f", width=3))
        reader.skip_bytes(4)
        links = [link for _edge in corners for link in reader.read_list("I", width=2)[::2]]
        reader.skip_list(HIDING_SPOT_BYTES, "B")
        if reader.read_int():
            raise ValueError(f"area {area_id} has encounter paths, or is corrupt; regenerate it")
        _skip_ladder_links(reader)
        areas.append(Area(area_id, corners, links, hull=hull))
    return areas


def _skip_kv3_block(reader: _BinaryReader) -> None:
    reader.skip_bytes(-reader.offset % 8)
    fields = reader.read_fields("B3s16xI24x4i")
    version, signature, compression, raw_bytes, compressed_bytes, blob_count, blob_bytes = fields
    if signature != b"3VK":
        raise struct.error("no KV3 signature")
    if blob_count or blob_bytes or not 2 <= version <= 5:
        raise ValueError(
            f"its version {version} KV3 block is not supported; convert the mesh to the JSON "
            "form in docs/maps.md, or use one of version 35"
        )
    if version == 5:
        buffer_sizes = reader.read_fields("8x4i32x")
        raw_bytes = sum(buffer_sizes[0::2])
        compressed_bytes = sum(buffer_sizes[1::2])
    elif version == 4:
        reader.skip_bytes(8)
    reader.skip_bytes(compressed_bytes if compression else raw_bytes)


def _read_toml_map(path: Path) -> tuple[list[Area], Spawns]:
    try:
        document = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except ValueError as error:
        raise ValueError(f"not valid UTF-8 TOML ({error}); fix it or save it as UTF-8") from error
    _validate_keys(document, ("rooms", "spawns"), "the top level")
    rooms = document.get("rooms")
    if not (isinstance(rooms, list) and rooms):
        raise ValueError(f"rooms = {rooms!r:.80} must be a list of at least one room")
    for index, room in enumerate(rooms):
        _validate_room(room, f"rooms[{index}]")
    spawns = {}
    for team, points in _validate_teams(document.get("spawns", {})).items():
        for index, point in enumerate(points):
            _validate_numbers(point, 3, f"spawns.{team}[{index}]")
        spawns[team] = np.array(points, float)
    return _convert_rooms_to_areas(rooms), spawns


def _validate_room(room: Any, label: str) -> None:
    _validate_keys(room, ("name", "x", "y", *ROOM_HEIGHT_KEYS, "crates"), label)
    if not isinstance(room.get("name", ""), str):
        raise ValueError(f"{label}.name = {room['name']!r} must be a string")
    for key in "xy":
        _validate_numbers(room.get(key), 2, f"{label}.{key}")
        if room[key][0] >= room[key][1]:
            raise ValueError(f"{label}.{key} = {room[key]} must be in increasing order")

    heights = {key: room[key] for key in ROOM_HEIGHT_KEYS if key in room}
    if len(heights) != 1:
        raise ValueError(f"{label} needs one of {', '.join(ROOM_HEIGHT_KEYS)}, and has {heights}")
    ((key, value),) = heights.items()
    if key != "z":
        _validate_numbers(value, 2, f"{label}.{key}")
    elif not _is_number(value):
        raise ValueError(f"{label}.z = {value!r} must be a finite number")

    crates = room.get("crates", [])
    if not isinstance(crates, list):
        raise ValueError(f"{label}.crates = {crates!r} must be a list of crates")
    for index, crate in enumerate(crates):
        _validate_numbers(crate, 4, f"{label}.crates[{index}]")
        x_is_inside = room["x"][0] <= crate[0] < crate[1] <= room["x"][1]
        y_is_inside = room["y"][0] <= crate[2] < crate[3] <= room["y"][1]
        if not (x_is_inside and y_is_inside):
            raise ValueError(
                f"{label}.crates[{index}] = {crate} must be [west, east, south, north] inside "
                f"x = {room['x']}, y = {room['y']}"
            )


def _convert_rooms_to_areas(rooms: list[Record]) -> list[Area]:
    """Link each area to all that touch it in the xy plane."""
    parts = [(index, part) for index, room in enumerate(rooms) for part in _subtract_crates(room)]
    if not 1 <= len(parts) <= MAX_AREAS:
        raise ValueError(f"the rooms give {len(parts):,} areas; the limit is 1 to {MAX_AREAS:,}")
    wests, easts, souths, norths = np.array([rectangle for _, rectangle in parts], float).T
    areas = []
    for index, (room_index, (west, east, south, north)) in enumerate(parts):
        room = rooms[room_index]
        overlaps_x = np.minimum(easts, east) - np.maximum(wests, west)
        overlaps_y = np.minimum(norths, north) - np.maximum(souths, south)
        for other in np.flatnonzero((overlaps_x[:index] > 0) & (overlaps_y[:index] > 0)):
            x = max(wests[other], west) + overlaps_x[other] / 2
            y = max(souths[other], south) + overlaps_y[other] / 2
            other_index = parts[other][0]
            other_z = _interpolate_room_height(rooms[other_index], x, y)
            if math.isclose(_interpolate_room_height(room, x, y), other_z, abs_tol=0.5):
                raise ValueError(
                    f"rooms[{other_index}] and rooms[{room_index}] overlap at x = {x:g}, "
                    f"y = {y:g}; rooms on one floor may only meet at their sides"
                )
        outline = [(west, south), (east, south), (east, north), (west, north)]
        corners = np.array([(x, y, _interpolate_room_height(room, x, y)) for x, y in outline])
        links = np.flatnonzero((overlaps_x >= 0) & (overlaps_y >= 0)).tolist()
        areas.append(Area(index, corners, links, room.get("name", "")))
    return areas


def _subtract_crates(room: Record) -> list[Rectangle]:
    """Cut `room` into south-north strips at the sides of its crates, and omit the crates."""
    crates = sorted(room.get("crates", []), key=lambda crate: crate[2])
    cuts = sorted({*room["x"], *(side for crate in crates for side in crate[:2])})
    rectangles = []
    for west, east in pairwise(cuts):
        south, north = room["y"]
        for crate_west, crate_east, crate_south, crate_north in crates:
            if crate_west <= west < crate_east:
                if south < crate_south:
                    rectangles.append((west, east, south, crate_south))
                south = max(south, crate_north)
        if south < north:
            rectangles.append((west, east, south, north))
    return rectangles


def _interpolate_room_height(room: Record, x: float, y: float) -> float:
    if "z_along_x" in room:
        return float(np.interp(x, room["x"], room["z_along_x"]))
    if "z_along_y" in room:
        return float(np.interp(y, room["y"], room["z_along_y"]))
    return float(room["z"])
