"""`NavMesh`: a map's floor polygons, the walkable links between them, and geometric queries.

Lengths are metres. Horizontal distances and directions are in the xy plane.
"""

import math
from collections import defaultdict
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numba.extending import register_jitable
from scipy.sparse import csr_array
from scipy.sparse.csgraph import connected_components

from ..errors import InputError
from ..jit import njit
from ..paths import ASSETS
from ..storage import Record, compute_sha256
from .map_formats import MAX_AREAS, UNIT_M, Area, Spawns, read_map, read_spawns

REPLICA_PATH = ASSETS / "maps" / "dust2-replica.toml"

# A listed link is walkable where two edges face each other this closely. Others are jumps or drops.
MIN_OVERLAP_M = 1 * UNIT_M
MAX_SEAM_M = 1 * UNIT_M
MAX_STEP_HEIGHT_M = 18 * UNIT_M
# Wider gaps, up to this, are filled if that makes the reachable floor larger by this fraction.
MAX_GAP_M = 12 * UNIT_M
MIN_GAP_FILL_GAIN = 0.01

SPAWN_SNAP_RADIUS_M = 2.0
POINT_SNAP_RADIUS_M = 0.02
POINT_HEIGHT_TOLERANCE_M = 1.0
PORTAL_TOLERANCE_M = 1e-5
MAX_PORTAL_CROSSINGS = 1_000  # ends a ray that rounding errors send around one vertex
MAX_CORNERS = 32
MAX_LINKS = 200_000
MAX_COORDINATE_M = 2_000
MAX_FLOOR_M2 = 100_000

# Geometry kernels allocate nothing. Without reference counting (`_nrt`) and unused wrappers, they
# compile and run much faster, since a `Floors` argument has eight arrays.
jit_kernel = njit(cache=True, nogil=True, error_model="numpy", no_cfunc_wrapper=True, _nrt=False)
jit_helper = register_jitable(error_model="numpy", _nrt=False)


class Floors(NamedTuple):
    """Convex areas as flat arrays, and the portals through which an agent walks between them."""

    first_corner: np.ndarray  # (areas + 1,) offsets into `corners` and `edges`
    corners: np.ndarray  # (corners, 3)
    edges: np.ndarray  # (corners, 3) outward normal and offset of the edge to the next corner
    centers: np.ndarray  # (areas, 3)
    first_portal: np.ndarray  # (areas + 1,) offsets into the three arrays below
    portal_edges: np.ndarray  # (portals,) index of the edge that contains the portal
    portal_ends: np.ndarray  # (portals, 2, 3) in corner order
    portal_targets: np.ndarray  # (portals,) index of the area that the portal leads to


class MeshPoints(NamedTuple):
    """Points on the floor. The area index distinguishes stacked floors."""

    areas: np.ndarray  # (count,)
    xyz: np.ndarray  # (count, 3)

    def take(self, indices: np.ndarray | slice) -> MeshPoints:
        return MeshPoints(self.areas[indices].copy(), self.xyz[indices].copy())

    def put(self, indices: np.ndarray | slice, points: MeshPoints) -> None:
        self.areas[indices] = points.areas
        self.xyz[indices] = points.xyz


