"""Portable actors, and play_simulation.py."""

import gc
import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

from common.errors import InputError
from common.inference import MLP
from common.paths import ROOT
from common.simulation.actor import Actor, load_actor
from common.simulation.animation import EpisodeRecorder
from common.simulation.presets import HALF_CHEETAH
from common.simulation.results import BUNDLED_STORE, load_policy_factory
from tests.simulation.helpers import call_script

DOOR_KEY_RUN = BUNDLED_STORE.load_result("MiniGrid-DoorKey-6x6-v0_PPO_potential_0")
SAC_RUN = BUNDLED_STORE.load_result("HalfCheetah-v5_SAC_official_0")


@pytest.fixture
def local_run(local_store):
    """A copy of a bundled run in the local store."""
    for path in DOOR_KEY_RUN.paths:
        is_record = path == DOOR_KEY_RUN.record_path
        directory = local_store.record_directory if is_record else local_store.actor_directory
        directory.mkdir(exist_ok=True)
        shutil.copy(path, directory)
    return local_store.load_result(DOOR_KEY_RUN.name)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"schema_version": 2}, "schema_version=2"),
        ({"algorithm": "DQN"}, "algorithm='DQN'"),
        ({"weights_sha256": "0"}, "hash"),
        ({"dimensions": [127, 256, 256, 6]}, "dimensions"),
        ({"encoder": "fourrooms_geometry_v1"}, "not an actor"),
    ],
)
def test_load_actor_rejects_invalid_metadata(local_run, change, message):
    path = local_run.actor_path.with_suffix(".json")
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(InputError, match=message):
        load_actor(path)


def test_load_actor_rejects_nan_weights(tmp_path):
    actor = load_actor(SAC_RUN.actor_path)
    actor.network.layers[1][0][3, 3] = np.nan
    actor.save(tmp_path / "actor.npz")
    with pytest.raises(InputError, match="not finite"):
        load_actor(tmp_path / "actor.npz")


def test_load_actor_imports_only_numpy():
    program = (
        "import sys; sys.modules['gymnasium'] = None  # as if it were not installed\n"
        "preloaded = set(sys.modules)\n"
        "from decision_lab import load_actor, simulation_deployment\n"
        "simulation_deployment.load_actor(sys.argv[1])\n"
        "print(load_actor(sys.argv[1]).predict([0.0] * 17).shape)\n"
        "packages = {name.split('.')[0] for name in set(sys.modules) - preloaded}\n"
        "print(*sorted(packages - sys.stdlib_module_names))"
    )
    argv = [sys.executable, "-c", program, SAC_RUN.actor_path]
    stdout = subprocess.check_output(argv, cwd=ROOT, text=True)
    assert stdout.splitlines() == ["(6,)", "decision_lab numpy"]


def test_predict_takes_first_of_equal_probabilities():
    metadata = {"observation_dimension": 1, "encoder": "identity", "action_type": "discrete"}
    layer = np.zeros((2, 1), np.float32), np.array([0, 1e-9], np.float32)
    assert Actor(metadata, MLP([layer], "tanh")).predict(np.zeros(1)) == 0


def test_actor_hashes_ignore_line_endings_and_byte_order_mark(local_run):
    path = local_run.actor_path.with_suffix(".json")
    path.write_text(path.read_text(), "utf-8-sig", newline="\r\n")
    policy = load_policy_factory(local_run)(None, 0)
    prefix = local_run.record["prefix"]
    assert policy(prefix["observations"]).tolist() == prefix["actions"]


@pytest.mark.parametrize(("change", "expected_store"), [(0, "local"), (-0.5, "bundled")])
def test_play_selects_local_actor_unless_validation_is_worse(local_run, change, expected_store):
    for score in local_run.record["validation"]:
        score["mean_return"] += change
    local_run.store.save_result(local_run.record)
    expected_run = local_run if expected_store == "local" else DOOR_KEY_RUN
    stdout = call_script("play_simulation", "--actor", local_run.name)
    assert f"weights: {expected_run.actor_path} ({expected_store}; validation" in stdout


@pytest.mark.parametrize("flag", ["--json", "--gif"])
def test_play_requires_overwrite(flag, tmp_path):
    path = tmp_path / "output"
    path.write_text("original")
    with pytest.raises(InputError, match="--overwrite"):
        call_script("play_simulation", flag, path)
    assert path.read_text() == "original"
    call_script("play_simulation", flag, path, "--overwrite")
    assert path.read_bytes().startswith(b"{" if flag == "--json" else b"GIF")


def test_play_never_overwrites_its_actor(local_run):
    path = local_run.actor_path
    arguments = "--actor", path, "--json", path.with_suffix(".json"), "--overwrite"
    with pytest.raises(InputError, match="is the actor"):
        call_script("play_simulation", *arguments)


def test_mujoco_gif_plays_in_real_time_or_names_packages(run_script, opengl, tmp_path):
    arguments = ["--actor", SAC_RUN.name, "--gif", tmp_path / "run.gif"]
    assert "libegl1" in run_script("play_simulation", *arguments, status=2, MUJOCO_GL="none").stderr
    assert not list(tmp_path.iterdir())
    run_script("play_simulation", *arguments)
    with Image.open(tmp_path / "run.gif") as gif:
        assert (gif.n_frames, gif.info["duration"]) == (251, 200)


def test_mujoco_rendering_survives_collection_of_earlier_recorder(opengl):
    for env_id in ("Hopper-v5", "Walker2d-v5", "InvertedPendulum-v5"):  # the last has no camera
        recorder = EpisodeRecorder(env_id)  # this releases the previous one
        gc.collect()
        image = recorder.env.render()
        recorder.close()
        assert image.std() > 5


@pytest.mark.parametrize("env_id", [HALF_CHEETAH, "Hopper-v5"])
def test_mujoco_camera_and_floor_follow_body(opengl, env_id):
    recorder = EpisodeRecorder(env_id)
    env = recorder.env.unwrapped
    near = env.render().astype(float)
    env.set_state(env.data.qpos + 500 * np.eye(env.model.nq)[0], env.data.qvel)
    env.render()  # an infinite floor is centered on the previous frame's camera
    far = env.render().astype(float)
    recorder.close()
    near_pixels, far_pixels = ((image[..., 0] > image[..., 2] + 40).sum() for image in (near, far))
    assert near_pixels > 200
    assert far_pixels == pytest.approx(near_pixels, rel=0.1)
    assert far[-60:].std() == pytest.approx(near[-60:].std(), rel=0.2)
