"""SB3's PPO and SAC with compiled rollout and update loops. Tests compare both with SB3's."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from itertools import batched
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Discrete
from stable_baselines3.sac.policies import LOG_STD_MAX, LOG_STD_MIN

from ..jit import njit
from ..storage import Record
from .actor import apply_softmax, scale_actions
from .mlp import (
    FlatParameters,
    HiddenLayers,
    Network,
    ParameterBlock,
    ScratchBuffers,
    TensorGroup,
    apply_polyak_update,
    drop_constant_columns,
    group_parameters,
)
from .presets import COMPILED_ONLY_SETTINGS, get_critic_layers
from .vector_envs import VectorEnv

PPO_ADAM_EPSILON = 1e-5  # SB3's default
SQUASH_EPSILON = 1e-6  # SB3's, inside the logarithm of tanh's derivative
VALUE_OFFSET_RATE = 0.003  # per update; the offset must change more slowly than the critics
HALF_LOG_2PI = np.float32(0.5 * np.log(2 * np.pi))


class CompiledAlgorithm(ABC):
    """Trains the parameters of the SB3 `model`, with its hyperparameters, on `envs`."""

    def __init__(self, model: Any, envs: VectorEnv, seed: int, bfloat16: bool) -> None:
        self.model = model
        self.envs = envs
        self.settings = envs.preset.settings
        self.scratch = ScratchBuffers(self.settings, bfloat16)
        self.rng = np.random.default_rng([seed, 1])  # `seed` alone is the first environment's

    def run_iteration(self) -> list[float] | None:
        """Collect one rollout and train. Return `LOSS_NAMES`, or None before the first update."""
        self.collect_rollouts()
        progress = self.model.num_timesteps / self.settings["steps"]
        return self.train(self.model.lr_schedule(max(0, 1 - progress)))

    def get_state(self) -> Record:
        arrays = [torch.from_numpy(array) for array in self.get_state_arrays()]
        return {"generator": self.rng.bit_generator.state, "arrays": arrays}

    def set_state(self, state: Mapping[str, Any]) -> None:
        self.rng.bit_generator.state = state["generator"]
        for array, stored in zip(self.get_state_arrays(), state["arrays"], strict=True):
            array[:] = np.asarray(stored)[: len(array)]

    def _build_network(self, blocks: list[ParameterBlock]) -> Network:
        depth = len(blocks) // 2 - 1
        return Network(blocks, HiddenLayers(self.scratch, depth, self.settings["activation"]))

    @abstractmethod
    def get_state_arrays(self) -> list[np.ndarray]: ...

    @abstractmethod
    def collect_rollouts(self) -> None: ...

    @abstractmethod
    def train(self, learning_rate: float) -> list[float] | None: ...


@njit(cache=True)
def _evaluate_categorical(logits: np.ndarray, actions: np.ndarray) -> tuple[Any, ...]:
    """Return the actions' log probabilities, their gradient with respect to `logits`, the
    entropy's gradient with respect to `logits`, and the mean entropy."""
    log_probs = np.empty_like(logits[:, 0])
    weights = np.empty_like(logits[0])
    grad_log_probs = np.empty_like(logits)
    grad_entropy = np.empty_like(logits)
    entropy = 0.0
    for row in range(len(logits)):
        row_logits = logits[row]
        action = int(actions[row, 0])
        max_logit = row_logits.max()
        total = weighted_total = np.float32(0)
        for index in range(len(row_logits)):
            weights[index] = np.exp(row_logits[index] - max_logit)
            total += weights[index]
            weighted_total += weights[index] * row_logits[index]
        mean_logit = weighted_total / total
        for index in range(len(row_logits)):
            probability = weights[index] / total
            grad_log_probs[row, index] = (index == action) - probability
            grad_entropy[row, index] = probability * (mean_logit - row_logits[index])
        log_total = np.log(total)
        log_probs[row] = row_logits[action] - max_logit - log_total
        entropy += max_logit + log_total - mean_logit
    return log_probs, grad_log_probs, grad_entropy, entropy / len(logits)


