"""Training batches: scenes with augmented terrain, solved again and shown in eight symmetries."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import count

import numba
import numpy as np
import torch
from scipy import ndimage

from ..jit import njit
from .config import GRID_SIZE
from .problem import CELL_SIZE_M, Scene, build_network_input
from .scenes import SceneSet
from .search import Search, compute_cost_to_go

# Solving is slower than a GPU update, so each block of batches is shown in four symmetries.
BLOCK_BATCHES = 4
SYMMETRIES_PER_SCENE = 4
BLOCK_UPDATES = BLOCK_BATCHES * SYMMETRIES_PER_SCENE
# Tile cells per scene cell in a resampled crop. Coarser cells make more rugged relief.
MIN_STRIDE = 0.6
MAX_STRIDE = 8.0
EXAMPLE_CHANNELS = {"seg": 6, "reg": 4}


def normalize_range(heights: np.ndarray) -> np.ndarray:
    """Scale `heights` to [0, 1]. A flat grid becomes 0."""
    return (heights - heights.min()) / max(np.ptp(heights), 1e-9)


@njit(cache=True, nogil=True)
def resample_tile(tile: np.ndarray, matrix: np.ndarray, center: np.ndarray) -> np.ndarray:
    """Interpolate `tile`, mirrored at its edges, at `center + matrix @ offset` for each cell.

    Equal to `ndimage.affine_transform(order=1, mode="mirror")`, which is too slow to feed a GPU.
    """
    last_row = tile.shape[0] - 1
    last_column = tile.shape[1] - 1
    crop = np.empty((GRID_SIZE, GRID_SIZE), np.float32)
    for row in range(GRID_SIZE):
        row_offset = row - GRID_SIZE / 2
        for column in range(GRID_SIZE):
            column_offset = column - GRID_SIZE / 2
            y = center[0] + matrix[0, 0] * row_offset + matrix[0, 1] * column_offset
            x = center[1] + matrix[1, 0] * row_offset + matrix[1, 1] * column_offset
            y = abs(y - 2 * last_row * np.rint(y / (2 * last_row)))
            x = abs(x - 2 * last_column * np.rint(x / (2 * last_column)))
            top = min(int(y), last_row - 1)
            left = min(int(x), last_column - 1)
            upper = tile[top, left] + (x - left) * (tile[top, left + 1] - tile[top, left])
            lower = tile[top + 1, left] + (x - left) * (
                tile[top + 1, left + 1] - tile[top + 1, left]
            )
            crop[row, column] = upper + (y - top) * (lower - upper)
    return crop


def sample_relief(scenes: SceneSet, index: int, rng: np.random.Generator) -> np.ndarray:
    """Return heights in [0, 1]: scene `index`'s crop, or a rotated and rescaled one of its tile."""
    placement = scenes.placements[index]
    tile = scenes.tiles[placement.tile]
    if rng.random() < 0.65:
        max_stride = min(MAX_STRIDE, 1.5 * min(tile.shape) / GRID_SIZE)
        stride = MIN_STRIDE * (max_stride / MIN_STRIDE) ** rng.random()
        angle = rng.uniform(0, 2 * np.pi)
        rotation = np.array([(np.cos(angle), -np.sin(angle)), (np.sin(angle), np.cos(angle))])
        matrix = rotation * stride * rng.lognormal(0, 0.1, 2)
        crop = resample_tile(tile, matrix, np.add(placement.corner, GRID_SIZE / 2))
        if crop.min() >= 0 and crop.max() <= 1:  # false if it reaches missing data
            return normalize_range(crop)
    top, left = placement.corner
    return normalize_range(tile[top : top + GRID_SIZE, left : left + GRID_SIZE])


