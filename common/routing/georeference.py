"""Where a raster lies on the ground: coordinates, true cell sizes and vector obstacles."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from rasterio import Affine, features, warp
from rasterio._err import CPLE_BaseError  # GDAL's errors have no public class
from rasterio.crs import CRS
from rasterio.errors import RasterioError

from ..errors import InputError
from ..storage import parse_json
from .problem import Cell

WGS84 = CRS.from_epsg(4326)
EQUATORIAL_RADIUS_M = 6_378_137.0
ECCENTRICITY_SQUARED = 6.69437999014e-3
MAX_SCALE_ERROR = 0.02  # relative; UTM, national grids and regional Albers projections are within


@dataclass(frozen=True)
class Georeference:
    name: str  # of the raster, for error messages
    shape: tuple[int, int]
    transform: Affine  # from (column, row) to the raster's own coordinates
    crs: CRS | None  # geographic or projected

    def find_cell(self, x: float, y: float, is_lonlat: bool) -> Cell:
        """Return the cell at a point in WGS 84 degrees, or else in the raster's own coordinates."""
        point = self._project_lonlat(x, y) if is_lonlat else (x, y)
        for shift in self._list_longitude_shifts():
            column, row = ~self.transform @ (point[0] + shift, point[1])
            if 0 <= row < self.shape[0] and 0 <= column < self.shape[1]:
                return math.floor(row), math.floor(column)
        center = np.array([self.shape]) // 2
        center_x, center_y = (self.compute_lonlat if is_lonlat else self.compute_xy)(center)[0]
        raise InputError(
            f"the point {x:.10g},{y:.10g} is off the grid of {self.name}, whose center is "
            f"{center_x:.4f},{center_y:.4f}; pass {'LON,LAT' if is_lonlat else 'X,Y'} inside it"
        )

    def compute_xy(self, cells: np.ndarray) -> np.ndarray:
        """Return the centers of (count, 2) `cells` in the raster's own coordinates."""
        return np.transpose(self.transform @ (cells[:, 1] + 0.5, cells[:, 0] + 0.5))

    def compute_lonlat(self, cells: np.ndarray) -> np.ndarray:
        """Return the centers of (count, 2) `cells` in WGS 84 degrees, not wrapped to any range."""
        try:
            points = np.transpose(warp.transform(self.crs, WGS84, *self.compute_xy(cells).T))
        except CPLE_BaseError:
            points = np.array(np.inf)
        if not np.isfinite(points).all():
            raise InputError(f"{self.name} has cells with no WGS 84 coordinates; reproject it")
        return points

    def compute_step_lengths(self) -> np.ndarray:
        """Return horizontal meters by [row, row step + 1, column step + 1].

        A projection's own units are used if they are true to the ground. Otherwise, as for degrees
        and Web Mercator, each row's steps are measured on the WGS 84 ellipsoid.
        """
        assert self.crs
        last_column = self.shape[1] - 1
        columns = (0, last_column / 2, last_column)
        measured = np.array([self._measure_ground_lengths(column) for column in columns])
        if self.crs.is_projected:
            row_steps, column_steps = np.mgrid[-1:2, -1:2]
            linear = Affine(*self.transform[:2], 0, *self.transform[3:5], 0)
            lengths = np.hypot(*(linear @ (column_steps, row_steps)))
            lengths *= self.crs.linear_units_factor[1]
            if np.isclose(measured, lengths, MAX_SCALE_ERROR).all(where=measured > 0):
                return np.broadcast_to(lengths, measured.shape[1:])
        if not np.allclose(measured, measured[1], MAX_SCALE_ERROR, atol=1e-3):
            raise InputError(
                f"the cells of {self.name} vary in size along a row; reproject it, e.g. to UTM"
            )
        # A step that leaves the grid is never taken, and any positive length will do.
        return np.where(measured[1] > 0, measured[1], measured[1].max(initial=1))

    def rasterize_geojson(self, path: Path) -> np.ndarray:
        """Return a mask of the cells that any geometry in the GeoJSON file `path` touches."""
        document = parse_json(path)
        mask = np.zeros(self.shape, np.uint8)
        try:
            geometries = list(_iterate_geometries(document))
            if not geometries:
                return mask.view(bool)
            if self.crs:
                # RFC 7946 allows only WGS 84, but GDAL and QGIS write other systems with "crs".
                source_crs = document["crs"]["properties"]["name"] if document.get("crs") else WGS84
                geometries = warp.transform_geom(source_crs, self.crs, geometries)
            for shift in self._list_longitude_shifts():
                transform = Affine.translation(shift, 0) @ self.transform
                features.rasterize(
                    geometries, out=mask, transform=transform, all_touched=True, skip_invalid=False
                )
        except (CPLE_BaseError, RasterioError, LookupError, TypeError, ValueError) as error:
            raise InputError(
                f"{path} is not valid GeoJSON in longitude and latitude ({error}); export it again"
            ) from error
        if not mask.any():
            raise InputError(f"no geometry in {path} touches {self.name}; check its coordinates")
        return mask.view(bool)

    def _project_lonlat(self, longitude: float, latitude: float) -> tuple[float, float]:
        """Return the point in the raster's own coordinates, or NaN if it has none."""
        if not (abs(longitude) <= 360 and abs(latitude) <= 90):
            return math.nan, math.nan
        try:
            (x,), (y,) = warp.transform(WGS84, self.crs, [longitude], [latitude])
        except CPLE_BaseError:
            return math.nan, math.nan
        return x, y

    def _list_longitude_shifts(self) -> tuple[int, ...]:
        """A raster in degrees may number its longitudes past 180 or below -180."""
        return (0, 360, -360) if self.crs and self.crs.is_geographic else (0,)

    def _measure_ground_lengths(self, column: float) -> np.ndarray:
        """Return the (rows, 3, 3) step lengths in meters from `column`; 0 if a step has no row."""
        row_count = self.shape[0]
        cells = np.stack(np.meshgrid(range(row_count), column + np.arange(-1, 2), indexing="ij"), 2)
        longitudes, latitudes = np.radians(self.compute_lonlat(cells.reshape(-1, 2))).T
        radii = EQUATORIAL_RADIUS_M / np.sqrt(1 - ECCENTRICITY_SQUARED * np.sin(latitudes) ** 2)
        geocentric = radii * [
            np.cos(latitudes) * np.cos(longitudes),
            np.cos(latitudes) * np.sin(longitudes),
            np.sin(latitudes) * (1 - ECCENTRICITY_SQUARED),
        ]
        points = geocentric.T.reshape(row_count, 3, 3)
        chords = np.zeros((row_count, 3, 3))
        chords[:, 1] = np.linalg.norm(points - points[:, 1:2], axis=2)
        chords[:-1, 2] = np.linalg.norm(points[1:] - points[:-1, 1:2], axis=2)
        chords[1:, 0] = chords[:-1, 2, ::-1]
        return 2 * EQUATORIAL_RADIUS_M * np.arcsin(chords / (2 * EQUATORIAL_RADIUS_M))


def _iterate_geometries(geojson: Any) -> Iterator[dict[str, Any]]:
    """Yield the geometries of any GeoJSON object, without the null and empty ones."""
    match geojson:
        case {"features": members} | {"geometries": members}:
            for member in members:
                yield from _iterate_geometries(member)
        case {"geometry": geometry}:
            if geometry:
                yield from _iterate_geometries(geometry)
        case {"type": _, "coordinates": coordinates}:
            if coordinates:
                yield geojson
        case _:
            raise ValueError("an object is neither a feature nor a geometry")
