"""Weight files, their selection, NumPy inference, and resumable training state."""

import numpy as np
import pytest
import torch
from torch import nn

from common.errors import InputError
from common.inference import MLP
from common.muon import Muon
from common.training_state import TrainingStateFile, check_stored_settings
from common.weights import Weights, find_selected_weights, update_selection


def make_weights(loss):
    return Weights({"model": "example"}, {"loss": np.array([loss], np.float16)})


def get_loss(weights):
    return weights.tensors["loss"][0]


@pytest.mark.parametrize("suffix", [".npz", ".pt"])
def test_weights_round_trip_with_same_digest(suffix, tmp_path):
    network = nn.Linear(3, 2)
    nn.init.constant_(network.bias, 1e6)  # beyond float16
    weights = Weights.from_module(network, {"model": "example"})
    weights.save(tmp_path / f"weights{suffix}")
    loaded = Weights.load(str(tmp_path / f"weights{suffix}"), "example")
    assert loaded.digest == weights.digest
    assert loaded.tensors["weight"].dtype == np.float16
    assert loaded.tensors["bias"].tolist() == [1e6, 1e6]
    with pytest.raises(InputError, match="holds example weights"):
        Weights.load(loaded.path, "other")


def test_selection_prefers_local_weights_and_destroys_none(tmp_path):
    local_path = tmp_path / "local.pt"
    bundled_path = tmp_path / "bundled.npz"
    make_weights(5).save(bundled_path)
    selected_losses = []
    for loss in (6, 4, 5, 3):
        selected = Weights.load(find_selected_weights(local_path, bundled_path), "example")
        update_selection(make_weights(loss), selected, get_loss, local_path)
        selected = Weights.load(find_selected_weights(local_path, bundled_path), "example")
        selected_losses.append(get_loss(selected))
    assert selected_losses == [5, 4, 4, 3]
    assert {get_loss(Weights.load(path, "example")) for path in tmp_path.iterdir()} == {3, 4, 5}


@pytest.mark.parametrize(
    ("name", "activation"), [("tanh", nn.Tanh), ("relu", nn.ReLU), ("silu", nn.SiLU)]
)
def test_mlp_matches_torch(name, activation):
    torch.manual_seed(0)
    network = nn.Sequential(nn.Linear(5, 8), activation(), nn.Linear(8, 2))
    tensors = {key: tensor.numpy() for key, tensor in network.state_dict().items()}
    inputs = torch.randn(16, 5) * torch.logspace(-2, 3, 16)[:, None]
    actual = MLP.from_state_dict(tensors, name)(inputs.numpy())
    np.testing.assert_allclose(actual, network(inputs).detach(), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("shape", [(6, 10), (10, 6)])
def test_muon_matches_torch(shape):
    torch.manual_seed(0)
    actual = nn.Parameter(torch.zeros(shape))
    expected = nn.Parameter(torch.zeros(shape))
    optimizers = [
        Muon([actual], lr=1.0, momentum=0.9),
        torch.optim.Muon([expected], lr=1.0, momentum=0.9, weight_decay=0),
    ]
    for _ in range(3):
        actual.grad = torch.randn(shape)
        expected.grad = actual.grad.clone()
        for optimizer in optimizers:
            optimizer.step()
    assert (actual - expected).norm() < 0.05 * expected.norm()  # torch's uses bfloat16


def test_training_state_resumes_only_same_settings(tmp_path):
    output_path = tmp_path / "weights.pt"
    TrainingStateFile(output_path, {"seed": 1}).save({"step": 7})
    assert TrainingStateFile(output_path, {"seed": 2}).load() is None
    state_file = TrainingStateFile(output_path, {"seed": 1})
    assert state_file.load()["step"] == 7
    state_file.delete()
    assert not list(tmp_path.iterdir())


def test_check_stored_settings_names_both_values(tmp_path):
    check_stored_settings(tmp_path, {"seed": 1, "steps": 5}, {"seed": 1})
    with pytest.raises(InputError, match="stored seed=1 differs from requested 2"):
        check_stored_settings(tmp_path, {"seed": 1}, {"seed": 2})
