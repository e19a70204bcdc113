"""The address to serve on, as people type it."""

import ipaddress
import re
import socket

from gisagent.util.errors import UnavailableError, UsageError
from gisagent.util.text import quoted

DEFAULT_HOST, DEFAULT_PORT = "127.0.0.1", 9490
_ADDRESS = re.compile(
    r"(?:http://)?(?:\[(?P<six>[\w:.%]{2,64})\]|(?P<host>[\w.*-]{0,253}))"
    r"(?:\s*:\s*(?P<port>[0-9]{1,5}))?/?",
    re.ASCII | re.IGNORECASE,
)


def parse_address(text: str | None) -> tuple[str, int]:
    """A host and a port. A bare port means loopback; ``:PORT`` gives "", every interface."""
    if not text:
        return DEFAULT_HOST, DEFAULT_PORT
    found = _ADDRESS.fullmatch(re.sub(r"^(?=[0-9]+$)", f"{DEFAULT_HOST}:", text.strip()))
    if not found or int(found["port"] or 0) > 65_535 or not any(found.groups()):
        raise UsageError(
            f"{quoted(text)} is not an address to listen on. Write HOST:PORT, [::1]:PORT, "
            "or :PORT for every interface."
        )
    host = found["six"] or found["host"].lower()
    return "" if host == "*" else host, int(found["port"] or DEFAULT_PORT)


def listen(host: str, port: int) -> socket.socket:
    """Port 0 takes any free port."""
    both = host in ("", "::") and socket.has_dualstack_ipv6()
    try:
        # As bytes, because a str would load the IDNA codec and Unicode's tables.
        name = (host or ("::" if both else "0.0.0.0")).encode()
        found = socket.getaddrinfo(name, port, type=socket.SOCK_STREAM)
    except socket.gaierror as error:
        # Early in a boot the name may be valid, and systemd tries again only after exit 3.
        kind = UnavailableError if error.errno == socket.EAI_AGAIN else UsageError
        raise kind(
            f"cannot listen on {quoted(host)}: {error.strerror}. Give an address of this machine."
        ) from None
    family, *_, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
    try:
        return socket.create_server(address, family=family, backlog=1_024, dualstack_ipv6=both)
    except OSError as error:
        cause = str(error.strerror).partition(" (")[0]
        raise UnavailableError(
            f"cannot listen on {host}:{port}: {cause}. Give another address with --listen."
        ) from None


def shown_address(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def is_loopback(listener: socket.socket) -> bool:
    return ipaddress.ip_address(listener.getsockname()[0]).is_loopback
