"""The built package, installed in clean environments outside the checkout."""

import json
import os
import pwd
import shutil
import subprocess
import sys
import tarfile
import tempfile
import zipfile
from pathlib import Path

import pytest

from gisagent.stress.worker.builtin.modules import MODULES
from tests.daemon.running import Daemon
from tests.support import ROOT

pytestmark = pytest.mark.rig
OLDEST, NEWEST = "python3.10", "python3.14"


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def outside():
    folder = Path(tempfile.mkdtemp(prefix="gis"))
    folder.chmod(0o755)
    # The wheel is built from the sdist, so this shows that the sdist is whole.
    run(sys.executable, "-m", "build", "--outdir", folder, ROOT)
    yield folder
    shutil.rmtree(folder)


def install(folder, python, *arguments):
    uv = [sys.executable, "-m", "uv"]
    run(*uv, "venv", "--python", shutil.which(python), folder, cwd=folder.parent)
    options = ["--python", folder / "bin/python", "--compile-bytecode", "--link-mode=copy"]
    run(*uv, "pip", "install", *options, *arguments, cwd=folder.parent)
    return folder / "bin/gisagent"


def run_the_main_job(program, folder, *, stress, env, **user):
    options = {"cwd": folder, "env": {**env, "GISAGENT_SIMULATE": "1"}, **user}
    assert run(program, "resolve", "--torch", "1", "--to", "dcgm-id", **options) == "0\n"
    assert "--pytorch" in run(program.with_name("gis"), "--help", **options)
    run(program, "job", "run", "--dcgm-group", "--id", "j", "--", "sleep", "1", **options)
    (job,) = json.loads(run(program, "report", ".", "--json", **options))["jobs"]
    assert job["total"]["energy_joules"] > 0
    assert "<svg" in run(program, "report", ".", "--format", "html", **options)
    if stress:
        load = ["--dcgm-group", "--torch", "0", "--duration", "2", "--python", sys.executable]
        assert '"result": "pass"' in run(program, "run-stress", *load, "--json", **options)
    variables = (f"{name}={value}" for name, value in options.pop("env").items())
    flags = ("--listen", "127.0.0.1:0", "--socket", folder / "s")
    daemon = Daemon(folder / "log", *flags, command=["env", "-i", *variables, program], **options)
    try:
        daemon.wait_until_listening()
        daemon.until(lambda scrape: scrape.all("gpu_power_watts"))
    finally:
        daemon.stop()


@pytest.mark.parametrize("python", [OLDEST, NEWEST])
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_install_does_the_main_job_and_stays_small(outside, short_tmp, python, source):
    wanted = next(outside.glob("*.whl")) if source == "wheel" else f"git+file://{ROOT}"
    program = install(outside / f"{python}-{source}", python, wanted)
    files = (file for file in (program.parents[1] / "lib").rglob("*") if file.is_file())
    assert sum(file.stat().st_size for file in files) < 40e6
    env = {"PATH": os.defpath, "GISAGENT_STATE_DIR": str(short_tmp / "state")}
    run_the_main_job(program, short_tmp, stress=True, env=env)


def test_the_oldest_declared_dependencies_do_the_main_job(outside, short_tmp):
    wheel = next(outside.glob("*.whl"))
    with zipfile.ZipFile(wheel) as archive:
        metadata = archive.read(next(n for n in archive.namelist() if "METADATA" in n)).decode()
    needs = [line[15:] for line in metadata.splitlines() if line.startswith("Requires-Dist: ")]
    direct = [need for need in needs if "extra" not in need]
    program = install(outside / "lowest", OLDEST, "--resolution=lowest-direct", wheel, *direct)
    env = {"PATH": os.defpath, "GISAGENT_STATE_DIR": str(short_tmp / "state")}
    run_the_main_job(program, short_tmp, stress=True, env=env)


def test_a_user_with_no_root_and_a_read_only_home_can_use_it(outside, short_tmp):
    program = install(outside / "nobody", OLDEST, next(outside.glob("*.whl")))
    nobody = pwd.getpwnam("nobody")
    os.chown(short_tmp, nobody.pw_uid, nobody.pw_gid)
    env = {"PATH": os.defpath, "HOME": str(outside), "TMPDIR": str(short_tmp)}
    user = {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
    run_the_main_job(program, short_tmp, stress=False, env=env, **user)
    run(program, "run-stress", "--simulate", "--dcgm-group", "--duration", "1", env=env, **user)
    missing = subprocess.run(
        [program, "run-stress", "--simulate", "--fp16"],
        env=env,
        capture_output=True,
        text=True,
        **user,
    )
    assert missing.returncode == 3
    assert "pip install" in missing.stderr


def test_the_wheel_is_typed_and_the_sdist_holds_the_deploy_files(outside):
    with zipfile.ZipFile(next(outside.glob("*.whl"))) as wheel:
        assert "gisagent/py.typed" in wheel.namelist()
        assert sum(name.endswith(".ptx") for name in wheel.namelist()) == len(MODULES)
    with tarfile.open(next(outside.glob("*.tar.gz"))) as sdist:
        names = [name.partition("/")[2] for name in sdist.getnames()]
    assert {"LICENSE", "deploy/slurm/prolog.sh"} <= set(names)
    assert not [name for name in names if name.startswith(".") and name != ".gitignore"]


def test_the_readmes_first_command_works_in_a_fresh_clone(short_tmp):
    run("git", "clone", "--quiet", ROOT, short_tmp / "clone")
    listing = run("./run", "list", "--simulate", "--json", cwd=short_tmp / "clone")
    assert len(json.loads(listing)["gpus"]) == 3
