"""Validates a connectome's tables and converts them to cells, synapse counts and interfaces."""

import re
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy.sparse import csr_array

from ..errors import InputError
from .connectome_formats import (
    ANNOTATION_COLUMNS,
    ID_MISMATCH_ADVICE,
    MIN_MATCH_FRACTION,
    RETINA_COLUMNS,
    WEIGHT_COLUMNS,
    Tables,
    check_unique_ids,
)
from .connectome_parameters import TRANSMITTER_NAMES, UNCLEAR_TRANSMITTER, find_transmitter
from .observation import IMAGE_HEIGHT, IMAGE_WIDTH

MAX_ROW_SYNAPSES = 1_000_000  # the largest edge of MaleCNS has 2,591
MAX_INPUT_SYNAPSES = 2**31 - 1  # onto one cell, so that any sum of counts fits in int32
ID_FILTER_BITS = 22
SIDE_NAMES = {"l": "L", "left": "L", "r": "R", "right": "R", "m": "M", "center": "M"}

PFL3_CELL_COUNT = 24  # the input width of the motor adapter
FC2_TYPES = ("FC2A", "FC2B", "FC2C")
LAMINA_TYPES = ("L1", "L2", "L3", "L5")
RETINA_TARGET_TYPES = ("L1", "L2", "L3")
INTERFACE_TYPES = ("EPG", *FC2_TYPES, "PFL3", "PFL2", "DNa02", "R1-R6", *LAMINA_TYPES)


@dataclass(frozen=True)
class Cells:
    """The retained cells, sorted by body ID. Missing text is empty and missing numbers are NaN."""

    body_ids: np.ndarray
    types: np.ndarray
    instances: np.ndarray
    sides: np.ndarray  # "L", "R", "M" or ""
    eyes: np.ndarray  # the side of the nerve root
    hex_columns: np.ndarray  # (cells, 2): the column of the optic lobe
    soma_positions: np.ndarray  # (cells, 3) float32, in voxels


@dataclass(frozen=True)
class Interfaces:
    """Sorted indices of the cells that a walk drives and reads, and what each cell encodes.

    The graph digest hashes these fields in this order.
    """

    epg: np.ndarray
    epg_angles: np.ndarray  # preferred heading, in radians
    fc2: np.ndarray
    fc2_angles: np.ndarray  # preferred cue (goal direction), in radians
    pfl3: np.ndarray
    pfl3_side: np.ndarray  # +1 if the main target is the left DNa02, -1 if the right
    pfl2: np.ndarray
    dna02: np.ndarray  # left, then right
    retina: np.ndarray  # the photoreceptors that map to a pixel
    retina_pixels: np.ndarray  # row * IMAGE_WIDTH + column
    lamina: np.ndarray


def extract_cells(tables: Tables) -> Cells:
    """Return the annotation rows that have a superclass."""
    table = tables.annotations.filter(pc.field("superclass").is_valid()).sort_by("bodyId")
    if not len(table):
        raise InputError(
            f"{tables.annotations_path} has no row with a superclass; set one for each cell to keep"
        )
    body_ids = table["bodyId"].to_numpy()
    check_unique_ids(tables.annotations_path, body_ids)
    for name, dtype in ANNOTATION_COLUMNS.items():
        if name not in table.column_names:
            table = table.append_column(name, pa.nulls(len(table), dtype))

    def read_text(name: str) -> list[str]:
        return pc.utf8_trim_whitespace(table[name]).fill_null("").to_pylist()

    def read_sides(name: str) -> np.ndarray:
        return np.array([SIDE_NAMES.get(side.lower(), "") for side in read_text(name)])

    canonical_types = {name.lower(): name for name in INTERFACE_TYPES}
    instances = np.array(read_text("instance"))
    eyes = read_sides("rootSide")
    soma_sides = read_sides("somaSide")
    instance_sides = np.select(
        [np.strings.endswith(instances, f"_{side}") for side in "LRM"], list("LRM"), ""
    )
    has_position = pc.equal(pc.list_value_length(table["somaLocation"]), 3).fill_null(False)
    soma_positions = np.full((len(table), 3), np.nan, np.float32)
    coordinates = pc.list_flatten(table["somaLocation"].filter(has_position))
    soma_positions[has_position.to_numpy()] = coordinates.to_numpy().reshape(-1, 3)
    return Cells(
        body_ids=body_ids,
        types=np.array([canonical_types.get(name.lower(), name) for name in read_text("type")]),
        instances=instances,
        sides=np.select([soma_sides != "", eyes != ""], [soma_sides, eyes], instance_sides),
        eyes=eyes,
        hex_columns=np.column_stack([table[f"assignedOlHex{axis}"].to_numpy() for axis in (1, 2)]),
        soma_positions=soma_positions,
    )


