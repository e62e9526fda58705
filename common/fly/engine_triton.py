"""The rate engine on a Triton kernel, which takes a neural step in one pass over the edges."""

from typing import NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from scipy.sparse import csr_array

from .connectome import Connectome
from .engine_base import DENORMAL_THRESHOLD, validate_drive
from .engine_torch import TorchEngine

MAX_LANES = 32  # cases in one program: their rates for one cell are one cache line
# Rows with more edges than these are shared by more threads.
LONG_ROW_EDGES = 1_024
MEDIUM_ROW_EDGES = 192


class LaunchConfig(NamedTuple):
    """A program reads `tile_edges` edges at a time: of one long row, or a few of each other row."""

    tile_edges: int
    medium_row_edges: int
    short_row_edges: int
    warp_count: int


# From a search on an H100.
SINGLE_CASE_CONFIG = LaunchConfig(2_048, medium_row_edges=32, short_row_edges=16, warp_count=2)
BATCH_CONFIG = LaunchConfig(128, medium_row_edges=8, short_row_edges=8, warp_count=4)


class RowSet:
    """Some cells and the edges onto them, longest row first, so that a tile's rows are alike."""

    def __init__(
        self, cells: np.ndarray, matrix: csr_array, row_scales: np.ndarray, count_bits: int
    ) -> None:
        """With `count_bits`, an edge is one word: its source, then its signed integer weight."""
        lengths = np.diff(matrix.indptr)
        order = np.argsort(-lengths, kind="stable")
        self.count_bits = count_bits
        self.row_count = len(cells)
        self.long_end = int((lengths > LONG_ROW_EDGES).sum())
        self.medium_end = int((lengths > MEDIUM_ROW_EDGES).sum())
        edges = matrix.indices.astype(np.uint32) << count_bits
        float_weights = matrix.data
        if count_bits:
            edges |= matrix.data.astype(np.int32).view(np.uint32) & (1 << count_bits) - 1
            float_weights = np.empty(0)
        int_arrays = cells[order], matrix.indptr[order], lengths[order], edges
        float_arrays = row_scales[order], float_weights
        self.tensors = [
            *(torch.tensor(array.astype(np.int32), device="cuda") for array in int_arrays),
            *(torch.tensor(array.astype(np.float32), device="cuda") for array in float_arrays),
        ]


class TritonEngine(TorchEngine):
    def __init__(
        self,
        connectome: Connectome,
        inputs: np.ndarray,
        batch: int,
        replaced_rows: tuple[np.ndarray, csr_array],
    ) -> None:
        cell_count = connectome.cell_count
        no_weights = csr_array((cell_count, cell_count))
        super().__init__(no_weights, inputs, batch, connectome.relaxation, "cuda")
        drive_rows = np.full(cell_count, -1, np.int32)
        drive_rows[inputs] = np.arange(len(inputs))
        self._drive_rows = self._to_tensor(drive_rows)

        count_bits = 32 - cell_count.bit_length()
        counts = connectome.synapse_counts
        replaced_cells, replaced_weights = replaced_rows
        other_cells = np.setdiff1d(np.arange(cell_count), replaced_cells)
        fits_count_bits = counts.max(axis=1).toarray()[other_cells] < 1 << count_bits - 1
        packed_cells = other_cells[fits_count_bits]
        float_cells = other_cells[~fits_count_bits]
        signed_counts = counts[packed_cells].sorted_indices().astype(np.int32)
        signed_counts.data *= connectome.signs[signed_counts.indices]
        float_weights = connectome.build_weight_matrix(float_cells)
        row_sets = [
            RowSet(
                packed_cells, signed_counts, connectome.synapse_weights[packed_cells], count_bits
            ),
            RowSet(float_cells, float_weights, np.ones(len(float_cells)), 0),
            RowSet(replaced_cells, replaced_weights, np.ones(len(replaced_cells)), 0),
        ]
        self._row_sets = [row_set for row_set in row_sets if row_set.row_count]

    def advance(self, drive: np.ndarray, steps: int = 10) -> None:
        batch = self.batch
        drive = validate_drive(drive, (batch, len(self._inputs)))
        if not batch:
            return
        lanes = min(MAX_LANES, triton.next_power_of_2(batch))
        padding = -batch % lanes
        padded_drive = self._to_tensor(np.pad(drive.T, ((0, 0), (0, padding))))
        rates = torch.nn.functional.pad(self._rates, (0, padding)).contiguous()
        next_rates = torch.empty_like(rates)
        for _ in range(steps):
            self._launch_step(padded_drive, rates, next_rates)
            rates, next_rates = next_rates, rates
        self._rates = rates[:, :batch]

    def _launch_step(
        self, drive: torch.Tensor, rates: torch.Tensor, next_rates: torch.Tensor
    ) -> None:
        """All three tensors have one column for each case, padded to whole programs."""
        width = rates.shape[1]
        lanes = min(MAX_LANES, width)
        tile_edges, medium_edges, short_edges, warp_count = (
            SINGLE_CASE_CONFIG if lanes == 1 else BATCH_CONFIG
        )
        for rows in self._row_sets:
            medium_programs = triton.cdiv(
                rows.medium_end - rows.long_end, tile_edges // medium_edges
            )
            short_programs = triton.cdiv(
                rows.row_count - rows.medium_end, tile_edges // short_edges
            )
            _step_kernel[rows.long_end + medium_programs + short_programs, width // lanes](
                *rows.tensors, self._bias, self._drive_rows, drive, rates, next_rates, width,
                rows.long_end, rows.medium_end, rows.row_count, medium_programs,
                rows.count_bits, lanes, tile_edges, medium_edges, short_edges,
                self._relaxation, DENORMAL_THRESHOLD, num_warps=warp_count,
            )  # fmt: skip


