"""What pytest-xdist's workers take in turn: the machine for an ``alone`` file, and the GPU."""

import fcntl

import pytest


class Turns:
    """A turn lasts a whole file, because a file's servers live on between its tests."""

    def __init__(self, folder):
        self._folder = folder
        self._held = {}

    # First, so that the wait does not count towards a test's timeout.
    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_protocol(self, item, nextitem):
        if "machine" not in self._held:
            # Whoever waits for the machine holds the queue, so that nobody overtakes it.
            self._take("queue")
            self._take("machine", shared=not item.get_closest_marker("alone"))
            self._give("queue")
        if item.get_closest_marker("gpu") and "gpu" not in self._held:
            self._take("gpu")
        try:
            return (yield)
        finally:
            file_ends = nextitem is None or nextitem.path != item.path
            if file_ends or not nextitem.get_closest_marker("gpu"):
                self._give("gpu")
            if file_ends:
                self._give("machine")

    def _take(self, name, shared=False):
        self._held[name] = (self._folder / f"{name}.lock").open("a+")
        fcntl.flock(self._held[name], fcntl.LOCK_SH if shared else fcntl.LOCK_EX)

    def _give(self, name):
        if file := self._held.pop(name, None):
            # Closing alone would leave the lock to any process that a test has forked.
            fcntl.flock(file, fcntl.LOCK_UN)
            file.close()
