"""A connectome and its model parameters: imported once, then opened from a memory-mapped cache."""

import re
from dataclasses import dataclass, fields, replace
from difflib import get_close_matches
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import numpy as np
from scipy.sparse import block_array, csr_array

from ..cache import Arrays, CacheKey, load_or_compute_arrays
from ..errors import InputError
from ..paths import ONLINE
from ..reporting import write_csv
from ..storage import Record, compute_sha256
from .connectome_formats import WEIGHTS_FILE, Tables, find_table_files, read_tables
from .connectome_parameters import RATE_STEP_MS, UNCLEAR_TRANSMITTER, ModelParameters
from .connectome_tables import (
    FC2_TYPES,
    SIDE_NAMES,
    Interfaces,
    count_synapses,
    extract_cells,
    find_interfaces,
    match_transmitters,
)
from .model_circuit import MODEL_CIRCUIT_LABEL, build_model_tables
from .observation import IMAGE_WIDTH

MALECNS_LABEL = "MaleCNS v1.0"
MALECNS_DIGEST = "08e947a0ae0d60a6f17a3625676ca068b4377c78834b4f85b78d225c0064ea3f"
IMPORT_VERSION = 2  # increment when the same tables would give other cached arrays
MAX_REWIRING_ROUNDS = 500  # a pair that is still repeated after these stays two edges
ROLES = ("retina", "lamina", "epg", "fc2", "pfl3", "pfl2", "dna02")
CELL_ARRAYS = ("body_ids", "types", "instances", "sides", "soma_positions", "transmitters")
PFL3_GROUPS = {"pfl3-left": 1, "pfl3-right": -1}  # selector: value of `Interfaces.pfl3_side`

type Source = Literal["model", "malecns", "malecns-layout", "csv"]


@dataclass(frozen=True, eq=False)
class Connectome:
    """A graph of cells, sorted by body ID, with the parameters of its neuron models."""

    label: str
    source: Source
    # Covers IDs, edges, default signs and interfaces. It names stored weights: never change it.
    digest: str
    annotation_digest: str  # covers types, instances, sides and transmitters
    body_ids: np.ndarray
    types: np.ndarray
    instances: np.ndarray
    sides: np.ndarray  # "L", "R", "M" or ""
    soma_positions: np.ndarray  # (cells, 3) float32 voxels, NaN where unknown
    transmitters: np.ndarray  # indices into TRANSMITTER_NAMES
    synapse_counts: csr_array  # int32, indexed [postsynaptic, presynaptic]
    interfaces_or_error: Interfaces | str  # the message says why the graph cannot steer
    parameters: ModelParameters

    @property
    def interfaces(self) -> Interfaces:
        """The cells of a walk. Raises `InputError` if the graph lacks them."""
        if isinstance(self.interfaces_or_error, str):
            raise InputError(self.interfaces_or_error)
        return self.interfaces_or_error

    @property
    def cell_count(self) -> int:
        return len(self.body_ids)

    @property
    def edge_count(self) -> int:
        return self.synapse_counts.nnz

    @cached_property
    def synapse_count(self) -> int:
        return int(self.synapse_counts.data.sum(dtype=np.int64))

    @property
    def gain(self) -> float:
        """Each cell's total absolute input weight in the rate model."""
        return self.parameters.gain

    @property
    def relaxation(self) -> float:
        """The rate model's Euler step divided by its time constant."""
        return RATE_STEP_MS / self.parameters.time_constant_ms

    @cached_property
    def signs(self) -> np.ndarray:
        """(cells,) int8: the sign of each cell's outgoing edges, which is -1, 0 or 1."""
        return _compute_signs(self.transmitters, self.parameters)

    @cached_property
    def synapse_weights(self) -> np.ndarray:
        """(cells,): the rate model's absolute weight of one synapse onto each cell."""
        return _compute_synapse_weights(self.synapse_counts, self.gain)

    @cached_property
    def type_names(self) -> list[str]:
        """The distinct cell types, sorted."""
        return sorted(set(self.types.tolist()) - {""})

    @property
    def fingerprint(self) -> Record:
        """Identifies the graph, its annotations and the parameters, in records and cache keys."""
        return {
            "name": self.label,
            "digest": self.digest,
            "cells": self.cell_count,
            "edges": self.edge_count,
            "annotation_digest": self.annotation_digest,
            "parameters": self.parameters.to_record(),
        }

    @cached_property
    def dynamics_digest(self) -> str:
        """Covers all that the rate model depends on. It is `digest` under default parameters."""
        default = replace(self, parameters=ModelParameters())
        has_default_signs = np.array_equal(self.signs, default.signs)
        if has_default_signs and (self.gain, self.relaxation) == (default.gain, default.relaxation):
            return self.digest
        return compute_sha256(self.digest, float(self.gain), self.relaxation, self.signs)

    def with_parameters(self, **overrides: Any) -> Connectome:
        """Return this graph with other values for some fields of `ModelParameters`."""
        return replace(self, parameters=replace(self.parameters, **overrides))

    def build_weight_matrix(self, rows: np.ndarray | None = None) -> csr_array:
        """Return the rate model's float64 weights onto all cells, or onto the cells in `rows`."""
        counts = self.synapse_counts if rows is None else self.synapse_counts[rows]
        values = np.repeat(_compute_synapse_weights(counts, self.gain), np.diff(counts.indptr))
        values *= counts.data
        values *= self.signs[counts.indices]
        return csr_array((values, counts.indices.copy(), counts.indptr.copy()), shape=counts.shape)


