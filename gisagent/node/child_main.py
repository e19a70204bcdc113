"""The child's end of `gisagent.node.child`. It imports little, to stay small."""

import contextlib
import gc
import importlib
import os
import pickle
import queue
import signal
import sys
import threading
from typing import Any, BinaryIO

from gisagent.util.errors import GisagentError, UnavailableError
from gisagent.util.limits import NO_THREAD, conserve_address_space

_JOB_SIGNALS = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2")
_CLOSE_SECONDS = 5


def serve() -> None:
    """Standard input is the socket to the parent."""
    # The last reading and the clean-up come after a job's signals, so we must outlive them.
    for name in _JOB_SIGNALS:
        signal.signal(getattr(signal, name), signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    conserve_address_space()
    with open(os.dup(0), "rb") as requests, open(os.dup(0), "wb") as replies:
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        module, _, name = sys.argv[1].partition(":")
        factory = getattr(importlib.import_module(module), name)
        gc.freeze()  # Collection was off for the imports, which make little garbage.
        gc.enable()
        service = factory(*pickle.load(requests))
        with contextlib.suppress(EOFError, OSError, pickle.UnpicklingError):
            _dispatch(service, requests, replies)
        # The kernel ends us even if the driver holds the interpreter.
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(_CLOSE_SECONDS)
        try:
            service.close()
        finally:
            os._exit(0)


def _dispatch(service: object, requests: BinaryIO, replies: BinaryIO) -> None:
    lanes: dict[str, queue.SimpleQueue[Any]] = {}
    writing = threading.Lock()

    def send(reply: bytes) -> None:
        with writing, contextlib.suppress(OSError):
            replies.write(reply)
            replies.flush()

    def work(calls: "queue.SimpleQueue[Any]") -> None:
        while True:
            number, method, arguments = calls.get()
            try:
                reply = pickle.dumps((number, getattr(service, method)(*arguments), None))
            except GisagentError as error:
                reply = pickle.dumps((number, None, error))
            except Exception as error:
                # Vendors' exceptions do not survive pickling.
                wrapped = UnavailableError(f"{type(error).__name__}: {error}")
                reply = pickle.dumps((number, None, wrapped))
            send(reply)

    while True:
        number, lane, method, arguments = pickle.load(requests)
        if lane not in lanes:
            calls: queue.SimpleQueue[Any] = queue.SimpleQueue()
            try:
                threading.Thread(target=work, args=(calls,), daemon=True).start()
            except RuntimeError:
                send(pickle.dumps((number, None, UnavailableError(NO_THREAD))))
                continue
            lanes[lane] = calls
        lanes[lane].put((number, method, arguments))
