"""The compiled training loops against Stable-Baselines3's."""

import numpy as np
import pytest
import torch

from common.simd import HAS_BFLOAT16
from common.simulation import activations, matmul
from common.simulation.sb3_models import LOSS_NAMES, SB3Algorithm, build_sb3_model
from common.simulation.training import Trainer
from common.training_state import TrainingStateFile
from tests.simulation.helpers import PRESETS, override_preset

# (bfloat16, tolerance as a fraction of the update's norm). Adam amplifies the rounding error of
# gradients near zero.
FLOAT32 = (False, 5e-3)
BFLOAT16 = (True, 0.25)


def list_precisions(*names):
    """Every preset is tested in float32, and the first two also in bfloat16."""
    cases = [(name, *FLOAT32) for name in names]
    return cases + [(name, *BFLOAT16) for name in names[:2] if HAS_BFLOAT16]


def flatten_parameters(model):
    return torch.nn.utils.parameters_to_vector(
        parameter.detach().contiguous() for parameter in model.policy.parameters()
    ).numpy()


def assert_same_update(initial, actual, reference, tolerance):
    update_norm = np.linalg.norm(reference - initial)
    assert update_norm > 0.1
    assert np.linalg.norm(actual - reference) < tolerance * update_norm


def assert_same_losses(losses, reference, algorithm, tolerance):
    expected = [reference.logger.name_to_value[f"train/{name}"] for name in LOSS_NAMES[algorithm]]
    assert losses == pytest.approx(expected, rel=tolerance, abs=tolerance / 100)


