"""Develop V7 for a map by DAgger. If the map has no V6, first train width 512 for one stage.

    python scripts/develop_v7.py --map de_mirage.nav

Writes outputs/online/checkpoint/MAP-v7.pt, unless the selected V7 scores better. The same command
resumes after an interruption.
"""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from common import cli, paths
from common.fly import config
from common.fly.dataset import generate_dagger_examples, read_examples_record
from common.fly.evaluation import CheckpointSelector
from common.fly.imitation import ImitationPipeline, ImitationSettings
from common.fly.rollout import run_episodes
from common.fly.splits import load_extended_split
from common.fly.versions import find_weights
from common.storage import Record
from common.weights import Weights, report_weights

DAGGER_FRACTION = 0.5  # of each batch


def ensure_v6(pipeline: ImitationPipeline) -> Path:
    """Return the selected V6, after training one if there is none."""
    name = pipeline.schedule.format_selection_name("v6")
    if path := find_weights(pipeline.context.world.mesh, name):
        return path
    selector = pipeline.train_v6_candidates(pipeline.schedule.widths[:1], stage_count=1)
    return selector.update_selection(selector.select_weights(), name=name)[0]


def ensure_dagger_data(pipeline: ImitationPipeline, behavior_path: Path, round_index: int) -> Path:
    """Run the policy in `behavior_path` on this round's training cases, and label its states."""
    context = pipeline.context
    schedule = pipeline.schedule
    mesh = context.world.mesh
    count = schedule.round_episode_count
    split = load_extended_split(mesh, "rl-training", (round_index + 1) * count)
    split = split.select_range(round_index * count, count)
    policy = context.build_policy("v7", context.load_weights("v7", behavior_path))
    metadata = {"walker": policy.record["weights"], "split": split.fingerprint}

    def read_settings(path: Path) -> Record:
        record = read_examples_record(path)
        return record | {"brain": record.get("dynamics", record["brain"]["digest"])}

    path = paths.ONLINE / f"dagger-{mesh.slug}-{schedule.name}-round{round_index + 1}.npz"
    dynamics_digest = context.connectome.dynamics_digest
    if not pipeline.is_current(path, read_settings, metadata | {"brain": dynamics_digest}):
        episodes = run_episodes(context.world, policy, split.cases, schedule.round_timeout_s)
        metadata |= context.fingerprint | {"dynamics": dynamics_digest}
        generate_dagger_examples(context.world, split.cases, episodes, metadata).save(path)
    return path


def run_dagger(pipeline: ImitationPipeline, v6_path: Path, round_count: int) -> CheckpointSelector:
    """Collect, label and train in rounds. Each round continues from the last one's best weights."""
    schedule = pipeline.schedule
    selector = CheckpointSelector(pipeline.context, "v7", schedule.development_case_count)
    v6 = Weights.load(v6_path, "sensory adapter")
    report_weights(v6)
    data_paths = pipeline.ensure_imitation_data()
    learning_rates = schedule.round_learning_rates
    parent_path = v6_path
    for index in range(round_count):
        data_paths.append(ensure_dagger_data(pipeline, parent_path, index))
        settings = ImitationSettings(
            width=v6.record["settings"]["width"],
            frame=v6.record["settings"]["frame"],
            steps=schedule.round_checkpoint_steps[-1],
            lr=learning_rates[min(index, len(learning_rates) - 1)],
            dagger_fraction=DAGGER_FRACTION,
        )
        output_paths = {
            steps: pipeline.get_checkpoint_path(f"round{index + 1}-{steps}")
            for steps in schedule.round_checkpoint_steps
        }
        pipeline.ensure_checkpoints(data_paths, settings, output_paths, parent_path)
        for path in output_paths.values():
            selector.evaluate_checkpoint(path)
        parent_path = selector.get_best_path(list(output_paths.values()))
    return selector


def main() -> None:
    parser = cli.ArgumentParser(__doc__)
    config.add_context_flags(parser)
    config.add_recipe_flags(parser)
    parser.add_argument("--rounds", type=cli.make_int_parser(1, 30), help="of DAgger (default: 3)")
    cli.add_publish_flag(parser)
    args = parser.parse_args()

    schedule = config.TRAINING_SCHEDULES[args.recipe]
    pipeline = ImitationPipeline(config.load_context(args), schedule, args.overwrite)
    with pipeline.reserve_outputs():
        round_count = args.rounds or len(schedule.round_learning_rates)
        selector = run_dagger(pipeline, ensure_v6(pipeline), round_count)
        name = schedule.format_selection_name("v7")
        files = selector.update_selection(selector.select_weights(), args.publish, name)
    cli.report_files(*files)


if __name__ == "__main__":
    cli.run_main(main)
