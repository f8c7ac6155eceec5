"""Explicit SIMD vectors for Numba kernels.

The hot loops are short and use indirect indexing, which prevents auto-vectorisation. A
`SimdVectorType` value is an LLVM vector of 16 float32 lanes, which LLVM lowers to the
processor's instructions. Arithmetic operators apply to it, and broadcast scalars. A SIMD
array is C-ordered and its last axis has length `LANE_COUNT`; `load` and `store` index
the other axes. With one more index, they select a vector of a last axis whose length is a multiple
of `LANE_COUNT`. Functions decorated with `intrinsic` are callable only inside kernels.
"""

import ctypes
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import extending, types
from numba.core import cgutils
from numba.extending import lower_builtin, models, register_model, type_callable

intrinsic: Any = extending.intrinsic  # Its stub counts the typing context as an argument.

LANE_COUNT = 16
PADDING_LOG_WEIGHT = -1e30  # Log weight of a padding lane.
_FAST_MATH_FLAGS = ("contract", "nsz")
_FLOAT_VECTOR = ir.VectorType(ir.FloatType(), LANE_COUNT)
_DOUBLE_VECTOR = ir.VectorType(ir.DoubleType(), 4)
_INT_VECTOR = ir.VectorType(ir.IntType(32), LANE_COUNT)


def allocate_aligned(shape: tuple[int, ...]) -> np.ndarray:
    """Return an uninitialized float32 array in which no vector crosses a cache line boundary."""
    buffer = np.empty(math.prod(shape) + LANE_COUNT, np.float32)
    address = ctypes.addressof(ctypes.c_char.from_buffer(buffer.data))  # Faster than `.ctypes`.
    return np.ndarray(shape, np.float32, buffer, -address % (LANE_COUNT * buffer.itemsize))


def copy_aligned(array: np.ndarray) -> np.ndarray:
    """Return a copy of `array` in an array from `allocate_aligned`."""
    copy = allocate_aligned(array.shape)
    copy[...] = array
    return copy


def to_lanes(array: np.ndarray, padding: float = 0.0) -> np.ndarray:
    """Reshape `array` from (n_items, ...) to (n_blocks, ..., LANE_COUNT), one item per lane."""
    n_full_blocks, n_remaining = divmod(len(array), LANE_COUNT)
    result = allocate_aligned((n_full_blocks + (n_remaining > 0), *array.shape[1:], LANE_COUNT))
    items = result.transpose(0, -1, *range(1, array.ndim))
    n_full_items = n_full_blocks * LANE_COUNT
    items[:n_full_blocks] = array[:n_full_items].reshape(items[:n_full_blocks].shape)
    items[n_full_blocks:, :n_remaining] = array[n_full_items:]
    items[n_full_blocks:, n_remaining:] = padding
    return result


def from_lanes(array: np.ndarray, n_items: int) -> np.ndarray:
    """Invert `to_lanes`, keeping the first `n_items` items of `array`."""
    items = array.transpose(0, -1, *range(1, array.ndim - 1))
    padded_length = len(array) * array.shape[-1]
    return items.reshape(padded_length, *array.shape[1:-1])[:n_items]


class SimdVectorType(types.Type):
    """Numba type of one SIMD vector."""

    def __init__(self) -> None:
        super().__init__("SimdVector")


_VECTOR_TYPE = SimdVectorType()


@register_model(SimdVectorType)
class _SimdVectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, lanes: SimdVectorType) -> None:
        super().__init__(manager, lanes, _FLOAT_VECTOR)


def _as_vector(context: Any, builder: Any, value: Any, value_type: Any) -> Any:
    if isinstance(value_type, SimdVectorType):
        return value
    scalar = context.cast(builder, value, value_type, types.float32)
    first = builder.insert_element(_FLOAT_VECTOR(ir.Undefined), scalar, cgutils.int32_t(0))
    return builder.shuffle_vector(first, first, _INT_VECTOR(None))


def _is_simd_array(array: Any) -> bool:
    return array.layout == "C" and array.dtype == types.float32