def count_synapses(tables: Tables, body_ids: np.ndarray) -> csr_array:
    """Return int32 synapse counts, indexed [postsynaptic, presynaptic]. Repeated pairs add up."""
    # Most rows of MaleCNS join fragments. Their IDs' low bits reject them faster than a search.
    filter_mask = (1 << ID_FILTER_BITS) - 1
    id_filter = np.zeros(filter_mask + 1, bool)
    id_filter[body_ids & filter_mask] = True

    chunks = [np.empty((3, 0), np.int32)]
    row_count = 0
    for batch in tables.weights:
        pre_ids, post_ids, counts = (batch[name].to_numpy() for name in WEIGHT_COLUMNS)
        if (invalid_counts := counts[(counts < 0) | (counts > MAX_ROW_SYNAPSES)]).size:
            raise InputError(
                f"{tables.weights_path} has a weight of {invalid_counts[0]}; use synapse counts "
                f"from 0 to {MAX_ROW_SYNAPSES:,}, as signs come from the transmitters"
            )
        row_count += int(np.count_nonzero(counts))
        mask = id_filter[pre_ids & filter_mask] & id_filter[post_ids & filter_mask] & (counts > 0)
        id_pairs = np.stack([post_ids[mask], pre_ids[mask]])
        cell_pairs = np.searchsorted(body_ids[:-1], id_pairs)
        is_retained = (body_ids[cell_pairs] == id_pairs).all(axis=0)
        chunks.append(np.vstack([cell_pairs, counts[mask]], dtype=np.int32)[:, is_retained])
    rows, columns, counts = (np.concatenate(parts) for parts in zip(*chunks, strict=True))
    del chunks

    is_connected = np.zeros(len(body_ids), bool)
    is_connected[rows] = True
    is_connected[columns] = True
    # Either table may be a subset of the other, so both fractions must be low for a mismatch.
    if is_connected.mean() < MIN_MATCH_FRACTION and len(rows) <= MIN_MATCH_FRACTION * row_count:
        raise InputError(
            f"{tables.weights_path} connects only {is_connected.sum():,} of {len(body_ids):,} "
            f"cells, with {len(rows):,} of its {row_count:,} rows; {ID_MISMATCH_ADVICE}"
        )
    if counts.sum(dtype=np.int64) > MAX_INPUT_SYNAPSES:
        input_totals = np.bincount(rows, counts)
        if input_totals.max() > MAX_INPUT_SYNAPSES:
            raise InputError(
                f"{tables.weights_path} has {input_totals.max():,.0f} synapses onto body "
                f"{body_ids[input_totals.argmax()]}; the limit is {MAX_INPUT_SYNAPSES:,}"
            )
    return csr_array((counts, (rows, columns)), shape=(len(body_ids), len(body_ids)))


