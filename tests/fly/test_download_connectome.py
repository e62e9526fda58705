"""Downloads from a loopback server with configurable failures."""

import errno
import hashlib
import io
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from filelock import FileLock

from common.errors import InputError
from common.fly.connectome_formats import ANNOTATIONS_FILE, FEATHER_FILES
from scripts import download_connectome
from scripts.download_connectome import RemoteFile, download_files
from tests.fly.connectome_tables import build_model_rows, save_tables

CONTENT = np.random.default_rng(0).bytes(100_000)


def build_remote_file(name, content):
    return RemoteFile(name, len(content), hashlib.sha256(content).hexdigest())


FILE = build_remote_file("table.feather", CONTENT)


class RangeRequestHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        server = self.server
        offset = int(self.headers["Range"].removeprefix("bytes=").removesuffix("-"))
        server.requested_offsets.append(offset)
        content = server.files.get(self.path.removeprefix("/"))
        if server.error_statuses or content is None:
            self.send_error(server.error_statuses.pop() if server.error_statuses else 404)
            return
        body = content[offset:] if server.supports_ranges else content
        self.send_response(206 if server.supports_ranges else 200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body[: server.byte_limits.pop(0)] if server.byte_limits else body)

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(download_connectome, "RETRY_DELAYS_S", (0, 0))
    with HTTPServer(("127.0.0.1", 0), RangeRequestHandler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.files = {FILE.name: CONTENT}
        server.supports_ranges = True
        server.requested_offsets = []
        server.byte_limits = []  # the next responses are truncated to these lengths
        server.error_statuses = []
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir() if path.name[0] != "."}


def test_download_files_skips_complete_file(server, tmp_path):
    assert download_files(server.url, [FILE], tmp_path) == [tmp_path / FILE.name]
    assert download_files(server.url, [FILE], tmp_path) == []
    assert server.requested_offsets == [0]
    assert read_files(tmp_path) == {FILE.name: CONTENT}


def test_download_files_resumes_after_closed_connections(server, tmp_path):
    server.byte_limits = [10_000] * 5
    download_files(server.url, [FILE], tmp_path)
    assert server.requested_offsets == [0, 10_000, 20_000, 30_000, 40_000, 50_000]
    assert read_files(tmp_path) == {FILE.name: CONTENT}


def test_download_files_resumes_partial_file_of_failed_call(server, tmp_path):
    server.byte_limits = [30_000, 0, 0, 0]
    with pytest.raises(InputError, match="resumes from byte 30,000"):
        download_files(server.url, [FILE], tmp_path)
    assert read_files(tmp_path) == {f"{FILE.name}.part": CONTENT[:30_000]}
    download_files(server.url, [FILE], tmp_path)
    assert server.requested_offsets[-1] == 30_000
    assert read_files(tmp_path) == {FILE.name: CONTENT}


def test_download_files_restarts_if_server_ignores_range(server, tmp_path):
    server.supports_ranges = False
    server.byte_limits = [30_000]
    download_files(server.url, [FILE], tmp_path)
    assert server.requested_offsets == [0, 30_000]
    assert read_files(tmp_path) == {FILE.name: CONTENT}


def test_download_files_fails_if_retries_make_no_progress(server, tmp_path):
    server.supports_ranges = False
    server.byte_limits = [30_000] * 10
    with pytest.raises(InputError, match="keeps failing"):
        download_files(server.url, [FILE], tmp_path)


def test_download_files_retries_transient_http_errors(server, tmp_path):
    server.error_statuses = [503, 429]
    download_files(server.url, [FILE], tmp_path)
    assert read_files(tmp_path) == {FILE.name: CONTENT}


@pytest.mark.parametrize(
    ("content", "message"),
    [(CONTENT[::-1], "SHA-256"), (b"<html>Log in</html>", "19 bytes instead of 100,000")],
    ids=["same size", "other size"],
)
def test_download_files_discards_wrong_content(server, tmp_path, content, message):
    server.files[FILE.name] = content
    with pytest.raises(InputError, match=message):
        download_files(server.url, [FILE], tmp_path)
    assert not any(read_files(tmp_path).values())


def test_download_files_checks_free_space_before_any_request(server, tmp_path, monkeypatch):
    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=70_000))
    with pytest.raises(InputError, match="free some space"):
        download_files(server.url, [FILE], tmp_path)
    assert not server.requested_offsets
    (tmp_path / f"{FILE.name}.part").write_bytes(CONTENT[:30_000])  # the remainder fits
    assert download_files(server.url, [FILE], tmp_path) == [tmp_path / FILE.name]


def test_download_files_does_not_retry_full_disk(server, tmp_path, monkeypatch):
    class FullDiskFile(io.BytesIO):
        def write(self, _):
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(OSError) as raised:
        patch.setattr(Path, "open", lambda *_: FullDiskFile())
        download_files(server.url, [FILE], tmp_path)
    assert raised.value.errno == errno.ENOSPC
    assert server.requested_offsets == [0]


def test_download_files_keeps_edited_table(server, tmp_path):
    (tmp_path / FILE.name).write_bytes(b"edited")
    with pytest.raises(InputError, match="not the official file"):
        download_files(server.url, [FILE], tmp_path)
    assert read_files(tmp_path) == {FILE.name: b"edited"}


def test_download_files_rejects_locked_directory(server, tmp_path):
    with FileLock(tmp_path / ".download.lock"), pytest.raises(InputError, match="another download"):
        download_files(server.url, [FILE], tmp_path)


def test_script_reports_missing_file_in_one_line(server, run_script, tmp_path):
    arguments = ("--base-url", server.url, "--out", tmp_path)
    stderr = run_script("download_connectome", *arguments, status=2).stderr
    assert "404" in stderr and ANNOTATIONS_FILE in stderr
    assert server.requested_offsets == [0]
    assert read_files(tmp_path) == {}


def test_script_downloads_imports_and_prints_license(server, tmp_path, monkeypatch, capsys):
    server.files = read_files(save_tables(tmp_path / "served", *build_model_rows()))
    release_files = [build_remote_file(name, server.files[name]) for name in FEATHER_FILES]
    monkeypatch.setattr(download_connectome, "RELEASE_FILES", release_files)
    monkeypatch.setattr("sys.argv", ["", "--base-url", server.url, "--out", str(tmp_path / "out")])
    download_connectome.main()
    output = capsys.readouterr()
    assert read_files(tmp_path / "out") == server.files
    assert "CC BY 4.0" in output.out and "doi:10.1016/j.cell.2026.08.015" in output.out
    assert Path(output.out.splitlines()[-1].removeprefix("wrote ")).is_file()
    assert "cells 216 (published: 166,700)" in output.err and "lamina 0" in output.err
    assert "epg" not in output.err
