"""Slurm's node lists, such as ``gpu[01-04,07],login1``."""

import itertools
import math
import re

MAX_NODES = 100_000
MAX_CHARACTERS = 2**20
MAX_NAME = 255

_ITEM = re.compile(r"(?:[^\s,\[\]]|\[[^\[\]]*\])+")
_BRACKETS = re.compile(r"\[([^\]]*)\]")
_RANGE = re.compile(r"\s*([0-9]{1,18})(?:-([0-9]{1,18}))?\s*")


def expand_hostlist(text: str) -> tuple[str, ...] | None:
    """The unique node names, in order. None if the list is malformed or too large."""
    if len(text) > MAX_CHARACTERS or _ITEM.sub("", text).replace(",", "").strip():
        return None
    names: list[str] = []
    for item in _ITEM.findall(text):
        # The parts alternate between plain text and the contents of brackets.
        parts = _BRACKETS.split(item)
        if len(parts) > 9 or sum(map(len, parts[::2])) > MAX_NAME:
            return None
        choices = [_numbers(part) if n % 2 else [part] for n, part in enumerate(parts)]
        if not 0 < math.prod(map(len, choices)) <= MAX_NODES - len(names):
            return None
        names += map("".join, itertools.product(*choices))
    return tuple(dict.fromkeys(names))


def _numbers(ranges: str) -> list[str]:
    numbers: list[str] = []
    for part in ranges.split(","):
        found = _RANGE.fullmatch(part)
        span = range(int(found[1]), int(found[2] or found[1]) + 1) if found else range(0)
        if not found or not 0 < len(span) <= MAX_NODES - len(numbers):
            return []
        numbers += (str(number).zfill(len(found[1])) for number in span)
    return numbers
