"""Starts a torch worker process, exchanges messages with it, and stops it."""

import contextlib
import importlib.util
import json
import os
import queue
import shutil
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from gisagent.settings import Settings
from gisagent.util.advice import install_command
from gisagent.util.errors import UnavailableError, UsageError
from gisagent.util.text import quoted

Message = dict[str, Any]

ENTRY = Path(__file__).with_name("worker") / "__main__.py"
# torch can take minutes to import from a cold network file system.
START_SECONDS = 300.0
# These would turn fp32 into tf32 or the reverse, or hide memory from the test and the probe.
_UNWANTED = (
    "NVIDIA_TF32_OVERRIDE",
    "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE",
    "PYTORCH_CUDA_ALLOC_CONF",
    "PYTORCH_ALLOC_CONF",
    "CUDA_LAUNCH_BLOCKING",
)


def torch_advice(python: str) -> str:
    command = install_command("torch", python)
    return f"Install it with `{command}`, or name a Python that has it with --python."


def find_python(settings: Settings) -> str:
    """The Python for the workers. One named by --python is checked for torch only at start."""
    if settings.python is None:
        if importlib.util.find_spec("torch") is None:
            advice = torch_advice(sys.executable)
            raise UnavailableError(f"this needs torch, which is not installed.\n{advice}")
        return sys.executable
    # A path loses its leading "./" when it is parsed.
    found = shutil.which(settings.python) or shutil.which(settings.python.absolute())
    if found is None:
        raise UsageError(
            f"--python: {quoted(settings.python)} is not a program. Name an interpreter with torch."
        )
    return found


class Worker:
    """A torch process that sees only the GPUs in ``uuids``, or the same as we do if that is None.

    Start it from a thread that outlives it: the kernel kills it when that thread ends.
    """

    def __init__(self, python: str, plan: Mapping[str, Any], uuids: Sequence[str] | None) -> None:
        environment = {k: v for k, v in os.environ.items() if k not in _UNWANTED}
        if uuids is not None:
            environment["CUDA_VISIBLE_DEVICES"] = "" if plan["simulated"] else ",".join(uuids)
            environment.pop("CUDA_DEVICE_ORDER", None)
        try:
            self._process = subprocess.Popen(
                [python, str(ENTRY), json.dumps(plan)],
                env=environment,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        except OSError as error:
            raise UnavailableError(
                f"cannot start {quoted(python)}: {error.strerror}. Check --python."
            ) from None
        assert self._process.stdin and self._process.stdout
        self._orders, self._replies = self._process.stdin, self._process.stdout
        os.set_blocking(self._orders.fileno(), False)
        self._messages: queue.Queue[Message] = queue.Queue()
        threading.Thread(target=self._listen, name="worker", daemon=True).start()

    @property
    def pid(self) -> int:
        return self._process.pid

    def order(self, **values: object) -> None:
        """Send a command without blocking. A dead or stuck worker is detected from its replies."""
        with contextlib.suppress(OSError, ValueError):
            os.write(self._orders.fileno(), json.dumps(values).encode() + b"\n")

    def receive(self, timeout: float = 0) -> Message | None:
        """The next reply. The last is ``exited``, with the status and the last line printed."""
        try:
            return self._messages.get(timeout=timeout)
        except queue.Empty:
            return None

    def kill(self) -> None:
        """Kill the worker without waiting: a process stuck in the driver survives SIGKILL."""
        with contextlib.suppress(OSError):
            self._orders.close()
        self._process.kill()

    def wait(self, seconds: float) -> None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(seconds)

    def _listen(self) -> None:
        printed: deque[str] = deque(maxlen=1)
        with self._replies:
            for raw in self._replies:
                # A library may have printed a partial line before the reply.
                other, mark, reply = raw.decode(errors="replace").partition('{"event": ')
                if other.strip():
                    printed.append(other.strip()[:300])
                with contextlib.suppress(ValueError):
                    self._messages.put(json.loads(mark + reply))
        status = self._process.wait()
        self._messages.put({"event": "exited", "status": status, "text": "".join(printed)})
