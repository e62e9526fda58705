"""Train the sensory adapter of V6 or V7 on labeled examples.

    python scripts/train_online.py --data outputs/online/imitation-initial.npz --tag my-v6

Writes outputs/online/checkpoint/TAG.pt. The same command resumes after an interruption.
"""

import argparse
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from common import cli, paths
from common.devices import require_device
from common.errors import InputError
from common.fly.imitation import ImitationSettings, train_adapter
from common.weights import Weights, report_weights, save_with_backup


def parse_args() -> argparse.Namespace:
    parser = cli.ArgumentParser(__doc__)
    add = parser.add_argument
    parse_fraction = cli.make_float_parser(0, 1)
    add("--data", type=Path, nargs="+", required=True, metavar="FILE", help="examples of one map")
    add("--resume", type=Path, metavar="FILE", help="weights to start from")
    add("--width", type=cli.make_int_parser(2, 8_192), help="(default: 1024, or as resumed)")
    add(
        "--frame",
        choices=("map", "heading"),
        help="reference frame of the output direction (default: map, or as resumed)",
    )
    add("--steps", type=cli.make_int_parser(1), default=8_000, help="updates (default: 8000)")
    add("--lr", type=parse_fraction, default=1e-3, help="initial learning rate (default: 0.001)")
    add(
        "--dagger-fraction",
        type=parse_fraction,
        default=0.0,
        help="fraction of each batch that is drawn from DAgger data (default: 0)",
    )
    add("--seed", type=cli.make_int_parser(0), default=130_941, help="(default: 130941)")
    cli.add_device_flag(parser)
    parser.add_tag_flags()
    return parser.parse_args()


def main() -> None:
    args = parse_args()
    require_device(args.device)
    output_path = paths.CHECKPOINTS / f"{args.tag}.pt"
    with paths.reserve_outputs(output_path, overwrite=cli.allows_overwrite(args)):
        architecture = {name: value for name in ("width", "frame") if (value := vars(args)[name])}
        parent = Weights.load(args.resume, "sensory adapter") if args.resume else None
        if parent:
            for name in ("width", "frame"):
                stored = parent.record["settings"][name]
                if architecture.setdefault(name, stored) != stored:
                    raise InputError(f"{args.resume} has {name}={stored}; remove --{name}")
            report_weights(parent)
        settings = ImitationSettings(
            **architecture,
            steps=args.steps,
            lr=args.lr,
            dagger_fraction=args.dagger_fraction,
            seed=args.seed,
        )
        # An existing latest.pt can hold an earlier run, a PPO run, or this run's --resume input.
        save = Weights.save if args.overwrite else save_with_backup
        outputs = {args.steps: output_path}
        record = train_adapter(args.data, settings, outputs, parent, args.device, save).record
    print(
        f"{args.steps:,} updates on {record['fitting_rows']:,} rows of {record['map']['name']}; "
        f"loss {record['validation_error']:.4f} on {record['validation_rows']:,} validation rows"
    )
    cli.report_files(output_path)


if __name__ == "__main__":
    cli.run_main(main)
