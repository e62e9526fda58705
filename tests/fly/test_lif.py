"""The LIF kernel against Brian2 and against a dense NumPy implementation."""

import numpy as np
import pyarrow as pa
import pytest
from scipy.linalg import expm

from common.fly import lif
from common.fly.connectome import load_connectome
from common.fly.experiments import find_all_cells, generate_input_events
from common.fly.lif_benchmark import (
    Brian2Simulator,
    benchmark_lif,
    format_lif_benchmark,
    simulate_chunks,
    sort_spikes,
)
from tests.fly.connectome_tables import save_tables

NO_CELLS = np.empty(0, np.int64)


def generate_event_chunks(cells, rate_hz, step_count):
    return list(generate_input_events(np.full(len(cells), rate_hz), step_count, 0, 0))


def simulate_dense(connectome, stimulated_cells, input_events):
    """Integrate every cell at every step, in millivolts above rest."""
    parameters = connectome.parameters
    weight_mv = parameters.synaptic_weight_mv
    weights = (connectome.synapse_counts.toarray() * connectome.signs * weight_mv).T.copy()
    rate = 1 / parameters.time_constant_ms
    propagator = expm(0.1 * np.array([[-rate, rate], [0, -1 / 5]]))
    state = np.zeros((2, connectome.cell_count))
    refractory_steps = np.full(connectome.cell_count, 22)
    refractory_steps[stimulated_cells] = 1
    release_steps = np.zeros(connectome.cell_count)
    has_spiked = np.zeros((len(input_events), connectome.cell_count), bool)
    for step, events in enumerate(input_events):
        state = propagator @ state
        has_spiked[step] = state[0] > 7
        release_steps[has_spiked[step]] = step + refractory_steps[has_spiked[step]]
        if step >= 18:
            state[1] += weights[has_spiked[step - 18]].sum(axis=0)
        state[0, stimulated_cells[events]] += 250 * weight_mv
        state[:, release_steps > step] = 0
    return np.stack(np.nonzero(has_spiked))


@pytest.mark.parametrize(
    ("directory", "silenced", "parameters"),
    [
        ("steering-circuit", [], {}),
        (None, ["FC2A"], {"synaptic_weight_mv": 0.5, "time_constant_ms": 12, "signs": {"glut": 1}}),
    ],
    ids=["steering circuit", "model circuit with other parameters"],
)
def test_lif_simulation_matches_brian2_spike_for_spike(request, directory, silenced, parameters):
    if directory:
        directory = request.getfixturevalue("shared_directory") / "data" / directory
    connectome = load_connectome(directory).with_parameters(**parameters)
    stimulated_cells = find_all_cells(connectome, ["EPG", "FC2"])[::2]
    silenced_cells = find_all_cells(connectome, silenced)
    event_chunks = generate_event_chunks(stimulated_cells, 150, 2_700)
    simulation = lif.LifSimulation(connectome, stimulated_cells, silenced_cells)
    spikes = simulate_chunks(simulation, event_chunks)
    reference = Brian2Simulator(connectome, silenced_cells, "numpy")
    expected, _ = reference.simulate(stimulated_cells, np.concatenate(event_chunks))
    assert np.isin(expected.cells, stimulated_cells, invert=True).sum() > 1_000
    assert np.array_equal(sort_spikes(spikes), sort_spikes(expected))


@pytest.mark.parametrize(
    ("weight_mv", "time_constant_ms", "rate_hz"),
    [(0.275, 20, 400), (1.0, 10, 40), (0.6, 200, 300), (0.02, 20, 10_000), (30, 20, 10_000)],
)
def test_lif_simulation_matches_dense_integration(tmp_path, weight_mv, time_constant_ms, rate_hz):
    """The graph is sparse, so cells are activated late. Some edges exceed one packed edge."""
    rng = np.random.default_rng(0)
    body_ids = np.arange(600)
    counts = np.ceil(rng.lognormal(2, 1.3, 6_000)).astype(np.int64)
    counts[:20] = np.arange(20) * 500 + 4_095
    pre_ids, post_ids = rng.choice(body_ids, (2, len(counts)))
    annotations = {"bodyId": body_ids, "type": rng.choice(list("abc"), 600)}
    annotations |= {"superclass": ["cell"] * 600, "instance": [""] * 600}
    transmitters = rng.choice(["ach", "gaba", "dopamine"], 600, p=[0.6, 0.35, 0.05])
    save_tables(
        tmp_path,
        pa.table(annotations),
        pa.table({"body": body_ids, "consensus_nt": transmitters}),
        pa.table({"body_pre": pre_ids, "body_post": post_ids, "weight": counts}),
    )
    connectome = load_connectome(tmp_path).with_parameters(
        synaptic_weight_mv=weight_mv, time_constant_ms=time_constant_ms, signs={"dopamine": 0}
    )
    stimulated_cells = body_ids[::40]
    event_chunks = generate_event_chunks(stimulated_cells, rate_hz, 1_800)
    spikes = simulate_chunks(
        lif.LifSimulation(connectome, stimulated_cells, NO_CELLS), event_chunks
    )
    expected = simulate_dense(connectome, stimulated_cells, np.concatenate(event_chunks))
    assert len(np.unique(expected[1])) > len(stimulated_cells) + 10
    assert np.array_equal(sort_spikes(spikes), expected)


def test_benchmark_lif_reports_whether_spikes_are_identical(monkeypatch):
    """Brian2 gets another weight, which changes the spikes unless the cells have no targets."""

    def create_reference(connectome, silenced_cells, _):
        modified = connectome.with_parameters(synaptic_weight_mv=0.5)
        return Brian2Simulator(modified, silenced_cells, "numpy")

    monkeypatch.setattr("common.fly.lif_benchmark.Brian2Simulator", create_reference)
    result = benchmark_lif(load_connectome(), [["DNa02"], ["EPG"]], duration_s=0.027, trials=2)
    assert [row["has_identical_spikes"] for row in result["rows"]] == [True, True, False, False]
    assert result["rows"][0]["rate_difference_hz"] == result["rows"][0]["brian2_rate_difference_hz"]
    assert format_lif_benchmark(result).count("| yes |") == 2
