import json
import math
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from common.errors import InputError
from common.fly import probing
from common.fly.environment import wrap_angles
from common.fly.observation import compute_features
from common.fly.policy import compute_direct_bearing, compute_offset_cues
from common.fly.rl_config import TUNED_CONFIG, CurriculumStage, PPOConfig, ReplayConfig
from common.fly.rollout import run_episodes
from common.fly.splits import load_split, sample_cases
from common.fly.versions import ExperimentContext
from common.training_state import TrainingStateFile
from common.weights import Weights
from scripts import train_online_rl
from scripts.train_online_rl import (
    Agent,
    Batch,
    Trainer,
    compute_gae,
    compute_loss,
    make_optimizers,
    optimize_agent,
    reduce_prepared_brain,
)
from tests.fly import rooms

FIXTURES = Path(__file__).parent / "fixtures" / "v1"
SMALL_RUN = ("--updates", 1, "--batch", 2, "--development-cases", 1)


@pytest.fixture(scope="module")
def context(replica):
    return ExperimentContext.load(replica)


def compute_means(agent, batch):
    cue_means = agent.compute_cue_means(batch.features, batch.bearings)
    return torch.cat([cue_means, agent.compute_motor_means(batch.activity)], dim=1)


@torch.no_grad()
def create_random_batch(agent, row_count=64):
    torch.manual_seed(0)
    features = torch.randn(row_count, 212)
    latents = torch.randn(row_count, 3)
    activity = torch.rand(row_count, 24)
    values = agent.compute_values(features)
    batch = Batch(features, torch.zeros(row_count), activity, latents, None, latents[:, 0], values)
    return batch._replace(log_probs=agent.compute_log_probs(compute_means(agent, batch), latents))


@pytest.mark.parametrize(("version", "first_term"), [("v8", 0), ("v5", 1)])
def test_log_probs_sum_the_terms_of_each_actor(version, first_term):
    # z = 1, 0.5 and -1 with SDs 0.5, 1 and 2; each term is -z^2 / 2 - ln SD - 0.918939.
    terms = [-0.5 + 0.693147, -0.125, -0.5 - 0.693147][first_term:]
    agent = Agent(PPOConfig(version, initial_stds=(0.5, 1.0, 2.0)))
    actual = agent.compute_log_probs(torch.tensor([[1.0, 0, 2]]), torch.tensor([[1.5, 0.5, 0]]))
    assert actual.item() == pytest.approx(sum(terms) - 0.918939 * len(terms), abs=1e-5)


def test_log_probs_of_vector_cue_wrap_at_half_a_turn():
    means = torch.tensor([[0.95, 0, 0], [-0.95, 0, 0], [0.0, 0, 0]])
    latents = torch.tensor([[-0.95, 0, 0], [0.95, 0, 0], [0.1, 0, 0]])
    log_probs = Agent(TUNED_CONFIG).compute_log_probs(means, latents)
    torch.testing.assert_close(log_probs, log_probs[2].expand(3))


def test_loss_gives_each_actor_the_gradient_of_its_own_term():
    agent = Agent(PPOConfig(initial_stds=(0.5, 0.5, 0.5)))
    batch = create_random_batch(agent, 1)._replace(advantages=torch.tensor([2.0]))
    compute_loss(agent, batch)[0].backward()
    expected = -2.0 * (batch.latents - compute_means(agent, batch))[0] / 0.5**2
    actual = torch.cat([agent.actors[name][-1].bias.grad for name in ("sensory", "motor")])
    torch.testing.assert_close(actual, expected)


def test_loss_clips_the_ratio_and_weights_the_value_error():
    agent = Agent(PPOConfig(initial_stds=(1.0, 1.0, math.e)))
    batch = create_random_batch(agent, 2)
    batch = batch._replace(
        log_probs=batch.log_probs - math.log(1.5),
        advantages=torch.tensor([1.0, -1.0]),
        returns=batch.returns + 2,
    )
    loss, kl = compute_loss(agent, batch)
    assert loss.item() == pytest.approx(-(1.2 - 1.5) / 2 + 0.25 * 4 - 0.004, abs=1e-5)
    assert kl == pytest.approx(0.5 - math.log(1.5), abs=1e-5)


def test_gae_stops_at_episode_ends_and_bootstraps_at_the_horizon():
    # The columns: a running episode, a success at step 2, and a timeout at step 1.
    rewards = np.array([[1, 1, -10], [1, 21, 1], [1, 1, 1]], float)
    dones = np.array([[0, 0, 1], [0, 1, 0], [0, 0, 0]], bool)
    values = np.tile([[2.0], [4.0], [6.0], [8.0]], 3)
    # With gamma 0.5, a running episode's TD errors are 1, 0 and -1; gamma * lambda is 0.25.
    expected = [[1 - 1 / 16, 1 + 17 / 4, -12], [-1 / 4, 17, -1 / 4], [-1, -1, -1]]
    np.testing.assert_allclose(compute_gae(rewards, values, dones, 0.5, 0.5), expected)


