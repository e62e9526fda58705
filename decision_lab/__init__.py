"""Decision Lab's Python API; docs/api.md has examples. Each name is imported on first use."""

import importlib
import inspect
from collections.abc import Callable
from contextlib import suppress
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .common.errors import InputError as InputError
    from .common.errors import MissingDependencyError as MissingDependencyError
    from .common.fly.connectome import find_cells as find_cells
    from .common.fly.connectome import load_connectome as load_connectome
    from .common.fly.connectome_parameters import ModelParameters as ModelParameters
    from .common.fly.engine import make_engine as make_engine
    from .common.fly.evaluation import evaluate_policy as evaluate_policy
    from .common.fly.evaluation import load_policy as load_policy
    from .common.fly.experiments import simulate_brain as simulate_brain
    from .common.fly.navmesh import load_map as load_map
    from .common.fly.plots import draw_floor_plan as draw_floor_plan
    from .common.paths import ASSETS as ASSETS
    from .common.routing.decoders import decode_field as decode_field
    from .common.routing.outputs import save_route as save_route
    from .common.routing.planning import Route as Route
    from .common.routing.planning import compute_accumulated_cost as compute_accumulated_cost
    from .common.routing.planning import plan_route as plan_route
    from .common.routing.problem import build_network_input as build_network_input
    from .common.routing.terrain import Terrain as Terrain
    from .common.routing.terrain import load_terrain as load_terrain
    from .common.simulation.actor import load_actor as load_actor
    from .common.simulation.envs import make_actor_env as make_actor_env

# The module below common/ that defines each public name.
_MODULES = {
    "ASSETS": "paths",
    "InputError": "errors",
    "MissingDependencyError": "errors",
    "load_connectome": "fly.connectome",
    "ModelParameters": "fly.connectome_parameters",
    "find_cells": "fly.connectome",
    "simulate_brain": "fly.experiments",
    "make_engine": "fly.engine",
    "load_map": "fly.navmesh",
    "draw_floor_plan": "fly.plots",
    "load_policy": "fly.evaluation",
    "evaluate_policy": "fly.evaluation",
    "load_actor": "simulation.actor",
    "make_actor_env": "simulation.envs",
    "load_terrain": "routing.terrain",
    "Terrain": "routing.terrain",
    "build_network_input": "routing.problem",
    "plan_route": "routing.planning",
    "compute_accumulated_cost": "routing.planning",
    "Route": "routing.planning",
    "save_route": "routing.outputs",
    "decode_field": "routing.decoders",
}
__all__ = list(_MODULES)

# The wheel has common/ inside this package. A checkout has it beside this package.
_PACKAGE_DIRECTORY = Path(__file__).resolve().parent
if not (_PACKAGE_DIRECTORY / "common").is_dir():
    __path__.append(str(_PACKAGE_DIRECTORY.parent))

with suppress(ModuleNotFoundError):  # a deployed actor needs only NumPy
    import gymnasium as _gymnasium

    _gymnasium.register(
        "Dust2-v0",
        entry_point=f"{__name__}.common.fly.rl_environment:NavigationEnv",
        vector_entry_point=f"{__name__}.common.fly.rl_environment:NavigationVectorEnv",
    )


def _explain_missing_packages[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """Make `function` raise `MissingDependencyError`, which names the install command."""
    from .common.dependencies import convert_import_error, is_missing_package

    @wraps(function)
    def call_function(*args: P.args, **kwargs: P.kwargs) -> T:
        try:
            return function(*args, **kwargs)
        except ModuleNotFoundError as error:
            if not is_missing_package(error):
                raise
            raise convert_import_error(error) from error

    call_function.__module__ = __name__  # where pickle finds it
    return call_function


if not TYPE_CHECKING:  # so that type checkers still reject unknown names

    def __getattr__(name: str) -> Any:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        import_module = _explain_missing_packages(importlib.import_module)
        value = getattr(import_module(f".common.{_MODULES[name]}", __name__), name)
        globals()[name] = _explain_missing_packages(value) if inspect.isfunction(value) else value
        return globals()[name]


def __dir__() -> list[str]:
    return __all__
