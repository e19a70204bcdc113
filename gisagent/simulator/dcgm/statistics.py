"""A connection's watches, and the job statistics that DCGM computes from their samples."""

import threading
import time
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from gisagent.simulator.dcgm.structs import Struct
from gisagent.simulator.dcgm.values import card_values
from gisagent.simulator.simulation import Simulation
from gisagent.simulator.spec import Card
from gisagent.sources.dcgm.blanks import FLOAT_BLANK, INT32_BLANK, INT64_BLANK

_COMPUTE_PIDS = 221
_MAX_PIDS, _MAX_XIDS = 16, 10


@dataclass(frozen=True)
class _Sample:
    time: float
    values: dict[int, float]
    # Each compute process's utilization.
    processes: dict[int, float]


class Watch:
    """A DCGM watch on one card. Samples older than the keep age are silently dropped."""

    def __init__(self, simulation: Simulation, card: Card, interval: float) -> None:
        self._simulation, self._card, self._interval = simulation, card, interval
        self._samples: deque[_Sample] = deque()
        self.fields: set[int] = set()
        self.keep = 1.0
        self.ended = threading.Event()
        threading.Thread(target=self._run, daemon=True).start()

    def between(self, start: float, end: float) -> list[_Sample]:
        return [sample for sample in self._samples.copy() if start <= sample.time <= end]

    def _run(self) -> None:
        while not self.ended.wait(self._interval):
            values = card_values(self._simulation, self._card)
            kept = {
                number: value
                for number, value in values.items()
                if number in self.fields and not isinstance(value, str)
            }
            loads = self._simulation.processes(self._card) if _COMPUTE_PIDS in self.fields else ()
            processes = {load.pid: load.utilization for load in loads if load.compute}
            self._samples.append(_Sample(time.time(), kept, processes))
            while self._samples[0].time < time.time() - self.keep - 1:
                self._samples.popleft()


def usage(gpu_id: int, samples: Sequence[_Sample], start: float, end: float, xids: int) -> Struct:
    """A ``c_dcgmGpuUsageInfo_t``."""

    def series(number: int) -> list[float]:
        return [sample.values[number] for sample in samples if number in sample.values]

    def growth(number: int) -> float:
        return values[-1] - values[0] if (values := series(number)) else INT64_BLANK

    def int_summary(number: int) -> Struct:
        # With no sample at all these are 0, not blank.
        values = series(number) or [INT32_BLANK if samples else 0]
        return _summary(values, int(sum(values) // len(values)))

    power = series(155) or [FLOAT_BLANK]
    mean_power = sum(power) / len(power)
    energy = growth(156)
    if energy == INT64_BLANK and series(155):
        energy = round(mean_power * (samples[-1].time - samples[0].time) * 1_000)
    pids = list(dict.fromkeys(pid for sample in samples for pid in sample.processes))[:_MAX_PIDS]
    return Struct(
        gpuId=gpu_id,
        startTime=round(start * 1e6),
        endTime=round(end * 1e6),
        energyConsumed=energy,
        powerUsage=_summary(power, mean_power),
        smUtilization=int_summary(203),
        memoryUtilization=int_summary(204),
        smClock=int_summary(100),
        memoryClock=int_summary(101),
        pcieReplays=max(series(202), default=INT64_BLANK),
        eccDoubleBit=max(series(311), default=INT32_BLANK),
        numXidCriticalErrors=min(xids, _MAX_XIDS),
        numComputePids=len(pids),
        computePids=[_process(pid, samples) for pid in pids],
        numGraphicsPids=0,
        graphicsPids=[],
        # It needs accounting mode.
        maxGpuMemoryUsed=0,
        powerViolationTime=growth(240),
        thermalViolationTime=growth(241),
        syncBoostTime=growth(242),
        boardLimitViolationTime=growth(243),
        lowUtilizationTime=growth(244),
        reliabilityViolationTime=growth(245),
    )


def _summary(values: Sequence[float], mean: float) -> Struct:
    return Struct(minValue=min(values), maxValue=max(values), average=mean)


def _process(pid: int, samples: Iterable[_Sample]) -> Struct:
    shares = [sample.processes[pid] for sample in samples if pid in sample.processes]
    return Struct(pid=pid, smUtil=100 * sum(shares) / len(shares), memUtil=float(INT32_BLANK))
