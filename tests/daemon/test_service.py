"""The daemon as a system service: systemd, node_exporter's textfile, the config file, the log."""

import ctypes
import json
import socket
import stat
from pathlib import Path
from unittest.mock import Mock

import pytest

from gisagent.daemon.http.address import listen
from gisagent.node.control import request
from gisagent.util.errors import GisagentError
from tests.daemon.running import Scrape
from tests.support import eventually

PRCTL = ctypes.CDLL(None).prctl


def test_systemd_hears_ready_then_the_watchdog_between_slow_rounds_then_stopping(
    node, serve, short_tmp
):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind(str(short_tmp / "notify"))
        systemd.settimeout(60)
        variables = {"NOTIFY_SOCKET": str(short_tmp / "notify"), "WATCHDOG_USEC": "600000"}
        daemon = serve(interval="1h", env=variables, ready=False)
        assert systemd.recv(999).decode() == f"READY=1\nSTATUS=Serving on {daemon.url}"
        assert [systemd.recv(999) for _ in range(3)] == [b"WATCHDOG=1"] * 3
        daemon.process.terminate()
        eventually(lambda: systemd.recv(999) == b"STOPPING=1")


def drop_every_capability():
    """A user has none. Root, who may be running the tests, gets none back when it starts one."""
    drop_from_bounding_set = 24
    for capability in range(64):
        PRCTL(drop_from_bounding_set, capability, 0, 0, 0)


@pytest.mark.case("D4")
def test_without_privileges_it_works_and_lists_what_is_missing(node, serve):
    node.simulation.put_file("/proc/self/ns/pid", "pid:[4026532999]")
    daemon = serve(preexec_fn=drop_every_capability)
    assert "CapEff:\t0000000000000000" in Path(f"/proc/{daemon.process.pid}/status").read_text()
    scrape = daemon.scrape()
    assert len(scrape.all("gpu_power_watts")) == len(node.cards)
    assert scrape.value("privilege", privilege="host_pids") == 0
    missing = request(node.settings, "status")["missing"]
    assert len(missing) == sum(sample.value == 0 for sample in scrape.all("privilege"))
    for text in (" ".join(missing), daemon.log, daemon.get("/").body.decode()):
        assert "PID namespace" in text


def test_the_textfile_holds_the_metrics_and_goes_with_the_daemon(node, serve, tmp_path):
    path = tmp_path / "gpu.prom"
    daemon = serve("--textfile", path)
    scrape = Scrape(eventually(path.read_text))
    assert scrape.value("gpus", state="ok") == len(node.cards)
    assert path.stat().st_mode & stat.S_IROTH
    daemon.stop()
    assert not path.exists()


def test_a_textfile_that_node_exporter_would_never_read_is_refused(node, tmp_path):
    (tmp_path / "notes.txt").write_text("kept")
    for name, cause in (("notes.txt", "only *.prom"), ("missing/gpu.prom", "Check its folder")):
        done = node.run("serve", "--listen", "127.0.0.1:0", "--textfile", tmp_path / name)
        assert done.returncode == 2
        assert cause in done.stderr
    assert (tmp_path / "notes.txt").read_text() == "kept"


def test_the_config_file_sets_the_daemon_up_and_a_misspelt_key_is_named(node, serve, tmp_path):
    path = tmp_path / "gisagent.toml"
    path.write_text('listen = "127.0.0.1:0"\ninterval = "250ms"\nlog_format = "json"\n')
    daemon = serve("--config", path, listen=None, interval=None)
    assert daemon.scrape().value("interval_seconds") == 0.25
    assert {json.loads(line)["level"] for line in daemon.log.splitlines()} == {"info"}
    path.write_text('intervall = "1s"\n')
    done = node.run("serve", "--listen", "127.0.0.1:0", "--config", path)
    assert done.returncode == 2
    assert "Did you mean 'interval'?" in done.stderr


@pytest.mark.parametrize(("cause", "status"), [(socket.EAI_AGAIN, 3), (socket.EAI_NONAME, 2)])
def test_a_name_server_that_is_not_up_yet_is_worth_a_restart(monkeypatch, cause, status):
    monkeypatch.setattr(socket, "getaddrinfo", Mock(side_effect=socket.gaierror(cause, "no")))
    with pytest.raises(GisagentError) as refusal:
        listen("node1", 0)
    assert refusal.value.exit_code == status
