import base64
import socket
import ssl
import subprocess

import bcrypt
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gisagent.daemon.http.web_config import WebConfigFile, read_web_config
from gisagent.util.errors import UsageError
from tests.support import eventually

TLS = "tls_server_config:\n  cert_file: server.crt\n  key_file: server.key\n"
CLIENTS = "  client_auth_type: RequireAndVerifyClientCert\n  client_ca_file: clients.crt\n"


def users(**passwords):
    hashes = {
        u: bcrypt.hashpw(p.encode(), bcrypt.gensalt(4)).decode() for u, p in passwords.items()
    }
    return "basic_auth_users:\n" + "".join(f"  {u}: {hashed}\n" for u, hashed in hashes.items())


def login(user, password):
    return {"Authorization": "Basic " + base64.b64encode(f"{user}:{password}".encode()).decode()}


@pytest.fixture
def config(tmp_path):
    def write(text):
        (tmp_path / "web.yml").write_bytes(text.encode())
        return tmp_path / "web.yml"

    return write


@pytest.fixture
def certificate(tmp_path):
    def make(name, san="IP:127.0.0.1"):
        command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2"
        command += f" -subj /CN={name} -addext subjectAltName={san}"
        command += f" -keyout {name}.key -out {name}.crt"
        subprocess.run(command.split(), cwd=tmp_path, check=True, capture_output=True)
        return (tmp_path / f"{name}.crt").read_text()

    return make


@pytest.fixture
def client(tmp_path):
    def context(identity=None):
        tls = ssl.create_default_context(cafile=tmp_path / "server.crt")
        if identity:
            tls.load_cert_chain(tmp_path / f"{identity}.crt", tmp_path / f"{identity}.key")
        return tls

    return context


def test_basic_auth_lets_in_only_the_right_pair(node, serve, config):
    saved = "\ufeff" + users(no="pä:ss", bob="other").replace("\n", "\r\n")
    daemon = serve("--web-config-file", config(saved), ready=False)
    for _ in range(2):
        assert daemon.get("/metrics", headers=login("no", "pä:ss")).status == 200
    wrong = [login("no", "other"), login("eve", "pä:ss"), login("no", "x" * 200), login("no", "\0")]
    for headers in (*wrong, {}, {"Authorization": "Basic ???"}, {"Authorization": "Bearer eA=="}):
        refused = daemon.get("/api/v1/gpus", headers=headers)
        assert refused.status == 401
        assert refused.headers["WWW-Authenticate"].startswith("Basic")


def test_a_changed_password_applies_at_once_and_an_emptied_file_opens_nothing(node, serve, config):
    daemon = serve("--web-config-file", config(users(ann="old")), ready=False)
    assert daemon.get("/health", headers=login("ann", "old")).status == 200
    config(users(ann="new", bob="x"))
    assert daemon.get("/health", headers=login("ann", "old")).status == 401
    config("")
    assert daemon.get("/health").status == 401
    assert daemon.get("/health", headers=login("ann", "new")).status == 200
    assert "is still used" in daemon.log


@pytest.mark.rig
def test_tls_is_served_past_stalled_handshakes_and_follows_a_renewed_certificate(
    node, serve, config, certificate, client
):
    certificate("server")
    headers = "http_server_config:\n  headers:\n    X-Frame-Options: deny\n"
    daemon = serve("--web-config-file", config(TLS + headers), ready=False)
    old = client()
    with socket.create_connection(("127.0.0.1", daemon.port)):
        assert daemon.get("/metrics", tls=old).headers["X-Frame-Options"] == "deny"
    certificate("server")
    eventually(lambda: daemon.get("/ready", tls=client()).status == 200)
    with pytest.raises(OSError, match="CERTIFICATE_VERIFY_FAILED"):
        daemon.get("/metrics", tls=old)
    daemon.url = daemon.url.replace("https", "http")
    with pytest.raises(OSError):
        daemon.get("/metrics")


