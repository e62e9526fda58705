"""The LIF model in Brian2, a development dependency, as reference and baseline."""

import math
from collections.abc import Iterable, Sequence
from time import perf_counter
from typing import NamedTuple, TypedDict

import brian2
import numpy as np
from tqdm import trange

from ..reporting import format_markdown_table
from ..storage import Record
from . import lif
from .connectome import Connectome
from .experiments import MODELS, find_all_cells, generate_input_events

# The published equations, with units, independent of the constants in lif.py.
EQUATIONS = """
dv/dt = (-52 * mV - v + g) / membrane_time_constant : volt (unless refractory)
dg/dt = -g / (5 * ms) : volt (unless refractory)
refractory_period : second
"""


class TimedSpikes(NamedTuple):
    spikes: lif.Spikes
    seconds: float


class LifComparison(TypedDict):
    """One trial, with the same input events in both simulators."""

    stimulate: list[str]
    trial: int
    spike_count: int
    firing_cell_count: int
    seconds: float  # for each simulated second
    brian2_seconds: float
    has_identical_spikes: bool
    # Root mean square difference of the firing cells' rates from those of Brian2's next trial.
    rate_difference_hz: float
    brian2_rate_difference_hz: float


class LifBenchmark(TypedDict):
    brain: Record
    duration_s: float
    rows: list[LifComparison]


class Brian2Simulator:
    """Builds the network once. `target` is Brian2's code generation target: cython or numpy."""

    def __init__(self, connectome: Connectome, silenced_cells: np.ndarray, target: str) -> None:
        brian2.prefs.codegen.target = target
        parameters = connectome.parameters
        weight = parameters.synaptic_weight_mv * brian2.mV
        self._namespace = {
            "membrane_time_constant": parameters.time_constant_ms * brian2.ms,
            "stimulus_weight": 250 * weight,
        }
        # Fixed names let Brian2 reuse its compiled code.
        self._neurons = brian2.NeuronGroup(
            connectome.cell_count,
            EQUATIONS,
            method="exact",
            threshold="v > -45 * mV",
            reset="v = -52 * mV; g = 0 * mV",
            refractory="refractory_period",
            name="neurons",
        )
        self._neurons.v = -52 * brian2.mV
        self._neurons.refractory_period = 2.2 * brian2.ms

        edges = connectome.synapse_counts.tocsc().tocoo()  # by presynaptic cell, for locality
        signs = connectome.signs.copy()
        signs[silenced_cells] = 0
        synapses = brian2.Synapses(
            self._neurons,
            self._neurons,
            "w : volt",
            on_pre="g += w",
            delay=1.8 * brian2.ms,
            name="synapses",
        )
        synapses.connect(i=edges.col, j=edges.row)
        synapses.w = signs[edges.col] * edges.data * weight

        self._generator = brian2.SpikeGeneratorGroup(
            connectome.cell_count, [], [] * brian2.ms, name="generator"
        )
        stimulus = brian2.Synapses(
            self._generator, self._neurons, on_pre="v += stimulus_weight", name="stimulus"
        )
        stimulus.connect(j="i")
        self._monitor = brian2.SpikeMonitor(self._neurons, name="monitor")
        self._network = brian2.Network(
            self._neurons, synapses, self._generator, stimulus, self._monitor
        )
        self._network.store()

    def simulate(self, stimulated_cells: np.ndarray, input_events: np.ndarray) -> TimedSpikes:
        """Run one trial with boolean (steps, stimulated cells) events.

        Return its spikes and the seconds of Brian2's main loop, without compilation and setup.
        """
        step = 0.1 * brian2.ms
        self._network.restore()
        self._neurons.refractory_period[stimulated_cells] = 0 * brian2.ms
        event_steps, event_columns = np.nonzero(input_events)
        self._generator.set_spikes(stimulated_cells[event_columns], event_steps * step)
        elapsed_times = []
        self._network.run(
            len(input_events) * step,
            report=lambda elapsed, *_: elapsed_times.append(float(elapsed)),
            namespace=self._namespace,
        )
        steps = np.rint(self._monitor.t[:] / step).astype(np.int64)
        return TimedSpikes(lif.Spikes(steps, np.array(self._monitor.i[:])), elapsed_times[-1])


