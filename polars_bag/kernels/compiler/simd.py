"""An eight-lane SIMD vector type for kernels.

Numba has no vector type, and its auto-vectorizer performs poorly on the short loops of small nodes.
`SimdVector` is an LLVM vector, so it runs on any processor and gives the same results on all.
Operators are elementwise; a scalar right operand is cast and broadcast.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import (
    intrinsic,
    lower_builtin,
    models,
    register_jitable,
    register_model,
    type_callable,
)

SIMD_WIDTH = 8  # the same on every processor, which makes the float summation order reproducible
_SHUFFLE_STRIDES = [1 << power for power in range(SIMD_WIDTH.bit_length() - 1)]
SimdVector = Any  # for annotations only: the values exist only in compiled code
_INT32 = ir.IntType(32)
_LANE_INDICES = ir.VectorType(_INT32, SIMD_WIDTH)(list(range(SIMD_WIDTH)))


@register_jitable  # callable from both Python and kernels
def get_padded_length(length: int) -> int:
    """Return `length` rounded up to a multiple of SIMD_WIDTH."""
    return length + -length % SIMD_WIDTH


class SimdVectorType(types.Type):
    def __init__(self, dtype: Any) -> None:
        self.dtype = dtype
        super().__init__(f"SimdVector({dtype})")


@register_model(SimdVectorType)
class _SimdVectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector_type: SimdVectorType) -> None:
        element_type = manager.lookup(vector_type.dtype).get_value_type()
        super().__init__(manager, vector_type, ir.VectorType(element_type, SIMD_WIDTH))


def _declare_function(module: Any, function_type: Any, name: str) -> Any:
    return module.globals.get(name) or ir.Function(module, function_type, name)


def _shuffle_vectors(builder: Any, left: Any, right: Any, lane_indices: Any) -> Any:
    return builder.shuffle_vector(
        left, right, ir.VectorType(_INT32, SIMD_WIDTH)(list(lane_indices))
    )


def _to_vector(context: Any, builder: Any, value: Any, value_type: Any, dtype: Any) -> Any:
    if isinstance(value_type, SimdVectorType):
        return value
    zero_vector = context.get_value_type(SimdVectorType(dtype))(None)
    first_lane_vector = builder.insert_element(
        zero_vector, context.cast(builder, value, value_type, dtype), _INT32(0)
    )
    return _shuffle_vectors(builder, first_lane_vector, zero_vector, [0] * SIMD_WIDTH)


def get_element_pointer(
    context: Any, builder: Any, array_type: Any, array_value: Any, index: Any, element_count: int
) -> Any:
    array = context.make_array(array_type)(context, builder, array_value)
    if context.enable_boundscheck:
        from numba.core import cgutils  # private, so only this debugging mode depends on it

        for boundary_index in (index, builder.add(index, index.type(element_count - 1))):
            cgutils.do_boundscheck(context, builder, boundary_index, array.nitems)
    return builder.gep(array.data, [index])


def _get_vector_pointer(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    array_type, index_type = signature.args[:2]
    index = context.cast(builder, args[1], index_type, types.intp)
    address = get_element_pointer(context, builder, array_type, args[0], index, SIMD_WIDTH)
    return builder.bitcast(
        address, context.get_value_type(SimdVectorType(array_type.dtype)).as_pointer()
    )


def _make_instruction_emitter(integer_opcode: str, float_opcode: str = "") -> Callable[..., Any]:
    def emit_ir(builder: Any, dtype: Any, left: Any, right: Any) -> Any:
        opcode = float_opcode if isinstance(dtype, types.Float) else integer_opcode
        return getattr(builder, opcode)(left, right)

    return emit_ir


def _emit_right_shift(builder: Any, dtype: Any, left: Any, right: Any) -> Any:
    return (builder.ashr if dtype.signed else builder.lshr)(left, right)


def _make_comparison_emitter(symbol: str) -> Callable[..., Any]:
    def emit_ir(builder: Any, dtype: Any, left: Any, right: Any) -> Any:
        if isinstance(dtype, types.Float):
            return builder.fcmp_ordered(symbol, left, right)
        return (builder.icmp_signed if dtype.signed else builder.icmp_unsigned)(symbol, left, right)

    return emit_ir


def _make_extremum_emitter(symbol: str) -> Callable[..., Any]:
    def emit_ir(builder: Any, dtype: Any, left: Any, right: Any) -> Any:
        return builder.select(
            _make_comparison_emitter(symbol)(builder, dtype, left, right), left, right
        )

    return emit_ir


def _register_binary_operation(
    function: Any, emit_ir: Callable[..., Any], result_type: Any = None
) -> None:
    @type_callable(function)
    def _make_typer(context: Any) -> Any:
        def infer_type(left: Any, right: Any) -> Any:
            if isinstance(left, SimdVectorType) and (
                left == right or isinstance(right, types.Number)
            ):
                return result_type or left
            return None

        return infer_type

    @lower_builtin(function, SimdVectorType, SimdVectorType)
    @lower_builtin(function, SimdVectorType, types.Number)
    def _lower_operation(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        dtype = signature.args[0].dtype
        right = _to_vector(context, builder, args[1], signature.args[1], dtype)
        return emit_ir(builder, dtype, args[0], right)


def select_max(left: SimdVector, right: SimdVector) -> SimdVector:
    """Return the elementwise maximum of `left` and `right`."""


def select_min(left: SimdVector, right: SimdVector) -> SimdVector:
    """Return the elementwise minimum of `left` and `right`."""


_emit_addition = _make_instruction_emitter("add", "fadd")
_register_binary_operation(operator.add, _emit_addition)
_register_binary_operation(operator.iadd, _emit_addition)
_register_binary_operation(operator.sub, _make_instruction_emitter("sub", "fsub"))
_register_binary_operation(operator.mul, _make_instruction_emitter("mul", "fmul"))
_register_binary_operation(operator.truediv, _make_instruction_emitter("", "fdiv"))
_register_binary_operation(operator.and_, _make_instruction_emitter("and_"))
_register_binary_operation(operator.lshift, _make_instruction_emitter("shl"))
_register_binary_operation(operator.xor, _make_instruction_emitter("xor"))
_register_binary_operation(operator.rshift, _emit_right_shift)
_register_binary_operation(select_max, _make_extremum_emitter(">"))
_register_binary_operation(select_min, _make_extremum_emitter("<"))
for _operator_name, _symbol in {
    "lt": "<",
    "le": "<=",
    "gt": ">",
    "ge": ">=",
    "eq": "==",
    "ne": "!=",
}.items():
    _register_binary_operation(
        getattr(operator, _operator_name),
        _make_comparison_emitter(_symbol),
        SimdVectorType(types.boolean),
    )


@type_callable(operator.getitem)
def _type_getitem(context: Any) -> Any:
    return lambda vector_type, index_type: (
        vector_type.dtype if isinstance(vector_type, SimdVectorType) else None
    )


@lower_builtin(operator.getitem, SimdVectorType, types.Integer)
def _lower_getitem(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    return builder.extract_element(*args)


def define_intrinsic(definition: Callable[..., Any]) -> Callable[..., Any]:
    """Apply numba's `intrinsic` to `definition`, with a type that omits the typing context."""
    return intrinsic(definition)  # type: ignore[no-any-return]


