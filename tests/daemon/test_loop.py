"""The loop that runs requests between rounds."""

import gc
import threading
import weakref
from types import SimpleNamespace

import pytest

from gisagent.daemon.loop import Loop
from gisagent.node.control import Peer
from gisagent.util.errors import UsageError
from gisagent.util.threads import in_background
from tests.support import eventually


class Arguments(dict):
    """Unlike a dict, it can be referred to weakly."""


def refuse(op, arguments, peer):
    raise UsageError("refused")


def refuse_later(*request):
    return in_background(refuse, *request)


@pytest.mark.parametrize("operate", [refuse, refuse_later])
def test_a_refused_request_is_freed_without_the_garbage_collector(operate):
    """The daemon runs it seldom, and any user can send requests."""
    agent = SimpleNamespace(settings=SimpleNamespace(interval=60), take_round=int, operate=operate)
    loop = Loop(agent, SimpleNamespace(feed_watchdog=int, watchdog_due=float("inf")))
    thread = threading.Thread(target=loop.run, args=(int,))

    def send():
        arguments = Arguments()
        try:
            loop.operate("op", arguments, Peer(1, 1, 1))
        except UsageError:
            return weakref.ref(arguments)

    thread.start()
    gc.disable()
    try:
        # The loop holds its latest request until the next one comes.
        first, _ = send(), send()
        eventually(lambda: first() is None, 10)
    finally:
        gc.enable()
        loop.stop()
        thread.join()
