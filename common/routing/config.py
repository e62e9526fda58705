"""Names, sizes and command-line flags that the routing commands share."""

import argparse
from pathlib import Path

from .. import cli

MODELS = ("seg", "reg")
# The model whose weights each learned planner uses. "seg" is the hybrid with the terrain cost.
PLANNER_MODELS = {"seg-raw": "seg", "seg": "seg", "reg": "reg"}
PLANNERS = ("exact", *PLANNER_MODELS)
SPLITS = ("train", "calibration", "validation", "test")
GRID_SIZE = 256  # cells per side of the networks' working grid, and of the training scenes
MAX_GRID_SIZE = 4_096  # cells per side that a learned planner accepts
MAX_VALIDATION_SCENES = 512


def add_model_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", choices=MODELS, required=True)


def add_scenes_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--scenes",
        type=cli.parse_tag,
        default=cli.DEFAULT_TAG,
        metavar="TAG",
        help="the --tag of prepare_routes.py (default: latest)",
    )


def add_checkpoint_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--checkpoint",
        type=Path,
        metavar="FILE",
        help="weights (default: the locally selected ones, or else the bundled ones)",
    )
