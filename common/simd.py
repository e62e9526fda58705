"""Explicit SIMD vectors for Numba, which does not vectorize sparse loops by itself.

The intrinsics emit LLVM IR that compiles for AVX-512, AVX2 and Arm; only the bfloat16 product needs
a particular instruction set. Arrays must be contiguous, and are indexed flat and unchecked.
"""

import operator
import platform
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np
from llvmlite import ir
from llvmlite.binding import get_host_cpu_name
from numba import config, extending, types
from numba.core import cgutils
from numba.core.codegen import get_host_cpu_features
from numba.extending import models, overload, register_model

from .cache import ALIGNMENT

I16 = ir.IntType(16)
I32 = ir.IntType(32)
I64 = ir.IntType(64)

_CPU_FEATURES = (
    get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
).split(",")
HAS_AVX512 = "+avx512f" in _CPU_FEATURES
HAS_BFLOAT16 = "+avx512bf16" in _CPU_FEATURES
HAS_AMX = "+amx-bf16" in _CPU_FEATURES
# AMD implements gather and scatter instructions in microcode, where scalar accesses are faster.
HAS_FAST_SCATTER = HAS_AVX512 and not (config.CPU_NAME or get_host_cpu_name()).startswith("znver")
# x86 multiplies and adds interleaved pairs in one instruction, and Arm one term at a time.
# Both forms are correct anywhere, but each is slow on the other architecture.
HAS_PAIRWISE_MULTIPLY = platform.machine().lower() in ("x86_64", "amd64")

# Adding this to a float32 below 2**22 leaves the nearest integer in the low bits of the sum.
_ROUNDING_OFFSET = 1.5 * 2**23
_ROUNDING_OFFSET_BITS = 0x4B400000

Definition = tuple[Any, Callable]  # a signature, and the function that emits its IR
intrinsic: Any = extending.intrinsic  # its type hints ignore that callers omit the first argument


