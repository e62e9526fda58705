"""Run a command once for each combination of some flags' values, locally or on a Ray cluster.

    python scripts/sweep.py --each shuffle-seed 1 2 3 -- run_online --control shuffled

Results go to the usual directories, and logs to outputs/sweeps/. Running the same sweep again
skips each job that succeeded, unless its inputs or the code have changed.
"""

import argparse
import glob
import logging
import math
import os
import re
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from functools import cache
from itertools import product
from pathlib import Path
from time import monotonic
from typing import Any, TypedDict

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from common import cli
from common.cache import compute_source_digest
from common.errors import InputError
from common.paths import ASSETS, OUTPUTS, ROOT, WORKSPACE, acquire_output_lock
from common.processes import capture_script, get_script_path, start_script
from common.storage import (
    compute_file_sha256,
    compute_sha256,
    read_json,
    write_atomically,
    write_json,
    write_text,
)

from tqdm import tqdm

SWEEPS = OUTPUTS / "sweeps"
MAX_JOBS = 10_000
MAX_CONCURRENT_RAY_JOBS = 256
OUTPUT_FLAGS = ("--out", "--json", "--gif")

# What commands read without being told to, as globs in the workspace, by command name.
IMPLICIT_INPUTS = {
    "run_online|evaluate_online|create_showcase": ["outputs/online/checkpoint/*-v[0-9].pt"],
    "(plan|calibrate|evaluate|export)_routes?": ["outputs/routes/checkpoints/*.pt"],
    "(train|calibrate|evaluate|export)_routes": ["outputs/routes/scenes/{scenes}/*"],
    "(play|validate|audit|animate)_simulations?": [
        "outputs/simulations/records/*",
        "outputs/simulations/actors/*",
    ],
}
BUNDLED_INPUTS = ("presets", "maps", "brains", "weights", "routes", "actors")  # in assets/

RAY_CODE_DIRECTORIES = ("scripts", "common", "assets", "splits")
RAY_SHARED_OUTPUTS = ("splits/", "outputs/online/brains/")  # many jobs create identical copies

JobResult = tuple[int, str]  # the exit status and the output
FileContents = dict[str, bytes]  # by POSIX path relative to a workspace


class JobRecord(TypedDict):
    words: list[str]  # the command's name and arguments
    attempts: int
    seconds: float
    files: list[str]  # the paths that the command reported writing


@dataclass(frozen=True)
class Job:
    name: str  # also its tag, for a command that takes one
    argv: list[str]  # the command's name, then its arguments

    @property
    def log_path(self) -> Path:
        return SWEEPS / f"{self.name}.log"

    @property
    def record_path(self) -> Path:
        """The record exists once the job has succeeded and its files are in the workspace."""
        return SWEEPS / f"{self.name}.json"

    def read_output_files(self) -> list[str]:
        return read_json(self.record_path, "sweep job").get("files", [])

    def is_complete(self) -> bool:
        if not self.record_path.exists():
            return False
        return all((WORKSPACE / name).exists() for name in self.read_output_files())


def parse_arguments() -> argparse.Namespace:
    parser = cli.ArgumentParser(__doc__)
    parser.add_argument(
        "--each",
        nargs="+",
        action="append",
        required=True,
        metavar=("FLAG", "VALUE"),
        help="a flag without its dashes, and its values",
    )
    parser.add_argument(
        "--threads", type=cli.make_int_parser(1), default=1, help="threads per job (default: 1)"
    )
    parser.add_argument(
        "--jobs", type=cli.make_int_parser(1), help="concurrent jobs (default: cores / threads)"
    )
    parser.add_argument(
        "--retries",
        type=cli.make_int_parser(0, 10),
        default=1,
        help="further attempts at a failed job (default: 1)",
    )
    parser.add_argument("--ray", metavar="ADDRESS", help="a running cluster, such as auto")
    parser.add_argument(
        "--send",
        type=Path,
        nargs="+",
        default=[],
        metavar="PATH",
        help="with --ray, further files in the workspace that the nodes need",
    )
    parser.add_argument("command", nargs="+", help="after --, the command and its other flags")
    args = parser.parse_args()
    args.axes = {f"--{flag}": list(dict.fromkeys(values)) for flag, *values in args.each}
    if len(args.axes) < len(args.each):
        parser.error("a flag appears in two --each; pass all its values in one")
    if not 0 < math.prod(map(len, args.axes.values())) <= MAX_JOBS:
        parser.error(f"each flag needs at least one value, for at most {MAX_JOBS:,} jobs")
    if args.send and not args.ray:
        parser.error("--send needs --ray")
    return args


