"""The CPU that numba compiles for."""

import functools

import numba
from llvmlite import binding


@functools.cache
def get_cpu_features() -> frozenset[str]:
    """Return LLVM's names for the instruction set extensions that kernels may use, such as "avx2"."""
    try:
        support_by_feature = binding.get_host_cpu_features()
    except RuntimeError:  # LLVM cannot detect features on every platform
        return frozenset()
    features = {feature for feature, is_supported in support_by_feature.items() if is_supported}
    if not numba.config.ENABLE_AVX:
        features = {feature for feature in features if not feature.startswith("avx")}
    return frozenset(features)


@functools.cache
def describe_compilation_target() -> str:
    """Return a string that differs between any two processes that may be unable to run each other's machine code."""
    host = binding.get_process_triple(), binding.get_host_cpu_name(), sorted(get_cpu_features())
    overrides = numba.config.CPU_NAME, numba.config.CPU_FEATURES
    return repr((host, overrides))