@dataclass(eq=False)
class NavMesh:
    """A walkable map. Create one with `load_map` or `build_mesh`."""

    name: str
    floors: Floors
    digest: str  # of the file's geometry, whatever its name or format; names weights and splits
    area_names: list[str]
    listed_spawns: Spawns  # as read, before snapping to the floor

    @property
    def fingerprint(self) -> Record:
        return {"name": self.name, "digest": self.digest}

    @property
    def slug(self) -> str:
        """A short form of the name that is safe in tags and directory names."""
        ascii_name = "".join(c if c.isascii() and c.isalnum() else "-" for c in self.name[:40])
        return f"{ascii_name.strip('-').lower() or 'map'}-{self.digest[:8]}"

    @cached_property
    def content_digest(self) -> str:
        """For cache keys: unlike `digest`, it also covers filled gaps, reachability and spawns."""
        spawns = {team: points.tolist() for team, points in self.spawns.items()}
        return compute_sha256(*self.floors, self.reachable, spawns)

    @cached_property
    def corner_areas(self) -> np.ndarray:
        return _expand_offsets(self.floors.first_corner)

    @cached_property
    def portal_areas(self) -> np.ndarray:
        return _expand_offsets(self.floors.first_portal)

    @cached_property
    def next_corners(self) -> np.ndarray:
        return _find_next_corners(self.floors.first_corner)

    @cached_property
    def triangles(self) -> tuple[np.ndarray, np.ndarray]:
        """A fan triangulation from each corner 0: (triangles,) areas, (triangles, 3, 3) corners."""
        apex = self.floors.first_corner[self.corner_areas]
        second = np.flatnonzero((np.arange(len(apex)) != apex) & (self.next_corners != apex))
        corners = np.stack([apex[second], second, second + 1], axis=1)
        return self.corner_areas[second], self.floors.corners[corners]

    @cached_property
    def triangle_sizes(self) -> np.ndarray:
        """Square metres in the xy plane."""
        sides = self.triangles[1][:, 1:] - self.triangles[1][:, :1]
        return np.abs(np.cross(sides[:, 0], sides[:, 1])[:, 2]) / 2

    @cached_property
    def area_sizes(self) -> np.ndarray:
        return np.bincount(self.triangles[0], self.triangle_sizes)

    @cached_property
    def area_graph(self) -> csr_array:
        """Walkable links, weighted by the horizontal distance between area centers."""
        floors = self.floors
        offsets = floors.centers[self.portal_areas] - floors.centers[floors.portal_targets]
        lengths = np.hypot(offsets[:, 0], offsets[:, 1])
        shape = (len(floors.centers), len(floors.centers))
        return csr_array((lengths, floors.portal_targets, floors.first_portal), shape)

    @cached_property
    def components(self) -> np.ndarray:
        """(areas,) labels of the connected components of `area_graph`."""
        return connected_components(self.area_graph, directed=False)[1]

    @cached_property
    def snapped_spawns(self) -> dict[str, MeshPoints]:
        """Each team's listed spawns that lie on any floor."""
        spawns = {}
        for team, xyz in self.listed_spawns.items():
            points = snap_to_floor(self.floors, xyz, SPAWN_SNAP_RADIUS_M)
            spawns[team] = points.take(points.areas >= 0)
        return spawns

    @cached_property
    def reachable(self) -> np.ndarray:
        """(areas,) mask of the main component, in which every case lies.

        It is the largest component among those with spawns of both teams, else of T, else of CT.
        """
        sizes = np.bincount(self.components, self.area_sizes)
        priorities = np.zeros(len(sizes))
        for team, points in self.snapped_spawns.items():
            priorities[np.unique(self.components[points.areas])] += 2 if team == "T" else 1
        return self.components == np.where(priorities == priorities.max(), sizes, -1).argmax()

    @cached_property
    def reachable_size(self) -> float:
        """Square metres of the main component."""
        return float(self.area_sizes[self.reachable].sum())

    @cached_property
    def spawns(self) -> Spawns:
        """The spawns on the main component's floor, for each team that has any there."""
        return {
            team: points.xyz[self.reachable[points.areas]]
            for team, points in self.snapped_spawns.items()
            if self.reachable[points.areas].any()
        }

    @cached_property
    def landmarks(self) -> dict[str, np.ndarray]:
        """One reachable point for each name: the center of its largest area, or a spawn."""
        landmarks = {f"{team} spawn": points[0] for team, points in self.spawns.items()}
        for area in np.argsort(self.area_sizes, kind="stable"):
            if self.area_names[area] and self.reachable[area]:
                landmarks[self.area_names[area]] = self.floors.centers[area]
        return landmarks

    @cached_property
    def walls(self) -> tuple[np.ndarray, np.ndarray]:
        """The edge segments that no portal covers: (walls,) edge indices, (walls, 2, 3) ends."""
        floors = self.floors
        # A wall starts at an edge's first corner or after a portal, and ends at the next of these.
        edges = np.concatenate([np.arange(len(floors.corners)), floors.portal_edges])
        starts = np.concatenate([floors.corners, floors.portal_ends[:, 1]])
        ends = np.concatenate([floors.corners[self.next_corners], floors.portal_ends[:, 0]])
        tangents = floors.edges[edges, 1::-1] * [-1, 1]
        start_offsets = np.vecdot(starts[:, :2], tangents)
        end_offsets = np.vecdot(ends[:, :2], tangents)
        start_order = np.lexsort([start_offsets, edges])
        end_order = np.lexsort([end_offsets, edges])
        is_wall = end_offsets[end_order] - start_offsets[start_order] > MIN_OVERLAP_M
        segments = np.stack([starts[start_order], ends[end_order]], axis=1)
        return edges[start_order][is_wall], segments[is_wall]

    def describe_floor(self) -> str:
        """Return one line with the reachable and unreachable floor, and any ignored spawns."""
        unreachable_size = self.area_sizes[~self.reachable].sum()
        percentage = 100 * unreachable_size / self.area_sizes.sum()
        text = (
            f"{self.name}: {self.reachable_size:,.0f} m2 of reachable floor; "
            f"{unreachable_size:,.0f} m2 ({percentage:.1f} %) is unreachable"
        )
        listed_count = sum(map(len, self.listed_spawns.values()))
        if ignored_count := listed_count - sum(map(len, self.spawns.values())):
            text += f"; {ignored_count} of {listed_count} spawns are off it and ignored"
        return text

    def sample_points(
        self, rng: np.random.Generator, count: int, by_size: bool = True
    ) -> MeshPoints:
        """Sample reachable points: uniformly if `by_size`, else with each triangle equally likely.

        A larger `count` extends the same sequence.
        """
        areas, corners = self.triangles
        weights = self.triangle_sizes if by_size else (self.triangle_sizes > 1e-4).astype(float)
        cumulative_weights = np.cumsum(np.where(self.reachable[areas], weights, 0))
        quantiles, u, v = rng.random((count, 3)).T
        indices = np.searchsorted(cumulative_weights, quantiles * cumulative_weights[-1], "right")
        radius = np.sqrt(u)
        barycentric = np.stack([1 - radius, radius * (1 - v), radius * v], axis=1)
        return MeshPoints(areas[indices], np.einsum("nc,ncx->nx", barycentric, corners[indices]))

    def locate(self, xyz: np.ndarray, label: str) -> MeshPoints:
        """Snap (count, 3) `xyz` to reachable floor, or raise an `InputError` that names `label`."""
        points = snap_to_floor(self.floors, xyz, POINT_SNAP_RADIUS_M)
        is_near_floor = np.abs(points.xyz[:, 2] - xyz[:, 2]) <= POINT_HEIGHT_TOLERANCE_M
        for is_invalid, cause in (
            ((points.areas < 0) | ~is_near_floor, f"is off the mesh of {self.name}"),
            (~self.reachable[points.areas], f"cannot be reached on foot in {self.name}"),
        ):
            if is_invalid.any():
                point = ", ".join(f"{value:.2f}" for value in xyz[is_invalid.argmax()])
                raise InputError(f"{label} ({point}) {cause}; choose a point on its main floor")
        return points


