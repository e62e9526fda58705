"""Measure how fast the studies run on this machine.

    python scripts/benchmark.py --connectome outputs/malecns

Without a name it runs `table`. Each benchmark has its own --help, and writes
outputs/benchmarks/NAME.json, or NAME-TAG.json with --tag.
"""

import argparse
import asyncio
import inspect
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from statistics import median
from time import perf_counter
from typing import NamedTuple, TypedDict

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from common import cli, paths
from common.dependencies import convert_import_error, find_group
from common.errors import InputError, MissingDependencyError
from common.fly import config as fly_config
from common.fly.connectome import load_connectome, rewire_connectome
from common.fly.navmesh import load_map
from common.fly.splits import load_split
from common.processes import start_script
from common.provenance import collect_provenance
from common.reporting import TableRows, format_markdown_table
from common.simulation import config as simulation_config
from common.storage import Record, parse_json, write_json

import numba
import numpy as np
from aiohttp import ClientSession, WSMsgType
from tqdm import tqdm

# Each study's benchmark module is imported on use, because its baselines are optional packages.


class Comparison(NamedTuple):
    """One row of the table."""

    workload: str
    milliseconds: float
    baseline_milliseconds: dict[str, float]


def add_timing_flags(parser: argparse.ArgumentParser, is_multithreaded: bool = True) -> None:
    parser.add_argument(
        "--rounds", type=cli.make_int_parser(1, 1_000), default=7, help="timed rounds (default: 7)"
    )
    if is_multithreaded:
        parser.add_argument("--threads", type=cli.make_int_parser(1), help="(default: all cores)")
    else:
        parser.add_argument("--threads", type=int, choices=[1], help="it uses one thread")


# The brain engine


def add_engine_flags(parser: argparse.ArgumentParser) -> None:
    fly_config.add_connectome_flag(parser)
    cli.add_device_flag(parser)
    parser.add_argument(
        "--rewire",
        type=cli.make_int_parser(0),
        metavar="SEED",
        help="shuffle the edges, leaving no locality",
    )
    parser.add_argument(
        "--edge-share",
        type=cli.make_float_parser(0.01, 1),
        default=1.0,
        metavar="FRACTION",
        help="keep this fraction of the edges (default: 1)",
    )
    parser.add_argument(
        "--check-actions",
        type=cli.make_int_parser(1, 1_000),
        default=10,
        metavar="N",
        help="closed-loop actions, of ten steps each, to compare with float64 (default: 10)",
    )


def run_brain_benchmark(args: argparse.Namespace) -> Record:
    """Replay walks through the rate engine beside torch and SciPy, and check it against float64.

    python scripts/benchmark.py brain --connectome outputs/malecns --rewire 1
    """
    from common.fly.engine_benchmark import benchmark_engine, format_engine_summary, sample_edges

    connectome = load_connectome(args.connectome)
    if args.edge_share < 1:
        connectome = sample_edges(connectome, args.edge_share)
    if args.rewire is not None:
        connectome = rewire_connectome(connectome, args.rewire)
    result = benchmark_engine(
        connectome, load_map(args.map), args.device, args.rounds, args.check_actions
    )
    print(format_engine_summary(result))
    return dict(result)


def list_brain_comparisons(result: Record) -> Iterator[Comparison]:
    for row in result["rows"]:
        workload = f"A step of {result['brain']['name']}, batch {row['batch']}"
        baselines = {"torch": row["torch_ms"], "SciPy": row["scipy_ms"]}
        yield Comparison(workload, row["ours_ms"], baselines)


# The spiking model


def add_lif_flags(parser: argparse.ArgumentParser) -> None:
    fly_config.add_connectome_flag(parser)
    parser.add_argument(
        "--stimulate",
        action="append",
        nargs="+",
        metavar="SELECTOR",
        help="cells driven at 150 Hz; repeat the flag for another stimulus "
        "(default: LC4 LPLC2, then HSE; EPG in a graph without them)",
    )
    parser.add_argument(
        "--duration",
        type=cli.make_float_parser(0.01, 10),
        default=1.0,
        metavar="SECONDS",
        help="of a trial (default: 1)",
    )
    parser.add_argument(
        "--rounds",
        type=cli.make_int_parser(2, 100),
        default=2,
        help="trials of each stimulus (default: 2)",
    )
    parser.add_argument("--threads", type=int, choices=[1], help="it uses one thread")


