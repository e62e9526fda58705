"""Evaluate a policy on a split of cases, and select among checkpoints on development cases."""

from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..cache import CacheKey, compute_source_digest, load_or_compute_json
from ..errors import InputError
from ..reporting import compute_wilson_interval
from ..storage import Record
from ..weights import Weights, update_selection
from .brain import NoBrain
from .connectome import Connectome, find_cells
from .connectome_parameters import ModelParameters
from .environment import TIME_LIMIT_S, AgentStates, World, compute_xy_norm, is_at_goal
from .navmesh import NavMesh
from .pathfinding import compute_shortest_path_lengths
from .policy import Policy
from .records import EpisodeRecord, RunRecord, Summary
from .renderer import DEFAULT_RENDERER
from .rollout import Episode, run_episodes
from .splits import Split, load_extended_split, load_split
from .versions import (
    ExperimentContext,
    find_weights,
    get_bundled_weights_path,
    get_local_weights_path,
    get_version_spec,
)

MIN_COMPARISON_CASES = 32  # so that a run with few development cases cannot win by chance
MAX_RECORDED_TRACES = 100_000  # cells x cases; at most 480 MB at the time limit


class LoadedPolicy(NamedTuple):
    """A policy with the map that it runs on."""

    world: World
    policy: Policy
    weights: Weights | None


class EvaluationRun(NamedTuple):
    record: RunRecord
    cases: AgentStates  # with the goals that the policy was given
    episodes: list[Episode]
    recorded_cells: np.ndarray | None = None  # the cell index of each column of `Episode.rates`


def load_policy(
    version: str = "v7",
    map: str | Path | NavMesh | None = None,
    connectome: str | Path | Connectome | None = None,
    *,
    checkpoint: str | Path | None = None,
    transfer: bool = False,
    readout: str | None = None,
    control: str | None = None,
    shuffle_seed: int = 1,
    silence: str | Sequence[str] = (),
    parameters: ModelParameters | None = None,
    device: str = "cpu",
    renderer: str = DEFAULT_RENDERER,
) -> LoadedPolicy:
    """Load `version` ("v1" to "v8") with a calibrated brain, ready for `evaluate_policy`.

    `map` defaults to the Dust2 replica, `connectome` to the model circuit, and `checkpoint` to the
    selected weights. `transfer` accepts a checkpoint from another map or brain. `control` is
    "open-depth", "silenced", "no-brain" or "shuffled", and `silence` holds cell selectors.
    `readout="anatomical"` steers by left minus right PFL3 activity, without a motor network.
    """
    context = ExperimentContext.load(map, connectome, device, renderer, parameters)
    version = version.lower()
    weights = context.load_weights(version, checkpoint, transfer)
    policy = context.build_policy(
        version, weights, control, shuffle_seed, _to_list(silence), readout
    )
    return LoadedPolicy(context.world, policy, weights)


def evaluate_policy(
    loaded: LoadedPolicy,
    split: str | Path | Split = "held-out",
    *,
    count: int | None = None,
    offset: int = 0,
    changed_target: bool = False,
    record: str | Sequence[str] = (),
    frame_episode_count: int = 0,
) -> EvaluationRun:
    """Run and score `count` cases of `split` (a standard name or a file), starting at `offset`.

    With `changed_target`, the policy gets the next case's goal, and both goals are scored. `record`
    holds selectors of the cells whose rates each episode stores. The first `frame_episode_count`
    episodes also store their frames.
    """
    world, policy, _ = loaded
    if not isinstance(split, Split):
        split = load_split(world.mesh, split)
    if count is not None or offset:
        split = split.select_range(offset, count)
    cases = split.cases.take(slice(None))
    if changed_target:
        if len(cases) < 2:
            raise InputError("changed-target exchanges goals between cases; run at least 2 cases")
        if policy.record["control"]:
            raise InputError(f"changed-target cannot be combined with {policy.record['control']}")
        cases.goals = cases.goals.take(np.roll(np.arange(len(cases)), -1))
    recorded_cells = _find_recorded_cells(policy, _to_list(record), len(cases))

    episodes = run_episodes(world, policy, cases, TIME_LIMIT_S, frame_episode_count, recorded_cells)
    scores = score_episodes(world.mesh, cases, episodes)
    summary = summarize_episodes(scores)
    run_record: RunRecord = {
        **policy.record,
        "split": split.fingerprint,
        "summary": summary,
        "episodes": scores,
    }
    if changed_target:
        for score, episode, goal in zip(scores, episodes, split.cases.goals.xyz, strict=True):
            score["original_goal"] = goal.round(5).tolist()
            score["original_success"] = bool(is_at_goal(episode.path[:, :3], goal).any())
        summary["original_successes"] = sum(score["original_success"] for score in scores)
        run_record["control"] = "changed-target"
    return EvaluationRun(run_record, cases, episodes, recorded_cells)