@pytest.mark.rig
def test_only_a_client_certificate_of_the_authority_and_the_name_gets_in(
    node, serve, config, certificate, client, tmp_path
):
    certificate("server")
    certificate("stranger", "DNS:prometheus")
    trusted = certificate("prometheus", "DNS:prometheus") + certificate("other", "DNS:other")
    (tmp_path / "clients.crt").write_text(trusted)
    text = TLS + CLIENTS + "  client_allowed_sans: [prometheus]\n"
    daemon = serve("--web-config-file", config(text), ready=False)
    assert daemon.get("/metrics", tls=client("prometheus")).status == 200
    assert daemon.get("/metrics", tls=client("other")).status == 401
    for identity in (None, "stranger"):
        with pytest.raises(OSError):
            daemon.get("/metrics", tls=client(identity))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("basic_auth_user:\n  a: b\n", "Did you mean 'basic_auth_users'?"),
        ("basic_auth_users:\n  ann: hunter2\n", "not a bcrypt hash"),
        ("basic_auth_users:\n\tann: hunter2\n", "not YAML"),
        ("basic_auth_users: [hunter2]\n", "key: value"),
        ("tls_server_config:\n  cert_file: a.crt\n", "both cert_file and key_file"),
        (TLS, "cannot load"),
        (TLS + "  client_ca_file: ca.crt\n", "RequireAndVerifyClientCert"),
        (TLS + "  min_version: TLS10\n", "TLS12, TLS13"),
        ("basic_auth_users:\n  ann: hunter2\nbasic_auth_users:\n", "'basic_auth_users' twice"),
        ("[" * 500, "nested over"),
        ("#" * 70_000, "over the limit"),
    ],
    ids=lambda value: value[:30],
)
def test_a_faulty_file_stops_the_start_and_shows_no_secret(node, config, text, cause):
    done = node.run("serve", "--listen", "127.0.0.1:0", "--web-config-file", config(text))
    assert done.returncode == 2
    assert cause in done.stderr
    assert "hunter2" not in done.stderr


def test_a_file_pasted_with_no_break_spaces_keeps_its_login(config):
    pasted = config(users(ann="x").replace(" ", "\xa0"))
    logins = read_web_config(pasted, pytest.fail).logins
    assert logins.refusal(login("ann", "x")["Authorization"]) is None


def test_an_empty_file_starts_the_daemon_with_a_warning(node, serve, config):
    daemon = serve("--web-config-file", config("# to do\n"), ready=False)
    assert daemon.get("/health").status == 200
    assert "web.yml is empty, so the daemon serves with no login and no TLS" in daemon.log


@pytest.mark.parametrize(
    ("text", "causes"),
    [
        ("", ["is empty"]),
        ("{}", ["is empty"]),
        ("basic_auth_users:\n", ["has no user and no certificate"]),
        (TLS + "basic_auth_users: {}\n", ["has no user under basic_auth_users"]),
        (TLS, []),
        (users(ann="x"), []),
    ],
    ids=["empty", "braces", "no-user", "tls-no-user", "tls", "login"],
)
def test_only_a_file_that_protects_less_than_it_seems_to_gets_a_warning(
    config, certificate, text, causes
):
    certificate("server")
    logged = []
    WebConfigFile(config(text), lambda _, message: logged.append(message))
    assert [line.partition("web.yml ")[2].partition(",")[0] for line in logged] == causes


PIECES = ["tls_server_config:", "basic_auth_users:", "http_server_config:", "headers:", "\n", "  "]
PIECES += ["cert_file: x", "key_file: ", "client_allowed_sans:", "- ", "[", "{", "}", "&a ", "*a"]


@given(st.lists(st.sampled_from(PIECES) | st.text(max_size=4), max_size=14).map("".join))
def test_no_text_crashes_the_reader_or_makes_a_login(tmp_path_factory, text):
    path = tmp_path_factory.getbasetemp() / "fuzzed-web.yml"
    path.write_text(text)
    try:
        assert not read_web_config(path, lambda *_: None).has_login
    except UsageError as error:
        assert str(path) in str(error)


def test_prometheus_rate_limit_is_named_as_ignored_and_protects_nothing(tmp_path):
    (tmp_path / "web.yml").write_text("rate_limit: {interval: 250ms, burst: 8}\n")
    logged = []
    config = read_web_config(tmp_path / "web.yml", lambda *line: logged.append(line))
    ((level, message),) = logged
    assert level == "warning" and "rate_limit is ignored" in message
    assert "no login and no TLS" in config.warning
