"""Matrix products for layers a few hundred units wide, where BLAS spends much of its time packing.

All arrays are C-contiguous float32 unless noted. In `matmul_tn` the left operand is transposed,
and in `matmul_nt` the right one.
"""

from typing import Any, Protocol

import numpy as np
import torch
from llvmlite import ir
from numba import extending, types
from numba.cpython.unsafe.numbers import trailing_zeros

from .. import simd
from ..jit import njit
from . import amx

PANEL_WIDTH = 64 if simd.HAS_AVX512 else 16  # six rows of sums fill 3/4 of the registers
ROW_PADDING = 16  # keeps the rows of a panel from mapping to the same cache sets
# A tile of the sparse product's right operand fits in the L1 cache. One of its rows is eight
# vector registers, which hides the latency of a multiply-add.
TILE_HEIGHT = 64  # the bits of one mask
TILE_WIDTH = 128 if simd.HAS_AVX512 else 64


@njit(cache=True)
def multiply_dense(left: np.ndarray, right: np.ndarray, out: np.ndarray) -> None:
    """out = left @ right. `left` may be strided. `out`'s width is a multiple of PANEL_WIDTH."""
    row_count, width = out.shape
    for column in range(0, width, PANEL_WIDTH):
        for row_0 in range(0, row_count, 6):
            # Beyond the end, the last row is computed again.
            row_1 = min(row_0 + 1, row_count - 1)
            row_2 = min(row_0 + 2, row_count - 1)
            row_3 = min(row_0 + 3, row_count - 1)
            row_4 = min(row_0 + 4, row_count - 1)
            row_5 = min(row_0 + 5, row_count - 1)
            left_0 = left[row_0]
            left_1 = left[row_1]
            left_2 = left[row_2]
            left_3 = left[row_3]
            left_4 = left[row_4]
            left_5 = left[row_5]
            sum_0 = sum_1 = sum_2 = sum_3 = sum_4 = sum_5 = simd.zeros(np.float32, PANEL_WIDTH)
            for k in range(left.shape[1]):
                panel = simd.load(right, k * right.shape[1] + column, PANEL_WIDTH)
                sum_0 = simd.multiply_add(sum_0, panel, left_0[k])
                sum_1 = simd.multiply_add(sum_1, panel, left_1[k])
                sum_2 = simd.multiply_add(sum_2, panel, left_2[k])
                sum_3 = simd.multiply_add(sum_3, panel, left_3[k])
                sum_4 = simd.multiply_add(sum_4, panel, left_4[k])
                sum_5 = simd.multiply_add(sum_5, panel, left_5[k])
            simd.store(out, row_0 * width + column, sum_0)
            simd.store(out, row_1 * width + column, sum_1)
            simd.store(out, row_2 * width + column, sum_2)
            simd.store(out, row_3 * width + column, sum_3)
            simd.store(out, row_4 * width + column, sum_4)
            simd.store(out, row_5 * width + column, sum_5)


@extending.intrinsic
def _compute_nonzero_mask(_: Any, vector: Any) -> Any:
    """Return a uint64 whose bit i is set if lane i of a 64-lane float vector is not zero."""

    def emit_ir(context: Any, builder: Any, signature: Any, values: tuple) -> ir.Value:
        is_nonzero = builder.fcmp_unordered("!=", values[0], values[0].type(None))
        return builder.bitcast(is_nonzero, ir.IntType(64))

    return types.uint64(vector), emit_ir