def run_lif_benchmark(args: argparse.Namespace) -> Record:
    """Time the spiking model against Brian2's Cython target, and compare their spikes.

    python scripts/benchmark.py lif --connectome outputs/malecns
    """
    from common.fly.lif_benchmark import benchmark_lif, format_lif_benchmark

    connectome = load_connectome(args.connectome)
    has_visual_cells = {"LC4", "LPLC2", "HSE"} <= set(connectome.type_names)
    default_stimuli = [["LC4", "LPLC2"], ["HSE"]] if has_visual_cells else [["EPG"]]
    result = benchmark_lif(
        connectome, args.stimulate or default_stimuli, args.duration, args.rounds
    )
    print(format_lif_benchmark(result))
    return dict(result)


# Depth images and whole actions


def run_depth_benchmark(args: argparse.Namespace) -> Record:
    """Time the Numba depth renderer against moderngl.

    python scripts/benchmark.py depth --map de_dust2.nav
    """
    from common.fly.benchmark import benchmark_depth, format_depth_summary

    result = benchmark_depth(load_map(args.map), args.rounds)
    print(format_depth_summary(result))
    return result


def list_depth_comparisons(result: Record) -> Iterator[Comparison]:
    for row in result["rows"]:
        workload = f"A depth image of {result['map']['name']}, batch {row['batch']}"
        baselines = {"moderngl": 1e3 / row["moderngl_per_s"]}
        yield Comparison(workload, 1e3 / row["numba_per_s"], baselines)


def run_loop_benchmark(args: argparse.Namespace) -> Record:
    """Time V7's whole actions, stage by stage.

    python scripts/benchmark.py loop --connectome outputs/malecns
    """
    from common.fly.benchmark import benchmark_loop, format_loop_summary

    result = benchmark_loop(fly_config.load_context(args), "v7", args.rounds)
    print(format_loop_summary(result))
    return result


# The lab


def add_lab_flags(parser: argparse.ArgumentParser) -> None:
    fly_config.add_map_flag(parser)
    fly_config.add_connectome_flag(parser)
    parser.add_argument(
        "--somata", action="store_true", help="also stream every soma's rate, as the page does"
    )


async def time_lab_walks(url: str, requests: list[Record]) -> list[Record]:
    """Time each walk request from sending it to receiving its terminal frame."""
    rows = []
    async with ClientSession() as session, session.ws_connect(f"{url}walks") as websocket:
        for request in requests:
            start_time = perf_counter()
            await websocket.send_json(request)
            async for message in websocket:
                if message.type != WSMsgType.TEXT:  # soma levels
                    continue
                response = message.json()
                if response["type"] == "refused":
                    raise InputError(response["message"])
                if response["type"] == "walk":
                    advance = {"type": "advance", "walk": response["walk"], "until": 1e9}
                    await websocket.send_json(advance)
                elif response["type"] == "frames" and response["frames"][0]["ending"]:
                    elapsed_s = perf_counter() - start_time
                    rows.append({"simulated_s": response["frames"][0]["time"], "s": elapsed_s})
                    break
    return rows


def run_lab_benchmark(args: argparse.Namespace) -> Record:
    """Time V7's walks of the first held-out cases through a newly started lab and a plain client.

    python scripts/benchmark.py lab --connectome outputs/malecns
    """
    mesh = load_map(args.map)
    cases = load_split(mesh, "held-out").select_range(0, args.rounds).cases
    request = {"type": "walk", "versions": ["v7"], "somata": args.somata}
    columns = (cases.positions.xyz.tolist(), cases.headings.tolist(), cases.goals.xyz.tolist())
    requests = [
        request | {"start": start, "heading": heading, "goal": goal}
        for start, heading, goal in zip(*columns, strict=True)
    ]
    brain = load_connectome(args.connectome).fingerprint
    sources = {"--map": args.map, "--connectome": args.connectome}
    flags = [f"{flag}={path}" for flag, path in sources.items() if path]
    with start_script(
        "serve_lab", "--port=0", *flags, thread_count=args.threads, stdout=subprocess.PIPE
    ) as server:
        try:
            matches = (re.search(r"http://\S+", line) for line in server.stdout or ())
            if not (match := next(filter(None, matches), None)):
                raise InputError("the lab did not start; fix the error above")
            rows = asyncio.run(time_lab_walks(match[0], requests))
        finally:
            server.terminate()
    factors = [row["simulated_s"] / row["s"] for row in rows]
    print(
        f"V7 on {mesh.name} with {brain['name']}, in multiples of real time: first walk "
        f"{factors[0]:.1f}, median {median(factors):.1f}, slowest {min(factors):.1f}"
    )
    return {"map": mesh.fingerprint, "brain": brain, "somata": args.somata, "rows": rows}


# Simulations


