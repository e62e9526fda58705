"""Check this Python's packages, OpenGL renderer, CUDA and threads, and print a fix for each.

    python scripts/check_setup.py

It changes nothing, and runs even where no package is installed. The main job needs only the base
packages.
"""

import os
import re
import shutil
import sys
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from common import cli
from common.dependencies import find_group, format_install_command
from common.paths import ROOT
from common.processes import THREAD_LIMIT_VARIABLES

GPU_GUIDE = "python-gpu.exe.md"


class CheckResult(NamedTuple):
    status: str
    fix: str = ""


def check_group(requirements_path: Path, group: str) -> CheckResult:
    names = re.findall(r"^\w[\w.-]*", requirements_path.read_text("utf-8-sig"), re.MULTILINE)
    missing_names = [name for name in names if not any(metadata.distributions(name=name))]
    if not missing_names:
        return CheckResult("installed")
    return CheckResult(f"missing {', '.join(missing_names)}", format_install_command(group))


def check_opengl() -> CheckResult:
    from common.fly.renderer import (
        OPENGL_INSTALL_HINT,
        OpenGLUnavailableError,
        create_gl_context,
        is_software_renderer,
    )

    try:
        context = create_gl_context()
    except OpenGLUnavailableError as error:
        return CheckResult(f"none ({error})", OPENGL_INSTALL_HINT)
    renderer = context.info["GL_RENDERER"]
    if is_software_renderer(context):
        return CheckResult(f"{renderer}, which is a software renderer", OPENGL_INSTALL_HINT)
    if shutil.which("nvidia-smi") and "nvidia" not in context.info["GL_VENDOR"].lower():
        return CheckResult(f"{renderer}, although there is an NVIDIA driver", f"see {GPU_GUIDE}")
    return CheckResult(renderer)


def check_cuda() -> CheckResult:
    import torch

    if torch.cuda.is_available():
        return CheckResult(f"{torch.cuda.get_device_name()}, with torch {torch.__version__}")
    if torch.version.cuda:
        return CheckResult(
            f"torch {torch.__version__} finds no device", "install or update the NVIDIA driver"
        )
    return CheckResult(
        f"torch {torch.__version__} is built without CUDA",
        f"with an NVIDIA GPU, install the CUDA build as {GPU_GUIDE} shows",
    )


def check_threads() -> CheckResult:
    import numba

    status = f"{numba.get_num_threads()} for Numba, on {os.cpu_count()} logical cores"
    limits = [name for name in THREAD_LIMIT_VARIABLES if name in os.environ]
    return CheckResult(status, f"unset {' and '.join(limits)} to use every core" if limits else "")


def check_browser() -> CheckResult:
    if path := shutil.which("chromium"):
        return CheckResult(path)
    return CheckResult("missing", "for the browser tests, put it on PATH")


def main() -> None:
    cli.ArgumentParser(__doc__).parse_args()
    results = {"Python": CheckResult(f"{sys.version.split()[0]} at {sys.executable}")}
    for path in sorted(ROOT.glob("requirements-*.txt")):  # an installed package has none
        group = path.stem.partition("-")[2]
        results[f"Group {group}"] = check_group(path, group)
    checks = {
        "OpenGL": check_opengl,
        "CUDA": check_cuda,
        "Threads": check_threads,
        "Chromium": check_browser,
    }
    for name, run_check in checks.items():
        try:
            results[name] = run_check()
        except ImportError as error:
            fix = format_install_command(find_group(error.name))
            results[name] = CheckResult(f"not checked ({error})", fix)
    for name, result in results.items():
        print(f"{name + ':':<20}{result.status}")
        if result.fix:
            print(f"{'':<20}fix: {result.fix}")


if __name__ == "__main__":
    cli.run_main(main)
