"""Supervised training of the sensory adapter, and the resumable steps of V2, V6 and V7."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
import torch
from torch import nn
from tqdm import tqdm

from ..devices import create_autocast_context
from ..errors import InputError
from ..paths import CHECKPOINTS, ONLINE, reserve_outputs
from ..provenance import collect_provenance
from ..storage import Record
from ..training_state import TrainingStateFile, check_stored_settings
from ..weights import Weights
from .config import TrainingSchedule
from .dataset import generate_imitation_examples, load_examples, read_examples_record
from .evaluation import CheckpointSelector
from .networks import build_sensory_adapter
from .versions import ExperimentContext, check_training_map

BATCH_SIZE = 2_048
MAX_GRAD_NORM = 2.0
WEIGHT_DECAY = 1e-4
VALIDATION_FRACTION = 0.05
VALIDATION_SEED = 130_941
HARD_FRACTION = 0.2  # of the training rows, those with the highest loss
REFRESH_INTERVAL = 1_000  # updates between choosing the hard rows, and between saving the state
IMITATION_DATASETS = {"initial": (100_000, 130_940), "broad": (900_000, 130_943)}  # rows, seed


@dataclass(frozen=True)
class ImitationSettings:
    """The field names are stored in the records of weights."""

    width: int = 1_024
    frame: str = "map"  # the reference frame of the output: "map" or "heading"
    steps: int = 8_000
    lr: float = 1e-3
    dagger_fraction: float = 0.0  # of each batch
    seed: int = 130_941
    view_only: bool = False  # V2's network, which does not see its position

    @property
    def model(self) -> str:
        return "visual adapter" if self.view_only else "sensory adapter"


class ImitationDataset:
    """The rows of several example files as tensors, split into training and validation rows."""

    def __init__(self, paths: Sequence[Path], frame: str, device: str) -> None:
        parts = [load_examples(path) for path in paths]
        self.map = parts[0].record["map"]
        self.sources = []
        train_rows = []
        validation_rows = []
        is_dagger = []
        angles = []
        row_offset = 0
        for path, part in zip(paths, parts, strict=True):
            record = part.record
            if record["map"]["digest"] != self.map["digest"]:
                raise InputError(
                    f"{path} and {paths[0]} are of different maps; pass one map's data"
                )
            keys = ("source", "rows", "digest")
            self.sources.append({"file": path.name} | {key: record[key] for key in keys})
            # Each file is split by itself with a fixed seed, so that a validation row stays one
            # when files are added or reordered, or when a later run has another seed.
            row_count = len(part.headings)
            rows = row_offset + np.random.default_rng(VALIDATION_SEED).permutation(row_count)
            validation_count = round(VALIDATION_FRACTION * row_count)
            validation_rows.append(rows[:validation_count])
            train_rows.append(rows[validation_count:])
            is_dagger.append(np.full(row_count, record["source"] == "dagger"))
            angles.append(
                part.directions - part.headings if frame == "heading" else part.directions
            )
            row_offset += row_count
        self.train_rows = np.concatenate(train_rows)
        self.validation_rows = np.concatenate(validation_rows)
        if not len(self.validation_rows):
            raise InputError(f"{paths[0]} has too few rows to validate on; pass more examples")
        self.dagger_rows = self.train_rows[np.concatenate(is_dagger)[self.train_rows]]
        labels = np.concatenate(angles)
        self.targets = torch.from_numpy(np.stack([np.cos(labels), np.sin(labels)], 1)).to(device)
        self.features = torch.from_numpy(np.concatenate([p.features for p in parts])).to(device)

    def compute_losses(self, network: nn.Module, rows: np.ndarray) -> torch.Tensor:
        """Return the (rows,) mean squared errors of the predicted unit vectors."""
        indices = torch.from_numpy(rows).to(self.features.device)
        with create_autocast_context(self.features.device.type):
            outputs = network(self.features.index_select(0, indices).float())
        return (outputs.float() - self.targets[indices]).square().mean(dim=1)

    @torch.no_grad()
    def evaluate_losses(self, network: nn.Module, rows: np.ndarray) -> np.ndarray:
        chunks = np.array_split(rows, 1 + len(rows) // BATCH_SIZE)
        return torch.cat([self.compute_losses(network, chunk) for chunk in chunks]).cpu().numpy()


def train_adapter(
    data_paths: Sequence[Path],
    settings: ImitationSettings,
    output_paths: dict[int, Path],
    parent: Weights | None = None,
    device: str = "cpu",
    save: Callable[[Weights, Path], None] = Weights.save,
) -> Weights:
    """Train from `parent` or from scratch, and return the final weights. Resumes if interrupted.

    `output_paths` maps numbers of updates, including `settings.steps`, to checkpoint files.
    """
    dataset = ImitationDataset(data_paths, settings.frame, device)
    dagger_count = round(settings.dagger_fraction * BATCH_SIZE)
    if dagger_count and not len(dataset.dagger_rows):
        raise InputError(
            "--dagger-fraction needs DAgger data; add a file from run_online.py --collect"
        )
    torch.manual_seed(settings.seed)
    network = build_sensory_adapter(settings.width, settings.view_only).to(device)
    optimizer = torch.optim.AdamW(network.parameters(), weight_decay=WEIGHT_DECAY, fused=True)
    parent_steps = 0
    if parent:
        check_training_map(parent, dataset.map, "pass examples of that map")
        network.load_state_dict(parent.to_state_dict())
        parent_steps = parent.record["lineage_updates"]

    record: Record = {
        "model": settings.model,
        "map": dataset.map,
        "settings": asdict(settings),
        "data": dataset.sources,
        "fitting_rows": len(dataset.train_rows),
        "validation_rows": len(dataset.validation_rows),
        "parent": parent.digest if parent else None,
    }
    final_path = output_paths[settings.steps]
    state_file = TrainingStateFile(final_path, record)
    start_step = 0
    if state := state_file.load():
        network.load_state_dict(state["network"])
        optimizer.load_state_dict(state["optimizer"])
        start_step = state["completed_steps"]

    steps = range(start_step, settings.steps)
    for step in tqdm(
        steps, final_path.stem, settings.steps, initial=start_step, leave=False, disable=None
    ):
        if step % REFRESH_INTERVAL == 0:
            rng = np.random.default_rng([settings.seed, parent_steps + step])
            hard_rows = dataset.train_rows
            if step or parent:  # the losses of an untrained network identify no hard rows
                order = np.argsort(-dataset.evaluate_losses(network, hard_rows), kind="stable")
                hard_rows = hard_rows[order[: max(1, round(HARD_FRACTION * len(order)))]]
        rows = np.r_[
            rng.choice(hard_rows if step % 2 else dataset.train_rows, BATCH_SIZE - dagger_count),
            rng.choice(dataset.dagger_rows, dagger_count),
        ]
        # The learning rate is constant for the first half, and then decays linearly to zero.
        optimizer.param_groups[0]["lr"] = settings.lr * min(1, 2 - 2 * step / settings.steps)
        optimizer.zero_grad()
        dataset.compute_losses(network, rows).mean().backward()
        nn.utils.clip_grad_norm_(network.parameters(), MAX_GRAD_NORM)
        optimizer.step()

        completed_steps = step + 1
        if completed_steps in output_paths:
            validation_losses = dataset.evaluate_losses(network, dataset.validation_rows)
            results = {
                "validation_error": float(validation_losses.mean()),
                "lineage_updates": parent_steps + completed_steps,
            }
            weights = Weights.from_module(network, record | results | collect_provenance())
            save(weights, output_paths[completed_steps])
        if completed_steps % REFRESH_INTERVAL == 0 and completed_steps < settings.steps:
            state_file.save(
                {
                    "network": network.state_dict(),
                    "optimizer": optimizer.state_dict(),
                    "completed_steps": completed_steps,
                }
            )
    state_file.delete()
    return weights


@dataclass(frozen=True)
class ImitationPipeline:
    """The steps from a map to trained adapters. A step whose output exists is not repeated."""

    context: ExperimentContext
    schedule: TrainingSchedule
    overwrite: bool = False  # repeat a step whose output has other settings, instead of raising

    @contextmanager
    def reserve_outputs(self) -> Iterator[None]:
        """Check that the outputs are writable, and lock this map's and schedule's steps."""
        paths = (self.get_checkpoint_path("steps"), self._get_imitation_path("initial"))
        with reserve_outputs(*paths, overwrite=True):
            yield

    def get_checkpoint_path(self, name: str) -> Path:
        return CHECKPOINTS / f"{self.context.world.mesh.slug}-{self.schedule.name}-{name}.pt"

    def ensure_imitation_data(self) -> list[Path]:
        paths = []
        for name, (full_count, seed) in IMITATION_DATASETS.items():
            path = self._get_imitation_path(name)
            count = round(self.schedule.data_fraction * full_count)
            if not self.is_current(path, read_examples_record, {"rows": count, "seed": seed}):
                generate_imitation_examples(self.context.world, count, seed).save(path)
            paths.append(path)
        return paths

    def ensure_checkpoints(
        self,
        data_paths: Sequence[Path],
        settings: ImitationSettings,
        output_paths: dict[int, Path],
        parent_path: Path | None = None,
    ) -> None:
        """Call `train_adapter`, unless all of `output_paths` hold the results of this run."""

        def read_settings(path: Path) -> Record:
            record = Weights.load(path, settings.model).record
            data_digests = [source["digest"] for source in record["data"]]
            stored_settings = asdict(ImitationSettings(**record["settings"]))
            return stored_settings | {"data": data_digests, "parent": record["parent"]}

        parent = Weights.load(parent_path, settings.model) if parent_path else None
        requested = asdict(settings) | {
            "data": [read_examples_record(path)["digest"] for path in data_paths],
            "parent": parent.digest if parent else None,
        }
        # A list, so that every existing file is checked before any is replaced.
        states = [self.is_current(path, read_settings, requested) for path in output_paths.values()]
        if not all(states):
            train_adapter(data_paths, settings, output_paths, parent, self.context.device)

    def train_v6_candidates(self, widths: Sequence[int], stage_count: int) -> CheckpointSelector:
        """Train each width in stages, and evaluate the checkpoint after every stage."""
        schedule = self.schedule
        selector = CheckpointSelector(self.context, "v6", schedule.development_case_count)
        data_paths = self.ensure_imitation_data()
        for width in widths:
            settings = ImitationSettings(width, schedule.frame, schedule.stage_steps)
            parent_path = None
            for stage in range(1, stage_count + 1):
                path = self.get_checkpoint_path(f"w{width}-{stage * settings.steps}")
                self.ensure_checkpoints(data_paths, settings, {settings.steps: path}, parent_path)
                selector.evaluate_checkpoint(path)
                parent_path = path
        return selector

    def is_current(
        self, path: Path, read_settings: Callable[[Path], Record], requested: Record
    ) -> bool:
        """Return whether `path` exists with the `requested` settings.

        Other settings raise `InputError`, unless `overwrite` is true.
        """
        if not path.exists():
            return False
        stored = read_settings(path)
        if not self.overwrite:
            check_stored_settings(path, stored, requested)
        return all(stored.get(key) == value for key, value in requested.items())

    def _get_imitation_path(self, name: str) -> Path:
        suffix = "" if self.schedule.data_fraction == 1 else f"-{self.schedule.name}"
        return ONLINE / f"imitation-{self.context.world.mesh.slug}{suffix}-{name}.npz"
