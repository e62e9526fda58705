"""Every engine against a float64 SciPy model that is built directly from the tables."""

import os
import re
import subprocess
import sys

import numba
import numpy as np
import pytest
import torch
from llvmlite import binding as llvm
from pyarrow import feather
from scipy.sparse import csr_array, diags_array

from common import simd
from common.errors import InputError
from common.fly import engine_dense, engine_events
from common.fly.connectome import load_connectome
from common.fly.connectome_formats import TRANSMITTERS_FILE, WEIGHTS_FILE
from common.fly.engine import make_engine
from common.fly.engine_events import EventEngine
from common.fly.engine_float import BlockEngine, SerialEngine
from common.fly.engine_torch import TorchEngine
from common.paths import ROOT
from tests.fly.connectome_tables import build_model_rows, save_random_graph, save_tables

GRAPH_SIZES = {"small": (900, 9_000), "large": (17_001, 150_000)}  # cells and edges
# Graph, device and precision. Torch accepts "cpu:0", which runs the code for CUDA on the CPU.
BACKENDS = {
    "block": ("small", "cpu", "auto"),
    "event": ("large", "cpu", "auto"),
    "serial": ("large", "cpu", "float32"),
    "torch": ("small", "cpu:0", "auto"),
    "cuda": ("large", "cuda", "auto"),
}
HUB_CELL = 249  # its 300,000 synapses can overflow an accumulator


class Graph:
    def __init__(self, directory):
        self.connectome = load_connectome(directory)
        self.cells = np.arange(self.connectome.cell_count)
        self.interfaces = self.connectome.interfaces
        self.inputs = np.r_[self.interfaces.fc2, self.interfaces.epg, 400:500]

        # Body IDs run from 1 without gaps.
        table = feather.read_table(directory / WEIGHTS_FILE)
        pre_ids, post_ids, synapse_counts = (column.to_numpy() for column in table)
        transmitters = feather.read_table(directory / TRANSMITTERS_FILE)["consensus_nt"].to_numpy()
        shape = (len(self.cells),) * 2
        counts = csr_array((synapse_counts, (post_ids - 1, pre_ids - 1)), shape=shape, dtype=float)
        signs = np.where(transmitters == "acetylcholine", 1.0, -1.0)
        scales = 0.5 / np.maximum(counts.sum(axis=1), 1)
        self.weights = (diags_array(scales) @ counts @ diags_array(signs)).tocsr()


class Comparison:
    """An engine and the float64 reference, which receive the same calls."""

    def __init__(self, graph, device, precision, batch, weights=None, connectome=None, **options):
        self.graph = graph
        self.rng = np.random.default_rng(batch)
        self.engine = make_engine(
            connectome or graph.connectome,
            inputs=graph.inputs,
            batch=batch,
            device=device,
            precision=precision,
            **options,
        )
        self.weights = graph.weights if weights is None else weights
        self.relaxation = 0.5
        self.expected = np.zeros((len(graph.cells), batch))
        self.set_bias(self.rng.uniform(-0.05, 0.2, len(graph.cells)))

    def set_bias(self, bias):
        self.engine.set_bias(bias.astype(np.float32))
        self.bias = bias

    def advance_reference(self, drive, steps):
        external = np.tile(self.bias[:, None], len(drive))
        external[self.graph.inputs] += drive.T
        for _ in range(steps):
            targets = np.maximum(self.weights @ self.expected + external, 0)
            self.expected += self.relaxation * (targets - self.expected)

    def advance(self, steps=10, scale=1.0):
        drive = scale * self.rng.random((self.engine.batch, len(self.graph.inputs)))
        initial_maxima = self.expected.max(axis=0)
        self.engine.advance(drive.astype(np.float32), steps)
        self.advance_reference(drive, steps)
        # Rounding errors from before a collapse of all rates can decay more slowly than the rates.
        is_collapsing = initial_maxima > 10 * self.expected.max(axis=0)
        self.assert_close(
            np.where(is_collapsing & isinstance(self.engine, EventEngine), initial_maxima / 10, 0)
        )

    def assert_close(self, min_scales=0):
        actual = self.engine.rates(self.graph.cells)
        expected = self.expected.T
        assert (actual.dtype, actual.shape) == (np.float32, expected.shape)
        tolerances = 2e-4 * np.maximum(expected.max(axis=1), min_scales)
        assert (np.abs(actual - expected).max(axis=1) <= tolerances).all()


