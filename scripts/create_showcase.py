"""Write a showcase: prepared walks and the evidence tables, for a disk or any static host.

    python scripts/create_showcase.py --versions v7 v1 --count 4 --tag talk

It shows the split's first cases, whatever their outcome, and the first case that the first version
fails. It writes outputs/online/showcase-TAG/; open its index.html.
"""

import argparse
import base64
import gzip
import json
import shutil
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import TypedDict

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from common import cli, paths
from common.errors import InputError
from common.fly import config, report
from common.fly.calibration import load_or_prepare_brain
from common.fly.environment import World
from common.fly.evaluation import has_replaced_readout
from common.fly.policy import Policy
from common.fly.records import Evidence, EvidenceRow
from common.fly.rollout import Episode, Frame, replay_episode, run_episodes
from common.fly.splits import Split, load_split
from common.fly.versions import ExperimentContext
from common.fly.viewer import (
    STATIC_DIRECTORY,
    VERSION_DESCRIPTIONS,
    TrackRecord,
    build_scene,
    encode_frame,
    list_available_versions,
    render_page,
)
from common.provenance import collect_provenance
from common.storage import Record, write_json, write_text
from common.weights import report_weights

import numpy as np
from tqdm import tqdm

DEFAULT_CASE_COUNT = 6

# The label of a control in a row's name: how a finding words it, and its definition.
CONTROLS = {
    "open-depth": ("with a blank depth image", "Every pixel of the depth image reads 60 m."),
    "silenced": ("with all synapses removed", "All weights between cells are zero."),
    "changed-target": (
        "when given another case's goal",
        "The policy is given the next case's goal, and is scored on that goal.",
    ),
    "no-brain": (
        "with the brain bypassed",
        "The heading and the cue go directly to a motor network that is trained in the same way.",
    ),
    "shuffled": (
        "with shuffled wiring and a retrained readout",
        "The edges are rewired at random, keeping each cell's number of inputs and outputs, and "
        "the brain is calibrated again. The number is the random seed.",
    ),
    "anatomical": (
        "with no trained readout",
        "The turn is the activity of the left PFL3 cells minus that of the right ones, with the "
        "original weights and no motor network.",
    ),
    "anatomical shuffled": (
        "with shuffled wiring and no trained readout",
        "The anatomical readout on rewired edges, which tests whether the real wiring matters.",
    ),
    "without": ("with one cell type silenced", "The named cells are held at a rate of zero."),
}
HEADLINE_CONTROLS = ("silenced", "no-brain", "shuffled", "anatomical", "anatomical shuffled")

COLUMN_DEFINITIONS = {
    "Goals": "Cases in which the fly came within 2 m of the goal in at most 120 s.",
    "95 % interval": "The Wilson interval of that success rate, in percent.",
    "Successful mean, s": "The mean time of the successful cases.",
    "Capped mean, s": "The mean time of all cases, counting a failure as 120 s.",
    "SPL": "Success weighted by path length: 1 is the shortest path in every case.",
    "Against": "The row that the next two columns are compared with, on the same cases.",
    "Goals, points": "The difference in success rate, in percentage points, with a 95 % bootstrap "
    "interval.",
    "Time, s": "The difference in capped mean time, with a 95 % bootstrap interval.",
    "Note": "Map-assisted versions are given the shortest route. Calibration checks whether PFL3's "
    "left-right difference follows the heading error, and the adapter error is the angle by which "
    "the motor network misreads it.",
}


class WalkSummary(TypedDict):
    file: str  # relative to the showcase's directory
    success: bool
    duration_s: float


class ShowcaseCase(TypedDict):
    number: int  # index in the split
    walks: dict[str, WalkSummary]  # by version


def parse_args() -> argparse.Namespace:
    parser = cli.ArgumentParser(__doc__)
    parser.add_argument(
        "--versions",
        nargs="+",
        type=str.lower,
        choices=config.VERSIONS,
        metavar="V",
        help="the page opens with the first (default: all that have weights, starting with v7)",
    )
    config.add_context_flags(parser)
    parser.add_argument(
        "--split", default="held-out", help="development, held-out (default), rl-training or a file"
    )
    parser.add_argument(
        "--count",
        type=cli.make_int_parser(1),
        help=f"first cases to show (default: {DEFAULT_CASE_COUNT})",
    )
    parser.add_argument(
        "--evidence",
        type=Path,
        metavar="FILE",
        help="from evaluate_online.py (default: this tag's, else the newest, else the bundled one)",
    )
    parser.add_tag_flags()
    return parser.parse_args()


