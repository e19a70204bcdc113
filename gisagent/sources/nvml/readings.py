"""Reads fields from one card or MIG slice through NVML."""

from collections.abc import Callable, Iterable
from functools import partial
from types import SimpleNamespace
from typing import Any

from gisagent.model.field import Fields, NvmlCall, NvmlGpm, NvmlText, NvmlValue, scaled
from gisagent.sources.nvml import status
from gisagent.sources.nvml.binding import LOST, UNSUPPORTED
from gisagent.sources.nvml.gpm import Gpm
from gisagent.sources.nvml.nvlink import NvLinks
from gisagent.sources.nvml.polled import Poll, polled
from gisagent.sources.nvml.texts import read_text
from gisagent.sources.nvml.values import read_values

# The reply of a call that gave an error other than "not supported".
_FAILED = object()
# DCGM leaves out NVML's mode 1, which no driver has any more.
_COMPUTE_MODES = {0: 0, 2: 1, 3: 2}


class CardLostError(Exception):
    """The card is lost. The argument is the reason."""


class Reader:
    def __init__(
        self, nvml: Any, handle: Any, card: Any, instance: int | None, fields: Fields
    ) -> None:
        self._nvml, self.handle, self._fields = nvml, handle, fields
        self._card, self._instance = card, instance
        self._gpm: Gpm | None = None
        self._memory_version = getattr(nvml, "nvmlMemory_v2", None)
        links = NvLinks(nvml, handle)
        self._adapted: dict[str, Callable[..., Any]] = {
            "FieldValues": partial(read_values, nvml, handle),
            "MemoryInfo": self._memory,
            "CudaComputeCapability": self._capability,
            "ComputeMode": lambda: _COMPUTE_MODES.get(nvml.nvmlDeviceGetComputeMode(handle)),
            "Count": lambda: nvml.nvmlDeviceGetCount(),
            "ConfComputeState": lambda: nvml.nvmlSystemGetConfComputeState(),
            "CudaDriverVersion": lambda: nvml.nvmlSystemGetCudaDriverVersion(),
            "Text": partial(read_text, nvml, handle),
            "NvLinkState": links.states,
            "NvLinkSpeed": links.speed,
            "NvLinkErrorCounter": links.error_counter,
            "NvLinkErrorField": links.error_field,
            "NvLinkBitErrorRate": links.bit_error_rate,
            "GridLicensableFeatures": self._licence,
            "GpuFabricInfo": partial(status.read_fabric, nvml, handle),
            "ValidateInforom": partial(status.inforom_is_corrupt, nvml, handle),
            **{name: partial(status.read_status, nvml, handle, name) for name in status.REPLIES},
        }

    def read(self, names: Iterable[str]) -> tuple[dict[str, float], set[str]]:
        """The supported readings, in our units and not yet validated, and those that failed."""
        values: dict[str, float] = {}
        failed: set[str] = set()
        replies: dict[tuple[str, tuple[int, ...]], Any] = {}
        batch: dict[str, NvmlValue] = {}
        for name in names:
            how = self._fields[name].nvml
            if isinstance(how, NvmlGpm):
                self._gpm = self._gpm or Gpm(self._nvml, self._card, self._instance, self._fields)
                if name in (activity := self._gpm.read()):
                    values[name] = activity[name]
                how = None if self._gpm.supported else how.otherwise
            if isinstance(how, NvmlValue):
                batch[name] = how
            elif isinstance(how, NvmlCall):
                call = (how.function, how.arguments)
                if call not in replies:
                    replies[call] = self._call(*call)
                if replies[call] is _FAILED:
                    failed.add(name)
                elif (value := _picked(replies[call], how.pick)) is not None:
                    values[name] = scaled(value, how.scale)
        asked = [(how.id, how.scope) for how in batch.values()]
        answers = self._call("FieldValues", (asked,)) if asked else None
        if answers is _FAILED:
            return values, failed | batch.keys()
        for (name, how), (code, value) in zip(batch.items(), answers or (), strict=False):
            if not code:
                values[name] = scaled(value, how.scale)
            elif code not in UNSUPPORTED:
                failed.add(name)
        return values, failed

    def polled(self, how: NvmlCall) -> Poll:
        return polled(self._nvml, self.handle, how)

    def read_texts(self, names: Iterable[str]) -> dict[str, str]:
        rows = ((name, self._fields[name].nvml) for name in names)
        found = {n: self._call("Text", (how,)) for n, how in rows if isinstance(how, NvmlText)}
        return {name: text for name, text in found.items() if isinstance(text, str) and text}

    def _call(self, function: str, arguments: tuple[Any, ...]) -> Any:
        try:
            if function in self._adapted:
                return self._adapted[function](*arguments)
            return getattr(self._nvml, f"nvmlDeviceGet{function}")(self.handle, *arguments)
        except AttributeError:
            return None  # An old binding.
        except self._nvml.NVMLError as error:
            if error.value in LOST:
                raise CardLostError(LOST[error.value]) from None
            return None if error.value in UNSUPPORTED else _FAILED

    def _memory(self) -> Any:
        # Only v2, from driver 510, excludes the driver's reserved memory from "used".
        if self._memory_version:
            try:
                return self._nvml.nvmlDeviceGetMemoryInfo(self.handle, self._memory_version)
            except self._nvml.NVMLError_FunctionNotFound:
                self._memory_version = None
        return self._nvml.nvmlDeviceGetMemoryInfo(self.handle)

    def _capability(self) -> int:
        major, minor = self._nvml.nvmlDeviceGetCudaComputeCapability(self.handle)
        return int(10 * major + minor)

    def _licence(self) -> SimpleNamespace | None:
        reply = self._nvml.nvmlDeviceGetGridLicensableFeatures(self.handle)
        if not reply.isGridLicenseSupported:
            return None
        features = reply.gridLicensableFeatures[: reply.licensableFeaturesCount]
        return SimpleNamespace(licensed=any(feature.featureState for feature in features))


def _picked(reply: Any, pick: str | int | None) -> Any:
    if reply is None or pick is None:
        return reply
    return reply[pick] if isinstance(pick, int) else getattr(reply, pick, None)
