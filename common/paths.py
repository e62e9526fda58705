"""The project's directories, and the checks that protect output files."""

import hashlib
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from .errors import InputError

ROOT = Path(__file__).resolve().parents[1]
ASSETS = ROOT / "assets"

# A checkout or a copy writes inside itself. An installed package writes to the working directory.
_IS_CHECKOUT = (ROOT / "pyproject.toml").exists()
WORKSPACE = Path(os.environ.get("DECISION_LAB_WORKSPACE") or (ROOT if _IS_CHECKOUT else Path.cwd()))
OUTPUTS = WORKSPACE / "outputs"
CACHE = OUTPUTS / "cache"
ONLINE = OUTPUTS / "online"
CHECKPOINTS = ONLINE / "checkpoint"
SIMULATIONS = OUTPUTS / "simulations"
ROUTES = OUTPUTS / "routes"


@contextmanager
def acquire_output_lock(path: Path) -> Iterator[None]:
    """Hold an exclusive lock on `path`. Raise `InputError` if another process holds it."""
    from filelock import FileLock, Timeout  # here, so that check_setup.py runs with no packages

    name = hashlib.sha256(os.fsencode(path.resolve())).hexdigest()[:16]
    try:
        lock = FileLock(Path(tempfile.gettempdir(), f"decision-lab-{name}.lock")).acquire(0)
    except Timeout as error:
        raise InputError(f"another command is writing {path}; wait, or use another tag") from error
    with lock:
        yield


def check_writable(directory: Path) -> None:
    """Create `directory`, and raise `InputError` unless a file can be created in it."""
    probe = directory / f".write-test-{os.getpid()}"
    try:
        directory.mkdir(parents=True, exist_ok=True)
        probe.touch()
        probe.unlink()
    except OSError as error:
        raise InputError(
            f"cannot write to {directory} ({error.strerror}); fix its permissions or the path"
        ) from error


@contextmanager
def reserve_outputs(*paths: Path, overwrite: bool) -> Iterator[None]:
    """Check `paths` before long work starts, and lock the first until the block ends.

    Raise `InputError` if one exists and `overwrite` is false, or if its directory is not writable.
    """
    with acquire_output_lock(paths[0]):
        for path in paths:
            if path.exists() and not overwrite:
                raise InputError(f"{path} exists; choose another name or --tag, or add --overwrite")
        for directory in {path.parent for path in paths}:
            check_writable(directory)
        yield
