"""The event-driven rate engine for large graphs. docs/brain-engine.md explains the method.

Each case keeps its rates as float32 in units of its own grid. A rate rounded to an integer is the
cell's level, and `sign * level + dither` is its value, where the dither is a fixed random integer.
An edge with shift k carries `(value & -2**k) - (dither & -2**k)`: the signed level, rounded without
bias to a multiple of 2**k. Each cell's int32 accumulator holds the exact sum of synapse count times
that number over its incoming edges.

A step updates every cell, and then brings the accumulators up to date in one of two ways that give
the same bits: it pushes the changed levels along outgoing edges, or it calls `DenseProduct`.
"""

from functools import cached_property
from typing import NamedTuple

import numba
import numpy as np
from numba.cpython.unsafe.numbers import leading_zeros, trailing_zeros
from scipy.sparse import csr_array, vstack

from .. import simd
from ..jit import njit
from .connectome import Connectome
from .engine_base import (
    DENORMAL_THRESHOLD,
    run_in_threads,
    update_rate,
    validate_bias,
    validate_drive,
)
from .engine_dense import DenseProduct
from .engine_layouts import (
    GROUP_SIZE,
    POSITION_ALIGNMENT,
    SHIFT_COUNT,
    get_max_count,
    load_cell_order,
    load_incoming_edges,
    load_outgoing_edges,
    unpack_edges,
)

BASE_LEVEL_COUNT = 1_750  # grid units in a case's largest rate or input, for gains up to 0.5
MIN_LEVEL_RATIO = 0.9  # a case gets a new grid when that number drifts outside these ratios
MAX_LEVEL_RATIO = 3
MAX_LEVEL = 32_000  # levels must fit int16, with room for the dither
MAX_GAIN = 0.96  # above this, errors grow too much for any grid that fits int16

VECTOR_SIZE = GROUP_SIZE  # cells that are updated at once
CHUNK_SIZE = 512  # cells whose previous rates and event masks stay in the L1 cache
GROUP_BUFFER_SIZE = 4_096  # edge groups that are listed before they are pushed
LIST_PREFETCH_DISTANCE = 16  # entries of the event list and of the group list
UNROLL = 4  # groups that are written unconditionally, which avoids mispredicted branches

# The dense form is faster when more than this fraction of the cells changes level in a step. It is
# lower for a batch that fills most of a dense block.
DENSE_EVENT_FRACTIONS = (0.6, 0.2)
LARGE_BATCH = 20

# The columns of `Network.sources`. The first SHIFT_COUNT hold `OutgoingEdges.group_counts`.
START_COLUMN = SHIFT_COUNT
DITHER_COLUMN = SHIFT_COUNT + 1
SIGN_COLUMN = SHIFT_COUNT + 2
SOURCE_COLUMN_COUNT = 8


class Network(NamedTuple):
    """What all cases share. Arrays over cells are indexed by position."""

    cell_shift: int
    edges: np.ndarray  # `OutgoingEdges.edges`
    sources: np.ndarray  # (positions, SOURCE_COLUMN_COUNT) int32: all that an event looks up
    synapse_weights: np.ndarray  # (positions,) float32, and 0 for the float rows
    relaxation: np.float32
    min_level: float  # the grid is chosen again when the largest rate or input leaves this range
    target_level: float
    max_level: float
    max_event_count: int


class ExternalInput(NamedTuple):
    """Drive, bias and float rows, in slots for only those vectors of cells that have any."""

    vector_slots: np.ndarray  # (positions / VECTOR_SIZE,): the first slot; 0 is a vector of zeros
    bias: np.ndarray  # (slots,)
    drive_slots: np.ndarray  # (inputs,)
    row_slots: np.ndarray  # (float rows,); the other three fields are their CSR matrix
    row_starts: np.ndarray
    row_sources: np.ndarray
    row_weights: np.ndarray


class CaseStates(NamedTuple):
    rates: np.ndarray  # (cases, positions + padding) float32, in grid units
    accumulators: np.ndarray  # (cases, positions + padding) int32
    grids: np.ndarray  # (cases,) float64: the rate of one grid unit
    remaining_steps: np.ndarray  # (cases,)
    is_stale: np.ndarray  # (cases,): the accumulators wait for the dense form


