"""Runs a script in a fork of a process that has already imported the large libraries."""

import multiprocessing
import os
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path

# Not `common` itself, which reads the workspace's path when it is imported.
PRELOADED_MODULES = [
    "torch._dynamo",
    "stable_baselines3",
    "numba.np.linalg",
    "scipy.spatial",
    "scipy.sparse.csgraph",
    "matplotlib.figure",
    "matplotlib.backends.backend_agg",
]
multiprocessing.set_forkserver_preload(PRELOADED_MODULES)


def exec_script(argv, workspace, environment, stream_paths):
    os.chdir(workspace)
    os.environ.clear()
    os.environ.update(environment)
    for descriptor, path in enumerate(stream_paths, 1):
        os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT), descriptor)
    sys.argv[:] = argv
    runpy.run_path(argv[0], run_name="__main__")


def run_forked(argv, workspace):
    environment = os.environ | {"DECISION_LAB_WORKSPACE": str(workspace)}
    with tempfile.TemporaryDirectory() as directory:
        stream_paths = [Path(directory, "stdout"), Path(directory, "stderr")]
        process = multiprocessing.Process(
            target=exec_script, args=(argv, workspace, environment, stream_paths)
        )
        process.start()
        process.join()
        stdout, stderr = map(Path.read_text, stream_paths)
    return subprocess.CompletedProcess(argv, process.exitcode, stdout, stderr)
