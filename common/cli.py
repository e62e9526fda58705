"""The argument parser, the shared flags and the error handling of every command."""

import argparse
import math
import re
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import TracebackType
from typing import Any, NoReturn

from .dependencies import convert_import_error, install_and_restart, is_missing_package
from .errors import InputError

DEFAULT_TAG = "latest"


class _StoreAction(argparse.Action):
    """Handles a repeated flag, of which argparse would silently keep only the last value.

    The values of a flag that takes a list accumulate. Any other flag must repeat the same value.
    """

    def __call__(
        self,
        parser: argparse.ArgumentParser,
        namespace: argparse.Namespace,
        values: Any,
        option_string: str | None = None,
    ) -> None:
        assert isinstance(parser, ArgumentParser)
        if self in parser.stored_actions:
            previous_values = getattr(namespace, self.dest)
            if self.nargs in ("+", "*"):
                values = [*previous_values, *values]
            elif values != previous_values:
                parser.error(f"{option_string} is repeated with different values; pass it once")
        parser.stored_actions.add(self)
        setattr(namespace, self.dest, values)


class ArgumentParser(argparse.ArgumentParser):
    """Shows the script's docstring as help, and raises `InputError` for a bad flag."""

    def __init__(self, description: str | None = None, **options: Any) -> None:
        options |= {"formatter_class": argparse.RawDescriptionHelpFormatter}
        super().__init__(description=description, suggest_on_error=True, **options)
        self.stored_actions: set[argparse.Action] = set()  # those seen in the current parse
        self.register("action", None, _StoreAction)

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        self.stored_actions.clear()
        return super().parse_known_args(args, namespace)

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}; see {self.prog} --help")

    def add_tag_flags(self) -> None:
        self.add_argument(
            "--tag", type=parse_tag, default=DEFAULT_TAG, help="names the outputs (default: latest)"
        )
        self.add_argument("--overwrite", action="store_true", help="replace existing outputs")


def add_device_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu", help="(default: cpu)")


def add_publish_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--publish", action="store_true", help="also write the result to assets/")


def allows_overwrite(args: argparse.Namespace) -> bool:
    """Outputs under the default tag may be replaced. Do not use this for trained weights."""
    return args.overwrite or args.tag == DEFAULT_TAG


def parse_tag(text: str) -> str:
    if not re.fullmatch(r"\w[\w.-]{0,99}", text):
        raise argparse.ArgumentTypeError(
            f"{text!r} is not a tag: use up to 100 letters, digits, '_', '.' and '-'"
        )
    return text


def make_int_parser(minimum: int, maximum: int = 2**32 - 1) -> Callable[[str], int]:
    """Return an argument type for integers in [minimum, maximum]."""

    def parse_int(text: str) -> int:
        if not minimum <= int(text) <= maximum:
            raise argparse.ArgumentTypeError(f"{text} is not between {minimum:,} and {maximum:,}")
        return int(text)

    parse_int.__name__ = "integer"  # argparse prints it: "invalid integer value"
    return parse_int


def make_float_parser(minimum: float, maximum: float = math.inf) -> Callable[[str], float]:
    """Return an argument type for finite numbers in [minimum, maximum]."""

    def parse_float(text: str) -> float:
        value = float(text)
        if not (math.isfinite(value) and minimum <= value <= maximum):
            raise argparse.ArgumentTypeError(f"{text} is not between {minimum:g} and {maximum:g}")
        return value

    parse_float.__name__ = "number"
    return parse_float


def report_files(*paths: Path) -> None:
    for path in paths:
        print(f"wrote {path}")


def run_main(main: Callable[[], None]) -> None:
    """Call `main`. An error that the user can fix ends with one line instead of a traceback."""
    try:
        main()
    except (InputError, OSError) as error:
        _exit_with_error(error)
    except KeyboardInterrupt:
        print("\ninterrupted; the same command resumes from any saved state", file=sys.stderr)
        sys.exit(130)


def _exit_with_error(error: Exception) -> NoReturn:
    print("error:", " ".join(str(error).splitlines()), file=sys.stderr)
    sys.exit(2)


def _handle_uncaught_exception(
    error_type: type[BaseException], error: BaseException, traceback: TracebackType | None
) -> None:
    """Install a missing package under start.py, or else name the command that installs it."""
    if isinstance(error, ModuleNotFoundError) and is_missing_package(error):
        run_main(partial(install_and_restart, error.name))
        _exit_with_error(convert_import_error(error))
    _previous_excepthook(error_type, error, traceback)


# A script's imports fail before `run_main` is reached, so this needs a hook. The Python API
# imports this module as decision_lab.common.cli, and leaves the user's hook alone.
_previous_excepthook = sys.excepthook
if __name__ == "common.cli":
    sys.excepthook = _handle_uncaught_exception
