"""Train V8's sensory and motor actors, or V5's motor actor, with PPO.

    python scripts/train_online_rl.py --updates 600 --batch 32 --reward-mode center --tag center

The rewards center and exit use the specified settings, and geodesic uses tuned ones. The best of
three checkpoints on development cases is written to outputs/online/checkpoint/TAG.pt, and the log
and curves to outputs/online/rl-TAG.json and .png. With no --tag, the weights are written to
rl-latest.pt, and they become the selection for this map and brain unless that scores better.
The same command resumes an interrupted run.
"""

import argparse
import math
import sys
import time
from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple, TypedDict

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from common import cli, paths
from common.devices import create_autocast_context
from common.errors import InputError
from common.fly.brain import Brain
from common.fly.calibration import load_or_prepare_brain
from common.fly.config import add_context_flags, load_context
from common.fly.environment import AgentStates
from common.fly.evaluation import CheckpointSelector
from common.fly.navmesh import MeshPoints
from common.fly.networks import build_mlp, build_motor_network
from common.fly.observation import DEPTH_FEATURE_COUNT, FEATURE_COUNT, compute_features
from common.fly.policy import ACTIVITY_GAIN, compute_direct_bearing, compute_offset_cues
from common.fly.probing import PILOT_ACTION_COUNT, build_pfl3_weights, reduce_brain, sample_probes
from common.fly.rl_config import REWARD_CONFIGS, PPOConfig, get_default_config
from common.fly.rl_environment import NavigationVectorEnv, convert_commands_to_actions
from common.fly.rl_sampling import CurriculumSampler, ReplaySampler
from common.fly.splits import sample_cases
from common.fly.versions import ExperimentContext, check_training_map
from common.muon import Muon
from common.plotting import BLUE, GRAY, ORANGE, PURPLE, save_figure
from common.provenance import collect_provenance
from common.storage import Record, write_json
from common.training_state import TrainingStateFile
from common.weights import Weights, report_weights, save_with_backup

import numpy as np
import torch
from gymnasium.vector import AutoresetMode
from matplotlib.figure import Figure
from scipy.ndimage import uniform_filter1d
from torch import nn
from torch.distributions import Normal
from tqdm import tqdm

HIDDEN_SIZE = 256
DEPTH_SCALE = 0.3  # 144 correlated depth features at unit variance would dominate the other 68
SAVE_INTERVAL = 25  # updates
RESUME_MUON_SCALE = 0.2  # full-size Muon steps would perturb a trained sensory actor


class UpdateLog(TypedDict):
    """One element of `log` in rl-TAG.json."""

    reward: float  # mean over steps
    episodes: int  # that ended
    successes: int
    stalls: int
    epochs: int
    kl: float  # mean over the last epoch
    s: float  # wall time
    cpu_s: float
    stds: list[float]  # of the cue, turn and speed latents


class TrainingTotals(TypedDict):
    """Sums over a run and the runs that it continues."""

    lineage_updates: int
    environment_steps: int
    training_s: float
    training_cpu_s: float


class Batch(NamedTuple):
    """The rollout of one update, with one row per step."""

    features: torch.Tensor  # (rows, 212) normalized
    bearings: torch.Tensor  # (rows,) radians from the agent to its goal
    activity: torch.Tensor  # (rows, 24) PFL3, after the brain has run on the sampled cue
    latents: torch.Tensor  # (rows, 3) sampled cue, turn and speed
    log_probs: torch.Tensor
    advantages: torch.Tensor
    returns: torch.Tensor


def parse_args() -> argparse.Namespace:
    parser = cli.ArgumentParser(__doc__)
    add = parser.add_argument
    add("--version", type=str.lower, choices=("v5", "v8"), default="v8", help="(default: v8)")
    add_context_flags(parser)
    add("--reward-mode", choices=REWARD_CONFIGS, default="geodesic", help="(default: geodesic)")
    add("--updates", type=cli.make_int_parser(0, 1_000_000), help="(default: by reward mode)")
    add(
        "--batch",
        dest="num_envs",
        type=cli.make_int_parser(1, 4_096),
        help="parallel environments (default: by reward mode)",
    )
    add("--seed", type=cli.make_int_parser(0), help="(default: 130942)")
    add(
        "--development-cases",
        type=cli.make_int_parser(1, 100_000),
        help="cases that rank the checkpoints (default: by reward mode)",
    )
    add(
        "--resume",
        type=Path,
        metavar="FILE",
        help="weights to start from, which may come from another brain; "
        "with --updates 0 they are only evaluated and recorded for this brain",
    )
    add(
        "--subcircuit",
        action="store_true",
        help="train through the part of a large brain that drives PFL3, and select on all of it",
    )
    cli.add_publish_flag(parser)
    parser.add_tag_flags()
    args = parser.parse_args()
    if args.updates == 0 and not args.resume:
        parser.error("--updates 0 needs --resume FILE, the weights to evaluate")
    return args


