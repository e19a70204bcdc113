"""Read-only HTTP: one request to a connection, with TLS and logins where they are set."""

import re
import socket
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING
from urllib.parse import unquote

from gisagent.daemon.connections import TooLongError, receive, send
from gisagent.daemon.log import Log, describe_fault
from gisagent.util import installation

if TYPE_CHECKING:
    from gisagent.daemon.http.web_config import WebConfigFile

MAX_HEAD_BYTES = 16 * 1024
_REQUEST_LINE = re.compile(r"([A-Z]{1,16}) (?:https?://[^/ ]+)?(/[^ ?]*)(?:\?\S*)? HTTP/1\.[01]")
_STATUS = {
    200: "OK",
    400: "Bad Request",
    401: "Unauthorized",
    404: "Not Found",
    405: "Method Not Allowed",
    429: "Too Many Requests",
    431: "Request Header Fields Too Large",
    500: "Internal Server Error",
    503: "Service Unavailable",
}
_ALWAYS = {
    "Connection": "close",
    "Cache-Control": "no-store",
    "Vary": "Accept, Accept-Encoding",
    "X-Content-Type-Options": "nosniff",
    "Content-Security-Policy": "default-src 'none'; style-src 'unsafe-inline'; img-src data:",
}
_BY_STATUS = {
    401: {"WWW-Authenticate": 'Basic realm="gisagent", charset="UTF-8"'},
    405: {"Allow": "GET, HEAD"},
}


@dataclass(frozen=True)
class HttpRequest:
    method: str
    path: str
    headers: Mapping[str, str]

    def weights(self, header: str) -> dict[str, float]:
        """What an ``Accept`` header takes, by name, with its weight; refusals are left out."""
        weights: dict[str, float] = {}
        for item in self.headers.get(header, "").lower().split(","):
            name = item.partition(";")[0].strip()
            given = re.search(r";\s*q=([01](?:\.[0-9]*)?)", item)
            if weight := float(given[1]) if given else 1.0:
                weights[name] = max(weight, weights.get(name, 0))
        return weights


@dataclass(frozen=True)
class Response:
    body: bytes
    content_type: str = "text/plain; charset=utf-8"
    status: int = 200

    @classmethod
    def plain(cls, status: int, message: str) -> "Response":
        return cls(f"{message}\n".encode(), status=status)

    @cached_property
    def gzipped(self) -> bytes:
        packer = zlib.compressobj(1, wbits=31)
        return packer.compress(self.body) + packer.flush()


def parse_request(head: bytes) -> HttpRequest | None:
    first, *lines = head.decode("latin-1").replace("\r\n", "\n").partition("\n\n")[0].split("\n")
    found = _REQUEST_LINE.fullmatch(first)
    if found is None or not all(":" in line for line in lines):
        return None
    headers = {name.lower(): value.strip() for name, value in (s.split(":", 1) for s in lines)}
    return HttpRequest(found[1], unquote(found[2]), headers)


class WebServer:
    """``route`` gets each request, and whether its client has logged in."""

    def __init__(
        self,
        route: Callable[[HttpRequest, bool], Response],
        config: "WebConfigFile | None",
        log: Log,
    ) -> None:
        self._route, self._config, self._log = route, config, log

    def admit(self, connection: socket.socket) -> tuple[socket.socket, object]:
        client = connection.getpeername()[0]
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if self._config and (tls := self._config.refreshed().tls):
            # The handshake is left to the connection's own thread.
            connection = tls.wrap_socket(
                connection, server_side=True, do_handshake_on_connect=False
            )
        return connection, client

    def serve(self, connection: socket.socket) -> None:
        request = None
        try:
            request = parse_request(receive(connection, (b"\r\n\r\n", b"\n\n"), MAX_HEAD_BYTES))
            response = self._answer(request, connection)
        except TooLongError:
            response = Response.plain(431, f"The request is over {MAX_HEAD_BYTES:,} bytes.")
        headers = {**_ALWAYS, **_BY_STATUS.get(response.status, {})}
        if self._config:
            headers.update(self._config.current.headers)
        body = response.body
        if request and len(body) > 256 and "gzip" in request.weights("accept-encoding"):
            body, headers["Content-Encoding"] = response.gzipped, "gzip"
        headers |= {"Content-Type": response.content_type, "Content-Length": str(len(body))}
        lines = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
        head = f"HTTP/1.1 {response.status} {_STATUS[response.status]}\r\n{lines}\r\n"
        send(connection, head.encode(), b"" if request and request.method == "HEAD" else body)

    def _answer(self, request: HttpRequest | None, connection: socket.socket) -> Response:
        if request is None:
            return Response.plain(400, "This is not an HTTP/1 request.")
        config = self._config.current if self._config else None
        if config and (refusal := config.refusal(connection, request.headers.get("authorization"))):
            return Response.plain(refusal, f"{_STATUS[refusal]}.")
        if request.method not in ("GET", "HEAD"):
            return Response.plain(405, "This server is read-only.")
        try:
            return self._route(request, bool(config and config.has_login))
        except Exception as error:
            if isinstance(error, ImportError) and installation.changed():
                # A library that is imported late has gone with the old version.
                return Response.plain(503, f"{installation.RESTART}.")
            self._log("error", f"a request failed: {describe_fault(error)}")
            return Response.plain(500, "The request failed. The daemon's log says why.")
