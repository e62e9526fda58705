"""Scoring planners on scenes, and selecting weights by that score."""

from collections.abc import Callable, Mapping, Sequence
from time import perf_counter
from typing import NamedTuple, NotRequired, TypedDict

import numpy as np
from scipy.spatial import KDTree
from tqdm import trange

from ..weights import Weights, update_selection
from .planners import build_planners, get_selection_path, load_weights
from .problem import Plan, Scene, compute_regret, find_route_error
from .scenes import SceneSet, SceneSetFingerprint

# On fewer scenes, even an untrained network can have the lower p90 regret by chance.
MIN_SELECTION_SCENES = 64

Planner = Callable[[Scene], Plan]


class RegretSummary(TypedDict):
    median: float
    p90: float
    p99: float


class PlannerScore(TypedDict):
    scenes: int
    valid: int
    regret: RegretSummary
    mean_expanded: float
    fallbacks: int
    ms: dict[str, float]  # p50, p95 and p99, from the arrays to the route
    assd: NotRequired[float]  # means over the valid routes
    h95: NotRequired[float]


class SceneSetEvaluation(TypedDict):
    """Each mapping is by planner."""

    scenes: SceneSetFingerprint
    all: dict[str, PlannerScore]
    clear: dict[str, PlannerScore]  # on the scenes without obstacles
    regrets: dict[str, list[float]]


class _SceneResult(NamedTuple):
    plan: Plan
    regret: float
    elapsed_ms: float
    shape_errors: tuple[float, float] | None  # None for an invalid route
    has_obstacles: bool


def summarize_regrets(regrets: Sequence[float]) -> RegretSummary:
    median, p90, p99 = np.percentile(regrets, (50, 90, 99)).tolist()
    return RegretSummary(median=median, p90=p90, p99=p99)


def score_planner(planner: Planner, scenes: SceneSet) -> RegretSummary:
    regrets = []
    for index in trange(len(scenes), desc="validating", leave=False, delay=2, disable=None):
        scene = scenes[index]
        regrets.append(compute_regret(scene, planner(scene).cells, scenes.placements[index].route))
    return summarize_regrets(regrets)


def select_weights(candidate: Weights, validation_scenes: SceneSet, device: str) -> bool:
    """Make `candidate` the default if it scores at least as well as the current default.

    The score is the p90 regret on `validation_scenes`, summed over Seg's two planners.
    """
    if len(validation_scenes) < MIN_SELECTION_SCENES:
        print(
            f"not selected: a comparison needs {MIN_SELECTION_SCENES} validation scenes, and there "
            f"are {len(validation_scenes)}; use these weights with --checkpoint"
        )
        return False

    def compute_score(weights: Weights) -> float:
        planners = build_planners(weights, device)
        score = sum(score_planner(planner, validation_scenes)["p90"] for planner in planners)
        print(f"validation p90 regret of {weights.path or 'this run'}: {score:.2%}")
        return score

    model = candidate.record["model"]
    selected = load_weights(model)
    return update_selection(candidate, selected, compute_score, get_selection_path(model))


def compute_shape_errors(cells: np.ndarray, reference: np.ndarray) -> tuple[float, float]:
    """Return the original study's distances between two routes: ASSD, and H95 in cells."""
    to_reference = KDTree(reference).query(cells)[0]
    from_reference = KDTree(cells).query(reference)[0]
    assd = (to_reference.mean() + from_reference.mean()) / (2 * len(reference))
    return assd, max(np.percentile(to_reference, 95), np.percentile(from_reference, 95))


def evaluate_planners(planners: Mapping[str, Planner], scenes: SceneSet) -> SceneSetEvaluation:
    results: dict[str, list[_SceneResult]] = {name: [] for name in planners}
    for planner in planners.values():
        planner(scenes[0])  # so that compilation is not timed
    for index in trange(
        len(scenes), desc=f"side {scenes.record['side']}", leave=False, delay=2, disable=None
    ):
        scene = scenes[index]
        optimal_cells = scenes.placements[index].route
        for name, planner in planners.items():
            start_time = perf_counter()
            plan = planner(scene)
            elapsed_ms = 1e3 * (perf_counter() - start_time)
            shape_errors = None
            if plan.cells is not None and not find_route_error(scene, plan.cells):
                shape_errors = compute_shape_errors(plan.cells, optimal_cells)
            regret = compute_regret(scene, plan.cells, optimal_cells)
            has_obstacles = bool(scene.blocked.any())
            results[name].append(
                _SceneResult(plan, regret, elapsed_ms, shape_errors, has_obstacles)
            )

    evaluation = SceneSetEvaluation(scenes=scenes.fingerprint, all={}, clear={}, regrets={})
    for name, planner_results in results.items():
        evaluation["all"][name] = _summarize_results(planner_results)
        evaluation["regrets"][name] = [round(result.regret, 5) for result in planner_results]
        if obstacle_free := [result for result in planner_results if not result.has_obstacles]:
            evaluation["clear"][name] = _summarize_results(obstacle_free)
    return evaluation


def _summarize_results(results: list[_SceneResult]) -> PlannerScore:
    shape_errors = [result.shape_errors for result in results if result.shape_errors]
    p50, p95, p99 = np.percentile([result.elapsed_ms for result in results], (50, 95, 99)).tolist()
    score = PlannerScore(
        scenes=len(results),
        valid=len(shape_errors),
        regret=summarize_regrets([result.regret for result in results]),
        mean_expanded=float(np.mean([result.plan.expanded for result in results])),
        fallbacks=sum(result.plan.fell_back for result in results),
        ms={"p50": p50, "p95": p95, "p99": p99},
    )
    if shape_errors:
        score["assd"], score["h95"] = np.mean(shape_errors, axis=0).tolist()
    return score
