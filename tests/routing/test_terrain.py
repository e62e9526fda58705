"""Reading terrain: missing data, coordinates, cell sizes, units and obstacles."""

import json
import re

import numpy as np
import pytest
import rasterio
from rasterio import Affine, warp

from common.errors import InputError
from common.routing import terrain as terrain_module
from common.routing.planning import plan_route
from common.routing.terrain import load_terrain
from tests.routing.rasters import UTM_TRANSFORM, write_netcdf, write_raster

RAMP = np.arange(1_000, 1_240).reshape(12, 20)
VOID = np.zeros((12, 20), bool)
VOID[2:9, 8:11] = True


@pytest.mark.parametrize(
    ("name", "nodata", "missing_count", "lowest", "highest"),
    [
        ("N00E010.hgt", None, 0, 1, 1005),
        ("zion_90m.tif", None, 0, 1024, 2892),
        ("marsh_2m.asc", None, 35_152, -2.6, 8.5),
        ("exploradores_nodata.tif", None, 8_908, 317.7, 3959.9),
        ("kars_nan.tif", None, 358, 1749.8, 2085.8),
        ("cotopaxi_zero_column.tif", 0, 255, 3906, 5871),
    ],
)
def test_load_terrain_reads_real_formats(
    shared_directory, name, nodata, missing_count, lowest, highest
):
    heights = load_terrain(shared_directory / "data/terrain/formats" / name, nodata=nodata).heights
    assert np.isnan(heights).sum() == missing_count
    assert (np.nanmin(heights), np.nanmax(heights)) == pytest.approx((lowest, highest), abs=0.06)


def test_zero_border_is_nodata_only_far_below_other_heights():
    with pytest.raises(InputError, match="--nodata 0"):
        load_terrain(np.pad(RAMP + 1, 1))
    assert not load_terrain(np.pad(RAMP - 990, 1)).blocked.any()


@pytest.mark.parametrize(
    ("dtype", "marker", "scale"),
    [
        ("int16", -32_768, 0.1),
        ("int16", -9_999, 0.1),
        ("int16", -999, 1),
        ("uint16", 65_535, 0.01),
        ("float32", np.finfo("float32").min, 1),
        ("float64", np.finfo("float64").min, 1),
    ],
)
def test_suggested_nodata_value_blocks_the_void(tmp_path, dtype, marker, scale):
    values = np.where(VOID, marker, RAMP).astype(dtype)
    path = write_raster(tmp_path / "void.tif", values, scales=[scale], offsets=[5])
    with pytest.raises(InputError, match="undeclared") as error:
        load_terrain(path)
    suggestion = float(re.search(r"--nodata (\S+)", str(error.value))[1])
    heights = load_terrain(path, nodata=suggestion).heights
    np.testing.assert_allclose(heights, np.where(VOID, np.nan, RAMP * scale + 5))


def test_nodata_matches_rounded_and_scaled_values(tmp_path):
    values = np.where(VOID, np.finfo("float32").min, RAMP)
    assert np.array_equal(load_terrain(values, nodata=-3.40282e38).blocked, VOID)
    values = np.where(VOID, -32_768, RAMP).astype("int16")
    path = write_raster(tmp_path / "scaled.tif", values, scales=[0.1])
    assert np.array_equal(load_terrain(path, nodata=-3_276.8).blocked, VOID)


def test_nodata_check_continues_after_one_value_is_given():
    heights = np.where(VOID, -32_768, RAMP)
    heights[0, 0] = -9_999
    with pytest.raises(InputError, match="--nodata -9999"):
        load_terrain(heights, nodata=-32_768)
    assert load_terrain(heights, nodata=[-32_768, -9_999]).blocked.sum() == VOID.sum() + 1
    assert np.array_equal(load_terrain(heights, nodata=[-32_768, np.nan]).blocked, VOID)


def test_packed_values_at_the_integer_limits_are_heights(tmp_path):
    values = np.linspace(-32_767, 32_767, 240).reshape(12, 20).astype("int16")
    assert not load_terrain(write_raster(tmp_path / "a.tif", values, scales=[0.01])).blocked.any()


