"""GPU performance monitoring (Hopper and later): activity between two samples, without DCGM."""

import math
import time
from typing import Any

from gisagent.model.field import Fields, NvmlGpm

# NVML's header asks for more than this between two samples.
_MIN_SECONDS = 0.1
# The engine's activity costs 1.5 ms, and all other metrics together 0.1 ms. So while the SMs are
# as active as they were, it is kept for its row's cadence.
_ENGINE_ID, _SMS_ID = 1, 2
_STEADY = 0.01


class Gpm:
    """GPM metrics of a card, or of its GPU instance ``instance``. ``card`` is the card's handle."""

    def __init__(self, nvml: Any, card: Any, instance: int | None, fields: Fields) -> None:
        self._metrics = {n: row.nvml for n, row in fields.items() if isinstance(row.nvml, NvmlGpm)}
        self._nvml, self._card, self._instance = nvml, card, instance
        self._samples: list[Any] = []
        self._requests: dict[tuple[str, ...], Any] = {}
        by_id = {metric.id: name for name, metric in self._metrics.items()}
        self._engine, self._sms = by_id.get(_ENGINE_ID, ""), by_id.get(_SMS_ID, "")
        self._cheap = tuple(name for name in self._metrics if name != self._engine)
        # A little less, so that a read at that very cadence is always a new one.
        self._engine_seconds = 0.9 * fields[self._engine].cadence if self._engine else 0
        # When the engine's activity was last asked for, and the SMs' activity at that time.
        self._engine_asked = (-math.inf, math.nan)
        self._sampled: float | None = None
        self._values: dict[str, float] = {}
        try:
            self.supported = bool(nvml.nvmlGpmQueryDeviceSupport(card).isSupportedDevice)
        except (nvml.NVMLError, AttributeError):
            self.supported = False

    def read(self) -> dict[str, float]:
        now = time.monotonic()
        if self.supported and (self._sampled is None or now - self._sampled > _MIN_SECONDS):
            try:
                self._sample()
                self._values = {} if self._sampled is None else self._between_samples(now)
                self._sampled = now
            except self._nvml.NVMLError:
                self._values, self._sampled = {}, None
        return self._values

    def _sample(self) -> None:
        nvml = self._nvml
        while len(self._samples) < 2:
            self._samples.append(nvml.nvmlGpmSampleAlloc())
        self._samples.reverse()
        if self._instance is None:
            nvml.nvmlGpmSampleGet(self._card, self._samples[1])
        else:
            nvml.nvmlGpmMigSampleGet(self._card, self._instance, self._samples[1])

    def _between_samples(self, now: float) -> dict[str, float]:
        values = self._ask(self._cheap) if self._cheap else {}
        if not self._engine:
            return values
        (then, sms_then), sms = self._engine_asked, values.get(self._sms, math.nan)
        steady = abs(sms - sms_then) < _STEADY * sms and now - then < self._engine_seconds
        if steady and self._engine in self._values:
            return values | {self._engine: self._values[self._engine]}
        self._engine_asked = now, sms
        return values | self._ask((self._engine,))

    def _ask(self, names: tuple[str, ...]) -> dict[str, float]:
        if (request := self._requests.get(names)) is None:
            request = self._requests[names] = self._nvml.c_nvmlGpmMetricsGet_t()
            request.version = self._nvml.NVML_GPM_METRICS_GET_VERSION
            request.numMetrics = len(names)
            for name, slot in zip(names, request.metrics, strict=False):
                slot.metricId = self._metrics[name].id
        request.sample1, request.sample2 = self._samples
        self._nvml.nvmlGpmMetricsGet(request)
        return {
            name: slot.value * self._metrics[name].scale
            for name, slot in zip(names, request.metrics, strict=False)
            if slot.nvmlReturn == 0
        }
