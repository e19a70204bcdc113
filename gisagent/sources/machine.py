"""Everything that the adapters ask of the machine. The simulator stands in at this line.

Imports stand inside the methods so that the collector process loads only what it uses.
"""

import atexit
import contextlib
import os
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

MAX_FILE_BYTES = 4 * 2**20
# Without persistence mode, a driver wakes each card in turn.
PROBE_SECONDS = 30
CUDA_VARIABLES = ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER")

# Probes that a kill did not end, because they are inside the driver.
_stuck: list[Any] = []
_running: set[Any] = set()


class Machine:
    """The real machine. It holds nothing open, so it can be sent to a child process."""

    simulated = False

    def load_nvml(self) -> Any:
        """The module ``pynvml``."""
        import pynvml

        return pynvml

    def ask_cuda(self, variables: Mapping[str, str]) -> dict[str, Any]:
        """What `cuda_probe` finds in a fresh process that has these `CUDA_VARIABLES`."""
        import json

        from gisagent.util import installation

        installation.require_unchanged()
        inherited = {key: value for key, value in os.environ.items() if key not in CUDA_VARIABLES}
        probe = os.path.join(os.path.dirname(__file__), "cuda_probe.py")
        status, output = _run([sys.executable, "-I", "-S", probe], {**inherited, **variables})
        try:
            return dict(json.loads(output.splitlines()[-1]))
        except (IndexError, ValueError, TypeError):
            raise OSError(f"the CUDA probe ended with status {status} and no answer") from None

    def ask_started_cuda(self) -> dict[str, Any] | None:
        """This very process's numbering, if it has started CUDA. Asking does not start it."""
        from gisagent.sources import cuda_probe

        return cuda_probe.list_if_started()

    def run_nvidia_smi(self, arguments: Sequence[str]) -> tuple[int, str]:
        import shutil

        program = shutil.which("nvidia-smi", path=os.environ.get("PATH") or os.defpath)
        if program is None:
            raise FileNotFoundError("nvidia-smi is not on PATH")
        return _run([program, *arguments], os.environ)

    @property
    def probing(self) -> bool:
        """Whether an nvidia-smi or a CUDA probe of ours still runs, and so holds the driver."""
        return any(process.poll() is None for process in (*_stuck, *_running.copy()))

    def read(self, path: str) -> bytes:
        """A file of /proc or /sys."""
        descriptor, data = os.open(path, os.O_RDONLY), b""
        try:
            # In pieces: under /proc/sys the kernel allocates all that is asked for, or refuses.
            while len(data) < MAX_FILE_BYTES and (piece := os.read(descriptor, 32_768)):
                data += piece
            return data
        finally:
            os.close(descriptor)

    def boot_id(self) -> str | None:
        try:
            return self.read("/proc/sys/kernel/random/boot_id").decode().strip()
        except OSError:
            return None

    def uptime_seconds(self) -> float | None:
        try:
            return float(self.read("/proc/uptime").split()[0])
        except (OSError, ValueError, IndexError):
            return None

    def driver_load(self) -> str | None:
        """Changes whenever the driver is loaded again: sysfs never gives an inode twice."""
        try:
            return str(os.stat("/sys/module/nvidia").st_ino)
        except OSError:
            return None

    def listdir(self, path: str) -> list[str]:
        return os.listdir(path)

    def subfolders(self, path: str) -> list[str]:
        with os.scandir(path) as entries:
            return [entry.name for entry in entries if entry.is_dir(follow_symlinks=False)]

    def pids(self) -> list[int]:
        return [int(name) for name in os.listdir("/proc") if name.isdecimal()]

    def cpu_affinity(self, pid: int) -> set[int]:
        """Empty if the process has ended."""
        try:
            return os.sched_getaffinity(pid)
        except OSError:
            return set()

    def readlink(self, path: str) -> str:
        return os.readlink(path)

    def may_open(self, device: str) -> bool:
        """Whether permissions and the device cgroup allow it. Opening would wake the card."""
        return os.access(device, os.R_OK | os.W_OK)

    def read_kernel_log(self) -> list[tuple[float, str]]:
        """The messages that the kernel still holds, each with its seconds since the boot."""
        messages: list[tuple[float, str]] = []
        with open(os.open("/dev/kmsg", os.O_RDONLY | os.O_NONBLOCK), "rb", buffering=0) as log:
            while True:
                try:
                    record = log.read(8_192)
                except BrokenPipeError:  # Old records were overwritten meanwhile.
                    continue
                if not record:
                    return messages
                if found := _kernel_message(record):
                    prefix, message = found
                    messages.append((int(prefix.split(",")[2]) / 1e6, message))

    def may_read(self, device: str) -> bool:
        return os.access(device, os.R_OK)

    def follow_kernel_log(self) -> Callable[[], list[str]]:
        """A function that gives the kernel's messages since its last call, without waiting."""
        import weakref

        log = os.open("/dev/kmsg", os.O_RDONLY | os.O_NONBLOCK)

        def news() -> list[str]:
            messages = []
            # EAGAIN is the end. EPIPE means that old records were overwritten: read on next time.
            with contextlib.suppress(OSError):
                while record := os.read(log, 8_192):
                    if found := _kernel_message(record):
                        messages.append(found[1])
            return messages

        weakref.finalize(news, os.close, log).atexit = False
        os.lseek(log, 0, os.SEEK_END)
        return news


def _kernel_message(record: bytes) -> tuple[str, str] | None:
    """The prefix and the text of a record of /dev/kmsg, if the kernel itself wrote it."""
    prefix, _, message = record.decode(errors="replace").partition(";")
    # Programs can write here too, but never with the kernel's own facility, 0.
    own = prefix[1:2] == "," and prefix[0] < "8"
    return (prefix, message.partition("\n")[0]) if own else None


def _run(command: Sequence[str], environment: Mapping[str, str]) -> tuple[int, str]:
    import select

    from gisagent.util import processes

    _stuck[:] = [process for process in _stuck if process.poll() is None]
    if any(process.args == command for process in _stuck):
        raise TimeoutError("an earlier call is still stuck in the driver")
    deadline, output = time.monotonic() + PROBE_SECONDS, b""
    reading, writing = os.pipe()
    with open(reading, "rb", buffering=0) as pipe, contextlib.ExitStack() as afterwards:
        with open(writing, "wb"):
            process = processes.start(command, environment, output=writing)
        kill = process.kill
        atexit.register(kill)
        afterwards.callback(atexit.unregister, kill)
        _running.add(process)
        afterwards.callback(_running.discard, process)
        waiting = select.poll()
        waiting.register(pipe, select.POLLIN)
        while (left := deadline - time.monotonic()) > 0 and waiting.poll(left * 1_000):
            if not (piece := pipe.read(2**16)):
                break
            output += piece
        if not processes.ends(process, deadline - time.monotonic()):
            # It is not waited for, because a process inside the driver may be unkillable.
            kill()
            _stuck.append(process)
            raise TimeoutError(f"no answer within {PROBE_SECONDS} s")
    return process.returncode or 0, output.decode(errors="replace")
