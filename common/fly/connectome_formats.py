"""Readers for connectome files: MaleCNS Feather tables, and neuPrint and FlyWire Codex CSV exports.

Both return `Tables`, whose columns have the MaleCNS names.
"""

import csv
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import reduce
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
from scipy.sparse import coo_array
from tqdm import trange

from ..errors import InputError

ANNOTATIONS_FILE = "body-annotations-male-cns-v1.0-minconf-0.5.feather"
TRANSMITTERS_FILE = "body-neurotransmitters-male-cns-v1.0.feather"
WEIGHTS_FILE = "connectome-weights-male-cns-v1.0-minconf-0.5.feather"
FEATHER_FILES = (ANNOTATIONS_FILE, TRANSMITTERS_FILE, WEIGHTS_FILE)

ANNOTATION_COLUMNS = {
    "bodyId": pa.int64(),
    "superclass": pa.string(),
    "type": pa.string(),
    "instance": pa.string(),
    "somaSide": pa.string(),
    "rootSide": pa.string(),
    "assignedOlHex1": pa.float64(),
    "assignedOlHex2": pa.float64(),
    "somaLocation": pa.list_(pa.float64()),
}
TRANSMITTER_COLUMNS = {"body": pa.int64(), "consensus_nt": pa.string()}
WEIGHT_COLUMNS = {"body_pre": pa.int64(), "body_post": pa.int64(), "weight": pa.int64()}
RETINA_COLUMNS = ("rootSide", "assignedOlHex1", "assignedOlHex2")
OPTIONAL_COLUMNS = (*RETINA_COLUMNS, "somaSide", "somaLocation")
ID_COLUMNS = ("bodyId", "body", "body_pre", "body_post")

MIN_MATCH_FRACTION = 0.5  # below this, a table's IDs are taken to belong to another graph
ID_MISMATCH_ADVICE = "use tables of one release, with IDs not rounded by float64 or a spreadsheet"
HEADER_BYTES = 4_096
GZIP_MAGIC = b"\x1f\x8b"


class CsvFormat(NamedTuple):
    """Maps column names of an export to MaleCNS names. A header must have all `required` ones."""

    required: dict[str, str]
    optional: dict[str, str]


NEUPRINT_EDGE_COLUMNS = {"bodyId_pre": "body_pre", "bodyId_post": "body_post", "weight": "weight"}
CSV_FORMATS = {  # the first match counts
    "neuPrint ROI connections": CsvFormat(NEUPRINT_EDGE_COLUMNS | {"roi": "roi"}, {}),
    "neuPrint connections": CsvFormat(NEUPRINT_EDGE_COLUMNS, {}),
    "neuPrint neurons": CsvFormat(
        {"bodyId": "bodyId", "type": "type"},
        {"instance": "instance", "somaSide": "somaSide", "consensusNt": "consensus_nt"},
    ),
    "Codex connections": CsvFormat(
        {"pre_root_id": "body_pre", "post_root_id": "body_post", "syn_count": "weight"},
        {"nt_type": "consensus_nt"},
    ),
    "Codex neurons": CsvFormat({"root_id": "bodyId", "nt_type": "consensus_nt"}, {}),
    "Codex classification": CsvFormat(
        {"root_id": "bodyId", "super_class": "super_class", "side": "somaSide"}, {}
    ),
    "Codex cell types": CsvFormat({"root_id": "bodyId", "primary_type": "type"}, {}),
}


@dataclass(frozen=True)
class Tables:
    """A connectome's rows. The paths are named in error messages."""

    annotations: pa.Table
    transmitters: pa.Table
    weights: Iterable[pa.RecordBatch]
    annotations_path: Path
    transmitters_path: Path
    weights_path: Path


def find_table_files(directory: Path) -> dict[str, Path]:
    """Return the tables in `directory`, by Feather file name or by key of `CSV_FORMATS`."""
    if not directory.is_dir():
        raise InputError(
            f"{directory} is not a directory; pass --connectome the directory with the tables, "
            "which scripts/download_connectome.py fetches"
        )
    files = {name: directory / name for name in FEATHER_FILES if (directory / name).is_file()}
    if not files:
        return _find_csv_files(directory)
    for name in (ANNOTATIONS_FILE, WEIGHTS_FILE):
        if name not in files:
            raise InputError(
                f"{directory / name} is missing; pass --connectome the directory with all three "
                "tables, which scripts/download_connectome.py fetches"
            )
    return files


def read_tables(files: dict[str, Path]) -> Tables:
    """Read the result of `find_table_files`. Feather weights are read as they are iterated."""
    if WEIGHTS_FILE not in files:
        return _read_csv_tables(files)
    transmitters_path = files[WEIGHTS_FILE].with_name(TRANSMITTERS_FILE)
    transmitters = pa.schema(TRANSMITTER_COLUMNS).empty_table()
    if TRANSMITTERS_FILE in files:
        transmitters = pa.Table.from_batches(_read_feather(transmitters_path, TRANSMITTER_COLUMNS))
    return Tables(
        pa.Table.from_batches(_read_feather(files[ANNOTATIONS_FILE], ANNOTATION_COLUMNS)),
        transmitters,
        _read_feather(files[WEIGHTS_FILE], WEIGHT_COLUMNS),
        files[ANNOTATIONS_FILE],
        transmitters_path,
        files[WEIGHTS_FILE],
    )


