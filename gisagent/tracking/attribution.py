"""One round of readings, applied to the jobs: which appear, what is whose, and which have ended."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace

from gisagent.model.snapshot import Snapshot
from gisagent.owners.host_sampler import HostSampler
from gisagent.owners.owner import Owner
from gisagent.owners.process import GpuPids, Process
from gisagent.records.shares import Holder, Portion, Use, divide, parts_of_cards, uses_of
from gisagent.sources.machine import Machine
from gisagent.tracking.finder import Finder
from gisagent.tracking.lifetimes import Presence, WhileItsProcessesRun, WhileThePodHoldsGpus
from gisagent.tracking.registry import JobRegistry
from gisagent.tracking.running_job import RunningJob

# By job, then by UUID.
Claims = defaultdict[RunningJob, dict[str, set[int]]]


@dataclass(frozen=True)
class Attribution:
    uses: Mapping[str, Use]
    known: Mapping[int, Process]
    # The job that counts each PID.
    jobs: Mapping[int, RunningJob]
    # True if a job has begun, or waits to end, and so needs a reading of every counter.
    needs_full_reading: bool


class Attributor:
    def __init__(self, machine: Machine, registry: JobRegistry, finder: Finder) -> None:
        self._machine, self._registry, self._finder = machine, registry, finder
        self._pids = GpuPids(machine)
        self._host = HostSampler(machine)
        # What an epilog left running: it does not bring its job back.
        self._disowned: set[tuple[int, int]] = set()

    def disown(self, job: RunningJob) -> None:
        self._disowned.update((process.pid, process.started) for process in job.processes)

    def apply(self, snapshot: Snapshot, *, full: bool) -> Attribution:
        """``full``: every counter was read. Only such a snapshot opens or closes a record."""
        before, ending = set(self._registry.running), False
        uses = uses_of(snapshot)
        known = self._pids.look_up(p.pid for use in uses.values() for p in use.processes or ())
        if self._pids.sees_all:
            # The driver goes on listing a process for a while after its end.
            uses = {uuid: use.only(known) for uuid, use in uses.items()}
        if self._disowned:
            self._disowned &= {(process.pid, process.started) for process in known.values()}
        self._finder.poll(snapshot.map)
        unattributed = self._finder.name_pods(uses, known)
        attributed = (
            {pid: known[pid] for pid in known.keys() - unattributed} if unattributed else known
        )
        self._admit_pods(uses)
        claims, jobs = self._claim(uses, attributed)
        running = self._registry.running.values()
        hosts = self._host.sample({job: job.host_scope() for job in running})
        for job, portions in self._portions(uses, attributed, claims).items():
            processes = [known[pid] for pid in set().union(*claims.get(job, {}).values())]
            if processes:
                self._note_processes(job, processes)
            listed = (u in uses and uses[u].processes is not None for u in job.recording.uuids)
            over = job.lifetime.is_over(self._machine, Presence(processes, all(listed)))
            # The last interval is a vanished job's only while nobody else has taken its place.
            replaced = over and any(portion.shared for portion in portions.values())
            if not replaced and (full or job.owner in before):
                job.add(snapshot, portions, attributed, hosts.get(job))
            if over and full:
                self._registry.end(job, complete=not job.lifetime.in_doubt)
            ending |= over
        self._finder.keep_sluids({owner.id for owner in self._registry.running})
        changed = ending or not before.issuperset(self._registry.running)
        return Attribution(uses, known, jobs, changed and not full)

    def _admit_pods(self, uses: Mapping[str, Use]) -> None:
        for owner, given in self._finder.pods.items():
            job = self._registry.running.get(owner)
            if job and job.allocated.keys() - given.keys():
                # A pod of the same name has replaced it.
                self._registry.end(job)
                job = None
            job = job or self._begin(owner, None)
            if job.allocated != given:
                job.record(uses[uuid].gpu for uuid in given)
                job.allocated = given

    def _claim(
        self, uses: Mapping[str, Use], known: Mapping[int, Process]
    ) -> tuple[Claims, dict[int, RunningJob]]:
        named: defaultdict[tuple[str, int | None], list[RunningJob]] = defaultdict(list)
        for owner, job in self._registry.running.items():
            for uuid in job.allocated if owner.kind == "named" else ():
                named[uuid, owner.uid].append(job)
        claims: Claims = defaultdict(dict)
        counted: dict[int, RunningJob] = {}
        for uuid, use in uses.items():
            for process in filter(None, (known.get(listed.pid) for listed in use.processes or ())):
                found = self._job_of(process)
                within = found.owner.id if found else None
                jobs = [found] if found else []
                jobs += (j for j in named[uuid, process.uid] if within in (None, j.owner.within))
                for job in jobs:
                    if uuid not in claims[job] and uuid not in job.recording.uuids:
                        job.record([use.gpu])
                    claims[job].setdefault(uuid, set()).add(process.pid)
                    if not job.nested:
                        counted[process.pid] = job
        return claims, counted

    def _job_of(self, process: Process) -> RunningJob | None:
        owner: Owner | None = None
        if (process.pid, process.started) not in self._disowned:
            owner = self._finder.owner(process)
        if owner is None:
            return None
        return self._registry.running.get(owner) or self._begin(owner, process)

    def _portions(
        self, uses: Mapping[str, Use], known: Mapping[int, Process], claims: Claims
    ) -> dict[RunningJob, dict[str, Portion]]:
        holders: defaultdict[str, dict[RunningJob, Holder]] = defaultdict(dict)
        portions: dict[RunningJob, dict[str, Portion]] = {}
        for owner, job in self._registry.running.items():
            portions[job] = {}
            for uuid in job.recording.uuids:
                pids, allocated = claims.get(job, {}).get(uuid, ()), uuid in job.allocated
                standing = 2 if owner.kind == "named" else 0 if allocated else 1
                holders[uuid][job] = Holder(pids, standing, allocated, job.nested)
        parts = parts_of_cards(uses, holders.keys())
        for uuid in holders.keys() & uses.keys():
            divided = divide(uses[uuid], list(holders[uuid].values()), known, parts[uuid])
            for job, portion in zip(holders[uuid], divided, strict=True):
                portions[job][uuid] = portion
        return portions

    def _note_processes(self, job: RunningJob, processes: list[Process]) -> None:
        job.processes = processes
        if job.owner.kind == "slurm" and job.lifetime.cgroup is None:
            job.lifetime.cgroup = processes[0].cgroup.slurm
            if job.lifetime.requested:
                # A prolog does not know the job's name.
                found, given = self._finder.describe(job.owner, processes[0]), job.recording.job
                labels = {**found.labels, **given.labels}
                job.describe(replace(given, name=given.name or found.name, labels=labels))
                self._registry.save_soon()

    def _begin(self, owner: Owner, process: Process | None) -> RunningJob:
        pod = owner.kind == "pod"
        lifetime = WhileThePodHoldsGpus(owner, self._finder) if pod else WhileItsProcessesRun()
        info = self._finder.describe(owner, process)
        # A pod's or a container's name can come again; a Slurm job's ID and attempt cannot.
        return self._registry.begin(owner, info, lifetime, ran_throughout=owner.kind == "slurm")
