import numpy as np
import pytest

from common.fly.environment import AgentStates
from common.fly.pathfinding import compute_shortest_path_lengths
from tests.fly import rooms


def test_shortest_path_lengths_match_analytic_corner():
    mesh = rooms.build_corner()
    goals = [(9, 11, 0), (9, 1, 0), (1, 1, 0)]  # around the corner, in sight, and at the start
    cases = AgentStates.concatenate([rooms.create_case(mesh, (1, 1, 0), 0, goal) for goal in goals])
    expected = [np.hypot(7, 1) + np.hypot(1, 9), 8, 0]
    assert compute_shortest_path_lengths(mesh, cases) == pytest.approx(expected, abs=0.01)


def test_shortest_path_lengths_need_no_portals():
    mesh = rooms.build_rooms((0, 0, 10, 10, 0))
    case = rooms.create_case(mesh, (1, 1, 0), 0, (4, 5, 0))
    assert compute_shortest_path_lengths(mesh, case) == pytest.approx([5])
