"""A connectome's edges, packed in the order in which the kernels read them.

The layouts index cells by position: cells are sorted by type, because cells of one type share
targets and are driven together. An edge is one uint32: `cell << cell_shift | count << 2 | shift`.
`cell` is the position of the cell at the edge's other end, and `count` is unsigned. The edge
carries its source's rate in multiples of `2**shift` grid units (see docs/brain-engine.md).
"""

from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from .. import simd
from ..cache import Arrays, CacheKey, load_or_compute_arrays
from ..jit import njit
from .connectome import Connectome
from .connectome_tables import FC2_TYPES

LAYOUT_VERSION = 2  # increment when the same graph would be packed differently
GROUP_SIZE = 16  # edges in one vector, and in one cache line
POSITION_ALIGNMENT = 64  # cells in one word of the event bit mask
SHIFT_BITS = 2
SHIFT_COUNT = 2**SHIFT_BITS
MAX_COUNT_BITS = 12
PREFETCH_DISTANCE = 256  # edges; the incoming layout has this many spare ones at its end
# An edge with a fraction w of its target's synapses gets the largest shift with 4**shift * w below
# this. The variance of a cell's rounding error then has one bound, however many inputs it has.
ROUNDING_VARIANCE = 0.16
# Errors in PFL3's inputs become heading errors in a closed loop, so edges onto them have shift 0.
FINE_GRID_TYPES = ("EPG", "Delta7", *FC2_TYPES)


class OutgoingEdges(NamedTuple):
    """Edges by presynaptic cell, and there by rising shift, padded with count 0 to whole groups.

    An edge with more synapses than its count field holds is stored as several edges.
    """

    cell_shift: int
    starts: np.ndarray  # (positions + 1,) uint32: each cell's first edge
    group_counts: np.ndarray  # (positions, SHIFT_COUNT) uint32: groups that cover shifts 0 to k
    edges: np.ndarray  # padding targets the GROUP_SIZE positions after the last


class IncomingEdges(NamedTuple):
    """Edges by postsynaptic cell, split and padded like `OutgoingEdges`."""

    cell_shift: int
    starts: np.ndarray  # (positions + 1,) uint32
    edges: np.ndarray


class CellOrder(NamedTuple):
    cells: np.ndarray  # (cells,): the cell at each position
    positions: np.ndarray  # (cells,): the position of each cell
    position_count: int  # the cell count, rounded up to POSITION_ALIGNMENT


