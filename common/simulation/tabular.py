"""Four tabular methods, policy evaluation and value iteration, on a table of transitions."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ..jit import njit

METHODS = ("Q-learning", "SARSA", "Expected-SARSA", "Double-Q")
Q_LEARNING, SARSA, EXPECTED_SARSA, DOUBLE_Q = range(4)
MAX_OUTCOMES = 3  # of one action, in these environments


class TransitionTable(NamedTuple):
    """The first four arrays are (state, action, outcome)."""

    probabilities: np.ndarray
    next_states: np.ndarray
    rewards: np.ndarray
    terminated: np.ndarray
    action_mask: np.ndarray  # (state, action)
    start_probabilities: np.ndarray
    max_steps: int


class Hyperparameters(NamedTuple):
    gamma: float
    final_epsilon: float
    exploration_fraction: float  # of the steps, over which epsilon decays linearly from 1
    step_size: float
    visits_scale: float  # the step size is step_size / sqrt(1 + visits / visits_scale)


def build_transition_table(env: Any) -> TransitionTable:
    """Read the model of a toy-text environment."""
    model = env.unwrapped
    shape = env.observation_space.n, env.action_space.n
    outcomes = np.zeros((*shape, MAX_OUTCOMES, 4))
    action_mask = np.ones(shape, bool)
    for state in range(shape[0]):
        for action, transitions in model.P[state].items():
            outcomes[state, action, : len(transitions)] = transitions
        if hasattr(model, "action_mask"):
            action_mask[state] = model.action_mask(state)
    probabilities, next_states, rewards, terminated = np.moveaxis(outcomes, 3, 0).copy()
    return TransitionTable(
        probabilities=probabilities,
        next_states=next_states.astype(int),
        rewards=rewards,
        terminated=terminated > 0,
        action_mask=action_mask,
        start_probabilities=model.initial_state_distrib,
        max_steps=env.get_wrapper_attr("_max_episode_steps"),
    )


@njit(cache=True)
def sample_index(probabilities: np.ndarray, uniform: float) -> int:
    """Gymnasium's `categorical_sample` for a `uniform` in [0, 1), so that seeds match its own."""
    cumulative = 0.0
    for index in range(len(probabilities)):
        cumulative += probabilities[index]
        if cumulative > uniform:
            return index
    return 0


@njit(cache=True)
def sample_transition(
    table: TransitionTable, state: int, action: int, uniform: float
) -> tuple[int, float, bool]:
    """Return the next state, the reward and whether the episode terminated."""
    index = state, action, sample_index(table.probabilities[state, action], uniform)
    return table.next_states[index], table.rewards[index], table.terminated[index]


@njit(cache=True)
def _fill_epsilon_greedy(
    q_values: np.ndarray, mask: np.ndarray, epsilon: float, policy: np.ndarray
) -> None:
    """Write each action's probability. Tied greedy actions divide `1 - epsilon` equally."""
    max_value = -np.inf
    allowed_count = greedy_count = 0
    for action in range(len(mask)):
        if mask[action]:
            allowed_count += 1
            if q_values[action] > max_value:
                max_value = q_values[action]
                greedy_count = 1
            elif q_values[action] == max_value:
                greedy_count += 1
    for action in range(len(mask)):
        policy[action] = epsilon / allowed_count if mask[action] else 0.0
        if mask[action] and q_values[action] == max_value:
            policy[action] += (1 - epsilon) / greedy_count


