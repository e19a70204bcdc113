#!/usr/bin/env python3
"""Slurm HealthCheckProgram: drains a node for a failure in `gisagent health`, or a missing GPU.

    HealthCheckProgram=/etc/slurm/gisagent/healthcheck.py
    HealthCheckInterval=300

It only reads, so it is safe beside running jobs. It never resumes a node or replaces another
reason to drain, and where the check itself cannot run it logs that and drains nothing.
It runs under the system's Python, from 3.6.
"""

import json
import os
import re
import socket
import subprocess
import sys
import syslog
import time

# Slurm allows 60 s in all. gisagent takes 35 s to call a silent driver hung.
CHECK_SECONDS, DRAIN_SECONDS = 48, 10
DEADLINE = time.monotonic() + CHECK_SECONDS
WITH_SITE_SETTINGS = """
set -a
[ ! -r /etc/default/gisagent-slurm ] || . /etc/default/gisagent-slurm
exec "${GISAGENT:-gisagent}" "$@"
"""


def run(*command, seconds=None):
    # To timeout, 0 means no limit.
    seconds = seconds or max(0.1, DEADLINE - time.monotonic())
    return subprocess.run(  # noqa: UP022 (capture_output is new in Python 3.7)
        ["timeout", "-s", "KILL", f"{seconds:.1f}", *command],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        encoding="utf-8",
        errors="replace",
    )


def gisagent(*arguments):
    return run("sh", "-c", WITH_SITE_SETTINGS, "sh", *arguments)


def faults(expected):
    """What is wrong with this node, which should have ``expected`` GPUs or MIG slices."""
    done = gisagent("health", "--json")
    if not done.stdout:
        raise OSError(f"gisagent health ended with status {done.returncode}: {done.stderr}")
    report = json.loads(done.stdout)
    found = [p["message"] for p in report["health"]["problems"] if p["severity"] == "failure"]
    if not report["gpus"]:
        return [f"no GPU answers: {report['reason']}", *found]
    present = sum(card["mig_slices"] or 1 for card in report["gpus"])
    return found if present >= expected else [f"{present} of {expected} GPUs are present", *found]


def main():
    os.environ["PATH"] = os.environ.get("PATH", "/usr/bin") + ":/usr/local/bin:/usr/bin:/bin"
    node = os.environ.get("SLURMD_NODENAME") or socket.gethostname().partition(".")[0]
    shown = run("scontrol", "show", "node", node).stdout
    fields = dict(re.findall(r"^ +(Gres|State)=(\S+)", shown, re.MULTILINE))
    if "State" not in fields:
        raise OSError(f"scontrol does not show the node {node}")
    counts = re.findall(r"(?:^|,)gpu(?::[^:(,]+)?:([0-9]+)(?=[(,]|$)", fields.get("Gres", ""))
    if not counts or re.search("DRAIN|DOWN", fields["State"]):
        return 0
    found = faults(sum(map(int, counts)))
    if found:
        reason = f"gisagent: {'; '.join(found)}"[:250]
        log(f"draining {node}: {reason}")
        drain = [f"NodeName={node}", "State=DRAIN", f"Reason={reason}"]
        done = run("scontrol", "update", *drain, seconds=DRAIN_SECONDS)
        if done.returncode:
            log(f"{node} was not drained: scontrol ended with {done.returncode}: {done.stderr}")
    return 1 if found else 0


def log(text):
    print(text, file=sys.stderr)
    syslog.openlog("gisagent")
    syslog.syslog(syslog.LOG_WARNING, text)


if __name__ == "__main__":
    try:
        sys.exit(main())
    except (OSError, ValueError) as error:
        log(f"the GPU health check did not run: {error}")
        sys.exit(3)
