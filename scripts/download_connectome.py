"""Download the MaleCNS v1.0 connectome (1.1 GB), verify it and import it.

    python scripts/download_connectome.py
    python scripts/run_online.py --connectome outputs/malecns

Writes three Feather tables, and neuron-interfaces.csv with the cells that are driven and read.
After an interruption, the same command resumes the download.
"""

import argparse
import shutil
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from http import HTTPStatus
from http.client import HTTPException
from pathlib import Path
from typing import NamedTuple
from urllib.error import HTTPError
from urllib.parse import urlsplit
from urllib.request import Request, urlopen

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from common import cli, paths
from common.errors import InputError
from common.fly.connectome import (
    MALECNS_DIGEST,
    MALECNS_LABEL,
    ROLES,
    Connectome,
    describe_connectome,
    load_connectome,
    write_interfaces,
)
from common.fly.connectome_formats import ANNOTATIONS_FILE, TRANSMITTERS_FILE, WEIGHTS_FILE
from common.storage import compute_file_sha256

from filelock import FileLock, Timeout
from tqdm import tqdm

BASE_URL = "https://storage.googleapis.com/flyem-male-cns/v1.0/connectome-data/flat-connectome/"
LICENSE_NOTICE = """\
MaleCNS v1.0 is by Janelia FlyEM, under the CC BY 4.0 license:
  https://creativecommons.org/licenses/by/4.0/
Please cite Berg et al., "Sexual dimorphism in the complete Drosophila male central nervous
system connectome", Cell 189:5504-5526 (2026), doi:10.1016/j.cell.2026.08.015"""
PUBLISHED_COUNTS = {
    "cells": 166_700,
    "edges": 25_582_938,
    "synapses": 124_177_617,
    "retina": 3_335,
    "lamina": 7_114,
    "epg": 46,
    "fc2": 92,
    "pfl3": 24,
    "pfl2": 12,
    "dna02": 2,
}
TIMEOUT_S = 30
RETRY_DELAYS_S = (1.0, 3.0, 9.0)  # after consecutive attempts that made no progress
RETRY_STATUSES = (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS)  # and all from 500
CHUNK_BYTES = 1 << 20


class RemoteFile(NamedTuple):
    name: str
    size: int  # bytes
    sha256: str

    def matches_file(self, path: Path) -> bool:
        has_size = path.is_file() and path.stat().st_size == self.size
        return has_size and compute_file_sha256(path) == self.sha256


RELEASE_FILES = (
    RemoteFile(
        ANNOTATIONS_FILE,
        14_483_314,
        "2177e246113e4cfbf1e7772ec37c6da1955ff22e8063d0b1f833101f99a9a3b2",
    ),
    RemoteFile(
        TRANSMITTERS_FILE,
        43_282_834,
        "95c9289220663abeb3409f3ad9e5a7f8a53f8093f5139d15502cd08da8879621",
    ),
    RemoteFile(
        WEIGHTS_FILE,
        1_051_241_946,
        "e35da783d1c686b2b58b3b87cd6a403ae43bfcfba8bff28e08ef752c1a56afc1",
    ),
)


class RetryableError(Exception):
    """A transfer failed, and another attempt may succeed."""


def download_files(base_url: str, files: Sequence[RemoteFile], directory: Path) -> list[Path]:
    """Download the `files` that `directory` lacks, and return their paths."""
    paths.check_writable(directory)
    try:
        with FileLock(directory / ".download.lock", blocking=False):
            missing_files = find_missing_files(files, directory)
            required_bytes = sum(
                file.size - get_file_size(get_partial_path(file, directory))
                for file in missing_files
            )
            if required_bytes > (free_bytes := shutil.disk_usage(directory).free):
                raise InputError(
                    f"{directory} has {free_bytes / 1e6:,.0f} MB free and the download needs "
                    f"{required_bytes / 1e6:,.0f} MB; free some space or choose another --out"
                )
            return [
                download_file(f"{base_url.rstrip('/')}/{file.name}", file, directory)
                for file in missing_files
            ]
    except Timeout as error:
        raise InputError(f"another download is writing to {directory}; let it finish") from error


def find_missing_files(files: Sequence[RemoteFile], directory: Path) -> list[RemoteFile]:
    """Raise `InputError` for an existing file with other contents: the user may have edited it."""
    for file in files:
        path = directory / file.name
        if path.exists() and not file.matches_file(path):
            raise InputError(f"{path} is not the official file; move it or choose another --out")
    return [file for file in files if not (directory / file.name).exists()]


def get_partial_path(file: RemoteFile, directory: Path) -> Path:
    return directory / f"{file.name}.part"


