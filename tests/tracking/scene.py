"""Processes in jobs, pods and containers, for a simulated node."""

import os

from gisagent.node.control import request

PID = 5_000_000
GIB = 2**30
SCOPE = "/system.slice/slurmstepd.scope"
CONTAINER = "0123456789abcdef" * 4
DOCKER = f"0::/system.slice/docker-{CONTAINER}.scope"
POD_UID = "3f1c9a52-7b0e-4d11-9c3a-5e2f8a6b7c90"
POD = f"0::/kubepods/burstable/pod{POD_UID}/{CONTAINER}"
ENERGY = "job_gpu_energy_joules_total"


def slurm(job):
    folder = f"job_{job}" if str(job).isdigit() else job
    return f"0::{SCOPE}/{folder}/step_0/user/task_0"


def hook(node, op, job_id, **arguments):
    """What a prolog or an epilog sends."""
    return request(node.settings, op, id=str(job_id), hook=True, **arguments)


def held(scrape, job_id):
    return {sample.labels["uuid"] for sample in scrape.all("job_gpu_info", job_id=job_id)}


def records(node):
    folder = node.settings.state_folder / "daemon-jobs"
    # Not glob, which fails if a folder is pruned under it.
    return [name for _, _, names in os.walk(folder) for name in names if name[0] != "."]
