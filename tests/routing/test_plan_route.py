"""The function `plan_route`, the route formats and the command."""

import json
import subprocess
import sys
from xml.etree import ElementTree

import numpy as np
import pytest
import rasterio
from rasterio import Affine

from common.errors import InputError
from common.paths import ROOT
from common.routing.outputs import save_route
from common.routing.planning import compute_accumulated_cost, plan_route
from common.routing.terrain import load_terrain
from tests.routing.rasters import UTM_TRANSFORM, write_raster

FLAT = np.full((12, 20), 100, "int16")
WALL = np.tile(np.arange(20) == 9, (12, 1))
FLAT_STEP_S = 30 / (6 / 3.6 * np.exp(-3.5 * 0.05))


def read_geojson_feature(path):
    (feature,) = json.loads(path.read_text())["features"]
    return feature


def read_gpx_points(path):
    points = ElementTree.parse(path).findall("{*}trk/{*}trkseg/{*}trkpt")
    rows = [(point.get("lon"), point.get("lat"), point.findtext("{*}ele")) for point in points]
    return np.array(rows, float)


def test_default_cost_depends_on_the_coordinate_system(tmp_path):
    route = plan_route(str(write_raster(tmp_path / "dem.tif", FLAT)), (0, 0), (0, 4))
    assert (route.cost_name, route.cost_unit) == ("walking", "s")
    assert route.cost == pytest.approx(4 * FLAT_STEP_S)
    route = plan_route(FLAT, (0, 0), (3, 4))
    assert route.cost_name == "passage"
    assert route.cost == pytest.approx(30 * (1 + 3 * 2**0.5))


def test_route_reports_length_ascent_and_descent_through_waypoints():
    heights = [[0, 5, 2, 9]]
    route = plan_route(heights, (0, 1), (0, 0), via=[(0, 3)], cost="walking", cell_size=10)
    assert route.heights_m.tolist() == [5, 2, 9, 2, 5, 0]
    assert (route.length_m, route.ascent_m, route.descent_m) == (50, 10, 15)


def test_route_from_a_cell_to_itself_is_empty(tmp_path):
    route = plan_route(write_raster(tmp_path / "dem.tif", FLAT), (2, 2), (2, 2))
    assert (route.cost, route.length_m, route.ascent_m) == (0, 0, 0)
    save_route(route, tmp_path / "route.geojson")
    assert read_geojson_feature(tmp_path / "route.geojson")["geometry"]["type"] == "Point"
    with pytest.raises(InputError, match="exists"):
        save_route(route, str(tmp_path / "route.geojson"))


def test_accumulated_cost_equals_route_costs():
    heights = np.random.default_rng(0).uniform(0, 30, (9, 9))
    options = {"cost": "walking", "cell_size": (20, 30), "obstacles": np.eye(9, k=3)}
    costs = compute_accumulated_cost(heights, (4, 4), **options)
    for goal in ((0, 0), (8, 8), (4, 4)):
        assert costs[goal] == pytest.approx(plan_route(heights, (4, 4), goal, **options).cost)
    assert np.isinf(costs[0, 8])


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({"obstacles": WALL}, "no route joins"),
        ({"obstacles": WALL, "via": [(0, 9)]}, "waypoint 0,9 is blocked"),
        ({"start": (-1, 0)}, "off the grid"),
        ({"start": (0.5, 0)}, "--lonlat"),
        ({"via": (1, 2)}, "not a pair"),
        ({"coordinates": "lonlat"}, "no coordinate system"),
        ({"cost": "walking"}, "--cell-size"),
        ({"cost": "walking", "cell_size": 0}, "positive"),
        ({"cost": "walking", "cell_size": 1, "max_slope": 91}, "between 0 and 90"),
        ({"cost": "friction", "terrain": -FLAT}, "negative friction"),
        ({"cost": "walking", "planner": "reg"}, "only the passage cost"),
        ({"max_slope": 30}, "--cost walking"),
        ({"checkpoint": "seg.pt"}, "learned planner"),
    ],
)
def test_plan_route_rejects_bad_arguments(arguments, expected):
    with pytest.raises(InputError, match=expected):
        plan_route(**{"terrain": FLAT, "start": (0, 0), "goal": (0, 19)} | arguments)


