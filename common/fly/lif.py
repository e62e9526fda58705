"""The leaky integrate-and-fire (LIF) model of Shiu et al., Nature 634:210-219 (2024).

Each 0.1 ms step follows Brian2's schedule: integrate exactly, detect spikes, deliver input, reset.
A cell discards input from the step of its spike until its refractory period ends.

Most cells never approach threshold, so only *active* cells are integrated, in compact slots. An
inactive cell has never fired, so its voltage is a linear function of the spikes of its presynaptic
cells. Each *source* (a cell that has fired) keeps the voltage that one of its synapses causes, and
an upper bound on it. Spikes are known one synaptic delay before they arrive. Before each such
*window*, a cell whose summed bounds exceed threshold is activated with its exact state. The spikes
are therefore those of integrating every cell.

Voltages are relative to rest, and scaled so that a step is `v = decay * v + g` and one synapse adds
1 to the synaptic input `g`.
"""

import math
from typing import NamedTuple

import numpy as np
from numba import uint32, uint64
from numba.cpython.unsafe.numbers import trailing_zeros
from numpy.lib.stride_tricks import as_strided

from .. import simd
from ..jit import njit
from .connectome import Connectome
from .engine_layouts import (
    GROUP_SIZE,
    SHIFT_BITS,
    get_max_count,
    load_cell_order,
    load_outgoing_edges,
)

# From model.py of philshiu/Drosophila_brain_model, at Brian2's default time step.
STEPS_PER_SECOND = 10_000
STEP_MS = 1_000 / STEPS_PER_SECOND
REST_MV = -52.0
THRESHOLD_MV = -45.0
SYNAPTIC_TIME_CONSTANT_MS = 5.0
DELAY_STEPS = 18
REFRACTORY_STEPS = 22
STIMULUS_SYNAPSES = 250  # an input event adds this many synaptic weights to the voltage

CHUNK_STEPS = 5 * DELAY_STEPS  # simulated by one call of the kernel
BOUND_HEADROOM = 1.1  # higher values update bounds less often, but activate more cells
DENORMAL_OFFSET = 1e-100  # added to decaying values, because denormal arithmetic is slow
LANES = 32  # cells integrated at once

# These kernels allocate nothing. Reference counting of the tuples' arrays would dominate calls.
_kernel = njit(cache=True, nogil=True, fastmath={"contract"}, _nrt=False)


class Spikes(NamedTuple):
    """Spikes in order of time."""

    steps: np.ndarray
    cells: np.ndarray


class _Graph(NamedTuple):
    """Outgoing edges name cells by position; see engine_layouts.py."""

    positions: np.ndarray  # of each cell
    cells: np.ndarray  # at each position
    outgoing_starts: np.ndarray  # by position
    outgoing_edges: np.ndarray
    target_shift: int
    count_mask: int
    incoming_starts: np.ndarray  # by cell
    incoming_cells: np.ndarray
    incoming_counts: np.ndarray
    signs: np.ndarray  # by cell; 0 if silenced


class _Dynamics(NamedTuple):
    voltage_decay: float  # per step
    input_decay: float
    threshold: float
    stimulus_voltage: float
    impulse_response: np.ndarray  # [steps since one synapse's input, (voltage, synaptic input)]
    peak_response: float  # the highest voltage that one synapse's input causes


class _ActiveCells(NamedTuple):
    """Arrays by slot. Stimulated cells have the first slots."""

    size: np.ndarray  # (1,)
    cells: np.ndarray
    voltages: np.ndarray  # minus infinity while refractory
    synaptic_inputs: np.ndarray
    arriving_synapses: np.ndarray  # int32 signed sum for the current step
    slots: np.ndarray  # by position; -1 if inactive
    margins: np.ndarray  # by position: threshold minus the voltage bound; infinity if active


class _Sources(NamedTuple):
    """Arrays by source index, which is the order of first spikes."""

    size: np.ndarray  # (1,)
    cells: np.ndarray
    signs: np.ndarray
    traces: np.ndarray  # (2, sources): voltage and synaptic input from one synapse
    next_traces: np.ndarray  # the same at the end of the window
    bounds: np.ndarray  # on the voltage trace; infinity for inhibitory sources, which need none
    edge_ranges: np.ndarray  # (sources + 1, 2): start and end in `edges`
    edges: np.ndarray  # onto active cells: slot << target_shift | synapse count; zero-padded
    indices: np.ndarray  # by cell; -1 if it is not a source


