"""Shortest paths on a mesh, at three resolutions.

- Cost-to-go fields on a waypoint lattice: the teacher's labels and V8's reward.
- `AreaRouter`, from area to area: the cue of V4 and V5, and two of V8's reward modes.
- Exact path lengths on a visibility graph: the SPL score.
"""

import math
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import numba
import numpy as np
from scipy.sparse import coo_array, csr_array, vstack
from scipy.sparse.csgraph import connected_components, dijkstra
from scipy.spatial import KDTree

from ..cache import Arrays, CacheKey, compute_source_digest, load_or_compute_arrays
from ..jit import njit
from . import navmesh
from .environment import AgentStates, compute_bearing, compute_xy_norm
from .navmesh import (
    Floors,
    MeshPoints,
    NavMesh,
    has_line_of_sight,
    interpolate_floor_height,
    jit_helper,
    jit_kernel,
    measure_edge_distance,
    snap_to_floor,
)
from .observation import Observation

LATTICE_SPACING_M = 0.4
MAX_LINK_LENGTH_M = 2.3 * LATTICE_SPACING_M  # includes knight's moves, which gives 16 directions
WALL_COST_DECAY_M = 0.4
PORTAL_OVERSHOOT_M = 0.3  # aim past a portal, so that an agent on it still has a direction
CORNER_INSET_M = 0.002  # keeps sight lines off the corners themselves
CASE_CHUNK_SIZE = 512
SIGHT_LINE_CHUNK_SIZE = 32  # source points for each thread's task


class Lattice(NamedTuple):
    """Waypoints sorted by area, and the straight links between them as a CSR graph."""

    first_node: np.ndarray  # (areas + 1,) offsets into the node arrays
    areas: np.ndarray  # (nodes,)
    xy: np.ndarray  # (nodes, 2)
    clearance: np.ndarray  # (nodes,) metres to the nearest wall
    cost_multipliers: np.ndarray  # (nodes,) cost per metre
    first_link: np.ndarray  # (nodes + 1,) offsets into `targets` and `costs`
    targets: np.ndarray
    costs: np.ndarray


def build_lattice(mesh: NavMesh, wall_cost: float) -> Lattice:
    """Cover the reachable floor. One metre costs `1 + wall_cost * exp(-clearance / 0.4 m)`."""
    floors = mesh.floors
    area_count = len(floors.centers)
    # Nodes at area centers and portals connect every area to the lattice, however narrow it is.
    portals = np.flatnonzero(mesh.portal_areas < floors.portal_targets)
    portal_areas = mesh.portal_areas[portals]
    midpoints = floors.portal_ends[portals].mean(axis=1)
    portal_xyz = 0.999 * midpoints + 0.001 * floors.centers[portal_areas]
    grid = np.array(_list_grid_points(floors)).reshape(-1, 4)
    areas = np.concatenate([np.arange(area_count), portal_areas, grid[:, 3].astype(np.int64)])
    xyz = np.concatenate([floors.centers, portal_xyz, grid[:, :3]])
    portal_nodes = np.tile(area_count + np.arange(len(portals)), 2)
    center_nodes = np.concatenate([portal_areas, floors.portal_targets[portals]])
    portal_links = np.column_stack([portal_nodes, center_nodes])

    short_links = KDTree(xyz[:, :2]).query_pairs(MAX_LINK_LENGTH_M, output_type="ndarray")
    is_visible = np.empty(len(short_links), bool)
    _test_link_visibility(floors, areas, xyz, short_links, is_visible)
    short_links = short_links[is_visible]
    clearance = KDTree(_sample_walls(mesh)).query(xyz)[0]
    multipliers = 1 + wall_cost * np.exp(-clearance / WALL_COST_DECAY_M)
    links = np.concatenate([short_links, portal_links])
    lengths = np.linalg.norm(xyz[links[:, 0], :2] - xyz[links[:, 1], :2], axis=1) + 1e-4
    # A portal link can be long and pass close to a wall, so it gets the maximum cost.
    portal_multipliers = np.full(len(portal_links), 1 + wall_cost)
    costs = lengths * np.concatenate([multipliers[short_links].mean(axis=1), portal_multipliers])
    _, unique_links = np.unique(np.sort(links, axis=1) @ [len(areas), 1], return_index=True)
    shape = (len(areas), len(areas))
    graph = coo_array((costs[unique_links], links[unique_links].T), shape=shape).tocsr()
    graph += graph.T

    _, components = connected_components(graph, directed=False)
    nodes = np.flatnonzero(components == components[mesh.reachable.argmax()])
    nodes = nodes[np.argsort(areas[nodes], kind="stable")]
    graph = graph[nodes][:, nodes]
    return Lattice(
        np.searchsorted(areas[nodes], np.arange(area_count + 1)),
        areas[nodes],
        np.ascontiguousarray(xyz[nodes, :2]),
        clearance[nodes],
        multipliers[nodes],
        graph.indptr.astype(np.uint32),
        graph.indices.astype(np.uint32),
        graph.data.astype(np.float32),
    )


