"""Which modules may import which."""

import ast
import sys
from functools import cache

import pytest

from common.paths import ROOT

SOURCE_PATHS = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts): path
    for directory in ("common", "scripts")
    for path in (ROOT / directory).rglob("*.py")
    if path.stem != "__init__"
}
MODULES = [name for name in SOURCE_PATHS if name.startswith("common.")]
SCRIPTS = [name for name in SOURCE_PATHS if name.startswith("scripts.")]
STUDIES = ("common.fly.", "common.simulation.", "common.routing.")


def list_imported_names(node, package):
    """Return the absolute names that an import statement in `package` may refer to."""
    if isinstance(node, ast.Import):
        return [alias.name for alias in node.names]
    if not isinstance(node, ast.ImportFrom):
        return []
    parents = package.rsplit(".", node.level - 1)[:1] if node.level else []
    base = ".".join(filter(None, [*parents, node.module]))
    return [base, *(f"{base}.{alias.name}" for alias in node.names)]


@cache
def parse_source(module):
    return ast.parse(SOURCE_PATHS[module].read_bytes())


@cache
def find_imports(module):
    """Return everything that `module` imports, inside functions too."""
    package = module.rpartition(".")[0]
    nodes = ast.walk(parse_source(module))
    return {name for node in nodes for name in list_imported_names(node, package)}


def find_reachable_modules(module):
    reachable = set()
    pending = {module}
    while pending:
        reachable |= pending
        pending = set().union(*map(find_imports, pending)) & set(SOURCE_PATHS) - reachable
    return reachable


def test_import_graph_sees_every_study():
    for study in STUDIES:
        reachable = find_reachable_modules(f"{study}benchmark")
        assert "common.storage" in reachable
        assert len([name for name in reachable if name.startswith(study)]) > 2


def test_policy_cannot_reach_teacher_or_reward_geometry():
    privileged = {f"common.fly.{name}" for name in ("dataset", "pathfinding", "rl_rewards")}
    assert privileged <= set(MODULES)
    reachable = find_reachable_modules("common.fly.policy")
    assert "common.fly.observation" in reachable
    assert not reachable & privileged


def test_rl_training_cannot_reach_teacher():
    reachable = find_reachable_modules("scripts.train_online_rl")
    assert "common.fly.rl_rewards" in reachable
    assert "common.fly.dataset" not in reachable


def test_sources_import_no_script():
    forbidden = {"scripts", *(name.removeprefix("scripts.") for name in SCRIPTS)}
    for module in SOURCE_PATHS:
        assert not {name.partition(".")[0] for name in find_imports(module)} & forbidden, module


def test_modules_import_no_other_study():
    for module in MODULES:
        other_studies = tuple(study for study in STUDIES if not module.startswith(study))
        assert not [name for name in find_imports(module) if name.startswith(other_studies)], module


def test_modules_use_relative_imports():
    """The Python API imports them as decision_lab.common, where `common` does not exist."""
    for module in MODULES:
        nodes = ast.walk(parse_source(module))
        absolute_nodes = [node for node in nodes if not getattr(node, "level", 0)]
        names = [name for node in absolute_nodes for name in list_imported_names(node, "")]
        assert "common" not in {name.partition(".")[0] for name in names}, module


def test_kernels_use_shared_cache_key():
    for module in set(SOURCE_PATHS) - {"common.jit"}:
        source = SOURCE_PATHS[module].read_text(encoding="utf-8")
        if "cache=True" in source:
            assert "numba.njit" not in find_imports(module), module
            assert "numba.njit(cache=True" not in source, module


@pytest.mark.parametrize("script", sorted(set(SCRIPTS) - {"scripts.start"}))
def test_script_imports_cli_before_any_package(script):
    """Otherwise a missing package would give a traceback instead of its install command."""
    names = [name for node in parse_source(script).body for name in list_imported_names(node, "")]
    earlier_names = names[: names.index("common.cli")]
    assert {name.partition(".")[0] for name in earlier_names} <= {
        *sys.stdlib_module_names,
        "common",
    }
    assert not set(earlier_names) & set(MODULES)


@pytest.mark.parametrize("script", SCRIPTS)
def test_script_docstring_has_example(script):
    assert f"python {script.replace('.', '/')}.py" in ast.get_docstring(parse_source(script))
