"""Choose a learned planner's decoder settings on the calibration scenes.

    python scripts/calibrate_routes.py --model seg --checkpoint seg-2026-latest.pt

Writes the weights with those settings to outputs/routes/checkpoints/MODEL-SEED-TAG-calibrated.pt.
They become the default if they score at least as well on the validation scenes as the current ones.
"""

import sys
from itertools import product
from pathlib import Path
from time import perf_counter

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from common import cli, paths
from common.provenance import collect_provenance
from common.routing import config
from common.routing.decoders import PUBLISHED_SETTINGS, DecoderSettings
from common.routing.evaluation import RegretSummary, select_weights, summarize_regrets
from common.routing.planners import (
    BUNDLED_DIRECTORY,
    CHECKPOINT_DIRECTORY,
    DECODER_KEYS,
    MANIFEST_PATH,
    LearnedPlanner,
    build_planners,
    load_weights,
)
from common.routing.problem import compute_regret
from common.routing.scenes import SceneSet, get_scene_path, load_scenes
from common.storage import Record, compute_file_sha256, read_json, write_json
from common.weights import Weights, report_weights

import numpy as np
from tqdm import trange

CANDIDATE_SETTINGS: dict[str, list[DecoderSettings]] = {
    "seg": [
        {"weight": weight, "eta": eta}
        for weight, eta in product((0.1, 0.25, 0.5, 1, 2, 4), (1, 1.5, 2, 3))
    ],
    "reg": [{"kappa": kappa} for kappa in (0, 1, 2, 4, 8, 16, 32, 64)],
}
MAX_SEG_SLOWDOWN = 1.5  # of decoding, relative to the published settings
# The entry of the calibration record that holds each planner's trials.
TRIAL_KEYS = {"seg-raw": "raw_trials", "seg": "trials", "reg": "trials"}


class Trial(RegretSummary):
    settings: DecoderSettings
    ms: float  # the median time to decode
    fallbacks: int


def run_trials(planner: LearnedPlanner, scenes: SceneSet) -> list[Trial]:
    candidates = CANDIDATE_SETTINGS[config.PLANNER_MODELS[planner.name]]
    shape = (len(candidates), len(scenes))
    regrets = np.zeros(shape)
    seconds = np.zeros(shape)
    fell_back = np.zeros(shape, bool)
    for scene_index in trange(len(scenes), desc=planner.name, leave=False, delay=2, disable=None):
        scene = scenes[scene_index]
        optimal_cells = scenes.placements[scene_index].route
        field = planner.predict_field(scene)
        planner.decode_field(field, scene)  # so that the first candidate has warm caches too
        for index, settings in enumerate(candidates):
            start_time = perf_counter()
            plan = planner.decode_field(field, scene, settings)
            seconds[index, scene_index] = perf_counter() - start_time
            fell_back[index, scene_index] = plan.fell_back
            regrets[index, scene_index] = compute_regret(scene, plan.cells, optimal_cells)
    return [
        {
            "settings": settings,
            "ms": 1e3 * float(np.median(seconds[index])),
            "fallbacks": int(fell_back[index].sum()),
            **summarize_regrets(regrets[index].tolist()),
        }
        for index, settings in enumerate(candidates)
    ]


def choose_settings(trials: list[Trial]) -> DecoderSettings:
    """Apply the original study's rule: the least p90 regret, and then the fewest fallbacks."""
    max_ms = np.inf
    for trial in trials:
        if trial["settings"] == PUBLISHED_SETTINGS["seg"]:
            max_ms = MAX_SEG_SLOWDOWN * trial["ms"]
    eligible = [trial for trial in trials if trial["ms"] <= max_ms]
    return min(eligible, key=lambda trial: (trial["p90"], trial["fallbacks"]))["settings"]


def calibrate_weights(weights: Weights, scenes: SceneSet, device: str) -> Record:
    """Return the record of `weights` with the chosen settings of each planner and their trials."""
    record = dict(weights.record)
    calibration: Record = {"scenes": scenes.fingerprint}
    for planner in build_planners(weights, device):
        trials = run_trials(planner, scenes)
        for trial in trials:
            print(
                f"{planner.name} {trial['settings']}: median regret {trial['median']:.2%}, "
                f"p90 {trial['p90']:.2%}, {trial['ms']:.2f} ms, {trial['fallbacks']} fallbacks"
            )
        record[DECODER_KEYS[planner.name]] = settings = choose_settings(trials)
        calibration[TRIAL_KEYS[planner.name]] = trials
        print(f"{planner.name}: chose {settings}")
    return record | {"calibration": calibration | collect_provenance()}


def publish_weights(weights: Weights) -> None:
    model = weights.record["model"]
    path = BUNDLED_DIRECTORY / f"{model}.pt"
    manifest = read_json(MANIFEST_PATH, "route manifest")
    weights.save(path)
    hashes = {"sha256": compute_file_sha256(path), "weights_digest": weights.digest}
    manifest[model] = {"file": path.name} | hashes | weights.record
    write_json(MANIFEST_PATH, "route manifest", manifest)
    cli.report_files(path, MANIFEST_PATH)


def main() -> None:
    parser = cli.ArgumentParser(__doc__)
    config.add_model_flag(parser)
    config.add_checkpoint_flag(parser)
    config.add_scenes_flag(parser)
    cli.add_device_flag(parser)
    cli.add_publish_flag(parser)
    parser.add_tag_flags()
    args = parser.parse_args()

    scenes = load_scenes(get_scene_path(args.scenes, "calibration", config.GRID_SIZE))
    weights = load_weights(args.model, args.checkpoint)
    report_weights(weights)
    seed = weights.record["settings"]["seed"]
    output_path = CHECKPOINT_DIRECTORY / f"{args.model}-{seed}-{args.tag}-calibrated.pt"
    # The file may be the only copy of other trained weights, so those need --overwrite.
    overwrite = args.overwrite or (
        cli.allows_overwrite(args)
        and output_path.exists()
        and load_weights(args.model, output_path).digest == weights.digest
    )
    with paths.reserve_outputs(output_path, overwrite=overwrite):
        record = calibrate_weights(weights, scenes, args.device)
        calibrated = Weights(record, weights.tensors, output_path)
        calibrated.save(output_path)
    cli.report_files(output_path)

    validation_path = get_scene_path(args.scenes, "validation", config.GRID_SIZE)
    if validation_path.exists():
        validation_scenes = load_scenes(validation_path, config.MAX_VALIDATION_SCENES)
        select_weights(calibrated, validation_scenes, args.device)
    else:
        print(f"not selected: {validation_path} does not exist; use the weights with --checkpoint")
    if args.publish:
        publish_weights(calibrated)


if __name__ == "__main__":
    cli.run_main(main)
