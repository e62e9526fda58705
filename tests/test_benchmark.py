"""benchmark.py's own parts. Each study's benchmark is tested with that study."""

import argparse
import re

import pytest

from common.errors import InputError
from common.storage import read_json
from scripts import benchmark


def test_table_compares_with_fastest_baseline():
    comparison = benchmark.Comparison("A step", 2.0, {"torch": 1234.0, "SciPy": 9.0})
    (row,) = benchmark.format_comparisons([comparison])
    assert list(row.values()) == ["A step", "2", "SciPy", "9", "4.5"]


def test_commands_benchmark_reports_median_of_rounds(monkeypatch):
    seconds = iter([50, 1, 9, 2, 30, 10, 20])
    calls = []

    def time_command(argv, workspace, thread_count):
        calls.append((argv[-1], thread_count))
        return {"s": next(seconds), "megabytes": 100, "compiled": len(calls) == 1}

    monkeypatch.setattr(benchmark, "time_command", time_command)
    monkeypatch.setattr(benchmark, "HILLS_SIDE", 2)
    args = argparse.Namespace(only=["play_simulation"], rounds=3, threads=1)
    (timings,) = benchmark.run_commands_benchmark(args)["commands"].values()
    assert calls == [("100", 1)] * 4 + [("1000", 1)] * 3
    assert [timings[name]["s"] for name in ("first", "again", "tenfold")] == [50, 2, 20]


@pytest.mark.parametrize(
    "text", ["routes --threads 2", "simulations --threads 2", "depth --connectome a", "--only a"]
)
def test_benchmark_rejects_flag_it_would_ignore(text, monkeypatch):
    monkeypatch.setattr("sys.argv", ["benchmark.py", *text.split()])
    with pytest.raises(InputError, match=text.split()[-2]):
        benchmark.parse_arguments()


def test_table_prints_ratios_of_stored_timings(run_script, workspace):
    flags = ["--rounds", 1, "--check-actions", 1, "--case", "Cheetah", "SAC"]
    output = run_script("benchmark", *flags).stdout
    result = read_json(workspace / "outputs/benchmarks/table.json", "table benchmark")
    assert result["brain"]["max_error"] < 1e-4
    brain_row = result["brain"]["rows"][0]
    route_times = result["routes"]["rows"][0]["ms"]
    rates = result["simulations"]["rows"][0]["steps_per_s"]
    expected_speedups = {
        "A step": min(brain_row["torch_ms"], brain_row["scipy_ms"]) / brain_row["ours_ms"],
        "An interaction": rates["float32"] / max(rates["stock"], rates.get("sbx", 0)),
        "An exact": 1 / route_times.pop("ours") * min(route_times.values()),
    }
    for workload, expected in expected_speedups.items():
        printed = re.search(rf"(?m)^\| {workload} .*\| ([\d.]+) \|$", output)[1]
        assert float(printed) == pytest.approx(expected, abs=0.051)


def test_commands_benchmark_detects_compilation(run_script, workspace):
    run_script("benchmark", "commands", "--only", "simulation_baselines", "--tag", "a")
    result = read_json(workspace / "outputs/benchmarks/commands-a.json", "commands benchmark")
    (timings,) = result["commands"].values()
    assert timings["first"]["compiled"] and not timings["again"]["compiled"]
    assert timings["again"]["megabytes"] > 20
