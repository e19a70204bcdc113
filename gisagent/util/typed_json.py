"""Frozen values to JSON and back, by their type hints: a new key is one line of a class."""

import dataclasses
import math
import types
import typing
from array import array
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cache
from typing import Any, Literal, TypeVar

# No figure comes near it, and sums and products of such numbers stay finite.
MAX_NUMBER = 1e30
MAX_SERIES_POINTS = 4_096

T = TypeVar("T")
Decoder = Callable[[Any], Any]


class ShapeError(ValueError):
    """JSON that is not of the type asked for."""

    path = ""

    def __str__(self) -> str:
        return f"{self.path.lstrip('.') or 'it'} {self.args[0]}"


def encode(value: Any, skipped: Collection[str] = ()) -> Any:
    """Plain JSON values, without the ``skipped`` attributes. NaN becomes null."""
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, array):
        return [item if math.isfinite(item) else None for item in value]
    if isinstance(value, Mapping):
        return {str(key): encode(item, skipped) for key, item in value.items()}
    if isinstance(value, Sequence):
        return [encode(item, skipped) for item in value]
    keys = value.__dataclass_fields__
    return {key: encode(getattr(value, key), skipped) for key in keys if key not in skipped}


def decode(kind: type[T], data: object) -> T:
    """Raises `ShapeError`. Unknown keys are passed over: later releases may add some."""
    return typing.cast(T, _decoder(typing.cast(Any, kind))(data))


@cache
def _decoder(hint: Any) -> Decoder:
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin in (types.UnionType, typing.Union):
        inner = _decoder(arguments[0])
        return lambda data: None if data is None else inner(data)
    if origin is Literal:
        return _checked(lambda data: data in arguments, f"one of {', '.join(arguments)}")
    if origin is tuple:
        return _tuple(_decoder(arguments[0]), None if arguments[-1] is ... else len(arguments))
    if origin is Mapping:
        return _mapping(_whole_key if arguments[0] is int else str, _decoder(arguments[1]))
    if origin is Sequence:
        return _floats
    if dataclasses.is_dataclass(hint):
        return _object(hint)
    if hint in (int, float):
        return _whole if hint is int else _number
    return _checked(lambda data: type(data) is hint, "text" if hint is str else "true or false")


def _checked(accepts: Callable[[Any], bool], what: str) -> Decoder:
    def check(data: Any) -> Any:
        if not accepts(data):
            raise ShapeError(f"is not {what}")
        return data

    return check


def _number(data: Any) -> Any:
    if type(data) in (float, int) and -MAX_NUMBER < data < MAX_NUMBER:
        return data
    raise ShapeError("is not a number in range")


def _whole(data: Any) -> int:
    if _number(data) != int(data):
        raise ShapeError("is not a whole number")
    return int(data)


def _whole_key(key: str) -> int:
    if not (key.isascii() and key.isdigit() and len(key) < 20):
        raise ShapeError("has a key that is not a whole number")
    return int(key)


def _floats(data: Any) -> Sequence[float]:
    # An array takes a quarter of a tuple's memory, and a merge may hold millions of points.
    if type(data) is not list or len(data) > MAX_SERIES_POINTS:
        raise ShapeError(f"is not a list of at most {MAX_SERIES_POINTS:,} numbers")
    return array("d", [math.nan if item is None else _number(item) for item in data])


def _tuple(item: Decoder, length: int | None) -> Decoder:
    def convert(data: Any) -> tuple[Any, ...]:
        if type(data) is not list or length not in (None, len(data)):
            raise ShapeError(f"is not a list{f' of {length}' if length else ''}")
        return tuple(map(item, data))

    return convert


def _mapping(key: Decoder, value: Decoder) -> Decoder:
    def convert(data: Any) -> dict[Any, Any]:
        if type(data) is not dict:
            raise ShapeError("is not an object")
        return {key(name): value(item) for name, item in data.items()}

    return convert


def _object(kind: Any) -> Decoder:
    hints = typing.get_type_hints(kind)
    rules = {name: (*_plain_types(hint), _decoder(hint)) for name, hint in hints.items()}
    required = [
        row.name
        for row in dataclasses.fields(kind)
        if row.default is row.default_factory is dataclasses.MISSING
    ]

    def convert(data: Any) -> Any:
        if type(data) is not dict:
            raise ShapeError("is not an object")
        values, name = {}, ""
        try:
            for name in required:
                if name not in data:
                    raise ShapeError("is missing")
            for name, item in data.items():
                if name in rules:
                    plain, numbers, decoder = rules[name]
                    # Most values are taken as they are: a call for each would double the time.
                    found = type(item)
                    fits = found in plain or (found in numbers and -MAX_NUMBER < item < MAX_NUMBER)
                    values[name] = item if fits else decoder(item)
        except ShapeError as error:
            error.path = f".{name}{error.path}"
            raise
        return kind(**values)

    return convert


def _plain_types(hint: Any) -> tuple[set[type], set[type]]:
    """The types that fit as they are, and those that fit when in range."""
    union = typing.get_origin(hint) in (types.UnionType, typing.Union)
    kinds = set(typing.get_args(hint) if union else [hint])
    return kinds & {str, bool, types.NoneType}, {int, float} if float in kinds else kinds & {int}
