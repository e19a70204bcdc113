"""Reads the node, and turns each snapshot into a `NodeView`."""

import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

from gisagent.health.check import CheckedNode
from gisagent.health.evidence import NO_EXPECTATIONS
from gisagent.health.memory_file import MemoryFile
from gisagent.health.report import report_of
from gisagent.mapping.select import require_driver
from gisagent.model.gpu_map import Gpu
from gisagent.model.snapshot import Snapshot
from gisagent.settings import Settings
from gisagent.top.columns import COLUMNS, SM
from gisagent.top.fields import TOP_FIELDS
from gisagent.top.health import DaemonReports, card_health
from gisagent.top.history import History
from gisagent.top.processes import Listing, ProcessLister
from gisagent.top.view import GpuView, NodeView
from gisagent.util.words import plural

_READINGS_PER_BAR = 3
# SM activity is measured between two readings, which NVML wants over 0.1 s apart.
_MEASURE_SECONDS = 0.25
_LOOKUP_SECONDS = 20
_TITLES = {"dcgm": "DCGM", "nvml": "NVML", "cuda": "CUDA", "nvidia_smi": "nvidia-smi"}
_PAUSED = "The daemon is paused, so top leaves the driver alone too. `gisagent resume` ends that."


class Reader:
    """Use it from one thread. Another may call ``close``."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        # A cached map would hide that CUDA can no longer start.
        self._node = CheckedNode(replace(settings, no_cache=True), fields=TOP_FIELDS)
        self._warnings: list[str] = []
        self._node.watch_whole_node(MemoryFile(settings, self._warnings.append).load())
        self._daemon = DaemonReports(settings)
        self._processes = ProcessLister(self._node)
        self._histories: defaultdict[object, History] = defaultdict(History)
        self._bar_seconds = _READINGS_PER_BAR * settings.interval
        self._first_at: float | None = None
        self._paused = False

    def waiting(self) -> NodeView:
        """The view before the first reading."""
        return NodeView(self.settings.host, self.settings.simulated, notes=("Asking the driver.",))

    def read(self) -> NodeView:
        """One round of readings."""
        self._daemon.poll()
        was_paused, report = self._paused, self._daemon.latest
        self._paused = report is not None and report.paused
        if self._paused:
            # A GPU cannot be reset while any process holds the driver.
            if not was_paused:
                self._node.release()
            return replace(self.waiting(), time=time.time(), notes=(_PAUSED,))
        if was_paused:
            self._node.health.reset_done()
        if self._first_at is None:
            self._node.require_named_engine()
            require_driver(self._node.map())
        # The first frame does not wait for the costly readings; later ones not for DCGM's check.
        snapshot = self._node.snapshot(costly=self._first_at is not None)
        self._node.dcgm_patience = 0
        return self._view(snapshot, self._processes.listing(snapshot))

    def read_settled(self) -> NodeView:
        """A single view, which waits for all that a live view fills in over its first seconds."""
        view = self.read()
        if self._paused:
            return view
        if any(card.reason for card in view.cards):
            # A card that was slow has not begun to measure its activity.
            self._node.settled_snapshot()
        time.sleep(_MEASURE_SECONDS)
        snapshot = self._node.settled_snapshot()
        deadline = time.monotonic() + _LOOKUP_SECONDS
        while not (listing := self._processes.listing(snapshot)).complete:
            if time.monotonic() > deadline:
                break
            time.sleep(0.05)
        view = self._view(snapshot, listing)
        cards = tuple(replace(card, history={}) for card in view.cards)
        return replace(view, cards=cards, bar_seconds=None)

    def close(self) -> None:
        self._node.close()

    def _view(self, snapshot: Snapshot, listing: Listing) -> NodeView:
        def plain(gpu: Gpu) -> GpuView:
            sample = snapshot.samples.get(gpu.uuid or "")
            return GpuView(gpu, sample.values if sample else {}, listing.by_gpu.get(gpu.uuid or ""))

        if self._first_at is None:
            self._first_at = snapshot.monotonic
        # Half a reading early, so that jitter moves none into the next bar.
        elapsed = snapshot.monotonic - self._first_at + self.settings.interval / 2
        bar, daemon = int(elapsed / self._bar_seconds), self._daemon.latest
        own = report_of(
            self._node, snapshot.map, snapshot.samples, NO_EXPECTATIONS, answered_by="fresh_reading"
        )
        cards = []
        for gpu, judged in zip(snapshot.map, own.gpus, strict=True):
            card = plain(gpu)
            # A hidden card is another job's.
            if gpu.state != "hidden" or card.values:
                now = {c.key: v for c in COLUMNS if (v := c.value(card.values)) is not None}
                history = self._histories[gpu.bus_id or gpu.uuid].add(bar, now)
                health, slices = card_health(judged, daemon), tuple(map(plain, gpu.mig))
                cards.append(
                    GpuView(
                        gpu, card.values, card.processes, history, health, judged.reason, slices
                    )
                )
        notes = [own.reason, *self._warnings, *self._daemon.warnings]
        notes += self._missing(snapshot, cards, listing)
        return NodeView(
            snapshot.map.host,
            snapshot.map.simulated,
            snapshot.time,
            tuple(cards),
            _sources(snapshot),
            daemon is not None,
            (daemon or own).node_problems,
            tuple(dict.fromkeys(filter(None, notes))),
            self._bar_seconds,
        )

    def _missing(self, snapshot: Snapshot, cards: list[GpuView], listing: Listing) -> Iterator[str]:
        """Why something is not shown."""
        gpu_map = snapshot.map
        for name, title in _TITLES.items():
            status = gpu_map.sources[name]
            # Most nodes have no DCGM, and lack nothing for it.
            usual = name == "dcgm" and status.state in ("absent", "off")
            if status.reason and not usual:
                state = "" if status.state == "up" else f" is {status.state}"
                yield f"{title}{state}: {status.reason}"
        yield from (f"Conflict: {conflict.message}" for conflict in gpu_map.conflicts)
        if hidden := len(gpu_map) - len(cards):
            yield f"Not shown: {plural(hidden, 'GPU')} that this shell may not use"
        if (visible := gpu_map.cuda_environment.get("CUDA_VISIBLE_DEVICES")) is not None:
            yield f"The cuda column follows this shell's CUDA_VISIBLE_DEVICES={visible[:200]}"
        read = [(card, *card.slices) for card in cards if card.values]
        measured = (any(SM.key in gpu.values for gpu in gpus) for gpus in read)
        if not all(measured) and snapshot.monotonic != self._first_at:
            yield "SM and tensor activity need Hopper or later, or DCGM with --dcgm-profiling"
        processes = [process for gpus in read for gpu in gpus for process in gpu.processes or ()]
        if any(process.command is None for process in processes):
            yield "Some processes are hidden from this shell, as outside its container"
        elif listing.complete and any(p.compute and p.cuda_index is None for p in processes):
            yield "cuda:? is unknown, as for another user's process: see `gisagent list --pid PID`"
        if listing.left_out:
            yield f"Not shown: the {plural(listing.left_out, 'process')} with the least memory"


def _sources(snapshot: Snapshot) -> tuple[str, ...]:
    answered = set().union(*(sample.sources.values() for sample in snapshot.samples.values()))
    statuses = snapshot.map.sources
    return tuple(
        f"{_TITLES[name]} {statuses[name].version or ''}".strip() for name in sorted(answered)
    )
