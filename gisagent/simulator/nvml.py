"""Simulates libnvidia-ml for the real pynvml: C-style functions that fill ctypes arguments."""

import ctypes
import os
import signal
import struct
import threading
import time
from collections.abc import Callable
from typing import Any

from gisagent.simulator import nvlink
from gisagent.simulator import nvml_tables as tables
from gisagent.simulator.simulation import Simulation
from gisagent.simulator.spec import Card, Fault, Slice

INVALID, UNSUPPORTED, NOT_FOUND, TOO_SMALL, NO_DRIVER, TIMEOUT = 2, 3, 6, 7, 9, 10
CORRUPTED_INFOROM, LOST, MISMATCH, WRONG_VERSION, UNKNOWN = 14, 15, 18, 25, 999
NO_INSTANCE = 0xFFFFFFFF
_FAULTS_OF_EVERY_CALL = frozenset(
    ("hang", "driver_hang", "crash", "lost", "vanished", "no_driver", "no_access", "repartition")
)


class _NvmlError(Exception):
    """Carries an NVML error code out of a call."""


class SimulatedNvml:
    """A simulated NVML. Like a ctypes library, it raises AttributeError for a missing function."""

    def __init__(self, simulation: Simulation) -> None:
        self._simulation = simulation
        self._cards: list[Card] = []
        # A handle is a position in this list, from 1.
        self._handles: list[tuple[Card, Slice | None]] = []
        self._allocating = threading.Lock()
        # For each registered card: its handle, UUID, source of new faults, and queued XIDs.
        self._event_sets: list[list[tuple[int, str, Callable[[], list[Fault]], list[Fault]]]] = []
        self._crashes = simulation.follow("crash", since=time.monotonic())
        self._gpm_samples: list[dict[str, float]] = []
        # Some drivers leave ECC rows unfilled. DCGM works around it, but does not say which.
        self._leaves_ecc_rows = simulation.spec.driver_major < 470

    def __getattr__(self, symbol: str) -> Callable[..., int]:
        name = symbol.removeprefix("nvml")
        stem = name.removeprefix("DeviceGet")
        if self._simulation.spec.driver_major < tables.first_driver(stem):
            raise AttributeError(symbol)
        if stem in tables.SCALARS:
            method: Any = lambda *arguments: self._scalar(stem, *arguments)  # noqa: E731
        elif stem in tables.IDENTITY:
            method = lambda *arguments: self._identity(stem, *arguments)  # noqa: E731
        elif stem in tables.STRUCTS:
            method = lambda *arguments: self._struct(stem, *arguments)  # noqa: E731
        elif "RunningProcesses" in stem:
            method = lambda *arguments: self._processes(stem, *arguments)  # noqa: E731
        else:
            method = object.__getattribute__(self, f"_{stem.partition('_v')[0]}")

        def call(*arguments: Any) -> int:
            try:
                method(*map(_unwrapped, arguments))
            except _NvmlError as error:
                return int(error.args[0])
            return 0

        return call

    def _device(self, handle: Any) -> tuple[Card, Slice | None]:
        card, part = self._handles[_address(handle) - 1]
        simulation = self._simulation
        if not simulation.has_had(_FAULTS_OF_EVERY_CALL):
            return card, part
        simulation.wait_out_hang(card.uuid)
        if self._crashes():
            os.kill(os.getpid(), signal.SIGSEGV)
        if any(simulation.faults(kind, card.uuid) for kind in ("lost", "vanished", "no_driver")):
            raise _NvmlError(LOST)
        if simulation.faults("no_access", card.uuid):
            raise _NvmlError(UNKNOWN)
        if simulation.faults("repartition", card.uuid):
            card = next(now for now in simulation.present_cards() if now.uuid == card.uuid)
        if part and part not in card.slices:
            raise _NvmlError(NOT_FOUND)
        return card, part

    def _handle(self, out: Any, card: Card, part: Slice | None) -> None:
        with self._allocating:
            if (card, part) not in self._handles:
                self._handles.append((card, part))
            _point(out, self._handles.index((card, part)) + 1)

    def _readings(self, handle: Any, *asked: str) -> dict[str, float]:
        """All the device's readings. The call fails if one of those ``asked`` for is to fail."""
        card, part = self._device(handle)
        simulation = self._simulation
        for name, code in simulation.failing(card).items():
            if name in asked:
                raise _NvmlError(code)
        return simulation.slice_readings(card, part) if part else simulation.readings(card)

    def _reading(self, handle: Any, name: str, scale: float = 1) -> int:
        return round(_known(self._readings(handle, name), name) * scale)

    def _scalar(self, stem: str, handle: Any, *arguments: Any) -> None:
        names, scale = tables.SCALARS[stem]
        if isinstance(names, dict):
            names, arguments = names[arguments[0].value], arguments[1:]
        arguments[0].value = self._reading(handle, names, scale)

    def _struct(self, stem: str, handle: Any, out: Any) -> None:
        version, members = tables.STRUCTS[stem]
        values = self._readings(handle, *members)
        if version and struct.unpack_from("I", out)[0] != version:
            raise _NvmlError(WRONG_VERSION)
        if values.keys().isdisjoint(members):
            raise _NvmlError(UNSUPPORTED)
        for name, (offset, form) in members.items():
            wrapped = round(values.get(name, 0)) % 256 ** struct.calcsize(form)
            struct.pack_into(form.upper(), out, offset, wrapped)

    def _identity(self, stem: str, handle: Any, out: Any, size: Any = None) -> None:
        value = getattr(self._device(handle)[0], tables.IDENTITY[stem])
        if value is None:
            raise _NvmlError(UNSUPPORTED)
        out.value = value if size is None else value.encode(errors="replace")[: len(out) - 1]

    def _CudaComputeCapability(self, handle: Any, major: Any, minor: Any) -> None:
        major.value, minor.value = divmod(self._reading(handle, "compute_capability", 10), 10)

    def _PowerManagementLimitConstraints(self, handle: Any, least: Any, most: Any) -> None:
        least.value = self._reading(handle, "min_power_limit_watts", 1e3)
        most.value = self._reading(handle, "max_power_limit_watts", 1e3)

    def _EccMode(self, handle: Any, current: Any, pending: Any) -> None:
        current.value = self._reading(handle, "ecc_mode")
        pending.value = self._reading(handle, "pending_ecc_mode")

    def _ComputeMode(self, handle: Any, out: Any) -> None:
        out.value = (0, 2, 3)[min(2, self._reading(handle, "compute_mode"))]

    def _InforomVersion(self, handle: Any, part: Any, out: Any, size: Any) -> None:
        self._inforom(handle, ("oem", "ecc", "power")[part.value], out)

    def _InforomImageVersion(self, handle: Any, out: Any, size: Any) -> None:
        self._inforom(handle, "image", out)

    def _inforom(self, handle: Any, part: str, out: Any) -> None:
        if part not in (versions := self._device(handle)[0].inforom):
            raise _NvmlError(UNSUPPORTED)
        out.value = versions[part].encode()

    def _DeviceValidateInforom(self, handle: Any) -> None:
        if self._reading(handle, "inforom_corrupt"):
            raise _NvmlError(CORRUPTED_INFOROM)

    def _InitWithFlags(self, flags: int = 0) -> None:
        self._simulation.wait_for_driver()
        for kind, code in (("no_driver", NO_DRIVER), ("version_mismatch", MISMATCH)):
            if self._simulation.faults(kind):
                raise _NvmlError(code)
        if any(fault.uuid is None for fault in self._simulation.faults("no_access")):
            raise _NvmlError(UNKNOWN)
        # The library counts the cards once, here.
        self._cards = self._simulation.visible_cards()

    _Init = _InitWithFlags

    def _Shutdown(self) -> None:
        self._cards = []

    def _SystemGetDriverVersion(self, out: Any, size: Any) -> None:
        out.value = self._simulation.spec.driver_version.encode()

    def _SystemGetNVMLVersion(self, out: Any, size: Any) -> None:
        spec = self._simulation.spec
        out.value = f"{spec.cuda_version // 1_000}.{spec.driver_version}".encode()

    def _SystemGetCudaDriverVersion(self, out: Any) -> None:
        out.value = self._simulation.spec.cuda_version

    def _SystemGetConfComputeState(self, out: Any) -> None:
        out.ccFeature = 0

    def _Count(self, out: Any) -> None:
        out.value = len(self._cards)

    def _HandleByIndex(self, index: Any, out: Any) -> None:
        self._handle(out, self._cards[index.value], None)
        self._device(out)

    def _UUID(self, handle: Any, out: Any, size: Any) -> None:
        card, part = self._device(handle)
        out.value = (part.uuid if part else card.nvml_uuid).encode()

    def _Name(self, handle: Any, out: Any, size: Any) -> None:
        card, part = self._device(handle)
        name = f"{card.name} MIG {part.profile}" if part else card.name
        out.value = name.encode(errors="surrogateescape")[: len(out) - 1]

    def _PciInfo(self, handle: Any, out: Any) -> None:
        card = self._device(handle)[0]
        if card.integrated:
            raise _NvmlError(UNSUPPORTED)
        bus_id = card.bus_id
        out.domain, out.bus, out.device, _ = bus_id.numbers
        out.busId = bus_id.upper().zfill(16).encode()

    def _MinorNumber(self, handle: Any, out: Any) -> None:
        out.value = self._device(handle)[0].minor

    def _MigMode(self, handle: Any, current: Any, pending: Any) -> None:
        card = self._device(handle)[0]
        if not card.slices and not card.gpm:
            raise _NvmlError(UNSUPPORTED)
        current.value = pending.value = bool(card.slices)

    def _MaxMigDeviceCount(self, handle: Any, out: Any) -> None:
        out.value = 7 if self._device(handle)[0].slices else 0

    def _MigDeviceHandleByIndex(self, handle: Any, index: Any, out: Any) -> None:
        card = self._device(handle)[0]
        if index.value >= len(card.slices):
            raise _NvmlError(NOT_FOUND)
        self._handle(out, card, card.slices[index.value])

    def _slice(self, handle: Any) -> Slice:
        part = self._device(handle)[1]
        if part is None:
            raise _NvmlError(INVALID)
        return part

    def _GpuInstanceId(self, handle: Any, out: Any) -> None:
        out.value = self._slice(handle).gpu_instance_id

    def _ComputeInstanceId(self, handle: Any, out: Any) -> None:
        out.value = self._slice(handle).compute_instance_id

    def _MemoryInfo(self, handle: Any, out: Any) -> None:
        parts = ("total", "free", "used", "reserved")
        values = self._readings(handle, *(f"memory_{part}_bytes" for part in parts))
        out.total = int(_known(values, "memory_total_bytes"))
        out.free = int(_known(values, "memory_free_bytes"))
        used, reserved = _known(values, "memory_used_bytes"), values.get("memory_reserved_bytes", 0)
        if hasattr(out, "reserved"):
            out.used, out.reserved = int(used), int(reserved)
        else:
            out.used = int(used + reserved)

    def _UtilizationRates(self, handle: Any, out: Any) -> None:
        out.gpu = self._reading(handle, "utilization_ratio", 100)
        out.memory = self._reading(handle, "memory_utilization_ratio", 100)

    def _NvLinkState(self, handle: Any, link: int, out: Any) -> None:
        if link >= self._reading(handle, "nvlink_links"):
            raise _NvmlError(INVALID)
        out.value = link < self._reading(handle, "nvlink_links_up")

    def _NvLinkRemotePciInfo(self, handle: Any, link: int, out: Any) -> None:
        out.bus = nvlink.SWITCH_BUS

    def _P2PStatus(self, handle: Any, other: Any, way: int, out: Any) -> None:
        linked = all(self._readings(each).get("nvlink_links_up") for each in (handle, other))
        out.value = 0 if linked else nvlink.P2P_UNSUPPORTED

    def _TopologyCommonAncestor(self, handle: Any, other: Any, out: Any) -> None:
        # The upper half of the buses is the second CPU's.
        cpus = {self._device(each)[0].bus_id.numbers[1] >> 7 for each in (handle, other)}
        out.value = 30 if len(cpus) == 1 else 50

    def _NvLinkErrorCounter(self, handle: Any, link: int, counter: int, out: Any) -> None:
        out.value = self._link_errors(
            handle, f"{tables.NVLINK_ERRORS[counter]}_nvlink_errors", link
        )

    def _link_errors(self, handle: Any, name: str, link: int) -> int:
        values = self._readings(handle, name)
        count = nvlink.link_errors(self._device(handle)[0], values, _known(values, name), link)
        if count is None:
            raise _NvmlError(UNSUPPORTED)
        return count

    def _link_field(self, handle: Any, row: Any) -> None:
        try:
            if name := tables.LINK_RATE_FIELDS.get(row.fieldId):
                value = nvlink.packed_rate(_known(self._readings(handle, name), name))
            else:
                name = tables.LINK_ERROR_FIELDS[row.fieldId]
                value = self._link_errors(handle, name, row.scopeId)
            row.nvmlReturn, row.valueType, row.value.ullVal = 0, 3, value
        except _NvmlError as error:
            row.nvmlReturn = error.args[0]

    def _GridLicensableFeatures(self, handle: Any, out: Any) -> None:
        licensed = self._readings(handle, "vgpu_licensed").get("vgpu_licensed")
        out.isGridLicenseSupported = out.licensableFeaturesCount = licensed is not None
        out.gridLicensableFeatures[0].featureState = bool(licensed)

    def _FieldValues(self, handle: Any, count: Any, rows: Any) -> None:
        values, failing = self._readings(handle), self._simulation.failing(self._device(handle)[0])
        for row in rows:
            if row.fieldId in tables.LINK_ERROR_FIELDS or row.fieldId in tables.LINK_RATE_FIELDS:
                self._link_field(handle, row)
                continue
            name, scale = tables.FIELD_VALUES.get(row.fieldId, ("", 1))
            if name not in values and row.fieldId in (3, 4, 5, 6) and self._leaves_ecc_rows:
                continue
            row.nvmlReturn = failing.get(name, 0 if name in values else UNSUPPORTED)
            # As with the real library, the unused bytes of the union hold garbage.
            row.value.ullVal = 0xDEAD_0000_0000
            if row.fieldId in tables.NARROW_FIELD_VALUES:
                row.valueType, row.value.uiVal = 1, round(values.get(name, 0) * scale)
            else:
                row.valueType, row.value.ullVal = 3, round(values.get(name, 0) * scale)

    def _processes(self, stem: str, handle: Any, count: Any, out: Any) -> None:
        card, part = self._device(handle)
        loads = [
            load
            for load in self._simulation.processes(card)
            if stem.startswith("Compute" if load.compute else "Graphics")
            and (part is None or load.uuid == part.uuid)
        ]
        capacity, count.value = count.value, len(loads)
        if capacity < len(loads):
            raise _NvmlError(TOO_SMALL)
        layout = tables.process_layout(stem, self._simulation.spec.driver_version)
        for position, load in enumerate(loads):
            record = struct.pack("I4xQIIQ", load.pid, load.memory_bytes, *[NO_INSTANCE] * 2, 0)
            ctypes.memmove(ctypes.addressof(out) + position * layout, record, layout)

    def _ProcessUtilization(self, handle: Any, rows: Any, count: Any, since: Any) -> None:
        card = self._device(handle)[0]
        if card.slices:
            raise _NvmlError(UNSUPPORTED)
        loads = [load for load in self._simulation.processes(card) if load.utilization]
        capacity, count.value = count.value, len(loads)
        if not loads or capacity < len(loads):
            raise _NvmlError(TOO_SMALL if loads else NOT_FOUND)
        for row, load in zip(rows, loads, strict=False):
            row.pid, row.timeStamp = load.pid, time.time_ns() // 1_000
            row.smUtil, row.memUtil = round(100 * load.utilization), round(23 * load.utilization)

    def _EventSetCreate(self, out: Any) -> None:
        with self._allocating:
            self._event_sets.append([])
            _point(out, len(self._event_sets))

    def _DeviceRegisterEvents(self, handle: Any, types: Any, events: Any) -> None:
        new_faults = self._simulation.follow("xid", since=time.monotonic())
        card = self._device(handle)[0]
        self._event_sets[_address(events) - 1].append((_address(handle), card.uuid, new_faults, []))

    def _EventSetWait(self, events: Any, out: Any, milliseconds: Any) -> None:
        for handle, uuid, new_faults, queue in self._event_sets[_address(events) - 1]:
            queue += [fault for fault in new_faults() if fault.uuid in (None, uuid)]
            if queue:
                details = queue.pop(0).details
                out.eventType, out.eventData = 0x8, details["code"]
                instance = details.get("instance")
                out.gpuInstanceId = NO_INSTANCE if instance is None else instance
                out.computeInstanceId = NO_INSTANCE
                _point(out.device, handle)
                return
        time.sleep(milliseconds.value / 1_000)
        raise _NvmlError(TIMEOUT)

    def _GpmQueryDeviceSupport(self, handle: Any, out: Any) -> None:
        out.isSupportedDevice = self._device(handle)[0].gpm

    def _GpmSampleAlloc(self, out: Any) -> None:
        with self._allocating:
            self._gpm_samples.append({})
            _point(out, len(self._gpm_samples))

    def _GpmSampleFree(self, sample: Any) -> None:
        self._gpm_samples[_address(sample) - 1] = {}

    def _GpmSampleGet(self, handle: Any, sample: Any) -> None:
        self._gpm_samples[_address(sample) - 1] = self._readings(handle)

    def _GpmMigSampleGet(self, handle: Any, instance: int, sample: Any) -> None:
        card = self._device(handle)[0]
        part = next((part for part in card.slices if part.gpu_instance_id == instance), None)
        if part is None:
            raise _NvmlError(INVALID)
        self._gpm_samples[_address(sample) - 1] = self._simulation.slice_readings(card, part)

    def _GpmMetricsGet(self, request: Any) -> None:
        values = self._gpm_samples[_address(request.sample2) - 1]
        for metric in request.metrics[: request.numMetrics]:
            name, scale = tables.GPM_METRICS.get(metric.metricId, ("", 1))
            metric.nvmlReturn = 0 if name in values else UNSUPPORTED
            metric.value = values.get(name, 0) * scale


def _known(values: dict[str, float], name: str) -> float:
    if name not in values:
        raise _NvmlError(UNSUPPORTED)
    return values[name]


def _unwrapped(argument: Any) -> Any:
    """What a ``byref`` refers to."""
    return getattr(argument, "_obj", argument)


def _address(pointer: Any) -> int:
    return ctypes.c_void_p.from_address(ctypes.addressof(pointer)).value or 0


def _point(pointer: Any, address: int) -> None:
    ctypes.c_void_p.from_address(ctypes.addressof(pointer)).value = address
