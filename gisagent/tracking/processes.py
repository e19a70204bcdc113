"""The rows behind the per-process series, with each GPU's ``cuda:N`` inside the process."""

import heapq
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import Future
from functools import lru_cache

from gisagent.model.gpu_map import GpuMap
from gisagent.model.sighting import Survey
from gisagent.node.node import Node
from gisagent.owners.cuda_view import CudaView, cuda_view
from gisagent.owners.process import Process
from gisagent.records.shares import Use
from gisagent.tracking.running_job import RunningJob
from gisagent.tracking.view import ProcessRow
from gisagent.util.threads import SerialExecutor

_UNKNOWN = CudaView("unknown")
# Small, so that one slow answer does not keep back those that are ready.
_BATCH = 64

# A process, the GPUs on which it computes, and its job's.
Question = tuple[int, int, frozenset[str], frozenset[str]]


class ProcessRows:
    """Asking the driver takes a process and 0.2 s, so an index is unknown for its first rounds."""

    def __init__(
        self, node: Node, user: Callable[[int | None], str | None], paused: Callable[[], bool]
    ) -> None:
        self._node, self._user, self._paused = node, user, paused
        self._executor = SerialExecutor("cuda-indices")
        self._views: dict[Question, CudaView] = {}
        self._answers: Future[dict[Question, CudaView]] | None = None
        self._devices: tuple[object, ...] = ()
        self._driver_failed = False
        self._surveys = lru_cache(maxsize=256)(lambda variables: node.ask_cuda(dict(variables)))

    @property
    def asking(self) -> bool:
        """True while the latest rows lack indices that are still being found."""
        return self._answers is not None

    def rows(
        self,
        gpu_map: GpuMap,
        uses: Mapping[str, Use],
        known: Mapping[int, Process],
        jobs: Mapping[int, RunningJob],
    ) -> tuple[tuple[ProcessRow, ...], int]:
        """The rows, and how many more there are than the setting allows."""
        listed = {(p.pid, uuid): p for uuid, use in uses.items() for p in use.processes or ()}
        most = self._node.settings.max_process_series
        kept = heapq.nlargest(most, listed, key=lambda key: listed[key].memory_bytes or 0)
        seen: defaultdict[int, set[str]] = defaultdict(set)
        for (pid, uuid), listing in listed.items():
            # On a MIG card itself stand the processes whose slice is unknown.
            if listing.compute and pid in known and not uses[uuid].gpu.mig_enabled:
                seen[pid].add(uuid)
        questions = {
            pid: (pid, known[pid].started, frozenset(seen[pid]), _allocated(jobs.get(pid)))
            for pid, _ in kept
            if pid in seen
        }
        self._ask(gpu_map, questions.values(), known)
        rows = []
        for pid, uuid in sorted(kept):
            process, job, listing = known.get(pid), jobs.get(pid), listed[pid, uuid]
            view = self._views.get(questions[pid], _UNKNOWN) if pid in questions else _UNKNOWN
            index = view.indices.get(uuid)
            rows.append(
                ProcessRow(
                    pid,
                    uuid,
                    process.name if process else None,
                    self._user(process.uid) if process else None,
                    job.series.id if job else None,
                    index,
                    "unknown" if index is None else view.basis,
                    listing.memory_bytes,
                    listing.sm_utilization_ratio,
                )
            )
        return tuple(rows), len(listed) - len(kept)

    def _ask(
        self, gpu_map: GpuMap, questions: Collection[Question], known: Mapping[int, Process]
    ) -> None:
        if self._answers is not None and self._answers.done():
            answers, self._answers = self._answers, None
            self._views |= answers.result()
        self._views = {asked: self._views[asked] for asked in questions if asked in self._views}
        unanswered = [(asked, known[asked[0]]) for asked in questions if asked not in self._views]
        if unanswered and self._answers is None:
            self._answers = self._executor.submit(
                lambda: self._answer(gpu_map, unanswered[:_BATCH])
            )

    def _answer(
        self, gpu_map: GpuMap, questions: list[tuple[Question, Process]]
    ) -> dict[Question, CudaView]:
        devices = tuple((gpu.uuid, gpu.state) for gpu in gpu_map.devices())
        if devices != self._devices or self._driver_failed:
            self._devices, self._driver_failed = devices, False
            self._surveys.cache_clear()
        machine, order = self._node.machine, self._node.settings.slurm_numbering
        return {
            asked: cuda_view(
                machine,
                gpu_map,
                process,
                self._survey,
                seen=asked[2],
                allocated=asked[3],
                slurm_numbering=order,
            )
            for asked, process in questions
            # A paused daemon leaves the driver alone.
            if not self._paused()
        }

    def _survey(self, variables: Mapping[str, str]) -> Survey:
        survey = self._surveys(frozenset(variables.items()))
        self._driver_failed |= survey.status.state != "up"
        return survey


def _allocated(job: RunningJob | None) -> frozenset[str]:
    return frozenset(job.allocated if job and job.owner.kind != "named" else ())
