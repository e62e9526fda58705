"""Trained weights with their training record, and the rule that selects among them.

An `.npz` file needs only NumPy. A `.pt` file needs torch, which is imported when one is used.
"""

import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from .errors import InputError
from .storage import (
    Record,
    compute_file_sha256,
    compute_sha256,
    read_arrays,
    write_arrays,
    write_atomically,
)

if TYPE_CHECKING:
    import torch


@dataclass
class Weights:
    record: Record  # `model`, `settings` and the history of the training run
    tensors: dict[str, np.ndarray]  # by state-dict key
    path: Path | None = None  # the file that they were loaded from

    @classmethod
    def from_module(cls, network: torch.nn.Module, record: Record) -> Weights:
        """Round to float16 where it fits, so that selection scores exactly what is stored."""
        tensors = {}
        for name, tensor in network.state_dict().items():
            fits_float16 = tensor.half().isfinite().all()
            tensors[name] = (tensor.half() if fits_float16 else tensor).cpu().numpy().copy()
        return cls(record, tensors)

    @classmethod
    def load(cls, path: str | Path, model: str) -> Weights:
        """Read an `.npz` or `.pt` file. Raise `InputError` unless it holds weights of `model`."""
        path = Path(path)
        if not path.is_file():  # before torch is imported, which start.py might have to install
            raise InputError(f"{path} is not a file; check the path")
        if path.suffix.lower() == ".npz":
            contents, tensors = read_arrays(path, "weights")
        else:
            from .checkpoints import read_checkpoint

            contents = read_checkpoint(path, "weights")
            tensors = {name: tensor.numpy() for name, tensor in contents["tensors"].items()}
        record = contents["record"]
        if record["model"] != model:
            raise InputError(f"{path} holds {record['model']} weights; pass {model} weights")
        return cls(record, tensors, path)

    @property
    def digest(self) -> str:
        return compute_sha256(*self.tensors.values())

    def to_state_dict(self) -> dict[str, torch.Tensor]:
        import torch

        return {name: torch.from_numpy(array) for name, array in self.tensors.items()}

    def save(self, path: Path) -> None:
        if path.suffix.lower() == ".npz":
            write_arrays(path, "weights", {"record": self.record}, self.tensors, compress=True)
        else:
            from .checkpoints import write_checkpoint

            contents = {"record": self.record, "tensors": self.to_state_dict()}
            write_checkpoint(path, "weights", contents)


def find_selected_weights(local_path: Path, bundled_path: Path) -> Path | None:
    """Return the locally selected weights if they exist, or else the bundled ones."""
    return next((path for path in (local_path, bundled_path) if path.exists()), None)


def report_weights(weights: Weights) -> None:
    print(f"using weights {weights.path or 'from this run'} ({weights.digest[:8]})", flush=True)


def save_with_backup(weights: Weights, path: Path) -> None:
    """Save to `path`, after copying an existing file to NAME.replaced-DIGEST beside it."""
    if path.exists():
        backup_path = path.with_stem(f"{path.stem}.replaced-{compute_file_sha256(path)[:8]}")
        with write_atomically(backup_path) as temporary_path:
            shutil.copyfile(path, temporary_path)
        print(f"the previous {path.name} is kept as {backup_path}")
    weights.save(path)


def update_selection(
    candidate: Weights,
    selected: Weights | None,
    compute_ranking_key: Callable[[Weights], Any],
    local_path: Path,
) -> bool:
    """Save `candidate` to `local_path` if it scores at least as well as `selected`.

    `compute_ranking_key` scores weights on development or validation cases; lower is better.
    A file that is replaced is kept under another name. Return whether `candidate` was selected.
    """
    if selected and compute_ranking_key(candidate) > compute_ranking_key(selected):
        print(f"not selected: this run scores worse than {selected.path}, which stays selected")
        return False
    model = candidate.record["model"]
    if local_path.exists() and Weights.load(local_path, model).digest == candidate.digest:
        candidate.save(local_path)
    else:
        save_with_backup(candidate, local_path)
    print(f"selected: {local_path} is now used by default")
    return True