@pytest.mark.parametrize(("ratio", "expected_epochs"), [(1.25, 4), (1.27, 1)])
def test_optimize_agent_stops_above_target_kl(ratio, expected_epochs):
    # ratio - 1 - ln(ratio) is 0.0269 and 0.0310, on either side of 0.03.
    agent = Agent(PPOConfig(learning_rate=0.0, minibatch_size=16))
    batch = create_random_batch(agent)
    batch = batch._replace(log_probs=batch.log_probs - math.log(ratio))
    epoch_count, _ = optimize_agent(agent, make_optimizers(agent), batch, np.random.default_rng(0))
    assert epoch_count == expected_epochs


@torch.no_grad()
def test_exported_actor_gives_the_training_cues_and_loads_back(context):
    config = replace(TUNED_CONFIG, low_precision=False)
    torch.manual_seed(0)
    agent = Agent(config)
    agent.actors["sensory"][-1].weight.mul_(300)
    observation = context.world.observe(sample_cases(context.world.mesh, 0, 50))
    features = compute_features(observation)
    agent.fit_normalization(features)
    bearings = torch.from_numpy(compute_direct_bearing(observation)).float()
    means = agent.compute_cue_means(agent.normalize_features(features), bearings)
    expected = compute_offset_cues(observation, means[:, 0].numpy(), squashed=False)

    record = {"model": "v8 actor", "settings": config.to_record(), **context.fingerprint}
    tensors = {name: tensor.numpy() for name, tensor in agent.export_actors().state_dict().items()}
    weights = Weights(record, tensors)
    actual = context.build_policy("v8", weights).cue(observation)
    assert means.std() > 0.3
    np.testing.assert_allclose(wrap_angles(actual - expected), 0, atol=1e-3)

    other_agent = Agent(config)
    other_agent.fit_normalization(features)
    other_agent.load_actors(weights)
    torch.testing.assert_close(other_agent.actors.state_dict(), agent.actors.state_dict())
    with pytest.raises(InputError, match="--reward-mode center"):
        Agent(PPOConfig()).load_actors(weights)


def test_ppo_learns_a_detour_from_scratch(tmp_path):
    mesh = rooms.build_rooms((0, 0, 3, 9, 0), (0, 9, 9, 12, 0), (6, 0, 9, 9, 0))  # a U shape
    context = ExperimentContext.load(mesh)
    config = replace(TUNED_CONFIG, updates=24, num_envs=64, minibatch_size=512)
    trainer = Trainer(context, config)
    cases = sample_cases(mesh, 1, 300)
    starts = cases.positions.xyz
    goals = cases.goals.xyz
    # From low in one leg of the U to low in the other.
    cases = cases.take((abs(starts - goals)[:, 0] > 3) & (np.maximum(starts, goals)[:, 1] < 7))

    def compute_success_rate():
        policy = context.build_policy("v8", trainer.export_weights())
        episodes = run_episodes(context.world, policy, cases, 12)
        return np.mean([episode.success for episode in episodes])

    assert compute_success_rate() < 0.1
    trainer.train(TrainingStateFile(tmp_path / "detour.pt", {}))
    assert compute_success_rate() > 0.9


@pytest.mark.parametrize(
    "config",
    [
        PPOConfig(curriculum=(CurriculumStage(9, 12, timeout_s=1),)),
        replace(TUNED_CONFIG, replay=ReplayConfig(timeout_s=1, stall_timeout_s=0.5)),
    ],
    ids=["specified", "tuned"],
)
def test_interrupted_run_ends_with_the_same_weights(context, tmp_path, monkeypatch, config):
    monkeypatch.setattr(train_online_rl, "SAVE_INTERVAL", 2)
    config = replace(config, updates=5, num_envs=8, horizon=8, minibatch_size=64, epochs=1)
    reference = Trainer(context, config)
    reference.train(TrainingStateFile(tmp_path / "reference.pt", {}))

    interrupted = Trainer(context, config)
    run_update = interrupted.run_update

    def interrupt_update_4(update):
        if update == 4:
            raise KeyboardInterrupt
        run_update(update)

    monkeypatch.setattr(interrupted, "run_update", interrupt_update_4)
    state_file = TrainingStateFile(tmp_path / "interrupted.pt", {})
    with pytest.raises(KeyboardInterrupt):
        interrupted.train(state_file)
    resumed = Trainer(context, config)
    resumed.train(state_file)
    assert resumed.log[:2] == interrupted.log[:2]  # with their times, so they were not repeated
    assert resumed.export_weights().digest == reference.export_weights().digest