def split_arguments(arguments: Iterable[str]) -> list[tuple[str, str]]:
    """Return each argument as (prefix, value): ("--map=", "a.nav") or ("", "a.nav")."""
    matches = (re.fullmatch(r"(--[\w-]+=)?(.*)", argument, re.DOTALL) for argument in arguments)
    return [(match[1] or "", match[2]) for match in matches if match]


def find_flag_values(arguments: list[str], flags: Iterable[str]) -> dict[int, str]:
    """Return the values of `flags`, in either spelling, by their index in `arguments`."""
    return {
        index: value
        for index, (prefix, value) in enumerate(split_arguments(arguments))
        if (prefix[:-1] or (arguments[index - 1] if index else "")) in flags
    }


def find_input_files(value: str) -> list[Path]:
    """Return a directory's files, or a file and its companions, such as a map's spawns."""
    path = Path(value)
    if value and path.is_dir():
        return sorted(file for file in path.rglob("*") if file.is_file())
    if not path.is_file():
        return []
    companions = (file for file in path.parent.iterdir() if file.name.startswith(f"{path.stem}."))
    return sorted({path, *filter(Path.is_file, companions)})


def find_implicit_inputs(name: str, arguments: list[str]) -> list[Path]:
    """Return the local weights and scenes that the command `name` would find by itself."""
    scenes_tag = next(iter(find_flag_values(arguments, ["--scenes"]).values()), cli.DEFAULT_TAG)
    return sorted(
        path
        for name_pattern, patterns in IMPLICIT_INPUTS.items()
        if re.fullmatch(name_pattern, name)
        for pattern in patterns
        for path in WORKSPACE.glob(pattern.format(scenes=glob.escape(scenes_tag)))
        if path.is_file()
    )


def list_accepted_flags(name: str, arguments: list[str]) -> set[str]:
    """Return the flags in the command's help. It reports an invalid argument by itself."""
    with start_script(
        name, *arguments, "--help", environment={"PYTHON_COLORS": "0"}, stdout=subprocess.PIPE
    ) as process:
        help_text, _ = process.communicate()
    if process.returncode:
        sys.exit(process.returncode)
    usage = help_text.partition("\n\n")[0]
    return set(re.findall(r"--[\w-]+", usage))


def create_jobs(command: list[str], axes: dict[str, list[str]]) -> list[Job]:
    """Return a job for each combination of `axes`, which maps flags to their values.

    A job's name ends in a digest of its arguments, its input files and the code. So no two jobs
    share outputs, and a job whose inputs have changed runs again beside its earlier result.
    """
    name = command[0].removesuffix(".py")
    if not (name.isidentifier() and get_script_path(name).exists()):
        raise InputError(f"there is no command {name!r}; see python scripts/start.py --help")
    fixed_flags = {item.partition("=")[0] for item in command if item.startswith("--")}
    if "--tag" in {*fixed_flags, *axes}:
        raise InputError("a sweep gives each job its own tag; remove --tag")
    accepted_flags = list_accepted_flags(name, command[1:])
    if unknown_flags := {*fixed_flags, *axes} - accepted_flags:
        raise InputError(f"{name} has no {', '.join(sorted(unknown_flags))}; see its --help")

    hash_file = cache(compute_file_sha256)
    hash_inputs = cache(lambda value: list(map(hash_file, find_input_files(value))))
    shared_digests = [
        compute_source_digest(get_script_path(name), ROOT / "common"),
        [hash_inputs(str(ASSETS / directory)) for directory in BUNDLED_INPUTS],
    ]
    jobs = []
    for values in product(*axes.values()):
        arguments = command[1:]
        for flag, value in zip(axes, values, strict=True):
            arguments += [flag, value]
        output_values = find_flag_values(arguments, OUTPUT_FLAGS)
        input_digests = [
            hash_inputs(value)
            for index, (_, value) in enumerate(split_arguments(arguments))
            if index not in output_values
        ]
        input_digests.append(list(map(hash_file, find_implicit_inputs(name, arguments))))
        digest = compute_sha256(name, arguments, input_digests, shared_digests)
        label = re.sub(r"[^\w-]", "_", "-".join(Path(value).name for value in values))[:50]
        tag = f"{name}-{label}-{digest[:8]}"
        if "--tag" in accepted_flags:
            arguments += ["--tag", tag]
            if not output_values:  # files under this tag can only be from an earlier attempt
                arguments.append("--overwrite")
        jobs.append(Job(tag, [name, *arguments]))
    separate_named_outputs(jobs)
    return jobs


