import pytest

from tests.daemon.running import Daemon
from tests.support import eventually

INTERVAL = "0.2s"


@pytest.fixture
def serve(tmp_path):
    """``serve(*flags)`` starts a daemon on a free loopback port, once the test has its node."""
    daemons = []

    def start(*arguments, listen="127.0.0.1:0", interval=INTERVAL, ready=True, **options):
        flags = [*(["--listen", listen] if listen else [])]
        flags += ["--interval", interval] if interval else []
        daemon = Daemon(tmp_path / f"daemon-{len(daemons)}.log", *flags, *arguments, **options)
        daemons.append(daemon)
        daemon.wait_until_listening()
        if ready:
            eventually(lambda: daemon.get("/ready").status == 200)
            # On a busy machine, the first survey may give up on an engine that is healthy.
            # It is joined in a later round, which only the short interval brings in time.
            if interval == INTERVAL and "DCGM does not answer" in daemon.log:
                daemon.until_value("source_up", 1, source="dcgm")
        return daemon

    yield start
    for daemon in daemons:
        daemon.stop()
    for daemon in daemons:
        assert "Traceback" not in daemon.log, daemon.log
        assert " error: " not in daemon.log, daemon.log
