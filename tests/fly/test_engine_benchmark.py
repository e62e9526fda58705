import json
from itertools import count

import numpy as np
import pytest

from common.fly import engine_benchmark
from common.fly.connectome import load_connectome
from common.fly.engine_benchmark import RateModel, RecordedAction, make_scipy_product
from common.timing import time_interleaved
from tests.fly.connectome_tables import save_random_graph


@pytest.fixture(scope="module")
def model():
    return RateModel(load_connectome(), "cpu")


def test_brain_command_writes_row_for_each_batch(run_script, workspace):
    flags = ["--edge-share", 0.5, "--rewire", 1, "--rounds", 1, "--check-actions", 2]
    process = run_script("benchmark", "brain", "--threads", 1, *flags)
    result = json.loads((workspace / "outputs" / "benchmarks" / "brain.json").read_text())
    assert [row["batch"] for row in result["rows"]] == [1, 32, 100]
    assert all(row["ours_ms"] > 0 and row["worst_case_ms"] > 0 for row in result["rows"])
    assert 0 < result["max_error"] < 2e-4
    assert 0 < result["pfl3_error"] < 0.005
    assert result["brain"]["edges"] == pytest.approx(load_connectome().edge_count / 2, 0.05)
    assert "rewired" in process.stdout
    assert result["threads"] == 1


def test_time_batch_counts_first_action_and_only_running_cases(model, monkeypatch):
    class FakeBaselines:
        seconds = iter([9.0, 1.0, 2.0])

        def time_products(self, batch):
            return {"torch": next(self.seconds)}

    # Each action takes one second. Three actions run 4 + 3 + 1 cases, of ten steps each.
    monkeypatch.setattr(engine_benchmark, "perf_counter", count().__next__)
    actions = [
        RecordedAction(np.array(cases), np.ones((len(cases), len(model.inputs))))
        for cases in ([0, 1, 2, 3, 4], [0, 2, 3, 4], [3, 4], [4])
    ]
    seconds, baselines = engine_benchmark.time_batch(model, actions, FakeBaselines(), 4, rounds=3)
    assert seconds == pytest.approx(3 / 80 * 4)
    assert baselines == {"torch": 2.0}


def test_measure_errors_detects_wrong_engine():
    model = RateModel(load_connectome(), "cpu")
    reference = model.compute_reference_rates(3, threads=1)
    assert model.measure_errors(reference)[1] < 1e-5
    model.bias[model.cells.pfl3] += 0.01
    max_error, pfl3_error = model.measure_errors(reference)
    assert max_error > 1e-3
    assert pfl3_error > 0.01


def test_scipy_product_on_threads_matches_single_thread(tmp_path):
    weights = load_connectome(save_random_graph(tmp_path, 3_000, 240_000)).build_weight_matrix()
    rates = np.random.default_rng(0).random((3_000, 2))
    assert np.array_equal(make_scipy_product(weights, 3)(rates), weights @ rates)


def test_time_interleaved_alternates_tasks_and_skips_first_round(monkeypatch):
    clock = [0]
    order = []
    durations = {"a": iter([100, 1, 9, 2]), "b": iter([100, 5, 5, 7])}

    def run_task(name):
        order.append(name)
        clock[0] += next(durations[name])

    monkeypatch.setattr("common.timing.perf_counter", lambda: clock[0])
    tasks = {"a": lambda: run_task("a"), "b": lambda: run_task("b")}
    assert time_interleaved(tasks, 3) == {"a": 2, "b": 5}
    assert order == ["a", "b"] * 4
