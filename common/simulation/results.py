"""Stored results: their schema, their directories, and the checks that they are consistent."""

import hashlib
import re
import shutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NotRequired, TypedDict, cast

import gymnasium as gym
import numpy as np
from tqdm import tqdm

from ..cli import report_files
from ..errors import InputError
from ..paths import ASSETS, SIMULATIONS
from ..provenance import collect_provenance
from ..storage import (
    Record,
    compute_file_sha256,
    compute_sha256,
    read_json,
    write_atomically,
    write_json,
)
from ..training_state import check_stored_settings
from .actor import load_actor
from .envs import PACKAGES, make_env
from .evaluation import (
    BASELINES,
    Episodes,
    PolicyFactory,
    Summary,
    ValidationScore,
    describe_episodes,
    format_return,
    make_constant_factory,
    select_step,
    summarize_episodes,
)
from .presets import FIRST_TEST_SEED, HALF_CHEETAH, matches_filters

RECORD_FORMAT = "simulation record"
ACTION_TOLERANCE = 1e-4  # for float32 sums in another order; discrete actions must be equal


class EpisodePrefix(TypedDict):
    observations: list[list[float]]
    actions: list[Any]


class SimulationRecord(TypedDict):
    """One training run or baseline. A stored record also has `collect_provenance`'s keys."""

    env: str
    method: str
    seed: int | None  # None for a baseline
    test: Episodes
    summary: Summary
    # Training runs
    protocol: NotRequired[dict[str, int]]  # the fields of `Protocol`
    validation: NotRequired[list[ValidationScore]]
    selected_step: NotRequired[int]
    # PPO and SAC
    preset: NotRequired[Record]  # the fields of `Preset`
    overrides: NotRequired[Record]  # from --set
    bfloat16: NotRequired[bool]
    backend: NotRequired[str]  # "compiled" (if absent) or "sb3"
    training_cpu_s: NotRequired[float]
    checkpoint: NotRequired[str]
    actor_sha256: NotRequired[list[str]]  # of the NPZ and JSON files
    prefix: NotRequired[EpisodePrefix]  # the start of the first test episode
    # Tabular methods
    schedule: NotRequired[dict[str, float]]
    steps: NotRequired[int]
    tie_break: NotRequired[str]  # "first" (if absent) or "last"
    actions: NotRequired[list[int]]  # the greedy action in each state
    best_expected_return: NotRequired[float]


@dataclass(frozen=True)
class ResultStore:
    name: str
    record_directory: Path
    actor_directory: Path
    output_directory: Path  # for checkpoints, logs, reports and GIFs

    def get_record_path(self, name: str) -> Path:
        return self.record_directory / f"{name}.json"

    def load_result(self, name: str) -> Result:
        path = self.get_record_path(name)
        record = read_json(path, RECORD_FORMAT)
        for key in ("env", "method", "seed", "test", "summary"):
            if key not in record:
                raise InputError(f"{path} has no key {key!r}; restore or delete it")
        return Result(name, self, cast(SimulationRecord, record))

    def load_all(self) -> list[Result]:
        return [
            self.load_result(path.stem) for path in sorted(self.record_directory.glob("*.json"))
        ]

    def save_result(self, record: Mapping[str, Any]) -> Result:
        """Write `record`, a `SimulationRecord`, with the provenance of this process."""
        name = format_result_name(record["env"], record["method"], record["seed"])
        contents = {**record, **collect_provenance(PACKAGES)}
        write_json(self.get_record_path(name), RECORD_FORMAT, contents, indent=None)
        return self.load_result(name)


def make_store(name: str, directory: Path) -> ResultStore:
    return ResultStore(name, directory / "records", directory / "actors", directory)


LOCAL_STORE = make_store("local", SIMULATIONS)
QUICK_STORE = make_store("quick", SIMULATIONS / "quick")
BUNDLED_STORE = ResultStore(
    "bundled", ASSETS / "evidence" / "simulations", ASSETS / "actors", SIMULATIONS
)
SOURCES = {"all": [BUNDLED_STORE, LOCAL_STORE], "bundled": [BUNDLED_STORE], "quick": [QUICK_STORE]}


