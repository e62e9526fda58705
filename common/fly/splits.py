"""Evaluation cases: how they are sampled, frozen in split files and loaded."""

import json
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NotRequired, TypedDict, cast

import numpy as np

from ..errors import InputError
from ..paths import ROOT, WORKSPACE
from ..storage import Record, add_format_header, compute_sha256, read_json, write_text
from .environment import AgentStates
from .navmesh import NavMesh

# Name: (seed, case count).
STANDARD_SPLITS = {
    "development": (130937, 32),
    "held-out": (130938, 100),
    "rl-training": (130939, 512),
}
SPAWN_RADIUS_M = 6.0
MAX_CASES = 100_000


class CaseRecord(TypedDict):
    start: list[float]  # x, y, z in metres
    heading: float  # radians, counterclockwise from +x
    goal: list[float]


class SplitRecord(TypedDict):
    map: Record  # `NavMesh.fingerprint`
    seed: NotRequired[int]
    cases: list[CaseRecord]


@dataclass
class Split:
    name: str
    cases: AgentStates
    offset: int = 0  # index of the first case within the whole split

    def select_range(self, offset: int, count: int | None) -> Split:
        """Return `count` cases from index `offset`, or all the rest if `count` is None."""
        size = len(self.cases)
        count = size - offset if count is None else count
        if not 0 <= offset < offset + count <= size:
            raise InputError(f"{self.name} has only {size:,} cases; lower --offset or --count")
        return Split(self.name, self.cases.take(slice(offset, offset + count)), offset)

    @property
    def fingerprint(self) -> Record:
        cases = self.cases
        digest = compute_sha256(
            cases.positions.xyz.round(3), cases.headings.round(3), cases.goals.xyz.round(3)
        )
        return {"name": self.name, "offset": self.offset, "cases": len(cases), "digest": digest}


def sample_cases(mesh: NavMesh, seed: int, count: int, spawn_every: int = 2) -> AgentStates:
    """Sample uniform cases, of which every `spawn_every`-th starts near a T spawn if there is one.

    A larger `count` extends the same sequence.
    """
    start_rng, spawn_rng, heading_rng, goal_rng = np.random.default_rng(seed).spawn(4)
    starts = mesh.sample_points(start_rng, count)
    pending_indices = np.arange(0, count if "T" in mesh.spawns else 0, spawn_every)
    while len(pending_indices):  # rejection sampling
        candidates = mesh.sample_points(spawn_rng, 4096)
        is_accepted = _measure_spawn_distances(mesh, candidates.xyz) < SPAWN_RADIUS_M - 0.001
        accepted = np.flatnonzero(is_accepted)[: len(pending_indices)]
        starts.put(pending_indices[: len(accepted)], candidates.take(accepted))
        pending_indices = pending_indices[len(accepted) :]
    headings = heading_rng.uniform(-np.pi, np.pi, count)
    return AgentStates(starts, headings, mesh.sample_points(goal_rng, count))


def write_split(path: Path, mesh: NavMesh, seed: int, count: int) -> None:
    """Write `count` cases sampled from `seed`, one on each line for editing and comparison."""
    cases = sample_cases(mesh, seed, count)
    columns = (cases.positions.xyz, cases.headings, cases.goals.xyz)
    lines = [
        json.dumps(CaseRecord(start=start, heading=heading, goal=goal))
        for start, heading, goal in zip(*(c.round(5).tolist() for c in columns), strict=True)
    ]
    header = json.dumps(add_format_header("split", {"map": mesh.fingerprint, "seed": seed}))
    write_text(path, f'{header[:-1]}, "cases": [\n' + ",\n".join(lines) + "\n]}\n")


def ensure_split_file(mesh: NavMesh, name: str, allow_new_spawns: bool = False) -> Path:
    """Return the frozen file of the standard split `name`, writing it if the mesh has none.

    If the file was sampled for other T spawns, raise `InputError`, or with `allow_new_spawns`
    write another one in a subdirectory that is named after the present spawns.
    """
    spawns_digest = compute_sha256(mesh.spawns.get("T", np.empty(0)).round(3))
    spawns_file = f"spawns-{spawns_digest[:8]}/{name}.json"
    if path := _find_split_file(mesh, spawns_file):
        return path
    path = _find_split_file(mesh, f"{name}.json")
    if path and not _has_other_spawns(mesh, path, STANDARD_SPLITS[name][0]):
        return path
    if path and not allow_new_spawns:
        raise InputError(
            f"{path} is frozen, and was sampled for other T spawns than {mesh.name} has now; "
            "restore those, or add splits for the new ones: make_splits.py --map FILE --new-spawns"
        )
    new_path = WORKSPACE / "splits" / mesh.slug / (spawns_file if path else f"{name}.json")
    write_split(new_path, mesh, *STANDARD_SPLITS[name])
    return new_path


