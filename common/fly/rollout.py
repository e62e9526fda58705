"""The closed loop of every evaluation, DAgger collection and walk in the lab, and its frames."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from threadpoolctl import threadpool_limits
from tqdm import tqdm

from .brain import BrainState
from .connectome_tables import Interfaces
from .environment import ACTION_S, TIME_LIMIT_S, AgentStates, World
from .observation import Observation
from .policy import Action, Controller, Policy


class Frame(NamedTuple):
    """What a viewer shows of one action."""

    time_s: float
    pose: np.ndarray  # x, y, z and heading, before the action
    goal: np.ndarray  # x, y, z
    depth: np.ndarray  # (36, 64) metres
    rates: np.ndarray  # of `get_displayed_cells`, after the action; empty without a brain
    cue: float | None  # radians in the map's frame; None on the terminal frame
    turn: float  # rad/s
    speed: float  # m/s
    ending: str | None  # "success" or "timeout" on the terminal frame
    silenced: tuple[str, ...] = ()  # selectors of a temporary lesion, set by the lab


class Episode(NamedTuple):
    path: np.ndarray  # (actions + 1, 4) x, y, z and heading, including the terminal state
    areas: np.ndarray  # (actions + 1,)
    success: bool
    frames: list[Frame] | None = None
    rates: np.ndarray | None = None  # (actions, recorded cells), after each action

    @property
    def duration_s(self) -> float:
        return round((len(self.path) - 1) * ACTION_S, 1)


def get_displayed_cells(interfaces: Interfaces) -> np.ndarray:
    """Return the indices of EPG, FC2, PFL3, PFL2 and DNa02, in that order."""
    return np.r_[interfaces.epg, interfaces.fc2, interfaces.pfl3, interfaces.pfl2, interfaces.dna02]


class Rollout:
    """A batch of running episodes. Row i of `states` belongs to case `case_indices[i]`."""

    def __init__(
        self, world: World, policy: Policy, cases: AgentStates, timeout_s: float = TIME_LIMIT_S
    ) -> None:
        self.world = world
        self.controller = Controller(policy, len(cases))
        self.states = cases.take(slice(None))
        self.case_indices = np.arange(len(cases))
        self.action_count = 0
        self.max_action_count = round(timeout_s / ACTION_S)

    def get_done_mask(self) -> np.ndarray:
        return self.states.is_at_goal() | (self.action_count >= self.max_action_count)

    def remove_finished_episodes(self) -> None:
        """Drop the rows that are done, so that they cost no more time."""
        running = ~self.get_done_mask()
        if not running.all():
            self.states = self.states.take(running)
            self.case_indices = self.case_indices[running]
            if running.any():
                self.controller.brain_state.keep_cases(running)

    def act(self) -> tuple[Observation, Action]:
        """Observe, run the policy and move, for one action."""
        observation = self.world.observe(self.states)
        action = self.controller.act(observation)
        self.states.move(self.world.mesh.floors, action.turn_rates, action.speeds)
        self.action_count += 1
        return observation, action

    def build_action_frame(self, row: int, observation: Observation, action: Action) -> Frame:
        """Return the frame of `row` from the results of the latest `act`."""
        cue, turn_rate, speed = (float(values[row]) for values in action)
        return Frame(
            round((self.action_count - 1) * ACTION_S, 1),
            *_get_view(observation, row),
            rates=self._get_displayed_rates(row),
            cue=cue,
            turn=turn_rate,
            speed=speed,
            ending=None,
        )

    def build_terminal_frame(self, row: int) -> Frame:
        """Return the last frame of a finished `row`: the latest rates, and zero commands."""
        state = self.states.take(slice(row, row + 1))
        return Frame(
            round(self.action_count * ACTION_S, 1),
            *_get_view(self.world.observe(state), 0),
            rates=self._get_displayed_rates(row),
            cue=None,
            turn=0.0,
            speed=0.0,
            ending="success" if state.is_at_goal()[0] else "timeout",
        )

    def _get_displayed_rates(self, row: int) -> np.ndarray:
        brain_state = self.controller.brain_state
        if not isinstance(brain_state, BrainState):
            return np.empty(0, np.float32)
        return brain_state.engine.rates(get_displayed_cells(brain_state.cells))[row].copy()


def run_episodes(
    world: World,
    policy: Policy,
    cases: AgentStates,
    timeout_s: float = TIME_LIMIT_S,
    frame_episode_count: int = 0,
    recorded_cells: np.ndarray | None = None,
) -> list[Episode]:
    """Run one episode for each case, in batches.

    The first `frame_episode_count` episodes get `frames`. With `recorded_cells` (cell indices),
    every episode gets `rates`.
    """
    episodes: list[Episode] = []
    batch_count = math.ceil(len(cases) / policy.brain.max_batch_size)
    with (
        threadpool_limits(1, "blas"),  # idle BLAS threads spin, and slow the brain's threads
        tqdm(
            desc="episodes", total=len(cases), unit="case", leave=False, delay=2, disable=None
        ) as progress,
    ):
        for indices in np.array_split(np.arange(len(cases)), batch_count):
            rollout = Rollout(world, policy, cases.take(indices), timeout_s)
            remaining_count = frame_episode_count - len(episodes)
            episodes += _run_batch(rollout, remaining_count, recorded_cells, progress)
    return episodes


def compute_next_frame(rollout: Rollout) -> Frame:
    """Advance a rollout of one case by one action, or return its terminal frame if it is done."""
    if rollout.get_done_mask()[0]:
        return rollout.build_terminal_frame(0)
    return rollout.build_action_frame(0, *rollout.act())


def replay_episode(
    world: World, policy: Policy, case: AgentStates, episode: Episode
) -> Iterator[Frame]:
    """Yield the frames of a finished episode, by running the brain again along its path."""
    rollout = Rollout(world, policy, case)
    for area, pose in zip(episode.areas, episode.path, strict=True):
        rollout.states.positions.areas[0] = area
        rollout.states.positions.xyz[0] = pose[:3]
        rollout.states.headings[0] = pose[3]
        yield compute_next_frame(rollout)


def _run_batch(
    rollout: Rollout, frame_episode_count: int, recorded_cells: np.ndarray | None, progress: tqdm
) -> list[Episode]:
    case_count = len(rollout.states)
    successes = np.zeros(case_count, bool)
    frames: list[list[Frame]] = [[] for _ in range(case_count)]
    rates: list[list[np.ndarray]] = [[] for _ in range(case_count)]
    history = []
    while True:
        states = rollout.states
        poses = np.column_stack([states.positions.xyz, states.headings])
        history.append((rollout.case_indices, poses, states.positions.areas.copy()))
        successes[rollout.case_indices] = states.is_at_goal()
        done = rollout.get_done_mask()
        if done.any():
            for row in np.flatnonzero(done & (rollout.case_indices < frame_episode_count)):
                frames[rollout.case_indices[row]].append(rollout.build_terminal_frame(int(row)))
            progress.update(done.sum())
            if done.all():
                break
            rollout.remove_finished_episodes()

        observation, action = rollout.act()
        for row in np.flatnonzero(rollout.case_indices < frame_episode_count):
            frame = rollout.build_action_frame(int(row), observation, action)
            frames[rollout.case_indices[row]].append(frame)
        if recorded_cells is not None:
            brain_state = rollout.controller.brain_state
            assert isinstance(brain_state, BrainState)
            batch_rates = brain_state.engine.rates(recorded_cells)
            for case_index, case_rates in zip(rollout.case_indices, batch_rates, strict=True):
                rates[case_index].append(case_rates)

    case_indices, poses, areas = map(np.concatenate, zip(*history, strict=True))
    boundaries = np.cumsum(np.bincount(case_indices))[:-1]
    episodes = []
    for index, rows in enumerate(np.split(np.argsort(case_indices, kind="stable"), boundaries)):
        episode = Episode(poses[rows], areas[rows], bool(successes[index]), frames[index] or None)
        if recorded_cells is not None:
            episode_rates = np.array(rates[index], np.float32).reshape(-1, len(recorded_cells))
            episode = episode._replace(rates=episode_rates)
        episodes.append(episode)
    return episodes


def _get_view(observation: Observation, row: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the pose, goal and depth image of `row`, as copies that do not retain the batch."""
    pose = np.r_[observation.positions[row], observation.headings[row]]
    return pose, observation.goals[row].copy(), observation.depth[row].copy()
