"""Export a learned planner's network to ONNX, and check it against torch on generated scenes.

    python scripts/export_routes.py --model reg --side 512

Writes MODEL-SIDE-fp32.onnx, MODEL-SIDE-fp16.onnx and the check to outputs/routes/export/TAG/.
"""

import argparse
import copy
import logging
import sys
import warnings
from pathlib import Path
from typing import NotRequired, TypedDict

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from common import cli, paths
from common.devices import require_device
from common.errors import InputError
from common.provenance import collect_provenance
from common.routing import config
from common.routing.networks import GlobalResponseNorm, Reg
from common.routing.planners import InferenceFunction, LearnedPlanner, load_planner
from common.routing.problem import Scene, compute_regret
from common.routing.scenes import SceneConfig, SceneSet, sample_scenes
from common.routing.terrain import generate_terrain
from common.storage import write_atomically, write_json
from common.weights import report_weights

import numpy as np
import onnx
import onnxruntime
import torch
from scipy import ndimage

# "fp16" keeps the sensitive layers in float32. "fp16-unpinned" does not, for comparison.
PRECISIONS = ("fp32", "fp16", "fp16-unpinned")
MAX_ERRORS = {"fp32": 1e-3, "fp16": 0.1}  # as a fraction of the field's range
INPUT_NAME = "input"
OUTPUT_NAME = "field"
OPSET_VERSION = 18


class ExportCheck(TypedDict):
    overflowed: int  # scenes whose field is not finite; the other entries leave them out
    max_error: NotRequired[float]  # as a fraction of the range of torch's field
    median_regret: NotRequired[float]
    mean_false_minima: NotRequired[float]  # of Reg


def write_onnx(path: Path, planner: LearnedPlanner, size: int, precision: str) -> None:
    """Export for `size` x `size` grids, with the decoder's settings as the model's metadata."""
    network = copy.deepcopy(planner.network)
    network.to(memory_format=torch.contiguous_format)  # type: ignore[call-overload]
    if precision != "fp32":
        network.half()
    if precision == "fp16" and isinstance(network, Reg):
        network.classifier.float()
    for module in network.modules():
        if isinstance(module, GlobalResponseNorm):
            module.keep_float32 = precision != "fp16-unpinned"
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)  # it warns that torchvision is absent
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        program = torch.onnx.export(
            network,
            (torch.zeros(1, 3, size, size),),
            input_names=[INPUT_NAME],
            output_names=[OUTPUT_NAME],
            opset_version=OPSET_VERSION,
            verbose=False,
        )
    assert program
    model = program.model_proto
    for node in model.graph.node:
        node.ClearField("metadata_props")  # stack traces, which hold local paths
    metadata = {name: str(value) for name, value in planner.decoder_settings.items()}
    onnx.helper.set_model_props(model, metadata)
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(model.SerializeToString())


def load_onnx(path: Path) -> InferenceFunction:
    """Return a function that runs the model on the CPU, rounding float16 as a GPU would.

    onnxruntime's CPU provider runs chains of float16 nodes in float32, which hides their errors.
    It cannot merge nodes across an Identity, so one is inserted after each.
    """
    model = onnx.load(path)
    graph = model.graph
    float16_names = {
        value.name
        for value in graph.value_info
        if value.type.tensor_type.elem_type == onnx.TensorProto.FLOAT16
    }
    nodes = []
    for node in graph.node:
        nodes.append(node)
        if (name := node.output[0]) in float16_names:
            node.output[0] = f"{name}/unrounded"
            nodes.append(onnx.helper.make_node("Identity", node.output[:1], [name]))
    del graph.node[:]
    graph.node.extend(nodes)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    if float16_names:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(
        model.SerializeToString(), options, ["CPUExecutionProvider"]
    )
    return lambda x: session.run([OUTPUT_NAME], {INPUT_NAME: x})[0]


def build_tensorrt_engine(onnx_path: Path, engine_path: Path) -> InferenceFunction:
    """Write an engine for this GPU and TensorRT version, and return a function that runs it."""
    import tensorrt as trt

    logger = trt.Logger(trt.Logger.WARNING)
    builder = trt.Builder(logger)
    network = builder.create_network()  # strongly typed: the Cast nodes set each layer's precision
    parser = trt.OnnxParser(network, logger)
    if not parser.parse_from_file(str(onnx_path)):
        raise InputError(f"TensorRT cannot read {onnx_path} ({parser.get_error(0)}); update it")
    builder_config = builder.create_builder_config()
    builder_config.clear_flag(trt.BuilderFlag.TF32)  # TF32 would round float32 as float16 does
    serialized_engine = builder.build_serialized_network(network, builder_config)
    if serialized_engine is None:
        raise InputError(f"TensorRT could not build {onnx_path}; see its messages above")
    with write_atomically(engine_path) as temporary_path:
        temporary_path.write_bytes(serialized_engine)
    engine = trt.Runtime(logger).deserialize_cuda_engine(serialized_engine)
    context = engine.create_execution_context()

    def run_engine(x: np.ndarray) -> np.ndarray:
        input_tensor = torch.from_numpy(x).cuda()
        field = torch.empty(tuple(engine.get_tensor_shape(OUTPUT_NAME)), device="cuda")
        context.set_tensor_address(INPUT_NAME, input_tensor.data_ptr())
        context.set_tensor_address(OUTPUT_NAME, field.data_ptr())
        if not context.execute_async_v3(torch.cuda.current_stream().cuda_stream):
            raise InputError(f"TensorRT could not run {engine_path}; see its messages above")
        return field.cpu().numpy()

    return run_engine


