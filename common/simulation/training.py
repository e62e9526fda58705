"""The protocol of a PPO or SAC run: train, validate, select, reload, export and test."""

import csv
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from itertools import islice
from pathlib import Path
from time import process_time
from typing import Any, TextIO, TypedDict

import numpy as np
from threadpoolctl import threadpool_limits
from tqdm import tqdm

from ..checkpoints import write_checkpoint
from ..errors import InputError
from ..paths import reserve_outputs
from ..simd import HAS_AMX, HAS_BFLOAT16
from ..storage import Record, compute_file_sha256, compute_sha256, read_arrays
from ..training_state import TrainingStateFile
from .actor import Actor, load_actor
from .algorithms import CompiledAlgorithm, CompiledPPO, CompiledSAC
from .envs import check_spaces, make_actor_env, make_env
from .evaluation import (
    ValidationScore,
    format_return,
    iterate_steps,
    make_constant_factory,
    run_episodes,
    select_step,
    summarize_episodes,
)
from .presets import (
    FULL_PROTOCOL,
    QUICK_PROTOCOL,
    Preset,
    Protocol,
    apply_overrides,
    find_unsupported_setting,
    make_quick_preset,
    scale_protocol,
)
from .results import (
    BUNDLED_STORE,
    LOCAL_STORE,
    QUICK_STORE,
    Result,
    ResultStore,
    compute_actor_hashes,
    format_result_name,
    load_finished_result,
    report_result,
    select_actor,
)
from .sb3_models import (
    CHECKPOINT_FORMAT,
    LOSS_NAMES,
    SB3Algorithm,
    VecEnvAdapter,
    build_sb3_model,
    export_actor,
    load_sb3_model,
)
from .vector_envs import make_vector_env

PREFIX_STEPS = 8
MIN_AMX_PRODUCT_SIZE = 2**23  # multiply-adds; smaller products gain little from bfloat16
LOG_ROWS_PER_VALIDATION = 32  # at most; a row covers whole iterations


class Trainer:
    """A preset's SB3 model, its environments and the algorithm that trains it."""

    def __init__(self, preset: Preset, seed: int, bfloat16: bool) -> None:
        self.envs = make_vector_env(preset, seed)
        self.model = build_sb3_model(preset, seed, VecEnvAdapter(self.envs))
        self.algorithm: CompiledAlgorithm | SB3Algorithm
        if find_unsupported_setting(preset):
            self.algorithm = SB3Algorithm(self.model, preset)
        else:
            algorithm_class = CompiledSAC if preset.algorithm == "SAC" else CompiledPPO
            self.algorithm = algorithm_class(self.model, self.envs, seed, bfloat16)

    @property
    def step(self) -> int:
        """The number of interactions so far."""
        return self.model.num_timesteps

    def train_until(self, step: int) -> list[float] | None:
        """Run iterations until `step` interactions. Return their mean losses, if any updated."""
        losses = []
        while self.step < step:
            if iteration_losses := self.algorithm.run_iteration():
                losses.append(iteration_losses)
        return np.mean(losses, axis=0).tolist() if losses else None

    def get_state(self) -> Record:
        return {
            "steps": self.step,
            "algorithm": self.algorithm.get_state(),
            "environments": self.envs.get_state(),
        }

    def set_state(self, state: Mapping[str, Any]) -> None:
        self.model.num_timesteps = state["steps"]
        self.envs.set_state(state["environments"])
        self.algorithm.set_state(state["algorithm"])


class TrainingHistory(TypedDict):
    validation: list[ValidationScore]
    training_cpu_s: float


class TrainingLog:
    """Writes a CSV file during training. Rows after `resume_step` are dropped when it opens."""

    def __init__(self, file: TextIO, algorithm: str, resume_step: int) -> None:
        file.seek(0)
        rows = [row for row in csv.reader(file) if row and row[0].isdecimal()]
        file.truncate(0)
        self.file = file
        self.writer = csv.writer(file)
        self.loss_names = LOSS_NAMES[algorithm]
        columns = ["step", "episodes", "mean_return", "mean_length", *self.loss_names]
        self.writer.writerow([*columns, "validation_return"])
        # An interrupted write can leave a row with only the first digits of its step.
        self.writer.writerows(
            row for row in rows if len(row) > len(columns) and int(row[0]) <= resume_step
        )

    def write_row(
        self,
        step: int,
        episodes: list[tuple[float, int]],
        losses: list[float] | None,
        validation_return: float | None,
    ) -> None:
        """`episodes` are the (return, length) of those that ended since the previous row."""
        means = np.mean(episodes, axis=0) if episodes else [None, None]
        no_losses = [None] * len(self.loss_names)
        values = [*means, *(losses or no_losses), validation_return]
        cells = ["" if value is None else f"{value:.7g}" for value in values]
        self.writer.writerow([step, len(episodes), *cells])
        self.file.flush()


