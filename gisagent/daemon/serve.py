"""Puts the daemon together, runs it until a signal ends it, and takes it apart."""

import fcntl
import gc
import os
import signal
import socket
import sys
import threading
from contextlib import ExitStack, closing, suppress
from functools import partial

from gisagent import __version__
from gisagent.daemon.agent import Agent
from gisagent.daemon.connections import Connections
from gisagent.daemon.control_server import ControlServer, listen_for_control
from gisagent.daemon.http import address
from gisagent.daemon.http.routes import Routes
from gisagent.daemon.http.web import WebServer
from gisagent.daemon.log import Log
from gisagent.daemon.loop import Loop
from gisagent.daemon.metrics.dcgm_exporter.metrics import DcgmExporter
from gisagent.daemon.metrics.textfile import Textfile
from gisagent.daemon.systemd import Systemd
from gisagent.health.watched_node import WatchedNode
from gisagent.node.control import listening_path
from gisagent.settings import Settings
from gisagent.sources.fields import FIELDS
from gisagent.util import installation
from gisagent.util.errors import UnavailableError
from gisagent.util.text import printable

# The first clients wait this long for the first readings, rather than get an empty page.
FIRST_ROUND_SECONDS = 5


def serve(settings: Settings, log: Log) -> None:
    # While a round computes, a scrape waits this long for the interpreter after each system call.
    sys.setswitchinterval(0.001)
    # Rounds and scrapes make many objects and almost no cycles. With Python's default, a node of
    # 500 jobs stands still for a full collection every few seconds.
    gc.set_threshold(25_000)
    installation.pin()
    systemd = Systemd()
    where = address.parse_address(settings.listen)
    config = None
    if settings.web_config_file:
        # OpenSSL, bcrypt and YAML cost memory, and are loaded only for those who use them.
        from gisagent.daemon.http.web_config import WebConfigFile

        config = WebConfigFile(settings.web_config_file, log)
    drop_in = None
    if settings.dcgm_exporter_metrics or settings.collectors:
        drop_in = DcgmExporter(settings, partial(log, "warning"))
    elif settings.hpc_job_mapping_dir or settings.no_hostname or settings.use_old_namespace:
        log("warning", "dcgm-exporter's flags have no effect without --dcgm-exporter-metrics.")
    with ExitStack() as stack:
        fields = drop_in.fields if drop_in else FIELDS
        node = WatchedNode(settings, fields=fields, embed_dcgm=settings.dcgm_group)
        stack.enter_context(node)
        # The sockets come first: a second daemon must fail before it touches the first's files.
        listener = stack.enter_context(address.listen(*where))
        control = _control_socket(settings, stack, log)
        _lock_state_folder(settings, stack)
        agent = Agent(node, log, drop_in)
        stack.callback(agent.published.close)
        stack.callback(agent.health.close)
        stack.callback(agent.history.store.close)
        stack.callback(agent.jobs.close)
        textfile = None
        if settings.textfile:
            render = partial(agent.scrape, names=settings.expose_names, textfile=True)
            textfile = Textfile(settings.textfile, lambda: render().decode(), log)
            stack.callback(textfile.close)
        loop = Loop(agent, systemd)
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: loop.stop())
        # dcgm-exporter's users send SIGHUP to reload, which must not end us.
        signal.signal(signal.SIGHUP, lambda *_: None)

        first_round = threading.Event()
        routes = Routes(agent, private=settings.expose_names or address.is_loopback(listener))
        web = WebServer(routes, config, log)
        clients = stack.enter_context(closing(Connections(listener, web.admit, web.serve, log)))
        clients.start(after=partial(first_round.wait, FIRST_ROUND_SECONDS))
        if control:
            server = ControlServer(loop.operate, settings.simulated, log)
            callers = Connections(control, server.admit, server.serve, log)
            stack.enter_context(closing(callers)).start(after=first_round.wait)

        scheme = "https" if config and config.current.tls else "http"
        agent.url = f"{scheme}://{address.shown_address(listener)}"
        what = "a simulated node" if settings.simulated else settings.host
        log("info", f"gisagent {__version__} serves {what} on {agent.url}")
        for privilege in agent.privileges:
            if not privilege.held:
                log("info", privilege.without)

        def after_round() -> None:
            if textfile:
                textfile.update()
            if not first_round.is_set():
                first_round.set()
                systemd.notify("READY=1", f"STATUS=Serving on {agent.url}")

        loop.run(after_round)
        systemd.notify("STOPPING=1")


def _lock_state_folder(settings: Settings, stack: ExitStack) -> None:
    """A second daemon would adopt the first one's jobs, and count them twice."""
    folder = settings.state_folder
    # Where the folder cannot be written or locked, the metrics are still worth serving.
    with suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
        lock = os.open(folder / ".daemon.lock", os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        stack.callback(os.close, lock)
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UnavailableError(
                f"another daemon uses the state folder {printable(str(folder))}. "
                "Stop it, or name another folder with --state-dir."
            ) from None


def _control_socket(settings: Settings, stack: ExitStack, log: Log) -> socket.socket | None:
    """Metrics are worth serving without one, unless the user named it."""
    path = listening_path(settings)
    try:
        listener = listen_for_control(path, named=settings.socket is not None)
    except UnavailableError as error:
        if settings.socket is not None:
            raise
        log("warning", f"{error} Until then, no command can reach this daemon.")
        return None
    stack.callback(path.unlink, missing_ok=True)
    return stack.enter_context(listener)
