"""Train a learned route planner on scenes from prepare_routes.py.

    python scripts/train_routes.py --model seg --device cuda

Writes outputs/routes/checkpoints/MODEL-SEED-TAG.pt. The weights become the default if they score
at least as well on the validation scenes as the current ones. An interrupted run resumes with the
same command. The defaults need a GPU: on one core, an update with --batch 8 takes five seconds.
"""

import argparse
import sys
import time
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TypedDict

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from common import cli, paths
from common.cache import compute_source_digest
from common.devices import create_autocast_context, has_triton, require_device
from common.errors import InputError
from common.muon import compute_update_directions
from common.provenance import collect_provenance
from common.routing import config
from common.routing.evaluation import RegretSummary, score_planner, select_weights
from common.routing.losses import LOSS_FUNCTIONS, LOSS_STAGES
from common.routing.networks import NETWORKS
from common.routing.planners import CHECKPOINT_DIRECTORY, LearnedPlanner, load_weights
from common.routing.scenes import SceneSet, get_scene_path, load_scenes
from common.routing.training_data import BLOCK_UPDATES, generate_batches
from common.storage import Record
from common.training_state import TrainingStateFile
from common.weights import Weights, report_weights

import torch
from tqdm import tqdm

WARMUP_FRACTION = 0.02  # of the updates
DECAY_FRACTION = 0.75  # of the updates; the learning rate ends at zero
VALIDATION_PROGRESS = (0.5, 0.9, 1.0)
MUON_MOMENTUM = 0.95
MUON_WEIGHT_DECAY = 0.1
INITIAL_LOSS_SCALE = 256.0
MAX_LOSS_SCALE = 2.0**16
MIN_LOSS_SCALE = 2.0**-16  # only a long series of non-finite gradients reaches it
UPDATES_BEFORE_CAPTURE = 3  # of the CUDA graph
SAVE_INTERVAL_S = 120
# Seg is validated by its raw logit: as a hybrid, the widest corridor would have the least regret.
VALIDATION_PLANNERS = {"seg": "seg-raw", "reg": "reg"}


@dataclass(frozen=True)
class TrainingSettings:
    model: str
    steps: int = 8_000  # updates
    batch: int = 64  # scenes per update
    lr: float = 2e-3  # the peak learning rate
    seed: int = 2026


class ValidationResult(RegretSummary):
    update: int


class TrainingProgress(TypedDict):
    completed_updates: int
    seconds: float
    history: list[ValidationResult]
    best_update: int
    best_tensors: dict[str, torch.Tensor]


class MuonAdamW:
    """Muon for matrices and convolution kernels, and AdamW for the other parameters.

    Matrices of one shape are stacked, because one at a time they would leave a GPU idle.
    `learning_rate` is a tensor, so that a captured CUDA graph follows its changes.
    """

    def __init__(self, parameters: Iterable[torch.Tensor], learning_rate: torch.Tensor) -> None:
        self.learning_rate = learning_rate
        self.matrices_by_shape: dict[tuple[int, int], list[torch.Tensor]] = defaultdict(list)
        other_parameters = []
        for parameter in parameters:
            if parameter.ndim > 1 and min(parameter.shape[:2]) >= 8:
                self.matrices_by_shape[len(parameter), parameter[0].numel()].append(parameter)
            else:
                other_parameters.append(parameter)
        self.momentum_buffers = [
            learning_rate.new_zeros(len(matrices), *shape)
            for shape, matrices in self.matrices_by_shape.items()
        ]
        self.adamw = torch.optim.AdamW(
            other_parameters,
            learning_rate,
            betas=(0.9, 0.99),
            weight_decay=0.01,
            fused=True,
            capturable=learning_rate.is_cuda,
        )

    @torch.no_grad()
    def step(self) -> None:
        self.adamw.step()
        groups = zip(self.matrices_by_shape.items(), self.momentum_buffers, strict=True)
        for (shape, matrices), momentum_buffer in groups:
            gradients = torch.stack([matrix.grad.reshape(shape) for matrix in matrices])  # type: ignore[union-attr]
            scale = 0.2 * max(shape) ** 0.5  # matches AdamW's update RMS, so one rate suits both
            directions = compute_update_directions(gradients, momentum_buffer, MUON_MOMENTUM)
            updates = (directions * (scale * self.learning_rate)).contiguous()
            torch._foreach_mul_(matrices, 1 - MUON_WEIGHT_DECAY * self.learning_rate)
            pairs = zip(updates, matrices, strict=True)
            torch._foreach_sub_(matrices, [update.view(matrix.shape) for update, matrix in pairs])

    def state_dict(self) -> Record:
        return {"momentum_buffers": self.momentum_buffers, "adamw": self.adamw.state_dict()}

    def load_state_dict(self, state: Record) -> None:
        device = self.learning_rate.device
        self.momentum_buffers = [buffer.to(device) for buffer in state["momentum_buffers"]]
        self.adamw.load_state_dict(state["adamw"])
        self.adamw.param_groups[0]["lr"] = self.learning_rate