def load_map(path: str | Path | None = None) -> NavMesh:
    """Load a .nav, .json or .toml map, or the Dust2 replica if `path` is None.

    Spawns come from a TOML map itself, or from NAME.spawns.json in the same directory.
    """
    if path is None:
        return build_mesh("Dust2 replica", *read_map(REPLICA_PATH))
    path = Path(path)
    if not path.is_file():
        raise InputError(f"{path} is not a file; pass a .nav, .json or .toml map")
    spawns_name = f"{path.stem}.spawns.json".lower()
    spawns_paths = [other for other in path.parent.iterdir() if other.name.lower() == spawns_name]
    error_path = path
    try:
        areas, spawns = read_map(path)
        if spawns_paths:
            error_path = min(spawns_paths)
            if spawns:
                raise ValueError(f"{path.name} has spawns too; remove one of the two lists")
            spawns = read_spawns(error_path)
            error_path = path
        return build_mesh(path.stem, areas, spawns)
    except ValueError as error:
        raise InputError(f"{error_path}: {error}") from error


def build_mesh(name: str, areas: list[Area], spawns: Spawns) -> NavMesh:
    """Find the walkable links between `areas`. Raise `ValueError` for invalid geometry."""
    _validate_areas(areas)
    floors, link_edges = _build_floors(areas)
    millimetres = np.rint(floors.corners * 1000).astype("<i8")
    digest = compute_sha256(
        floors.first_corner, millimetres, floors.first_portal, floors.portal_targets
    )
    mesh = NavMesh(name, floors, digest, [area.name for area in areas], spawns)
    if not 0 < mesh.area_sizes.sum() <= MAX_FLOOR_M2:
        raise ValueError(f"the floor must cover 0 to {MAX_FLOOR_M2:,} m2; check the map's units")
    for team, points in mesh.snapped_spawns.items():
        if not len(points.areas):
            x, y, _ = spawns[team][0]
            raise ValueError(
                f"no {team} spawn is on the floor (the first is at x = {x:g} m, y = {y:g} m); "
                "fix or remove its spawns"
            )

    filled_areas = _fill_gaps(mesh, areas, link_edges)
    if len(filled_areas) > len(areas):
        area_names = [area.name for area in filled_areas]
        filled_mesh = replace(mesh, floors=_build_floors(filled_areas)[0], area_names=area_names)
        # Gaps that cut off only slivers stay walls, as they were when weights were trained.
        if filled_mesh.reachable_size > (1 + MIN_GAP_FILL_GAIN) * mesh.reachable_size:
            return filled_mesh
    return mesh