class Agent(nn.Module):
    """The actors, and what only training uses: the critic, exploration and normalization."""

    feature_mean: torch.Tensor
    feature_scale: torch.Tensor

    def __init__(self, config: PPOConfig) -> None:
        super().__init__()
        self.config = config
        sizes = [FEATURE_COUNT, HIDDEN_SIZE, HIDDEN_SIZE]
        self.actors = nn.ModuleDict()
        if config.version == "v8":
            self.actors["sensory"] = build_mlp([*sizes, 1 if config.squashed else 3], nn.Tanh)
        self.actors["motor"] = build_motor_network()
        self.critic = build_mlp([*sizes, 1], nn.Tanh)
        self.log_stds = nn.Parameter(torch.tensor(config.initial_stds).log())
        self.register_buffer("feature_mean", torch.zeros(FEATURE_COUNT))
        self.register_buffer("feature_scale", torch.ones(FEATURE_COUNT))
        for network in (*self.actors.values(), self.critic):
            layers = get_linear_layers(network)
            for layer in layers:
                # Small outputs start the actors at the direct bearing and the base commands.
                is_actor_output = layer is layers[-1] and network is not self.critic
                nn.init.orthogonal_(layer.weight, 0.01 if is_actor_output else 1.0)
                nn.init.zeros_(layer.bias)

    def fit_normalization(self, features: np.ndarray) -> None:
        self.feature_mean[:] = torch.from_numpy(features.mean(axis=0))
        self.feature_scale[:] = torch.from_numpy(1 / features.std(axis=0).clip(0.05))
        self.feature_scale[:DEPTH_FEATURE_COUNT] *= DEPTH_SCALE

    def normalize_features(self, features: np.ndarray) -> torch.Tensor:
        tensor = torch.from_numpy(features).to(self.feature_mean.device)
        return (tensor - self.feature_mean) * self.feature_scale

    def compute_values(self, features: torch.Tensor) -> torch.Tensor:
        return self._run_network(self.critic, features)[:, 0]

    def compute_cue_means(self, features: torch.Tensor, bearings: torch.Tensor) -> torch.Tensor:
        """Return (rows, 1) means of the latent that `compute_offset_cues` takes."""
        if "sensory" not in self.actors:
            return features.new_zeros(len(features), 1)
        outputs = self._run_network(self.actors["sensory"], features)
        if self.config.squashed:
            return outputs
        # ActorCue's vector, (x, y) + (1 + gain) * (unit vector to the goal), in the goal's frame.
        x, y, gain = outputs.T
        forward = 1 + gain + x * bearings.cos() + y * bearings.sin()
        left = y * bearings.cos() - x * bearings.sin()
        return torch.atan2(left, forward)[:, None] / math.pi

    def compute_motor_means(self, activity: torch.Tensor) -> torch.Tensor:
        return self.actors["motor"](ACTIVITY_GAIN * activity)

    def compute_log_probs(self, means: torch.Tensor, latents: torch.Tensor) -> torch.Tensor:
        """Return log p(cue | features) + log p(turn, speed | PFL3). V5 has no cue term."""
        if not self.config.squashed:  # the cue latent has period 2: use the value nearest the mean
            latents = latents.clone()
            latents[:, 0] += 2 * ((means[:, 0].detach() - latents[:, 0]) / 2).round()
        log_probs = Normal(means, self.log_stds.exp(), validate_args=False).log_prob(latents)
        return log_probs[:, 0 if "sensory" in self.actors else 1 :].sum(dim=1)

    def export_actors(self) -> nn.ModuleDict:
        """Return a copy of the actors that takes raw features."""
        actors = deepcopy(self.actors).requires_grad_(False)
        if "sensory" in actors:
            layer = get_linear_layers(actors["sensory"])[0]
            layer.weight.mul_(self.feature_scale)
            layer.bias.sub_(layer.weight @ self.feature_mean)
        return actors

    @torch.no_grad()
    def load_actors(self, weights: Weights) -> None:
        """Invert `export_actors`."""
        state_dict = weights.to_state_dict()
        shapes = {name: tensor.shape for name, tensor in self.actors.state_dict().items()}
        if shapes != {name: tensor.shape for name, tensor in state_dict.items()} or (
            "sensory" in self.actors
            and weights.record["settings"]["squashed"] != self.config.squashed
        ):
            raise InputError(
                f"{weights.path} has another cue output than --reward-mode "
                f"{self.config.reward.mode} trains; change --reward-mode, or remove --resume"
            )
        self.actors.load_state_dict(state_dict)
        if "sensory" in self.actors:
            layer = get_linear_layers(self.actors["sensory"])[0]
            layer.bias.add_(layer.weight @ self.feature_mean)
            layer.weight.div_(self.feature_scale)

    def _run_network(self, network: nn.Module, inputs: torch.Tensor) -> torch.Tensor:
        """The output layer stays in float32."""
        *hidden_layers, output_layer = network.children()
        with create_autocast_context(inputs.device.type, self.config.low_precision):
            for layer in hidden_layers:
                inputs = layer(inputs)
        return output_layer(inputs.float())