@pytest.fixture(autouse=True)
def lower_small_graph_limit(monkeypatch):
    monkeypatch.setattr("common.fly.engine.MAX_SMALL_GRAPH_EDGES", 100_000)


@pytest.fixture(scope="module")
def graphs(tmp_path_factory):
    return {
        name: Graph(save_random_graph(tmp_path_factory.mktemp(name), *size))
        for name, size in GRAPH_SIZES.items()
    }


@pytest.fixture(params=BACKENDS)
def backend(request, graphs):
    graph_name, device, precision = BACKENDS[request.param]
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("no CUDA device")
    return graphs[graph_name], device, precision


def test_make_engine_selects_by_size_device_and_precision(graphs):
    classes = {
        "block": BlockEngine,
        "event": EventEngine,
        "serial": SerialEngine,
        "torch": TorchEngine,
    }
    for name, expected in classes.items():
        graph_name, device, precision = BACKENDS[name]
        assert type(Comparison(graphs[graph_name], device, precision, 1).engine) is expected


@pytest.mark.parametrize("batch", [1, 3, 32, 37])
def test_rates_match_reference(backend, batch):
    comparison = Comparison(*backend, batch)
    for steps in (1, 0, 10, 3):
        comparison.advance(steps)


@pytest.mark.parametrize("batch", [1, 4])
def test_closed_loop_stays_accurate_for_1000_steps(backend, batch):
    comparison = Comparison(*backend, batch)
    cells = comparison.graph.interfaces
    comparison.bias[cells.pfl3] = -0.08  # leaves small rates, as calibration does
    comparison.set_bias(comparison.bias)

    def compute_drive(headings, action):
        cue = np.tile(np.cos(cells.fc2_angles - 0.2 * action), (batch, 1))
        heading = np.cos(cells.epg_angles - headings[:, None])
        return np.maximum(np.hstack([cue, heading, np.full((batch, 100), 0.5)]), 0)

    # Each side steers by its own rates.
    engine_headings, reference_headings = np.tile(np.arange(batch, dtype=float), (2, 1))
    actual = []
    expected = []
    for action in range(100):
        comparison.engine.advance(compute_drive(engine_headings, action))
        comparison.advance_reference(compute_drive(reference_headings, action), 10)
        comparison.assert_close()
        actual.append(comparison.engine.rates(cells.pfl3))
        expected.append(comparison.expected[cells.pfl3].T)
        engine_headings += 2 * actual[-1] @ cells.pfl3_side
        reference_headings += 2 * expected[-1] @ cells.pfl3_side
    assert reference_headings.min() > 10  # it followed the cue
    assert np.abs(np.subtract(actual, expected)).max() < 0.005 * np.ptp(expected)


def test_batch_holds_cases_of_any_scale(backend):
    comparison = Comparison(*backend, 4)
    comparison.set_bias(np.zeros(len(comparison.graph.cells)))
    for scales in ([0, 1e-6, 1, 1e4], [1, 1, 0, 1e-3], [0, 1e4, -1, 0], [1e30, 0, 1e-12, 1]):
        comparison.advance(scale=np.array(scales)[:, None])


@pytest.mark.parametrize("batch", [1, 9])
def test_highest_possible_rates_do_not_overflow(backend, batch):
    comparison = Comparison(*backend, batch)
    comparison.set_bias(np.where(comparison.graph.connectome.signs > 0, 1.0, -np.inf))
    for _ in range(4):
        comparison.advance(scale=0)
    assert comparison.engine.rates(np.array([HUB_CELL])).min() > 1.6  # the limit is 1 / (1 - gain)


@pytest.mark.parametrize(
    ("gain", "time_constant_ms"), [(0.1, 10), (0.8, 50), (0.95, 20), (0.99, 20)]
)
def test_rates_follow_gain_and_time_constant(backend, gain, time_constant_ms):
    graph = backend[0]
    connectome = graph.connectome.with_parameters(gain=gain, time_constant_ms=time_constant_ms)
    comparison = Comparison(*backend, 2, graph.weights * (gain / 0.5), connectome)
    comparison.relaxation = 10 / time_constant_ms
    comparison.advance(20)
    comparison.set_bias(np.where(connectome.signs > 0, 1.0, -np.inf))
    comparison.advance(60)


