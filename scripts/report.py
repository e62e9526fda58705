"""Tabulate the results beside the published figures, compare methods, and plot learning curves.

    python scripts/report.py
    python scripts/report.py --case DoorKey --compare PPO_tuned PPO_sparse

Writes results.md, three CSV files and learning_curves.png under outputs/simulations.
"""

import math
import sys
from itertools import combinations
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from common import cli, paths
from common.errors import InputError
from common.plotting import DARK_GRAY, save_figure
from common.reporting import (
    escape_markdown,
    format_markdown_table,
    update_generated_blocks,
    write_csv,
)
from common.simulation import config
from common.simulation.evaluation import format_return
from common.simulation.report import (
    ResultsByMethod,
    format_method,
    group_results,
    make_method_rows,
    make_run_row,
    make_table,
)
from common.simulation.results import BUNDLED_STORE, load_results
from common.storage import Record, write_text

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure
from scipy.special import stdtrit

RESULTS_PAGE = paths.ROOT / "docs" / "simulation-results.md"
PLOT_COLUMNS = 3


def compute_paired_difference(first: np.ndarray, second: np.ndarray) -> tuple[float, float]:
    """Return the mean of `first - second` and the half-width of its 95 % interval.

    Both are (runs, episodes) returns on the same test seeds. The variance of the mean is that of
    the paired differences over episodes, plus that of each method over its runs. The interval is
    Student's t with Welch-Satterthwaite degrees of freedom.
    """
    differences = first.mean(axis=0) - second.mean(axis=0)
    samples = [x for x in (differences, first.mean(axis=1), second.mean(axis=1)) if len(x) > 1]
    variances = np.array([sample.var(ddof=1) / len(sample) for sample in samples])
    total_variance = variances.sum()
    if total_variance == 0:
        return float(differences.mean()), 0.0
    sample_degrees = [len(sample) - 1 for sample in samples]
    degrees = 1 / ((variances / total_variance) ** 2 / sample_degrees).sum()
    return float(differences.mean()), float(stdtrit(degrees, 0.975) * np.sqrt(total_variance))


def compare_methods(env_id: str, methods: ResultsByMethod, first: str, second: str) -> Record:
    first_returns, second_returns = (
        np.array([result.record["test"]["returns"] for result in methods[method]])
        for method in (first, second)
    )
    difference, half_width = compute_paired_difference(first_returns, second_returns)
    return {
        "env": env_id,
        "first_method": first,
        "second_method": second,
        "first_runs": len(first_returns),
        "second_runs": len(second_returns),
        "episodes": first_returns.shape[1],
        "difference": difference,
        "difference_low": difference - half_width,
        "difference_high": difference + half_width,
    }


def describe_comparison(row: Record) -> str:
    keys = "difference", "difference_low", "difference_high"
    magnitude = max(abs(row[key]) for key in keys)
    difference, low, high = (format_return(row[key], magnitude) for key in keys)
    return (
        f"{row['env']}: {row['first_method']} minus {row['second_method']} is {difference} "
        f"(95 % interval {low} to {high}; {row['first_runs']} and {row['second_runs']} runs, "
        f"{row['episodes']} paired episodes)"
    )


def plot_learning_curves(path: Path, groups: dict[str, ResultsByMethod]) -> None:
    column_count = min(PLOT_COLUMNS, len(groups))
    row_count = math.ceil(len(groups) / column_count)
    figure = Figure(figsize=(1 + 4 * column_count, 3.8 * row_count), layout="constrained")
    for number, (env_id, methods) in enumerate(groups.items(), 1):
        axes = figure.add_subplot(row_count, column_count, number, xlabel="interactions")
        axes.set_title(env_id, parse_math=False)
        for index, (method, results) in enumerate(methods.items()):
            color = colormaps["tab10"](index % 10)
            for result in results:
                label = format_method(method) if result is results[0] else None
                if validation := result.record.get("validation"):
                    points = np.array([(row["step"], row["mean_return"]) for row in validation])
                    axes.plot(*points.T, ".-", color=color, lw=1, ms=2, label=label)
                elif method != "random":
                    level = result.record["summary"]["mean_return"]
                    axes.axhline(level, color=DARK_GRAY, ls=":", lw=1, label=f"{label} (test)")
        axes.ticklabel_format(axis="x", scilimits=(0, 0))
        if axes.lines:
            axes.legend(fontsize=7)
    figure.supylabel("mean validation return, one line per run", fontsize=10)
    save_figure(figure, path)


def main() -> None:
    parser = cli.ArgumentParser(__doc__)
    config.add_source_flags(parser)
    parser.add_argument(
        "--compare", nargs=2, metavar="METHOD", help="print the paired difference of two methods"
    )
    parser.add_argument(
        "--docs", choices=("write", "check"), help="only the docs' tables, from bundled records"
    )
    args = parser.parse_args()

    if args.docs:
        groups = group_results(load_results("bundled"))
        update_generated_blocks(
            RESULTS_PAGE,
            "simulations",
            lambda env_id: format_markdown_table(make_table(groups[env_id])),
            check_only=args.docs == "check",
        )
        return

    results = load_results(args.source, args.case)
    groups = group_results(results)
    bundled_count = sum(result.store == BUNDLED_STORE for result in results)
    blocks = [
        "# Simulations (quick runs)" if args.source == "quick" else "# Simulations",
        f"{bundled_count} bundled and {len(results) - bundled_count} local results.",
    ]
    for env_id, methods in groups.items():
        blocks += [f"## {escape_markdown(env_id)}", format_markdown_table(make_table(methods))]
    if args.compare:
        comparisons = [
            describe_comparison(compare_methods(env_id, methods, *args.compare))
            for env_id, methods in groups.items()
            if set(args.compare) <= set(methods)
        ]
        if not comparisons:
            names = ", ".join(dict.fromkeys(result.method for result in results))
            raise InputError(
                f"no environment has both {' and '.join(args.compare)}; the methods are {names}"
            )
        blocks += ["## Paired differences", *comparisons]
    text = "\n\n".join(blocks) + "\n"

    tables = {
        "simulation_comparison.csv": [
            row for methods in groups.values() for row in make_method_rows(methods)
        ],
        "individual_fits.csv": [
            dict(make_run_row(result, methods))
            for methods in groups.values()
            for runs in methods.values()
            for result in runs
        ],
        "paired_differences.csv": [
            compare_methods(env_id, methods, *pair)
            for env_id, methods in groups.items()
            for pair in combinations(methods, 2)
        ],
    }
    directory = results[0].store.output_directory
    write_text(directory / "results.md", text)
    plot_learning_curves(directory / "learning_curves.png", groups)
    print(text)
    cli.report_files(directory / "results.md", directory / "learning_curves.png")
    for name, rows in tables.items():
        if rows:
            write_csv(directory / name, rows)
            cli.report_files(directory / name)
        else:  # a single method has no pairs, and an earlier report's would be out of date
            (directory / name).unlink(missing_ok=True)


if __name__ == "__main__":
    cli.run_main(main)
