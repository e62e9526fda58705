"""Train the small network of V2 and V3, which imitates the teacher from depth and goal bearing.

    python scripts/develop_v2.py --map de_dust2.nav

Writes outputs/online/checkpoint/MAP-v2.pt, unless the selected V2 scores better.
"""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from common import cli
from common.fly import config
from common.fly.evaluation import CheckpointSelector
from common.fly.imitation import ImitationPipeline, ImitationSettings

WIDTH = 128
LEARNING_RATE = 3e-3
DEVELOPMENT_CASE_COUNT = 32


def main() -> None:
    parser = cli.ArgumentParser(__doc__)
    config.add_context_flags(parser)
    config.add_recipe_flags(parser)
    cli.add_publish_flag(parser)
    args = parser.parse_args()

    context = config.load_context(args)
    schedule = config.TRAINING_SCHEDULES[args.recipe]
    pipeline = ImitationPipeline(context, schedule, args.overwrite)
    with pipeline.reserve_outputs():
        selector = CheckpointSelector(context, "v2", DEVELOPMENT_CASE_COUNT)
        steps = schedule.stage_steps
        settings = ImitationSettings(WIDTH, "heading", steps, LEARNING_RATE, view_only=True)
        path = pipeline.get_checkpoint_path("visual")
        pipeline.ensure_checkpoints(pipeline.ensure_imitation_data(), settings, {steps: path})
        selector.evaluate_checkpoint(path)
        name = schedule.format_selection_name("v2")
        files = selector.update_selection(selector.select_weights(), args.publish, name)
    cli.report_files(*files)


if __name__ == "__main__":
    cli.run_main(main)
