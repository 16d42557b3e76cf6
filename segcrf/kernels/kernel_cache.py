"""A replacement for numba's disk cache of compiled functions.

numba's cache has three problems. Processes that compile at the same time can corrupt a function's index file, so that
it refers to the code for another signature. It raises an error if no directory is writable. And it does not detect
changes to the modules that a kernel imports. Here each compiled signature is one checksummed file, whose name hashes
everything that the machine code depends on.

numba has no public interface for this. tests/test_numba_internals.py covers each private name that is used here.
"""

import hashlib
import pickle
import sys
from collections.abc import Callable
from typing import Any

import numba
from numba.core.caching import NullCache
from numba.core.compiler import CompileResult
from numba.core.runtime import rtsys
from numba.core.serialize import dumps

from segcrf.kernels import disk_cache
from segcrf.kernels.cpu import describe_compilation_target


class KernelCache(NullCache):
    """The cache of one kernel. numba's dispatcher calls its methods before and after it compiles a signature."""

    def __init__(self, function: Callable[..., object]) -> None:
        self._kernel_name = f"{function.__module__}.{function.__qualname__}"
        # Hashed at import time, because the source files may be edited before the kernel's first call.
        self._source_digest = disk_cache.compute_source_digest(function.__module__)

    def load_overload(self, signature: Any, target_context: Any) -> Any:
        """Return the cached `CompileResult` for `signature`, or None to make numba compile it."""
        content = disk_cache.read_cached(self._get_file_name(signature))
        if not content:
            disk_cache.announce_compilation()
            return None
        # Compiled code needs only numba's memory runtime. Initializing the whole target context is much slower.
        rtsys.initialize(target_context)
        return CompileResult._rebuild(target_context, *pickle.loads(content))

    def save_overload(self, signature: Any, compile_result: Any) -> None:
        """Store the `CompileResult` for `signature`."""
        disk_cache.write_cached(self._get_file_name(signature), dumps(compile_result._reduce()))

    def _get_file_name(self, signature: Any) -> str:
        compiler = sys.version, numba.__version__, numba.config.BOUNDSCHECK, describe_compilation_target()
        key = hashlib.sha256(repr((self._source_digest, signature, compiler)).encode())
        return f"{self._kernel_name}-{key.hexdigest()[:24]}.kernel"
