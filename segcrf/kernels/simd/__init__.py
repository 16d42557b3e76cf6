"""Explicit SIMD vectors for numba kernels.

LLVM does not auto-vectorize the short loops over classes that dominate this package. Kernels therefore use explicit
vectors, which LLVM maps to the CPU's registers (AVX-512, AVX2 or NEON). A lane is one element of a vector::

    sum_vectors = view_vectors(sums, 8)
    value_vectors = view_vectors(values, 8)
    sum_vectors[indices[i]] += weights[i] * value_vectors[i]

Vectors support the operators ``+ - * / & | << >> < <= > >= ==``, `np.maximum` and `np.minimum`. A scalar operand is
converted to the vector's dtype and broadcast. Every `lane_count` must be a compile-time constant.
``NUMBA_BOUNDSCHECK=1`` checks vector accesses as well as scalar ones.

`allocate_aligned` and `round_up_to_multiple` are for Python code; the other functions work only inside kernels. Most of
those are numba intrinsics. An intrinsic's body runs at compile time: it receives a typing context, which callers omit,
and the types of its arguments. It returns a signature and a function that generates LLVM IR, or None to reject the
types.
"""

from segcrf.kernels.simd.alignment import allocate_aligned, round_up_to_multiple
from segcrf.kernels.simd.arithmetic import exp, floor, log, multiply_add_pairs, sqrt, where
from segcrf.kernels.simd.conversions import astype, full, get_lane_indices, reinterpret_bits
from segcrf.kernels.simd.memory import (
    allocate_int_registers,
    allocate_registers,
    load_masked,
    prefetch,
    take,
    view_sliding_vectors,
    view_vectors,
)
from segcrf.kernels.simd.reductions import reduce_group_max, reduce_group_sum, reduce_max, reduce_sum
from segcrf.kernels.simd.vector_types import VECTOR_WIDTH

__all__ = [
    "VECTOR_WIDTH",
    "allocate_aligned",
    "allocate_int_registers",
    "allocate_registers",
    "astype",
    "exp",
    "floor",
    "full",
    "get_lane_indices",
    "load_masked",
    "log",
    "multiply_add_pairs",
    "prefetch",
    "reduce_group_max",
    "reduce_group_sum",
    "reduce_max",
    "reduce_sum",
    "reinterpret_bits",
    "round_up_to_multiple",
    "sqrt",
    "take",
    "view_sliding_vectors",
    "view_vectors",
    "where",
]
