"""What a healthy card should reach, worked out from what its driver reports."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from gisagent.diagnose.facts import Skip
from gisagent.health.rules import GIGATRANSFERS
from gisagent.model.connection import Connection
from gisagent.records.flops import fp32_lanes
from gisagent.util.words import scaled

# Of the expectation: less than the first is a shortfall, and less than the second a gross one.
SHORTFALL, GROSS = 0.85, 0.5
# The compute capability of the cards on which the shares below were measured: the H100 and H200.
CALIBRATED = "9.0"
MEMORY_SHARE, UNCALIBRATED_MEMORY_SHARE, PCIE_SHARE = 0.87, 0.8, 0.8
# Others' figures for eight H200s, as shares of the raw rate: a copy, and a ring all-reduce.
NVLINK_SHARE, ALL_REDUCE_SHARE = 0.82, 0.76
# Of the peak FLOP rate, on an H200: the builtin engine also folds its results. It
# depends on the driver's compiler too, so it counts as calibrated on no card.
FP32_SHARE = 0.52
# Of the highest clock. At their limit, 70 W cards such as the T4 and L4 hold only the second.
CLOCK_SHARE, SMALL_CARDS_CLOCK_SHARE = 0.7, 0.4
# Power grows faster than the clock, so a lower limit costs less than its share.
CLOCK_EXPONENT = 0.6
AT_THE_LIMIT = 0.9

Readings = Mapping[str, float]


@dataclass(frozen=True)
class Expectation:
    value: float
    basis: str
    calibrated: bool = False

    def judge(self, measured: float) -> Literal["pass", "warning", "fail"]:
        if measured >= SHORTFALL * self.value:
            return "pass"
        return "fail" if self.calibrated or measured < GROSS * self.value else "warning"


def _needed(card: Readings, name: str) -> float:
    # An expectation of zero would pass any card.
    if not card.get(name):
        raise Skip(f"the driver does not give {name}")
    return card[name]


def memory(card: Readings, capability: str | None) -> Expectation:
    width, hertz = _needed(card, "memory_bus_width_bytes"), _needed(card, "max_memory_clock_hertz")
    share = MEMORY_SHARE if capability == CALIBRATED else UNCALIBRATED_MEMORY_SHARE
    basis = f"{share:.0%} of {8 * width:.0f} bits x {hertz / 1e6:.0f} MHz x 2"
    return Expectation(share * width * hertz * 2, basis, capability == CALIBRATED)


def pcie_wire_rate(generation: int, lanes: int) -> float:
    coding = 0.8 if generation < 3 else 128 / 130
    return GIGATRANSFERS[generation] * 1e9 * lanes * coding / 8


def host_link(generation: int, lanes: int, capability: str | None) -> Expectation:
    wire = pcie_wire_rate(generation, lanes)
    basis = f"{PCIE_SHARE:.0%} of Gen{generation} x{lanes}, {scaled(wire, 'B/s')}"
    return Expectation(PCIE_SHARE * wire, basis, capability == CALIBRATED)


def nvlink(card: Readings, connection: Connection, share: float = NVLINK_SHARE) -> Expectation:
    speed = _needed(card, "nvlink_speed_bytes_per_second")
    basis = f"{share:.0%} of {connection} x {scaled(speed, 'B/s')}"
    return Expectation(share * connection.nvlinks * speed, basis)


def fp32_per_sm_clock(capability: str) -> Expectation:
    lanes = fp32_lanes(float(capability))
    return Expectation(FP32_SHARE * lanes * 2, f"{FP32_SHARE:.0%} of {lanes} fp32 lanes x 2")


def clock(card: Readings, capability: str | None, load_watts: float | None) -> Expectation:
    highest, limit = _needed(card, "max_sm_clock_hertz"), card.get("power_limit_watts")
    default = card.get("default_power_limit_watts", limit)
    # The PCIe cards of the same chip have half the power, and hold far less.
    calibrated = capability == CALIBRATED and (default or 0) >= 700
    below_limit = limit and load_watts and load_watts < AT_THE_LIMIT * limit
    share = CLOCK_SHARE if calibrated or below_limit else SMALL_CARDS_CLOCK_SHARE
    basis = f"of its highest, {highest / 1e6:.0f} MHz"
    if limit and default and limit < default:
        share *= (limit / default) ** CLOCK_EXPONENT
        basis += f", at a limit of {limit:.0f} W and not {default:.0f} W"
    return Expectation(share * highest, f"{share:.0%} {basis}", calibrated and limit == default)
