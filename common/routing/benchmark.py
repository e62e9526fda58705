"""The exact planner against SciPy, scikit-image and tcod, on the same scenes and one thread."""

from collections.abc import Callable
from functools import partial
from itertools import product
from pathlib import Path
from typing import TypedDict

import numpy as np
from scipy.sparse import csr_array
from scipy.sparse.csgraph import dijkstra

from ..errors import InputError
from ..timing import time_interleaved
from .problem import (
    CELL_SIZE_M,
    FASTEST_SLOPE,
    MAX_SPEED_M_S,
    PASSAGE_COST,
    SLOPE_PENALTY,
    CostModel,
    Scene,
    compute_height_scale,
    compute_route_cost,
)
from .search import SQRT2, plan_exact
from .terrain import Terrain, generate_terrain, load_terrain

SCENE_COUNTS = {256: 24, 2_048: 2}  # by cells per side


class RouteTiming(TypedDict):
    cost: str
    side: int
    ms: dict[str, float]  # per route, by planner; this project's is "ours"
    largest_excess: dict[str, float]  # of a route's cost relative to SciPy's, by planner
    speedup: float  # over the fastest baseline


class RouteBenchmark(TypedDict):
    terrain: str
    rounds: int
    rows: list[RouteTiming]


def compute_passage_factors(scene: Scene) -> np.ndarray:
    lowest, factor_per_unit = compute_height_scale(scene.heights)
    return np.where(scene.blocked, np.inf, 1 + factor_per_unit * (scene.heights - lowest))


def build_graph(scene: Scene, cost: CostModel = PASSAGE_COST) -> csr_array:
    """Return the permitted steps as a sparse adjacency matrix over flat cell indices."""
    shape = scene.heights.shape
    steps = [step for step in product((-1, 0, 1), repeat=2) if any(step)]

    def shift_grid(grid: np.ndarray, row_step: int, column_step: int, padding: float) -> np.ndarray:
        padded = np.pad(grid, 1, constant_values=padding)
        return padded[1 + row_step :, 1 + column_step :][: shape[0], : shape[1]]

    values = compute_passage_factors(scene) if cost.name == "passage" else scene.heights
    indices = np.arange(scene.heights.size, dtype=np.int32).reshape(shape)
    weights = np.empty((*shape, len(steps)))
    targets = np.empty(weights.shape, np.int32)
    for direction, (row_step, column_step) in enumerate(steps):
        neighbors = shift_grid(values, row_step, column_step, 0)
        forbidden = scene.blocked | shift_grid(scene.blocked, row_step, column_step, True)
        if cost.name == "passage":
            step_costs = CELL_SIZE_M * np.hypot(row_step, column_step) * neighbors
        else:
            lengths_m = cost.step_lengths_m[:, row_step + 1, column_step + 1, None]
            vertical = shift_grid(scene.blocked, row_step, 0, True)
            forbidden |= vertical & shift_grid(scene.blocked, 0, column_step, True)
            step_costs = lengths_m * (values + neighbors) / 2
        if cost.name == "walking":
            slopes = (neighbors - values) * cost.meters_per_height_unit / lengths_m
            forbidden |= np.abs(slopes) > cost.max_slope
            slowdowns = np.exp(
                SLOPE_PENALTY * np.abs(np.where(forbidden, 0, slopes) - FASTEST_SLOPE)
            )
            step_costs = lengths_m / MAX_SPEED_M_S * slowdowns
        weights[..., direction] = np.where(forbidden, np.inf, step_costs)
        targets[..., direction] = shift_grid(indices, row_step, column_step, 0)
    is_edge = np.isfinite(weights)
    row_pointers = np.r_[0, is_edge.sum(axis=2).cumsum()].astype(np.int32)
    return csr_array((weights[is_edge], targets[is_edge], row_pointers), shape=(indices.size,) * 2)


def plan_with_scipy(scene: Scene, graph: csr_array) -> np.ndarray | None:
    column_count = scene.heights.shape[1]
    start, goal = (row * column_count + column for row, column in (scene.start, scene.goal))
    distances, predecessors = dijkstra(graph, indices=start, return_predecessors=True)
    if np.isinf(distances[goal]):
        return None
    indices = [goal]
    while indices[-1] != start:
        indices.append(predecessors[indices[-1]])
    return np.stack(np.divmod(indices[::-1], column_count), axis=1)


def _plan_with_scikit_image(scene: Scene, cost: CostModel) -> np.ndarray:
    """It averages a step's two cells, which is exact for friction and approximate for passage."""
    from skimage.graph import MCP_Geometric

    if cost.name == "passage":
        solver = MCP_Geometric(compute_passage_factors(scene))
    else:
        sampling = (cost.step_lengths_m[0, 2, 1], cost.step_lengths_m[0, 1, 2])
        solver = MCP_Geometric(scene.heights, sampling=sampling)
    solver.find_costs([scene.start], [scene.goal])
    return np.array(solver.traceback(scene.goal))