def test_exact_planner_on_an_array_imports_neither_torch_nor_rasterio():
    code = (
        "import sys, scripts.plan_route as script; script.plan_route([[1, 2]], (0, 0), (0, 1)); "
        "assert not {'torch', 'rasterio'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=True)


def test_longitudes_wrap_on_input_and_output(tmp_path):
    path = write_raster(tmp_path / "dem.tif", FLAT, "EPSG:4326", Affine(0.1, 0, 179, 0, -0.1, 52))
    for longitude in (-179.25, 180.75):
        route = plan_route(path, (179.25, 51.45), (longitude, 51.45), coordinates="lonlat")
        assert route.waypoints == [(5, 2), (5, 17)]
    save_route(route, tmp_path / "route.gpx")
    points = read_gpx_points(tmp_path / "route.gpx")
    np.testing.assert_allclose(points[[0, -1]], [[179.25, 51.45, 100], [-179.25, 51.45, 100]])
    assert np.abs(points[:, 0]).max() < 180


def test_geojson_line_is_cut_at_the_antimeridian(tmp_path):
    transform = Affine(1_000, 0, 810_000, 0, -1_000, 8_143_000)
    terrain = load_terrain(write_raster(tmp_path / "fiji.tif", FLAT, "EPSG:32760", transform))
    for endpoints, edge in ((((5, 2), (5, 17)), 180), (((5, 17), (5, 2)), -180)):
        save_route(plan_route(terrain, *endpoints), tmp_path / "route.geojson", overwrite=True)
        geometry = read_geojson_feature(tmp_path / "route.geojson")["geometry"]
        first, second = map(np.array, geometry["coordinates"])
        assert (first[-1, 0], second[0, 0], first[-1, 1]) == (edge, -edge, second[0, 1])
        assert max(np.ptp(first[:, 0]), np.ptp(second[:, 0])) < 0.1


def test_command_reads_and_writes_coordinates(run_script, shared_directory, tmp_path):
    raster = shared_directory / "data/terrain/dem30/big_butte.tif"  # UTM; the start is the summit
    points = ("--start", "-113.022,43.396", "--goal", "-113.06,43.37", "--lonlat")
    run_script("plan_route", raster, *points, "--out", tmp_path / "line.geojson")
    run_script("plan_route", raster, *points, "--out", tmp_path / "track.GPX")
    feature = read_geojson_feature(tmp_path / "line.geojson")
    line = np.array(feature["geometry"]["coordinates"])
    np.testing.assert_allclose(line[[0, -1]], [[-113.022, 43.396], [-113.06, 43.37]], atol=2e-4)
    track = read_gpx_points(tmp_path / "track.GPX")
    np.testing.assert_allclose(track[:, :2], line)
    np.testing.assert_allclose(track[:, 2], feature["properties"]["heights_m"], atol=0.01)
    assert track[0, 2] > 2_200
    with pytest.raises(InputError, match="LON,LAT"):
        plan_route(raster, (43.396, -113.022), (43.37, -113.06), coordinates="lonlat")


def test_command_writes_accumulated_cost_on_the_same_grid(run_script, tmp_path):
    raster = write_raster(tmp_path / "dem.tif", np.where(WALL, -1, FLAT), nodata=-1)
    start = ("--xy", "--start", "500045,5199925")
    assert "input" in run_script("plan_route", raster, *start, "--out", raster, status=2).stderr
    run_script("plan_route", raster, *start, "--out", tmp_path / "cost.tif")
    with rasterio.open(tmp_path / "cost.tif") as result:
        assert (result.crs, result.transform, result.units) == ("EPSG:32632", UTM_TRANSFORM, ("s",))
        costs = result.read(1, masked=True)
    np.testing.assert_allclose(costs[2, :9], FLAT_STEP_S * np.abs(np.arange(9) - 1))
    assert costs.mask[:, 9:].all()


@pytest.mark.parametrize("existing_name", ["trip.json", "trip.png"])
def test_command_replaces_named_files_only_with_overwrite(run_script, tmp_path, existing_name):
    (existing := tmp_path / existing_name).write_text("mine")
    arguments = ("plan_route", "--goal", "40,40", "--out", tmp_path / "trip.json")
    assert "--overwrite" in run_script(*arguments, status=2).stderr
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]
    run_script(*arguments, "--overwrite")
    assert existing.read_bytes() != b"mine"


def test_command_keeps_the_route_of_each_tag(run_script, workspace):
    assert "passage cost" in run_script("plan_route").stdout
    run_script("plan_route", "--via", "50,60", "--via", "9,9", "--goal", "1,2", "--tag", "other")
    default, other = (
        json.loads((workspace / f"outputs/routes/route-{tag}.json").read_text())
        for tag in ("latest", "other")
    )
    assert (default["cells"][0], default["cells"][-1]) == ([30, 40], [480, 470])
    assert other["waypoints"] == [[30, 40], [50, 60], [9, 9], [1, 2]]
    assert all(waypoint in other["cells"] for waypoint in other["waypoints"])


@pytest.mark.parametrize(
    ("name", "options", "points", "expected_cost"),
    [
        ("scaled_void.tif", {"nodata": -32_768}, [(5, 2), (5, 17)], 13_621.3),
        ("fltmin_undeclared.tif", {"nodata": -3.40282e38}, [(20, 2), (20, 37)], 44_041.6),
        ("pacific_0_360.tif", {}, [(179.25, 51.45), (-179.25, 51.45)], 12_683.8),
        ("lonlat_grid.nc", {}, [(35.25, 31.65), (36.75, 31.65)], 12_683.8),
        ("two_variables.nc", {"variable": "elevation"}, [(5, 2), (5, 17)], 12_683.8),
    ],
)
def test_passage_cost_matches_reference(shared_directory, name, options, points, expected_cost):
    terrain = load_terrain(shared_directory / "data/regressions" / name, **options)
    coordinates = "lonlat" if isinstance(points[0][0], float) else "cell"
    route = plan_route(terrain, *points, coordinates=coordinates, cost="passage")
    assert route.cost == pytest.approx(expected_cost, abs=0.05)
