"""The wheel outside the checkout, the examples in docs/api.md, and a clone on Windows."""

import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import venv
from importlib.metadata import distributions
from pathlib import Path
from types import SimpleNamespace

import pytest

import decision_lab
from common.dependencies import OPTIONAL_MODULES
from common.paths import ASSETS, ROOT

PIP = [sys.executable, "-m", "pip", "-q", "--disable-pip-version-check"]
IGNORE_NON_SOURCE = shutil.ignore_patterns(".*", "outputs", "build", "*.egg-info", "__pycache__")

# The wheel's environment borrows this one's packages, which saves downloading gigabytes.
# This makes the packages in HIDDEN_MODULES look absent.
IMPORT_FILTER = """
import os, sys
from importlib.machinery import PathFinder

class FilteredPathFinder(PathFinder):
    @classmethod
    def find_spec(cls, name, path=None, target=None):
        if name not in os.environ["HIDDEN_MODULES"].split():
            return super().find_spec(name, path, target)

sys.meta_path[sys.meta_path.index(PathFinder)] = FilteredPathFinder
"""


@pytest.fixture(scope="module")
def installation(tmp_path_factory):
    directory = tmp_path_factory.mktemp("wheel")
    source = shutil.copytree(ROOT, directory / "source", ignore=IGNORE_NON_SOURCE)
    build_options = ["--no-deps", "--no-build-isolation"]
    subprocess.run([*PIP, "wheel", *build_options, source], cwd=directory, check=True)
    shutil.rmtree(source)
    prefix = directory / "venv"
    venv.create(prefix, symlinks=os.name != "nt")  # the venv command's default
    install_options = ["--no-deps", "--no-compile", *directory.glob("*.whl")]
    subprocess.run([*PIP, "--python", prefix, "install", *install_options], check=True)
    (package,) = prefix.rglob("site-packages/decision_lab")
    (package.parent / "import_filter.py").write_text(IMPORT_FILTER)
    (package.parent / "borrowed.pth").write_text(
        f"{sysconfig.get_path('purelib')}\nimport import_filter\n"
    )
    programs = Path(sysconfig.get_path("scripts", "venv", {"base": prefix}))
    return SimpleNamespace(package=package, programs=programs)


@pytest.fixture
def run_installed(installation, tmp_path):
    """Return a function that runs a program of the installation with only some optional groups."""

    def run_program(program, *arguments, groups=(), status=0):
        hidden_groups = set(OPTIONAL_MODULES) - set(groups)
        hidden_modules = [name for group in hidden_groups for name in OPTIONAL_MODULES[group]]
        environment = os.environ | {"HIDDEN_MODULES": " ".join(hidden_modules)}
        del environment["DECISION_LAB_WORKSPACE"]
        argv = [installation.programs / program, *arguments]
        result = subprocess.run(argv, cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert result.returncode == status, result.stderr
        return result

    return run_program


def read_json(path):
    return json.loads(path.read_text())


def test_wheel_requires_only_base_and_offers_extras(installation):
    (distribution,) = distributions(name="decision-lab", path=[str(installation.package.parent)])
    torch_extras = re.findall(r'torch>.*extra == "(\w+)"', "\n".join(distribution.requires))
    assert sorted(torch_extras) == ["all", "routes", "simulations", "training"]
    base_requirements = " ".join(line for line in distribution.requires if "extra" not in line)
    assert "gymnasium" in base_requirements and "torch" not in base_requirements


def test_wheel_runs_main_job_with_base_only(run_installed, installation, tmp_path):
    run_installed("decision-lab", "--count", "3")
    assert read_json(tmp_path / "outputs/online/run-latest.json")["summary"]["successes"] == 3
    assert not (installation.package / "outputs").exists()


def test_wheel_runs_other_studies_with_bundled_weights(run_installed, tmp_path):
    run_installed("decision-lab", "play_simulation", "--json", "play.json", groups=["simulations"])
    assert read_json(tmp_path / "play.json")["returns"][0] > 0.9
    flags = ["--planner", "reg", "--goal", "90,100", "--out", "route.json"]
    run_installed("decision-lab", "plan_route", *flags, groups=["routes", "training"])
    assert read_json(tmp_path / "route.json")["cells"][-1] == [90, 100]


def test_wheel_names_missing_extra_in_one_line(run_installed):
    error = run_installed("decision-lab", "train_online_rl", status=2).stderr
    assert re.fullmatch(
        r'error: torch is not installed; run: .* "decision-lab\[training]"\n', error
    )


def test_api_imports_no_heavy_library_until_used(run_installed):
    program = "import sys, decision_lab; decision_lab.load_actor; print(*sys.modules)"
    modules = run_installed("python", "-c", program, groups=OPTIONAL_MODULES).stdout.split()
    assert not set(modules) & {"numba", "scipy", "torch", "matplotlib", "pyarrow", "common"}


@pytest.mark.skipif(not (shutil.which("git") or os.environ.get("CI")), reason="no git")
@pytest.mark.parametrize("has_attributes", [True, False])
def test_gitattributes_keep_hashed_files_identical_with_autocrlf(has_attributes, tmp_path):
    paths = [
        next(ASSETS.glob("actors/*DoorKey*.json")),
        next(ASSETS.glob("evidence/simulations/*DoorKey*.json")),
        ROOT / ".ci/run",
    ]
    names = [path.relative_to(ROOT) for path in paths]
    for name in [*names, ".gitattributes"] if has_attributes else names:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, tmp_path / name)
    for arguments in (["init"], ["add", "."], ["checkout-index", "--all", "--prefix=clone/"]):
        argv = ["git", "-c", "core.autocrlf=true", *arguments]
        subprocess.run(argv, cwd=tmp_path, check=True, capture_output=True)
    for name in names:
        is_identical = (tmp_path / "clone" / name).read_bytes() == (ROOT / name).read_bytes()
        assert is_identical == has_attributes


