"""Lane-wise operations. Importing this module registers the operators of vectors with numba."""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, type_callable

from segcrf.kernels.jit import compile_inline
from segcrf.kernels.simd.conversions import astype, emit_conversion, emit_shuffle, reinterpret_bits
from segcrf.kernels.simd.vector_types import INT32, Vector

type BinaryEmitter = Callable[[Any, Any, Any, Any], Any]
"""Generates the IR for one lane-wise operation, from the IR builder, the lanes' dtype and the two operands."""


def _emit_instruction(
    float_instruction: str, integer_instruction: str, builder: Any, dtype: Any, left: Any, right: Any
) -> Any:
    """Call the method of `builder` that suits `dtype`. An empty name means that the dtype is unsupported."""
    if isinstance(dtype, types.Float):
        # "contract" permits fused multiply-add, and no other change to the result.
        return getattr(builder, float_instruction)(left, right, flags=["contract"])
    return getattr(builder, integer_instruction)(left, right)


def _emit_comparison(symbol: str, builder: Any, dtype: Any, left: Any, right: Any) -> Any:
    if isinstance(dtype, types.Float):
        return builder.fcmp_ordered(symbol, left, right)
    if dtype.signed:
        return builder.icmp_signed(symbol, left, right)
    return builder.icmp_unsigned(symbol, left, right)


def _emit_selection(symbol: str, builder: Any, dtype: Any, left: Any, right: Any) -> Any:
    """Select `left` where the comparison holds, and `right` elsewhere, which includes lanes with a NaN operand."""
    return builder.select(_emit_comparison(symbol, builder, dtype, left, right), left, right)


emit_addition: BinaryEmitter = partial(_emit_instruction, "fadd", "add")
emit_maximum: BinaryEmitter = partial(_emit_selection, ">")


def _find_vector_type(*operand_types: Any) -> Any:
    """Return the first `Vector` among `operand_types`, or None if all are scalars."""
    return next((operand_type for operand_type in operand_types if isinstance(operand_type, Vector)), None)


def _emit_operands(context: Any, builder: Any, values: Any, value_types: Any, vector_type: Vector) -> list[Any]:
    """Generate the IR that converts each of `values` to `vector_type`."""
    return [
        emit_conversion(context, builder, value, value_type, vector_type)
        for value, value_type in zip(values, value_types, strict=True)
    ]


def _register_operator(function: Any, emit_operation: BinaryEmitter, is_comparison: bool = False) -> None:
    """Overload the binary `function` for vectors. Both operands are converted to the first vector's type."""

    def infer_result_type(left: Any, right: Any) -> Vector | None:
        vector_type = _find_vector_type(left, right)
        if vector_type is not None and is_comparison:
            return Vector(types.boolean, vector_type.lane_count)
        return vector_type

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vector_type = _find_vector_type(*signature.args)
        left, right = _emit_operands(context, builder, args, signature.args, vector_type)
        return emit_operation(builder, vector_type.dtype, left, right)

    type_callable(function)(lambda typing_context: infer_result_type)
    for operand_types in ((Vector, Vector), (Vector, types.Number), (types.Number, Vector)):
        lower_builtin(function, *operand_types)(generate_code)


def _register_all_operators() -> None:
    emitter_by_operator: dict[str, BinaryEmitter] = {
        "add": emit_addition,
        "sub": partial(_emit_instruction, "fsub", "sub"),
        "mul": partial(_emit_instruction, "fmul", "mul"),
        "truediv": partial(_emit_instruction, "fdiv", ""),
        "and": partial(_emit_instruction, "", "and_"),
        "or": partial(_emit_instruction, "", "or_"),
        "lshift": partial(_emit_instruction, "", "shl"),
        "rshift": partial(_emit_instruction, "", "lshr"),  # a logical shift, even for signed integers
    }
    for name, emit_operation in emitter_by_operator.items():
        _register_operator(getattr(operator, f"__{name}__"), emit_operation)
        _register_operator(getattr(operator, f"__i{name}__"), emit_operation)
    for name, symbol in {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "=="}.items():
        _register_operator(getattr(operator, name), partial(_emit_comparison, symbol), is_comparison=True)
    _register_operator(np.maximum, emit_maximum)
    _register_operator(np.minimum, partial(_emit_selection, "<"))


