"""Imitation data: rendered states, labeled with the direction that a map-based teacher chooses.

The teacher follows a cost-to-go field that penalizes proximity to walls. No policy imports it.
"""

import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from tqdm import tqdm

from ..jit import njit
from ..provenance import collect_provenance
from ..storage import Record, compute_sha256, read_arrays, write_arrays
from .environment import AgentStates, World, compute_xy_norm
from .navmesh import Floors, MeshPoints, NavMesh, has_line_of_sight
from .observation import FEATURE_COUNT, compute_features
from .pathfinding import (
    Lattice,
    build_lattice,
    compute_cost_fields,
    find_entry_node,
    is_node_visible,
)
from .rollout import Episode

TEACHER_WALL_COST = 3.0  # extra cost of a metre next to a wall
MIN_LOOKAHEAD_M = 1.3
CLEARANCE_LOOKAHEAD_RATIO = 1.5  # a longer lookahead smooths the lattice's 16 directions
DIRECT_APPROACH_M = 3.0  # the teacher aims straight at a visible goal within this distance
FIELD_CHUNK_SIZE = 64  # goals

EXAMPLES_PER_GOAL = 50  # a goal's cost field takes about as long as rendering 50 views
LABEL_CHUNK_SIZE = 128 * EXAMPLES_PER_GOAL
PER_TRIANGLE_FRACTION = 0.25  # of points; sampling by triangle favors entrances and corners
NEAR_GOAL_FRACTION = 0.3  # every episode ends near its goal, but few uniform pairs are close
NEAR_GOAL_SAMPLE_COUNT = 32  # the nearest of this many points is typically 7 m from the goal
DAGGER_STRIDE = 3  # actions


class Teacher:
    def __init__(self, mesh: NavMesh) -> None:
        self._floors = mesh.floors
        self._lattice = build_lattice(mesh, TEACHER_WALL_COST)

    def compute_directions(self, states: AgentStates) -> np.ndarray:
        """Return (states,) radians in the map's frame. Each distinct goal costs one field."""
        _, goal_rows, goal_indices = np.unique(
            states.goals.xyz, axis=0, return_index=True, return_inverse=True
        )
        directions = np.empty(len(states))
        for start in range(0, len(goal_rows), FIELD_CHUNK_SIZE):
            stop = start + FIELD_CHUNK_SIZE
            goals = states.goals.take(goal_rows[start:stop])
            rows = np.flatnonzero((goal_indices >= start) & (goal_indices < stop))
            directions[rows] = _compute_directions(
                self._floors,
                self._lattice,
                compute_cost_fields(self._lattice, goals),
                *goals,
                goal_indices[rows] - start,
                *states.positions.take(rows),
            )
        return directions


@dataclass
class Examples:
    record: Record  # its `source` is "imitation" or "dagger"
    features: np.ndarray  # (rows, 212) float16
    headings: np.ndarray  # (rows,) radians
    directions: np.ndarray  # (rows,) the teacher's labels, in radians in the map's frame

    def save(self, path: Path) -> None:
        arrays = {name: getattr(self, name) for name in ("features", "headings", "directions")}
        write_arrays(path, "examples", self.record, arrays)


def load_examples(path: Path) -> Examples:
    record, arrays = read_arrays(path, "examples")
    return Examples(record, **arrays)


def read_examples_record(path: Path) -> Record:
    return read_arrays(path, "examples", with_arrays=False)[0]


def generate_imitation_examples(world: World, count: int, seed: int) -> Examples:
    """Label `count` random states."""
    states = _sample_states(world.mesh, np.random.default_rng(seed), count)
    return _label_states(world, states, {"source": "imitation", "seed": seed})


def generate_dagger_examples(
    world: World, cases: AgentStates, episodes: list[Episode], metadata: Record
) -> Examples:
    """Label every third state in which the policy acted, including those where it was blocked."""
    steps = slice(0, -1, DAGGER_STRIDE)
    poses = np.concatenate([episode.path[steps] for episode in episodes])
    areas = np.concatenate([episode.areas[steps] for episode in episodes])
    row_counts = [len(episode.areas[steps]) for episode in episodes]
    goals = cases.goals.take(np.repeat(np.arange(len(cases)), row_counts))
    states = AgentStates(MeshPoints(areas, poses[:, :3]), poses[:, 3], goals)
    return _label_states(world, states, {"source": "dagger"} | metadata)


