"""Calibrate a brain (V1), train its motor adapter (V2) and tune its edges onto PFL3 (V3).

    python scripts/prepare_brain.py --connectome outputs/malecns

Other commands do this on first use of a brain. This one also prints the checks, and writes the
interface cells and the tuning curves of PFL3 and PFL2 to outputs/online/brains/DIGEST/.
"""

import argparse
import shutil
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from common import cli, paths
from common.fly import calibration, config
from common.fly.brain import Brain
from common.fly.connectome import describe_connectome, load_connectome, write_interfaces
from common.fly.connectome_parameters import add_parameter_flags, read_parameter_flags
from common.fly.observation import FAR_M, IMAGE_HEIGHT, IMAGE_WIDTH
from common.fly.probing import Probes, record_responses
from common.plotting import GREEN, ORANGE, PURPLE, save_figure
from common.reporting import write_csv
from common.storage import write_atomically

import numpy as np
from matplotlib.figure import Figure

ANGLES_DEG = np.arange(-180, 180, 15)
SETTLING_ACTION_COUNT = 2  # for each stimulus; the rates after the last one are used
GROUP_COLORS = {"PFL3-left": ORANGE, "PFL3-right": PURPLE, "PFL2": GREEN}

TuningCurves = dict[str, np.ndarray]  # by stimulus variable: (angles, cells) mean rates


def parse_args() -> argparse.Namespace:
    parser = cli.ArgumentParser(__doc__)
    config.add_connectome_flag(parser)
    add_parameter_flags(parser)
    cli.add_device_flag(parser)
    parser.add_argument(
        "--overwrite", action="store_true", help="prepare again, even if a preparation exists"
    )
    cli.add_publish_flag(parser)
    return parser.parse_args()


def measure_tuning_curves(brain: Brain, cells: np.ndarray) -> TuningCurves:
    """Present every pair of heading and cue without an image, and average over the other angle."""
    angles = np.radians(ANGLES_DEG)
    headings, cues = np.meshgrid(angles, angles.repeat(SETTLING_ACTION_COUNT))
    depth = np.broadcast_to(np.float32(FAR_M), (*headings.shape, IMAGE_HEIGHT, IMAGE_WIDTH))
    rates = record_responses(brain, Probes(depth, headings, cues), cells).rates
    count = len(angles)
    grid = rates.reshape(count, SETTLING_ACTION_COUNT, count, -1)[:, -1]  # (cue, heading, cells)
    indices = np.arange(count)
    cue_indices = (indices[:, None] + indices - count // 2) % count  # (cue minus heading, heading)
    return {
        "heading": grid.mean(axis=0),
        "cue": grid.mean(axis=1),
        "cue minus heading": grid[cue_indices, indices].mean(axis=1),
    }


def write_tuning_figure(path: Path, curves: TuningCurves, groups: np.ndarray, title: str) -> None:
    cell_types = ["PFL3", "PFL2"] if "PFL2" in groups else ["PFL3"]
    figure = Figure(figsize=(11, 0.8 + 2.8 * len(cell_types)), layout="constrained")
    panels = figure.subplots(len(cell_types), len(curves), sharey="row", squeeze=False)
    for cell_type, row in zip(cell_types, panels, strict=True):
        for (variable, rates), axes in zip(curves.items(), row, strict=True):
            for group, color in GROUP_COLORS.items():
                if group.startswith(cell_type) and group in groups:
                    group_rates = rates[:, groups == group]
                    axes.plot(ANGLES_DEG, group_rates, color=color, alpha=0.35, linewidth=0.8)
                    axes.plot(
                        ANGLES_DEG, group_rates.mean(axis=1), color=color, lw=2.5, label=group
                    )
            axes.set(xlabel=f"{variable} (degrees)", xticks=range(-180, 181, 90))
        row[0].set_ylabel(f"{cell_type} mean rate")
        row[-1].legend(frameon=False, loc="upper left", bbox_to_anchor=(1, 1))
    figure.suptitle(f"{title}: single cells (thin) and group means (thick)", parse_math=False)
    save_figure(figure, path)


def write_tuning_curves(table_path: Path, figure_path: Path, brain: Brain) -> None:
    connectome = brain.connectome
    interfaces = connectome.interfaces
    cells = np.r_[interfaces.pfl3, interfaces.pfl2]
    pfl3_groups = np.where(interfaces.pfl3_side > 0, "PFL3-left", "PFL3-right")
    groups = np.r_[pfl3_groups, np.full(len(interfaces.pfl2), "PFL2")]
    curves = measure_tuning_curves(brain, cells)
    rows = [
        {
            "body_id": connectome.body_ids[cell],
            "instance": connectome.instances[cell],
            "group": groups[column],
            "variable": variable,
            "angle_degrees": angle,
            "mean_rate": rate,
        }
        for variable, rates in curves.items()
        for column, cell in enumerate(cells)
        for angle, rate in zip(ANGLES_DEG, rates[:, column], strict=True)
    ]
    write_csv(table_path, rows)
    write_tuning_figure(figure_path, curves, groups, connectome.label)


def main() -> None:
    args = parse_args()
    if args.device != "cpu":
        from common.devices import require_device

        require_device(args.device)
    connectome = load_connectome(args.connectome, read_parameter_flags(args))
    print(describe_connectome(connectome), flush=True)
    _ = connectome.interfaces  # raises before any output exists, if steering cells are missing
    local_path = calibration.get_preparation_path(connectome)
    stem = local_path.stem.replace("prepared", "tuning-curves")
    files = [local_path.with_name(f"{stem}.{suffix}") for suffix in ("csv", "png")]
    with paths.reserve_outputs(*files, overwrite=True):
        prepare = calibration.prepare_brain if args.overwrite else calibration.load_or_prepare_brain
        prepared = prepare(connectome, args.device)
        print(f"using preparation {prepared.path}")
        checks = prepared.require_steering().checks
        print(
            f"V1: left minus right correlates {checks['correlation']:+.3f} "
            "with sin(cue - heading)\n"
            f"V2: the motor adapter has a mean error of {checks['v2_error_deg']:.2f} degrees\n"
            f"V3: with tuned edges, {checks['v3_error_deg']:.2f} degrees"
        )
        if "subcircuit_error" in checks:
            print(
                "PFL3 activity in the sub-circuit used for training differs from the whole "
                f"graph's by {checks['subcircuit_error']:.3%}"
            )
        if "retina_effect" in checks:
            print(
                f"removing the image changes a PFL3 rate by at most {checks['retina_effect']:.1e}; "
                f"its standard deviation is {checks['pfl3_std']:.1e}"
            )
        write_tuning_curves(files[0], files[1], prepared.anatomical)
        files.append(write_interfaces(connectome))
        bundled_path = calibration.get_preparation_path(connectome, bundled=True)
        if args.publish and prepared.path != bundled_path:
            with write_atomically(bundled_path) as temporary_path:
                shutil.copyfile(prepared.path, temporary_path)
            files.append(bundled_path)
    cli.report_files(*files)


if __name__ == "__main__":
    cli.run_main(main)