@njit(cache=True)
def train_q_table(
    table: TransitionTable,
    method: int,
    hyperparameters: Hyperparameters,
    steps: int,
    snapshot_interval: int,
    env_rng: np.random.Generator,
    policy_rng: np.random.Generator,
) -> np.ndarray:
    """Return (snapshot, state, action) Q-values, every `snapshot_interval` steps and at the end."""
    # Scalar loops: array expressions would allocate at every step, and take seconds to compile.
    gamma, final_epsilon, exploration_fraction, initial_step_size, visits_scale = hyperparameters
    state_count, action_count = table.action_mask.shape
    estimator_count = 2 if method == DOUBLE_Q else 1
    q_values = np.zeros((estimator_count, state_count, action_count))
    mean_values = np.zeros((state_count, action_count))  # over the estimators
    visits = np.zeros((state_count, action_count))
    policy = np.zeros(action_count)
    snapshots = np.zeros((-(-steps // snapshot_interval), state_count, action_count))
    state = sample_index(table.start_probabilities, env_rng.random())
    action = -1  # not chosen yet; only SARSA chooses it during the previous update
    episode_length = 0
    for step in range(steps):
        epsilon = 1 - min(1.0, step / (exploration_fraction * steps)) * (1 - final_epsilon)
        if action < 0:
            _fill_epsilon_greedy(mean_values[state], table.action_mask[state], epsilon, policy)
            action = sample_index(policy, policy_rng.random())
        next_state, reward, terminated = sample_transition(table, state, action, env_rng.random())

        estimator = policy_rng.integers(0, 2) if method == DOUBLE_Q else 0
        target_epsilon = 0.0 if method in (Q_LEARNING, DOUBLE_Q) else epsilon
        next_mask = table.action_mask[next_state]
        _fill_epsilon_greedy(q_values[estimator, next_state], next_mask, target_epsilon, policy)
        next_q_values = q_values[(estimator + 1) % estimator_count, next_state]
        next_action = -1
        if method == SARSA:
            next_action = sample_index(policy, policy_rng.random())
            next_value = next_q_values[next_action]
        else:
            next_value = 0.0
            for index in range(action_count):
                next_value += policy[index] * next_q_values[index]
        td_target = reward + (0.0 if terminated else gamma * next_value)
        td_error = td_target - q_values[estimator, state, action]
        step_size = initial_step_size / np.sqrt(1 + visits[state, action] / visits_scale)
        q_values[estimator, state, action] += step_size * td_error
        mean_values[state, action] = (q_values[0, state, action] + q_values[-1, state, action]) / 2
        visits[state, action] += 1

        state = next_state
        action = next_action
        episode_length += 1
        if terminated or episode_length == table.max_steps:
            state = sample_index(table.start_probabilities, env_rng.random())
            action = -1
            episode_length = 0
        if (step + 1) % snapshot_interval == 0 or step + 1 == steps:
            for row, column in np.ndindex(state_count, action_count):
                snapshots[step // snapshot_interval, row, column] = mean_values[row, column]
    return snapshots


def sample_episode_noise(table: TransitionTable, seeds: Sequence[int]) -> np.ndarray:
    """Return (seeds, 1 + max_steps) uniforms: those that Gymnasium draws after each reset."""
    return np.array([np.random.default_rng(seed).random(1 + table.max_steps) for seed in seeds])


@njit(cache=True)
def compute_returns(table: TransitionTable, actions: np.ndarray, noise: np.ndarray) -> np.ndarray:
    """Return the undiscounted return of the policy `actions` for each row of `noise`."""
    returns = np.zeros(len(noise))
    for episode in range(len(noise)):
        state = sample_index(table.start_probabilities, noise[episode, 0])
        for uniform in noise[episode, 1:]:
            state, reward, terminated = sample_transition(table, state, actions[state], uniform)
            returns[episode] += reward
            if terminated:
                break
    return returns


def get_greedy_actions(table: TransitionTable, q_values: np.ndarray) -> np.ndarray:
    return np.where(table.action_mask, q_values, -np.inf).argmax(axis=1)


def run_value_iteration(table: TransitionTable, gamma: float, horizon: int) -> np.ndarray:
    """Return the optimal (state, action) values with `horizon` steps remaining."""
    q_values = np.zeros(table.action_mask.shape)
    for _ in range(horizon):
        values = np.max(q_values, axis=1, where=table.action_mask, initial=-np.inf)
        next_values = np.where(table.terminated, 0, gamma * values[table.next_states])
        q_values = (table.probabilities * (table.rewards + next_values)).sum(axis=2)
    return q_values


def compute_best_expected_return(table: TransitionTable) -> float:
    """Return the highest expected test return: undiscounted, and within the time limit."""
    values = run_value_iteration(table, 1, table.max_steps).max(axis=1)
    return float(table.start_probabilities @ values)