def _emit_address(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    array_type, index_type = signature.args[:2]
    array = context.make_array(array_type)(context, builder, arguments[0])
    indices = [(arguments[1], index_type)]
    if isinstance(index_type, types.BaseTuple):
        index_types = tuple(signature.args[1])
        indices = list(zip(cgutils.unpack_tuple(builder, arguments[1]), index_types, strict=True))
    offset = cgutils.intp_t(0)
    *extents, row_length = cgutils.unpack_tuple(builder, array.shape)
    if len(indices) > len(extents):
        extents.append(builder.udiv(row_length, cgutils.intp_t(LANE_COUNT)))
    for extent, (index, element_type) in zip(extents, indices, strict=True):
        index_value = context.cast(builder, index, element_type, types.intp)
        if context.enable_boundscheck:
            cgutils.do_boundscheck(context, builder, index_value, extent)
        offset = builder.add(builder.mul(offset, extent), index_value)
    start = builder.gep(array.data, [builder.mul(offset, cgutils.intp_t(LANE_COUNT))])
    return builder.bitcast(start, _FLOAT_VECTOR.as_pointer())


@intrinsic
def load(typing_context: Any, array: Any, index: Any) -> Any:
    """Read the vector ``array[index]``."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(_emit_address(context, builder, signature, arguments), align=4)

    return (_VECTOR_TYPE(array, index), generate_code) if _is_simd_array(array) else None


@intrinsic
def store(typing_context: Any, array: Any, index: Any, value: Any) -> Any:
    """Write a vector, or a broadcast scalar, to ``array[index]``."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        vector = _as_vector(context, builder, arguments[2], value)
        builder.store(vector, _emit_address(context, builder, signature, arguments), align=4)

    return (types.void(array, index, value), generate_code) if _is_simd_array(array) else None


@intrinsic
def zeros(typing_context: Any, array: Any) -> Any:
    """Return a zero vector, as an accumulator for vectors of `array`."""
    return _VECTOR_TYPE(array), lambda *_: _FLOAT_VECTOR(None)


@intrinsic
def create_lane_mask(typing_context: Any, start: Any, stop: Any) -> Any:
    """Return a vector that is 1 in lanes ``start <= lane < stop`` and 0 elsewhere."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        low, high = (
            _as_vector(context, builder, *pair)
            for pair in zip(arguments, signature.args, strict=True)
        )
        lanes = _FLOAT_VECTOR([float(lane) for lane in range(LANE_COUNT)])
        above = builder.fcmp_ordered(">=", lanes, low)
        below = builder.fcmp_ordered("<", lanes, high)
        return builder.uitofp(builder.and_(above, below), _FLOAT_VECTOR)

    return _VECTOR_TYPE(start, stop), generate_code


@intrinsic
def pack_greater_lanes(typing_context: Any, left: Any, right: Any) -> Any:
    """Return an integer whose bit i is set if ``left > right`` in lane i."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        operands = (
            _as_vector(context, builder, *pair)
            for pair in zip(arguments, signature.args, strict=True)
        )
        bits = builder.bitcast(builder.fcmp_ordered(">", *operands), ir.IntType(LANE_COUNT))
        return builder.zext(bits, ir.IntType(64))

    return types.int64(left, right), generate_code


