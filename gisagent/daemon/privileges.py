"""The optional access that the daemon has, and what is lost without it."""

from dataclasses import dataclass

from gisagent.node.node import Node
from gisagent.owners.process import in_host_pid_namespace
from gisagent.sources.machine import Machine


@dataclass(frozen=True)
class Privilege:
    name: str
    held: bool
    without: str


def find_privileges(node: Node) -> tuple[Privilege, ...]:
    return (
        Privilege(
            "kernel_log",
            node.kernel_log_readable,
            "XIDs that appear only in the kernel log are not counted. Grant CAP_SYSLOG.",
        ),
        Privilege(
            "host_pids",
            in_host_pid_namespace(node.machine),
            "GPU processes outside this container get no owner. Share the host's PID namespace.",
        ),
        Privilege(
            "process_environments",
            _may_read(node.machine, "/proc/1/environ"),
            "The CUDA indices inside other users' processes are unknown. "
            "Grant CAP_SYS_PTRACE and CAP_DAC_READ_SEARCH.",
        ),
    )


def _may_read(machine: Machine, path: str) -> bool:
    try:
        machine.read(path)
    except OSError:
        return False
    return True
