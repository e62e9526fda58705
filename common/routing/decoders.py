"""Routes from a network's output field. A decoder gets the obstacles, but never the terrain."""

import heapq

import numpy as np

from ..errors import InputError
from ..jit import njit
from .config import PLANNER_MODELS
from .problem import CELL_SIZE_M, COST_SCALE, Cell, Plan, check_endpoints
from .search import SQRT2

# (row step, column step) in the published order, in which the first wins a tie.
NEIGHBOR_STEPS = ((-1, -1), (-1, 0), (-1, 1), (0, -1), (0, 1), (1, -1), (1, 0), (1, 1))
# The published settings, for which the networks' fields are scaled.
WEIGHT = 0.25
ETA = 1.5
KAPPA = 8.0
PUBLISHED_SETTINGS = {"seg": {"weight": WEIGHT, "eta": ETA}, "reg": {"kappa": KAPPA}}

DecoderSettings = dict[str, float]


def decode_field(
    planner: str, field: np.ndarray, blocked: np.ndarray, start: Cell, goal: Cell, **settings: float
) -> Plan:
    """Decode the (rows, columns) `field` of `planner`, which is "seg-raw", "seg" or "reg".

    `blocked` is a boolean mask of the same shape, and the endpoints are (row, column). `settings`
    are `weight` and `eta` for Seg and `kappa` for Reg; they default to the published values.
    """
    if planner not in PLANNER_MODELS:
        raise InputError(f"planner={planner!r} has no decoder; use {', '.join(PLANNER_MODELS)}")
    if field.shape != blocked.shape:
        raise InputError(f"field has shape {field.shape}, but blocked has {blocked.shape}")
    if not np.isfinite(field).all():
        raise InputError(f"the field of {planner} is not finite; check the weights")
    check_endpoints(blocked, start, goal)
    decode = _search_logits if PLANNER_MODELS[planner] == "seg" else _descend_cost_to_go
    endpoints = [(int(row), int(column)) for row, column in (start, goal)]
    return decode(np.asarray(field, np.float64), blocked, endpoints[0], endpoints[1], **settings)


def _search_logits(
    logits: np.ndarray,
    blocked: np.ndarray,
    start: Cell,
    goal: Cell,
    weight: float = WEIGHT,
    eta: float = ETA,
) -> Plan:
    """Run weighted A*, where a cell costs more the further its logit is below the highest."""
    costs = np.where(blocked, np.inf, 1 + weight * (logits.max() - logits))
    plan = _search_nearest_target(costs, start, np.array([goal]), eta)
    return plan if plan.cells is None else plan._replace(cells=plan.cells[::-1])


def _descend_cost_to_go(
    values: np.ndarray, blocked: np.ndarray, start: Cell, goal: Cell, kappa: float = KAPPA
) -> Plan:
    """Descend `values`. At a local minimum, join the descent by a shortest path from the goal."""
    if values.min() < 0:
        raise InputError(f"the cost-to-go has the negative value {values.min():g}")
    values = np.where(blocked, np.inf, values)
    values[goal] = 0
    descent = np.array(_run_descent(values, *start, kappa * CELL_SIZE_M / COST_SCALE))
    if tuple(descent[-1]) == goal:
        return Plan(descent, len(descent))
    branch = _search_nearest_target(np.where(blocked, np.inf, 1.0), goal, descent, eta=0)
    cells = branch.cells
    if cells is not None:
        junction = np.flatnonzero((descent == cells[0]).all(axis=1))[0]
        cells = np.concatenate([descent[:junction], cells])
    return Plan(cells, len(descent) + branch.expanded, fell_back=True)


def _search_nearest_target(
    costs: np.ndarray, source: Cell, targets: np.ndarray, eta: float
) -> Plan:
    """Return the path from the first of `targets` that A* pops, back to `source`."""
    is_target = np.zeros(costs.shape, bool)
    is_target[*targets.T] = True
    cells, expanded = _run_astar(costs, *source, is_target, *targets[-1], float(eta))
    return Plan(cells if len(cells) else None, expanded)


@njit(cache=True, nogil=True)
def _run_astar(
    costs: np.ndarray,
    row: int,
    column: int,
    is_target: np.ndarray,
    goal_row: int,
    goal_column: int,
    eta: float,
) -> tuple[np.ndarray, int]:
    """Search from (row, column) with `eta` times the octile distance to the goal as the heuristic.

    Return the reversed path, which is empty if no target is reachable, and the count of pops.
    """
    row_count, column_count = costs.shape
    distances = np.full(costs.shape, np.inf)
    parent_directions = np.empty(costs.shape, np.int8)
    distances[row, column] = 0
    parent_directions[row, column] = -1
    queue = [(0.0, 0.0, row * column_count + column)]
    expanded = 0
    while queue:
        _, distance, index = heapq.heappop(queue)
        row, column = divmod(index, column_count)
        if distances[row, column] < 0:
            continue
        distances[row, column] = -1  # closed: no path reopens it
        expanded += 1
        if is_target[row, column]:
            return _trace_parents(parent_directions, row, column), expanded
        for direction, (row_step, column_step) in enumerate(NEIGHBOR_STEPS):
            next_row = row + row_step
            next_column = column + column_step
            if not (0 <= next_row < row_count and 0 <= next_column < column_count):
                continue
            length = SQRT2 if row_step and column_step else 1.0
            tentative = distance + length * costs[next_row, next_column]
            if tentative < distances[next_row, next_column]:
                distances[next_row, next_column] = tentative
                parent_directions[next_row, next_column] = direction
                offsets = (abs(next_row - goal_row), abs(next_column - goal_column))
                octile = max(offsets) + (SQRT2 - 1) * min(offsets)
                next_index = next_row * column_count + next_column
                heapq.heappush(queue, (tentative + eta * octile, tentative, next_index))
    return np.empty((0, 2), np.int64), expanded


@njit(cache=True, nogil=True)
def _trace_parents(parent_directions: np.ndarray, row: int, column: int) -> np.ndarray:
    cells = [(row, column)]
    while parent_directions[row, column] >= 0:
        row_step, column_step = NEIGHBOR_STEPS[parent_directions[row, column]]
        row -= row_step
        column -= column_step
        cells.append((row, column))
    return np.array(cells)


@njit(cache=True, nogil=True)
def _run_descent(values: np.ndarray, row: int, column: int, length_cost: float) -> list[Cell]:
    """Step to the lower neighbor with the least value plus `length_cost` times the step length."""
    row_count, column_count = values.shape
    cells = [(row, column)]
    while True:
        best_score = np.inf
        best_cell = cells[-1]
        for row_step, column_step in NEIGHBOR_STEPS:
            next_row = row + row_step
            next_column = column + column_step
            if not (0 <= next_row < row_count and 0 <= next_column < column_count):
                continue
            value = values[next_row, next_column]
            score = value + length_cost * (SQRT2 if row_step and column_step else 1.0)
            if value < values[row, column] and score < best_score:
                best_score = score
                best_cell = (next_row, next_column)
        if best_score == np.inf:
            return cells
        row, column = best_cell
        cells.append(best_cell)