@intrinsic
def count_trailing_zeros(typing_context: Any, bits: Any) -> Any:
    """Return the index of the lowest set bit of the nonzero integer `bits`."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.cttz(arguments[0], cgutils.true_bit)

    return bits(bits), generate_code


def _register_binary_operation(function: Callable[..., Any], emit: Callable[..., Any]) -> None:
    """Register `function` with Numba for two vectors, or a vector and a scalar."""

    def get_result_type(left: Any, right: Any) -> Any:
        return next(
            (
                operand_type
                for operand_type in (left, right)
                if isinstance(operand_type, SimdVectorType)
            ),
            None,
        )

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        left, right = (
            _as_vector(context, builder, value, value_type)
            for value, value_type in zip(arguments, signature.args, strict=True)
        )
        return emit(builder, left, right)

    type_callable(function)(lambda context: get_result_type)
    for operand_types in (
        (SimdVectorType, SimdVectorType),
        (SimdVectorType, types.Number),
        (types.Number, SimdVectorType),
    ):
        lower_builtin(function, *operand_types)(generate_code)


def _create_arithmetic_emitter(name: str) -> Callable[..., Any]:
    return lambda builder, left, right: getattr(builder, name)(left, right, flags=_FAST_MATH_FLAGS)


def _create_select_emitter(comparison: str) -> Callable[..., Any]:
    def emit(builder: Any, left: Any, right: Any) -> Any:
        return builder.select(builder.fcmp_ordered(comparison, left, right), left, right)

    return emit


def maximum(left: Any, right: Any) -> Any:
    """Return the lane-wise maximum, or `right` where either operand is NaN."""
    return np.where(left > right, left, right)


def minimum(left: Any, right: Any) -> Any:
    """Return the lane-wise minimum, or `right` where either operand is NaN."""
    return np.where(left < right, left, right)


def is_greater(left: Any, right: Any) -> Any:
    """Return 1 in each lane where ``left > right``, and 0 elsewhere."""
    return np.where(left > right, 1.0, 0.0)


def _emit_is_greater(builder: Any, left: Any, right: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", left, right), left.type(1.0), left.type(0.0))


for _functions, _emit in {
    (operator.add, operator.iadd): _create_arithmetic_emitter("fadd"),
    (operator.sub, operator.isub): _create_arithmetic_emitter("fsub"),
    (operator.mul, operator.imul): _create_arithmetic_emitter("fmul"),
    (operator.truediv,): _create_arithmetic_emitter("fdiv"),
    (maximum,): _create_select_emitter(">"),
    (minimum,): _create_select_emitter("<"),
    (is_greater,): _emit_is_greater,
}.items():
    for _function in _functions:
        _register_binary_operation(_function, _emit)


def _emit_reduction(builder: Any, vector: Any, emit: Callable[..., Any]) -> Any:
    while (half := vector.type.count // 2) > 0:
        mask = ir.VectorType(cgutils.int32_t, half)
        low, high = (
            builder.shuffle_vector(vector, vector, mask(list(range(start, start + half))))
            for start in (0, half)
        )
        vector = emit(builder, low, high)
    return builder.extract_element(vector, cgutils.int32_t(0))


def _create_reduction(emit: Callable[..., Any]) -> Any:
    @intrinsic
    def reduce(typing_context: Any, lanes: Any) -> Any:
        def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            return _emit_reduction(builder, arguments[0], emit)

        return types.float32(lanes), generate_code

    return reduce


reduce_sum = _create_reduction(_create_arithmetic_emitter("fadd"))
reduce_max = _create_reduction(_create_select_emitter(">"))


@intrinsic
def dot_rows(typing_context: Any, left: Any, i: Any, right: Any, j: Any, bounds: Any) -> Any:
    """Return ``left[i, start:stop] @ right[j, start:stop]`` for the `bounds` (start, stop).

    The arrays are C-ordered and float64. For short rows this is faster than an automatically
    vectorized loop, and compiles faster.
    """

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        start, stop = cgutils.unpack_tuple(builder, arguments[4])
        length = builder.sub(stop, start)
        vector_stop = builder.sub(stop, builder.and_(length, length.type(_DOUBLE_VECTOR.count - 1)))
        rows = []
        for index in 0, 2:
            array = context.make_array(signature.args[index])(context, builder, arguments[index])
            row_count, row_length = cgutils.unpack_tuple(builder, array.shape)
            if context.enable_boundscheck:
                cgutils.do_boundscheck(context, builder, arguments[index + 1], row_count)
                cgutils.do_boundscheck(
                    context, builder, stop, builder.add(row_length, stop.type(1))
                )
            rows.append(builder.gep(array.data, [builder.mul(arguments[index + 1], row_length)]))

        def add_products(initial: Any, first: Any, last: Any, step: int) -> Any:
            total = cgutils.alloca_once_value(builder, initial)
            with cgutils.for_range_slice(builder, first, last, first.type(step)) as (k, _):
                pointers = (builder.bitcast(builder.gep(row, [k]), total.type) for row in rows)
                factors = (builder.load(pointer, align=8) for pointer in pointers)
                builder.store(builder.fadd(builder.load(total), builder.fmul(*factors)), total)
            return builder.load(total)

        sums = add_products(_DOUBLE_VECTOR(None), start, vector_stop, _DOUBLE_VECTOR.count)
        total = _emit_reduction(builder, sums, _create_arithmetic_emitter("fadd"))
        return add_products(total, vector_stop, stop, 1)

    is_supported = all(a.layout == "C" and a.dtype == types.float64 for a in (left, right))
    signature = types.float64(left, types.intp, right, types.intp, types.UniTuple(types.intp, 2))
    return (signature, generate_code) if is_supported else None


def _emit_polynomial(builder: Any, x: Any, coefficients: list[float]) -> Any:
    """Evaluate a polynomial at `x` by Horner's rule; `coefficients` start at the highest power."""
    result = x.type(coefficients[0])
    for coefficient in coefficients[1:]:
        product = builder.fmul(result, x, flags=_FAST_MATH_FLAGS)
        result = builder.fadd(product, x.type(coefficient), flags=_FAST_MATH_FLAGS)
    return result