class Vector(types.Type):
    def __init__(self, dtype: types.Number, lanes: int) -> None:
        self.dtype = dtype
        self.lanes = lanes
        super().__init__(f"Vector({dtype} x {lanes})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        element_type = manager.lookup(vector.dtype).get_value_type()
        super().__init__(manager, vector, ir.VectorType(element_type, vector.lanes))


def allocate_aligned_zeros(shape: tuple[int, ...], dtype: type) -> np.ndarray:
    """Return zeros that start on a cache line, so that no vector straddles two lines."""
    byte_count = int(np.prod(shape)) * np.dtype(dtype).itemsize
    buffer = np.zeros(byte_count + ALIGNMENT, np.uint8)
    offset = -buffer.ctypes.data % ALIGNMENT
    return buffer[offset : offset + byte_count].view(dtype).reshape(shape)


def get_data_pointer(context: Any, builder: Any, array_type: Any, array: ir.Value) -> ir.Value:
    return context.make_array(array_type)(context, builder, array).data


def get_element_pointer(context: Any, builder: Any, signature: Any, arguments: tuple) -> ir.Value:
    """Return the address of array[index], where these are the first two `arguments`."""
    data = get_data_pointer(context, builder, signature.args[0], arguments[0])
    return builder.gep(data, [context.cast(builder, arguments[1], signature.args[1], types.intp)])


def call_llvm(builder: Any, name: str, return_type: ir.Type, arguments: Sequence) -> ir.Value:
    function_type = ir.FunctionType(return_type, [argument.type for argument in arguments])
    function = cgutils.get_or_insert_function(builder.module, function_type, name)
    return builder.call(function, arguments)


def _emit_load(builder: Any, pointer: ir.Value, vector_type: ir.Type) -> ir.Value:
    return builder.load(builder.bitcast(pointer, vector_type.as_pointer()), align=1)


def _shuffle(builder: Any, first: ir.Value, second: ir.Value, lanes: Iterable[int]) -> ir.Value:
    mask = list(lanes)
    return builder.shuffle_vector(first, second, ir.VectorType(I32, len(mask))(mask))


def _splat(builder: Any, scalar: ir.Value, lanes: int) -> ir.Value:
    vector = builder.insert_element(ir.VectorType(scalar.type, 1)(None), scalar, I32(0))
    return _shuffle(builder, vector, vector, [0] * lanes)


def _cast_operand(context: Any, builder: Any, value: ir.Value, source: Any, target: Any) -> Any:
    """Cast a scalar of type `source` to the scalar or vector type `target`; keep a vector."""
    if isinstance(source, Vector):
        return value
    if isinstance(target, Vector):
        return _splat(builder, context.cast(builder, value, source, target.dtype), target.lanes)
    return context.cast(builder, value, source, target)


@intrinsic(prefer_literal=True)
def zeros(_: Any, dtype: Any, lanes: Any) -> Definition:
    def emit_ir(context: Any, builder: Any, signature: Any, arguments: tuple) -> ir.Value:
        return context.get_value_type(signature.return_type)(None)

    return Vector(dtype.instance_type, lanes.literal_value)(dtype, lanes), emit_ir


@intrinsic(prefer_literal=True)
def load(_: Any, array: Any, index: Any, lanes: Any) -> Definition:
    def emit_ir(context: Any, builder: Any, signature: Any, arguments: tuple) -> ir.Value:
        pointer = get_element_pointer(context, builder, signature, arguments)
        return _emit_load(builder, pointer, context.get_value_type(signature.return_type))

    return Vector(array.dtype, lanes.literal_value)(array, index, lanes), emit_ir


@intrinsic(prefer_literal=True)
def load_unindexed(_: Any, array: Any, index: Any, lanes: Any) -> Definition:
    """As `load`, with the address in one register.

    Intel issues an arithmetic instruction with a base-plus-index operand as two operations.
    """

    def emit_ir(context: Any, builder: Any, signature: Any, arguments: tuple) -> ir.Value:
        pointer = get_element_pointer(context, builder, signature, arguments)
        # Empty assembly hides the address's origin from the compiler.
        identity_type = ir.FunctionType(pointer.type, [pointer.type])
        pointer = builder.asm(identity_type, "", "=r,0", [pointer], side_effect=False)
        return _emit_load(builder, pointer, context.get_value_type(signature.return_type))

    return Vector(array.dtype, lanes.literal_value)(array, index, lanes), emit_ir


@intrinsic
def store(_: Any, array: Any, index: Any, vector: Any) -> Definition | None:
    """Write `vector` to array[index:]. Both must have elements of the same width."""
    if array.dtype.bitwidth != vector.dtype.bitwidth:
        return None

    def emit_ir(context: Any, builder: Any, signature: Any, arguments: tuple) -> None:
        pointer = get_element_pointer(context, builder, signature, arguments)
        value = arguments[2]
        builder.store(value, builder.bitcast(pointer, value.type.as_pointer()), align=1)

    return types.void(array, index, vector), emit_ir


@intrinsic
def transpose_block(
    _: Any, source: Any, source_index: Any, target: Any, target_index: Any
) -> Definition:
    """Transpose 16 x 16 elements of 32 bits, between flat indices of two matrices."""

    def emit_ir(context: Any, builder: Any, signature: Any, arguments: tuple) -> None:
        def get_row_pointers(matrix_type: Any, matrix: ir.Value, index: ir.Value) -> list[ir.Value]:
            array = context.make_array(matrix_type)(context, builder, matrix)
            width = builder.extract_value(array.shape, 1)
            offsets = [builder.add(index, builder.mul(width, I64(row))) for row in range(16)]
            pointer_type = ir.VectorType(I32, 16).as_pointer()
            return [builder.bitcast(builder.gep(array.data, [i]), pointer_type) for i in offsets]

        rows = [builder.load(row, align=1) for row in get_row_pointers(source, *arguments[:2])]
        halves = np.arange(32).reshape(2, 16).T.reshape(2, 16).tolist()
        for _ in range(4):  # each interleaving moves one bit of the row index to the lane index
            pairs = zip(rows[:8], rows[8:], strict=True)
            rows = [_shuffle(builder, low, high, lanes) for low, high in pairs for lanes in halves]
        for row, pointer in zip(rows, get_row_pointers(target, *arguments[2:]), strict=True):
            builder.store(row, pointer, align=1)

    return types.void(source, types.intp, target, types.intp), emit_ir


def _get_lane_pointers(builder: Any, data: ir.Value, indices: ir.Value) -> list[ir.Value]:
    return [
        builder.gep(data, [builder.zext(builder.extract_element(indices, I32(lane)), I64)])
        for lane in range(indices.type.count)
    ]


def _get_avx512_operands(builder: Any, data: ir.Value) -> tuple[ir.Value, ir.Value, ir.Value]:
    """Return the base, the mask and the scale of a gather or scatter of 16 x 32 bits."""
    mask = ir.VectorType(ir.IntType(1), 16)([1] * 16)
    return builder.bitcast(data, cgutils.voidptr_t), mask, I32(4)


def _emit_gather(builder: Any, data: ir.Value, indices: ir.Value, vector_type: ir.Type) -> ir.Value:
    if HAS_FAST_SCATTER:
        base, mask, scale = _get_avx512_operands(builder, data)
        operands = indices.type(None), base, indices, mask, scale
        values = call_llvm(builder, "llvm.x86.avx512.mask.gather.dpi.512", indices.type, operands)
        return builder.bitcast(values, vector_type)
    values = vector_type(None)
    for lane, pointer in enumerate(_get_lane_pointers(builder, data, indices)):
        values = builder.insert_element(values, builder.load(pointer), I32(lane))
    return values


@intrinsic
def gather(_: Any, array: Any, indices: Any) -> Definition:
    """Return array[indices], for 16 indices into 32-bit elements."""

    def emit_ir(context: Any, builder: Any, signature: Any, arguments: tuple) -> ir.Value:
        data = get_data_pointer(context, builder, array, arguments[0])
        vector_type = context.get_value_type(signature.return_type)
        return _emit_gather(builder, data, arguments[1], vector_type)

    return Vector(array.dtype, indices.lanes)(array, indices), emit_ir


@intrinsic
def scatter_add(_: Any, array: Any, indices: Any, vector: Any) -> Definition:
    """array[indices] += vector, for 16 distinct indices into 32-bit integers."""

    def emit_ir(context: Any, builder: Any, signature: Any, arguments: tuple) -> None:
        data = get_data_pointer(context, builder, array, arguments[0])
        index_vector, addends = arguments[1:]
        if HAS_FAST_SCATTER:
            sums = builder.add(_emit_gather(builder, data, index_vector, addends.type), addends)
            base, mask, scale = _get_avx512_operands(builder, data)
            operands = base, mask, index_vector, sums, scale
            call_llvm(builder, "llvm.x86.avx512.mask.scatter.dpi.512", ir.VoidType(), operands)
            return
        for lane, pointer in enumerate(_get_lane_pointers(builder, data, index_vector)):
            addend = builder.extract_element(addends, I32(lane))
            builder.store(builder.add(builder.load(pointer), addend), pointer)

    return types.void(array, indices, vector), emit_ir


@intrinsic
def to_float(_: Any, vector: Any) -> Definition:
    def emit_ir(context: Any, builder: Any, signature: Any, arguments: tuple) -> ir.Value:
        convert = builder.sitofp if vector.dtype.signed else builder.uitofp
        return convert(arguments[0], context.get_value_type(signature.return_type))

    return Vector(types.float32, vector.lanes)(vector), emit_ir


@intrinsic
def to_float64(_: Any, vector: Any) -> Definition:
    """Convert signed integer lanes to float64."""

    def emit_ir(context: Any, builder: Any, signature: Any, arguments: tuple) -> ir.Value:
        return builder.sitofp(arguments[0], context.get_value_type(signature.return_type))

    return Vector(types.float64, vector.lanes)(vector), emit_ir


@intrinsic
def round_to_int(_: Any, vector: Any) -> Definition:
    """Round float32 lanes below 2**22 to int32, with ties to even."""

    def emit_ir(context: Any, builder: Any, signature: Any, arguments: tuple) -> ir.Value:
        (values,) = arguments
        int_type = context.get_value_type(signature.return_type)
        shifted = builder.fadd(values, values.type([_ROUNDING_OFFSET] * vector.lanes))
        offset = int_type([_ROUNDING_OFFSET_BITS] * vector.lanes)
        return builder.sub(builder.bitcast(shifted, int_type), offset)

    return Vector(types.int32, vector.lanes)(vector), emit_ir


@intrinsic
def threshold(_: Any, value: Any, minimum: Any) -> Definition:
    """Keep a float, or each lane of a vector, where it exceeds `minimum`; otherwise return zero."""

    def emit_ir(context: Any, builder: Any, signature: Any, arguments: tuple) -> ir.Value:
        limit = _cast_operand(context, builder, arguments[1], minimum, value)
        exceeds_limit = builder.fcmp_ordered(">", arguments[0], limit)
        return builder.select(exceeds_limit, arguments[0], arguments[0].type(None))

    return value(value, minimum), emit_ir


def _emit_maximum(builder: Any, first: ir.Value, second: ir.Value) -> ir.Value:
    return builder.select(builder.fcmp_ordered(">", first, second), first, second)


@intrinsic
def maximum(_: Any, first: Any, second: Any) -> Definition:
    def emit_ir(context: Any, builder: Any, signature: Any, arguments: tuple) -> ir.Value:
        return _emit_maximum(builder, *arguments)

    return first(first, second), emit_ir


@intrinsic
def compare_not_equal(_: Any, first: Any, second: Any) -> Definition:
    """Return a bit mask of the lanes in which two integer vectors differ."""

    def emit_ir(context: Any, builder: Any, signature: Any, arguments: tuple) -> ir.Value:
        mask = builder.bitcast(builder.icmp_signed("!=", *arguments), ir.IntType(first.lanes))
        return builder.zext(mask, I64)

    return types.int64(first, second), emit_ir


@intrinsic
def compare_greater(_: Any, vector: Any, minimum: Any) -> Definition:
    """Return a bit mask of the float lanes that exceed the scalar `minimum`."""

    def emit_ir(context: Any, builder: Any, signature: Any, arguments: tuple) -> ir.Value:
        limit = _cast_operand(context, builder, arguments[1], minimum, vector)
        is_greater = builder.fcmp_ordered(">", arguments[0], limit)
        return builder.zext(builder.bitcast(is_greater, ir.IntType(vector.lanes)), I64)

    return types.uint64(vector, minimum), emit_ir


def _emit_reduction(builder: Any, vector: ir.Value, combine: Callable) -> ir.Value:
    """Combine the lanes pairwise, in an order that is the same on every CPU."""
    while (half := vector.type.count // 2) > 0:
        lower = _shuffle(builder, vector, vector, range(half))
        vector = combine(lower, _shuffle(builder, vector, vector, range(half, 2 * half)))
    return builder.extract_element(vector, I32(0))


@intrinsic
def reduce_add(_: Any, vector: Any) -> Definition:
    def emit_ir(context: Any, builder: Any, signature: Any, arguments: tuple) -> ir.Value:
        add = builder.fadd if isinstance(vector.dtype, types.Float) else builder.add
        return _emit_reduction(builder, arguments[0], add)

    return vector.dtype(vector), emit_ir


@intrinsic
def reduce_max(_: Any, vector: Any) -> Definition:
    def emit_ir(context: Any, builder: Any, signature: Any, arguments: tuple) -> ir.Value:
        return _emit_reduction(builder, arguments[0], partial(_emit_maximum, builder))

    return vector.dtype(vector), emit_ir


def _get_product_lane_order(lanes: int) -> list[int]:
    """x86 interleaves the lower half of each 128-bit group, and then the upper halves."""
    return sorted(range(lanes), key=lambda lane: HAS_PAIRWISE_MULTIPLY and lane % 8 >= 4)


@intrinsic(prefer_literal=True)
def multiply_pairs(_: Any, first: Any, second: Any, weights: Any, pair_index: Any) -> Definition:
    """first * weights[2 * pair_index] + second * weights[2 * pair_index + 1], from int16 to int32.

    The lanes may be permuted. Sum any number of results, and then call `restore_lane_order`.
    """
    lanes = first.lanes
    pair = pair_index.literal_value

    def emit_ir(context: Any, builder: Any, signature: Any, arguments: tuple) -> ir.Value:
        def multiply_widening(terms: ir.Value, factors: ir.Value) -> ir.Value:
            wide_type = ir.VectorType(I32, terms.type.count)
            return builder.mul(builder.sext(terms, wide_type), builder.sext(factors, wide_type))

        factors = builder.trunc(arguments[2], ir.VectorType(I16, weights.lanes))
        if not HAS_PAIRWISE_MULTIPLY:
            splats = (_shuffle(builder, factors, factors, [2 * pair + i] * lanes) for i in (0, 1))
            return builder.add(*map(multiply_widening, arguments[:2], splats, strict=True))
        order = [lane + offset for lane in _get_product_lane_order(lanes) for offset in (0, lanes)]
        terms = _shuffle(builder, arguments[0], arguments[1], order)
        factor_pairs = builder.bitcast(factors, ir.VectorType(I32, weights.lanes // 2))
        factor_pairs = _shuffle(builder, factor_pairs, factor_pairs, [pair] * lanes)
        products = multiply_widening(terms, builder.bitcast(factor_pairs, terms.type))
        even = _shuffle(builder, products, products, range(0, 2 * lanes, 2))
        return builder.add(even, _shuffle(builder, products, products, range(1, 2 * lanes, 2)))

    return Vector(types.int32, lanes)(first, second, weights, pair_index), emit_ir


@intrinsic
def restore_lane_order(_: Any, vector: Any) -> Definition:
    def emit_ir(context: Any, builder: Any, signature: Any, arguments: tuple) -> ir.Value:
        order = np.argsort(_get_product_lane_order(vector.lanes)).tolist()
        return _shuffle(builder, arguments[0], arguments[0], order)

    return vector(vector), emit_ir


@intrinsic
def multiply_add(_: Any, total: Any, vector: Any, factor: Any) -> Definition:
    """total + vector * factor. A uint32 holds two bfloat16 values, and both products are added."""

    def emit_ir(context: Any, builder: Any, signature: Any, arguments: tuple) -> ir.Value:
        operands = *arguments[:2], _splat(builder, arguments[2], total.lanes)
        if vector.dtype == types.float32:
            product = builder.fmul(*operands[1:], flags=["contract"])
            return builder.fadd(arguments[0], product, flags=["contract"])
        sums = []
        for start in range(0, total.lanes, 16):
            parts = [_shuffle(builder, x, x, range(start, start + 16)) for x in operands]
            name = "llvm.x86.avx512bf16.dpbf16ps.512"
            sums.append(call_llvm(builder, name, parts[0].type, parts))
        while len(sums) > 1:
            lanes = range(2 * sums[0].type.count)
            sums = [_shuffle(builder, sums[i], sums[i + 1], lanes) for i in range(0, len(sums), 2)]
        return sums[0]

    return total(total, vector, factor), emit_ir


@intrinsic(prefer_literal=True)
def prefetch(_: Any, array: Any, byte_offset: Any, is_temporal: Any) -> Definition:
    """Start to fetch a cache line. A non-temporal line is read once and should evict nothing."""

    def emit_ir(context: Any, builder: Any, signature: Any, arguments: tuple) -> None:
        data = get_data_pointer(context, builder, array, arguments[0])
        offset = context.cast(builder, arguments[1], byte_offset, types.intp)
        pointer = builder.gep(builder.bitcast(data, cgutils.voidptr_t), [offset])
        locality = I32(3 if is_temporal.literal_value else 0)
        call_llvm(builder, "llvm.prefetch.p0", ir.VoidType(), [pointer, I32(0), locality, I32(1)])

    return types.void(array, byte_offset, is_temporal), emit_ir


def _overload_operator(operators: tuple, float_instruction: str, int_instruction: str) -> None:
    """Let `operators` take a vector on the left, and a vector or a scalar on the right."""

    @intrinsic
    def apply_operator(_: Any, left: Any, right: Any) -> Definition:
        def emit_ir(context: Any, builder: Any, signature: Any, arguments: tuple) -> ir.Value:
            operands = arguments[0], _cast_operand(context, builder, arguments[1], right, left)
            if isinstance(left.dtype, types.Float):
                return getattr(builder, float_instruction)(*operands, flags=["contract"])
            return getattr(builder, int_instruction)(*operands)

        return left(left, right), emit_ir

    def select_implementation(left, right):  # type: ignore[no-untyped-def]  # Numba compares signatures
        if isinstance(left, Vector):
            return lambda left, right: apply_operator(left, right)
        return None

    for function in operators:
        overload(function)(select_implementation)


_overload_operator((operator.add, operator.iadd), "fadd", "add")
_overload_operator((operator.sub,), "fsub", "sub")
_overload_operator((operator.mul,), "fmul", "mul")
_overload_operator((operator.and_,), "", "and_")
_overload_operator((operator.lshift,), "", "shl")
_overload_operator((operator.rshift,), "", "lshr")
