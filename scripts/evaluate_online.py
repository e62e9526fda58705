"""Freeze the weights, then run every version and control on the same held-out cases.

    python scripts/evaluate_online.py --fresh 2000 --tag replica

Writes outputs/online/evidence-TAG.json, with a table and a figure. Each finished row is cached,
so the same command resumes after an interruption.
"""

import argparse
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import cast

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from common import cli, paths
from common.cache import CacheKey, load_or_compute_json
from common.errors import InputError
from common.fly import config, report
from common.fly.evaluation import (
    LoadedPolicy,
    compute_runtime_digest,
    evaluate_policy,
    format_summary,
    has_replaced_readout,
)
from common.fly.records import Estimate, Evidence, EvidenceRow, PairedDifferences
from common.fly.splits import MAX_CASES, Split, load_split, sample_cases
from common.fly.versions import ExperimentContext
from common.provenance import collect_provenance
from common.reporting import compute_bootstrap_interval, escape_markdown, format_markdown_table
from common.storage import write_json, write_text
from common.weights import Weights, report_weights

import numpy as np

BASELINE = "V7"  # of the other versions; a control is compared with the policy that it modifies
SHUFFLE_SEEDS = range(1, 6)
ANATOMICAL_SHUFFLE_SEEDS = range(1, 4)
LESIONS = ("Delta7", "EPG", "FC2", "PFL3-left")
FRESH_ROWS = ("V6", "V7", "V8")
FRESH_SEED = 130_947
BOOTSTRAP_RESAMPLES = 10_000
PROVENANCE_KEYS = ("command", "date", "python", "packages", "hardware", "runtime")


@dataclass(frozen=True)
class Condition:
    """How one row of the evidence is produced."""

    name: str
    version: str
    checkpoint: Path | None = None
    control: str | None = None
    shuffle_seed: int = 0
    silence: tuple[str, ...] = ()
    readout: str | None = None


def parse_args() -> argparse.Namespace:
    parser = cli.ArgumentParser(__doc__)
    add = parser.add_argument
    config.add_context_flags(parser)
    add("--split", default="held-out", help="a standard split or a file (default: held-out)")
    add("--count", type=cli.make_int_parser(2), help="cases to run (default: all)")
    add("--only", nargs="+", metavar="ROW", help="such as V7 'V7 no-brain' (default: all rows)")
    add(
        "--also",
        nargs=3,
        action="append",
        default=[],
        metavar=("VERSION", "LABEL", "FILE"),
        help="add a row for other weights; may be repeated",
    )
    add(
        "--fresh",
        type=cli.make_int_parser(0, MAX_CASES),
        default=0,
        help="also run V6, V7 and V8 on this many cases from another seed",
    )
    add("--extend", type=Path, metavar="FILE", help="evidence whose other rows are kept")
    cli.add_publish_flag(parser)
    parser.add_tag_flags()
    return parser.parse_args()


def list_standard_conditions(context: ExperimentContext) -> list[Condition]:
    conditions = [Condition(version.upper(), version) for version in config.VERSIONS]
    for version in ("v6", "v7", "v8"):
        for control in ("open-depth", "silenced", "changed-target"):
            conditions.append(Condition(f"{version.upper()} {control}", version, control=control))
    conditions.append(Condition("V7 no-brain", "v7", control="no-brain"))
    for seed in SHUFFLE_SEEDS:
        conditions.append(Condition(f"V7 shuffled {seed}", "v7", None, "shuffled", seed))
    conditions.append(Condition("V7 anatomical", "v7", readout="anatomical"))
    for seed in ANATOMICAL_SHUFFLE_SEEDS:
        name = f"V7 anatomical shuffled {seed}"
        conditions.append(Condition(name, "v7", None, "shuffled", seed, readout="anatomical"))
    for selector in LESIONS:
        if selector != "Delta7" or selector in context.connectome.type_names:
            conditions.append(Condition(f"V7 without {selector}", "v7", silence=(selector,)))
    return conditions


