"""Render the first test episode of every run and baseline as a GIF, whatever its outcome.

    python scripts/animate_simulations.py --case DoorKey

Writes the GIFs under outputs/simulations/gifs, and simulation_gallery.md with their captions and
hashes. A GIF that still matches its record is kept.
"""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from common import cli
from common.simulation import config
from common.simulation.animation import (
    RenderingUnavailableError,
    render_missing_gifs,
    write_gallery,
)
from common.simulation.results import load_results


def main() -> None:
    parser = cli.ArgumentParser(__doc__)
    config.add_source_flags(parser)
    args = parser.parse_args()
    gif_paths, skipped_envs = render_missing_gifs(load_results(args.source, args.case))
    # Without --case, so that the gallery keeps the GIFs of earlier commands.
    cli.report_files(*gif_paths, write_gallery(load_results(args.source)))
    if skipped_envs:
        env_id, reason = next(iter(skipped_envs.items()))
        raise RenderingUnavailableError(f"no GIFs of {env_id}: {reason}")


if __name__ == "__main__":
    cli.run_main(main)
