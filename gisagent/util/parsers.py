"""Parsers for the values of settings, as people type them."""

import math
import os
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, TypeVar

from gisagent.util.durations import parse_duration
from gisagent.util.errors import UsageError
from gisagent.util.text import quoted

_ADDRESS = re.compile(r"(?:\[[\w:.%]+\]|[\w.-]+)(?::(?P<port>[0-9]{1,5}))?", re.ASCII)
_SIZE = re.compile(r"([0-9]{1,15}(?:\.[0-9]{0,9})?|\.[0-9]{1,9})\s*(b|[kmgt](?:i?b|i)?)")

T = TypeVar("T")


def boolean(text: str) -> bool:
    if text.lower() in ("1", "true", "yes", "on"):
        return True
    if text.lower() in ("0", "false", "no", "off"):
        return False
    raise UsageError(f"{quoted(text)} is neither true nor false. Write one of those.")


def path(text: str) -> Path:
    if not text or "\0" in text:
        raise UsageError(f"{quoted(text)} is not a path. Name a file or folder.")
    return Path(os.path.expanduser(text))


def as_list(value: Any) -> list[Any]:
    """A Python argument that is one value or several. The caller takes or refuses each in words."""
    return list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]


def count(text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,9}", text):
        raise UsageError(f"{quoted(text)} is not a count. Write a whole number, such as 100.")
    return int(text)


def positive_count(text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,9}", text) or not int(text):
        raise UsageError(f"{quoted(text)} is not valid. Write a whole number from 1 up.")
    return int(text)


def size(text: str) -> int:
    """Bytes. G, GB and GiB are all powers of 1,024, as in nvidia-smi and Slurm."""
    if text == "0":
        return 0
    # A bare 8000 could be bytes or MiB.
    if not (found := _SIZE.fullmatch(text.lower())):
        raise UsageError(f"{quoted(text)} is not a size. Write it with a unit, as 8G or 512M.")
    return int(float(found[1]) * 1024 ** "bkmgt".index(found[2][0]))


def named(name: str, parse: Callable[[str], T], value: object) -> T:
    """Parse the value of a flag or an argument, and name that in the error."""
    try:
        return parse(str(value).strip())
    except UsageError as error:
        raise UsageError(f"{name}: {error}") from None


def number(low: float, high: float, unit: str = "") -> Callable[[str], float]:
    """The ``unit``, in lower case, may follow it. No other may: 90% is not 90 W."""

    def parse(text: str) -> float:
        try:
            value = float(text.lower().removesuffix(unit))
        except ValueError:
            value = math.nan
        if not low <= value <= high:
            raise UsageError(f"{quoted(text)} is not valid. Give a number from {low} to {high}.")
        return value

    return parse


def seconds(low: float, high: float = math.inf) -> Callable[[str], float]:
    def parse(text: str) -> float:
        value = parse_duration(text)
        if value < low:
            raise UsageError(f"{quoted(text)} is too short. Give at least {low:g}s.")
        if value > high:
            raise UsageError(f"{quoted(text)} is too long. Give at most {high:g}s.")
        return value

    return parse


def version(text: str) -> str:
    # An unset shell variable must not switch a check off.
    if not text:
        raise UsageError("the version is empty. Write it as nvidia-smi shows it, or leave it out.")
    return text


def exactly(*words: str) -> Callable[[str], str]:
    def parse(text: str) -> str:
        if text not in words:
            raise UsageError(f"{quoted(text)} is not known. Write one of {', '.join(words)}.")
        return text

    return parse


def choice(*words: str) -> Callable[[str], str]:
    return lambda text: exactly(*words)(text.lower())


def dcgm_host(text: str) -> str:
    """``auto``, ``off``, ``embedded``, ``unix://PATH`` or ``HOST[:PORT]``."""
    if text.lower() in ("auto", "off", "embedded"):
        return text.lower()
    if text.lower().startswith("unix://") and len(text) > len("unix://"):
        return f"unix://{path(text[len('unix://') :])}"
    if text.startswith("/"):
        return f"unix://{path(text)}"
    address = _ADDRESS.fullmatch(text.removeprefix("tcp://"))
    if address and 0 < int(address["port"] or 1) < 65_536:
        return address[0]
    raise UsageError(
        f"{quoted(text)} names no engine. Write auto, off, embedded, HOST[:PORT] or unix://PATH."
    )
