"""The learned planners: their networks, bundled and stored weights, and the ONNX export."""

import json
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch

from common.errors import InputError
from common.routing.config import PLANNER_MODELS
from common.routing.evaluation import evaluate_planners
from common.routing.networks import build_convnext_stages, build_repvit_stages
from common.routing.planners import BUNDLED_DIRECTORY, load_planner
from common.routing.planning import plan_route
from common.routing.problem import Scene, compute_regret
from common.routing.scenes import SceneConfig, sample_scenes
from common.routing.search import plan_exact
from common.routing.terrain import generate_terrain

FIXTURES = Path(__file__).parent / "fixtures" / "v1"


@pytest.mark.parametrize(
    ("build_stages", "millions"), [(build_convnext_stages, 3.39), (build_repvit_stages, 4.71)]
)
def test_backbone_has_the_published_parameter_count(build_stages, millions):
    parameter_count = sum(parameter.numel() for parameter in build_stages(3).parameters())
    assert round(parameter_count / 1e6, 2) == millions


@pytest.mark.parametrize(("name", "model"), [("seg-raw", "seg"), ("reg", "reg")])
def test_v1_weights_give_the_same_field(name, model, tmp_path):
    """The fixtures are complete networks whose tensors are views of one small array."""
    with zipfile.ZipFile(FIXTURES / "weights.zip") as archive:
        planner = load_planner(name, archive.extract(f"{model}.pt", tmp_path))
    expected = json.loads((FIXTURES / "expected.json").read_text())[model]
    assert planner.weights.digest == expected["digest"]
    heights = 500 + 100 * np.add.outer(np.sin(np.arange(8)), np.cos(0.7 * np.arange(8)))
    field = planner.predict_field(Scene(heights, np.eye(8, k=3, dtype=bool), (7, 0), (1, 6)))
    np.testing.assert_allclose(field[3], expected["field"], 1e-4)
    calibrated = load_planner(model, planner.weights.path).decoder_settings
    assert calibrated == {"seg": {"weight": 0.5, "eta": 2}, "reg": {"kappa": 4}}[model]


def test_docs_agree_with_the_evaluations_of_the_bundled_weights(run_script):
    assert "agrees" in run_script("evaluate_routes", "--docs", "check").stdout
    for path in BUNDLED_DIRECTORY.glob("evaluation*.json"):
        evaluated = json.loads(path.read_text())["weights"]
        for model in ("seg", "reg"):
            planner = load_planner(model)
            assert evaluated[model] == {"digest": planner.weights.digest} | planner.decoder_settings


@pytest.mark.parametrize(
    ("name", "max_median"), [("seg-raw", 0.02), ("seg", 0.001), ("reg", 0.065)]
)
def test_bundled_planner_has_low_regret_on_unseen_terrain(name, max_median):
    scenes = sample_scenes([generate_terrain(512, seed=77)], "test", 256, 15, SceneConfig())
    scores = evaluate_planners({"exact": plan_exact, name: load_planner(name)}, scenes)["all"]
    assert scores[name]["valid"] == 15
    assert scores[name]["regret"]["median"] < max_median
    assert scores[name]["mean_expanded"] < scores["exact"]["mean_expanded"] / 2


@pytest.mark.parametrize("planner", PLANNER_MODELS)
def test_learned_planner_accepts_any_shape_with_holes(planner):
    hills = generate_terrain(300, seed=3).heights
    hills[20:40, 10:200] = np.nan
    for heights in (hills[:1, :1], hills[:1], hills[:90, :70], 0 * hills[:, 100:]):
        goal = np.subtract(heights.shape, 1)
        route = plan_route(heights, (0, 0), goal, planner=planner)
        optimal_cost = plan_route(heights, (0, 0), goal).cost
        assert optimal_cost * (1 - 1e-9) <= route.cost <= 2 * optimal_cost
    with pytest.raises(InputError, match="4,096 cells per side"):
        plan_route(np.zeros((1, 4_097)), (0, 0), (0, 1), planner=planner)


def test_seg_hybrid_is_optimal_inside_a_correct_corridor(monkeypatch):
    heights = generate_terrain(256, seed=5).heights
    scene = Scene(heights, np.zeros((256, 256), bool), (9, 9), (240, 200))
    optimal = plan_exact(scene)
    outputs = torch.full((1, 4, 256, 256), -30.0)
    for row, column in optimal.cells.tolist():
        outputs[..., max(0, row - 3) : row + 4, max(0, column - 3) : column + 4] = -2
    monkeypatch.setattr("common.routing.networks.Seg.compute_outputs", lambda self, x: outputs)
    assert np.array_equal(load_planner("seg-raw").predict_field(scene), outputs[0, 1])
    planner = load_planner("seg")
    plan = planner.decode_field(planner.predict_field(scene), scene, {"eta": 1})
    assert compute_regret(scene, plan.cells, optimal.cells) < 1e-6
    assert plan.expanded < optimal.expanded / 4


@pytest.mark.parametrize(
    ("name", "precisions", "float32_operator"),
    [("seg-raw", ["fp16"], "ReduceSum"), ("reg", ["fp16", "fp16-unpinned"], "Softplus")],
)
def test_float16_export_matches_torch_with_float32_overrides(
    name, precisions, float32_operator, run_script, workspace
):
    run_script(
        "export_routes", "--model", name, "--side", 512, "--count", 1, "--forms", *precisions
    )
    output_directory = workspace / "outputs/routes/export/latest"
    checks = json.loads((output_directory / f"{name}-512.json").read_text())["checks"]
    assert checks[f"{name}-512-fp16.onnx"]["max_error"] < 0.05
    if name == "reg":
        with_overrides, without = (check["mean_false_minima"] for check in checks.values())
        assert without > 3 * with_overrides
    graph = onnx.load(output_directory / f"{name}-512-fp16.onnx").graph
    dtypes = {value.name: value.type.tensor_type.elem_type for value in graph.value_info}
    outputs = [node.output[0] for node in graph.node if node.op_type == float32_operator]
    assert {dtypes[output] for output in outputs} == {onnx.TensorProto.FLOAT}
    assert onnx.TensorProto.FLOAT16 in dtypes.values()


def test_export_names_the_install_command_of_tensorrt(run_script, tmp_path):
    (tmp_path / "tensorrt.py").write_text("raise ModuleNotFoundError(name='tensorrt')")
    flags = ("--model", "seg", "--tensorrt")
    result = run_script("export_routes", *flags, status=2, PYTHONPATH=str(tmp_path))
    assert "tensorrt is not installed; run:" in result.stderr