def check_unique_ids(path: Path, body_ids: np.ndarray) -> None:
    """Raise `InputError` if the table at `path` has two rows for one of `body_ids`."""
    unique_ids, row_counts = np.unique(body_ids, return_counts=True)
    if (repeated_ids := unique_ids[row_counts > 1]).size:
        raise InputError(f"{path} lists body {repeated_ids[0]} more than once; keep one row")


def _read_feather(path: Path, columns: dict[str, pa.DataType]) -> Iterator[pa.RecordBatch]:
    """Yield an empty batch and then the file's batches, with `columns` cast to their types."""
    try:
        # A memory-mapped file would count in full towards the resident memory of the process.
        with pa.OSFile(str(path)) as file:
            reader = pa.ipc.open_file(file)
            types = {column.name: column.type for column in reader.schema}
            for name in columns:
                if name not in types and name not in OPTIONAL_COLUMNS:
                    raise InputError(f"{path} has no column {name!r}; export it with that column")
            names = [name for name in columns if name in types]
            # Positions are only plotted, so ones that were exported as text are not an error.
            if "somaLocation" in names and not pa.types.is_nested(types["somaLocation"]):
                names.remove("somaLocation")
            yield pa.RecordBatch.from_pylist([], pa.schema({name: columns[name] for name in names}))
            batch_count = reader.num_record_batches
            for index in trange(batch_count, desc="importing", delay=2, leave=False, disable=None):
                batch = reader.get_batch(index)
                yield pa.record_batch(
                    {name: _cast_column(path, name, batch[name], columns[name]) for name in names}
                )
    except (pa.ArrowException, OSError) as error:
        raise InputError(
            f"{path} is not a readable Feather table ({error}); download or export it again"
        ) from error


def _cast_column(path: Path, name: str, values: pa.Array, dtype: pa.DataType) -> pa.Array:
    if dtype == pa.int64() and values.null_count:
        raise InputError(f"{path} has empty values in column {name!r}; fill or remove those rows")
    if name in ID_COLUMNS and pa.types.is_floating(values.type):
        ids = values.to_numpy()
        largest_id = np.abs(ids).max(initial=0)
        if np.spacing(largest_id) > 1:
            raise InputError(
                f"{path} stores column {name!r} as {ids.dtype}, which has rounded its "
                f"{len(f'{largest_id:.0f}')}-digit IDs; export it again from the source as int64"
            )
    try:
        return values.cast(dtype)
    except pa.ArrowException as error:
        raise InputError(
            f"{path} has a value in column {name!r} that is not {dtype} ({error}); correct it"
        ) from error


def _open_csv(path: Path) -> pa.NativeFile:
    # Browsers rename and decompress downloads, so the file name does not tell the compression.
    with path.open("rb") as file:
        is_gzip = file.read(len(GZIP_MAGIC)) == GZIP_MAGIC
    return pa.input_stream(path, compression="gzip" if is_gzip else None)


def _read_first_lines(path: Path) -> str:
    """Return the start of the file, in lower case."""
    try:
        with _open_csv(path) as stream:
            return stream.read(HEADER_BYTES).decode("utf-8-sig", "replace").lower()
    except OSError as error:
        raise InputError(f"{path} is not readable ({error}); download it again") from error


def _parse_header(text: str) -> list[str]:
    return [name.strip() for name in next(csv.reader(text.splitlines()[:1]), [])]


def _match_csv_format(column_names: list[str]) -> str | None:
    for format_name, csv_format in CSV_FORMATS.items():
        if all(name.lower() in column_names for name in csv_format.required):
            return format_name
    return None


def _find_csv_files(directory: Path) -> dict[str, Path]:
    files: dict[str, Path] = {}
    for path in sorted(path for path in directory.iterdir() if path.is_file()):
        text = _read_first_lines(path)
        if format_name := _match_csv_format(_parse_header(text)):
            if files.setdefault(format_name, path) != path:
                raise InputError(
                    f"{files[format_name]} and {path.name} both hold {format_name}; "
                    "move one out of the directory"
                )
        # Ignoring a table that was saved differently would silently drop its types or signs.
        elif ".csv" in path.name.lower() and (
            format_name := _match_csv_format(re.findall(r"\w+", text.replace("\0", "")))
        ):
            raise InputError(
                f"{path} seems to hold {format_name}, but does not start with a comma-separated "
                "UTF-8 header; use the file as it was exported"
            )
    if "neuPrint connections" in files:  # the same synapses, which must not count twice
        files.pop("neuPrint ROI connections", None)
    edge_files = [path.name for name, path in files.items() if name.endswith("connections")]
    if len(edge_files) > 1:
        raise InputError(f"{directory} has edges in {' and '.join(edge_files)}; keep one export")
    if not edge_files:
        raise InputError(
            f"{directory} has neither {WEIGHTS_FILE} nor a CSV file with the columns "
            "bodyId_pre,bodyId_post,weight (neuPrint) or pre_root_id,post_root_id,syn_count "
            "(Codex); add the tables, or run scripts/download_connectome.py"
        )
    return files


