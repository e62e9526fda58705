"""The Gymnasium environment "decision_lab:Dust2-v0" and its vector form; see docs/fly-rl.md."""

from collections.abc import Collection
from functools import cached_property
from numbers import Integral
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space
from PIL import Image, ImageDraw

from ..errors import InputError
from .brain import Brain
from .connectome import Connectome
from .environment import (
    ACTION_S,
    GOAL_RADIUS_M,
    MAX_SPEED,
    MAX_TURN_RATE,
    TIME_LIMIT_S,
    AgentStates,
    wrap_angles,
)
from .navmesh import MAX_COORDINATE_M, NavMesh
from .observation import (
    DEPTH_FEATURE_COUNT,
    FEATURE_COUNT,
    IMAGE_HEIGHT,
    IMAGE_WIDTH,
    compute_features,
    compute_log_depth,
)
from .policy import compute_offset_cues
from .rl_config import REWARD_CONFIGS
from .rl_rewards import make_cost_to_go
from .splits import load_split, sample_cases
from .versions import ExperimentContext

ACTION_SIZES = {"cue": 1, "motor": 2}
OBSERVATION_MODES = ("features", "dict")
AUTORESET_MODES = (AutoresetMode.NEXT_STEP, AutoresetMode.DISABLED)
MAX_FEATURE = 2 * MAX_COORDINATE_M / 10  # the largest feature is the height difference / 10 m
CASE_QUEUE_SIZE = 256
MAP_PANEL_PIXELS = 288  # eight times the depth image's height

# A motor action in [-1, 1] maps linearly to the turn rate in rad/s and the speed in m/s.
COMMAND_SCALES = np.array([MAX_TURN_RATE, MAX_SPEED / 2])
COMMAND_OFFSETS = np.array([0.0, MAX_SPEED / 2])

EnvObservation = Any  # an array, or a dict of arrays, according to the `observation` argument


