"""The checks of `gisagent doctor`."""

import json
import os
import shlex
import subprocess
import sys
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from gisagent.mapping.select import has_no_driver
from gisagent.model.gpu_map import GpuMap
from gisagent.model.sighting import BROKEN, SourceStatus
from gisagent.node import control
from gisagent.node.node import Node
from gisagent.owners.process import in_host_pid_namespace
from gisagent.sources.dcgm.install import find_bindings
from gisagent.stress.engines import find_python
from gisagent.stress.process import START_SECONDS
from gisagent.util.advice import install_command
from gisagent.util.errors import GisagentError
from gisagent.util.files import nearest_existing
from gisagent.util.threads import in_background

_ASK_TORCH = (
    "import json, torch; print('\\n' + json.dumps([torch.__version__, torch.version.cuda]))"
)
_INSTALL_DCGM = "sudo apt-get install datacenter-gpu-manager-4-core (from NVIDIA's repository)"
_WITHOUT_DCGM = "DCGM IDs, groups and job statistics; NVML gives the readings and reports"


@dataclass(frozen=True)
class Check:
    """One check's result. ``absent``: an optional part is missing. ``problem``: it is broken.

    A part that works with limits is ``ok``, and has ``lost`` and ``next_step`` too.
    """

    name: str
    state: Literal["ok", "absent", "problem"]
    found: str
    lost: str | None = None
    next_step: str | None = None


def run_checks(node: Node) -> list[Check]:
    python = find_python(node.settings) if node.settings.python else sys.executable
    torch = in_background(_torch, python, node.machine.simulated)
    gpu_map = node.map()
    sources = gpu_map.sources
    need_a_driver = [
        _source("nvml", sources["nvml"], "readings, jobs and verdicts", "nvidia-smi"),
        _source("nvidia-smi", sources["nvidia_smi"], "nvidia-smi's numbers", "which nvidia-smi"),
        _source("cuda", sources["cuda"], "CUDA and torch indices, stress", "ldconfig -p"),
        _cuda_variables(gpu_map),
        _cards(gpu_map),
        torch.result(),
        *_dcgm(node),
    ]
    if has_no_driver(gpu_map):
        # As on a login node, where nothing is wrong and nothing should be installed.
        need_a_driver = [
            check if check.state == "ok" else replace(check, next_step="see driver above")
            for check in need_a_driver
        ]
    return [
        _driver(gpu_map),
        *need_a_driver,
        _kernel_log(node),
        _state_folder(node.settings.state_folder),
        _pid_namespace(node),
        _daemon(node),
    ]


def _source(name: str, status: SourceStatus, lost: str, look: str) -> Check:
    if status.state == "up":
        return Check(name, "ok", status.version or "answers")
    if status.state == "absent":
        fix = f"install the NVIDIA driver, or use `docker run --gpus all`; check with `{look}`"
        return Check(name, "absent", str(status.reason), lost, fix)
    return Check(name, "problem", str(status.reason), lost, "sudo dmesg | grep NVRM")


def _driver(gpu_map: GpuMap) -> Check:
    version = gpu_map.sources["minor"].version or gpu_map.sources["nvml"].version
    if version:
        return Check("driver", "ok", version)
    fix = "run it in a job that has a GPU, or add --simulate; with a GPU here, install its driver"
    return Check("driver", "absent", "no NVIDIA driver is loaded", "all but --simulate", fix)


def _cuda_variables(gpu_map: GpuMap) -> Check:
    variables = gpu_map.cuda_environment
    if gpu_map.notes:
        fix = f"unset {' '.join(variables)}"
        return Check("cuda-variables", "problem", " ".join(gpu_map.notes), "GPUs in CUDA", fix)
    shown = " ".join(f"{name}={shlex.quote(value)}" for name, value in variables.items())
    return Check("cuda-variables", "ok", shown or "none set")


def _cards(gpu_map: GpuMap) -> Check:
    problems = [
        *(f"{g.bus_id or 'a card'}: {g.reason}" for g in gpu_map if g.state in BROKEN),
        *(conflict.message for conflict in gpu_map.conflicts),
    ]
    if problems:
        fix = "`gisagent list` shows them; `sudo dmesg | grep Xid` may say why"
        return Check("gpus", "problem", "; ".join(problems), "those cards or numbers", fix)
    usable = sum(gpu.state == "ok" for gpu in gpu_map)
    found = f"{usable} of {len(gpu_map)} usable by this process"
    if usable:
        return Check("gpus", "ok", found)
    fix = "ask for one: `srun --gpus 1`, or `docker run --gpus all`"
    if gpu_map.sources["nvml"].state == "down":
        fix = "fix nvml first: see above"
    return Check("gpus", "absent", found, "all but --simulate", fix)


