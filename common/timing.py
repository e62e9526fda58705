"""Timing that stays fair on a machine whose speed drifts."""

from collections.abc import Callable, Mapping
from statistics import median
from time import perf_counter

from tqdm import trange


def time_interleaved(tasks: Mapping[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    """Return each task's median seconds. Tasks alternate, after one uncounted warm-up round."""
    seconds: dict[str, list[float]] = {name: [] for name in tasks}
    for _ in trange(rounds + 1, desc="timing", delay=2, leave=False, disable=None):
        for name, task in tasks.items():
            start_time = perf_counter()
            task()
            seconds[name].append(perf_counter() - start_time)
    return {name: median(times[1:]) for name, times in seconds.items()}
