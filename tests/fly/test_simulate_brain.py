"""`simulate_brain` and its script."""

import csv

import numpy as np
import pyarrow.parquet as pq
import pytest
from PIL import Image

from common.errors import InputError
from common.fly.connectome import find_cells, load_connectome
from common.fly.experiments import simulate_brain
from common.paths import OUTPUTS
from common.storage import read_json
from scripts import simulate_brain as script
from tests.fly.connectome_tables import save_tables


@pytest.fixture(scope="module")
def chain_directory(tmp_path_factory):
    """Input 1 excites 2, which excites 3. Input 4 excites 5, which forms a loop with 6."""
    types = ["input", "relay", "=target$x$", "trigger", "loop", "loop"]
    annotations = [
        {"bodyId": index, "superclass": "cell", "type": name, "instance": f"{name}_L"}
        | {"somaLocation": [index, index % 2, index**2]}
        for index, name in enumerate(types, start=1)
    ]
    edges = [(1, 2, 200), (2, 3, 200), (4, 5, 200), (5, 6, 500), (6, 5, 500)]
    return save_tables(
        tmp_path_factory.mktemp("chain"),
        annotations,
        [{"body": row["bodyId"], "consensus_nt": "acetylcholine"} for row in annotations],
        [dict(zip(("body_pre", "body_post", "weight"), edge, strict=True)) for edge in edges],
    )


def run_main(monkeypatch, *arguments):
    monkeypatch.setattr("sys.argv", ["simulate_brain.py", *map(str, arguments)])
    script.main()


def read_summary(tag):
    with (OUTPUTS / "brain" / tag / "summary.csv").open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


def test_rate_model_matches_float64_euler_steps():
    connectome = load_connectome()
    response = simulate_brain(
        connectome,
        stimulate=["EPG", "FC2B:L=0.25", "Delta7=-0.1"],
        silence="PFL3-left",
        record=["DNa02", 50],
        duration=0.29,
        gain=0.8,
        time_constant_ms=50,
        signs={"glutamate": 1},
    )
    counts = connectome.synapse_counts.toarray()
    weights = 0.8 * counts / counts.sum(axis=1, keepdims=True).clip(1)
    drive = np.zeros(216)
    for selector, value in {"EPG": 1, "FC2B:L": 0.25, "Delta7": -0.1, "PFL3-left": -np.inf}.items():
        drive[find_cells(connectome, selector)] = value
    rates = [np.zeros(216)]
    for _ in range(29):
        rates.append(rates[-1] + 0.2 * (np.maximum(weights @ rates[-1] + drive, 0) - rates[-1]))
    expected = np.array(rates[1:])
    assert response.mean_rates == pytest.approx(expected.mean(axis=0), rel=1e-5)
    assert response.final_rates == pytest.approx(expected[-1], rel=1e-5)
    recording = response.recording.to_pydict()
    assert recording["rate"] == pytest.approx(expected[:, [49, 214, 215]].ravel(), rel=1e-5)
    assert (recording["time_s"][-1], recording["body_id"][-3:]) == (0.29, [50, 215, 216])
    assert set(response.summary["body_id"].to_numpy() - 1) == set(expected.nonzero()[1])
    assert response.record["brain"]["parameters"]["gain"] == 0.8


def test_lif_spikes_depend_on_seed_and_trial_but_not_on_thread_count(monkeypatch):
    def simulate_spikes(thread_count, seed):
        monkeypatch.setattr("numba.get_num_threads", lambda: thread_count)
        options = {"record": "*", "duration": 0.1, "trials": 5, "seed": seed}
        return simulate_brain(model="lif", stimulate="EPG", **options).recording

    spikes = simulate_spikes(1, 7)
    assert spikes.equals(simulate_spikes(4, 7))
    assert not spikes.equals(simulate_spikes(4, 8))
    assert len(set(np.bincount(spikes["trial"]))) > 1


