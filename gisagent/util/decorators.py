"""Runs each call of a function inside a context manager."""

import functools
import inspect
from collections.abc import Callable, Generator
from contextlib import AbstractContextManager
from typing import Any, TypeVar, cast

from gisagent.util.errors import UsageError
from gisagent.util.text import quoted

Function = TypeVar("Function", bound=Callable[..., Any])


def within(context: Callable[[], AbstractContextManager[object]], function: Function) -> Function:
    """Unlike `contextlib.ContextDecorator`, it covers the work of a coroutine or a generator."""
    if isinstance(function, staticmethod | classmethod):
        kind = type(function).__name__
        raise UsageError(f"a {kind} cannot be decorated. Write @{kind} above the other decorator.")
    if not callable(function) or inspect.isclass(function) or inspect.isasyncgenfunction(function):
        raise UsageError(f"{quoted(function)} cannot be decorated. Use a with block inside it.")

    def call(*arguments: Any, **keywords: Any) -> Any:
        with context():
            return function(*arguments, **keywords)

    async def await_call(*arguments: Any, **keywords: Any) -> Any:
        with context():
            return await function(*arguments, **keywords)

    def iterate(*arguments: Any, **keywords: Any) -> Generator[Any, Any, Any]:
        with context():
            return (yield from function(*arguments, **keywords))

    wrapper: Callable[..., Any] = call
    if inspect.iscoroutinefunction(function):
        wrapper = await_call
    elif inspect.isgeneratorfunction(function):
        wrapper = iterate
    return cast(Function, functools.wraps(function)(wrapper))
