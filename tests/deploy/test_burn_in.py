"""burn-in.sh over stand-ins for Slurm's commands. tests/jobs/test_slurm.py has the real ones."""

import os
import subprocess

from tests.stress.support import is_running
from tests.support import ROOT, eventually

COMMANDS = {
    "sinfo": "echo node1 drained gpu:8",
    "scancel": "true",
    "scontrol": "echo ClusterName = lab",
    "srun": "echo $$ >srun.tmp && mv srun.tmp srun.pid && exec sleep 60",
}


def test_stopping_a_burn_in_stops_the_load_on_a_drained_node(tmp_path):
    for name, body in COMMANDS.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    words = [ROOT / "deploy/slurm/burn-in.sh", "--diag", "4", "--drained", "gpu"]
    env = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "TMPDIR": str(tmp_path)}
    with subprocess.Popen(words, cwd=tmp_path, env=env) as script:
        eventually(lambda: (tmp_path / "srun.pid").exists() and any(tmp_path.glob("*/node1.pid")))
        script.terminate()
    srun = int((tmp_path / "srun.pid").read_text())
    assert script.returncode == 3
    assert eventually(lambda: not is_running(srun))