# What must be true after each example in docs/api.md, and the groups that it may use.
API_CHECKS = {
    "Run the fly": ("run.record['summary']['successes'] == 10 and path.shape[1] == 4", []),
    "Stimulate a brain": ("delta7_hz.min() > 0 and 'Delta7' in table['type'].to_pylist()", []),
    "Step the engine yourself": ("rates.shape == (32, 40) and rates.min() > 0", []),
    "Use the Gymnasium environment": ("env.observation_space.contains(observation)", []),
    "Run an actor": ("terminated and reward > 0.9", ["simulations"]),
    "Plan a route": ("heights[*route.cells.T].max() < 450", []),
    "Decode an exported ONNX field": (
        "np.array_equal(plan.cells[[0, -1]], [start, goal]) and heights[*plan.cells.T].max() < 450",
        ["routes"],
    ),
}


def read_api_examples():
    sections = (ROOT / "docs/api.md").read_text(encoding="utf-8").split("\n## ")
    return {
        section.partition("\n")[0]: match[1]
        for section in sections
        if (match := re.search(r"```python\n(.*?)```", section, re.DOTALL))
    }


@pytest.mark.parametrize("title", read_api_examples())
def test_api_example_runs_outside_checkout(title, run_installed):
    condition, groups = API_CHECKS[title]
    if "ONNX" in title:
        flags = ["--model", "seg", "--side", "256", "--forms", "fp32", "--count", "1"]
        run_installed("decision-lab", "export_routes", *flags, groups=["routes", "training"])
    run_installed("python", "-c", f"{read_api_examples()[title]}assert {condition}", groups=groups)


def test_api_names_missing_extra(run_installed):
    program = (
        "import decision_lab as lab; lab.plan_route([[0] * 64] * 64, (0, 0), (9, 9), planner='reg')"
    )
    last_line = run_installed("python", "-c", program, status=1).stderr.splitlines()[-1]
    assert re.search(r"MissingDependencyError: torch is not .*decision-lab\[training]", last_line)


def test_api_declares_each_name_for_type_checkers():
    source = (ROOT / "decision_lab/__init__.py").read_text(encoding="utf-8")
    declared = re.findall(r"from \.common\.([\w.]+) import (?:\(\s*)?(\w+) as \2", source)
    assert {name: module for module, name in declared} == decision_lab._MODULES