class NavigationVectorEnv(VectorEnv):
    """`num_envs` agents on one map, which are rendered and simulated as one batch.

    Args:
        map: A map file or a loaded mesh. None selects the Dust2 replica.
        connectome: A directory of tables or a loaded connectome. None selects the model circuit.
        action: "cue" is a (1,) offset from the goal's bearing, in units of pi, which passes
            through the brain and V1's readout. "motor" is a (2,) turn rate and speed in [-1, 1].
        observation: "features" is the (212,) vector. "dict" has "depth", a (36, 64, 1) uint8
            image of log depth, and "pose", the (68,) features of the pose and the goal.
        reward_mode: "geodesic", "center" or "exit".
        split: A split's name or file, whose cases are used in order. None samples new cases.
        episodes_per_goal: How many consecutive sampled cases share a goal. The geodesic reward
            computes a cost field for each new goal, which can take as long as 150 steps.
        timeout_s: Simulated seconds after which an episode is truncated.
        autoreset_mode: Gymnasium's NEXT_STEP, or DISABLED for resets with a `reset_mask`.
        device: "cpu" or "cuda", for the brain.
        renderer: The depth renderer's back end.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": round(1 / ACTION_S)}  # noqa: RUF012

    def __init__(
        self,
        num_envs: int = 1,
        map: str | Path | NavMesh | None = None,
        connectome: str | Path | Connectome | None = None,
        action: str = "cue",
        observation: str = "features",
        reward_mode: str = "geodesic",
        split: str | Path | None = None,
        episodes_per_goal: int = 6,
        timeout_s: float = TIME_LIMIT_S,
        render_mode: str | None = None,
        autoreset_mode: str | AutoresetMode = AutoresetMode.NEXT_STEP,
        device: str = "cpu",
        renderer: str = "numba",
    ) -> None:
        _check_choice("action", action, ACTION_SIZES)
        _check_choice("observation", observation, OBSERVATION_MODES)
        _check_choice("reward_mode", reward_mode, REWARD_CONFIGS)
        _check_choice("render_mode", render_mode, (None, "rgb_array"))
        _check_choice("autoreset_mode", AutoresetMode(autoreset_mode), AUTORESET_MODES)
        for name, count in (("num_envs", num_envs), ("episodes_per_goal", episodes_per_goal)):
            if not (isinstance(count, Integral) and count >= 1):
                raise InputError(f"{name}={count!r} must be an integer of at least 1")
        if not ACTION_S <= timeout_s < np.inf:
            raise InputError(f"timeout_s={timeout_s!r} must be finite and at least {ACTION_S}")
        self.num_envs = num_envs
        self.timeout_s = timeout_s  # a new value also applies to running episodes
        self.render_mode = render_mode
        self.metadata = self.metadata | {"autoreset_mode": AutoresetMode(autoreset_mode)}
        self.single_action_space = spaces.Box(-1, 1, (ACTION_SIZES[action],))
        self.single_observation_space = _build_observation_space(observation)
        self.action_space = batch_space(self.single_action_space, num_envs)
        self.observation_space = batch_space(self.single_observation_space, num_envs)

        context = ExperimentContext.load(map, connectome, device, renderer)
        self._world = context.world
        self.mesh = context.world.mesh
        self._split_cases = None if split is None else load_split(self.mesh, split).cases
        self._episodes_per_goal = episodes_per_goal
        self._reward = REWARD_CONFIGS[reward_mode]
        self._compute_costs_to_go = make_cost_to_go(self.mesh, reward_mode, num_envs)
        self._policy = context.build_policy("v1") if action == "cue" else None
        if self._policy:
            assert isinstance(self._policy.brain, Brain)
            self._brain_state = self._policy.brain.create_state(num_envs)
        self._has_reset = False
        self._pending_resets = np.zeros(num_envs, bool)
        self.step_counts = np.zeros(num_envs, np.int64)  # in each running episode

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[EnvObservation, dict[str, Any]]:
        """Start new episodes. A `seed` also restarts a split at its first case.

        `options` may hold "reset_mask", a (num_envs,) bool array of the environments to reset, and
        "cases", the `AgentStates` that they start from.
        """
        super().reset(seed=seed)
        options = options or {}
        mask = np.asarray(options.get("reset_mask", np.ones(self.num_envs, bool)))
        if mask.dtype != bool or mask.shape != (self.num_envs,):
            raise InputError(f"reset_mask must be a bool array of shape ({self.num_envs},)")
        if not (self._has_reset or mask.all()):
            raise gymnasium.error.ResetNeeded("the first reset() must include every environment")
        if seed is not None or not self._has_reset:
            self._case_queue: AgentStates | None = None
        cases = options["cases"] if "cases" in options else self._take_cases(int(mask.sum()))
        if mask.all():
            self.states = cases.take(slice(None))
            self.sensors = self._world.observe(self.states)  # unquantized, for a brain's input
            self._features = compute_features(self.sensors)
            self._has_reset = True
        elif mask.any():
            self.states.put(mask, cases)
            sensors = self._world.observe(cases)
            for array, rows in zip(self.sensors, sensors, strict=True):
                array[mask] = rows
            self._features[mask] = compute_features(sensors)
        self.step_counts[mask] = 0
        self._pending_resets[mask] = False
        self.costs_to_go = self._compute_costs_to_go(self.states)
        if self._policy:
            self._brain_state.reset(mask)
        return self._encode_observations(), {}

    def step(
        self, actions: np.ndarray
    ) -> tuple[EnvObservation, np.ndarray, np.ndarray, np.ndarray, dict[str, Any]]:
        """Apply (num_envs, 1 or 2) `actions` for 0.1 s. Only reaching the goal terminates."""
        if not self._has_reset:
            raise gymnasium.error.ResetNeeded("call reset() before step()")
        commands = self._compute_commands(actions)
        is_blocked = self.states.move(self.mesh.floors, *commands.T)
        self.step_counts += 1
        self.sensors = self._world.observe(self.states)
        self._features = compute_features(self.sensors)
        terminations = self.states.is_at_goal()
        truncations = ~terminations & (self.step_counts >= round(self.timeout_s / ACTION_S))

        previous_costs = self.costs_to_go
        self.costs_to_go = self._compute_costs_to_go(self.states)
        rewards = previous_costs - self.costs_to_go - self._reward.action_cost
        rewards[is_blocked] -= self._reward.blocked_cost
        rewards[terminations] += self._reward.success_reward
        rewards[truncations] -= self._reward.timeout_cost

        if self.metadata["autoreset_mode"] == AutoresetMode.NEXT_STEP:
            reset_mask = self._pending_resets.copy()
            if reset_mask.any():
                self.reset(options={"reset_mask": reset_mask})
                for array in (rewards, terminations, truncations):
                    array[reset_mask] = 0
            self._pending_resets = terminations | truncations
        return self._encode_observations(), rewards, terminations, truncations, {}

    def render(self) -> tuple[np.ndarray, ...] | None:
        """Return a (288, 800, 3) uint8 frame per environment: the map and the depth image."""
        if self.render_mode is None:
            return None
        if not self._has_reset:
            raise gymnasium.error.ResetNeeded("call reset() before render()")
        return tuple(self._draw_frame(index) for index in range(self.num_envs))

    def _compute_commands(self, actions: np.ndarray) -> np.ndarray:
        """Return (num_envs, 2) turn rates in rad/s and speeds in m/s."""
        actions = np.asarray(actions, np.float64)
        if actions.shape != self.action_space.shape:
            raise InputError(f"actions have shape {actions.shape}, not {self.action_space.shape}")
        if not np.isfinite(actions).all():
            raise InputError("actions contain NaN or infinity; check the policy's outputs")
        if not self._policy:
            return actions * COMMAND_SCALES + COMMAND_OFFSETS
        sensors = self.sensors
        cues = wrap_angles(compute_offset_cues(sensors, actions[:, 0], squashed=False))
        return self._policy.motor(self._brain_state.advance(sensors.depth, sensors.headings, cues))

    def _take_cases(self, count: int) -> AgentStates:
        """Return the next `count` cases of the split, which repeats, or of a random sequence."""
        queue = self._case_queue
        while queue is None or len(queue) < count:
            cases = self._split_cases or self._sample_cases()
            queue = cases if queue is None else AgentStates.concatenate([queue, cases])
        self._case_queue = queue.take(slice(count, None))
        return queue.take(slice(count))

    def _sample_cases(self) -> AgentStates:
        cases = sample_cases(self.mesh, int(self.np_random.integers(2**63)), CASE_QUEUE_SIZE)
        cases.goals = cases.goals.take(np.arange(CASE_QUEUE_SIZE) // self._episodes_per_goal)
        return cases

    def _encode_observations(self) -> EnvObservation:
        if isinstance(self.single_observation_space, spaces.Box):
            return self._features.copy()
        return {
            "depth": _quantize_depth(self.sensors.depth)[..., None],
            "pose": self._features[:, DEPTH_FEATURE_COUNT:].copy(),
        }

    @cached_property
    def _map_panel(self) -> MapPanel:
        return MapPanel(self.mesh)

    def _draw_frame(self, index: int) -> np.ndarray:
        sensors = self.sensors
        panel = self._map_panel.draw_agent(
            sensors.positions[index], sensors.headings[index], sensors.goals[index]
        )
        zoom = MAP_PANEL_PIXELS // IMAGE_HEIGHT
        depth = 255 - _quantize_depth(sensors.depth[index]).repeat(zoom, 0).repeat(zoom, 1)
        return np.hstack([panel, np.dstack([depth] * 3)])


class NavigationEnv(gymnasium.Env):
    """One agent. It takes the keyword arguments of `NavigationVectorEnv`.

    The default `episodes_per_goal` is 1 here.
    """

    metadata = dict(NavigationVectorEnv.metadata)  # noqa: RUF012

    def __init__(self, render_mode: str | None = None, **options: Any) -> None:
        self.render_mode = render_mode
        options.setdefault("episodes_per_goal", 1)
        self._vector_env = NavigationVectorEnv(
            1, render_mode=render_mode, autoreset_mode=AutoresetMode.DISABLED, **options
        )
        self.action_space = self._vector_env.single_action_space
        self.observation_space = self._vector_env.single_observation_space

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[EnvObservation, dict[str, Any]]:
        super().reset(seed=seed)
        observations, info = self._vector_env.reset(seed=seed, options=options)
        return _remove_batch_axis(observations), info

    def step(self, action: np.ndarray) -> tuple[EnvObservation, float, bool, bool, dict[str, Any]]:
        observations, rewards, terminations, truncations, _ = self._vector_env.step(
            np.asarray(action)[None]
        )
        terminated = bool(terminations[0])
        truncated = bool(truncations[0])
        info = {"is_success": terminated} if terminated or truncated else {}
        return _remove_batch_axis(observations), float(rewards[0]), terminated, truncated, info

    def render(self) -> np.ndarray | None:  # type: ignore[override]
        frames = self._vector_env.render()
        return frames[0] if frames else None


class MapPanel:
    """A top view of the reachable floor, with higher floors in lighter gray."""

    def __init__(self, mesh: NavMesh) -> None:
        areas, corners = mesh.triangles
        triangles = corners[mesh.reachable[areas]]
        minimum = triangles.min(axis=(0, 1))
        maximum = triangles.max(axis=(0, 1))
        self._center = (minimum + maximum)[:2] / 2
        self._pixels_per_m = 0.95 * MAP_PANEL_PIXELS / (maximum - minimum)[:2].max()
        self._image = Image.new("RGB", (MAP_PANEL_PIXELS, MAP_PANEL_PIXELS), "#22262b")
        draw = ImageDraw.Draw(self._image)
        heights = triangles[:, :, 2].mean(axis=1)
        grays = np.interp(heights, (minimum[2], maximum[2]), (130, 230)).astype(int).tolist()
        for index in np.argsort(heights):
            draw.polygon(self._to_pixels(triangles[index]), (grays[index],) * 3)

    def draw_agent(self, position: np.ndarray, heading: float, goal: np.ndarray) -> np.ndarray:
        """Return the (288, 288, 3) map with the goal as a disk and the agent as an arrowhead."""
        image = self._image.copy()
        draw = ImageDraw.Draw(image)
        draw.circle(self._to_pixels(goal[None])[0], GOAL_RADIUS_M * self._pixels_per_m, "#009e73")
        angles = heading + np.array([0, 2.6, -2.6])
        offsets = 7 / self._pixels_per_m * np.column_stack([np.cos(angles), np.sin(angles)])
        draw.polygon(self._to_pixels(position[:2] + offsets), "#d55e00")
        return np.asarray(image)

    def _to_pixels(self, points: np.ndarray) -> list[tuple[float, float]]:
        offsets = (points[:, :2] - self._center) * self._pixels_per_m
        return [(MAP_PANEL_PIXELS / 2 + x, MAP_PANEL_PIXELS / 2 - y) for x, y in offsets.tolist()]


def convert_commands_to_actions(commands: np.ndarray) -> np.ndarray:
    """Map (..., 2) turn rates in rad/s and speeds in m/s to the actions of `action="motor"`."""
    return (commands - COMMAND_OFFSETS) / COMMAND_SCALES


def _check_choice(name: str, value: object, choices: Collection[object]) -> None:
    if value not in choices:
        raise InputError(f"unknown {name} {value!r}; choose from {', '.join(map(str, choices))}")


def _build_observation_space(mode: str) -> spaces.Space:
    if mode == "features":
        return spaces.Box(-MAX_FEATURE, MAX_FEATURE, (FEATURE_COUNT,))
    return spaces.Dict(
        depth=spaces.Box(0, 255, (IMAGE_HEIGHT, IMAGE_WIDTH, 1), np.uint8),
        pose=spaces.Box(-MAX_FEATURE, MAX_FEATURE, (FEATURE_COUNT - DEPTH_FEATURE_COUNT,)),
    )


def _quantize_depth(depth: np.ndarray) -> np.ndarray:
    return np.rint(255 * compute_log_depth(depth)).astype(np.uint8)


def _remove_batch_axis(observations: EnvObservation) -> EnvObservation:
    if isinstance(observations, dict):
        return {key: array[0] for key, array in observations.items()}
    return observations[0]