def _torch(python: str, simulated: bool) -> Check:
    lost = "matrix products in run-stress and bench; list --verify"
    fix = f"{install_command('torch', python)}, or name another Python with --python"
    try:
        done = subprocess.run(
            [python, "-c", _ASK_TORCH],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            cwd="/",
            timeout=START_SECONDS,
        )
        if done.returncode:
            said = (done.stderr.strip().splitlines() or [f"exit {done.returncode}"])[-1][:200]
            missing = "No module named 'torch'" in said
            return Check("torch", "absent" if missing else "problem", said, lost, fix)
        version, cuda = json.loads(done.stdout.splitlines()[-1])
    except (OSError, ValueError, IndexError, TypeError, subprocess.TimeoutExpired):
        return Check("torch", "problem", f"{python} did not answer as a Python", lost, fix)
    if cuda or simulated:
        return Check("torch", "ok", f"{version}, for {f'CUDA {cuda}' if cuda else 'the CPU'}")
    fix = f"install a CUDA build: {install_command('--force-reinstall torch', python)}"
    return Check("torch", "problem", f"{version} is built without CUDA", lost, fix)


def _dcgm(node: Node) -> list[Check]:
    """Check the bindings, the library and the engine, stopping at the first that fails."""
    settings, status = node.settings, node.map().sources["dcgm"]
    if status.state == "off":
        return [Check("dcgm", "absent", str(status.reason), _WITHOUT_DCGM, "--dcgm-host auto")]
    if node.simulation:
        bindings = "simulated" if node.simulation.spec.dcgm else None
    else:
        found = find_bindings(settings.dcgm_bindings)
        bindings = str(found.folder) if found else None
    state: Literal["absent", "problem"] = "absent" if status.state == "absent" else "problem"
    if bindings is None:
        return [Check("dcgm-bindings", state, str(status.reason), _WITHOUT_DCGM, _INSTALL_DCGM)]
    checks = [Check("dcgm-bindings", "ok", bindings)]
    if status.state == "up":
        engine = f"{status.version} ({(status.mode or '').replace('_', ' ')})"
        return [*checks, Check("dcgm-library", "ok", "loaded"), Check("dcgm-engine", "ok", engine)]
    if "libdcgm" in (status.reason or ""):
        library = Check("dcgm-library", "problem", str(status.reason), _WITHOUT_DCGM, _INSTALL_DCGM)
        return [*checks, library]
    lost = "DCGM IDs and --use-dcgm-group; --dcgm-group tries an embedded engine"
    fix = "sudo systemctl restart nvidia-dcgm"
    return [*checks, Check("dcgm-engine", state, str(status.reason), lost, fix)]


def _kernel_log(node: Node) -> Check:
    if node.kernel_log_readable:
        return Check("kernel-log", "ok", "readable")
    lost = "XIDs that only the kernel's log shows, such as those of a card that is already lost"
    fix = "give the daemon CAP_SYSLOG, or `sudo sysctl kernel.dmesg_restrict=0`"
    return Check("kernel-log", "absent", "no permission to read /dev/kmsg", lost, fix)


def _state_folder(folder: Path) -> Check:
    nearest = nearest_existing(folder.absolute())
    if os.path.isdir(nearest) and os.access(nearest, os.W_OK | os.X_OK):
        return Check("state-folder", "ok", str(folder))
    lost = "the map's cache, `job start`, and the daemon's records"
    fix = "export GISAGENT_STATE_DIR=A-FOLDER-YOU-CAN-WRITE"
    return Check("state-folder", "problem", f"cannot write to {folder}", lost, fix)


def _pid_namespace(node: Node) -> Check:
    if in_host_pid_namespace(node.machine):
        return Check("pid-namespace", "ok", "the host's")
    lost = "the owners of GPU processes outside this container"
    fix = "docker run --pid host, or hostPID: true"
    return Check("pid-namespace", "absent", "a container's", lost, fix)


def _daemon(node: Node) -> Check:
    lost = "Prometheus metrics, and records of jobs that run without `job run`"
    try:
        status = control.request(node.settings, "status", timeout=3)
    except control.NoDaemonError:
        return Check(
            "daemon",
            "absent",
            "not running: no answer on the control socket",
            lost,
            "gisagent serve",
        )
    except GisagentError as error:
        return Check("daemon", "problem", str(error), lost, "journalctl -u gisagent")
    found = f"{status['version']} on {status['listen']}"
    if status["paused"]:
        return Check("daemon", "problem", f"{found}, paused", lost, "gisagent resume")
    if not status["ready"]:
        return Check("daemon", "problem", f"{found}, no readings", lost, "journalctl -u gisagent")
    if status["missing"]:
        fix = "grant it the capabilities that docs/daemon.md names, with `systemctl edit gisagent`"
        return Check(
            "daemon", "ok", f"{found}, with limited access", "; ".join(status["missing"]), fix
        )
    return Check("daemon", "ok", found)
