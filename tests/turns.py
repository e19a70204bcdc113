"""How pytest-xdist's workers share the machine: cores of their own, and turns at the rest."""

import fcntl
import os

import pytest


class Turns:
    """A turn lasts a whole file, because a file's servers live on between its tests."""

    def __init__(self, folder, worker, workers):
        self._folder = folder
        # A test with a dozen busy processes would otherwise starve the test that runs beside it.
        self._all_cores = sorted(os.sched_getaffinity(0))
        self._own_cores = self._all_cores[worker % len(self._all_cores) :: workers]
        self._held = {}

    # First, so that the wait does not count towards a test's timeout.
    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_protocol(self, item, nextitem):
        if "machine" not in self._held:
            # Whoever waits for the machine holds the queue, so that nobody overtakes it.
            alone = item.get_closest_marker("alone")
            self._take("queue")
            self._take("machine", shared=not alone)
            self._give("queue")
            os.sched_setaffinity(0, self._all_cores if alone else self._own_cores)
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
