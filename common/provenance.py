"""How a result was produced: the command, the package versions and the hardware."""

import os
import platform
import sys
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path

import numba
from llvmlite.binding import get_host_cpu_name

from .storage import Record

PACKAGES = ("numpy", "scipy", "numba")


def collect_provenance(extra_packages: tuple[str, ...] = ()) -> Record:
    """Describe this process. The version of torch is included if torch has been imported."""
    packages = [*PACKAGES, *extra_packages]
    if "torch" in sys.modules:
        packages.append("torch")
    return {
        "command": [_remove_directory(argument) for argument in sys.argv],
        "date": datetime.now(UTC).isoformat(timespec="seconds"),
        "python": platform.python_version(),
        "packages": {name: version(name) for name in packages},
        "hardware": describe_hardware(),
    }


def describe_hardware() -> Record:
    hardware: Record = {
        "system": f"{platform.system()} {platform.machine()}",
        "cpu": get_host_cpu_name(),
        "cores": os.cpu_count(),
        "threads": numba.get_num_threads(),
    }
    torch = sys.modules.get("torch")
    if torch and torch.cuda.is_initialized():
        hardware["gpu"] = torch.cuda.get_device_name()
    return hardware


def _remove_directory(argument: str) -> str:
    """Results are shared, so an absolute path, also in --flag=PATH, keeps only its last part."""
    prefix = ""
    if argument.startswith("--") and "=" in argument:
        flag, argument = argument.split("=", 1)
        prefix = f"{flag}="
    return prefix + (Path(argument).name if Path(argument).is_absolute() else argument)
