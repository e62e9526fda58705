"""Check that each exported actor gives the actions of its SB3 policy, over whole episodes.

    python scripts/audit_simulations.py --case DoorKey

Writes outputs/simulations/simulation_actor_audit.json, and fails if any actor differs.
"""

import sys
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from common import cli
from common.errors import InputError
from common.simulation import config
from common.simulation.actor import encode_observations, load_actor
from common.simulation.evaluation import collect_episodes, iterate_steps
from common.simulation.presets import Preset
from common.simulation.results import (
    ACTION_TOLERANCE,
    BUNDLED_STORE,
    Result,
    check_record,
    check_replay,
    load_policy_factory,
    load_results,
    run_checks,
)
from common.simulation.sb3_models import build_sb3_model, get_policy_layers, load_sb3_model
from common.storage import Record, compute_file_sha256

import numpy as np
import torch

EPISODE_COUNT = 5


def load_reference_model(result: Result) -> tuple[Any, str]:
    """Return the SB3 model to compare with, and a description of its weights.

    Checkpoints are not bundled, so a bundled actor's own weights are loaded into SB3 instead.
    """
    preset = Preset(**result.record["preset"])
    actor = load_actor(result.actor_path)
    path = result.store.output_directory / "checkpoints" / result.record["checkpoint"]
    if path.exists() and compute_file_sha256(path) == actor.metadata["checkpoint_sha256"]:
        return load_sb3_model(preset, path), "the selected checkpoint"
    if result.store != BUNDLED_STORE:
        raise InputError(f"{path} is missing, or does not match the actor's checkpoint_sha256")
    model = build_sb3_model(preset, 0)
    for layer, (weight, bias) in zip(get_policy_layers(model), actor.network.layers, strict=True):
        layer.load_state_dict({"weight": torch.tensor(weight), "bias": torch.tensor(bias)})
    return model, "SB3 with the actor's weights"


def audit_actor(result: Result) -> Record:
    record = result.record
    env = result.make_env()
    make_policy = load_policy_factory(result)
    check_record(record)
    trajectories = [
        (seed, list(iterate_steps(env, make_policy, seed)))
        for seed in record["test"]["seeds"][:EPISODE_COUNT]
    ]
    check_replay(record, collect_episodes(trajectories), env)

    model, description = load_reference_model(result)
    steps = [step for _, transitions in trajectories for step in transitions]
    features = encode_observations(result.encoder, [step.observation for step in steps])
    expected_actions = model.predict(features, deterministic=True)[0]
    max_abs_error = float(np.abs(expected_actions - [step.action for step in steps]).max())
    if not max_abs_error <= ACTION_TOLERANCE:
        raise InputError(f"the actions differ from SB3's by up to {max_abs_error:.3g}")
    return {"against": description, "steps": len(steps), "largest_action_gap": max_abs_error}


def main() -> None:
    parser = cli.ArgumentParser(__doc__)
    config.add_source_flags(parser)
    args = parser.parse_args()
    results = [result for result in load_results(args.source, args.case) if result.has_actor]
    if not results:
        raise InputError("none of these results has an actor; check --case, or train first")
    output_path = results[0].store.output_directory / "simulation_actor_audit.json"
    run_checks(results, audit_actor, output_path)


if __name__ == "__main__":
    cli.run_main(main)
