"""Preparing a brain, and the sub-circuit that makes it fast."""

import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from scipy.sparse import block_diag, csr_array

from common.errors import InputError
from common.fly import calibration, motor_training, probing
from common.fly.brain import Brain
from common.fly.calibration import get_preparation_path, load_or_prepare_brain
from common.fly.connectome import CELL_ARRAYS, MALECNS_DIGEST, load_connectome
from common.fly.environment import wrap_angles
from common.fly.probing import record_responses, reduce_brain, sample_probes

FIXTURES = Path(__file__).parent / "fixtures" / "v1"


@pytest.fixture(scope="module")
def steering_circuit(shared_directory):
    return load_connectome(shared_directory / "data" / "steering-circuit")


@pytest.fixture
def short_training(monkeypatch, tmp_path):
    monkeypatch.setattr(calibration, "ONLINE", tmp_path)
    monkeypatch.setattr(motor_training, "ADAPTER_STEPS", 150)
    monkeypatch.setattr(motor_training, "TUNING_STEPS", 10)
    monkeypatch.setattr(calibration, "TRAIN_ACTION_COUNT", 16)


@pytest.fixture(scope="module")
def padded_circuit():
    """The model circuit, with 40 relay cells that affect PFL3 and 400 tonic cells behind them."""
    circuit = load_connectome()
    interfaces = circuit.interfaces
    rng = np.random.default_rng(0)
    relays = circuit.cell_count + np.arange(40)
    tonic_cells = relays[-1] + 1 + np.arange(400)
    counts = block_diag([circuit.synapse_counts, csr_array((440, 440))]).toarray().astype(np.int32)
    counts[np.ix_(interfaces.pfl3, relays[:20])] = rng.integers(10, size=(24, 20))
    counts[np.ix_(relays[:20], relays[20:])] = rng.integers(40, size=(20, 20))
    counts[relays[20:], interfaces.epg[:20]] = 200
    counts[np.ix_(relays, tonic_cells)] = rng.integers(2, size=(40, 400))
    cell_arrays = {
        name: getattr(circuit, name)[np.r_[: circuit.cell_count, [interfaces.epg[0]] * 440]]
        for name in CELL_ARRAYS
    }
    return replace(
        circuit,
        digest="1" * 64,
        synapse_counts=csr_array(counts),
        interfaces_or_error=replace(interfaces, lamina=tonic_cells),
        **cell_arrays,
    )


def compute_settled_activity(brain, headings, cues):
    state = brain.create_state(len(headings))
    for _ in range(3):
        activity = state.advance(np.full((len(headings), 36, 64), 60, np.float32), headings, cues)
    return activity


def test_real_wiring_turns_towards_cue(steering_circuit):
    prepared = load_or_prepare_brain(steering_circuit)
    assert prepared.path == get_preparation_path(steering_circuit, bundled=True)
    rng = np.random.default_rng(0)
    headings = rng.uniform(-np.pi, np.pi, 64)
    errors = rng.choice([-1, 1], 64) * rng.uniform(1, 2, 64)
    activity = compute_settled_activity(prepared.anatomical, headings, headings + errors)
    assert (np.sign(prepared.left_minus_right(activity)[:, 0]) == np.sign(errors)).all()
    tuned_activity = compute_settled_activity(prepared.tuned, headings, headings + errors)
    decoded = prepared.tuned_adapter.decode_heading_errors(tuned_activity)
    assert np.degrees(np.abs(wrap_angles(decoded - errors)).mean()) < 3


def test_prepare_brain_reproduces_bundled_preparation(monkeypatch, tmp_path):
    monkeypatch.setattr(calibration, "ONLINE", tmp_path)
    circuit = load_connectome()
    bundled = load_or_prepare_brain(circuit)
    prepared = calibration.prepare_brain(circuit)
    assert bundled.path != prepared.path == load_or_prepare_brain(circuit).path
    np.testing.assert_allclose(prepared.tuned.thresholds, bundled.tuned.thresholds, rtol=1e-3)
    np.testing.assert_allclose(prepared.tuned.scales, bundled.tuned.scales, rtol=1e-3)
    assert prepared.checks == pytest.approx(bundled.checks, rel=0.15)
    assert prepared.checks["v3_error_deg"] < prepared.checks["v2_error_deg"]

    anatomical = circuit.build_weight_matrix(circuit.interfaces.pfl3).toarray()
    tuned = prepared.tuned.pfl3_weights.toarray()
    assert (np.sign(tuned) == np.sign(anatomical)).all()
    assert not np.allclose(tuned, anatomical, rtol=0.02)
    np.testing.assert_allclose(np.abs(tuned).sum(axis=1), 0.5, rtol=1e-5)


def test_malecns_preparation_is_bundled():
    assert get_preparation_path(replace(load_connectome(), digest=MALECNS_DIGEST), True).exists()


