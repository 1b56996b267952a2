"""SIMD vectors for kernels. A vector has a fixed lane count, and LLVM lowers it to the target's registers.

Float vectors support + - * /, with fused multiply-add. Integer vectors support & | ^.
An `offset` is an element index into a flattened contiguous array, and is not bounds-checked.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import numpy.typing as npt
from llvmlite import binding, ir
from numba import config, types
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from mpifact.common import Array, ceil_div
from mpifact.jit.compiler import compile_allocating_helper

_CPU_FEATURES = binding.get_host_cpu_features().flatten() if config.CPU_FEATURES is None else config.CPU_FEATURES
REGISTER_BYTES = 64 if "+avx512f" in _CPU_FEATURES else 32 if "+avx" in _CPU_FEATURES else 16
REGISTER_COUNT = 32 if "+avx512f" in _CPU_FEATURES or "+neon" in _CPU_FEATURES else 16
CACHE_LINE_BYTES = 64
FMA_FLAGS = ("contract",)  # The LLVM fast-math flag that permits fused multiply-add.


def compute_padded_width(count: int, dtype: npt.DTypeLike) -> int:
    """Return `count` rounded up so that a row of `dtype` is a multiple of max(register size, 32 bytes)."""
    lanes = max(REGISTER_BYTES, 32) // np.dtype(dtype).itemsize
    return ceil_div(count, lanes) * lanes


def allocate_aligned_zeros(shape: tuple[int, ...], dtype: npt.DTypeLike) -> Array:
    """Return a zero array of `shape` and `dtype` that starts on a cache line boundary."""
    byte_count = math.prod(shape) * np.dtype(dtype).itemsize
    buffer = np.zeros(byte_count + CACHE_LINE_BYTES, np.uint8)
    padding = -buffer.ctypes.data % CACHE_LINE_BYTES
    return buffer[padding : padding + byte_count].view(dtype).reshape(shape)


@compile_allocating_helper
def allocate_scratch(count: int, dtype: Any) -> Array:
    """Return `count` zeros inside a kernel, aligned to a cache line, which numba's allocator does not guarantee."""
    buffer = np.zeros(count + CACHE_LINE_BYTES, dtype)
    return buffer[(-np.intp(buffer.ctypes.data) & CACHE_LINE_BYTES - 1) // buffer.itemsize :][:count]


class Vector(types.Type):
    """The numba type of a SIMD vector with `lanes` elements of `dtype`."""

    def __init__(self, dtype: Any, lanes: int) -> None:
        self.dtype = dtype
        self.lanes = lanes
        super().__init__(f"Vector({dtype}, {lanes})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        element_type = manager.lookup(vector.dtype).get_value_type()
        super().__init__(manager, vector, ir.VectorType(element_type, vector.lanes))


def define_intrinsic(definition: Callable[..., Any]) -> Any:
    """Return a numba intrinsic whose `definition` receives constant integer arguments as literal types."""
    return intrinsic(prefer_literal=True)(definition)


def emit_element_pointer(
    context: Any, builder: Any, array_type: Any, array: Any, offset: Any, pointee_type: Any
) -> Any:
    """Emit and return a pointer to element `offset` of `array`, cast to point to `pointee_type`."""
    data = context.make_array(array_type)(context, builder, array).data
    return builder.bitcast(builder.gep(data, [offset]), pointee_type.as_pointer())


def emit_splat(builder: Any, scalar: Any, lanes: int) -> Any:
    """Emit and return a vector with `scalar` in each of `lanes` lanes."""
    undefined = ir.VectorType(scalar.type, lanes)(ir.Undefined)
    first_lane_set = builder.insert_element(undefined, scalar, ir.IntType(32)(0))
    return builder.shuffle_vector(first_lane_set, undefined, ir.VectorType(ir.IntType(32), lanes)(None))


@define_intrinsic
def load(typing_context: Any, array: Any, offset: Any, lanes: Any) -> Any:
    """Return the vector at `offset` in `array`. `lanes` is a constant, or a vector whose lane count is used."""
    if not isinstance(lanes, types.IntegerLiteral | Vector):
        return None
    vector = Vector(array.dtype, lanes.lanes if isinstance(lanes, Vector) else lanes.literal_value)

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pointer = emit_element_pointer(context, builder, array, args[0], args[1], context.get_value_type(vector))
        return builder.load(pointer, align=1)

    return vector(array, types.intp, lanes), generate_code


@define_intrinsic
def store(typing_context: Any, array: Any, offset: Any, vector: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.store(args[2], emit_element_pointer(context, builder, array, args[0], args[1], args[2].type), align=1)

    return types.void(array, types.intp, Vector(array.dtype, vector.lanes)), generate_code


def emit_prefetch(builder: Any, pointer: Any, byte_offset: int, locality: int = 3) -> None:
    """Emit a read prefetch of the cache line at `byte_offset` from `pointer`. `locality` is LLVM's hint, 0 to 3."""
    byte_pointer_type = ir.IntType(8).as_pointer()
    int32 = ir.IntType(32)
    function_type = ir.FunctionType(ir.VoidType(), [byte_pointer_type, int32, int32, int32])
    function = builder.module.declare_intrinsic("llvm.prefetch.p0", fnty=function_type)
    address = builder.gep(builder.bitcast(pointer, byte_pointer_type), [int32(byte_offset)])
    builder.call(function, [address, int32(0), int32(locality), int32(1)])


@define_intrinsic
def prefetch(typing_context: Any, array: Any, offset: Any, lanes: Any) -> Any:
    """Prefetch the `lanes` elements at `offset` in `array`, for a later `load`."""
    if not isinstance(lanes, types.IntegerLiteral):
        return None

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> None:
        pointer = emit_element_pointer(context, builder, array, args[0], args[1], ir.IntType(8))
        for byte_offset in range(0, lanes.literal_value * array.dtype.bitwidth // 8, CACHE_LINE_BYTES):
            emit_prefetch(builder, pointer, byte_offset)

    return types.void(array, types.intp, lanes), generate_code


@define_intrinsic
def prefetch_nontemporal(typing_context: Any, array: Any, offset: Any) -> Any:
    """Prefetch element `offset` of `array` for a single read, with a hint to minimise cache pollution."""

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> None:
        emit_prefetch(
            builder, emit_element_pointer(context, builder, array, args[0], args[1], ir.IntType(8)), 0, locality=0
        )

    return types.void(array, types.intp), generate_code


@define_intrinsic
def splat(typing_context: Any, scalar: Any, like: Any) -> Any:
    """Return a vector of the same type as `like`, with `scalar` in every lane."""

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return emit_splat(builder, args[0], like.lanes)

    return like(like.dtype, like), generate_code


@define_intrinsic
def extract_lane(typing_context: Any, vector: Any, index: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.extract_element(*args)

    return vector.dtype(vector, types.intp), generate_code


@define_intrinsic
def insert_lane(typing_context: Any, vector: Any, index: Any, scalar: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.insert_element(args[0], args[2], args[1])

    return vector(vector, types.intp, vector.dtype), generate_code


@define_intrinsic
def convert_to_float64(typing_context: Any, vector: Any) -> Any:
    """Return the float `vector` extended to double precision."""

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.fpext(args[0], ir.VectorType(ir.DoubleType(), vector.lanes))

    return Vector(types.float64, vector.lanes)(vector), generate_code


@define_intrinsic
def sqrt(typing_context: Any, vector: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        name = f"llvm.sqrt.v{vector.lanes}f{vector.dtype.bitwidth}"
        vector_type = args[0].type
        return builder.call(
            builder.module.declare_intrinsic(name, fnty=ir.FunctionType(vector_type, [vector_type])), args
        )

    return vector(vector), generate_code


@define_intrinsic
def transpose_4x4(typing_context: Any, first: Any, second: Any, third: Any, fourth: Any) -> Any:
    """Return the columns of the 4 x 4 matrix whose rows are `first` to `fourth`."""

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        def emit_shuffle(pair: Any, *lanes: int) -> Any:
            return builder.shuffle_vector(*pair, ir.VectorType(ir.IntType(32), 4)(list(lanes)))

        pairs = [
            [emit_shuffle(rows, lane, lane + 4, lane + 2, lane + 6) for rows in (args[:2], args[2:])] for lane in (0, 1)
        ]
        columns = [emit_shuffle(pair, lane, lane + 1, lane + 4, lane + 5) for lane in (0, 2) for pair in pairs]
        return context.make_tuple(builder, signature.return_type, columns)

    return types.UniTuple(first, 4)(first, first, first, first), generate_code


@define_intrinsic
def reduce_add(typing_context: Any, vector: Any) -> Any:
    """Return the sum of the lanes of the float `vector`. The order of the additions is unspecified."""

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        element_type = args[0].type.element
        name = f"llvm.vector.reduce.fadd.v{vector.lanes}f{vector.dtype.bitwidth}"
        function_type = ir.FunctionType(element_type, [element_type, args[0].type])
        function = builder.module.declare_intrinsic(name, fnty=function_type)
        return builder.call(function, [element_type(-0.0), args[0]], fastmath=("reassoc", *FMA_FLAGS))

    return vector.dtype(vector), generate_code


@define_intrinsic
def select_if_greater(typing_context: Any, left: Any, right: Any, values: Any) -> Any:
    """Return `values` in the lanes where `left` > `right`, and 0 in the other lanes."""

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.select(builder.fcmp_ordered(">", args[0], args[1]), args[2], args[2].type(None))

    return values(left, right, values), generate_code


@define_intrinsic
def select_minimum(typing_context: Any, left: Any, right: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.select(builder.fcmp_ordered("<", *args), *args)

    return left(left, left), generate_code


def _define_operator(operator_name: str, llvm_instruction: str, flags: tuple[str, ...] = ()) -> None:
    """Lower the operator `operator_name` and its in-place form to `llvm_instruction`, for vectors of equal type."""

    def create_typer(context: Any) -> Any:
        return lambda left, right: left if isinstance(left, Vector) and left == right else None

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        result = getattr(builder, llvm_instruction)(*args)
        result.flags.extend(flags)
        return result

    for function in (getattr(operator, f"__{operator_name}__"), getattr(operator, f"__i{operator_name}__")):
        type_callable(function)(create_typer)
        lower_builtin(function, Vector, Vector)(generate_code)


_define_operator("add", "fadd", FMA_FLAGS)
_define_operator("sub", "fsub", FMA_FLAGS)
_define_operator("mul", "fmul", FMA_FLAGS)
_define_operator("truediv", "fdiv")
_define_operator("and", "and_")
_define_operator("or", "or_")
_define_operator("xor", "xor")