def augment_relief(relief: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return heights in meters. Only their shape matters, as the cost scales them to the crop."""
    if rng.random() < 0.25:  # a high-pass filter: dissected hills with no regional trend
        size = int(rng.integers(16, 80))
        trend = ndimage.uniform_filter(ndimage.uniform_filter(relief, size), size)
        relief = normalize_range(relief - np.float32(rng.uniform(0.5, 1)) * trend)
    if rng.random() < 0.15:
        relief = -relief
    if rng.random() < 0.2:
        ramps = np.linspace(0, rng.normal(0, 0.4, 2), GRID_SIZE, dtype=np.float32)
        relief = relief + ramps[:, :1] + ramps[:, 1]
    relief = normalize_range(relief)
    if rng.random() < 0.15:  # terraces and cliffs, by a random increasing map of the heights
        levels = rng.lognormal(0, 1, 8).cumsum()
        relief = normalize_range(np.interp(relief, np.linspace(0, 1, 8), levels).astype(np.float32))
    if rng.random() < 0.55:  # broad plains with peaks, or plateaus with gorges
        relief **= np.float32(rng.lognormal(0.15, 0.45))
    water_level = np.quantile(relief[::8, ::8], rng.uniform(0, 0.6))
    water = (relief < water_level) & (rng.random() < 0.22)
    if rng.random() < 0.4:  # radar noise and rounding to whole meters, which low relief magnifies
        noise = rng.standard_normal(relief.shape, np.float32)
        noise = ndimage.uniform_filter(noise, int(rng.integers(2, 5)))
        range_m = 60 * 10 ** rng.random()
        relief = np.rint(range_m * relief + rng.uniform(2, 7) * noise) / range_m
    if water.any():  # noise on the shore may lie below the water level
        lowest = water_level - 0.15 * rng.random() ** 2
        relief = np.where(water, water_level, relief.clip(lowest))
    range_m = 0 if rng.random() < 0.01 else 1_000
    return range_m * normalize_range(relief).astype(np.float64)


def compute_sampling_cdf(scenes: SceneSet) -> np.ndarray:
    """Weigh each scene by its tile's side, because a small tile's scenes repeat its ground."""
    cdf = np.sqrt([scenes.tiles[placement.tile].size for placement in scenes.placements]).cumsum()
    return cdf / cdf[-1]


def sample_scene(scenes: SceneSet, cdf: np.ndarray, rng: np.random.Generator) -> Scene:
    """Return a stored scene's obstacles and endpoints on augmented terrain."""
    index, other_index = cdf.searchsorted(rng.random(2))
    scene = scenes[index]
    if rng.random() < 0.08:  # as when a grid that is not square is padded with obstacles
        scene.blocked[rng.integers(max(scene.start[0], scene.goal[0]), GRID_SIZE) + 1 :] = True
    relief = sample_relief(scenes, index, rng)
    if rng.random() < 0.3:
        relief += rng.random() * sample_relief(scenes, other_index, rng).T
    return scene._replace(heights=augment_relief(relief, rng))


def write_example(scenes: SceneSet, cdf: np.ndarray, example: np.ndarray, seed: list[int]) -> None:
    """Fill `example` with the input and the cost-to-go, and for Seg the other two labels."""
    rng = np.random.default_rng(seed)
    while True:
        scene = sample_scene(scenes, cdf, rng)
        cost_to_go = compute_cost_to_go(scene)
        if np.isfinite(cost_to_go[scene.start]):
            break
    example[:3] = build_network_input(*scene)[0]
    example[3] = cost_to_go
    if len(example) == EXAMPLE_CHANNELS["seg"]:
        search = Search(scene, scene.start)
        example[4] = search.get_costs()
        example[5] = 0
        example[5][*np.asarray(search.trace_route(scene.goal)).T] = 1


def generate_batches(
    scenes: SceneSet, model: str, batch_size: int, seed: int, first_update: int, device: str
) -> Iterator[torch.Tensor]:
    """Yield (batch_size, channels, 256, 256) batches from `first_update`, which starts a block.

    Channels 0 to 2 are the network's input and 3 is the cost-to-go. For Seg, 4 is the cost from
    the start and 5 marks the optimal route. Costs are in units of CELL_SIZE_M, and -1 where a
    cell is unreachable. Threads solve the next block while this one is in use.
    """
    shape = (BLOCK_BATCHES * batch_size, EXAMPLE_CHANNELS[model], GRID_SIZE, GRID_SIZE)
    write = partial(write_example, scenes, compute_sampling_cdf(scenes))
    executor = ThreadPoolExecutor(numba.get_num_threads())

    def submit_block(block_index: int) -> tuple[torch.Tensor, Iterator[None]]:
        block = torch.empty(shape, pin_memory=device == "cuda")
        seeds = ([seed, block_index, example_index] for example_index in count(1))
        return block, executor.map(write, block.numpy(), seeds)

    try:
        pending = submit_block(first_update // BLOCK_UPDATES)
        for block_index in count(first_update // BLOCK_UPDATES):
            block, results = pending
            pending = submit_block(block_index + 1)
            list(results)  # waits for the threads
            block = block.to(device, non_blocking=True)
            block[:, 3:5] = (block[:, 3:5] / CELL_SIZE_M).nan_to_num(posinf=-1)
            rng = np.random.default_rng([seed, block_index])
            symmetries = rng.permuted(np.tile(np.arange(8), (BLOCK_BATCHES, 1)), axis=1)
            for pass_symmetries in symmetries.T[:SYMMETRIES_PER_SCENE]:
                for batch, symmetry in zip(block.split(batch_size), pass_symmetries, strict=True):
                    yield (batch.mT if symmetry > 3 else batch).rot90(int(symmetry), (2, 3))
    finally:
        executor.shutdown(cancel_futures=True)
