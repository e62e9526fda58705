"""Sets of scenes with their optimal routes: sampling them from terrain, and their file format."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, NotRequired, TypedDict, cast

import numba
import numpy as np
from tqdm import tqdm

from ..errors import InputError
from ..jit import njit
from ..paths import ROUTES
from ..storage import compute_sha256, read_arrays, write_arrays
from .config import SPLITS
from .problem import Cell, Scene, decode_heights, encode_heights
from .search import plan_exact
from .terrain import Terrain

SCENE_DIRECTORY = ROUTES / "scenes"
# The PASSAGE benchmark's sampling limits.
MAX_ATTEMPTS = 100
MAX_COVERAGE = 0.3  # fraction of cells under obstacles
MAX_SHAPES = 200
MAX_REJECTED_SHAPES = 10  # in a row
MAX_EXPONENT = 80


class SceneSetRecord(TypedDict):
    split: str
    side: int  # cells per side of each scene
    sources: list[str]  # names of the rasters
    starts: str
    seed: NotRequired[int]
    clear_share: NotRequired[float]  # `SceneConfig.obstacle_free_fraction`
    digest: NotRequired[str]  # of the stored arrays


class SceneSetFingerprint(TypedDict):
    split: str
    side: int
    sources: list[str]
    starts: str
    digest: str | None  # None if the scenes were not loaded from a file
    count: int


@dataclass(frozen=True)
class SceneConfig:
    seed: int = 42
    starts: str = "uniform"  # or "published": at the cell nearest to a random height
    obstacle_free_fraction: float = 0.2


class Placement(NamedTuple):
    """A scene as a crop of a tile that it shares with other scenes."""

    tile: int
    corner: Cell  # top left
    start: Cell
    goal: Cell
    obstacle_bits: np.ndarray
    route: np.ndarray  # an optimal one


@dataclass(frozen=True)
class SceneSet:
    record: SceneSetRecord
    tiles: Sequence[np.ndarray]  # heights, encoded as in the networks' input
    placements: Sequence[Placement]

    def __len__(self) -> int:
        return len(self.placements)

    def __getitem__(self, index: int) -> Scene:
        size = self.record["side"]
        placement = self.placements[index]
        top, left = placement.corner
        heights = decode_heights(self.tiles[placement.tile][top : top + size, left : left + size])
        blocked = np.unpackbits(placement.obstacle_bits, count=size**2).reshape(size, size)
        return Scene(heights, blocked.view(bool), placement.start, placement.goal)

    @property
    def fingerprint(self) -> SceneSetFingerprint:
        return SceneSetFingerprint(
            split=self.record["split"],
            side=self.record["side"],
            sources=self.record["sources"],
            starts=self.record["starts"],
            digest=self.record.get("digest"),
            count=len(self),
        )

    def save(self, path: Path) -> None:
        placements = self.placements
        table = [(item.tile, *item.corner, *item.start, *item.goal) for item in placements]
        arrays = {
            "tile_shapes": np.array([tile.shape for tile in self.tiles]),
            "heights": np.concatenate([tile.ravel() for tile in self.tiles]),
            "table": np.array(table, np.int32),
            "obstacle_bits": np.array([item.obstacle_bits for item in placements]),
            "route_lengths": np.array([len(item.route) for item in placements]),
            "routes": np.concatenate([item.route for item in placements], dtype=np.int16),
        }
        record = {**self.record, "digest": compute_sha256(*arrays.values())}
        write_arrays(path, "route scenes", record, arrays)


def get_scene_path(tag: str, split: str, size: int) -> Path:
    return SCENE_DIRECTORY / tag / f"{split}-{size}.npz"


def load_scenes(path: Path, max_count: int | None = None) -> SceneSet:
    """Read the first `max_count` scenes, or all, of a file that prepare_routes.py wrote."""
    if not path.exists():
        raise InputError(f"{path} does not exist; create these scenes with prepare_routes.py")
    record, arrays = read_arrays(path, "route scenes")
    shapes = arrays["tile_shapes"]
    flat_tiles = np.split(arrays["heights"], shapes.prod(axis=1).cumsum()[:-1])
    tiles = [tile.reshape(shape) for tile, shape in zip(flat_tiles, shapes, strict=True)]
    routes = np.split(arrays["routes"], arrays["route_lengths"].cumsum()[:-1])
    placements = [
        Placement(tile, (top, left), (row, column), (goal_row, goal_column), bits, route)
        for (tile, top, left, row, column, goal_row, goal_column), bits, route in zip(
            arrays["table"][:max_count].tolist(), arrays["obstacle_bits"], routes, strict=False
        )
    ]
    return SceneSet(cast(SceneSetRecord, record), tiles, placements)


class _Tile:
    def __init__(self, terrain: Terrain, index_by_height: bool) -> None:
        if terrain.obstacles is not None:
            raise InputError(f"{terrain.name} has obstacles but no heights; pass elevation rasters")
        self.heights = encode_heights(terrain.heights)
        if index_by_height:
            self._sorted_heights, self._flat_indices = np.unique(self.heights, return_index=True)

    def find_nearest_cell(self, height: float) -> np.ndarray:
        """Return the (row, column) whose encoded height is closest to `height`."""
        above = max(1, int(np.searchsorted(self._sorted_heights, np.float32(height))))
        differences = abs(self._sorted_heights[above - 1 : above + 1] - height)
        nearest = above - 1 + np.nan_to_num(differences, nan=np.inf).argmin()
        return np.array(divmod(self._flat_indices[nearest], self.heights.shape[1]))


def sample_scenes(
    terrains: list[Terrain], split: str, size: int, count: int, config: SceneConfig
) -> SceneSet:
    """Sample `count` scenes of `size` x `size` cells. A smaller count gives a prefix of them."""
    names = [terrain.name for terrain in terrains]
    tiles = [_Tile(terrain, config.starts == "published") for terrain in terrains]

    def sample_placement(index: int) -> Placement:
        rng = np.random.default_rng([config.seed, size, SPLITS.index(split), index])
        for _ in range(MAX_ATTEMPTS):
            if placement := _attempt_placement(tiles, size, config, rng):
                return placement
        raise InputError(
            f"{MAX_ATTEMPTS} crops of {size} x {size} from {', '.join(names)} all had missing data "
            "or heights outside -430 to 8,767 m; fill the holes, or pass other rasters"
        )

    with ThreadPoolExecutor(numba.get_num_threads()) as executor:
        results = executor.map(sample_placement, range(count))
        placements = list(
            tqdm(results, f"{split} {size}", count, leave=False, delay=2, disable=None)
        )
    record = SceneSetRecord(
        split=split,
        side=size,
        sources=names,
        seed=config.seed,
        starts=config.starts,
        clear_share=config.obstacle_free_fraction,
    )
    return SceneSet(record, [tile.heights for tile in tiles], placements)


def _attempt_placement(
    tiles: list[_Tile], size: int, config: SceneConfig, rng: np.random.Generator
) -> Placement | None:
    """Return None if the crop has missing or out-of-range heights, or if it has no route."""
    tile_index = int(rng.integers(len(tiles)))
    tile = tiles[tile_index]
    last_corner = np.subtract(tile.heights.shape, size)
    if config.starts == "published":
        cell = tile.find_nearest_cell(rng.random())
        corner = rng.integers((cell - size + 1).clip(0), np.minimum(cell, last_corner) + 1)
        start_index = int((cell - corner) @ (size, 1))
    else:
        corner = rng.integers(last_corner + 1)
        start_index = int(rng.integers(size**2))
    top, left = corner.tolist()
    crop = tile.heights[top : top + size, left : left + size]
    if not (crop.min() >= 0 and crop.max() <= 1):  # also for NaN
        return None
    start = divmod(start_index, size)
    goal = divmod((start_index + int(rng.integers(1, size**2))) % size**2, size)
    coverage = rng.uniform(0, MAX_COVERAGE)
    if rng.random() < config.obstacle_free_fraction:
        coverage = 0.0
    blocked = sample_obstacles(size, coverage, start, goal, rng)
    route = plan_exact(Scene(decode_heights(crop), blocked, start, goal)).cells
    if route is None:
        return None
    obstacle_bits = np.packbits(blocked)
    return Placement(tile_index, (top, left), start, goal, obstacle_bits, route.astype(np.int16))


@njit(cache=True, nogil=True)
def sample_obstacles(
    size: int, coverage: float, start: Cell, goal: Cell, rng: np.random.Generator
) -> np.ndarray:
    """Add superellipses until the next would block more than the fraction `coverage` of cells."""
    blocked = np.zeros((size, size), np.bool_)
    blocked_count = 0
    shape_count = 0
    rejected_count = 0
    while coverage and shape_count < MAX_SHAPES and rejected_count < MAX_REJECTED_SHAPES:
        cells = _sample_superellipse(size, rng)
        if start in cells or goal in cells:
            rejected_count += 1
            continue
        for cell in cells:
            if not blocked[cell]:
                blocked_count += 1
        if blocked_count > coverage * size**2:
            break
        for cell in cells:
            blocked[cell] = True
        shape_count += 1
        rejected_count = 0
    return blocked


@njit(cache=True, nogil=True)
def _sample_superellipse(size: int, rng: np.random.Generator) -> list[Cell]:
    half_width = max(1.0, rng.integers(size // 50, size // 4 + 1) / 2)
    half_height = max(1.0, rng.integers(size // 50, size // 4 + 1) / 2)
    center_row = int(rng.integers(0, size))
    center_column = int(rng.integers(0, size))
    angle = rng.uniform(0, np.pi)
    exponent = MAX_EXPONENT ** rng.random()
    cosine = np.cos(angle)
    sine = np.sin(angle)
    radius = int(np.hypot(half_width, half_height))
    cells = []
    for row in range(max(0, center_row - radius), min(size, center_row + radius + 1)):
        for column in range(max(0, center_column - radius), min(size, center_column + radius + 1)):
            x = abs((column - center_column) * cosine + (row - center_row) * sine) / half_width
            y = abs((row - center_row) * cosine - (column - center_column) * sine) / half_height
            # The first two tests avoid most of the slow powers.
            if x + y <= 1 or (max(x, y) <= 1 and x**exponent + y**exponent <= 1):
                cells.append((row, column))
    return cells