def count_false_minima(cost_to_go: np.ndarray, scene: Scene) -> int:
    """Count the free cells, other than the goal, at which Reg's descent would stall."""
    values = np.where(scene.blocked, np.inf, cost_to_go)
    values[scene.goal] = -1
    is_minimum = ndimage.minimum_filter(values, 3, mode="nearest") == values
    return int((is_minimum & ~scene.blocked).sum()) - 1


def compare_with_torch(
    planner: LearnedPlanner, run_export: InferenceFunction, scenes: SceneSet
) -> ExportCheck:
    errors = []
    regrets = []
    false_minima = []
    for index, placement in enumerate(scenes.placements):
        scene = scenes[index]
        field = planner.predict_field(scene, run_export)
        if not np.isfinite(field).all():
            continue
        expected = planner.predict_field(scene)
        errors.append(float(np.abs(field - expected).max() / np.ptp(expected)))
        cells = planner.decode_field(field, scene).cells
        regrets.append(compute_regret(scene, cells, placement.route))
        if planner.name == "reg":
            false_minima.append(count_false_minima(field, scene))
    check = ExportCheck(overflowed=len(scenes) - len(errors))
    if errors:
        check["max_error"] = max(errors)
        check["median_regret"] = float(np.median(regrets))
    if false_minima:
        check["mean_false_minima"] = float(np.mean(false_minima))
    return check


def report_check(path: Path, precision: str, check: ExportCheck) -> None:
    """Print `check`, or raise `InputError` if it is outside the tolerance of `precision`."""
    summary = ", ".join(f"{key.replace('_', ' ')} {value:.3g}" for key, value in check.items())
    max_error = MAX_ERRORS.get(precision)
    if max_error and (check["overflowed"] or check["max_error"] > max_error):
        raise InputError(f"{path} differs from torch ({summary}); do not use it")
    print(f"{path.name}: {summary}")


def parse_arguments() -> argparse.Namespace:
    parser = cli.ArgumentParser(__doc__)
    add = parser.add_argument
    add(
        "--model",
        choices=tuple(config.PLANNER_MODELS),
        required=True,
        help="seg-raw is Seg's raw logit, and seg is its hybrid with the terrain cost",
    )
    config.add_checkpoint_flag(parser)
    add(
        "--side",
        type=cli.make_int_parser(8, config.MAX_GRID_SIZE),
        default=config.GRID_SIZE,
        help="cells per side (default: 256)",
    )
    add(
        "--forms",
        choices=PRECISIONS,
        nargs="+",
        default=PRECISIONS[:2],
        help="(default: fp32 fp16)",
    )
    add(
        "--count", type=cli.make_int_parser(1, 1_024), default=4, help="scenes checked (default: 4)"
    )
    add("--tensorrt", action="store_true", help="also build and check an engine of each form")
    parser.add_tag_flags()
    return parser.parse_args()


def main() -> None:
    args = parse_arguments()
    if args.tensorrt:
        import tensorrt  # noqa: F401  # fails before the export if it is not installed

        require_device("cuda")
    output_directory = paths.ROUTES / "export" / args.tag
    stem = f"{args.model}-{args.side}"
    report_path = output_directory / f"{stem}.json"
    onnx_paths = {name: output_directory / f"{stem}-{name}.onnx" for name in args.forms}

    overwrite = cli.allows_overwrite(args)
    with paths.reserve_outputs(report_path, *onnx_paths.values(), overwrite=overwrite):
        planner = load_planner(args.model, args.checkpoint)
        report_weights(planner.weights)
        terrain = generate_terrain(max(1_024, args.side), seed=0)
        scenes = sample_scenes([terrain], "test", args.side, args.count, SceneConfig())
        checks = {}
        for precision, onnx_path in onnx_paths.items():
            write_onnx(onnx_path, planner, args.side, precision)
            exports = {onnx_path: load_onnx(onnx_path)}
            if args.tensorrt:
                engine_path = onnx_path.with_suffix(".engine")
                exports[engine_path] = build_tensorrt_engine(onnx_path, engine_path)
            for path, run_export in exports.items():
                checks[path.name] = compare_with_torch(planner, run_export, scenes)
                report_check(path, precision, checks[path.name])
            cli.report_files(*exports)
        report = {"weights_digest": planner.weights.digest, "scenes": args.count, "checks": checks}
        provenance = collect_provenance(("onnx", "onnxruntime"))
        write_json(report_path, "route export", report | provenance)
    cli.report_files(report_path)


if __name__ == "__main__":
    cli.run_main(main)
