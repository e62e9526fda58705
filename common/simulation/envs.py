"""Gymnasium environments, with the observation wrappers, reward shaping and curriculum."""

import os
import sys
import warnings
import zlib
from functools import lru_cache
from importlib.util import find_spec
from itertools import pairwise
from typing import Any, cast

import gymnasium as gym
import numpy as np
from gymnasium.envs.toy_text.utils import categorical_sample
from gymnasium.spaces import Box, Dict, Discrete

from ..dependencies import preload_triton
from ..errors import InputError, MissingDependencyError
from . import maze
from .actor import MISSION_SIZE, SUMMARY_SIZE, Actor
from .presets import (
    DOOR_KEY,
    FOUR_ROOMS,
    MAZES,
    PARTIAL_VIEW_ENCODER,
    Preset,
    is_minigrid,
)

# Those that are installed: the tabular methods, for example, need only Gymnasium.
PACKAGES = tuple(
    name
    for name in ("stable-baselines3", "gymnasium", "minigrid", "mujoco")
    if find_spec(name.replace("-", "_"))
)
TILE_PIXELS = {FOUR_ROOMS: 16, DOOR_KEY: 48}
# (training progress at which a stage ends, maximum distance from start to goal in cells)
CURRICULUM_STAGES = ((0.15, 3), (0.30, 6), (0.45, 10), (0.60, 16), (0.75, 24))


class FullObservation(gym.Wrapper):
    """The whole maze as a flat vector. `grid` and `agent` are the arrays of the `maze` module."""

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        self.minigrid = cast(Any, env.unwrapped)
        size = 3 * self.minigrid.width * self.minigrid.height + SUMMARY_SIZE
        self.observation_space = Box(-1, 1, (size,), np.float32)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[Any, dict]:
        self.env.reset(seed=seed, options=options)
        return self.update_observation(), {}

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict]:
        _, reward, terminated, truncated, info = self.env.step(action)
        return self.update_observation(), reward, terminated, truncated, info

    def disable_partial_view(self) -> None:
        """MiniGrid's own observation is unused, and computing it takes longer than the step."""
        self.minigrid.gen_obs = dict

    def update_observation(self) -> np.ndarray:
        env = self.minigrid
        self.grid = env.grid.encode()
        self.agent = np.array(
            [*env.agent_pos, env.agent_dir, env.carrying is not None, env.step_count], np.int64
        )
        return maze.compute_observation(self.grid, self.agent, env.max_steps)


class TrainingMaze(FullObservation):
    """Adds a preset's reward shaping and curriculum. Validation and tests never use it."""

    def __init__(self, env: gym.Env, preset: Preset, seed: int, env_index: int) -> None:
        super().__init__(env)
        self.preset = preset
        self.curriculum_seed = (seed, env_index)
        self.total_steps = 0

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[Any, dict]:
        observation, info = super().reset(seed=seed, options=options)
        settings = self.preset.settings
        progress = self.total_steps * settings["n_envs"] / settings["steps"]
        max_distances = [distance for end, distance in CURRICULUM_STAGES if progress < end]
        if not (self.preset.curriculum and max_distances):
            return observation, info
        distances = maze.compute_distances(self.grid, maze.find_object(self.grid, maze.GOAL))
        cells = np.argwhere((distances >= 1) & (distances <= max_distances[0]))
        # A separate generator leaves MiniGrid's sequence of layouts unchanged.
        rng = np.random.default_rng([*self.curriculum_seed, self.total_steps])
        self.minigrid.agent_pos = tuple(cells[rng.integers(len(cells))])
        self.agent[:2] = self.minigrid.agent_pos
        return maze.compute_observation(self.grid, self.agent, self.minigrid.max_steps), info

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict]:
        previous_state = self.grid, self.agent
        observation, reward, terminated, truncated, info = super().step(action)
        self.total_steps += 1
        if self.preset.shaping:
            potential = maze.compute_potential(*previous_state)
            next_potential = maze.compute_potential(self.grid, self.agent)
            reward += maze.compute_shaping_reward(potential, next_potential, terminated)
        return observation, reward, terminated, truncated, info