def _plan_with_tcod(scene: Scene) -> np.ndarray:
    """It adds in float32, and can charge only the cell that a step enters."""
    from tcod.path import AStar

    costs = np.nan_to_num(compute_passage_factors(scene), posinf=0).astype(np.float32)
    return np.array([scene.start, *AStar(costs, SQRT2).get_path(*scene.start, *scene.goal)])


def _sample_crops(heights: np.ndarray, size: int) -> list[Scene]:
    rng = np.random.default_rng(size)
    scenes = []
    for _ in range(SCENE_COUNTS[size]):
        top, left = rng.integers(np.subtract(heights.shape, size - 1))
        crop = heights[top : top + size, left : left + size].copy()
        start, goal = map(tuple, rng.integers(size, size=(2, 2)).tolist())
        scenes.append(Scene(crop, np.zeros(crop.shape, bool), start, goal))
    return scenes


def _convert_to_friction(scene: Scene, cell_size_m: tuple[float, float]) -> Scene:
    """Return a typical friction surface: 1 on level ground, plus 10 per unit of slope."""
    slopes = np.hypot(*np.gradient(scene.heights, *cell_size_m[::-1]))
    return scene._replace(heights=1 + 10 * slopes)


def _time_planners(scenes: list[Scene], cost: CostModel, rounds: int) -> RouteTiming:
    graphs = [build_graph(scene, cost) for scene in scenes]  # not timed, which favors SciPy
    planners: dict[str, Callable[[int], np.ndarray | None]] = {
        "ours": lambda index: plan_exact(scenes[index], cost).cells,
        "scipy": lambda index: plan_with_scipy(scenes[index], graphs[index]),
    }
    if cost.name != "walking":
        planners["scikit-image"] = lambda index: _plan_with_scikit_image(scenes[index], cost)
    if cost.name == "passage":
        planners["tcod"] = lambda index: _plan_with_tcod(scenes[index])
    routes = {}

    def run_planner(name: str) -> None:
        routes[name] = [planners[name](index) for index in range(len(scenes))]

    def compute_costs(name: str) -> np.ndarray:
        """A missing route costs -1, so that it agrees only with another missing route."""
        pairs = zip(scenes, routes[name], strict=True)
        return np.array(
            [
                -1 if cells is None else compute_route_cost(scene, cells, cost)
                for scene, cells in pairs
            ]
        )

    seconds = time_interleaved({name: partial(run_planner, name) for name in planners}, rounds)
    reference_costs = compute_costs("scipy")
    return RouteTiming(
        cost=cost.name,
        side=len(scenes[0].heights),
        ms={name: 1e3 * seconds[name] / len(scenes) for name in planners},
        largest_excess={
            name: float(np.abs(compute_costs(name) / reference_costs - 1).max())
            for name in planners
        },
        speedup=min(seconds[name] for name in planners if name != "ours") / seconds["ours"],
    )


def benchmark_routes(terrain_path: Path | None, rounds: int) -> RouteBenchmark:
    """Time each cost on crops of the raster, or of generated hills, at each size that fits."""
    if terrain_path:
        terrain = load_terrain(terrain_path)
    else:
        terrain = generate_terrain(max(SCENE_COUNTS), seed=1)
    sizes = [size for size in SCENE_COUNTS if size <= min(terrain.heights.shape)]
    if not sizes or terrain.blocked.any():
        raise InputError(f"{terrain_path} must have 256 x 256 cells or more, and none missing")
    # scikit-image takes one cell size for the whole grid, so every planner gets the middle row's.
    cell_size_m = terrain.estimate_cell_size()

    rows = []
    for size in sizes:
        scenes = _sample_crops(terrain.heights, size)
        friction_scenes = [_convert_to_friction(scene, cell_size_m) for scene in scenes]
        crop = Terrain(terrain.name, scenes[0].heights, cell_size_m=cell_size_m)
        walking_cost = CostModel(
            "walking", crop.step_lengths_m, terrain.meters_per_height_unit or 1
        )
        rows += [
            _time_planners(scenes, walking_cost, rounds),
            _time_planners(friction_scenes, CostModel("friction", crop.step_lengths_m), rounds),
            _time_planners(scenes, PASSAGE_COST, rounds),
        ]
    return RouteBenchmark(terrain=terrain.name, rounds=rounds, rows=rows)


def format_summary(result: RouteBenchmark) -> str:
    lines = [f"{result['terrain']}: ms per route (largest relative cost excess over SciPy's)"]
    for row in result["rows"]:
        timings = ", ".join(
            f"{name} {ms:,.2f} ({row['largest_excess'][name]:.0e})"
            for name, ms in row["ms"].items()
        )
        speedup = f"{row['speedup']:.1f}x the fastest baseline"
        lines.append(f"{row['cost']}, side {row['side']}: {timings}; {speedup}")
    return "\n".join(lines)
