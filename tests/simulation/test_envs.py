"""Observations, encoders, shaping and the curriculum; compiled maze steps against MiniGrid's."""

from dataclasses import replace

import gymnasium as gym
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from minigrid.core.constants import COLOR_NAMES
from minigrid.wrappers import OneHotPartialObsWrapper
from scipy.sparse.csgraph import shortest_path

from common.errors import InputError
from common.simulation import evaluation, maze
from common.simulation.actor import MISSION_SIZE, encode_observations
from common.simulation.envs import check_spaces, hash_mission, make_env, make_training_env
from common.simulation.evaluation import iterate_steps, make_bfs_policy, make_random_policy
from common.simulation.presets import (
    DOOR_KEY,
    FOUR_ROOMS,
    FULL_PROTOCOL,
    MAZES,
    PARTIAL_VIEW_ENCODER,
    make_env_preset,
)
from common.simulation.vector_envs import make_vector_env
from tests.simulation.helpers import PRESETS, override_preset

SEEDS = st.integers(0, 10_000)


@pytest.mark.parametrize("env_id", MAZES)
@given(seed=SEEDS, shaping=st.booleans(), plan_probability=st.floats(0, 0.3))
def test_maze_vector_env_matches_minigrid(env_id, seed, shaping, plan_probability):
    preset = replace(override_preset(f"{env_id}_PPO_potential", n_envs=1), shaping=shaping)
    vector_env = make_vector_env(preset, seed)
    reference = make_training_env(preset, seed, 0)
    observation = reference.reset(seed=seed)[0]
    rng = np.random.default_rng(seed)
    plan = []
    for _ in range(120):
        np.testing.assert_array_equal(vector_env.features[0], observation)
        if not plan:  # parts of an optimal plan reach the key, the door and the goal
            plan = [rng.integers(7)]
            if rng.random() < plan_probability:
                plan = evaluation.find_shortest_plan(reference.grid, reference.agent)
                plan = plan[: rng.integers(1, 12)]
        action = plan.pop(0)
        result = vector_env.step(np.array([action]))
        observation, reward, terminated, truncated, _ = reference.step(action)
        np.testing.assert_array_equal(result.next_features[0], observation)
        assert result.rewards[0] == pytest.approx(reward, abs=1e-12)
        assert (result.terminated[0], result.dones[0]) == (terminated, terminated or truncated)
        if terminated or truncated:
            observation = reference.reset()[0]


def test_vector_env_reports_episode_returns_and_lengths():
    vector_env = make_vector_env(override_preset("CartPole-v1_PPO_default", n_envs=1), 3)
    reference = gym.wrappers.RecordEpisodeStatistics(gym.make("CartPole-v1"))
    reference.reset(seed=3)
    for _ in range(50):
        vector_env.step(np.array([1]))
        if reference.step(1)[2]:
            reference.reset()
    expected = list(zip(reference.return_queue, reference.length_queue, strict=True))
    assert len(expected) > 3
    assert vector_env.completed_episodes == expected


@pytest.mark.parametrize(
    ("env_id", "make_policy", "published"),
    [
        (FOUR_ROOMS, make_bfs_policy, 0.85384),
        (DOOR_KEY, make_bfs_policy, 0.96985),
        (FOUR_ROOMS, make_random_policy, 0.044),
    ],
)
def test_baselines_match_published_returns(env_id, make_policy, published):
    episodes = evaluation.run_episodes(make_env(env_id), make_policy, FULL_PROTOCOL.test_seeds)
    assert round(np.mean(episodes["returns"]), len(str(published)) - 2) == published


def test_iterate_steps_rejects_endless_episode(monkeypatch):
    monkeypatch.setattr(evaluation, "MAX_EPISODE_STEPS", 10)
    with pytest.raises(InputError, match="max_episode_steps"):
        list(iterate_steps(gym.make("Pendulum-v1").unwrapped, make_random_policy, 0))


