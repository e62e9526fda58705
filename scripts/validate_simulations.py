"""Check each record's hashes, summary and selection, and replay all of its test episodes.

    python scripts/validate_simulations.py --case DoorKey

Replayed episodes must equal the stored ones. For continuous actions recorded on another CPU or
with other packages, the replayed return is only reported. Writes
outputs/simulations/simulation_validation.json, and fails if any result does.
"""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from common import cli
from common.errors import InputError
from common.simulation import config
from common.simulation.evaluation import run_episodes
from common.simulation.results import (
    ACTION_TOLERANCE,
    Result,
    check_record,
    check_replay,
    load_policy_factory,
    load_results,
    run_checks,
)
from common.storage import Record

import numpy as np


def validate_result(result: Result) -> Record:
    record = result.record
    env = result.make_env()
    make_policy = load_policy_factory(result)
    check_record(record)
    if result.has_actor:
        policy = make_policy(env, 0)
        observations = np.array(record["prefix"]["observations"], np.float32)
        actions = [policy(observation) for observation in observations]
        max_abs_error = np.abs(np.subtract(actions, record["prefix"]["actions"])).max()
        if not max_abs_error <= ACTION_TOLERANCE:
            raise InputError(f"the actor differs from the stored actions by {max_abs_error:.3g}")
    replay = run_episodes(env, make_policy, record["test"]["seeds"])
    check_replay(record, replay, env)
    return {
        "episodes": len(replay["seeds"]),
        "recorded_return": record["summary"]["mean_return"],
        "replayed_return": float(np.mean(replay["returns"])),
    }


def main() -> None:
    parser = cli.ArgumentParser(__doc__)
    config.add_source_flags(parser)
    args = parser.parse_args()
    results = load_results(args.source, args.case)
    output_path = results[0].store.output_directory / "simulation_validation.json"
    run_checks(results, validate_result, output_path)


if __name__ == "__main__":
    cli.run_main(main)
