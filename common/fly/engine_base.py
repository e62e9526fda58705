"""What the rate engines share: the update rule, argument checks and worker threads."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from itertools import pairwise
from typing import Any

import numba
import numpy as np

from .. import simd
from ..jit import njit
from .engine_layouts import POSITION_ALIGNMENT

DENORMAL_THRESHOLD = 1e-20  # a decaying rate becomes zero here, before it is a slow denormal
SPANS_PER_THREAD = 4  # several, so that a slow core delays the others less


@njit(cache=True, forceinline=True)
def update_rate(rate: Any, total_input: Any, relaxation: float, threshold: float) -> Any:
    """Take one Euler step of a float32 rate, or of a vector of rates."""
    return simd.threshold(rate + (simd.threshold(total_input, 0) - rate) * relaxation, threshold)


def validate_drive(drive: np.ndarray, shape: tuple[int, int]) -> np.ndarray:
    """Return `drive` as contiguous float32. The kernels check neither indices nor values."""
    drive = np.ascontiguousarray(drive, np.float32)
    if drive.shape != shape:
        raise ValueError(f"drive has shape {drive.shape}; expected (batch, inputs) = {shape}")
    if not np.isfinite(drive).all():
        raise ValueError("drive is not finite")
    return drive


def validate_bias(bias: np.ndarray, cell_count: int) -> np.ndarray:
    """Return a float32 copy of `bias`, broadcast to (cell_count,)."""
    bias = np.broadcast_to(bias, cell_count).astype(np.float32)
    if not (bias < np.inf).all():
        raise ValueError("bias holds NaN or +inf; only -inf, which silences a cell, is allowed")
    return bias


def split_positions(starts: np.ndarray) -> list[tuple[int, int]]:
    """Split positions into aligned (start, stop) spans with about equal numbers of edges."""
    span_count = SPANS_PER_THREAD * numba.get_num_threads()
    edge_bounds = np.linspace(0, starts[-1], span_count, endpoint=False).astype(starts.dtype)
    bounds = POSITION_ALIGNMENT * np.searchsorted(starts[::POSITION_ALIGNMENT], edge_bounds)
    return list(pairwise([*bounds.tolist(), len(starts) - 1]))


def run_in_threads[T](function: Callable[[T], None], tasks: Sequence[T]) -> None:
    """Call `function`, which must release the GIL, on each task, with Numba's number of threads."""
    queue = iter(tasks)

    def run_tasks() -> None:
        for task in queue:
            function(task)

    worker_count = min(numba.get_num_threads(), len(tasks)) - 1
    futures = [_get_thread_pool().submit(run_tasks) for _ in range(worker_count)]
    run_tasks()
    for future in futures:
        future.result()


@cache
def _get_thread_pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(numba.config.NUMBA_NUM_THREADS)
