"""Planning a route on a terrain with any planner and cost. Only learned planners import torch."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Literal

import numpy as np

from ..errors import InputError
from ..weights import Weights
from .config import PLANNERS
from .problem import (
    COST_UNITS,
    DEFAULT_MAX_SLOPE_DEG,
    PASSAGE_COST,
    Cell,
    CostModel,
    CostName,
    Plan,
    Scene,
    check_free_cell,
    compute_route_cost,
    find_route_error,
    get_step_lengths,
)
from .search import Search, plan_exact
from .terrain import GridSource, Terrain, load_terrain, modify_terrain

Point = Sequence[float]
Coordinates = Literal["cell", "lonlat", "xy"]


@dataclass(frozen=True, repr=False)
class Route:
    """A planned route. A measure is None if the terrain does not give its unit."""

    terrain: Terrain
    cells: np.ndarray  # (steps + 1, 2) rows and columns, from the start to the goal
    waypoints: list[Cell]  # the start, each `via` point and the goal
    cost: float
    cost_model: CostModel
    planner: str
    weights: Weights | None  # of a learned planner
    expanded: int  # cells whose neighbors the planner examined
    fell_back: bool  # whether Reg's descent stalled and was reconnected

    @property
    def cost_name(self) -> CostName:
        return self.cost_model.name

    @property
    def cost_unit(self) -> str:
        return COST_UNITS[self.cost_name]

    @property
    def distances_m(self) -> np.ndarray | None:
        """The horizontal distance along the route to each cell."""
        with suppress(InputError):
            return np.r_[0, get_step_lengths(self.terrain.step_lengths_m, self.cells).cumsum()]
        return None

    @property
    def heights_m(self) -> np.ndarray | None:
        """The height of each cell. A friction raster has none."""
        if self.cost_name == "friction" or self.terrain.meters_per_height_unit is None:
            return None
        return self.terrain.heights[*self.cells.T] * self.terrain.meters_per_height_unit

    @property
    def length_m(self) -> float | None:
        return None if (distances_m := self.distances_m) is None else float(distances_m[-1])

    @property
    def ascent_m(self) -> float | None:
        return None if self.heights_m is None else float(np.diff(self.heights_m).clip(0).sum())

    @property
    def descent_m(self) -> float | None:
        return None if self.heights_m is None else float(np.diff(-self.heights_m).clip(0).sum())

    def __repr__(self) -> str:
        cost = f"{self.cost:,.1f}" if self.cost >= 100 else f"{self.cost:.4g}"
        summary = f"{self.planner} route of {len(self.cells):,} cells"
        summary += f", {self.cost_name} cost {cost} {self.cost_unit}"
        if self.cost_name == "walking":
            summary += " ({} h {:02} min)".format(*divmod(round(self.cost / 60), 60))
        measures = {"length": self.length_m, "ascent": self.ascent_m, "descent": self.descent_m}
        known = [f"{name} {value:,.0f} m" for name, value in measures.items() if value is not None]
        return f"{summary}; {', '.join(known)}" if known else summary


def plan_route(
    terrain: Terrain | GridSource,
    start: Point,
    goal: Point,
    *,
    via: Sequence[Point] = (),
    coordinates: Coordinates = "cell",
    planner: str = "exact",
    cost: CostName | None = None,
    max_slope: float | None = None,
    obstacles: GridSource | None = None,
    cell_size: float | tuple[float, float] | None = None,
    checkpoint: str | Path | None = None,
) -> Route:
    """Plan a route from `start` through each point of `via` to `goal`.

    Args:
        terrain: A 2D array, a file, or the result of `load_terrain`, which has more options.
        coordinates: Points are (row, column) for "cell", (longitude, latitude) in WGS 84 degrees
            for "lonlat", and (x, y) in the raster's own coordinate system for "xy".
        planner: "exact", or the learned "seg-raw", "seg" or "reg", which need torch.
        cost: "walking", "friction" or "passage". The default is "walking" for the exact planner
            on a raster with a coordinate system, and otherwise "passage".
        max_slope: Degrees; steeper steps are blocked when walking. The default is 45.
        obstacles: A grid in which nonzero cells are blocked, or a GeoJSON file.
        cell_size: Meters, or (width, height) in meters.
        checkpoint: A learned planner's weights, in place of the selected or bundled ones.

    Raises:
        InputError: If an argument is invalid, or if there is no route.
    """
    if planner not in PLANNERS:
        raise InputError(f"planner={planner!r} is unknown; use {', '.join(PLANNERS)}")
    if planner == "exact" and checkpoint:
        raise InputError("--checkpoint needs a learned planner; add --planner seg, seg-raw or reg")
    if planner != "exact":
        if cost not in (None, "passage"):
            raise InputError(f"{planner} plans only the passage cost; use --planner exact")
        cost = "passage"
    terrain = _resolve_terrain(terrain, obstacles, cell_size)
    cost_model = build_cost_model(terrain, cost, max_slope)
    waypoints = [
        find_free_cell(terrain, start, coordinates, "start"),
        *(find_free_cell(terrain, point, coordinates, "waypoint") for point in via),
        find_free_cell(terrain, goal, coordinates, "goal"),
    ]

    plan_leg: Callable[[Scene], Plan] = partial(plan_exact, cost=cost_model)
    weights = None
    if planner != "exact":
        from .planners import load_planner

        plan_leg = load_planner(planner, checkpoint)
        weights = plan_leg.weights

    plans = []
    legs = [np.array(waypoints[:1])]
    for source, target in pairwise(waypoints):
        plans.append(plan := plan_leg(Scene(terrain.heights, terrain.blocked, source, target)))
        if plan.cells is None:
            cause = "blocked cells separate them"
            if cost_model.name == "walking":
                cause = f"blocked cells or slopes over --max-slope {cost_model.max_slope_deg:g} "
                cause += "separate them"
            raise InputError(f"no route joins {source} to {target} on {terrain.name}: {cause}")
        legs.append(plan.cells[1:])
    cells = np.concatenate(legs)
    scene = Scene(terrain.heights, terrain.blocked, waypoints[0], waypoints[-1])
    if error := find_route_error(scene, cells, cost_model):
        raise RuntimeError(f"the route of planner {planner} is invalid: {error}")
    return Route(
        terrain=terrain,
        cells=cells,
        waypoints=waypoints,
        cost=compute_route_cost(scene, cells, cost_model),
        cost_model=cost_model,
        planner=planner,
        weights=weights,
        expanded=sum(plan.expanded for plan in plans),
        fell_back=any(plan.fell_back for plan in plans),
    )


def compute_accumulated_cost(
    terrain: Terrain | GridSource,
    start: Point,
    *,
    coordinates: Coordinates = "cell",
    cost: CostName | None = None,
    max_slope: float | None = None,
    obstacles: GridSource | None = None,
    cell_size: float | tuple[float, float] | None = None,
) -> np.ndarray:
    """Return the least cost from `start` to each cell, infinite where there is no route.

    The arguments are those of `plan_route`.
    """
    terrain = _resolve_terrain(terrain, obstacles, cell_size)
    cost_model = build_cost_model(terrain, cost, max_slope)
    source = find_free_cell(terrain, start, coordinates, "start")
    scene = Scene(terrain.heights, terrain.blocked, source, source)
    return Search(scene, source, cost=cost_model).get_costs()


def build_cost_model(
    terrain: Terrain, cost: CostName | None = None, max_slope: float | None = None
) -> CostModel:
    """Return the exact planner's cost on `terrain`. `max_slope` is in degrees."""
    if cost is None:
        cost = "walking" if terrain.has_crs else "passage"
    if cost not in COST_UNITS:
        raise InputError(f"cost={cost!r} is unknown; use {', '.join(COST_UNITS)}")
    if max_slope is not None and cost != "walking":
        raise InputError(f"--max-slope does not apply to the {cost} cost; use --cost walking")
    if cost == "passage":
        return PASSAGE_COST
    if cost == "friction":
        if (is_negative := (terrain.heights < 0) & ~terrain.blocked).any():
            raise InputError(
                f"{terrain.name} has the negative friction {terrain.heights[is_negative].min():g}; "
                "pass costs of 0 or more, or block those cells with --nodata"
            )
        return CostModel(cost, terrain.step_lengths_m)
    max_slope = DEFAULT_MAX_SLOPE_DEG if max_slope is None else max_slope
    if not 0 <= max_slope <= 90:
        raise InputError(f"max_slope={max_slope} is not between 0 and 90 degrees")
    if terrain.meters_per_height_unit is None:
        raise InputError(
            f"{terrain.name} does not say whether its heights are in meters or feet; "
            "add --height-unit m or --height-unit ft"
        )
    return CostModel(cost, terrain.step_lengths_m, terrain.meters_per_height_unit, max_slope)


