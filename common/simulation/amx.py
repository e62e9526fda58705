"""The bfloat16 matrix product on Intel's AMX, whose eight tile registers hold 16 x 16 x 32 bits.

The operating system must permit AMX first, which `torch.cpu._init_amx` requests.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types

from .. import simd
from ..jit import njit

TILE_SIZE = 16
BLOCK_SIZE = 2 * TILE_SIZE  # both dimensions of the output must be multiples of this

# The operand of LDTILECFG: the palette, and each tile's bytes per row (uint16) and row count.
TILE_CONFIG = np.zeros(64, np.uint8)
TILE_CONFIG[0] = 1
TILE_CONFIG[16:32:2] = 4 * TILE_SIZE
TILE_CONFIG[48:56] = TILE_SIZE

Tile = ir.IntType(8)  # a register's number, which must be a constant


def _call_amx(builder: Any, name: str, *operands: ir.Value) -> None:
    simd.call_llvm(builder, f"llvm.x86.{name}", ir.VoidType(), operands)


def _define_tile_transfer(instruction: str) -> Callable:
    """Return an intrinsic (matrix, index, tile) for the tile at the flat `index` of `matrix`."""

    @simd.intrinsic(prefer_literal=True)
    def transfer_tile(_: Any, matrix: Any, index: Any, tile: Any) -> simd.Definition:
        def emit_ir(context: Any, builder: Any, signature: Any, arguments: tuple) -> None:
            pointer = simd.get_element_pointer(context, builder, signature, arguments)
            strides = context.make_array(matrix)(context, builder, arguments[0]).strides
            row_stride = builder.extract_value(strides, 0)
            _call_amx(builder, instruction, Tile(tile.literal_value), pointer, row_stride)

        return types.void(matrix, index, tile), emit_ir

    return transfer_tile


_load_tile = _define_tile_transfer("tileloadd64")
_store_tile = _define_tile_transfer("tilestored64")


@simd.intrinsic
def _configure_tiles(_: Any, config: Any) -> simd.Definition:
    def emit_ir(context: Any, builder: Any, signature: Any, arguments: tuple) -> None:
        _call_amx(builder, "ldtilecfg", simd.get_data_pointer(context, builder, config, *arguments))

    return types.void(config), emit_ir


@simd.intrinsic
def _clear_accumulators(_: Any) -> simd.Definition:
    def emit_ir(context: Any, builder: Any, signature: Any, arguments: tuple) -> None:
        for tile in range(4):
            _call_amx(builder, "tilezero", Tile(tile))

    return types.void(), emit_ir


@simd.intrinsic(prefer_literal=True)
def _multiply_tiles(_: Any, total: Any, left: Any, right: Any) -> simd.Definition:
    def emit_ir(context: Any, builder: Any, signature: Any, arguments: tuple) -> None:
        _call_amx(builder, "tdpbf16ps", *(Tile(tile.literal_value) for tile in signature.args))

    return types.void(total, left, right), emit_ir


@njit(cache=True)
def multiply_packed(left: np.ndarray, right: np.ndarray, out: np.ndarray) -> None:
    """out = left @ right, where each uint32 holds two bfloat16 values along the summed axis.

    `len(right)` is a multiple of TILE_SIZE. The operands' rows may be padded.
    """
    row_count, width = out.shape
    left_stride = left.shape[1]
    right_stride = right.shape[1]
    _configure_tiles(TILE_CONFIG)
    for row in range(0, row_count, BLOCK_SIZE):
        for column in range(0, width, BLOCK_SIZE):
            _clear_accumulators()
            for k in range(0, len(right), TILE_SIZE):
                _load_tile(left, row * left_stride + k, 4)
                _load_tile(right, k * right_stride + column, 6)
                _multiply_tiles(0, 4, 6)
                _load_tile(right, k * right_stride + column + TILE_SIZE, 7)
                _multiply_tiles(1, 4, 7)
                _load_tile(left, (row + TILE_SIZE) * left_stride + k, 5)
                _multiply_tiles(2, 5, 6)
                _multiply_tiles(3, 5, 7)
            index = row * width + column
            _store_tile(out, index, 0)
            _store_tile(out, index + TILE_SIZE, 1)
            _store_tile(out, index + TILE_SIZE * width, 2)
            _store_tile(out, index + TILE_SIZE * width + TILE_SIZE, 3)