def get_file_size(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0


def download_file(url: str, file: RemoteFile, directory: Path) -> Path:
    """Resume the partial file until it is complete, verify it and rename it."""
    partial_path = get_partial_path(file, directory)
    max_size = get_file_size(partial_path)
    retry_delays = iter(RETRY_DELAYS_S)
    while get_file_size(partial_path) < file.size:
        try:
            append_response(url, file, partial_path)
        except RetryableError as error:
            size = get_file_size(partial_path)
            if size > max_size:
                max_size = size
                retry_delays = iter(RETRY_DELAYS_S)
            elif (delay_s := next(retry_delays, None)) is not None:
                time.sleep(delay_s)
            else:
                raise InputError(
                    f"{url} keeps failing ({error}); check the connection, then the same command "
                    f"resumes from byte {size:,}"
                ) from error
    if not file.matches_file(partial_path):
        partial_path.unlink()
        raise InputError(
            f"{url} arrived with the wrong size or SHA-256 and was discarded; "
            "try again, or pass another --base-url"
        )
    return partial_path.replace(directory / file.name)


def append_response(url: str, file: RemoteFile, partial_path: Path) -> None:
    """Request the bytes that `partial_path` lacks, and write them until the connection closes."""
    with translate_network_errors(url):
        request = Request(url, headers={"Range": f"bytes={get_file_size(partial_path)}-"})
        response = urlopen(request, timeout=TIMEOUT_S)
    # A server that ignores the Range header sends the whole file again.
    mode = "ab" if response.status == HTTPStatus.PARTIAL_CONTENT else "wb"
    with response, partial_path.open(mode) as output:
        if response.length is not None and output.tell() + response.length != file.size:
            raise InputError(
                f"{url} has {output.tell() + response.length:,} bytes instead of {file.size:,}; "
                "pass another --base-url"
            )
        style = {"unit": "B", "unit_scale": True, "leave": False, "disable": None}
        with tqdm(desc=file.name[:22], total=file.size, initial=output.tell(), **style) as progress:
            while output.tell() < file.size:
                with translate_network_errors(url):
                    chunk = response.read1(CHUNK_BYTES)
                if not chunk:
                    raise RetryableError("the connection closed early")
                progress.update(output.write(chunk))


@contextmanager
def translate_network_errors(url: str) -> Iterator[None]:
    """Wrap only network calls: a full disk is also an `OSError`, but must not be retried."""
    try:
        yield
    except (OSError, HTTPException) as error:
        if isinstance(error, HTTPError) and error.code < 500 and error.code not in RETRY_STATUSES:
            raise InputError(
                f"{url} returned {error.code} {error.reason}; pass another --base-url"
            ) from error
        raise RetryableError(error) from error


def compare_with_release(connectome: Connectome) -> list[str]:
    """Describe the digest, totals and interface counts that differ from those of MaleCNS v1.0."""
    counts = {
        "cells": connectome.cell_count,
        "edges": connectome.edge_count,
        "synapses": connectome.synapse_count,
        **{role: len(getattr(connectome.interfaces, role)) for role in ROLES},
    }
    differences = [
        f"{name} {counts[name]:,} (published: {published_count:,})"
        for name, published_count in PUBLISHED_COUNTS.items()
        if counts[name] != published_count
    ]
    if connectome.digest != MALECNS_DIGEST:
        differences.append(f"digest {connectome.digest[:16]} (expected: {MALECNS_DIGEST[:16]})")
    return differences


def parse_http_url(text: str) -> str:
    parts = urlsplit(text)
    if parts.scheme not in ("http", "https") or not parts.hostname or not text.isascii():
        raise argparse.ArgumentTypeError(f"{text!r} is not an http:// or https:// URL")
    return text


def main() -> None:
    parser = cli.ArgumentParser(__doc__)
    parser.add_argument(
        "--out",
        type=Path,
        default=paths.OUTPUTS / "malecns",
        metavar="DIR",
        help="(default: outputs/malecns)",
    )
    parser.add_argument(
        "--base-url",
        type=parse_http_url,
        default=BASE_URL,
        metavar="URL",
        help="a mirror (default: the official server)",
    )
    args = parser.parse_args()

    print(LICENSE_NOTICE, end="\n\n", flush=True)
    downloaded_paths = download_files(args.base_url, RELEASE_FILES, args.out)
    print(f"all three tables in {args.out} have the published size and SHA-256", flush=True)
    connectome = load_connectome(args.out)
    if differences := compare_with_release(connectome):
        print(
            f"warning: the imported graph is not {MALECNS_LABEL}: {'; '.join(differences)}",
            file=sys.stderr,
        )
    print(describe_connectome(connectome))
    cli.report_files(*downloaded_paths, write_interfaces(connectome))


if __name__ == "__main__":
    cli.run_main(main)
