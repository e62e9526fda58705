"""Settings of the rewards and of PPO: the specified ones, and the tuned defaults."""

import json
from dataclasses import asdict, dataclass, replace
from typing import NamedTuple

from ..storage import Record

# Settings whose key in stored records differs from the field's name.
STORED_KEYS = {
    "mode": "reward_mode",
    "num_envs": "batch",
    "minibatch_size": "minibatch",
    "learning_rate": "lr",
    "muon_learning_rate": "muon_lr",
    "anneal_lr": "annealed",
    "clip_coef": "clip",
    "ent_coef": "entropy",
    "vf_coef": "value_weight",
    "max_grad_norm": "gradient_cap",
    "target_kl": "kl_limit",
    "normalize_features": "normalised",
    "curriculum": "stages",
}


@dataclass(frozen=True)
class RewardConfig:
    """An action's reward is the decrease of the cost-to-go in metres, plus the terms below."""

    mode: str  # the cost-to-go: "center", "exit" or "geodesic"
    action_cost: float = 0.03
    blocked_cost: float = 0.3  # of an action that moves less than half the commanded distance
    success_reward: float = 20.0
    timeout_cost: float = 10.0


REWARD_CONFIGS = {
    "center": RewardConfig("center"),
    "exit": RewardConfig("exit"),
    # The bonus is the return of walking on at full speed: 0.45 m an action / (1 - gamma).
    "geodesic": RewardConfig(
        "geodesic", action_cost=0.0, blocked_cost=0.05, success_reward=0.9, timeout_cost=0.0
    ),
}


class CurriculumStage(NamedTuple):
    last_update: int
    max_distance_m: float  # horizontal, from the start to the goal
    timeout_s: float
    split_fraction: float = 0.0  # of episodes that are cases of the rl-training split


@dataclass(frozen=True)
class ReplayConfig:
    """Short episodes whose starts and goals concentrate where the policy stalls."""

    timeout_s: float = 5.0
    stall_timeout_s: float = 2.0  # an episode stalls after this long without `min_progress_m`
    min_progress_m: float = 1.0
    retry_probability: float = 0.5  # that a stalled episode restarts near its last position
    retry_step_m: float = 3.0  # the longest step of the random walk from that position
    new_goal_probability: float = 0.25  # a new goal costs a cost field, so goals are reused
    new_goal_probability_after_stall: float = 0.1
    near_goal_probability: float = 0.3  # that a start is within `near_goal_m` of the goal
    near_goal_m: float = 15.0
    per_triangle_probability: float = 0.5  # that a point is uniform over triangles, not over m²


@dataclass(frozen=True)
class PPOConfig:
    """The defaults are the specified settings."""

    version: str = "v8"
    reward: RewardConfig = REWARD_CONFIGS["center"]
    seed: int = 130_942
    updates: int = 600
    num_envs: int = 32
    horizon: int = 128  # steps of each environment in an update
    epochs: int = 4
    minibatch_size: int = 1_024
    learning_rate: float = 3e-4  # Adam's
    clip_coef: float = 0.2
    gamma: float = 0.995
    gae_lambda: float = 0.95
    ent_coef: float = 0.004
    vf_coef: float = 0.25
    max_grad_norm: float = 0.5
    target_kl: float = 0.03  # an epoch whose mean KL divergence exceeds this ends the update
    curriculum: tuple[CurriculumStage, ...] = (
        CurriculumStage(25, 12, 25),
        CurriculumStage(50, 30, 45),
        CurriculumStage(75, 80, 75),
        CurriculumStage(2**32, 80, 120, split_fraction=0.75),
    )
    initial_stds: tuple[float, float, float] = (0.4, 0.4, 0.4)  # cue, turn and speed latents
    development_cases: int = 32
    squashed: bool = True  # the cue is the bearing + pi * tanh(output); False: a vector's angle

    # The specification has none of the following.
    replay: ReplayConfig | None = None  # replaces `curriculum`
    min_cue_std: float = 0.0
    normalize_features: bool = False  # the saved first layer includes the normalization
    anneal_lr: bool = False  # decay linearly to zero over the last two thirds of the updates
    muon_learning_rate: float = 0.0  # if set, Muon trains the 256-unit hidden layers
    bootstrap_timeouts: bool = False  # add the final state's value to a truncated episode
    low_precision: bool = False  # bfloat16 matrix products where the hardware has them

    @property
    def checkpoint_updates(self) -> list[int]:
        """A sixth, a half and all of `updates`: 100, 300 and 600 of 600."""
        return sorted({max(1, self.updates // divisor) for divisor in (6, 2, 1)})

    def to_record(self) -> Record:
        """Return JSON values under the stored keys, with the reward's fields at the top level."""
        fields = asdict(self)
        fields |= fields.pop("reward")
        return json.loads(json.dumps({STORED_KEYS.get(key, key): fields[key] for key in fields}))


TUNED_CONFIG = PPOConfig(
    reward=REWARD_CONFIGS["geodesic"],
    updates=800,
    num_envs=512,
    horizon=16,
    epochs=2,
    minibatch_size=2_048,
    learning_rate=7e-4,
    gamma=0.5,
    gae_lambda=0.4,
    ent_coef=0.0,
    target_kl=0.3,
    curriculum=(),
    initial_stds=(0.25, 0.3, 0.3),
    development_cases=1_000,
    squashed=False,
    replay=ReplayConfig(),
    min_cue_std=0.15,
    normalize_features=True,
    anneal_lr=True,
    muon_learning_rate=0.007,
    bootstrap_timeouts=True,
    low_precision=True,
)


def get_default_config(version: str, reward_mode: str) -> PPOConfig:
    """Return the tuned settings for `reward_mode` "geodesic", and otherwise the specified ones."""
    is_tuned = reward_mode == "geodesic"
    config = TUNED_CONFIG if is_tuned else PPOConfig(reward=REWARD_CONFIGS[reward_mode])
    if version == "v5":  # the motor actor alone needs less training
        return replace(config, version="v5", updates=120, num_envs=128, development_cases=100)
    return config
