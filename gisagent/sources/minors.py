"""Reads device minors from /proc/driver/nvidia, which lists every card, even inside a job."""

import re

from gisagent.model.bus_id import BusId
from gisagent.model.sighting import Sighting, SourceStatus, Survey
from gisagent.sources.machine import Machine

_FOLDER = "/proc/driver/nvidia/gpus"


def kernel_driver_version(machine: Machine) -> str | None:
    try:
        text = machine.read("/proc/driver/nvidia/version").decode(errors="replace")
    except OSError:
        return None
    found = re.search(r"\s([0-9]{3,4}\.[0-9.]+)\s", text)
    return found[1] if found else None


def survey_minors(machine: Machine) -> Survey:
    try:
        names = machine.listdir(_FOLDER)
    except OSError as error:
        return Survey(SourceStatus("absent", f"cannot read {_FOLDER}: {error.strerror}"))
    sightings = (_sighting(machine, name) for name in sorted(names) if BusId.parse(name))
    return Survey(SourceStatus("up", version=kernel_driver_version(machine)), tuple(sightings))


def _sighting(machine: Machine, name: str) -> Sighting:
    bus_id = BusId.parse(name)
    try:
        text = machine.read(f"{_FOLDER}/{name}/information").decode(errors="replace")
    except OSError:
        text = ""
    facts = {key: value.strip() for key, value in re.findall(r"^([^:\n]+):(.*)$", text, re.M)}
    number = facts.get("Device Minor", "")
    if not number.isdecimal():
        return Sighting(
            "minor", None, bus_id, None, None, "hidden", "its driver file is unreadable"
        )
    # Until something has opened a card, its UUID is question marks and its model "Unknown".
    uuid = facts.get("GPU UUID", "?")
    model = facts.get("Model", "Unknown")
    reason = None
    if "Yes" in (facts.get("GPU Excluded"), facts.get("Blacklisted")):
        reason = "the driver was told to exclude it"
    elif not machine.may_open(f"/dev/nvidia{number}"):
        reason = f"this process may not open /dev/nvidia{number}"
    return Sighting(
        "minor",
        int(number),
        bus_id,
        None if "?" in uuid else uuid,
        None if model == "Unknown" else model,
        "hidden" if reason else "ok",
        reason,
    )
