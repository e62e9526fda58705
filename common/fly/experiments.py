"""Experiments on a connectome: stimulate, silence and record cells, with rates or with spikes."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from threading import Event
from typing import Any, Literal, NamedTuple, TypedDict

import numba
import numpy as np
import pyarrow as pa
from tqdm import tqdm, trange

from ..errors import InputError
from ..storage import Record
from . import lif
from .connectome import Connectome, find_cells, load_connectome
from .connectome_parameters import RATE_STEP_MS, ModelParameters
from .engine import make_engine
from .engine_layouts import load_outgoing_edges

type Selectors = str | int | Iterable[str | int]


class ModelSpec(NamedTuple):
    steps_per_second: int
    default_stimulus: float  # a constant drive, or Poisson events per second
    stimulus_range: tuple[float, float]


MODELS = {
    "rate": ModelSpec(round(1_000 / RATE_STEP_MS), 1.0, (-1e6, 1e6)),
    "lif": ModelSpec(lif.STEPS_PER_SECOND, 150.0, (0, lif.STEPS_PER_SECOND)),
}
MAX_DURATION_S = 600
MAX_TRIALS = 10_000
MAX_TRACE_VALUES = 100_000_000  # recorded cells x steps
# Activity is self-sustained if cells still fire in this interval after the stimulus has ended.
PERSISTENCE_INTERVAL_MS = (80, 100)


class ExperimentRecord(TypedDict):
    brain: Record  # `Connectome.fingerprint`, which includes the model parameters
    model: str
    stimulate: dict[str, float]
    silence: list[str]
    record: list[str]
    duration_s: float
    trials: int
    seed: int
    stimulated_cell_count: int
    responding_cell_count: int
    # For each LIF trial, the cells that fired within PERSISTENCE_INTERVAL_MS. Empty for `rate`.
    persistent_cell_counts: list[int]


@dataclass(frozen=True)
class BrainResponse:
    """The result of `simulate_brain`. Arrays of rates have one value for each cell."""

    connectome: Connectome
    record: ExperimentRecord
    stimulated_cells: np.ndarray
    recorded_cells: np.ndarray
    mean_rates: np.ndarray  # over time and trials; in hertz for `lif`
    final_rates: np.ndarray | None  # only for `rate`
    recording: pa.Table  # time_s, body_id and rate, or for `lif` trial, time_s and body_id

    @property
    def is_self_sustained(self) -> bool:
        """Whether the spiking outlasted the stimulus in any trial."""
        return any(self.record["persistent_cell_counts"])

    @property
    def summary(self) -> pa.Table:
        """A row for each cell whose rate was ever above zero, by descending mean rate."""
        cells = np.argsort(-self.mean_rates, kind="stable")[: np.count_nonzero(self.mean_rates)]
        columns = {
            "body_id": self.connectome.body_ids[cells],
            "type": self.connectome.types[cells],
            "instance": self.connectome.instances[cells],
            "mean_rate": self.mean_rates[cells],
        }
        if self.final_rates is not None:
            columns["final_rate"] = self.final_rates[cells]
        return pa.table(columns)

    def get_mean_rates(self, selector: str | int) -> np.ndarray:
        """Return the mean rates of the cells that `selector` matches, in order of body ID."""
        return self.mean_rates[find_cells(self.connectome, str(selector))]


class TrialResult(NamedTuple):
    spike_counts: np.ndarray  # (cells,)
    recorded_spikes: lif.Spikes
    persistent_cell_count: int


def simulate_brain(
    connectome: Connectome | str | Path | None = None,
    *,
    stimulate: Selectors | Mapping[str, float],
    model: Literal["rate", "lif"] = "rate",
    silence: Selectors = (),
    record: Selectors = (),
    duration: float = 1.0,
    trials: int = 1,
    seed: int = 0,
    gain: float | None = None,
    time_constant_ms: float | None = None,
    synaptic_weight_mv: float | None = None,
    signs: Mapping[str, int] | None = None,
    all_excitatory: bool = False,
) -> BrainResponse:
    """Stimulate cells for `duration` seconds, starting at rest, and return every cell's response.

    `connectome` is a loaded graph, a directory of tables, or None for the model circuit.
    `stimulate` holds "SELECTOR" or "SELECTOR=VALUE" strings, or maps selectors to values: a
    constant drive for the `rate` model (default 1), or hertz for `lif` (default 150). `silence`
    and `record` hold selectors (see `find_cells`); `record` defaults to the stimulated cells.
    `trials` and `seed` apply to `lif`. The remaining arguments override the connectome's
    `ModelParameters`. Invalid arguments raise `InputError`.
    """
    step_count = _count_steps(model, duration)
    _check_model_options(model, trials, seed, gain, synaptic_weight_mv)
    stimuli = _parse_stimuli(stimulate, model)
    overrides: dict[str, Any] = {
        "gain": gain,
        "time_constant_ms": time_constant_ms,
        "synaptic_weight_mv": synaptic_weight_mv,
        "signs": signs,
        "all_excitatory": all_excitatory or None,
    }
    overrides = {name: value for name, value in overrides.items() if value is not None}
    if not isinstance(connectome, Connectome):
        connectome = load_connectome(connectome, ModelParameters(**overrides))
    elif overrides:
        connectome = connectome.with_parameters(**overrides)

    stimulated_cells, stimulus_values = _resolve_stimuli(connectome, stimuli)
    silence_selectors = _list_selectors(silence)
    record_selectors = _list_selectors(record) or list(stimuli)
    silenced_cells = find_all_cells(connectome, silence_selectors)
    recorded_cells = find_all_cells(connectome, record_selectors)
    protocol = ExperimentProtocol(
        stimulated_cells, stimulus_values, silenced_cells, recorded_cells, step_count
    )
    final_rates = None
    persistent_cell_counts: list[int] = []
    if model == "rate":
        mean_rates, final_rates, recording = _simulate_rates(connectome, protocol)
    else:
        mean_rates, persistent_cell_counts, recording = _simulate_trials(
            connectome, protocol, trials, seed
        )
    experiment_record = ExperimentRecord(
        brain=connectome.fingerprint,
        model=model,
        stimulate=stimuli,
        silence=silence_selectors,
        record=record_selectors,
        duration_s=step_count / MODELS[model].steps_per_second,
        trials=trials,
        seed=seed,
        stimulated_cell_count=len(stimulated_cells),
        responding_cell_count=int(np.count_nonzero(mean_rates)),
        persistent_cell_counts=persistent_cell_counts,
    )
    return BrainResponse(
        connectome,
        experiment_record,
        stimulated_cells,
        recorded_cells,
        mean_rates,
        final_rates,
        recording,
    )


class ExperimentProtocol(NamedTuple):
    """An experiment whose selectors are resolved to sorted cell indices."""

    stimulated_cells: np.ndarray
    stimulus_values: np.ndarray
    silenced_cells: np.ndarray
    recorded_cells: np.ndarray
    step_count: int


def _count_steps(model: str, duration: float) -> int:
    if model not in MODELS:
        raise InputError(f"model={model!r} is unknown; use {' or '.join(MODELS)}")
    step_s = 1 / MODELS[model].steps_per_second
    if not step_s <= duration <= MAX_DURATION_S:
        raise InputError(
            f"duration={duration} is out of range; use {step_s:g} to {MAX_DURATION_S} seconds"
        )
    return round(duration / step_s)


def _check_model_options(
    model: str, trials: int, seed: int, gain: float | None, synaptic_weight_mv: float | None
) -> None:
    if not 1 <= trials <= MAX_TRIALS:
        raise InputError(f"trials={trials} is out of range; use 1 to {MAX_TRIALS:,}")
    if seed < 0:
        raise InputError(f"seed={seed} is negative; use 0 or more")
    if model == "rate" and trials > 1:
        raise InputError(f"the rate model is deterministic; remove trials={trials}, or use lif")
    if model == "rate" and synaptic_weight_mv is not None:
        raise InputError("the rate model has no synaptic weight; set the gain, or use lif")
    if model == "lif" and gain is not None:
        raise InputError("the lif model has no gain; set the synaptic weight, or use rate")


def _list_selectors(selectors: Selectors) -> list[str]:
    if isinstance(selectors, str) or not isinstance(selectors, Iterable):
        return [str(selectors)]
    return [str(selector) for selector in selectors]


def find_all_cells(connectome: Connectome, selectors: Sequence[str]) -> np.ndarray:
    """Return the sorted indices of the cells that any of `selectors` matches."""
    mask = np.zeros(connectome.cell_count, bool)
    for selector in selectors:
        mask[find_cells(connectome, selector)] = True
    return np.flatnonzero(mask)


def _parse_stimuli(stimulate: Selectors | Mapping[str, float], model: str) -> dict[str, float]:
    """Return the stimulus value of each selector."""
    if isinstance(stimulate, Mapping):
        stimulate = [f"{selector}={value}" for selector, value in stimulate.items()]
    minimum, maximum = MODELS[model].stimulus_range
    stimuli: dict[str, float] = {}
    for text in _list_selectors(stimulate):
        selector, separator, value_text = text.partition("=")
        try:
            value = float(value_text) if separator else MODELS[model].default_stimulus
        except ValueError:
            value = math.nan
        if not minimum <= value <= maximum:
            raise InputError(
                f"stimulus {text!r} has an invalid value; for the {model} model, use "
                f"SELECTOR=VALUE with a number from {minimum:,.0f} to {maximum:,.0f}"
            )
        if stimuli.setdefault(selector, value) != value:
            raise InputError(f"{selector} is stimulated with two values; pass it once")
    if not stimuli:
        raise InputError("no cell is stimulated; pass at least one selector")
    return stimuli


def _resolve_stimuli(
    connectome: Connectome, stimuli: Mapping[str, float]
) -> tuple[np.ndarray, np.ndarray]:
    """Return the sorted stimulated cells and the stimulus value of each."""
    values = np.full(connectome.cell_count, np.nan)
    for selector, value in stimuli.items():
        cells = find_cells(connectome, selector)
        if (conflicts := cells[~np.isnan(values[cells]) & (values[cells] != value)]).size:
            raise InputError(
                f"body {connectome.body_ids[conflicts[0]]} is stimulated with both "
                f"{values[conflicts[0]]:g} and {selector}={value:g}; use disjoint selectors"
            )
        values[cells] = value
    cells = np.flatnonzero(~np.isnan(values))
    return cells, values[cells]


def _simulate_rates(
    connectome: Connectome, protocol: ExperimentProtocol
) -> tuple[np.ndarray, np.ndarray, pa.Table]:
    """Return the mean rates, the final rates and the recorded cells' traces."""
    step_count = protocol.step_count
    recorded_cells = protocol.recorded_cells
    if step_count * len(recorded_cells) > MAX_TRACE_VALUES:
        raise InputError(
            f"recording {len(recorded_cells):,} cells for {step_count:,} steps exceeds "
            f"{MAX_TRACE_VALUES:,} values; record fewer cells or shorten the duration"
        )
    engine = make_engine(connectome, inputs=protocol.stimulated_cells, batch=1, precision="float32")
    bias = np.zeros(connectome.cell_count, np.float32)
    bias[protocol.silenced_cells] = -np.inf
    engine.set_bias(bias)
    drive = protocol.stimulus_values[None].astype(np.float32)
    all_cells = np.arange(connectome.cell_count)
    rates = np.zeros(connectome.cell_count, np.float32)
    has_converged = False
    rate_sums = np.zeros(connectome.cell_count)
    traces = np.empty((step_count, len(recorded_cells)), np.float32)
    for step in trange(step_count, desc="simulating", delay=2, leave=False, disable=None):
        if not has_converged:
            engine.advance(drive, 1)
            previous_rates = rates
            rates = engine.rates(all_cells)[0]
            has_converged = np.array_equal(rates, previous_rates)  # all later steps would repeat
        rate_sums += rates
        traces[step] = rates[recorded_cells]
    times = np.arange(1, step_count + 1) / MODELS["rate"].steps_per_second
    recording = {
        "time_s": np.repeat(times, len(recorded_cells)),
        "body_id": np.tile(connectome.body_ids[recorded_cells], step_count),
        "rate": traces.ravel(),
    }
    return rate_sums / step_count, rates, pa.table(recording)