@pytest.mark.parametrize(
    ("version", "digest", "expected_cues", "expected_latents"),
    [
        ("v5", "01c98502", [-2.78349, 2.65242], [[-0.07003, 0.53468], [-0.08923, 0.66402]]),
        ("v8", "4dc89d25", [3.70387, 1.47493], [[-0.1481, -0.13061], [-0.53223, -0.46487]]),
    ],
)
def test_v1_weights_give_their_original_outputs(
    context, version, digest, expected_cues, expected_latents
):
    # Release 0dd0b17 wrote the files and computed the outputs. Their large matrices repeat one row.
    weights = context.load_weights(version, FIXTURES / f"{version}-actor.pt")
    policy = context.build_policy(version, weights)
    cases = load_split(context.world.mesh, "development").cases.take(slice(2))
    latents = policy.motor.actor(np.linspace(0, 2, 48, dtype=np.float32).reshape(2, 24))
    assert weights.digest.startswith(digest)
    np.testing.assert_allclose(policy.cue(context.world.observe(cases)), expected_cues, atol=1e-4)
    np.testing.assert_allclose(latents, expected_latents, atol=1e-4)
    dropped_keys = weights.record["settings"].keys() - PPOConfig().to_record().keys()
    assert dropped_keys == {"episodes_per_goal"}


def test_default_run_keeps_existing_weights_and_the_selection(run_script, share_brains, tmp_path):
    share_brains(tmp_path)
    directory = tmp_path / "outputs/online/checkpoint"
    directory.mkdir()
    (directory / "latest.pt").write_bytes(b"imitation weights")
    (directory / "rl-latest.pt").write_bytes(b"earlier PPO weights")
    result = run_script("train_online_rl", *SMALL_RUN, DECISION_LAB_WORKSPACE=tmp_path)
    assert "not selected: this run scores worse" in result.stdout
    assert not list(directory.glob("*-v8-*.pt"))
    assert (directory / "latest.pt").read_bytes() == b"imitation weights"
    (backup_path,) = directory.glob("rl-latest.replaced-*.pt")
    assert backup_path.read_bytes() == b"earlier PPO weights"
    assert Weights.load(directory / "rl-latest.pt", "v8 actor").record["lineage_updates"] == 1


def test_tagged_run_writes_its_log_and_refuses_to_overwrite(run_script, workspace):
    arguments = ("--updates", 6, "--batch", 2, "--development-cases", 1, "--tag", "exit")
    run_script("train_online_rl", *arguments, "--reward-mode", "exit")
    log = json.loads((workspace / "outputs/online/rl-exit.json").read_text())
    assert [row["lineage_updates"] for row in log["selection"]["candidates"]] == [1, 3, 6]
    assert log["executed"]["environment_steps"] == 6 * 2 * 128
    assert (workspace / "outputs/online/rl-exit.png").read_bytes().startswith(b"\x89PNG")
    assert "exit.pt exists" in run_script("train_online_rl", *arguments, status=2).stderr


def test_unwritable_directory_is_refused_before_training(run_script, tmp_path):
    (tmp_path / "outputs/online/checkpoint").mkdir(parents=True)
    (tmp_path / "outputs/online/checkpoint/updates").write_text("a file, not a directory")
    result = run_script("train_online_rl", status=2, DECISION_LAB_WORKSPACE=tmp_path)
    assert "cannot write to" in result.stderr


def test_subcircuit_of_tuned_brain_gives_the_same_pfl3_activity(context, monkeypatch):
    monkeypatch.setattr(probing, "MAX_UNREDUCED_EDGES", 0)
    monkeypatch.setattr(probing, "SUBCIRCUIT_SIZES", (0, 64, 128))
    brain = context.build_policy("v4").brain
    reduced_brain = reduce_prepared_brain(brain)
    assert "subcircuit" in reduced_brain.connectome.label
    probes = probing.sample_probes(1, 2, with_images=False)
    expected = probing.record_responses(brain, probes).activity
    actual = probing.record_responses(reduced_brain, probes).activity
    np.testing.assert_allclose(actual, expected, atol=0.01)


@pytest.mark.parametrize("update_count", [0, 1])
def test_resume_records_the_brain_that_trained_the_weights(
    run_script, context, workspace, tmp_path, update_count
):
    initial = context.load_weights("v5")
    other_brain = {"name": "another brain", "digest": 64 * "0"}
    initial.record |= {"brain": other_brain, "trained_brain": other_brain}
    initial.save(tmp_path / "initial.npz")
    tag = f"resume-{update_count}"
    run_script(
        "train_online_rl",
        *("--version", "v5", "--resume", tmp_path / "initial.npz", "--updates", update_count),
        *("--batch", 2, "--development-cases", 1, "--tag", tag),
    )
    weights = context.load_weights("v5", workspace / f"outputs/online/checkpoint/{tag}.pt")
    record = weights.record
    assert record["initial_weights"]["digest"] == initial.digest
    assert record["lineage_updates"] == initial.record["lineage_updates"] + update_count
    assert record["trained_brain"] == (record["brain"] if update_count else other_brain)
    assert (weights.digest == initial.digest) == (update_count == 0)
    for name, tensor in initial.tensors.items():
        np.testing.assert_allclose(weights.tensors[name], tensor, atol=0.01)
