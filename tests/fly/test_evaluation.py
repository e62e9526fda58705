"""Scores, the API that runs a policy, and the selection of weights."""

import json
from pathlib import Path

import numpy as np
import pytest

from common.errors import InputError
from common.fly import report, versions
from common.fly.connectome_parameters import ModelParameters
from common.fly.evaluation import (
    CheckpointSelector,
    evaluate_policy,
    format_summary,
    format_title,
    get_ranking_key,
    load_policy,
    score_episodes,
    summarize_episodes,
    summarize_outcomes,
)
from common.fly.rollout import Episode
from common.fly.splits import Split
from common.fly.versions import ExperimentContext
from common.storage import read_json
from common.weights import Weights
from tests.fly import rooms

FIXTURES = Path(__file__).parent / "fixtures" / "v1"
CORNER_PATH_M = np.hypot(7, 1) + np.hypot(1, 9)


@pytest.mark.parametrize(("success", "expected"), [(True, CORNER_PATH_M / 18), (False, 0)])
def test_spl_includes_remaining_distance(success, expected):
    mesh = rooms.build_corner()
    case = rooms.create_case(mesh, (1, 1, 0), 0, (9, 11, 0))
    path = np.array([[1, 1, 0, 0], [9, 1, 0, 0], [9, 9.5, 0, 0]], float)
    (record,) = score_episodes(mesh, case, [Episode(path, np.arange(3), success)])
    assert record["spl"] == pytest.approx(expected, abs=1e-3)


def test_spl_is_one_when_start_equals_goal():
    mesh = rooms.build_corner()
    split = Split("same", rooms.create_case(mesh, (1, 1, 0), 0, (1, 1, 0)))
    run = evaluate_policy(load_policy("v1", mesh), split, record="EPG", frame_episode_count=1)
    assert (run.record["summary"]["successes"], run.record["summary"]["spl"]) == (1, 1)
    assert run.episodes[0].rates.shape == (0, 46)
    assert [frame.ending for frame in run.episodes[0].frames] == ["success"]


def test_summary_caps_failures_and_matches_published_wilson_interval():
    # Newcombe (1998), Statistics in Medicine 17:857, has the example of 81 in 263.
    summary = summarize_outcomes([True] * 81 + [False] * 182, [10.0] * 81 + [45.0] * 182)
    assert summary["interval_95"] == pytest.approx([0.2553, 0.3662], abs=1e-4)
    assert summary["mean_success_s"] == 10
    assert summary["capped_mean_s"] == pytest.approx((810 + 182 * 120) / 263)


def test_ranking_prefers_successes_to_time():
    one_fast = summarize_outcomes([True, False], [1, 120])
    two_slow = summarize_outcomes([True, True], [119, 119])
    two_faster = summarize_outcomes([True, True], [100, 119])
    ranking = sorted([one_fast, two_slow, two_faster], key=get_ranking_key)
    assert ranking == [two_faster, two_slow, one_fast]


def test_changed_target_uses_next_goal(replica):
    run = evaluate_policy(load_policy("v7", replica), "development", count=6, changed_target=True)
    goals = [episode["goal"] for episode in run.record["episodes"]]
    original_goals = [episode["original_goal"] for episode in run.record["episodes"]]
    assert goals == original_goals[1:] + original_goals[:1]
    assert run.record["control"] == "changed-target"
    assert run.record["summary"]["successes"] > run.record["summary"]["original_successes"]


@pytest.mark.parametrize(
    ("version", "options"),
    [
        ("v4", {}),
        ("v5", {}),
        ("v6", {"readout": "anatomical"}),
        ("v7", {"control": "no-brain"}),
    ],
)
def test_other_policies_reach_goals(replica, version, options):
    record = evaluate_policy(
        load_policy(version, replica, **options), "development", count=6
    ).record
    assert record["summary"]["successes"] >= 5
    assert record["map_assisted"] == (version in ("v4", "v5"))
    assert (record["parameters"]["motor_adapter"] == 0) == ("readout" in options)


def test_record_rejects_too_many_traces(replica):
    with pytest.raises(InputError, match="select fewer cells"):
        evaluate_policy(load_policy("v1", replica), "rl-training", record="*")


def test_transfer_is_explicit_and_recorded(replica):
    mesh = rooms.build_corner()
    checkpoint = versions.find_weights(replica, "v7")
    with pytest.raises(InputError, match=r"trained on Dust2 replica.*--transfer"):
        load_policy("v7", mesh, checkpoint=checkpoint)
    record = load_policy("v7", mesh, checkpoint=str(checkpoint), transfer=True).policy.record
    assert record["transfer"] == {"map": replica.fingerprint}
    assert "transferred from Dust2 replica" in format_title(record)
    assert load_policy("v8", replica).policy.record["transfer"] is None


def test_missing_weights_error_repeats_parameter_flags():
    context = ExperimentContext.load(rooms.build_corner(), parameters=ModelParameters(gain=0.7))
    with pytest.raises(InputError, match=r"train_online_rl\.py --gain 0\.7$"):
        context.load_weights("v8")


def test_selection_keeps_better_weights_and_prefers_local_ones(replica, tmp_path, monkeypatch):
    monkeypatch.setattr(versions, "CHECKPOINTS", tmp_path)
    context = ExperimentContext.load(replica)
    bundled = context.load_weights("v7")
    untrained = Weights.load(FIXTURES / "sensory-adapter.pt", "sensory adapter")
    selector = CheckpointSelector(context, "v7", 2)
    selector.evaluate_checkpoint(untrained.path)
    selector.evaluate_checkpoint(bundled.path)
    assert selector.get_best_path() == bundled.path

    assert selector.update_selection(untrained) == []
    assert context.load_weights("v7").path == bundled.path
    (local_path,) = selector.update_selection(selector.select_weights())
    assert context.load_weights("v7").path == local_path
    assert local_path.parent == tmp_path


def test_v1_run_matches_current_result(replica):
    stored = read_json(FIXTURES / "run.json", "run")
    run = evaluate_policy(load_policy("v7", replica), "development", count=1, offset=1)
    assert format_title(stored) == format_title(run.record)
    assert format_summary(summarize_episodes(stored["episodes"])).startswith("1 of 1 goals")
    assert stored["weights"] == run.record["weights"]
    assert stored["split"] == run.record["split"]
    np.testing.assert_allclose(run.episodes[0].path, stored["episodes"][0]["path"], atol=0.1)


def test_find_evidence_prefers_local_v1_file(replica, tmp_path, monkeypatch):
    context = ExperimentContext.load(replica)
    monkeypatch.setattr(report, "ONLINE", tmp_path)
    assert report.find_evidence(context)[0].parent.name == "evidence"
    local_path = tmp_path / "evidence-mine.json"
    local_path.write_bytes((FIXTURES / "evidence.json").read_bytes())
    path, evidence = report.find_evidence(context)
    assert (path, evidence) == (local_path, json.loads(local_path.read_bytes()))
    assert [row["Goals"] for row in report.build_result_rows(evidence)] == ["2 of 2", "0 of 2"]
    other_gain = ExperimentContext.load(replica, parameters=ModelParameters(gain=0.7))
    assert report.find_evidence(other_gain) is None
