"""Starts a worker process, exchanges messages with it, and stops it."""

import contextlib
import json
import os
import queue
import subprocess
import threading
from collections import deque
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import get_args

from gisagent.stress.worker.protocol import MARK, Exited, Order, Reply, WorkerPlan, to_line
from gisagent.util.errors import UnavailableError
from gisagent.util.text import quoted
from gisagent.util.typed_json import decode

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
_REPLIES = {kind.__name__: kind for kind in get_args(Reply)}


class Worker:
    """A process that sees only the GPUs in ``uuids``, or the same as we do if that is None.

    Start it from a thread that outlives it: the kernel kills it when that thread ends.
    """

    def __init__(self, python: str, plan: WorkerPlan, uuids: Sequence[str] | None) -> None:
        environment = {k: v for k, v in os.environ.items() if k not in _UNWANTED}
        if uuids is not None:
            environment["CUDA_VISIBLE_DEVICES"] = ",".join(uuids)
            environment.pop("CUDA_DEVICE_ORDER", None)
        try:
            self._process = subprocess.Popen(
                [python, str(ENTRY), json.dumps(asdict(plan))],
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
        self._messages: queue.Queue[Reply] = queue.Queue()
        threading.Thread(target=self._listen, name="worker", daemon=True).start()

    @property
    def pid(self) -> int:
        return self._process.pid

    @property
    def suspended(self) -> bool:
        """True while a signal or a debugger holds it."""
        with contextlib.suppress(OSError):
            return Path(f"/proc/{self.pid}/stat").read_bytes().rpartition(b") ")[2][:1] in b"Tt"
        return False

    def order(self, order: Order) -> None:
        """Send a command without blocking. A dead or stuck worker is detected from its replies."""
        with contextlib.suppress(OSError, ValueError):
            os.write(self._orders.fileno(), to_line(order).encode())

    def receive(self, timeout: float = 0) -> Reply | None:
        """The next reply. The last is `Exited`."""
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
                other, mark, reply = raw.decode(errors="replace").partition(MARK)
                if other.strip():
                    printed.append(other.strip()[:300])
                with contextlib.suppress(ValueError, KeyError):
                    values = json.loads(mark + reply)
                    self._messages.put(decode(_REPLIES[values["message"]], values))
        self._messages.put(Exited(self._process.wait(), "".join(printed)))