def separate_named_outputs(jobs: list[Job]) -> None:
    """Where several jobs name the same output file, add each job's name to its file's."""
    outputs = [(job, find_flag_values(job.argv, OUTPUT_FLAGS)) for job in jobs]
    job_counts = Counter(value for _, values in outputs for value in values.values())
    for job, values in outputs:
        for index, value in values.items():
            if job_counts[value] > 1:
                path = Path(value).with_stem(f"{Path(value).stem}-{job.name}")
                job.argv[index] = job.argv[index].removesuffix(value) + str(path)


def run_job(job: Job, run_attempt: Callable[[Job], JobResult], retry_count: int) -> str | None:
    """Return None once an attempt succeeds, or else the last line of the last attempt."""
    log = ""
    for attempt in range(1, retry_count + 2):
        start_time = monotonic()
        exit_status, output = run_attempt(job)
        log += f"attempt {attempt}, exit status {exit_status}\n{output}\n"
        write_text(job.log_path, log)
        if exit_status == 0:
            paths = [Path(line).absolute() for line in re.findall(r"(?m)^wrote (.+)", output)]
            files = [
                str(path.relative_to(WORKSPACE) if path.is_relative_to(WORKSPACE) else path)
                for path in paths
                if path.exists()
            ]
            record = JobRecord(
                words=job.argv, attempts=attempt, seconds=monotonic() - start_time, files=files
            )
            write_json(job.record_path, "sweep job", record)
            return None
        if exit_status == 130:  # Ctrl-C reached the job too
            break
    return log.strip().splitlines()[-1]


def check_distinct_outputs(jobs: list[Job]) -> None:
    """Raise `InputError` if two finished jobs wrote exactly the same files."""
    writers: dict[frozenset[str], Job] = {}
    for job in filter(Job.is_complete, jobs):
        files = frozenset(job.read_output_files())
        if files and writers.setdefault(files, job) is not job:
            raise InputError(
                f"{writers[files].name} and {job.name} both wrote {min(files)}, which holds only "
                f"one result; {job.argv[0]} cannot be swept over these flags"
            )


def read_files(root: Path, paths: Iterable[Path]) -> FileContents:
    """Read the files that `paths` name, except the cache, keyed by their path below `root`."""
    files = {file for path in paths for file in find_input_files(str(path))}
    files_by_name = {file.relative_to(root).as_posix(): file for file in files}
    return {
        name: file.read_bytes()
        for name, file in files_by_name.items()
        if not name.startswith("outputs/cache/")
    }


def run_on_node(
    argv: list[str], thread_count: int, *inputs: FileContents
) -> tuple[JobResult, FileContents]:
    """Run a job in a temporary workspace that holds `inputs`, and return the files it changed."""
    input_files = {name: data for files in inputs for name, data in files.items()}
    with tempfile.TemporaryDirectory(prefix="decision-lab-") as directory:
        workspace = Path(directory)
        for name, data in input_files.items():
            (workspace / name).parent.mkdir(parents=True, exist_ok=True)
            (workspace / name).write_bytes(data)
        exit_status, output = capture_script(argv, thread_count, workspace)
        files = read_files(workspace, [workspace / "outputs", workspace / "splits"])
    changed_files = {name: data for name, data in files.items() if data != input_files.get(name)}
    # WORKSPACE is the submitting machine's, because Ray sends this function with its globals.
    output = output.replace(directory, str(WORKSPACE))
    return (exit_status, output), {} if exit_status else changed_files


def count_gpus(job: Job) -> int:
    return int("cuda" in find_flag_values(job.argv, ["--device"]).values())


