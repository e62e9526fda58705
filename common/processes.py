"""Running a script from scripts/ in a child process."""

import os
import subprocess
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from .paths import ROOT

THREAD_LIMIT_VARIABLES = (
    "NUMBA_NUM_THREADS",
    "OMP_NUM_THREADS",
    "MKL_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
)


def get_script_path(name: str) -> Path:
    return ROOT / "scripts" / f"{name}.py"


def start_script(
    name: str,
    *arguments: object,
    workspace: Path | None = None,
    thread_count: int | None = None,
    environment: Mapping[str, str] | None = None,
    **popen_options: Any,
) -> subprocess.Popen[str]:
    """Start scripts/NAME.py with this interpreter. Any pipes carry text.

    Args:
        workspace: the working directory, which also receives outputs/ (default: inherited).
        thread_count: the limit for Numba, torch and BLAS (default: inherited).
        environment: variables to add to this process's.
    """
    variables = os.environ | {"PYTHONIOENCODING": "utf-8"}
    if workspace:
        variables["DECISION_LAB_WORKSPACE"] = str(workspace)
    if thread_count:
        variables |= dict.fromkeys(THREAD_LIMIT_VARIABLES, str(thread_count))
    return subprocess.Popen(
        [sys.executable, get_script_path(name), *map(str, arguments)],
        cwd=workspace,
        env=variables | dict(environment or {}),
        encoding="utf-8",
        errors="replace",
        **popen_options,
    )


def capture_script(
    argv: Iterable[str], thread_count: int, workspace: Path | None = None
) -> tuple[int, str]:
    """Run a script's name and arguments. Return its exit status, and stdout merged with stderr."""
    with start_script(
        *argv,
        workspace=workspace,
        thread_count=thread_count,
        environment={"TQDM_DISABLE": "1", "PYTHON_COLORS": "0"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    ) as process:
        output, _ = process.communicate()
    return process.returncode, output
