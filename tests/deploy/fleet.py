"""Simulated nodes with jobs, faults and stress runs on them, and a Prometheus that watches."""

import contextlib
import subprocess
import time

from gisagent.settings import Settings
from gisagent.simulator.simulation import Simulation
from tests.daemon.running import Daemon
from tests.deploy.grafana import View
from tests.deploy.prometheus import Prometheus
from tests.deploy.tools import clean_environment
from tests.support import GISAGENT, eventually

POD_UID = "0f6c3c1e-5d0b-4b7a-9a54-2f1d7c9e8a10"
POD_CGROUP = f"0::/kubepods/burstable/pod{POD_UID}/{'ab' * 32}"
POD = "research/trainer-0"
GIB = 2**30


def _slurm(job_id, name):
    return {
        "cgroup": f"0::/system.slice/slurmstepd.scope/job_{job_id}/step_0/user/task_0",
        "environ": {
            "SLURM_JOB_ID": str(job_id),
            "SLURM_JOB_NAME": name,
            "SLURM_JOB_ACCOUNT": f"lab-{name}",
            "SLURM_JOB_PARTITION": "gpu",
        },
        "uid": 0,
    }


class Host:
    def __init__(self, stack, folder, name, kind):
        self._stack = stack
        self._env = {
            **clean_environment(),
            "GISAGENT_SIMULATE_NODE": kind,
            "GISAGENT_NODE_NAME": name,
            **({"GISAGENT_EXPECT_DRIVER": "1"} if name == "mig" else {}),
            "GISAGENT_STATE_DIR": str(folder),
            "GISAGENT_SOCKET": str(folder / f"{name}.sock"),
        }
        settings = Settings(simulate_node=kind, node_name=name, state_dir=folder)
        self.simulation = Simulation.open(settings)
        self.uuids = [card.uuid for card in self.simulation.spec.cards]
        variables = (f"{variable}={value}" for variable, value in self._env.items())
        self._command = ["env", "-i", *variables, *GISAGENT]
        flags = ("--listen", "127.0.0.1:0", "--interval", "0.5s")
        self.daemon = Daemon(folder / f"{name}.log", *flags, command=self._command)
        stack.callback(self.daemon.stop)

    def start(self, *arguments):
        process = subprocess.Popen([*self._command, *arguments], stdout=subprocess.DEVNULL)
        self._stack.callback(process.wait, 60)
        self._stack.callback(process.terminate)
        return process


