"""Estimates a card's FLOP/s from the activity of its pipes."""

from collections.abc import Mapping
from typing import NamedTuple

from gisagent.model.health import SLOWDOWN_BITS


class _Sm(NamedTuple):
    # FLOP in a clock cycle, at full activity.
    fp64: int
    tensor_16_bit: int
    tensor_fp64: int


# By compute capability, from NVIDIA's data sheets: the data-centre chips that report activity.
_SMS = {
    7.0: _Sm(64, 1_024, 0),
    8.0: _Sm(64, 2_048, 128),
    9.0: _Sm(128, 4_096, 256),
    10.0: _Sm(128, 8_192, 128),
}
# At its power limit, Hopper's tensor cores get this share of the clock that it reports. Without it,
# the estimate was 8% too high on an H100 and 10% on an H200; below the limit, only 2.5%.
_HELD_CLOCK = 0.93


def fp32_lanes(capability: float) -> int:
    """Of one SM. Unlike its fp64 and tensor cores, they are alike in all cards of a capability."""
    return 64 if capability in (6.0, 7.0, 7.2, 7.5, 8.0) else 128


def estimate_flops(readings: Mapping[str, float]) -> float | None:
    """Of the pipe that does the most. No counter tells TF32 or fp8 from the 16-bit types."""
    sm = _SMS.get(readings.get("compute_capability", 0))
    try:
        tensor, fp32 = readings["tensor_activity_ratio"], readings["fp32_activity_ratio"]
        core_cycles = readings["cuda_cores"] * readings["sm_clock_hertz"]
    except KeyError:
        return None
    if sm is None:
        return None
    lanes = fp32_lanes(readings["compute_capability"])
    doubles = readings.get("tensor_fp64_activity_ratio", 0)
    capped = int(readings.get("clock_event_reasons", 0)) & SLOWDOWN_BITS["power"]
    held = _HELD_CLOCK if capped and readings["compute_capability"] == 9.0 else 1
    per_cycle = max(
        (tensor - doubles) * sm.tensor_16_bit * held,
        doubles * sm.tensor_fp64,
        fp32 * lanes * 2,
        readings.get("fp64_activity_ratio", 0) * sm.fp64,
    )
    return per_cycle * core_cycles / lanes
