"""Verdicts, and the results of stress runs and benchmarks."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Literal

from gisagent.model.connection import Connection
from gisagent.model.health import Action

Result = Literal["pass", "fail", "inconclusive"]
WORST_FIRST: tuple[Result, ...] = ("fail", "inconclusive", "pass")


@dataclass(frozen=True)
class Reason:
    """A reason for a verdict, or a finding."""

    code: str
    message: str
    next_step: str
    # Of the GPU that it concerns. A GPU's own verdict leaves them out.
    host: str | None = None
    uuid: str | None = None


@dataclass(frozen=True)
class Verdict:
    """``reasons`` say why it is not a pass; ``warnings`` change no result."""

    result: Result
    reasons: tuple[Reason, ...] = ()
    warnings: tuple[Reason, ...] = ()

    @classmethod
    def worst(cls, verdicts: Iterable["Verdict"]) -> "Verdict":
        """The worst result, with every reason. No verdict at all is no pass."""
        ordered = sorted(verdicts, key=lambda verdict: WORST_FIRST.index(verdict.result))
        return cls(
            ordered[0].result if ordered else "inconclusive",
            tuple(dict.fromkeys(reason for each in ordered for reason in each.reasons)),
            tuple(dict.fromkeys(warning for each in ordered for warning in each.warnings)),
        )


@dataclass(frozen=True)
class CheckResult:
    """One check of `diag` on one card."""

    name: str
    result: Literal["pass", "warning", "fail", "skipped"]
    value: float | None = None
    expected: float | None = None
    unit: str | None = None
    # Where the expectation comes from, or what was looked at. If it was skipped, why.
    basis: str = ""
    # Of a warning or a failure.
    message: str | None = None
    next_step: str | None = None
    action: Action = "none"


@dataclass(frozen=True)
class UnitResult:
    unit: str
    sms_tested: int
    sms_total: int
    # Checksums that were put to the vote, and those that lost it.
    checks: int
    wrong: int
    # Why it did not run.
    not_tested: str | None = None


@dataclass(frozen=True)
class UnitFault:
    unit: str
    # None if the vote cannot tell which SM is wrong.
    sm: int | None
    warp: int
    lane: int
    seed: int
    # The lane's checksum in hexadecimal, and the bits in which the two differ.
    expected: str
    got: str
    bits: str


@dataclass(frozen=True)
class MemoryFault:
    # In bytes, within the tested memory.
    offset: int
    expected: str
    got: str
    bits: str


@dataclass(frozen=True)
class StressResult:
    # This and the next three are of torch's products.
    dtype: str | None = None
    # The product's M, K and N.
    shape: tuple[int, ...] = ()
    flops_per_second: float | None = None
    products_checked: int | None = None
    wrong_results: int | None = None
    memory_tested_bytes: int | None = None
    memory_bytes_per_second: float | None = None
    memory_errors: int | None = None
    # The mean under load, without the worker's start.
    load_power_watts: float | None = None
    load_sm_clock_hertz: float | None = None
    # A card that was held to a target is not ranked.
    target_utilization_ratio: float | None = None
    target_power_watts: float | None = None
    # The mean of what was held, from five seconds into the load.
    held_utilization_ratio: float | None = None
    held_power_watts: float | None = None
    load_seconds: float | None = None
    # Patterns that were written to all the tested memory and read back.
    memory_passes: int | None = None
    # Where the load would have been stopped.
    max_temperature_limit_celsius: float | None = None
    units: tuple[UnitResult, ...] = ()
    # Only the first ones.
    faults: tuple[UnitFault, ...] = ()
    memory_faults: tuple[MemoryFault, ...] = ()
    # The builtin engine's speed in one unit, when it runs them all.
    builtin_dtype: str | None = None
    builtin_flops_per_second: float | None = None
    seed: int | None = None
    pulsed: bool = False
    # Of ``load_seconds``.
    product_seconds: float | None = None

    @property
    def has_errors(self) -> bool:
        return bool(self.wrong_results or self.memory_errors)

    def speed(self) -> tuple[str | None, float | None]:
        """The type and the FLOP/s by which the card is compared: torch's, if it had products."""
        if self.dtype:
            return self.dtype, self.flops_per_second
        return self.builtin_dtype, self.builtin_flops_per_second


@dataclass(frozen=True)
class Rate:
    """A measured speed, in the unit of the key that holds it."""

    value: float
    spread_ratio: float | None = None
    # FLOP or bytes for each joule.
    per_joule: float | None = None
    # "builtin", "torch" or "simulated".
    engine: str | None = None
    # FLOP in each clock cycle of the slowest SM, where the engine counts cycles.
    per_sm_clock: float | None = None


@dataclass(frozen=True)
class BenchResult:
    """A measurement that failed is absent."""

    # By type, such as "bf16".
    flops_per_second: Mapping[str, Rate] = field(default_factory=dict)
    memory_bytes_per_second: Rate | None = None
    host_to_device_bytes_per_second: Rate | None = None
    device_to_host_bytes_per_second: Rate | None = None
    # By the receiving GPU's UUID.
    peer_bytes_per_second: Mapping[str, Rate] = field(default_factory=dict)
    # The PCIe link under load, and the best that it could be.
    pcie_link_generation: int | None = None
    pcie_link_max_generation: int | None = None
    pcie_link_width: int | None = None
    pcie_link_max_width: int | None = None
    # By the other GPU's UUID.
    connections: Mapping[str, Connection] = field(default_factory=dict)
    # Bus bandwidth, as nccl-tests defines it.
    all_reduce_bytes_per_second: Rate | None = None
    compute_capability: str | None = None