def test_edge_with_million_synapses_does_not_overflow(backend, tmp_path):
    annotations, transmitters, weights = build_model_rows()
    for body_id in range(len(annotations) + 1, 501):
        annotations.append({"bodyId": body_id, "superclass": "cb_intrinsic", "type": "random"})
        transmitters.append({"body": body_id, "consensus_nt": "acetylcholine"})
    for pre_id, post_id, synapse_count in [(401, 300, 1_000_000), (402, 301, 9_000), (403, 301, 5)]:
        weights.append({"body_pre": pre_id, "body_post": post_id, "weight": synapse_count})
    graph = Graph(save_tables(tmp_path, annotations, transmitters, weights))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("common.fly.engine.MAX_SMALL_GRAPH_EDGES", 0)
        comparison = Comparison(graph, *backend[1:], 2)
    comparison.advance()
    comparison.advance()


@pytest.mark.parametrize("batch", [1, 3])
def test_lesion_decays_to_exactly_zero(backend, batch):
    comparison = Comparison(*backend, batch)
    comparison.advance()
    lesioned = comparison.graph.interfaces.epg
    assert comparison.engine.rates(lesioned).max() > 0.1
    comparison.set_bias(
        np.where(np.isin(comparison.graph.cells, lesioned), -np.inf, comparison.bias)
    )
    comparison.advance(70)
    assert not comparison.engine.rates(lesioned).any()


def test_cases_survive_reset_and_removal_of_others(backend):
    comparison = Comparison(*backend, 67)
    engine = comparison.engine
    for remaining_count in (65, 40, 32, 5, 2, 1, 0):
        comparison.advance(2)
        reset_mask = comparison.rng.random(engine.batch) < 0.3
        engine.reset(reset_mask)
        comparison.expected[:, reset_mask] = 0
        keep_mask = comparison.rng.permutation(engine.batch) < remaining_count
        engine.keep(keep_mask)
        comparison.expected = comparison.expected[:, keep_mask]
        assert engine.batch == remaining_count
        comparison.assert_close()
    comparison.advance()


def test_removed_cases_are_not_computed(graphs, monkeypatch):
    cases = set()
    advance_case = engine_events._advance_case

    def record_case(network, external, states, scratch, case, *arguments):
        cases.add(case)
        advance_case(network, external, states, scratch, case, *arguments)

    monkeypatch.setattr(engine_events, "_advance_case", record_case)
    engine = make_engine(graphs["large"].connectome, inputs=np.array([0]), batch=10)
    engine.keep(np.arange(10) % 4 == 1)
    engine.advance(np.ones((3, 1)), 1)
    assert cases == {1, 5, 9}


def test_rates_accepts_boolean_mask(backend):
    comparison = Comparison(*backend, 2)
    comparison.advance()
    mask = comparison.graph.cells % 7 == 3
    expected = comparison.engine.rates(np.flatnonzero(mask))
    assert np.array_equal(comparison.engine.rates(mask), expected)
    with pytest.raises(IndexError):
        comparison.engine.rates(mask[:-1])


@pytest.mark.parametrize("batch", [1, 3])
def test_replaced_rows_accept_any_float_weights(backend, batch):
    graph = backend[0]
    rows = np.append(graph.interfaces.pfl3[::-1], graph.inputs[0])
    row_weights = graph.weights[rows]
    row_weights.data *= np.random.default_rng(0).uniform(0, 40, row_weights.nnz)  # beyond the gain
    weights = graph.weights.tolil()
    weights[rows] = row_weights
    comparison = Comparison(*backend, batch, weights.tocsr(), replaced_rows=(rows, row_weights))
    comparison.advance()
    comparison.advance()


def test_disconnected_brain_follows_only_its_drive(backend):
    graph = backend[0]
    rows = graph.interfaces.pfl3
    options = {"connected": False, "replaced_rows": (rows, graph.weights[rows])}
    Comparison(*backend, 3, graph.weights * 0, **options).advance()


def test_float32_precision_resolves_weak_effects(graphs):
    comparison = Comparison(graphs["large"], "cpu", "float32", 1)
    comparison.set_bias(np.zeros(len(comparison.graph.cells)))
    comparison.advance(20)
    expected = comparison.expected[:, 0]
    is_weak = (expected > 1e-6) & (expected < 1e-4)
    assert is_weak.sum() > 100
    assert comparison.engine.rates(is_weak)[0] == pytest.approx(expected[is_weak], rel=1e-3)