class PartialObservation(gym.ObservationWrapper):
    """MiniGrid's usual observation as a flat vector: image codes, direction and hashed mission."""

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        image_size = np.prod(cast(Any, env.observation_space)["image"].shape)
        self.observation_space = Box(0, 255, (image_size + 1 + MISSION_SIZE,), np.float32)

    def observation(self, observation: dict[str, Any]) -> np.ndarray:
        mission = hash_mission(observation["mission"])
        parts = observation["image"].ravel(), [observation["direction"]], mission
        return np.concatenate(parts, dtype=np.float32)


@lru_cache(maxsize=4_096)
def hash_mission(mission: str) -> np.ndarray:
    """Return (MISSION_SIZE,) flags for the words and word pairs of `mission` (feature hashing)."""
    words = mission.lower().replace(",", " ").split()
    tokens = [*words, *map(" ".join, pairwise(words))]
    flags = np.zeros(MISSION_SIZE, np.float32)
    flags[[zlib.crc32(token.encode()) % MISSION_SIZE for token in tokens]] = 1
    return flags


class SlipperyMaze(gym.Env):
    """A stochastic grid world with the interface of Gymnasium's toy-text environments.

    A state is a cell's flat index. `P[state][action]` lists (probability, next state, reward,
    terminated).
    """

    LAYOUT = np.array(
        [
            list("S....#....."),
            list("###..#.###."),
            list(".....#...#."),
            list(".###.###.#."),
            list("...#.....#."),
            list(".#.#####.#."),
            list(".#.......#."),
            list(".#######.#."),
            list(".........G."),
        ]
    )
    MOVES = ((0, -1), (1, 0), (0, 1), (-1, 0))  # left, down, right and up, as (row, column)
    SLIPS = ((-1, 0.05), (0, 0.9), (1, 0.05))  # (offset to the action, probability)
    STEP_REWARD = -0.01
    GOAL_REWARD = 1.0
    MAX_STEPS = 256
    CELL_PIXELS = 28

    def __init__(self) -> None:
        self.observation_space = Discrete(self.LAYOUT.size)
        self.action_space = Discrete(len(self.MOVES))
        self.initial_state_distrib = (self.LAYOUT == "S").ravel().astype(float)
        self.P = {
            state: {
                action: [
                    (probability, *self._compute_transition(state, (action + offset) % 4))
                    for offset, probability in self.SLIPS
                ]
                for action in range(len(self.MOVES))
            }
            for state in range(self.LAYOUT.size)
        }

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[int, dict]:
        super().reset(seed=seed)
        self.state = int(categorical_sample(self.initial_state_distrib, self.np_random))
        return self.state, {}

    def step(self, action: Any) -> tuple[int, float, bool, bool, dict]:
        transitions = self.P[self.state][action]
        index = categorical_sample([transition[0] for transition in transitions], self.np_random)
        _, self.state, reward, terminated = transitions[index]
        return self.state, reward, terminated, False, {}

    def render(self) -> Any:
        image = np.full((*self.LAYOUT.shape, 3), 235, np.uint8)
        image[self.LAYOUT == "#"] = (70, 76, 86)
        image[self.LAYOUT == "G"] = (0, 158, 115)
        image.reshape(-1, 3)[self.state] = (213, 94, 0)
        return image.repeat(self.CELL_PIXELS, 0).repeat(self.CELL_PIXELS, 1)

    def _compute_transition(self, state: int, action: int) -> tuple[int, float, bool]:
        row_count, column_count = self.LAYOUT.shape
        row = state // column_count + self.MOVES[action][0]
        column = state % column_count + self.MOVES[action][1]
        if 0 <= row < row_count and 0 <= column < column_count and self.LAYOUT[row, column] != "#":
            state = row * column_count + column
        terminated = bool(self.LAYOUT.flat[state] == "G")
        return state, self.GOAL_REWARD if terminated else self.STEP_REWARD, terminated


def make_env(env_id: str, encoder: str = "identity", render: bool = False) -> gym.Env:
    """Create `env_id` with its official dynamics and reward, as validation and tests use it.

    `encoder` selects full or partial observations in FourRooms and DoorKey-6x6. Other MiniGrid
    tasks are always partially observed. With `render`, `env.render()` returns RGB arrays.
    """
    if env_id == "SlipperyMaze":
        return gym.wrappers.TimeLimit(SlipperyMaze(), SlipperyMaze.MAX_STEPS)
    if env_id in MAZES and encoder != PARTIAL_VIEW_ENCODER:
        # The highlight would show a field of view that these policies do not have.
        options = {"highlight": False, "tile_size": TILE_PIXELS[env_id]}
        maze_env = FullObservation(_make_gym_env(env_id, render, options))
        maze_env.disable_partial_view()
        return maze_env
    env = _make_gym_env(env_id, render, {})
    space = env.observation_space
    if isinstance(space, Dict) and set(space.keys()) == {"image", "direction", "mission"}:
        return PartialObservation(env)
    return env


