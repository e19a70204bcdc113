"""The package is replaced or removed under a running daemon."""

import os
import shutil
import signal
import sys

import pytest

from tests.support import ROOT, eventually

pytestmark = pytest.mark.slow

PAGES = ("/", "/metrics", "/health", "/api/v1/gpus", "/api/v1/readings", "/api/v1/jobs")


def replace_files(package):
    for path in package.rglob("*.py"):
        path.write_text("raise RuntimeError('another version')\n")


def change_one_file(package):
    with open(package / "model" / "snapshot.py", "a") as file:
        file.write("del CardReply\n")


@pytest.fixture
def package(tmp_path):
    return shutil.copytree(ROOT / "gisagent", tmp_path / "site" / "gisagent")


@pytest.fixture
def daemon(node, serve, package):
    env = {"PYTHONPATH": str(package.parent)}
    return serve(command=[sys.executable, "-m", "gisagent"], env=env, cwd=package.parent)


def assert_no_card_is_blamed(daemon):
    assert [daemon.get(page).status for page in PAGES] == [200] * len(PAGES)
    scrape = daemon.scrape()
    assert scrape.value("gpus", state="ok") == 3
    assert not scrape.all("gpu_problem")
    assert 0 not in [sample.value for sample in scrape.all("gpu_up")]


@pytest.mark.parametrize("upgrade", [replace_files, change_one_file, shutil.rmtree])
def test_it_carries_on_until_it_needs_a_new_collector_and_then_asks_for_a_restart(
    node, daemon, package, upgrade
):
    upgrade(package)
    node.simulation.inject("reading", node.cards[0].uuid, name="power_watts", value=123)
    daemon.until_value("gpu_power_watts", 123, uuid=node.cards[0].uuid)
    assert_no_card_is_blamed(daemon)
    assert node.run("pause").returncode == 0
    assert "Restart the process" in node.run("resume").stderr
    assert_no_card_is_blamed(daemon)
    assert daemon.scrape().value("source_up", source="nvml") == 0
    assert b"Restart the process" in daemon.get("/ready").body


def test_a_collector_that_dies_after_an_upgrade_blames_no_card(daemon, package):
    replace_files(package)
    for child in daemon.children():
        os.kill(child, signal.SIGKILL)
    eventually(lambda: "Restart the process" in daemon.log)
    assert_no_card_is_blamed(daemon)


def test_the_same_version_installed_again_needs_no_restart(node, daemon, package):
    shutil.rmtree(package)
    shutil.copytree(ROOT / "gisagent", package, copy_function=shutil.copy)
    assert [node.run(word).stderr for word in ("pause", "resume")] == ["", ""]
    daemon.until(lambda scrape: [sample.value for sample in scrape.all("gpu_up")] == [1] * 3)


def test_a_page_whose_library_went_with_the_old_version_asks_for_a_restart(node, serve, package):
    # The real libraries belong to the test run, so the page's own module stands in for one.
    program = "import sys; sys.modules['gisagent.daemon.http.status_page'] = None; "
    program += "from gisagent.cli.main import main; main()"
    daemon = serve(command=[sys.executable, "-c", program], cwd=package.parent)
    shutil.rmtree(package)
    page = daemon.get("/")
    assert (page.status, b"Restart the process" in page.body) == (503, True)


def test_a_collector_is_of_its_parents_version_though_the_path_holds_another(node, package):
    replace_files(package)
    listed = node.json("list", cwd=ROOT, env={"PYTHONPATH": str(package.parent)})
    assert listed["sources"]["nvml"]["state"] == "up"