@triton.jit
def _update_rows(
    cells, starts, lengths, edges, row_scales, float_weights,
    bias, drive_rows, drive, rates, next_rates, width, first_row, end_row,
    COUNT_BITS: tl.constexpr, LANES: tl.constexpr, ROWS: tl.constexpr, ROW_EDGES: tl.constexpr,
    RELAXATION: tl.constexpr, THRESHOLD: tl.constexpr,
):  # fmt: skip
    """Update ROWS cells from `first_row` on, reading ROW_EDGES edges of each at a time."""
    rows = first_row + tl.arange(0, ROWS)
    row_mask = rows < end_row
    start = tl.load(starts + rows, row_mask, 0)
    length = tl.load(lengths + rows, row_mask, 0)
    cases = tl.program_id(1) * LANES + tl.arange(0, LANES)
    sums = tl.zeros((ROWS, ROW_EDGES, LANES), tl.float32)
    for first_offset in range(0, tl.load(lengths + first_row), ROW_EDGES):
        offsets = first_offset + tl.arange(0, ROW_EDGES)[None, :]
        indices = start[:, None] + offsets
        edge_mask = offsets < length[:, None]
        edge = tl.load(edges + indices, edge_mask, 0, cache_modifier=".cg")
        if COUNT_BITS:
            weight = (edge << 32 - COUNT_BITS >> 32 - COUNT_BITS).to(tl.float32)
        else:
            weight = tl.load(float_weights + indices, edge_mask, 0)
        source = (edge.to(tl.uint32, bitcast=True) >> COUNT_BITS).to(tl.int32)
        sums += weight[:, :, None] * tl.load(rates + source[:, :, None] * width + cases)

    cell = tl.load(cells + rows, row_mask, 0)[:, None]
    drive_row = tl.load(drive_rows + cell)
    total = tl.sum(sums, 1) * tl.load(row_scales + rows, row_mask, 0)[:, None] + tl.load(
        bias + cell
    )
    total += tl.load(drive + drive_row * width + cases, drive_row >= 0, 0)
    rate = tl.load(rates + cell * width + cases)
    rate += RELAXATION * (tl.maximum(total, 0) - rate)
    rate = tl.where(rate > THRESHOLD, rate, 0)
    tl.store(next_rates + cell * width + cases, rate, row_mask[:, None])


@triton.jit
def _step_kernel(
    cells, starts, lengths, edges, row_scales, float_weights,
    bias, drive_rows, drive, rates, next_rates, width,
    long_end, medium_end, row_count, medium_programs,
    COUNT_BITS: tl.constexpr, LANES: tl.constexpr, TILE_EDGES: tl.constexpr,
    MEDIUM_EDGES: tl.constexpr, SHORT_EDGES: tl.constexpr,
    RELAXATION: tl.constexpr, THRESHOLD: tl.constexpr,
):  # fmt: skip
    program = tl.program_id(0)
    if program < long_end:
        _update_rows(
            cells, starts, lengths, edges, row_scales, float_weights,
            bias, drive_rows, drive, rates, next_rates, width, program, long_end,
            COUNT_BITS, LANES, 1, TILE_EDGES, RELAXATION, THRESHOLD,
        )  # fmt: skip
    elif program < long_end + medium_programs:
        _update_rows(
            cells, starts, lengths, edges, row_scales, float_weights,
            bias, drive_rows, drive, rates, next_rates, width,
            long_end + (program - long_end) * (TILE_EDGES // MEDIUM_EDGES), medium_end,
            COUNT_BITS, LANES, TILE_EDGES // MEDIUM_EDGES, MEDIUM_EDGES, RELAXATION, THRESHOLD,
        )  # fmt: skip
    else:
        _update_rows(
            cells, starts, lengths, edges, row_scales, float_weights,
            bias, drive_rows, drive, rates, next_rates, width,
            medium_end + (program - long_end - medium_programs) * (TILE_EDGES // SHORT_EDGES),
            row_count,
            COUNT_BITS, LANES, TILE_EDGES // SHORT_EDGES, SHORT_EDGES, RELAXATION, THRESHOLD,
        )  # fmt: skip
