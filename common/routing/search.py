"""The exact planner: Dijkstra's algorithm on a bucket queue, for all three costs.

Costs are scaled so that few steps cost less than 1, and a bucket holds the cells whose distances
have the same integer part. If every step costs at least 1, those cells cannot improve each other,
so they are expanded as a batch, without branches. A cell that is improved within the current
bucket, or lies beyond the last one, goes to a binary heap, which keeps the search exact.
"""

import heapq

import numpy as np

from ..jit import njit
from .problem import (
    CELL_SIZE_M,
    FASTEST_SLOPE,
    MAX_SPEED_M_S,
    PASSAGE_COST,
    SLOPE_PENALTY,
    Cell,
    CostModel,
    Plan,
    Scene,
    check_endpoints,
    compute_height_scale,
)

# (row step, column step) of each direction: four straight ones, then four diagonals.
DIRECTIONS = np.array([(-1, 0), (0, -1), (0, 1), (1, 0), (-1, -1), (-1, 1), (1, -1), (1, 1)])
SQRT2 = np.sqrt(2.0)
BUCKET_COUNT = 4_096  # in a circular buffer
BATCH_SIZE = 64  # cells
BLOCKED = -1.0  # as a distance, which no path improves
EXPANDED = 8  # a flag in a cell's state; the lower bits hold the direction that entered the cell
PASSAGE, PASSAGE_REVERSED, FRICTION, WALKING = range(4)
# The fields are interleaved because large searches are bound by cache misses. The value is the
# passage factor, the friction or the height in meters.
NODE = np.dtype([("distance", np.float64), ("value", np.float64)])


class Search:
    """Shortest paths from `source`, until `target` is settled or else to every reachable cell.

    With `reverse`, for the passage cost only, the paths lead to `source` instead.
    """

    def __init__(
        self,
        scene: Scene,
        source: Cell,
        target: Cell | None = None,
        cost: CostModel = PASSAGE_COST,
        reverse: bool = False,
    ) -> None:
        check_endpoints(scene.blocked, scene.start, scene.goal)
        row_count, column_count = scene.heights.shape
        self._width = column_count + 2  # a blocked border replaces bounds checks
        self._source = self._get_index(source)
        self._nodes = np.empty((row_count + 2, self._width), NODE)
        self._states = np.empty(self._nodes.size, np.uint8)
        lengths_m = np.ascontiguousarray(cost.step_lengths_m[:, *(DIRECTIONS + 1).T], np.float64)
        if cost.name == "passage":
            self._mode = PASSAGE_REVERSED if reverse else PASSAGE
            self._bucket_width = CELL_SIZE_M
            value_scale = (1.0, *compute_height_scale(scene.heights))
            distance_per_m = 0.0
        elif cost.name == "friction":
            self._mode = FRICTION
            self._bucket_width = _get_typical_length(lengths_m) * _estimate_low_friction(scene)
            value_scale = (0.0, 0.0, 0.5)  # a step adds half of each cell's friction
            distance_per_m = 1 / self._bucket_width
        else:
            self._mode = WALKING
            self._bucket_width = _get_typical_length(lengths_m) / MAX_SPEED_M_S
            value_scale = (0.0, 0.0, float(cost.meters_per_height_unit))
            distance_per_m = 1 / (MAX_SPEED_M_S * self._bucket_width)
        _initialize_nodes(self._nodes, scene.heights, scene.blocked, *value_scale)
        self.expanded: int = _run_search(
            self._mode,
            self._nodes.ravel(),
            self._states,
            self._width,
            lengths_m,
            distance_per_m,
            cost.max_slope,
            self._source,
            -1 if target is None else self._get_index(target),
        )

    def _get_index(self, cell: Cell) -> int:
        return (int(cell[0]) + 1) * self._width + int(cell[1]) + 1

    def get_costs(self) -> np.ndarray:
        """Return the (rows, columns) accumulated costs, infinite where blocked or unreachable."""
        distances = self._nodes["distance"][1:-1, 1:-1]
        return np.where(distances == BLOCKED, np.inf, self._bucket_width * distances)

    def trace_route(self, cell: Cell) -> np.ndarray | None:
        """Return the cells from the source of a forward search to `cell`, or None if unreached."""
        nodes = self._nodes.ravel()
        index = self._get_index(cell)
        if nodes["distance"][index] == np.inf:
            return None
        indices = _trace_indices(self._mode, nodes, self._states, self._width, self._source, index)
        return np.stack(np.divmod(indices, self._width), axis=1) - 1


