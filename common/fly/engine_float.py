"""Rate engines in plain float32: for small graphs, and for effects too weak for a rounded grid."""

import numpy as np
from scipy.sparse import csr_array

from .. import simd
from ..jit import njit
from .connectome import Connectome
from .engine_base import (
    DENORMAL_THRESHOLD,
    run_in_threads,
    split_positions,
    update_rate,
    validate_bias,
    validate_drive,
)
from .engine_layouts import (
    GROUP_SIZE,
    PREFETCH_DISTANCE,
    IncomingEdges,
    load_cell_order,
    load_incoming_edges,
    unpack_edges,
)

LANES = 32  # cases in one block
MIN_THREADED_EDGE_COUNT = 50_000  # a smaller graph's action is shorter than waking a thread


class BlockEngine:
    """Stores blocks of LANES cases cell by cell, so that an edge is one vector operation."""

    def __init__(
        self, weights: csr_array, inputs: np.ndarray, batch: int, relaxation: float
    ) -> None:
        cell_count = weights.shape[0]
        self._relaxation = np.float32(relaxation)
        self._input_count = len(inputs)
        self._cells = np.arange(cell_count)
        self._bias = np.zeros(cell_count, np.float32)
        # Each cell's row of the drive. Cells without a drive share the last row, which stays zero.
        self._drive_rows = np.full(cell_count, len(inputs), np.uint32)
        self._drive_rows[inputs] = np.arange(len(inputs))
        # The kernel reads two edges at a time, so a row of odd length gets one of weight zero.
        is_odd = np.diff(weights.indptr) % 2 == 1
        padding_indices = weights.indptr[1:][is_odd]
        self._matrix = (
            weights.indptr + np.concatenate([[0], np.cumsum(is_odd)]),
            np.insert(weights.indices.astype(np.uint32) * LANES, padding_indices, 0),
            np.insert(weights.data.astype(np.float32), padding_indices, 0),
        )
        self._is_threaded = weights.nnz >= MIN_THREADED_EDGE_COUNT
        self._allocate_blocks(batch)

    @property
    def batch(self) -> int:
        return len(self._flat_lanes)

    def set_bias(self, bias: np.ndarray) -> None:
        self._bias = validate_bias(bias, len(self._cells))

    def advance(self, drive: np.ndarray, steps: int = 10) -> None:
        drive = validate_drive(drive, (self.batch, self._input_count))
        blocks, lanes = np.divmod(self._flat_lanes, LANES)
        self._drive[blocks, :-1, lanes] = drive

        def advance_blocks(span: slice) -> None:
            _advance_blocks(
                *self._matrix,
                self._drive_rows,
                self._bias,
                self._drive[span],
                self._rates[span],
                self._next_rates[span.start],
                self._relaxation,
                steps,
            )

        spans = [slice(block, block + 1) for block in range(len(self._rates))]
        if spans and not self._is_threaded:
            spans = [slice(0, len(spans))]
        run_in_threads(advance_blocks, spans)

    def rates(self, cells: np.ndarray) -> np.ndarray:
        blocks, lanes = np.divmod(self._flat_lanes, LANES)
        return self._rates.take(self._cells[cells], axis=1)[blocks, :, lanes]

    def reset(self, mask: np.ndarray) -> None:
        blocks, lanes = np.divmod(self._flat_lanes[mask], LANES)
        self._rates[blocks, :, lanes] = 0

    def keep(self, mask: np.ndarray) -> None:
        self._flat_lanes: np.ndarray = self._flat_lanes[mask]
        # Moving cases is slow, so unused lanes stay until a whole block can be freed.
        if self.batch <= (len(self._rates) - 1) * LANES:
            rates = self.rates(self._cells)
            self._allocate_blocks(self.batch)
            blocks, lanes = np.divmod(self._flat_lanes, LANES)
            self._rates[blocks, :, lanes] = rates

    def _allocate_blocks(self, batch: int) -> None:
        block_count = -(-batch // LANES)
        shape = (2, block_count, len(self._cells), LANES)
        self._rates, self._next_rates = simd.allocate_aligned_zeros(shape, np.float32)
        drive_shape = (block_count, self._input_count + 1, LANES)
        self._drive = simd.allocate_aligned_zeros(drive_shape, np.float32)
        self._flat_lanes = np.arange(batch)  # of each case: block * LANES + lane


class SerialEngine:
    """Steps one case at a time on all threads, which suits a few cases of a large graph."""

    def __init__(
        self,
        connectome: Connectome,
        inputs: np.ndarray,
        batch: int,
        replaced_rows: tuple[np.ndarray, csr_array],
    ) -> None:
        order = load_cell_order(connectome)
        self._positions = order.positions
        self._incoming = load_incoming_edges(connectome)
        self._relaxation = np.float32(connectome.relaxation)
        self._input_positions = order.positions[inputs]
        replaced_cells, replaced_weights = replaced_rows
        self._replaced_positions = order.positions[replaced_cells]
        self._replaced_weights = replaced_weights[:, order.cells]
        self._signs, self._weights, self._bias = np.zeros((3, order.position_count), np.float32)
        self._signs[order.positions] = connectome.signs
        self._weights[order.positions] = connectome.synapse_weights
        self._weights[self._replaced_positions] = 0
        self._rates = np.zeros((batch, order.position_count), np.float32)

    @property
    def batch(self) -> int:
        return len(self._rates)

    def set_bias(self, bias: np.ndarray) -> None:
        self._bias[self._positions] = validate_bias(bias, len(self._positions))

    def advance(self, drive: np.ndarray, steps: int = 10) -> None:
        drive = validate_drive(drive, (self.batch, len(self._input_positions)))
        for rates, case_drive in zip(self._rates, drive, strict=True):
            for _ in range(steps):
                self._step_case(rates, case_drive)

    def rates(self, cells: np.ndarray) -> np.ndarray:
        return self._rates[:, self._positions[cells]]

    def reset(self, mask: np.ndarray) -> None:
        self._rates[mask] = 0

    def keep(self, mask: np.ndarray) -> None:
        self._rates = self._rates[mask]

    def _step_case(self, rates: np.ndarray, drive: np.ndarray) -> None:
        external = self._bias.copy()
        external[self._input_positions] += drive
        external[self._replaced_positions] += self._replaced_weights @ rates[: len(self._positions)]
        arguments = self._incoming, self._weights, rates * self._signs, external, self._relaxation
        spans = split_positions(self._incoming.starts)
        run_in_threads(lambda span: _update_case(*arguments, rates, *span), spans)


@njit(cache=True, nogil=True)
def _advance_blocks(
    row_starts: np.ndarray,
    source_offsets: np.ndarray,
    weights: np.ndarray,
    drive_rows: np.ndarray,
    bias: np.ndarray,
    drives: np.ndarray,
    blocks: np.ndarray,
    buffer: np.ndarray,
    relaxation: float,
    steps: int,
) -> None:
    """Take each (cells, LANES) block through all steps while it is in the cache."""
    for block in range(len(blocks)):
        rates = blocks[block]
        next_rates = buffer
        drive = drives[block]
        for _ in range(steps):
            for cell in range(len(bias)):
                # Two sums hide each other's latency.
                even = simd.load(drive, drive_rows[cell] * LANES, LANES) + bias[cell]
                odd = simd.zeros(np.float32, LANES)
                for index in range(row_starts[cell], row_starts[cell + 1], 2):
                    first = np.uintp(index)  # an unsigned index needs no check for wraparound
                    second = np.uintp(index + 1)
                    even += simd.load(rates, source_offsets[first], LANES) * weights[first]
                    odd += simd.load(rates, source_offsets[second], LANES) * weights[second]
                rate = simd.load(rates, cell * LANES, LANES)
                rate = update_rate(rate, even + odd, relaxation, DENORMAL_THRESHOLD)
                simd.store(next_rates, cell * LANES, rate)
            rates, next_rates = next_rates, rates
        if steps % 2:
            for cell in range(len(bias)):
                simd.store(next_rates, cell * LANES, simd.load(rates, cell * LANES, LANES))


@njit(cache=True, nogil=True)
def _update_case(
    incoming: IncomingEdges,
    synapse_weights: np.ndarray,
    signed_rates: np.ndarray,
    external: np.ndarray,
    relaxation: float,
    rates: np.ndarray,
    start: int,
    stop: int,
) -> None:
    """Update one case's `rates` at positions `start` to `stop`."""
    for position in range(start, stop):
        sums = simd.zeros(np.float32, GROUP_SIZE)
        for index in range(incoming.starts[position], incoming.starts[position + 1], GROUP_SIZE):
            simd.prefetch(incoming.edges, 4 * (index + 4 * PREFETCH_DISTANCE), True)
            edges = simd.load(incoming.edges, index, GROUP_SIZE)
            sources, counts, _ = unpack_edges(edges, incoming.cell_shift)
            sums += simd.gather(signed_rates, sources) * simd.to_float(counts)
        total = simd.reduce_add(sums) * synapse_weights[position] + external[position]
        rates[position] = update_rate(rates[position], total, relaxation, DENORMAL_THRESHOLD)