def score_episodes(
    mesh: NavMesh, cases: AgentStates, episodes: list[Episode]
) -> list[EpisodeRecord]:
    """Return each episode's outcome, with its success weighted by path length (SPL)."""
    records: list[EpisodeRecord] = []
    shortest_lengths = compute_shortest_path_lengths(mesh, cases).tolist()
    for episode, goal, shortest_m in zip(episodes, cases.goals.xyz, shortest_lengths, strict=True):
        walked_m = float(compute_xy_norm(np.diff(episode.path, axis=0)).sum())
        # An episode ends up to 2 m from its goal. Without that distance, a detour could score 1.
        total_m = walked_m + float(compute_xy_norm(goal - episode.path[-1, :3]))
        efficiency = shortest_m / total_m if total_m > shortest_m else 1.0
        records.append(
            {
                "goal": goal.round(5).tolist(),
                "success": episode.success,
                "duration_s": episode.duration_s,
                "walked_m": round(walked_m, 3),
                "shortest_m": round(shortest_m, 3),
                "spl": round(efficiency, 4) if episode.success else 0.0,
            }
        )
    return records


def summarize_outcomes(successes: Sequence[bool], durations_s: Sequence[float]) -> Summary:
    success_mask = np.array(successes)
    durations = np.array(durations_s)
    success_count = int(success_mask.sum())
    return {
        "cases": len(success_mask),
        "successes": success_count,
        "interval_95": compute_wilson_interval(success_count, len(success_mask)),
        "mean_success_s": float(durations[success_mask].mean()) if success_count else None,
        "capped_mean_s": float(np.where(success_mask, durations, TIME_LIMIT_S).mean()),
    }


def summarize_episodes(records: list[EpisodeRecord]) -> Summary:
    summary = summarize_outcomes(
        [record["success"] for record in records], [record["duration_s"] for record in records]
    )
    summary["spl"] = float(np.mean([record["spl"] for record in records]))
    return summary


def get_ranking_key(summary: Summary) -> tuple[int, float]:
    """Lower is better: the most successes, and then the lowest capped mean time."""
    return -summary["successes"], summary["capped_mean_s"]


def format_summary(summary: Summary) -> str:
    lower, upper = summary["interval_95"]
    parts = [
        f"{summary['successes']:,} of {summary['cases']:,} goals reached "
        f"(95 % interval {100 * lower:.1f} to {100 * upper:.1f} %)"
    ]
    if summary["mean_success_s"] is not None:
        parts.append(f"mean successful time {summary['mean_success_s']:.1f} s")
    parts.append(f"capped mean {summary['capped_mean_s']:.1f} s")
    if "spl" in summary:
        parts.append(f"SPL {summary['spl']:.3f}")
    return ", ".join(parts)


def format_title(record: Mapping[str, Any]) -> str:
    """Name the version, options, map and brain of a PolicyRecord or a RunRecord."""
    notes = []
    if record["map_assisted"]:
        notes.append("map-assisted")
    if has_replaced_readout(record):
        notes.append("anatomical readout")
    if record["control"]:
        notes.append(record["control"])
    notes += [f"{selector} silenced" for selector in record["silenced_types"]]
    notes += [
        f"transferred from {source['name']}" for source in (record.get("transfer") or {}).values()
    ]
    version = record["version"].upper() + (f" ({', '.join(notes)})" if notes else "")
    brain = record["brain"]["name"] if record["brain"] else "no brain"
    return f"{version} on {record['map']['name']} with {brain}"


def has_replaced_readout(record: Mapping[str, Any]) -> bool:
    """Return whether a version that has a motor adapter ran with the anatomical readout."""
    has_adapter = get_version_spec(record["version"]).brain_stage != "v1"
    return has_adapter and record.get("readout") == "anatomical"


@cache
def compute_runtime_digest() -> str:
    """Hash the code that an episode's result can depend on."""
    directory = Path(__file__).parent
    shared_modules = (directory.parent / name for name in ("inference.py", "simd.py"))
    return compute_source_digest(directory, *shared_modules)


