"""The decorators that compile functions with numba."""

from collections.abc import Callable
from typing import cast

import numba

from segcrf.kernels.kernel_cache import KernelCache


def compile_kernel[Function: Callable[..., object]](function: Function) -> Function:
    """Make `function` a kernel: compile it on first use, cache it on disk, and release the GIL while it runs.

    Kernels check array bounds only with ``NUMBA_BOUNDSCHECK=1``, so their callers validate shapes and indices.
    Division by zero follows NumPy's rules and raises no exception.
    """
    dispatcher = numba.njit(function, nogil=True, no_cfunc_wrapper=True, error_model="numpy")
    dispatcher._cache = KernelCache(function)
    return cast(Function, dispatcher)


def compile_inline[Function: Callable[..., object]](function: Function) -> Function:
    """Compile `function` into each kernel that calls it. Python code cannot call the result."""
    dispatcher = numba.njit(
        function, no_cpython_wrapper=True, no_cfunc_wrapper=True, forceinline=True, error_model="numpy"
    )
    return cast(Function, dispatcher)