class GlobalGenerator:
    """A `np.random.Generator` substitute that draws from the global generators as SB3 does."""

    def __init__(self, step_count=0, env_count=1):
        self.step_count = step_count
        self.env_count = env_count

    def permutation(self, count):
        env, step = np.divmod(np.random.permutation(count), self.step_count)  # noqa: NPY002
        return step * self.env_count + env

    def integers(self, high, size):
        steps = np.random.randint(0, high // self.env_count, size)  # noqa: NPY002
        return steps * self.env_count + np.random.randint(0, self.env_count, size)  # noqa: NPY002

    def standard_normal(self, shape, dtype):
        return torch.randn(shape).numpy()


def seed_global_generators():
    np.random.seed(5)  # noqa: NPY002
    torch.manual_seed(5)


def force_actions(model, actions):
    """Make the SB3 policy take `actions`, and compute their values and log probabilities itself."""
    action_iterator = iter(torch.from_numpy(actions.copy()))

    def forward(observations):
        action = next(action_iterator).squeeze(-1)
        return action, *model.policy.evaluate_actions(observations, action)[:2]

    model.policy.forward = forward


@pytest.mark.parametrize(
    ("name", "bfloat16", "tolerance"),
    list_precisions(
        "MiniGrid-DoorKey-6x6-v0_PPO_tuned",
        "HalfCheetah-v5_PPO_official",
        "MiniGrid-FourRooms-v0_PPO_potential",
        "MiniGrid-FourRooms-v0_PPO_potential_curriculum",
        "CartPole-v1_PPO_default",
    ),
)
def test_ppo_iteration_matches_sb3(name, bfloat16, tolerance):
    step_count = 1_024 if "Cheetah" in name else 384  # beyond the time limit
    settings = {"n_epochs": 3, "rate_falls": False, "ent_coef": 0.01, "clip_range": 0.05}
    preset = override_preset(name, n_envs=2, n_steps=step_count, **settings)
    trainer = Trainer(preset, 3, bfloat16)
    reference = build_sb3_model(preset, 3)
    initial = flatten_parameters(reference)
    trainer.algorithm.collect_rollouts()

    actual = trainer.model.rollout_buffer
    expected = reference.rollout_buffer
    force_actions(reference, actual.actions)
    _, callback = reference._setup_learn(2 * step_count)
    reference.collect_rollouts(reference.env, callback, expected, step_count)
    assert expected.episode_starts[1:].any()
    np.testing.assert_array_equal(actual.observations, expected.observations)
    for key in ("rewards", "values", "log_probs", "advantages", "returns"):
        np.testing.assert_allclose(getattr(actual, key), getattr(expected, key), atol=tolerance / 5)

    seed_global_generators()
    reference.train()
    seed_global_generators()
    trainer.algorithm.rng = GlobalGenerator(step_count, 2)
    losses = trainer.algorithm.train(preset.settings["learning_rate"])
    assert reference.logger.name_to_value["train/clip_fraction"] > 0
    assert_same_losses(losses, reference, "PPO", tolerance)
    final = flatten_parameters(trainer.model)
    assert_same_update(initial, final, flatten_parameters(reference), tolerance)


@pytest.mark.parametrize(
    ("name", "bfloat16", "tolerance"),
    list_precisions(
        "HalfCheetah-v5_SAC_official", "HalfCheetah-v5_SAC_tuned", "Pendulum-v1_SAC_default"
    ),
)
def test_sac_replay_and_updates_match_sb3(name, bfloat16, tolerance):
    env_count = PRESETS[name].settings["n_envs"]
    step_count = 1_008  # of each environment, beyond the time limit
    steps = step_count * env_count
    settings = {"learning_starts": 500, "gradient_steps": 8, "rate_falls": False}
    settings |= {"policy_delay": 1, "center_values": False}  # SB3 has no others
    preset = override_preset(name, steps=steps, **settings)
    trainer = Trainer(preset, 3, bfloat16)
    algorithm = trainer.algorithm
    reference = build_sb3_model(preset, 3)
    while trainer.step < steps:
        algorithm.collect_rollouts()

    rows = algorithm.replay.reshape(step_count, env_count, -1)
    action_iterator = iter(rows[:, :, algorithm.feature_dim :][:, :, : algorithm.action_dim])

    def sample_action(*_):
        action = next(action_iterator)
        return action if "Cheetah" in name else reference.policy.unscale_action(action), action

    reference._sample_action = sample_action
    reference.learning_starts = steps
    reference.learn(steps)
    buffer = reference.replay_buffer
    not_terminated = 1 - buffer.dones * (1 - buffer.timeouts)
    parts = [buffer.observations, buffer.actions, buffer.next_observations]
    parts += [buffer.rewards[..., None], not_terminated[..., None]]
    np.testing.assert_array_equal(rows, np.concatenate([p[:step_count] for p in parts], axis=2))

    initial = flatten_parameters(reference)
    seed_global_generators()
    reference.train(8, 256)
    seed_global_generators()
    algorithm.rng = GlobalGenerator(env_count=env_count)
    losses = algorithm.train(preset.settings["learning_rate"])
    assert_same_losses(losses, reference, "SAC", tolerance)
    actual = flatten_parameters(trainer.model)
    expected = flatten_parameters(reference)
    assert_same_update(initial, actual, expected, tolerance)
    targets = slice(-sum(p.numel() for p in reference.critic_target.parameters()), None)
    target_error = np.linalg.norm((actual - expected)[targets])
    assert target_error < 5 * tolerance * np.linalg.norm((expected - initial)[targets])
    log_ent_coef = trainer.model.log_ent_coef.item()
    assert log_ent_coef == pytest.approx(reference.log_ent_coef.item(), rel=1e-3)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("Pendulum-v1_PPO_default", {"n_envs": 2, "n_steps": 128, "n_epochs": 1, "use_sde": True}),
        ("Pendulum-v1_SAC_default", {"n_envs": 2, "train_freq": 32, "width": 24}),
    ],
)
def test_sb3_algorithm_matches_single_learn_call(name, settings):
    preset = override_preset(name, steps=768, rate_falls=True, **settings)
    trainer = Trainer(preset, 3, False)
    assert isinstance(trainer.algorithm, SB3Algorithm)
    initial = flatten_parameters(trainer.model)
    trainer.train_until(768)
    reference = build_sb3_model(preset, 3).learn(768)
    assert not np.array_equal(initial, flatten_parameters(reference))
    np.testing.assert_array_equal(flatten_parameters(trainer.model), flatten_parameters(reference))


def test_ppo_samples_actions_with_policy_probabilities():
    preset = override_preset("MiniGrid-DoorKey-6x6-v0_PPO_sparse", n_steps=1_024, width=64)
    trainer = Trainer(preset, 0, False)
    probabilities = np.array([0.4, 0.25, 0.15, 0.1, 0.06, 0.03, 0.01])
    trainer.algorithm.actor.output_weight.values[:] = 0
    trainer.algorithm.actor.output_bias.values[:] = np.log(probabilities)
    trainer.algorithm.collect_rollouts()
    actions = trainer.model.rollout_buffer.actions.astype(int).ravel()
    np.testing.assert_allclose(np.bincount(actions) / len(actions), probabilities, atol=0.015)


@pytest.mark.parametrize(("name", "tolerance"), [("relu", 0), ("tanh", 1e-6), ("elu", 1e-5)])
def test_apply_activation_matches_torch(name, tolerance):
    values = np.linspace(-30, 30, 60_001, dtype=np.float32)[None]
    actual = values.copy()
    code = activations.ACTIVATION_CODES[name]
    activations.apply_activation(actual, np.zeros(values.size, np.float32), code)
    expected = getattr(torch.nn.functional, name)(torch.from_numpy(values).double())
    np.testing.assert_allclose(actual, expected, atol=tolerance, rtol=0)