def load_training_state(state_file: TrainingStateFile) -> Record | None:
    """Return the saved state. Release 0.1 wrote it as an NPZ file, which this converts."""
    path = state_file.path
    if not (zipfile.is_zipfile(path) and zipfile.Path(path, "record.npy").exists()):
        return state_file.load()
    state, arrays = read_arrays(path, "simulation state")
    env_count = len(state["environments"]["generators"])
    # It has no action histories, so HalfCheetah starts new episodes from the stored generators.
    total_steps = state["steps"] // env_count
    env_defaults = {
        "steps_taken": total_steps,
        "returns": [0.0] * env_count,
        "start_steps": [total_steps] * env_count,
        "actions": [[]] * env_count,
    }
    return {
        "steps": state["steps"],
        "algorithm": {"generator": state["generator"], "arrays": list(arrays.values())},
        "environments": env_defaults | state["environments"],
        "history": state["notes"],
    }


@dataclass(frozen=True)
class TrainingRun:
    preset: Preset
    seed: int
    protocol: Protocol
    store: ResultStore
    bfloat16: bool
    overrides: Record = field(default_factory=dict)  # only recorded; `preset` includes them

    @property
    def name(self) -> str:
        return format_result_name(self.preset.env, self.preset.method, self.seed)

    @property
    def run_settings(self) -> Record:
        """Everything that determines the result. Its hash is in the checkpoint's file name."""
        return {
            "env": self.preset.env,
            "method": self.preset.method,
            "seed": self.seed,
            "preset": asdict(self.preset),
            "protocol": asdict(self.protocol),
            "bfloat16": self.bfloat16,
        }

    @property
    def checkpoint_path(self) -> Path:
        digest = compute_sha256(self.run_settings)[:8]
        return self.store.output_directory / "checkpoints" / f"{self.name}.{digest}.pt"

    @property
    def log_path(self) -> Path:
        return self.store.output_directory / "logs" / f"{self.name}.csv"

    def run_protocol(self) -> Result:
        """Train, or resume training, and then write the actor and the record."""
        checkpoint_path = self.checkpoint_path
        actor_path = self.store.actor_directory / f"{self.name}.npz"
        state_file = TrainingStateFile(checkpoint_path.with_stem(self.name), self.run_settings)
        paths = self.store.get_record_path(self.name), actor_path, checkpoint_path, self.log_path
        # The products are too small for more than one thread.
        with reserve_outputs(*paths, overwrite=True), threadpool_limits(1):
            history = self._train_model(state_file)
            model = load_sb3_model(self.preset, checkpoint_path)
            export_actor(model, self.preset, compute_file_sha256(checkpoint_path)).save(actor_path)
            record = {
                **self.run_settings,
                **history,
                "overrides": self.overrides,
                "backend": "sb3" if find_unsupported_setting(self.preset) else "compiled",
                "selected_step": select_step(history["validation"]),
                "checkpoint": checkpoint_path.name,
                "actor_sha256": compute_actor_hashes(actor_path),
                **self._test_actor(load_actor(actor_path)),
            }
            result = self.store.save_result(record)
            state_file.delete()
        return result

    def _train_model(self, state_file: TrainingStateFile) -> TrainingHistory:
        trainer = Trainer(self.preset, self.seed, self.bfloat16)
        history: TrainingHistory = {"validation": [], "training_cpu_s": 0.0}
        if state := load_training_state(state_file):
            trainer.set_state(state)
            history = state["history"]
        budget = self.preset.settings["steps"]
        with (
            make_env(self.preset.env, self.preset.encoder) as validation_env,
            self.log_path.open("a+", encoding="utf-8", newline="") as log_file,
            tqdm(None, self.name, budget, initial=trainer.step, leave=False, disable=None) as bar,
        ):
            log = TrainingLog(log_file, self.preset.algorithm, trainer.step)
            for target_step, validation_step in self._iterate_target_steps(trainer):
                start_time = process_time()
                losses = trainer.train_until(target_step)
                history["training_cpu_s"] += process_time() - start_time
                if losses and not np.isfinite(losses).all():
                    raise InputError(
                        f"{self.name} diverged at step {trainer.step:,}; lower learning_rate, "
                        "and check that the observations and rewards are finite"
                    )
                score = None
                if trainer.step >= validation_step:
                    score = self._validate_model(trainer, validation_env, history["validation"])
                    bar.set_postfix(validation=format_return(score))
                log.write_row(trainer.step, trainer.envs.completed_episodes, losses, score)
                trainer.envs.completed_episodes.clear()
                if score is not None:
                    state_file.save(trainer.get_state() | {"history": history})
                bar.update(min(trainer.step, budget) - bar.n)
        return history

    def _iterate_target_steps(self, trainer: Trainer) -> Iterator[tuple[int, int]]:
        """Yield the steps of the next log row and the next validation, until the budget ends."""
        budget = self.preset.settings["steps"]
        interval = self.protocol.validate_every
        log_interval = max(1, interval // LOG_ROWS_PER_VALIDATION)
        while trainer.step < budget:
            validation_step = min(budget, (trainer.step // interval + 1) * interval)
            yield min(validation_step, trainer.step + log_interval), validation_step

    def _validate_model(self, trainer: Trainer, env: Any, scores: list[ValidationScore]) -> float:
        """Append the mean validation return to `scores`, and checkpoint if it is the best."""
        make_policy = make_constant_factory(export_actor(trainer.model, self.preset).predict)
        episodes = run_episodes(env, make_policy, self.protocol.validation_seeds)
        score = float(np.mean(episodes["returns"]))
        if not np.isfinite(score):
            raise InputError(f"{self.name}: the validation return is {score}; check the rewards")
        scores.append({"step": trainer.step, "mean_return": score})
        if select_step(scores) == trainer.step:
            # Cloned, because torch.save would store the whole flat array behind each view.
            tensors = {
                key: value.clone() for key, value in trainer.model.policy.state_dict().items()
            }
            write_checkpoint(self.checkpoint_path, CHECKPOINT_FORMAT, {"policy": tensors})
        return score

    def _test_actor(self, actor: Actor) -> Record:
        make_policy = make_constant_factory(actor.predict)
        with make_actor_env(actor) as env:
            test = run_episodes(env, make_policy, self.protocol.test_seeds)
            steps = list(islice(iterate_steps(env, make_policy, test["seeds"][0]), PREFIX_STEPS))
        observations = np.array([step.observation for step in steps], np.float32)
        prefix = {
            # Through text, for the shortest decimals that round to the same float32 values.
            "observations": observations.astype(str).astype(float).tolist(),
            "actions": [step.action.tolist() for step in steps],
        }
        return {"test": test, "summary": summarize_episodes(test), "prefix": prefix}


def train_presets(
    presets: Sequence[Preset],
    seeds: Sequence[int],
    *,
    overrides: Record | None = None,
    is_custom: bool = False,
    quick: bool = False,
    float32: bool = False,
    overwrite: bool = False,
    publish: bool = False,
) -> list[Result]:
    """Run the protocol for each preset and seed, and print the results. Finished runs are kept.

    `overrides` replace settings. With them or `is_custom`, the validation interval is scaled to
    the budget, and the precision suits the network's size. The other options are the flags of
    `config.add_training_flags`.
    """
    runs = []
    for base_preset in presets:
        preset = apply_overrides(base_preset, overrides or {})
        changed_settings = {
            key: value
            for key, value in preset.settings.items()
            if base_preset.settings.get(key) != value
        }
        check_spaces(preset)
        settings = preset.settings
        protocol = FULL_PROTOCOL
        bfloat16 = HAS_BFLOAT16 and not float32 and not find_unsupported_setting(preset)
        if is_custom or changed_settings:
            protocol = scale_protocol(settings["steps"])
            if HAS_AMX and settings["batch_size"] * settings["width"] ** 2 < MIN_AMX_PRODUCT_SIZE:
                bfloat16 = False
        if quick:
            preset = make_quick_preset(preset)
            protocol = QUICK_PROTOCOL
        store = QUICK_STORE if quick else LOCAL_STORE
        runs += [
            TrainingRun(preset, seed, protocol, store, bfloat16, changed_settings) for seed in seeds
        ]

    # Every conflict with a stored result is reported before any training starts.
    finished_results = [
        load_finished_result(run.store, run.run_settings, overwrite or quick) for run in runs
    ]
    results = []
    for run, finished_result in zip(runs, finished_results, strict=True):
        if not finished_result:
            reason = find_unsupported_setting(run.preset)
            backend = f"SB3's own loop, because {reason}" if reason else "the compiled loop"
            print(f"training {run.name} with {backend}; log: {run.log_path}", flush=True)
        result = finished_result or run.run_protocol()
        report_result(result, is_new=not finished_result, publish=publish)
        if not quick and BUNDLED_STORE.get_record_path(run.name).exists():
            selection = select_actor(run.name)
            print(f"the actor {run.name} is {selection[0].actor_path} ({selection[1]})")
        results.append(result)
    return results