def run_simulations_benchmark(args: argparse.Namespace) -> Record:
    """Time PPO and SAC against Stable-Baselines3 and, if it is installed, SBX, on one thread.

    python scripts/benchmark.py simulations --case HalfCheetah
    """
    from common.simulation.benchmark import benchmark_training, format_summary

    result = benchmark_training(args.case, args.rounds)
    print(format_summary(result))
    return result


def list_simulations_comparisons(result: Record) -> Iterator[Comparison]:
    for row in result["rows"]:
        milliseconds = {name: 1e3 / rate for name, rate in row["steps_per_s"].items()}
        baselines = {"SB3": milliseconds.pop("stock")}
        if "sbx" in milliseconds:
            baselines["SBX"] = milliseconds.pop("sbx")
        preset = row["preset"].removeprefix("MiniGrid-").replace("_", " ")
        for precision, value in milliseconds.items():
            yield Comparison(f"An interaction of {preset}, {precision}", value, baselines)


# Routes


def add_terrain_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--terrain", type=Path, metavar="FILE", help="(default: generated hills)")


def run_routes_benchmark(args: argparse.Namespace) -> Record:
    """Time the exact planner against SciPy, scikit-image and tcod, on one thread.

    python scripts/benchmark.py routes --terrain davos.tif
    """
    from common.routing.benchmark import benchmark_routes, format_summary

    result = benchmark_routes(args.terrain, args.rounds)
    print(format_summary(result))
    return dict(result)


def list_routes_comparisons(result: Record) -> Iterator[Comparison]:
    for row in result["rows"]:
        workload = f"An exact {row['cost']} route on {result['terrain']}, side {row['side']}"
        baselines = {name: value for name, value in row["ms"].items() if name != "ours"}
        yield Comparison(workload, row["ms"]["ours"], baselines)


# Whole commands

# In the tenfold pass, {N}, {seeds} and the cell count of hills.npy are ten times larger.
# A command may read the output of an earlier one.
COMMANDS = """
make_splits --seed 1 --count {100} --out cases.json
prepare_brain
simulate_brain --stimulate EPG --duration {2}
simulate_brain --stimulate EPG --model lif --trials {3}
run_online --split cases.json
create_showcase --count {2}
evaluate_online --only V1 V7 V8 --fresh {100}
prepare_online --count {30000}
train_online --data outputs/online/imitation-latest.npz --steps {10}
train_online_rl --updates {1} --development-cases 8
develop_v2 --recipe trial
develop_v6 --recipe trial --stages {1}
develop_v7 --recipe trial --rounds {1}
simulations --case DoorKey sparse --quick --seed {seeds}
simulations --env CartPole-v1 --algorithm PPO --set steps={10000} --seed 0
geometry --quick --seed {seeds}
curriculum --quick --seed {seeds}
tabular --case Taxi Q-learning --seed {seeds}
simulation_baselines --case DoorKey
play_simulation --episodes {100}
validate_simulations --case DoorKey --bundled
audit_simulations --case DoorKey --bundled
animate_simulations --case DoorKey --bundled
create_simulation_dashboard --no-gifs
report
sweep --each seed {seeds} -- tabular --case Taxi SARSA
plan_route hills.npy --start 9,9 --goal 1000,1000
plan_route hills.npy --start 9,9 --goal 1000,1000 --cost walking --cell-size 30
plan_route hills.npy --start 9,9 --goal 1000,1000 --planner seg
plan_route hills.npy --start 9,9 --goal 1000,1000 --planner reg
prepare_routes --train-count {500} --count {8}
train_routes --model seg --steps {1} --batch 2 --overwrite
calibrate_routes --model seg --overwrite
evaluate_routes --sides 256
export_routes --model seg --forms fp32 --count {2}
""".strip().splitlines()
SCALABLE_COMMAND = re.compile(r"\{|cases|hills|_routes")  # those whose work grows with the scale
PASS_SCALES = {"first": 1, "again": 1, "tenfold": 10}
HILLS_SIDE = 1_024  # cells, at scale 1
MEMORY_POLL_INTERVAL_S = 0.05


class CommandTiming(TypedDict):
    s: float
    megabytes: float  # the peak resident memory of the command and its child processes
    compiled: bool  # whether Numba compiled a kernel


def add_commands_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--only",
        nargs="+",
        choices=list(dict.fromkeys(command.split()[0] for command in COMMANDS)),
        metavar="NAME",
        help="time only these commands (default: all)",
    )
    parser.add_argument(
        "--rounds",
        type=cli.make_int_parser(1, 1_000),
        default=1,
        help="repetitions of the second and the tenfold run, for their medians (default: 1)",
    )
    parser.add_argument(
        "--threads", type=cli.make_int_parser(1), help="threads per command (default: all cores)"
    )


