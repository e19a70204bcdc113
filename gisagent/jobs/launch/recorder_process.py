"""The starter's end of a background recorder."""

import os
import signal
import threading
from collections.abc import Callable, Collection

from gisagent.jobs.launch.forks import CATCHABLE, fork_helper
from gisagent.util.channel import Channel, Message


class RecorderProcess:
    """Forks ``work``, and hears it on a thread, so that a blocked stderr delays no signal."""

    def __init__(
        self,
        work: Callable[[Channel], None],
        title: str,
        warn: Callable[[str], None],
        keep: Collection[int] = (),
    ) -> None:
        self.link, theirs = Channel.pair()

        def detached() -> None:
            # Out of reach of the terminal, and of a kill that is sent to the job's group.
            os.setsid()
            signal.pthread_sigmask(signal.SIG_BLOCK, CATCHABLE)
            work(theirs)

        self.pid = fork_helper(detached, title, keep=[theirs.fileno(), *keep])
        theirs.close()
        self.heard: dict[str, Message] = {}
        self._warn = warn
        self._changed = threading.Condition()
        self._speaks_of_failure = False
        threading.Thread(target=self._listen, daemon=True).start()

    @property
    def failure(self) -> Message | None:
        return self.heard.get("refused") or self.heard.get("failed")

    def wait_for(self, event: str, seconds: float) -> bool:
        """False if the time ran out; true once it has come, or never can."""
        endings = {event, "refused", "failed", "gone"}
        with self._changed:
            return self._changed.wait_for(lambda: not endings.isdisjoint(self.heard), seconds)

    def warn_of_failure(self) -> Message | None:
        """From now on a failure is a warning. One that came before is returned instead."""
        with self._changed:
            self._speaks_of_failure = True
            return self.failure

    def _listen(self) -> None:
        while message := self.link.receive():
            if message["event"] == "warning":
                self._warn(message["text"])
            else:
                self._hear(message)
        if not self.failure and "done" not in self.heard:
            text = "the recorder was killed. Its record, if any, ends at the last checkpoint."
            self._hear({"event": "failed", "text": text})
        self._hear({"event": "gone"})

    def _hear(self, message: Message) -> None:
        with self._changed:
            if self._speaks_of_failure and message["event"] in ("refused", "failed"):
                # Said without the lock, which a blocked stderr would hold for ever.
                self._changed.release()
                self._warn(message["text"])
                self._changed.acquire()
            self.heard[message["event"]] = message
            self._changed.notify_all()
