"""The cache of results, and Numba's cache of kernels."""

import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from common.cache import (
    CacheKey,
    compute_source_digest,
    load_or_compute_arrays,
    load_or_compute_json,
)
from common.paths import ROOT


@pytest.fixture
def key(request):
    return CacheKey("example", {"test": request.node.name, "gain": 0.5}, code_version=1)


def test_cache_recomputes_only_when_key_changes(key):
    assert load_or_compute_json(key, lambda: "first") == "first"
    assert load_or_compute_json(key, lambda: "second") == "first"
    for change in ({"name": "other"}, {"inputs": key.inputs | {"gain": 0.6}}, {"code_version": 2}):
        assert load_or_compute_json(replace(key, **change), lambda: "changed") == "changed"


@pytest.mark.parametrize("kept_bytes", [0, 5, 200])
def test_array_cache_recovers_from_truncated_file(key, kept_bytes):
    expected = {"counts": np.arange(99, dtype=np.int16), "rates": np.ones((3, 5), np.float32)}
    load_or_compute_arrays(key, lambda: expected)
    path = key.get_path(".npy")
    path.write_bytes(path.read_bytes()[:kept_bytes])
    for name, array in load_or_compute_arrays(key, lambda: expected).items():
        np.testing.assert_array_equal(array, expected[name], strict=True)
        assert array.ctypes.data % 64 == 0


def test_array_cache_uses_file_that_another_process_has_mapped(key, monkeypatch):
    def deny_replacement(*_):
        raise PermissionError  # as Windows does while the target is mapped

    def compute_during_race():
        load_or_compute_arrays(key, lambda: {"values": np.array([1])})
        monkeypatch.setattr(Path, "replace", deny_replacement)
        return {"values": np.array([2])}

    assert load_or_compute_arrays(key, compute_during_race)["values"] == [1]


def test_source_digest_covers_subpackages_and_ignores_line_endings(tmp_path):
    path = tmp_path / "study" / "module.py"
    path.parent.mkdir()
    digests = []
    for source in (b"GAIN = 1\n", b"GAIN = 1\r\n", b"GAIN = 2\n"):
        path.write_bytes(source)
        digests.append(compute_source_digest(tmp_path))
    assert digests[0] == digests[1] != digests[2]


KERNEL_SOURCE = """
from typing import NamedTuple
from ..jit import njit
from .constants import GAIN

class Cell(NamedTuple):
    rate: int

@njit(cache=True)
def apply_gain(cell):
    return GAIN * cell.rate
"""


def test_kernel_cache_follows_import_name_and_imported_files(tmp_path):
    study = tmp_path / "decision_lab" / "common" / "study"
    study.mkdir(parents=True)
    shutil.copy(ROOT / "common" / "jit.py", study.parent)
    (study.parent / "__init__.py").touch()
    (study / "kernels.py").write_text(KERNEL_SOURCE)
    (study / "constants.py").write_text("GAIN = 2")

    def run_kernel(package, working_directory):
        program = (
            f"from {package}.study.kernels import *;"
            "print(apply_gain(Cell(3)), len(apply_gain.stats.cache_hits))"
        )
        output = subprocess.check_output([sys.executable, "-c", program], cwd=working_directory)
        return [int(value) for value in output.split()]

    assert run_kernel("common", tmp_path / "decision_lab") == [6, 0]
    (tmp_path / "decision_lab" / "__init__.py").touch()
    assert run_kernel("decision_lab.common", tmp_path) == [6, 0]
    assert run_kernel("decision_lab.common", tmp_path) == [6, 1]
    (study / "constants.py").write_text("GAIN = 10")
    assert run_kernel("decision_lab.common", tmp_path) == [30, 0]
