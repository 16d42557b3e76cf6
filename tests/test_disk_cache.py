"""The source digest that invalidates cached kernels."""

import pkgutil

import pytest

from segcrf import kernels
from segcrf.kernels import disk_cache, simd


@pytest.fixture
def module_directory(tmp_path, monkeypatch):
    """A directory whose files are found as submodules of `segcrf.kernels`."""
    monkeypatch.setattr(kernels, "__path__", [*kernels.__path__, str(tmp_path)])
    return tmp_path


def recompute_digest():
    """Return the digest of the module `example` as a new process would compute it."""
    disk_cache._scan_module.cache_clear()
    return disk_cache.compute_source_digest("segcrf.kernels.example")


@pytest.mark.parametrize(
    "import_statement",
    [
        "from segcrf.kernels.direct import SIZE",
        "from segcrf.kernels import direct",
        "from segcrf.kernels import cpu, direct as alias",
        "from segcrf.kernels import (\n    cpu,\n    direct,\n)",
        "import segcrf.kernels.direct",
        "from .direct import SIZE",
        "from . import direct",
    ],
)
@pytest.mark.parametrize("edited_file", ["example.py", "direct.py", "transitive.py"])
def test_editing_imported_module_changes_digest(module_directory, import_statement, edited_file):
    (module_directory / "example.py").write_text(f"{import_statement}\n")
    (module_directory / "direct.py").write_text("from segcrf.kernels.transitive import SIZE\n")
    (module_directory / "transitive.py").write_text("SIZE = 1\n")
    original_digest = recompute_digest()
    with (module_directory / edited_file).open("a") as file:
        file.write("SIZE = 2\n")
    assert recompute_digest() != original_digest


def test_editing_unrelated_module_keeps_digest(module_directory):
    (module_directory / "example.py").write_text("from segcrf.kernels import cpu\n")
    (module_directory / "unrelated.py").write_text("SIZE = 1\n")
    original_digest = recompute_digest()
    (module_directory / "unrelated.py").write_text("SIZE = 2\n")
    assert recompute_digest() == original_digest


def test_digest_terminates_on_circular_imports(module_directory):
    (module_directory / "example.py").write_text("import segcrf.kernels.direct\n")
    (module_directory / "direct.py").write_text("import segcrf.kernels.example\n")
    assert recompute_digest()


def test_kernel_digest_covers_every_simd_module():
    simd_modules = {module.name for module in pkgutil.iter_modules(simd.__path__, prefix=f"{simd.__name__}.")}
    assert simd_modules
    assert simd_modules <= set(disk_cache.list_source_modules("segcrf.imaging.class_maps"))
