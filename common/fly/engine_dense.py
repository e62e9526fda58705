"""The dense form of the event-driven engine: it sums every incoming edge of every cell.

engine_events.py defines levels, dithers, values and accumulators. Sums wrap around in int32, which
is harmless, because the final result fits.
"""

from functools import cached_property
from typing import Any

import numpy as np

from .. import simd
from ..jit import njit
from .engine_base import run_in_threads, split_positions
from .engine_layouts import (
    GROUP_SIZE,
    POSITION_ALIGNMENT,
    PREFETCH_DISTANCE,
    SHIFT_BITS,
    SHIFT_COUNT,
    IncomingEdges,
    get_max_count,
    unpack_edges,
)

LANES = 32  # cases in one block: their int16 values for one cell are one cache line
MIN_BLOCK_CASES = 8  # fewer cases are faster one by one


class DenseProduct:
    def __init__(self, incoming: IncomingEdges, signs: np.ndarray, dithers: np.ndarray) -> None:
        """`signs` and `dithers` are (positions,) int32."""
        self._incoming = incoming
        self._signs = signs
        self._dithers = dithers
        self._spans = split_positions(incoming.starts)
        self._dither_sums = np.zeros_like(dithers)
        self._sum_values(dithers, self._dither_sums)

    def write_sums(self, rates: np.ndarray, accumulators: np.ndarray, cases: np.ndarray) -> None:
        """Recompute the rows `cases` of `accumulators` from `rates`, which are in grid units."""
        for start in range(0, len(cases), LANES):
            block = cases[start : start + LANES]
            if len(block) >= MIN_BLOCK_CASES:
                self._write_block_sums(rates, accumulators, block)
            else:
                for case in block:
                    self._write_case_sums(rates[case], accumulators[case])

    @cached_property
    def _block_values(self) -> np.ndarray:
        return simd.allocate_aligned_zeros((len(self._signs), LANES), np.int16)

    def _sum_values(self, values: np.ndarray, sums: np.ndarray) -> None:
        run_in_threads(
            lambda span: _sum_case_inputs(self._incoming, values, sums, *span), self._spans
        )

    def _write_case_sums(self, rates: np.ndarray, sums: np.ndarray) -> None:
        position_count = len(self._signs)
        levels = np.rint(rates[:position_count]).astype(np.int32)
        self._sum_values(levels * self._signs + self._dithers, sums)
        sums[:position_count] -= self._dither_sums

    def _write_block_sums(self, rates: np.ndarray, sums: np.ndarray, cases: np.ndarray) -> None:
        values = self._block_values

        def write_values(span: tuple[int, int]) -> None:
            _write_block_values(rates, cases, self._signs, self._dithers, values, *span)

        def sum_inputs(span: tuple[int, int]) -> None:
            _sum_block_inputs(self._incoming, values, self._dither_sums, cases, sums, *span)

        run_in_threads(write_values, self._spans)
        run_in_threads(sum_inputs, self._spans)


@njit(cache=True, nogil=True)
def _sum_case_inputs(
    incoming: IncomingEdges, values: np.ndarray, sums: np.ndarray, start: int, stop: int
) -> None:
    """Write the accumulators of positions `start` to `stop` from one case's values."""
    for position in range(start, stop):
        total = simd.zeros(np.uint32, GROUP_SIZE)
        for index in range(incoming.starts[position], incoming.starts[position + 1], GROUP_SIZE):
            simd.prefetch(incoming.edges, 4 * (index + 4 * PREFETCH_DISTANCE), True)
            edges = simd.load(incoming.edges, index, GROUP_SIZE)
            sources, counts, masks = unpack_edges(edges, incoming.cell_shift)
            total += counts * (masks & simd.gather(values, sources))
        sums[position] = simd.reduce_add(total)


@njit(cache=True, nogil=True)
def _write_block_values(
    rates: np.ndarray,
    cases: np.ndarray,
    signs: np.ndarray,
    dithers: np.ndarray,
    values: np.ndarray,
    start: int,
    stop: int,
) -> None:
    """Write the values of `cases` to (positions, LANES) `values`."""
    tile = np.empty(POSITION_ALIGNMENT, np.int32)
    for first in range(start, stop, POSITION_ALIGNMENT):
        tile_values = values[first:]
        for lane in range(len(cases)):
            for offset in range(0, POSITION_ALIGNMENT, GROUP_SIZE):
                position = first + offset
                flat_index = cases[lane] * rates.shape[1] + position
                simd.prefetch(rates, 4 * (flat_index + 2 * POSITION_ALIGNMENT), True)
                levels = simd.round_to_int(simd.load(rates, flat_index, GROUP_SIZE))
                levels = levels * simd.load(signs, position, GROUP_SIZE)
                simd.store(tile, offset, levels + simd.load(dithers, position, GROUP_SIZE))
            for offset in range(POSITION_ALIGNMENT):
                tile_values[offset, lane] = tile[offset]


@njit(cache=True, forceinline=True)
def _load_block_values(incoming: IncomingEdges, index: int, values: np.ndarray) -> Any:
    """Return what edge `index` carries in each lane."""
    ahead = incoming.edges[np.uintp(index + PREFETCH_DISTANCE)] >> incoming.cell_shift
    simd.prefetch(values, 2 * LANES * ahead, True)
    edge = incoming.edges[np.uintp(index)]
    lanes = simd.load(values, (edge >> incoming.cell_shift) * LANES, LANES)
    return lanes & (-1 << (edge & (SHIFT_COUNT - 1)))


@njit(cache=True, forceinline=True)
def _sum_four_edges(incoming: IncomingEdges, index: int, values: np.ndarray) -> Any:
    edges = simd.load(incoming.edges, index, 4)
    counts = (edges >> SHIFT_BITS) & get_max_count(incoming.cell_shift)
    first = _load_block_values(incoming, index, values)
    second = _load_block_values(incoming, index + 1, values)
    third = _load_block_values(incoming, index + 2, values)
    fourth = _load_block_values(incoming, index + 3, values)
    total = simd.multiply_pairs(first, second, counts, 0)
    return total + simd.multiply_pairs(third, fourth, counts, 1)


@njit(cache=True, nogil=True)
def _sum_block_inputs(
    incoming: IncomingEdges,
    values: np.ndarray,
    dither_sums: np.ndarray,
    cases: np.ndarray,
    accumulators: np.ndarray,
    start: int,
    stop: int,
) -> None:
    """Write the accumulators of `cases` at positions `start` to `stop` from a block's `values`."""
    tile = np.empty((GROUP_SIZE, LANES), np.int32)
    for first in range(start, stop, GROUP_SIZE):
        for offset in range(GROUP_SIZE):
            position = first + offset
            total = simd.zeros(np.int32, LANES)
            for index in range(incoming.starts[position], incoming.starts[position + 1], 4):
                simd.prefetch(incoming.edges, 4 * (index + 8 * PREFETCH_DISTANCE), False)
                total += _sum_four_edges(incoming, index, values)
            simd.store(tile, offset * LANES, simd.restore_lane_order(total) - dither_sums[position])
        for lane in range(len(cases)):
            case_sums = accumulators[cases[lane], first:]
            for offset in range(GROUP_SIZE):
                case_sums[offset] = tile[offset, lane]
