"""What a job takes of its host: real processes, and cgroups as the kernel lays them out."""

import os
import signal
import subprocess
import sys
import time

import pytest

from gisagent.owners import host_sampler
from gisagent.owners.host_sampler import HostSampler, Scope
from gisagent.records.totals.host import HostTotals
from gisagent.simulator.machine import SimulatedMachine
from gisagent.sources.machine import Machine
from tests.support import eventually
from tests.tracking.scene import CONTAINER, GIB, PID, POD_UID

# It runs each line that it is sent, and answers when that is done.
PUPPET = """
import os, sys, time
def burn(seconds):
    end = time.process_time() + seconds
    while time.process_time() < end: pass
def child(work, stay=0):
    done, tell = os.pipe()
    if (pid := os.fork()) == 0:
        work(); os.write(tell, b"."); time.sleep(stay); os._exit(0)
    os.read(done, 1)
    return pid
for line in sys.stdin:
    exec(line); print(flush=True)
"""


@pytest.fixture(autouse=True)
def patient(monkeypatch):
    monkeypatch.setattr(host_sampler, "WAIT_SECONDS", 60)


class Job:
    def __init__(self, machine=None, **scope):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "start_new_session": True}
        self.process = subprocess.Popen([sys.executable, "-c", PUPPET], text=True, **pipes)
        self.sampler, self.totals = HostSampler(machine or Machine()), HostTotals(1)
        self.scope = Scope(frozenset([self.process.pid]), **scope)
        self.on_gpus = [self.process.pid]
        self.do("burn(0.3)")

    def do(self, line="pass"):
        print(line, file=self.process.stdin, flush=True)
        self.process.stdout.readline()
        if sample := self.sampler.sample({0: self.scope}, at_once=True).get(0):
            self.totals.add(sample, self.on_gpus)
        return self.totals.report("node1", 0)


@pytest.fixture
def start():
    jobs = []
    yield lambda *arguments, **scope: jobs.append(Job(*arguments, **scope)) or jobs[-1]
    for job in jobs:
        os.killpg(job.process.pid, signal.SIGKILL)
        job.process.communicate()


def about(seconds):
    return pytest.approx(seconds, abs=0.06)


def test_a_process_and_its_workers_are_told_apart_from_the_first_reading_on(start):
    usage = start().do("burn(0.2); child(lambda: burn(0.4), stay=60)")
    assert (usage.gpu_process_cpu_seconds, usage.worker_cpu_seconds) == (about(0.2), about(0.4))
    assert [process.role for process in usage.processes] == ["gpu_process", "worker"]
    assert usage.source == "processes" and usage.cores <= len(os.sched_getaffinity(0))
    assert usage.max_process_memory_bytes > 2**20 and usage.max_memory_bytes is None


def test_a_worker_counts_once_whether_it_ends_between_readings_or_after_one(start):
    job = start()
    write = "(burn(0.3), open(os.devnull, 'wb', 0).write(bytes(10**7)))"
    job.do(f"os.waitpid(child(lambda: {write}), 0)")
    job.do(f"late = child(lambda: {write}, stay=60)")
    job.do("os.kill(late, 9); os.waitid(os.P_PID, late, os.WEXITED | os.WNOWAIT)")
    usage = job.do("os.waitpid(late, 0)")
    assert usage.worker_cpu_seconds == about(0.6)
    assert usage.write_bytes == pytest.approx(2e7, rel=0.01)


def test_a_neighbours_processes_are_left_out(start):
    job, neighbour = start(), start()
    neighbour.do("child(lambda: burn(0.3), stay=60)")
    usage = job.do()
    assert usage.max_process_count == 1 and usage.cpu_seconds == about(0)


def test_the_cores_follow_the_jobs_affinity(start, monkeypatch):
    monkeypatch.setattr(host_sampler, "_LIMITS_SECONDS", 0)
    assert start().do("os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])").cores <= 1


def test_in_a_container_a_process_with_cuda_drives_a_gpu_unless_it_is_a_forked_worker(
    start, monkeypatch
):
    monkeypatch.setattr(host_sampler, "_CUDA_SEARCH_SECONDS", 0)

    class WithCuda(Machine):
        def readlink(self, path):
            return super().readlink(path).replace("/dev/zero", "/dev/nvidia-uvm")

    job = start(WithCuda(), find_cuda=True)
    job.on_gpus = []
    assert job.do().gpu_process_cpu_seconds is None
    usage = job.do("cuda = open('/dev/zero'); child(lambda: burn(0.3), stay=60)")
    assert [process.role for process in usage.processes] == ["gpu_process", "worker"]
    usage = job.do("import subprocess; subprocess.Popen(['sleep', '60'], stdin=cuda)")
    assert [process.role for process in usage.processes] == ["gpu_process"] * 2 + ["worker"]


