import re
import warnings

import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env as check_gymnasium_env
from stable_baselines3.common.env_checker import check_env as check_sb3_env

from common.errors import InputError
from common.fly.environment import AgentStates, compute_xy_norm
from common.fly.observation import compute_features
from common.fly.rl_config import PPOConfig, ReplayConfig
from common.fly.rl_environment import NavigationEnv, NavigationVectorEnv
from common.fly.rl_rewards import make_cost_to_go
from common.fly.rl_sampling import CurriculumSampler, ReplaySampler
from common.fly.rollout import run_episodes
from common.fly.splits import load_split, sample_cases
from common.fly.versions import ExperimentContext
from common.paths import ROOT
from tests.fly import rooms

ENV_ID = "decision_lab:Dust2-v0"


@pytest.fixture(scope="module")
def corridor():
    return rooms.build_rooms((0, 0, 30, 4, 0))


def create_corridor_cases(corridor, *poses):
    """Each pose is (x, heading), and each goal is at x = 20."""
    cases = [rooms.create_case(corridor, (x, 2, 0), heading, (20, 2, 0)) for x, heading in poses]
    return AgentStates.concatenate(cases)


@pytest.mark.parametrize(("action", "observation"), [("cue", "features"), ("motor", "dict")])
def test_env_passes_both_checkers_without_warnings(action, observation):
    env = gymnasium.make(ENV_ID, action=action, observation=observation, render_mode="rgb_array")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        check_gymnasium_env(env.unwrapped)
        check_sb3_env(env, skip_render_check=False)


def test_documented_examples_run_with_small_budgets(capsys):
    page = (ROOT / "docs/fly-rl.md").read_text(encoding="utf-8")
    program = "\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL))
    for budget, small_budget in (("150_000", "256"), ("n_envs=16", "n_envs=2"), ("1_200", "5")):
        assert budget in program
        program = program.replace(budget, small_budget)
    namespace = {}
    exec(program, namespace)
    assert namespace["frame"].shape == (288, 800, 3)
    assert namespace["model"].num_timesteps == 256
    assert re.fullmatch(r"direct bearing: \d+\nPPO: \d+\n", capsys.readouterr().out)


def test_make_vec_returns_the_native_form_which_matches_single_envs():
    envs = gymnasium.make_vec(ENV_ID, 3, split="held-out")
    env = gymnasium.make(ENV_ID, split="held-out")
    assert type(envs.unwrapped).__name__ == "NavigationVectorEnv"
    actions = np.random.default_rng(0).uniform(-1, 1, (5, 3, 1))
    envs.reset(seed=0)
    results = [envs.step(row) for row in actions]
    for index in range(3):
        env.reset()
        for row, (observations, rewards, *_) in zip(actions, results, strict=True):
            observation, reward, *_ = env.step(row[index])
            np.testing.assert_allclose(observation, observations[index], atol=1e-4)
            assert reward == pytest.approx(rewards[index], abs=1e-4)


def test_shared_goals_have_the_same_costs_as_separate_fields(corridor):
    envs = NavigationVectorEnv(7, corridor, action="motor", episodes_per_goal=3)
    envs.reset(seed=0)
    assert len(np.unique(envs.states.goals.xyz, axis=0)) == 3
    for index, actual in enumerate(envs.costs_to_go):
        assert actual == make_cost_to_go(corridor, "geodesic", 1)(envs.states.take([index]))[0]


def test_zero_cue_action_follows_the_path_of_v1(replica):
    context = ExperimentContext.load(replica)
    cases = load_split(replica, "development").cases.take(slice(4))
    episodes = run_episodes(context.world, context.build_policy("v1"), cases, 3)
    envs = NavigationVectorEnv(4, replica, split="development")
    envs.reset()
    for _ in range(30):
        features, *_ = envs.step(np.zeros((4, 1)))
    expected = [episode.path[-1, :3] for episode in episodes]
    np.testing.assert_allclose(envs.states.positions.xyz, expected, atol=1e-6)
    np.testing.assert_array_equal(features, compute_features(context.world.observe(envs.states)))


def test_step_returns_the_specified_rewards_and_autoresets(corridor):
    envs = NavigationVectorEnv(3, corridor, action="motor", reward_mode="center")
    envs.reset(options={"cases": create_corridor_cases(corridor, (10, 0), (17.7, 0), (0, np.pi))})
    full_speed = np.tile([0.0, 1.0], (3, 1))
    final_features, rewards, terminations, truncations, _ = envs.step(full_speed)
    assert rewards == pytest.approx([0.45 - 0.03, 0.45 - 0.03 + 20, -0.03 - 0.3], abs=0.003)
    assert terminations.tolist() == [False, True, False]
    assert not truncations.any()

    envs.timeout_s = 0.2  # also ends the running episodes
    features, rewards, terminations, truncations, _ = envs.step(full_speed)
    assert truncations.tolist() == [True, False, True]
    assert rewards[:2] == pytest.approx([0.45 - 0.03 - 10, 0])
    assert not terminations.any()
    assert envs.step_counts.tolist() == [2, 0, 2]
    assert 50 * final_features[1, 144] == pytest.approx(17.7 + 0.45)
    assert 50 * features[1, 144] == pytest.approx(envs.states.positions.xyz[1, 0])


