"""When a job is over. Each kind of job has its own signs of that."""

import time
from collections.abc import Sequence
from dataclasses import dataclass

from gisagent.owners.cgroup import SlurmCgroup
from gisagent.owners.owner import Owner, cgroup_exists
from gisagent.owners.process import Process, is_alive
from gisagent.sources.machine import Machine
from gisagent.tracking.finder import Finder

# How long a prolog's job runs on once there is reason to think that we missed its epilog.
DOUBT_SECONDS = 3_600


@dataclass(frozen=True)
class Presence:
    """What one round shows of a job."""

    # Its processes on the GPUs.
    processes: Sequence[Process] = ()
    # False if one of its GPUs gave no list of processes.
    all_listed: bool = True


class Lifetime:
    # True if a prolog or a user started the job. Nothing else would show it to the next daemon.
    requested = False
    # The cgroup of a Slurm job, once a process has shown it.
    cgroup: SlurmCgroup | None = None

    def is_over(self, machine: Machine, presence: Presence) -> bool:
        """Called in every round."""
        raise NotImplementedError

    @property
    def in_doubt(self) -> bool:
        """True if the job may have ended unnoticed. A record that ends so is incomplete."""
        return False


class WhileItsProcessesRun(Lifetime):
    """A container, or a Slurm job that no prolog announced."""

    def __init__(self) -> None:
        self._processes: Sequence[Process] = ()

    def is_over(self, machine: Machine, presence: Presence) -> bool:
        if presence.processes:
            self._processes = presence.processes
            return False
        # Slurm keeps a GPU for its job between two programs.
        if self.cgroup and (exists := cgroup_exists(machine, self.cgroup)) is not None:
            return not exists
        return presence.all_listed or not any(is_alive(machine, p) for p in self._processes)


class WhileThePodHoldsGpus(WhileItsProcessesRun):
    def __init__(self, pod: Owner, finder: Finder) -> None:
        super().__init__()
        self._pod, self._finder = pod, finder
        self._was_listed = False

    def is_over(self, machine: Machine, presence: Presence) -> bool:
        listed = self._pod in self._finder.pods
        self._was_listed |= listed
        return super().is_over(machine, presence) and not listed

    @property
    def in_doubt(self) -> bool:
        # Only the kubelet can say that a pod has given back its GPUs.
        kubelet = self._finder.kubelet
        return self._was_listed and kubelet is not None and kubelet.status.state != "up"


class UntilTheEpilog(Lifetime):
    """A Slurm job that a prolog started. ``launched``: when, in the kernel's ticks since boot."""

    requested = True

    def __init__(
        self, cgroup: SlurmCgroup | None, launched: int | None = None, *, restored: bool = False
    ) -> None:
        self.cgroup, self.launched = cgroup, launched
        # It was taken over from an earlier daemon, and has shown no sign of life since.
        self._restored = restored
        self._in_doubt_since = time.monotonic() if restored else None

    def is_over(self, machine: Machine, presence: Presence) -> bool:
        lives = bool(presence.processes) or (self.cgroup and cgroup_exists(machine, self.cgroup))
        if lives:
            self._in_doubt_since, self._restored = None, False
        elif lives is False and self._in_doubt_since is None:
            # The epilog comes after the cgroup has gone, and a job may have none between two steps.
            self._in_doubt_since = time.monotonic()
        if self._in_doubt_since is None:
            return False
        gone_unwatched = self._restored and lives is False
        return gone_unwatched or time.monotonic() - self._in_doubt_since > DOUBT_SECONDS

    @property
    def in_doubt(self) -> bool:
        return self._in_doubt_since is not None


class UntilStopped(Lifetime):
    """A job that a user named. It also ends with its owner process, if it has one."""

    requested = True

    def __init__(self, owner_process: Process | None) -> None:
        self.owner_process = owner_process

    def is_over(self, machine: Machine, presence: Presence) -> bool:
        return self.owner_process is not None and not is_alive(machine, self.owner_process)