def get_linear_layers(network: nn.Module) -> list[nn.Linear]:
    return [layer for layer in network.children() if isinstance(layer, nn.Linear)]


def make_optimizers(agent: Agent) -> list[torch.optim.Optimizer]:
    """Return Adam, and Muon for the hidden layers of the sensory actor and critic if it is set."""
    config = agent.config
    if not config.muon_learning_rate:
        return [torch.optim.Adam(agent.parameters(), config.learning_rate, eps=1e-5, fused=True)]
    matrices = [p for p in agent.parameters() if p.ndim == 2 and len(p) == HIDDEN_SIZE]
    others = [p for p in agent.parameters() if not any(p is matrix for matrix in matrices)]
    return [
        torch.optim.Adam(others, config.learning_rate, eps=1e-5, fused=True),
        Muon(matrices, config.muon_learning_rate, momentum=0.9),
    ]


def compute_gae(
    rewards: np.ndarray, values: np.ndarray, dones: np.ndarray, gamma: float, gae_lambda: float
) -> np.ndarray:
    """Return (steps, envs) advantages. `values` has an extra row for the final states."""
    advantages = np.empty_like(rewards)
    advantage = 0.0
    for step in reversed(range(len(rewards))):
        discounts = np.where(dones[step], 0.0, gamma)
        td_errors = rewards[step] + discounts * values[step + 1] - values[step]
        advantage = td_errors + discounts * gae_lambda * advantage
        advantages[step] = advantage
    return advantages


def compute_loss(agent: Agent, batch: Batch) -> tuple[torch.Tensor, float]:
    """Return PPO's loss, and the approximate KL divergence from the policy that made `batch`."""
    config = agent.config
    cue_means = agent.compute_cue_means(batch.features, batch.bearings)
    means = torch.cat([cue_means, agent.compute_motor_means(batch.activity)], dim=1)
    log_ratio = agent.compute_log_probs(means, batch.latents) - batch.log_probs
    ratio = log_ratio.exp()
    clipped_ratio = ratio.clamp(1 - config.clip_coef, 1 + config.clip_coef)
    surrogate = torch.minimum(ratio * batch.advantages, clipped_ratio * batch.advantages).mean()
    value_loss = (agent.compute_values(batch.features) - batch.returns).square().mean()
    entropy = agent.log_stds.sum()  # up to a constant
    loss = config.vf_coef * value_loss - surrogate - config.ent_coef * entropy
    return loss, (ratio - 1 - log_ratio).mean().item()


