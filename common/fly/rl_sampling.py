"""How PPO's training episodes start and end: the specified curriculum, or failure replay."""

import numpy as np

from .environment import ACTION_S, MAX_SPEED, AgentStates, compute_xy_norm
from .navmesh import MeshPoints, NavMesh
from .rl_config import CurriculumStage, ReplayConfig
from .splits import load_split, sample_cases

POOL_SIZE = 1_024  # cases or points that are sampled in one call
MAX_REJECTION_ROUNDS = 200
RETRY_STEP_COUNT = 3


class CurriculumSampler:
    """Samples cases whose distance and timeout grow with the update number."""

    def __init__(self, mesh: NavMesh, stages: tuple[CurriculumStage, ...]) -> None:
        self._mesh = mesh
        self._stages = stages
        self._split_cases = load_split(mesh, "rl-training").cases
        self.state_arrays: list[np.ndarray] = []  # what a resumed run restores in place

    def start_update(self, update: int, rng: np.random.Generator) -> float:
        """Sample from `rng` until the next call. Return the timeout of episodes in seconds."""
        self._stage = next(stage for stage in self._stages if update <= stage.last_update)
        self._rng = rng
        self._queue = self._split_cases.take(slice(0))
        return self._stage.timeout_s

    def detect_stalls(self, costs_to_go: np.ndarray, step_counts: np.ndarray) -> np.ndarray:
        return np.zeros(len(step_counts), bool)

    def sample_next_cases(self, states: AgentStates, done_mask: np.ndarray) -> AgentStates:
        """Return a new case for each true element of `done_mask`."""
        count = int(done_mask.sum())
        if count > len(self._queue):
            self._queue = self._sample_stage_cases(max(count, POOL_SIZE))
        cases = self._queue.take(slice(count))
        self._queue = self._queue.take(slice(count, None))
        return cases

    def _sample_stage_cases(self, count: int) -> AgentStates:
        rng = self._rng
        cases = sample_cases(self._mesh, int(rng.integers(2**63)), count, spawn_every=8)
        for _ in range(MAX_REJECTION_ROUNDS):
            distances = compute_xy_norm(cases.positions.xyz - cases.goals.xyz)
            rejected = np.flatnonzero(distances > self._stage.max_distance_m)
            if not len(rejected):
                break
            cases.positions.put(rejected, self._mesh.sample_points(rng, len(rejected)))
        # A rare goal has almost no floor within the distance; its episode starts at the goal.
        cases.positions.put(rejected, cases.goals.take(rejected))
        replaced = np.flatnonzero(rng.random(count) < self._stage.split_fraction)
        split_indices = rng.integers(len(self._split_cases), size=len(replaced))
        cases.put(replaced, self._split_cases.take(split_indices))
        return cases


class ReplaySampler:
    """Ends an episode that stalls, and tends to repeat its goal and to restart near its end.

    It has the methods of `CurriculumSampler`.
    """

    def __init__(self, mesh: NavMesh, config: ReplayConfig, num_envs: int) -> None:
        self._mesh = mesh
        self._config = config
        self._best_costs = np.zeros(num_envs)
        self._steps_without_progress = np.zeros(num_envs, np.int64)
        self._stall_step_count = round(config.stall_timeout_s / ACTION_S)
        self.state_arrays: list[np.ndarray] = [self._best_costs, self._steps_without_progress]

    def start_update(self, update: int, rng: np.random.Generator) -> float:
        self._rng = rng
        self._pool = self._mesh.sample_points(rng, 2 * POOL_SIZE)
        # Triangles are small in narrow and cluttered regions, so this oversamples those regions.
        count = round(2 * POOL_SIZE * self._config.per_triangle_probability)
        self._pool.put(slice(count), self._mesh.sample_points(rng, count, by_size=False))
        return self._config.timeout_s

    def detect_stalls(self, costs_to_go: np.ndarray, step_counts: np.ndarray) -> np.ndarray:
        """Call this after every step. Return a mask of the episodes that have stalled."""
        has_progress = costs_to_go < self._best_costs - self._config.min_progress_m
        has_progress |= step_counts == 1
        self._best_costs[has_progress] = costs_to_go[has_progress]
        self._steps_without_progress += 1
        self._steps_without_progress[has_progress] = 0
        return self._steps_without_progress >= self._stall_step_count

    def sample_next_cases(self, states: AgentStates, done_mask: np.ndarray) -> AgentStates:
        config = self._config
        rng = self._rng
        cases = states.take(done_mask)
        count = len(cases)
        is_stalled = self._steps_without_progress[done_mask] >= self._stall_step_count
        is_retry = is_stalled & (rng.random(count) < config.retry_probability)
        retry_starts = self._perturb_positions(cases.take(is_retry))

        has_new_goal = rng.random(count) < np.where(
            is_stalled, config.new_goal_probability_after_stall, config.new_goal_probability
        )
        cases.goals.put(has_new_goal, self._sample_pool(int(has_new_goal.sum())))
        cases.positions = self._sample_pool(count)
        for index in np.flatnonzero(rng.random(count) < config.near_goal_probability):
            is_near = compute_xy_norm(self._pool.xyz - cases.goals.xyz[index]) < config.near_goal_m
            if is_near.any():
                start = self._pool.take(rng.choice(np.flatnonzero(is_near), 1))
                cases.positions.put(np.array([index]), start)
        cases.positions.put(is_retry, retry_starts)
        cases.headings = rng.uniform(-np.pi, np.pi, count)
        return cases

    def _sample_pool(self, count: int) -> MeshPoints:
        return self._pool.take(self._rng.integers(len(self._pool.areas), size=count))

    def _perturb_positions(self, states: AgentStates) -> MeshPoints:
        """Move `states` by a random walk on the mesh, which cannot cross a wall or change floor."""
        count = len(states)
        for _ in range(RETRY_STEP_COUNT):
            states.headings = self._rng.uniform(-np.pi, np.pi, count)
            speeds = self._rng.uniform(0, MAX_SPEED, count)
            for _ in range(round(self._config.retry_step_m / (MAX_SPEED * ACTION_S))):
                states.move(self._mesh.floors, np.zeros(count), speeds)
        return states.positions
