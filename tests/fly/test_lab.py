"""Live walks, without a server."""

import json
import math
from io import BytesIO
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from common.errors import InputError
from common.fly import lab as lab_module
from common.fly.calibration import load_or_prepare_brain
from common.fly.lab import LiveWalk
from common.fly.rollout import get_displayed_cells
from common.fly.viewer import build_scene, decode_frame, encode_frame, encode_soma_levels
from tests.fly.lab_fixtures import create_lab

pytest_plugins = ["tests.fly.lab_fixtures"]

V1_RECORDING = Path(__file__).parent / "fixtures" / "v1" / "lab-recording.json"
T_SPAWN = [-12.5, -45, 3]
SUICIDE = [-9.5, -30, 1.5]
B_SITE = [-44, 36, 0]
BEHIND_WALL = [20, -22, 0]  # V4 reaches it, and V1 does not


@pytest.fixture(scope="module")
def lab(default_context):
    return create_lab(default_context)


def advance_walk(walk, frame_count=math.inf):
    """Step until `walk` has `frame_count` frames or ends, and return each track's frames."""
    while walk.frame_count < frame_count and not walk.has_ended:
        walk.step()
    return [track["frames"] for track in walk.build_recording()["lanes"]]


@pytest.mark.parametrize("frame_index", [0, 3, 40])
def test_rewind_equals_change_without_lookahead(lab, frame_index):
    results = []
    for lookahead in (0, 15):
        walk = LiveWalk(lab, ["v4"], T_SPAWN, 1.0, B_SITE, ("PFL2",))
        advance_walk(walk, frame_index + lookahead)
        walk.set_goal(BEHIND_WALL, frame_index if lookahead else None)
        advance_walk(walk, frame_index + 10 + lookahead)
        walk.set_lesions(("PFL3-left",), frame_index + 10 if lookahead else None)
        results.append(advance_walk(walk, frame_index + 20)[0])
    expected, actual = results
    for key in ("time", "goal", "silenced"):
        assert [frame[key] for frame in actual] == [frame[key] for frame in expected]
    for key, tolerance in (("pose", 1e-4), ("rates", 1e-3)):
        values = [[frame[key] for frame in frames] for frames in results]
        np.testing.assert_allclose(*values, atol=tolerance)
    assert actual[frame_index]["goal"] == BEHIND_WALL


def test_set_goal_resumes_finished_track_and_restarts_time_limit(lab, monkeypatch):
    monkeypatch.setattr(lab_module, "TIME_LIMIT_S", 25)
    walk = LiveWalk(lab, ["v4", "v1"], T_SPAWN, 0.0, BEHIND_WALL)
    arrived_frames, _ = advance_walk(walk, 240)
    assert arrived_frames[-1]["ending"] == "success"
    assert len(arrived_frames) < 230

    walk.set_goal(B_SITE, 230)
    resumed_frames, blocked_frames = advance_walk(walk)
    assert resumed_frames[230]["pose"] == arrived_frames[-1]["pose"]
    assert (resumed_frames[230]["goal"], resumed_frames[230]["ending"]) == (B_SITE, None)
    assert [frame["time"] for frame in resumed_frames[:235]] == (np.arange(235) / 10).tolist()
    assert (blocked_frames[-1]["ending"], blocked_frames[-1]["time"]) == ("timeout", 23 + 25)


def test_set_lesions_silences_and_restores_cells(lab):
    walk = LiveWalk(lab, ["v4"], T_SPAWN, 0.0, B_SITE)
    for selectors, frame_count in (((), 4), (("EPG",), 9), ((), 13)):
        walk.set_lesions(selectors)
        [frames] = advance_walk(walk, frame_count)
    assert [max(frames[index]["rates"][:46]) > 0.01 for index in (3, 8, 12)] == [True, False, True]
    assert [frames[index]["silenced"] for index in (3, 8, 12)] == [[], ["EPG"], []]


def test_invalid_change_discards_no_frames(lab):
    walk = LiveWalk(lab, ["v4"], T_SPAWN, 0.0, B_SITE)
    advance_walk(walk, 5)
    for setter, value, frame_index, message in (
        (walk.set_goal, [500, 500, 0], 2, "off the mesh"),
        (walk.set_lesions, ("Kenyon",), 2, "Kenyon"),
        (walk.set_goal, SUICIDE, 5, "frame 5 is not between 0 and 4"),
    ):
        with pytest.raises(InputError, match=message):
            setter(value, frame_index)
    assert len(advance_walk(walk, 0)[0]) == 5


def test_v1_recording_decodes_without_loss():
    frames = json.loads(V1_RECORDING.read_text())["lanes"][0]["frames"]
    assert [encode_frame(decode_frame(frame)) for frame in frames] == frames


def test_render_gif_names_lesion_only_while_it_applies(lab):
    def render_images(*lesions):
        track = json.loads(V1_RECORDING.read_text())["lanes"][0]
        for frame, silenced in zip(track["frames"], lesions, strict=True):
            frame["silenced"] = silenced
        with Image.open(BytesIO(lab.render_gif(track))) as gif:
            return np.array([(gif.seek(index), gif.convert("L"))[1] for index in range(3)], int)

    differences = np.abs(render_images([], ["EPG"], []) - render_images([], [], []))
    assert ((differences > 64).sum(axis=(1, 2)) > 50).tolist() == [False, True, False]


def test_scene_has_176_cells_and_their_240_strongest_edges(default_context):
    connectome = default_context.connectome
    prepared = load_or_prepare_brain(connectome, "cpu")
    brain = build_scene(default_context.world.mesh, prepared)["brain"]
    assert (len(brain["displayedCells"]), len(brain["displayedEdges"])) == (176, 240)
    assert all(cell["name"].startswith(cell["group"]) for cell in brain["displayedCells"])
    cells = get_displayed_cells(connectome.interfaces)
    expected_counts = connectome.synapse_counts.toarray()[np.ix_(cells, cells)]
    presynaptic, postsynaptic, counts = np.array(brain["displayedEdges"]).T
    assert (expected_counts[postsynaptic, presynaptic] == counts).all()
    expected_counts[postsynaptic, presynaptic] = 0
    assert expected_counts.max() <= counts.min()


def test_soma_levels_are_logarithmic_in_rate():
    rates = np.array([0, 1e-5, 1e-4, 1e-2, 1, 7], np.float32)
    assert list(encode_soma_levels(rates)) == [0, 0, 51, 153, 255, 255]