@define_intrinsic
def load_vector(typing_context: Any, array: Any, start: Any) -> Any:
    """Return `array[start : start + SIMD_WIDTH]`. Callers pad `array` to keep this in bounds."""

    def emit_ir(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(_get_vector_pointer(context, builder, signature, args), align=1)

    return SimdVectorType(array.dtype)(array, start), emit_ir


@define_intrinsic
def store_vector(typing_context: Any, array: Any, start: Any, values: Any) -> Any:
    """Assign `values` to `array[start : start + SIMD_WIDTH]`."""

    def emit_ir(context: Any, builder: Any, signature: Any, args: Any) -> None:
        vector = _to_vector(context, builder, args[2], values, array.dtype)
        builder.store(vector, _get_vector_pointer(context, builder, signature, args), align=1)

    return types.void(array, start, values), emit_ir


@define_intrinsic
def gather_int32(typing_context: Any, buffer: Any, stride: Any, indices: Any, start: Any) -> Any:
    """Load the int32 at byte `stride * i` of `buffer`, for each i in `indices[start:start+8]`."""

    def emit_ir(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vector = ir.VectorType(_INT32, SIMD_WIDTH)(None)
        for lane in range(SIMD_WIDTH):
            index_offset = builder.add(args[3], args[3].type(lane))
            index = builder.load(
                get_element_pointer(context, builder, indices, args[2], index_offset, 1)
            )
            byte_offset = builder.mul(builder.zext(index, index_offset.type), args[1])
            address = get_element_pointer(context, builder, buffer, args[0], byte_offset, 4)
            value = builder.load(builder.bitcast(address, _INT32.as_pointer()), align=1)
            vector = builder.insert_element(vector, value, _INT32(lane))
        return vector

    return SimdVectorType(types.int32)(buffer, types.intp, indices, types.intp), emit_ir


@define_intrinsic
def broadcast_scalar(typing_context: Any, value: Any, dtype: Any) -> Any:
    """Broadcast `value` to every lane. `dtype` is a NumPy scalar type or an array's dtype."""

    def emit_ir(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _to_vector(context, builder, args[0], value, dtype.dtype)

    return SimdVectorType(dtype.dtype)(value, dtype), emit_ir


@define_intrinsic
def get_lane_indices(typing_context: Any) -> Any:
    """Return the int32 vector 0, 1, ..., SIMD_WIDTH - 1."""
    return SimdVectorType(types.int32)(), lambda *_: _LANE_INDICES


@define_intrinsic
def select_lanes(typing_context: Any, condition: Any, if_true: Any, if_false: Any) -> Any:
    """Return `np.where(condition, if_true, if_false)`. `if_false` may be a scalar.

    To update some lanes of an array in place, use an addition instead: a select would compile to a
    masked store, which is slow on AMD processors before Zen 4.
    """

    def emit_ir(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        false_vector = _to_vector(context, builder, args[2], if_false, if_true.dtype)
        return builder.select(args[0], args[1], false_vector)

    return if_true(condition, if_true, if_false), emit_ir


@define_intrinsic
def cast_vector(typing_context: Any, values: Any, dtype: Any) -> Any:
    """Cast `values` to `dtype`, treating integers as signed and True as -1.

    Conversion between int64 and floats is slow on AVX2.
    """
    result_type = SimdVectorType(dtype.dtype)
    is_widening = result_type.dtype.bitwidth > getattr(values.dtype, "bitwidth", 1)
    opcode = {
        (False, False): "sext" if is_widening else "trunc",
        (False, True): "sitofp",
        (True, False): "fptosi",
        (True, True): "fpext" if is_widening else "fptrunc",
    }[isinstance(values.dtype, types.Float), isinstance(result_type.dtype, types.Float)]

    def emit_ir(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return getattr(builder, opcode)(args[0], context.get_value_type(result_type))

    return result_type(values, dtype), emit_ir


@define_intrinsic
def reinterpret_vector(typing_context: Any, values: Any, dtype: Any) -> Any:
    """Return the bits of `values` as `dtype`, of the same width, like `ndarray.view`."""
    result_type = SimdVectorType(dtype.dtype)

    def emit_ir(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.bitcast(args[0], context.get_value_type(result_type))

    return result_type(values, dtype), emit_ir


@define_intrinsic
def truncate_vector(typing_context: Any, values: Any) -> Any:
    """Round the float64 vector `values` toward zero, like `np.trunc`."""

    def emit_ir(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        function_type = ir.FunctionType(args[0].type, [args[0].type])
        intrinsic_name = f"llvm.trunc.v{SIMD_WIDTH}f64"
        return builder.call(_declare_function(builder.module, function_type, intrinsic_name), args)

    return values(values), emit_ir


@define_intrinsic
def prefetch_element(typing_context: Any, array: Any, index: Any) -> Any:
    """Prefetch `array[index]` into the CPU cache. `index` may be out of bounds."""

    def emit_ir(context: Any, builder: Any, signature: Any, args: Any) -> None:
        data_pointer = context.make_array(array)(context, builder, args[0]).data
        address = builder.gep(data_pointer, [context.cast(builder, args[1], index, types.intp)])
        pointer = builder.bitcast(address, ir.IntType(8).as_pointer())
        function_type = ir.FunctionType(ir.VoidType(), [pointer.type, _INT32, _INT32, _INT32])
        function = _declare_function(builder.module, function_type, "llvm.prefetch.p0")
        # The flags are: read access, locality 2, data cache.
        builder.call(function, [pointer, _INT32(0), _INT32(2), _INT32(1)])

    return types.void(array, index), emit_ir


@define_intrinsic
def mark_unlikely(typing_context: Any, condition: Any) -> Any:
    """Return `condition`, with a hint to LLVM to allocate registers for the false branch."""

    def emit_ir(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        function_type = ir.FunctionType(args[0].type, [args[0].type] * 2)
        function = _declare_function(builder.module, function_type, "llvm.expect.i1")
        return builder.call(function, [args[0], args[0].type(0)])

    return types.boolean(types.boolean), emit_ir


@define_intrinsic
def compute_prefix_sum(typing_context: Any, values: Any) -> Any:
    """Return the inclusive prefix sum of `values`, like `np.cumsum`."""

    def emit_ir(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vector = args[0]
        for stride in _SHUFFLE_STRIDES:
            shifted_vector = _shuffle_vectors(
                builder,
                vector.type(None),
                vector,
                range(SIMD_WIDTH - stride, 2 * SIMD_WIDTH - stride),
            )
            vector = _emit_addition(builder, values.dtype, vector, shifted_vector)
        return vector

    return values(values), emit_ir


def _make_reduction(emit_operation: Callable[..., Any]) -> Callable[..., Any]:
    def reduce_vector(typing_context: Any, values: Any) -> Any:
        def emit_ir(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            vector = args[0]
            for stride in reversed(_SHUFFLE_STRIDES):
                swapped_vector = _shuffle_vectors(
                    builder, vector, vector, [i ^ stride for i in range(SIMD_WIDTH)]
                )
                vector = emit_operation(builder, values.dtype, vector, swapped_vector)
            return builder.extract_element(vector, _INT32(0))

        return values.dtype(values), emit_ir

    return define_intrinsic(reduce_vector)


reduce_sum = _make_reduction(_emit_addition)
reduce_max = _make_reduction(_make_extremum_emitter(">"))
reduce_min = _make_reduction(_make_extremum_emitter("<"))


@define_intrinsic
def get_active_mask(typing_context: Any, start: Any, length: Any) -> Any:
    """Return the mask of lanes for which `start + lane < length`."""

    def emit_ir(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        remaining_counts = _to_vector(
            context, builder, builder.sub(args[1], args[0]), types.intp, types.int32
        )
        return builder.icmp_signed("<", _LANE_INDICES, remaining_counts)

    return SimdVectorType(types.boolean)(types.intp, types.intp), emit_ir
