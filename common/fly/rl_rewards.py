"""Cost-to-go functions. Their decrease is the scalar reward; no policy receives their values."""

import math
from collections.abc import Callable
from functools import lru_cache

import numpy as np

from ..jit import njit
from .environment import AgentStates, compute_xy_norm
from .navmesh import Floors, NavMesh
from .pathfinding import AreaRouter, Lattice, build_lattice, compute_cost_fields, find_entry_node

REWARD_WALL_COST = 1.0  # extra cost per metre at a wall, which rewards clearance at corners
HEADING_COST_M = 2.5  # times 1 - cos(angle between the heading and the field's descent direction)
MIN_BASELINE_M = 0.3  # the direction to a closer node is too sensitive to the agent's position

CostToGo = Callable[[AgentStates], np.ndarray]  # returns (agents,) metres

_build_shared_lattice = lru_cache(maxsize=1)(build_lattice)  # for environments on one NavMesh


def make_cost_to_go(mesh: NavMesh, reward_mode: str, agent_count: int) -> CostToGo:
    if reward_mode == "geodesic":
        return GeodesicCost(mesh, agent_count)
    return AreaGraphCost(mesh, toward_exit=reward_mode == "exit")


class AreaGraphCost:
    """The specified `center` and `exit` proxies. Both are discontinuous at area boundaries."""

    def __init__(self, mesh: NavMesh, toward_exit: bool) -> None:
        self._floors = mesh.floors
        self._router = AreaRouter(mesh)
        self._toward_exit = toward_exit

    def __call__(self, states: AgentStates) -> np.ndarray:
        areas, xyz = states.positions
        centers = self._floors.centers[areas]
        graph_distances, portals = self._router.find_next_portals(areas, states.goals.areas)
        if self._toward_exit:
            next_centers = self._floors.centers[self._floors.portal_targets[portals]]
            offsets = compute_xy_norm(next_centers - xyz) - compute_xy_norm(next_centers - centers)
        else:
            offsets = compute_xy_norm(centers - xyz)
        goal_distances = compute_xy_norm(states.goals.xyz - xyz)
        return np.where(portals < 0, goal_distances, graph_distances + offsets)


class GeodesicCost:
    """The cost of the cheapest path from each agent's pose, with one cost field per agent.

    The heading term rewards turning, so that an agent that faces into a corner and cannot move
    still has a reward gradient.
    """

    def __init__(self, mesh: NavMesh, agent_count: int) -> None:
        self._floors = mesh.floors
        self._lattice = _build_shared_lattice(mesh, REWARD_WALL_COST)
        self._goals = np.full((agent_count, 3), np.nan)
        self._fields = np.empty((agent_count, len(self._lattice.areas)), np.float32)

    def __call__(self, states: AgentStates) -> np.ndarray:
        for agent in np.flatnonzero((states.goals.xyz != self._goals).any(axis=1)):
            goal = states.goals.take(slice(agent, agent + 1))
            same_goal_agents = np.flatnonzero((self._goals == goal.xyz).all(axis=1))
            if len(same_goal_agents):
                self._fields[agent] = self._fields[same_goal_agents[0]]
            else:
                self._fields[agent] = compute_cost_fields(self._lattice, goal)[0]
            self._goals[agent] = goal.xyz[0]
        return _compute_pose_costs(
            self._floors, self._lattice, self._fields, *states.positions, states.headings
        )


@njit(cache=True)
def _find_successor_node(lattice: Lattice, field: np.ndarray, node: int) -> int:
    """Return the next node on the cheapest path from `node`, or `node` itself at the goal."""
    best_node = node
    best_cost = np.inf
    for link in range(lattice.first_link[node], lattice.first_link[node + 1]):
        neighbor = np.int64(lattice.targets[link])
        cost = field[neighbor] + lattice.costs[link]
        if field[neighbor] < field[node] and cost < best_cost:
            best_node = int(neighbor)
            best_cost = cost
    return best_node


@njit(cache=True)
def _compute_pose_costs(
    floors: Floors,
    lattice: Lattice,
    fields: np.ndarray,
    areas: np.ndarray,
    xyz: np.ndarray,
    headings: np.ndarray,
) -> np.ndarray:
    costs = np.empty(len(areas))
    for agent in range(len(areas)):
        x = xyz[agent, 0]
        y = xyz[agent, 1]
        node, path_cost = find_entry_node(floors, lattice, fields[agent], areas[agent], x, y)
        if math.hypot(lattice.xy[node, 0] - x, lattice.xy[node, 1] - y) < MIN_BASELINE_M:
            node = _find_successor_node(lattice, fields[agent], node)
        direction = math.atan2(lattice.xy[node, 1] - y, lattice.xy[node, 0] - x)
        costs[agent] = path_cost + HEADING_COST_M * (1 - math.cos(direction - headings[agent]))
    return costs
