"""Dependency groups: which one provides a module, and how to install it. Standard library only."""

import atexit
import importlib
import importlib.util
import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from .errors import MissingDependencyError
from .paths import ROOT

AUTO_INSTALL_VARIABLE = "DECISION_LAB_AUTO_INSTALL"  # set by start.py and start-lab.ps1

# The import names of the packages in requirements-GROUP.txt. Any other belongs to the base.
OPTIONAL_MODULES = {
    "training": ("torch", "stable_baselines3"),
    "simulations": ("minigrid", "mujoco", "imageio"),
    "routes": ("rasterio", "affine", "onnx", "onnxscript", "onnxruntime"),
    "dev": ("playwright", "skimage", "tcod", "psutil", "brian2"),
    "ray": ("ray",),
    "sbx": ("sbx",),
    "tensorrt": ("tensorrt",),
}


def find_group(module_name: str | None) -> str:
    """Return the dependency group that provides the top-level module `module_name`."""
    groups = (group for group, names in OPTIONAL_MODULES.items() if module_name in names)
    return next(groups, "base")


def format_install_command(group: str) -> str:
    """Return the shell command that installs `group` for this interpreter."""
    requirements_path = ROOT / f"requirements-{group}.txt"
    pip_install = subprocess.list2cmdline([sys.executable, "-m", "pip", "install"])
    if not requirements_path.exists():  # an installed package
        extra = "" if group == "base" else f"[{group}]"
        return f'{pip_install} "decision-lab{extra}"'
    if Path(sys.prefix).resolve() == ROOT / ".venv":
        return f"python scripts/start.py setup {group}"
    return f'{pip_install} -r "{requirements_path}"'


def convert_import_error(error: ModuleNotFoundError) -> MissingDependencyError:
    command = format_install_command(find_group(error.name))
    return MissingDependencyError(f"{error.name} is not installed; run: {command}")


def is_missing_package(error: ModuleNotFoundError) -> bool:
    """Return whether `error` means that a whole package is absent, not that one is broken."""
    return bool(error.name) and "." not in str(error.name)


def install_and_restart(module_name: str | None) -> None:
    """Under start.py, install the optional group of `module_name` and run this command again.

    Return only if that does not apply, or if the module is still missing afterwards.
    """
    group = find_group(module_name)
    if group == "base" or not os.environ.get(AUTO_INSTALL_VARIABLE):
        return
    from filelock import FileLock

    with FileLock(Path(sys.prefix, "install.lock")):  # a sweep's jobs may all need it at once
        subprocess.call([sys.executable, ROOT / "scripts" / "start.py", "setup", group])
    importlib.invalidate_caches()
    if not importlib.util.find_spec(str(module_name)):
        return
    argv = [sys.executable, *sys.orig_argv[1:]]
    sys.stdout.flush()
    if os.name == "nt":  # where exec does not wait for the new process
        sys.exit(subprocess.call(argv))
    atexit._run_exitfuncs()  # exec would skip them, and leak multiprocessing's semaphores
    os.execv(sys.executable, argv)


def preload_triton() -> None:
    """Call this before loading OpenGL. The process crashes if Mesa's LLVM loads before Triton's.

    Torch's optimizers import Triton wherever it is installed, which on Linux is the default.
    """
    with suppress(ImportError):
        importlib.import_module("triton")