def optimize_agent(
    agent: Agent, optimizers: list[torch.optim.Optimizer], batch: Batch, rng: np.random.Generator
) -> tuple[int, float]:
    """Run epochs on `batch` until one exceeds `target_kl`. Return their count and the last KL."""
    config = agent.config
    advantages = batch.advantages
    device = advantages.device
    batch = batch._replace(
        advantages=(advantages - advantages.mean()) / (advantages.std(correction=0) + 1e-8)
    )
    epoch_count = 0
    mean_kl = 0.0
    while epoch_count < config.epochs and mean_kl <= config.target_kl:
        kls = []
        permutation = torch.from_numpy(rng.permutation(len(advantages))).to(device)
        for indices in permutation.split(config.minibatch_size):
            minibatch = Batch(*(column.index_select(0, indices) for column in batch))
            loss, kl = compute_loss(agent, minibatch)
            agent.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_(agent.parameters(), config.max_grad_norm)
            with create_autocast_context(device.type, config.low_precision):  # Muon's products
                for optimizer in optimizers:
                    optimizer.step()
            kls.append(kl)
        epoch_count += 1
        mean_kl = float(np.mean(kls))
    if config.min_cue_std:
        agent.log_stds.data[0].clamp_(min=math.log(config.min_cue_std))
    return epoch_count, mean_kl


def reduce_prepared_brain(brain: Brain) -> Brain:
    """Return the sub-circuit of `brain` that gives PFL3 the same input, with its tuned weights."""
    probes = sample_probes(seed=0, action_count=PILOT_ACTION_COUNT, with_images=True)
    reduced_brain = reduce_brain(replace(brain, pfl3_weights=None), probes)
    if brain.pfl3_weights is None:
        return reduced_brain
    pfl3_weights = build_pfl3_weights(reduced_brain.connectome, brain.pfl3_weights.data)
    return replace(reduced_brain, pfl3_weights=pfl3_weights)


