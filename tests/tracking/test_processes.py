import os
import subprocess
import sys
import threading

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gisagent.owners.process import HOST_PID_NAMESPACE, GpuPids, read_environment, read_process
from gisagent.sources.machine import Machine
from tests.support import eventually
from tests.tracking.scene import PID, slurm


class Files(Machine):
    def __init__(self, files):
        self.files = files

    def read(self, path):
        if path not in self.files:
            raise FileNotFoundError(path)
        content = self.files[path]
        return content.pop(0) if isinstance(content, list) else content

    def readlink(self, path):
        return HOST_PID_NAMESPACE


def stat(name, started):
    return b"7 (%s) S 1 7 7 %s%d 0 0\n" % (name, b"0 " * 15, started)


def test_a_real_process_is_read_whatever_it_calls_itself():
    code = "open('/proc/self/comm', 'wb').write(b'a) Z 1\\n(\\xff'); print(flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(
        [sys.executable, "-c", code], env={**os.environ, "A": "b=c"}, **pipes
    ) as child:
        child.stdout.readline()
        process = read_process(Machine(), child.pid)
        assert (process.name, process.uid) == ("a) Z 1\n(\\xff", os.getuid())
        assert process.parent == os.getpid()
        assert read_environment(Machine(), process)["A"] == "b=c"
        child.kill()
        # It is a zombie until it is waited for.
        eventually(lambda: read_process(Machine(), child.pid) is None)


def test_a_threads_number_is_no_process():
    found = []
    thread = threading.Thread(
        target=lambda: found.append(read_process(Machine(), threading.get_native_id()))
    )
    thread.start()
    thread.join()
    assert found == [None]


def test_a_reused_pid_does_not_inherit_the_job():
    files = {"/proc/7/stat": stat(b"old", 100), "/proc/7/cgroup": slurm(42).encode()}
    pids = GpuPids(Files(files))
    assert pids.look_up([7])[7].cgroup.slurm.job_id == "42"
    files |= {"/proc/7/stat": stat(b"new", 200), "/proc/7/cgroup": b"0::/"}
    assert pids.look_up([7])[7].cgroup.slurm is None


def test_a_pid_that_is_reused_while_it_is_read_is_nobodys():
    assert read_process(Files({"/proc/7/stat": [stat(b"old", 100), stat(b"new", 200)]}), 7) is None


@given(st.binary(max_size=200), st.binary(max_size=15), st.binary(max_size=200))
def test_no_content_of_proc_is_a_crash(junk, name, status):
    read_process(Files({"/proc/7/stat": junk}), 7)
    files = {"/proc/7/stat": stat(name, 100), "/proc/7/status": status, "/proc/7/cgroup": junk}
    assert read_process(Files(files), 7).started == 100


@pytest.mark.case("J7")
def test_in_a_container_a_pid_is_believed_only_if_it_has_a_gpu_open(node, serve):
    simulation, uuid = node.simulation, node.cards[0].uuid
    simulation.put_file("/proc/self/ns/pid", "pid:[4026532999]")
    simulation.set_load(uuid, PID, name="stranger", cgroup=slurm(41))
    simulation.set_load(uuid, PID + 1, name="train", cgroup=slurm(42))
    simulation.put_file(f"/proc/{PID}/fd/3", "/dev/null")
    simulation.put_file(f"/proc/{PID + 1}/fd/3", "/dev/nvidiactl")
    scrape = serve("--process-metrics").until_value("job_running", 1, job_id="42")
    assert scrape.value("jobs") == 1
    assert "stranger" not in scrape.text
    assert not scrape.labels("process_info", pid=str(PID)).get("user")
    assert scrape.labels("process_info", pid=str(PID + 1))["name"] == "train"
