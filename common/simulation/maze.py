"""FourRooms and DoorKey as arrays: compiled dynamics, full observation and shaping potential.

`grid` is MiniGrid's encoding, uint8 (x, y, [object, color, state]). `agent` is an int64 vector
indexed by X, Y, HEADING, CARRYING and STEP_COUNT.
"""

import numpy as np

from ..jit import njit
from .actor import SUMMARY_SIZE

X, Y, HEADING, CARRYING, STEP_COUNT = range(5)
LEFT, RIGHT, FORWARD, PICK_UP, DROP, TOGGLE = range(6)
OPEN, CLOSED, LOCKED = range(3)
EMPTY = 1
WALL = 2
DOOR = 4
KEY = 5
GOAL = 8
YELLOW = 4
HEADING_VECTORS = np.array([(1, 0), (0, 1), (-1, 0), (0, -1)])
CODE_SCALES = np.array([10, 5, 2], np.float32)
SHAPING_SCALE = 0.05  # reward per cell of distance
SHAPING_GAMMA = 0.99


@njit(cache=True)
def find_object(grid: np.ndarray, object_code: int) -> tuple[int, int]:
    """Return (x, y) of the first cell with `object_code`, or (-1, -1)."""
    for x in range(len(grid)):
        for y in range(len(grid)):
            if grid[x, y, 0] == object_code:
                return x, y
    return -1, -1


@njit(cache=True)
def apply_action(grid: np.ndarray, agent: np.ndarray, action: int) -> bool:
    """Update `grid` and `agent` in place, and return whether the agent reached the goal."""
    x = agent[X] + HEADING_VECTORS[agent[HEADING], 0]
    y = agent[Y] + HEADING_VECTORS[agent[HEADING], 1]
    front_object = grid[x, y, 0]
    door_state = grid[x, y, 2]
    is_passable = front_object in (EMPTY, GOAL) or (front_object == DOOR and door_state == OPEN)
    agent[STEP_COUNT] += 1
    if action in (LEFT, RIGHT):
        agent[HEADING] = (agent[HEADING] + (1 if action == RIGHT else 3)) % 4
    elif action == FORWARD and is_passable:
        agent[X] = x
        agent[Y] = y
        return front_object == GOAL
    elif action == PICK_UP and front_object == KEY:
        grid[x, y, 0] = EMPTY
        grid[x, y, 1] = 0
        agent[CARRYING] = 1
    elif action == DROP and front_object == EMPTY and agent[CARRYING]:
        grid[x, y, 0] = KEY
        grid[x, y, 1] = YELLOW
        agent[CARRYING] = 0
    elif action == TOGGLE and front_object == DOOR and (door_state != LOCKED or agent[CARRYING]):
        grid[x, y, 2] = CLOSED if door_state == OPEN else OPEN
    return False


@njit(cache=True)
def compute_observation(grid: np.ndarray, agent: np.ndarray, max_steps: int) -> np.ndarray:
    """Return the scaled grid codes, followed by the summary that docs/simulations.md lists."""
    observation = np.zeros(grid.size + SUMMARY_SIZE, np.float32)
    codes = grid.ravel()
    for cell in range(0, grid.size, 3):
        for channel in range(3):
            observation[cell + channel] = np.float32(codes[cell + channel]) / CODE_SCALES[channel]
    extent = len(grid) - 1
    summary = observation[grid.size :]
    summary[0] = agent[X] / extent
    summary[1] = agent[Y] / extent
    summary[2 + agent[HEADING]] = 1
    summary[6] = agent[CARRYING]
    for index, object_code in ((7, GOAL), (10, KEY), (13, DOOR)):
        x, y = find_object(grid, object_code)
        if x >= 0:
            summary[index] = (x - agent[X]) / extent
            summary[index + 1] = (y - agent[Y]) / extent
            summary[index + 2] = 1
            if object_code == DOOR:
                summary[16] = grid[x, y, 2] == OPEN
                summary[17] = grid[x, y, 2] == LOCKED
    summary[18] = agent[STEP_COUNT] / max_steps
    return observation


@njit(cache=True)
def compute_distances(grid: np.ndarray, origin: tuple[int, int]) -> np.ndarray:
    """Return four-neighbor BFS distances from `origin`, in cells. Walls block, and get -1."""
    size = len(grid)
    codes = grid.ravel()
    distances = np.full(size * size, -1)
    queue = np.empty(size * size, np.int64)
    queue[0] = origin[0] * size + origin[1]
    distances[queue[0]] = 0
    head = 0
    tail = 1
    while head < tail:
        cell = queue[head]
        head += 1
        for neighbor in (cell - size, cell - 1, cell + 1, cell + size):
            if distances[neighbor] < 0 and codes[3 * neighbor] != WALL:
                distances[neighbor] = distances[cell] + 1
                queue[tail] = neighbor
                tail += 1
    return distances.reshape(size, size)


@njit(cache=True)
def compute_potential(grid: np.ndarray, agent: np.ndarray) -> float:
    """Return -SHAPING_SCALE times the distance to the goal, via the key and door if locked."""
    position = (agent[X], agent[Y])
    door = find_object(grid, DOOR)
    goal_distances = compute_distances(grid, find_object(grid, GOAL))
    if door[0] < 0 or grid[door[0], door[1], 2] != LOCKED:
        return -SHAPING_SCALE * goal_distances[position]
    door_distances = compute_distances(grid, door)
    if agent[CARRYING]:
        return -SHAPING_SCALE * (door_distances[position] + 1 + goal_distances[door])
    key = find_object(grid, KEY)
    key_distance = compute_distances(grid, key)[position]
    return -SHAPING_SCALE * (key_distance + door_distances[key] + 2 + goal_distances[door])


@njit(cache=True)
def compute_shaping_reward(potential: float, next_potential: float, terminated: bool) -> float:
    """Truncation keeps `next_potential`, because the value function bootstraps there."""
    return (0.0 if terminated else SHAPING_GAMMA * next_potential) - potential


@njit(cache=True)
def step_mazes(
    grids: np.ndarray, agents: np.ndarray, actions: np.ndarray, max_steps: int, shaping: bool
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Step a batch in place. Return observations, rewards, terminated and truncated."""
    observations = np.empty((len(grids), grids[0].size + SUMMARY_SIZE), np.float32)
    rewards = np.zeros(len(grids))
    terminated = np.zeros(len(grids), np.bool_)
    for index in range(len(grids)):
        grid = grids[index]
        agent = agents[index]
        potential = compute_potential(grid, agent) if shaping else 0.0
        terminated[index] = apply_action(grid, agent, actions[index])
        if terminated[index]:
            rewards[index] = 1 - 0.9 * (agent[STEP_COUNT] / max_steps)
        if shaping:
            next_potential = compute_potential(grid, agent)
            rewards[index] += compute_shaping_reward(potential, next_potential, terminated[index])
        observation = compute_observation(grid, agent, max_steps)
        for column in range(len(observation)):  # assigning the row takes seconds to compile
            observations[index, column] = observation[column]
    return observations, rewards, terminated, agents[:, STEP_COUNT] >= max_steps
