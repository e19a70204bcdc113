"""The overlapping steps that put one task on each node of a Slurm job, with all its GPUs there."""

import re
import subprocess
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from gisagent.util.hostlist import expand_hostlist

_SCONTROL_SECONDS = 5
_NODES = re.compile(r"^ +Nodes=(\S+) CPU_IDs=\S* Mem=\S* GRES=(\S*)", re.MULTILINE)
_GPUS = re.compile(r"(?:^|,)(?:gres[:/])?gpu(?::[^:(,]+)?:([0-9]{1,4})\(")
_PER_JOB = re.compile(r"^ +TresPerJob=\S*gpu", re.MULTILINE)
# srun takes the shape of the job's own tasks, and where their streams go, from these.
_INHERITED = re.compile(
    r"SRUN_|SLURM_(NTASKS|NPROCS|NNODES|CPUS_PER_|CPU_BIND|MEM_PER_GPU|MEM_BIND|GPUS$|GPUS_PER_"
    r"|GPU_|GRES|TRES_|DISTRIBUTION|HOSTFILE|HINT|LABELIO|STD(IN|OUT|ERR)MODE|EXPORT_ENV|EXACT"
    r"|EXCLUSIVE|BCAST|PROLOG|EPILOG|TASK_PROLOG|TASK_EPILOG|UNBUFFEREDIO)"
)


@dataclass(frozen=True)
class Step:
    nodes: tuple[str, ...]
    # On each of the nodes; None if Slurm does not say.
    gpu_count: int | None = None
    gres_options: tuple[str, ...] = ()

    @property
    def srun(self) -> list[str]:
        count = len(self.nodes)
        return [
            *("srun", "--overlap", "--job-name=gisagent", f"--nodelist={','.join(self.nodes)}"),
            *(f"--nodes={count}", f"--ntasks={count}", "--ntasks-per-node=1", "--cpus-per-task=1"),
            *("--cpu-bind=none", "--mpi=none", "--kill-on-bad-exit=0", "--wait=0", "--quiet"),
            *("--export=ALL", "--input=all", *self.gres_options),
        ]


def steps_for(shown: str, nodes: Sequence[str]) -> list[Step]:
    """From ``scontrol -d show job``.

    By itself a step gets one task's GPUs under --gpus-per-task, and none under --exclusive. Under
    --gpus, nodes may differ in their count, and Slurm refuses a step that asks by node.
    """
    by_count: dict[int, list[str]] = defaultdict(list)
    for listed, gres in _NODES.findall(shown):
        by_count[sum(map(int, _GPUS.findall(gres)))] += expand_hostlist(listed) or ()
    if sorted(name for names in by_count.values() for name in names) != sorted(nodes):
        return [Step(tuple(nodes))]
    in_total = len(by_count) > 1 or _PER_JOB.search(shown)
    return [
        Step(
            tuple(names),
            count,
            (f"--gpus={count * len(names)}" if in_total else f"--gres=gpu:{count}",),
        )
        for count, names in by_count.items()
        if count
    ] or [Step(tuple(nodes))]


def show_job(job_id: str) -> str:
    """Empty if the controller does not answer."""
    try:
        command = ["scontrol", "--details", "show", "job", job_id]
        done = subprocess.run(command, capture_output=True, timeout=_SCONTROL_SECONDS)
    except (OSError, subprocess.TimeoutExpired):
        return ""
    return done.stdout.decode(errors="replace")


def step_environment(environ: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in environ.items() if not _INHERITED.match(name)}