def test_dict_observation_and_frame_show_the_depth_and_the_agent(corridor):
    env = NavigationEnv("rgb_array", map=corridor, action="motor", observation="dict")
    observation, _ = env.reset(options={"cases": create_corridor_cases(corridor, (25, 0))})
    # The end wall is 5 m ahead, plus the 0.4 m by which walls stand outside the mesh.
    assert observation["depth"][17, 32, 0] == round(255 * np.log(6.4) / np.log(61))
    assert 50 * observation["pose"][:2] == pytest.approx([25, 2])
    frame = env.render()
    pixels_per_m = 0.95 * 288 / 30
    assert frame.shape == (288, 800, 3)
    assert frame[144, round(144 + 10 * pixels_per_m)].tolist() == [0xD5, 0x5E, 0x00]
    assert frame[144, round(144 + 5 * pixels_per_m)].tolist() == [0x00, 0x9E, 0x73]


@pytest.mark.parametrize(
    "options",
    [
        {"action": "Cue"},
        {"observation": "image"},
        {"reward_mode": "sparse"},
        {"split": "heldout"},
        {"timeout_s": float("nan")},
        {"num_envs": 0},
        {"autoreset_mode": "SameStep"},
    ],
)
def test_constructor_names_an_invalid_option(corridor, options):
    with pytest.raises(InputError, match=next(iter(options))):
        NavigationVectorEnv(map=corridor, **options)


@pytest.mark.parametrize(("action", "message"), [([0.0], "shape"), ([0.0, np.nan], "NaN")])
def test_step_rejects_an_invalid_action(corridor, action, message):
    env = NavigationEnv(map=corridor, action="motor")
    env.reset()
    with pytest.raises(InputError, match=message):
        env.step(action)


@pytest.mark.parametrize(
    ("mode", "start", "expected"),
    [
        ("center", (1, 1, 0), 5 + 6 + 3),
        ("exit", (1, 1, 0), 5 + 6 + 8 - 5),
        ("geodesic", (1, 1, 0), pytest.approx(19, abs=2.5)),
        ("center", (9, 4, 0), 7),
        ("exit", (9, 4, 0), 7),
    ],
)
def test_cost_to_go_around_a_corner(mode, start, expected):
    mesh = rooms.build_corner()
    assert (
        make_cost_to_go(mesh, mode, 1)(rooms.create_case(mesh, start, 0, (9, 11, 0)))[0] == expected
    )


def test_geodesic_cost_decreases_along_the_path_and_with_turning_toward_it():
    mesh = rooms.build_corner()
    poses = [((x, 1, 0), 0) for x in np.arange(1, 7, 0.5)]
    poses += [((9, y, 0), np.pi / 2) for y in np.arange(3, 10, 0.5)]
    poses[:0] = [((1, 1, 0), heading) for heading in (np.pi, 2, 1)]
    cases = AgentStates.concatenate([rooms.create_case(mesh, *pose, (9, 11, 0)) for pose in poses])
    costs = make_cost_to_go(mesh, "geodesic", len(cases))(cases)
    assert np.diff(costs).max() < 0
    assert costs[0] - costs[3] == pytest.approx(5, abs=0.3)


def test_curriculum_follows_the_specified_stages(replica):
    config = PPOConfig()
    sampler = CurriculumSampler(replica, config.curriculum)
    split_goals = {tuple(goal) for goal in load_split(replica, "rl-training").cases.goals.xyz}
    for update, max_distance_m, timeout_s in ((25, 12, 25), (26, 30, 45), (75, 80, 75)):
        assert sampler.start_update(update, np.random.default_rng(0)) == timeout_s
        cases = sampler.sample_next_cases(None, np.ones(400, bool))
        distances = compute_xy_norm(cases.goals.xyz - cases.positions.xyz)
        assert 0.9 < distances.max() / max_distance_m <= 1
        assert not split_goals & {tuple(goal) for goal in cases.goals.xyz}
    assert sampler.start_update(76, np.random.default_rng(0)) == 120
    goals = sampler.sample_next_cases(None, np.ones(400, bool)).goals.xyz
    assert np.mean([tuple(goal) in split_goals for goal in goals]) == pytest.approx(0.75, abs=0.06)
    assert config.checkpoint_updates == [100, 300, 600]


def test_replay_restarts_stalled_episodes_nearby_with_the_same_goal(replica):
    sampler = ReplaySampler(replica, ReplayConfig(), 1_000)
    sampler.start_update(1, np.random.default_rng(0))
    is_moving = np.arange(1_000) < 500
    for step in range(1, 22):
        costs = np.where(is_moving, 100 - 0.2 * step, 100)
        stalls = sampler.detect_stalls(costs, np.full(1_000, step))
        assert stalls.any() == (step == 21)
    np.testing.assert_array_equal(stalls, ~is_moving)

    states = sample_cases(replica, 0, 1_000)
    cases = sampler.sample_next_cases(states, np.ones(1_000, bool))
    is_nearby = compute_xy_norm(cases.positions.xyz - states.positions.xyz) < 7
    has_same_goal = (cases.goals.xyz == states.goals.xyz).all(axis=1)
    assert is_nearby.reshape(2, 500).mean(axis=1) == pytest.approx([0.02, 0.5], abs=0.06)
    assert has_same_goal.reshape(2, 500).mean(axis=1) == pytest.approx([0.75, 0.9], abs=0.05)
