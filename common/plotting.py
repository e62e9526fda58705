"""Shared colors, and saving figures and GIFs. The colors suit color-blind readers."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from PIL import Image

from .storage import write_atomically

DARK_GRAY = "#22262b"
GRAY = "#8a9099"
BLUE = "#0072b2"
ORANGE = "#d55e00"
GREEN = "#009e73"
PURPLE = "#a8568c"
LAST_FRAME_MS = 1_500


def save_figure(figure: Figure, path: Path) -> None:
    with write_atomically(path) as temporary_path:
        figure.savefig(temporary_path, dpi=120)


def save_gif(path: Path, frames: list[Image.Image], frame_ms: int) -> None:
    """Write a looping GIF that shows each frame for `frame_ms` milliseconds."""
    # One palette keeps colors steady, and lets each frame store only the pixels that changed.
    samples = [np.asarray(frames[index]) for index in (0, len(frames) // 2, -1)]
    palette = Image.fromarray(np.concatenate(samples)).quantize(255)
    first, *others = (frame.quantize(palette=palette, dither=Image.Dither.NONE) for frame in frames)
    durations = [frame_ms] * len(others) + [LAST_FRAME_MS]
    with write_atomically(path) as temporary_path:
        first.save(
            temporary_path, "GIF", save_all=True, append_images=others, duration=durations, loop=0
        )
