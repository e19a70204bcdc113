"""The daemon and a recorder of its own watch the same job at once, and their records agree."""

import os

import pytest
from pytest import approx

from tests.jobs.jobs_support import records
from tests.support import eventually

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("tidy")]

GIB = 2**30
STRANGER = {"pid": 5_000_001, "uid": 61_001}
SAME = (
    *("uuid", "parent_uuid", "state", "shared", "other_pids", "process_count", "energy_source"),
    *("uncorrectable_ecc_errors", "max_memory_used_bytes"),
)


class BothWays:
    """The job "daemon" is the daemon's. With --output, the job "alone" gets a recorder."""

    def __init__(self, node, serve, uuid):
        self.node, self.daemon = node, serve()
        common = ("--uuid", uuid, "--pid", os.getpid())
        node.json("job", "start", "daemon", *common)
        node.json("job", "start", "alone", *common, "--output", "alone", "--interval", "0.2")
        self.let_run()

    def let_run(self, rounds=12):
        wanted = self.daemon.scrape().value("rounds_total") + rounds
        self.daemon.until(lambda scrape: scrape.value("rounds_total") >= wanted)

    def stop(self):
        """Each way's GPU, as `gisagent report` reads it from the records."""
        gpus = []
        for way in ("daemon", "alone"):
            self.node.json("job", "stop", way, "--output", way, "--exit-code", "3")
            for record in records(self.node.folder / way):
                assert record["gpus"][0]["series"]["values"]["power_watts"]
            assert list((self.node.folder / way).glob("*.txt"))
            (job,) = self.node.json("report", way)["jobs"]
            assert job["job"]["exit_code"] == 3
            gpus += job["gpus"]
        return gpus


def share(gpu):
    return gpu["energy_share_joules"] / gpu["energy_joules"]


def assert_agree(daemon, alone, *, same=(*SAME, "xids", "estimated")):
    assert {key: daemon[key] for key in same} == {key: alone[key] for key in same}
    assert [p["pid"] for p in daemon["processes"]] == [p["pid"] for p in alone["processes"]]
    assert daemon["power_watts"]["avg"] == approx(alone["power_watts"]["avg"], rel=0.05)
    assert share(daemon) == approx(share(alone), abs=0.03)
    assert daemon["health"]["state"] == alone["health"]["state"]


@pytest.fixture
def node(simulate):
    node = simulate({"cards": [{"model": "h200"}]})
    node.simulation.set_load(node.cards[0].uuid, os.getpid(), 0.2, GIB)
    return node


def test_a_plain_job(node, serve):
    both = BothWays(node, serve, uuid := node.cards[0].uuid)
    node.simulation.inject("xid", uuid, code=13)
    both.let_run()
    daemon, alone = both.stop()
    assert_agree(daemon, alone)
    assert (share(alone), alone["xids"], alone["health"]["state"]) == (1, {"13": 1}, "healthy")
    assert daemon["estimated"] == []


def test_a_shared_card(node, serve):
    node.simulation.set_load(node.cards[0].uuid, utilization=0.6, **STRANGER)
    daemon, alone = BothWays(node, serve, node.cards[0].uuid).stop()
    assert_agree(daemon, alone)
    assert (alone["shared"], share(alone)) == (True, approx(0.25, abs=0.03))


def test_a_small_slice_beside_a_busy_large_one(simulate, serve):
    node = simulate({"cards": [{"model": "h200", "slices": ["3g.71gb", "1g.18gb"]}]})
    large, small = node.cards[0].slices
    node.simulation.set_load(small.uuid, os.getpid(), 1, GIB)
    node.simulation.set_load(large.uuid, **STRANGER)
    daemon, alone = BothWays(node, serve, small.uuid).stop()
    assert_agree(daemon, alone)
    assert share(alone) == approx(0.2, abs=0.01)


@pytest.mark.parametrize("ending", ["terminate", "kill"])
def test_a_restart_of_the_daemon(node, serve, ending):
    both = BothWays(node, serve, uuid := node.cards[0].uuid)
    kept = node.settings.state_folder / "daemon-jobs"
    eventually(lambda: any(r["total"]["energy_joules"] for f in kept.glob("*") for r in records(f)))
    getattr(both.daemon.process, ending)()
    both.daemon.process.wait(60)
    node.simulation.inject("count", uuid, name="uncorrectable_ecc_errors", amount=2)
    node.simulation.inject("xid", uuid, code=13)
    both.daemon = serve()
    both.let_run()
    daemon, alone = both.stop()
    assert_agree(daemon, alone, same=SAME)
    assert (daemon["uncorrectable_ecc_errors"], daemon["health"]["state"]) == (2, "failure")
    assert daemon["energy_seconds"] == approx(daemon["seconds"], abs=0.5)
    # Only the recorder was there to hear the XID. The daemon must not say that there was none.
    assert (alone["xid_errors"], daemon["xid_errors"]) == (1, None)
    both.daemon.stop()
    assert all(r["gpus"][0]["series"] for folder in kept.glob("*") for r in records(folder))


def test_a_card_that_hangs_before_the_end(node, serve):
    both = BothWays(node, serve, uuid := node.cards[0].uuid)
    node.simulation.inject("hang", uuid)
    node.simulation.inject("count", uuid, name="uncorrectable_ecc_errors", amount=2)
    both.daemon.until_value("gpu_up", 0)
    daemon, alone = both.stop()
    assert_agree(daemon, alone, same=[key for key in SAME if key != "state"])
    for gpu in (daemon, alone):
        assert (gpu["uncorrectable_ecc_errors"], gpu["health"]["state"]) == (None, "failure")
        assert gpu["energy_seconds"] < gpu["seconds"] - 5
