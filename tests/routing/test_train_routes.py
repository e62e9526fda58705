"""The training data, the losses, the optimizer, the training loop and the selection of weights."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy import ndimage

from common.errors import InputError
from common.routing.evaluation import select_weights
from common.routing.losses import compute_reg_terms, compute_seg_terms, count_visits
from common.routing.networks import NETWORKS
from common.routing.planners import CHECKPOINT_DIRECTORY, load_planner, load_weights
from common.routing.problem import CELL_SIZE_M, Scene
from common.routing.scenes import SceneConfig, sample_scenes
from common.routing.search import compute_cost_to_go
from common.routing.terrain import generate_terrain
from common.routing.training_data import BLOCK_UPDATES, generate_batches, resample_tile
from common.weights import Weights
from scripts import train_routes
from scripts.train_routes import MuonAdamW, Trainer, TrainingSettings, train_network


@pytest.fixture(scope="module")
def scenes():
    return sample_scenes([generate_terrain(400, seed=1)], "train", 256, 4, SceneConfig())


@pytest.fixture(scope="module")
def validation_scenes():
    return sample_scenes([generate_terrain(256, seed=2)], "validation", 256, 2, SceneConfig())


class TinyNetwork(torch.nn.Conv2d):
    def __init__(self):
        super().__init__(3, 8, 3, padding=1)

    def compute_outputs(self, x):
        return super().forward(x)[:, :4].float()

    def forward(self, x):
        return self.compute_outputs(x)[:, 1:2]


def test_optimizer_matches_torch_muon():
    torch.manual_seed(0)
    kernel = torch.nn.Parameter(torch.randn(16, 8, 3, 3))
    initial = kernel.detach().clone()
    matrix = torch.nn.Parameter(initial.flatten(1).clone())
    optimizer = MuonAdamW([kernel, torch.nn.Parameter(torch.ones(1))], torch.tensor(0.1))
    reference = torch.optim.Muon([matrix], 0.1, 0.1, 0.95, adjust_lr_fn="match_rms_adamw")
    for _ in range(3):
        kernel.grad = torch.randn_like(kernel)
        matrix.grad = kernel.grad.flatten(1).clone()
        optimizer.step()
        reference.step()
    # The tolerance allows for the reference's bfloat16.
    assert (kernel.flatten(1) - matrix).norm() < 0.03 * (kernel - initial).norm()


def test_resample_tile_matches_scipy():
    tile = np.random.default_rng(0).random((300, 400), np.float32)
    matrix = np.array([[2.5, -1], [1.2, 3]])
    center = np.array([128.0, 200])
    offset = center - matrix @ (128, 128)
    expected = ndimage.affine_transform(tile, matrix, offset, (256, 256), order=1, mode="mirror")
    np.testing.assert_allclose(resample_tile(tile, matrix, center), expected, atol=1e-6)


def test_batch_labels_solve_their_input_in_each_symmetry(scenes):
    batches = generate_batches(scenes, "seg", 1, 0, 0, "cpu")
    for _ in range(BLOCK_UPDATES):
        heights, markers, mask, cost_to_go, cost_from_start, route = next(batches)[0].numpy()
        start, goal = (tuple(np.argwhere(markers == marker)[0]) for marker in (0, 1))
        scene = Scene(heights.astype(float), mask == 1, start, goal)
        expected = compute_cost_to_go(scene) / CELL_SIZE_M
        np.testing.assert_allclose(cost_to_go, np.nan_to_num(expected, posinf=-1), 1e-4)
        np.testing.assert_allclose(
            (cost_to_go + cost_from_start)[route == 1], expected[start], 1e-4
        )


def test_loss_terms_are_lower_for_the_true_labels(scenes):
    batch = next(generate_batches(scenes, "seg", 2, 1, 0, "cpu"))
    exact = batch[:, 3:4].clamp(min=0)
    matched = compute_reg_terms(exact, batch)
    swapped = compute_reg_terms(exact.flip(0), batch)
    assert matched["mse"] == 0
    assert matched["bellman"] < 1e-5
    assert all(matched[name] < swapped[name] for name in matched)
    outputs = (20 * batch[:, 5:] - 20).expand(-1, 4, -1, -1)
    matched = compute_seg_terms(outputs, batch)
    swapped = compute_seg_terms(outputs.flip(0), batch)
    for name in ("bce", "bottleneck", "structured_path"):
        assert matched[name] < swapped[name] / 2


def test_count_visits_accumulates_where_rollouts_stop():
    can_move = (torch.arange(16) < 9).expand(1, 1, 16, 16)
    rightward = torch.full((1, 1, 16, 16), 4)
    counts = count_visits(rightward, can_move, torch.zeros(1))
    assert counts.sum() == 128 * 512
    assert counts[..., 9].sum() > 100 * counts[..., 8].sum() > 0


def test_training_learns_and_resumes_exactly(scenes, validation_scenes, tmp_path, monkeypatch):
    monkeypatch.setitem(NETWORKS, "seg", TinyNetwork)
    monkeypatch.setattr(train_routes, "SAVE_INTERVAL_S", 0)
    settings = TrainingSettings("seg", BLOCK_UPDATES + 4, batch=1, lr=0.1, seed=0)
    arguments = (settings, scenes, validation_scenes, tmp_path / "seg.pt", "cpu")
    train_batch = Trainer.train_batch
    probabilities = []

    def record_and_train(trainer, batch, update_index):
        probabilities.append(float(trainer.network(batch[:, :3]).detach().sigmoid().mean()))
        if len(probabilities) == 2 * BLOCK_UPDATES + 6:
            raise KeyboardInterrupt
        train_batch(trainer, batch, update_index)

    monkeypatch.setattr(Trainer, "train_batch", record_and_train)
    uninterrupted = train_network(*arguments)
    assert probabilities[-1] < probabilities[0] / 2  # nearly every cell is off the route
    with pytest.raises(KeyboardInterrupt):
        train_network(*arguments)
    assert train_network(*arguments).digest == uninterrupted.digest
    assert len(probabilities) == 2 * BLOCK_UPDATES + 10
    assert probabilities[-4:] == probabilities[BLOCK_UPDATES : BLOCK_UPDATES + 4]


def test_diverged_training_keeps_earlier_weights(scenes, validation_scenes, tmp_path, monkeypatch):
    monkeypatch.setitem(NETWORKS, "seg", TinyNetwork)
    train_batch = Trainer.train_batch

    def train_and_diverge(trainer, batch, update_index):
        train_batch(trainer, batch, update_index)
        if update_index == 2:
            trainer.network.bias.data.fill_(torch.nan)

    monkeypatch.setattr(Trainer, "train_batch", train_and_diverge)
    settings = TrainingSettings("seg", steps=4, batch=1)
    arguments = (scenes, validation_scenes, path := tmp_path / "seg.pt", "cpu")
    weights = train_network(settings, *arguments)
    assert weights.record["selected_update"] == 2
    with pytest.raises(InputError, match="lower --lr"):
        train_network(replace(settings, steps=6), *arguments)
    assert Weights.load(path, "seg").digest == weights.digest


def test_reg_trains_from_scratch_and_from_a_parent(scenes, validation_scenes, tmp_path):
    settings = TrainingSettings("reg", steps=1, batch=2, lr=1e-3)
    arguments = (settings, scenes, validation_scenes, tmp_path / "reg.pt", "cpu")
    assert train_network(*arguments).tensors["classifier.0.weight"].any()  # it starts at zero
    parent = load_weights("reg")
    trained = train_network(*arguments, parent)
    key = "trunk.top_down_convs.0.weight"
    before, after = (weights.tensors[key].astype(float) for weights in (parent, trained))
    assert 0 < np.linalg.norm(after - before) < 0.1 * np.linalg.norm(before)
    assert trained.record["parent"]["digest"] == parent.digest
    with pytest.raises(InputError, match="holds reg"):
        load_planner("seg", tmp_path / "reg.pt")


def test_selection_keeps_the_better_weights_as_default(tmp_path, monkeypatch):
    monkeypatch.setattr("common.routing.planners.CHECKPOINT_DIRECTORY", tmp_path)
    validation_scenes = sample_scenes([generate_terrain(512, 77)], "test", 256, 6, SceneConfig())
    bundled = load_planner("reg").weights
    assert not select_weights(bundled, validation_scenes, "cpu")  # too few scenes
    monkeypatch.setattr("common.routing.evaluation.MIN_SELECTION_SCENES", 6)
    untrained = Weights.from_module(NETWORKS["reg"](), {"model": "reg"})
    assert not select_weights(untrained, validation_scenes, "cpu")
    assert load_planner("reg").weights.digest == bundled.digest

    untrained.save(tmp_path / "reg-selected.pt")
    assert load_planner("reg").weights.digest == untrained.digest
    assert select_weights(bundled, validation_scenes, "cpu")
    selected = load_planner("reg").weights
    assert (selected.path, selected.digest) == (tmp_path / "reg-selected.pt", bundled.digest)


def test_commands_do_not_replace_trained_weights(run_script):
    run_script("prepare_routes", "--train-count", 0, "--count", 1, "--sides", 8, "--tag", "tiny")
    weights = Weights({"model": "reg"}, {"bias": np.ones(1)})
    for script, name in (("train_routes", "latest"), ("calibrate_routes", "latest-calibrated")):
        weights.save(path := CHECKPOINT_DIRECTORY / f"reg-2026-{name}.pt")
        result = run_script(script, "--model", "reg", "--scenes", "tiny", status=2)
        assert "--overwrite" in result.stderr
        assert Weights.load(path, "reg").digest == weights.digest
        path.unlink()