class Trainer:
    """One PPO run. The brain is part of the policy, so the environment takes motor actions."""

    def __init__(
        self,
        context: ExperimentContext,
        config: PPOConfig,
        initial_weights: Weights | None = None,
        use_subcircuit: bool = False,
    ) -> None:
        self.context = context
        self.config = config
        self.initial_weights = initial_weights
        self.log: list[UpdateLog] = []
        mesh = context.world.mesh

        torch.manual_seed(config.seed)
        self.agent = Agent(config).to(context.device)
        if config.normalize_features:
            cases = sample_cases(mesh, config.seed, 4_096, spawn_every=8)
            self.agent.fit_normalization(compute_features(context.world.observe(cases)))
        if initial_weights:
            self.agent.load_actors(initial_weights)
        self.optimizers = make_optimizers(self.agent)

        prepared = load_or_prepare_brain(context.connectome, context.device).require_steering()
        self.base_policy = context.build_base_policy(config.version, prepared)
        brain = self.base_policy.brain
        assert isinstance(brain, Brain)
        self.brain = reduce_prepared_brain(brain) if use_subcircuit else brain
        self.envs = NavigationVectorEnv(
            config.num_envs,
            mesh,
            context.connectome,
            action="motor",
            reward_mode=config.reward.mode,
            episodes_per_goal=1,  # the sampler decides when a goal is reused
            autoreset_mode=AutoresetMode.DISABLED,
            renderer=context.world.renderer.backend,
        )
        self.sampler = (
            ReplaySampler(mesh, config.replay, config.num_envs)
            if config.replay
            else CurriculumSampler(mesh, config.curriculum)
        )

    def train(self, state_file: TrainingStateFile) -> list[Path]:
        """Run the updates that `state_file` has not recorded, and return the checkpoints' paths."""
        config = self.config
        checkpoint_paths = {
            update: state_file.path.with_suffix(f".{update}.pt")
            for update in config.checkpoint_updates
        }
        if state := state_file.load():
            self.restore_state(state)
        else:
            self.features, _ = self.envs.reset(seed=config.seed)
        updates = range(len(self.log) + 1, config.updates + 1)
        for update in tqdm(
            updates, "PPO", config.updates, initial=len(self.log), leave=False, disable=None
        ):
            self.run_update(update)
            if update in checkpoint_paths:
                self.export_weights().save(checkpoint_paths[update])
            if update % SAVE_INTERVAL == 0 or update == config.updates:
                state_file.save(self.capture_state())
        return list(checkpoint_paths.values())

    def run_update(self, update: int) -> None:
        """Collect one rollout and optimize on it. `update` counts from 1."""
        config = self.config
        start_s = time.perf_counter()
        start_cpu_s = time.process_time()
        rng = np.random.default_rng([config.seed, update])
        self.envs.timeout_s = self.sampler.start_update(update, rng)
        # Neural rates decay within about one action, so they restart here instead of being saved.
        if update % SAVE_INTERVAL == 1:
            self.brain_state = self.brain.create_state(config.num_envs)
        if update == 1:
            self.reset_envs(np.ones(config.num_envs, bool))
        batch, statistics = self.collect_rollout(rng)

        scale = min(1, 1.5 * (1 - (update - 1) / config.updates)) if config.anneal_lr else 1
        learning_rates = (config.learning_rate, config.muon_learning_rate)
        for optimizer, learning_rate in zip(self.optimizers, learning_rates, strict=False):
            optimizer.param_groups[0]["lr"] = learning_rate * scale
        epoch_count, kl = optimize_agent(self.agent, self.optimizers, batch, rng)
        self.log.append(
            UpdateLog(
                reward=statistics["reward"],
                episodes=statistics["episodes"],
                successes=statistics["successes"],
                stalls=statistics["stalls"],
                epochs=epoch_count,
                kl=kl,
                s=time.perf_counter() - start_s,
                cpu_s=time.process_time() - start_cpu_s,
                stds=self.agent.log_stds.exp().tolist(),
            )
        )

    @torch.no_grad()
    def collect_rollout(self, rng: np.random.Generator) -> tuple[Batch, Record]:
        """Step every environment `horizon` times. Return the batch and its episode statistics."""
        config = self.config
        agent = self.agent
        envs = self.envs
        device = self.context.device
        shape = (config.horizon, config.num_envs)
        noise = torch.from_numpy(rng.standard_normal((*shape, 3), np.float32)).to(device)
        noise *= agent.log_stds.exp()
        rewards = np.empty(shape, np.float32)
        terminations = np.empty(shape, bool)
        truncations = np.empty(shape, bool)
        stall_count = 0
        transitions = []
        truncated_features = []
        for step in range(config.horizon):
            # The sensory actor samples a cue, and the brain runs on it.
            sensors = envs.sensors
            features = agent.normalize_features(self.features)
            bearings = torch.from_numpy(compute_direct_bearing(sensors)).float().to(device)
            cue_means = agent.compute_cue_means(features, bearings)
            if config.version == "v8":
                cue_latents = (cue_means[:, 0] + noise[step, :, 0]).cpu().numpy()
                cues = compute_offset_cues(sensors, cue_latents, config.squashed)
            else:
                cues = self.base_policy.cue(sensors)
            rates = self.brain_state.advance(sensors.depth, sensors.headings, cues)

            # The motor actor sees only PFL3, and samples residuals for the base commands.
            activity = torch.from_numpy(rates).to(device)
            means = torch.cat([cue_means, agent.compute_motor_means(activity)], dim=1)
            commands = self.base_policy.motor(rates, (means + noise[step])[:, 1:].cpu().numpy())
            self.features, rewards[step], terminations[step], timeouts, _ = envs.step(
                convert_commands_to_actions(commands)
            )
            stalls = self.sampler.detect_stalls(envs.costs_to_go, envs.step_counts)
            stalls &= ~terminations[step]
            stall_count += int(stalls.sum())
            truncations[step] = timeouts | stalls
            transitions.append((features, bearings, activity, means))
            truncated_features.append(self.features[truncations[step]])
            self.reset_envs(terminations[step] | truncations[step])

        dones = terminations | truncations
        statistics = {
            "reward": float(rewards.mean()),
            "episodes": int(dones.sum()),
            "successes": int(terminations.sum()),
            "stalls": stall_count,
        }
        features, bearings, activity, means = map(torch.cat, zip(*transitions, strict=True))
        final_features = np.concatenate([self.features, *truncated_features])
        final_values = agent.compute_values(agent.normalize_features(final_features)).cpu().numpy()
        next_values, truncated_values = np.split(final_values, [config.num_envs])
        if config.bootstrap_timeouts:
            rewards[truncations] += config.gamma * truncated_values
        step_values = torch.cat([agent.compute_values(rows) for rows in features.split(2_048)])
        values = np.vstack([step_values.cpu().numpy().reshape(shape), next_values])
        gae = compute_gae(rewards, values, dones, config.gamma, config.gae_lambda)
        advantages = torch.from_numpy(gae.ravel()).to(device)
        latents = means + noise.flatten(0, 1)
        log_probs = agent.compute_log_probs(means, latents)
        returns = advantages + step_values
        batch = Batch(features, bearings, activity, latents, log_probs, advantages, returns)
        return batch, statistics

    def reset_envs(self, done_mask: np.ndarray) -> None:
        if done_mask.any():
            cases = self.sampler.sample_next_cases(self.envs.states, done_mask)
            self.features, _ = self.envs.reset(options={"reset_mask": done_mask, "cases": cases})
            self.brain_state.reset(done_mask)

    def compute_totals(self) -> TrainingTotals:
        initial = self.initial_weights.record if self.initial_weights else {}
        step_count = len(self.log) * self.config.num_envs * self.config.horizon
        return TrainingTotals(
            lineage_updates=initial.get("lineage_updates", 0) + len(self.log),
            environment_steps=initial.get("environment_steps", 0) + step_count,
            training_s=initial.get("training_s", 0) + sum(row["s"] for row in self.log),
            training_cpu_s=initial.get("training_cpu_s", 0) + sum(row["cpu_s"] for row in self.log),
        )

    def export_weights(self) -> Weights:
        record = {
            "model": f"{self.config.version} actor",
            "settings": self.config.to_record(),
            "trained_brain": self.brain.connectome.fingerprint,
            **self.compute_totals(),
            **describe_run(self.context, self.initial_weights),
        }
        return Weights.from_module(self.agent.export_actors(), record)

    def capture_state(self) -> Record:
        states = self.envs.states
        cases = (*states.positions, states.headings, *states.goals)
        counters = (self.envs.step_counts, *self.sampler.state_arrays)
        return {
            "agent": self.agent.state_dict(),
            "optimizers": [optimizer.state_dict() for optimizer in self.optimizers],
            "cases": [torch.from_numpy(array) for array in cases],
            "counters": [torch.from_numpy(array) for array in counters],
            "log": self.log,
        }

    def restore_state(self, state: Record) -> None:
        self.agent.load_state_dict(state["agent"])
        for optimizer, saved in zip(self.optimizers, state["optimizers"], strict=True):
            optimizer.load_state_dict(saved)
        areas, xyz, headings, *goals = (tensor.numpy() for tensor in state["cases"])
        cases = AgentStates(MeshPoints(areas, xyz), headings, MeshPoints(*goals))
        self.features, _ = self.envs.reset(options={"cases": cases})
        counters = (self.envs.step_counts, *self.sampler.state_arrays)
        for array, saved in zip(counters, state["counters"], strict=True):
            array[:] = saved.numpy()
        self.log = state["log"]


