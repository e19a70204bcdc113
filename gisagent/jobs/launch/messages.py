"""Messages between a recorder's process and the process that started it.

The recorder sends `Selected`, `Recording` and `Finished`, in that order, or `Failed`. It may
send a `Notice` at any time. This module is on `job run`'s start-up path, so it imports little.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class DcgmAnswered:
    """DCGM has answered, or is absent: it does not hold up the recorder."""


@dataclass(frozen=True)
class Selected:
    """The selector is valid."""


@dataclass(frozen=True)
class Recording:
    """The first reading is taken."""

    # The name of the record.
    file: str | None = None


@dataclass(frozen=True)
class Finished:
    """The record is written."""

    # A line or two for a terminal.
    summary: str | None = None


@dataclass(frozen=True)
class Failed:
    text: str
    bad_usage: bool = False


@dataclass(frozen=True)
class Notice:
    """A warning for the user."""

    text: str


@dataclass(frozen=True)
class Began:
    """To the recorder: the command began at this time."""

    monotonic: float


@dataclass(frozen=True)
class Ended:
    """To the recorder: the command has ended. On another node, our clock means nothing."""

    monotonic: float | None = None
    exit_code: int | None = None
    signal: int | None = None


FROM_RECORDER = (DcgmAnswered, Selected, Recording, Finished, Failed, Notice)
TO_RECORDER = (Began, Ended)
