"""The definition of a route and of its costs. No planner's search shares this scoring code.

A cell is (row, column). A step goes to one of the eight neighboring cells.
"""

import math
from typing import Literal, NamedTuple

import numpy as np

from ..errors import InputError

# The PASSAGE benchmark's constants.
CELL_SIZE_M = 30.0  # by convention, whatever the raster's own cells measure
HEIGHT_WEIGHT = 62.4
MIN_HEIGHT_M = -430.0  # the networks' input maps this height to 0
HEIGHT_RANGE_M = 9_197.0
COST_SCALE = 897_803.25  # the unit of Reg's cost-to-go
INVALID_ROUTE_COST = 1e6  # as a multiple of the optimal cost

# Tobler's hiking function: speed = MAX_SPEED * exp(-SLOPE_PENALTY * |slope - FASTEST_SLOPE|).
MAX_SPEED_M_S = 6 / 3.6
SLOPE_PENALTY = 3.5
FASTEST_SLOPE = -0.05
DEFAULT_MAX_SLOPE_DEG = 45.0

COST_UNITS = {"walking": "s", "friction": "friction x m", "passage": "weighted m"}

Cell = tuple[int, int]
CostName = Literal["walking", "friction", "passage"]


class Scene(NamedTuple):
    heights: np.ndarray  # float64, NaN where missing; friction values under the friction cost
    blocked: np.ndarray  # true at obstacles and at missing heights
    start: Cell
    goal: Cell


class Plan(NamedTuple):
    cells: np.ndarray | None  # (steps + 1, 2) from start to goal, or None if there is no route
    expanded: int  # cells whose neighbors the planner examined
    fell_back: bool = False  # whether Reg's descent stalled and was reconnected


class CostModel(NamedTuple):
    """A cost and its parameters. The passage cost uses only `name`."""

    name: CostName
    # Horizontal meters, indexed by [row, row step + 1, column step + 1].
    step_lengths_m: np.ndarray = np.empty((0, 3, 3))
    meters_per_height_unit: float = 1.0
    max_slope_deg: float = DEFAULT_MAX_SLOPE_DEG

    @property
    def max_slope(self) -> float:
        """Rise over run. The tolerance admits a step at the limit: tan(pi / 4) rounds below 1."""
        return math.tan(math.radians(self.max_slope_deg)) * (1 + 1e-12)


PASSAGE_COST = CostModel("passage")


def check_free_cell(blocked: np.ndarray, cell: Cell, label: str) -> None:
    """Raise `InputError`, naming the point as `label`, if `cell` is off the grid or blocked."""
    row_count, column_count = blocked.shape
    row, column = cell
    if not (0 <= row < row_count and 0 <= column < column_count):
        raise InputError(
            f"the {label} {row},{column} is off the grid; rows run from 0 to {row_count - 1} and "
            f"columns from 0 to {column_count - 1}"
        )
    if blocked[row, column]:
        raise InputError(
            f"the {label} {row},{column} is blocked by an obstacle or has no data; "
            "choose a free cell"
        )


def check_endpoints(blocked: np.ndarray, start: Cell, goal: Cell) -> None:
    check_free_cell(blocked, start, "start")
    check_free_cell(blocked, goal, "goal")


def encode_heights(heights: np.ndarray) -> np.ndarray:
    """Round only once: float32 arithmetic would change the bits of fractional heights."""
    return ((np.asarray(heights, np.float64) - MIN_HEIGHT_M) / HEIGHT_RANGE_M).astype(np.float32)


def decode_heights(encoded: np.ndarray) -> np.ndarray:
    return encoded.astype(np.float64) * HEIGHT_RANGE_M + MIN_HEIGHT_M


