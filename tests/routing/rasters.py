"""Rasters and random scenes that the routing tests build."""

import numpy as np
import rasterio
from hypothesis import strategies as st
from scipy.io import netcdf_file

from common.routing.problem import Scene

UTM_TRANSFORM = rasterio.Affine(30, 0, 500_000, 0, -30, 5_200_000)


def write_raster(path, values, crs="EPSG:32632", transform=UTM_TRANSFORM, **attributes):
    """Write one band or a stack of bands, and set `attributes` on the dataset."""
    bands = np.array(values, ndmin=3)
    count, height, width = bands.shape
    options = {"alpha": "yes"} if count == 2 else {}
    with rasterio.open(
        path, "w", "GTiff", width, height, count, crs, transform, bands.dtype, **options
    ) as raster:
        for name, value in attributes.items():
            setattr(raster, name, value)
        raster.write(bands)
    return path


def write_netcdf(path, axes=("lat", "lon"), **variables):
    """Write (12, 20) `variables` on CF axes of 0.1 degrees, from 31 N and 35 E."""
    with netcdf_file(path, "w") as file:
        for name, first, size, unit in (("lat", 31.05, 12, "north"), ("lon", 35.05, 20, "east")):
            file.createDimension(name, size)
            axis = file.createVariable(name, "d", (name,))
            axis[:] = first + 0.1 * np.arange(size)
            axis.units = f"degrees_{unit}"
        for name, values in variables.items():
            file.createVariable(name, "d", axes)[:] = values
    return path


@st.composite
def random_scenes(draw):
    rng = np.random.default_rng(draw(st.integers(0, 10_000)))
    shape = draw(st.tuples(st.integers(1, 50), st.integers(1, 50)))
    start, goal = map(tuple, rng.integers(shape, size=(2, 2)).tolist())
    blocked = rng.random(shape) < draw(st.sampled_from([0, 0.2, 0.55]))
    blocked[start] = False
    blocked[goal] = False
    level_count = draw(st.sampled_from([1, 2, 3, 1_000]))
    return Scene(rng.integers(level_count, size=shape) ** 3.0, blocked, start, goal)