def _read_csv(path: Path, csv_format: CsvFormat) -> pa.Table:
    """Return the columns of `csv_format` that the file has, under their MaleCNS names."""
    header = _parse_header(_read_first_lines(path))
    renames = {
        name.lower(): new_name
        for name, new_name in (csv_format.required | csv_format.optional).items()
        if name.lower() in header
    }
    numeric_types = dict.fromkeys(ID_COLUMNS, pa.int64()) | {"weight": pa.float64()}
    convert_options = pa.csv.ConvertOptions(
        include_columns=list(renames),
        column_types={name: numeric_types.get(renames[name], pa.string()) for name in renames},
        strings_can_be_null=True,
    )
    try:
        with _open_csv(path) as stream:
            read_options = pa.csv.ReadOptions(column_names=header, skip_rows=1)
            table = pa.csv.read_csv(stream, read_options, convert_options=convert_options)
    except (pa.ArrowException, OSError) as error:
        advice = "download it again"
        if "int64" in str(error):
            advice = "IDs must be exact integers, which a spreadsheet or float64 does not keep"
        raise InputError(f"{path} is not a valid CSV table ({error}); {advice}") from error
    # Spreadsheets append rows of empty fields.
    table = table.filter(reduce(pc.or_, map(pc.is_valid, table.columns)))
    columns = {new_name: table[name] for name, new_name in renames.items()}
    for name, new_name in renames.items():
        if new_name in numeric_types:
            columns[new_name] = _cast_column(path, name, table[name], pa.int64())
    return pa.table(columns)


def _read_csv_tables(files: dict[str, Path]) -> Tables:
    """Join an export's tables. Every ID in any of them is a cell."""
    edges_path = next(path for name, path in files.items() if name.endswith("connections"))
    cell_tables = {path: _read_csv(path, CSV_FORMATS[name]) for name, path in files.items()}
    edges = cell_tables.pop(edges_path)
    if not len(edges):
        raise InputError(f"{edges_path} has no edges; export it again")
    connected_ids = np.union1d(pc.unique(edges["body_pre"]), pc.unique(edges["body_post"]))
    body_ids = connected_ids
    for path, table in cell_tables.items():
        table_ids = table["bodyId"].to_numpy()
        check_unique_ids(path, table_ids)
        match_count = np.isin(table_ids, connected_ids).sum()
        if match_count < MIN_MATCH_FRACTION * min(len(table_ids), len(connected_ids)):
            raise InputError(
                f"only {match_count:,} of the {len(table_ids):,} IDs in {path} occur in "
                f"{edges_path.name}; {ID_MISMATCH_ADVICE}"
            )
        body_ids = np.union1d(body_ids, table_ids)

    empty_column = pa.nulls(len(body_ids), pa.string())
    columns = dict.fromkeys(("type", "instance", "consensus_nt"), empty_column)
    paths = dict.fromkeys(columns, edges_path.parent)
    for path, table in cell_tables.items():
        rows = pc.index_in(body_ids, table["bodyId"])
        for name in table.drop_columns("bodyId").column_names:
            columns[name] = table[name].take(rows)
            paths[name] = path
    transmitters = columns.pop("consensus_nt")
    if "consensus_nt" in edges.column_names:
        transmitters = pc.coalesce(transmitters, _find_majority_transmitters(edges, body_ids))
    return Tables(
        pa.table(columns | {"bodyId": body_ids, "superclass": pa.repeat("cell", len(body_ids))}),
        pa.table({"body": body_ids, "consensus_nt": transmitters}),
        edges.select(list(WEIGHT_COLUMNS)).to_batches(),
        paths["type"],
        paths["consensus_nt"],
        edges_path,
    )


def _find_majority_transmitters(edges: pa.Table, body_ids: np.ndarray) -> pa.Array:
    """Return the transmitter of most of each cell's outgoing synapses, or null if none has one."""
    edges = edges.filter(edges["consensus_nt"].is_valid())
    names = pc.unique(edges["consensus_nt"]).sort()
    if not len(names):
        return pa.nulls(len(body_ids), pa.string())
    rows = pc.index_in(edges["body_pre"], pa.array(body_ids)).to_numpy()
    columns = pc.index_in(edges["consensus_nt"], names).to_numpy()
    shape = (len(body_ids), len(names))
    totals = coo_array((edges["weight"].to_numpy(), (rows, columns)), shape=shape).toarray()
    return names.take(pa.array(totals.argmax(axis=1), mask=~totals.any(axis=1)))
