"""Prometheus' web configuration file: TLS, client certificates and basic auth."""

import os
import re
import socket
import ssl
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gisagent.daemon.http.logins import Logins
from gisagent.daemon.log import Log
from gisagent.util.errors import UsageError
from gisagent.util.text import printable, quoted, read_text, suggestion
from gisagent.util.yaml_text import parse_yaml

MAX_BYTES = 64 * 1024
_BCRYPT = re.compile(r"\$2[aby]\$(0[4-9]|1[0-9])\$[./A-Za-z0-9]{53}")
_FILES = ("cert_file", "key_file", "client_ca_file")
# Go's own names for ciphers and curves; OpenSSL's defaults are used instead.
_IGNORED = ("cipher_suites", "curve_preferences", "prefer_server_cipher_suites")
_TLS_KEYS = (*_FILES, "client_auth_type", "client_allowed_sans", "min_version", "max_version")
_VERSIONS = {"TLS12": ssl.TLSVersion.TLSv1_2, "TLS13": ssl.TLSVersion.TLSv1_3}
_CLIENT_AUTH = {
    "NoClientCert": ssl.CERT_NONE,
    "VerifyClientCertIfGiven": ssl.CERT_OPTIONAL,
    "RequireAndVerifyClientCert": ssl.CERT_REQUIRED,
}
_HEADERS = (
    "Content-Security-Policy",
    "Strict-Transport-Security",
    "X-Content-Type-Options",
    "X-Frame-Options",
    "X-XSS-Protection",
)


@dataclass(frozen=True)
class WebConfig:
    tls: ssl.SSLContext | None
    allowed_sans: frozenset[str]
    logins: Logins | None
    headers: Mapping[str, str]
    files: tuple[Path, ...]
    # Set where the file seems meant to protect the daemon, and does not.
    warning: str | None

    @property
    def has_login(self) -> bool:
        return bool(self.logins or (self.tls and self.tls.verify_mode == ssl.CERT_REQUIRED))

    def refusal(self, connection: socket.socket, authorization: str | None) -> int | None:
        """The HTTP status that turns this client away, if any."""
        if self.allowed_sans:
            tls = isinstance(connection, ssl.SSLSocket)
            certificate: Any = connection.getpeercert() if tls else None  # type: ignore[attr-defined]
            names = {name for _, name in (certificate or {}).get("subjectAltName", ())}
            if not names & self.allowed_sans:
                return 401
        return self.logins.refusal(authorization) if self.logins else None


class WebConfigFile:
    """Follows the file and its certificates, so that renewing them needs no restart."""

    def __init__(self, path: Path, log: Log) -> None:
        self._path, self._log = path, log
        self._use(read_web_config(path, log))
        self._stamps = _stamps(self.current.files)

    def refreshed(self) -> WebConfig:
        if (stamps := _stamps(self.current.files)) != self._stamps:
            self._stamps = stamps
            try:
                config = read_web_config(self._path, self._log)
                # An editor leaves the file empty for a moment: that must not open the door.
                if (self.current.tls and not config.tls) or (
                    self.current.has_login and not config.has_login
                ):
                    raise UsageError("TLS or the login was removed, which takes a restart.")
                self._use(config)
            except (UsageError, ImportError) as error:  # An upgrade may have removed PyYAML.
                self._log("warning", f"{error} The earlier web configuration is still used.")
        return self.current

    def _use(self, config: WebConfig) -> None:
        self.current = config
        if config.warning:
            self._log("warning", f"{printable(str(self._path))} {config.warning}")


def read_web_config(path: Path, log: Log) -> WebConfig:
    shown = printable(str(path))
    text = read_text(path, "web configuration", MAX_BYTES)
    # Text pasted from a web page may have no-break spaces as its indents and after its colons.
    text = re.sub(r"(?m)(?:^|:)[ \xa0]+", lambda found: found[0].replace("\xa0", " "), text)
    document = parse_yaml(text, shown)
    try:
        sections = ("tls_server_config", "http_server_config", "basic_auth_users", "rate_limit")
        top = _table(document, "the file", sections)
        if top.get("rate_limit"):
            log("warning", f"{shown}: rate_limit is ignored. Use a proxy to limit requests.")
        tls = _table(top.get("tls_server_config"), "tls_server_config", _TLS_KEYS + _IGNORED)
        http = _table(top.get("http_server_config"), "http_server_config", ("http2", "headers"))
        if ignored := [key for key in _IGNORED if key in tls]:
            log("warning", f"OpenSSL's defaults are used in place of {', '.join(ignored)}.")
        files = {key: path.parent / _text(tls, key) for key in _FILES if tls.get(key)}
        return WebConfig(
            _context(tls, files) if tls else None,
            _allowed_sans(tls),
            _logins(_table(top.get("basic_auth_users"), "basic_auth_users")),
            _headers(_table(http.get("headers"), "headers", _HEADERS)),
            (path, *files.values()),
            _warning(top),
        )
    except UsageError as error:
        raise UsageError(f"{shown}: {error}") from None