def _label_states(world: World, states: AgentStates, metadata: Record) -> Examples:
    """This is fastest when states with the same goal are adjacent."""
    teacher = Teacher(world.mesh)
    count = len(states)
    features = np.empty((count, FEATURE_COUNT), np.float16)
    directions = np.empty(count, np.float32)
    with tqdm(
        desc="labeling", total=count, unit="state", unit_scale=True, leave=False, disable=None
    ) as progress:
        for start in range(0, count, LABEL_CHUNK_SIZE):
            rows = slice(start, start + LABEL_CHUNK_SIZE)
            chunk = states.take(rows)
            features[rows] = compute_features(world.observe(chunk))
            directions[rows] = teacher.compute_directions(chunk)
            progress.update(len(chunk))
    record = metadata | {
        "map": world.mesh.fingerprint,
        "renderer": world.renderer.backend,
        "rows": count,
        "digest": compute_sha256(features, directions),
    }
    headings = states.headings.astype(np.float32)
    return Examples(record | collect_provenance(), features, headings, directions)


def _sample_states(mesh: NavMesh, rng: np.random.Generator, count: int) -> AgentStates:
    """Draw random poses. Each EXAMPLES_PER_GOAL consecutive ones share a goal."""
    goals = _sample_mixed_points(mesh, rng, math.ceil(count / EXAMPLES_PER_GOAL))
    goals = goals.take(np.arange(count) // EXAMPLES_PER_GOAL)
    positions = _sample_mixed_points(mesh, rng, count)
    near_rows = np.flatnonzero(rng.random(count) < NEAR_GOAL_FRACTION)
    pool = _sample_mixed_points(mesh, rng, count)
    for rows in np.array_split(near_rows, 1 + count // LABEL_CHUNK_SIZE):
        samples = rng.integers(count, size=(len(rows), NEAR_GOAL_SAMPLE_COUNT))
        nearest = compute_xy_norm(pool.xyz[samples] - goals.xyz[rows, None]).argmin(axis=1)
        positions.put(rows, pool.take(samples[np.arange(len(rows)), nearest]))
    return AgentStates(positions, rng.uniform(-np.pi, np.pi, count), goals)


def _sample_mixed_points(mesh: NavMesh, rng: np.random.Generator, count: int) -> MeshPoints:
    """Draw points uniformly by area, but PER_TRIANGLE_FRACTION of them uniformly by triangle."""
    points = mesh.sample_points(rng, count)
    rows = np.flatnonzero(rng.random(count) < PER_TRIANGLE_FRACTION)
    points.put(rows, mesh.sample_points(rng, len(rows), by_size=False))
    return points


@njit(cache=True, error_model="numpy")
def _find_next_node(lattice: Lattice, field: np.ndarray, node: int) -> int:
    """Return the next node towards the goal of `field`, or -1 if `node` is the last."""
    best_cost = np.inf
    next_node = -1
    for link in range(lattice.first_link[node], lattice.first_link[node + 1]):
        neighbor = np.int64(lattice.targets[link])
        cost = field[neighbor] + lattice.costs[link]
        if field[neighbor] < field[node] and cost < best_cost:
            best_cost = cost
            next_node = int(neighbor)
    return next_node


@njit(cache=True, error_model="numpy")
def _compute_directions(
    floors: Floors,
    lattice: Lattice,
    fields: np.ndarray,
    goal_areas: np.ndarray,
    goal_xyz: np.ndarray,
    goal_indices: np.ndarray,
    areas: np.ndarray,
    xyz: np.ndarray,
) -> np.ndarray:
    directions = np.empty(len(areas))
    for row, goal in enumerate(goal_indices):
        area = areas[row]
        x, y, _ = xyz[row]
        target_x, target_y, _ = goal_xyz[goal]
        is_near = math.hypot(target_x - x, target_y - y) < DIRECT_APPROACH_M
        if not (
            is_near and has_line_of_sight(floors, area, x, y, goal_areas[goal], target_x, target_y)
        ):
            node, _ = find_entry_node(floors, lattice, fields[goal], area, x, y)
            lookahead = max(MIN_LOOKAHEAD_M, CLEARANCE_LOOKAHEAD_RATIO * lattice.clearance[node])
            while math.hypot(lattice.xy[node, 0] - x, lattice.xy[node, 1] - y) < lookahead:
                next_node = _find_next_node(lattice, fields[goal], node)
                if next_node < 0 or not is_node_visible(floors, lattice, next_node, area, x, y):
                    break
                node = next_node
            target_x, target_y = lattice.xy[node]
        directions[row] = math.atan2(target_y - y, target_x - x)
    return directions
