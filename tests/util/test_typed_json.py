"""Both ways of decoding JSON give the same value, or an error that names the place."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

import pytest

from gisagent.util.typed_json import Points, ShapeError, decode, decode_quickly, encode


@dataclass(frozen=True)
class Part:
    count: int
    name: str | None = None


@dataclass(frozen=True)
class Whole:
    kind: Literal["a", "b"] = "a"
    ratio: float | None = None
    parts: tuple[Part, ...] = ()
    codes: Mapping[int, int] = field(default_factory=dict)
    labels: Mapping[str, str] = field(default_factory=dict)
    points: Points | None = None


def test_a_value_comes_back_whole_and_unknown_keys_are_ignored():
    data = {"kind": "b", "ratio": 1e-7, "parts": [{"count": 2, "name": "é"}], "codes": {"79": 1}}
    data |= {"labels": {"lr": "0.1"}, "points": [0.5, None]}
    later = {**data, "later": [{}]}
    for value in (decode(Whole, later), decode_quickly(Whole, json.dumps(later))):
        assert (value.parts, value.codes) == ((Part(2, "é"),), {79: 1})
        assert encode(value) == data


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ('{"parts":[{"count":1,"name":"caf\\udce9"}]}', Whole(parts=(Part(1, "caf\udce9"),))),
        ('{"parts":[{"count":5.0}]}', Whole(parts=(Part(5),))),
        ('{"ratio":1e+29,"later":1e300}', Whole(ratio=1e29)),
        ('{"labels":{"\\udce9":"\\udce9"}}', Whole(labels={"\udce9": "\udce9"})),
    ],
)
def test_unusual_json_is_left_to_the_full_decoder(text, value):
    assert decode_quickly(Whole, text) is None
    assert repr(decode(Whole, json.loads(text))) == repr(value)


@pytest.mark.parametrize(
    ("text", "place"),
    [
        *((f'{{"ratio":{n}}}', "ratio") for n in ("1e30", "-2E+300 ", "9" * 40, "NaN", '"1"')),
        ('{"kind":"c"}', "kind"),
        ('{"parts":[{}]}', "count"),
        ('{"parts":[{"count":1.5}]}', "count"),
        ('{"parts":[{"count":true}]}', "count"),
        ('{"codes":{"x":1}}', "codes"),
        ('{"points":[1e300]}', "points"),
        ('{"points":["x"]}', "points"),
        pytest.param(json.dumps({"points": [0] * 5_000}), "points", id="long"),
    ],
)
def test_a_wrong_value_is_refused_with_its_place(text, place):
    assert decode_quickly(Whole, text) is None
    with pytest.raises(ShapeError, match=place):
        decode(Whole, json.loads(text))
