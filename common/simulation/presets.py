"""Training presets, their validation, and the evaluation protocol that all runs share."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, TypedDict, cast

from ..errors import InputError
from ..paths import ASSETS
from ..storage import Record, compute_sha256, parse_json

PRESET_DIRECTORY = ASSETS / "presets"
PUBLISHED_GROUPS = ("simulations", "geometry", "curriculum")

FOUR_ROOMS = "MiniGrid-FourRooms-v0"
DOOR_KEY = "MiniGrid-DoorKey-6x6-v0"
HALF_CHEETAH = "HalfCheetah-v5"
MAZES = (FOUR_ROOMS, DOOR_KEY)  # fully observed, unless the encoder is PARTIAL_VIEW_ENCODER
TABULAR_ENVS = ("FrozenLake-v1", "Taxi-v4", "SlipperyMaze")

PARTIAL_VIEW_ENCODER = "minigrid_one_hot_v1"
TASK_ENCODERS = {
    "fourrooms_geometry_v1": (FOUR_ROOMS,),
    "maze_egocentric_v1": MAZES,
    "halfcheetah_scaled_v1": (HALF_CHEETAH,),
}
FIRST_VALIDATION_SEED = 200_000
FIRST_TEST_SEED = 300_000
VALIDATION_COUNT = 16  # validations in one run
MAX_ROLLOUT_SIZE = 2**22
DEPTH = 2  # hidden layers, by default
WIDTH_MULTIPLE = 64  # which the compiled matrix products require


@dataclass(frozen=True)
class Protocol:
    validate_every: int  # interactions
    validation_resets: int
    test_resets: int

    @property
    def validation_seeds(self) -> range:
        return range(FIRST_VALIDATION_SEED, FIRST_VALIDATION_SEED + self.validation_resets)

    @property
    def test_seeds(self) -> range:
        return range(FIRST_TEST_SEED, FIRST_TEST_SEED + self.test_resets)


FULL_PROTOCOL = Protocol(validate_every=65_536, validation_resets=12, test_resets=100)
QUICK_PROTOCOL = Protocol(validate_every=2_048, validation_resets=2, test_resets=3)
QUICK_STEPS = 4_096


class Settings(TypedDict, total=False):
    """Hyperparameters. From `learning_rate` on, they are arguments of SB3's PPO or SAC."""

    steps: int  # the budget of environment interactions
    n_envs: int
    width: int  # of each hidden layer
    activation: str
    rate_falls: bool  # anneal the learning rate linearly to zero
    actor_depth: int
    critic_depth: int
    critic_activation: str
    critic_layer_norm: bool
    policy_delay: int  # critic updates for each update of the actor and the targets
    center_values: bool  # the critics learn values relative to a running mean
    learning_rate: float
    batch_size: int
    gamma: float
    ent_coef: float
    n_steps: int  # PPO: the rollout length; SAC: the horizon of n-step returns
    n_epochs: int
    gae_lambda: float
    clip_range: float
    vf_coef: float
    max_grad_norm: float
    target_kl: float
    clip_range_vf: float
    normalize_advantage: bool
    use_sde: bool
    sde_sample_freq: int
    buffer_size: int
    learning_starts: int
    train_freq: int
    gradient_steps: int
    n_critics: int
    tau: float
    target_entropy: float
    target_update_interval: int


class Range(NamedTuple):
    value_type: type
    minimum: float
    maximum: float