class Scratch(NamedTuple):
    """One thread's buffers."""

    external: np.ndarray  # (slots,) in grid units
    row_external: np.ndarray  # (float rows,): their external input without the recurrent part
    previous_rates: np.ndarray  # (CHUNK_SIZE,)
    masks: np.ndarray  # (CHUNK_SIZE / VECTOR_SIZE,) uint16: one bit for each changed level
    events: np.ndarray  # (events, 3) int32: position, previous level and level
    groups: np.ndarray  # uint64: first edge, then previous and new value in 16 bits each


class EventEngine:
    def __init__(
        self,
        connectome: Connectome,
        inputs: np.ndarray,
        batch: int,
        replaced_rows: tuple[np.ndarray, csr_array],
    ) -> None:
        self._connectome = connectome
        self._order = load_cell_order(connectome)
        self._inputs = inputs
        target_level = min(compute_target_level(connectome.gain), 0.75 * MAX_LEVEL)
        max_level = min(MAX_LEVEL_RATIO * target_level, MAX_LEVEL)
        self._float_cells, self._float_weights = collect_float_rows(
            connectome, replaced_rows, max_level
        )
        event_fraction = DENSE_EVENT_FRACTIONS[1 if batch >= LARGE_BATCH else 0]
        outgoing = load_outgoing_edges(connectome)
        self._network = Network(
            outgoing.cell_shift,
            outgoing.edges,
            build_source_table(connectome),
            build_synapse_weights(connectome, self._float_cells),
            np.float32(connectome.relaxation),
            min_level=MIN_LEVEL_RATIO * target_level,
            target_level=target_level,
            max_level=float(max_level),
            max_event_count=int(event_fraction * connectome.cell_count),
        )
        self.set_bias(np.zeros(connectome.cell_count, np.float32))

        self._finest_grid = DENORMAL_THRESHOLD / target_level
        # Padding edges add to the end of each row.
        shape = (2, batch, self._order.position_count + GROUP_SIZE)
        rates, accumulators = simd.allocate_aligned_zeros(shape, np.int32)
        self._states = CaseStates(
            rates.view(np.float32),
            accumulators,
            grids=np.full(batch, self._finest_grid),
            remaining_steps=np.zeros(batch, np.int64),
            is_stale=np.zeros(batch, bool),
        )
        self._cases = np.arange(batch)  # the rows of `_states` that are still in use

    @property
    def batch(self) -> int:
        return len(self._cases)

    def set_bias(self, bias: np.ndarray) -> None:
        bias = validate_bias(bias, self._connectome.cell_count)
        positions = self._order.positions
        biased_cells = np.flatnonzero(bias)
        cells = np.concatenate([self._inputs, self._float_cells, biased_cells])
        vectors = np.unique(positions[cells] // VECTOR_SIZE)
        vector_slots = np.zeros(self._order.position_count // VECTOR_SIZE, np.uint32)
        vector_slots[vectors] = VECTOR_SIZE * np.arange(1, len(vectors) + 1)
        slots = (vector_slots[positions // VECTOR_SIZE] + positions % VECTOR_SIZE).astype(np.uint32)
        slot_bias = np.zeros(VECTOR_SIZE * (len(vectors) + 1), np.float32)
        slot_bias[slots[biased_cells]] = bias[biased_cells]
        self._external = ExternalInput(
            vector_slots,
            slot_bias,
            drive_slots=slots[self._inputs],
            row_slots=slots[self._float_cells],
            row_starts=self._float_weights.indptr.astype(np.uint32),
            row_sources=positions[self._float_weights.indices].astype(np.uint32),
            row_weights=self._float_weights.data.astype(np.float32),
        )
        self._scratches: list[Scratch] = []

    def advance(self, drive: np.ndarray, steps: int = 10) -> None:
        drive = validate_drive(drive, (self.batch, len(self._inputs)))
        states = self._states
        states.remaining_steps[self._cases] = steps
        while len(pending := np.flatnonzero(states.remaining_steps[self._cases] > 0)):
            self._advance_until_stale(pending, drive)
            if len(stale_cases := np.flatnonzero(states.is_stale)):
                self._dense_product.write_sums(states.rates, states.accumulators, stale_cases)
                states.is_stale[stale_cases] = False

    def rates(self, cells: np.ndarray) -> np.ndarray:
        rates = self._states.rates[self._cases[:, None], self._order.positions[cells]]
        return (rates * self._states.grids[self._cases, None]).astype(np.float32)

    def reset(self, mask: np.ndarray) -> None:
        cases = self._cases[mask]
        self._states.rates[cases] = 0
        self._states.accumulators[cases] = 0
        self._states.grids[cases] = self._finest_grid

    def keep(self, mask: np.ndarray) -> None:
        self._cases = self._cases[mask]

    def _allocate_scratch(self) -> Scratch:
        event_capacity = self._network.max_event_count + CHUNK_SIZE
        max_group_count = int(self._network.sources[:, SHIFT_COUNT - 1].max())
        group_capacity = GROUP_BUFFER_SIZE + max_group_count + UNROLL + LIST_PREFETCH_DISTANCE
        return Scratch(
            external=simd.allocate_aligned_zeros(self._external.bias.shape, np.float32),
            row_external=np.zeros(len(self._float_cells), np.float32),
            previous_rates=simd.allocate_aligned_zeros((CHUNK_SIZE,), np.float32),
            masks=np.zeros(CHUNK_SIZE // VECTOR_SIZE, np.uint16),
            events=np.zeros((event_capacity, 3), np.int32),
            groups=np.zeros(group_capacity, np.uint64),
        )

    def _advance_until_stale(self, pending: np.ndarray, drive: np.ndarray) -> None:
        """Step the cases at the batch indices `pending`. Each runs on one thread, in its cache."""
        thread_count = min(numba.get_num_threads(), len(pending))
        while len(self._scratches) < thread_count:
            self._scratches.append(self._allocate_scratch())
        queue = iter(pending.tolist())

        def advance_cases(scratch: Scratch) -> None:
            for index in queue:
                case = self._cases[index]
                _advance_case(
                    self._network, self._external, self._states, scratch, case, drive[index]
                )

        run_in_threads(advance_cases, self._scratches[:thread_count])

    @cached_property
    def _dense_product(self) -> DenseProduct:
        sources = self._network.sources
        incoming = load_incoming_edges(self._connectome)
        return DenseProduct(
            incoming, sources[:, SIGN_COLUMN].copy(), sources[:, DITHER_COLUMN].copy()
        )


def compute_target_level(gain: float) -> float:
    """Return the grid units in a case's largest rate. Feedback amplifies the rounding errors."""
    return BASE_LEVEL_COUNT * max(1.0, gain / (1 - gain))


def build_source_table(connectome: Connectome) -> np.ndarray:
    """Return `Network.sources`."""
    order = load_cell_order(connectome)
    outgoing = load_outgoing_edges(connectome)
    sources = simd.allocate_aligned_zeros((order.position_count, SOURCE_COLUMN_COUNT), np.int32)
    sources[:, :SHIFT_COUNT] = outgoing.group_counts
    sources[:, START_COLUMN] = outgoing.starts[:-1]
    dithers = np.random.default_rng(0).integers(2 ** (SHIFT_COUNT - 1), size=connectome.cell_count)
    sources[order.positions, DITHER_COLUMN] = dithers
    sources[order.positions, SIGN_COLUMN] = connectome.signs
    return sources


def build_synapse_weights(connectome: Connectome, float_cells: np.ndarray) -> np.ndarray:
    """Return `Network.synapse_weights`."""
    order = load_cell_order(connectome)
    weights = simd.allocate_aligned_zeros((order.position_count,), np.float32)
    weights[order.positions] = connectome.synapse_weights
    weights[order.positions[float_cells]] = 0
    return weights


def collect_float_rows(
    connectome: Connectome, replaced_rows: tuple[np.ndarray, csr_array], max_level: float
) -> tuple[np.ndarray, csr_array]:
    """Return the cells whose input is summed from unrounded rates, and the weights onto them.

    These are the replaced rows; PFL3, whose small rates steer the body; cells whose accumulator
    could overflow; and the targets of split edges, whose parts would collide in one scatter.
    """
    counts = connectome.synapse_counts
    max_value = max_level + 2**SHIFT_COUNT
    is_float_row = connectome.synapse_weights * 2**31 <= connectome.gain * max_value
    is_float_row |= connectome.types == "PFL3"
    max_count = get_max_count(load_outgoing_edges(connectome).cell_shift)
    split_edges = np.flatnonzero(counts.data > max_count)
    is_float_row[np.searchsorted(counts.indptr, split_edges, side="right") - 1] = True
    replaced_cells, replaced_weights = replaced_rows
    is_float_row[replaced_cells] = False
    cells = np.flatnonzero(is_float_row)
    weights = vstack([replaced_weights, connectome.build_weight_matrix(cells)], "csr")
    return np.concatenate([replaced_cells, cells]), weights


@njit(cache=True, nogil=True, error_model="numpy")
def _advance_case(
    network: Network,
    external: ExternalInput,
    states: CaseStates,
    scratch: Scratch,
    case: int,
    drive: np.ndarray,
) -> None:
    """Take the case's remaining steps, or stop and mark it stale if it needs the dense form."""
    rates = states.rates[case]
    accumulators = states.accumulators[case]
    max_input = _add_drive_to_bias(external, drive, scratch.external)
    if max_input > network.max_level * states.grids[case]:
        _choose_grid(network, states, case, max_input)
        if states.is_stale[case]:
            return
    units_per_rate = 1 / states.grids[case]
    for slot in range(len(scratch.external)):
        scratch.external[slot] *= units_per_rate
    for row in range(len(external.row_slots)):
        scratch.row_external[row] = scratch.external[external.row_slots[row]]
    threshold = np.float32(DENORMAL_THRESHOLD * units_per_rate)

    while states.remaining_steps[case] > 0:
        states.remaining_steps[case] -= 1
        _add_float_rows(external, rates, scratch)
        # Alternating the direction starts each pass on the cells that are still in the cache.
        is_reversed = states.remaining_steps[case] % 2 == 1
        event_count, max_rate = _update_cells(
            network, external, rates, accumulators, scratch, threshold, is_reversed
        )
        largest = max(max_rate, max_input * units_per_rate)
        if largest > 0 and not network.min_level <= largest <= network.max_level:
            _choose_grid(network, states, case, max_input)
            states.is_stale[case] = True
            return
        if event_count > network.max_event_count:
            states.is_stale[case] = True
            return
        _push_events(network, accumulators, scratch, event_count)


@njit(cache=True)
def _add_drive_to_bias(external: ExternalInput, drive: np.ndarray, totals: np.ndarray) -> float:
    """Write each slot's drive plus bias to `totals`, and return the largest, or 0."""
    for slot in range(len(totals)):
        totals[slot] = external.bias[slot]
    for index in range(len(drive)):
        totals[external.drive_slots[index]] += drive[index]
    return _find_maximum(totals)


@njit(cache=True)
def _find_maximum(values: np.ndarray) -> float:
    """Return the largest of 0 and float32 `values`, whose length is a multiple of VECTOR_SIZE."""
    maxima = simd.zeros(np.float32, VECTOR_SIZE)
    for start in range(0, len(values), VECTOR_SIZE):
        maxima = simd.maximum(simd.load(values, start, VECTOR_SIZE), maxima)
    return np.float64(simd.reduce_max(maxima))


@njit(cache=True, error_model="numpy")
def _choose_grid(network: Network, states: CaseStates, case: int, max_input: float) -> None:
    """Rescale the case to a new grid. It is then stale, unless all its rates are 0."""
    rates = states.rates[case]
    max_rate = _find_maximum(rates) * states.grids[case]
    grid = max(max_rate, max_input, DENORMAL_THRESHOLD) / network.target_level
    factor = states.grids[case] / grid
    for position in range(len(rates)):
        rates[position] *= factor
    states.grids[case] = grid
    states.is_stale[case] = max_rate > 0


@njit(cache=True, fastmath={"reassoc", "contract"})
def _add_float_rows(external: ExternalInput, rates: np.ndarray, scratch: Scratch) -> None:
    for row in range(len(external.row_slots)):
        total = np.float32(0)
        for index in range(external.row_starts[row], external.row_starts[row + 1]):
            total += external.row_weights[index] * rates[external.row_sources[index]]
        scratch.external[external.row_slots[row]] = scratch.row_external[row] + total


@njit(cache=True, error_model="numpy")
def _update_cells(
    network: Network,
    external: ExternalInput,
    rates: np.ndarray,
    accumulators: np.ndarray,
    scratch: Scratch,
    threshold: float,
    is_reversed: bool,
) -> tuple[int, float]:
    """Update every rate. Return the number of changed levels and the largest rate.

    The changes are listed in `scratch.events` until there are more than `network.max_event_count`.
    """
    weights = network.synapse_weights
    masks = scratch.masks
    mask_words = masks.view(np.uint64)
    events = scratch.events
    maxima = simd.zeros(np.float32, VECTOR_SIZE)
    event_count = 0
    chunk_count = -(-len(weights) // CHUNK_SIZE)
    for chunk in range(chunk_count):
        start = (chunk_count - 1 - chunk if is_reversed else chunk) * CHUNK_SIZE
        size = min(CHUNK_SIZE, len(weights) - start)
        vector_slots = external.vector_slots[start // VECTOR_SIZE :]
        for vector in range(size // VECTOR_SIZE):
            position = start + vector * VECTOR_SIZE
            # The next chunk, which the hardware cannot predict when the pass is reversed.
            next_byte = 4 * (position + (-CHUNK_SIZE if is_reversed else CHUNK_SIZE))
            simd.prefetch(accumulators, next_byte, True)
            simd.prefetch(weights, next_byte, True)
            simd.prefetch(rates, next_byte, True)
            sums = simd.to_float(simd.load(accumulators, position, VECTOR_SIZE))
            total = sums * simd.load(weights, position, VECTOR_SIZE)
            total += simd.load(scratch.external, vector_slots[vector], VECTOR_SIZE)
            previous = simd.load(rates, position, VECTOR_SIZE)
            updated = update_rate(previous, total, network.relaxation, threshold)
            simd.store(rates, position, updated)
            simd.store(scratch.previous_rates, vector * VECTOR_SIZE, previous)
            maxima = simd.maximum(updated, maxima)
            levels = simd.round_to_int(updated)
            masks[vector] = simd.compare_not_equal(levels, simd.round_to_int(previous))
        if event_count > network.max_event_count:
            continue

        for word in range(size // POSITION_ALIGNMENT):
            bits = mask_words[word]
            while bits:
                offset = np.uintp(word * POSITION_ALIGNMENT) + trailing_zeros(bits)
                bits &= bits - np.uint64(1)
                event = np.uintp(event_count)
                position = np.uintp(start) + offset
                events[event, 0] = position
                events[event, 1] = np.int32(np.rint(scratch.previous_rates[offset]))
                events[event, 2] = np.int32(np.rint(rates[position]))
                event_count += 1
    return event_count, np.float64(simd.reduce_max(maxima))


@njit(cache=True, error_model="numpy")
def _push_events(
    network: Network, accumulators: np.ndarray, scratch: Scratch, event_count: int
) -> None:
    """List the edge groups that the events change, and push them a buffer at a time."""
    sources = network.sources
    events = scratch.events
    groups = scratch.groups
    group_count = 0
    for event in range(event_count):
        next_source = np.int64(events[np.uintp(event + LIST_PREFETCH_DISTANCE), 0])
        simd.prefetch(sources, 4 * SOURCE_COLUMN_COUNT * next_source, True)
        source = np.uintp(events[event, 0])
        previous = events[event, 1] * sources[source, SIGN_COLUMN] + sources[source, DITHER_COLUMN]
        value = events[event, 2] * sources[source, SIGN_COLUMN] + sources[source, DITHER_COLUMN]
        # An edge changes only if a bit at or above its shift does.
        highest_bit = 63 - np.int64(leading_zeros(np.uint64(previous ^ value | 1)))
        changed_groups = sources[source, np.uintp(min(highest_bit, SHIFT_COUNT - 1))]
        entry = np.uint64(value << 48 | (previous & 0xFFFF) << 32 | sources[source, START_COLUMN])
        cursor = 0
        while True:
            for index in range(cursor, cursor + UNROLL):
                groups[np.uintp(group_count + index)] = entry + np.uint64(GROUP_SIZE * index)
            cursor += UNROLL
            if cursor >= changed_groups:
                break
        group_count += changed_groups
        if group_count >= GROUP_BUFFER_SIZE or event == event_count - 1:
            _push_groups(network, accumulators, groups, group_count)
            group_count = 0


@njit(cache=True, error_model="numpy")
def _push_groups(
    network: Network, accumulators: np.ndarray, groups: np.ndarray, group_count: int
) -> None:
    next_edges = simd.load(network.edges, np.uint32(groups[0]), GROUP_SIZE)
    for index in range(group_count):
        ahead = np.uint32(groups[np.uintp(index + LIST_PREFETCH_DISTANCE)])
        simd.prefetch(network.edges, 4 * np.int64(ahead), True)
        edges = next_edges
        # Loaded before this group's stores, so that it does not wait for their addresses.
        next_edges = simd.load(network.edges, np.uint32(groups[np.uintp(index + 1)]), GROUP_SIZE)
        previous = np.int16(groups[index] >> np.uint64(32))
        value = np.int16(groups[index] >> np.uint64(48))
        targets, counts, masks = unpack_edges(edges, network.cell_shift)
        simd.scatter_add(accumulators, targets, counts * ((masks & value) - (masks & previous)))
