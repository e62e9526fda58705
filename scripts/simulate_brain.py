"""Stimulate, silence and record cells of a connectome, with the rate or the spiking model.

    python scripts/simulate_brain.py --stimulate EPG:L --record PFL3
    python scripts/simulate_brain.py --connectome outputs/malecns --model lif \\
        --stimulate LC4 LPLC2=150 --record DNp01 --tag looming

A selector is a cell type (LC4), a glob ("LB3*") or a body ID, optionally with a side (LC4:L).
Prints the types that respond most. Writes summary.csv, traces.parquet or spikes.parquet,
response.png and experiment.json to outputs/brain/TAG. The results are model predictions.
"""

import sys
import textwrap
from pathlib import Path
from typing import NamedTuple

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from common import cli, paths
from common.fly.config import add_connectome_flag
from common.fly.connectome import describe_connectome
from common.fly.connectome_parameters import (
    ModelParameters,
    add_parameter_flags,
    read_parameter_flags,
)
from common.fly.experiments import MODELS, PERSISTENCE_INTERVAL_MS, BrainResponse, simulate_brain
from common.plotting import BLUE, DARK_GRAY, ORANGE, save_figure
from common.provenance import collect_provenance
from common.reporting import escape_formula
from common.storage import write_atomically, write_json

import matplotlib
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from matplotlib.ticker import LogFormatter

RECORDING_FILES = {"rate": "traces.parquet", "lif": "spikes.parquet"}
RATE_LABELS = {"rate": "mean rate", "lif": "mean rate (Hz)"}
TOP_TYPE_COUNT = 15
MAX_LABELED_CELLS = 12  # recorded cells that are printed or labeled one by one
MAX_PLOTTED_ROWS = 400  # traces or raster rows
COLOR_RANGE = 1e6  # ratio of the highest to the lowest rate on the color scale


class TypeResponse(NamedTuple):
    name: str
    mean_rate: float  # over all of its unstimulated cells
    responding_count: int
    cell_count: int


def rank_types(response: BrainResponse) -> list[TypeResponse]:
    """Return the types with the highest mean rate. Stimulated cells are left out."""
    cells = np.delete(np.arange(response.connectome.cell_count), response.stimulated_cells)
    rates = response.mean_rates[cells]
    table = pa.table({"type": response.connectome.types[cells], "rate": rates, "active": rates > 0})
    groups = table.group_by("type").aggregate(
        [("rate", "mean"), ("active", "sum"), ([], "count_all")]
    )
    groups = groups.filter((pc.field("type") != "") & (pc.field("active_sum") > 0))
    top_groups = groups.sort_by([("rate_mean", "descending"), ("type", "ascending")])
    return [
        TypeResponse(row["type"], row["rate_mean"], row["active_sum"], row["count_all"])
        for row in top_groups[:TOP_TYPE_COUNT].to_pylist()
    ]


def format_cell(response: BrainResponse, cell: int) -> str:
    connectome = response.connectome
    name = connectome.instances[cell] or connectome.types[cell] or "body"
    return f"{name} ({connectome.body_ids[cell]})"


def print_response(response: BrainResponse, top_types: list[TypeResponse]) -> None:
    record = response.record
    rate_label = RATE_LABELS[record["model"]]
    print(describe_connectome(response.connectome))
    print(
        f"{record['model']} model, {record['duration_s']:g} s: "
        f"{record['stimulated_cell_count']:,} cells stimulated, "
        f"{record['responding_cell_count']:,} with a rate above zero"
    )
    if top_types:
        print(f"\n{'type, without stimulated cells':<34}{rate_label:>15}  responding cells")
    for row in top_types:
        print(
            f"{row.name:<34}{row.mean_rate:>15.4g}  {row.responding_count:,} of {row.cell_count:,}"
        )
    if len(response.recorded_cells) <= MAX_LABELED_CELLS:
        print(f"\n{'recorded cell':<34}{rate_label:>15}")
        for cell in response.recorded_cells:
            print(f"{format_cell(response, cell):<34}{response.mean_rates[cell]:>15.4g}")
    print()
    if response.is_self_sustained:
        counts = record["persistent_cell_counts"]
        start_ms, end_ms = PERSISTENCE_INTERVAL_MS
        print(
            f"Activity became self-sustained in {np.count_nonzero(counts)} of {len(counts)} "
            f"trials: up to {max(counts):,} cells still fired {start_ms} to {end_ms} ms after the "
            "stimulus ended.\n"
            "The rates include this activity; a lower --synaptic-weight reduces it."
        )