def _warning(top: Mapping[str, Any]) -> str | None:
    """Prometheus' exporters accept such a file too, so it is no error."""
    tls = top.get("tls_server_config")
    if top.get("basic_auth_users") or (tls and "basic_auth_users" not in top):
        return None
    if tls:
        return "has no user under basic_auth_users, so no password is asked. Add one."
    cause = "has no user and no certificate" if top else "is empty"
    return (
        f"{cause}, so the daemon serves with no login and no TLS. "
        "Fill in basic_auth_users or tls_server_config."
    )


def _table(value: object, name: str, keys: Iterable[str] | None = None) -> dict[str, Any]:
    if not value:
        return {}
    if not isinstance(value, dict):
        raise UsageError(f"{name} must hold key: value lines.")
    for key in value:
        if keys is not None and key not in keys:
            raise UsageError(f"{name} takes no key {quoted(key)}. {suggestion(key, keys)}")
    return value


def _text(table: Mapping[str, Any], key: str, default: str = "") -> str:
    value = table.get(key) or default
    if not isinstance(value, str) or not value.isprintable():
        raise UsageError(f"{quoted(key)} must be one line of text.")
    return value.strip()


def _one_of(table: Mapping[str, Any], key: str, known: Mapping[str, Any], default: str) -> Any:
    word = _text(table, key, default)
    for name, value in known.items():
        if name.lower() == word.lower():
            return value
    raise UsageError(f"{key} cannot be {quoted(word)}. Write one of {', '.join(known)}.")


def _context(tls: Mapping[str, Any], files: Mapping[str, Path]) -> ssl.SSLContext:
    if "cert_file" not in files or "key_file" not in files:
        raise UsageError("tls_server_config needs both cert_file and key_file.")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.minimum_version = _one_of(tls, "min_version", _VERSIONS, "TLS12")
    context.maximum_version = _one_of(tls, "max_version", _VERSIONS, "TLS13")
    if context.minimum_version > context.maximum_version:
        raise UsageError("min_version is above max_version. Remove one of them.")
    context.verify_mode = _one_of(tls, "client_auth_type", _CLIENT_AUTH, "NoClientCert")
    if ("client_ca_file" in files) != (context.verify_mode != ssl.CERT_NONE):
        raise UsageError(
            "client certificates need both client_ca_file and "
            "client_auth_type: RequireAndVerifyClientCert."
        )
    loading = f"{files['cert_file']} with {files['key_file']}"
    try:
        # Without a password, OpenSSL would ask on the terminal for an encrypted key's.
        context.load_cert_chain(files["cert_file"], files["key_file"], password="")
        if "client_ca_file" in files:
            loading = str(files["client_ca_file"])
            context.load_verify_locations(loading)
    except OSError as error:
        raise UsageError(
            f"cannot load {printable(loading)}: {error.strerror}. Give readable, unencrypted PEM."
        ) from None
    return context


def _allowed_sans(tls: Mapping[str, Any]) -> frozenset[str]:
    names = tls.get("client_allowed_sans") or []
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise UsageError("client_allowed_sans must be a list of names.")
    if names and not tls.get("client_ca_file"):
        raise UsageError("client_allowed_sans needs client_ca_file.")
    return frozenset(names)


def _logins(users: Mapping[str, Any]) -> Logins | None:
    hashes = {user: _text(users, user) for user in users}
    for user, hashed in hashes.items():
        if not _BCRYPT.fullmatch(hashed) or not user.isprintable():
            raise UsageError(
                f"the password of {quoted(user)} is not a bcrypt hash with a cost below 20. "
                "Make one with: htpasswd -nBC 10 USER"
            )
    return Logins(hashes) if hashes else None


def _headers(headers: Mapping[str, Any]) -> dict[str, str]:
    return {name: _text(headers, name) for name in headers}


def _stamps(paths: Iterable[Path]) -> list[tuple[int, ...]]:
    stamps: list[tuple[int, ...]] = []
    for path in paths:
        try:
            status = os.stat(path)
            stamps.append((status.st_ino, status.st_size, status.st_ctime_ns))
        except OSError:
            stamps.append(())
    return stamps
