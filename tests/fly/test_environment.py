import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.path import Path

from common.fly.environment import compute_xy_norm, is_at_goal, wrap_angles
from common.fly.splits import sample_cases
from tests.fly import rooms


def move_agent(mesh, state, turn_rate, speed):
    """Return whether the agent was blocked."""
    return state.move(mesh.floors, np.array([turn_rate]), np.array([speed]))[0]


def test_move_clips_speed_and_turn_rate():
    mesh = rooms.build_corner()
    state = rooms.create_case(mesh, (1, 1, 0), 0, (9, 9, 0))
    assert not move_agent(mesh, state, 99, 99)
    assert state.headings[0] == pytest.approx(0.28)
    expected = [1 + 0.45 * np.cos(0.28), 1 + 0.45 * np.sin(0.28), 0]
    assert state.positions.xyz[0] == pytest.approx(expected)


def test_move_slides_along_wall_and_stops_facing_one():
    mesh = rooms.build_corner()
    state = rooms.create_case(mesh, (1, 1.99, 0), np.pi / 6, (9, 9, 0))
    assert not move_agent(mesh, state, 0, 4)
    assert state.positions.xyz[0] == pytest.approx([1 + 0.4 * np.cos(np.pi / 6), 2, 0], abs=0.005)
    state = rooms.create_case(mesh, (1, 1.99, 0), np.pi / 2, (9, 9, 0))
    assert move_agent(mesh, state, 0, 4)
    assert state.positions.xyz[0] == pytest.approx([1, 2, 0], abs=0.005)


def test_move_stays_on_floor_under_bridge():
    mesh = rooms.build_rooms((0, 0, 5, 4, 0), (5, 0, 20, 4, 0), (5, 0, 8, 4, 3))
    state = rooms.create_case(mesh, (4, 2, 0), 0, (19, 2, 0))
    for _ in range(6):
        move_agent(mesh, state, 0, 4)
    assert state.positions.xyz[0] == pytest.approx([6.4, 2, 0])


def test_is_at_goal_requires_radius_and_height():
    positions = np.array([[2, 0, 0.59], [2.01, 0, 0], [0, 0, 0.6]])
    assert is_at_goal(positions, np.zeros(3)).tolist() == [True, False, False]


@given(seed=st.integers(0, 2**32))
def test_move_stays_on_real_mesh_within_limits(dust2, seed):
    rng = np.random.default_rng(seed)
    states = sample_cases(dust2, seed, 16, 16)
    floors = dust2.floors
    for _ in range(60):
        previous = states.take(slice(None))
        states.move(floors, rng.normal(0, 3, 16), rng.uniform(3, 6, 16))
        steps = states.positions.xyz - previous.positions.xyz
        assert compute_xy_norm(steps).max() <= 0.45
        assert np.abs(steps[:, 2]).max() < 1.5  # stacked floors are over 5 m apart
        assert np.abs(wrap_angles(states.headings - previous.headings)).max() <= 0.28 + 1e-12
    assert dust2.reachable[states.positions.areas].all()
    for area, xyz in zip(*states.positions, strict=True):
        outline = floors.corners[floors.first_corner[area] : floors.first_corner[area + 1], :2]
        assert Path([*outline, outline[0]], closed=True).contains_point(xyz[:2], radius=1e-4)


@given(seed=st.integers(0, 2**32))
def test_move_does_not_tunnel_through_wall_thinner_than_step(seed):
    # The rooms are 5 cm apart, and only a jump of 0.5 m links them.
    mesh = rooms.build_rooms((0, 0, 4, 4, 0), (4.05, 0, 6, 4, 0.5))
    rng = np.random.default_rng(seed)
    states = sample_cases(mesh, seed, 32)
    for _ in range(30):
        states.move(mesh.floors, rng.normal(0, 2, 32), np.full(32, 4.5))
        assert states.positions.xyz[:, 0].max() <= 4 + 1e-9