def write_summary(response: BrainResponse, path: Path) -> None:
    table = response.summary
    for name in ("type", "instance"):
        values = pa.array(map(escape_formula, table[name].to_pylist()), pa.string())
        table = table.set_column(table.column_names.index(name), name, values)
    with write_atomically(path) as temporary_path:
        pa.csv.write_csv(table, temporary_path, pa.csv.WriteOptions(quoting_header="none"))


def plot_traces(axes: Axes, response: BrainResponse) -> None:
    cells = response.recorded_cells
    times = response.recording["time_s"].to_numpy()[:: len(cells)]
    traces = response.recording["rate"].to_numpy().reshape(len(times), len(cells))
    columns = np.argsort(-response.mean_rates[cells], kind="stable")[:MAX_PLOTTED_ROWS]
    lines = axes.plot(np.r_[0, times], np.pad(traces[:, columns], ((1, 0), (0, 0))), linewidth=1)
    if len(cells) <= MAX_LABELED_CELLS:
        axes.legend(lines, [format_cell(response, cell) for cell in cells[columns]], fontsize=8)
    axes.set(ylabel="rate", title=f"Recorded cells: {len(columns):,} of {len(cells):,}")


def plot_raster(axes: Axes, response: BrainResponse) -> None:
    """Plot the most active recorded cells, with as many trials as fit in `MAX_PLOTTED_ROWS`."""
    recorded_cells = response.recorded_cells
    ranking = np.argsort(-response.mean_rates[recorded_cells], kind="stable")
    cells = np.sort(recorded_cells[ranking[:MAX_PLOTTED_ROWS]])
    body_ids = response.connectome.body_ids[cells]
    trial_count = min(response.record["trials"], MAX_PLOTTED_ROWS // len(cells))
    spikes = response.recording.filter(
        pc.field("body_id").isin(body_ids) & (pc.field("trial") < trial_count)
    )
    cell_rows = np.searchsorted(body_ids, spikes["body_id"].to_numpy())
    rows = cell_rows + (spikes["trial"].to_numpy() + 0.5) / trial_count
    times = spikes["time_s"].to_numpy()
    style = {"markersize": np.clip(200 / (len(cells) * trial_count), 1, 30), "markeredgewidth": 0.5}
    for parity, color in enumerate((DARK_GRAY, BLUE)):
        mask = cell_rows % 2 == parity
        axes.plot(times[mask], rows[mask], "|", color=color, **style)
    if len(cells) <= MAX_LABELED_CELLS:
        labels = [format_cell(response, cell) for cell in cells]
        axes.set_yticks(np.arange(len(cells)) + 0.5, labels, fontsize=8)
    else:
        axes.set_ylabel("cell, in order of body ID")
    axes.set_ylim(len(cells), 0)
    axes.set_title(
        f"Recorded cells: {len(cells):,} of {len(recorded_cells):,}; "
        f"trials: {trial_count} of {response.record['trials']}"
    )


def plot_somata(figure: Figure, axes: Axes, response: BrainResponse) -> None:
    """Project the somata onto x and the longer of y and z, colored by mean rate."""
    positions = response.connectome.soma_positions
    has_position = np.isfinite(positions).all(axis=1)
    vertical_axis = 1 + int(np.ptp(positions[has_position, 1:], axis=0).argmax())
    points = positions[:, [0, vertical_axis]]
    axes.plot(*points[has_position].T, ".", color="0.85", markersize=1, zorder=0)
    rates = np.where(has_position, response.mean_rates, 0)
    rates[response.stimulated_cells] = 0
    if rates.any():
        cells = np.flatnonzero(rates >= rates.max() / COLOR_RANGE)
        cells = cells[np.argsort(rates[cells])]
        norm = LogNorm(min(rates[cells[0]], rates.max() / 10), rates.max())
        sizes = 0.5 + 12 * np.asarray(norm(rates[cells])) ** 4
        x, y = points[cells].T
        markers = axes.scatter(
            x, y, s=sizes, c=rates[cells], norm=norm, cmap="viridis_r", linewidths=0
        )
        label = RATE_LABELS[response.record["model"]]
        figure.colorbar(markers, ax=axes, label=label, shrink=0.6, format=LogFormatter())
    if has_position[response.stimulated_cells].any():
        stimulated_points = points[response.stimulated_cells].T
        axes.plot(*stimulated_points, "+", color=ORANGE, markersize=3, label="stimulated")
        axes.legend(loc="lower right", fontsize=8)
    axes.set(aspect="equal", title="Response at soma positions")
    axes.invert_yaxis()
    axes.set_axis_off()


def plot_response(response: BrainResponse, top_types: list[TypeResponse]) -> Figure:
    record = response.record
    has_somata = np.isfinite(response.connectome.soma_positions).all(axis=1).any()
    figure = Figure((13 if has_somata else 8, 8), layout="constrained")
    axes = figure.subplot_mosaic("RS;TS" if has_somata else "R;T")  # recording, types, somata
    stimuli = ", ".join(f"{selector}={value:g}" for selector, value in record["stimulate"].items())
    title = f"{record['brain']['name']}, {record['model']} model: {stimuli}"
    if record["silence"]:
        title += f"; silenced: {', '.join(record['silence'])}"
    figure.suptitle(textwrap.shorten(title, 90, placeholder=" ..."))

    plot_recording = plot_traces if record["model"] == "rate" else plot_raster
    plot_recording(axes["R"], response)
    axes["R"].set(xlabel="time (s)", xlim=(0, record["duration_s"]))
    axes["T"].barh(
        [row.name for row in top_types], [row.mean_rate for row in top_types], color=BLUE
    )
    axes["T"].invert_yaxis()
    axes["T"].set(xlabel=RATE_LABELS[record["model"]], title="Types that respond most")
    if has_somata:
        plot_somata(figure, axes["S"], response)
    return figure


def build_parser() -> cli.ArgumentParser:
    parser = cli.ArgumentParser(__doc__)
    add_connectome_flag(parser)
    parser.add_argument(
        "--model",
        choices=list(MODELS),
        default="rate",
        help="firing rates, or leaky integrate-and-fire spikes (default: rate)",
    )
    parser.add_argument(
        "--stimulate",
        nargs="+",
        required=True,
        metavar="SELECTOR[=VALUE]",
        help="a constant drive for rate (default: 1), or Poisson hertz for lif (default: 150)",
    )
    parser.add_argument(
        "--silence", nargs="+", default=[], metavar="SELECTOR", help="cells without output"
    )
    parser.add_argument(
        "--record",
        nargs="+",
        default=[],
        metavar="SELECTOR",
        help="cells whose traces or spikes are stored (default: the stimulated cells)",
    )
    parser.add_argument(
        "--duration", type=float, default=1.0, metavar="SECONDS", help="of a trial (default: 1)"
    )
    parser.add_argument(
        "--trials", type=int, default=1, metavar="N", help="for lif, run in parallel (default: 1)"
    )
    parser.add_argument(
        "--seed", type=int, default=0, metavar="N", help="of the Poisson input (default: 0)"
    )
    parser.add_tag_flags()
    add_parameter_flags(parser).add_argument(
        "--synaptic-weight",
        type=float,
        metavar="MV",
        help=f"of one synapse in the lif model (default: {ModelParameters.synaptic_weight_mv})",
    )
    return parser


def main() -> None:
    args = build_parser().parse_args()
    parameters = read_parameter_flags(args)
    directory = paths.OUTPUTS / "brain" / args.tag
    summary_path = directory / "summary.csv"
    recording_path = directory / RECORDING_FILES[args.model]
    figure_path = directory / "response.png"
    record_path = directory / "experiment.json"
    output_paths = (summary_path, recording_path, figure_path, record_path)
    with paths.reserve_outputs(*output_paths, overwrite=cli.allows_overwrite(args)):
        response = simulate_brain(
            args.connectome,
            stimulate=args.stimulate,
            model=args.model,
            silence=args.silence,
            record=args.record,
            duration=args.duration,
            trials=args.trials,
            seed=args.seed,
            gain=args.gain,
            time_constant_ms=args.time_constant,
            synaptic_weight_mv=args.synaptic_weight,
            signs=parameters.signs,
            all_excitatory=parameters.all_excitatory,
        )
        top_types = rank_types(response)
        print_response(response, top_types)

        for name in RECORDING_FILES.values():  # the other model's file would be stale
            (directory / name).unlink(missing_ok=True)
        write_summary(response, summary_path)
        with write_atomically(recording_path) as temporary_path:
            pa.parquet.write_table(response.recording, temporary_path)
        with matplotlib.rc_context({"text.parse_math": False}):  # a type may contain "$"
            save_figure(plot_response(response, top_types), figure_path)
        write_json(record_path, "brain experiment", {**response.record, **collect_provenance()})
    cli.report_files(*output_paths)


if __name__ == "__main__":
    cli.run_main(main)
