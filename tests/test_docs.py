"""The commands in the docs: all are parsed, and most are run at a small size."""

import base64
import gzip
import importlib
import json
import re
import shlex
import shutil
from urllib.request import urlopen

import numpy as np
import pytest

from common import cli
from common.fly.dataset import load_examples
from common.paths import ROOT
from common.weights import Weights
from tests.fly.lab_fixtures import start_lab_process

PAGES = {page.name: page for page in (*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"))}
COMMAND_PATTERN = re.compile(r"^( *)python scripts[/\\](\w+)\.py(.*)$", re.MULTILINE)

# These flags replace the page's own, or are added.
SMALL_FLAGS = {
    "create_showcase": "--count 1 --versions v4",
    "develop_v7": "--recipe trial --rounds 1",
    "evaluate_online": "--only V7 --count 2 --fresh 2",
    "export_routes": "--count 1 --forms fp32 --side 64",
    "prepare_online": "--count 1500",
    "prepare_routes": "--train-count 2 --count 3 --sides 64",
    "run_online": "--count 1",
    "tabular": "--quick",
    "train_online": "--steps 3",
    "train_online_rl": "--updates 1 --batch 2 --development-cases 1",
    "train_routes": "--steps 1 --batch 1 --device cpu",
}
# The names that the pages use for a user's files, and the real data that takes their place.
EXAMPLE_FILES = {
    "davos.tif": "terrain/dem30/davos.tif",
    "de_dust2.json": "navmesh/cs2/de_dust2.json",
    "de_mirage.nav": "navmesh/cs2/de_mirage.nav",
    "my-rasters": "terrain/dem30",
    "outputs/malecns": "steering-circuit",
}


def read_commands(text, include_indented=True):
    """Return the name and arguments of each script that a line of `text` runs."""
    commands = []
    for indentation, name, rest in COMMAND_PATTERN.findall(re.sub(r"\\+\n", " ", text)):
        argv = shlex.split(rest, comments=True)
        if name != "start":
            argv.insert(0, name)
        elif not argv or argv[0].startswith("-"):
            argv.insert(0, "run_online")
        if argv[0] not in ("test", "setup") and (include_indented or not indentation):
            commands.append(argv)
    return commands


def override_flags(arguments, overrides):
    """Return `arguments` with each flag in `overrides`, and its values, replaced or added."""
    kept_arguments = []
    is_replaced = False
    for argument in arguments:
        if argument.startswith("--"):
            is_replaced = argument in overrides
        if not is_replaced:
            kept_arguments.append(argument)
    return kept_arguments + overrides


def read_json(path):
    return json.loads(path.read_text())


@pytest.fixture
def run_page(run_script, request, share_brains, tmp_path):
    """Return a function that runs a page's unindented commands in order, in a new workspace."""
    share_brains(tmp_path)

    def copy_example(name):
        source = request.getfixturevalue("shared_directory") / "data" / EXAMPLE_FILES[name]
        if source.is_dir():
            shutil.copytree(source, tmp_path / name, dirs_exist_ok=True)
        for path in source.parent.glob(f"{source.stem}.*"):  # with a map's spawns
            shutil.copyfile(path, tmp_path / path.name)

    def run_commands(page):
        for name, *arguments in read_commands(PAGES[page].read_text(encoding="utf-8"), False):
            for example in EXAMPLE_FILES.keys() & arguments:
                copy_example(example)
            inner_name = arguments[arguments.index("--") + 1] if name == "sweep" else name
            overrides = SMALL_FLAGS.get(inner_name, "").split()
            if name == "run_online" and "de_mirage.nav" in arguments:  # a trial is not selected
                overrides += ["--checkpoint", *map(str, tmp_path.rglob("de-mirage-*-trial-v7.pt"))]
            if name == "serve_lab":
                with start_lab_process(*arguments, "--no-open") as url, urlopen(url) as response:
                    assert b"Dust2 replica" in response.read()
            else:
                arguments = override_flags(arguments, overrides)
                run_script(name, *arguments, DECISION_LAB_WORKSPACE=str(tmp_path))
        return tmp_path / "outputs"

    return run_commands


class ArgumentsParsed(Exception):
    pass


def test_documented_commands_parse(monkeypatch):
    parse_args = cli.ArgumentParser.parse_args

    def parse_and_stop(*arguments):
        parse_args(*arguments)
        raise ArgumentsParsed

    monkeypatch.setattr(cli.ArgumentParser, "parse_args", parse_and_stop)
    scripts = [path for path in ROOT.glob("scripts/*.py") if path.stem != "start"]
    texts = [path.read_text(encoding="utf-8") for path in (*PAGES.values(), *scripts)]
    commands = [argv for text in texts for argv in read_commands(text)]
    assert {argv[0] for argv in commands} == {path.stem for path in scripts}
    for argv in commands:
        monkeypatch.setattr("sys.argv", argv)
        with pytest.raises(ArgumentsParsed):
            importlib.import_module(f"scripts.{argv[0]}").main()


def list_anchors(page):
    headings = re.findall(r"^#+ (.+)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", PAGES.values(), ids=PAGES)
def test_links_resolve_to_files_and_headings(page):
    links = re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8"))
    for link, anchor in links:
        target = page.parent / link if link else page
        assert target.exists(), link
        assert not anchor or anchor in list_anchors(target), f"{link}#{anchor}"


def test_fly_page_trains_on_visited_states(run_page):
    online = run_page("fly.md") / "online"
    episodes = read_json(online / "run-repeat-dagger.json")["episodes"]
    visited = np.concatenate([np.array(episode["path"])[:-1:3] for episode in episodes])
    collected = load_examples(online / "dagger-repeat-dagger.npz")
    np.testing.assert_allclose(collected.headings, visited[:, 3], atol=1e-6)
    record = Weights.load(online / "checkpoint/repeat-v7.pt", "sensory adapter").record
    assert record["lineage_updates"] == 6
    assert record["fitting_rows"] + record["validation_rows"] == 3000 + len(visited)


def test_fly_rl_page_trains_each_reward_mode(run_page):
    online = run_page("fly-rl.md") / "online"
    records = [read_json(path) for path in online.glob("rl-*.json")]
    reward_modes = [record["settings"]["reward_mode"] for record in records]
    assert sorted(reward_modes) == ["center", "exit", "geodesic"]
    assert [len(record["log"]) for record in records] == [1, 1, 1]


def test_maps_page_trains_v7_for_new_map(run_page):
    online = run_page("maps.md") / "online"
    (checkpoint_path,) = online.glob("checkpoint/de-mirage-*-trial-v7.pt")
    run = read_json(online / "run-latest.json")
    assert run["map"]["name"] == "de_mirage"
    assert run["weights"] == Weights.load(checkpoint_path, "sensory adapter").digest


def test_fly_results_page_matches_separate_run(run_page, run_script, tmp_path):
    online = run_page("fly-results.md") / "online"
    evidence_path = min(online.glob("evidence-*.json"), key=lambda path: path.stat().st_mtime)
    row = read_json(evidence_path)["rows"]["V7"]
    _, *arguments = read_commands(PAGES["fly-results.md"].read_text(encoding="utf-8"))[0]
    flags = [flag for flag in ("--map", "--connectome") if flag in arguments]
    context = [f"{flag}={arguments[arguments.index(flag) + 1]}" for flag in flags]
    run_script("run_online", "--count", 2, *context, DECISION_LAB_WORKSPACE=str(tmp_path))
    episodes = read_json(online / "run-latest.json")["episodes"]
    for key in ("success", "duration_s", "spl"):
        assert row["outcomes"][key] == [episode[key] for episode in episodes]


def test_lab_page_writes_self_contained_showcase(run_page):
    showcase = run_page("lab.md") / "online/showcase-talk"
    html = (showcase / "index.html").read_text(encoding="utf-8")
    resources = re.findall(r'<(?:script|link)[^>]* (?:src|href)="(?!data:)([^"]+)"', html)
    assert resources and all((showcase / name).is_file() for name in resources)
    walk = read_json(showcase / "showcase.json")["cases"][0]["walks"]["v4"]
    packed_track = (showcase / walk["file"]).read_text().split('"')[1]
    frames = json.loads(gzip.decompress(base64.b64decode(packed_track)))["frames"]
    assert len(frames) == round(walk["duration_s"] * 10) + 1


def test_routes_page_plans_route_between_its_points(run_page):
    cells = np.array(read_json(run_page("routes.md").parent / "route.json")["cells"])
    assert cells[[0, -1]].tolist() == [[200, 300], [1800, 1500]]
    assert (np.abs(np.diff(cells, axis=0)).max(axis=1) == 1).all()


def test_route_learning_page_evaluates_trained_weights(run_page):
    routes = run_page("route-learning.md") / "routes"
    result = read_json(routes / "evaluation-latest.json")
    trained = Weights.load(routes / "checkpoints/seg-2026-latest.pt", "seg")
    assert result["weights"]["seg"]["digest"] == trained.digest
    scores = result["sizes"][0]["all"]
    assert all(score["valid"] == 3 for score in scores.values())
    assert scores["exact"]["regret"]["p99"] == 0 < scores["descent"]["regret"]["p99"]


def test_sweeps_page_stores_result_for_each_value(run_page):
    outputs = run_page("sweeps.md")
    runs = [read_json(path) for path in outputs.glob("online/run-run_online-*.json")]
    assert sorted(run["version"] for run in runs) == ["v1", "v7"]
    assert {run["split"]["name"] for run in runs} == {"development"}
    records = [read_json(path) for path in outputs.glob("simulations/quick/records/Taxi*Q-l*")]
    assert sorted(record["seed"] for record in records) == [0, 1]