@dataclass(frozen=True)
class Result:
    name: str  # the stem of its files
    store: ResultStore
    record: SimulationRecord
    # Settings that differ from those of other results of the same method; see `merge_results`.
    changed_settings: Record = field(default_factory=dict)

    @property
    def method(self) -> str:
        """The name under which runs are averaged. Runs with other settings have another one."""
        suffix = f"_{compute_sha256(self.changed_settings)[:6]}" if self.changed_settings else ""
        return self.record["method"] + suffix

    @property
    def unique_name(self) -> str:
        return format_result_name(self.record["env"], self.method, self.record["seed"])

    @property
    def record_path(self) -> Path:
        return self.store.get_record_path(self.name)

    @property
    def actor_path(self) -> Path:
        return self.store.actor_directory / f"{self.name}.npz"

    @property
    def has_actor(self) -> bool:
        return self.record["method"].startswith(("PPO_", "SAC_"))

    @property
    def paths(self) -> list[Path]:
        if not self.has_actor:
            return [self.record_path]
        return [self.actor_path, self.actor_path.with_suffix(".json"), self.record_path]

    @property
    def encoder(self) -> str:
        return self.record.get("preset", {}).get("encoder", "identity")

    @property
    def validation_return(self) -> float:
        return max(score["mean_return"] for score in self.record["validation"])

    def make_env(self, render: bool = False) -> gym.Env:
        return make_env(self.record["env"], self.encoder, render)

    def publish_files(self) -> list[Path]:
        """Copy this result to assets/, and return the paths written."""
        targets = replace(self, store=BUNDLED_STORE).paths
        for source, target in zip(self.paths, targets, strict=True):
            with write_atomically(target) as temporary_path:
                shutil.copyfile(source, temporary_path)
        return targets


def format_result_name(env_id: str, method: str, seed: int | None) -> str:
    """Return a file stem. Gymnasium IDs may contain ':' and '/', which file names may not."""
    name = f"{re.sub(r'[^\w-]', '-', env_id)}_{method}"
    return name if seed is None else f"{name}_{seed}"


def get_run_settings(record: Mapping[str, Any]) -> Record:
    """Return everything that must be equal among the runs that one table row averages."""
    if record["seed"] is None:
        return dict(record.get("schedule", {}))
    settings: Record = {**record.get("protocol", {}), **record.get("schedule", {})}
    if "preset" in record:
        preset = record["preset"]
        settings |= {key: preset[key] for key in ("encoder", "shaping", "curriculum")}
        return settings | preset["settings"]
    steps = record.get("steps") or record["validation"][-1]["step"]
    return settings | {"steps": steps, "tie_break": record.get("tie_break", "first")}


def merge_results(stores: Sequence[ResultStore]) -> list[Result]:
    """Load `stores`. A later result replaces an earlier one with the same name and settings.

    A result whose settings differ from those of the first result of its method gets
    `changed_settings`, and with that a method name of its own.
    """
    reference_settings: dict[tuple[str, str], Record] = {}
    results = {}
    for store in stores:
        for result in store.load_all():
            record = result.record
            settings = get_run_settings(record)
            reference = reference_settings.setdefault((record["env"], record["method"]), settings)
            changed_settings = {
                key: settings.get(key)
                for key in reference | settings
                if settings.get(key) != reference.get(key)
            }
            result = replace(result, changed_settings=changed_settings)
            results[result.unique_name] = result
    return [results[name] for name in sorted(results)]


def load_results(source: str = "all", name_filters: Sequence[str] = ()) -> list[Result]:
    """Return the results of `source`, a key of `SOURCES`, whose name contains every filter."""
    results = [
        result
        for result in merge_results(SOURCES[source])
        if matches_filters(result.name, name_filters)
        or matches_filters(result.unique_name, name_filters)
    ]
    if not results:
        directory = SOURCES[source][-1].record_directory
        raise InputError(f"no result in {directory} matches; check --case, or train first")
    return results


def select_actor(name: str) -> tuple[Result, str]:
    """Return the run that the actor `name` refers to, and the reason for selecting it.

    A local run is selected unless the bundled one has a higher validation return.
    """
    local, bundled = (
        store.load_result(name) if (store.actor_directory / f"{name}.npz").is_file() else None
        for store in (LOCAL_STORE, BUNDLED_STORE)
    )
    if not (local and bundled):
        if result := local or bundled:
            return result, result.store.name
        raise InputError(
            f"no actor is named {name} in {LOCAL_STORE.actor_directory} or "
            f"{BUNDLED_STORE.actor_directory}; pass one of their names, or an NPZ file"
        )
    selected, other = sorted((local, bundled), key=lambda result: -result.validation_return)
    return selected, (
        f"{selected.store.name}; validation return {format_return(selected.validation_return)}, "
        f"against {format_return(other.validation_return)} for the {other.store.name} run"
    )


def load_finished_result(
    store: ResultStore, run_settings: Record, overwrite: bool
) -> Result | None:
    """Return the stored result that has `run_settings`, or None if the run must be trained.

    Without `overwrite`, raise `InputError` if training would replace another result.
    """
    name = format_result_name(run_settings["env"], run_settings["method"], run_settings["seed"])
    path = store.get_record_path(name)
    if not path.exists():
        return None
    try:
        result = store.load_result(name)
        stored, requested = (
            get_run_settings(record) | {"bfloat16": record.get("bfloat16")}
            for record in (result.record, run_settings)
        )
        check_stored_settings(path, stored, dict.fromkeys(stored) | requested)
        for actor_path in result.paths[:-1]:
            if not actor_path.exists():
                raise InputError(f"{actor_path} is missing; pass --overwrite to retrain")
    except InputError:
        if overwrite:
            return None
        raise
    return result