def test_full_observation_matches_minigrid_state():
    env = make_env(DOOR_KEY)
    observation = env.reset(seed=4)[0]
    minigrid = env.unwrapped
    positions = {cell.type: cell.cur_pos for cell in minigrid.grid.grid if cell and cell.cur_pos}
    summary = [*np.divide(minigrid.agent_pos, 5), *np.eye(4)[minigrid.agent_dir], 0]
    for name in ("goal", "key", "door"):
        summary += [*np.subtract(positions[name], minigrid.agent_pos) / 5, 1]
    expected = [*(minigrid.grid.encode() / (10, 5, 2)).ravel(), *summary, 0, 1, 0]
    np.testing.assert_allclose(observation, expected, atol=1e-7)
    assert env.step(6)[0][-1] == pytest.approx(1 / 360)


@pytest.mark.parametrize(
    "env_id", [DOOR_KEY, "MiniGrid-DoorKey-8x8-v0", "MiniGrid-Fetch-5x5-N2-v0"]
)
def test_partial_view_matches_minigrid_one_hot_wrapper(env_id):
    env = make_env(env_id, make_env_preset(env_id, "PPO").encoder)
    reference = OneHotPartialObsWrapper(gym.make(env_id))
    for seed in range(5):
        features = encode_observations(PARTIAL_VIEW_ENCODER, env.reset(seed=seed)[0])
        expected = reference.reset(seed=seed)[0]
        channels = np.split(expected["image"], [11, 17], axis=2)
        parts = [*map(np.ravel, channels), np.eye(4)[expected["direction"]]]
        np.testing.assert_array_equal(features[:-MISSION_SIZE], np.concatenate(parts))
        np.testing.assert_array_equal(features[-MISSION_SIZE:], hash_mission(expected["mission"]))


def test_hash_mission_distinguishes_objects_and_word_order():
    objects = [f"{color} {name}" for color in COLOR_NAMES for name in ("key", "ball", "box")]
    missions = [f"get a {name}" for name in objects]
    missions += ["put the red ball near the blue key", "put the blue ball near the red key"]
    assert len({hash_mission(mission).tobytes() for mission in missions}) == len(missions)


@pytest.mark.parametrize(
    ("env_id", "algorithm", "message"),
    [
        ("CartPole-v1", "SAC", "Discrete.2., which SAC does not support; supported"),
        ("Blackjack-v1", "PPO", "unsupported observation space Tuple.*supported: a"),
        ("Taxi-v4", "PPO", "unsupported observation space Discrete"),
        ("Cartpole-v1", "PPO", "cannot create Cartpole-v1 .*CartPole"),
        ("missing_package:Task-v0", "PPO", "PYTHONPATH"),
    ],
)
def test_check_spaces_names_supported_spaces(env_id, algorithm, message):
    with pytest.raises(InputError, match=message):
        check_spaces(make_env_preset(env_id, algorithm))


@given(seed=SEEDS)
def test_geometry_encoder_matches_grid(seed):
    env = make_env(FOUR_ROOMS)
    observation = env.reset(seed=seed)[0]
    grid = env.unwrapped.grid
    x, y = env.unwrapped.agent_pos
    goal = next(cell.cur_pos for cell in grid.grid if cell and cell.type == "goal")

    def is_wall(x, y):
        return getattr(grid.get(x, y), "type", "") == "wall"

    halves = range(1, 9), range(10, 18)
    walls = [[(i, 9) for i in half] for half in halves]
    walls += [[(9, i) for i in half] for half in halves]
    doorways = [next(cell for cell in wall if not is_wall(*cell)) for wall in walls]
    expected = [*observation[-19:]]
    for position in ((x, y), goal):
        expected += [*np.eye(4).reshape(2, 2, 4)[int(position[0] > 9), int(position[1] > 9)]]
    expected += [*(np.subtract(doorways, (x, y)) / 18).ravel()]
    expected += [is_wall(x + dx, y + dy) for dx in (-1, 0, 1) for dy in (-1, 0, 1)]
    actual = encode_observations("fourrooms_geometry_v1", observation)
    np.testing.assert_allclose(actual, expected, atol=1e-7)


def test_geometry_encoder_rejects_other_grid_size():
    with pytest.raises(ValueError, match="19 x 19"):
        encode_observations("fourrooms_geometry_v1", make_env(DOOR_KEY).reset(seed=0)[0])