def compute_cost_fields(lattice: Lattice, goals: MeshPoints) -> np.ndarray:
    """Return the (goals, nodes) float32 cost from each node of `lattice` to each goal."""
    fields = np.full((len(goals.areas), len(lattice.areas)), np.inf, np.float32)
    _fill_cost_fields(lattice, *goals, fields)
    return fields


def _sample_walls(mesh: NavMesh) -> np.ndarray:
    """Return (points, 3) along all walls, at most 0.1 m apart."""
    ends = mesh.walls[1]
    counts = 2 + (np.linalg.norm(ends[:, 1] - ends[:, 0], axis=1) / 0.1).astype(int)
    return np.concatenate([np.linspace(a, b, n) for (a, b), n in zip(ends, counts, strict=True)])


@njit(cache=True, no_cfunc_wrapper=True)
def _list_grid_points(floors: Floors) -> list[tuple[float, float, float, float]]:
    """Return (x, y, z, area) for each point of a square grid that lies in an area."""
    points = []
    for area in range(len(floors.centers)):
        min_x = min_y = math.inf
        max_x = max_y = -math.inf
        for corner in range(floors.first_corner[area], floors.first_corner[area + 1]):
            min_x = min(min_x, floors.corners[corner, 0] / LATTICE_SPACING_M)
            max_x = max(max_x, floors.corners[corner, 0] / LATTICE_SPACING_M)
            min_y = min(min_y, floors.corners[corner, 1] / LATTICE_SPACING_M)
            max_y = max(max_y, floors.corners[corner, 1] / LATTICE_SPACING_M)
        for column in range(math.floor(min_x), math.ceil(max_x)):
            for row in range(math.floor(min_y), math.ceil(max_y)):
                # The offsets differ, so that no link passes exactly through a corner.
                x = (column + 0.47) * LATTICE_SPACING_M
                y = (row + 0.4613) * LATTICE_SPACING_M
                if measure_edge_distance(floors, area, x, y) <= 0:
                    points.append((x, y, interpolate_floor_height(floors, area, x, y), float(area)))
    return points


@jit_kernel
def _test_link_visibility(
    floors: Floors, areas: np.ndarray, xyz: np.ndarray, links: np.ndarray, is_visible: np.ndarray
) -> None:
    for index in range(len(links)):
        a = links[index, 0]
        b = links[index, 1]
        is_visible[index] = has_line_of_sight(
            floors, areas[a], xyz[a, 0], xyz[a, 1], areas[b], xyz[b, 0], xyz[b, 1]
        )


@jit_helper
def _find_nearest_node(lattice: Lattice, area: int, x: float, y: float) -> int:
    """Search only `area`, whose nodes are all visible because it is convex."""
    min_squared_distance = math.inf
    nearest_node = -1
    for node in range(lattice.first_node[area], lattice.first_node[area + 1]):
        dx = lattice.xy[node, 0] - x
        dy = lattice.xy[node, 1] - y
        if dx * dx + dy * dy < min_squared_distance:
            min_squared_distance = dx * dx + dy * dy
            nearest_node = node
    return nearest_node


@jit_helper
def _compute_entry_cost(lattice: Lattice, node: int, x: float, y: float) -> float:
    dx = lattice.xy[node, 0] - x
    dy = lattice.xy[node, 1] - y
    return lattice.cost_multipliers[node] * math.sqrt(dx * dx + dy * dy)


@jit_helper
def is_node_visible(
    floors: Floors, lattice: Lattice, node: int, area: int, x: float, y: float
) -> bool:
    """Return whether a straight walk leads from (x, y) in `area` to `node`."""
    return has_line_of_sight(
        floors, area, x, y, lattice.areas[node], lattice.xy[node, 0], lattice.xy[node, 1]
    )


@jit_helper
def find_entry_node(
    floors: Floors, lattice: Lattice, field: np.ndarray, area: int, x: float, y: float
) -> tuple[int, float]:
    """Return the best nearby node of `field` for (x, y) in `area`, and that point's cost-to-go."""
    nearest_node = _find_nearest_node(lattice, area, x, y)
    best_node = nearest_node
    best_cost = field[best_node] + _compute_entry_cost(lattice, best_node, x, y)
    for link in range(lattice.first_link[nearest_node], lattice.first_link[nearest_node + 1]):
        node = np.int64(lattice.targets[link])
        cost = field[node] + _compute_entry_cost(lattice, node, x, y)
        if cost < best_cost and is_node_visible(floors, lattice, node, area, x, y):
            best_node = node
            best_cost = cost
    return best_node, best_cost


