"""The teacher, and supervised training of the sensory adapter."""

from pathlib import Path

import numpy as np
import pytest

from common.fly import imitation
from common.fly.dataset import Teacher, generate_imitation_examples, load_examples
from common.fly.environment import World, compute_bearing, wrap_angles
from common.fly.imitation import ImitationDataset, ImitationSettings, train_adapter
from common.fly.policy import compute_steering_commands
from common.fly.rollout import run_episodes
from common.fly.splits import sample_cases
from common.fly.versions import ExperimentContext
from common.weights import Weights
from tests.fly import rooms

FIXTURES = Path(__file__).parent / "fixtures" / "v1"


@pytest.fixture(scope="module")
def data_paths(replica, tmp_path_factory):
    paths = [tmp_path_factory.mktemp("examples") / "examples.npz" for _ in range(2)]
    for seed, path in enumerate(paths):
        generate_imitation_examples(World(replica), 400 + 100 * seed, seed).save(path)
    return paths


def test_teacher_reaches_goals_that_direct_bearing_misses(replica):
    def count_successes(compute_cues):
        states = sample_cases(replica, 5, 12)
        successes = np.zeros(12, bool)
        for step in range(450):
            if step % 3 == 0:
                cues = compute_cues(states)
            commands = compute_steering_commands(wrap_angles(cues - states.headings))
            states.move(replica.floors, *commands.T)
            successes |= states.is_at_goal()
            if successes.all():
                break
        return successes.sum()

    assert count_successes(Teacher(replica).compute_directions) == 12
    assert count_successes(lambda s: compute_bearing(s.positions.xyz, s.goals.xyz)) < 6


def test_imitation_improves_policy_from_scratch(tmp_path):
    # Two corridors that join at one end, so that the direct bearing often leads into a wall.
    mesh = rooms.build_rooms((0, 0, 14, 3, 0), (14, 0, 17, 9, 0), (0, 6, 14, 9, 0))
    context = ExperimentContext.load(mesh)
    generate_imitation_examples(context.world, 5_000, 0).save(tmp_path / "examples.npz")
    outputs = {1: tmp_path / "initial.pt", 200: tmp_path / "trained.pt"}
    settings = ImitationSettings(width=48, steps=200, lr=0.01)
    train_adapter([tmp_path / "examples.npz"], settings, outputs)

    def count_successes(version, checkpoint=None):
        policy = context.build_policy(version, context.load_weights(version, checkpoint))
        episodes = run_episodes(context.world, policy, sample_cases(mesh, 1, 40), 15)
        return sum(episode.success for episode in episodes)

    assert count_successes("v7", outputs[1]) <= 20
    assert count_successes("v1") <= 32
    assert count_successes("v7", outputs[200]) >= 38


def test_validation_rows_do_not_change_when_data_is_added(data_paths):
    def get_rows(paths, name):
        dataset = ImitationDataset(paths, "map", "cpu")
        return {row.tobytes() for row in dataset.features[getattr(dataset, name)].numpy()}

    validation_rows = get_rows(data_paths[:1], "validation_rows")
    assert len(validation_rows) == 20
    for paths in (data_paths, data_paths[::-1]):
        assert validation_rows < get_rows(paths, "validation_rows")
        assert not validation_rows & get_rows(paths, "train_rows")


def test_interrupted_training_resumes_to_same_weights(data_paths, tmp_path, monkeypatch):
    monkeypatch.setattr(imitation, "REFRESH_INTERVAL", 10)
    settings = ImitationSettings(width=16, steps=30)
    outputs = {30: tmp_path / "final.pt"}
    expected = train_adapter(data_paths, settings, outputs)
    with pytest.raises(OSError, match=r"examples\.npz"):  # a checkpoint that cannot be written
        train_adapter(data_paths, settings, outputs | {25: data_paths[0] / "25.pt"})
    assert len(list(tmp_path.glob("*.state"))) == 1
    early_path = tmp_path / "5.pt"
    assert train_adapter(data_paths, settings, outputs | {5: early_path}).digest == expected.digest
    assert not early_path.exists()
    assert not list(tmp_path.glob("*.state"))


def test_v1_examples_match_regenerated_ones(replica):
    stored = load_examples(FIXTURES / "imitation.npz")
    current = generate_imitation_examples(World(replica), 20, stored.record["seed"])
    np.testing.assert_allclose(current.features, stored.features, atol=2e-3)
    np.testing.assert_allclose(current.directions, stored.directions, atol=1e-5)
    np.testing.assert_array_equal(current.headings, stored.headings)


@pytest.mark.parametrize("name", ["sensory-adapter", "visual-adapter"])
def test_v1_weights_match_retrained_ones_and_resume(name, tmp_path):
    stored = Weights.load(FIXTURES / f"{name}.pt", name.replace("-", " "))
    settings = ImitationSettings(**stored.record["settings"])
    arguments = ([FIXTURES / "imitation.npz"], settings, {5: tmp_path / "weights.pt"})
    retrained = train_adapter(*arguments)
    assert list(retrained.tensors) == list(stored.tensors)
    for key, expected in stored.tensors.items():
        # Five Adam updates move a weight by up to 0.004; bfloat16 support varies between CPUs.
        assert np.abs(retrained.tensors[key] - expected).mean() < 1e-3
    resumed = train_adapter(*arguments, parent=stored).record
    assert (resumed["parent"], resumed["lineage_updates"]) == (stored.digest, 10)