class _SpikeLog(NamedTuple):
    """The spikes of the last `REFRACTORY_STEPS` steps, followed by those of the current chunk."""

    starts: np.ndarray  # by step
    slots: np.ndarray


class LifSimulation:
    """One trial, starting at rest. `silenced_cells` fire, but their outgoing weights are zero."""

    def __init__(
        self, connectome: Connectome, stimulated_cells: np.ndarray, silenced_cells: np.ndarray
    ) -> None:
        if len(np.unique(stimulated_cells)) < len(stimulated_cells):
            raise ValueError("stimulated_cells has duplicates")
        self.completed_steps = 0
        self._stimulated_count = len(stimulated_cells)
        self._graph = _build_graph(connectome, silenced_cells)
        self._dynamics = _build_dynamics(connectome)

        cell_count = connectome.cell_count
        slot_count = cell_count + LANES
        position_count = len(self._graph.outgoing_starts) + GROUP_SIZE  # with padding's targets
        self._active = _ActiveCells(
            size=np.array([len(stimulated_cells)]),
            cells=np.zeros(slot_count, np.int32),
            voltages=simd.allocate_aligned_zeros((slot_count,), np.float64),
            synaptic_inputs=simd.allocate_aligned_zeros((slot_count,), np.float64),
            arriving_synapses=simd.allocate_aligned_zeros((slot_count,), np.int32),
            slots=np.full(position_count, -1, np.int32),
            margins=np.full(position_count, self._dynamics.threshold),
        )
        positions = self._graph.positions[stimulated_cells]
        self._active.cells[: len(positions)] = stimulated_cells
        self._active.slots[positions] = np.arange(len(positions))
        self._active.margins[positions] = np.inf

        # The operating system backs only the pages of these zeroed arrays that get used.
        edge_capacity = len(self._graph.outgoing_edges) + GROUP_SIZE * cell_count
        self._sources = _Sources(
            size=np.array([0]),
            cells=np.zeros(cell_count, np.int32),
            signs=np.zeros(cell_count, np.int8),
            traces=np.zeros((2, cell_count)),
            next_traces=np.zeros((2, cell_count)),
            bounds=np.zeros(cell_count),
            edge_ranges=np.zeros((cell_count + 1, 2), np.uint64),
            edges=simd.allocate_aligned_zeros((edge_capacity,), np.uint32),
            indices=np.full(cell_count, -1, np.int32),
        )
        log_steps = REFRACTORY_STEPS + CHUNK_STEPS
        max_spikes = (log_steps // REFRACTORY_STEPS + 1) * cell_count + log_steps * len(positions)
        self._log = _SpikeLog(np.zeros(log_steps + 1, np.int64), np.zeros(max_spikes, np.int32))
        self._scratch = np.zeros((cell_count + 1, 2), np.int32)

    def advance(self, input_events: np.ndarray) -> Spikes:
        """Simulate `CHUNK_STEPS` steps with boolean (CHUNK_STEPS, stimulated cells) events."""
        expected_shape = (CHUNK_STEPS, self._stimulated_count)
        if input_events.shape != expected_shape:
            raise ValueError(f"input_events has shape {input_events.shape}, not {expected_shape}")
        log = self._log
        _simulate_chunk(
            self._graph,
            self._dynamics,
            self._active,
            self._sources,
            log,
            self._scratch,
            np.ascontiguousarray(input_events, bool),
        )
        starts = log.starts[REFRACTORY_STEPS:]
        steps = np.repeat(self.completed_steps + np.arange(CHUNK_STEPS), np.diff(starts))
        spikes = Spikes(steps, self._active.cells[log.slots[starts[0] : starts[-1]]])
        self.completed_steps += CHUNK_STEPS

        recent_starts = log.starts[CHUNK_STEPS:]
        recent_slots = log.slots[recent_starts[0] : recent_starts[-1]]
        log.slots[: len(recent_slots)] = recent_slots
        log.starts[: len(recent_starts)] = recent_starts - recent_starts[0]
        return spikes


def _build_graph(connectome: Connectome, silenced_cells: np.ndarray) -> _Graph:
    order = load_cell_order(connectome)
    outgoing = load_outgoing_edges(connectome)
    incoming = connectome.synapse_counts
    signs = connectome.signs.copy()
    signs[silenced_cells] = 0
    # Cached and computed arrays differ in writability, which would compile the kernels twice.
    indptr, indices, counts = (
        as_strided(array, writeable=False)
        for array in (incoming.indptr, incoming.indices, incoming.data)
    )
    return _Graph(
        positions=order.positions,
        cells=order.cells,
        outgoing_starts=outgoing.starts,
        outgoing_edges=outgoing.edges,
        target_shift=outgoing.cell_shift,
        count_mask=get_max_count(outgoing.cell_shift),
        incoming_starts=indptr,
        incoming_cells=indices,
        incoming_counts=counts,
        signs=signs,
    )


def _build_dynamics(connectome: Connectome) -> _Dynamics:
    membrane_ms = connectome.parameters.time_constant_ms
    synapse_ms = SYNAPTIC_TIME_CONSTANT_MS
    weight_mv = connectome.parameters.synaptic_weight_mv
    voltage_decay = math.exp(-STEP_MS / membrane_ms)
    input_decay = math.exp(-STEP_MS / synapse_ms)
    # The exact voltage change in the first step after one synapse's input.
    unit_mv = weight_mv * synapse_ms / (membrane_ms - synapse_ms) * (voltage_decay - input_decay)
    steps = np.arange(round(10 * synapse_ms / STEP_MS))
    voltages = (voltage_decay**steps - input_decay**steps) / (voltage_decay - input_decay)
    return _Dynamics(
        voltage_decay=voltage_decay,
        input_decay=input_decay,
        threshold=(THRESHOLD_MV - REST_MV) / unit_mv,
        stimulus_voltage=STIMULUS_SYNAPSES * weight_mv / unit_mv,
        impulse_response=np.column_stack([voltages, input_decay**steps]),
        peak_response=float(voltages.max()),
    )


@_kernel
def _simulate_chunk(
    graph: _Graph,
    dynamics: _Dynamics,
    active: _ActiveCells,
    sources: _Sources,
    log: _SpikeLog,
    scratch: np.ndarray,
    input_events: np.ndarray,
) -> None:
    stimulated_count = input_events.shape[1]
    for step in range(CHUNK_STEPS):
        log_step = REFRACTORY_STEPS + step
        if step % DELAY_STEPS == 0:
            _predict_traces(graph, dynamics, active, sources, log, log_step - DELAY_STEPS)
            _raise_bounds(graph, dynamics, active, sources, scratch)
        _deliver_spikes(graph, active, sources, log, log_step - DELAY_STEPS)
        for slot in log.slots[log.starts[step] : log.starts[step + 1]]:
            if slot >= stimulated_count:  # its refractory period ends
                active.voltages[slot] = 0
                active.synaptic_inputs[slot] = 0
        spike_count = _integrate_cells(
            dynamics, active, input_events[step], log.slots[log.starts[log_step] :]
        )
        log.starts[log_step + 1] = log.starts[log_step] + spike_count


@_kernel
def _predict_traces(
    graph: _Graph,
    dynamics: _Dynamics,
    active: _ActiveCells,
    sources: _Sources,
    log: _SpikeLog,
    first_step: int,
) -> None:
    """Start a window, in which the spikes from `first_step` of the log onwards arrive."""
    response = dynamics.impulse_response
    voltage_decay = dynamics.voltage_decay**DELAY_STEPS
    input_gain = response[DELAY_STEPS, 0]
    input_decay = response[DELAY_STEPS, 1]
    traces = sources.traces
    next_traces = sources.next_traces
    for source in range(sources.size[0]):
        voltage = next_traces[0, source]
        synaptic_input = next_traces[1, source]
        traces[0, source] = voltage
        traces[1, source] = synaptic_input
        next_traces[0, source] = voltage_decay * voltage + input_gain * synaptic_input
        next_traces[1, source] = input_decay * synaptic_input + DENORMAL_OFFSET
    for offset in range(DELAY_STEPS):
        step = first_step + offset
        for slot in log.slots[log.starts[step] : log.starts[step + 1]]:
            cell = active.cells[slot]
            if sources.indices[cell] < 0:
                _add_source(graph, active, sources, cell)
            next_traces[0, sources.indices[cell]] += response[DELAY_STEPS - 1 - offset, 0]
            next_traces[1, sources.indices[cell]] += response[DELAY_STEPS - 1 - offset, 1]


@njit(inline="always")
def _get_outgoing_edges(graph: _Graph, cell: int) -> np.ndarray:
    position = graph.positions[cell]
    start = graph.outgoing_starts[position]
    return graph.outgoing_edges[start : graph.outgoing_starts[position + 1]]


@_kernel
def _add_source(graph: _Graph, active: _ActiveCells, sources: _Sources, cell: int) -> None:
    """Copy the edges from `cell` onto active cells, and reserve space for its other edges."""
    source = sources.size[0]
    sources.size[0] += 1
    sources.indices[cell] = source
    sources.cells[source] = cell
    sources.signs[source] = graph.signs[cell]
    sources.bounds[source] = 0 if graph.signs[cell] > 0 else np.inf
    outgoing_edges = _get_outgoing_edges(graph, cell)
    start = sources.edge_ranges[source, 0]
    end = start
    for edge in outgoing_edges:
        slot = active.slots[uint32(edge >> graph.target_shift)]
        synapse_count = edge >> SHIFT_BITS & graph.count_mask
        sources.edges[end] = slot << graph.target_shift | synapse_count
        end += uint64(slot >= 0)  # a branch here would be unpredictable
    sources.edges[end] = 0
    sources.edge_ranges[source, 1] = end
    capacity = (len(outgoing_edges) // GROUP_SIZE + 1) * GROUP_SIZE
    sources.edge_ranges[source + 1, 0] = start + uint64(capacity)


@_kernel
def _raise_bounds(
    graph: _Graph, dynamics: _Dynamics, active: _ActiveCells, sources: _Sources, scratch: np.ndarray
) -> None:
    """Make each bound hold for this window, and activate the cells that may then fire."""
    # No voltage falls faster than it decays, so its final value bounds all values in the window.
    growth = dynamics.voltage_decay**-DELAY_STEPS
    for source in range(sources.size[0]):
        voltage = sources.next_traces[0, source]
        if growth * voltage <= sources.bounds[source]:
            continue
        future_peak = voltage + dynamics.peak_response * sources.next_traces[1, source]
        bound = BOUND_HEADROOM * max(growth * voltage, future_peak)
        increase = bound - sources.bounds[source]
        sources.bounds[source] = bound
        for edge in _get_outgoing_edges(graph, sources.cells[source]):
            position = uint32(edge >> graph.target_shift)
            active.margins[position] -= increase * (edge >> SHIFT_BITS & graph.count_mask)
            if active.margins[position] < 0:
                _activate_cell(graph, active, sources, scratch, position)


@_kernel
def _activate_cell(
    graph: _Graph, active: _ActiveCells, sources: _Sources, scratch: np.ndarray, position: int
) -> None:
    """Give the cell at `position` a slot, its exact state, and an edge from each of its sources."""
    cell = graph.cells[position]
    slot = active.size[0]
    active.size[0] += 1
    active.cells[slot] = cell
    active.slots[position] = slot
    active.margins[position] = np.inf

    # Filtering first, without a branch, lets the cache misses of the second loop overlap.
    source_count = uint64(0)
    for index in range(
        uint64(graph.incoming_starts[cell]), uint64(graph.incoming_starts[cell + 1])
    ):
        source = sources.indices[uint32(graph.incoming_cells[index])]
        scratch[source_count, 0] = source
        scratch[source_count, 1] = graph.incoming_counts[index]
        source_count += uint64(source >= 0)
    voltage = 0.0
    synaptic_input = 0.0
    for index in range(source_count):
        source = uint32(scratch[index, 0])
        synapse_count = scratch[index, 1]
        voltage += sources.signs[source] * synapse_count * sources.traces[0, source]
        synaptic_input += sources.signs[source] * synapse_count * sources.traces[1, source]
        while synapse_count > 0:  # a large count takes several edges, as in the outgoing layout
            end = sources.edge_ranges[source, 1]
            sources.edges[end] = slot << graph.target_shift | min(synapse_count, graph.count_mask)
            sources.edge_ranges[source, 1] = end + uint64(1)
            synapse_count -= graph.count_mask
    active.voltages[slot] = voltage
    active.synaptic_inputs[slot] = synaptic_input


@_kernel
def _deliver_spikes(
    graph: _Graph, active: _ActiveCells, sources: _Sources, log: _SpikeLog, step: int
) -> None:
    """Add the signed synapse counts of the spikes at `step` of the log to `arriving_synapses`."""
    last_index = log.starts[step + DELAY_STEPS] - 1
    for index in range(log.starts[step], log.starts[step + 1]):
        source = sources.indices[active.cells[log.slots[index]]]
        next_source = sources.indices[active.cells[log.slots[min(index + 1, last_index)]]]
        next_source = max(next_source, 0)
        if sources.signs[source] > 0:
            _scatter_edges(graph, active, sources, source, next_source, 1)
        elif sources.signs[source] < 0:
            _scatter_edges(graph, active, sources, source, next_source, -1)


@njit(inline="always")
def _scatter_edges(
    graph: _Graph, active: _ActiveCells, sources: _Sources, source: int, next_source: int, sign: int
) -> None:
    """Add `sign` times the edges of `source`, while prefetching those of `next_source`."""
    edges = sources.edges
    totals = active.arriving_synapses
    shift = uint64(graph.target_shift)
    mask = graph.count_mask
    prefetch_index = sources.edge_ranges[next_source, 0]
    prefetch_end = sources.edge_ranges[next_source, 1]
    start = sources.edge_ranges[source, 0]
    end = sources.edge_ranges[source, 1]
    while start < end:
        if prefetch_index < prefetch_end:
            simd.prefetch(edges, prefetch_index * uint64(edges.itemsize), True)
            prefetch_index += uint64(GROUP_SIZE)
        for offset in range(GROUP_SIZE):
            edge = edges[start + uint64(offset)]
            totals[edge >> shift] += sign * (edge & mask)
        start += uint64(GROUP_SIZE)
    while prefetch_index < prefetch_end:
        simd.prefetch(edges, prefetch_index * uint64(edges.itemsize), True)
        prefetch_index += uint64(GROUP_SIZE)


@_kernel
def _integrate_cells(
    dynamics: _Dynamics, active: _ActiveCells, input_events: np.ndarray, spike_slots: np.ndarray
) -> int:
    """Advance the active cells by one step. Fill `spike_slots`, and return the spike count."""
    voltages = active.voltages
    synaptic_inputs = active.synaptic_inputs
    spike_count = 0
    for first in range(0, active.size[0], LANES):
        inputs = simd.load(synaptic_inputs, first, LANES)
        new_voltages = simd.load(voltages, first, LANES) * dynamics.voltage_decay + inputs
        arriving = simd.to_float64(simd.load(active.arriving_synapses, first, LANES))
        simd.store(voltages, first, new_voltages)
        simd.store(
            synaptic_inputs, first, inputs * dynamics.input_decay + DENORMAL_OFFSET + arriving
        )
        simd.store(active.arriving_synapses, first, simd.zeros(np.int32, LANES))
        spike_mask = simd.compare_greater(new_voltages, dynamics.threshold)
        while spike_mask:
            slot = uint64(first) + trailing_zeros(spike_mask)
            spike_mask &= spike_mask - uint64(1)
            voltages[slot] = -np.inf
            spike_slots[spike_count] = slot
            spike_count += 1
    for slot in range(len(input_events)):
        if voltages[slot] == -np.inf:  # a stimulated cell has no refractory period
            voltages[slot] = 0
            synaptic_inputs[slot] = 0
        elif input_events[slot]:
            voltages[slot] += dynamics.stimulus_voltage
    return spike_count
