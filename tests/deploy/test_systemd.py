import re
import shlex
import shutil
import socket
import sys
from collections import defaultdict

import pytest

from gisagent.node.control import SYSTEM_FOLDER
from tests.deploy.tools import DEPLOY, passes, run, serving, spoil, unknown_settings

SYSTEM, USER = DEPLOY / "systemd/gisagent.service", DEPLOY / "systemd/user/gisagent.service"
both = pytest.mark.parametrize("unit", [SYSTEM, USER], ids=["system", "user"])


def directives(unit):
    found = defaultdict(list)
    for key, value in re.findall(r"(?m)^(\w+)=(.*)$", unit.read_text()):
        found[key].append(value)
    return found


def installed(unit, folder):
    """A copy whose program exists, as systemd-analyze demands."""
    copy = folder / unit.name
    shutil.copy(unit, copy)
    spoil(copy, shlex.split(directives(unit)["ExecStart"][0])[0], sys.executable)
    return copy


def verify(unit, *flags):
    # Without this flag an unknown key is only a warning.
    command = ("verify", "--recursive-errors=no", *flags, unit)
    env = {"XDG_RUNTIME_DIR": str(unit.parent), "HOME": str(unit.parent), "PATH": "/usr/bin:/bin"}
    return run("systemd-analyze", *command, env=env)


@pytest.mark.rig
@pytest.mark.parametrize(("unit", "flags"), [(SYSTEM, []), (USER, ["--user"])])
def test_systemd_accepts_the_unit_and_not_a_misspelt_one(unit, flags, tmp_path):
    copy = installed(unit, tmp_path)
    done = verify(copy, *flags)
    assert (done.returncode, done.said) == (0, "")
    spoil(copy, "KillMode=", "KilMode=")
    assert verify(copy, *flags).returncode != 0


def test_the_daemon_opens_no_card_before_mig_is_set_up_at_boot():
    assert "nvidia-gpu-reset.target" in " ".join(directives(SYSTEM)["After"]).split()


@pytest.mark.rig
def test_systemd_accepts_the_drop_in_and_not_a_misspelt_one(tmp_path):
    copy = installed(SYSTEM, tmp_path)
    folder = shutil.copytree(f"{SYSTEM}.d", tmp_path / "gisagent.service.d")
    done = verify(copy)
    assert (done.returncode, done.said) == (0, "")
    spoil(folder / "job-names.conf", "AmbientCapabilities=", "AmbientCaps=")
    assert verify(copy).returncode != 0


@pytest.mark.rig
def test_the_system_unit_is_hardened_and_one_without_a_sandbox_is_not():
    command = ("systemd-analyze", "security", "--offline=true", "--threshold=35")
    passes(*command, SYSTEM)
    done = run(*command, USER)
    assert done.returncode != 0
    assert "UNSAFE" in done.said


@both
def test_no_directive_hides_the_gpus_their_xids_or_their_processes(unit):
    hiding = {"PrivateDevices", "DevicePolicy", "DeviceAllow", "ProtectClock", "PrivateUsers"}
    hiding |= {"ProcSubset", "ProtectProc", "PrivatePIDs", "ProtectKernelLogs", "PrivateNetwork"}
    assert not hiding & directives(unit).keys()


def test_clients_find_the_system_units_socket():
    unit = directives(SYSTEM)
    assert f"/run/{unit['RuntimeDirectory'][0]}" == str(SYSTEM_FOLDER)
    assert f"GISAGENT_SOCKET={SYSTEM_FOLDER}/control.sock" in unit["Environment"]
    assert f"GISAGENT_STATE_DIR=/var/lib/{unit['StateDirectory'][0]}" in unit["Environment"]


@both
def test_the_units_command_runs_and_tells_systemd_that_it_is_ready(unit, short_tmp):
    found = directives(unit)
    assert found["Type"] == ["notify"]
    assert not unknown_settings(unit.read_text())
    env = dict(pair.split("=", 1) for pair in found["Environment"])
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind(address := str(short_tmp / "notify"))
        systemd.settimeout(60)
        arguments = shlex.split(found["ExecStart"][0])[1:]
        with serving(short_tmp, arguments, {**env, "NOTIFY_SOCKET": address}):
            assert b"READY=1" in systemd.recv(1_024)
