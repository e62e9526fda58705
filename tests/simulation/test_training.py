"""Training runs through the scripts, their stored results, and the checks of those results."""

import csv
import json
import shutil
from copy import deepcopy
from dataclasses import replace
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from PIL import Image

from common.errors import InputError
from common.simulation import presets
from common.simulation.actor import load_actor
from common.simulation.results import (
    BUNDLED_STORE,
    LOCAL_STORE,
    QUICK_STORE,
    compute_actor_hashes,
    load_finished_result,
    make_store,
)
from common.simulation.training import Trainer, TrainingRun
from scripts.audit_simulations import audit_actor
from scripts.validate_simulations import validate_result
from tests.simulation.helpers import call_script

DOOR_KEY_RUN = "MiniGrid-DoorKey-6x6-v0_PPO_potential_0"
SAC_RUN = "HalfCheetah-v5_SAC_official_0"
V1_DIRECTORY = Path(__file__).parent / "fixtures" / "v1"


class TargetEnv(gym.Env):
    """One step, rewarded for an action near a target in asymmetric bounds. It cannot render."""

    observation_space = gym.spaces.Box(-1, 1, (1,), np.float64)
    action_space = gym.spaces.Box(10, 14, (1,), np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.offset = self.np_random.uniform(-1, 1, 1)
        return self.offset, {}

    def step(self, action):
        return self.offset, -10 * abs(action[0] - 12 - self.offset[0]), True, False, {}


gym.register("tests/Target-v0", TargetEnv)


def read_log(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def copy_result(result, directory):
    store = replace(make_store("local", directory), output_directory=result.store.output_directory)
    copy = replace(result, store=store, record=deepcopy(result.record))
    for source, target in zip(result.paths, copy.paths, strict=True):
        target.parent.mkdir(exist_ok=True)
        shutil.copy(source, target)
    return copy


def make_run(record, store):
    preset = presets.Preset(**record["preset"])
    protocol = presets.Protocol(**record["protocol"])
    return TrainingRun(preset, record["seed"], protocol, store, record["bfloat16"])


@pytest.fixture(scope="module")
def quick_runs(run_script):
    call_script("simulations", "--quick", "--seed", 0, "--case", "DoorKey", "potential")
    # This OpenGL back end is not installed. Training and evaluation must not load it.
    run_script("simulations", "--quick", "--seed", 0, "--case", "SAC", MUJOCO_GL="osmesa")
    return {name: QUICK_STORE.load_result(name) for name in (DOOR_KEY_RUN, SAC_RUN)}


def test_quick_run_is_stored_separately(quick_runs, workspace):
    assert not LOCAL_STORE.get_record_path(DOOR_KEY_RUN).exists()
    assert [row["step"] for row in quick_runs[SAC_RUN].record["validation"]] == [2_048, 4_096]
    assert not list(workspace.glob("MUJOCO_LOG*"))
    with pytest.raises(InputError, match="not allowed"):
        call_script("simulations", "--quick", "--publish")


@pytest.mark.parametrize("name", [DOOR_KEY_RUN, SAC_RUN])
def test_new_run_passes_audit_and_validation(quick_runs, name):
    assert audit_actor(quick_runs[name])["against"] == "the selected checkpoint"
    verdict = validate_result(quick_runs[name])
    assert verdict["replayed_return"] == verdict["recorded_return"]


def change_weights(result):
    actor = load_actor(result.actor_path)
    weight, bias = actor.network.layers[-1]
    actor.network.layers[-1] = -weight, np.roll(bias, 1)
    actor.save(result.actor_path)


def change_weights_and_hashes(result):
    change_weights(result)
    result.record["actor_sha256"] = compute_actor_hashes(result.actor_path)


def change_return(result):
    result.record["test"]["returns"][0] += 0.5


def change_lengths(result):
    result.record["test"]["lengths"][0] += 1
    result.record["test"]["lengths"][1] -= 1


def change_selection(result):
    result.record["selected_step"] = 2_048 + 4_096 - result.record["selected_step"]


@pytest.mark.parametrize("check", [audit_actor, validate_result])
@pytest.mark.parametrize(
    "tamper",
    [change_weights, change_weights_and_hashes, change_return, change_lengths, change_selection],
)
@pytest.mark.parametrize("name", [DOOR_KEY_RUN, SAC_RUN])
def test_checks_reject_tampered_result(quick_runs, name, tamper, check, tmp_path):
    result = copy_result(quick_runs[name], tmp_path)
    tamper(result)
    with pytest.raises(InputError):
        check(result)


@pytest.mark.parametrize("script", ["audit_simulations", "validate_simulations"])
def test_check_scripts_fail_on_corrupt_actor(local_store, script, tmp_path):
    result = copy_result(BUNDLED_STORE.load_result(DOOR_KEY_RUN), tmp_path)
    result.actor_path.write_bytes(result.actor_path.read_bytes()[:-1])
    with pytest.raises(InputError, match=r"1 of 1 results fail.*hash"):
        call_script(script, "--case", DOOR_KEY_RUN)


def test_bundled_actors_pass_audit():
    results = [result for result in BUNDLED_STORE.load_all() if result.has_actor]
    first_seeds = [result for result in results if result.record["seed"] == 0]
    assert len(first_seeds) >= 11
    for result in first_seeds:
        assert audit_actor(result)["steps"] > 0


def test_interrupted_run_resumes_to_same_actor_and_log(quick_runs, tmp_path, monkeypatch):
    record = quick_runs[DOOR_KEY_RUN].record
    run = make_run(record, make_store("quick", tmp_path))
    train_until = Trainer.train_until
    start_steps = []

    def interrupt_second_call(trainer, step):
        start_steps.append(trainer.step)
        losses = train_until(trainer, step)
        if len(start_steps) == 2:
            raise KeyboardInterrupt
        return losses

    monkeypatch.setattr(Trainer, "train_until", interrupt_second_call)
    with pytest.raises(KeyboardInterrupt):
        run.run_protocol()
    assert [row["step"] for row in read_log(run.log_path)] == ["2048"]
    with run.log_path.open("a") as file:
        file.write("3000,1,0,0,0,0,0,\n40")  # rows written after the state was saved
    resumed = run.run_protocol().record
    assert start_steps == [0, 2_048, 2_048]
    assert all(resumed[key] == record[key] for key in ("validation", "test", "actor_sha256"))
    assert read_log(run.log_path) == read_log(replace(run, store=QUICK_STORE).log_path)

    assert load_finished_result(run.store, run.run_settings, overwrite=False).record == resumed
    other_settings = replace(run, protocol=presets.FULL_PROTOCOL).run_settings
    with pytest.raises(InputError, match="validate_every=2048 differs from requested 65536"):
        load_finished_result(run.store, other_settings, overwrite=False)
    assert load_finished_result(run.store, other_settings, overwrite=True) is None


def test_env_flag_runs_whole_protocol_on_custom_env(local_store, tmp_path):
    arguments = "--env", "tests/Target-v0", "--algorithm", "sac", "--seed", 0, "--set"
    settings = "steps=1001", "train_freq=1", "width=64", "batch_size=32", "learning_rate=3e-3"
    assert "the compiled loop" in call_script("simulations", *arguments, *settings)
    (result,) = local_store.load_all()
    # Always choosing the middle of the bounds returns -5.
    assert result.record["summary"]["mean_return"] > -1.5
    assert len(result.record["test"]["returns"]) == 100
    assert audit_actor(result)["against"] == "the selected checkpoint"
    validate_result(result)

    log = read_log(tmp_path / "logs" / f"{result.name}.csv")
    assert sum(int(row["episodes"]) for row in log) == 1_001
    assert not log[0]["critic_loss"]
    assert float(log[-1]["critic_loss"]) > 0
    logged_scores = [float(row["validation_return"]) for row in log if row["validation_return"]]
    assert logged_scores == pytest.approx([x["mean_return"] for x in result.record["validation"]])
    assert len(logged_scores) == 16

    assert "steps=1001" in call_script("report", "--case", "Target")
    assert "no rgb_array" in call_script("create_simulation_dashboard", "--case", "Target")
    assert "already trained" in call_script("simulations", *arguments, *settings)


@pytest.mark.parametrize(
    ("env_id", "settings", "backend"),
    [
        ("CartPole-v1", {"width": 20, "n_steps": 8, "batch_size": 64, "steps": 100}, "sb3"),
        ("MiniGrid-DoorKey-8x8-v0", {"width": 64, "n_steps": 32, "steps": 200}, "compiled"),
        ("Hopper-v5", {"width": 64, "n_steps": 32, "steps": 300}, "compiled"),
    ],
)
def test_preset_flag_exports_replayable_actor(local_store, env_id, settings, backend, tmp_path):
    path = tmp_path / "preset.json"
    path.write_text(json.dumps({"env": env_id, "algorithm": "PPO", "settings": settings}))
    call_script("simulations", "--preset", path, "--seed", 0, "--quick")
    (result,) = QUICK_STORE.load_all()
    assert result.record["backend"] == backend
    assert audit_actor(result)["largest_action_gap"] < 1e-6
    outputs = ["--json", tmp_path / "episodes.json"]
    if env_id == "CartPole-v1":
        outputs += ["--gif", tmp_path / "episode.gif"]
    call_script("play_simulation", "--actor", result.actor_path, *outputs)
    episodes = json.loads((tmp_path / "episodes.json").read_text())
    assert episodes["returns"] == result.record["test"]["returns"][:1]
    if env_id == "CartPole-v1":
        with Image.open(tmp_path / "episode.gif") as gif:
            assert (gif.width, gif.info["duration"]) == (360, 100)  # every fifth step of 20 ms


def test_v1_results_pass_both_checks():
    store = make_store("local", V1_DIRECTORY)
    tabular_result, ppo_result = store.load_all()
    assert validate_result(tabular_result)["episodes"] == 3
    assert validate_result(ppo_result)["episodes"] == 3
    assert audit_actor(ppo_result)["against"] == "the selected checkpoint"
    run_settings = make_run(ppo_result.record, store).run_settings
    assert load_finished_result(store, run_settings, overwrite=False) == ppo_result


def test_v1_training_state_resumes(tmp_path):
    shutil.copytree(V1_DIRECTORY / "checkpoints", tmp_path / "checkpoints")
    record = make_store("local", V1_DIRECTORY).load_all()[1].record
    run = make_run(record, make_store("local", tmp_path))
    resumed = run.run_protocol().record
    assert resumed["validation"][0] == record["validation"][0]
    assert [row["step"] for row in read_log(run.log_path)] == ["2560", "3072", "3584", "4096"]