class Fleet:
    """``server`` is busy, ``workstation`` is renumbered, ``mig`` has a pod, ``gone`` stops."""

    def __init__(self, stack, folder):
        kinds = {"server": "server", "workstation": "workstation", "mig": "mig", "gone": "mig"}
        self.hosts = {name: Host(stack, folder, name, kind) for name, kind in kinds.items()}
        for host in self.hosts.values():
            host.daemon.wait_until_listening()
            eventually(lambda daemon=host.daemon: daemon.get("/ready").status == 200)
        targets = [
            {"targets": [f"127.0.0.1:{host.daemon.port}"], "labels": {"instance": name}}
            for name, host in self.hosts.items()
        ]
        self.prometheus = Prometheus(folder, targets)
        stack.callback(self.prometheus.stop)
        self._test_cards()
        self.prometheus.wait_for(f"count(gisagent_build_info) == {len(kinds)}")
        self.start = int(time.time())
        self._run_jobs()
        self._go_wrong()
        self._renumber_while_prometheus_is_down()
        self.end = self._settled()

    def view(self, name, **chosen):
        return View(self.prometheus, name, self.start, self.end, **{"idle": "8s", **chosen})

    def _test_cards(self):
        server, workstation = self.hosts["server"], self.hosts["workstation"]
        passing = workstation.start("run-stress", "--nvml", "1", "--duration", "1s")
        assert server.start("bench", "--nvml", "0-3").wait(200) == 0
        server.simulation.inject("worker_fault", server.uuids[7], fault="flip")
        failing = server.start("run-stress", "--nvml", "7", "--duration", "1s")
        assert (failing.wait(200), passing.wait(200)) == (1, 0)
        assert server.start("diag", "--nvml", "7", "--level", "1").wait(200) == 1
        server.start("run-stress", "--nvml", "4", "--duration", "1h")

    def _run_jobs(self):
        server, workstation, mig = (self.hosts[name] for name in ("server", "workstation", "mig"))
        training = _slurm(42, "train")
        for position, uuid in enumerate(server.uuids[:3]):
            server.simulation.set_load(uuid, 5_000_000 + position, 1, 8 * GIB, **training)
        workstation.simulation.set_load(workstation.uuids[2], 5_000_000, 0.5, GIB, **training)
        server.simulation.set_load(server.uuids[3], 5_000_010, 0, GIB, **_slurm(43, "notebook"))
        workstation.simulation.set_load(
            workstation.uuids[1], 5_000_020, 1, GIB, **_slurm(41, "test")
        )
        mig.simulation.put_file(f"/var/log/pods/{POD.replace('/', '_')}_{POD_UID}/main/0.log", "")
        part = mig.simulation.spec.cards[0].slices[0]
        mig.simulation.set_load(part.uuid, 5_000_000, 0.7, GIB, cgroup=POD_CGROUP)
        self.prometheus.wait_for('gisagent_job_gpu_held_seconds_total{job_id="41"} > 2')
        workstation.simulation.clear_load(5_000_020)

    def _go_wrong(self):
        server, mig = self.hosts["server"], self.hosts["mig"]
        inject, cards = server.simulation.inject, server.uuids
        inject("reading", cards[0], name="temperature_celsius", value=88)
        inject("reading", cards[0], name="sm_clock_hertz", value=1e9)
        inject("reading", cards[0], name="clock_event_reasons", value=0x20)
        inject("reading", cards[1], name="pcie_link_width", value=4)
        inject("reading", cards[5], name="row_remap_failed", value=1)
        server.daemon.until(lambda scrape: scrape.all("gpu_problem", reason="row_remap_failed"))
        inject("count", cards[5], name="uncorrectable_ecc_errors", amount=1)
        inject("xid", cards[2], code=94)
        inject("reading", cards[6], name="power_watts", value=4294967)
        for code in (31, 48, 92):
            inject("xid", cards[5], code=code)
        mig.simulation.inject("lost", mig.uuids[2])
        gone = self.hosts["gone"]
        gone.simulation.inject("xid", gone.uuids[0], code=119)
        self.prometheus.wait_for('gisagent_gpu_xid_errors_total{instance="gone"}')
        gone.daemon.stop()
        self.prometheus.wait_for('up{instance="gone"} == 0')
        self.prometheus.wait_for('gisagent_gpu_ecc_errors_total{type="uncorrectable"} > 0')
        self.prometheus.wait_for('gisagent_gpu_problem{reason="pcie_narrow"}')
        self.prometheus.wait_for("gisagent_gpu_row_remap_failed == 1")

    def _renumber_while_prometheus_is_down(self):
        """No staleness marker is written then, so the old numbers linger beside the new."""
        workstation = self.hosts["workstation"]
        self.prometheus.stop()
        workstation.simulation.inject("dcgm_restart", ids=[0, 2, 1])
        workstation.daemon.until(
            lambda s: s.all("gpu_info", uuid=workstation.uuids[0], dcgm_id="0")
        )
        self.restart = time.time()
        self.prometheus.start()
        self.prometheus.wait_for('count(gisagent_gpu_info{instance="workstation"}) == 6')

    def _settled(self):
        """A moment by which all has shown, and around which no scrape was missed."""
        steady = "min_over_time(up[14s]) == 1 and count_over_time(up[14s]) >= 6"
        conditions = (
            f"count({steady}) == 3",
            'gisagent_job_running{job_id="41"} offset 4s == 0',
            "gisagent_stress_flops_per_second offset 4s and on (uuid) gisagent_stress_running == 1",
            'ALERTS{alertname="GisagentThermalSlowdown"} offset 4s',
            'count(ALERTS{alertname="GisagentMappingChanged"} offset 4s) == 2',
        )
        (found,) = self.prometheus.wait_for(" and on () ".join(f"({one})" for one in conditions))
        # A scrape that is under way will yet add samples to the last two seconds.
        return int(found["value"][0]) - 2


@contextlib.contextmanager
def running_fleet(folder):
    with contextlib.ExitStack() as stack:
        yield Fleet(stack, folder)