def expand_command(command: str, scale: int) -> list[str]:
    command = command.replace("{seeds}", " ".join(map(str, range(scale))))
    return re.sub(r"\{(\d+)}", lambda match: str(scale * int(match[1])), command).split()


def create_workspace(workspace: Path, first_workspace: Path, scale: int) -> None:
    """Create a workspace with no results, only hills.npy and the brain that was prepared first."""
    workspace.mkdir()
    if (first_workspace / "outputs/online/brains").exists():
        shutil.copytree(
            first_workspace / "outputs/online/brains", workspace / "outputs/online/brains"
        )
    side = int(HILLS_SIDE * scale**0.5)
    noise = np.random.default_rng(scale).normal(size=(side, side))
    np.save(workspace / "hills.npy", noise.cumsum(0).cumsum(1) / 10)


def time_command(argv: list[str], workspace: Path, thread_count: int | None) -> CommandTiming:
    import psutil

    trace_path = workspace / "compiled.json"
    trace_path.write_text("[]", encoding="utf-8")
    log_path = workspace / "output.txt"
    environment = {
        "NUMBA_CACHE_DIR": str(workspace.parent / "kernels"),
        "NUMBA_CHROME_TRACE": str(trace_path),
    }
    peak_bytes = 0
    start_time = perf_counter()
    with log_path.open("wb") as log_file:
        process = start_script(
            *argv,
            workspace=workspace,
            thread_count=thread_count,
            environment=environment,
            stdout=log_file,
            stderr=subprocess.STDOUT,
        )
        while process.returncode is None:
            with suppress(psutil.Error):
                parent = psutil.Process(process.pid)
                tree = [parent, *parent.children(recursive=True)]
                peak_bytes = max(peak_bytes, sum(member.memory_info().rss for member in tree))
            with suppress(subprocess.TimeoutExpired):
                process.wait(MEMORY_POLL_INTERVAL_S)
    seconds = perf_counter() - start_time
    if process.returncode:
        last_line = log_path.read_text("utf-8", errors="replace").strip().rpartition("\n")[2]
        raise InputError(f"{' '.join(argv)} failed: {last_line}")
    compiled = bool(parse_json(trace_path))
    return CommandTiming(s=seconds, megabytes=peak_bytes / 1e6, compiled=compiled)


def summarize_rounds(timings: list[CommandTiming]) -> CommandTiming:
    return CommandTiming(
        s=median(timing["s"] for timing in timings),
        megabytes=max(timing["megabytes"] for timing in timings),
        compiled=any(timing["compiled"] for timing in timings),
    )


def format_command_row(command: str, timings: dict[str, CommandTiming]) -> dict[str, str]:
    row = {"Command": " ".join(expand_command(command, 1))}
    for name in PASS_SCALES:
        row[f"{name.capitalize()}, s"] = f"{timings[name]['s']:.1f}" if name in timings else ""
    row["Peak MB, again / tenfold"] = " / ".join(
        f"{timing['megabytes']:,.0f}" for name, timing in timings.items() if name != "first"
    )
    row["Compiles again"] = "yes" if timings["again"]["compiled"] else ""
    return row


def run_commands_benchmark(args: argparse.Namespace) -> Record:
    """Time whole commands: the first run, the second, and one with ten times the work.

    python scripts/benchmark.py commands --only make_splits run_online
    """
    commands = [command for command in COMMANDS if not args.only or command.split()[0] in args.only]
    timings: dict[str, dict[str, list[CommandTiming]]] = {command: {} for command in commands}
    with tempfile.TemporaryDirectory(prefix="decision-lab-") as directory:
        for name, scale in PASS_SCALES.items():
            for round_index in range(1 if name == "first" else args.rounds):
                workspace = Path(directory, f"{name}-{round_index}")
                create_workspace(workspace, Path(directory, "first-0"), scale)
                for command in tqdm(commands, name, leave=False, disable=None):
                    if scale == 1 or SCALABLE_COMMAND.search(command):
                        argv = expand_command(command, scale)
                        timing = time_command(argv, workspace, args.threads)
                        timings[command].setdefault(name, []).append(timing)
    results = {
        command: {name: summarize_rounds(rounds) for name, rounds in passes.items()}
        for command, passes in timings.items()
    }
    print(format_markdown_table([format_command_row(*item) for item in results.items()]))
    return {"commands": results, "rounds": args.rounds}


# The table, and the command line


