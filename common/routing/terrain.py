"""Terrain and obstacles from rasters, NumPy arrays and MovingAI maps."""

import re
import warnings
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from ..errors import InputError
from .problem import CELL_SIZE_M

if TYPE_CHECKING:
    from .georeference import Georeference

MAX_CELLS = 100_000_000
MAX_HEIGHT = 30_000  # above Everest even in feet, and below the usual nodata values
# These may also be real stored values, so they count as nodata only if far from all the others.
AMBIGUOUS_NODATA = (-32_768, -32_767, -9_999, -999, 9_999, 32_767, 65_535)
MIN_NODATA_GAP = 500
MIN_ZERO_BORDER_GAP = 1_000  # from a border of zeros up to the lowest other height
METERS_PER_UNIT = {
    **dict.fromkeys(("m", "meter", "meters", "metre", "metres"), 1.0),
    **dict.fromkeys(("ft", "foot", "feet"), 0.3048),
    **dict.fromkeys(("us-ft", "ftus", "us survey foot"), 1_200 / 3_937),
    **{"mm": 0.001, "cm": 0.01, "dm": 0.1, "km": 1_000.0},
}
CF_LATITUDE_UNIT = re.compile(r"degrees?_?(north|N)")
MOVINGAI_HEADER = re.compile(r"\s*type\s+\w+\s+height\s+(\d+)\s+width\s+(\d+)\s+map\s", re.I)
MOVINGAI_FREE = list(".GS")
MOVINGAI_BLOCKED = list("@OTW")

GridSource = str | Path | ArrayLike