def select_conditions(conditions: list[Condition], names: list[str]) -> list[Condition]:
    by_name = {condition.name.lower(): condition for condition in conditions}
    for name in names:
        if name.lower() not in by_name:
            raise InputError(f"no row is named {name!r}; choose from {', '.join(by_name)}")
    return [by_name[name.lower()] for name in names]


def load_base_evidence(path: Path, context: ExperimentContext, split: Split) -> Evidence:
    """Read `path`, and check that its rows are for this map and brain and a prefix of `split`."""
    evidence = report.read_evidence(path)
    if not report.matches_context(evidence, context):
        raise InputError(
            f"{path} is for {report.format_caption(evidence)}; pass that map, brain and parameters"
        )
    stored = evidence["split"]
    prefix = split.select_range(0, min(stored["cases"], len(split.cases)))
    if prefix.fingerprint["digest"] != stored["digest"]:
        raise InputError(f"{path} has other cases than {split.name}; pass --split {stored['name']}")
    # Files of the first release have one provenance for all rows, which extending would replace.
    provenance = {key: value for key, value in evidence.items() if key in PROVENANCE_KEYS}
    for row in evidence["rows"].values():
        row.setdefault("provenance", provenance)
    return evidence


def evaluate_condition(
    context: ExperimentContext, condition: Condition, weights: Weights | None, split: Split
) -> EvidenceRow:
    changed_target = condition.control == "changed-target"
    policy = context.build_policy(
        condition.version,
        weights,
        None if changed_target else condition.control,
        condition.shuffle_seed,
        condition.silence,
        condition.readout,
    )

    def compute_row() -> EvidenceRow:
        loaded = LoadedPolicy(context.world, policy, weights)
        record = dict(evaluate_policy(loaded, split, changed_target=changed_target).record)
        episodes = cast(list[dict], record.pop("episodes"))
        # Columns are several times smaller as JSON than a record for each case.
        keys = [key for key in episodes[0] if not key.endswith("goal")]
        record["outcomes"] = {key: [episode[key] for episode in episodes] for key in keys}
        record["failures"] = [i for i, episode in enumerate(episodes) if not episode["success"]]
        record["provenance"] = collect_provenance() | {"runtime": compute_runtime_digest()}
        return cast(EvidenceRow, record)

    inputs = {
        "policy": policy.record,
        "mesh": context.world.mesh.content_digest,
        "settings": weights.record["settings"] if weights else None,
        "changed_target": changed_target,
        "split": split.fingerprint,
    }
    row = load_or_compute_json(CacheKey("evidence", inputs, compute_runtime_digest()), compute_row)
    print(f"{condition.name}, {split.name}: {format_summary(row['summary'])}", flush=True)
    return row


def get_baseline_name(row: EvidenceRow) -> str | None:
    if row["control"] == "changed-target":  # another task, so its cases do not pair
        return None
    if not report.is_control(row):
        return BASELINE
    version = row["version"].upper()
    return f"{version} anatomical" if row["control"] and has_replaced_readout(row) else version


def compute_paired_differences(
    row: EvidenceRow, baseline: EvidenceRow, baseline_name: str
) -> PairedDifferences:
    """Return mean differences over the cases that both rows have, with bootstrap intervals."""

    def estimate_difference(key: str) -> Estimate:
        pairs = zip(row["outcomes"][key], baseline["outcomes"][key], strict=False)
        differences = np.array([value - reference for value, reference in pairs], float)
        interval = compute_bootstrap_interval(differences, BOOTSTRAP_RESAMPLES)
        return {"mean": float(differences.mean()), "interval_95": interval}

    return {
        "against": baseline_name,
        "success": estimate_difference("success"),
        "duration_s": estimate_difference("duration_s"),  # a failure lasts the time limit
    }