@lru_cache(maxsize=2)
def load_cell_order(connectome: Connectome) -> CellOrder:
    def sort_cells() -> Arrays:
        cells = np.argsort(connectome.types, kind="stable")
        return {"cells": cells, "positions": np.argsort(cells)}

    position_count = -(-connectome.cell_count // POSITION_ALIGNMENT) * POSITION_ALIGNMENT
    return CellOrder(
        **_load_layout("cell-order", connectome, sort_cells), position_count=position_count
    )


@lru_cache(maxsize=1)
def load_incoming_edges(connectome: Connectome) -> IncomingEdges:
    arrays = _load_layout("incoming-edges", connectome, lambda: _pack_incoming_edges(connectome))
    return IncomingEdges(get_cell_shift(connectome), **arrays)


@lru_cache(maxsize=1)
def load_outgoing_edges(connectome: Connectome) -> OutgoingEdges:
    arrays = _load_layout("outgoing-edges", connectome, lambda: _pack_outgoing_edges(connectome))
    return OutgoingEdges(get_cell_shift(connectome), **arrays)


def get_cell_shift(connectome: Connectome) -> int:
    position_bits = (connectome.cell_count + POSITION_ALIGNMENT + GROUP_SIZE).bit_length()
    return min(32 - position_bits, SHIFT_BITS + MAX_COUNT_BITS)


@njit(cache=True)
def get_max_count(cell_shift: int) -> int:
    """Return the largest synapse count of one packed edge, which is also its bit mask."""
    return (1 << (cell_shift - SHIFT_BITS)) - 1


@njit(cache=True, forceinline=True)
def unpack_edges(edges: Any, cell_shift: int) -> tuple[Any, Any, Any]:
    """Return vectors of each edge's cell, synapse count and value mask `-2**shift`."""
    counts = (edges >> SHIFT_BITS) & get_max_count(cell_shift)
    masks = (simd.zeros(np.uint32, GROUP_SIZE) - 1) << (edges & (SHIFT_COUNT - 1))
    return edges >> cell_shift, counts, masks


def _load_layout(name: str, connectome: Connectome, pack: Callable[[], Arrays]) -> Arrays:
    # The kernels check no index, so a layout that was packed differently must never reach them.
    inputs = {
        "graph": connectome.digest,
        "annotations": connectome.annotation_digest,
        "sizes": [GROUP_SIZE, POSITION_ALIGNMENT, SHIFT_BITS, MAX_COUNT_BITS, PREFETCH_DISTANCE],
        "rounding": [ROUNDING_VARIANCE, FINE_GRID_TYPES],
    }
    mapped_arrays = load_or_compute_arrays(CacheKey(name, inputs, LAYOUT_VERSION), pack)
    # Unlike a file mapping, NumPy's own memory gets huge pages, which random access needs.
    arrays = {}
    for array_name, mapped_array in mapped_arrays.items():
        arrays[array_name] = simd.allocate_aligned_zeros(
            mapped_array.shape, mapped_array.dtype.type
        )
        arrays[array_name][:] = mapped_array
    return arrays


def _pack_incoming_edges(connectome: Connectome) -> Arrays:
    order = load_cell_order(connectome)
    cell_shift = get_cell_shift(connectome)
    counts = connectome.synapse_counts
    shift_budgets = ROUNDING_VARIANCE * counts.sum(axis=1, dtype=counts.dtype)
    shift_budgets[np.isin(connectome.types, FINE_GRID_TYPES)] = 0
    split_count = int((counts.data // get_max_count(cell_shift)).sum(dtype=np.int64))
    capacity = counts.nnz + split_count + GROUP_SIZE * connectome.cell_count + PREFETCH_DISTANCE
    edges = np.zeros(capacity, np.uint32)
    starts = np.zeros(order.position_count + 1, np.uint32)
    _write_incoming_edges(
        counts.indptr, counts.indices, counts.data, shift_budgets, order, cell_shift, starts, edges
    )
    return {"starts": starts, "edges": edges[: starts[-1] + PREFETCH_DISTANCE]}


def _pack_outgoing_edges(connectome: Connectome) -> Arrays:
    """Transpose the incoming layout by a counting sort on source and shift."""
    incoming = load_incoming_edges(connectome)
    position_count = len(incoming.starts) - 1
    edge_counts = np.zeros((position_count, SHIFT_COUNT), np.int64)
    _transpose_edges(incoming, edge_counts, np.empty(0, np.uint32))
    ends = edge_counts.cumsum(axis=1)
    group_counts = -(-ends // GROUP_SIZE)
    starts = GROUP_SIZE * np.concatenate([[0], np.cumsum(group_counts[:, -1])])
    padding = (position_count + np.arange(GROUP_SIZE)) << incoming.cell_shift
    edges = np.tile(padding.astype(np.uint32), starts[-1] // GROUP_SIZE + 1)
    _transpose_edges(incoming, starts[:-1, None] + ends - edge_counts, edges)
    return {
        "starts": starts.astype(np.uint32),
        "group_counts": group_counts.astype(np.uint32),
        "edges": edges,
    }


@njit(cache=True)
def _write_incoming_edges(
    indptr: np.ndarray,
    indices: np.ndarray,
    counts: np.ndarray,
    shift_budgets: np.ndarray,
    order: CellOrder,
    cell_shift: int,
    starts: np.ndarray,
    edges: np.ndarray,
) -> None:
    """Fill `starts` and the zeroed `edges` from a CSR matrix of synapse counts."""
    max_count = get_max_count(cell_shift)
    cursor = 0
    for position in range(order.position_count):
        if position < len(order.cells):
            cell = order.cells[position]
            for index in range(indptr[cell], indptr[cell + 1]):
                remaining = counts[index]
                shift = 0
                for candidate in range(1, SHIFT_COUNT):
                    shift += remaining * 4.0**candidate <= shift_budgets[cell]
                source = order.positions[indices[index]]
                while remaining > 0:
                    count = min(remaining, max_count)
                    edges[cursor] = source << cell_shift | count << SHIFT_BITS | shift
                    cursor += 1
                    remaining -= count
        cursor += -cursor % GROUP_SIZE
        starts[position + 1] = cursor


@njit(cache=True)
def _transpose_edges(incoming: IncomingEdges, cursors: np.ndarray, edges: np.ndarray) -> None:
    """Advance cursors[source, shift] for each edge, and write it there if `edges` is not empty."""
    cell_shift = incoming.cell_shift
    for target in range(len(cursors)):
        for index in range(incoming.starts[target], incoming.starts[target + 1]):
            source = incoming.edges[index] >> cell_shift
            payload = incoming.edges[index] - (source << cell_shift)
            if payload:
                shift = payload % SHIFT_COUNT
                if len(edges):
                    edges[cursors[source, shift]] = target << cell_shift | payload
                cursors[source, shift] += 1