def format_milliseconds(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def format_comparisons(comparisons: list[Comparison]) -> TableRows:
    rows = []
    for workload, milliseconds, baselines in comparisons:
        fastest = min(baselines, key=baselines.__getitem__)
        rows.append(
            {
                "Workload": workload,
                "Decision Lab, ms": format_milliseconds(milliseconds),
                "Fastest baseline": fastest,
                "Baseline, ms": format_milliseconds(baselines[fastest]),
                "Speed-up": f"{baselines[fastest] / milliseconds:.1f}",
            }
        )
    return rows


def run_table_benchmark(args: argparse.Namespace) -> Record:
    """Run the brain, depth, simulations and routes benchmarks, and print one table.

    python scripts/benchmark.py --connectome outputs/malecns --terrain davos.tif
    """
    load_map(args.map)  # so that bad input is rejected before the long timings
    if args.terrain and not args.terrain.is_file():
        raise InputError(f"{args.terrain} is not a file; check --terrain")
    results = {}
    comparisons: list[Comparison] = []
    for name, list_comparisons in TABLE_BENCHMARKS.items():
        try:
            results[name] = BENCHMARKS[name].run(args)
        except MissingDependencyError as error:
            print(f"{name} is skipped: {error}")
        except ModuleNotFoundError as error:
            if find_group(error.name) != "dev":
                raise
            print(f"{name} is skipped: {convert_import_error(error)}")
        else:
            comparisons += list_comparisons(results[name])
    print(f"\n{format_markdown_table(format_comparisons(comparisons))}")
    return results


class Benchmark(NamedTuple):
    run: Callable[[argparse.Namespace], Record]  # its docstring is the help text
    flag_groups: list[Callable[[argparse.ArgumentParser], None]]


def add_single_thread_timing_flags(parser: argparse.ArgumentParser) -> None:
    add_timing_flags(parser, is_multithreaded=False)


BENCHMARKS = {
    "table": Benchmark(
        run_table_benchmark,
        [
            add_engine_flags,
            fly_config.add_map_flag,
            simulation_config.add_case_flag,
            add_terrain_flag,
            add_timing_flags,
        ],
    ),
    "lif": Benchmark(run_lif_benchmark, [add_lif_flags]),
    "brain": Benchmark(
        run_brain_benchmark, [add_engine_flags, fly_config.add_map_flag, add_timing_flags]
    ),
    "depth": Benchmark(run_depth_benchmark, [fly_config.add_map_flag, add_timing_flags]),
    "loop": Benchmark(run_loop_benchmark, [fly_config.add_context_flags, add_timing_flags]),
    "lab": Benchmark(run_lab_benchmark, [add_lab_flags, add_timing_flags]),
    "simulations": Benchmark(
        run_simulations_benchmark, [simulation_config.add_case_flag, add_single_thread_timing_flags]
    ),
    "routes": Benchmark(run_routes_benchmark, [add_terrain_flag, add_single_thread_timing_flags]),
    "commands": Benchmark(run_commands_benchmark, [add_commands_flags]),
}
TABLE_BENCHMARKS = {
    "brain": list_brain_comparisons,
    "depth": list_depth_comparisons,
    "simulations": list_simulations_comparisons,
    "routes": list_routes_comparisons,
}


def parse_arguments() -> argparse.Namespace:
    parser = cli.ArgumentParser(__doc__)
    subparsers = parser.add_subparsers(dest="name", required=True)
    for name, benchmark in BENCHMARKS.items():
        description = inspect.getdoc(benchmark.run) or ""
        subparser = subparsers.add_parser(
            name, help=description.splitlines()[0], description=description
        )
        for add_flags in benchmark.flag_groups:
            add_flags(subparser)
        subparser.add_tag_flags()
    arguments = sys.argv[1:]
    if not arguments or (arguments[0].startswith("-") and arguments[0] not in ("-h", "--help")):
        arguments.insert(0, "table")
    return parser.parse_args(arguments)


def main() -> None:
    args = parse_arguments()
    if args.threads:
        max_threads = numba.get_num_threads()
        if args.threads > max_threads:
            raise InputError(f"only {max_threads} threads are available; lower --threads")
        numba.set_num_threads(args.threads)
    stem = args.name if args.tag == cli.DEFAULT_TAG else f"{args.name}-{args.tag}"
    output_path = paths.OUTPUTS / "benchmarks" / f"{stem}.json"
    with paths.reserve_outputs(output_path, overwrite=cli.allows_overwrite(args)):
        result = BENCHMARKS[args.name].run(args)
        write_json(output_path, f"{args.name} benchmark", result | collect_provenance())
    cli.report_files(output_path)


if __name__ == "__main__":
    cli.run_main(main)