def _compute_signs(transmitters: np.ndarray, parameters: ModelParameters) -> np.ndarray:
    return np.array(parameters.transmitter_signs, np.int8)[transmitters]


def _compute_synapse_weights(synapse_counts: csr_array, gain: float) -> np.ndarray:
    # The importer limits each total to int32, and a wider sum would copy all counts.
    return gain / np.maximum(synapse_counts.sum(axis=1, dtype=synapse_counts.dtype), 1)


def load_connectome(
    directory: str | Path | None = None, parameters: ModelParameters | None = None
) -> Connectome:
    """Load the MaleCNS, neuPrint or Codex tables in `directory`, or the model circuit for None.

    The first call imports the tables, prints a summary and writes a file under outputs/cache.
    Invalid tables raise `InputError`.
    """
    parameters = parameters or ModelParameters()
    if directory is None:
        arrays = _import_tables(build_model_tables(), require_transmitters=True)
        return _build_connectome(MODEL_CIRCUIT_LABEL, "model", arrays, parameters)

    directory = Path(directory).expanduser()
    files = find_table_files(directory)
    require_transmitters = not parameters.all_excitatory
    table_names = "MaleCNS tables" if WEIGHTS_FILE in files else ", ".join(files)

    def import_files() -> Arrays:
        arrays = _import_tables(read_tables(files), require_transmitters)
        transmitters = arrays["transmitters"]
        print(
            f"imported {directory} ({table_names}): of {len(transmitters):,} cells, "
            f"{(_compute_signs(transmitters, parameters) < 0).sum():,} are inhibitory and "
            f"{(transmitters == UNCLEAR_TRANSMITTER).sum():,} have no known transmitter",
            flush=True,
        )
        return arrays

    # Hashing a gigabyte would take seconds, so a file's size and times stand for its contents.
    statuses = {str(path.resolve()): path.stat() for path in files.values()}
    inputs = {
        path: (status.st_size, status.st_mtime_ns, status.st_ctime_ns)
        for path, status in statuses.items()
    }
    key = CacheKey(
        "connectome",
        {"files": inputs, "require_transmitters": require_transmitters},
        IMPORT_VERSION,
    )
    arrays = load_or_compute_arrays(key, import_files)
    if str(arrays["digest"]) == MALECNS_DIGEST:
        return _build_connectome(MALECNS_LABEL, "malecns", arrays, parameters)
    label = f"{directory.resolve().name} ({len(arrays['body_ids']):,} cells)"
    source: Source = "malecns-layout" if WEIGHTS_FILE in files else "csv"
    return _build_connectome(label, source, arrays, parameters)


def _import_tables(tables: Tables, require_transmitters: bool) -> Arrays:
    cells = extract_cells(tables)
    counts = count_synapses(tables, cells.body_ids)
    transmitters = match_transmitters(tables, cells.body_ids, counts, require_transmitters)
    edges = {
        "indptr": counts.indptr.astype(np.int32, copy=False),
        "indices": counts.indices.astype(np.int32, copy=False),
        "counts": counts.data,
    }
    interfaces: Arrays = {}
    steering_error = ""
    try:
        interfaces = vars(find_interfaces(tables, cells, counts))
    except InputError as error:  # raised again by `Connectome.interfaces`, as only walks need them
        steering_error = str(error)
    default_signs = _compute_signs(transmitters, ModelParameters())
    digest = compute_sha256(cells.body_ids, default_signs, *edges.values(), *interfaces.values())
    annotation_digest = compute_sha256(cells.types, cells.instances, cells.sides, transmitters)
    cell_arrays = vars(cells) | {"transmitters": transmitters}
    return {
        **edges,
        **interfaces,
        **{name: cell_arrays[name] for name in CELL_ARRAYS},
        "digest": np.array(digest),
        "annotation_digest": np.array(annotation_digest),
        "steering_error": np.array(steering_error),
    }


