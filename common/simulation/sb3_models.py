"""Presets as Stable-Baselines3 models, training with SB3's own loop, and export as an actor."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any, cast

import gymnasium as gym
import numpy as np
import torch
from stable_baselines3 import PPO, SAC
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.utils import LinearSchedule
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv
from stable_baselines3.sac.policies import SACPolicy
from torch import nn

from ..checkpoints import read_checkpoint
from ..inference import MLP
from ..storage import Record
from .actor import SCHEMA_VERSION, Actor, ActorMetadata, encode_observations
from .envs import make_training_env
from .presets import DEPTH, CriticLayers, Preset, get_critic_layers, remove_extended_settings
from .vector_envs import VectorEnv

CHECKPOINT_FORMAT = "simulation checkpoint"
ACTIVATION_MODULES = {"tanh": nn.Tanh, "relu": nn.ReLU, "elu": nn.ELU}
# As SB3 logs them, under "train/".
LOSS_NAMES = {
    "PPO": ("policy_gradient_loss", "value_loss", "entropy_loss"),
    "SAC": ("actor_loss", "critic_loss", "ent_coef"),
}


class EncodedObservation(gym.ObservationWrapper):
    def __init__(self, env: gym.Env, encoder: str) -> None:
        super().__init__(env)
        self.encoder = encoder
        shape = self.observation(np.zeros(env.observation_space.shape or ())).shape
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, shape, np.float32)

    def observation(self, observation: np.ndarray) -> np.ndarray:
        return encode_observations(self.encoder, observation)


class VecEnvAdapter(DummyVecEnv):
    """Presents a `VectorEnv` to SB3. `reset` continues its episodes, so that runs can resume."""

    def __init__(self, vector_env: VectorEnv) -> None:
        encoder = vector_env.preset.encoder
        super().__init__([partial(EncodedObservation, env, encoder) for env in vector_env.envs])
        self.vector_env = vector_env

    def reset(self) -> np.ndarray:
        return self.vector_env.features

    def step_wait(self) -> tuple[np.ndarray, np.ndarray, np.ndarray, list[dict]]:
        next_features, rewards, terminated, dones = self.vector_env.step(self.actions)
        infos: list[dict] = [{} for _ in dones]
        for index in np.flatnonzero(dones):
            infos[index]["terminal_observation"] = next_features[index]
            infos[index]["TimeLimit.truncated"] = not terminated[index]
        return self.vector_env.features, rewards.astype(np.float32), dones, infos


def make_sb3_env(preset: Preset, seed: int) -> VecEnv:
    """Return SB3's usual vector environment, stepped by Gymnasium alone."""
    envs = [make_training_env(preset, seed, index) for index in range(preset.settings["n_envs"])]
    return DummyVecEnv([partial(EncodedObservation, env, preset.encoder) for env in envs])


class CustomCriticPolicy(SACPolicy):
    """SB3's SAC policy, with critics whose hidden layers differ from the actor's."""

    def __init__(self, *args: Any, critic_layers: CriticLayers, **kwargs: Any) -> None:
        self.critic_layers = critic_layers
        super().__init__(*args, **kwargs)

    def make_critic(self, features_extractor: Any = None) -> Any:
        depth, activation, layer_norm = self.critic_layers
        width = cast(list[int], self.net_arch)[0]

        def build_activation() -> nn.Module:
            module = ACTIVATION_MODULES[activation]()
            norm = nn.LayerNorm(width, elementwise_affine=False)
            return nn.Sequential(norm, module) if layer_norm else module

        self.critic_kwargs |= {"net_arch": [width] * depth, "activation_fn": build_activation}
        return super().make_critic(features_extractor)


def get_sb3_arguments(preset: Preset) -> Record:
    """Return the keyword arguments of SB3's PPO or SAC for `preset.settings`."""
    arguments: Record = dict(remove_extended_settings(preset).settings)
    del arguments["steps"], arguments["n_envs"]
    policy_kwargs = {
        "net_arch": [arguments.pop("width")] * preset.settings.get("actor_depth", DEPTH),
        "activation_fn": ACTIVATION_MODULES[arguments.pop("activation")],
    }
    if preset.algorithm == "SAC":
        policy_kwargs["n_critics"] = arguments.pop("n_critics")
    if arguments.pop("rate_falls"):
        arguments["learning_rate"] = LinearSchedule(arguments["learning_rate"], 0, 1)
    return arguments | {"policy_kwargs": policy_kwargs}


def build_sb3_model(preset: Preset, seed: int, env: VecEnv | None = None) -> Any:
    env = env or make_sb3_env(preset, seed)
    arguments: Record = get_sb3_arguments(preset) | {"seed": seed, "device": "cpu"}
    model: PPO | SAC
    if preset.algorithm == "SAC":
        arguments["policy_kwargs"]["critic_layers"] = get_critic_layers(preset.settings)
        model = SAC(CustomCriticPolicy, env, **arguments)
    else:
        model = PPO("MlpPolicy", env, **arguments)
    model.set_logger(Logger(None, []))  # the default one creates a temporary directory
    return model


