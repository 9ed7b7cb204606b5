"""Errors that are the user's to fix. The message is one line: the cause, then the remedy."""


class GotlError(Exception):
    """A command cannot go on. The command line prints the message and exits with 1."""


class SettingsError(GotlError):
    """A service cannot start until its settings or their files change. It exits with 78, and is not restarted."""


class UsageError(GotlError):
    """The options make no sense. The command line prints the message and exits with 2."""
