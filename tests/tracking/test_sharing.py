import pytest
from hypothesis import given
from hypothesis import strategies as st

from gisagent.model.gpu_map import Gpu
from gisagent.model.snapshot import GpuProcess
from gisagent.records.shares import Holder, Use, divide
from tests.support import eventually
from tests.tracking.scene import ENERGY, PID, slurm

pytestmark = pytest.mark.slow


@pytest.fixture
def node(simulate):
    return simulate("server")


def drawn(run, uuid, rounds=5):
    """The card's energy and each job's over the same rounds."""

    def read():
        jobs = {
            key: sum(g.energy_joules or 0 for g in row.gpus) for key, row in run.round().items()
        }
        return run.snapshot.samples[uuid].values["energy_joules"], jobs

    readings = [read() for _ in range(rounds + 1)]
    while readings[-1][0] == readings[1][0]:
        readings.append(read())
    (card_before, before), (card, after) = readings[1], readings[-1]
    return {key: (after[key] - before[key]) / (card - card_before) for key in after}


@pytest.mark.case("J6")
def test_three_jobs_on_a_card_are_marked_and_their_shares_sum_to_the_cards(node, serve):
    uuid = node.cards[0].uuid
    for job, use in ((1, 0.1), (2, 0.3), (3, 0.6)):
        node.simulation.set_load(uuid, PID + job, use, cgroup=slurm(job))
    daemon = serve()
    daemon.until(lambda scrape: (scrape.value(ENERGY, job_id="3") or 0) > 500)
    assert node.run("pause").returncode == 0
    scrape = daemon.scrape()
    assert [sample.value for sample in scrape.all("job_gpu_shared")] == [1, 1, 1]
    gpus = [daemon.json(f"/api/v1/jobs/{job}")["gpus"][0] for job in (1, 2, 3)]
    assert all(gpu["shared"] for gpu in gpus)
    card = pytest.approx(gpus[0]["energy_joules"], abs=0.01)
    assert sum(gpu["energy_share_joules"] for gpu in gpus) == card
    assert sum(sample.value for sample in scrape.all(ENERGY)) == card
    assert (
        sum(s.value for s in scrape.all("job_gpu_busy_seconds_total")) <= gpus[0]["seconds"] + 0.1
    )


def test_time_without_a_reading_of_utilization_is_held_and_not_measured(node, tracking):
    uuid = node.cards[0].uuid
    node.simulation.set_load(uuid, PID, cgroup=slurm(1))
    run = tracking(node)

    def row():
        return run.round()["1"].gpus[0]

    eventually(lambda: "1" in run.round() and row().busy_seconds)
    node.simulation.inject("reading", uuid, name="utilization_ratio")
    node.simulation.inject("reading", uuid, name="graphics_activity_ratio")
    # A steady card keeps that one until its cadence comes up.
    eventually(lambda: row() and "graphics_activity_ratio" not in run.snapshot.samples[uuid].values)
    before = row()
    after = eventually(lambda: (now := row()).held_seconds > before.held_seconds + 0.5 and now)
    assert after.measured_seconds == before.measured_seconds == pytest.approx(after.busy_seconds)


def test_shares_follow_the_use_and_a_strangers_part_is_no_jobs(node, tracking):
    uuid = node.cards[0].uuid
    for n, (use, cgroup) in enumerate([(0.2, slurm(1)), (0.5, slurm(2)), (0.3, None)]):
        node.simulation.set_load(uuid, PID + n, use, cgroup=cgroup)
    assert drawn(tracking(node), uuid) == pytest.approx({"1": 0.2, "2": 0.5})


def test_jobs_that_hold_an_idle_card_together_split_it(node, tracking):
    run, uuid = tracking(node), node.cards[0].uuid
    for job in "12":
        run.ask(0, "job_start", id=job, hook=True, uuids=[uuid])
    run.ask(61_001, "job_start", id="onlooker", uuids=[uuid])
    assert drawn(run, uuid) == pytest.approx({"1": 0.5, "2": 0.5, "onlooker": 0})
    assert run.jobs["1"].gpus[0].shared


def test_slices_divide_their_cards_energy_by_size(simulate, tracking):
    node = simulate("mig")
    card = node.cards[0]
    large, _, small = card.slices
    node.simulation.set_load(large.uuid, PID, cgroup=slurm(1))
    node.simulation.set_load(small.uuid, PID + 1, cgroup=slurm(2))
    run, part = tracking(node), large.memory_bytes / (large.memory_bytes + small.memory_bytes)
    assert drawn(run, card.uuid) == pytest.approx({"1": part, "2": 1 - part})
    assert [(gpu.uuid, gpu.shared) for gpu in run.jobs["2"].gpus] == [(small.uuid, False)]


def test_a_span_named_inside_a_job_adds_nothing_to_the_sums(node, tracking):
    uuid = node.cards[0].uuid
    node.simulation.set_load(uuid, PID, cgroup=slurm(42), uid=61_001)
    run = tracking(node)
    run.ask(61_001, "job_start", pid=PID, id="epoch-1", uuids=[uuid])
    assert drawn(run, uuid) == pytest.approx({"42": 1, "epoch-1": 0})
    (gpu,) = run.tracker.report("epoch-1").gpus
    assert gpu.energy_share_joules == gpu.energy_joules > 0


@pytest.mark.case("J7")
def test_a_gpu_that_was_given_to_one_job_is_its_own_though_no_pid_can_be_told(node, tracking):
    uuid = node.cards[0].uuid
    node.simulation.put_file("/proc/self/ns/pid", "pid:[4026532999]")
    node.simulation.set_load(uuid, PID)
    run = tracking(node)
    run.ask(0, "job_start", id="42", hook=True, uuids=[uuid])
    assert drawn(run, uuid) == pytest.approx({"42": 1})
    assert run.jobs["42"].gpus[0].processes is None


@given(
    st.lists(
        st.tuples(st.none() | st.floats(-1, 30), st.booleans(), st.integers(-2, 3)), max_size=12
    ),
    st.lists(st.tuples(st.integers(0, 2), st.booleans()), min_size=4, max_size=4),
)
def test_no_mix_of_jobs_and_strangers_is_counted_twice(processes, kinds):
    listed = tuple(GpuProcess(n, c, None, use) for n, (use, c, _) in enumerate(processes))
    whose = dict(enumerate(job for *_, job in processes))
    holders = [Holder({p for p in whose if whose[p] == n}, *kind) for n, kind in enumerate(kinds)]
    known = {pid for pid in whose if whose[pid] > -2}
    portions = divide(Use(Gpu("GPU-1", None, None), listed), holders, known, 1)
    total = sum(portion.of_card for portion in portions)
    assert total <= 1 + 1e-9
    assert min(portion.of_card for portion in portions) >= 0
    if min(whose.values(), default=0) >= 0:
        assert total == pytest.approx(1)
