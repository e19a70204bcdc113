import gzip
import socket
from contextlib import ExitStack

import pytest
from hypothesis import given
from hypothesis import strategies as st
from prometheus_client.openmetrics.parser import text_string_to_metric_families

from gisagent.daemon.connections import MAX_CONNECTIONS
from gisagent.daemon.control_server import parse_operation
from gisagent.daemon.http.address import parse_address
from gisagent.daemon.http.web import parse_request
from gisagent.node.control import request
from gisagent.util.errors import UsageError
from tests.daemon.running import Scrape
from tests.support import eventually

PROMETHEUS_ACCEPTS = "application/openmetrics-text;version=1.0.0,text/plain;version=0.0.4;q=0.5"


def connect(address):
    connection = socket.socket(socket.AF_UNIX if isinstance(address, str) else socket.AF_INET)
    connection.connect(address)
    connection.settimeout(60)
    return connection


def exchange(address, data):
    with connect(address) as connection:
        connection.sendall(data)
        return connection.makefile("rb").readline()


def test_the_routes_answer_and_the_map_is_that_of_list(node, serve):
    daemon = serve()
    assert daemon.get("/health").body == b"ok\n"
    assert daemon.json("/api/v1/gpus")["gpus"] == node.json("list")["gpus"]
    assert daemon.json("/api/v1/jobs") == {"format_version": 1, "jobs": []}
    readings = daemon.json("/api/v1/readings?pretty")["gpus"][0]
    assert readings["values"]["power_watts"] == 12.6
    assert readings["sources"].keys() == readings["values"].keys()
    assert readings["health"] == {"state": "healthy", "problems": []}
    for path in ("/nothing", "/api/v1/jobs/7", "/api/v1/jobs/..%2F..%2Fx", "/api/v1/jobs/%00"):
        assert daemon.get(path).status == 404
    assert daemon.get("/metrics", method="POST").status == 405
    head = daemon.get("/metrics", method="HEAD")
    assert (head.status, head.body) == (200, b"")
    assert daemon.stop() == 0
    assert not node.settings.socket.exists()


def test_openmetrics_and_gzip_are_served_to_those_who_ask(node, serve):
    daemon = serve()
    plain = daemon.get("/metrics", headers={"Accept-Encoding": "gzip;q=0"})
    assert plain.headers["Content-Type"].startswith("text/plain; version=0.0.4")
    asked = {"Accept": PROMETHEUS_ACCEPTS, "Accept-Encoding": "deflate, GZIP"}
    packed = daemon.get("/metrics", headers=asked)
    assert packed.headers["Content-Type"].startswith("application/openmetrics-text")
    families = {
        family.name: family
        for family in text_string_to_metric_families(gzip.decompress(packed.body).decode())
    }
    assert families["gisagent_gpu_energy_joules"].type == "counter"
    names = {sample.name for family in families.values() for sample in family.samples}
    assert names >= Scrape(plain.body.decode()).names


def test_it_serves_on_ipv6(node, serve):
    daemon = serve(listen="[::1]:0")
    assert daemon.url.startswith("http://[::1]:")
    assert daemon.scrape().value("gpus", state="ok") == len(node.cards)


def test_a_port_or_a_socket_that_is_taken_is_named_and_the_first_daemon_lives(node, serve):
    daemon = serve()
    port = node.run("serve", "--listen", daemon.port)
    assert port.returncode == 3
    assert "Address already in use" in port.stderr
    control = node.run("serve", "--listen", "127.0.0.1:0")
    assert control.returncode == 3
    assert "another daemon listens" in control.stderr
    assert request(node.settings, "status")["pid"] == daemon.process.pid


def test_the_socket_of_a_killed_daemon_is_taken_over(node, serve):
    first = serve()
    first.process.kill()
    first.process.wait()
    assert serve().process.pid == request(node.settings, "status")["pid"]


def test_junk_and_oversized_requests_are_refused_on_both_sockets(node, serve):
    daemon = serve()
    web, control = ("127.0.0.1", daemon.port), str(node.settings.socket)
    assert b" 400 " in exchange(web, b"\x16\x03\x01\xff\x00junk\r\n\r\n")
    assert b" 431 " in exchange(web, b"GET /" + b"a" * 100_000)
    assert b" 431 " in exchange(web, b"GET / HTTP/1.1\r\n" + b"A: b\r\n" * 10_000)
    assert b" 200 " in exchange(web, b"GET /health HTTP/1.0\n\n")
    for junk in (b"\xff\x00\n", b"[]\n", b"[" * 60_000 + b"\n", b'{"op": 1}\n', b"x" * 100_000):
        assert b'"exit_code": 2' in exchange(control, junk)
    with pytest.raises(UsageError, match="no operation 'reboot'"):
        request(node.settings, "reboot")
    assert daemon.get("/ready").status == 200


def test_idle_and_slow_connections_hold_up_nobody_and_are_bounded(node, serve):
    daemon = serve()
    with ExitStack() as stack:
        held = []
        for address in (("127.0.0.1", daemon.port), str(node.settings.socket)):
            held.append(
                [stack.enter_context(connect(address)) for _ in range(MAX_CONNECTIONS + 50)]
            )
            for slow in held[-1][-100:]:
                slow.sendall(b"GET /met")
        assert daemon.scrape().value("gpus", state="ok") == len(node.cards)
        assert request(node.settings, "status")["ready"]

        def threads():
            with open(f"/proc/{daemon.process.pid}/status") as status:
                return next(int(line.split()[1]) for line in status if line.startswith("Threads"))

        eventually(lambda: threads() <= 2 * MAX_CONNECTIONS + 20, seconds=5)
        assert [connections[0].recv(1) for connections in held] == [b"", b""]


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        (None, ("127.0.0.1", 9490)),
        ("9400", ("127.0.0.1", 9400)),
        (":9400", ("", 9400)),
        ("*:9400", ("", 9400)),
        ("0.0.0.0", ("0.0.0.0", 9490)),
        (" HTTP://LocalHost:80/ ", ("localhost", 80)),
        ("[::]:9400", ("::", 9400)),
        ("[fe80::1%eth0]", ("fe80::1%eth0", 9490)),
    ],
)
def test_an_address_is_read_as_people_type_it(typed, meant):
    assert parse_address(typed) == meant


@pytest.mark.parametrize("typed", ["::1:9400", "host:65536", "host:port", "http://", "70000"])
def test_an_address_that_could_mean_something_else_is_refused(node, typed):
    done = node.run("serve", "--listen", typed)
    assert done.returncode == 2
    assert "[::1]:PORT" in done.stderr


@given(st.binary(max_size=200) | st.text(max_size=60).map(str.encode))
def test_no_bytes_crash_a_parser_of_requests(data):
    for head in (data, b"GET /" + data + b" HTTP/1.1\r\nAccept: " + data + b"\r\n\r\n"):
        if parsed := parse_request(head):
            assert parsed.path.startswith("/")
            assert all(weight > 0 for weight in parsed.weights("accept").values())
    with pytest.raises(UsageError):
        parse_operation(data, simulated=False)
    try:
        port = parse_address(data.decode(errors="replace"))[1]
    except UsageError:
        return
    assert 0 <= port < 65_536
