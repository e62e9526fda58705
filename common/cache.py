"""Results that are computed once and kept under outputs/cache, which is safe to delete."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from .errors import InputError
from .paths import CACHE
from .storage import compute_sha256, read_json, write_atomically, write_json

ALIGNMENT = 64  # bytes: a cache line, and the widest SIMD vector

Arrays = dict[str, np.ndarray]


@dataclass(frozen=True)
class CacheKey:
    """Everything that a cached result depends on."""

    name: str
    inputs: Mapping[str, Any]  # JSON values: each parameter, and a digest of each input
    code_version: int | str  # a number to raise by hand, or `compute_source_digest`

    @property
    def digest(self) -> str:
        return compute_sha256(self.name, dict(self.inputs), self.code_version)

    def get_path(self, suffix: str) -> Path:
        return CACHE / f"{self.name}-{self.digest[:24]}{suffix}"


def compute_source_digest(*sources: Path) -> str:
    """Hash Python files, and those below any directory in `sources`, ignoring line endings."""
    paths = [
        path
        for source in sources
        for path in (sorted(source.rglob("*.py")) if source.is_dir() else [source])
    ]
    return compute_sha256([path.read_text(encoding="utf-8") for path in paths])


def load_or_compute_json[T](key: CacheKey, compute: Callable[[], T]) -> T:
    """Return the cached JSON value, calling `compute` if its file is absent or corrupt."""
    path = key.get_path(".json")
    with suppress(FileNotFoundError, InputError):
        return read_json(path, "cache")["value"]
    write_json(path, "cache", {"value": compute()}, indent=None)
    return read_json(path, "cache")["value"]


def load_or_compute_arrays(key: CacheKey, compute: Callable[[], Arrays]) -> Arrays:
    """Memory-map the cached arrays read-only, calling `compute` if they are absent or corrupt."""
    path = key.get_path(".npy")
    # Mapping a truncated file raises OSError on Windows and ValueError elsewhere.
    with suppress(OSError, ValueError, EOFError):
        return _map_arrays(path)
    arrays = compute()
    try:
        _write_mappable_arrays(path, arrays)
    except PermissionError:
        # Windows cannot replace a file that another process has just written and mapped.
        if not path.exists():
            raise
    return _map_arrays(path)


def _map_arrays(path: Path) -> Arrays:
    record = np.asarray(np.load(path, mmap_mode="r", allow_pickle=False))
    return {name: record[name] for name in record.dtype.names or ()}


def _write_mappable_arrays(path: Path, arrays: Arrays) -> None:
    # NPZ cannot be mapped, so the file is an NPY of one record with a field for each array.
    sizes = [(array.nbytes // ALIGNMENT + 1) * ALIGNMENT for array in arrays.values()]
    layout = np.dtype(
        {
            "names": list(arrays),
            "formats": [(array.dtype, array.shape) for array in arrays.values()],
            "offsets": np.cumsum([0, *sizes[:-1]]).tolist(),
            "itemsize": sum(sizes),
        }
    )
    header = {"descr": np.lib.format.dtype_to_descr(layout), "fortran_order": False, "shape": ()}
    with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        np.lib.format.write_array_header_1_0(file, header)
        for array, size in zip(arrays.values(), sizes, strict=True):
            array.tofile(file)
            file.write(bytes(size - array.nbytes))
