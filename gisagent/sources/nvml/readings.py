"""Reads fields from one card or MIG slice through NVML."""

from collections.abc import Callable, Iterable
from types import SimpleNamespace
from typing import Any

from gisagent.model.field import Fields, NvmlCall, NvmlGpm, NvmlValue, scaled
from gisagent.sources.nvml.binding import LOST
from gisagent.sources.nvml.gpm import Gpm

# The member of a field value's union, by its valueType.
_MEMBERS = ("dVal", "uiVal", "ulVal", "ullVal", "sllVal", "siVal", "usVal")
_MAX_NVLINKS = 72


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
        self._links: dict[int, int] | None = None
        self._adapted: dict[str, Callable[..., Any]] = {
            "MemoryInfo": self._memory,
            "NvLinkState": self._nvlinks,
            "NvLinkErrorCounter": self._nvlink_errors,
            "GridLicensableFeatures": self._licence,
        }

    def read(self, names: Iterable[str]) -> dict[str, float]:
        """The readings that this device supports, in our units and not yet validated."""
        values: dict[str, float] = {}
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
                if (value := _picked(replies[call], how.pick)) is not None:
                    values[name] = scaled(value, how.scale)
        return {**values, **self._field_values(batch)} if batch else values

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
            return None

    def _field_values(self, batch: dict[str, NvmlValue]) -> dict[str, float]:
        asked = [(how.id, how.scope) if how.scope else how.id for how in batch.values()]
        rows = self._call("FieldValues", (asked,)) or ()
        return {
            name: scaled(getattr(row.value, _MEMBERS[row.valueType]), how.scale)
            for (name, how), row in zip(batch.items(), rows, strict=False)
            # With ECC off, some drivers leave a row unfilled, which looks like a valid 0.
            if row.nvmlReturn == 0 and (row.timestamp or row.valueType)
            if row.valueType < len(_MEMBERS)
        }

    def _memory(self) -> Any:
        # Only v2, from driver 510, excludes the driver's reserved memory from "used".
        if self._memory_version:
            try:
                return self._nvml.nvmlDeviceGetMemoryInfo(self.handle, self._memory_version)
            except self._nvml.NVMLError_FunctionNotFound:
                self._memory_version = None
        return self._nvml.nvmlDeviceGetMemoryInfo(self.handle)

    def _nvlinks(self) -> SimpleNamespace | None:
        states = self._links = {}
        for link in range(min(_MAX_NVLINKS, self._nvml.NVML_NVLINK_MAX_LINKS)):
            try:
                states[link] = self._nvml.nvmlDeviceGetNvLinkState(self.handle, link)
            except self._nvml.NVMLError_NotSupported:
                continue
            except self._nvml.NVMLError_InvalidArgument:
                break
        up = list(states.values()).count(1)
        return SimpleNamespace(known=len(states), up=up) if states else None

    def _nvlink_errors(self, counter: int) -> int | None:
        """Sum the errors per link, as nvidia-smi does: on Hopper, NVML's totals stay at 0."""
        if self._links is None:
            self._nvlinks()
        counts = []
        for link in (link for link, state in (self._links or {}).items() if state):
            try:
                counts.append(
                    self._nvml.nvmlDeviceGetNvLinkErrorCounter(self.handle, link, counter)
                )
            except self._nvml.NVMLError_NotSupported:
                break
        return sum(counts) if counts else None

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