@pytest.mark.parametrize("dtype", ["uint16", "int16", "float32"])
def test_alpha_band_and_declared_nodata_both_block(tmp_path, dtype):
    bands = np.array([RAMP, np.where(VOID, 0, 255)], dtype)
    terrain = load_terrain(write_raster(tmp_path / "alpha.tif", bands, nodata=1_000))
    assert np.array_equal(terrain.blocked, VOID | (RAMP == 1_000))


def test_mask_band_and_declared_nodata_both_block(tmp_path):
    path = write_raster(tmp_path / "mask.tif", RAMP.astype("int16"), nodata=1_000)
    with rasterio.open(path, "r+") as raster:
        raster.write_mask(~VOID)
    assert np.array_equal(load_terrain(path).blocked, VOID | (RAMP == 1_000))


def test_masked_array_cells_are_blocked():
    assert np.array_equal(load_terrain(np.ma.array(RAMP, mask=VOID)).blocked, VOID)


@pytest.mark.parametrize(("axes", "values"), [(("lat", "lon"), RAMP), (("lon", "lat"), RAMP.T)])
def test_netcdf_degree_axes_give_coordinates_in_either_order(tmp_path, axes, values):
    path = write_netcdf(tmp_path / "grid.nc", axes, elevation=values)
    route = plan_route(path, (35.25, 31.05), (36.75, 32.15), coordinates="lonlat")
    assert route.cost_name == "walking"
    assert route.heights_m[[0, -1]].tolist() == [RAMP[0, 2], RAMP[11, 17]]


def test_netcdf_variable_must_be_chosen_among_several(tmp_path):
    path = write_netcdf(tmp_path / "grid.nc", elevation=RAMP, source_id=VOID)
    for variable in (None, "depth"):
        with pytest.raises(InputError, match="elevation, source_id; choose one with --variable"):
            load_terrain(path, variable=variable)
    assert np.array_equal(load_terrain(path, variable="elevation").heights, RAMP[::-1])


@pytest.mark.parametrize(
    ("crs", "transform", "expected_m"),
    [
        ("EPSG:32632", Affine(20, 0, 500_000, 0, -30, 5_200_000), (20, 30)),
        ("EPSG:32632", UTM_TRANSFORM @ Affine.rotation(30), (30, 30)),
        ("EPSG:2227", Affine(100, 0, 6e6, 0, -100, 2e6), (30.48006, 30.48006)),  # US survey feet
        # A degree of longitude and of latitude on WGS 84, at the equator and at 60 degrees.
        ("EPSG:4326", Affine(1e-3, 0, 9, 0, -1e-3, 5e-4), (111.320, 110.574)),
        ("EPSG:4326", Affine(1e-3, 0, 9, 0, -1e-3, 60.0005), (55.800, 111.412)),
        # Web Mercator doubles lengths at 60 degrees.
        ("EPSG:3857", Affine(100, 0, 0, 0, -100, 8_399_788), (50.126, 50.042)),
    ],
)
def test_step_lengths_are_true_ground_distances(tmp_path, crs, transform, expected_m):
    path = write_raster(tmp_path / "grid.tif", RAMP.astype("int16"), crs, transform)
    lengths_m = load_terrain(path).step_lengths_m
    width_m, height_m = expected_m
    expected = [[width_m, width_m], [np.hypot(width_m, height_m), height_m]]
    np.testing.assert_allclose([lengths_m[0, 1, ::2], lengths_m[0, 2, :2]], expected, 3e-5)
    np.testing.assert_allclose(lengths_m[1, 0], lengths_m[0, 2, ::-1])


def test_cells_that_vary_along_a_row_need_a_cell_size(tmp_path):
    polar_transform = Affine(3e5, 0, 0, 0, -3e5, 0)
    path = write_raster(tmp_path / "polar.tif", RAMP.astype("int16"), "EPSG:3413", polar_transform)
    with pytest.raises(InputError, match="--cell-size"):
        plan_route(path, (0, 0), (0, 1))
    assert plan_route(path, (0, 0), (0, 1), cell_size=3e5).length_m == 3e5
    assert plan_route(path, (0, 0), (0, 1), cost="passage").length_m is None


