"""Finds the job, pod or container behind each GPU process, and the pods that hold a GPU."""

import os
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace

from gisagent.jobs.identity import identify, job_nodes, slurm_job_id
from gisagent.model.gpu_map import GpuMap
from gisagent.model.job_info import JobInfo
from gisagent.owners import sluid
from gisagent.owners.cgroup import NOWHERE, SlurmCgroup
from gisagent.owners.devices import kubelet_device
from gisagent.owners.kubelet import POD_LOGS, Kubelet, pod_names
from gisagent.owners.owner import Owner, pod_owner
from gisagent.owners.process import Process, read_environment, read_process, user_name
from gisagent.records.shares import Use
from gisagent.settings import Settings
from gisagent.sources.machine import Machine
from gisagent.util.threads import SerialExecutor

# A process that is stuck in the driver blocks whoever reads its environment, and a user's name
# may come from a directory server that is down.
LOOKUP_SECONDS = 1.0
MAX_LABEL_CHARACTERS = 200


class Finder:
    def __init__(self, settings: Settings, machine: Machine, warn: Callable[[str], None]) -> None:
        self._machine, self._warn = machine, warn
        self._warned_of_logs = False
        asked = settings.kubernetes or settings.kubelet_socket is not None
        self.kubelet = Kubelet(settings, warn) if asked else None
        # What each pod was given: its container's name by UUID.
        self.pods: dict[Owner, dict[str, str | None]] = {}
        # Job IDs by SLUID, for the jobs that run.
        self.sluids: dict[str, str] = {}
        self._lookups = SerialExecutor("owners")
        self._named_pods: dict[str, Owner] = {}
        self._users: dict[int, str] = {}
        ourselves = read_process(machine, os.getpid())
        self._our_cgroup = ourselves.cgroup if ourselves else NOWHERE

    def poll(self, gpu_map: GpuMap) -> None:
        if self.kubelet is None:
            return
        self.kubelet.poll()
        self.pods = {}
        for grant in self.kubelet.grants:
            if (gpu := kubelet_device(gpu_map, grant.device_id)) and gpu.uuid:
                given = self.pods.setdefault(pod_owner(grant.namespace, grant.pod), {})
                given.setdefault(gpu.uuid, grant.container)

    def name_pods(self, uses: Mapping[str, Use], known: Mapping[int, Process]) -> set[int]:
        """Join the pod UIDs of the processes' cgroups to the pods' names.

        Returns the PIDs that cannot be attributed: each may be of its GPU's pod, or not.
        """
        uids = {pid: uid for pid, process in known.items() if (uid := process.cgroup.pod_uid)}
        current = set(uids.values())
        named = {uid: self._named_pods[uid] for uid in current & self._named_pods.keys()}
        self._named_pods = named
        if not current - named.keys():
            return set()
        if (logs := pod_names(self._machine)) is not None:
            named |= {uid: pod_owner(*logs[uid]) for uid in current & logs.keys()}
            return set()
        granted = (uses[uuid] for given in self.pods.values() for uuid in given)
        doubtful = {uids.get(p.pid) for use in granted for p in use.processes or ()} - named.keys()
        unattributed = {
            p for p, uid in uids.items() if uid in doubtful and not known[p].cgroup.slurm
        }
        if unattributed and not self._warned_of_logs:
            self._warned_of_logs = True
            self._warn(f"processes cannot be attributed to pods. Mount {POD_LOGS}, read-only.")
        return unattributed

    def owner(self, process: Process) -> Owner | None:
        """Slurm comes first, because it can run inside a pod."""
        cgroup = process.cgroup
        if cgroup.slurm:
            return Owner("slurm", cgroup.slurm.job_id or self._behind_sluid(process, cgroup.slurm))
        if cgroup == self._our_cgroup:
            return None
        if cgroup.pod_uid:
            if cgroup.pod_uid in self._named_pods or (self.kubelet and not self.kubelet.tried):
                return self._named_pods.get(cgroup.pod_uid)
            return Owner("pod", f"pod-{cgroup.pod_uid}")
        if cgroup.container_id:
            name = cgroup.container_id[: None if cgroup.container_runtime == "lxc" else 12]
            return Owner("container", f"{cgroup.container_runtime or 'container'}-{name}")
        return None

    def describe(self, owner: Owner, process: Process | None) -> JobInfo:
        """A job that no hook announced."""
        if owner.kind == "pod":
            # A pod's uid is its image's, and names no user of this node.
            namespace, found, pod = owner.id.partition("/")
            labels = {"namespace": namespace, "pod": pod} if found else {}
            return JobInfo(owner.id, pod or None, labels={"scheduler": "kubernetes", **labels})
        assert process is not None
        slurm = process.cgroup.slurm
        uid = slurm.uid if slurm and slurm.uid is not None else process.uid
        if slurm is None:
            info = JobInfo(owner.id, labels={"container_id": str(process.cgroup.container_id)})
        else:
            info = self._slurm_job(owner.id, process)
        return replace(info, uid=uid, user=self.user(uid))

    def user(self, uid: int | None) -> str | None:
        if uid is None:
            return None
        if uid not in self._users:
            if len(self._users) > 4_096:
                self._users.clear()
            if name := self._lookups.within(LOOKUP_SECONDS, lambda: user_name(uid)):
                self._users[uid] = name
        return self._users.get(uid, str(uid))

    def keep_sluids(self, job_ids: Collection[str]) -> None:
        self.sluids = {name: job_id for name, job_id in self.sluids.items() if job_id in job_ids}

    def close(self) -> None:
        if self.kubelet:
            self.kubelet.close()

    def _slurm_job(self, job_id: str, process: Process) -> JobInfo:
        def read() -> JobInfo | None:
            environment = read_environment(self._machine, process) or {}
            if slurm_job_id(environment) != job_id:
                return None
            short = {name: value[:MAX_LABEL_CHARACTERS] for name, value in environment.items()}
            info = identify(environ=short)
            return replace(info, step=None, task=None, nodes=job_nodes(environment))

        bare = JobInfo(job_id, labels={"scheduler": "slurm"})
        return self._lookups.within(LOOKUP_SECONDS, read) or bare

    def _behind_sluid(self, process: Process, cgroup: SlurmCgroup) -> str:
        name = str(cgroup.sluid)
        if name not in self.sluids:

            def read() -> str:
                environment = read_environment(self._machine, process) or {}
                return sluid.slurm_job_id(self._machine, cgroup, environment)

            job_id = self._lookups.within(LOOKUP_SECONDS, read)
            # Two jobs cannot have one ID: the later has it from its own environment, wrongly.
            self.sluids[name] = job_id if job_id and job_id not in self.sluids.values() else name
        return self.sluids[name]
