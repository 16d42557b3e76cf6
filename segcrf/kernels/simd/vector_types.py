"""The numba types of vectors and of vector views, and their representations in LLVM."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import models, register_model

VECTOR_WIDTH = 16
"""The lane count for loops along an image row: one AVX-512 register of float32, or two AVX2 registers."""

INT32 = ir.IntType(32)
"""LLVM's type for lane indices and for the constant arguments of its intrinsics."""


class Vector(types.Type):
    """The type of `lane_count` values of the scalar type `dtype`, held in registers."""

    def __init__(self, dtype: types.Type, lane_count: int) -> None:
        self.dtype = dtype
        self.lane_count = lane_count
        super().__init__(f"Vector({dtype}, {lane_count})")


class VectorView(types.Type):
    """The type of a view of a C-contiguous array, whose item `i` is the vector at flat index ``i * stride``."""

    def __init__(self, array_type: types.Array, lane_count: int, stride: int) -> None:
        self.array_type = array_type
        self.vector_type = Vector(array_type.dtype, lane_count)
        self.stride = stride
        super().__init__(f"VectorView({array_type}, {lane_count}, {stride})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    """Represents a `Vector` as an LLVM vector."""

    def __init__(self, model_manager: Any, vector_type: Vector) -> None:
        element_type = model_manager.lookup(vector_type.dtype).get_value_type()
        super().__init__(model_manager, vector_type, ir.VectorType(element_type, vector_type.lane_count))


@register_model(VectorView)
class _VectorViewModel(models.StructModel):
    """Represents a `VectorView` as a struct whose only member is the array."""

    def __init__(self, model_manager: Any, view_type: VectorView) -> None:
        super().__init__(model_manager, view_type, [("array", view_type.array_type)])