SETTING_DOMAINS: dict[str, Range | tuple[object, ...]] = {
    "steps": Range(int, 1, 1e10),
    "n_envs": Range(int, 1, 4_096),
    "width": Range(int, 1, 4_096),
    "activation": ("tanh", "relu"),
    "rate_falls": (True, False),
    "actor_depth": Range(int, 1, 16),
    "critic_depth": Range(int, 1, 16),
    "critic_activation": ("tanh", "relu", "elu"),
    "critic_layer_norm": (True, False),
    "policy_delay": Range(int, 1, 1_000),
    "center_values": (True, False),
    "learning_rate": Range(float, 1e-9, 1),
    "batch_size": Range(int, 2, 65_536),
    "gamma": Range(float, 0, 1),
    "ent_coef": Range(float, 0, 10),
    "n_steps": Range(int, 1, MAX_ROLLOUT_SIZE),
    "n_epochs": Range(int, 1, 1_000),
    "gae_lambda": Range(float, 0, 1),
    "clip_range": Range(float, 1e-6, 10),
    "vf_coef": Range(float, 0, 100),
    "max_grad_norm": Range(float, 1e-6, 1e9),
    "target_kl": Range(float, 1e-6, 100),
    "clip_range_vf": Range(float, 1e-6, 1e9),
    "normalize_advantage": (True, False),
    "use_sde": (True, False),
    "sde_sample_freq": Range(int, -1, 1e6),
    "buffer_size": Range(int, 1, 1e8),
    "learning_starts": Range(int, 0, 1e10),
    "train_freq": Range(int, 1, 1e6),
    "gradient_steps": Range(int, 1, 1e6),
    "n_critics": Range(int, 1, 32),
    "tau": Range(float, 1e-9, 1),
    "target_entropy": Range(float, -1e4, 1e4),
    "target_update_interval": Range(int, 1, 1e6),
}
# These are absent from defaults.json. A preset that has one is trained by SB3's own `learn`.
SB3_ONLY_SETTINGS = {
    "PPO": ("target_kl", "clip_range_vf", "normalize_advantage", "use_sde", "sde_sample_freq"),
    "SAC": ("ent_coef", "target_entropy", "target_update_interval", "n_steps"),
}
# SAC's settings that SB3 has no argument for. They are also absent from defaults.json.
COMPILED_ONLY_SETTINGS = ("policy_delay", "center_values")
EXTENDED_SAC_SETTINGS = (
    "actor_depth",
    "critic_depth",
    "critic_activation",
    "critic_layer_norm",
    *COMPILED_ONLY_SETTINGS,
)


@dataclass(frozen=True)
class Preset:
    env: str
    algorithm: str
    profile: str
    settings: Settings
    encoder: str = "identity"
    shaping: bool = False
    curriculum: bool = False

    @property
    def method(self) -> str:
        return f"{self.algorithm}_{self.profile}"

    @property
    def name(self) -> str:
        return f"{self.env}_{self.method}"

    @property
    def is_fully_observed_maze(self) -> bool:
        return self.env in MAZES and self.encoder != PARTIAL_VIEW_ENCODER


class CriticLayers(NamedTuple):
    depth: int
    activation: str
    layer_norm: bool


def get_critic_layers(settings: Settings) -> CriticLayers:
    """Return the hidden layers of SAC's critics, which by default are SB3's."""
    return CriticLayers(
        settings.get("critic_depth", DEPTH),
        settings.get("critic_activation", settings["activation"]),
        settings.get("critic_layer_norm", False),
    )


def remove_extended_settings(preset: Preset) -> Preset:
    items = [item for item in preset.settings.items() if item[0] not in EXTENDED_SAC_SETTINGS]
    return replace(preset, settings=cast(Settings, dict(items)))


def find_unsupported_setting(preset: Preset) -> str | None:
    """Return why the compiled loops cannot train `preset`, or None if they can."""
    settings = preset.settings
    for key in SB3_ONLY_SETTINGS[preset.algorithm]:
        if key in settings:
            return f"{key} is set"
    if settings["width"] % WIDTH_MULTIPLE:
        return f"width is not a multiple of {WIDTH_MULTIPLE}"
    if settings["batch_size"] % 2:
        return "batch_size is odd"
    is_ppo = preset.algorithm == "PPO"
    if is_ppo and settings["n_envs"] * settings["n_steps"] % settings["batch_size"]:
        return "batch_size does not divide n_envs * n_steps"
    return None


def is_minigrid(env_id: str) -> bool:
    return bool(re.search(r"(^|[:/])(MiniGrid|BabyAI)-", env_id))


def matches_filters(name: str, name_filters: Sequence[str]) -> bool:
    return all(text.lower() in name.lower() for text in name_filters)


def filter_presets(presets: Sequence[Preset], name_filters: Sequence[str]) -> list[Preset]:
    """Return the presets whose name contains every filter, or raise `InputError` if none does."""
    selected = [preset for preset in presets if matches_filters(preset.name, name_filters)]
    if not selected:
        names = ", ".join(preset.name for preset in presets)
        raise InputError(f"--case {' '.join(name_filters)} matches none of {names}")
    return selected


def select_presets(groups: Sequence[str], name_filters: Sequence[str]) -> list[Preset]:
    """Filter the bundled `groups`. The simulations group includes the tuned presets on request."""
    tokens = re.split(r"[^a-z0-9]+", " ".join(name_filters).lower())
    if "simulations" in groups and "tuned" in tokens:
        groups = [*groups, "tuned"]
    presets = [preset for group in groups for preset in load_group(group)]
    return filter_presets(presets, name_filters)


