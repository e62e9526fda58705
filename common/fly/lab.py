"""The lab's simulation: walks that are computed frame by frame and can be changed while they run.

Use `Lab` and its walks on one thread, as Numba's thread pool and an OpenGL context require.
"""

import math
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..errors import InputError
from ..provenance import collect_provenance
from ..storage import Record, add_format_header
from ..weights import report_weights
from .brain import NEURAL_STEPS, BrainState
from .calibration import PreparedBrain
from .connectome import Connectome, find_cells
from .environment import ACTION_S, TIME_LIMIT_S, AgentStates, World
from .evaluation import format_title
from .navmesh import MeshPoints
from .plots import write_gif
from .policy import Policy
from .rollout import Rollout, compute_next_frame
from .versions import VERSION_SPECS, ExperimentContext
from .viewer import (
    FrameRecord,
    TrackRecord,
    build_scene,
    decode_frame,
    encode_frame,
    encode_soma_levels,
    find_soma_cells,
    list_available_versions,
    render_page,
)

STEERING_TYPES = ("EPG", "Delta7", "FC2", "PFL3-left", "PFL3-right", "PFL2")
ALL_CASES = slice(None)
REWIND_TOLERANCE = 1e-8  # the fraction of a discarded brain state that may remain after a rewind


class Conditions(NamedTuple):
    """What the user controls during a walk."""

    goal: MeshPoints
    goal_frame_index: int  # the frame at which the goal was set, where the time limit starts
    silenced: tuple[str, ...]


class TrackStep(NamedTuple):
    state: AgentStates  # before the action
    conditions: Conditions
    frame: FrameRecord


class WalkStep(NamedTuple):
    frame_index: int
    frames: list[FrameRecord | None]  # one for each track; None if it has ended
    soma_levels: bytes  # `encode_soma_levels` of each track that has a frame, if requested


class Lab:
    """A map and a brain with the policies that can walk on them."""

    def __init__(self, context: ExperimentContext, prepared: PreparedBrain) -> None:
        # A new world, because an OpenGL context belongs to the thread that created it.
        world = World(context.world.mesh, context.world.renderer.backend)
        self.context = replace(context, world=world)
        self.provenance = collect_provenance()
        self.soma_cells = find_soma_cells(context.connectome)
        self._scene = build_scene(world.mesh, prepared, with_somata=True)
        self._policies: dict[str, Policy] = {}
        self._unavailable_reasons: dict[str, str] = {}
        self.reload_policies()

    def reload_policies(self) -> None:
        """Load each version's selected weights, if they have changed since the last call."""
        for version in VERSION_SPECS:
            try:
                weights = self.context.load_weights(version)
                policy = self._policies.get(version)
                if policy is None or (weights and weights.digest != policy.record["weights"]):
                    self._policies[version] = self.context.build_policy(version, weights)
                    if weights:
                        report_weights(weights)
                self._unavailable_reasons[version] = ""
            except InputError as error:
                self._unavailable_reasons[version] = str(error)

    def get_policy(self, version: str) -> Policy:
        if reason := self._unavailable_reasons[version]:
            raise InputError(reason)
        return self._policies[version]

    def locate_point(self, xyz: list[float], label: str) -> MeshPoints:
        return self.context.world.mesh.locate(np.array([xyz]), label)

    def warm_up(self) -> None:
        """Run each version for one action, so that the first walk waits for no compilation."""
        points = self.context.world.mesh.sample_points(np.random.default_rng(0), 64).xyz
        start = points[points[:, 0].argmin()].tolist()
        goal = points[points[:, 0].argmax()].tolist()
        for version in self._policies:
            LiveWalk(self, [version], start, 0.0, goal, with_somata=True).step()

    def render_page(self) -> str:
        """Return the lab's HTML, with the versions that `reload_policies` last found."""
        type_names = self.context.connectome.type_names
        steering_types = [name for name in STEERING_TYPES if name != "Delta7" or name in type_names]
        return render_page(
            "lab.html",
            self._scene,
            unavailable_reasons=self._unavailable_reasons,
            default_version=list_available_versions(self.context)[0],
            steering_types=steering_types,
            other_types=[name for name in type_names if name not in steering_types],
        )

    def render_gif(self, track: TrackRecord) -> bytes:
        """Draw `track`. This uses neither Numba nor OpenGL, so any thread may call it."""
        context = self.context
        frames = [decode_frame(frame) for frame in track["frames"]]
        title = format_title(track["policy"])  # each frame names its own lesions
        with tempfile.TemporaryDirectory() as directory:
            path = Path(directory) / "walk.gif"
            write_gif(path, context.world.mesh, context.connectome.interfaces, frames, title)
            return path.read_bytes()