@njit(cache=True)
def _compute_clipped_loss(
    log_ratios: np.ndarray, advantages: np.ndarray, clip_range: float
) -> tuple[float, np.ndarray]:
    """Return PPO's surrogate loss and its (batch, 1) gradient with respect to `log_ratios`."""
    count = len(advantages)
    ratios = np.exp(log_ratios)
    std = advantages.std() * np.sqrt(count / (count - 1))
    normalized = (advantages - advantages.mean()) / (std + 1e-8)
    loss = 0.0
    gradient = np.zeros((count, 1), np.float32)
    for row in range(count):
        if normalized[row] > 0 and ratios[row] > 1 + clip_range:
            loss -= normalized[row] * (1 + clip_range)
        elif normalized[row] <= 0 and ratios[row] < 1 - clip_range:
            loss -= normalized[row] * (1 - clip_range)
        else:
            loss -= normalized[row] * ratios[row]
            gradient[row, 0] = -normalized[row] * ratios[row] / count
    return loss / count, gradient


class CompiledPPO(CompiledAlgorithm):
    def __init__(self, model: Any, envs: VectorEnv, seed: int, bfloat16: bool) -> None:
        super().__init__(model, envs, seed, bfloat16)
        policy = model.policy
        self.is_discrete = isinstance(model.action_space, Discrete)
        groups = group_parameters(policy.mlp_extractor.policy_net, policy.action_net)
        block_count = len(groups)  # of each network
        groups += group_parameters(policy.mlp_extractor.value_net, policy.value_net)
        if not self.is_discrete:
            groups.append(TensorGroup([policy.log_std]))
        self.parameters = FlatParameters(groups)
        blocks = self.parameters.blocks
        self.actor = self._build_network(blocks[:block_count])
        self.critic = self._build_network(blocks[block_count : 2 * block_count])
        self.log_std = blocks[-1]  # only for continuous actions

    def get_state_arrays(self) -> list[np.ndarray]:
        return self.parameters.get_state_arrays()

    def collect_rollouts(self) -> None:
        model = self.model
        buffer = model.rollout_buffer
        envs = self.envs
        dones = np.zeros(model.n_envs, bool)  # GAE never reads the first step's episode_starts
        for step in range(model.n_steps):
            buffer.observations[step] = envs.features
            buffer.episode_starts[step] = dones
            outputs = self.actor.predict(envs.features)
            if self.is_discrete:
                cdf = apply_softmax(outputs).cumsum(axis=1)[:, :-1]
                actions = (cdf <= self.rng.random((len(cdf), 1))).sum(axis=1)
                buffer.actions[step, :, 0] = actions
            else:
                noise = self.rng.standard_normal(outputs.shape, np.float32)
                buffer.actions[step] = outputs + np.exp(self.log_std.values) * noise
                actions = buffer.actions[step].clip(model.action_space.low, model.action_space.high)
            next_features, buffer.rewards[step], terminated, dones = envs.step(actions)
            truncated = dones & ~terminated
            if truncated.any():
                next_values = self.critic.predict(next_features[truncated])[:, 0]
                buffer.rewards[step, truncated] += model.gamma * next_values
        model.num_timesteps += model.n_steps * model.n_envs

        # These use the update's precision, so that its first probability ratios are exactly 1.
        inputs, actions = self._flatten_rollout()
        for start in range(0, len(inputs), model.batch_size):
            rows = slice(start, start + model.batch_size)
            buffer.values.ravel()[rows] = self.critic.forward(inputs[rows])[:, 0]
            buffer.log_probs.ravel()[rows] = self._evaluate_actions(inputs[rows], actions[rows])[0]
        last_values = torch.from_numpy(self.critic.predict(envs.features))
        buffer.compute_returns_and_advantage(last_values, dones)

    def train(self, learning_rate: float) -> list[float]:
        model = self.model
        batch_size = model.batch_size
        clip_range = model.clip_range(1)
        inputs, actions = self._flatten_rollout()
        old_log_probs = model.rollout_buffer.log_probs.ravel()
        advantages = model.rollout_buffer.advantages.ravel()
        returns = model.rollout_buffer.returns.ravel()
        losses = []
        for _ in range(model.n_epochs):
            for rows in self.rng.permutation(len(inputs)).reshape(-1, batch_size):
                features = inputs.take(rows, axis=0)
                log_probs, grad_outputs, grad_extra, entropy = self._evaluate_actions(
                    features, actions[rows]
                )
                policy_loss, grad_log_probs = _compute_clipped_loss(
                    log_probs - old_log_probs[rows], advantages[rows], clip_range
                )
                grad_outputs = grad_log_probs * grad_outputs
                if self.is_discrete:
                    grad_outputs -= model.ent_coef / batch_size * grad_extra
                else:
                    self.log_std.gradient[:] = grad_log_probs[:, 0] @ grad_extra - model.ent_coef
                self.actor.backward(grad_outputs)
                errors = self.critic.forward(features) - returns[rows, None]
                self.critic.backward(2 * model.vf_coef / batch_size * errors)
                self.parameters.step(learning_rate, PPO_ADAM_EPSILON, model.max_grad_norm)
                losses.append((policy_loss, np.vdot(errors, errors) / batch_size, -entropy))
        return np.mean(losses, axis=0).tolist()

    def _flatten_rollout(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the networks' inputs and the actions, with one row for each transition."""
        buffer = self.model.rollout_buffer
        features = buffer.observations.reshape(-1, buffer.observations.shape[2])
        actions = buffer.actions.reshape(-1, buffer.actions.shape[2])
        return drop_constant_columns(features, self.actor, self.critic), actions

    def _evaluate_actions(self, inputs: np.ndarray, actions: np.ndarray) -> tuple[Any, ...]:
        """Return the values of `_evaluate_categorical`.

        For a Gaussian, the third is the log probabilities' gradient with respect to `log_std`.
        """
        outputs = self.actor.forward(inputs)
        if self.is_discrete:
            return _evaluate_categorical(outputs, actions)
        log_std = self.log_std.values
        inverse_std = np.exp(-log_std)
        z_scores = (actions.astype(np.float32, copy=False) - outputs) * inverse_std
        log_normalizer = (log_std + HALF_LOG_2PI).sum()
        log_probs = -0.5 * np.vecdot(z_scores, z_scores) - log_normalizer
        entropy = log_normalizer + len(log_std) / 2
        return log_probs, z_scores * inverse_std, z_scores**2 - 1, entropy


class SquashedGaussianSample:
    """Actions in [-1, 1] from the actor's `outputs` (means, then log stds) and normal `noise`."""

    def __init__(self, outputs: np.ndarray, noise: np.ndarray) -> None:
        action_dim = noise.shape[1]
        self.noise = noise
        self.unclipped_log_std = outputs[:, action_dim:]
        self.log_std = np.maximum(np.minimum(self.unclipped_log_std, LOG_STD_MAX), LOG_STD_MIN)
        self.deviations = np.exp(self.log_std) * noise
        self.actions = np.tanh(outputs[:, :action_dim] + self.deviations)

    def compute_log_probs(self) -> np.ndarray:
        log_jacobians = np.log(1 - self.actions**2 + SQUASH_EPSILON)
        return -(0.5 * self.noise**2 + self.log_std + HALF_LOG_2PI + log_jacobians).sum(axis=1)

    def backward(self, grad_actions: np.ndarray, grad_log_prob: float) -> np.ndarray:
        """Return the gradient with respect to the actor's outputs."""
        tanh_derivatives = 1 - self.actions**2
        grad_jacobians = 2 * self.actions / (tanh_derivatives + SQUASH_EPSILON)
        grad_mean = (grad_actions + grad_log_prob * grad_jacobians) * tanh_derivatives
        is_unclipped = self.log_std == self.unclipped_log_std
        grad_log_std = np.where(is_unclipped, grad_mean * self.deviations - grad_log_prob, 0)
        return np.concatenate([grad_mean, grad_log_std], axis=1)


class CompiledSAC(CompiledAlgorithm):
    """As in SB3, the networks and the replay buffer hold actions scaled to [-1, 1]."""

    def __init__(self, model: Any, envs: VectorEnv, seed: int, bfloat16: bool) -> None:
        super().__init__(model, envs, seed, bfloat16)
        self.actor_parameters = FlatParameters(group_parameters(model.actor, head_count=2))
        self.actor = self._build_network(self.actor_parameters.blocks)
        critic_layers = get_critic_layers(self.settings)
        hidden = [HiddenLayers(self.scratch, *critic_layers) for _ in model.critic.q_networks]
        self.critic_parameters, self.critics = _wrap_critics(model.critic, hidden)
        self.target_parameters, self.targets = _wrap_critics(model.critic_target, hidden)
        self.value_offset = np.zeros(1)  # an action's value is a critic's output plus this
        self.actor_loss = np.zeros(1)  # of the latest actor update
        self.log_ent_coef = FlatParameters([TensorGroup([model.log_ent_coef])])
        self.feature_dim = model.observation_space.shape[0]
        self.action_dim = model.action_space.shape[0]
        self.action_bounds = model.action_space.low, model.action_space.high
        self.has_unit_bounds = bool(np.all(np.transpose(self.action_bounds) == (-1, 1)))
        # A row is (features, action, next features, reward, not terminated). Sampling it reads a
        # few adjacent cache lines, where SB3's five arrays need five distant reads.
        capacity = min(model.buffer_size, self.settings["steps"]) // model.n_envs
        row_size = 2 * self.feature_dim + self.action_dim + 2
        self.replay = np.zeros((max(capacity, 1) * model.n_envs, row_size), np.float32)

    def get_state_arrays(self) -> list[np.ndarray]:
        arrays = [
            self.replay[: self.model.num_timesteps],
            *self.actor_parameters.get_state_arrays(),
            *self.critic_parameters.get_state_arrays(),
            *self.target_parameters.get_state_arrays(),
            *self.log_ent_coef.get_state_arrays(),
        ]
        if self.settings.keys() & COMPILED_ONLY_SETTINGS:
            arrays += [self.value_offset, self.actor_loss]
        return arrays

    def collect_rollouts(self) -> None:
        model = self.model
        for _ in range(model.train_freq.frequency):
            features = self.envs.features
            if model.num_timesteps < model.learning_starts:
                shape = model.n_envs, self.action_dim
                actions = self.rng.uniform(-1, 1, shape).astype(np.float32)
            else:
                outputs = self.actor.predict(features)
                actions = SquashedGaussianSample(outputs, self._sample_noise(model.n_envs)).actions
            next_features, rewards, terminated, _ = self.envs.step(
                actions if self.has_unit_bounds else scale_actions(actions, *self.action_bounds)
            )
            start = model.num_timesteps % len(self.replay)
            parts = features, actions, next_features, rewards[:, None], ~terminated[:, None]
            np.concatenate(parts, axis=1, out=self.replay[start : start + model.n_envs])
            model.num_timesteps += model.n_envs

    def train(self, learning_rate: float) -> list[float] | None:
        model = self.model
        if model.num_timesteps <= model.learning_starts:
            return None
        row_count = min(model.num_timesteps, len(self.replay))
        losses = []
        for _ in range(model.gradient_steps):
            rows = self.replay.take(self.rng.integers(row_count, size=model.batch_size), axis=0)
            losses.append(self._update_networks(rows, learning_rate))
        return [sum(values) / len(losses) for values in zip(*losses, strict=True)]

    def _update_networks(self, rows: np.ndarray, learning_rate: float) -> tuple[float, ...]:
        """Train on a minibatch of replay `rows`, and return `LOSS_NAMES`."""
        ent_coef = float(np.exp(self.log_ent_coef.values[0]))
        actor_noise = self._sample_noise(len(rows))  # drawn first, as in SB3
        critic_loss = self._update_critics(rows, ent_coef, learning_rate)
        if self.critic_parameters.step_count[0] % self.settings.get("policy_delay", 1) == 0:
            features = rows[:, : self.feature_dim].copy()
            self.actor_loss[0] = self._update_actor(features, actor_noise, ent_coef, learning_rate)
            target_parameters = self.target_parameters.values
            apply_polyak_update(target_parameters, self.critic_parameters.values, self.model.tau)
        return float(self.actor_loss[0]), critic_loss, ent_coef

    def _update_critics(self, rows: np.ndarray, ent_coef: float, learning_rate: float) -> float:
        batch_size = len(rows)
        inputs = rows[:, : self.feature_dim + self.action_dim].copy()
        next_features = rows[:, inputs.shape[1] : -2].copy()
        rewards = rows[:, -2]
        discounts = rows[:, -1] * self.model.gamma

        next_noise = self._sample_noise(batch_size)
        next_sample = SquashedGaussianSample(self.actor.forward(next_features), next_noise)
        next_values = _compute_q_values(self.targets, next_features, next_sample.actions).min(0)
        next_values -= ent_coef * next_sample.compute_log_probs()
        target_values = rewards + discounts * next_values
        if self.settings.get("center_values"):
            target_values -= (1 - discounts) * float(self.value_offset[0])
            self.value_offset += VALUE_OFFSET_RATE * target_values.mean()

        loss = 0.0
        for critic in self.critics:
            errors = critic.forward(inputs) - target_values[:, None]
            critic.backward(errors / batch_size)
            loss += 0.5 * float(np.vdot(errors, errors)) / batch_size
        self.critic_parameters.step(learning_rate)
        return loss

    def _update_actor(
        self, features: np.ndarray, noise: np.ndarray, ent_coef: float, learning_rate: float
    ) -> float:
        """Update the actor and the entropy coefficient, and return the actor's loss."""
        batch_size = len(features)
        sample = SquashedGaussianSample(self.actor.forward(features), noise)
        mean_log_prob = sample.compute_log_probs().mean()
        self.log_ent_coef.gradient[0] = -(mean_log_prob + self.model.target_entropy)
        self.log_ent_coef.step(learning_rate)

        q_values = _compute_q_values(self.critics, features, sample.actions)
        lowest_critics = q_values.argmin(axis=0)[:, None]
        grad_actions = np.zeros_like(sample.actions)
        for index, critic in enumerate(self.critics):
            grad_q_values = np.where(lowest_critics == index, np.float32(-1 / batch_size), 0)
            grad_actions += critic.compute_input_gradient(grad_q_values, self.feature_dim)
        self.actor.backward(sample.backward(grad_actions, ent_coef / batch_size))
        self.actor_parameters.step(learning_rate)
        mean_value = q_values.min(axis=0).sum() / batch_size + self.value_offset[0]
        return float(ent_coef * mean_log_prob - mean_value)

    def _sample_noise(self, row_count: int) -> np.ndarray:
        return self.rng.standard_normal((row_count, self.action_dim), np.float32)


def _wrap_critics(module: Any, hidden: list[HiddenLayers]) -> tuple[FlatParameters, list[Network]]:
    groups = [group for network in module.q_networks for group in group_parameters(network)]
    parameters = FlatParameters(groups)
    blocks = batched(parameters.blocks, len(groups) // len(hidden), strict=True)
    return parameters, list(map(Network, blocks, hidden, strict=True))


def _compute_q_values(
    critics: list[Network], features: np.ndarray, actions: np.ndarray
) -> np.ndarray:
    """Return (critics, batch) values."""
    inputs = np.concatenate([features, actions], axis=1)
    return np.array([critic.forward(inputs)[:, 0] for critic in critics])