def plan_exact(scene: Scene, cost: CostModel = PASSAGE_COST) -> Plan:
    search = Search(scene, scene.start, scene.goal, cost)
    return Plan(search.trace_route(scene.goal), search.expanded)


def compute_cost_to_go(scene: Scene) -> np.ndarray:
    """Return each cell's passage cost to the goal, infinite where blocked or unreachable."""
    return Search(scene, scene.goal, reverse=True).get_costs()


def _get_typical_length(lengths_m: np.ndarray) -> float:
    """Return the shortest step of the middle row. Near a pole other rows have shorter ones."""
    return max(float(lengths_m[len(lengths_m) // 2].min()), 1e-6)


def _estimate_low_friction(scene: Scene) -> float:
    """Return about the 10th percentile of the positive friction. It affects only the speed."""
    row_stride, column_stride = (size // 24 + 1 for size in scene.heights.shape)
    samples = scene.heights[::row_stride, ::column_stride]
    samples = np.sort(samples[samples > 1e-100])
    return float(samples[len(samples) // 10]) if len(samples) else 1.0


@njit(cache=True, nogil=True)
def _initialize_nodes(
    nodes: np.ndarray,
    heights: np.ndarray,
    blocked: np.ndarray,
    base: float,
    origin: float,
    scale: float,
) -> None:
    """Set each free cell's value to `base + scale * (height - origin)`, inside a blocked border."""
    for border in (nodes[0], nodes[-1]):
        for node in border:
            node.distance = BLOCKED
            node.value = 1.0
    for row in range(len(heights)):
        row_nodes = nodes[row + 1]
        row_nodes[0] = row_nodes[-1] = nodes[0, 0]
        for column in range(heights.shape[1]):
            node = row_nodes[np.uintp(column + 1)]
            is_blocked = blocked[row, column]
            value = base + scale * (heights[row, column] - origin)
            node.distance = BLOCKED if is_blocked else np.inf
            node.value = 1.0 if is_blocked else value


@njit(forceinline=True, error_model="numpy")
def _get_offsets(width: int) -> tuple[int, ...]:
    """Return `DIRECTIONS` as flat index offsets."""
    return -width, -1, 1, width, -width - 1, -width + 1, width - 1, width + 1


# The three functions below list the edges out of `batch` that improve their neighbor, and return
# the count. An edge is stored as 8 * neighbor + direction. Each is written unconditionally and
# kept by advancing the count, because a branch would be mispredicted. Indices are unsigned so
# that Numba omits its check for negative ones.


@njit(forceinline=True, error_model="numpy")
def _list_passage_edges(
    nodes: np.ndarray,
    width: int,
    batch: np.ndarray,
    batch_size: int,
    reverse: bool,
    edges: np.ndarray,
    tentative: np.ndarray,
) -> int:
    offsets = _get_offsets(width)
    count = np.uintp(0)
    for batch_index in range(batch_size):
        index = batch[batch_index]
        distance = nodes[np.uintp(index)].distance
        own_factor = nodes[np.uintp(index)].value
        for direction in range(8):
            neighbor = nodes[np.uintp(index + offsets[direction])]
            neighbor_factor = neighbor.value
            factor = own_factor if reverse else neighbor_factor
            new_distance = distance + factor * (SQRT2 if direction > 3 else 1.0)
            is_better = new_distance < neighbor.distance
            edges[count] = 8 * (index + offsets[direction]) + direction
            tentative[count] = new_distance
            count += np.uintp(is_better)
    return np.intp(count)  # type: ignore[return-value]


@njit(forceinline=True, error_model="numpy")
def _list_friction_edges(
    nodes: np.ndarray,
    width: int,
    batch: np.ndarray,
    batch_size: int,
    lengths_m: np.ndarray,
    distance_per_m: float,
    edges: np.ndarray,
    tentative: np.ndarray,
) -> int:
    offsets = _get_offsets(width)
    count = np.uintp(0)
    for batch_index in range(batch_size):
        index = batch[batch_index]
        distance = nodes[np.uintp(index)].distance
        half_friction = nodes[np.uintp(index)].value
        row = np.uint32(np.uint32(index) // np.uint32(width) - 1)
        for direction in range(8):
            neighbor = nodes[np.uintp(index + offsets[direction])]
            friction = half_friction + neighbor.value
            new_distance = distance + lengths_m[row, direction] * distance_per_m * friction
            is_better = new_distance < neighbor.distance
            edges[count] = 8 * (index + offsets[direction]) + direction
            tentative[count] = new_distance
            count += np.uintp(is_better)
    return np.intp(count)  # type: ignore[return-value]


@njit(forceinline=True, error_model="numpy")
def _list_walking_edges(
    nodes: np.ndarray,
    width: int,
    batch: np.ndarray,
    batch_size: int,
    lengths_m: np.ndarray,
    distance_per_m: float,
    max_slope: float,
    edges: np.ndarray,
    tentative: np.ndarray,
    rises_m: np.ndarray,
    runs_m: np.ndarray,
) -> int:
    # The exponential is computed only for edges that its lower bound, 1 + x, does not rule out.
    offsets = _get_offsets(width)
    candidate_count = np.uintp(0)
    for batch_index in range(batch_size):
        index = batch[batch_index]
        distance = nodes[np.uintp(index)].distance
        height_m = nodes[np.uintp(index)].value
        row = np.uint32(np.uint32(index) // np.uint32(width) - 1)
        for direction in range(8):
            neighbor = nodes[np.uintp(index + offsets[direction])]
            run_m = lengths_m[row, direction]
            rise_m = neighbor.value - height_m
            lower_bound_m = run_m + SLOPE_PENALTY * abs(rise_m - FASTEST_SLOPE * run_m)
            may_be_better = distance + lower_bound_m * distance_per_m < neighbor.distance
            rises_m[candidate_count] = rise_m
            runs_m[candidate_count] = run_m
            edges[candidate_count] = 8 * (index + offsets[direction]) + direction
            tentative[candidate_count] = distance
            candidate_count += np.uintp(may_be_better)
    for candidate in range(candidate_count):
        slope = rises_m[candidate] / runs_m[candidate]
        slowdown = np.exp(SLOPE_PENALTY * abs(slope - FASTEST_SLOPE))
        step = runs_m[candidate] * distance_per_m * slowdown
        tentative[candidate] += step if abs(slope) <= max_slope else np.inf
    count = np.uintp(0)
    for candidate in range(candidate_count):
        edge = edges[candidate]
        new_distance = tentative[candidate]
        edges[count] = edge
        tentative[count] = new_distance
        count += np.uintp(new_distance < nodes[np.uintp(edge >> 3)].distance)
    return np.intp(count)  # type: ignore[return-value]


@njit(forceinline=True, error_model="numpy")
def _passes_between_blocked(nodes: np.ndarray, width: int, index: int, direction: int) -> bool:
    """Return whether the step into `index` is a diagonal with a blocked cell on each side."""
    vertical = nodes[np.uintp(index - width if direction > 5 else index + width)]
    horizontal = nodes[np.uintp(index - 1 if direction & 1 else index + 1)]
    return (direction > 3) & (vertical.distance == BLOCKED) & (horizontal.distance == BLOCKED)


@njit(cache=True, nogil=True, error_model="numpy")
def _run_search(
    mode: int,
    nodes: np.ndarray,
    states: np.ndarray,
    width: int,
    lengths_m: np.ndarray,
    distance_per_m: float,
    max_slope: float,
    source: int,
    target: int,
) -> int:
    """Fill in the distances and `states`, and return the count of expansions.

    `source` and `target` are flat indices. A `target` of -1 searches every reachable cell.
    """
    # Each bucket is a linked list of (cell index, next entry) rows, and so is the free list.
    bucket_heads = np.full(BUCKET_COUNT, -1, np.int32)
    entries = np.empty((len(nodes) // 4 + 1_024, 2), np.int32)
    free_head = -1
    allocated_count = 0
    bucketed_count = 0
    heap = [(0.0, source)]
    batch = np.empty(BATCH_SIZE, np.intp)
    edges = np.empty(8 * BATCH_SIZE, np.intp)
    tentative = np.empty(8 * BATCH_SIZE)
    rises_m = np.empty(8 * BATCH_SIZE)
    runs_m = np.empty(8 * BATCH_SIZE)
    is_passage = mode <= PASSAGE_REVERSED
    min_step = 1.0 if is_passage else 0.0
    nodes[source].distance = 0
    states[source] = 0
    bucket = 0.0
    expanded = 0

    while bucketed_count or heap:
        if not bucketed_count:
            bucket = np.floor(heap[0][0])
        if target >= 0 and nodes[target].distance < bucket + min_step:
            break
        if bucket > 2.0**50:  # adding 1 would soon have no effect, so only the heap is used
            bucket = np.inf
        entry = -1
        if bucketed_count:
            entry = bucket_heads[int(bucket) & (BUCKET_COUNT - 1)]
            bucket_heads[int(bucket) & (BUCKET_COUNT - 1)] = -1

        while entry >= 0 or (heap and heap[0][0] < bucket + 1):
            # An improved cell leaves a stale entry behind, which its EXPANDED flag identifies.
            batch_size = 0
            if entry < 0:
                index = heapq.heappop(heap)[1]
                if index == target:
                    return expanded
                batch[0] = index
                batch_size += states[index] < EXPANDED
                states[index] |= EXPANDED
            while entry >= 0 and batch_size < BATCH_SIZE:
                cell = np.uintp(entries[np.uintp(entry), 0])
                batch[np.uintp(batch_size)] = cell
                batch_size += states[cell] < EXPANDED
                states[cell] |= EXPANDED
                next_entry = entries[np.uintp(entry), 1]
                entries[np.uintp(entry), 1] = free_head
                free_head = entry
                entry = next_entry
                bucketed_count -= 1
            expanded += batch_size

            if is_passage:
                edge_count = _list_passage_edges(
                    nodes, width, batch, batch_size, mode == PASSAGE_REVERSED, edges, tentative
                )
            elif mode == FRICTION:
                edge_count = _list_friction_edges(
                    nodes, width, batch, batch_size, lengths_m, distance_per_m, edges, tentative
                )
            else:
                edge_count = _list_walking_edges(
                    nodes, width, batch, batch_size, lengths_m, distance_per_m, max_slope,
                    edges, tentative, rises_m, runs_m,
                )  # fmt: skip

            for edge_index in range(edge_count):
                index = edges[edge_index] >> 3
                direction = edges[edge_index] & 7
                distance = tentative[edge_index]
                if distance >= nodes[np.uintp(index)].distance:
                    continue
                if not is_passage and _passes_between_blocked(nodes, width, index, direction):
                    continue
                nodes[np.uintp(index)].distance = distance
                states[np.uintp(index)] = direction
                if bucket + 1 <= distance < bucket + BUCKET_COUNT and bucketed_count < len(entries):
                    if free_head >= 0:
                        slot = np.uintp(free_head)
                        free_head = entries[slot, 1]
                    else:
                        slot = np.uintp(allocated_count)
                        allocated_count += 1
                    bucket_index = np.uintp(int(distance) & (BUCKET_COUNT - 1))
                    entries[slot, 0] = index
                    entries[slot, 1] = bucket_heads[bucket_index]
                    bucket_heads[bucket_index] = slot
                    bucketed_count += 1
                else:
                    heapq.heappush(heap, (distance, index))
        bucket += 1
    return expanded


@njit(cache=True, nogil=True)
def _trace_indices(
    mode: int, nodes: np.ndarray, states: np.ndarray, width: int, source: int, target: int
) -> np.ndarray:
    """Return the flat indices of a shortest path from `source` to `target`."""
    offsets = _get_offsets(width)
    indices = [target]
    while indices[-1] != source:
        index = indices[-1]
        parent = index - offsets[states[index] & 7]
        if mode == PASSAGE:
            # Stored scenes hold these routes, so a tie goes to the first direction and does not
            # depend on the order of expansion.
            best_distance = np.inf
            for direction in range(8):
                previous = nodes[index + offsets[direction]].distance
                distance = previous + nodes[index].value * (SQRT2 if direction > 3 else 1.0)
                if previous != BLOCKED and distance < best_distance:
                    best_distance = distance
                    parent = index + offsets[direction]
        indices.append(parent)
    return np.array(indices)[::-1]
