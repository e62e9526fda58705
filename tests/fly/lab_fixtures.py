"""Lab servers and maps for the tests of the lab and the showcase.

Tests both import this and load it as a plugin, hence PYTEST_DONT_REWRITE.
"""

import asyncio
import os
import re
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from threading import Thread
from typing import NamedTuple

import pytest
from aiohttp import web

from common.fly.calibration import load_or_prepare_brain
from common.fly.lab import Lab
from common.fly.versions import ExperimentContext
from common.processes import start_script
from scripts.serve_lab import LabServer, open_listening_socket
from tests.fly.rooms import write_json_mesh

# A name that must stay text in a page. Windows allows no angle brackets in a file's name.
HTML_NAME = "&lt;hall&gt;" if os.name == "nt" else "<img src=x onerror=alert(1)><!--<script>"


class CountingExecutor(ThreadPoolExecutor):
    job_count = 0

    def submit(self, *job):
        self.job_count += 1
        return super().submit(*job)


class RunningServer(NamedTuple):
    url: str
    port: int
    executor: CountingExecutor


def find_browser(name):
    """Return the path of a browser's executable. Outside CI, skip the test if there is none."""
    path = shutil.which(name)
    if not path and not os.environ.get("CI"):
        pytest.skip(f"{name} is not on PATH")
    return path


def create_lab(context):
    return Lab(context, load_or_prepare_brain(context.connectome, "cpu"))


def read_announced_url(process):
    for line in process.stdout:
        if match := re.search(r"http://\S+", line):
            return match[0]
    pytest.fail(f"the lab exited with status {process.wait()} before it was ready")


@contextmanager
def start_lab_process(*flags, environment=None):
    """Run serve_lab.py as a user does, and yield its URL."""
    options = {"environment": environment, "stdout": subprocess.PIPE}
    with start_script("serve_lab", "--port", 0, *flags, **options) as process:
        try:
            yield read_announced_url(process)
        finally:
            process.terminate()


@contextmanager
def start_server(context, port=0):
    """Serve the lab from a thread of this process."""
    listening_socket = open_listening_socket(port)
    port = listening_socket.getsockname()[1]
    loop = asyncio.new_event_loop()
    thread = Thread(target=loop.run_forever, daemon=True)
    thread.start()

    def run_coroutine(coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, loop).result()

    with CountingExecutor(1) as executor, ThreadPoolExecutor(1) as gif_executor:
        lab = executor.submit(create_lab, context).result()
        executor.submit(lab.warm_up).result()
        app = LabServer(lab, executor, gif_executor, port).create_app()
        runner = web.AppRunner(app, shutdown_timeout=1)
        run_coroutine(runner.setup())
        run_coroutine(web.SockSite(runner, listening_socket).start())
        try:
            yield RunningServer(f"http://127.0.0.1:{port}/", port, executor)
        finally:
            run_coroutine(runner.cleanup())
            loop.call_soon_threadsafe(loop.stop)
            thread.join()
            loop.close()


@pytest.fixture(scope="session")
def default_context():
    return ExperimentContext.load()


@pytest.fixture(scope="module")
def lab_server(default_context):
    with start_server(default_context) as server:
        yield server


@pytest.fixture(scope="session")
def hall_map(tmp_path_factory):
    """A hall of 25 x 10 m that has no weights, and an unreachable platform 5 m north of it."""
    path = tmp_path_factory.mktemp("maps") / f"{HTML_NAME}.json"
    return write_json_mesh(path, (0, 0, 1000, 400), (0, 600, 200, 800))