def load_group(group: str) -> list[Preset]:
    return load_presets(PRESET_DIRECTORY / f"{group}.json")


def load_presets(path: str | Path) -> list[Preset]:
    """Read a JSON file that holds one preset or a list of presets."""
    contents = parse_json(Path(path))
    entries = contents if isinstance(contents, list) else [contents]
    if not entries:
        raise InputError(f"{path} is an empty list; add a preset")
    presets = [
        parse_preset(entry, f"{path}, preset {number}") for number, entry in enumerate(entries, 1)
    ]
    names = [preset.name for preset in presets]
    for name in names:
        if names.count(name) > 1:
            raise InputError(f"{path} has two presets named {name}; give each its own profile")
    return presets


def make_env_preset(env_id: str, algorithm: str) -> Preset:
    """Return the preset of `env_id` in environments.json, or one with the default settings."""
    for preset in load_group("environments"):
        if (preset.env, preset.algorithm) == (env_id, algorithm):
            return preset
    entry = {"env": env_id, "algorithm": algorithm, "profile": "default"}
    if is_minigrid(env_id):
        entry |= {"profile": "partial", "encoder": PARTIAL_VIEW_ENCODER}
    return parse_preset(entry, "--env")


def load_default_settings(algorithm: str) -> Settings:
    path = PRESET_DIRECTORY / "defaults.json"
    contents = parse_json(path)
    defaults = contents.get(algorithm) if isinstance(contents, dict) else None
    if not isinstance(defaults, dict):
        raise InputError(f"{path} has no settings for {algorithm}; restore it")
    return parse_settings(defaults, list(SETTING_DOMAINS), str(path))


def parse_preset(entry: object, source: str) -> Preset:
    """Validate a JSON value, and fill in the defaults. `source` prefixes error messages."""
    if not isinstance(entry, dict):
        raise InputError(f"{source}: expected an object with env and algorithm, got {entry!r}")
    check_keys(entry, list(Preset.__dataclass_fields__), source)
    env_id = entry.get("env")
    if not isinstance(env_id, str) or not env_id:
        raise InputError(f"{source}: env={env_id!r} is invalid; expected a Gymnasium ID")
    algorithm = parse_value("algorithm", entry.get("algorithm"), ("PPO", "SAC"), source)

    encoders = ["identity", PARTIAL_VIEW_ENCODER]
    encoders += [encoder for encoder, env_ids in TASK_ENCODERS.items() if env_id in env_ids]
    is_partial = is_minigrid(env_id) and env_id not in MAZES
    encoder = entry.get("encoder", PARTIAL_VIEW_ENCODER if is_partial else "identity")
    overrides = entry.get("settings", {})
    if not isinstance(overrides, dict):
        raise InputError(f"{source}: settings={overrides!r} is invalid; expected an object")
    preset = Preset(
        env=env_id,
        algorithm=algorithm,
        profile=entry.get("profile", "custom"),
        settings=load_default_settings(algorithm),
        encoder=parse_value("encoder", encoder, tuple(encoders), source),
        shaping=parse_value("shaping", entry.get("shaping", False), (True, False), source),
        curriculum=parse_value("curriculum", entry.get("curriculum", False), (True, False), source),
    )
    if not (isinstance(preset.profile, str) and re.fullmatch(r"\w{1,80}", preset.profile)):
        raise InputError(
            f"{source}: profile={preset.profile!r} is invalid; use letters, digits and '_'"
        )
    if preset.shaping and not preset.is_fully_observed_maze:
        raise InputError(f"{source}: shaping requires a fully observed {' or '.join(MAZES)}")
    if preset.curriculum and not (preset.is_fully_observed_maze and env_id == FOUR_ROOMS):
        raise InputError(f"{source}: curriculum requires a fully observed {FOUR_ROOMS}")
    preset = update_settings(preset, overrides, source)
    if "profile" not in entry:
        suffix = compute_sha256(preset.settings, encoder, preset.shaping, preset.curriculum)[:6]
        preset = replace(preset, profile=f"custom_{suffix}")
    return preset


