"""Attributes the driver's processes to a job."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from gisagent.owners.process import GpuPids, Process, read_process
from gisagent.sources.machine import Machine

MAX_GENERATIONS = 256


@dataclass(frozen=True)
class Claim:
    ours: bool
    name: str | None = None
    # The driver goes on listing a process for a while after its end.
    ended: bool = False


# Takes all the driver's PIDs. A PID that cannot be attributed has no key in the result.
Identify = Callable[[Sequence[int]], Mapping[int, Claim]]


def claims(machine: Machine, is_ours: Callable[[Process], bool]) -> Identify:
    """Each process is judged once, so one that loses its parent stays the job's."""
    gpu_pids = GpuPids(machine)
    judged: dict[tuple[int, int], bool] = {}

    def identify(pids: Sequence[int]) -> Mapping[int, Claim]:
        nonlocal judged
        found = {(p.pid, p.started): p for p in gpu_pids.look_up(pids).values()}
        judged = {key: judged[key] if key in judged else is_ours(p) for key, p in found.items()}
        ended = dict.fromkeys(pids, Claim(False, ended=True)) if gpu_pids.sees_all else {}
        return ended | {p.pid: Claim(judged[key], p.name) for key, p in found.items()}

    return identify


def descends_from(machine: Machine, pid: int) -> Callable[[Process], bool]:
    """A test that is true for this process and its descendants."""

    return lambda process: pid in lineage(machine, process)


def lineage(machine: Machine, process: Process | None) -> Iterator[int]:
    """The PIDs of a process and of its ancestors."""
    for _ in range(MAX_GENERATIONS):
        if process is None:
            return
        yield process.pid
        process = read_process(machine, process.parent)
