"""Training throughput against Stable-Baselines3 and SBX, with equal presets, on one thread."""

import os
from collections.abc import Callable, Sequence
from functools import partial
from importlib.metadata import version
from importlib.util import find_spec
from typing import Any

from stable_baselines3.common.logger import Logger
from threadpoolctl import threadpool_limits

from ..dependencies import format_install_command
from ..simd import HAS_BFLOAT16
from ..storage import Record
from ..timing import time_interleaved
from .presets import (
    PUBLISHED_GROUPS,
    Preset,
    remove_extended_settings,
    select_presets,
    update_settings,
)
from .sb3_models import build_sb3_model, get_sb3_arguments, make_sb3_env
from .training import Trainer

SAC_STEPS = 400  # interactions in one timing; for PPO, a timing is one rollout with its update
PEER_LABELS = {"stock": "SB3", "sbx": "SBX"}


def build_sbx_model(preset: Preset) -> Any:
    """SBX is SB3 on JAX, and takes the same arguments apart from the activation."""
    # XLA reads these when it starts. NPROC sizes its thread pools.
    os.environ["XLA_FLAGS"] = "--xla_cpu_multi_thread_eigen=false intra_op_parallelism_threads=1"
    os.environ |= {"JAX_PLATFORMS": "cpu", "NPROC": "1"}
    import flax.linen
    import sbx

    arguments = get_sb3_arguments(preset)
    arguments["policy_kwargs"]["activation_fn"] = getattr(flax.linen, preset.settings["activation"])
    model = getattr(sbx, preset.algorithm)(
        "MlpPolicy", make_sb3_env(preset, 0), seed=0, **arguments
    )
    model.set_logger(Logger(None, []))
    return model


def time_preset(preset: Preset, rounds: int, with_sbx: bool) -> Record:
    if preset.algorithm == "SAC":
        steps = SAC_STEPS
        preset = remove_extended_settings(preset)  # the peers do not have them
        # The random warm-up ends within the round that `time_interleaved` does not count.
        preset = update_settings(preset, {"learning_starts": steps // 2}, preset.name)
    else:
        steps = preset.settings["n_envs"] * preset.settings["n_steps"]

    def make_task(bfloat16: bool) -> Callable[[], object]:
        trainer = Trainer(preset, 0, bfloat16)
        return lambda: trainer.train_until(trainer.step + steps)

    peers = {"stock": build_sb3_model(preset, 0)}
    if with_sbx:
        peers["sbx"] = build_sbx_model(preset)
    tasks: dict[str, Callable[[], object]] = {
        name: partial(model.learn, steps, reset_num_timesteps=False)
        for name, model in peers.items()
    }
    tasks["float32"] = make_task(bfloat16=False)
    if HAS_BFLOAT16:
        tasks["bfloat16"] = make_task(bfloat16=True)
    rates = {name: steps / seconds for name, seconds in time_interleaved(tasks, rounds).items()}
    best_peer_rate = max(rates[name] for name in peers)
    ratios = {name: rate / best_peer_rate for name, rate in rates.items() if name not in peers}
    return {"preset": preset.name, "steps_per_s": rates, "ratios": ratios}


def benchmark_training(name_filters: Sequence[str], rounds: int) -> Record:
    """Time the presets that match `name_filters`. SBX is included if it is installed."""
    presets = select_presets(PUBLISHED_GROUPS, name_filters)
    with_sbx = find_spec("sbx") is not None
    peer_packages = ["stable-baselines3", "sbx-rl", "jax"] if with_sbx else ["stable-baselines3"]
    with threadpool_limits(1):
        rows = [time_preset(preset, rounds, with_sbx) for preset in presets]
    return {
        "rounds": rounds,
        "rows": rows,
        "peers": {name: version(name) for name in peer_packages},
    }


def format_summary(result: Record) -> str:
    lines = ["interactions per second on one thread (speed-up over the faster peer)"]
    for row in result["rows"]:
        columns = [
            f"{PEER_LABELS[name]} {rate:,.0f}"
            if name in PEER_LABELS
            else f"{name} {rate:,.0f} ({row['ratios'][name]:.2f}x)"
            for name, rate in row["steps_per_s"].items()
        ]
        lines.append(f"{row['preset']}: {', '.join(columns)}")
    if "sbx-rl" not in result["peers"]:
        lines.append(f"SBX was not timed; to include it, run: {format_install_command('sbx')}")
    return "\n".join(lines)