def report_result(result: Result, is_new: bool, publish: bool) -> None:
    """Print the test score and the files written. With `publish`, copy them to assets/ first."""
    status = "" if is_new else " (already trained)"
    print(f"{result.name}{status}: {describe_episodes(result.record['test'])}")
    if is_new:
        report_files(*result.paths)
    if publish:
        report_files(*result.publish_files())


def compute_actor_hashes(actor_path: Path) -> list[str]:
    """Hash the NPZ file, and the JSON file's text, which Git or an editor may have re-encoded."""
    text = actor_path.with_suffix(".json").read_text(encoding="utf-8-sig")
    return [compute_file_sha256(actor_path), hashlib.sha256(text.encode()).hexdigest()]


def load_policy_factory(result: Result) -> PolicyFactory:
    record = result.record
    if record["method"] in BASELINES:
        return BASELINES[record["method"]]
    if not result.has_actor:
        return make_constant_factory(record["actions"].__getitem__)
    actor = load_actor(result.actor_path)
    if compute_actor_hashes(result.actor_path) != record["actor_sha256"]:
        raise InputError(
            f"{result.actor_path} does not match the hashes in {result.record_path}; restore both"
        )
    return make_constant_factory(actor.predict)


def check_record(record: SimulationRecord) -> None:
    """Raise `InputError` unless the seeds, summary and selected step follow the protocol."""
    test = record["test"]
    count = record.get("protocol", {}).get("test_resets", len(test["seeds"]))
    if test["seeds"] != list(range(FIRST_TEST_SEED, FIRST_TEST_SEED + count)):
        raise InputError(f"the test seeds are not the protocol's {count} from {FIRST_TEST_SEED}")
    stored_summary = cast(Record, record["summary"])
    for key, value in cast(Record, summarize_episodes(test)).items():
        if not np.allclose(stored_summary[key], value, rtol=1e-9, atol=0):
            raise InputError(f"stored {key}={stored_summary[key]}, but the episodes give {value}")
    if record["seed"] is not None:
        expected_step = select_step(record["validation"], record.get("tie_break", "first"))
        if record["selected_step"] != expected_step:
            raise InputError(
                f"stored selected_step={record['selected_step']}, "
                f"but validation selects {expected_step}"
            )


def is_same_platform(record: Mapping[str, Any]) -> bool:
    """Return whether this process has the CPU model and the packages that produced `record`."""
    current = collect_provenance(PACKAGES)
    return all(
        record[section].get(key) == current[section][key]
        for section, keys in (("hardware", ("system", "cpu")), ("packages", ("numpy", *PACKAGES)))
        for key in keys
    )


def check_replay(record: SimulationRecord, replay: Episodes, env: gym.Env) -> None:
    """Raise `InputError` unless `replay` equals the first test episodes of `record`.

    Continuous control amplifies rounding errors. On another platform, it is therefore checked
    only for what does not depend on the actions.
    """
    keys = list(replay)
    if isinstance(env.action_space, gym.spaces.Box) and not is_same_platform(record):
        keys = ["seeds", "starts"]
        if record["env"] == HALF_CHEETAH:  # it never terminates
            keys += ["lengths", "terminated"]
    for key in keys:
        stored_values = cast(Record, record["test"])[key]
        replayed_values = cast(Record, replay)[key]
        for index, actual in enumerate(replayed_values):
            if actual != stored_values[index]:
                raise InputError(
                    f"replayed {key} differ at seed {replay['seeds'][index]}: "
                    f"expected {stored_values[index]!r}, got {actual!r}"
                )


def run_checks(results: list[Result], check: Callable[[Result], Record], output_path: Path) -> None:
    """Write the verdict of `check` on every result, then raise `InputError` if any failed."""
    verdicts = {}
    failures = []
    for result in tqdm(results, output_path.stem, leave=False, disable=None):
        try:
            verdict = {"passed": True} | check(result)
        except (InputError, OSError, LookupError, TypeError, ValueError) as error:
            is_expected = isinstance(error, InputError | OSError)
            message = str(error) if is_expected else f"corrupt record: {error!r}"
            verdict = {"passed": False, "cause": message}
            failures.append(f"{result.record_path} ({message})")
        verdicts[result.unique_name] = {"source": result.store.name} | verdict
        details = ", ".join(f"{key} {value}" for key, value in verdict.items())
        tqdm.write(f"{result.unique_name} ({result.store.name}): {details}")
    contents = {"results": verdicts} | collect_provenance(PACKAGES)
    write_json(output_path, "simulation checks", contents)
    report_files(output_path)
    if failures:
        raise InputError(f"{len(failures)} of {len(results)} results fail; first: {failures[0]}")
    print(f"all {len(results)} results pass")
