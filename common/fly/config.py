"""Flags that the fly's commands share, and the training schedules that --recipe selects."""

import argparse
from dataclasses import dataclass
from pathlib import Path

from ..cli import add_device_flag
from .connectome_parameters import add_parameter_flags, read_parameter_flags
from .renderer import DEFAULT_RENDERER, RENDERER_BACKENDS
from .versions import VERSION_SPECS, ExperimentContext

VERSIONS = tuple(VERSION_SPECS)
DEFAULT_SCHEDULE = "tuned"


@dataclass(frozen=True)
class TrainingSchedule:
    """How V2, V6 and V7 are trained and selected."""

    name: str
    frame: str  # the reference frame of the network's output: "map" or "heading"
    development_case_count: int
    round_episode_count: int  # episodes that each DAgger round collects
    round_timeout_s: float
    round_learning_rates: tuple[float, ...]  # one for each round
    round_checkpoint_steps: tuple[int, ...]  # updates after which a round stores a candidate
    widths: tuple[int, ...] = (512, 1_024)
    stage_steps: int = 8_000  # updates in each stage of V6
    data_fraction: float = 1.0  # of the million imitation examples

    def format_selection_name(self, version: str) -> str:
        """Commands load only the default schedule's selection without --checkpoint."""
        return version if self.name == DEFAULT_SCHEDULE else f"{self.name}-{version}"


TRAINING_SCHEDULES = {
    "tuned": TrainingSchedule(
        name="tuned",
        frame="map",
        development_case_count=1_000,
        round_episode_count=3_000,
        round_timeout_s=45,
        round_learning_rates=(4e-4, 3e-4, 2e-4),
        round_checkpoint_steps=(1_000,),
    ),
    "specified": TrainingSchedule(
        name="specified",
        frame="heading",
        development_case_count=32,
        round_episode_count=128,
        round_timeout_s=120,
        round_learning_rates=(3e-4, 1.5e-4, 1e-4),
        round_checkpoint_steps=(4_000, 8_000),
    ),
    "trial": TrainingSchedule(
        name="trial",
        frame="map",
        development_case_count=8,
        round_episode_count=8,
        round_timeout_s=5,
        round_learning_rates=(3e-4, 1e-4),
        round_checkpoint_steps=(10, 20),
        widths=(32, 64),
        stage_steps=40,
        data_fraction=0.002,
    ),
}


def add_map_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--map",
        type=Path,
        metavar="FILE",
        help="a .nav, awpy .json or .toml file (default: the Dust2 replica)",
    )


def add_connectome_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--connectome",
        type=Path,
        metavar="DIR",
        help="MaleCNS tables, or a neuPrint or Codex CSV export (default: the model circuit)",
    )


def add_renderer_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--renderer",
        choices=RENDERER_BACKENDS,
        default=DEFAULT_RENDERER,
        help="for depth images (default: %(default)s)",
    )


def add_context_flags(parser: argparse.ArgumentParser) -> None:
    """Add the flags that `load_context` reads."""
    add_map_flag(parser)
    add_connectome_flag(parser)
    add_parameter_flags(parser)
    add_device_flag(parser)
    add_renderer_flag(parser)


def load_context(args: argparse.Namespace) -> ExperimentContext:
    parameters = read_parameter_flags(args)
    context = ExperimentContext.load(
        args.map, args.connectome, args.device, args.renderer, parameters
    )
    if args.map:
        print(context.world.mesh.describe_floor(), flush=True)
    return context


def add_recipe_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--recipe",
        choices=TRAINING_SCHEDULES,
        default=DEFAULT_SCHEDULE,
        help="specified: the original schedule; trial: a check that takes seconds (default: tuned)",
    )
    parser.add_argument(
        "--overwrite", action="store_true", help="repeat steps whose files have other settings"
    )