class Track:
    """One policy's rollout of a walk, with the history that is needed to rewind it."""

    def __init__(self, context: ExperimentContext, policy: Policy, case: AgentStates) -> None:
        self.policy = policy
        self.history: list[TrackStep] = []
        self._rollout = Rollout(context.world, policy, case)
        brain_state = self._rollout.controller.brain_state
        assert isinstance(brain_state, BrainState)
        self.brain_state = brain_state
        self._silenced: tuple[str, ...] = ()
        self._memory_actions = count_memory_actions(context.connectome)

    def has_ended(self, conditions: Conditions) -> bool:
        """Return whether the track has had a terminal frame since the present goal was set."""
        has_frames = len(self.history) > conditions.goal_frame_index
        return has_frames and self.history[-1].frame["ending"] is not None

    def step(self, frame_index: int, conditions: Conditions) -> FrameRecord:
        """Compute frame `frame_index`. A track that had ended stands still until then."""
        while len(self.history) < frame_index:
            repeated_frame = self.history[-1].frame.copy()
            repeated_frame["time"] = round(len(self.history) * ACTION_S, 1)
            self.history.append(self.history[-1]._replace(frame=repeated_frame))
        rollout = self._rollout
        self._apply_conditions(conditions)
        rollout.action_count = frame_index
        rollout.max_action_count = conditions.goal_frame_index + round(TIME_LIMIT_S / ACTION_S)
        state = rollout.states.take(ALL_CASES)
        frame = encode_frame(compute_next_frame(rollout)._replace(silenced=conditions.silenced))
        self.history.append(TrackStep(state, conditions, frame))
        return frame

    def rewind(self, frame_index: int) -> None:
        """Discard the frames from `frame_index` on, and restore the agent and brain before it.

        The rate model forgets its state, so replaying the last few actions restores the brain.
        """
        if frame_index >= len(self.history):
            return
        restored_state = self.history[frame_index].state
        del self.history[frame_index:]
        actions = [step for step in self.history if not step.frame["ending"]]
        if len(actions) <= self._memory_actions:
            self.brain_state.reset(np.ones(1, bool))
        for step in actions[-self._memory_actions :]:
            self._rollout.states.put(ALL_CASES, step.state)
            self._apply_conditions(step.conditions)
            self._rollout.act()
        self._rollout.states.put(ALL_CASES, restored_state)

    def to_record(self) -> TrackRecord:
        return {"policy": self.policy.record, "frames": [step.frame for step in self.history]}

    def _apply_conditions(self, conditions: Conditions) -> None:
        self._rollout.states.goals.put(ALL_CASES, conditions.goal)
        if conditions.silenced != self._silenced:
            self.brain_state.silence(conditions.silenced)
            self._silenced = conditions.silenced


class LiveWalk:
    """One case, which each of `versions` walks in lockstep on its own track.

    `start` and `goal` are [x, y, z] in metres, and `heading` is in radians. A change applies from
    `frame_index`, whose frame and all later ones are discarded, or by default from the next frame.
    """

    def __init__(
        self,
        lab: Lab,
        versions: list[str],
        start: list[float],
        heading: float,
        goal: list[float],
        silenced: tuple[str, ...] = (),
        with_somata: bool = False,
    ) -> None:
        self._lab = lab
        self._with_somata = with_somata and len(lab.soma_cells) > 0
        start_point = lab.locate_point(start, "the start")
        case = AgentStates(start_point, np.array([heading]), lab.locate_point(goal, "the goal"))
        self._conditions = Conditions(case.goals, 0, ())
        self._conditions_by_frame: list[Conditions] = []
        self.tracks = [Track(lab.context, lab.get_policy(version), case) for version in versions]
        self.set_lesions(silenced)

    @property
    def frame_count(self) -> int:
        return len(self._conditions_by_frame)

    @property
    def has_ended(self) -> bool:
        return all(track.has_ended(self._conditions) for track in self.tracks)

    def build_recording(self) -> Record:
        """Return the walk so far in the recording format, which calls the tracks `lanes`."""
        lanes = [track.to_record() for track in self.tracks]
        metadata = {**self._lab.provenance, **self._lab.context.fingerprint}
        return add_format_header("recording", metadata | {"lanes": lanes})

    def step(self) -> WalkStep:
        """Compute the next frame of each track that has not ended."""
        frame_index = self.frame_count
        frames: list[FrameRecord | None] = []
        soma_levels = b""
        for track in self.tracks:
            if track.has_ended(self._conditions):
                frames.append(None)
                continue
            frames.append(track.step(frame_index, self._conditions))
            if self._with_somata:
                rates = track.brain_state.engine.rates(self._lab.soma_cells)[0]
                soma_levels += encode_soma_levels(rates)
        self._conditions_by_frame.append(self._conditions)
        return WalkStep(frame_index, frames, soma_levels)

    def set_goal(self, xyz: list[float], frame_index: int | None = None) -> None:
        """Move the goal, restart the time limit, and resume the tracks that have ended."""
        goal = self._lab.locate_point(xyz, "the goal")
        self._rewind(frame_index)
        self._conditions = self._conditions._replace(goal=goal, goal_frame_index=self.frame_count)

    def set_lesions(self, selectors: tuple[str, ...], frame_index: int | None = None) -> None:
        """Silence the cells that `selectors` match, and restore all others."""
        for selector in selectors:  # raises before any frame is discarded
            find_cells(self._lab.context.connectome, selector)
        self._rewind(frame_index)
        self._conditions = self._conditions._replace(silenced=selectors)

    def _rewind(self, frame_index: int | None) -> None:
        if frame_index is None:
            return
        if not 0 <= frame_index < self.frame_count:
            raise InputError(f"frame {frame_index} is not between 0 and {self.frame_count - 1}")
        self._conditions = self._conditions_by_frame[frame_index]
        del self._conditions_by_frame[frame_index:]
        for track in self.tracks:
            track.rewind(frame_index)


def count_memory_actions(connectome: Connectome) -> int:
    """Return the number of actions after which two brain states under the same drive agree.

    Each neural step multiplies their largest difference by at most the contraction factor.
    """
    contraction = 1 - connectome.relaxation * (1 - connectome.gain)
    return math.ceil(math.log(REWIND_TOLERANCE) / math.log(contraction) / NEURAL_STEPS)