def simulate_chunks(
    simulation: lif.LifSimulation, event_chunks: Iterable[np.ndarray]
) -> lif.Spikes:
    """Return all spikes of `simulation` for `event_chunks`."""
    steps, cells = zip(*map(simulation.advance, event_chunks), strict=True)
    return lif.Spikes(np.concatenate(steps), np.concatenate(cells))


def sort_spikes(spikes: lif.Spikes) -> np.ndarray:
    """Return a (2, spikes) array of steps and cells, sorted by step and then by cell."""
    return np.stack(spikes)[:, np.lexsort((spikes.cells, spikes.steps))]


def benchmark_lif(
    connectome: Connectome, stimuli: Sequence[Sequence[str]], duration_s: float, trials: int
) -> LifBenchmark:
    """Time both simulators alternately on one core, for each list of selectors in `stimuli`.

    Each of the `trials` has its own Poisson events at 150 Hz, those of `simulate_brain` at seed 0.
    """
    stimulated_sets = [find_all_cells(connectome, selectors) for selectors in stimuli]
    step_count = math.ceil(duration_s * lif.STEPS_PER_SECOND / lif.CHUNK_STEPS) * lif.CHUNK_STEPS
    duration_s = step_count / lif.STEPS_PER_SECOND
    no_cells = np.empty(0, np.int64)
    reference = Brian2Simulator(connectome, no_cells, "cython")
    no_events = np.empty((lif.CHUNK_STEPS, 0), bool)
    lif.LifSimulation(connectome, no_cells, no_cells).advance(no_events)  # loads the kernels

    def run_trial(cells: np.ndarray, trial: int) -> tuple[TimedSpikes, TimedSpikes]:
        rates_hz = np.full(len(cells), MODELS["lif"].default_stimulus)
        event_chunks = list(generate_input_events(rates_hz, step_count, 0, trial))
        start_time = perf_counter()
        spikes = simulate_chunks(lif.LifSimulation(connectome, cells, no_cells), event_chunks)
        actual = TimedSpikes(spikes, perf_counter() - start_time)
        return actual, reference.simulate(cells, np.concatenate(event_chunks))

    def compute_rate_difference(*runs: TimedSpikes) -> float:
        counts = np.array(
            [np.bincount(run.spikes.cells, minlength=connectome.cell_count) for run in runs]
        )
        firing_count = max(np.count_nonzero(counts.any(axis=0)), 1)
        return math.sqrt(((counts[0] - counts[1]) ** 2).sum() / firing_count) / duration_s

    rows = []
    for selectors, cells in zip(stimuli, stimulated_sets, strict=True):
        progress = trange(trials, desc="timing", delay=2, leave=False, disable=None)
        runs = [run_trial(cells, trial) for trial in progress]
        for trial, (actual, expected) in enumerate(runs):
            _, next_expected = runs[(trial + 1) % trials]
            rows.append(
                LifComparison(
                    stimulate=list(selectors),
                    trial=trial,
                    spike_count=len(actual.spikes.cells),
                    firing_cell_count=len(np.unique(actual.spikes.cells)),
                    seconds=actual.seconds / duration_s,
                    brian2_seconds=expected.seconds / duration_s,
                    has_identical_spikes=np.array_equal(
                        sort_spikes(actual.spikes), sort_spikes(expected.spikes)
                    ),
                    rate_difference_hz=compute_rate_difference(actual, next_expected),
                    brian2_rate_difference_hz=compute_rate_difference(expected, next_expected),
                )
            )
    return LifBenchmark(brain=connectome.fingerprint, duration_s=duration_s, rows=rows)


def format_lif_benchmark(result: LifBenchmark) -> str:
    rows = [
        {
            "Stimulus": " ".join(row["stimulate"]),
            "Trial": str(row["trial"]),
            "Spikes": f"{row['spike_count']:,}",
            "Firing cells": f"{row['firing_cell_count']:,}",
            "Seconds": f"{row['seconds']:.3g}",
            "Brian2": f"{row['brian2_seconds']:.3g}",
            "Speedup": f"{row['brian2_seconds'] / row['seconds']:.1f}",
            "Identical spikes": "yes" if row["has_identical_spikes"] else "no",
            "RMS Hz from Brian2's next trial": f"{row['rate_difference_hz']:.2f}",
            "The same for Brian2": f"{row['brian2_rate_difference_hz']:.2f}",
        }
        for row in result["rows"]
    ]
    title = f"{result['brain']['name']}, one core, seconds for each simulated second"
    return f"{title}\n\n{format_markdown_table(rows)}"
