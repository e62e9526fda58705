"""Create .venv if needed, then run a command in it. This file needs only the standard library.

python scripts/start.py                   the main job: V7 walks the Dust2 replica
python scripts/start.py NAME [FLAGS]      scripts/NAME.py; add --help to see its flags
python scripts/start.py test [FLAGS]      the tests; the flags go to pytest
python scripts/start.py setup [GROUP...]  install these dependency groups (default: all studies)

A command starts with the base packages, and installs another group when it first needs one.
"""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any, NoReturn

SCRIPTS = Path(__file__).resolve().parent
ROOT = SCRIPTS.parent
VENV = ROOT / ".venv"
VENV_PYTHON = VENV / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
MAIN_JOB = "run_online"
STUDY_GROUPS = ["training", "simulations", "routes"]
TEST_GROUPS = [*STUDY_GROUPS, "dev", "notebooks", "ray"]
AUTO_INSTALL_VARIABLE = "DECISION_LAB_AUTO_INSTALL"  # read by common/dependencies.py


def exit_with_error(message: str) -> NoReturn:
    print(f"error: {message}", file=sys.stderr)
    sys.exit(2)


def run_program(argv: list[str], **options: Any) -> int:
    """Return the program's exit status. Ctrl-C reaches it too, so it prints the message."""
    try:
        return subprocess.call(argv, **options)
    except KeyboardInterrupt:
        sys.exit(130)


def parse_command(builtin_names: tuple[str, ...] = ()) -> tuple[str, list[str]]:
    """Return the command's name and arguments. Flags without a name belong to the main job."""
    names = [*builtin_names, *sorted({path.stem for path in SCRIPTS.glob("*.py")} - {"start"})]
    arguments = sys.argv[1:]
    if arguments[:1] in (["-h"], ["--help"]):
        print(f"{__doc__}\nNames: {', '.join(names)}")
        sys.exit()
    if not arguments or arguments[0].startswith("-"):
        return MAIN_JOB, arguments
    name = arguments[0].removesuffix(".py")
    if name not in names:
        exit_with_error(f"there is no command {name!r}; choose one of {', '.join(names)}")
    return name, arguments[1:]


def check_interpreter(interpreter: list[str], imports: str, condition: str) -> bool:
    """Return whether `interpreter` exists, can import `imports`, and finds `condition` true."""
    if not shutil.which(interpreter[0]):
        return False
    argv = [*interpreter, "-c", f"import {imports}; raise SystemExit(not ({condition}))"]
    return subprocess.call(argv, stderr=subprocess.DEVNULL) == 0


def create_venv() -> None:
    """Create .venv with the Python version in .python-version, unless it is already usable."""
    version = (ROOT / ".python-version").read_text(encoding="utf-8-sig").strip()
    has_version = f"sys.version.startswith('{version}.')"
    if check_interpreter([str(VENV_PYTHON)], "sys, pip", has_version):
        return
    if check_interpreter([str(VENV_PYTHON)], "sys", f"not {has_version}"):
        exit_with_error(f"{VENV} is not from Python {version}; remove it, and run this again")
    for interpreter in ([sys.executable], [f"python{version}"], ["py", f"-{version}"]):
        if check_interpreter(interpreter, "sys", has_version):
            if run_program([*interpreter, "-m", "venv", str(VENV)]):
                exit_with_error(f"could not create {VENV}; fix the error reported above")
            return
    exit_with_error(f"the packages need Python {version}; install it, and run this again")


def find_site_packages() -> list[Path]:
    """Return the site-packages directory of .venv, or an empty list before it is created."""
    return [*VENV.glob("Lib/site-packages"), *VENV.glob("lib/python*/site-packages")]


def read_requirements(group: str) -> list[str]:
    text = (ROOT / f"requirements-{group}.txt").read_text(encoding="utf-8-sig")
    lines = (line.partition("#")[0].strip() for line in text.splitlines())
    return [line for line in lines if line]


def get_package_name(requirement: str) -> str:
    """Return the name in a requirement, spelled as in a .dist-info directory's name."""
    return re.split(r"[^\w.-]", requirement)[0].lower().replace("-", "_")


def get_stamp_path(group: str) -> Path:
    """Return the file that lists the requirements with which `group` was last installed."""
    return VENV / f"installed-{group}.txt"


def is_installed(group: str) -> bool:
    """Return whether `group` is unchanged since its installation and no package was removed."""
    requirements = read_requirements(group)
    stamp_path = get_stamp_path(group)
    if not stamp_path.exists() or stamp_path.read_text("utf-8").splitlines() != requirements:
        return False
    installed_names = {
        path.name.partition("-")[0].lower()
        for directory in find_site_packages()
        for path in directory.glob("*.dist-info")
    }
    return installed_names.issuperset(map(get_package_name, requirements))


def install_groups(groups: list[str]) -> None:
    """Install the base and `groups` into .venv, unless they are already there."""
    pending_groups = [group for group in ["base", *groups] if not is_installed(group)]
    if not pending_groups:
        return
    print(f"installing into {VENV}: {', '.join(pending_groups)}", file=sys.stderr)
    create_venv()
    requirements = [line for group in pending_groups for line in read_requirements(group)]
    # On Windows, an upgrade from PyPI would replace a CUDA build of torch with a CPU build.
    if check_interpreter([str(VENV_PYTHON)], "torch", "torch.version.cuda"):
        requirements = [line for line in requirements if get_package_name(line) != "torch"]
    # Byte-compiling would take most of the time, and most modules are never imported.
    pip = [str(VENV_PYTHON), "-m", "pip", "install", "--no-compile", "--disable-pip-version-check"]
    if run_program([*pip, *requirements], stdout=sys.stderr):
        exit_with_error("pip failed; fix the error reported above, and run this again")
    for directory in find_site_packages():
        # This makes `import decision_lab` work. The path is relative, so a copy imports itself.
        (directory / "decision_lab.pth").write_text(os.path.relpath(ROOT, directory), "utf-8")
    for group in pending_groups:
        get_stamp_path(group).write_text("\n".join(read_requirements(group)), "utf-8")


def launch_script(interpreter: str, name: str, arguments: list[str]) -> NoReturn:
    argv = [interpreter, str(SCRIPTS / f"{name}.py"), *arguments]
    if os.name != "nt":  # so that signals reach the script; on Windows, exec does not wait for it
        os.execv(interpreter, argv)
    sys.exit(run_program(argv))


def main() -> None:
    name, arguments = parse_command(("test", "setup"))
    known_groups = sorted(path.stem.partition("-")[2] for path in ROOT.glob("requirements-*.txt"))
    if name == "setup":
        if not set(arguments) <= set(known_groups):
            exit_with_error(f"setup takes these dependency groups: {', '.join(known_groups)}")
        install_groups(arguments or STUDY_GROUPS)
    elif name == "test":
        install_groups(TEST_GROUPS)
        sys.exit(run_program([str(VENV_PYTHON), "-m", "pytest", *arguments], cwd=ROOT))
    else:
        install_groups([group for group in STUDY_GROUPS if get_stamp_path(group).exists()])
        os.environ[AUTO_INSTALL_VARIABLE] = "1"
        launch_script(str(VENV_PYTHON), name, arguments)


def run_installed() -> None:
    """The entry point of the `decision-lab` command, whose packages pip has installed."""
    launch_script(sys.executable, *parse_command())


if __name__ == "__main__":
    main()
