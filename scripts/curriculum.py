"""Train PPO on FourRooms with a curriculum that moves the starts away from the goal.

    python scripts/curriculum.py --seed 0

Writes an actor, a record and a CSV log for each run under outputs/simulations. An interrupted run
resumes from its last validation.
"""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from common import cli
from common.simulation import config
from common.simulation.presets import parse_overrides, select_presets
from common.simulation.training import train_presets


def main() -> None:
    parser = cli.ArgumentParser(__doc__)
    config.add_training_flags(parser)
    args = parser.parse_args()
    train_presets(
        select_presets(["curriculum"], args.case),
        config.get_seeds(args),
        overrides=parse_overrides(args.set),
        quick=args.quick,
        float32=args.float32,
        overwrite=args.overwrite,
        publish=args.publish,
    )


if __name__ == "__main__":
    cli.run_main(main)