@pytest.mark.parametrize(
    "overrides", [{"gain": 0.8}, {"time_constant_ms": 40}, {"signs": {"glutamate": 1}}]
)
def test_preparation_path_depends_on_rate_parameters(overrides):
    circuit = load_connectome()
    changed = circuit.with_parameters(**overrides)
    assert get_preparation_path(changed) != get_preparation_path(circuit)
    assert not get_preparation_path(changed, bundled=True).exists()


def test_require_steering_rejects_brain_without_cue_input(short_training):
    circuit = load_connectome()
    counts = circuit.synapse_counts.copy()
    counts.data[np.isin(counts.indices, circuit.interfaces.fc2)] = 0
    with pytest.raises(InputError, match="cannot steer"):
        load_or_prepare_brain(
            replace(circuit, digest="0" * 64, synapse_counts=counts)
        ).require_steering()


def test_reduce_brain_grows_until_it_matches_whole_graph(padded_circuit, monkeypatch):
    brain = Brain(padded_circuit, np.zeros(24, np.float32), np.ones(24, np.float32))
    probes = sample_probes(0, 4, with_images=False)
    monkeypatch.setattr(probing, "MAX_UNREDUCED_EDGES", 0)
    monkeypatch.setattr(probing, "SUBCIRCUIT_SIZES", (0,))  # omits the second layer of relays
    monkeypatch.setattr(probing, "MAX_SUBCIRCUIT_ERROR", 0.002)
    assert reduce_brain(brain, probes) is brain

    monkeypatch.setattr(probing, "SUBCIRCUIT_SIZES", (0, 250))
    reduced = reduce_brain(brain, probes)
    assert reduced.connectome.cell_count < 300
    other_probes = sample_probes(1, 4, with_images=False)
    expected = record_responses(brain, other_probes).activity[128:]
    actual = record_responses(reduced, other_probes).activity[128:]
    np.testing.assert_allclose(actual, expected, atol=2e-4)
    without_background = record_responses(replace(reduced, background_input=None), other_probes)
    assert np.abs(without_background.activity[128:] - expected).max() > 1e-3


def test_subcircuit_preparation_is_checked_on_whole_graph(
    padded_circuit, short_training, monkeypatch
):
    expected = calibration.prepare_brain(padded_circuit)
    monkeypatch.setattr(probing, "MAX_UNREDUCED_EDGES", 0)
    monkeypatch.setattr(probing, "SUBCIRCUIT_SIZES", (250,))
    actual = calibration.prepare_brain(padded_circuit)
    assert actual.tuned.connectome is padded_circuit
    assert 0 < actual.checks.pop("subcircuit_error") < 0.01
    assert actual.checks == pytest.approx(expected.checks, rel=0.1)
    np.testing.assert_allclose(actual.tuned.thresholds, expected.tuned.thresholds, atol=1e-4)


def test_retina_effect_matches_analytic_value():
    circuit = load_connectome()
    interfaces = circuit.interfaces
    receptor = interfaces.dna02[:1]
    counts = csr_array(([1], (interfaces.pfl3[:1], receptor)), circuit.synapse_counts.shape, "i4")
    interfaces = replace(interfaces, retina=receptor, retina_pixels=np.array([0]))
    graph = replace(circuit, digest="2" * 64, synapse_counts=counts, interfaces_or_error=interfaces)
    brain = Brain(graph, np.zeros(24, np.float32), np.ones(24, np.float32))
    probes = sample_probes(0, 3, with_images=False)
    probes = probes._replace(depth=np.zeros_like(probes.depth))  # a drive of 1
    assert probing.measure_retina_effect(brain, probes) == pytest.approx(graph.gain, rel=1e-4)


def test_v1_preparation_file_loads(monkeypatch, tmp_path):
    circuit = load_connectome()
    bundled = load_or_prepare_brain(circuit)
    monkeypatch.setattr(calibration, "ONLINE", tmp_path)
    monkeypatch.setattr(calibration, "ASSETS", tmp_path)
    directory = calibration.get_brain_directory(circuit)
    directory.mkdir(parents=True)
    shutil.copy(FIXTURES / "prepared.pt", directory)
    prepared = load_or_prepare_brain(circuit)
    assert prepared.checks["v3_error_deg"] == pytest.approx(1.0180562835292675, abs=1e-9)
    np.testing.assert_allclose(prepared.tuned.thresholds, bundled.tuned.thresholds, rtol=1e-3)
    cues = np.linspace(-3, 3, 16)
    activity = compute_settled_activity(prepared.tuned, np.zeros(16), cues)
    decoded = prepared.tuned_adapter.decode_heading_errors(activity)
    np.testing.assert_allclose(decoded, cues, atol=0.1)
