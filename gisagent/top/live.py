"""The live view's loop. The node is read on another thread, so keys work while a driver hangs."""

import threading
import time
from collections.abc import Callable

from gisagent.top import keys
from gisagent.top.frame import Viewport, live_frame
from gisagent.top.look import Look
from gisagent.top.reader import Reader
from gisagent.top.terminal import Ended, Terminal, screen_size
from gisagent.util.threads import in_background

# A round waits 2 s for a slow card. A view that is this much late is marked as old.
_LATE_SECONDS = 5


class _Feed:
    """Keeps the latest view."""

    def __init__(self, reader: Reader, announce: Callable[[], None]) -> None:
        self._reader, self._announce = reader, announce
        self.latest = reader.waiting(), time.monotonic()
        self.stop = threading.Event()
        self.running = in_background(self._run)
        self.running.add_done_callback(lambda _: announce())

    def _run(self) -> None:
        interval, due = self._reader.settings.interval, time.monotonic()
        while not self.stop.wait(max(0, due - time.monotonic())):
            self.latest = self._reader.read(), time.monotonic()
            self._announce()
            # After a slow round, do not try to catch up.
            due = max(due + interval, time.monotonic() + interval / 2)


def watch(reader: Reader, look: Look) -> int:
    """Show the node until a key or a signal ends the view, and return the exit code."""
    with Terminal() as terminal:
        feed = _Feed(reader, terminal.wake)
        try:
            _follow(feed, terminal, look, reader.settings.interval + _LATE_SECONDS)
        except Ended as ended:
            return 128 + ended.signal_number
        finally:
            feed.stop.set()
    return 0


def _follow(feed: _Feed, terminal: Terminal, look: Look, stale_seconds: float) -> None:
    viewport = Viewport()
    while not feed.running.done():
        view, read_at = feed.latest
        fresh_for = read_at + stale_seconds - time.monotonic()
        frame = live_frame(view, screen_size(), look, viewport, stale=fresh_for <= 0)
        terminal.show(frame.lines)
        viewport = Viewport(frame.offset, viewport.cards_only)
        for key in keys.split_keys(terminal.wait(fresh_for if fresh_for > 0 else _LATE_SECONDS)):
            if key in keys.QUIT:
                return
            if key == keys.REDRAW:
                terminal.forget()
            viewport = keys.after_key(viewport, key, frame.page)
    # The reader's error is raised here, and printed once the terminal is restored.
    feed.running.result()
