"""Errors that are shown to people: each names its cause and the next step."""


class GisagentError(Exception):
    """Anything that gisagent refuses or cannot do."""

    exit_code = 3


class UsageError(GisagentError, ValueError):
    """Bad usage or bad input."""

    exit_code = 2


class UnavailableError(GisagentError):
    """The request is valid, but this node cannot do it: no driver, no torch, no engine."""
