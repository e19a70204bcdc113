"""Reads the CUDA driver's GPU numbering, which depends on the process and its environment."""

import re
from collections.abc import Mapping
from typing import Any

from gisagent.model.bus_id import BusId
from gisagent.model.sighting import Sighting, SourceStatus, Survey
from gisagent.sources.machine import CUDA_VARIABLES, Machine

_STUB_LIBRARY = 34
# These codes are valid results, not failures: with these variables, CUDA has no device.
_NO_DEVICES = {100: "CUDA finds no device", 101: "CUDA refuses its variables"}
_FAILURES = {
    2: "it is out of memory; check `ulimit -v`",
    3: "it could not initialise; check that /dev/nvidia-uvm exists",
    802: "the system is not ready; on an NVSwitch node, start nvidia-fabricmanager",
    803: "the driver and libcuda differ in version; reboot, or reload the driver",
    804: "a forward-compatibility libcuda is loaded that this card does not support; remove it",
}


def cuda_variables(environ: Mapping[str, str]) -> dict[str, str]:
    return {name: environ[name] for name in CUDA_VARIABLES if name in environ}


def survey_cuda(machine: Machine, variables: Mapping[str, str]) -> Survey:
    try:
        return read_answer(machine.ask_cuda(cuda_variables(variables)))
    except (OSError, ValueError) as error:
        return Survey(SourceStatus("down", f"asking the CUDA driver failed: {error}"))


def failure_code(status: SourceStatus) -> int | None:
    """The error with which CUDA did not start, if that is why it is down."""
    found = re.match(r"CUDA did not start \(error ([0-9]+)\)", status.reason or "")
    return int(found[1]) if found else None


def read_answer(answer: Mapping[str, Any]) -> Survey:
    code = answer.get("error")
    if "missing" in answer or code == _STUB_LIBRARY:
        what = "was not found" if code is None else "is only the toolkit's stub"
        return Survey(SourceStatus("absent", f"libcuda.so.1 {what}: install the NVIDIA driver"))
    if code in _NO_DEVICES:
        return Survey(SourceStatus("up", f"{_NO_DEVICES[code]} (error {code})"))
    if code is not None:
        cause = _FAILURES.get(code, "look for NVRM lines in dmesg")
        return Survey(SourceStatus("down", f"CUDA did not start (error {code}): {cause}"))
    devices = answer["devices"]
    silent = [str(ordinal) for ordinal, device in enumerate(devices) if device is None]
    return Survey(
        SourceStatus(
            "up",
            f"CUDA cannot describe its device {', '.join(silent)}" if silent else None,
            f"{answer['version'] // 1000}.{answer['version'] % 1000 // 10}",
        ),
        tuple(_sighting(ordinal, device) for ordinal, device in enumerate(devices) if device),
    )


def _sighting(ordinal: int, device: Mapping[str, str]) -> Sighting:
    digits = device["uuid"]
    parts = (digits[:8], digits[8:12], digits[12:16], digits[16:20], digits[20:])
    # CUDA's UUID has no prefix. `reconcile` decides whether it is a card or a slice.
    uuid = "-".join(("GPU", *parts))
    return Sighting("cuda", ordinal, BusId.parse(device["bus_id"]), uuid, device["name"] or None)