def update_settings(preset: Preset, overrides: Mapping[str, object], source: str) -> Preset:
    """Return `preset`, under the same name, with validated `overrides` in its settings."""
    supported_keys = [*preset.settings, *SB3_ONLY_SETTINGS[preset.algorithm]]
    if preset.algorithm == "SAC":
        supported_keys += EXTENDED_SAC_SETTINGS
    supported_keys = list(dict.fromkeys(supported_keys))
    settings = preset.settings | parse_settings(overrides, supported_keys, source)
    if preset.algorithm == "PPO":
        rollout_size = settings["n_envs"] * settings["n_steps"]
        if not 2 <= rollout_size <= MAX_ROLLOUT_SIZE:
            raise InputError(
                f"{source}: n_envs * n_steps={rollout_size} is invalid; "
                f"expected 2 to {MAX_ROLLOUT_SIZE:,}"
            )
        return replace(preset, settings=settings)

    steps = settings["steps"]
    if "steps" in overrides and "learning_starts" not in overrides:
        # Otherwise a small budget would be spent on the random actions before the first update.
        settings["learning_starts"] = min(settings["learning_starts"], steps // 10)
    if settings["learning_starts"] >= steps:
        raise InputError(
            f"{source}: learning_starts={settings['learning_starts']} leaves no update "
            f"within steps={steps}; lower it"
        )
    if settings["buffer_size"] < settings["n_envs"]:
        raise InputError(
            f"{source}: buffer_size={settings['buffer_size']} is less than n_envs; raise it"
        )
    preset = replace(preset, settings=settings)
    reason = find_unsupported_setting(preset)
    if reason and (settings.get("policy_delay", 1) > 1 or settings.get("center_values")):
        raise InputError(
            f"{source}: SB3's own loop is required because {reason}, and it supports only "
            "policy_delay=1 center_values=false; set those too"
        )
    return preset


def apply_overrides(preset: Preset, overrides: Mapping[str, object]) -> Preset:
    """Return `preset` with `overrides`. Its profile gets a hash suffix if any setting changes."""
    updated = update_settings(preset, overrides, "--set")
    if updated == preset:
        return preset
    return replace(updated, profile=f"{preset.profile}_{compute_sha256(updated.settings)[:6]}")


def parse_overrides(assignments: Sequence[str]) -> Record:
    """Convert KEY=VALUE strings to booleans, numbers or text."""
    overrides: Record = {}
    for assignment in assignments:
        key, separator, text = (part.strip() for part in assignment.partition("="))
        if not separator:
            raise InputError(f"--set {assignment}: expected KEY=VALUE, such as gamma=0.98")
        if key in overrides:
            raise InputError(f"--set has {key} twice; pass one value")
        try:
            overrides[key] = int(text) if text.isdecimal() else float(text)
        except ValueError:
            overrides[key] = {"true": True, "false": False}.get(text.lower(), text.lower())
    return overrides


def check_keys(entry: Mapping[str, object], supported_keys: Sequence[str], source: str) -> None:
    for key, value in entry.items():
        if key not in supported_keys:
            raise InputError(
                f"{source}: unknown key {key}={value!r}; supported: {', '.join(supported_keys)}"
            )


def parse_settings(
    values: Mapping[str, object], supported_keys: list[str], source: str
) -> Settings:
    check_keys(values, supported_keys, source)
    parsed = {key: parse_value(key, values[key], SETTING_DOMAINS[key], source) for key in values}
    return cast(Settings, parsed)


def parse_value(key: str, value: Any, domain: Range | tuple[object, ...], source: str) -> Any:
    """Return `value` if it is in `domain`, a numeric range or a tuple of choices."""
    if isinstance(domain, Range):
        in_range = type(value) in (int, float) and domain.minimum <= value <= domain.maximum
        if in_range and domain.value_type(value) == value:
            return domain.value_type(value)
        noun = "an integer" if domain.value_type is int else "a number"
        expected = f"{noun} from {domain.minimum:,.11g} to {domain.maximum:,.11g}"
    elif type(value) is type(domain[0]) and value in domain:
        return value
    elif isinstance(domain[0], bool):
        expected = "true or false, without quotes"
    else:
        expected = " or ".join(map(str, domain))
    raise InputError(f"{source}: {key}={value!r} is invalid; expected {expected}")


def scale_protocol(steps: int) -> Protocol:
    """Return the full protocol with `VALIDATION_COUNT` validations in a budget of `steps`."""
    interval = min(FULL_PROTOCOL.validate_every, math.ceil(steps / VALIDATION_COUNT))
    return replace(FULL_PROTOCOL, validate_every=interval)


def make_quick_preset(preset: Preset) -> Preset:
    settings = preset.settings.copy()
    settings["steps"] = min(settings["steps"], QUICK_STEPS)
    if "learning_starts" in settings:
        settings["learning_starts"] = min(settings["learning_starts"], QUICK_STEPS // 4)
    return replace(preset, settings=settings)