class Trainer:
    """Runs updates. On a GPU, a whole update is compiled and then replayed as one CUDA graph."""

    def __init__(self, settings: TrainingSettings, device: str, parent: Weights | None) -> None:
        torch.manual_seed(settings.seed)
        self.settings = settings
        self.device = device
        self.network = NETWORKS[settings.model]()
        self.network.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.stages = LOSS_STAGES[settings.model]
        if parent:
            self.network.load_state_dict(parent.to_state_dict())
            self.stages = self.stages[-1:]
        names = (name for stage in self.stages for name in stage.coefficients)
        self.term_names = list(dict.fromkeys(names))
        # The learning rate, then each term's coefficient: a CUDA graph reads only fixed buffers.
        self.hyperparameters = torch.zeros(1 + len(self.term_names), device=device)
        self.optimizer = MuonAdamW(self.network.parameters(), self.hyperparameters[0])
        self.loss_scale = torch.tensor(INITIAL_LOSS_SCALE, device=device)
        self.mean_terms = torch.zeros(len(self.term_names), device=device)
        self.graph: torch.cuda.CUDAGraph | None = None
        self.eager_update_count = 0
        self.compute_terms = self._compute_terms
        if device == "cuda":
            torch.backends.cudnn.benchmark = True
            if has_triton():
                self.compute_terms = torch.compile(self._compute_terms)

    def train_batch(self, batch: torch.Tensor, update_index: int) -> None:
        progress = (update_index + 0.5) / self.settings.steps
        stage = next(stage for stage in self.stages if progress <= stage.end_progress)
        rate_factor = min(progress / WARMUP_FRACTION, 1, (1 - progress) / DECAY_FRACTION)
        coefficients = [stage.coefficients.get(name, 0) for name in self.term_names]
        values = [self.settings.lr * rate_factor, *coefficients]
        self.hyperparameters.copy_(torch.tensor(values, pin_memory=batch.is_cuda), True)

        if self.device == "cpu" or self.eager_update_count < UPDATES_BEFORE_CAPTURE:
            self.eager_update_count += 1
            self._update_parameters(batch.contiguous())
            return
        if not self.graph:
            self.graph = torch.cuda.CUDAGraph()
            self.graph_batch = batch.new_empty(batch.shape)
            with torch.cuda.graph(self.graph):
                self._update_parameters(self.graph_batch)
        self.graph_batch.copy_(batch)
        self.graph.replay()

    def _compute_terms(self, batch: torch.Tensor) -> torch.Tensor:
        # bfloat16 is too coarse for Reg's differences between cells; float16 is slow on a CPU.
        if self.device == "cuda":
            autocast = torch.autocast("cuda", torch.float16, cache_enabled=False)
        else:
            autocast = create_autocast_context("cpu", enabled=self.settings.model == "seg")
        with autocast:
            outputs = self.network.compute_outputs(batch[:, :3])
        terms = LOSS_FUNCTIONS[self.settings.model](outputs, batch)
        return torch.stack([terms[name] for name in self.term_names])

    def _update_parameters(self, batch: torch.Tensor) -> None:
        self.network.zero_grad()
        terms = self.compute_terms(batch)
        ((terms * self.hyperparameters[1:]).sum() * self.loss_scale).backward()
        # The gradient is normalized to length 1. One that overflowed becomes zero and halves the
        # loss scale. This replaces GradScaler, which cannot run inside a CUDA graph.
        gradients = [parameter.grad for parameter in self.network.parameters()]
        norm = torch.nn.utils.get_total_norm(gradients)  # type: ignore[arg-type]
        torch._foreach_div_(gradients, norm.clamp(min=1e-12))  # type: ignore[arg-type]
        for gradient in gradients:
            gradient.nan_to_num_(0, 0, 0)  # type: ignore[union-attr]
        self.loss_scale.mul_(torch.where(norm.isfinite(), 1.002, 0.5)).clamp_(max=MAX_LOSS_SCALE)
        self.optimizer.step()
        self.mean_terms.lerp_(torch.where(terms.isfinite(), terms.detach(), self.mean_terms), 0.02)

    def state_dict(self) -> Record:
        return {
            "network": self.network.state_dict(),
            "optimizer": self.optimizer.state_dict(),
            "loss_scale": self.loss_scale,
            "mean_terms": self.mean_terms,
        }

    def load_state_dict(self, state: Record) -> None:
        self.network.load_state_dict(state["network"])
        self.optimizer.load_state_dict(state["optimizer"])
        self.loss_scale.copy_(state["loss_scale"])
        self.mean_terms.copy_(state["mean_terms"])


