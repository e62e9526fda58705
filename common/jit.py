"""`numba.njit`, with an on-disk cache that is keyed by everything a kernel depends on."""

import hashlib
import re
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import numba

COMMON = Path(__file__).parent
RELATIVE_IMPORT = re.compile(r"^from (\.+)([\w.]*) import (\([^)]*\)|.*)", re.MULTILINE)


def njit(**options: Any) -> Callable[[Callable[..., Any]], Any]:
    """Return a decorator like `numba.njit(**options)` that adds a digest to its cache files' names.

    Numba checks only the kernel's own file, so it would miss an edit to a callee or a constant in
    another file. It also pickles module names, which differ between scripts (`common`) and the
    Python API (`decision_lab.common`).
    """

    def create_dispatcher(function: Callable[..., Any]) -> Any:
        qualified_name = function.__qualname__
        digest = _compute_dependency_digest(function.__module__, function.__code__.co_filename)
        function.__qualname__ = f"{qualified_name}.{digest}"  # Numba names the files after this
        dispatcher = numba.njit(**options)(function)
        function.__qualname__ = qualified_name
        dispatcher.__qualname__ = qualified_name
        return dispatcher

    return create_dispatcher


@cache
def _compute_dependency_digest(module_name: str, filename: str) -> str:
    """Hash `module_name` and every source that `filename` imports, directly or indirectly."""
    dependencies: set[Path] = set()
    pending = set(_find_imported_files(Path(filename)))
    while pending:
        dependencies |= pending
        pending = set().union(*map(_find_imported_files, pending)) - dependencies
    sources = b"".join(path.read_bytes() for path in sorted(dependencies))
    return hashlib.sha256(module_name.encode() + sources).hexdigest()[:8]


@cache
def _find_imported_files(path: Path) -> frozenset[Path]:
    """Of the modules directly in common/, only simd.py is compiled into kernels."""
    candidates = []
    for dots, module_name, names in RELATIVE_IMPORT.findall(path.read_text(encoding="utf-8")):
        target = path.parents[len(dots) - 1].joinpath(*module_name.split("."))
        candidates.append(target.with_suffix(".py"))
        candidates += [target / f"{name}.py" for name in re.findall(r"\w+", names)]
    return frozenset(
        candidate
        for candidate in candidates
        if (candidate.parent != COMMON or candidate.name == "simd.py") and candidate.is_file()
    )