class CheckpointSelector:
    """Ranks checkpoints of one version on the first `case_count` development cases."""

    def __init__(self, context: ExperimentContext, version: str, case_count: int) -> None:
        self._context = context
        self._version = version
        self._split = load_extended_split(context.world.mesh, "development", case_count)
        self._candidates: dict[Path, Record] = {}

    def evaluate_checkpoint(self, path: Path) -> None:
        weights = self._load_weights(path)
        summary = self._score_weights(weights, self._split)
        self._candidates[path] = {
            "file": path.name,
            "digest": weights.digest,
            "lineage_updates": weights.record["lineage_updates"],
            "settings": weights.record["settings"],
            "development": summary,
        }
        print(f"{path.stem}: {format_summary(summary)}", flush=True)

    def get_best_path(self, paths: list[Path] | None = None) -> Path:
        """Return the best of `paths`, or of all evaluated checkpoints."""
        return min(
            paths or self._candidates,
            key=lambda path: get_ranking_key(self._candidates[path]["development"]),
        )

    def select_weights(self) -> Weights:
        """Return the best checkpoint, with every candidate's score added to its record."""
        best_path = self.get_best_path()
        weights = self._load_weights(best_path)
        selection = {
            "brain": self._context.connectome.fingerprint,
            "split": self._split.fingerprint,
            "candidates": list(self._candidates.values()),
            "selected": best_path.name,
        }
        print(f"best of this run on {len(self._split.cases):,} development cases: {best_path}")
        return Weights(weights.record | {"selection": selection}, weights.tensors, best_path)

    def update_selection(
        self, weights: Weights, publish: bool = False, name: str | None = None
    ) -> list[Path]:
        """Make `weights` the selection `name`, unless the current one scores better.

        `name` defaults to the one that commands load. Return the files that were written.
        """
        mesh = self._context.world.mesh
        name = name or self._context.get_weights_name(self._version)
        case_count = max(len(self._split.cases), MIN_COMPARISON_CASES)
        split = load_extended_split(mesh, "development", case_count)

        def compute_ranking_key(compared: Weights) -> tuple[int, float]:
            summary = self._score_weights(compared, split)
            print(f"{compared.path or 'this run'}: {format_summary(summary)}", flush=True)
            return get_ranking_key(summary)

        selected_path = find_weights(mesh, name)
        selected = self._load_weights(selected_path) if selected_path else None
        paths = [get_local_weights_path(mesh, name)]
        if not update_selection(weights, selected, compute_ranking_key, paths[0]):
            return []
        if publish:
            paths.append(get_bundled_weights_path(mesh, name))
            weights.save(paths[-1])
        return paths

    def _score_weights(self, weights: Weights, split: Split) -> Summary:
        """The result is cached, so that a resumed command does not repeat the episodes."""
        policy = self._context.build_policy(self._version, weights)

        def compute_summary() -> Summary:
            episodes = run_episodes(self._context.world, policy, split.cases)
            return summarize_outcomes(
                [episode.success for episode in episodes],
                [episode.duration_s for episode in episodes],
            )

        inputs = {
            "policy": policy.record,
            "mesh": self._context.world.mesh.content_digest,
            "settings": weights.record["settings"],
            "split": split.fingerprint,
        }
        key = CacheKey("development-score", inputs, compute_runtime_digest())
        return load_or_compute_json(key, compute_summary)

    def _load_weights(self, path: Path) -> Weights:
        weights = self._context.load_weights(self._version, path)
        assert weights
        return weights


def _to_list(selectors: str | Sequence[str]) -> list[str]:
    return [selectors] if isinstance(selectors, str) else list(selectors)


def _find_recorded_cells(
    policy: Policy, selectors: list[str], case_count: int
) -> np.ndarray | None:
    if not selectors:
        return None
    if isinstance(policy.brain, NoBrain):
        raise InputError("--control no-brain has no cells; remove --record")
    matches = [find_cells(policy.brain.connectome, selector) for selector in selectors]
    cells = np.unique(np.concatenate(matches))
    if len(cells) * case_count > MAX_RECORDED_TRACES:
        raise InputError(
            f"--record selects {len(cells):,} cells in each of {case_count:,} cases, and the limit "
            f"is {MAX_RECORDED_TRACES:,} traces; select fewer cells or lower --count"
        )
    return cells
