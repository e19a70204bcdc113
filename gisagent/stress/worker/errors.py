"""The errors that an engine raises for the parent to explain."""

from __future__ import annotations

import contextlib
import sys
from typing import Iterator, Literal

from .protocol import Failed


class UnsupportedError(Exception):
    """This card or this engine cannot do what was asked, through no fault of the card."""


class WrongResultError(Exception):
    pass


class StartError(Exception):
    """An engine did not start, which says nothing about the card."""

    def __init__(self, failure: Failed) -> None:
        super().__init__(failure.text)
        self.failure = failure


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"


def as_failure(error: Exception) -> Failed:
    return error.failure if isinstance(error, StartError) else Failed("run", describe(error))


@contextlib.contextmanager
def starting(stage: Literal["import", "start"]) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise StartError(Failed(stage, describe(error), sys.executable)) from error
