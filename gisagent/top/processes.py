"""Each GPU's processes, with their users, jobs, command lines and CUDA indices."""

import contextlib
from collections import defaultdict
from collections.abc import Collection
from concurrent.futures import Future
from dataclasses import dataclass, replace

from gisagent.model.snapshot import Snapshot
from gisagent.node.node import Node
from gisagent.owners.owner import Owner
from gisagent.owners.process import GpuPids, Process, is_alive
from gisagent.records.shares import uses_of
from gisagent.top.view import ProcessView
from gisagent.tracking.finder import Finder
from gisagent.tracking.processes import ProcessRows
from gisagent.util.errors import UnavailableError
from gisagent.util.threads import SerialExecutor

_MAX_COMMAND_BYTES = 400


@dataclass(frozen=True)
class Listing:
    # By UUID. None where a GPU's processes cannot be listed.
    by_gpu: dict[str, tuple[ProcessView, ...] | None]
    # How many more there are than the setting max_process_series allows.
    left_out: int
    # False while command lines or CUDA indices are still being found.
    complete: bool


class ProcessLister:
    def __init__(self, node: Node) -> None:
        self._machine = node.machine
        self._pids = GpuPids(node.machine)
        # A process's cgroup names its pod, so the kubelet, which needs root, is not asked.
        settings = replace(node.settings, kubernetes=False, kubelet_socket=None)
        self._finder = Finder(settings, node.machine, lambda _: None)
        self._rows = ProcessRows(node, self._finder.user, lambda: False)
        # Reading the command line of a process that is stuck in the driver blocks.
        self._executor = SerialExecutor("command-lines")
        self._reading: Future[dict[Process, str]] | None = None
        self._commands: dict[Process, str] = {}

    def listing(self, snapshot: Snapshot) -> Listing:
        uses = uses_of(snapshot)
        known = self._pids.look_up(p.pid for use in uses.values() for p in use.processes or ())
        if self._pids.sees_all:
            # The driver goes on listing a process for a while after its end.
            uses = {uuid: use.only(known) for uuid, use in uses.items()}
        self._finder.name_pods(uses, known)
        owners = {pid: self._finder.owner(process) for pid, process in known.items()}
        self._finder.keep_sluids({owner.id for owner in owners.values() if owner})
        self._follow_commands(known.values())
        rows, left_out = self._rows.rows(snapshot.map, uses, known, {})
        graphics = {
            (p.pid, uuid)
            for uuid, use in uses.items()
            for p in use.processes or ()
            if not p.compute
        }
        found: defaultdict[str, list[ProcessView]] = defaultdict(list)
        for row in rows:
            process, owner = known.get(row.pid), owners.get(row.pid)
            found[row.uuid].append(
                ProcessView(
                    row.pid,
                    (process and self._commands.get(process)) or row.name,
                    row.user,
                    _owner_title(owner) if owner else None,
                    row.cuda_index,
                    row.memory_bytes,
                    (row.pid, row.uuid) not in graphics,
                )
            )
        by_gpu = {u: None if use.processes is None else tuple(found[u]) for u, use in uses.items()}
        return Listing(by_gpu, left_out, not (self._rows.asking or self._reading))

    def _follow_commands(self, processes: Collection[Process]) -> None:
        if self._reading and self._reading.done():
            reading, self._reading = self._reading, None
            # At the limit of threads, the short names stand.
            with contextlib.suppress(UnavailableError):
                self._commands |= reading.result()
        self._commands = {p: self._commands[p] for p in processes if p in self._commands}
        if not self._reading and (new := [p for p in processes if p not in self._commands]):
            self._reading = self._executor.submit(lambda: {p: self._command(p) for p in new})

    def _command(self, process: Process) -> str:
        """The command line, without the program's folder. Empty if it cannot be read."""
        try:
            data = self._machine.read(f"/proc/{process.pid}/cmdline")
        except OSError:
            return ""
        program, _, arguments = data.partition(b"\0")
        # A title that a program has set for itself is one long word, and no path.
        if b" " not in program:
            program = program.rpartition(b"/")[2]
        line = (program + b" " + arguments)[:_MAX_COMMAND_BYTES].replace(b"\0", b" ").strip()
        return line.decode(errors="backslashreplace") if is_alive(self._machine, process) else ""


def _owner_title(owner: Owner) -> str:
    if owner.kind == "pod":
        return f"pod {owner.id}" if "/" in owner.id else owner.id
    return f"job {owner.id}" if owner.kind == "slurm" else owner.id
