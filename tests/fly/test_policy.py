"""Policies, their controls, and the closed loop."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from common.errors import InputError
from common.fly import networks
from common.fly.calibration import load_or_prepare_brain
from common.fly.observation import compute_features
from common.fly.policy import Controller, MotorReadout
from common.fly.rollout import (
    Rollout,
    compute_next_frame,
    get_displayed_cells,
    replay_episode,
    run_episodes,
)
from common.fly.splits import load_split
from common.fly.versions import ExperimentContext


@pytest.fixture(scope="module")
def context(replica):
    return ExperimentContext.load(replica)


@pytest.fixture(scope="module")
def cases(replica):
    return load_split(replica, "development").select_range(0, 6).cases


@pytest.mark.parametrize(("version", "width"), [("v2", 128), ("v7", 1024)])
def test_adapter_cue_matches_torch(context, cases, version, width):
    weights = context.load_weights(version)
    network = networks.build_sensory_adapter(width, view_only=version == "v2")
    network.load_state_dict(weights.to_state_dict())
    observation = context.world.observe(cases)
    cosines, sines = network(torch.from_numpy(compute_features(observation))).detach().numpy().T
    expected = np.arctan2(sines, cosines) + (observation.headings if version == "v2" else 0)
    np.testing.assert_allclose(context.build_policy(version).cue(observation), expected, atol=1e-4)


def test_motor_readout_stops_without_activity(context):
    motor = MotorReadout(load_or_prepare_brain(context.connectome).left_minus_right)
    activity = np.array([[0] * 24, [0.1] * 24], np.float32)
    silent_commands, active_commands = motor(activity, latents=np.ones((2, 2)))
    assert not silent_commands.any()
    assert active_commands.all()


@pytest.mark.parametrize("version", ["v1", "v7", "v8"])
def test_silenced_control_never_moves(context, cases, version):
    policy = context.build_policy(version, control="silenced")
    negative_thresholds = replace(policy.brain, thresholds=np.full(24, -0.1, np.float32))
    for brain in (policy.brain, negative_thresholds):
        for episode in run_episodes(context.world, replace(policy, brain=brain), cases, 2):
            np.testing.assert_allclose(episode.path, episode.path[[0] * 21], atol=1e-12)


def test_lesion_silences_only_selected_cells(context, cases):
    interfaces = context.connectome.interfaces
    body_id = context.connectome.body_ids[interfaces.epg[3]]
    policy = context.build_policy("v1", silence=["PFL3-left", str(body_id)])
    cells = np.r_[interfaces.pfl3, interfaces.epg]
    episodes = run_episodes(context.world, policy, cases, 5, recorded_cells=cells)
    is_active = np.concatenate([episode.rates for episode in episodes]).any(axis=0)
    lesioned = np.r_[interfaces.pfl3[interfaces.pfl3_side > 0], interfaces.epg[3]]
    assert not is_active[np.isin(cells, lesioned)].any()
    assert is_active[~np.isin(cells, lesioned)].all()
    with pytest.raises(InputError, match="Delta8"):
        context.build_policy("v1", silence=["Delta8"])


@pytest.mark.parametrize(("control", "ignores_depth"), [("open-depth", True), (None, False)])
def test_open_depth_control_hides_image(context, cases, control, ignores_depth):
    observation = context.world.observe(cases)
    policy = context.build_policy("v7", control=control)
    cues = Controller(policy, 6).act(observation).cues
    nearer_cues = Controller(policy, 6).act(observation._replace(depth=observation.depth / 2)).cues
    assert np.array_equal(cues, nearer_cues) == ignores_depth


@pytest.mark.parametrize(
    ("version", "options", "message"),
    [
        ("v9", {}, "unknown version"),
        ("v7", {"control": "blind"}, "unknown control"),
        ("v8", {"control": "shuffled"}, "trained again"),
        ("v5", {"readout": "anatomical"}, "trained again"),
        ("v1", {"readout": "adapter"}, "no motor adapter"),
        ("v1", {"control": "no-brain"}, "cannot retrain"),
        ("v7", {"control": "no-brain", "readout": "anatomical"}, "has no cells"),
    ],
)
def test_build_policy_rejects_invalid_options(context, version, options, message):
    with pytest.raises(InputError, match=message):
        context.build_policy(version, **options)


def test_frames_match_stepping_and_replay(context, cases):
    policy = context.build_policy("v7")
    case = cases.take(slice(1))
    rollout = Rollout(context.world, policy, case)
    expected = [compute_next_frame(rollout)]
    while not expected[-1].ending:
        expected.append(compute_next_frame(rollout))
    (episode,) = run_episodes(context.world, policy, case, frame_episode_count=1)

    terminal = expected[-1]
    assert (terminal.ending, terminal.turn, terminal.speed) == ("success", 0, 0)
    assert terminal.time_s == episode.duration_s
    np.testing.assert_array_equal(terminal.rates, expected[-2].rates)
    np.testing.assert_array_equal([frame.pose for frame in expected], episode.path)
    for frames in (episode.frames, list(replay_episode(context.world, policy, case, episode))):
        np.testing.assert_equal(frames, expected)


def test_frames_and_rates_follow_their_case_in_a_shrinking_batch(context, cases):
    cells = get_displayed_cells(context.connectome.interfaces)
    policy = context.build_policy("v7")
    episodes = run_episodes(context.world, policy, cases, 120, 5, cells)
    assert len({episode.duration_s for episode in episodes}) > 3
    assert episodes[5].frames is None
    for index, episode in enumerate(episodes[:5]):
        np.testing.assert_array_equal([frame.pose for frame in episode.frames], episode.path)
        np.testing.assert_array_equal([f.rates for f in episode.frames[:-1]], episode.rates)
        replay = list(replay_episode(context.world, policy, cases.take([index]), episode))
        np.testing.assert_allclose([f.rates for f in replay[:-1]], episode.rates, atol=1e-3)


def test_parameter_counts_match_specification(context):
    modules = {
        1_793_538: networks.build_sensory_adapter(1024),
        503_554: networks.build_sensory_adapter(512),
        5_890: networks.build_motor_network(),
    }
    for expected, module in modules.items():
        assert sum(parameter.numel() for parameter in module.parameters()) == expected
    for version in ("v6", "v7"):
        counts = context.build_policy(version).record["parameters"]
        assert counts["total"] - context.connectome.edge_count + 25_582_938 == 27_382_366