def match_transmitters(
    tables: Tables, body_ids: np.ndarray, synapse_counts: csr_array, required: bool
) -> np.ndarray:
    """Return each cell's index in `TRANSMITTER_NAMES`. A cell without a row is unclear.

    If `required`, raise `InputError` unless most cells with outgoing edges have a row.
    """
    path = tables.transmitters_path
    table = tables.transmitters.filter(pc.is_in(tables.transmitters["body"], pa.array(body_ids)))
    cells = np.searchsorted(body_ids, table["body"].to_numpy())
    names = table["consensus_nt"].fill_null("").to_pylist()
    indices = {name: find_transmitter(name) for name in dict.fromkeys(names)}
    for name, index in indices.items():
        if index is None:
            raise InputError(
                f"{path} has the unknown transmitter {name!r} for body "
                f"{body_ids[cells[names.index(name)]]}; use {', '.join(TRANSMITTER_NAMES)}, "
                "a usual abbreviation or an empty value"
            )
    row_transmitters = np.array([indices[name] for name in names], np.uint8)
    transmitters = np.full(len(body_ids), UNCLEAR_TRANSMITTER, np.uint8)
    transmitters[cells] = row_transmitters
    if (conflicts := cells[transmitters[cells] != row_transmitters]).size:
        raise InputError(f"{path} has two transmitters for body {body_ids[conflicts[0]]}; keep one")
    if not required:
        return transmitters

    is_presynaptic = np.zeros(len(body_ids), bool)
    is_presynaptic[synapse_counts.indices] = True
    match_count = is_presynaptic[np.unique(cells)].sum()
    if len(tables.transmitters) and match_count < MIN_MATCH_FRACTION * is_presynaptic.sum():
        raise InputError(
            f"{path} matches only {match_count:,} of the {is_presynaptic.sum():,} cells with "
            f"outgoing edges; list every cell, and {ID_MISMATCH_ADVICE}"
        )
    if (transmitters == UNCLEAR_TRANSMITTER).all():
        cause = "has no transmitter for any cell" if path.exists() else "is missing"
        raise InputError(
            f"{path} {cause}, so inhibition is unknown; add the transmitters, or pass "
            "--all-excitatory to make every cell excitatory"
        )
    return transmitters


def compute_glomerulus_degrees(name: str) -> float:
    """Return the heading that a protocerebral bridge glomerulus, such as "L4", encodes."""
    number = int(name[1:])
    return 45.0 * (8 - number if name[0] == "L" else 7 + number) % 360


def compute_column_degrees(number: int) -> float:
    """Return the cue that column `number` of the fan-shaped body encodes."""
    return (-45.0 * (number - 1) - 22.5) % 360