def train_network(
    settings: TrainingSettings,
    scenes: SceneSet,
    validation_scenes: SceneSet,
    output_path: Path,
    device: str,
    parent: Weights | None = None,
) -> Weights:
    """Train, and write the weights with the least validation p90 regret to `output_path`.

    A `parent` is fine-tuned with the last stage's loss.
    """
    record: Record = {
        "model": settings.model,
        "settings": asdict(settings),
        "device": device,
        "train": scenes.fingerprint,
        "validation": validation_scenes.fingerprint,
    }
    data_seed = settings.seed
    if parent:
        lineage = {key: parent.record.get(key) for key in ("settings", "train", "parent")}
        record["parent"] = {"digest": parent.digest} | lineage
        data_seed += int(parent.digest[:8], 16)  # so that it does not repeat the parent's batches

    trainer = Trainer(settings, device, parent)
    progress = TrainingProgress(
        completed_updates=0, seconds=0, history=[], best_update=0, best_tensors={}
    )
    code_digest = compute_source_digest(Path(__file__), Path(config.__file__).parent)
    state_file = TrainingStateFile(output_path, record | {"code": code_digest})
    if state := state_file.load():
        trainer.load_state_dict(state["trainer"])
        progress = state["progress"]

    validation_updates = {max(1, round(value * settings.steps)) for value in VALIDATION_PROGRESS}
    first_update = progress["completed_updates"]
    batches = generate_batches(
        scenes, settings.model, settings.batch, data_seed, first_update, device
    )
    updates = range(first_update + 1, settings.steps + 1)
    progress_bar = tqdm(updates, settings.model, settings.steps, initial=first_update)
    last_save_time = time.monotonic()
    for update, batch in zip(progress_bar, batches, strict=False):
        trainer.train_batch(batch, update - 1)

        if update in validation_updates:
            weights = Weights.from_module(trainer.network, record)
            planner = LearnedPlanner(VALIDATION_PLANNERS[settings.model], weights, device)
            try:
                score = score_planner(planner, validation_scenes)
            except InputError:  # the field is not finite
                progress_bar.write(f"training diverged by update {update:,}")
                break
            if all(score["p90"] <= earlier["p90"] for earlier in progress["history"]):
                progress["best_update"] = update
                progress["best_tensors"] = weights.to_state_dict()
            progress["history"].append({"update": update, **score})
            progress_bar.write(
                f"update {update:,}: median regret {score['median']:.2%}, p90 {score['p90']:.2%}"
            )

        if update % BLOCK_UPDATES == 0:  # reading a tensor waits for the GPU, so it is done rarely
            if trainer.loss_scale < MIN_LOSS_SCALE:
                progress_bar.write(f"training diverged by update {update:,}")
                break
            mean_terms = zip(trainer.term_names, trainer.mean_terms.tolist(), strict=True)
            progress_bar.set_postfix(dict(mean_terms), refresh=False)
            if (elapsed_s := time.monotonic() - last_save_time) > SAVE_INTERVAL_S:
                progress["completed_updates"] = update
                progress["seconds"] += elapsed_s
                state_file.save({"trainer": trainer.state_dict(), "progress": progress})
                last_save_time = time.monotonic()

    if not progress["history"]:
        state_file.delete()
        raise InputError(f"the loss is not finite with --lr {settings.lr:g}; use a lower --lr")
    record["history"] = progress["history"]
    record["selected_update"] = progress["best_update"]
    record["seconds"] = progress["seconds"] + time.monotonic() - last_save_time
    tensors = {name: tensor.numpy() for name, tensor in progress["best_tensors"].items()}
    weights = Weights(record | collect_provenance(), tensors, output_path)
    weights.save(output_path)
    state_file.delete()
    return weights


def parse_arguments() -> argparse.Namespace:
    parser = cli.ArgumentParser(__doc__)
    config.add_model_flag(parser)
    config.add_scenes_flag(parser)
    for name, parse_value, description in (
        ("steps", cli.make_int_parser(1), "updates"),
        ("batch", cli.make_int_parser(1, 512), "scenes per update"),
        ("lr", cli.make_float_parser(0, 1), "the peak learning rate"),
        ("seed", cli.make_int_parser(0), "the original study also used 1234 and 3407"),
    ):
        default = getattr(TrainingSettings, name)
        help_text = f"{description} (default: {default})"
        parser.add_argument(f"--{name}", type=parse_value, default=default, help=help_text)
    parser.add_argument("--resume", type=Path, metavar="FILE", help="weights to fine-tune")
    cli.add_device_flag(parser)
    parser.add_tag_flags()
    return parser.parse_args()


def main() -> None:
    args = parse_arguments()
    settings = TrainingSettings(args.model, args.steps, args.batch, args.lr, args.seed)
    output_path = CHECKPOINT_DIRECTORY / f"{args.model}-{args.seed}-{args.tag}.pt"
    with paths.reserve_outputs(output_path, overwrite=args.overwrite):
        require_device(args.device)
        scenes = load_scenes(get_scene_path(args.scenes, "train", config.GRID_SIZE))
        validation_path = get_scene_path(args.scenes, "validation", config.GRID_SIZE)
        validation_scenes = load_scenes(validation_path, config.MAX_VALIDATION_SCENES)
        parent = None
        if args.resume:
            parent = load_weights(args.model, args.resume)
            report_weights(parent)
        weights = train_network(
            settings, scenes, validation_scenes, output_path, args.device, parent
        )
    print(f"kept update {weights.record['selected_update']:,}; next, run calibrate_routes.py")
    cli.report_files(output_path)
    select_weights(weights, validation_scenes, args.device)


if __name__ == "__main__":
    cli.run_main(main)