def _validate_areas(areas: list[Area]) -> None:
    if len(areas) > MAX_AREAS or sum(len(area.links) for area in areas) > MAX_LINKS:
        raise ValueError(f"the map exceeds the limit of {MAX_AREAS:,} areas or {MAX_LINKS:,} links")
    for area in areas:
        if not 3 <= len(area.corners) <= MAX_CORNERS:
            raise ValueError(
                f"area {area.id} has {len(area.corners)} corners; it needs 3 to {MAX_CORNERS}"
            )
        if not (distance := np.abs(area.corners).max()) <= MAX_COORDINATE_M:
            raise ValueError(
                f"area {area.id} has a coordinate of {distance:g} m; it must be finite and at "
                f"most {MAX_COORDINATE_M:,} m"
            )


def _expand_offsets(offsets: np.ndarray) -> np.ndarray:
    """Return the row index of each element, for CSR-style `offsets`."""
    return np.repeat(np.arange(len(offsets) - 1), np.diff(offsets))


def _find_next_corners(first_corner: np.ndarray) -> np.ndarray:
    next_corners = np.arange(1, first_corner[-1] + 1)
    next_corners[first_corner[1:] - 1] = first_corner[:-1]
    return next_corners


def _build_floors(areas: list[Area]) -> tuple[Floors, np.ndarray]:
    """Return the floors, and (pairs, 2) indices of all edges of every two linked areas."""
    first_corner = np.cumsum([0, *(len(area.corners) for area in areas)], dtype=np.int64)
    corners = np.concatenate([area.corners for area in areas])
    sides = corners[_find_next_corners(first_corner)] - corners
    normals = sides[:, 1::-1] * [1, -1] / np.hypot(sides[:, :1], sides[:, 1:2]).clip(1e-12)
    edges = np.column_stack([normals, np.vecdot(normals, corners[:, :2])])
    centers = np.array([area.corners.mean(axis=0) for area in areas])
    edge_areas = _expand_offsets(first_corner)
    is_inverted = np.vecdot(normals, centers[edge_areas, :2]) > edges[:, 2] + MAX_SEAM_M
    if is_inverted.any():
        area_id = areas[edge_areas[is_inverted.argmax()]].id
        raise ValueError(f"area {area_id} must be convex, with its corners counterclockwise")

    indices_by_id = {area.id: index for index, area in enumerate(areas)}
    edge_ranges = [range(first, last) for first, last in pairwise(first_corner)]
    edge_pairs = [
        (edge, other_edge)
        for index, area in enumerate(areas)
        for other in sorted({indices_by_id.get(link, index) for link in area.links} - {index})
        for edge in edge_ranges[index]
        for other_edge in edge_ranges[other]
    ]
    link_edges = np.array(edge_pairs, np.int64).reshape(-1, 2)
    portal_pairs, overlaps, _ = _match_edges(corners, sides, edge_areas, link_edges, MAX_SEAM_M)
    sources, targets = edge_areas[portal_pairs.T]
    first_portal = np.searchsorted(sources, np.arange(len(areas) + 1))
    portal_edges = portal_pairs[:, 0].copy()
    floors = Floors(
        first_corner, corners, edges, centers, first_portal, portal_edges, overlaps, targets.copy()
    )
    return floors, link_edges


