"""Preset files, --set and --case."""

import json
import math

import pytest

from common.errors import InputError
from common.simulation import presets
from common.simulation.presets import DOOR_KEY, PRESET_DIRECTORY, load_presets, select_presets
from tests.simulation.helpers import PRESETS


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"setings": {}}, "unknown key setings"),
        ({"settings": {"lr": 0.1}}, "unknown key lr=0.1; supported: .*learning_rate"),
        ({"settings": {"tau": 0.1}}, "unknown key tau"),
        ({"settings": {"gamma": 99}}, "gamma=99 is invalid; expected a number from 0 to 1"),
        ({"settings": {"gamma": math.nan}}, "gamma=nan"),
        ({"settings": {"steps": math.inf}}, "steps=inf"),
        ({"settings": {"learning_rate": 0}}, "learning_rate=0"),
        ({"settings": {"n_envs": "8"}}, "n_envs='8'"),
        ({"settings": {"n_envs": 1.5}}, "n_envs=1.5"),
        ({"settings": {"n_envs": True}}, "n_envs=True"),
        ({"settings": {"n_envs": 1, "n_steps": 1}}, "n_steps=1"),
        ({"settings": {"activation": "gelu"}}, "expected tanh or relu"),
        ({"settings": [1]}, "expected an object"),
        ({"shaping": "false"}, "without quotes"),
        ({"shaping": True, "env": "CartPole-v1"}, "shaping requires"),
        ({"curriculum": True}, "curriculum requires"),
        ({"profile": "../up"}, "profile='../up'"),
        ({"encoder": "fourrooms_geometry_v1"}, "encoder='fourrooms_geometry_v1'"),
        ({"algorithm": "DQN"}, "expected PPO or SAC"),
        ({"env": None}, "env=None"),
        ({"algorithm": "SAC", "settings": {"steps": 50, "learning_starts": 50}}, "no update"),
    ],
)
def test_load_presets_names_invalid_key_and_value(change, message, tmp_path):
    path = tmp_path / "mine.json"
    path.write_text(json.dumps([{"env": DOOR_KEY, "algorithm": "PPO", "profile": "mine"} | change]))
    with pytest.raises(InputError, match=f"mine.json, preset 1: .*{message}"):
        load_presets(path)


def test_load_presets_locates_syntax_error(tmp_path):
    path = tmp_path / "mine.json"
    path.write_text('{"env": "CartPole-v1",\n "algorithm": PPO}')
    with pytest.raises(InputError, match=r"mine\.json .*line 2"):
        load_presets(path)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_load_presets_reads_files_saved_on_windows(encoding, tmp_path):
    original = PRESET_DIRECTORY / "tuned.json"
    (tmp_path / "copy.json").write_text(original.read_text(), encoding, newline="\r\n")
    assert load_presets(tmp_path / "copy.json") == load_presets(original)


def test_parse_preset_without_profile_is_named_by_its_settings():
    entry = {"env": "CartPole-v1", "algorithm": "PPO"}
    names = [
        presets.parse_preset(entry | {"settings": {"gamma": gamma}}, "test").name
        for gamma in (1, 1.0, 0.9)
    ]
    assert names[0] == names[1] != names[2]


def test_select_presets_stays_in_its_group():
    for group, text in (("geometry", "tuned"), ("curriculum", "tuned"), ("simulations", "retuned")):
        with pytest.raises(InputError, match="matches none"):
            select_presets([group], [text])
    assert {preset.profile for preset in select_presets(["simulations"], ["DoorKey"])} == {
        "sparse",
        "potential",
    }
    for name_filters in (["Tuned", "DoorKey"], [f"{DOOR_KEY}_PPO_tuned"]):
        assert select_presets(["simulations"], name_filters) == [PRESETS[f"{DOOR_KEY}_PPO_tuned"]]


def test_apply_overrides_renames_only_changed_presets():
    preset = PRESETS["HalfCheetah-v5_SAC_official"]
    assert presets.apply_overrides(preset, presets.parse_overrides(["gamma=.99"])) == preset
    overrides = presets.parse_overrides(["steps=2e4", "rate_falls=True", "activation=tanh"])
    changed = presets.apply_overrides(preset, overrides)
    assert changed.name.startswith(f"{preset.name}_")
    assert changed.settings == preset.settings | {
        "steps": 20_000,
        "learning_starts": 2_000,
        "rate_falls": True,
        "activation": "tanh",
    }


def test_apply_overrides_rejects_compiled_only_settings_in_sb3_loop():
    preset = PRESETS["HalfCheetah-v5_SAC_tuned"]
    with pytest.raises(InputError, match=r"n_steps is set.*policy_delay=1"):
        presets.apply_overrides(preset, {"n_steps": 3})
    overrides = {"n_steps": 3, "policy_delay": 1, "center_values": False}
    assert presets.apply_overrides(preset, overrides).settings == preset.settings | overrides


@pytest.mark.parametrize(
    ("assignments", "message"), [(["gamma"], "KEY=VALUE"), (["gamma=1", "gamma=0.9"], "twice")]
)
def test_parse_overrides_rejects_malformed_input(assignments, message):
    with pytest.raises(InputError, match=message):
        presets.parse_overrides(assignments)