def select_evidence(
    context: ExperimentContext, path: Path | None, tag: str
) -> tuple[Path, Evidence] | None:
    """Return the evidence in `path`, or else the best match for `tag`, the map and the brain."""
    tagged_path = paths.ONLINE / f"evidence-{tag}.json"
    if path or (tag != cli.DEFAULT_TAG and tagged_path.exists()):
        evidence = report.read_evidence(path or tagged_path)
        if report.matches_context(evidence, context):
            return path or tagged_path, evidence
        if path:
            raise InputError(
                f"{path} is for {report.format_caption(evidence)}; pass that map and brain"
            )
    return report.find_evidence(context)


def get_control_label(row: EvidenceRow) -> str:
    """Return the key of `row` in `CONTROLS`, or an empty string for an unmodified version."""
    labels = ["anatomical"] if has_replaced_readout(row) else []
    if row["control"]:
        labels.append(row["control"])
    return "without" if row["silenced_types"] else " ".join(labels)


def format_successes(rows: list[EvidenceRow]) -> str:
    """Format the range of successes in `rows`, such as "1 to 3 of 100"."""
    summaries = sorted((row["summary"] for row in rows), key=lambda s: s["successes"] / s["cases"])
    lowest, highest = (
        f"{s['successes']:,} of {s['cases']:,}" for s in (summaries[0], summaries[-1])
    )
    return lowest if lowest == highest else f"between {lowest} and {highest}"


def list_findings(evidence: Evidence, first_version: str) -> list[str]:
    """Return the main results as sentences, starting with that of `first_version`."""
    rows = evidence["rows"]
    findings = []
    for version in dict.fromkeys([first_version, "v7", "v8", "v1"]):
        if row := rows.get(version.upper()):
            description = VERSION_DESCRIPTIONS[version]
            successes = format_successes([row])
            findings.append(f"{version.upper()} ({description}) reaches {successes} goals.")
    for label in HEADLINE_CONTROLS:
        matches = [
            r for r in rows.values() if (r["version"], get_control_label(r)) == ("v7", label)
        ]
        if matches:
            findings.append(f"V7 {CONTROLS[label][0]} reaches {format_successes(matches)}.")
    return findings


def describe_evidence(evidence: Evidence, policies: list[Policy]) -> Record:
    """Return the variables of the page's evidence section."""
    rows = evidence["rows"]
    table = dict(zip(rows, report.build_result_rows(evidence), strict=True))
    labels = {name: get_control_label(row) for name, row in rows.items()}
    weights_digests = {p.record["version"].upper(): p.record["weights"] for p in policies}
    return {
        "caption": report.format_caption(evidence),
        "findings": list_findings(evidence, policies[0].record["version"]),
        "version_rows": [table[name] for name in rows if not labels[name]],
        "control_rows": [table[name] for name in rows if labels[name]],
        "versions": sorted({row["version"] for row in rows.values()}),
        "controls": {
            label: text for label, (_, text) in CONTROLS.items() if label in labels.values()
        },
        "columns": COLUMN_DEFINITIONS,
        "other_weights": [
            name
            for name, digest in weights_digests.items()
            if name in rows and rows[name]["weights"] != digest
        ],
    }


def write_track(path: Path, policy: Policy, frames: Iterable[Frame]) -> None:
    """Write a script, because a page that is opened from disk cannot load other data files."""
    track = TrackRecord(policy=policy.record, frames=[encode_frame(frame) for frame in frames])
    packed = gzip.compress(json.dumps(track, separators=(",", ":")).encode(), 6, mtime=0)
    write_text(path, f'document.currentScript.packed = "{base64.b64encode(packed).decode()}";\n')


