"""Waiting on calls that may never return."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from concurrent.futures import TimeoutError as FutureTimeoutError
from typing import Any, TypeVar

from gisagent.model.errors import GisagentError
from gisagent.model.sighting import SourceStatus, Survey

T = TypeVar("T")


def in_background(call: Callable[..., T], *arguments: Any) -> Future[T]:
    """Not a thread pool, whose workers the interpreter waits for at exit."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(call(*arguments))
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def finishes(future: Future[Any], deadline: float) -> bool:
    """Wait until the monotonic ``deadline`` at most."""
    try:
        future.exception(max(0, deadline - time.monotonic()))
    except FutureTimeoutError:
        return False
    return True


def survey_by(future: Future[Survey], deadline: float, who: str) -> Survey:
    """A source's answer, or the source as down."""
    if not finishes(future, deadline):
        return Survey(SourceStatus("down", f"{who} does not answer"))
    try:
        return future.result()
    except GisagentError as error:
        return Survey(SourceStatus("down", f"{who} failed: {error}"))