def load_split(mesh: NavMesh, name_or_file: str | Path) -> Split:
    """Load a split file, or a standard split by name, which is frozen on first use."""
    if name_or_file in STANDARD_SPLITS:
        name = str(name_or_file)
        path = ensure_split_file(mesh, name)
    else:
        path = Path(name_or_file)
        name = path.name
        if not path.is_file():
            names = ", ".join(STANDARD_SPLITS)
            raise InputError(f"{name_or_file} is not a split; pass a file or one of {names}")
    starts, headings, goals = _read_cases(mesh, path)
    if (largest := np.abs(headings).max()) > 2 * np.pi + 1e-3:
        print(f"warning: {path}: heading {largest:g} is read as radians", file=sys.stderr)
    start_points = mesh.locate(starts, f"{path}: the start")
    return Split(name, AgentStates(start_points, headings, mesh.locate(goals, f"{path}: the goal")))


def load_extended_split(mesh: NavMesh, name: str, count: int) -> Split:
    """Return the first `count` cases of a standard split, continued from its seed if needed."""
    frozen_cases = load_split(mesh, name).cases.take(slice(count))
    cases = sample_cases(mesh, STANDARD_SPLITS[name][0], count)
    cases.put(slice(len(frozen_cases)), frozen_cases)
    return Split(name, cases)


def _measure_spawn_distances(mesh: NavMesh, xyz: np.ndarray) -> np.ndarray:
    return np.linalg.norm(xyz[:, None] - mesh.spawns["T"], axis=2).min(axis=1)


def _find_split_file(mesh: NavMesh, relative_path: str) -> Path | None:
    """Search the workspace, then the bundled splits, by the mesh's digest."""
    for root in (WORKSPACE, ROOT):
        if paths := sorted(root.glob(f"splits/*-{mesh.digest[:8]}/{relative_path}")):
            return paths[0]
    return None


def _has_other_spawns(mesh: NavMesh, path: Path, seed: int) -> bool:
    """Return whether the starts in `path` contradict the mesh's T spawns, if it has any."""
    if "T" not in mesh.spawns:  # a map copied without its spawns file keeps its splits
        return False
    starts, _, goals = _read_cases(mesh, path)
    expected = sample_cases(mesh, seed, len(starts))
    if np.allclose(goals, expected.goals.xyz, atol=1e-3):
        return not np.allclose(starts[::2], expected.positions.xyz[::2], atol=1e-3)
    # The file was edited or sampled on another reachable floor, so it cannot be reproduced.
    return bool((_measure_spawn_distances(mesh, starts[::2]) > SPAWN_RADIUS_M).any())


def _read_cases(mesh: NavMesh, path: Path) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the (cases, 3) starts, (cases,) headings and (cases, 3) goals in `path`."""
    record = cast(SplitRecord, read_json(path, "split"))
    try:
        if record["map"]["digest"] != mesh.digest:
            raise InputError(
                f"{path} was made for {record['map']['name']}, not {mesh.name}; "
                "pass that map with --map"
            )
        cases = record["cases"]
        if not 1 <= len(cases) <= MAX_CASES:
            raise InputError(f"{path} has {len(cases):,} cases; it needs 1 to {MAX_CASES:,}")
        rows = [_parse_case(path, index, case) for index, case in enumerate(cases)]
    except (KeyError, TypeError) as error:
        raise InputError(
            f"{path} needs `map` with `name` and `digest`, and a list of `cases` "
            f"({type(error).__name__}: {error}); fix it"
        ) from error
    table = np.array(rows)
    return table[:, :3], table[:, 3].copy(), table[:, 4:]


def _parse_case(path: Path, index: int, case: Any) -> list[float]:
    """Return the start, heading and goal of `case` as seven finite numbers."""
    try:
        values = [float(value) for value in (*case["start"], case["heading"], *case["goal"])]
        if len(case["start"]) == len(case["goal"]) == 3 and np.isfinite(values).all():
            return values
    except KeyError, TypeError, ValueError, OverflowError:
        pass
    raise InputError(
        f"{path}: case {index} is {case!r:.200}; it needs finite numbers for `start` [x, y, z], "
        "`heading` and `goal` [x, y, z]"
    )
