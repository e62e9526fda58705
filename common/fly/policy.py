"""One action, on NumPy: observation -> cue -> brain -> PFL3 activity -> motor commands.

The cue is the goal direction that drives the FC2 cells, in radians in the map's frame. The heading
error is cue minus heading. This module has no access to the teacher or to rewards.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from ..inference import MLP
from .brain import Brain, NoBrain
from .engine_base import run_in_threads
from .environment import MAX_SPEED, MAX_TURN_RATE, compute_bearing, wrap_angles
from .observation import (
    DEPTH_FEATURE_COUNT,
    FAR_M,
    GOAL_BEARING_INDEX,
    Observation,
    compute_features,
)
from .records import PolicyRecord

TURN_GAIN = 6.0  # 1/s; one action then removes 60 % of a small heading error
ACTIVITY_GAIN = 10.0  # scales the mean PFL3 activity to 1 at a network's input
RESIDUAL_RANGE = np.array([1.0, 2.0], np.float32)  # rad/s and m/s
MIN_ACTIVITY = 1e-6  # total PFL3 activity that counts as zero, which a rate only approaches
INFERENCE_CHUNK_SIZE = 128  # cases for each task of the thread pool; episodes use one BLAS thread
# V2's inputs: the features that do not reveal the position on the map.
VIEW_FEATURE_INDICES = np.r_[:DEPTH_FEATURE_COUNT, GOAL_BEARING_INDEX, GOAL_BEARING_INDEX + 1]


def compute_direct_bearing(observation: Observation) -> np.ndarray:
    """Return (cases,) cues that point straight at the goals."""
    return compute_bearing(observation.positions, observation.goals)


def compute_offset_cues(
    observation: Observation, latents: np.ndarray, squashed: bool
) -> np.ndarray:
    """Add pi times the (cases,) `latents`, or their tanh if `squashed`, to the direct bearing."""
    offsets = np.tanh(latents) if squashed else latents
    return compute_direct_bearing(observation) + np.pi * offsets


@dataclass(frozen=True)
class AdapterCue:
    """V2, V3, V6 and V7: a network, trained by imitation, outputs the cue's cosine and sine."""

    network: MLP
    frame: str  # the reference frame of the output: "map" or "heading"
    view_only: bool = False  # the inputs are VIEW_FEATURE_INDICES

    def __call__(self, observation: Observation) -> np.ndarray:
        features = compute_features(observation)
        if self.view_only:
            features = features[:, VIEW_FEATURE_INDICES]
        outputs = np.empty((len(features), 2), np.float32)

        def run_chunk(start: int) -> None:
            rows = slice(start, start + INFERENCE_CHUNK_SIZE)
            outputs[rows] = self.network(features[rows])

        run_in_threads(run_chunk, range(0, len(features), INFERENCE_CHUNK_SIZE))
        cosines, sines = outputs.T
        angles = np.arctan2(sines, cosines)
        return angles + observation.headings if self.frame == "heading" else angles


@dataclass(frozen=True)
class ActorCue:
    """V8: a PPO actor modifies the direct bearing.

    One output is an angular offset, as in the specification. Three outputs (x, y, gain) are a
    vector in the map's frame, which is added to 1 + gain times the unit vector to the goal.
    """

    network: MLP
    squashed: bool  # see `compute_offset_cues`

    def __call__(self, observation: Observation) -> np.ndarray:
        outputs = self.network(compute_features(observation))
        if outputs.shape[1] == 1:
            return compute_offset_cues(observation, outputs[:, 0], self.squashed)
        x, y, gain = outputs.T
        bearings = compute_direct_bearing(observation)
        return np.arctan2(y + (1 + gain) * np.sin(bearings), x + (1 + gain) * np.cos(bearings))


def compute_steering_commands(heading_errors: np.ndarray) -> np.ndarray:
    """Map (cases,) radians to (cases, 2) commands: turn rate in rad/s and speed in m/s."""
    turn_rates = (TURN_GAIN * heading_errors).clip(-MAX_TURN_RATE, MAX_TURN_RATE)
    speeds = MAX_SPEED * np.cos(heading_errors).clip(0) ** 2
    return np.stack([turn_rates, speeds], axis=1)


@dataclass(frozen=True)
class LeftMinusRightReadout:
    """V1: a linear map from left minus right PFL3 activity to the sine of the heading error."""

    sides: np.ndarray  # (24,) +1 for left, -1 for right
    gain: float
    offset: float

    def __call__(self, activity: np.ndarray) -> np.ndarray:
        sines = self.gain * (activity @ self.sides) + self.offset
        return compute_steering_commands(np.arcsin(sines.clip(-1, 1)))


@dataclass(frozen=True)
class MotorAdapter:
    """V2 and V3: a network decodes the cosine and sine of the heading error."""

    network: MLP

    def decode_heading_errors(self, activity: np.ndarray) -> np.ndarray:
        """Map (cases, 24) PFL3 activity to (cases,) radians."""
        cosines, sines = self.network(ACTIVITY_GAIN * activity).T
        return np.arctan2(sines, cosines)

    def __call__(self, activity: np.ndarray) -> np.ndarray:
        return compute_steering_commands(self.decode_heading_errors(activity))


@dataclass(frozen=True)
class MotorReadout:
    base: LeftMinusRightReadout | MotorAdapter
    actor: MLP | None = None  # V5 and V8: a PPO actor adds residuals to the base commands

    def __call__(self, activity: np.ndarray, latents: np.ndarray | None = None) -> np.ndarray:
        """Map (cases, 24) PFL3 activity to (cases, 2) commands, which are zero if PFL3 is silent.

        Training passes sampled (cases, 2) `latents`; the default is the actor's means.
        """
        commands = self.base(activity)
        if latents is None and self.actor is not None:
            latents = self.actor(ACTIVITY_GAIN * activity)
        if latents is not None:
            commands = commands + RESIDUAL_RANGE * np.tanh(latents)
        commands = commands.clip([-MAX_TURN_RATE, 0], [MAX_TURN_RATE, MAX_SPEED])
        return np.where(activity.sum(axis=1, keepdims=True) > MIN_ACTIVITY, commands, 0.0)


class Action(NamedTuple):
    cues: np.ndarray  # (cases,) radians in the map's frame
    turn_rates: np.ndarray  # (cases,) rad/s
    speeds: np.ndarray  # (cases,) m/s


@dataclass(frozen=True)
class Policy:
    cue: Callable[[Observation], np.ndarray]
    brain: Brain | NoBrain
    motor: MotorReadout
    open_depth: bool = False  # control: every pixel reads FAR_M
    record: PolicyRecord = field(default_factory=lambda: PolicyRecord())


class Controller:
    """A policy with the neural state of `batch` cases."""

    def __init__(self, policy: Policy, batch: int) -> None:
        self._policy = policy
        self.brain_state = policy.brain.create_state(batch)

    def act(self, observation: Observation) -> Action:
        """Advance the brain by one action, and return the cues and motor commands."""
        if self._policy.open_depth:
            observation = observation._replace(depth=np.full_like(observation.depth, FAR_M))
        cues = wrap_angles(self._policy.cue(observation))
        activity = self.brain_state.advance(observation.depth, observation.headings, cues)
        return Action(cues, *self._policy.motor(activity).T)
