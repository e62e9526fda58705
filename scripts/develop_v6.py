"""Develop V6 for a map: label a million states, train each width in stages, and select one.

    python scripts/develop_v6.py --widths 1024 --stages 1

Writes outputs/online/checkpoint/MAP-v6.pt, unless the selected V6 scores better. The same command
resumes after an interruption.
"""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from common import cli
from common.fly import config
from common.fly.imitation import ImitationPipeline


def main() -> None:
    parser = cli.ArgumentParser(__doc__)
    add = parser.add_argument
    config.add_context_flags(parser)
    config.add_recipe_flags(parser)
    add("--widths", type=cli.make_int_parser(2, 8_192), nargs="+", help="(default: 512 1024)")
    add(
        "--stages",
        type=cli.make_int_parser(1, 100),
        default=3,
        help="of 8,000 updates (default: 3)",
    )
    cli.add_publish_flag(parser)
    args = parser.parse_args()

    schedule = config.TRAINING_SCHEDULES[args.recipe]
    pipeline = ImitationPipeline(config.load_context(args), schedule, args.overwrite)
    with pipeline.reserve_outputs():
        selector = pipeline.train_v6_candidates(args.widths or schedule.widths, args.stages)
        name = schedule.format_selection_name("v6")
        files = selector.update_selection(selector.select_weights(), args.publish, name)
    cli.report_files(*files)


if __name__ == "__main__":
    cli.run_main(main)