_register_all_operators()


@intrinsic
def where(typing_context: Any, condition: Any, if_true: Any, if_false: Any) -> Any:
    """Select lanes by the boolean vector `condition`, as `np.where` does. Two scalars give a float32 vector."""
    result_type = _find_vector_type(if_true, if_false) or Vector(types.float32, condition.lane_count)

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.select(args[0], *_emit_operands(context, builder, args[1:], signature.args[1:], result_type))

    return result_type(condition, if_true, if_false), generate_code


@intrinsic
def multiply_add_pairs(typing_context: Any, left: Any, right: Any) -> Any:
    """Read each int32 lane as two int16 values, and return the pairs' dot products. This is x86's pmaddwd.

    `left` is an int32 vector, and `right` is an int32 vector or scalar.
    """
    int16_count = 2 * left.lane_count

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        int16_type = ir.VectorType(ir.IntType(16), int16_count)
        int32_type = ir.VectorType(INT32, int16_count)
        operands = _emit_operands(context, builder, args, signature.args, left)
        extended_operands = [builder.sext(builder.bitcast(operand, int16_type), int32_type) for operand in operands]
        products = builder.mul(*extended_operands)
        even_products = emit_shuffle(builder, products, list(range(0, int16_count, 2)))
        odd_products = emit_shuffle(builder, products, list(range(1, int16_count, 2)))
        return builder.add(even_products, odd_products)

    return left(left, right), generate_code


@intrinsic
def floor(typing_context: Any, vector: Any) -> Any:
    """Round each lane of the float32 `vector` down to a whole number."""
    return _define_llvm_call("floor", vector)


@intrinsic
def sqrt(typing_context: Any, vector: Any) -> Any:
    """Return the square root of each lane of the float32 `vector`."""
    return _define_llvm_call("sqrt", vector)


def _define_llvm_call(function_name: str, vector_type: Vector) -> Any:
    """Return the signature and the code generator of an intrinsic that calls a unary float32 function of LLVM."""

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        function_type = ir.FunctionType(args[0].type, [args[0].type])
        mangled_name = f"llvm.{function_name}.v{vector_type.lane_count}f32"
        return builder.call(cgutils.get_or_insert_function(builder.module, function_type, mangled_name), args)

    return vector_type(vector_type), generate_code


@compile_inline
def exp(x: Any) -> Any:
    """Return e**x for a float32 vector `x` ≤ 88, with a relative error below 1e-5.

    `x` is clamped to at least -60, because arithmetic on denormal numbers is slow.
    """
    log2_result = np.maximum(x, -60.0) * 1.442695041
    exponent = floor(log2_result)
    fraction = log2_result - exponent
    # A polynomial approximates 2**fraction. The integer exponent is then added to the float's exponent bits.
    mantissa = 1.0 + fraction * (0.69304484 + fraction * (0.24128021 + fraction * (0.05224247 + fraction * 0.01342668)))
    return reinterpret_bits(reinterpret_bits(mantissa, np.int32) + (astype(exponent, np.int32) << 23), np.float32)


@compile_inline
def log(x: Any) -> Any:
    """Return ln(x) for a float32 vector `x`, with an absolute error below 1e-5. `x` is clamped to at least 1e-30."""
    bits = reinterpret_bits(np.maximum(x, 1e-30), np.int32)
    mantissa = reinterpret_bits(bits & 0x007FFFFF | 0x3F800000, np.float32)  # in [1, 2)
    # ln(mantissa / √2) = 2 artanh(ratio), whose series converges quickly.
    ratio = (mantissa - 1.41421356) / (mantissa + 1.41421356)
    exponent = astype(bits >> 23, np.float32) - 126.5  # removes the bias of 127, and adds log2(√2)
    return exponent * 0.69314718 + ratio * (2.0 + ratio * ratio * (0.66666667 + ratio * ratio * 0.4))
