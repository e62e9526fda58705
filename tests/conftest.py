"""Every test writes to a temporary workspace, and finds real data through DECISION_LAB_SHARED."""

import os
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import settings

from tests.forking import run_forked

ROOT = Path(__file__).resolve().parents[1]
SHARED = Path(os.environ.get("DECISION_LAB_SHARED", ROOT.parent / "shared")).resolve()

# common.paths reads this when it is imported, so the fixtures import `common` themselves.
_workspace = tempfile.TemporaryDirectory(prefix="decision lab ")
os.environ["DECISION_LAB_WORKSPACE"] = _workspace.name
# Two workers share the cores, so torch and NumPy get one thread, and Numba's must not spin.
os.environ |= {"OMP_NUM_THREADS": "1", "OMP_WAIT_POLICY": "PASSIVE"}

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")

SLOW_FILES = {"test_docs.py", "test_install.py", "test_sweep.py", "test_benchmark.py"}


def pytest_collection_modifyitems(items):
    """Start with the slow files, so that the two workers finish at about the same time."""
    items.sort(key=lambda item: item.path.name not in SLOW_FILES)


@pytest.fixture(scope="session", autouse=True)
def share_brains(tmp_path_factory, worker_id, workspace):
    """Return a function that lets a workspace reuse the brains that other tests have prepared."""
    base_directory = tmp_path_factory.getbasetemp()
    brains = (base_directory if worker_id == "master" else base_directory.parent) / "brains"
    brains.mkdir(exist_ok=True)

    def link_brains(other_workspace):
        link = other_workspace / "outputs/online/brains"
        link.parent.mkdir(parents=True)
        with suppress(OSError):  # Windows may deny links; the workspace then prepares its own
            link.symlink_to(brains)

    link_brains(workspace)
    return link_brains


@pytest.fixture(scope="session")
def shared_directory():
    if not (SHARED / "data").is_dir():
        pytest.skip(f"no real test data in {SHARED}; set DECISION_LAB_SHARED")
    return SHARED


@pytest.fixture(scope="session")
def opengl():
    """Skip a test where there is no OpenGL, except in CI."""
    from common.fly.renderer import OpenGLUnavailableError, create_gl_context

    try:
        create_gl_context().release()
    except OpenGLUnavailableError as error:
        if not os.environ.get("CI"):
            pytest.skip(f"no OpenGL ({error})")


@pytest.fixture(scope="session")
def replica():
    from common.fly.navmesh import load_map

    return load_map(None)


@pytest.fixture(scope="session")
def dust2(shared_directory):
    from common.fly.navmesh import load_map

    return load_map(shared_directory / "data" / "navmesh" / "cs2" / "de_dust2.json")


@pytest.fixture(scope="session")
def workspace():
    return Path(_workspace.name)


@pytest.fixture(scope="session")
def run_script(workspace):
    """Return a function that runs a script as a user would, and checks its exit status."""
    from common.processes import get_script_path, start_script

    def run_and_check(name, *arguments, status=0, **environment):
        script_workspace = Path(environment.pop("DECISION_LAB_WORKSPACE", workspace))
        if environment:  # libraries read their variables on import, so a fork would miss them
            with start_script(
                name,
                *arguments,
                workspace=script_workspace,
                environment=environment,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
            ) as process:
                streams = process.communicate()
            result = subprocess.CompletedProcess(process.args, process.returncode, *streams)
        else:
            argv = [str(get_script_path(name)), *map(str, arguments)]
            result = run_forked(argv, script_workspace)
        assert result.returncode == status, result.stderr
        if status == 2:
            assert len(result.stderr.splitlines()) == 1, result.stderr
        return result

    return run_and_check
