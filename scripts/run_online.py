"""Run the fly on a split of cases and score it. With no flags: V7 on the Dust2 replica.

    python scripts/run_online.py --version v7 --split development --count 8 --tag first

Writes outputs/online/run-TAG.json, a plot of the routes and a GIF of the first case.
"""

import argparse
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from common import cli, paths
from common.errors import InputError
from common.fly import config
from common.fly.brain import Brain
from common.fly.dataset import generate_dagger_examples
from common.fly.environment import ACTION_S
from common.fly.evaluation import (
    EvaluationRun,
    evaluate_policy,
    format_summary,
    format_title,
    load_policy,
)
from common.fly.plots import write_gif, write_route_plot
from common.fly.splits import load_split
from common.fly.versions import POLICY_CONTROLS, READOUTS
from common.provenance import collect_provenance
from common.storage import write_arrays, write_json
from common.weights import report_weights

import numpy as np


def parse_args() -> argparse.Namespace:
    parser = cli.ArgumentParser(__doc__)
    add = parser.add_argument
    add("--version", type=str.lower, choices=config.VERSIONS, default="v7", help="(default: v7)")
    config.add_context_flags(parser)
    add("--checkpoint", type=Path, metavar="FILE", help="weights (default: the selected ones)")
    add("--transfer", action="store_true", help="accept a checkpoint from another map or brain")
    add("--split", default="held-out", help="development, held-out (default), rl-training, a file")
    add("--count", type=cli.make_int_parser(1), help="cases to run (default: all)")
    add("--offset", type=cli.make_int_parser(0), default=0, help="cases to skip")
    add("--collect", action="store_true", help="label the visited states, for DAgger")
    add(
        "--readout",
        choices=READOUTS,
        help="anatomical: unmodified weights and left minus right PFL3, with no motor network",
    )
    add("--control", choices=(*POLICY_CONTROLS, "changed-target"))
    add("--shuffle-seed", type=cli.make_int_parser(0), default=1, help="of shuffled (default: 1)")
    for flag, purpose in (("--silence", "lesion"), ("--record", "store the rates of")):
        add(
            flag,
            action="extend",
            nargs="+",
            default=[],
            metavar="SELECTOR",
            help=f"{purpose} a type, glob or body ID (add :L or :R for a side), FC2 or PFL3-left",
        )
    parser.add_tag_flags()
    return parser.parse_args()


def write_run(path: Path, run: EvaluationRun) -> None:
    episodes = [
        {**scores, "path": episode.path.round(8).tolist()}
        for scores, episode in zip(run.record["episodes"], run.episodes, strict=True)
    ]
    record = {**collect_provenance(), **run.record, "episodes": episodes}
    write_json(path, "run", record, indent=None)


def write_rates(path: Path, run: EvaluationRun, brain: Brain) -> None:
    """Write one row of `rates` for each action, with one column for each recorded cell."""
    action_counts = [len(episode.path) - 1 for episode in run.episodes]
    case_indices = run.record["split"]["offset"] + np.arange(len(action_counts))
    arrays = {
        "rates": np.concatenate([np.asarray(episode.rates) for episode in run.episodes]),
        "cases": np.repeat(case_indices, action_counts),
        "times_s": np.concatenate([ACTION_S * np.arange(1, count + 1) for count in action_counts]),
        "body_ids": brain.connectome.body_ids[run.recorded_cells],
        "types": brain.connectome.types[run.recorded_cells],
        "instances": brain.connectome.instances[run.recorded_cells],
    }
    record = {key: value for key, value in run.record.items() if key != "episodes"}
    write_arrays(path, "rates", collect_provenance() | record, arrays)


def main() -> None:
    args = parse_args()
    if args.collect and args.split != "rl-training":
        raise InputError(f"the teacher must not label {args.split}; use --split rl-training")
    files = {suffix: paths.ONLINE / f"run-{args.tag}.{suffix}" for suffix in ("json", "png", "gif")}
    if args.record:
        files["rates"] = paths.ONLINE / f"rates-{args.tag}.npz"
    if args.collect:
        files["dagger"] = paths.ONLINE / f"dagger-{args.tag}.npz"

    with paths.reserve_outputs(*files.values(), overwrite=cli.allows_overwrite(args)):
        # Check the weights and the split first: `load_policy` may have to prepare the brain.
        context = config.load_context(args)
        mesh = context.world.mesh
        if weights := context.load_weights(args.version, args.checkpoint, args.transfer):
            report_weights(weights)
        split = load_split(mesh, args.split).select_range(args.offset, args.count)
        changed_target = args.control == "changed-target"
        loaded = load_policy(
            args.version,
            mesh,
            context.connectome,
            checkpoint=args.checkpoint,
            transfer=args.transfer,
            readout=args.readout,
            control=None if changed_target else args.control,
            shuffle_seed=args.shuffle_seed,
            silence=args.silence,
            device=args.device,
            renderer=args.renderer,
        )
        run = evaluate_policy(
            loaded, split, changed_target=changed_target, record=args.record, frame_episode_count=1
        )
        write_run(files["json"], run)
        title = format_title(run.record)
        summary = run.record["summary"]
        print(f"{title}, {split.name} cases\n{format_summary(summary)}", flush=True)
        if changed_target:
            print(f"{summary['original_successes']} episodes also passed their original goal")
        if failure := run.record["brain_checks"].get("failure"):
            print(f"this brain failed calibration: {failure}")

        brain = loaded.policy.brain
        if args.record:
            assert isinstance(brain, Brain)
            write_rates(files["rates"], run, brain)
        if args.collect:
            metadata = {"walker": run.record["weights"], "split": split.fingerprint}
            examples = generate_dagger_examples(loaded.world, run.cases, run.episodes, metadata)
            examples.save(files["dagger"])
        write_route_plot(files["png"], mesh, run)
        interfaces = brain.connectome.interfaces if isinstance(brain, Brain) else None
        assert run.episodes[0].frames
        write_gif(files["gif"], mesh, interfaces, run.episodes[0].frames, title)
    cli.report_files(*files.values())


if __name__ == "__main__":
    cli.run_main(main)