def test_event_engine_gives_same_bits_for_any_form_batch_and_threads(graphs, monkeypatch):
    graph = graphs["large"]
    rng = np.random.default_rng(0)
    bias = rng.uniform(-0.05, 0.2, len(graph.cells))
    drives = rng.random((3, 40, len(graph.inputs)))
    dense_calls = []
    write_sums = engine_dense.DenseProduct.write_sums

    def record_dense_call(*arguments):
        dense_calls.append(arguments)
        write_sums(*arguments)

    def compute_rates(batch, threads, event_fraction):
        monkeypatch.setattr(engine_events, "DENSE_EVENT_FRACTIONS", (event_fraction,) * 2)
        numba.set_num_threads(threads)
        dense_calls.clear()
        engine = make_engine(graph.connectome, inputs=graph.inputs, batch=batch)
        engine.set_bias(bias)
        for drive in drives:
            engine.advance(drive[:batch])
        return engine.rates(graph.cells)

    monkeypatch.setattr(engine_dense.DenseProduct, "write_sums", record_dense_call)
    max_threads = numba.get_num_threads()
    expected = compute_rates(40, 1, event_fraction=1)
    assert len(dense_calls) < 3  # only a change of grid needs the dense form
    for batch, event_fraction in [(40, 0), (1, 0), (3, 0.2), (33, 0.2)]:
        assert np.array_equal(compute_rates(batch, max_threads, event_fraction), expected[:batch])
        assert len(dense_calls) >= (30 if event_fraction == 0 else 3)


def test_invalid_arguments_raise_before_unchecked_kernels(backend):
    graph, device, precision = backend
    options = {"device": device, "precision": precision}
    engine = make_engine(graph.connectome, inputs=np.array([0, 1]), batch=2, **options)
    with pytest.raises(ValueError, match=r"\(3, 2\).*\(2, 2\)"):
        engine.advance(np.ones((3, 2)))
    with pytest.raises(ValueError, match="not finite"):
        engine.advance(np.array([[1, np.nan], [0, 0]]))
    with pytest.raises(ValueError, match="NaN"):
        engine.set_bias(np.full(len(graph.cells), np.nan))
    with pytest.raises(ValueError, match="twice"):
        make_engine(graph.connectome, inputs=np.array([1, 1]), batch=1, **options)
    with pytest.raises(IndexError):
        make_engine(graph.connectome, inputs=np.array([10**6]), batch=1, **options)
    with pytest.raises(ValueError, match="replaced_rows"):
        replaced_rows = [0], csr_array((1, 5))
        make_engine(graph.connectome, inputs=[1], batch=1, replaced_rows=replaced_rows, **options)


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a CUDA device")
def test_cuda_without_device_raises_input_error(graphs):
    with pytest.raises(InputError, match="--device cpu"):
        Comparison(graphs["small"], "cuda", "auto", 1)


@pytest.mark.skipif(not llvm.get_host_cpu_features().get("avx2"), reason="this CPU lacks AVX2")
def test_avx2_build_is_vectorized_and_correct(tmp_path):
    program = """
import sys, pytest
tests = "match_reference and not torch and not cuda"
assert not pytest.main([sys.argv[1], "--numprocesses=0", "-k", tests])
from common.fly import engine_dense, engine_events, engine_float
kernels = engine_float._advance_blocks, engine_dense._sum_block_inputs, engine_events._push_groups
for kernel in kernels:
    print(*kernel.inspect_asm().values())
"""
    target = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx2,+fma,+bmi2"}
    process = subprocess.run(
        [sys.executable, "-c", program, __file__],
        cwd=ROOT,
        env=os.environ | target | {"NUMBA_CACHE_DIR": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stdout + process.stderr
    for instruction in ("vpmaddwd", r"vfmadd\w+ps", "vpsllvd"):
        assert re.search(f"{instruction}.*ymm", process.stdout)
    assert "zmm" not in process.stdout


@pytest.mark.parametrize("is_pairwise", [True, False], ids=["x86 form", "Arm form"])
def test_multiply_pairs_is_exact_in_both_forms(monkeypatch, is_pairwise):
    monkeypatch.setattr(simd, "HAS_PAIRWISE_MULTIPLY", is_pairwise)

    @numba.njit
    def multiply_rows(terms, weights, result):
        first = simd.load(terms, 0, 32)
        second = simd.load(terms, 32, 32)
        products = simd.multiply_pairs(first, second, simd.load(weights, 0, 8), 1)
        simd.store(result, 0, simd.restore_lane_order(products))

    terms = np.random.default_rng(0).integers(-32_768, 32_768, (2, 32), np.int16)
    result = np.zeros(32, np.int32)
    multiply_rows(terms, np.arange(56, 64, dtype=np.uint32), result)
    assert np.array_equal(result, [58, 59] @ terms.astype(np.int64))