def test_a_reading_that_blocks_never_holds_up_a_round(monkeypatch):
    monkeypatch.setattr(host_sampler, "WAIT_SECONDS", 0.01)
    blocked = [True]

    class Stuck(Machine):
        def read(self, path):
            eventually(lambda: not blocked)
            return super().read(path)

    sampler, scopes = HostSampler(Stuck()), {0: Scope(frozenset([os.getpid()]))}
    assert [sampler.sample(scopes, at_once=True) for _ in range(3)] == [{}] * 3
    blocked.clear()
    assert os.getpid() in eventually(lambda: sampler.sample(scopes))[0].processes


V2 = {
    "{job}{below}/cgroup.procs": f"{PID}\n{PID + 1}\n",
    "{job}/cpu.stat": "usage_usec {micro}\nnr_periods {periods}\nnr_throttled {throttled}\n",
    "{job}/cpu.max": "250000 100000\n",
    "{job}{below}/cpu.max": "max 100000\n",
    "{job}/memory.stat": f"anon {3 * GIB}\nfile {50 * GIB}\nshmem {GIB}\n",
    "{job}/memory.max": f"{GIB * 5}\n",
    "{job}{below}/memory.max": "max\n",
}
V1 = {
    "/cpu,cpuacct{job}{below}/cgroup.procs": f"{PID}\n{PID + 1}\n",
    "/cpu,cpuacct{job}/cpuacct.usage": "{micro}000\n",
    "/cpu,cpuacct{job}/cpu.stat": "nr_periods {periods}\nnr_throttled {throttled}\n",
    "/cpu,cpuacct{job}/cpu.cfs_quota_us": "250000\n",
    "/cpu,cpuacct{job}/cpu.cfs_period_us": "100000\n",
    "/cpu,cpuacct{job}{below}/cpu.cfs_quota_us": "-1\n",
    "/memory{job}/memory.stat": f"rss 0\ntotal_rss {3 * GIB}\ntotal_shmem {GIB}\n",
    "/memory{job}/memory.limit_in_bytes": f"{GIB * 5}\n",
    "/memory{job}{below}/memory.limit_in_bytes": "9223372036854771712\n",
}


@pytest.mark.parametrize(
    ("kind", "files", "job", "below"),
    [
        ("slurm", V2, "/system.slice/slurmstepd.scope/job_42", "/step_0/user/task_0"),
        ("slurm", V1, "/slurm/uid_1000/job_42", "/step_0"),
        ("pod", V2, f"/kubepods.slice/kubepods-pod{POD_UID.replace('-', '_')}.slice", "/cri"),
        ("container", V1, f"/docker/{CONTAINER}", "/inner"),
    ],
)
def test_a_jobs_cgroup_gives_its_processes_use_and_limits(node, kind, files, job, below):
    lines = [f"0::{job}{below}"]
    if files is V1:
        lines = [f"4:memory:{job}{below}", f"2:cpu,cpuacct:{job}{below}", "0::/"]
    for pid in (PID, PID + 1):
        node.simulation.set_load(node.cards[0].uuid, pid, cgroup="\n".join(lines))
    sampler, scopes = HostSampler(SimulatedMachine(node.simulation)), {0: Scope({PID}, kind)}
    for counts in ((5_000_000, 100, 10), (7_000_000, 110, 14)):
        words = dict(zip(("micro", "periods", "throttled"), counts, strict=True))
        for path, text in files.items():
            whole = "/sys/fs/cgroup" + path.format(job=job, below=below)
            node.simulation.put_file(whole, text.format(**words))
        time.sleep(0.01)
        samples = sampler.sample(scopes, at_once=True)
    sample = samples[0]
    assert sample.from_cgroup and set(sample.processes) == {PID, PID + 1}
    assert (sample.cpu_seconds, sample.cores, sample.throttled_ratio) == (2, 2.5, 0.4)
    assert (sample.memory_bytes, sample.memory_limit_bytes) == (4 * GIB, 5 * GIB)


@pytest.mark.parametrize(
    ("path", "text"),
    [
        (f"/proc/{PID}/io", "rchar: 1\nwchar: x\n"),
        (f"/proc/{PID}/schedstat", "1 x 1\n"),
        ("/sys/fs/cgroup{job}/cgroup.procs", f"x\n{PID}\n"),
        ("/sys/fs/cgroup{job}/cpu.max", "250000"),
    ],
)
def test_a_garbled_file_costs_only_its_own_reading(node, path, text):
    job = "/system.slice/slurmstepd.scope/job_42"
    node.simulation.set_load(node.cards[0].uuid, PID, cgroup=f"0::{job}")
    node.simulation.put_file(f"/sys/fs/cgroup{job}/memory.stat", f"anon {GIB}\n")
    node.simulation.put_file(path.format(job=job), text)
    machine = SimulatedMachine(node.simulation)
    machine.cpu_affinity = lambda _: {0, 1, 2, 3}
    sampler, scopes = HostSampler(machine), {0: Scope({PID}, "slurm")}
    sampler.sample(scopes, at_once=True)
    sample = sampler.sample(scopes, at_once=True)[0]
    assert (sample.memory_bytes, sample.cores, sample.read_bytes) == (GIB, 4, None)
    assert sample.processes[PID].cpu_wait_seconds is None