def load_sb3_model(preset: Preset, checkpoint_path: Path) -> Any:
    model = build_sb3_model(preset, 0)
    model.policy.load_state_dict(read_checkpoint(checkpoint_path, CHECKPOINT_FORMAT)["policy"])
    return model


def get_policy_layers(model: Any) -> list[nn.Linear]:
    """Return the linear layers that compute the deterministic action."""
    if isinstance(model, SAC):
        modules = [*model.actor.latent_pi, model.actor.mu]
    else:
        modules = [*model.policy.mlp_extractor.policy_net, model.policy.action_net]
    return [module for module in modules if isinstance(module, nn.Linear)]


def export_actor(model: Any, preset: Preset, checkpoint_sha256: str = "") -> Actor:
    layers = get_policy_layers(model)
    settings = preset.settings
    is_discrete = isinstance(model.action_space, gym.spaces.Discrete)
    metadata: ActorMetadata = {
        "schema_version": SCHEMA_VERSION,
        "case": {
            "env": preset.env,
            "algorithm": preset.algorithm,
            "profile": preset.profile,
            "steps": settings["steps"],
            "n_envs": settings["n_envs"],
        },
        "algorithm": preset.algorithm,
        "encoder": preset.encoder,
        "observation_dimension": model.env.envs[0].env.observation_space.shape[0],
        "dimensions": [layers[0].in_features, *(int(layer.out_features) for layer in layers)],
        "activation": settings["activation"],
        "action_type": "discrete" if is_discrete else "box",
        "checkpoint_sha256": checkpoint_sha256,
        "inference": "load_actor(path).predict(observation), deterministic and in float32",
        "observation_factory": "make_actor_env(actor)",
    }
    if not is_discrete:
        metadata["action_low"] = model.action_space.low.tolist()
        metadata["action_high"] = model.action_space.high.tolist()
    arrays = [
        (layer.weight.detach().numpy().copy(), layer.bias.detach().numpy().copy())
        for layer in layers
    ]
    return Actor(metadata, MLP(arrays, settings["activation"]))


class SB3Algorithm:
    """Trains with SB3's `learn`, for presets that the compiled algorithms do not support."""

    def __init__(self, model: Any, preset: Preset) -> None:
        self.model = model
        self.loss_names = LOSS_NAMES[preset.algorithm]
        self.is_sac = preset.algorithm == "SAC"
        if self.is_sac:
            optimizers = model.actor.optimizer, model.critic.optimizer, model.ent_coef_optimizer
            self.optimizers = [optimizer for optimizer in optimizers if optimizer]
        else:
            self.optimizers = [model.policy.optimizer]
        # `learn` runs one iteration at a time, so its own measure of progress does not apply.
        schedule = model.lr_schedule
        steps = preset.settings["steps"]
        model.lr_schedule = lambda _: schedule(max(0, 1 - model.num_timesteps / steps))

    def run_iteration(self) -> list[float] | None:
        """Collect one rollout and train. Return `LOSS_NAMES`, or None before the first update."""
        self.model.learn(1, reset_num_timesteps=False, log_interval=None)
        values = self.model.logger.name_to_value
        if f"train/{self.loss_names[0]}" not in values:
            return None
        return [float(values[f"train/{name}"]) for name in self.loss_names]

    def get_state(self) -> Record:
        model = self.model
        numpy_rng: Any = np.random.get_state(legacy=False)  # noqa: NPY002
        numpy_rng["state"]["key"] = numpy_rng["state"]["key"].tolist()
        state = {
            "policy": model.policy.state_dict(),
            "optimizers": [optimizer.state_dict() for optimizer in self.optimizers],
            "torch_rng": torch.get_rng_state(),
            "numpy_rng": numpy_rng,
            "action_rng": model.action_space.np_random.bit_generator.state,
        }
        if self.is_sac:
            buffer = model.replay_buffer
            state["log_ent_coef"] = model.log_ent_coef
            state["replay_position"] = (buffer.pos, buffer.full)
            state["replay"] = {
                name: torch.from_numpy(array[: buffer.size()])
                for name, array in vars(buffer).items()
                if isinstance(array, np.ndarray)
            }
        return state

    def set_state(self, state: Mapping[str, Any]) -> None:
        model = self.model
        model.policy.load_state_dict(state["policy"])
        for optimizer, optimizer_state in zip(self.optimizers, state["optimizers"], strict=True):
            optimizer.load_state_dict(optimizer_state)
        torch.set_rng_state(state["torch_rng"])
        np.random.set_state(state["numpy_rng"])  # noqa: NPY002
        model.action_space.np_random.bit_generator.state = state["action_rng"]
        if self.is_sac:
            if model.log_ent_coef is not None:
                model.log_ent_coef.data.copy_(state["log_ent_coef"].data)
            model.replay_buffer.pos, model.replay_buffer.full = state["replay_position"]
            for name, tensor in state["replay"].items():
                getattr(model.replay_buffer, name)[: len(tensor)] = tensor.numpy()