def test_lif_mean_rates_count_recorded_spikes_within_duration(chain_directory):
    options = {"model": "lif", "record": "*", "duration": 0.5, "trials": 20}
    response = simulate_brain(str(chain_directory), stimulate={"input": 100}, **options)
    assert response.get_mean_rates("input") == pytest.approx([100], rel=0.1)
    counts = np.bincount(response.recording["body_id"], minlength=7)[1:]
    assert response.mean_rates == pytest.approx(counts / 10)
    assert response.recording["time_s"].to_numpy().max() < 0.5
    assert response.summary["body_id"].to_pylist() == [1, 2, 3]
    assert not response.is_self_sustained


def test_lif_silenced_cell_fires_without_effect(chain_directory):
    response = simulate_brain(chain_directory, model="lif", stimulate="input", silence="relay")
    assert response.summary["type"].to_pylist() == ["input", "relay"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"stimulate": []}, "no cell is stimulated"),
        ({"stimulate": "EPG=150Hz"}, "'EPG=150Hz' has an invalid value"),
        ({"stimulate": "EPG=nan"}, "invalid value"),
        ({"stimulate": "EPG=-1", "model": "lif"}, "from 0 to 10,000"),
        ({"stimulate": ["EPG=1", "EPG=2"]}, "two values"),
        ({"stimulate": ["FC2=1", "FC2A=2"]}, "stimulated with both 1 and FC2A=2"),
        ({"record": "PFL4"}, "nearest types are PFL"),
        ({"model": "hh"}, "use rate or lif"),
        ({"duration": 0.001}, "use 0.01 to 600 seconds"),
        ({"trials": 2}, "deterministic"),
        ({"trials": 0}, "trials=0 is out of range"),
        ({"seed": -1}, "seed=-1 is negative"),
        ({"synaptic_weight_mv": 0.2}, "no synaptic weight"),
        ({"model": "lif", "gain": 0.9}, "no gain"),
    ],
)
def test_simulate_brain_rejects_invalid_arguments(options, message):
    with pytest.raises(InputError, match=message):
        simulate_brain(**{"stimulate": "EPG"} | options)


def test_script_writes_rate_outputs_and_replaces_them_only_with_overwrite(
    chain_directory, monkeypatch, capsys
):
    arguments = ["--connectome", chain_directory, "--stimulate", "input=2", "--tag", "chain"]
    run_main(monkeypatch, *arguments, "--record", 3, "--gain", 0.1)
    rows = read_summary("chain")
    assert list(rows[0]) == ["body_id", "type", "instance", "mean_rate", "final_rate"]
    assert [row["type"] for row in rows] == ["input", "relay", "'=target$x$"]
    assert [float(row["final_rate"]) for row in rows] == pytest.approx([2, 0.2, 0.02])
    directory = OUTPUTS / "brain" / "chain"
    assert pq.read_table(directory / "traces.parquet")["body_id"].to_pylist() == [3] * 100
    assert read_json(directory / "experiment.json", "brain experiment")["stimulate"] == {"input": 2}
    with Image.open(directory / "response.png") as image:
        assert image.width > image.height  # it has the panel of soma positions
    assert "\nrelay " in capsys.readouterr().out

    with pytest.raises(InputError, match="--overwrite"):
        run_main(monkeypatch, *arguments, "--model", "lif")
    assert read_summary("chain") == rows
    run_main(monkeypatch, *arguments, "--model", "lif", "--overwrite")
    assert [path.name for path in directory.glob("*.parquet")] == ["spikes.parquet"]
    assert "self-sustained" not in capsys.readouterr().out


def test_script_reports_self_sustained_activity(chain_directory, monkeypatch, capsys):
    arguments = ["--connectome", chain_directory, "--model", "lif", "--trials", 3]
    run_main(monkeypatch, *arguments, "--stimulate", "trigger", "--record", "loop")
    assert "self-sustained in 3 of 3 trials: up to 2 cells" in capsys.readouterr().out


def test_script_writes_empty_summary_without_response(monkeypatch):
    run_main(monkeypatch, "--model", "lif", "--stimulate", "EPG=0", "--tag", "empty")
    assert read_summary("empty") == []


def test_script_rejects_unknown_selector_in_one_line(run_script):
    stderr = run_script("simulate_brain", "--stimulate", "EGP", "--tag", "typo", status=2).stderr
    assert "nearest types are EPG" in stderr
    assert not list(OUTPUTS.glob("brain/typo/*"))
