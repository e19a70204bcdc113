"""Messages between a recorder's process and the process that started it.

The recorder sends `Selected`, `Recording` and `Finished`, in that order, or `Failed`. It may
send a `Notice` at any time. Each method that a dataclass generates delays `job run`'s start.
"""

from dataclasses import dataclass


@dataclass(eq=False, repr=False)
class DcgmAnswered:
    """DCGM has answered, or is absent: it does not hold up the recorder."""


@dataclass(eq=False, repr=False)
class Selected:
    """The selector is valid."""


@dataclass(eq=False, repr=False)
class Recording:
    """The first reading is taken."""

    # The name of the record.
    file: str | None = None


@dataclass(eq=False, repr=False)
class Finished:
    """The record is written."""

    # A line or two for a terminal.
    summary: str | None = None


@dataclass(eq=False, repr=False)
class Failed:
    text: str
    bad_usage: bool = False


@dataclass(eq=False, repr=False)
class Notice:
    """A warning for the user."""

    text: str


@dataclass(eq=False, repr=False)
class Began:
    """To the recorder: the command began at this time."""

    monotonic: float


@dataclass(eq=False, repr=False)
class Ended:
    """To the recorder: the command has ended. On another node, our clock means nothing."""

    monotonic: float | None = None
    exit_code: int | None = None
    signal: int | None = None


FROM_RECORDER = (DcgmAnswered, Selected, Recording, Finished, Failed, Notice)
TO_RECORDER = (Began, Ended)