def test_height_unit_is_declared_or_requested(tmp_path):
    grid = (RAMP.astype("int16"), "EPSG:2227", Affine(100, 0, 6e6, 0, -100, 2e6))
    declared = plan_route(write_raster(tmp_path / "ft.tif", *grid, units=["ft"]), (0, 0), (9, 0))
    assert declared.ascent_m == pytest.approx(180 * 0.3048)
    path = write_raster(tmp_path / "unknown.tif", *grid)
    with pytest.raises(InputError, match="--height-unit"):
        plan_route(path, (0, 0), (9, 0))
    assert plan_route(load_terrain(path, height_unit="ft"), (0, 0), (9, 0)).cost == declared.cost


def test_geojson_obstacles_block_every_touched_cell(tmp_path):
    raster = write_raster(tmp_path / "dem.tif", RAMP.astype("int16"))
    corners = [(8.9, 2.9), (10.1, 2.9), (10.1, 8.1), (8.9, 8.1), (8.9, 2.9)]
    polygon = {"type": "Polygon", "coordinates": [[UTM_TRANSFORM @ corner for corner in corners]]}
    features = [
        {"type": "Feature", "geometry": warp.transform_geom("EPSG:32632", "EPSG:4326", polygon)},
        {"type": "Feature", "geometry": None},
    ]
    path = tmp_path / "lake.geojson"
    for document in (
        {"type": "FeatureCollection", "features": features},
        {"type": "GeometryCollection", "geometries": [features[0]["geometry"]]},
        polygon | {"crs": {"properties": {"name": "urn:ogc:def:crs:EPSG::32632"}}},
    ):
        path.write_text(json.dumps(document), encoding="utf-8-sig")
        assert np.array_equal(load_terrain(raster, obstacles=path).blocked, VOID)
    for document, expected in (
        (polygon, "longitude and latitude"),
        ({"type": "Point", "coordinates": [46.95, 9.0]}, "no geometry"),
        ({"type": "Polygon", "coordinates": "9, 46.95"}, "not valid GeoJSON"),
        ([1, 2], "not valid GeoJSON"),
    ):
        path.write_text(json.dumps(document))
        with pytest.raises(InputError, match=expected):
            load_terrain(raster, obstacles=path)


def test_geojson_obstacles_wrap_around_the_antimeridian(tmp_path):
    transform = Affine(0.1, 0, 179, 0, -0.1, 52)
    raster = write_raster(tmp_path / "dem.tif", RAMP.astype("int16"), "EPSG:4326", transform)
    points = {"type": "MultiPoint", "coordinates": [[179.25, 51.45], [-179.25, 51.45]]}
    (path := tmp_path / "points.json").write_text(json.dumps(points))
    assert np.argwhere(load_terrain(raster, obstacles=path).blocked).tolist() == [[5, 2], [5, 17]]


def test_obstacle_mask_must_share_the_grid(tmp_path):
    raster = write_raster(tmp_path / "dem.tif", RAMP.astype("int16"))
    mask = write_raster(tmp_path / "mask.tif", VOID.astype("uint8"))
    assert np.array_equal(load_terrain(raster, obstacles=mask).blocked, VOID)
    with pytest.raises(InputError, match="same shape"):
        load_terrain(raster, obstacles=VOID[1:])
    write_raster(mask, VOID.astype("uint8"), transform=UTM_TRANSFORM @ Affine.translation(1, 0))
    with pytest.raises(InputError, match="other ground"):
        load_terrain(raster, obstacles=mask)


def test_load_terrain_rejects_corrupt_and_oversized_files(tmp_path, monkeypatch):
    raster = write_raster(tmp_path / "dem.tif", RAMP.astype("float64"))
    (truncated := tmp_path / "truncated.tif").write_bytes(raster.read_bytes()[:1_000])
    with pytest.raises(InputError, match="corrupt"):
        load_terrain(truncated)
    monkeypatch.setattr(terrain_module, "MAX_CELLS", 8)
    for source in (raster, RAMP):
        with pytest.raises(InputError, match="1 to 8 cells"):
            load_terrain(source)
