"""Versioned JSON and NPZ files, written atomically and read without unpickling."""

import hashlib
import json
import secrets
import shutil
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from .errors import InputError

FORMAT_VERSION = 1

Record = dict[str, Any]  # a JSON object without a schema; stored results use a TypedDict


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path, whose file or directory replaces `path` if the block succeeds.

    It is in a hidden directory, so that no glob finds what a killed process left incomplete.
    """
    # Not mkdtemp: on Windows, files moved out of its directory keep an owner-only ACL.
    staging_directory = path.parent / f".partial-{secrets.token_hex(4)}"
    staging_directory.mkdir(parents=True)
    temporary_path = staging_directory / path.name
    try:
        yield temporary_path
        if temporary_path.is_dir() and path.is_dir():
            path.rename(staging_directory / ".old")
        temporary_path.replace(path)
    finally:
        shutil.rmtree(staging_directory, ignore_errors=True)


def compute_file_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def compute_sha256(*parts: Any) -> str:
    """Hash arrays and JSON values, in order. Stored files are named by this: never change it."""
    hasher = hashlib.sha256()
    for part in parts:
        is_array = isinstance(part, np.ndarray)
        hasher.update(part.tobytes() if is_array else json.dumps(part, sort_keys=True).encode())
    return hasher.hexdigest()


def add_format_header(format_name: str, record: Mapping[str, Any]) -> Record:
    return {"format": format_name, "format_version": FORMAT_VERSION, **record}


def validate_format_header(path: Path, format_name: str, record: Any) -> Record:
    """Return `record` if its header names `format_name` and a version that this release reads."""
    if not isinstance(record, dict) or record.get("format") != format_name:
        raise InputError(f"{path} is not a {format_name} file; check the path")
    if record.get("format_version") != FORMAT_VERSION:
        raise InputError(
            f"{path} has format version {record.get('format_version')!r}, and this release "
            f"reads version {FORMAT_VERSION}; update Decision Lab"
        )
    return record


def write_text(path: Path, text: str) -> None:
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8", newline="\n")


def parse_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON ({error}); fix or export it again") from error


def write_json(
    path: Path, format_name: str, record: Mapping[str, Any], indent: int | None = 1
) -> None:
    contents = add_format_header(format_name, record)
    write_text(path, json.dumps(contents, indent=indent, allow_nan=False) + "\n")


def read_json(path: Path, format_name: str) -> Record:
    return validate_format_header(path, format_name, parse_json(path))


def write_arrays(
    path: Path,
    format_name: str,
    record: Mapping[str, Any],
    arrays: Mapping[str, Any],
    compress: bool = False,
) -> None:
    """Write an NPZ file of `arrays`, whose entry "record" is `record` as JSON text."""
    save_archive = np.savez_compressed if compress else np.savez
    with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        save_archive(file, record=json.dumps(add_format_header(format_name, record)), **arrays)


def read_arrays(
    path: Path, format_name: str, with_arrays: bool = True
) -> tuple[Record, dict[str, np.ndarray]]:
    """Return the record and, if `with_arrays`, the arrays of a file from `write_arrays`."""
    try:
        with np.load(path, allow_pickle=False) as archive:
            record = validate_format_header(path, format_name, json.loads(str(archive["record"])))
            names = [name for name in archive.files if with_arrays and name != "record"]
            return record, {name: archive[name] for name in names}
    except (ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"{path} is corrupt or not a {format_name} file; recreate it") from error
