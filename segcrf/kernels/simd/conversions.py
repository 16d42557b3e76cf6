"""Construction of vectors, and conversion between their dtypes."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from segcrf.kernels.simd.vector_types import INT32, Vector


def emit_shuffle(builder: Any, vector: Any, source_lanes: list[int]) -> Any:
    """Generate the IR for a vector whose lane `i` is lane ``source_lanes[i]`` of `vector`."""
    return builder.shuffle_vector(vector, vector, ir.VectorType(INT32, len(source_lanes))(source_lanes))


def emit_conversion(context: Any, builder: Any, value: Any, source_type: Any, target_type: Vector) -> Any:
    """Generate the IR that converts `value` to `target_type`: broadcast a scalar, or cast each lane as C does."""
    llvm_type = context.get_value_type(target_type)
    if not isinstance(source_type, Vector):
        scalar = context.cast(builder, value, source_type, target_type.dtype)
        vector = builder.insert_element(llvm_type(ir.Undefined), scalar, INT32(0))
        return emit_shuffle(builder, vector, [0] * target_type.lane_count)
    if source_type == target_type:
        return value
    if isinstance(source_type.dtype, types.Float):
        return builder.fptosi(value, llvm_type)
    is_signed = getattr(source_type.dtype, "signed", False)  # the boolean type lacks the attribute
    if isinstance(target_type.dtype, types.Float):
        return builder.sitofp(value, llvm_type) if is_signed else builder.uitofp(value, llvm_type)
    if value.type.element.width > llvm_type.element.width:
        return builder.trunc(value, llvm_type)
    return builder.sext(value, llvm_type) if is_signed else builder.zext(value, llvm_type)


@intrinsic(prefer_literal=True)
def full(typing_context: Any, lane_count: Any, value: Any) -> Any:
    """Return a vector that has the scalar `value`, with its dtype, in every lane."""
    if not isinstance(lane_count, types.IntegerLiteral):
        return None
    result_type = Vector(types.unliteral(value), lane_count.literal_value)

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return emit_conversion(context, builder, args[1], value, result_type)

    return result_type(lane_count, value), generate_code


@intrinsic(prefer_literal=True)
def get_lane_indices(typing_context: Any, lane_count: Any) -> Any:
    """Return the float32 vector 0, 1, ..., ``lane_count - 1``."""
    if not isinstance(lane_count, types.IntegerLiteral):
        return None
    result_type = Vector(types.float32, lane_count.literal_value)

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return context.get_value_type(result_type)(list(range(result_type.lane_count)))

    return result_type(lane_count), generate_code


@intrinsic
def astype(typing_context: Any, vector: Any, dtype: Any) -> Any:
    """Convert each lane of `vector` to `dtype`. Floats convert only to integers, and are truncated toward zero."""
    result_type = Vector(dtype.dtype, vector.lane_count)

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return emit_conversion(context, builder, args[0], vector, result_type)

    return result_type(vector, dtype), generate_code


@intrinsic
def reinterpret_bits(typing_context: Any, vector: Any, dtype: Any) -> Any:
    """Return the bits of `vector` as a vector of `dtype`, which must have the same item size."""
    result_type = Vector(dtype.dtype, vector.lane_count)

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.bitcast(args[0], context.get_value_type(result_type))

    return result_type(vector, dtype), generate_code
