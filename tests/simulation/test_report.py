"""report.py and the dashboard."""

import csv
import os
import re
import shutil
from copy import deepcopy

import numpy as np
import pytest
from playwright.sync_api import sync_playwright
from scipy import stats

from common.errors import InputError
from common.simulation import animation
from common.simulation.evaluation import format_return
from common.simulation.presets import DOOR_KEY, FOUR_ROOMS
from common.simulation.results import BUNDLED_STORE, load_results
from scripts.report import compute_paired_difference
from tests.simulation.helpers import call_script

requires_chromium = pytest.mark.skipif(
    not (shutil.which("chromium") or os.environ.get("CI")), reason="Chromium is not installed"
)


def read_rows_by_method(path):
    with path.open(newline="") as file:
        return {row["method"]: row for row in csv.DictReader(file)}


@pytest.mark.parametrize(
    ("name", "section"),
    [(f"{DOOR_KEY}_PPO_sparse", "settings"), ("Taxi-v4_Q-learning", "schedule")],
)
def test_report_separates_runs_with_other_settings(local_store, name, section, tmp_path):
    record = deepcopy(BUNDLED_STORE.load_result(f"{name}_0").record)
    local_store.save_result(record | {"seed": 7})
    record.get("preset", record)[section]["gamma"] = 0.5
    record["summary"]["mean_return"] = -5
    local_store.save_result(record)

    call_script("report", "--case", name)
    rows = read_rows_by_method(tmp_path / "simulation_comparison.csv")
    unchanged = rows.pop(record["method"])
    (changed,) = rows.values()
    assert unchanged["fits"] == "4"  # three bundled seeds and the local seed 7
    assert float(unchanged["mean_return"]) > 0.9
    assert changed["fits"] == "1"
    assert changed["changed_settings"] == "gamma=0.5"
    assert changed["published_return"] == ""


def test_local_result_replaces_bundled_result_with_equal_settings(local_store):
    name = f"{DOOR_KEY}_PPO_sparse_0"
    local_store.save_result(BUNDLED_STORE.load_result(name).record)
    assert [result.store.name for result in load_results("all", [name])] == ["local"]
    assert [result.store.name for result in load_results("bundled", [name])] == ["bundled"]


def test_paired_difference_of_single_runs_matches_paired_t_test():
    first, second = np.random.default_rng(0).normal(size=(2, 1, 30))
    difference, half_width = compute_paired_difference(first, second)
    expected = stats.ttest_rel(first[0], second[0]).confidence_interval()
    assert (difference - half_width, difference + half_width) == pytest.approx(expected)


def test_paired_difference_without_episode_noise_matches_welch_test():
    first = np.array([1.0, 4.0, 2.0])
    second = np.array([0.5, 0.7, 0.1, 0.4])
    difficulty = np.arange(10)  # shared by both methods, so pairing removes it
    difference, half_width = compute_paired_difference(
        first[:, None] + difficulty, second[:, None] + difficulty
    )
    expected = stats.ttest_ind(first, second, equal_var=False).confidence_interval()
    assert (difference - half_width, difference + half_width) == pytest.approx(expected)


def test_report_compares_two_methods(local_store, tmp_path):
    arguments = "report", "--shipped", "--case", "FourRooms", "--compare"
    stdout = call_script(*arguments, "BFS", "PPO_sparse")
    gap = read_rows_by_method(tmp_path / "simulation_comparison.csv")["PPO_sparse"]["planning_gap"]
    assert f"BFS minus PPO_sparse is {float(gap):.3f} (95 % interval" in stdout
    with pytest.raises(InputError, match=r"the methods are .*PPO_tuned"):
        call_script(*arguments, "BFS", "sparse")


def test_docs_tables_match_bundled_records():
    assert "agrees" in call_script("report", "--docs", "check")


def test_format_return_has_no_exponent():
    values = 10_276.4, -281.95, 1e-7, -1e-7
    assert list(map(format_return, values)) == ["10,276", "-281.9", "0.000", "0.000"]


@requires_chromium
def test_dashboard_command_renders_gifs_and_gallery(local_store, tmp_path, monkeypatch):
    monkeypatch.setattr(animation, "MIN_PARALLEL_GIFS", 2)
    call_script("create_simulation_dashboard", "--case", "DoorKey", "tuned")
    page_path = tmp_path / "simulation_dashboard.html"
    gifs = re.findall(r'<img src="(.*?)"', page_path.read_text(encoding="utf-8"))
    assert len(gifs) == 3
    assert all(gif in (tmp_path / "simulation_gallery.md").read_text() for gif in gifs)
    assert "1 views pass" in call_script("check_simulation_dashboard", page_path)
    assert ".gif" not in call_script("animate_simulations", "--case", "DoorKey", "tuned")


def test_dashboard_omits_mujoco_gifs_without_opengl(run_script, tmp_path):
    arguments = "create_simulation_dashboard", "--case", "Cheetah", "random"
    result = run_script(*arguments, MUJOCO_GL="none", DECISION_LAB_WORKSPACE=str(tmp_path))
    assert "no GIFs of HalfCheetah-v5" in result.stdout
    page = (tmp_path / "outputs/simulations/simulation_dashboard.html").read_text(encoding="utf-8")
    assert "libegl1" in page
    assert "<img" not in page


@requires_chromium
def test_dashboard_selection_follows_url_and_history(local_store, tmp_path):
    call_script("create_simulation_dashboard", "--no-gifs")
    url = (tmp_path / "simulation_dashboard.html").as_uri()
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        page.set_viewport_size({"width": 390, "height": 720})

        def assert_selection(task, method):
            page.wait_for_selector(f'.method[data-task="{task}"][data-method="{method}"]')
            assert page.locator(".method:visible").count() == 1
            assert page.locator(".table:visible").get_attribute("data-task") == task
            assert (page.input_value("#task"), page.input_value("#method")) == (task, method)

        page.goto(url)
        assert_selection(FOUR_ROOMS, "PPO_tuned")
        page.select_option("#task", DOOR_KEY)
        page.select_option("#method", "PPO_potential")
        assert "rewarded for getting closer" in page.locator(".description:visible").inner_text()
        page.reload()
        assert_selection(DOOR_KEY, "PPO_potential")
        page.goto("about:blank")
        page.go_back()
        assert_selection(DOOR_KEY, "PPO_potential")
        page.go_back()
        assert_selection(DOOR_KEY, "PPO_tuned")
        page.go_back()
        assert_selection(FOUR_ROOMS, "PPO_tuned")

        page.locator(".table:visible").evaluate("table => { table.scrollLeft = 1000; }")
        assert page.locator(".table:visible td").first.bounding_box()["x"] > 0
        page.goto(f"{url}#task=HalfCheetah-v5&method=unknown")
        assert_selection("HalfCheetah-v5", "SAC_tuned")
