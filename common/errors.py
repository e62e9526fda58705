"""Exceptions that a command reports in one line, with exit status 2."""


class InputError(Exception):
    """An error that the user can fix. The message names the file, the cause and the fix."""


class MissingDependencyError(InputError):
    """An optional package or driver is not installed."""
