"""A policy's observation at each action, and the 212 features computed from it."""

import math
from typing import NamedTuple

import numpy as np

from ..jit import njit

# The depth camera is level and looks along the heading. Row 0 is at the top.
IMAGE_WIDTH = 64
IMAGE_HEIGHT = 36
FOCAL_PIXELS = IMAGE_WIDTH / 2  # a horizontal field of view of 90 degrees
EYE_HEIGHT_M = 1.6
NEAR_M = 0.001
FAR_M = 60.0  # also the depth of a ray that hits nothing

POOL_SIZE = 4  # pixels on each side of an average-pooling window
DEPTH_FEATURE_COUNT = (IMAGE_HEIGHT // POOL_SIZE) * (IMAGE_WIDTH // POOL_SIZE)
POSE_FEATURE_COUNT = 12
GOAL_BEARING_INDEX = DEPTH_FEATURE_COUNT + 8  # cosine, then sine, relative to the heading
OCTAVE_COUNT = 7
FEATURE_COUNT = DEPTH_FEATURE_COUNT + POSE_FEATURE_COUNT + 8 * OCTAVE_COUNT
POSITION_SCALE_M = 50.0


class Observation(NamedTuple):
    depth: np.ndarray  # (cases, 36, 64) metres
    positions: np.ndarray  # (cases, 3) metres
    headings: np.ndarray  # (cases,) radians
    goals: np.ndarray  # (cases, 3) metres


def compute_log_depth(depth: np.ndarray) -> np.ndarray:
    """Map `depth` in metres to a logarithmic scale from 0 at the camera to 1 at `FAR_M`."""
    return np.log1p(depth.clip(0, FAR_M)) / math.log1p(FAR_M)


def invert_log_depth(log_depth: np.ndarray) -> np.ndarray:
    """Return the depth in metres for values of `compute_log_depth`."""
    return np.expm1(log_depth * math.log1p(FAR_M))


def compute_features(observation: Observation) -> np.ndarray:
    """Return (cases, 212) float32: 144 pooled log depths, 12 of pose and goal, and 56 Fourier."""
    features = np.empty((len(observation.headings), FEATURE_COUNT), np.float32)
    _fill_features(*observation, np.empty(IMAGE_WIDTH, np.float32), features)
    return features


@njit(cache=True, fastmath=True, no_cfunc_wrapper=True)
def _fill_features(
    depth: np.ndarray,
    positions: np.ndarray,
    headings: np.ndarray,
    goals: np.ndarray,
    column_products: np.ndarray,
    features: np.ndarray,
) -> None:
    """Write `features`. `column_products` is a scratch buffer of `IMAGE_WIDTH` values."""
    one = np.float32(1)
    max_factor = np.float32(1 + FAR_M)
    for case in range(len(headings)):
        # A window's mean logarithm is the logarithm of its product, and 61 ** 16 fits a float32.
        for window_row in range(IMAGE_HEIGHT // POOL_SIZE):
            for column in range(IMAGE_WIDTH):
                product = one
                for row in range(POOL_SIZE * window_row, POOL_SIZE * window_row + POOL_SIZE):
                    product *= min(max(one + depth[case, row, column], one), max_factor)
                column_products[column] = product
            for window_column in range(IMAGE_WIDTH // POOL_SIZE):
                product = one
                for column in range(POOL_SIZE):
                    product *= column_products[POOL_SIZE * window_column + column]
                index = window_row * (IMAGE_WIDTH // POOL_SIZE) + window_column
                features[case, index] = math.log(product) / (POOL_SIZE**2 * math.log1p(FAR_M))

        pose = features[case, DEPTH_FEATURE_COUNT:]
        for axis in range(3):
            pose[axis] = positions[case, axis] / POSITION_SCALE_M
            pose[3 + axis] = goals[case, axis] / POSITION_SCALE_M
        dx = goals[case, 0] - positions[case, 0]
        dy = goals[case, 1] - positions[case, 1]
        bearing = math.atan2(dy, dx) - headings[case]
        pose[6] = math.cos(headings[case])
        pose[7] = math.sin(headings[case])
        pose[8] = math.cos(bearing)
        pose[9] = math.sin(bearing)
        pose[10] = math.log1p(math.hypot(dx, dy)) / 5
        pose[11] = (goals[case, 2] - positions[case, 2]) / 10

        for index in range(4):
            coordinate = positions[case, index] if index < 2 else goals[case, index - 2]
            sin = math.sin(coordinate * math.pi / POSITION_SCALE_M)
            cos = math.cos(coordinate * math.pi / POSITION_SCALE_M)
            for octave in range(OCTAVE_COUNT):
                pose[POSE_FEATURE_COUNT + 8 * octave + index] = sin
                pose[POSE_FEATURE_COUNT + 8 * octave + 4 + index] = cos
                double_angle_sin = 2 * sin * cos
                cos = cos * cos - sin * sin
                sin = double_angle_sin