def make_small_sac(**settings):
    """Return a compiled SAC with a full replay buffer and no update so far."""
    preset = override_preset(
        "Pendulum-v1_SAC_default", steps=256, learning_starts=100, batch_size=64, **settings
    )
    trainer = Trainer(preset, 0, False)
    while trainer.step < 256:
        trainer.algorithm.collect_rollouts()
    return trainer.algorithm


def test_policy_delay_skips_actor_and_target_updates():
    algorithm = make_small_sac(policy_delay=3)
    groups = algorithm.critic_parameters, algorithm.actor_parameters, algorithm.target_parameters
    changes = []
    for _ in range(6):
        previous = [group.values.copy() for group in groups]
        algorithm.train(1e-3)
        changes.append([(a.values != b).any() for a, b in zip(groups, previous, strict=True)])
    assert changes == [[True, False, False], [True, False, False], [True, True, True]] * 2


@pytest.mark.parametrize("termination_rate", [0, 0.25])
def test_centered_values_converge_to_discounted_sum(termination_rate):
    settings = {"gamma": 0.8, "tau": 0.2, "n_critics": 1, "gradient_steps": 3_000}
    algorithm = make_small_sac(center_values=True, **settings)
    algorithm.log_ent_coef.values[0] = -30  # no entropy bonus
    # One state, in which every action has the same reward and termination rate.
    algorithm.replay[:] = 0
    algorithm.replay[:, 3] = np.linspace(-1, 1, 64).repeat(4)
    algorithm.replay[:, -2] = 5
    algorithm.replay[:, -1] = np.arange(256) % 4 >= 4 * termination_rate
    algorithm.train(1e-3)
    expected = 5 / (1 - 0.8 * (1 - termination_rate))
    assert algorithm.value_offset[0] == pytest.approx(expected, rel=0.05)
    assert -algorithm.actor_loss[0] == pytest.approx(expected, rel=0.03)


PPO_SETTINGS = {"n_steps": 256, "n_epochs": 1}
SAC_SETTINGS = {"learning_starts": 1_400, "train_freq": 32}


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("MiniGrid-FourRooms-v0_PPO_potential_curriculum", PPO_SETTINGS),
        ("HalfCheetah-v5_PPO_official", PPO_SETTINGS),  # within the first episode
        ("Hopper-v5_PPO_default", PPO_SETTINGS),
        ("HalfCheetah-v5_SAC_official", SAC_SETTINGS),
        ("HalfCheetah-v5_SAC_tuned", SAC_SETTINGS | {"gradient_steps": 1, "policy_delay": 5}),
        ("CartPole-v1_PPO_default", PPO_SETTINGS | {"target_kl": 0.1}),
        ("Pendulum-v1_SAC_default", SAC_SETTINGS | {"n_steps": 3}),
    ],
)
def test_trainer_resumes_exactly(name, settings, tmp_path):
    preset = override_preset(name, steps=2_560, n_envs=2, width=64, **settings)
    state_file = TrainingStateFile(tmp_path / "run.pt", {})
    original = Trainer(preset, 1, False)
    original.train_until(1_536)
    original.envs.completed_episodes.clear()
    state_file.save(original.get_state())
    saved_parameters = flatten_parameters(original.model)
    expected_losses = original.train_until(2_560)

    resumed = Trainer(preset, 1, False)
    resumed.set_state(state_file.load())
    assert resumed.train_until(2_560) == expected_losses
    assert resumed.envs.completed_episodes == original.envs.completed_episodes
    expected = flatten_parameters(original.model)
    assert not np.array_equal(saved_parameters, expected)
    np.testing.assert_array_equal(flatten_parameters(resumed.model), expected)


@pytest.mark.parametrize("batch_size", [6, 96, 130])
def test_matmul_backends_match_numpy(batch_size):
    rng = np.random.default_rng(0)
    hidden, gradient = np.maximum(rng.standard_normal((2, batch_size, 128), np.float32), 0)
    weight = rng.standard_normal((128, 128), np.float32)
    for array in (hidden, gradient, weight):
        array[:] = torch.from_numpy(array).bfloat16().float()  # exact in every backend
    backends = [matmul.DenseBackend(batch_size, 128, False), matmul.SparseBackend(128)]
    if HAS_BFLOAT16:
        backends.append(matmul.select_backend(batch_size, 128, "relu", bfloat16=True))
    for backend in backends:
        for multiply, right, expected in (
            (backend.matmul, weight, hidden @ weight),
            (backend.matmul_tn, gradient, hidden.T @ gradient),
            (backend.matmul_nt, weight, hidden @ weight.T),
        ):
            actual = np.full_like(expected, np.nan)
            multiply(hidden, right, actual)
            np.testing.assert_allclose(actual, expected, atol=1e-4)