def describe_run(context: ExperimentContext, initial_weights: Weights | None) -> Record:
    """Return the map, brain, renderer, provenance and initial weights of this run."""
    record = context.fingerprint | {"renderer": context.world.renderer.backend}
    if initial_weights:
        record["initial_weights"] = {
            "digest": initial_weights.digest,
            "record": initial_weights.record,
        }
    return record | collect_provenance()


def transfer_weights(context: ExperimentContext, weights: Weights) -> Weights:
    """Return the same tensors for the brain of `context`; `trained_brain` keeps their origin."""
    record = {"trained_brain": weights.record["brain"]} | weights.record
    return Weights(record | describe_run(context, weights), weights.tensors)


def write_learning_curves(path: Path, record: Record, log: list[UpdateLog]) -> None:
    """Plot `log`, with the development scores in `record`, the record of the best weights."""
    settings = record["settings"]
    first_update = record["executed"]["lineage_updates"] - len(log)
    updates = first_update + np.arange(1, len(log) + 1)
    columns = [[row["reward"], row["episodes"], row["successes"], row["stalls"]] for row in log]
    rewards, episodes, successes, stalls = uniform_filter1d(columns, max(1, len(log) // 40), 0).T
    figure = Figure(figsize=(11, 3.6), layout="constrained")
    reward_axes, outcome_axes, std_axes = figure.subplots(1, 3, sharex=True)
    reward_axes.plot(updates, rewards, color=BLUE)
    reward_axes.set_title("reward per step")

    episodes = episodes.clip(1e-9)
    outcome_axes.plot(updates, 100 * successes / episodes, color=BLUE, label="training successes")
    if settings["replay"]:
        outcome_axes.plot(updates, 100 * stalls / episodes, color=PURPLE, label="training stalls")
    candidates = record["selection"]["candidates"]
    outcome_axes.plot(
        [candidate["lineage_updates"] for candidate in candidates],
        [100 * c["development"]["successes"] / c["development"]["cases"] for c in candidates],
        "o",
        color=ORANGE,
        label="development successes",
        clip_on=False,
    )
    outcome_axes.set(title="episodes (%)", ylim=(0, 100))
    outcome_axes.legend(fontsize=8, loc="center right")

    latents = slice(0 if settings["version"] == "v8" else 1, None)
    stds = np.array([row["stds"] for row in log])
    std_axes.plot(updates, stds[:, latents], label=["cue", "turn", "speed"][latents])
    std_axes.set(title="standard deviation of each latent", ylim=(0, None))
    std_axes.legend(fontsize=8)

    stage_ends = [first_update + stage[0] for stage in settings["stages"] if stage[0] < len(log)]
    for axes in figure.axes:
        axes.set_xlabel("update")
        for update in stage_ends:
            axes.axvline(update, color=GRAY, linewidth=0.6, linestyle=":")
    title = (
        f"{settings['version'].upper()} with the {settings['reward_mode']} reward on "
        f"{record['map']['name']} with {record['brain']['name']}"
    )
    if stage_ends:
        title += "; dotted lines end curriculum stages"
    figure.suptitle(title, parse_math=False)
    save_figure(figure, path)


def read_config(args: argparse.Namespace) -> PPOConfig:
    names = ("updates", "num_envs", "seed", "development_cases")
    overrides = {name: getattr(args, name) for name in names if getattr(args, name) is not None}
    config = replace(get_default_config(args.version, args.reward_mode), **overrides)
    if args.resume:
        return replace(config, muon_learning_rate=RESUME_MUON_SCALE * config.muon_learning_rate)
    return config


def main() -> None:
    args = parse_args()
    config = read_config(args)
    has_default_tag = args.tag == cli.DEFAULT_TAG
    name = "rl-latest" if has_default_tag else args.tag  # latest.pt is train_online.py's
    weights_path = paths.CHECKPOINTS / f"{name}.pt"
    log_path = paths.ONLINE / f"rl-{args.tag}.json"
    curves_path = paths.ONLINE / f"rl-{args.tag}.png"
    candidate_directory = paths.CHECKPOINTS / "updates"

    # The default tag may replace rl-latest.pt, because save_with_backup keeps the previous file.
    overwrite = cli.allows_overwrite(args)
    with paths.reserve_outputs(weights_path, log_path, curves_path, overwrite=overwrite):
        paths.check_writable(candidate_directory)
        if args.publish:
            paths.check_writable(paths.ASSETS / "weights")
        context = load_context(args)
        initial_weights = None
        if args.resume:
            initial_weights = Weights.load(args.resume, f"{args.version} actor")
            map_fingerprint = context.world.mesh.fingerprint
            check_training_map(initial_weights, map_fingerprint, "pass that map with --map")
            report_weights(initial_weights)
        selector = CheckpointSelector(context, args.version, config.development_cases)
        run_settings = context.fingerprint | {
            "settings": config.to_record(),
            "renderer": args.renderer,
            "subcircuit": args.subcircuit,
            "initial_weights": initial_weights and initial_weights.digest,
        }
        state_file = TrainingStateFile(candidate_directory / f"{name}.pt", run_settings)

        trainer = None
        if initial_weights and config.updates == 0:
            checkpoint_paths = [state_file.path.with_suffix(".0.pt")]
            transfer_weights(context, initial_weights).save(checkpoint_paths[0])
        else:
            trainer = Trainer(context, config, initial_weights, args.subcircuit)
            checkpoint_paths = trainer.train(state_file)
        for path in checkpoint_paths:
            selector.evaluate_checkpoint(path)
        weights = selector.select_weights()
        if trainer:
            weights.record["executed"] = trainer.compute_totals()

        if has_default_tag:
            save_with_backup(weights, weights_path)
        else:
            weights.save(weights_path)
        log = trainer.log if trainer else []
        write_json(log_path, "rl-log", weights.record | {"log": log}, indent=None)
        written_paths = [weights_path, log_path]
        if log:
            write_learning_curves(curves_path, weights.record, log)
            written_paths.append(curves_path)
            step_count = len(log) * config.num_envs * config.horizon
            duration_s = sum(row["s"] for row in log)
            print(
                f"{step_count:,} environment steps in {duration_s / 60:.1f} min, "
                f"{step_count / duration_s:,.0f} a second"
            )
        if has_default_tag or args.publish:
            written_paths += selector.update_selection(weights, args.publish)
        else:
            print(f"not selected: a tagged run is used with --checkpoint {weights_path}")
        state_file.delete()
    cli.report_files(*written_paths)


if __name__ == "__main__":
    cli.run_main(main)
