"""Sums and maxima across the lanes of a vector. Lane counts and group sizes must be powers of two."""

from typing import Any

from numba import types
from numba.extending import intrinsic

from segcrf.kernels.simd.arithmetic import BinaryEmitter, emit_addition, emit_maximum
from segcrf.kernels.simd.conversions import emit_shuffle
from segcrf.kernels.simd.vector_types import INT32, Vector


@intrinsic
def reduce_sum(typing_context: Any, vector: Any) -> Any:
    """Return the sum of the lanes of `vector` as a scalar."""
    return _define_reduction(emit_addition, vector)


@intrinsic
def reduce_max(typing_context: Any, vector: Any) -> Any:
    """Return the maximum of the lanes of `vector` as a scalar."""
    return _define_reduction(emit_maximum, vector)


@intrinsic(prefer_literal=True)
def reduce_group_sum(typing_context: Any, vector: Any, group_size: Any) -> Any:
    """Split `vector` into groups of `group_size` consecutive lanes, and replace each lane with its group's sum."""
    return _define_group_reduction(emit_addition, vector, group_size)


@intrinsic(prefer_literal=True)
def reduce_group_max(typing_context: Any, vector: Any, group_size: Any) -> Any:
    """Split `vector` into groups of `group_size` consecutive lanes, and replace each lane with its group's maximum."""
    return _define_group_reduction(emit_maximum, vector, group_size)


def _define_reduction(emit_operation: BinaryEmitter, vector_type: Vector) -> Any:
    """Return the signature and the code generator of an intrinsic that reduces a vector to a scalar."""

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        reduced = _emit_butterfly_reduction(builder, emit_operation, vector_type, args[0], vector_type.lane_count)
        return builder.extract_element(reduced, INT32(0))

    return vector_type.dtype(vector_type), generate_code


def _define_group_reduction(emit_operation: BinaryEmitter, vector_type: Vector, group_size: Any) -> Any:
    """Return the signature and the code generator of an intrinsic that reduces each group of lanes."""
    if not isinstance(group_size, types.IntegerLiteral):
        return None

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _emit_butterfly_reduction(builder, emit_operation, vector_type, args[0], group_size.literal_value)

    return vector_type(vector_type, group_size), generate_code


def _emit_butterfly_reduction(
    builder: Any, emit_operation: BinaryEmitter, vector_type: Vector, vector: Any, group_size: int
) -> Any:
    """Combine pairs of lanes at halving distances, until every lane holds the result for its group."""
    distance = group_size // 2
    while distance:
        swapped = emit_shuffle(builder, vector, [lane ^ distance for lane in range(vector_type.lane_count)])
        vector = emit_operation(builder, vector_type.dtype, vector, swapped)
        distance //= 2
    return vector
