"""Freeze a map's development, held-out and rl-training cases, or write one extra split.

    python scripts/make_splits.py --seed 7 --count 2000 --out fresh.json

The standard splits go to splits/MAP/. An existing split file is never rewritten.
"""

import argparse
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from common import cli, paths
from common.errors import InputError
from common.fly.config import add_map_flag
from common.fly.navmesh import load_map
from common.fly.splits import MAX_CASES, STANDARD_SPLITS, ensure_split_file, write_split

DEFAULT_CASE_COUNT = 100


def parse_args() -> argparse.Namespace:
    parser = cli.ArgumentParser(__doc__)
    add_map_flag(parser)
    parser.add_argument(
        "--new-spawns",
        action="store_true",
        help="add standard splits for changed spawns, and keep the frozen ones",
    )
    parser.add_argument("--seed", type=cli.make_int_parser(0, 2**64), help="of the extra split")
    parser.add_argument(
        "--count",
        type=cli.make_int_parser(1, MAX_CASES),
        help=f"cases in the extra split (default: {DEFAULT_CASE_COUNT})",
    )
    parser.add_argument("--out", type=Path, metavar="FILE", help="JSON file of the extra split")
    args = parser.parse_args()
    if (args.seed is None) != (args.out is None) or (args.count and not args.out):
        parser.error("an extra split needs both --seed and --out")
    if args.new_spawns and args.out:
        parser.error("--new-spawns applies to the standard splits; remove it or --out")
    return args


def main() -> None:
    args = parse_args()
    if args.out and args.out.exists():
        raise InputError(f"{args.out} exists, and splits are never rewritten; choose a new name")
    mesh = load_map(args.map)
    print(mesh.describe_floor())
    if args.out:
        case_count = args.count or DEFAULT_CASE_COUNT
        with paths.reserve_outputs(args.out, overwrite=False):
            write_split(args.out, mesh, args.seed, case_count)
        print(f"{case_count:,} cases on {mesh.name}")
        cli.report_files(args.out)
    else:
        for name, (_, case_count) in STANDARD_SPLITS.items():
            path = ensure_split_file(mesh, name, allow_new_spawns=args.new_spawns)
            print(f"{name}: {case_count} cases on {mesh.name} in {path}")


if __name__ == "__main__":
    cli.run_main(main)
