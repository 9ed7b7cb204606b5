"""Errors that are the user's to fix. The message is one line: the cause, then the remedy."""

from collections.abc import Iterator
from contextlib import contextmanager


class GotlError(Exception):
    """A command cannot go on. The command line prints the message and exits with 1."""


class SettingsError(GotlError):
    """A service cannot start until its settings or their files change. It exits with 78, and is not restarted."""


class UsageError(GotlError):
    """The options make no sense. The command line prints the message and exits with 2."""


@contextmanager
def settings_errors() -> Iterator[None]:
    """For the part of a service's start that only reads files, and so would fail in the same way again."""
    try:
        yield
    except UsageError:
        raise
    except GotlError as error:
        raise SettingsError(str(error)) from error