def _match_edges(
    corners: np.ndarray,
    sides: np.ndarray,
    edge_areas: np.ndarray,
    edge_pairs: np.ndarray,
    max_distance: float,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Select the `edge_pairs` that face each other within `max_distance` and one step's height.

    Edge i runs from `corners[i]` along `sides[i]`. Return the pairs, the (pairs, 2, 3) ends of the
    overlap on the first edge, and the offsets from those ends to the second edge.
    """
    start, other_start = corners[edge_pairs.T]
    side, other_side = sides[edge_pairs.T]
    with np.errstate(divide="ignore", invalid="ignore"):
        length = np.hypot(side[:, 0], side[:, 1])
        tangent = side[:, :2] / length[:, None]
        # The second edge, projected onto the first.
        other_offset = np.vecdot((other_start - start)[:, :2], tangent)
        other_extent = np.vecdot(other_side[:, :2], tangent)
        interval = np.column_stack(
            [np.maximum(other_offset + other_extent, 0), np.minimum(other_offset, length)]
        )
        overlaps = start[:, None] + (interval / length[:, None])[..., None] * side[:, None]
        other_fraction = (interval - other_offset[:, None]) / other_extent[:, None]
        offsets = other_start[:, None] + other_fraction[..., None] * other_side[:, None] - overlaps
        is_close = np.hypot(offsets[..., 0], offsets[..., 1]) <= max_distance + 1e-9
        is_level = np.abs(offsets[..., 2]) <= MAX_STEP_HEIGHT_M + 1e-9
        is_wide = interval[:, 1] - interval[:, 0] >= MIN_OVERLAP_M - 1e-9
    matches = np.flatnonzero(is_wide & (is_close & is_level).all(axis=1))
    # A one-way link would trap an agent, which cannot distinguish it from a wall.
    sources, targets = edge_areas[edge_pairs[matches].T]
    stride = len(edge_areas)
    matches = matches[np.isin(sources * stride + targets, targets * stride + sources)]
    return edge_pairs[matches], overlaps[matches], offsets[matches]


def _fill_gaps(mesh: NavMesh, areas: list[Area], link_edges: np.ndarray) -> list[Area]:
    """Return `areas` plus a quadrilateral in each small gap between two linked components."""
    floors = mesh.floors
    components = mesh.components[mesh.corner_areas[link_edges]]
    normals = floors.edges[link_edges, :2]
    is_antiparallel = np.vecdot(normals[:, 0], normals[:, 1]) < -0.9
    candidates = link_edges[is_antiparallel & (components[:, 0] != components[:, 1])]
    sides = floors.corners[mesh.next_corners] - floors.corners
    matches = _match_edges(floors.corners, sides, mesh.corner_areas, candidates, MAX_GAP_M)

    first_id = max(area.id for area in areas) + 1
    gaps: dict[int, tuple[np.ndarray, int, int]] = {}  # ID: corners, and the two area indices
    gap_ids_by_area = defaultdict(list)
    for edge_pair, overlap, offsets in zip(*matches, strict=True):
        source, target = mesh.corner_areas[edge_pair].tolist()
        if source < target and (offsets[:, :2] @ floors.edges[edge_pair[0], :2] > -1e-6).all():
            gap_id = first_id + len(gaps)
            gaps[gap_id] = (np.concatenate([overlap[::-1], overlap + offsets]), source, target)
            gap_ids_by_area[source].append(gap_id)
            gap_ids_by_area[target].append(gap_id)

    filled_areas = [
        replace(area, links=area.links + gap_ids_by_area[index]) for index, area in enumerate(areas)
    ]
    for gap_id, (corners, source, target) in gaps.items():
        adjacent_gap_ids = gap_ids_by_area[source] + gap_ids_by_area[target]
        links = [areas[source].id, areas[target].id, *adjacent_gap_ids]
        filled_areas.append(Area(gap_id, corners, links))
    return filled_areas


@jit_helper
def interpolate_floor_height(floors: Floors, area: int, x: float, y: float) -> float:
    """Interpolate z over the area's fan triangulation, because an area need not be planar."""
    corners = floors.corners
    apex = floors.first_corner[area]
    px = x - corners[apex, 0]
    py = y - corners[apex, 1]
    height = corners[apex, 2]
    for corner in range(apex + 1, floors.first_corner[area + 1] - 1):
        ax = corners[corner, 0] - corners[apex, 0]
        ay = corners[corner, 1] - corners[apex, 1]
        bx = corners[corner + 1, 0] - corners[apex, 0]
        by = corners[corner + 1, 1] - corners[apex, 1]
        determinant = ax * by - ay * bx
        if determinant > 1e-9:
            u = (px * by - py * bx) / determinant
            v = (ax * py - ay * px) / determinant
            height = (
                (1 - u - v) * corners[apex, 2] + u * corners[corner, 2] + v * corners[corner + 1, 2]
            )
            if u >= 0:
                break
    return height


@jit_helper
def measure_edge_distance(floors: Floors, area: int, x: float, y: float) -> float:
    """Return the largest signed distance of (x, y) to an edge's line: at most 0 inside `area`."""
    max_distance = -math.inf
    for edge in range(floors.first_corner[area], floors.first_corner[area + 1]):
        projection = floors.edges[edge, 0] * x + floors.edges[edge, 1] * y
        max_distance = max(max_distance, projection - floors.edges[edge, 2])
    return max_distance


@jit_helper
def clamp_to_area(floors: Floors, area: int, x: float, y: float) -> tuple[float, float]:
    """Return the point of `area` that is horizontally nearest to (x, y)."""
    if measure_edge_distance(floors, area, x, y) <= 0:
        return x, y
    first = floors.first_corner[area]
    last = floors.first_corner[area + 1]
    min_squared_distance = math.inf
    nearest_x = x
    nearest_y = y
    for corner in range(first, last):
        next_corner = corner + 1 if corner + 1 < last else first
        start_x = floors.corners[corner, 0]
        start_y = floors.corners[corner, 1]
        side_x = floors.corners[next_corner, 0] - start_x
        side_y = floors.corners[next_corner, 1] - start_y
        projection = (x - start_x) * side_x + (y - start_y) * side_y
        fraction = min(max(projection / (side_x * side_x + side_y * side_y + 1e-18), 0.0), 1.0)
        edge_x = start_x + fraction * side_x
        edge_y = start_y + fraction * side_y
        squared_distance = (edge_x - x) * (edge_x - x) + (edge_y - y) * (edge_y - y)
        if squared_distance < min_squared_distance:
            min_squared_distance = squared_distance
            nearest_x = edge_x
            nearest_y = edge_y
    return nearest_x, nearest_y


@jit_helper
def trace_segment(
    floors: Floors, area: int, x: float, y: float, dx: float, dy: float
) -> tuple[int, float, int]:
    """Follow the segment from (x, y) in `area` along (dx, dy) through portals.

    Return the last area, the fraction of the segment travelled, and the edge that it hits, or -1.
    """
    edges = floors.edges
    ends = floors.portal_ends
    travelled_fraction = 0.0
    exit_edge = -1
    for _ in range(MAX_PORTAL_CROSSINGS):
        exit_fraction = 1.0
        exit_edge = -1
        for edge in range(floors.first_corner[area], floors.first_corner[area + 1]):
            normal_component = edges[edge, 0] * dx + edges[edge, 1] * dy
            distance = edges[edge, 2] - edges[edge, 0] * x - edges[edge, 1] * y
            if normal_component > 1e-12 and distance < exit_fraction * normal_component:
                exit_fraction = distance / normal_component
                exit_edge = edge
        if exit_edge < 0:
            return area, 1.0, exit_edge
        travelled_fraction = max(travelled_fraction, exit_fraction)
        exit_x = x + exit_fraction * dx
        exit_y = y + exit_fraction * dy
        next_area = -1
        # Edges can be collinear, so any portal that contains the exit point is accepted.
        for portal in range(floors.first_portal[area], floors.first_portal[area + 1]):
            edge = floors.portal_edges[portal]
            nx = edges[edge, 0]
            ny = edges[edge, 1]
            past_start = nx * (exit_y - ends[portal, 0, 1]) - ny * (exit_x - ends[portal, 0, 0])
            past_end = nx * (exit_y - ends[portal, 1, 1]) - ny * (exit_x - ends[portal, 1, 0])
            line_distance = abs(nx * exit_x + ny * exit_y - edges[edge, 2])
            portal_distance = max(max(-past_start, past_end), line_distance)
            if portal_distance < PORTAL_TOLERANCE_M and nx * dx + ny * dy > 0:
                next_area = floors.portal_targets[portal]
                break
        if next_area < 0:
            break
        area = next_area
    return area, travelled_fraction, exit_edge


@jit_helper
def has_line_of_sight(
    floors: Floors, area: int, x: float, y: float, other_area: int, other_x: float, other_y: float
) -> bool:
    """Return whether a straight walk from (x, y) in `area` ends at the other point and area."""
    last_area, _, wall_edge = trace_segment(floors, area, x, y, other_x - x, other_y - y)
    return wall_edge < 0 and last_area == other_area


def snap_to_floor(floors: Floors, xyz: np.ndarray, radius: float) -> MeshPoints:
    """Move each of (count, 3) `xyz` to the nearest floor within the horizontal `radius`.

    A point with no such floor keeps its position and gets the area -1.
    """
    points = MeshPoints(np.full(len(xyz), -1, np.int64), np.array(xyz, np.float64, order="C"))
    _snap_points(floors, radius, *points)
    return points


@jit_kernel
def _snap_points(floors: Floors, radius: float, areas: np.ndarray, xyz: np.ndarray) -> None:
    for index in range(len(areas)):
        x = xyz[index, 0]
        y = xyz[index, 1]
        z = xyz[index, 2]
        min_distance = math.inf
        for area in range(len(floors.centers)):
            if measure_edge_distance(floors, area, x, y) > radius:
                continue
            floor_x, floor_y = clamp_to_area(floors, area, x, y)
            floor_z = interpolate_floor_height(floors, area, floor_x, floor_y)
            xy_distance = math.hypot(floor_x - x, floor_y - y)
            if xy_distance <= radius and xy_distance + abs(floor_z - z) < min_distance:
                min_distance = xy_distance + abs(floor_z - z)
                areas[index] = area
                xyz[index, 0] = floor_x
                xyz[index, 1] = floor_y
                xyz[index, 2] = floor_z
