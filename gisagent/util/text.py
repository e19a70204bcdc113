"""Text that comes from people or from their programs."""

import difflib
import os
import stat
from collections.abc import Iterable
from pathlib import Path

from gisagent.util.errors import UsageError


def printable(text: str) -> str:
    """Escape what could steer a terminal, forge a log line or fail to encode."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def quoted(value: object) -> str:
    """A user's value as it stands in a message: quoted, escaped and short."""
    text = str(value)
    return f"'{printable(text[:60])}{'...' if len(text) > 60 else ''}'"


def suggestion(word: str, known: Iterable[str]) -> str:
    """The next step after a misspelt name."""
    names = sorted(known)
    close = difflib.get_close_matches(word[:100], names, n=1)
    return f"Did you mean '{close[0]}'?" if close else f"Known: {', '.join(names)}."


def decode(data: bytes) -> str:
    """A saved file's text, whatever its byte-order mark and line ends."""
    if data[:2] in (b"\xff\xfe", b"\xfe\xff"):
        text = data.decode("utf-16", errors="replace")
    else:
        try:
            text = data.decode("utf-8-sig")
        except UnicodeDecodeError:
            text = data.decode("cp1252", errors="replace")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_text(path: Path, what: str, max_bytes: int) -> str:
    """Read a file that a user named; ``what`` says which, as in "config file"."""
    shown = printable(str(path))
    try:
        # Without O_NONBLOCK, opening a FIFO that has no writer would hang.
        with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
            if stat.S_ISFIFO(os.fstat(file.fileno()).st_mode):
                os.set_blocking(file.fileno(), True)
            data = file.read(max_bytes + 1) or b""
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise UsageError(f"cannot read the {what} {shown}: {cause}. Check the path.") from None
    if len(data) > max_bytes:
        raise UsageError(
            f"the {what} {shown} is over the limit of {max_bytes:,} bytes. Check the path."
        )
    return decode(data)
