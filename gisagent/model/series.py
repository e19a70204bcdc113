"""Readings over time, as a record keeps them for its plots."""

from collections.abc import Mapping
from dataclasses import dataclass

from gisagent.util.typed_json import Points


@dataclass(frozen=True)
class Series:
    """One value for each step from its owner's start. NaN is a gap."""

    step_seconds: float
    values: Mapping[str, Points]