@njit(cache=True, error_model="numpy", no_cfunc_wrapper=True)
def _fill_cost_field(lattice: Lattice, area: int, x: float, y: float, field: np.ndarray) -> None:
    """Lower `field` from infinity by delta-stepping, which needs a ring buffer but no heap."""
    first_link = lattice.first_link
    targets = lattice.targets
    costs = lattice.costs
    queue = np.empty(len(field) + 1, np.uint32)
    is_queued = np.zeros(len(field), np.bool_)
    source = _find_nearest_node(lattice, area, x, y)
    field[source] = _compute_entry_cost(lattice, source, x, y)
    queue[0] = source
    head = 0
    tail = 1
    cost_limit = field[source]
    while head != tail:
        cost_limit += np.float32(1.5 * LATTICE_SPACING_M)
        pass_end = tail
        while head != pass_end:
            node = queue[head]
            head = head + 1 if head < len(field) else 0
            node_cost = field[node]
            if node_cost > cost_limit:
                queue[tail] = node
                tail = tail + 1 if tail < len(field) else 0
                continue
            is_queued[node] = False
            for link in range(first_link[node], first_link[node + 1]):
                neighbor = targets[link]
                tentative_cost = node_cost + costs[link]
                if tentative_cost < field[neighbor]:
                    field[neighbor] = tentative_cost
                    if not is_queued[neighbor]:
                        is_queued[neighbor] = True
                        queue[tail] = neighbor
                        tail = tail + 1 if tail < len(field) else 0


@njit(cache=True, parallel=True, no_cfunc_wrapper=True)
def _fill_cost_fields(
    lattice: Lattice, areas: np.ndarray, xyz: np.ndarray, fields: np.ndarray
) -> None:
    for goal in numba.prange(len(areas)):
        _fill_cost_field(lattice, areas[goal], xyz[goal, 0], xyz[goal, 1], fields[goal])