@njit(cache=True)
def _compute_row_masks(matrix: np.ndarray) -> np.ndarray:
    """Return (blocks, rows) masks of the nonzero values in each block of 64 columns."""
    row_count, width = matrix.shape
    masks = np.empty((width // TILE_HEIGHT, row_count), np.uint64)
    for row in range(row_count):
        for block in range(len(masks)):
            values = simd.load(matrix, row * width + block * TILE_HEIGHT, TILE_HEIGHT)
            masks[block, row] = _compute_nonzero_mask(values)
    return masks


@njit(cache=True)
def _compute_column_masks(matrix: np.ndarray) -> np.ndarray:
    """Return `_compute_row_masks(matrix.T)`, for any number of rows."""
    masks = np.zeros((-(-len(matrix) // TILE_HEIGHT), matrix.shape[1]), np.uint64)
    for row in range(len(matrix)):
        values = matrix[row]
        block_masks = masks[row // TILE_HEIGHT]
        bit = np.uint64(1) << np.uint64(row % TILE_HEIGHT)
        for column in range(len(values)):
            block_masks[column] |= bit if values[column] != 0 else np.uint64(0)
    return masks


@njit(cache=True)
def _multiply_sparse(
    left: np.ndarray, masks: np.ndarray, right: np.ndarray, out: np.ndarray, tile: np.ndarray
) -> None:
    """out = left @ right, skipping the zeros of `left` that `masks` marks. `tile` is scratch.

    Terms are added in the order of `multiply_dense`, so the two give equal results.
    """
    row_count, width = out.shape
    for column in range(0, width, TILE_WIDTH):
        for block in range(len(masks)):
            first_k = block * TILE_HEIGHT
            for k in range(min(TILE_HEIGHT, len(right) - first_k)):
                values = simd.load(right, (first_k + k) * right.shape[1] + column, TILE_WIDTH)
                simd.store(tile, k * TILE_WIDTH, values)
            for row in range(row_count):
                total = simd.zeros(np.float32, TILE_WIDTH)
                if block > 0:
                    total = simd.load(out, row * width + column, TILE_WIDTH)
                factors = left[row, first_k:]
                mask = masks[block, row]
                while mask:
                    index = trailing_zeros(mask)
                    mask &= mask - np.uint64(1)
                    values = simd.load_unindexed(tile, index * np.uint64(TILE_WIDTH), TILE_WIDTH)
                    total = simd.multiply_add(total, values, factors[index])
                simd.store(out, row * width + column, total)


@njit(cache=True, forceinline=True)
def _pack_bfloat16(low: Any, high: Any) -> Any:
    """Round two float32 values to bfloat16, and return them in one uint32."""
    low_bits = np.uint32(np.float32(low).view(np.uint32) + 0x8000)
    high_bits = np.float32(high).view(np.uint32) + 0x8000
    return np.uint32(low_bits >> 16) | np.uint32(high_bits & 0xFFFF0000)


@njit(cache=True)
def _make_padded_view(buffer: np.ndarray, row_count: int, width: int) -> np.ndarray:
    return buffer[: row_count * (width + ROW_PADDING)].reshape(row_count, width + ROW_PADDING)


@njit(cache=True)
def _pack_row_pairs(matrix: np.ndarray, buffer: np.ndarray) -> np.ndarray:
    packed = _make_padded_view(buffer, len(matrix) // 2, matrix.shape[1])
    for row in range(len(packed)):
        even_row = matrix[2 * row]
        odd_row = matrix[2 * row + 1]
        packed_row = packed[row]
        for column in range(len(even_row)):
            packed_row[column] = _pack_bfloat16(even_row[column], odd_row[column])
    return packed


@njit(cache=True)
def _pack_column_pairs(matrix: np.ndarray, buffer: np.ndarray) -> np.ndarray:
    packed = buffer[: matrix.size // 2]
    values = matrix.ravel()
    for index in range(len(packed)):
        packed[index] = _pack_bfloat16(values[2 * index], values[2 * index + 1])
    return packed.reshape(len(matrix), -1)


@njit(cache=True)
def _transpose_matrix(matrix: np.ndarray, width: int, buffer: np.ndarray) -> np.ndarray:
    """Return `matrix[:, :width].T` with padded rows, in `buffer`. Sizes are multiples of 16."""
    transposed = _make_padded_view(buffer, width, len(matrix))
    for row in range(0, len(matrix), 16):
        for column in range(0, width, 16):
            source_index = row * matrix.shape[1] + column
            target_index = column * transposed.shape[1] + row
            simd.transpose_block(matrix, source_index, transposed, target_index)
    return transposed


class MatmulBackend(Protocol):
    """The three products of a square hidden layer."""

    def matmul(self, left: np.ndarray, right: np.ndarray, out: np.ndarray) -> None: ...
    def matmul_tn(self, left: np.ndarray, right: np.ndarray, out: np.ndarray) -> None: ...
    def matmul_nt(self, left: np.ndarray, right: np.ndarray, out: np.ndarray) -> None: ...


class DenseBackend:
    """For AVX-512. With `bfloat16`, operands are rounded to it and accumulated in float32."""

    multiply = staticmethod(multiply_dense)

    def __init__(self, batch_size: int, width: int, bfloat16: bool) -> None:
        self.bfloat16 = bfloat16
        shape = 2, max(batch_size, width) * (width + ROW_PADDING)
        buffers = simd.allocate_aligned_zeros(shape, np.uint32 if bfloat16 else np.float32)
        self.left_buffer, self.right_buffer = buffers

    def matmul(self, left: np.ndarray, right: np.ndarray, out: np.ndarray) -> None:
        if self.bfloat16:
            left = _pack_column_pairs(left, self.left_buffer)
            right = _pack_row_pairs(right, self.right_buffer)
        self.multiply(left, right, out)

    def matmul_tn(self, left: np.ndarray, right: np.ndarray, out: np.ndarray) -> None:
        if self.bfloat16:
            left = _pack_row_pairs(left, self.left_buffer)
            right = _pack_row_pairs(right, self.right_buffer)
        self.multiply(left.T, right, out)

    def matmul_nt(self, left: np.ndarray, right: np.ndarray, out: np.ndarray) -> None:
        if self.bfloat16:
            right = _pack_column_pairs(right, self.left_buffer)  # free again once transposed
        right = _transpose_matrix(right, right.shape[1], self.right_buffer)
        if self.bfloat16:
            left = _pack_column_pairs(left, self.left_buffer)
        self.multiply(left, right, out)


class AmxBackend(DenseBackend):
    """bfloat16 on AMX tiles. On Intel, bfloat16 vectors are slower than float32."""

    multiply = staticmethod(amx.multiply_packed)

    def matmul_tn(self, left: np.ndarray, right: np.ndarray, out: np.ndarray) -> None:
        left = _pack_row_pairs(left, self.right_buffer)  # free again once transposed
        left = _transpose_matrix(left, len(out), self.left_buffer)  # tiles need contiguous rows
        self.multiply(left, _pack_row_pairs(right, self.right_buffer), out)


class SparseBackend:
    """For ReLU layers, where about half of the activations and of their gradients are zero."""

    def __init__(self, width: int) -> None:
        self.tile = simd.allocate_aligned_zeros((TILE_HEIGHT * TILE_WIDTH,), np.float32)
        self.buffer = simd.allocate_aligned_zeros((width * (width + ROW_PADDING),), np.float32)

    def matmul(self, left: np.ndarray, right: np.ndarray, out: np.ndarray) -> None:
        _multiply_sparse(left, _compute_row_masks(left), right, out, self.tile)

    def matmul_tn(self, left: np.ndarray, right: np.ndarray, out: np.ndarray) -> None:
        _multiply_sparse(left.T, _compute_column_masks(left), right, out, self.tile)

    def matmul_nt(self, left: np.ndarray, right: np.ndarray, out: np.ndarray) -> None:
        self.matmul(left, _transpose_matrix(right, right.shape[1], self.buffer), out)


class BlasBackend:
    """Faster than `DenseBackend` where vectors are narrower than AVX-512."""

    def matmul(self, left: np.ndarray, right: np.ndarray, out: np.ndarray) -> None:
        np.matmul(left, right, out=out)

    def matmul_tn(self, left: np.ndarray, right: np.ndarray, out: np.ndarray) -> None:
        self.matmul(left.T, right, out)

    def matmul_nt(self, left: np.ndarray, right: np.ndarray, out: np.ndarray) -> None:
        self.matmul(left, right.T, out)


def select_backend(batch_size: int, width: int, activation: str, bfloat16: bool) -> MatmulBackend:
    if bfloat16:
        use_amx = simd.HAS_AMX and batch_size % amx.BLOCK_SIZE == 0 and torch.cpu._init_amx()
        return (AmxBackend if use_amx else DenseBackend)(batch_size, width, bfloat16=True)
    if activation == "relu" and width % TILE_WIDTH == 0:
        return SparseBackend(width)
    return DenseBackend(batch_size, width, bfloat16=False) if simd.HAS_AVX512 else BlasBackend()
