"""Asks every source, side by side, and joins the answers."""

import os
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace

from gisagent.mapping.cuda_notes import cuda_notes
from gisagent.mapping.reconcile import reconcile
from gisagent.mapping.slurm import with_slurm_indices
from gisagent.mapping.slurm_env import job_gpu_indices
from gisagent.model.gpu_map import GpuMap
from gisagent.model.sighting import Sighting, Survey
from gisagent.node.cache import MapCache, cache_key
from gisagent.node.dcgm import DcgmClient
from gisagent.node.nvml import CollectorFault, NvmlClient
from gisagent.node.surveys import survey_by
from gisagent.settings import Settings
from gisagent.sources.cuda import cuda_variables, read_answer, survey_cuda
from gisagent.sources.machine import PROBE_SECONDS, Machine
from gisagent.sources.nvidia_smi import survey_nvidia_smi
from gisagent.util.threads import in_background

_AUTO_DCGM_SECONDS, _ASKED_DCGM_SECONDS = 3, 15
_PROBE_RETRY_SECONDS = 60
_TITLES = {"cuda": "the CUDA driver", "nvidia_smi": "nvidia-smi"}


class Discovery:
    def __init__(self, settings: Settings, machine: Machine, dcgm: DcgmClient) -> None:
        self._settings, self._machine, self._dcgm = settings, machine, dcgm
        self._cache = MapCache(settings.mapping_file, settings.state_folder)
        self._variables = cuda_variables(os.environ)
        # A program may have changed its variables since CUDA read them, so its CUDA is asked.
        self._started_cuda = machine.ask_started_cuda()
        self._probing: dict[str, Future[Survey]] = {}
        self._probed: tuple[str, float, dict[str, Survey]] | None = None
        self._earlier: dict[str, Sighting] = {}
        self._last: tuple[dict[str, Survey], GpuMap] | None = None

    def find(self, link: NvmlClient) -> GpuMap:
        """The map as the sources give it now. It blocks, with timeouts."""
        settings, first = self._settings, self._last is None
        patient = first and (settings.dcgm_host != "auto" or settings.dcgm_group)
        deadline = time.monotonic() + (_ASKED_DCGM_SECONDS if patient else _AUTO_DCGM_SECONDS)
        dcgm = self._dcgm.survey()
        early = first and (settings.no_cache or settings.force_detection or self._cache.absent)
        if early:
            self._start_probes()
        nvml, minors = link.survey()
        if link.closed and self._last:
            return self._last[1]  # A probe that started now would outlive the node.
        # Without a collector no change can be seen, so the probes' last answers stand.
        blind = isinstance(nvml.status, CollectorFault) and self._probed is not None
        hung = blind or link.stuck or any(s.state == "unresponsive" for s in nvml.sightings)
        probes = self._probes(nvml, minors, started=early, hung=hung)
        surveys = {
            "nvml": nvml,
            "dcgm": survey_by(dcgm, deadline, "DCGM"),
            "nvidia_smi": probes["nvidia_smi"],
            "cuda": probes["cuda"],
            "minor": minors,
        }
        if self._last is None or self._last[0] != surveys:
            self._last = surveys, self._join(surveys)
        return self._last[1]

    def _join(self, surveys: dict[str, Survey]) -> GpuMap:
        settings = self._settings
        earlier = Survey(surveys["nvml"].status, tuple(self._earlier.values()))
        gpu_map = replace(
            reconcile({**surveys, "earlier": earlier}),
            host=settings.host,
            simulated=self._machine.simulated,
            cuda_environment=self._variables,
            notes=() if self._started_cuda else tuple(cuda_notes(self._variables, surveys["cuda"])),
            slurm_numbering=settings.slurm_numbering,
        )
        for gpu in gpu_map:
            if gpu.uuid and gpu.index.nvml is not None:
                self._earlier[gpu.uuid] = Sighting(
                    "earlier", None, gpu.bus_id, gpu.uuid, gpu.name, **gpu.identity
                )
        if settings.slurm_numbering or "SLURM_JOB_ID" in os.environ:
            job = job_gpu_indices(os.environ)
            return with_slurm_indices(gpu_map, settings.slurm_numbering, job)
        return gpu_map

    def _probes(
        self, nvml: Survey, minors: Survey, *, started: bool, hung: bool
    ) -> dict[str, Survey]:
        """CUDA's and nvidia-smi's answers: kept while nothing that they depend on has changed."""
        settings, now = self._settings, time.monotonic()
        key = cache_key(self._machine, settings.host, nvml, minors)
        if self._probed and (hung or (self._probed[0] == key and now < self._probed[1])):
            # A hung card changes no number, and would hang the probes too.
            return self._probed[2]
        healthy = nvml.status.state == "up" and all(s.state == "ok" for s in nvml.sightings)
        cached = healthy and not settings.no_cache and not self._started_cuda
        answers = self._cache.load(key) if cached and not settings.force_detection else None
        if answers is None:
            if not started:
                self._start_probes()
            deadline = now + (1 if hung else PROBE_SECONDS + 1)
            answers = {
                name: survey_by(future, deadline, _TITLES[name])
                for name, future in self._probing.items()
            }
            # A failure, or an answer that lacks a device, may pass by itself.
            whole = answers["cuda"].sightings and not answers["cuda"].status.reason
            if cached and whole and not any(map(_failed, answers.values())):
                self._cache.store(key, answers)
        lasts = _PROBE_RETRY_SECONDS if any(map(_failed, answers.values())) else float("inf")
        self._probed = key, now + lasts, answers
        return answers

    def _start_probes(self) -> None:
        probes: dict[str, Callable[[], Survey]] = {
            "cuda": lambda: (
                read_answer(self._started_cuda)
                if self._started_cuda
                else survey_cuda(self._machine, self._variables)
            ),
            "nvidia_smi": lambda: survey_nvidia_smi(self._machine),
        }
        for name, probe in probes.items():
            if name not in self._probing or self._probing[name].done():
                self._probing[name] = in_background(probe)


def _failed(survey: Survey) -> bool:
    return survey.status.state == "down"
