"""GPU performance monitoring (Hopper and later): activity between two samples, without DCGM."""

import time
from typing import Any

from gisagent.model.field import Fields, NvmlGpm

# NVML's header asks for more than this between two samples.
_MIN_SECONDS = 0.1


class Gpm:
    """GPM metrics of a card, or of its GPU instance ``instance``. ``card`` is the card's handle."""

    def __init__(self, nvml: Any, card: Any, instance: int | None, fields: Fields) -> None:
        self._metrics = {n: row.nvml for n, row in fields.items() if isinstance(row.nvml, NvmlGpm)}
        self._nvml, self._card, self._instance = nvml, card, instance
        self._samples: list[Any] = []
        self._request: Any = None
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
                self._values = {} if self._sampled is None else self._between_samples()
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

    def _between_samples(self) -> dict[str, float]:
        if self._request is None:
            self._request = self._nvml.c_nvmlGpmMetricsGet_t()
            self._request.version = self._nvml.NVML_GPM_METRICS_GET_VERSION
            self._request.numMetrics = len(self._metrics)
            for slot, metric in zip(self._request.metrics, self._metrics.values(), strict=False):
                slot.metricId = metric.id
        self._request.sample1, self._request.sample2 = self._samples
        self._nvml.nvmlGpmMetricsGet(self._request)
        return {
            name: slot.value * metric.scale
            for (name, metric), slot in zip(
                self._metrics.items(), self._request.metrics, strict=False
            )
            if slot.nvmlReturn == 0
        }
