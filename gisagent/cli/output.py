"""Results go to stdout; everything else goes to stderr."""

import contextlib
import io
import json
import signal
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from gisagent.util.errors import UnavailableError, UsageError
from gisagent.util.files import replace_file
from gisagent.util.text import printable


class _Stream(io.FileIO):
    """A standard stream that notes a failed write and drops the data, rather than raising."""

    failure: OSError | None = None
    # False where the exit code is a verdict, which lost output does not change.
    sets_exit_code = True

    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except OSError as error:
            self.failure = error
            return len(data)


@contextlib.contextmanager
def checked_streams() -> Iterator[None]:
    """Run a command to its end whatever happens to its output, and then report what was lost.

    A command's own failure keeps its exit code, which may say that a GPU failed.
    """
    stdout, _ = _replace_stream("stdout"), _replace_stream("stderr")
    code: object = None
    try:
        yield
    except SystemExit as ending:
        code = ending.code
    if stdout is not None:
        sys.stdout.flush()
        lost = 0
        if isinstance(stdout.failure, BrokenPipeError):
            # The reader has had enough, as `head` does. A shell shows the same for other tools.
            lost = 128 + signal.SIGPIPE
        elif stdout.failure:
            cause = stdout.failure.strerror
            say("error", f"cannot write to stdout: {cause}. Free some space, or redirect it.")
            lost = UnavailableError.exit_code
        code = code or (lost if stdout.sets_exit_code else 0)
    raise SystemExit(code)


def keep_exit_code() -> None:
    """The command's exit code is a verdict on the GPUs, whatever happens to its output."""
    _Stream.sets_exit_code = False


def _replace_stream(name: str) -> _Stream | None:
    old = getattr(sys, name)
    if old is None or old is not getattr(sys, f"__{name}__"):
        return None
    raw = _Stream(old.fileno(), "w", closefd=False)
    lines = old.line_buffering or old.write_through
    new = io.TextIOWrapper(io.BufferedWriter(raw), old.encoding, "backslashreplace", None, lines)
    setattr(sys, name, new)
    return raw


def writable_file(path: Path) -> Path:
    """The path, once it is known to name a plain file in a folder that exists."""
    if not path.parent.is_dir() or (path.exists() and not path.is_file()):
        raise UsageError(
            f"cannot write a file at {printable(str(path))}. Name a file in a folder that exists."
        )
    return path


def write_file(path: Path, text: str) -> None:
    """Write a file that the user named. As with the shell's >, a link or a private mode stays."""
    if path.is_symlink():
        path.write_text(text, "utf-8", "backslashreplace")
    else:
        replace_file(path, text, mode=path.stat().st_mode & 0o777 if path.exists() else 0o666)


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2, allow_nan=False))


def say(kind: str, message: str) -> None:
    """Print an error, a warning or a note. A closed or full stderr is no reason to fail."""
    lines = ("\n" + " " * (len(kind) + 2)).join(map(printable, message.split("\n")))
    if sys.stderr is not None:
        with contextlib.suppress(OSError, ValueError):
            print(f"{kind}: {lines}", file=sys.stderr, flush=True)


def warn(message: str) -> None:
    say("warning", message)
