"""Batches of training environments that reset automatically and can be saved and restored."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import numpy as np

from ..storage import Record
from . import maze
from .actor import encode_observations
from .envs import make_training_env
from .presets import Preset


class StepResult(NamedTuple):
    next_features: np.ndarray  # before any automatic reset
    rewards: np.ndarray
    terminated: np.ndarray
    dones: np.ndarray  # terminated or truncated


class VectorEnv(ABC):
    """`features` holds the encoded current observations, (n_envs, feature_dim)."""

    def __init__(self, preset: Preset, seed: int) -> None:
        self.preset = preset
        env_count = preset.settings["n_envs"]
        self.envs: list[Any] = [make_training_env(preset, seed, i) for i in range(env_count)]
        self.total_steps = 0  # of each environment
        self.returns = np.zeros(env_count)  # of the episodes in progress
        self.start_steps = np.zeros(env_count, np.int64)
        self.completed_episodes: list[tuple[float, int]] = []  # (return, length)
        self._allocate_state()
        observations = [self._reset_env(index, seed + index) for index in range(env_count)]
        self.features = encode_observations(preset.encoder, observations)

    def step(self, actions: np.ndarray) -> StepResult:
        self.total_steps += 1
        observations, rewards, terminated, truncated = self._step_envs(actions)
        next_features = encode_observations(self.preset.encoder, observations)
        self.features = next_features
        self.returns += rewards
        dones = terminated | truncated
        if dones.any():
            lengths = self.total_steps - self.start_steps[dones]
            self.completed_episodes += zip(self.returns[dones], lengths, strict=True)
            self.returns[dones] = 0
            self.start_steps[dones] = self.total_steps
            first_observations = [self._reset_env(index) for index in np.flatnonzero(dones)]
            self.features = next_features.copy()
            self.features[dones] = encode_observations(self.preset.encoder, first_observations)
        return StepResult(next_features, rewards, terminated, dones)

    def get_state(self) -> Record:
        """Return plain Python values, from which `set_state` on a new instance continues."""
        return {
            "steps_taken": self.total_steps,
            "returns": self.returns.tolist(),
            "start_steps": self.start_steps.tolist(),
        }

    def set_state(self, state: Record) -> None:
        self.total_steps = state["steps_taken"]
        self.returns[:] = state["returns"]
        self.start_steps[:] = state["start_steps"]

    @abstractmethod
    def _allocate_state(self) -> None: ...

    @abstractmethod
    def _reset_env(self, index: Any, seed: int | None = None) -> np.ndarray: ...

    @abstractmethod
    def _step_envs(self, actions: np.ndarray) -> tuple[np.ndarray, ...]:
        """Return observations, rewards, terminated and truncated."""


class GymVectorEnv(VectorEnv):
    """Steps any Gymnasium environment.

    An arbitrary environment cannot be saved without pickle. The state is therefore the random
    generator before each episode's reset and the actions since, which `set_state` replays.
    """

    def get_state(self) -> Record:
        actions = [np.array(episode).tolist() for episode in self.episode_actions]
        return super().get_state() | {"generators": list(self.reset_rng_states), "actions": actions}

    def set_state(self, state: Record) -> None:
        super().set_state(state)
        for index, env in enumerate(self.envs):
            observation = None
            if state["generators"][index] is not None:
                env.np_random.bit_generator.state = state["generators"][index]
                observation = self._reset_env(index)
            for action in np.array(state["actions"][index], env.action_space.dtype):
                self.episode_actions[index].append(action)
                observation, _, terminated, truncated, _ = env.step(action)
                if terminated or truncated:  # the environment has randomness outside np_random
                    observation = self._reset_env(index)
                    break
            if observation is not None:
                self.features[index] = encode_observations(self.preset.encoder, observation)

    def _allocate_state(self) -> None:
        self.reset_rng_states: list[Record | None] = [None for _ in self.envs]  # None: seeded
        self.episode_actions: list[list[np.ndarray]] = [[] for _ in self.envs]

    def _reset_env(self, index: Any, seed: int | None = None) -> np.ndarray:
        env = self.envs[index]
        if seed is None:
            self.reset_rng_states[index] = env.np_random.bit_generator.state
        self.episode_actions[index] = []
        return env.reset(seed=seed)[0]

    def _step_envs(self, actions: np.ndarray) -> tuple[np.ndarray, ...]:
        transitions = []
        for env, history, action in zip(self.envs, self.episode_actions, actions, strict=True):
            history.append(action)
            observation, reward, terminated, truncated, _ = env.step(action)
            transitions.append((observation, float(reward), bool(terminated), bool(truncated)))
        return tuple(map(np.array, zip(*transitions, strict=True)))


class MazeVectorEnv(VectorEnv):
    """Steps fully observed mazes with the compiled dynamics. Resets are MiniGrid's own."""

    def get_state(self) -> Record:
        return super().get_state() | {
            "generators": [env.np_random.bit_generator.state for env in self.envs],
            "features": self.features.tolist(),
            "grids": self.grids.tolist(),
            "agents": self.agents.tolist(),
        }

    def set_state(self, state: Record) -> None:
        super().set_state(state)
        self.features = np.array(state["features"], np.float32)
        self.grids[:] = state["grids"]
        self.agents[:] = state["agents"]
        for env, rng_state in zip(self.envs, state["generators"], strict=True):
            env.np_random.bit_generator.state = rng_state

    def _allocate_state(self) -> None:
        minigrid = self.envs[0].minigrid
        self.grids = np.zeros((len(self.envs), minigrid.width, minigrid.height, 3), np.uint8)
        self.agents = np.zeros((len(self.envs), 5), np.int64)
        self.max_steps = minigrid.max_steps
        for env in self.envs:
            env.disable_partial_view()

    def _reset_env(self, index: Any, seed: int | None = None) -> np.ndarray:
        env = self.envs[index]
        env.total_steps = self.total_steps
        observation = env.reset(seed=seed)[0]
        self.grids[index] = env.grid
        self.agents[index] = env.agent
        return observation

    def _step_envs(self, actions: np.ndarray) -> tuple[np.ndarray, ...]:
        shaping = self.preset.shaping
        return maze.step_mazes(self.grids, self.agents, actions, self.max_steps, shaping)


def make_vector_env(preset: Preset, seed: int) -> VectorEnv:
    """Environment `index` is first reset with `seed + index`, as in SB3."""
    return (MazeVectorEnv if preset.is_fully_observed_maze else GymVectorEnv)(preset, seed)
