import numpy as np

from common.fly.observation import Observation, compute_features


def test_compute_features_matches_definition():
    rng = np.random.default_rng(3)
    depth = rng.uniform(-1, 70, (5, 36, 64)).astype(np.float32)
    positions, goals = rng.uniform(-60, 60, (2, 5, 3))
    headings = rng.uniform(-3, 3, 5)

    pooled = (np.log1p(depth.clip(0, 60)) / np.log(61)).reshape(5, 9, 4, 16, 4).mean(axis=(2, 4))
    dx, dy, dz = (goals - positions).T
    bearings = np.arctan2(dy, dx) - headings
    angles = [basis(angle) for angle in (headings, bearings) for basis in (np.cos, np.sin)]
    phases = np.c_[positions[:, :2], goals[:, :2]] * np.pi / 50
    fourier = [basis(2**octave * phases) for octave in range(7) for basis in (np.sin, np.cos)]
    pose = [positions / 50, goals / 50, *angles, np.log1p(np.hypot(dx, dy)) / 5, dz / 10]
    expected = np.column_stack([pooled.reshape(5, 144), *pose, *fourier])

    actual = compute_features(Observation(depth, positions, headings, goals))
    assert (actual.shape, actual.dtype) == ((5, 212), np.float32)
    np.testing.assert_allclose(actual, expected, atol=1e-5)
