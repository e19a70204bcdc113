"""Results go to stdout; everything else goes to stderr."""

import contextlib
import json
import sys

from gisagent.util.text import printable


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2, allow_nan=False))


def say(kind: str, message: str) -> None:
    """An ``error``, ``warning`` or ``note``. A closed or full stderr is no reason to fail."""
    lines = ("\n" + " " * (len(kind) + 2)).join(map(printable, message.split("\n")))
    if sys.stderr is not None:
        with contextlib.suppress(OSError, ValueError):
            print(f"{kind}: {lines}", file=sys.stderr, flush=True)


def warn(message: str) -> None:
    say("warning", message)
