"""What the parent and a worker say to each other, as lines of JSON.

A load worker answers its plan with `Totals`, sends them several times a second, and takes `Duty`,
`Inject` and `Stop`. The other tasks answer their plan with `Ready`, and each order with one reply.
"""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass
from typing import Literal, Union

MARK = '{"message": '
# If torch is optional and does not start, the builtin engine goes on alone.
TorchUse = Literal["unused", "optional", "required"]
LoadState = Literal["loading", "waiting_for_torch", "finishing", "done"]


@dataclass(frozen=True)
class SimulatedCard:
    name: str = "simulated"
    capability: tuple[int, int] = (9, 0)
    sms: int = 132
    free_bytes: int = 1 << 30


@dataclass(frozen=True)
class WorkerPlan:
    task: Literal["load", "bench", "probe", "all_reduce"]
    seed: int = 0
    builtin: bool = True
    torch: TorchUse = "unused"
    # With one, the simulated engine stands in for the builtin one, and torch uses the CPU.
    simulated: SimulatedCard | None = None
    simulated_uuids: tuple[str | None, ...] = ()
    fault: str | None = None
    devices: int = 1
    # For an all-reduce. The ranks find each other through the file.
    rank: int = 0
    ranks: int = 1
    meeting_file: str = ""
    # The rest is for a load. A duration of 0 has no end.
    duration: float = 0
    dtype: str | None = None
    size: int | None = None
    units: tuple[str, ...] = ()
    memory_share: float | None = None
    memory_size: int | None = None
    memory_time: float = 0
    # If neither a share nor a size is given, and the memory is the card's own.
    usual_memory_share: float = 0.9
    # At least so many, spread over the duration, so that each pattern stays for long.
    memory_passes: int = 0
    # Workers that divide the free memory, this one among them.
    sharers: int = 1
    memory_unknown: bool = False
    # Products take about a millisecond, so that the load can pause often.
    paced: bool = False
    pulse: bool = False

    @classmethod
    def from_json(cls, text: str) -> WorkerPlan:
        values = json.loads(text)
        card = values.pop("simulated")
        return cls(**values, simulated=card and SimulatedCard(**card))


@dataclass(frozen=True)
class Duty:
    """The share of the time to work. It is repeated as a heartbeat."""

    share: float


@dataclass(frozen=True)
class Inject:
    fault: str


@dataclass(frozen=True)
class Stop:
    pass


@dataclass(frozen=True)
class Measure:
    name: str
    seconds: float
    # Devices, for a peer copy.
    source: int = 0
    target: int = 0


@dataclass(frozen=True)
class KeepCopying:
    """Load the host link until the next order."""


@dataclass(frozen=True)
class Hold:
    """Allocate this many bytes on a device, and nothing else."""

    device: int
    size: int


@dataclass(frozen=True)
class Failed:
    """Before the stage `run`, the engine has given the card no work. `late` is a slow import."""

    stage: Literal["import", "late", "start", "run"]
    text: str
    python: str = ""


@dataclass(frozen=True)
class Exited:
    """Made by the parent, with the last line that the worker printed."""

    status: int
    text: str


@dataclass(frozen=True)
class UnitCount:
    unit: str
    sms_tested: int
    sms_total: int
    checks: int
    wrong: int
    not_tested: str | None = None


@dataclass(frozen=True)
class WrongLane:
    unit: str
    sm: int | None
    warp: int
    lane: int
    seed: int
    expected: str
    got: str
    bits: str

    def describe(self) -> str:
        who = "its SMs disagree on a" if self.sm is None else f"SM {self.sm} gave a wrong"
        return (
            f"{who} {self.unit} result in lane {self.lane}: expected {self.expected}, "
            f"got {self.got} (bits {self.bits}, seed {self.seed})"
        )


@dataclass(frozen=True)
class WrongWord:
    offset: int
    expected: str
    got: str
    bits: str

    @classmethod
    def of(cls, offset: int, expected: int, got: int) -> WrongWord:
        return cls(offset, *(f"{word % 2**64:#018x}" for word in (expected, got, expected ^ got)))


@dataclass(frozen=True)
class UnitTotals:
    counts: tuple[UnitCount, ...]
    faults: tuple[WrongLane, ...] = ()
    # What went wrong with a known answer.
    unproven: str | None = None
    dtype: str | None = None
    flops_per_second: float | None = None


@dataclass(frozen=True)
class ProductTotals:
    dtype: str
    shape: tuple[int, ...]
    products: int
    flops: float
    # Of the load's time, the part that went to the products.
    seconds: float
    wrong: int
    unproven: str | None


@dataclass(frozen=True)
class MemoryTotals:
    size: int
    passes: int
    moved_bytes: float
    seconds: float
    wrong_words: int
    faults: tuple[WrongWord, ...]


@dataclass(frozen=True)
class Totals:
    # Under load.
    seconds: float
    # The longest piece of work that cannot be interrupted.
    step_seconds: float
    state: LoadState
    units: UnitTotals | None = None
    products: ProductTotals | None = None
    memory: MemoryTotals | None = None
    torch_failure: Failed | None = None
    # Until torch has started. Loading its libraries can freeze the whole worker.
    torch_pending: bool = False


@dataclass(frozen=True)
class Alive:
    """Sent every second by a load worker, even while it waits for the card."""


@dataclass(frozen=True)
class Ready:
    # The types whose speed can be measured.
    dtypes: tuple[str, ...] = ()
    torch_failure: Failed | None = None
    compute_capability: str | None = None
    # By torch's index. Old torch gives none.
    uuids: tuple[str | None, ...] = ()


@dataclass(frozen=True)
class Measured:
    rates: tuple[float, ...]
    began: float
    ended: float
    engine: str = ""
    # From when the card's power reading is that of this work, if not after the driver's usual lag.
    settled: float | None = None
    # FLOP in each clock cycle of the slowest SM.
    per_sm_clock: float | None = None


@dataclass(frozen=True)
class Wrong:
    text: str


@dataclass(frozen=True)
class Unsupported:
    pass


@dataclass(frozen=True)
class Refused:
    """An order raised this error, and the worker goes on."""

    text: str


@dataclass(frozen=True)
class Accepted:
    pass


Order = Union[Duty, Inject, Stop, Measure, KeepCopying, Hold]
Reply = Union[Failed, Exited, Totals, Alive, Ready, Measured, Wrong, Unsupported, Refused, Accepted]


def to_line(message: Order | Reply) -> str:
    return json.dumps({"message": type(message).__name__, **asdict(message)}) + "\n"