def find_interfaces(tables: Tables, cells: Cells, synapse_counts: csr_array) -> Interfaces:
    """Return the cells of a walk. Raise `InputError` if the graph lacks what steering needs."""
    path = tables.annotations_path

    def find_types(*types: str) -> np.ndarray:
        return np.flatnonzero(np.isin(cells.types, types))

    def parse_instance(cell: int, pattern: str, example: str) -> str:
        if match := re.search(pattern, cells.instances[cell].upper()):
            return match[1]
        raise InputError(
            f"{path} gives body {cells.body_ids[cell]} the instance '{cells.instances[cell]}', "
            f"which holds no position, and steering needs one; name it like {example}"
        )

    epg = find_types("EPG")
    fc2 = find_types(*FC2_TYPES)
    pfl3 = find_types("PFL3")
    dna02 = find_types("DNa02")
    requirements = (
        ("EPG", len(epg), None),
        ("/".join(FC2_TYPES), len(fc2), None),
        ("PFL3", len(pfl3), PFL3_CELL_COUNT),
        ("DNa02", len(dna02), 2),
    )
    mismatches = [
        f"{count} cells of type {name} (needed: {expected_count or 'at least 1'})"
        for name, count, expected_count in requirements
        if count == 0 or expected_count not in (None, count)
    ]
    if mismatches:
        raise InputError(
            f"{path} has {', '.join(mismatches)}, so it cannot steer a walk; keep these cells as "
            "MaleCNS has them, or use scripts/simulate_brain.py"
        )

    glomeruli = [parse_instance(cell, r"_([LR][1-9])(?!\d)", "EPG(PB08)_L4") for cell in epg]
    columns = [int(parse_instance(cell, r"_C([1-9])(?!\d)", "FC2B_C3_R")) for cell in fc2]
    dna02_sides = [parse_instance(cell, r"_([LR])$", "DNa02_L") for cell in dna02]
    if dna02_sides[0] == dna02_sides[1]:
        raise InputError(f"{path} has both DNa02 on one side; name them DNa02_L and DNa02_R")
    dna02 = dna02[np.argsort(dna02_sides)]

    # A PFL3 cell's name can contradict its side, so its synapses decide.
    left_counts, right_counts = synapse_counts[dna02][:, pfl3].toarray()
    if (tied_cells := pfl3[left_counts == right_counts]).size:
        raise InputError(
            f"{tables.weights_path} connects PFL3 body {cells.body_ids[tied_cells[0]]} equally to "
            "both DNa02, so it has no side; keep the edges from PFL3 to DNa02"
        )

    photoreceptors = find_types("R1-R6")
    for name in RETINA_COLUMNS:
        if len(photoreceptors) and name not in tables.annotations.column_names:
            raise InputError(f"{path} has a retina but no column {name!r}; export that column too")
    retina, retina_pixels = _map_retina(
        cells, synapse_counts, photoreceptors, find_types(*RETINA_TARGET_TYPES)
    )
    return Interfaces(
        epg=epg,
        epg_angles=np.radians([compute_glomerulus_degrees(name) for name in glomeruli]),
        fc2=fc2,
        fc2_angles=np.radians([compute_column_degrees(number) for number in columns]),
        pfl3=pfl3,
        pfl3_side=np.where(left_counts > right_counts, 1, -1),
        pfl2=find_types("PFL2"),
        dna02=dna02,
        retina=retina,
        retina_pixels=retina_pixels,
        lamina=find_types(*LAMINA_TYPES),
    )


def _map_retina(
    cells: Cells, synapse_counts: csr_array, photoreceptors: np.ndarray, targets: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the `photoreceptors` that reach `targets`, and the pixel of each one's main column."""
    photoreceptors = photoreceptors[np.isin(cells.eyes[photoreceptors], ("L", "R"))]
    targets = targets[np.isfinite(cells.hex_columns[targets]).all(axis=1)]
    if not len(photoreceptors) or not len(targets):
        return np.empty(0, np.int64), np.empty(0, np.int64)
    hex_columns, target_columns = np.unique(cells.hex_columns[targets], axis=0, return_inverse=True)
    membership = csr_array((np.ones(len(targets)), (target_columns, np.arange(len(targets)))))
    totals = (membership @ synapse_counts[targets][:, photoreceptors]).toarray()  # [column, cell]
    is_mapped = totals.any(axis=0)
    photoreceptors = photoreceptors[is_mapped]
    main_columns = totals.argmax(axis=0)[is_mapped]

    def compute_bins(values: np.ndarray, bin_count: int) -> np.ndarray:
        fractions = (values - values.min()) / max(np.ptp(values), 1)
        return np.minimum(fractions * bin_count, bin_count - 1).astype(np.int64)[main_columns]

    # A modeling choice: the lattice's diagonals are the image's axes, and each eye fills its half.
    half_width = IMAGE_WIDTH // 2
    pixel_rows = compute_bins(-hex_columns.sum(axis=1), IMAGE_HEIGHT)
    offsets = compute_bins(hex_columns[:, 1] - hex_columns[:, 0], half_width)
    is_left = cells.eyes[photoreceptors] == "L"
    pixel_columns = np.where(is_left, half_width - 1 - offsets, half_width + offsets)
    return photoreceptors, pixel_rows * IMAGE_WIDTH + pixel_columns