class RayCluster:
    """Runs jobs on nodes without a shared file system: code and inputs go out, files come back."""

    def __init__(
        self, address: str, jobs: list[Job], extra_paths: list[Path], thread_count: int
    ) -> None:
        flags = {argument.partition("=")[0] for job in jobs for argument in job.argv}
        if rejected_flags := sorted(flags & {"--publish", *OUTPUT_FLAGS}):
            raise InputError(f"Ray returns only outputs/ and splits/; remove {rejected_flags[0]}")
        for path in extra_paths:
            if not (path.exists() and path.resolve().is_relative_to(WORKSPACE.resolve())):
                raise InputError(f"--send {path} is not within {WORKSPACE}; check the path")
        import ray

        excludes = [
            f"/{glob.escape(path.name)}"
            for path in ROOT.iterdir()
            if path.name not in RAY_CODE_DIRECTORIES
        ]
        try:
            ray.init(
                address,
                runtime_env={"working_dir": str(ROOT), "excludes": [*excludes, "__pycache__"]},
                logging_level=logging.ERROR,
                log_to_driver=False,
            )
        except (ConnectionError, ValueError) as error:
            raise InputError(f"no Ray cluster answers at {address} ({error})") from error
        resources = [node["Resources"] for node in ray.nodes()]
        if all(node.get("CPU", 0) < thread_count for node in resources):
            raise InputError(f"no node has {thread_count} CPUs; lower --threads")
        if any(map(count_gpus, jobs)) and not any(node.get("GPU") for node in resources):
            raise InputError(f"no node at {address} has a GPU; use --device cpu")

        self.thread_count = thread_count
        shared_paths = {WORKSPACE / "splits", *extra_paths}
        for job in jobs:
            shared_paths.update(find_implicit_inputs(job.argv[0], job.argv))
        self.shared_files = read_files(WORKSPACE.resolve(), map(Path.resolve, shared_paths))
        self.shared_reference = ray.put(self.shared_files)
        self.uploads: dict[str, tuple[str, Any]] = {}  # value: (path on a node, object reference)
        values = {value for job in jobs for _, value in split_arguments(job.argv[1:])}
        for value in filter(find_input_files, sorted(values)):
            path = Path(os.path.abspath(value))  # noqa: PTH100 (a symbolic link keeps its name)
            directory = f"inputs/{len(self.uploads)}"
            files = read_files(path.parent, [path])
            reference = ray.put({f"{directory}/{name}": data for name, data in files.items()})
            self.uploads[value] = (f"{directory}/{path.name}", reference)

    def run_attempt(self, job: Job) -> JobResult:
        import ray

        argv = job.argv[:1]
        references = [self.shared_reference]
        for prefix, value in split_arguments(job.argv[1:]):
            if value in self.uploads:
                value, reference = self.uploads[value]
                references.append(reference)
            argv.append(prefix + value)
        remote: Any = ray.remote(
            num_cpus=self.thread_count, num_gpus=count_gpus(job), max_retries=0
        )
        task = remote(run_on_node).remote(argv, self.thread_count, *references)
        try:
            result, files = ray.get(task)
        except ray.exceptions.RayError as error:
            return 1, f"{error}\nRay reports {type(error).__name__}"
        if conflicts := store_returned_files(job, files):
            return 2, f"{conflicts[0]} has other contents here; move it, and run the sweep again"
        return result


def store_returned_files(job: Job, files: FileContents) -> list[Path]:
    """Write a node's `files` to the workspace. Return the local files that were in the way.

    A node cannot see local files, so it could not refuse to replace them. They are replaced only
    if they carry the job's name, or if the user passed --overwrite.
    """
    user_arguments = job.argv[: job.argv.index("--tag")] if "--tag" in job.argv else job.argv
    conflicts = []
    for name, data in files.items():
        path = WORKSPACE / name
        if path.exists() and (name.startswith(RAY_SHARED_OUTPUTS) or path.read_bytes() == data):
            continue
        if path.exists() and job.name not in name and "--overwrite" not in user_arguments:
            conflicts.append(path)
            continue
        with write_atomically(path) as temporary_path:
            temporary_path.write_bytes(data)
    return conflicts


def run_jobs(
    jobs: list[Job], run_attempt: Callable[[Job], JobResult], concurrency: int, retry_count: int
) -> int:
    """Print each job's result as it ends, and return the number of failures."""
    failure_count = 0
    executor = ThreadPoolExecutor(concurrency)
    try:
        futures = {executor.submit(run_job, job, run_attempt, retry_count): job for job in jobs}
        for future in tqdm(as_completed(futures), "jobs", len(jobs), leave=False, disable=None):
            if error_message := future.result():
                failure_count += 1
                tqdm.write(f"{futures[future].name}: FAILED, {error_message}")
            else:
                tqdm.write(f"{futures[future].name}: done")
    finally:
        executor.shutdown(wait=False, cancel_futures=True)
    return failure_count


def main() -> None:
    args = parse_arguments()
    jobs = create_jobs(args.command, args.axes)
    with acquire_output_lock(SWEEPS / jobs[0].name):
        pending_jobs = [job for job in jobs if not job.is_complete()]
        if args.ray and pending_jobs:
            run_attempt = RayCluster(args.ray, pending_jobs, args.send, args.threads).run_attempt
            concurrency = MAX_CONCURRENT_RAY_JOBS
        else:

            def run_attempt(job: Job) -> JobResult:
                return capture_script(job.argv, args.threads)

            concurrency = max(1, (os.process_cpu_count() or 1) // args.threads)
        failure_count = run_jobs(pending_jobs, run_attempt, args.jobs or concurrency, args.retries)
    check_distinct_outputs(jobs)
    success_count = len(pending_jobs) - failure_count
    skipped_count = len(jobs) - len(pending_jobs)
    print(f"{success_count} done, {skipped_count} done before, {failure_count} failed")
    cli.report_files(SWEEPS)
    if failure_count:
        sys.exit(1)


if __name__ == "__main__":
    cli.run_main(main)
