"""A planned route as JSON, GeoJSON or GPX."""

import json
import math
from itertools import pairwise
from pathlib import Path
from typing import NotRequired, TypedDict
from xml.etree import ElementTree

from ..errors import InputError
from ..paths import reserve_outputs
from ..provenance import collect_provenance
from ..storage import Record, compute_sha256, write_json, write_text
from .planning import Route

ROUTE_SUFFIXES = (".json", ".geojson", ".gpx")
DEGREE_DIGITS = 8  # about a millimeter
GPX_NAMESPACE = "http://www.topografix.com/GPX/1/1"

LonLat = tuple[float, float]


class RouteProperties(TypedDict):
    """What the JSON and GeoJSON formats both store."""

    terrain: str
    planner: str
    weights_digest: NotRequired[str]
    cost: float
    cost_name: str
    cost_unit: str
    max_slope_deg: NotRequired[float]
    length_m: float | None
    ascent_m: float | None
    descent_m: float | None
    heights_m: list[float] | None


class RouteRecord(RouteProperties):
    """The JSON format, which also holds the provenance."""

    cells: list[list[int]]
    waypoints: list[tuple[int, int]]
    distances_m: list[float] | None
    expanded: int
    fell_back: bool
    grid_sha256: str


def save_route(route: Route, path: str | Path, overwrite: bool = False) -> None:
    """Write `route` to a `.json`, `.geojson` or `.gpx` file, which `overwrite` lets it replace."""
    path = Path(path)
    if path.suffix.lower() not in ROUTE_SUFFIXES:
        raise InputError(f"{path} must end in one of {', '.join(ROUTE_SUFFIXES)}")
    with reserve_outputs(path, overwrite=overwrite):
        write_route(route, path)


def write_route(route: Route, path: Path) -> None:
    """Write `route` in the format that the suffix of `path` names, replacing any file."""
    if path.suffix.lower() == ".json":
        provenance = collect_provenance(("rasterio",) if route.terrain.georeference else ())
        write_json(path, "route", {**_build_record(route), **provenance}, indent=None)
        return
    points = [
        (_wrap_longitude(longitude), round(latitude, DEGREE_DIGITS))
        for longitude, latitude in (
            route.terrain.get_georeference().compute_lonlat(route.cells).tolist()
        )
    ]
    format_route = _format_gpx if path.suffix.lower() == ".gpx" else _format_geojson
    write_text(path, format_route(route, points) + "\n")


def _build_properties(route: Route) -> RouteProperties:
    properties = RouteProperties(
        terrain=route.terrain.name,
        planner=route.planner,
        cost=route.cost,
        cost_name=route.cost_name,
        cost_unit=route.cost_unit,
        length_m=route.length_m,
        ascent_m=route.ascent_m,
        descent_m=route.descent_m,
        heights_m=None if route.heights_m is None else route.heights_m.round(3).tolist(),
    )
    if route.weights:
        properties["weights_digest"] = route.weights.digest
    if route.cost_name == "walking":
        properties["max_slope_deg"] = route.cost_model.max_slope_deg
    return properties


def _build_record(route: Route) -> RouteRecord:
    return {
        "cells": route.cells.tolist(),
        "waypoints": route.waypoints,
        **_build_properties(route),
        "distances_m": None if route.distances_m is None else route.distances_m.round(3).tolist(),
        "expanded": route.expanded,
        "fell_back": route.fell_back,
        "grid_sha256": compute_sha256(route.terrain.heights, route.terrain.blocked),
    }


def _wrap_longitude(longitude: float) -> float:
    """Return `longitude` in [-180, 180), rounded."""
    return round((round(longitude, DEGREE_DIGITS) + 180) % 360 - 180, DEGREE_DIGITS)


def _cut_at_antimeridian(points: list[LonLat]) -> list[list[LonLat]]:
    """Split a line so that no segment crosses longitude 180, as RFC 7946, section 3.1.9, asks."""
    lines = [points[:1]]
    for (longitude, latitude), (next_longitude, next_latitude) in pairwise(points):
        if abs(next_longitude - longitude) > 180:
            edge = math.copysign(180, longitude)
            fraction = (edge - longitude) / (next_longitude + 2 * edge - longitude)
            crossing = round(latitude + fraction * (next_latitude - latitude), DEGREE_DIGITS)
            lines[-1].append((edge, crossing))
            lines.append([(-edge, crossing)])
        lines[-1].append((next_longitude, next_latitude))
    return lines


def _format_geojson(route: Route, points: list[LonLat]) -> str:
    geometry: Record
    if len(points) == 1:
        geometry = {"type": "Point", "coordinates": points[0]}
    elif len(lines := _cut_at_antimeridian(points)) == 1:
        geometry = {"type": "LineString", "coordinates": points}
    else:
        geometry = {"type": "MultiLineString", "coordinates": lines}
    feature = {"type": "Feature", "geometry": geometry, "properties": _build_properties(route)}
    return json.dumps({"type": "FeatureCollection", "features": [feature]})


def _format_gpx(route: Route, points: list[LonLat]) -> str:
    root = ElementTree.Element("gpx", version="1.1", creator="Decision Lab", xmlns=GPX_NAMESPACE)
    track = ElementTree.SubElement(root, "trk")
    ElementTree.SubElement(track, "desc").text = repr(route)
    segment = ElementTree.SubElement(track, "trkseg")
    heights_m = route.heights_m
    for index, (longitude, latitude) in enumerate(points):
        position = {"lat": f"{latitude:.8f}", "lon": f"{longitude:.8f}"}
        point = ElementTree.SubElement(segment, "trkpt", position)
        if heights_m is not None:
            ElementTree.SubElement(point, "ele").text = f"{heights_m[index]:.2f}"
    return ElementTree.tostring(root, "unicode")
