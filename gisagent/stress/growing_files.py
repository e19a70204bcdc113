"""Files that grow during a run. A full disk costs the file, not the run."""

import contextlib
import csv
import io
from collections.abc import Callable, Iterable, Mapping
from datetime import datetime
from pathlib import Path
from typing import TypeVar

from gisagent.model.gpu_map import GpuMap
from gisagent.stress.pacing import Every
from gisagent.stress.runner import Progress

File = TypeVar("File", bound="GrowingFile")
Warn = Callable[[str], None]

READINGS = (
    "temperature_celsius",
    "memory_temperature_celsius",
    "power_watts",
    "utilization_ratio",
    "memory_utilization_ratio",
    "sm_clock_hertz",
    "memory_clock_hertz",
    "memory_used_bytes",
    "fan_speed_ratio",
)
# gis.py's columns: suffix, reading, scale.
GIS_COLUMNS = (
    ("Temp", "temperature_celsius", 1),
    ("Mem_Temp", "memory_temperature_celsius", 1),
    ("Util", "utilization_ratio", 100),
    ("Mem_Util", "memory_utilization_ratio", 100),
)


class GrowingFile:
    def __init__(self, path: Path, warn: Warn) -> None:
        self.path, self._warn = path, warn
        self._file: io.TextIOWrapper | None = None
        try:
            # A new file only: the name is predictable, and may be someone's link.
            self._file = path.open("x", encoding="utf-8", errors="backslashreplace", newline="")
        except OSError as error:
            self._give_up(error)

    def __enter__(self: File) -> File:
        return self

    def __exit__(self, *_: object) -> None:
        if self._file:
            with contextlib.suppress(OSError):
                self._file.close()
        self._file = None

    @property
    def growing(self) -> bool:
        return self._file is not None

    def write(self, text: str) -> None:
        if self._file:
            try:
                self._file.write(text)
                self._file.flush()
            except OSError as error:
                self._give_up(error)

    def write_row(self, row: Iterable[object]) -> None:
        csv.writer(self, lineterminator="\n").writerow(row)

    def _give_up(self, error: OSError) -> None:
        self.__exit__()
        self._warn(f"cannot write {self.path}: {error.strerror}. The run goes on without it.")


class ReadingsCsv(GrowingFile):
    """A row for each GPU at each interval. Unknown is empty."""

    def __init__(self, path: Path, warn: Warn, interval: float) -> None:
        super().__init__(path, warn)
        self._every = Every(interval)
        place = ("timestamp_seconds", "uuid", "bus_id", "torch_index", "nvidia_smi_index")
        self.write_row((*place, "state", *READINGS, "flops_per_second", "errors", "simulated"))

    def add(self, progress: Progress) -> None:
        snapshot = progress.snapshot
        for card in progress.cards if self._every.due(snapshot.monotonic) else ():
            gpu, values = card.gpu, progress.values(card)
            place = (gpu.uuid, gpu.bus_id, gpu.index.torch, gpu.index.nvidia_smi)
            figures = (*map(values.get, READINGS), card.flops_per_second, card.errors)
            self.write_row(
                (
                    f"{snapshot.time:.3f}",
                    *place,
                    card.state,
                    *("" if figure is None else f"{figure:.12g}" for figure in figures),
                    str(snapshot.map.simulated).lower(),
                )
            )


class GisCsv(GrowingFile):
    """gis.py's layout: four columns for each card of the node, by NVML index."""

    def __init__(self, path: Path, warn: Warn, interval: float, gpu_map: GpuMap) -> None:
        super().__init__(path, warn)
        self._every = Every(interval)
        cards = {gpu.index.nvml: gpu.uuid for gpu in gpu_map if gpu.index.nvml is not None}
        self._cards = dict(sorted(cards.items()))
        titles = (f"GPU{index}_{column[0]}" for index in self._cards for column in GIS_COLUMNS)
        self.write_row(("Timestamp", *titles))

    def add(self, progress: Progress) -> None:
        snapshot = progress.snapshot
        if self._every.due(snapshot.monotonic):
            row = [gis_time(snapshot.time)]
            for uuid in self._cards.values():
                sample = snapshot.samples.get(uuid or "")
                row += _gis_cells(sample.values if sample else {})
            self.write_row(row)


def gis_time(timestamp: float) -> str:
    return datetime.fromtimestamp(timestamp).strftime("%Y-%m-%d %H:%M:%S")


def _gis_cells(values: Mapping[str, float]) -> list[str]:
    return [
        f"{values[name] * scale:.0f}" if name in values else "" for _, name, scale in GIS_COLUMNS
    ]