def _emit_exp(builder: Any, x: Any) -> Any:
    """Emit exp(x) by a series in r, for x = n log 2 + r; x <= -60 gives 0, to avoid denormals."""
    rounding_constant = _FLOAT_VECTOR(
        1.5 * 2**23
    )  # Adding it leaves the nearest integer in the low bits.
    scaled = builder.fmul(x, _FLOAT_VECTOR(1 / math.log(2)))
    # Numba lets the compiler reassociate operations that have no flags, which would cancel these.
    shifted = builder.fadd(scaled, rounding_constant, flags=_FAST_MATH_FLAGS)
    fraction = builder.fsub(
        scaled,
        builder.fsub(shifted, rounding_constant, flags=_FAST_MATH_FLAGS),
        flags=_FAST_MATH_FLAGS,
    )
    terms = [math.log(2) ** n / math.factorial(n) for n in range(6, -1, -1)]
    series = builder.bitcast(_emit_polynomial(builder, fraction, terms), _INT_VECTOR)
    exponent = builder.shl(builder.bitcast(shifted, _INT_VECTOR), _INT_VECTOR(23))
    result = builder.bitcast(builder.add(series, exponent), _FLOAT_VECTOR)
    return builder.select(
        builder.fcmp_ordered(">", x, _FLOAT_VECTOR(-60.0)), result, _FLOAT_VECTOR(0.0)
    )


def _emit_log(builder: Any, x: Any) -> Any:
    """Emit log(x) for x = 2^n m > 0 with m near 1, using log m = 2 atanh((m - 1) / (m + 1))."""
    bits = builder.bitcast(x, _INT_VECTOR)
    sqrt_half_bits = int(np.float32(0.5**0.5).view(np.int32))
    exponent = builder.ashr(builder.sub(bits, _INT_VECTOR(sqrt_half_bits)), _INT_VECTOR(23))
    mantissa = builder.bitcast(
        builder.sub(bits, builder.shl(exponent, _INT_VECTOR(23))), _FLOAT_VECTOR
    )
    ratio = builder.fdiv(
        builder.fsub(mantissa, _FLOAT_VECTOR(1.0)), builder.fadd(mantissa, _FLOAT_VECTOR(1.0))
    )
    series = _emit_polynomial(builder, builder.fmul(ratio, ratio), [2 / 7, 2 / 5, 2 / 3, 2.0])
    exponent_term = builder.fmul(
        builder.sitofp(exponent, _FLOAT_VECTOR), _FLOAT_VECTOR(math.log(2))
    )
    return builder.fadd(exponent_term, builder.fmul(series, ratio))


def _emit_absolute(builder: Any, x: Any) -> Any:
    bits = builder.and_(builder.bitcast(x, _INT_VECTOR), _INT_VECTOR(2**31 - 1))
    return builder.bitcast(bits, _FLOAT_VECTOR)


def _emit_sqrt(builder: Any, x: Any) -> Any:
    function_type = ir.FunctionType(_FLOAT_VECTOR, [_FLOAT_VECTOR])
    name = f"llvm.sqrt.v{LANE_COUNT}f32"
    return builder.call(cgutils.get_or_insert_function(builder.module, function_type, name), [x])


def _create_unary_intrinsic(emit: Callable[..., Any]) -> Any:
    @intrinsic
    def function(typing_context: Any, lanes: Any) -> Any:
        return lanes(lanes), lambda context, builder, _, arguments: emit(builder, arguments[0])

    return function


absolute = _create_unary_intrinsic(_emit_absolute)
exp = _create_unary_intrinsic(_emit_exp)  # For arguments up to 88.
log = _create_unary_intrinsic(_emit_log)
sqrt = _create_unary_intrinsic(_emit_sqrt)