def find_free_cell(terrain: Terrain, point: Point, coordinates: Coordinates, label: str) -> Cell:
    """Return the cell at `point`. Raise `InputError`, naming it as `label`, unless it is free."""
    if np.shape(point) != (2,):
        raise InputError(f"the {label} {point!r} is not a pair of numbers")
    first, second = map(float, point)
    if coordinates == "cell":
        if not (first.is_integer() and second.is_integer()):
            raise InputError(
                f"the {label} {first:g},{second:g} is not an integer row and column; "
                "for coordinates add --lonlat or --xy"
            )
        cell = (int(first), int(second))
    elif coordinates in ("lonlat", "xy"):
        is_lonlat = coordinates == "lonlat"
        cell = terrain.get_georeference(needs_crs=is_lonlat).find_cell(first, second, is_lonlat)
    else:
        raise InputError(f"coordinates={coordinates!r} is unknown; use cell, lonlat or xy")
    check_free_cell(terrain.blocked, cell, label)
    return cell


def _resolve_terrain(
    terrain: Terrain | GridSource,
    obstacles: GridSource | None,
    cell_size: float | tuple[float, float] | None,
) -> Terrain:
    if not isinstance(terrain, Terrain):
        terrain = load_terrain(terrain)
    return modify_terrain(terrain, obstacles, cell_size)