def _build_connectome(
    label: str, source: Source, arrays: Arrays, parameters: ModelParameters
) -> Connectome:
    cell_count = len(arrays["body_ids"])
    csr_arrays = (arrays["counts"], arrays["indices"], arrays["indptr"])
    interfaces_or_error = str(arrays["steering_error"]) or Interfaces(
        **{field.name: np.array(arrays[field.name]) for field in fields(Interfaces)}
    )
    return Connectome(
        label=label,
        source=source,
        digest=str(arrays["digest"]),
        annotation_digest=str(arrays["annotation_digest"]),
        synapse_counts=csr_array(csr_arrays, shape=(cell_count, cell_count)),
        interfaces_or_error=interfaces_or_error,
        parameters=parameters,
        **{name: arrays[name] for name in CELL_ARRAYS},
    )


def describe_connectome(connectome: Connectome) -> str:
    """Return one line with the label and the totals."""
    return (
        f"{connectome.label}: {connectome.cell_count:,} cells "
        f"({(connectome.signs < 0).sum():,} inhibitory), {connectome.edge_count:,} edges, "
        f"{connectome.synapse_count:,} synapses"
    )


def find_cells(connectome: Connectome, selector: str) -> np.ndarray:
    """Return the sorted indices of the cells that `selector` matches, or raise `InputError`.

    A selector is a type ("LC4"), a glob over types ("LB3*"), a body ID ("10001") or a group
    ("FC2", "PFL3-left", "PFL3-right"), optionally with a side ("LC4:L").
    """
    pattern, separator, side_name = selector.strip().partition(":")
    if separator and selector.strip() in connectome.type_names:
        return _match_pattern(connectome, selector.strip())
    cells = _match_pattern(connectome, pattern)
    if not len(cells):
        raise InputError(
            f"{connectome.label} has no cells that match {selector!r}; "
            f"{_suggest_selectors(connectome, pattern)}"
        )
    if not separator:
        return cells
    if side_name.lower() not in SIDE_NAMES:
        raise InputError(f"selector {selector!r} has an unknown side; use :L, :R or :M (midline)")
    sides = connectome.sides[cells]
    side = SIDE_NAMES[side_name.lower()]
    if side not in sides:
        available_sides = sorted(name or "unknown" for name in set(sides.tolist()))
        raise InputError(
            f"{connectome.label} has no cells that match {selector!r}; "
            f"the sides of {pattern} are: {', '.join(available_sides)}"
        )
    return cells[sides == side]


def _match_pattern(connectome: Connectome, pattern: str) -> np.ndarray:
    type_names = connectome.type_names
    if pattern in type_names:
        return np.flatnonzero(connectome.types == pattern)
    if re.fullmatch(r"[0-9]{1,19}", pattern):
        return np.flatnonzero(connectome.body_ids == int(pattern))
    if pattern.lower() in PFL3_GROUPS:
        interfaces = connectome.interfaces
        return interfaces.pfl3[interfaces.pfl3_side == PFL3_GROUPS[pattern.lower()]]
    if pattern.upper() == "FC2":
        return np.flatnonzero(np.isin(connectome.types, FC2_TYPES))
    # Letter case distinguishes families (Dm1 and DM1_lPN), so it is ignored only as a last resort.
    matches = {name for name in type_names if fnmatchcase(name, pattern)} or {
        name for name in type_names if fnmatchcase(name.lower(), pattern.lower())
    }
    return np.flatnonzero([name in matches for name in connectome.types.tolist()])


def _suggest_selectors(connectome: Connectome, pattern: str) -> str:
    usage = "use a type, a glob such as 'PFL*' or a body ID, optionally with :L or :R"
    if pattern.isdigit() or not pattern:
        return usage
    if not connectome.type_names:
        return "its tables have no cell types, so use body IDs"
    names = {name.lower(): name for name in connectome.type_names}
    nearest_names = get_close_matches(pattern.lower().strip("*?"), names, n=5, cutoff=0)
    return f"the nearest types are {', '.join(names[name] for name in nearest_names)}; {usage}"