def generate_input_events(
    rates_hz: np.ndarray, step_count: int, seed: int, trial: int
) -> Iterator[np.ndarray]:
    """Yield the Poisson events of `step_count` steps in chunks for `LifSimulation.advance`."""
    rng = np.random.default_rng([seed, trial])
    probabilities = rates_hz / lif.STEPS_PER_SECOND
    for first_step in range(0, step_count, lif.CHUNK_STEPS):
        events = rng.random((lif.CHUNK_STEPS, len(rates_hz))) < probabilities
        events[step_count - first_step :] = False
        yield events


def _simulate_trials(
    connectome: Connectome, protocol: ExperimentProtocol, trials: int, seed: int
) -> tuple[np.ndarray, list[int], pa.Table]:
    """Return the mean rates in hertz, each trial's persistent cell count, and recorded spikes."""
    step_count = protocol.step_count
    is_recorded = np.zeros(connectome.cell_count, bool)
    is_recorded[protocol.recorded_cells] = True
    probe_start, probe_end = (
        step_count + round(ms / lif.STEP_MS) for ms in PERSISTENCE_INTERVAL_MS
    )
    no_events = np.zeros((lif.CHUNK_STEPS, len(protocol.stimulated_cells)), bool)
    is_cancelled = Event()
    load_outgoing_edges(connectome)  # so that the threads do not each build the cached layout

    def simulate_trial(trial: int) -> TrialResult:
        simulation = lif.LifSimulation(
            connectome, protocol.stimulated_cells, protocol.silenced_cells
        )
        event_chunks = generate_input_events(protocol.stimulus_values, step_count, seed, trial)
        spike_counts = np.zeros(connectome.cell_count, np.int64)
        is_persistent = np.zeros(connectome.cell_count, bool)
        recorded_chunks = []
        while simulation.completed_steps < probe_end and not is_cancelled.is_set():
            steps, cells = simulation.advance(next(event_chunks, no_events))
            is_persistent[cells[(steps >= probe_start) & (steps < probe_end)]] = True
            np.add.at(spike_counts, cells[steps < step_count], 1)
            mask = is_recorded[cells] & (steps < step_count)
            recorded_chunks.append((steps[mask], cells[mask]))
            progress.update(lif.CHUNK_STEPS)
        spikes = lif.Spikes(
            *(np.concatenate(parts) for parts in zip(*recorded_chunks, strict=True))
        )
        return TrialResult(spike_counts, spikes, int(is_persistent.sum()))

    total_counts = np.zeros(connectome.cell_count, np.int64)
    persistent_cell_counts = []
    spike_tables = []
    total_steps = trials * math.ceil(probe_end / lif.CHUNK_STEPS) * lif.CHUNK_STEPS
    with (
        tqdm(desc="simulating", total=total_steps, delay=2, leave=False, disable=None) as progress,
        ThreadPoolExecutor(numba.get_num_threads()) as executor,
    ):
        try:
            for trial, result in enumerate(executor.map(simulate_trial, range(trials))):
                total_counts += result.spike_counts
                persistent_cell_counts.append(result.persistent_cell_count)
                steps, cells = result.recorded_spikes
                columns = {
                    "trial": np.full(len(steps), trial, np.int32),
                    "time_s": steps / lif.STEPS_PER_SECOND,
                    "body_id": connectome.body_ids[cells],
                }
                spike_tables.append(pa.table(columns))
        finally:
            is_cancelled.set()  # after Ctrl+C, the executor would wait for running trials
    mean_rates = total_counts * lif.STEPS_PER_SECOND / (trials * step_count)
    return mean_rates, persistent_cell_counts, pa.concat_tables(spike_tables)