def build_network_input(
    heights: np.ndarray, blocked: np.ndarray, start: Cell, goal: Cell
) -> np.ndarray:
    """Return Seg's and Reg's (1, 3, rows, columns) input: heights, endpoints and obstacles.

    `heights` are in meters, `blocked` is a boolean mask, and the endpoints are (row, column).
    """
    check_endpoints(blocked, start, goal)
    if not np.isfinite(heights).all():
        raise InputError("heights are not all finite; block those cells and use the lowest height")
    markers = np.full(blocked.shape, -1, np.float32)
    markers[*start] = 0
    markers[*goal] = 1
    return np.stack([encode_heights(heights), markers, blocked], dtype=np.float32)[None]


def compute_height_scale(heights: np.ndarray) -> tuple[float, float]:
    """Return the lowest height, and what each unit above it adds to a passage step's factor."""
    lowest = float(np.nanmin(heights))
    highest = float(np.nanmax(heights))
    return lowest, HEIGHT_WEIGHT / (highest - lowest) if highest > lowest else 0.0


def get_step_lengths(step_lengths_m: np.ndarray, cells: np.ndarray) -> np.ndarray:
    """Look up the length of each step along `cells` in a table like `CostModel.step_lengths_m`."""
    return step_lengths_m[cells[:-1, 0], *(np.diff(cells, axis=0) + 1).T]


def compute_slopes(scene: Scene, cells: np.ndarray, cost: CostModel) -> np.ndarray:
    """Return each step's rise over run in the direction of travel."""
    rises_m = np.diff(scene.heights[*cells.T]) * cost.meters_per_height_unit
    return rises_m / get_step_lengths(cost.step_lengths_m, cells)


def compute_route_cost(scene: Scene, cells: np.ndarray, cost: CostModel = PASSAGE_COST) -> float:
    """Return the cost of following `cells`, in the unit that `COST_UNITS` gives."""
    values = scene.heights[*cells.T]
    if cost.name == "passage":
        lowest, factor_per_unit = compute_height_scale(scene.heights)
        factors = 1 + factor_per_unit * (values[1:] - lowest)
        lengths = np.hypot(*np.diff(cells.astype(float), axis=0).T)
        return float(CELL_SIZE_M * (lengths * factors).sum())
    lengths_m = get_step_lengths(cost.step_lengths_m, cells)
    if cost.name == "friction":
        return float((lengths_m * (values[:-1] + values[1:]) / 2).sum())
    slopes = compute_slopes(scene, cells, cost)
    speeds_m_s = MAX_SPEED_M_S * np.exp(-SLOPE_PENALTY * np.abs(slopes - FASTEST_SLOPE))
    return float((lengths_m / speeds_m_s).sum())


def find_route_error(scene: Scene, cells: np.ndarray, cost: CostModel = PASSAGE_COST) -> str | None:
    """Return why `cells` is not a valid route under `cost`, or None if it is one."""
    if not len(cells) or (tuple(cells[0]), tuple(cells[-1])) != (scene.start, scene.goal):
        return "it does not join the start to the goal"
    if ((cells < 0) | (cells >= scene.blocked.shape)).any():
        return "it leaves the grid"
    if (np.abs(np.diff(cells, axis=0)).max(axis=1, initial=0) != 1).any():
        return "a step does not go to a neighbor"
    if scene.blocked[*cells.T].any():
        return "it crosses a blocked cell"
    if cost.name == "passage":
        return None
    rows, columns = cells.T
    if (scene.blocked[rows[:-1], columns[1:]] & scene.blocked[rows[1:], columns[:-1]]).any():
        return "a diagonal step passes between two blocked cells"
    if cost.name == "walking" and (abs(compute_slopes(scene, cells, cost)) > cost.max_slope).any():
        return "a step is too steep"
    return None


def compute_regret(scene: Scene, cells: np.ndarray | None, optimal_cells: np.ndarray) -> float:
    """Return the relative excess passage cost. A missing or invalid route gets a fixed penalty."""
    if cells is None or find_route_error(scene, cells):
        return INVALID_ROUTE_COST - 1
    optimal_cost = compute_route_cost(scene, optimal_cells)
    return (compute_route_cost(scene, cells) - optimal_cost) / optimal_cost if optimal_cost else 0.0