def collect_evidence(
    context: ExperimentContext,
    conditions: list[Condition],
    split: Split,
    fresh_count: int,
    base: Evidence | None,
) -> Evidence:
    """Evaluate the `conditions` that have weights, and merge their rows into those of `base`."""
    frozen_weights = {
        condition: context.load_weights(condition.version, condition.checkpoint)
        for condition in conditions
        if condition.checkpoint or context.has_weights(condition.version)
    }
    if not frozen_weights:
        context.load_weights(conditions[0].version)  # raises, and names the training command
    for distinct_weights in {w.path: w for w in frozen_weights.values() if w}.values():
        report_weights(distinct_weights)

    rows = dict(base["rows"]) if base else {}
    training = dict(base["training"]) if base else {}
    # Conditions with one shuffle seed run together, because only the last shuffle stays in memory.
    for condition in sorted(frozen_weights, key=lambda condition: condition.shuffle_seed):
        weights = frozen_weights[condition]
        row = evaluate_condition(context, condition, weights, split)
        if fresh_count and condition.name in FRESH_ROWS:
            fresh_split = Split("fresh", sample_cases(context.world.mesh, FRESH_SEED, fresh_count))
            fresh = evaluate_condition(context, condition, weights, fresh_split)
            row["fresh"] = {
                "split": fresh["split"],
                "summary": fresh["summary"],
                "failures": fresh["failures"],
            }
        rows[condition.name] = row
        if weights and not report.is_control(row):
            training[condition.name] = weights.record

    for name, row in rows.items():
        baseline_name = get_baseline_name(row)
        if baseline_name and baseline_name != name and baseline_name in rows:
            row["paired"] = compute_paired_differences(row, rows[baseline_name], baseline_name)
    ranks = {c.name: rank for rank, c in enumerate(list_standard_conditions(context))}
    names = sorted(
        rows, key=lambda n: (report.is_control(rows[n]), rows[n]["version"], ranks.get(n, np.inf))
    )
    return {
        "map": context.world.mesh.fingerprint,
        "brain": context.connectome.fingerprint,
        "split": max((row["split"] for row in rows.values()), key=lambda split: split["cases"]),
        "runtime": compute_runtime_digest(),
        "rows": {name: rows[name] for name in names},
        "untrained": [condition.name for condition in conditions if condition.name not in rows],
        "training": {name: training[name] for name in names if name in training},
    }


def main() -> None:
    args = parse_args()
    files = [paths.ONLINE / f"evidence-{args.tag}.{suffix}" for suffix in ("json", "md", "png")]
    with paths.reserve_outputs(*files, overwrite=cli.allows_overwrite(args)):
        context = config.load_context(args)
        conditions = list_standard_conditions(context)
        if args.only:
            conditions = select_conditions(conditions, args.only)
        for version, label, file in args.also:
            conditions.append(Condition(f"{version.upper()} {label}", version.lower(), Path(file)))
        if len({condition.name for condition in conditions}) < len(conditions):
            raise InputError("two rows have the same name; give each --also its own label")
        full_split = load_split(context.world.mesh, args.split)
        split = full_split.select_range(0, args.count)
        base = load_base_evidence(args.extend, context, full_split) if args.extend else None
        evidence = collect_evidence(context, conditions, split, args.fresh, base)

        record = {**collect_provenance(), **evidence}
        table = format_markdown_table(report.build_result_rows(evidence))
        write_json(files[0], "evidence", record, indent=None)
        write_text(files[1], f"{escape_markdown(report.format_caption(evidence))}\n\n{table}\n")
        report.write_evidence_figure(files[2], evidence)
        if args.publish:
            name = f"{context.world.mesh.slug}-{context.connectome.dynamics_digest[:8]}.json"
            files.append(paths.ASSETS / "evidence" / name)
            write_json(files[-1], "evidence", record, indent=None)
    if evidence["untrained"]:
        print(f"omitted for lack of weights: {', '.join(evidence['untrained'])}")
    cli.report_files(*files)


if __name__ == "__main__":
    cli.run_main(main)
