"""Text that comes from people or from their programs."""

import difflib
import os
import stat
from collections.abc import Iterable
from pathlib import Path

from gisagent.util.errors import UsageError

ENCODINGS = ["utf_8", "utf_16", "cp1252"]


def printable(text: str) -> str:
    """Escape what could steer a terminal, forge a log line or fail to encode."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def storable(text: str) -> str:
    """Escape the bytes that are not UTF-8, which would come back from a record as other text."""
    return text.encode(errors="backslashreplace").decode()


def quoted(value: object) -> str:
    """A user's value as it stands in a message: quoted, escaped and short."""
    text = str(value)
    return f"'{printable(text[:60])}{'...' if len(text) > 60 else ''}'"


def suggestion(word: str, known: Iterable[str]) -> str:
    """The next step after a misspelt name."""
    names = sorted(known)
    close = difflib.get_close_matches(word[:100], names, n=1)
    return f"Did you mean '{close[0]}'?" if close else f"Known: {', '.join(names)}."


def decode(data: bytes) -> str | None:
    """A saved file's text, with Unix line ends. None if it is not UTF-8, UTF-16 or cp1252."""
    if data.isascii() and b"\r" not in data and b"\0" not in data:
        return data.decode()
    # Imported late: most commands read no user's file, and the import takes 15 ms.
    from charset_normalizer import from_bytes

    # With an empty sample, the first encoding that fits wins: the byte-order mark's, UTF-8, cp1252.
    # Scoring a sample would reject short files, and read some valid UTF-8 as cp1252.
    match = from_bytes(
        data, steps=1, chunk_size=0, cp_isolation=ENCODINGS, preemptive_behaviour=False
    ).best()
    return None if match is None else str(match).replace("\r\n", "\n").replace("\r", "\n")


def read_text(path: Path, what: str, max_bytes: int) -> str:
    """Read a file that a user may have saved. ``what`` names its kind, as in "config file"."""
    text = decode(read_bytes(path, what, max_bytes))
    if text is None:
        raise UsageError(
            f"the {what} {printable(str(path))} is not UTF-8, UTF-16 or Windows-1252 text. "
            "Check the path, or save the file as UTF-8."
        )
    return text


def read_bytes(path: Path, what: str, max_bytes: int) -> bytes:
    """Read a file of limited size. Enough by itself for the files that only gisagent writes."""
    shown = printable(str(path))
    try:
        # Without O_NONBLOCK, opening a FIFO that has no writer would hang.
        with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
            status = os.fstat(file.fileno())
            if stat.S_ISFIFO(status.st_mode):
                os.set_blocking(file.fileno(), True)
            # A buffer of the whole limit costs more than reading a small file.
            expected = min(status.st_size, max_bytes) + 1
            data = file.read(expected) or b""
            if len(data) == expected:
                data += file.read(max_bytes + 1 - expected) or b""
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise UsageError(f"cannot read the {what} {shown}: {cause}. Check the path.") from None
    if len(data) > max_bytes:
        raise UsageError(
            f"the {what} {shown} is over the limit of {max_bytes:,} bytes. Check the path."
        )
    return data