class AreaRouter:
    """Shortest paths on the graph of area centers."""

    def __init__(self, mesh: NavMesh) -> None:
        self._mesh = mesh
        self._get_tree = lru_cache(maxsize=4_096)(self._compute_shortest_path_tree)

    def find_next_portals(
        self, areas: np.ndarray, goal_areas: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the metres between area centers, and the next portals (-1 in the goal's area)."""
        trees = [self._get_tree(goal_area) for goal_area in goal_areas.tolist()]
        distances = [tree[0][area] for tree, area in zip(trees, areas, strict=True)]
        portals = [tree[1][area] for tree, area in zip(trees, areas, strict=True)]
        return np.array(distances), np.array(portals)

    def compute_cues(self, observation: Observation) -> np.ndarray:
        """Return the map-assisted cue in radians: towards the next portal, or else the goal."""
        floors = self._mesh.floors
        areas = snap_to_floor(floors, observation.positions, 1e-3).areas
        goal_areas = snap_to_floor(floors, observation.goals, 1e-3).areas
        _, portals = self.find_next_portals(areas, goal_areas)
        has_portal = portals >= 0
        normals = floors.edges[floors.portal_edges[portals[has_portal]], :2]
        midpoints = floors.portal_ends[portals[has_portal], :, :2].mean(axis=1)
        targets = observation.goals.copy()
        targets[has_portal, :2] = midpoints + PORTAL_OVERSHOOT_M * normals
        return compute_bearing(observation.positions, targets)

    def _compute_shortest_path_tree(self, goal_area: int) -> tuple[np.ndarray, np.ndarray]:
        mesh = self._mesh
        distances, next_areas = dijkstra(
            mesh.area_graph, indices=goal_area, return_predecessors=True
        )
        tree_portals = np.flatnonzero(next_areas[mesh.portal_areas] == mesh.floors.portal_targets)
        portals = np.full(len(distances), -1, np.int32)
        portals[mesh.portal_areas[tree_portals]] = tree_portals
        return distances.astype(np.float32), portals


def compute_shortest_path_lengths(mesh: NavMesh, cases: AgentStates) -> np.ndarray:
    """Return the exact horizontal walking distance in metres from each start to its goal.

    A shortest path bends only at the ends of portals, so it lies on their visibility graph.
    """
    floors = mesh.floors
    corners = _find_portal_corners(mesh)
    corner_count = len(corners.areas)
    corner_graph = _load_visibility_graph(mesh, corners)
    lengths = []
    for first_case in range(0, len(cases), CASE_CHUNK_SIZE):
        chunk = cases.take(slice(first_case, first_case + CASE_CHUNK_SIZE))
        case_indices = np.arange(len(chunk))
        # The starts are extra nodes, which paths can leave but not enter.
        graph = vstack([corner_graph, _find_sight_lines(floors, chunk.positions, corners)], "csr")
        graph.resize(graph.shape[0], graph.shape[0])
        start_distances = dijkstra(graph, indices=corner_count + case_indices)[:, :corner_count]
        goal_distances = _find_sight_lines(floors, chunk.goals, corners).toarray()
        goal_distances[goal_distances == 0] = np.inf
        indirect_lengths = (start_distances + goal_distances).min(axis=1, initial=np.inf)
        own_goals = np.column_stack([case_indices, case_indices + 1])
        is_direct = (
            _find_sight_lines(floors, chunk.positions, chunk.goals, own_goals).diagonal() > 0
        )
        direct_lengths = compute_xy_norm(chunk.goals.xyz - chunk.positions.xyz)
        lengths.append(np.where(is_direct, direct_lengths, indirect_lengths))
    return np.concatenate(lengths)


def _find_portal_corners(mesh: NavMesh) -> MeshPoints:
    """Return both ends of each reachable portal, moved slightly into the portal and its area."""
    floors = mesh.floors
    is_selected = (mesh.portal_areas < floors.portal_targets) & mesh.reachable[mesh.portal_areas]
    ends = floors.portal_ends[is_selected]
    areas = mesh.portal_areas[is_selected]
    for targets, inset in ((ends[:, ::-1], CORNER_INSET_M), (floors.centers[areas, None], 1e-4)):
        offsets = targets - ends
        ends = ends + inset * offsets / compute_xy_norm(offsets)[..., None].clip(inset)
    return MeshPoints(np.repeat(areas, 2), ends.reshape(-1, 3))


def _load_visibility_graph(mesh: NavMesh, corners: MeshPoints) -> csr_array:
    """Return the symmetric graph of sight lines between `corners`, through the cache."""
    count = len(corners.areas)

    def compute_graph() -> Arrays:
        later_corners = np.column_stack([np.arange(1, count + 1), np.full(count, count)])
        upper_triangle = _find_sight_lines(mesh.floors, corners, corners, later_corners)
        graph = upper_triangle + upper_triangle.T
        return {"data": graph.data, "indices": graph.indices, "indptr": graph.indptr}

    code_version = compute_source_digest(Path(__file__), Path(navmesh.__file__))
    key = CacheKey("visibility-graph", {"mesh": mesh.content_digest}, code_version)
    arrays = load_or_compute_arrays(key, compute_graph)
    return csr_array((arrays["data"], arrays["indices"], arrays["indptr"]), shape=(count, count))


def _find_sight_lines(
    floors: Floors, sources: MeshPoints, targets: MeshPoints, ranges: np.ndarray | None = None
) -> csr_array:
    """Return the sparse (sources, targets) distances between points that have line of sight.

    `ranges` is (sources, 2): the half-open range of targets to test. The default is all of them.
    """
    source_count = len(sources.areas)
    target_count = len(targets.areas)
    if not (source_count and target_count):
        return csr_array((source_count, target_count), dtype=np.float32)
    target_ranges = np.tile([0, target_count], (source_count, 1)) if ranges is None else ranges

    def compute_rows(first_row: int) -> csr_array:
        rows = slice(first_row, first_row + SIGHT_LINE_CHUNK_SIZE)
        lengths = np.zeros((len(target_ranges[rows]), target_count), np.float32)
        _fill_sight_lines(floors, *sources.take(rows), *targets, target_ranges[rows], lengths)
        return csr_array(lengths)

    # Threads instead of `prange`, which would take longer to compile than this takes to run.
    with ThreadPoolExecutor(numba.get_num_threads()) as executor:
        chunks = executor.map(compute_rows, range(0, source_count, SIGHT_LINE_CHUNK_SIZE))
        return vstack(list(chunks), "csr")


@jit_kernel
def _fill_sight_lines(
    floors: Floors,
    source_areas: np.ndarray,
    source_xyz: np.ndarray,
    target_areas: np.ndarray,
    target_xyz: np.ndarray,
    target_ranges: np.ndarray,
    lengths: np.ndarray,
) -> None:
    for source in range(len(source_areas)):
        area = source_areas[source]
        x = source_xyz[source, 0]
        y = source_xyz[source, 1]
        for target in range(target_ranges[source, 0], target_ranges[source, 1]):
            target_x = target_xyz[target, 0]
            target_y = target_xyz[target, 1]
            if has_line_of_sight(floors, area, x, y, target_areas[target], target_x, target_y):
                # Never zero, which a sparse matrix would read as no line of sight.
                lengths[source, target] = math.hypot(target_x - x, target_y - y) + 1e-9
