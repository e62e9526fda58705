"""The agent's movement on a mesh, and what it observes there.

An agent is a point that turns, walks on the floor and slides along walls.
"""

import math
from dataclasses import dataclass

import numpy as np

from .navmesh import (
    Floors,
    MeshPoints,
    NavMesh,
    clamp_to_area,
    interpolate_floor_height,
    jit_kernel,
    trace_segment,
)
from .observation import Observation
from .renderer import DEFAULT_RENDERER, DepthRenderer, build_scene_triangles

ACTION_S = 0.1
MAX_SPEED = 4.5  # m/s, horizontal
MAX_TURN_RATE = 2.8  # rad/s
GOAL_RADIUS_M = 2.0
GOAL_HEIGHT_M = 0.6
TIME_LIMIT_S = 120.0

WALL_MARGIN_M = 0.002  # kept from a wall, so that a slide along it enters the next portal cleanly
MAX_SLIDES = 4


def wrap_angles(angles: np.ndarray) -> np.ndarray:
    """Wrap `angles` in radians to [-pi, pi)."""
    return (angles + np.pi) % (2 * np.pi) - np.pi


def compute_xy_norm(offsets: np.ndarray) -> np.ndarray:
    """Return the horizontal lengths of (..., 2 or more) `offsets`."""
    return np.hypot(offsets[..., 0], offsets[..., 1])


def compute_bearing(positions: np.ndarray, goals: np.ndarray) -> np.ndarray:
    """Return the directions from (count, 3) `positions` to `goals`, in radians from +x."""
    return np.arctan2(goals[:, 1] - positions[:, 1], goals[:, 0] - positions[:, 0])


def is_at_goal(positions: np.ndarray, goals: np.ndarray) -> np.ndarray:
    """Return whether each of (..., 3) `positions` is within the goal's radius and on its floor."""
    offsets = goals - positions
    return (compute_xy_norm(offsets) <= GOAL_RADIUS_M) & (np.abs(offsets[..., 2]) < GOAL_HEIGHT_M)


@dataclass
class AgentStates:
    """A batch of agents and their goals."""

    positions: MeshPoints
    headings: np.ndarray  # (agents,) radians, counterclockwise from +x
    goals: MeshPoints

    @classmethod
    def concatenate(cls, batches: list[AgentStates]) -> AgentStates:
        rows = ((*batch.positions, batch.headings, *batch.goals) for batch in batches)
        areas, xyz, headings, *goals = map(np.concatenate, zip(*rows, strict=True))
        return cls(MeshPoints(areas, xyz), headings, MeshPoints(*goals))

    def __len__(self) -> int:
        return len(self.headings)

    def take(self, indices: np.ndarray | slice) -> AgentStates:
        """Return a copy of the agents at `indices`, which may be a mask."""
        headings = self.headings[indices].copy()
        return AgentStates(self.positions.take(indices), headings, self.goals.take(indices))

    def put(self, indices: np.ndarray | slice, states: AgentStates) -> None:
        """Overwrite the agents at `indices` with `states`."""
        self.positions.put(indices, states.positions)
        self.goals.put(indices, states.goals)
        self.headings[indices] = states.headings

    def is_at_goal(self) -> np.ndarray:
        return is_at_goal(self.positions.xyz, self.goals.xyz)

    def move(self, floors: Floors, turn_rates: np.ndarray, speeds: np.ndarray) -> np.ndarray:
        """Apply `turn_rates` (rad/s), then `speeds` (m/s), for `ACTION_S`.

        Return a mask of the agents that moved less than half the commanded distance.
        """
        turn_rates = np.clip(turn_rates.astype(np.float64), -MAX_TURN_RATE, MAX_TURN_RATE)
        self.headings = wrap_angles(self.headings + turn_rates * ACTION_S)
        step_lengths = np.clip(speeds.astype(np.float64), 0, MAX_SPEED) * ACTION_S
        distances = np.zeros(len(self))
        _move_agents(floors, *self.positions, self.headings, step_lengths, distances)
        return distances < step_lengths / 2


class World:
    """A mesh with a depth camera. `renderer` is one of `RENDERER_BACKENDS`."""

    def __init__(self, mesh: NavMesh, renderer: str = DEFAULT_RENDERER) -> None:
        self.mesh = mesh
        self.renderer = DepthRenderer(build_scene_triangles(mesh), renderer)

    def observe(self, states: AgentStates) -> Observation:
        """Return the observation of each agent. It shares no memory with `states`."""
        positions = states.positions.xyz.copy()
        headings = states.headings.copy()
        depth = self.renderer.render(positions, headings)
        return Observation(depth, positions, headings, states.goals.xyz.copy())


@jit_kernel
def _move_agents(
    floors: Floors,
    areas: np.ndarray,
    xyz: np.ndarray,
    headings: np.ndarray,
    step_lengths: np.ndarray,
    distances: np.ndarray,
) -> None:
    """Update `areas` and `xyz` in place, and write the horizontal `distances` moved."""
    for agent in range(len(areas)):
        # Slightly shorter, so that a rounding error cannot exceed the speed limit.
        step_length = step_lengths[agent] * (1 - 1e-9)
        while step_length > 1e-4:
            area = areas[agent]
            x = xyz[agent, 0]
            y = xyz[agent, 1]
            dx = step_length * math.cos(headings[agent])
            dy = step_length * math.sin(headings[agent])
            for _ in range(MAX_SLIDES):
                area, fraction, wall_edge = trace_segment(floors, area, x, y, dx, dy)
                x, y = clamp_to_area(floors, area, x + fraction * dx, y + fraction * dy)
                if wall_edge < 0:
                    break
                inward_x = floors.centers[area, 0] - x
                inward_y = floors.centers[area, 1] - y
                margin_scale = WALL_MARGIN_M / max(math.hypot(inward_x, inward_y), WALL_MARGIN_M)
                x += margin_scale * inward_x
                y += margin_scale * inward_y
                normal_x = floors.edges[wall_edge, 0]
                normal_y = floors.edges[wall_edge, 1]
                slide_length = (1 - fraction) * (normal_x * dy - normal_y * dx)
                dx = -normal_y * slide_length
                dy = normal_x * slide_length

            distance = math.hypot(x - xyz[agent, 0], y - xyz[agent, 1])
            if distance <= step_lengths[agent]:
                areas[agent] = area
                xyz[agent, 0] = x
                xyz[agent, 1] = y
                xyz[agent, 2] = interpolate_floor_height(floors, area, x, y)
                distances[agent] = distance
                break
            step_length *= 0.9  # a seam between two areas added to the distance