def write_walks(
    directory: Path,
    world: World,
    policies: list[Policy],
    split: Split,
    first_episodes: dict[int, Episode],
) -> list[ShowcaseCase]:
    """Write each policy's walks of the cases in `first_episodes`, which are the first policy's."""
    cases = [ShowcaseCase(number=index, walks={}) for index in first_episodes]
    states = split.cases.take(np.array(list(first_episodes)))
    for policy in tqdm(policies, "recording", unit="version", leave=False, delay=2, disable=None):
        version = policy.record["version"]
        if policy is policies[0]:
            episodes = list(first_episodes.values())
        else:
            episodes = run_episodes(world, policy, states, frame_episode_count=len(states))
        for index, (case, episode) in enumerate(zip(cases, episodes, strict=True)):
            state = states.take(slice(index, index + 1))
            file = f"walks/{case['number']}-{version}.js"
            frames = episode.frames or replay_episode(world, policy, state, episode)
            write_track(directory / file, policy, frames)
            case["walks"][version] = WalkSummary(
                file=file, success=episode.success, duration_s=episode.duration_s
            )
    return cases


def remove_stale_walks(directory: Path, cases: list[ShowcaseCase]) -> None:
    """Remove the walks of an earlier showcase, and keep any files that the user has added."""
    current = {directory / walk["file"] for case in cases for walk in case["walks"].values()}
    for path in set(directory.glob("walks/*-v[1-8].js")) - current:
        path.unlink()


def create_showcase(args: argparse.Namespace, directory: Path) -> None:
    context = config.load_context(args)
    world = context.world
    split = load_split(world.mesh, args.split)
    count = args.count or min(DEFAULT_CASE_COUNT, len(split.cases))
    split.select_range(0, count)  # raises if the split is too small
    evidence = select_evidence(context, args.evidence, args.tag)
    versions = list(dict.fromkeys(args.versions or list_available_versions(context)))
    weights = {version: context.load_weights(version) for version in versions}
    for version_weights in filter(None, weights.values()):
        report_weights(version_weights)
    policies = [context.build_policy(version, weights[version]) for version in versions]

    episodes = run_episodes(world, policies[0], split.cases, frame_episode_count=count)
    failures = [index for index, episode in enumerate(episodes) if not episode.success]
    first_episodes = {index: episodes[index] for index in sorted({*range(count), *failures[:1]})}
    cases = write_walks(directory, world, policies, split, first_episodes)

    warning = ""
    if args.map and args.map.suffix.lower() != ".toml":  # most meshes come from the game
        warning = (
            f"This showcase holds the geometry of {world.mesh.name}. If that mesh is Valve's, do "
            "not publish the showcase without their permission."
        )
    html = render_page(
        "showcase.html",
        build_scene(world.mesh, load_or_prepare_brain(context.connectome, context.device)),
        versions=versions,
        cases=cases,
        split=split.fingerprint,
        count=count,
        failure_count=len(failures),
        evidence=evidence and describe_evidence(evidence[1], policies),
        warning=warning,
    )
    contents = {
        "split": split.fingerprint,
        "policies": [policy.record for policy in policies],
        "cases": cases,
        "evidence": evidence and evidence[0].name,
    }
    metadata = {**collect_provenance(), **context.fingerprint}
    write_json(directory / "showcase.json", "showcase", metadata | contents)
    shutil.copytree(STATIC_DIRECTORY, directory / "static", dirs_exist_ok=True)
    write_text(directory / "index.html", html)
    remove_stale_walks(directory, cases)

    for version in versions:
        successes = sum(case["walks"][version]["success"] for case in cases)
        print(f"{version.upper()} reaches the goal in {successes} of the {len(cases)} cases shown")
    if evidence:
        print(f"the tables are from {evidence[0]}")
    if warning:
        print(f"warning: {warning}", file=sys.stderr)


def main() -> None:
    args = parse_args()
    index_path = paths.ONLINE / f"showcase-{args.tag}" / "index.html"
    with paths.reserve_outputs(index_path, overwrite=cli.allows_overwrite(args)):
        create_showcase(args, index_path.parent)
    cli.report_files(index_path)


if __name__ == "__main__":
    cli.run_main(main)