@pytest.mark.parametrize("env_id", MAZES)
@given(seed=SEEDS)
def test_egocentric_encoder_is_rotation_invariant(env_id, seed):
    env = make_env(env_id)
    observation = env.reset(seed=seed)[0]
    x, y, heading, *other_fields = env.agent
    grid = np.ascontiguousarray(np.rot90(env.grid))
    agent = np.array([len(grid) - 1 - y, x, (heading + 1) % 4, *other_fields])
    rotated = maze.compute_observation(grid, agent, 100)
    assert not np.array_equal(rotated, observation)
    np.testing.assert_array_equal(
        *encode_observations("maze_egocentric_v1", [observation, rotated])
    )


@pytest.mark.parametrize("env_id", MAZES)
@pytest.mark.parametrize("make_policy", [make_bfs_policy, make_random_policy])
def test_shaping_reward_telescopes(env_id, make_policy):
    env = make_training_env(PRESETS[f"{env_id}_PPO_potential"], 0, 0)
    env.reset(seed=2)
    first_potential = maze.compute_potential(env.grid, env.agent)
    shaped_steps = list(iterate_steps(env, make_policy, 2))
    official_rewards = [step.reward for step in iterate_steps(make_env(env_id), make_policy, 2)]
    bonuses = np.subtract([step.reward for step in shaped_steps], official_rewards)
    terminated = shaped_steps[-1].terminated
    assert terminated == (make_policy is make_bfs_policy)
    last_potential = 0 if terminated else maze.compute_potential(env.grid, env.agent)
    discounted_sum = np.dot(0.99 ** np.arange(len(bonuses)), bonuses)
    assert discounted_sum == pytest.approx(0.99 ** len(bonuses) * last_potential - first_potential)


def test_compute_potential_in_each_door_key_stage():
    grid = np.zeros((6, 6, 3), np.uint8)
    grid[..., 0] = maze.WALL
    grid[[1, 2, 4], 1:-1, 0] = maze.EMPTY
    grid[3, 2] = maze.DOOR, maze.YELLOW, maze.LOCKED
    grid[1, 4] = maze.KEY, maze.YELLOW, 0
    grid[4, 4] = maze.GOAL, 1, 0
    agent = np.array([1, 1, 0, 0, 0])
    assert maze.compute_potential(grid, agent) == pytest.approx(-0.05 * (3 + 4 + 2 + 3))
    grid[1, 4] = maze.EMPTY, 0, 0
    agent[maze.CARRYING] = 1
    assert maze.compute_potential(grid, agent) == pytest.approx(-0.05 * (3 + 1 + 3))
    grid[3, 2, 2] = maze.CLOSED
    assert maze.compute_potential(grid, agent) == pytest.approx(-0.05 * 6)


def test_compute_distances_matches_scipy():
    env = make_env(FOUR_ROOMS)
    env.reset(seed=7)
    cells = np.argwhere(env.grid[..., 0] != maze.WALL)
    adjacency = np.abs(cells[:, None] - cells).sum(axis=2) == 1
    actual = maze.compute_distances(env.grid, tuple(cells[5]))[*cells.T]
    np.testing.assert_array_equal(actual, shortest_path(adjacency, indices=5))


def test_curriculum_limits_distance_then_uses_official_resets():
    preset = PRESETS[f"{FOUR_ROOMS}_PPO_potential_curriculum"]
    env = make_training_env(preset, 0, 0)
    reference = make_env(FOUR_ROOMS)
    for progress, max_distance in ((0, 3), (0.16, 6), (0.44, 10), (0.5, 16), (0.75, None)):
        distances = []
        for seed in range(60):
            env.total_steps = round(progress * preset.settings["steps"] / 8) + seed
            actual = env.reset(seed=seed)[0]
            official = reference.reset(seed=seed)[0]
            np.testing.assert_array_equal(env.grid, reference.grid)
            assert max_distance or np.array_equal(actual, official)
            distances.append(round(maze.compute_potential(env.grid, env.agent) / -0.05))
        assert min(distances) >= 1
        assert not max_distance or max_distance - 2 < max(distances) <= max_distance
