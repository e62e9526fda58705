"""Command-line flags that the simulation scripts share."""

import argparse

from .. import cli


def add_case_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--case",
        nargs="+",
        default=[],
        metavar="TEXT",
        help="select the names that contain every TEXT, such as DoorKey or potential",
    )


def add_output_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_mutually_exclusive_group()
    group.add_argument("--quick", action="store_true", help="a smoke test, in its own directory")
    group.add_argument("--publish", action="store_true", help="also copy the results to assets/")


def add_run_flags(parser: argparse.ArgumentParser) -> None:
    add_case_flag(parser)
    add_output_flags(parser)
    parser.add_argument(
        "--seed",
        type=cli.make_int_parser(0, 99_999),
        nargs="+",
        default=[0, 1, 2],
        help="training seeds (default: 0 1 2)",
    )
    parser.add_argument(
        "--overwrite", action="store_true", help="replace a stored run that has other settings"
    )


def get_seeds(args: argparse.Namespace) -> list[int]:
    return list(dict.fromkeys(args.seed))


def add_training_flags(parser: argparse.ArgumentParser) -> None:
    add_run_flags(parser)
    parser.add_argument("--float32", action="store_true", help="even if the CPU supports bfloat16")
    parser.add_argument(
        "--set",
        nargs="+",
        default=[],
        metavar="KEY=VALUE",
        help="override settings, such as learning_rate=0.001 steps=1e5; the run gets its own name",
    )


def add_source_flags(parser: argparse.ArgumentParser) -> None:
    """Add the flags that select stored results; see `results.load_results`."""
    add_case_flag(parser)
    group = parser.add_mutually_exclusive_group()
    group.add_argument(
        "--bundled",
        "--shipped",
        dest="source",
        action="store_const",
        const="bundled",
        default="all",
        help="exclude local results",
    )
    group.add_argument(
        "--quick",
        dest="source",
        action="store_const",
        const="quick",
        default="all",
        help="use the results of --quick runs instead",
    )
