"""The costs and the exact search, against SciPy, worked examples and published lengths."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.sparse.csgraph import dijkstra

from common.routing import benchmark
from common.routing.benchmark import build_graph
from common.routing.planning import plan_route
from common.routing.problem import (
    PASSAGE_COST,
    CostModel,
    Scene,
    compute_regret,
    compute_route_cost,
    find_route_error,
)
from common.routing.search import Search, compute_cost_to_go, plan_exact
from common.routing.terrain import load_terrain
from tests.routing.rasters import random_scenes


def build_step_lengths(row_count, widths_m, height_m=30):
    widths_m = np.broadcast_to(widths_m, row_count)[:, None, None]
    return np.hypot(widths_m * [1, 0, 1], [[height_m], [0], [height_m]])


def compute_scipy_costs(scene, graph, source):
    shape = scene.blocked.shape
    costs = dijkstra(graph, indices=np.ravel_multi_index(source, shape)).reshape(shape)
    return np.where(scene.blocked, np.inf, costs)


def assert_matches_scipy(scene, cost):
    expected = compute_scipy_costs(scene, build_graph(scene, cost), scene.start)
    np.testing.assert_allclose(Search(scene, scene.start, cost=cost).get_costs(), expected, 1e-12)
    cells = plan_exact(scene, cost).cells
    if np.isinf(expected[scene.goal]):
        assert cells is None
    else:
        assert find_route_error(scene, cells, cost) is None
        assert compute_route_cost(scene, cells, cost) == pytest.approx(expected[scene.goal], 1e-12)


@given(random_scenes())
def test_passage_search_matches_scipy_in_both_directions(scene):
    assert_matches_scipy(scene, PASSAGE_COST)
    expected = compute_scipy_costs(scene, build_graph(scene).T, scene.goal)
    np.testing.assert_allclose(compute_cost_to_go(scene), expected, 1e-12)


@given(random_scenes(), st.sampled_from([5, 45, 80, 90]), st.sampled_from([3, 40, 200]))
def test_walking_search_matches_scipy(scene, max_slope_deg, relief_m):
    heights = relief_m * scene.heights / max(scene.heights.max(), 1)
    lengths_m = build_step_lengths(len(heights), np.linspace(2, 60, len(heights)))
    cost = CostModel("walking", lengths_m, 0.3048, max_slope_deg)
    assert_matches_scipy(scene._replace(heights=heights), cost)


@given(random_scenes(), st.sampled_from([0.1, 1, 4]))
def test_friction_search_matches_scipy_with_zeros_and_any_dynamic_range(scene, exponent):
    cost = CostModel("friction", build_step_lengths(len(scene.heights), 11))
    assert_matches_scipy(scene._replace(heights=scene.heights**exponent), cost)


def test_friction_search_matches_scipy_when_its_bucket_entries_run_out():
    """Every cell on a free comb has distance 0, so half of the grid is queued at once."""
    friction = np.random.default_rng(0).uniform(2, 9, (120, 120))
    friction[::3] = 0
    friction[:, 0] = 0
    scene = Scene(friction, friction < 0, (0, 0), (119, 119))
    assert_matches_scipy(scene, CostModel("friction", build_step_lengths(120, 30)))


def test_passage_cost_matches_worked_example():
    heights = np.array([[0.0, 100, 50], [0, 25, 0]])
    scene = Scene(heights, heights == 100, (0, 0), (0, 2))  # the obstacle still sets the scale
    cells = plan_exact(scene).cells
    assert cells.tolist() == [[0, 0], [1, 0], [1, 1], [1, 2], [0, 2]]
    assert compute_route_cost(scene, cells) == pytest.approx(30 * (1 + 16.6 + 1 + 32.2))


@pytest.mark.parametrize(("rise_m", "km_per_hour"), [(-50, 6), (0, 5.03674), (200, 2.50117)])
def test_walking_cost_follows_tobler_function(rise_m, km_per_hour):
    route = plan_route([[0, rise_m]], (0, 0), (0, 1), cost="walking", cell_size=1_000)
    assert route.cost == pytest.approx(3_600 / km_per_hour, 1e-5)


def test_friction_cost_averages_two_cells_over_oblong_steps():
    route = plan_route([[1, 3], [99, 5]], (0, 0), (1, 1), cost="friction", cell_size=(3, 4))
    assert route.cost == pytest.approx(5 * (1 + 5) / 2)
    route = plan_route([[1, 3], [99, 5]], (0, 0), (0, 1), cost="friction", cell_size=(3, 4))
    assert route.cost == pytest.approx(3 * (1 + 3) / 2)


def test_walking_search_allows_a_step_exactly_at_max_slope():
    cost = CostModel("walking", build_step_lengths(1, 30))
    for rise_m, is_reachable in ((30, True), (-30, True), (30.001, False), (-30.001, False)):
        scene = Scene(np.array([[0.0, rise_m]]), np.zeros((1, 2), bool), (0, 0), (0, 1))
        assert (plan_exact(scene, cost).cells is not None) == is_reachable


@pytest.mark.parametrize("name", ["walking", "friction", "passage"])
def test_only_passage_passes_diagonally_between_two_blocked_cells(name):
    cost = CostModel(name, build_step_lengths(2, 30))
    scene = Scene(np.ones((2, 2)), np.eye(2, dtype=bool), (0, 1), (1, 0))
    assert (plan_exact(scene, cost).cells is not None) == (name == "passage")
    error = find_route_error(scene, np.array([(0, 1), (1, 0)]), cost)
    assert (error is None) == (name == "passage")
    scene.blocked[0, 0] = False
    assert len(plan_exact(scene, cost).cells) == 2


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        ([[0, 0], [0, 1], [0, 2]], "blocked"),
        ([[0, 0], [0, 2]], "neighbor"),
        ([[0, 0], [-1, 1], [0, 2]], "leaves"),
        ([[0, 0], [1, 1]], "join"),
        ([[0, 0], [1, 1], [0, 2]], "steep"),
    ],
)
def test_find_route_error_names_each_violation(cells, expected):
    heights = np.array([[0.0, 100, 0], [0, 50, 0]])
    scene = Scene(heights, heights == 100, (0, 0), (0, 2))
    cost = CostModel("walking", build_step_lengths(2, 30))
    assert expected in find_route_error(scene, np.array(cells), cost)


def test_regret_prices_an_invalid_route_at_a_million_optima():
    scene = Scene(np.zeros((1, 3)), np.zeros((1, 3), bool), (0, 0), (0, 2))
    optimal = np.array([[0, 0], [0, 1], [0, 2]])
    assert compute_regret(scene, optimal[::2], optimal) == 999_999
    assert compute_regret(scene, None, optimal) == 999_999
    assert compute_regret(scene, optimal[[0, 1, 0, 1, 2]], optimal) == 1


@pytest.mark.parametrize("name", ["Berlin_0_256", "den520d", "arena2"])
def test_movingai_lengths_bound_the_exact_routes(shared_directory, name):
    path = shared_directory / "data/terrain/movingai" / f"{name}.map"
    terrain = load_terrain(path)
    ratios = []
    for line in path.with_suffix(".map.scen").read_text().strip().splitlines()[1::15]:
        *coordinates, length = line.split()[4:]
        x, y, goal_x, goal_y = map(int, coordinates)
        ratios.append(plan_route(terrain, (y, x), (goal_y, goal_x)).cost / 30 / float(length))
    assert 0.7 < min(ratios) <= max(ratios) < 1 + 1e-5  # MovingAI's routes may not cut corners
    assert np.isclose(ratios, 1, atol=1e-5).mean() > 0.05


def test_benchmark_baselines_solve_the_same_problems(monkeypatch):
    monkeypatch.setattr(benchmark, "SCENE_COUNTS", {64: 3})
    rows = {row["cost"]: row for row in benchmark.benchmark_routes(None, rounds=1)["rows"]}
    assert all(rows[name]["largest_excess"]["ours"] < 1e-12 for name in ("walking", "passage"))
    assert rows["friction"]["largest_excess"]["scikit-image"] < 1e-12
    assert rows["passage"]["largest_excess"]["tcod"] < 1e-4
