"""Render the missing GIFs, and write the gallery and a dashboard that compares the methods.

    python scripts/create_simulation_dashboard.py

Writes simulation_dashboard.html, which opens from disk, and simulation_gallery.md under
outputs/simulations. Without OpenGL, the GIFs of MuJoCo environments are omitted.
"""

import sys
from pathlib import Path
from statistics import mean

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from common import cli
from common.paths import ASSETS
from common.simulation import config, report
from common.simulation.animation import (
    format_caption,
    get_gif_path,
    load_gif_metadata,
    render_missing_gifs,
    write_gallery,
)
from common.simulation.evaluation import format_return
from common.simulation.presets import MAZES, load_default_settings
from common.simulation.results import Result, load_results
from common.storage import Record, write_text

import numpy as np
from jinja2 import Environment, StrictUndefined

BASELINE_DESCRIPTIONS = {
    "BFS": "Breadth-first search on the known maze. It does not learn, and takes the fewest steps.",
    "random": "Uniformly random actions.",
    "value-iteration": "The optimal policy for the known transition table. It does not learn.",
}
ENCODER_DESCRIPTIONS = {
    "identity": "the environment's own observation",
    "fourrooms_geometry_v1": "44 geometric features of the whole maze",
    "maze_egocentric_v1": "features of the whole maze in the agent's own frame",
    "halfcheetah_scaled_v1": "the observation, scaled by typical magnitudes",
    "minigrid_one_hot_v1": "MiniGrid's usual partial view",
}


def describe_method(result: Result) -> str:
    """Explain what a method sees, what it is rewarded for, and how it was trained."""
    record = result.record
    if record["seed"] is None:
        return BASELINE_DESCRIPTIONS[record["method"]]
    steps = record["validation"][-1]["step"]
    if not result.has_actor:
        return (
            f"A table of action values, learned from {steps:,} interactions and selected on "
            f"{record['protocol']['validation_resets']:,} validation episodes."
        )
    preset = record["preset"]
    observation = ENCODER_DESCRIPTIONS[result.encoder]
    if result.encoder == "identity" and record["env"] in MAZES:
        observation = "the whole maze as a flat vector"
    sentences = [f"{preset['algorithm']}, trained for {steps:,} interactions on {observation}."]
    if preset["shaping"]:
        sentences.append("In training, it is also rewarded for getting closer to the goal.")
    else:
        sentences.append("It trains on the environment's own reward.")
    if preset["curriculum"]:
        sentences.append("Training episodes start near the goal at first.")
    defaults = load_default_settings(preset["algorithm"])
    changed_settings = [
        f"{key}={value}" for key, value in preset["settings"].items() if defaults.get(key) != value
    ]
    if changed_settings:
        sentences.append(f"Settings that differ from the defaults: {', '.join(changed_settings)}.")
    return " ".join(sentences)


def make_card(result: Result, methods: report.ResultsByMethod, y_limits: list[float]) -> Record:
    """Return the template values of one run. `points` are in percent, from the chart's top left."""
    metadata = load_gif_metadata(result)
    validation = result.record.get("validation", [])
    points = {
        row["step"]: (
            round(100 * row["step"] / validation[-1]["step"], 1),
            round(float(np.interp(row["mean_return"], y_limits, (100, 0))), 1),
        )
        for row in validation
    }
    return {
        **report.make_run_row(result, methods),
        "gif": get_gif_path(result).name,
        "caption": metadata and format_caption(result, metadata),
        "points": points,
    }


def make_task_view(methods: report.ResultsByMethod) -> Record:
    """Return the template values of one environment. All of its charts share one y-axis."""
    returns = [
        row["mean_return"]
        for results in methods.values()
        for result in results
        for row in result.record.get("validation", [])
    ]
    y_limits = [min([0, *returns]), max([1e-9, *returns])]
    trained_methods = [name for name, runs in methods.items() if runs[0].record["seed"] is not None]
    table = report.make_table(methods)
    return {
        "y_limits": y_limits,
        "magnitude": report.compute_return_magnitude(methods),
        "table": table,
        "columns": [column for column in table[0] if any(row[column] for row in table)],
        "best_method": max(
            trained_methods or methods,
            key=lambda name: mean(run.record["summary"]["mean_return"] for run in methods[name]),
        ),
        "methods": {
            method: {
                "description": describe_method(results[0]),
                "cards": [make_card(result, methods, y_limits) for result in results],
            }
            for method, results in methods.items()
        },
    }


def write_dashboard(results: list[Result], skipped_envs: dict[str, str]) -> Path:
    """`skipped_envs` gives the reason for each environment whose GIFs cannot be rendered."""
    templates = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True)
    templates.filters |= {
        "format_return": format_return,
        "format_percentage": report.format_percentage,
        "format_method": report.format_method,
    }
    source = (ASSETS / "simulation_dashboard.html").read_text(encoding="utf-8")
    groups = report.group_results(results)
    tasks = {env_id: make_task_view(methods) for env_id, methods in groups.items()}
    path = results[0].store.output_directory / "simulation_dashboard.html"
    write_text(path, templates.from_string(source).render(tasks=tasks, skipped_envs=skipped_envs))
    return path


def main() -> None:
    parser = cli.ArgumentParser(__doc__)
    config.add_source_flags(parser)
    parser.add_argument("--no-gifs", action="store_true", help="use only the GIFs that exist")
    args = parser.parse_args()

    results = load_results(args.source, args.case)
    gif_paths, skipped_envs = render_missing_gifs([] if args.no_gifs else results)
    for env_id, reason in skipped_envs.items():
        print(f"no GIFs of {env_id}: {reason}")
    gallery_path = write_gallery(load_results(args.source))
    cli.report_files(*gif_paths, gallery_path, write_dashboard(results, skipped_envs))


if __name__ == "__main__":
    cli.run_main(main)
