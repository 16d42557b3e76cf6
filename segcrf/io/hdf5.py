"""Arrays in HDF5 files that other programs wrote."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any


@contextmanager
def open_hdf5_datasets(path: Path) -> Iterator[Mapping[str, Any]]:
    """Yield the datasets that are stored in the file itself, by their paths. Links to other files are not followed."""
    import h5py  # slow to import, and most users' files are not HDF5

    with h5py.File(path, "r", locking=False) as file:
        names: list[str] = []
        file.visit(names.append)
        members = {name: file[name] for name in names}
        yield {
            name: member
            for name, member in members.items()
            if isinstance(member, h5py.Dataset) and not (member.external or member.is_virtual)
        }
