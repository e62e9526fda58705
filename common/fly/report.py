"""Find stored evidence, and present its rows as a table and a figure."""

from pathlib import Path
from typing import cast

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ..paths import ASSETS, ONLINE
from ..plotting import BLUE, GRAY, ORANGE, save_figure
from ..reporting import TableRows
from ..storage import read_json
from .evaluation import has_replaced_readout
from .records import Estimate, Evidence, EvidenceRow, Summary
from .versions import ExperimentContext, is_same_brain


def read_evidence(path: Path) -> Evidence:
    return cast(Evidence, read_json(path, "evidence"))


def find_evidence(context: ExperimentContext) -> tuple[Path, Evidence] | None:
    """Return the newest local evidence for this map and brain, or else the bundled evidence."""
    local_paths = sorted(ONLINE.glob("evidence-*.json"), key=lambda path: -path.stat().st_mtime)
    for path in (*local_paths, *sorted(ASSETS.glob("evidence/*.json"))):
        evidence = read_evidence(path)
        if matches_context(evidence, context):
            return path, evidence
    return None


def matches_context(evidence: Evidence, context: ExperimentContext) -> bool:
    is_same_map = evidence["map"]["digest"] == context.world.mesh.digest
    return is_same_map and is_same_brain(evidence["brain"], context.connectome.fingerprint)


def is_control(row: EvidenceRow) -> bool:
    return bool(row["control"] or row["silenced_types"] or has_replaced_readout(row))


def format_caption(evidence: Evidence) -> str:
    split = evidence["split"]
    return (
        f"{evidence['map']['name']} with {evidence['brain']['name']}, "
        f"{split['cases']:,} {split['name']} cases"
    )


def format_scores(summary: Summary) -> dict[str, str]:
    """Return the table cells of `summary`, by column name."""
    lower, upper = summary["interval_95"]
    mean_success_s = summary["mean_success_s"]
    return {
        "Goals": f"{summary['successes']:,} of {summary['cases']:,}",
        "95 % interval": f"{100 * lower:.1f} to {100 * upper:.1f}",
        "Successful mean, s": "" if mean_success_s is None else f"{mean_success_s:.1f}",
        "Capped mean, s": f"{summary['capped_mean_s']:.1f}",
        "SPL": f"{summary['spl']:.3f}",
    }


def build_result_rows(evidence: Evidence) -> TableRows:
    table = []
    for name, row in evidence["rows"].items():
        paired = row.get("paired")
        table.append(
            {
                "Policy": name,
                **format_scores(row["summary"]),
                "Against": paired["against"] if paired else "",
                "Goals, points": _format_difference(paired["success"], 100, 0) if paired else "",
                "Time, s": _format_difference(paired["duration_s"], 1, 1) if paired else "",
                "Note": _format_note(row, evidence["split"]["cases"]),
            }
        )
    return table


def write_evidence_figure(path: Path, evidence: Evidence) -> None:
    rows = evidence["rows"]
    figure = Figure(figsize=(11, 1.5 + 0.25 * len(rows)), layout="constrained")
    rate_axes, success_axes, time_axes = figure.subplots(1, 3, sharey=True)
    labels = []
    for index, (name, row) in enumerate(rows.items()):
        summary = row["summary"]
        color = ORANGE if is_control(row) else BLUE
        success_rate = Estimate(
            mean=summary["successes"] / summary["cases"], interval_95=summary["interval_95"]
        )
        _draw_estimate(rate_axes, index, success_rate, 100, color)
        if "paired" in row:
            _draw_estimate(success_axes, index, row["paired"]["success"], 100, color)
            _draw_estimate(time_axes, index, row["paired"]["duration_s"], 1, color)
        notes = ["map-assisted"] if row["map_assisted"] else []
        if summary["cases"] < evidence["split"]["cases"]:
            notes.append(f"{summary['cases']:,} cases")
        labels.append(f"{name} ({', '.join(notes)})" if notes else name)
    rate_axes.set_yticks(range(len(rows)), labels, parse_math=False)
    rate_axes.set(xlabel="goals reached (%)", xlim=(-3, 103), ylim=(len(rows) - 0.4, -0.6))
    success_axes.set_xlabel("paired difference in goals (points)")
    time_axes.set_xlabel("paired difference in capped time (s)")
    for axes in (success_axes, time_axes):
        axes.axvline(0, color=GRAY, linewidth=0.8)
    for axes in figure.axes:
        axes.grid(axis="y", alpha=0.25)
    figure.suptitle(
        f"{format_caption(evidence)}, with 95 % intervals\n"
        "Versions (blue) are paired with V7, and controls (orange) with the unmodified policy",
        parse_math=False,
        fontsize=11,
    )
    save_figure(figure, path)


def _draw_estimate(axes: Axes, index: int, estimate: Estimate, scale: float, color: str) -> None:
    axes.plot(scale * np.array(estimate["interval_95"]), [index, index], color=color)
    axes.plot(scale * estimate["mean"], index, "o", color=color, markersize=4.5)


def _format_difference(estimate: Estimate, scale: float, digit_count: int) -> str:
    values = (estimate["mean"], *estimate["interval_95"])
    mean, lower, upper = (f"{scale * value:+z.{digit_count}f}" for value in values)
    return f"{mean} ({lower} to {upper})"


def _format_note(row: EvidenceRow, split_size: int) -> str:
    summary = row["summary"]
    notes = []
    if summary["cases"] < split_size:
        notes.append(f"first {summary['cases']:,} cases only")
    if row["map_assisted"]:
        notes.append("map-assisted")
    if not any(row["outcomes"]["walked_m"]):
        notes.append("never moves")
    if "original_successes" in summary:
        notes.append(f"{summary['original_successes']} pass the original goal")
    if row["control"] == "shuffled":
        checks = row["brain_checks"]
        verdict = "fails" if checks["failure"] else "passes"
        notes.append(f"{verdict} calibration (correlation {abs(checks['correlation']):.2f})")
        if not has_replaced_readout(row):
            notes.append(f"adapter error {checks['v3_error_deg']:.1f}°")
    return "; ".join(notes)