def make_actor_env(actor: Actor, render: bool = False) -> gym.Env:
    """Create the evaluation environment whose observations `actor.predict` takes."""
    return make_env(actor.metadata["case"]["env"], actor.metadata["encoder"], render)


def make_training_env(preset: Preset, seed: int, env_index: int) -> gym.Env:
    if preset.is_fully_observed_maze:
        return TrainingMaze(_make_gym_env(preset.env, False, {}), preset, seed, env_index)
    return make_env(preset.env, preset.encoder)


def check_spaces(preset: Preset) -> None:
    """Raise `InputError` unless `preset.env` exists and its spaces suit the algorithm."""
    with make_env(preset.env, preset.encoder) as env:
        observations = env.observation_space
        actions = env.action_space
        if preset.encoder == PARTIAL_VIEW_ENCODER and not isinstance(env, PartialObservation):
            raise InputError(f"{preset.env}: encoder={preset.encoder!r} requires a MiniGrid task")
    if not (isinstance(observations, Box) and len(observations.shape) == 1):
        raise InputError(
            f"{preset.env} has the unsupported observation space {observations}; supported: a "
            "one-dimensional Box, and MiniGrid's observations"
        )
    is_box = isinstance(actions, Box) and len(actions.shape) == 1 and actions.is_bounded()
    is_discrete = isinstance(actions, Discrete) and actions.start == 0
    if not (is_box or (is_discrete and preset.algorithm == "PPO")):
        raise InputError(
            f"{preset.env} has the action space {actions}, which {preset.algorithm} does not "
            "support; supported: a bounded one-dimensional Box for PPO and SAC, and Discrete "
            "(from 0) for PPO"
        )


def is_mujoco(env_id: str) -> bool:
    spec = gym.registry.get(env_id)
    return spec is not None and "mujoco" in str(spec.entry_point)


def _make_gym_env(env_id: str, render: bool, options: dict[str, Any]) -> gym.Env:
    if is_mujoco(env_id):
        _import_mujoco()
    if is_minigrid(env_id):
        import minigrid  # noqa: F401  # registers its environments
    if render:
        options = options | {"render_mode": "rgb_array"}
        os.environ.setdefault("SDL_VIDEODRIVER", "dummy")  # pygame renders off screen
    if render and is_mujoco(env_id):
        # This camera follows the body. A model without it gets the default, stationary one.
        options |= {"width": 360, "height": 240, "camera_name": "track"}
        if sys.platform == "linux":
            preload_triton()
            os.environ.setdefault("MUJOCO_GL", "egl")  # EGL needs no display
    try:
        # A deprecated ID also raises, and the error repeats the warning.
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            return gym.make(env_id, disable_env_checker=True, **options)
    except (gym.error.DependencyNotInstalled, ImportError) as error:
        raise MissingDependencyError(
            f"cannot import {env_id} ({error}); install its package, or add it to PYTHONPATH"
        ) from error
    except (gym.error.Error, ValueError) as error:
        raise InputError(
            f"cannot create {env_id} ({error}); pass a registered Gymnasium ID, or MODULE:ID"
        ) from error


def _import_mujoco() -> None:
    """Import MuJoCo without an OpenGL library. Gymnasium loads one for the first frame."""
    gl_backend = os.environ.get("MUJOCO_GL")
    os.environ["MUJOCO_GL"] = "disable"
    import mujoco

    del os.environ["MUJOCO_GL"]
    if gl_backend:
        os.environ["MUJOCO_GL"] = gl_backend
    # The default handler writes MUJOCO_LOG.TXT to the working directory.
    mujoco.set_mju_user_warning(_print_mujoco_warning)


def _print_mujoco_warning(message: str) -> None:
    if "deprecated" not in message:  # concerns Gymnasium's model file, which users cannot fix
        print(f"MuJoCo: {message}", file=sys.stderr)
