"""Reads nvidia-smi's GPU indices. Readings never come from nvidia-smi."""

import re

from gisagent.model.bus_id import BusId
from gisagent.model.sighting import Sighting, SourceStatus, Survey, prefixed_uuid
from gisagent.sources.machine import Machine

_QUERY = ("--query-gpu=index,uuid,pci.bus_id,name", "--format=csv,noheader")
_NO_DEVICES = 6
_ROW = re.compile(r"([0-9]{1,4}), *([^,]*), *([^,]*), *(.*)")
# "... for GPU 0000:3B:00.0: GPU is lost", "... for GPU0000:3B:00.0: ...", "... for GPU1: 0000:..."
_LOST = re.compile(
    r"Unable to determine the device handle for gpu ?(?:([0-9]{1,4}): )?"
    r"([0-9a-f]+:[0-9a-f]+:[0-9a-f]+\.[0-7]): *(.*)",
    re.IGNORECASE,
)


def survey_nvidia_smi(machine: Machine) -> Survey:
    try:
        status, output = machine.run_nvidia_smi(_QUERY)
    except FileNotFoundError as error:
        return Survey(SourceStatus("absent", str(error)))
    except OSError as error:
        return Survey(SourceStatus("down", f"nvidia-smi failed: {error}"))
    lines = [line.strip() for line in output.splitlines() if line.strip()]
    # With a lost card it exits non-zero and still prints the good rows.
    sightings = tuple(filter(None, map(_sighting, lines)))
    if sightings or status == _NO_DEVICES or (status == 0 and not lines):
        return Survey(SourceStatus("up"), sightings)
    said = lines[0][:200] if lines else "nothing"
    return Survey(SourceStatus("down", f"nvidia-smi exited {status} and said: {said}"))


def _sighting(line: str) -> Sighting | None:
    if lost := _LOST.match(line):
        index = None if lost[1] is None else int(lost[1])
        reason = f"nvidia-smi cannot reach it: {lost[3][:100]}"
        return Sighting("nvidia_smi", index, BusId.parse(lost[2]), None, None, "lost", reason)
    row = _ROW.fullmatch(line)
    if row is None:
        return None
    # An unreadable value is printed in brackets, such as "[Unknown Error]".
    text = prefixed_uuid(row[2].strip())
    uuid = text if text.startswith("GPU-") else None
    name = None if row[4].startswith("[") else row[4]
    return Sighting("nvidia_smi", int(row[1]), BusId.parse(row[3]), uuid, name)
