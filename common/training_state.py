"""The file from which an interrupted training run resumes. Torch is imported on use."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from .errors import InputError
from .storage import Record, compute_sha256


class TrainingStateFile:
    """`OUTPUT.DIGEST.state` beside the run's output, so that other settings never resume it."""

    def __init__(self, output_path: Path, run_settings: Mapping[str, Any]) -> None:
        """`run_settings` are JSON values: every setting and input digest of the run."""
        digest = compute_sha256(dict(run_settings))
        self.path = output_path.with_suffix(f".{digest[:8]}.state")

    def load(self) -> Record | None:
        """Return the last saved state, or None if the run has not saved one."""
        from .checkpoints import read_checkpoint

        return read_checkpoint(self.path, "training state") if self.path.exists() else None

    def save(self, state: Mapping[str, Any]) -> None:
        from .checkpoints import write_checkpoint

        write_checkpoint(self.path, "training state", state)

    def delete(self) -> None:
        """Call this after the run's outputs have been written."""
        self.path.unlink(missing_ok=True)


def check_stored_settings(
    path: Path, stored: Mapping[str, Any], requested: Mapping[str, Any]
) -> None:
    """Raise `InputError` if the result in `path` was trained with other values than `requested`."""
    for key, value in requested.items():
        if stored.get(key) != value:
            raise InputError(
                f"{path}: stored {key}={stored.get(key)!r} differs from requested {value!r}; "
                "pass --overwrite to retrain"
            )
