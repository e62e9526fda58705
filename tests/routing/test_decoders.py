"""The networks' input, both decoders and the calibration rule."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from common.errors import InputError
from common.routing.decoders import decode_field
from common.routing.problem import (
    COST_SCALE,
    build_network_input,
    compute_regret,
    find_route_error,
)
from common.routing.search import plan_exact
from scripts.calibrate_routes import choose_settings
from tests.routing.rasters import random_scenes


def test_network_input_is_rounded_once_and_not_clipped():
    heights = np.array([[-430, 8_767, 9_000], [1_732.6, 0.1, 2_951.37]], np.float32)
    x = build_network_input(heights, heights == 9_000, (0, 1), (1, 0))
    assert (x.shape, x.dtype) == ((1, 3, 2, 3), np.float32)
    expected = [np.float32((float(height) + 430) / 9_197) for height in heights.flat]
    assert x[0, 0].ravel().tolist() == expected
    assert x[0, 1:].tolist() == [[[-1, 0, -1], [1, -1, -1]], [[0, 0, 1], [0, 0, 0]]]
    assert build_network_input(heights, heights < 0, (1, 1), (1, 1))[0, 1, 1, 1] == 1


@given(random_scenes(), st.sampled_from(["seg", "reg"]))
def test_decoder_finds_a_valid_route_whenever_one_exists(scene, planner):
    components = ndimage.label(~scene.blocked, np.ones((3, 3)))[0]
    cells = decode_field(planner, scene.heights / 1e6, *scene[1:]).cells
    if components[scene.start] == components[scene.goal]:
        assert find_route_error(scene, cells) is None
        assert len(np.unique(cells, axis=0)) == len(cells)
    else:
        assert cells is None


@given(random_scenes())
def test_seg_decoder_is_optimal_on_logits_that_restate_the_cost(scene):
    logits = -4 * 62.4 * scene.heights / max(np.ptp(scene.heights), 1)
    if (optimal_cells := plan_exact(scene).cells) is not None:
        cells = decode_field("seg-raw", logits, *scene[1:], eta=1).cells
        assert compute_regret(scene, cells, optimal_cells) == pytest.approx(0, abs=1e-9)


def test_seg_decoder_counts_the_goal_as_expanded():
    logits = np.zeros((1, 5))
    assert decode_field("seg", logits, logits != 0, (0, 0), (0, 4)).expanded == 5


def test_reg_decoder_charges_diagonal_length_and_breaks_ties_in_order():
    values = np.array([[900, 800], [800, 750], [700, 0]]) / COST_SCALE  # a step adds 240 or 339
    problem = (values < 0, (0, 0), (2, 1))
    assert decode_field("reg", values, *problem).cells[1].tolist() == [0, 1]
    assert decode_field("reg", values, *problem, kappa=0).cells[1].tolist() == [1, 1]


def test_reg_decoder_reconnects_to_the_nearest_cell_of_its_descent():
    values = np.array([[1.0, 2, 3, 4, 5, 6]])  # it slopes away from the goal
    plan = decode_field("reg", values, values < 0, (0, 2), (0, 5))
    assert plan.fell_back
    assert plan.cells[:, 1].tolist() == [2, 3, 4, 5]


@pytest.mark.parametrize(
    ("field", "start", "expected"),
    [
        (np.full((2, 2), np.nan), (0, 1), "finite"),
        (np.ones((1, 2)), (0, 1), "shape"),
        (np.ones((2, 2)), (0, 0), "blocked"),
        (np.ones((2, 2)), (0, -1), "off the grid"),
        (-np.ones((2, 2)), (0, 1), "negative"),
    ],
)
def test_decode_field_rejects_bad_input(field, start, expected):
    with pytest.raises(InputError, match=expected):
        decode_field("reg", field, np.eye(2, dtype=bool), start, (1, 0))


def test_choose_settings_follows_the_published_rule():
    def choose_from(*rows):
        keys = ("settings", "p90", "ms", "fallbacks")
        return choose_settings([dict(zip(keys, row, strict=True)) for row in rows])

    published = ({"weight": 0.25, "eta": 1.5}, 0.05, 1.0, 0)
    assert choose_from(published, ("slow", 0.01, 1.6, 0), ("fast", 0.02, 1.5, 0)) == "fast"
    assert choose_from(("a", 0.1, 1, 5), ("b", 0.1, 9, 4), ("c", 0.2, 1, 0)) == "b"
