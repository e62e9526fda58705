"""Running and scoring episodes, checkpoint selection, and the BFS and random baselines."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypedDict

import gymnasium as gym
import numpy as np

from ..errors import InputError
from ..reporting import compute_bootstrap_interval
from ..storage import compute_sha256
from . import maze

BOOTSTRAP_RESAMPLES = 2_000
RANDOM_SEED_OFFSET = 700_000
MAX_EPISODE_STEPS = 100_000

Policy = Callable[[Any], Any]  # observation -> action
PolicyFactory = Callable[[Any, int], Policy]  # (environment after its reset, seed) -> policy


class Transition(NamedTuple):
    observation: Any  # before the action
    action: Any
    reward: float
    terminated: bool


class Episodes(TypedDict):
    """One entry in each list for each episode."""

    seeds: list[int]
    starts: list[str]  # hashes of the first observations
    returns: list[float]
    lengths: list[int]
    terminated: list[bool]


class Summary(TypedDict):
    mean_return: float
    interval_95: list[float]
    success: float  # the fraction of returns above zero
    mean_length: float


class ValidationScore(TypedDict):
    step: int
    mean_return: float


def make_constant_factory(policy: Policy) -> PolicyFactory:
    return lambda env, seed: policy


def iterate_steps(
    env: gym.Env, make_policy: PolicyFactory, seed: int, on_step: Callable[[], None] = lambda: None
) -> Iterator[Transition]:
    """Run one episode from `env.reset(seed=seed)`, calling `on_step` then and after each step."""
    observation = env.reset(seed=seed)[0]
    policy = make_policy(env, seed)
    on_step()
    for _ in range(MAX_EPISODE_STEPS):
        action = policy(observation)
        next_observation, reward, terminated, truncated, _ = env.step(action)
        on_step()
        yield Transition(observation, action, float(reward), bool(terminated))
        if terminated or truncated:
            return
        observation = next_observation
    raise InputError(
        f"an episode of {env.unwrapped} did not end within {MAX_EPISODE_STEPS:,} steps; "
        "register the environment with max_episode_steps"
    )


def collect_episodes(trajectories: Iterable[tuple[int, list[Transition]]]) -> Episodes:
    """Tabulate (seed, transitions) pairs."""
    episodes = Episodes(seeds=[], starts=[], returns=[], lengths=[], terminated=[])
    for seed, transitions in trajectories:
        first_observation = np.asarray(transitions[0].observation, np.float32)
        episodes["seeds"].append(seed)
        episodes["starts"].append(compute_sha256(first_observation)[:12])
        episodes["returns"].append(sum(transition.reward for transition in transitions))
        episodes["lengths"].append(len(transitions))
        episodes["terminated"].append(transitions[-1].terminated)
    return episodes


def run_episodes(env: gym.Env, make_policy: PolicyFactory, seeds: Iterable[int]) -> Episodes:
    return collect_episodes((seed, list(iterate_steps(env, make_policy, seed))) for seed in seeds)


def select_step(validation: Sequence[ValidationScore], tie_break: str = "first") -> int:
    """Return the step with the highest mean return. `tie_break` is "first" or "last"."""
    scores = validation if tie_break == "first" else validation[::-1]
    return max(scores, key=lambda score: score["mean_return"])["step"]


def summarize_episodes(episodes: Episodes) -> Summary:
    returns = np.array(episodes["returns"])
    return {
        "mean_return": float(returns.mean()),
        "interval_95": compute_bootstrap_interval(returns, BOOTSTRAP_RESAMPLES),
        "success": float((returns > 0).mean()),
        "mean_length": float(np.mean(episodes["lengths"])),
    }


def format_return(value: float, magnitude: float | None = None) -> str:
    """Format without an exponent. A larger `magnitude` (default: `value`) gives fewer decimals."""
    magnitude = abs(value if magnitude is None else magnitude)
    decimals = 0 if magnitude >= 1_000 else 1 if magnitude >= 100 else 3
    return f"{value:z,.{decimals}f}"


def describe_episodes(episodes: Episodes) -> str:
    summary = summarize_episodes(episodes)
    low, high = map(format_return, summary["interval_95"])
    positive_count = sum(value > 0 for value in episodes["returns"])
    return (
        f"mean return {format_return(summary['mean_return'])} (95 % interval {low} to {high}), "
        f"above zero in {positive_count} of {len(episodes['returns'])}"
    )


def find_shortest_plan(grid: np.ndarray, agent: np.ndarray) -> list[int]:
    """Return the fewest actions to the goal, by BFS over the pose, the key and the door."""
    plan: list[int] = []
    queue = deque([(grid, agent, plan)])
    visited = set()
    while True:
        grid, agent, plan = queue.popleft()
        for action in (maze.LEFT, maze.RIGHT, maze.FORWARD, maze.PICK_UP, maze.TOGGLE):
            next_grid = grid.copy()
            next_agent = agent.copy()
            if maze.apply_action(next_grid, next_agent, action):
                return [*plan, action]
            state = next_grid.tobytes(), next_agent[: maze.STEP_COUNT].tobytes()
            if state not in visited:
                visited.add(state)
                queue.append((next_grid, next_agent, [*plan, action]))


def make_bfs_policy(env: Any, seed: int) -> Policy:
    actions = iter(find_shortest_plan(env.grid, env.agent))
    return lambda observation: next(actions)


def make_random_policy(env: Any, seed: int) -> Policy:
    env.action_space.seed(seed + RANDOM_SEED_OFFSET)
    return lambda observation: env.action_space.sample()


BASELINES: dict[str, PolicyFactory] = {"BFS": make_bfs_policy, "random": make_random_policy}