@dataclass(frozen=True)
class Terrain:
    name: str
    heights: np.ndarray  # (rows, columns) float64, NaN where data is missing
    obstacles: np.ndarray | None = None
    georeference: Georeference | None = None
    cell_size_m: tuple[float, float] | None = None  # width and height; overrides `georeference`
    meters_per_height_unit: float | None = 1.0  # None if the file leaves it in doubt

    @property
    def has_crs(self) -> bool:
        return bool(self.georeference and self.georeference.crs)

    @cached_property
    def blocked(self) -> np.ndarray:
        missing = np.isnan(self.heights)
        return missing if self.obstacles is None else missing | self.obstacles

    @cached_property
    def step_lengths_m(self) -> np.ndarray:
        """Horizontal meters by [row, row step + 1, column step + 1]; `InputError` if unknown."""
        if self.cell_size_m:
            width_m, height_m = self.cell_size_m
            lengths_m = np.hypot(np.c_[[height_m, 0, height_m]], [width_m, 0, width_m])
            return np.broadcast_to(lengths_m, (len(self.heights), 3, 3))
        if not self.has_crs:
            raise InputError(
                f"{self.name} has no coordinate system to give its cell size; "
                "add --cell-size METERS"
            )
        try:
            return self.get_georeference().compute_step_lengths()
        except InputError as error:
            raise InputError(f"{error}, or add --cell-size METERS") from error

    def estimate_cell_size(self) -> tuple[float, float]:
        """Return the middle row's cell width and height in meters, or 30 m if they are unknown."""
        with suppress(InputError):
            lengths_m = self.step_lengths_m[(len(self.heights) - 1) // 2]
            return lengths_m[1, 2], lengths_m[2, 1]
        return CELL_SIZE_M, CELL_SIZE_M

    def get_georeference(self, needs_crs: bool = True) -> Georeference:
        if self.georeference is None or (needs_crs and not self.has_crs):
            raise InputError(
                f"{self.name} has no coordinate system; pass points as ROW,COLUMN and obstacles "
                "as a grid, and write .json or .tif"
            )
        return self.georeference


def load_terrain(
    source: GridSource,
    *,
    obstacles: GridSource | None = None,
    nodata: float | Sequence[float] | None = None,
    cell_size: float | tuple[float, float] | None = None,
    height_unit: str | None = None,
    variable: str | None = None,
) -> Terrain:
    """Read heights, or friction values, from a 2D array, a raster, a `.npy` or a MovingAI `.map`.

    Args:
        source: The array or the file. NaN, infinite and masked cells are blocked.
        obstacles: A grid of the same shape in which nonzero cells are blocked, or a GeoJSON file.
        nodata: Values that mark missing cells, besides those that the file declares. NaN among
            them turns off the check for undeclared ones.
        cell_size: Meters, or (width, height) in meters, in place of the raster's own cell size.
        height_unit: "m", "ft" or "us-ft", in place of the unit that the raster declares.
        variable: The variable to read from a NetCDF or HDF file that has several.
    """
    terrain = _read_grid(source, np.ravel([] if nodata is None else nodata).tolist(), variable)
    if np.isnan(terrain.heights).all():
        raise InputError(f"{terrain.name} has only missing data; check the file and --nodata")
    return modify_terrain(terrain, obstacles, cell_size, height_unit)


def modify_terrain(
    terrain: Terrain,
    obstacles: GridSource | None = None,
    cell_size: float | tuple[float, float] | None = None,
    height_unit: str | None = None,
) -> Terrain:
    """Return `terrain` with those options of `load_terrain` applied that are not None."""
    if cell_size is not None:
        sizes = np.ravel(cell_size).astype(float)
        if len(sizes) not in (1, 2) or not ((sizes > 0) & (sizes < np.inf)).all():
            raise InputError(f"cell_size={cell_size} must be one or two positive numbers of meters")
        terrain = replace(terrain, cell_size_m=(float(sizes[0]), float(sizes[-1])))
    if height_unit is not None:
        if height_unit not in METERS_PER_UNIT:
            raise InputError(f"height_unit={height_unit!r} is unknown; use m, ft or us-ft")
        terrain = replace(terrain, meters_per_height_unit=METERS_PER_UNIT[height_unit])
    return terrain if obstacles is None else _add_obstacles(terrain, obstacles)


def _add_obstacles(terrain: Terrain, source: GridSource) -> Terrain:
    """Return `terrain` with the obstacles of a GeoJSON file, or of a grid's nonzero cells."""
    if isinstance(source, str | Path) and Path(source).suffix.lower() in (".geojson", ".json"):
        obstacles = terrain.get_georeference(needs_crs=False).rasterize_geojson(Path(source))
    else:
        mask = _read_grid(source, nodata=[np.nan])
        _check_same_grid(mask, terrain)
        obstacles = np.abs(mask.heights) > 0 if mask.obstacles is None else mask.obstacles
    if terrain.obstacles is not None:
        obstacles = obstacles | terrain.obstacles
    return replace(terrain, obstacles=obstacles)


def generate_terrain(size: int, seed: int) -> Terrain:
    """Return `size` x `size` cells of hills from 0 to 1,500 m, made of low-pass filtered noise."""
    spectrum = np.fft.rfft2(np.random.default_rng(seed).standard_normal((size, size)))
    frequencies = np.hypot(np.fft.fftfreq(size)[:, None], np.fft.rfftfreq(size))
    heights = np.fft.irfft2(spectrum / np.hypot(frequencies, 1 / 128) ** 2.2, (size, size))
    heights = 1_500 * (heights - heights.min()) / np.ptp(heights)
    return Terrain(f"generated hills {seed}", heights, cell_size_m=(CELL_SIZE_M, CELL_SIZE_M))


def _check_same_grid(mask: Terrain, terrain: Terrain) -> None:
    shape = terrain.heights.shape
    if mask.heights.shape != shape:
        raise InputError(
            f"the obstacles in {mask.name} have shape {mask.heights.shape}, but {terrain.name} "
            f"has {shape}; pass a mask of the same shape"
        )
    if not (mask.georeference and terrain.georeference):
        return
    is_lonlat = mask.has_crs and terrain.has_crs
    corners = np.array([(0, 0), (0, shape[1] - 1), (shape[0] - 1, 0)])
    locate_cells = mask.georeference.compute_lonlat if is_lonlat else mask.georeference.compute_xy
    message = f"{mask.name} covers other ground than {terrain.name}; warp it to that grid"
    try:
        cells = [terrain.georeference.find_cell(x, y, is_lonlat) for x, y in locate_cells(corners)]
    except InputError as error:
        raise InputError(message) from error
    if not np.array_equal(cells, corners):
        raise InputError(message)


def _read_grid(source: GridSource, nodata: list[float], variable: str | None = None) -> Terrain:
    if not isinstance(source, str | Path):
        return _convert_array("the array", np.asanyarray(source), nodata)
    path = Path(source)
    if not path.exists():
        raise InputError(f"{path} does not exist; check the path")
    if path.suffix.lower() == ".map":
        return _read_movingai_map(path)
    if path.suffix.lower() != ".npy":
        return _read_raster(path, nodata, variable)
    try:
        array = np.lib.format.open_memmap(path, "r")
    except ValueError as error:
        raise InputError(f"{path} is not an array of numbers ({error}); save it again") from error
    return _convert_array(path.name, array, nodata)


def _check_size(name: str, row_count: int, column_count: int) -> None:
    if not 0 < row_count * column_count <= MAX_CELLS:
        raise InputError(
            f"{name} has {row_count:,} x {column_count:,} cells; pass 1 to {MAX_CELLS:,} cells"
        )


def _convert_array(name: str, array: np.ndarray, nodata: list[float]) -> Terrain:
    if array.ndim != 2 or array.dtype.kind not in "biuf":
        raise InputError(f"{name} holds {array.dtype} of shape {array.shape}; pass a 2D grid")
    _check_size(name, *array.shape)
    heights = np.array(array, np.float64, order="C")
    if np.ma.is_masked(array):
        heights[np.ma.getmaskarray(array)] = np.nan
    _mask_nodata(name, heights, nodata)
    return Terrain(name, heights)


def _read_movingai_map(path: Path) -> Terrain:
    text = path.read_text(encoding="utf-8-sig", errors="replace")
    if not (header := MOVINGAI_HEADER.match(text)):
        raise InputError(f"{path} lacks a MovingAI header: type, height, width and map")
    row_count, column_count = map(int, header.groups())
    _check_size(str(path), row_count, column_count)
    lines = text[header.end() :].split()
    if len(lines) != row_count or any(len(line) != column_count for line in lines):
        raise InputError(
            f"{path} does not have the {row_count} rows of {column_count} cells that it declares"
        )
    cells = np.array(lines).view("U1").reshape(row_count, column_count)
    obstacles = np.isin(cells, MOVINGAI_BLOCKED)
    if len(unknown := cells[~obstacles & ~np.isin(cells, MOVINGAI_FREE)]):
        raise InputError(f"{path} has the unknown cell '{unknown[0]}'; use '.' or '@'")
    return Terrain(path.name, np.zeros(cells.shape), obstacles)


def _read_raster(path: Path, nodata: list[float], variable: str | None) -> Terrain:
    import rasterio

    try:
        with warnings.catch_warnings(
            action="ignore", category=rasterio.errors.NotGeoreferencedWarning
        ):
            with rasterio.open(path) as container:
                dataset_name = _find_dataset_name(path, container, variable)
            with rasterio.open(dataset_name) as raster:
                return _convert_raster(path, raster, nodata)
    except rasterio.errors.RasterioError as error:
        cause = error.__cause__ or error
        raise InputError(f"{path} is corrupt or not a raster ({cause}); check the file") from error


def _find_dataset_name(path: Path, container: Any, variable: str | None) -> str | Path:
    """Return what GDAL opens for `variable`. It lists no subdatasets if the file has only one."""
    datasets = {name.rsplit(":", 1)[-1].lstrip("/"): name for name in container.subdatasets}
    if container.count:
        datasets[container.tags(1).get("NETCDF_VARNAME", "")] = path
    if variable is None and container.count:
        return path
    if variable not in datasets:
        names = ", ".join(filter(None, datasets))
        if not names:
            raise InputError(f"{path} has no named variables; pass a raster without --variable")
        raise InputError(f"{path} has the variables {names}; choose one with --variable NAME")
    return datasets[variable]


def _convert_raster(path: Path, raster: Any, nodata: list[float]) -> Terrain:
    from .georeference import WGS84, Georeference

    alpha_bands = [band for band in raster.indexes if raster.colorinterp[band - 1].name == "alpha"]
    bands = [band for band in raster.indexes if band not in alpha_bands]
    if len(bands) != 1:
        raise InputError(f"{path} has {len(bands)} bands; pass a raster with one")
    (band,) = bands
    _check_size(str(path), *raster.shape)
    heights = raster.read(band, out_dtype=np.float64)
    # GDAL's mask reflects only one of a mask band, the nodata value and an 8- or 16-bit alpha band.
    heights[raster.read_masks(band) == 0] = np.nan
    if (declared_nodata := raster.nodatavals[band - 1]) is not None:
        heights[heights == declared_nodata] = np.nan
    for alpha_band in alpha_bands:
        heights[~(raster.read(alpha_band) > 0)] = np.nan
    _mask_nodata(str(path), heights, nodata, raster.scales[band - 1], raster.offsets[band - 1])

    crs = raster.crs
    transform = raster.transform
    if raster.driver == "netCDF" and (lonlat_transform := _find_lonlat_transform(path, raster)):
        crs = crs or WGS84
        transform = lonlat_transform
    if not (crs and (crs.is_geographic or crs.is_projected)):
        crs = None
    georeference = None
    if not transform.is_identity:
        georeference = Georeference(path.name, raster.shape, transform, crs)

    meters_per_unit: float | None = 1.0
    if unit := raster.units[band - 1]:
        meters_per_unit = METERS_PER_UNIT.get(unit.strip().lower())
    elif crs and crs.is_projected and crs.linear_units_factor[1] != 1:
        meters_per_unit = None  # a grid in feet may have its heights in feet or in meters
    return Terrain(path.name, heights, None, georeference, None, meters_per_unit)


def _find_lonlat_transform(path: Path, raster: Any) -> Any:
    """Return the transform to degrees if a NetCDF grid has a CF latitude axis, or else None.

    GDAL takes a variable's last dimension as x, even if that is the latitude.
    """
    import rasterio

    swapped = rasterio.Affine(0, 1, 0, 1, 0, 0) @ raster.transform
    for key, unit in raster.tags().items():
        if key.endswith("#units") and CF_LATITUDE_UNIT.fullmatch(unit):
            with rasterio.open(f'netcdf:"{path}":{key.removesuffix("#units")}') as axis:
                latitudes = axis.read(1)
            corner_cells = np.array([(0.5, raster.width - 0.5), (0.5, raster.height - 0.5)])
            for transform in (raster.transform, swapped):
                extent = sorted((transform @ tuple(corner_cells))[1])
                if np.allclose(extent, (latitudes.min(), latitudes.max()), atol=1e-4):
                    return transform
    return None


def _mask_nodata(
    name: str, values: np.ndarray, nodata: list[float], scale: float = 1.0, offset: float = 0.0
) -> None:
    """Set the missing cells of the stored `values` to NaN, then apply `scale` and `offset`."""
    values[np.isinf(values)] = np.nan
    for value in nodata:
        # Float32's limit is usually typed with six digits, as -3.40282e+38.
        tolerance = 1e-5 if abs(value) > 1e30 else 1e-6
        matches = np.isclose(values, value, tolerance, atol=0)
        if not matches.any():
            matches = np.isclose(values * scale + offset, value, tolerance, atol=0)
        values[matches] = np.nan
    if not np.isnan(nodata).any():
        suspect = _find_undeclared_nodata(values, scale, offset)
        if suspect is not None:
            text = repr(suspect).removesuffix(".0")
            raise InputError(
                f"{name} has cells of {text}, which look like undeclared missing data; add "
                f"--nodata {text} to block them, or --nodata nan if they are real values"
            )
    if (scale, offset) != (1, 0):
        values *= scale
        values += offset


def _find_undeclared_nodata(values: np.ndarray, scale: float, offset: float) -> float | None:
    """Return a stored value that probably marks missing data, and would attract the route."""
    for reduce, sign in ((np.fmin.reduce, 1), (np.fmax.reduce, -1)):
        extreme = float(reduce(values, axis=None))
        height = extreme * scale + offset
        if abs(height) > MAX_HEIGHT or abs(height) == 9_999:
            return extreme
        if extreme in AMBIGUOUS_NODATA:
            nearest = reduce(values, axis=None, where=values != extreme, initial=np.nan)
            if sign * (nearest - extreme) > MIN_NODATA_GAP:
                return extreme
    borders = (values[0], values[-1], values[:, 0], values[:, -1])
    if any((border == 0).all() for border in borders):
        lowest = np.nanmin(values, where=values != 0, initial=np.inf)
        if lowest * scale > MIN_ZERO_BORDER_GAP and lowest < np.nanmax(values):
            return 0.0
    return None
