"""The figures that a job's Prometheus series show. They can outlast one recording of the job."""

import time
from collections.abc import Mapping

from gisagent.jobs.recording import Recording
from gisagent.model.explanation import HUNG_SECONDS, Pause
from gisagent.model.snapshot import Snapshot
from gisagent.records.shares import Portion
from gisagent.records.totals.work import can_tell_spinning
from gisagent.tracking.view import JobGpuRow, JobRow


class JobSeries:
    def __init__(self, job_id: str) -> None:
        # The label job_id, which differs from the job's ID where another job has that.
        self.id = job_id
        self.start = time.time()
        self.gpus: dict[str, JobGpuRow] = {}
        self.hung: bool | None = None
        self._earlier: dict[str, JobGpuRow] = {}
        # The recording's seconds, energy share, and busy and measured seconds in the last round.
        self._counted: dict[str, tuple[float, ...]] = {}

    def carry_on(self, row: JobRow) -> None:
        """Count on from an earlier run's series, on those of its GPUs that the job has again."""
        self.id, self.start = row.job_id, row.start
        self._earlier = {gpu.uuid: gpu for gpu in row.gpus}

    def add(
        self,
        recording: Recording,
        snapshot: Snapshot,
        portions: Mapping[str, Portion],
        containers: Mapping[str, str | None],
    ) -> None:
        pauses = {
            uuid: recording.work(uuid).pause or Pause(0, 0, 0)
            for uuid in portions
            if (sample := snapshot.samples.get(uuid)) and can_tell_spinning(sample.values)
        }
        # A card's activity is that of all its users.
        own_spins = (
            p for uuid, p in pauses.items() if portions[uuid].own and not portions[uuid].shared
        )
        self.hung = None
        if pauses:
            self.hung = any(pause.busy_seconds >= HUNG_SECONDS for pause in own_spins) and all(
                pause.end_seconds - pause.start_seconds >= HUNG_SECONDS for pause in pauses.values()
            )
        for uuid, portion in portions.items():
            row = self.gpus.get(uuid) or self._earlier.get(uuid) or JobGpuRow(uuid, 0.0)
            joules = recording.energy_share(uuid)
            use = recording.busy_seconds(uuid), recording.measured_seconds(uuid)
            now = (recording.seconds(uuid), joules or 0.0, *use)
            # The time before the first round is a restart's gap, which the series leave out.
            before, self._counted[uuid] = self._counted.get(uuid, now), now
            held, energy, busy, seen = (a - b for a, b in zip(now, before, strict=True))
            values = sample.values if (sample := snapshot.samples.get(uuid)) else {}
            measured = "utilization_ratio" in values or "graphics_activity_ratio" in values
            own = portion.own if portion.own or portion.all_attributed else None
            sizes = {process.pid: process.memory_bytes for process in own or ()}
            unknown = own is None or None in sizes.values()
            memory = None if unknown else sum(filter(None, sizes.values()))
            peaks = (size for size in (memory, row.peak_memory_used_bytes) if size is not None)
            self.gpus[uuid] = JobGpuRow(
                uuid,
                row.held_seconds + held,
                row.energy_joules if joules is None else (row.energy_joules or 0) + energy,
                (row.busy_seconds or 0) + busy * portion.of_gpu if measured else row.busy_seconds,
                row.shared or portion.shared,
                None if own is None else len(sizes),
                memory,
                max(peaks, default=None),
                containers.get(uuid),
                pauses[uuid].end_seconds - pauses[uuid].start_seconds if uuid in pauses else None,
                (row.measured_seconds or 0) + seen if measured else row.measured_seconds,
            )
