"""The private or undocumented parts of numba that segcrf depends on. Run these tests before raising numba's cap.

The disk cache, in kernels/jit.py and kernels/kernel_cache.py:

- `Dispatcher._cache`, and the methods `load_overload` and `save_overload` of `numba.core.caching.NullCache`
- `numba.core.compiler.CompileResult._reduce` and `._rebuild`
- `numba.core.serialize.dumps`
- `numba.core.runtime.rtsys.initialize`

Compilation options, in kernels/jit.py:

- `no_cfunc_wrapper` and `no_cpython_wrapper`

Code generation, in kernels/simd/:

- From `numba.core.cgutils`: `alloca_once`, `do_boundscheck`, `get_item_pointer`, `get_or_insert_function`,
  `make_anonymous_struct` and `voidptr_t`
- Of the target context: `cast`, `enable_boundscheck`, `get_dummy_value`, `get_value_type`, `make_array` and
  `nrt.incref`

Settings, which mirror documented environment variables:

- Of `numba.config`: `BOUNDSCHECK`, `CACHE_DIR`, `CPU_FEATURES`, `CPU_NAME` and `ENABLE_AVX`
"""

import json
import os
import shutil
import subprocess
import sys

import numba
import numpy as np
import pytest

from segcrf.kernels.jit import compile_inline
from segcrf.kernels.simd import (
    VECTOR_WIDTH,
    allocate_registers,
    astype,
    get_lane_indices,
    load_masked,
    prefetch,
    reduce_sum,
    take,
    view_vectors,
)

# The kernels allocate an array and raise an exception, both of which need numba's runtime after a load from disk.
KERNEL_MODULE = """
import numpy as np
from segcrf.kernels.jit import compile_kernel

@compile_kernel
def fill_array(length):
    if length < 0:
        raise ValueError("negative length")
    out = np.empty(length, np.int64)
    for index in range(length):
        out[index] = 7
    return out

@compile_kernel
def add_one(value):
    return value + 1
"""

DRIVER_PROGRAM = """
import json
from example_kernels import add_one, fill_array
from segcrf.kernels.cpu import get_cpu_features

report = {"values": [*fill_array(2).tolist(), add_one(1)], "cpu_features": sorted(get_cpu_features())}
try:
    fill_array(-1)
except ValueError as error:
    report["error"] = str(error)
report["loaded_count"] = fill_array.stats.cache_hits.total() + add_one.stats.cache_hits.total()
report["compiled_count"] = fill_array.stats.cache_misses.total() + add_one.stats.cache_misses.total()
print(json.dumps(report))
"""


def run_kernels(directory, **numba_variables):
    """Run `DRIVER_PROGRAM` in a new process, with the kernels and the cache in `directory`, and return its report."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith("NUMBA_")}
    environment |= {"NUMBA_CACHE_DIR": str(directory / "cache"), **numba_variables}
    command = [sys.executable, "-B", "-c", DRIVER_PROGRAM]
    process = subprocess.run(command, cwd=directory, env=environment, capture_output=True, text=True, check=False)
    assert process.returncode == 0, process.stderr
    return json.loads(process.stdout) | {"announcement_count": process.stderr.count("Compiling")}


@pytest.fixture(scope="module")
def first_run(tmp_path_factory):
    """The directory and the report of a process that started with an empty cache."""
    directory = tmp_path_factory.mktemp("kernels")
    (directory / "example_kernels.py").write_text(KERNEL_MODULE)
    return directory, run_kernels(directory)


@pytest.fixture
def warm_cache_directory(first_run, tmp_path):
    """A copy of the kernels' module and of the cache that `first_run` filled."""
    directory, _ = first_run
    return shutil.copytree(directory, tmp_path / "kernels")


def test_first_process_compiles_kernels_and_announces_once(first_run):
    directory, report = first_run
    assert (report["compiled_count"], report["loaded_count"], report["announcement_count"]) == (2, 0, 1)
    assert len(list(directory.glob("cache/segcrf/example_kernels.*.kernel"))) == 2


def test_second_process_loads_kernels_without_compiling(warm_cache_directory):
    report = run_kernels(warm_cache_directory)
    assert (report["compiled_count"], report["loaded_count"], report["announcement_count"]) == (0, 2, 0)
    assert report["values"] == [7, 7, 2]
    assert report["error"] == "negative length"


def test_editing_source_invalidates_cached_kernels(warm_cache_directory):
    (warm_cache_directory / "example_kernels.py").write_text(KERNEL_MODULE.replace("= 7", "= 8"))
    assert run_kernels(warm_cache_directory)["values"] == [8, 8, 2]


@pytest.mark.parametrize(
    ("variable", "value"), [("NUMBA_BOUNDSCHECK", "1"), ("NUMBA_CPU_NAME", "generic"), ("NUMBA_CPU_FEATURES", "")]
)
def test_changing_compiler_setting_invalidates_cached_kernels(warm_cache_directory, variable, value):
    assert run_kernels(warm_cache_directory, **{variable: value})["compiled_count"] == 2


def test_disabling_avx_removes_avx_features_and_invalidates_cached_kernels(first_run, warm_cache_directory):
    _, default_report = first_run
    if "avx" not in default_report["cpu_features"]:
        pytest.skip("needs a CPU with AVX")
    report = run_kernels(warm_cache_directory, NUMBA_ENABLE_AVX="0")
    assert not [feature for feature in report["cpu_features"] if feature.startswith("avx")]
    assert report["compiled_count"] == 2


def test_inline_function_without_wrappers_is_callable_from_compiled_code():
    @compile_inline
    def double_value(value):
        return 2 * value

    assert numba.njit(lambda value: double_value(value) + 1)(3) == 7


def test_vector_view_leaves_reference_count_of_array_unchanged():
    @numba.njit
    def fill_vector(array):
        view_vectors(array, 4)[1] = 5

    array = np.zeros(8, np.float32)
    fill_vector(array)
    reference_count = sys.getrefcount(array)
    fill_vector(array)
    assert sys.getrefcount(array) == reference_count
    assert array.tolist() == [0, 0, 0, 0, 5, 5, 5, 5]


@numba.njit(boundscheck=True)
def sum_vector(array, index):
    return reduce_sum(view_vectors(array, VECTOR_WIDTH)[index])


@numba.njit(boundscheck=True)
def sum_masked_row(array, row):
    prefetch(array, row + 1000)
    return reduce_sum(load_masked(array, row, 0))


@numba.njit(boundscheck=True)
def sum_gathered_vector(array, first_index):
    return reduce_sum(take(array, astype(get_lane_indices(4), np.int32) + first_index))


@numba.njit(boundscheck=True)
def sum_register(array, index):
    registers = allocate_registers((0, 1), 4)
    registers[index] = view_vectors(array, 4)[1]
    return reduce_sum(registers[index])


@pytest.mark.parametrize(
    ("function", "valid_index", "expected_sum", "invalid_index"),
    [
        (sum_vector, 0, sum(range(16)), 1),
        (sum_masked_row, 1, sum(range(10, 20)), 2),
        (sum_gathered_vector, 16, sum(range(16, 20)), 17),
        (sum_register, 1, sum(range(4, 8)), 2),
    ],
    ids=["view", "masked load", "gather", "registers"],
)
def test_vector_access_reads_values_and_checks_bounds(function, valid_index, expected_sum, invalid_index):
    array = np.arange(20, dtype=np.float32).reshape(2, 10)
    assert function(array, valid_index) == expected_sum
    with pytest.raises(IndexError):
        function(array, invalid_index)
