"""The tabular methods against Gymnasium, an analytic solution and known optima."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from common.errors import InputError
from common.simulation import tabular
from common.simulation.envs import SlipperyMaze, make_env
from common.simulation.evaluation import make_constant_factory, run_episodes
from common.simulation.presets import PRESET_DIRECTORY, TABULAR_ENVS
from common.simulation.results import BUNDLED_STORE
from scripts import tabular as tabular_script
from tests.simulation.helpers import call_script

ENVS = {env_id: make_env(env_id) for env_id in TABULAR_ENVS}
TABLES = {env_id: tabular.build_transition_table(env) for env_id, env in ENVS.items()}


@pytest.mark.parametrize("env_id", TABULAR_ENVS)
@given(seed=st.integers(0, 10_000), actions=st.lists(st.integers(0, 11), min_size=20))
def test_sample_transition_matches_gymnasium(env_id, seed, actions):
    env = ENVS[env_id]
    rng = np.random.default_rng(seed)
    state = tabular.sample_index(TABLES[env_id].start_probabilities, rng.random())
    assert state == env.reset(seed=seed)[0]
    for action in np.mod(actions, env.action_space.n):
        transition = tabular.sample_transition(TABLES[env_id], state, action, rng.random())
        assert transition == env.step(action)[:3]
        state = transition[0]


@pytest.mark.parametrize("env_id", TABULAR_ENVS)
def test_compute_returns_matches_gymnasium(env_id):
    table = TABLES[env_id]
    actions = tabular.get_greedy_actions(table, tabular.run_value_iteration(table, 0.99, 100))
    actions[40::23] = 0  # some Taxi episodes then reach the time limit
    expected = run_episodes(ENVS[env_id], make_constant_factory(actions.__getitem__), range(20))
    actual = tabular.compute_returns(table, actions, tabular.sample_episode_noise(table, range(20)))
    assert len(set(actual)) > 1
    np.testing.assert_allclose(actual, expected["returns"])


def test_slippery_maze_has_published_layout():
    assert SlipperyMaze.LAYOUT.shape == (9, 11)
    assert (SlipperyMaze.LAYOUT != "#").sum() == 63
    table = TABLES["SlipperyMaze"]
    table = table._replace(probabilities=np.broadcast_to([0, 1, 0], table.probabilities.shape))
    assert tabular.compute_best_expected_return(table) == pytest.approx(1 - 0.01 * 16)  # 17 moves


def test_best_expected_return_matches_frozen_lake_optimum():
    best_return = tabular.compute_best_expected_return(TABLES["FrozenLake-v1"])
    assert best_return == pytest.approx(0.74, abs=0.005)


@pytest.mark.parametrize("method", tabular.METHODS)
def test_train_q_table_converges_to_fixed_point(method):
    """One state. Action 0 pays 1 and terminates, 1 pays 0.1, and 2 pays 9 but is masked."""
    table = tabular.TransitionTable(
        probabilities=np.ones((1, 3, 1)),
        next_states=np.zeros((1, 3, 1), int),
        rewards=np.array([[[1.0], [0.1], [9.0]]]),
        terminated=np.array([[[True], [False], [True]]]),
        action_mask=np.array([[True, True, False]]),
        start_probabilities=np.ones(1),
        max_steps=1,  # so that the result is right only if truncation bootstraps
    )
    hyperparameters = tabular.Hyperparameters(
        gamma=0.5, final_epsilon=1.0, exploration_fraction=0.8, step_size=0.3, visits_scale=1.0
    )
    rngs = np.random.default_rng(0), np.random.default_rng(1)
    method_index = tabular.METHODS.index(method)
    snapshots = tabular.train_q_table(table, method_index, hyperparameters, 50_000, 20_000, *rngs)
    # Greedy: q = 0.1 + 0.5 * 1. With uniform actions: q = 0.1 + 0.5 * (1 + q) / 2.
    expected = 0.35 / 0.75 if "SARSA" in method else 0.6
    assert len(snapshots) == 3
    np.testing.assert_allclose(snapshots[-1, 0], [1, expected, 0], atol=0.02)


def test_default_selection_avoids_looping_taxi_policy(local_store):
    for selection in ("default", "specified"):
        call_script("tabular", "--case", "Taxi", "Double", "--seed", 2, "--selection", selection)
    optimum, default, specified = (
        store.load_result(f"Taxi-v4_{name}").record["summary"]["mean_return"]
        for store, name in (
            (BUNDLED_STORE, "value-iteration"),
            (local_store, "Double-Q_2"),
            (local_store, "Double-Q_specified_2"),
        )
    )
    assert default == pytest.approx(optimum, abs=0.1)
    assert specified == pytest.approx(-10.35)  # as in release 0.1


def test_tabular_script_requires_overwrite_for_other_settings(local_store, tmp_path, monkeypatch):
    settings = json.loads((PRESET_DIRECTORY / "tabular.json").read_text())
    settings["steps"]["FrozenLake-v1"] = 1_000
    settings_path = tmp_path / "tabular.json"
    settings_path.write_text(json.dumps(settings))
    monkeypatch.setattr(tabular_script, "PRESET_DIRECTORY", tmp_path)
    arguments = "tabular", "--case", "FrozenLake", "Double", "--seed", 0
    call_script(*arguments)
    record_path = local_store.get_record_path("FrozenLake-v1_Double-Q_0")
    original = record_path.read_bytes()
    assert "already trained" in call_script(*arguments)

    settings_path.write_text(json.dumps(settings | {"gamma": 0.5}))
    with pytest.raises(InputError, match=r"gamma=0\.99 differs from requested 0\.5"):
        call_script(*arguments)
    assert record_path.read_bytes() == original
    call_script(*arguments, "--overwrite")
    assert json.loads(record_path.read_text())["schedule"]["gamma"] == 0.5


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"gamma": 99}, "gamma=99"),
        ({"step_size": float("nan")}, "step_size=nan"),
        ({"epsilon": 0.1}, "unknown key epsilon=0.1"),
        ({"steps": {"Taxi-v3": 5}}, "unknown key Taxi-v3"),
    ],
)
def test_load_settings_names_invalid_key_and_value(change, message, tmp_path):
    settings = json.loads((PRESET_DIRECTORY / "tabular.json").read_text())
    (tmp_path / "tabular.json").write_text(json.dumps(settings | change))
    with pytest.raises(InputError, match=message):
        tabular_script.load_settings(tmp_path / "tabular.json")
