"""Table rows that summarize stored results, for the report and the dashboard."""

from collections import defaultdict
from statistics import mean, stdev
from typing import TypedDict

import numpy as np

from ..reporting import TableRows, compute_bootstrap_interval
from ..storage import Record, parse_json
from .evaluation import BOOTSTRAP_RESAMPLES, format_return
from .presets import HALF_CHEETAH, MAZES, PRESET_DIRECTORY, TABULAR_ENVS, is_minigrid
from .results import Result

ENV_ORDER = (*MAZES, HALF_CHEETAH, *TABULAR_ENVS)  # other environments follow these

ResultsByMethod = dict[str, list[Result]]


class RunRow(TypedDict):
    """A row of individual_fits.csv. The `*_low` and `*_high` columns bound 95 % intervals."""

    env: str
    method: str
    seed: int | None
    source: str
    mean_return: float
    return_low: float
    return_high: float
    success: float | None
    mean_length: float
    planning_gap: float | None  # the BFS return minus this run's, paired by test seed
    gap_low: float | None
    gap_high: float | None
    selected_step: int | None
    training_cpu_s: float | None


def group_results(results: list[Result]) -> dict[str, ResultsByMethod]:
    """Group by environment and then by method, with the baselines last."""
    groups: dict[str, ResultsByMethod] = defaultdict(dict, {env_id: {} for env_id in ENV_ORDER})
    for result in sorted(results, key=lambda result: result.record["seed"] is None):
        groups[result.record["env"]].setdefault(result.method, []).append(result)
    return {env_id: methods for env_id, methods in groups.items() if methods}


def make_run_row(result: Result, methods: ResultsByMethod) -> RunRow:
    """`methods` are the results of the same environment, which may include the BFS baseline."""
    record = result.record
    summary = record["summary"]
    has_success = is_minigrid(record["env"]) or record["env"] in TABULAR_ENVS
    row: RunRow = {
        "env": record["env"],
        "method": result.method,
        "seed": record["seed"],
        "source": result.store.name,
        "mean_return": summary["mean_return"],
        "return_low": summary["interval_95"][0],
        "return_high": summary["interval_95"][1],
        "success": summary["success"] if has_success else None,
        "mean_length": summary["mean_length"],
        "planning_gap": None,
        "gap_low": None,
        "gap_high": None,
        "selected_step": record.get("selected_step"),
        "training_cpu_s": record.get("training_cpu_s"),
    }
    if "BFS" in methods and record["seed"] is not None:
        gaps = np.subtract(methods["BFS"][0].record["test"]["returns"], record["test"]["returns"])
        row["planning_gap"] = float(gaps.mean())
        row["gap_low"], row["gap_high"] = compute_bootstrap_interval(gaps, BOOTSTRAP_RESAMPLES)
    return row


def make_method_rows(methods: ResultsByMethod) -> list[Record]:
    """Return the rows of simulation_comparison.csv for one environment: means over its runs."""
    published = parse_json(PRESET_DIRECTORY / "published.json")["results"]
    rows = []
    for method, results in methods.items():
        runs: list[Record] = [dict(make_run_row(result, methods)) for result in results]
        env_id = runs[0]["env"]
        run_count = sum(run["seed"] is not None for run in runs)
        row = {"env": env_id, "method": method, "fits": run_count}
        for key in ("mean_return", "success", "mean_length", "planning_gap", "training_cpu_s"):
            row[key] = None if runs[0][key] is None else mean(run[key] for run in runs)
        row["sd_over_fits"] = stdev(run["mean_return"] for run in runs) if run_count > 1 else None
        figures = iter(published.get(f"{env_id}_{method.removesuffix('_specified')}", []))
        for key in ("published_return", "published_sd", "published_success"):
            row[key] = next(figures, None)
        row["changed_settings"] = describe_changed_settings(results[0])
        rows.append(row)
    return rows


def describe_changed_settings(result: Result) -> str:
    settings = result.record.get("overrides", {}) | result.changed_settings
    return " ".join(f"{key}={value}" for key, value in settings.items())


def compute_return_magnitude(methods: ResultsByMethod) -> float:
    """Return the largest absolute mean return, which sets the decimals of a whole table."""
    return max(
        abs(result.record["summary"]["mean_return"])
        for results in methods.values()
        for result in results
    )


def format_percentage(fraction: float | None) -> str:
    return "" if fraction is None else f"{100 * fraction:.1f} %"


def format_method(method: str) -> str:
    return method.replace("_", ", ")


def make_table(methods: ResultsByMethod) -> TableRows:
    """Return the formatted table of one environment. Columns that do not apply are empty."""
    magnitude = compute_return_magnitude(methods)

    def format_values(*values: float | None) -> str:
        return " ± ".join(format_return(value, magnitude) for value in values if value is not None)

    return [
        {
            "Method": format_method(row["method"]),
            "Runs": str(row["fits"] or ""),
            "Return": format_values(row["mean_return"], row["sd_over_fits"]),
            "Published return": format_values(row["published_return"], row["published_sd"]),
            "Success": format_percentage(row["success"]) if is_minigrid(row["env"]) else "",
            "Published success": format_percentage(row["published_success"]),
            "Episode length": "" if row["env"] == HALF_CHEETAH else f"{row['mean_length']:.1f}",
            "Gap to BFS": format_values(row["planning_gap"]),
            "CPU minutes per run": f"{cpu_s / 60:.1f}" if (cpu_s := row["training_cpu_s"]) else "",
            "Changed settings": row["changed_settings"],
        }
        for row in make_method_rows(methods)
    ]
