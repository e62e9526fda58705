"""Presets and an in-process script runner for the simulation tests."""

import importlib
import io
import sys
from contextlib import redirect_stdout
from dataclasses import replace
from unittest.mock import patch

from common.simulation.presets import PUBLISHED_GROUPS, load_group

PRESETS = {
    preset.name: preset
    for group in (*PUBLISHED_GROUPS, "tuned", "environments")
    for preset in load_group(group)
}


def override_preset(name, **settings):
    return replace(PRESETS[name], settings=PRESETS[name].settings | settings)


def call_script(name, *arguments):
    """Call a script's `main` in this process, and return what it prints."""
    argv = [f"{name}.py", *map(str, arguments)]
    with patch.object(sys, "argv", argv), redirect_stdout(io.StringIO()) as stdout:
        importlib.import_module(f"scripts.{name}").main()
    return stdout.getvalue()
