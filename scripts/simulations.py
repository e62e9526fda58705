"""Train PPO or SAC, select a checkpoint on validation episodes, and test the exported actor.

    python scripts/simulations.py --case DoorKey potential --seed 0
    python scripts/simulations.py --env CartPole-v1 --algorithm PPO --set gamma=0.99

Without --env or --preset, it trains the study's presets on two mazes and HalfCheetah; --case tuned
selects the tuned ones. Writes an actor, a record and a CSV log for each run under
outputs/simulations. An interrupted run resumes from its last validation.
"""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from common import cli
from common.simulation import config
from common.simulation.presets import (
    filter_presets,
    load_presets,
    make_env_preset,
    parse_overrides,
    select_presets,
)
from common.simulation.training import train_presets


def main() -> None:
    parser = cli.ArgumentParser(__doc__)
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--env", metavar="ID", help="any Gymnasium ID, or MODULE:ID for your own")
    source.add_argument("--preset", type=Path, metavar="FILE", help="a JSON file of presets")
    parser.add_argument("--algorithm", type=str.upper, choices=("PPO", "SAC"), help="with --env")
    config.add_training_flags(parser)
    args = parser.parse_args()
    if (args.env is None) != (args.algorithm is None):
        parser.error("--env and --algorithm must be passed together")

    if args.algorithm:
        presets = filter_presets([make_env_preset(args.env, args.algorithm)], args.case)
    elif args.preset:
        presets = filter_presets(load_presets(args.preset), args.case)
    else:
        presets = select_presets(["simulations"], args.case)
    train_presets(
        presets,
        config.get_seeds(args),
        overrides=parse_overrides(args.set),
        is_custom=bool(args.env or args.preset),
        quick=args.quick,
        float32=args.float32,
        overwrite=args.overwrite,
        publish=args.publish,
    )


if __name__ == "__main__":
    cli.run_main(main)
