"""The starter's handle on a recorder's process."""

import os
import signal
import threading
from collections.abc import Callable, Collection

from gisagent.jobs.launch.forks import CATCHABLE, fork_helper
from gisagent.jobs.launch.messages import FROM_RECORDER, Failed, Finished, Notice, Recording
from gisagent.util.channel import Channel
from gisagent.util.limits import NO_THREAD


class RecorderProcess:
    """Forks ``work``, and reads its messages on a thread, so a blocked stderr delays no signal."""

    def __init__(
        self,
        work: Callable[[Channel], None],
        job_id: str,
        warn: Callable[[str], None],
        keep: Collection[int] = (),
    ) -> None:
        self.channel, theirs = Channel.pair()

        def detached() -> None:
            # Out of reach of the terminal, and of a kill that is sent to the job's group.
            os.setsid()
            signal.pthread_sigmask(signal.SIG_BLOCK, CATCHABLE)
            try:
                work(theirs)
            except Exception as error:
                theirs.send(Failed(f"the recorder failed: {type(error).__name__}: {error}"))

        self.pid = fork_helper(detached, f"gisagent-record {job_id}", keep=[theirs.fileno(), *keep])
        theirs.close()
        self.failure: Failed | None = None
        self.summary: str | None = None
        self._received: set[type] = set()
        self._warn = warn
        self._changed = threading.Condition()
        self._warns_of_failure = False
        try:
            threading.Thread(target=self._listen, daemon=True).start()
        except RuntimeError:
            os.kill(self.pid, signal.SIGKILL)
            os.waitpid(self.pid, 0)
            raise OSError(NO_THREAD) from None

    def wait_for(self, kind: type, seconds: float) -> bool:
        """False if the time ran out; true once that message has come, or never can."""
        endings = {kind, Failed, Finished}
        with self._changed:
            return self._changed.wait_for(lambda: not endings.isdisjoint(self._received), seconds)

    def warn_of_failure(self) -> Failed | None:
        """From now on a failure is a warning. One that came before is returned instead."""
        with self._changed:
            self._warns_of_failure = True
            return self.failure

    def as_warning(self, failure: Failed) -> str:
        return failure.text + ("" if Recording in self._received else "\nNothing is recorded.")

    def _listen(self) -> None:
        while message := self.channel.receive(FROM_RECORDER):
            self._take(message)
        if self._received.isdisjoint({Failed, Finished}):
            self._take(Failed("the recorder was killed. Its record ends at the last checkpoint."))

    def _take(self, message: object) -> None:
        # Warnings are given without the lock, which a blocked stderr would hold for ever.
        if isinstance(message, Notice):
            self._warn(message.text)
        elif isinstance(message, Finished):
            self.summary = message.summary
        elif isinstance(message, Failed):
            with self._changed:
                self.failure, is_warning = message, self._warns_of_failure
            if is_warning:
                self._warn(self.as_warning(message))
        with self._changed:
            self._received.add(type(message))
            self._changed.notify_all()