def extract_subcircuit(connectome: Connectome, cells: np.ndarray) -> Connectome:
    """Return the subgraph of `cells` in sorted order, plus a last cell that has no input.

    The last cell holds the synapses from all omitted cells, so that each retained edge keeps its
    weight in the rate model. `cells` must include the steering cells.
    """
    cells = np.unique(cells)
    rows = connectome.synapse_counts[cells]
    internal_counts = rows[:, cells]
    omitted_counts = csr_array((rows.sum(axis=1) - internal_counts.sum(axis=1))[:, None])
    counts = block_array([[internal_counts, omitted_counts]], format="csr", dtype=np.int32)
    counts.resize((len(cells) + 1, len(cells) + 1))
    counts.sort_indices()

    original = connectome.interfaces
    roles = {role: getattr(original, role) for role in ROLES}
    for role in ("retina", "lamina", "pfl2"):
        roles[role] = np.intersect1d(roles[role], cells)
    if not np.isin(np.concatenate(list(roles.values())), cells).all():
        raise ValueError("cells must include every EPG, FC2, PFL3 and DNa02 cell")
    interfaces = replace(
        original,
        retina_pixels=original.retina_pixels[np.isin(original.retina, cells)],
        **{role: np.searchsorted(cells, indices) for role, indices in roles.items()},
    )
    cell_arrays: dict[str, Any] = {}
    for name in CELL_ARRAYS:
        values = getattr(connectome, name)[cells]
        cell_arrays[name] = np.concatenate([values, np.zeros_like(values[:1])])
    return replace(
        connectome,
        label=f"{connectome.label}, subcircuit of {len(cells):,} cells",
        digest=compute_sha256(connectome.digest, cells),
        synapse_counts=counts,
        interfaces_or_error=interfaces,
        **cell_arrays,
    )


def rewire_connectome(connectome: Connectome, seed: int) -> Connectome:
    """Permute the presynaptic cells of all edges at random, which also removes any locality.

    Each cell keeps its in-degree, its incoming synapse counts and its out-degree.
    """
    rng = np.random.default_rng(seed)
    counts = connectome.synapse_counts
    cell_count = connectome.cell_count
    row_offsets = np.repeat(np.arange(cell_count) * cell_count, np.diff(counts.indptr))
    edge_keys = np.sort(row_offsets + rng.permutation(counts.indices))  # post * cell_count + pre

    def contains_edges(keys: np.ndarray) -> np.ndarray:
        return edge_keys[np.searchsorted(edge_keys[:-1], keys)] == keys

    # A duplicate edge swaps its presynaptic cell with another edge's, if both results are new.
    for _ in range(MAX_REWIRING_ROUNDS):
        duplicates = np.flatnonzero(edge_keys[1:] == edge_keys[:-1])
        if not len(duplicates):
            break
        partners = rng.choice(len(edge_keys), len(duplicates), replace=False)
        pairs = np.stack([duplicates, partners])[:, ~np.isin(partners, duplicates)]
        swapped_keys = row_offsets[pairs] + edge_keys[pairs[::-1]] % cell_count
        is_new = ~contains_edges(swapped_keys).any(axis=0)
        edge_keys[pairs[:, is_new]] = swapped_keys[:, is_new]
        edge_keys.sort()

    presynaptic = (edge_keys % cell_count).astype(np.int32)
    shuffle_keys = row_offsets + rng.random(len(row_offsets)) * cell_count / 2  # within each row
    shuffled_counts = counts.data[np.argsort(shuffle_keys)]
    csr_arrays = (shuffled_counts, presynaptic, counts.indptr.copy())
    return replace(
        connectome,
        label=f"{connectome.label}, rewired with seed {seed}",
        digest=compute_sha256(connectome.digest, presynaptic, shuffled_counts),
        synapse_counts=csr_array(csr_arrays, shape=counts.shape),
    )


def write_interfaces(connectome: Connectome) -> Path:
    """Write a CSV table of the cells that a walk drives, reads or monitors. Return its path."""
    interfaces = connectome.interfaces
    role_columns = {
        "epg": {"angle_degrees": np.degrees(interfaces.epg_angles).round(1)},
        "fc2": {"angle_degrees": np.degrees(interfaces.fc2_angles).round(1)},
        "pfl3": {"side": np.where(interfaces.pfl3_side > 0, "left", "right")},
        "dna02": {"side": np.array(["left", "right"])},
        "retina": {
            "pixel_row": interfaces.retina_pixels // IMAGE_WIDTH,
            "pixel_column": interfaces.retina_pixels % IMAGE_WIDTH,
        },
    }
    cell_columns = {
        "body_id": connectome.body_ids,
        "type": connectome.types,
        "instance": connectome.instances,
    }
    rows = [
        {"role": role, "cell": cell}
        | {name: values[cell] for name, values in cell_columns.items()}
        | dict.fromkeys(("angle_degrees", "side", "pixel_row", "pixel_column"))
        | {name: values[index] for name, values in role_columns.get(role, {}).items()}
        for role in ROLES
        for index, cell in enumerate(getattr(interfaces, role))
    ]
    path = ONLINE / "brains" / connectome.digest[:16] / "neuron-interfaces.csv"
    write_csv(path, rows)
    return path
