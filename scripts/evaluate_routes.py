"""Score Seg and Reg on the test scenes, beside the exact planner and a terrain-blind route.

    python scripts/evaluate_routes.py --sides 256 --count 100

Writes outputs/routes/evaluation-TAG.json. With --docs it only writes or checks the tables in
docs/route-results.md, from the results in assets/routes.
"""

import argparse
import sys
from functools import partial
from pathlib import Path
from typing import Literal, TypedDict, cast

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from common import cli, paths
from common.provenance import collect_provenance
from common.reporting import TableRows, format_markdown_table, update_generated_blocks
from common.routing import config
from common.routing.decoders import DecoderSettings, decode_field
from common.routing.evaluation import Planner, SceneSetEvaluation, evaluate_planners
from common.routing.planners import BUNDLED_DIRECTORY, LearnedPlanner, load_weights
from common.routing.problem import COST_SCALE, Plan, Scene
from common.routing.scenes import SCENE_DIRECTORY, get_scene_path, load_scenes
from common.routing.search import compute_cost_to_go, plan_exact
from common.storage import Record, read_json, write_json
from common.weights import report_weights

import numpy as np

FORMAT_NAME = "route evaluation"
# By each planner's key in the stored results, in the order of the tables.
PLANNER_TITLES = {
    "bare": "Seg, raw logit",
    "reg": "Reg",
    "seg": "Seg, hybrid",
    "descent": "Reg's decoder, exact cost-to-go",
    "blind": "Terrain-blind",
    "exact": "Exact",
}

Subset = Literal["all", "clear"]  # "clear" is the scenes without obstacles


class Evaluation(TypedDict):
    """The stored result, which also holds the provenance."""

    device: str
    weights: dict[str, Record]  # by planner: the digest and the decoder's settings
    sizes: list[SceneSetEvaluation]


def plan_terrain_blind(scene: Scene) -> Plan:
    """Return a shortest path around the obstacles, as if the ground were flat."""
    return plan_exact(scene._replace(heights=np.zeros_like(scene.heights)))


def descend_exact_cost_to_go(scene: Scene, settings: DecoderSettings) -> Plan:
    """Run Reg's decoder on the true cost-to-go, which separates its error from the network's."""
    values = np.nan_to_num(compute_cost_to_go(scene) / COST_SCALE, posinf=0)
    return decode_field("reg", values, scene.blocked, scene.start, scene.goal, **settings)


def build_score_rows(evaluation: Evaluation, subset: Subset, with_times: bool) -> TableRows:
    rows = []
    for result in evaluation["sizes"]:
        for name in filter(result[subset].__contains__, PLANNER_TITLES):
            score = result[subset][name]
            regrets = (score["regret"]["median"], score["regret"]["p90"], score["regret"]["p99"])
            rows.append(
                {
                    "Side": str(result["scenes"]["side"]),
                    "Planner": PLANNER_TITLES[name],
                    "Valid": f"{score['valid']:,} of {score['scenes']:,}",
                    "Regret median / p90 / p99, %": " / ".join(
                        f"{100 * regret:z.2f}" for regret in regrets
                    ),
                    "Cells expanded": f"{score['mean_expanded']:,.0f}",
                    "Fallbacks": str(score["fallbacks"]) if name in ("reg", "descent") else "",
                    "Median ms": f"{score['ms']['p50']:.1f}" if with_times else "",
                }
            )
    return rows


def get_published_path(tag: str) -> Path:
    name = "evaluation" if tag == cli.DEFAULT_TAG else f"evaluation-{tag}"
    return BUNDLED_DIRECTORY / f"{name}.json"


def render_docs_block(tag: str, subset: Subset, *sides: str) -> str:
    evaluation = cast(Evaluation, read_json(get_published_path(tag), FORMAT_NAME))
    rows = build_score_rows(evaluation, subset, with_times=False)
    return format_markdown_table([row for row in rows if row["Side"] in sides])


def list_prepared_sizes(tag: str, split: str) -> list[int]:
    names = (path.stem for path in (SCENE_DIRECTORY / tag).glob(f"{split}-*.npz"))
    sizes = (name.removeprefix(f"{split}-") for name in names)
    return sorted(int(size) for size in sizes if size.isdecimal())


def parse_arguments() -> argparse.Namespace:
    parser = cli.ArgumentParser(__doc__)
    config.add_scenes_flag(parser)
    add = parser.add_argument
    for model in config.MODELS:
        add(f"--{model}", type=Path, metavar="FILE", help="weights (default: selected or bundled)")
    add("--split", choices=("test", "validation"), default="test", help="(default: test)")
    add("--sides", type=cli.make_int_parser(1), nargs="+", metavar="N", help="(default: all)")
    add("--count", type=cli.make_int_parser(1), help="use only the first scenes of each side")
    add("--docs", choices=("write", "check"))
    cli.add_device_flag(parser)
    cli.add_publish_flag(parser)
    parser.add_tag_flags()
    return parser.parse_args()


def main() -> None:
    args = parse_arguments()
    if args.docs:
        page = paths.ROOT / "docs" / "route-results.md"
        update_generated_blocks(page, "routes", render_docs_block, args.docs == "check")
        return

    output_paths = [paths.ROUTES / f"evaluation-{args.tag}.json"]
    with paths.reserve_outputs(*output_paths, overwrite=cli.allows_overwrite(args)):
        sizes = args.sides or list_prepared_sizes(args.scenes, args.split) or [config.GRID_SIZE]
        scene_sets = [
            load_scenes(get_scene_path(args.scenes, args.split, size), args.count) for size in sizes
        ]
        seg_weights = load_weights("seg", args.seg)
        reg_weights = load_weights("reg", args.reg)
        report_weights(seg_weights)
        report_weights(reg_weights)
        learned_planners = {
            "bare": LearnedPlanner("seg-raw", seg_weights, args.device),
            "seg": LearnedPlanner("seg", seg_weights, args.device),
            "reg": LearnedPlanner("reg", reg_weights, args.device),
        }
        reg_settings = learned_planners["reg"].decoder_settings
        planners: dict[str, Planner] = {
            "exact": plan_exact,
            **learned_planners,
            "descent": partial(descend_exact_cost_to_go, settings=reg_settings),
            "blind": plan_terrain_blind,
        }
        evaluation = Evaluation(
            device=args.device,
            weights={
                name: {"digest": planner.weights.digest, **planner.decoder_settings}
                for name, planner in learned_planners.items()
            },
            sizes=[evaluate_planners(planners, scenes) for scenes in scene_sets],
        )
        if args.publish:
            output_paths.append(get_published_path(args.tag))
        for path in output_paths:
            write_json(path, FORMAT_NAME, {**evaluation, **collect_provenance()}, indent=None)

    for scenes in scene_sets:
        record = scenes.record
        sources = ", ".join(record["sources"])
        print(f"side {record['side']}: {len(scenes):,} {record['split']} scenes from {sources}")
    print(format_markdown_table(build_score_rows(evaluation, "all", with_times=True)))
    cli.report_files(*output_paths)


if __name__ == "__main__":
    cli.run_main(main)
