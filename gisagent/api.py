"""The Python API."""

import datetime
import glob
import math
import os
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from gisagent.jobs.identity import parse_job_id
from gisagent.jobs.thread_recorder import log_warning
from gisagent.jobs.track import track
from gisagent.mapping.select import select
from gisagent.mapping.selector import Selector
from gisagent.model.gpu_map import Gpu, GpuMap
from gisagent.node.node import Node
from gisagent.records.selection import select_jobs
from gisagent.settings import load_settings
from gisagent.util import parsers
from gisagent.util.errors import GisagentError, UsageError
from gisagent.util.text import quoted
from gisagent.util.times import parse_since

if TYPE_CHECKING:
    from gisagent.reports.interactive import JobReports

__all__ = ["GisagentError", "Gpu", "GpuMap", "free_gpus", "gpus", "load", "resolve", "track"]


def gpus() -> GpuMap:
    """The map as this process sees it, a sequence of `Gpu`. Settings come from GISAGENT_*.

    If the process has started CUDA, the CUDA and torch indices are those that it really has,
    whatever its variables say by now. If it has not, this does not start it.
    """
    with Node(load_settings()) as node:
        node.require_named_engine()
        return node.map()


def resolve(**selector: int | str) -> Gpu:
    """The one GPU with that number: ``resolve(torch=0)``, ``resolve(pci="af:00")``.

    The keyword is one of torch (or pytorch), cuda, nvml, nvidia_smi, dcgm (or dcgm_id), minor,
    slurm, pci (or bus_id) and uuid. Raises `GisagentError` where there is no certain answer.
    """
    parsed = Selector.parse({kind: [value] for kind, value in selector.items()})
    if len(parsed.items) != 1:
        raise UsageError("resolve() takes one number, as in resolve(torch=0). See also gpus().")
    return select(gpus(), parsed)[0]


def free_gpus(
    count: int | None = None,
    *,
    min_free_memory: str | float | None = None,
    wait: bool = False,
    reserve: bool = False,
) -> list[Gpu]:
    """The GPUs that `gisagent exec --free` would choose, the freest first. It does not start CUDA.

    Without ``count`` it gives all that are free, perhaps none. With it, it gives that many, or
    waits for them, or raises `GisagentError`. ``min_free_memory`` is bytes, or a size as "20G".
    ``reserve`` keeps other callers from choosing them until this process ends.
    """
    from gisagent.jobs.launch.free import Wanted, choose_free, look_at_node
    from gisagent.jobs.launch.reservations import Reservations

    if count is None and (wait or reserve):
        raise UsageError("wait and reserve need a count, as in free_gpus(1, wait=True).")
    memory = min_free_memory if isinstance(min_free_memory, str) else f"{min_free_memory}B"
    wanted = Wanted(
        None if count is None else parsers.named("count", parsers.positive_count, count),
        0 if min_free_memory is None else parsers.named("min_free_memory", parsers.size, memory),
        wait,
    )
    settings = load_settings()
    chosen = choose_free(
        lambda: look_at_node(settings, wanted),
        wanted,
        Reservations(settings),
        lambda _, text: log_warning(text),
        reserve=reserve,
    )
    return [each.gpu for each in chosen]


Place = str | os.PathLike[str]


def load(
    *paths: Place | Iterable[Place],
    job: str | int | Iterable[str | int] | None = None,
    since: str | datetime.date | datetime.timedelta | None = None,
) -> "JobReports":
    """The jobs in these records and folders (default: this one), as `gisagent report` merges them.

    A file that cannot be read is logged and skipped. Raises `GisagentError` if no job is left.
    """
    from gisagent.reports.interactive import JobReports

    places = [place for path in paths or ["."] for place in parsers.as_list(path)]
    for place in places:
        if not isinstance(place, str | os.PathLike):
            raise UsageError(f"{quoted(place)} is not a path. Name records, or folders of them.")
    job_ids = [] if job is None else [parse_job_id(str(each)) for each in parsers.as_list(job)]
    if not places or (job is not None and not job_ids):
        raise UsageError("load() was given an empty list. Name at least one path or job.")
    if isinstance(since, datetime.timedelta):
        since = f"{since.total_seconds():f}s"
    jobs = select_jobs(
        [found for place in places for found in _matches(parsers.path(os.fspath(place)))],
        log_warning,
        job_ids=job_ids,
        since=-math.inf if since is None else parse_since(str(since), "since"),
        series=True,
    )
    return JobReports(jobs)


def _matches(path: Path) -> list[Path]:
    """No shell has expanded a pattern such as sweep-*/."""
    found = [] if os.path.exists(path) else sorted(glob.glob(str(path), recursive=True))
    return list(map(Path, found)) or [path]
