"""The daemon's logging callback. The command that starts the daemon chooses the destination."""

from collections.abc import Callable
from typing import Literal

Level = Literal["debug", "info", "warning", "error"]
Log = Callable[[Level, str], None]


def describe_fault(error: Exception) -> str:
    """An unexpected exception in one line, with the file and line number for a bug report."""
    trace = error.__traceback__
    while trace is not None and trace.tb_next is not None:
        trace = trace.tb_next
    place = f" at {trace.tb_frame.f_code.co_filename}:{trace.tb_lineno}" if trace else ""
    return f"{type(error).__name__}: {error}{place}"
