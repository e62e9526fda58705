"""Stored formats, atomic writes, and the checks that protect output files."""

import os
import stat

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as array_strategies

from common.checkpoints import read_checkpoint, write_checkpoint
from common.errors import InputError
from common.paths import reserve_outputs
from common.provenance import collect_provenance
from common.storage import (
    add_format_header,
    read_arrays,
    read_json,
    write_arrays,
    write_atomically,
    write_json,
)

JSON_VALUES = st.recursive(
    st.none() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(),
    lambda children: st.lists(children) | st.dictionaries(st.text(), children),
    max_leaves=8,
)
DTYPES = st.sampled_from([np.bool_, np.int16, np.int64, np.float16, np.float32, np.float64])
ARRAYS = array_strategies.arrays(DTYPES, array_strategies.array_shapes(min_side=0))


@given(value=JSON_VALUES, array=ARRAYS)
def test_stored_formats_round_trip(workspace, value, array):
    record = {"value": value}
    path = workspace / "round trip"
    write_json(path, "example", record)
    assert read_json(path, "example") == add_format_header("example", record)

    write_arrays(path, "example", record, {"array": array})
    stored_record, arrays = read_arrays(path, "example")
    assert stored_record["value"] == value
    np.testing.assert_array_equal(arrays["array"], array, strict=True)

    write_checkpoint(path, "example", {"tensor": torch.tensor(array), "text": str(value)})
    contents = read_checkpoint(path, "example")
    assert contents["text"] == str(value)
    np.testing.assert_array_equal(contents["tensor"], array, strict=True)


@pytest.mark.parametrize("read_file", [read_json, read_arrays, read_checkpoint])
@pytest.mark.parametrize("contents", [b"", b"PK\x03\x04 truncated", b'{"format": "other"}'])
def test_readers_name_corrupt_file(read_file, contents, tmp_path):
    (tmp_path / "result").write_bytes(contents)
    with pytest.raises(InputError, match="result is"):
        read_file(tmp_path / "result", "example")


def test_read_json_rejects_newer_format_version(tmp_path):
    (tmp_path / "result").write_text('{"format": "example", "format_version": 99}')
    with pytest.raises(InputError, match="version 99"):
        read_json(tmp_path / "result", "example")


def test_write_atomically_keeps_old_file_after_failure(tmp_path):
    path = tmp_path / "result.txt"
    path.write_text("old")
    with pytest.raises(ZeroDivisionError), write_atomically(path) as temporary_path:
        temporary_path.write_text("new")
        raise ZeroDivisionError
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


@pytest.mark.skipif(os.name == "nt", reason="it reads POSIX modes")
def test_write_atomically_stages_with_default_permissions(tmp_path):
    """Mode 0o700, as from mkdtemp, becomes an owner-only ACL that files inherit on Windows."""
    (tmp_path / "reference").mkdir()
    with write_atomically(tmp_path / "result") as temporary_path:
        temporary_path.touch()
        mode = stat.S_IMODE(temporary_path.parent.stat().st_mode)
    assert mode == stat.S_IMODE((tmp_path / "reference").stat().st_mode)


def test_reserve_outputs_protects_every_existing_path(tmp_path):
    paths = [tmp_path / "route.gpx", tmp_path / "route.png"]
    paths[1].touch()
    with pytest.raises(InputError, match=r"route\.png exists"):
        reserve_outputs(*paths, overwrite=False).__enter__()
    with reserve_outputs(*paths, overwrite=True), pytest.raises(InputError, match="another"):
        reserve_outputs(*paths, overwrite=True).__enter__()


def test_reserve_outputs_rejects_unwritable_directory(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match="cannot write to"):
        reserve_outputs(tmp_path / "file" / "weights.pt", overwrite=True).__enter__()


def test_provenance_omits_absolute_directories(monkeypatch, tmp_path):
    argv = ["run.py", f"--map={tmp_path / 'a.nav'}", str(tmp_path / "brain"), "maps/b.nav"]
    monkeypatch.setattr("sys.argv", argv)
    assert collect_provenance()["command"] == ["run.py", "--map=a.nav", "brain", "maps/b.nav"]
