"""`exec`, `job run --pin` and `free_gpus()` give a program the right GPUs."""

import os
import signal
import subprocess
import sys
from dataclasses import replace

import pytest

import gisagent
from gisagent.cli.exec_options import asked_gpus
from gisagent.health.check import check_health
from gisagent.jobs.launch import free, reservations
from gisagent.jobs.launch.pin import named_gpus
from gisagent.jobs.launch.reservations import Reservations
from gisagent.jobs.selection import unpinned_warning
from gisagent.mapping.select import select
from gisagent.mapping.selector import Selector
from gisagent.model.health import Health
from gisagent.model.snapshot import GpuProcess, Sample, Snapshot
from gisagent.settings import load_settings
from gisagent.simulator.state import FIRST_MADE_UP_PID
from gisagent.util import parsers
from gisagent.util.errors import UnavailableError, UsageError
from tests.jobs.jobs_support import LOAD, PIPES, finished, uuids
from tests.support import GISAGENT, eventually, remove_reservations
from tests.support import gisagent as run

pytestmark = pytest.mark.usefixtures("tidy", "own_semaphores")

CVD = "CUDA_VISIBLE_DEVICES"
# Prints its PID and its GPUs, closes every other descriptor, and waits for the end of its input.
HOLD = [
    *(sys.executable, "-S", "-c"),
    f"import os; os.closerange(3, 4096); print(os.getpid(), os.environ['{CVD}'], flush=True); "
    "os.read(0, 1)",
]
# Reserves COUNT of the GPUs a to d when it reads a line, as the user UID if it may.
RESERVER = """
import os, sys
from gisagent.jobs.launch.reservations import Reservations
from gisagent.settings import load_settings
reservations, (count, uid) = Reservations(load_settings()), map(int, sys.argv[1:])
if os.geteuid() == 0:
    os.setuid(uid)
print(flush=True)
sys.stdin.readline()
print(*reservations.reserve_free("abcd", count), flush=True)
sys.stdin.readline()
"""


@pytest.fixture
def own_semaphores(isolated):
    """`simulate` removes those of its node's cards."""
    yield
    if (settings := load_settings()).simulated:
        remove_reservations(settings, "abcd")


def reserver(count, uid=0):
    command = [sys.executable, "-c", RESERVER, str(count), str(uid)]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def reserve_at_once(processes):
    for process in processes:
        process.stdout.readline()
    for process in processes:
        print(file=process.stdin, flush=True)
    return [process.stdout.readline().split() for process in processes]


def named(**typed):
    gpu_map = gisagent.gpus()
    selector = Selector.parse({kind: [value] for kind, value in typed.items()})
    return named_gpus(gpu_map, select(gpu_map, selector))


def ids(gpus):
    return [gpu.uuid for gpu in gpus]


def test_exec_becomes_the_command_on_the_named_cards_in_order_even_a_busy_one(node):
    node.simulation.set_load(node.cards[2].uuid, FIRST_MADE_UP_PID)
    script = f'read children </proc/$$/task/$$/children; echo $$ ${CVD} "$@" $children; exit 7'
    words = ["--nvidia-smi", "2", "--torch", "0", "sh", "-c", script, "sh", "--wait"]
    process = node.start("exec", *words, **PIPES)
    chosen = f"{node.cards[2].uuid},{node.cards[1].uuid}"
    assert process.communicate() == (f"{process.pid} {chosen} --wait\n", "")
    assert process.returncode == 7


def test_the_command_inherits_all_else_as_it_would_without_us(node):
    def unusual():
        os.close(0)
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR2, signal.SIGCHLD])

    # A shell would reset some of these, and Python others.
    probe = ["grep", "-ahE", "^(Sig(Blk|Ign|Pnd)|ShdPnd|Umask|Max )|PATH=|^ino:"]
    files = ["status", "limits", "environ", *(f"fdinfo/{n}" for n in (0, *range(3, 64)))]
    probe += ["-s", *(f"/proc/self/{name}" for name in files)]
    env = {name: text for name, text in os.environ.items() if not name.startswith(("LC_", "LANG"))}
    env[CVD] = node.cards[0].uuid
    with open(os.devnull) as extra:
        options = {"env": env, "pass_fds": [extra.fileno()], "preexec_fn": unusual}
        plain, ours = (
            subprocess.run([*prefix, *probe], stdout=subprocess.PIPE, **options).stdout
            for prefix in ([], [*GISAGENT, "exec", "--free", "1", "--"])
        )
    assert ours == plain
    assert all(word in plain for word in (b"SigBlk", b"Max open files", CVD.encode()))


def test_callers_get_different_cards_until_none_is_left_and_a_waiter_gets_the_next(simulate):
    node = simulate({"cards": [{}, {}]})
    pair = [node.start("exec", "--free", "1", "--", *HOLD, **PIPES) for _ in range(2)]
    held = [process.stdout.readline().split()[1] for process in pair]
    assert sorted(held) == sorted(ids(node.cards))

    refused = node.run("exec", "--free", "1", "--", "echo", "ran")
    assert (refused.returncode, refused.stdout) == (3, "")
    assert all(f"reserved by PID {process.pid}." in refused.stderr for process in pair)

    waiter = node.start("exec", "--free", "1", "--wait", "--", "printenv", CVD, **PIPES)
    assert "waiting for 1 free GPU" in waiter.stderr.readline()
    pair[1].kill()
    pair[1].communicate()
    assert waiter.communicate()[0] == f"{held[1]}\n"
    pair[0].communicate()


def test_users_who_ask_at_once_get_all_that_they_asked_for_or_nothing(node):
    processes = [reserver(count, uid) for count, uid in ((2, 65_534), (2, 65_533), (2, 65_532))]
    assert sorted(reserve_at_once(processes)) == [[], ["a", "b"], ["c", "d"]]
    for process in processes:
        process.kill()
        process.communicate()
    assert [Reservations(node.settings).holder(name) for name in "abcd"] == [None] * 4


def test_a_script_can_divide_the_gpus_that_it_holds(node):
    assert Reservations(node.settings).reserve_free("abcd", 4) == list("abcd")
    children = [reserver(1), reserver(3)]
    first, second = reserve_at_once(children)
    assert (len(first), sorted(first + second)) == (1, list("abcd"))
    for child in children:
        child.communicate()


def test_a_reservation_ends_with_its_holder_where_the_kernel_ignores_sem_undo(node):
    program = (
        "from gisagent.jobs.launch import reservations as r; r._SEM_UNDO = 0; "
        "from gisagent.settings import load_settings; held = r.Reservations(load_settings()); "
        "held.share('a'); assert r._take(held._open('lock'), 0)"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
    assert Reservations(node.settings).reserve_free("a", 1) == ["a"]


def test_a_reservation_that_cannot_be_read_is_not_taken_for_none(node, monkeypatch):
    Reservations(node.settings).share("a")
    monkeypatch.setattr(reservations, "_SLOTS", 33)
    with pytest.raises(UnavailableError, match="ipcs -s"):
        Reservations(node.settings).holder("a")


def test_free_gpus_leaves_out_the_busy_the_failing_and_those_of_others(simulate, monkeypatch):
    node = simulate({"cards": [{"model": "h100"}] * 5 + [{"model": "h200"}] * 2})
    busy, failing, foreign, drawing, idle, warned, large = ids(node.cards)
    node.simulation.set_load(busy, FIRST_MADE_UP_PID, utilization=0)
    node.simulation.set_load(drawing, FIRST_MADE_UP_PID + 1, memory_bytes=2**30, compute=False)
    node.simulation.inject("reading", failing, name="row_remap_failed", value=1)
    node.simulation.inject("reading", warned, name="row_remap_pending", value=1)
    monkeypatch.setenv(CVD, ",".join(uuid for uuid in ids(node.cards) if uuid != foreign))
    assert ids(gisagent.free_gpus()) == [large, idle, drawing, warned]
    with pytest.raises(gisagent.GisagentError, match="4 of the 5") as refusal:
        gisagent.free_gpus(5)
    assert f"in use by PID {FIRST_MADE_UP_PID}." in str(refusal.value)
    assert f"{failing[:12]}): it is failing" in str(refusal.value)


def test_waiting_ends_when_a_process_leaves_and_never_starts_for_the_impossible(node, monkeypatch):
    for card in node.cards[1:]:
        node.simulation.set_load(card.uuid, FIRST_MADE_UP_PID)
    with pytest.raises(gisagent.GisagentError, match="you can have 2 here"):
        gisagent.free_gpus(3, min_free_memory="20G", wait=True)
    monkeypatch.setattr(free, "POLL_SECONDS", 0)
    leave = lambda _: node.simulation.clear_load(FIRST_MADE_UP_PID, node.cards[2].uuid)  # noqa: E731
    monkeypatch.setattr("gisagent.api.log_warning", leave)
    chosen = gisagent.free_gpus(1, min_free_memory=20 * 2**30, wait=True)
    assert ids(chosen) == [node.cards[2].uuid]


def test_a_failure_that_only_the_daemon_saw_rules_a_card_out(simulate, serve):
    node = simulate({"cards": [{}, {}]})
    serve()

    def states():
        report = check_health(node.settings, None, clear=False, warn=print)
        return [report.answered_by, *(card.health.state for card in report.gpus)]

    eventually(lambda: states() == ["daemon", "healthy", "healthy"])
    node.simulation.inject("xid", node.cards[0].uuid, code=95)
    eventually(lambda: ids(gisagent.free_gpus()) == [node.cards[1].uuid])


def test_a_card_that_admits_no_cuda_program_is_not_free(node):
    prohibited, exclusive, other = (card.uuid for card in node.cards)
    node.simulation.inject("reading", prohibited, name="compute_mode", value=1)
    node.simulation.inject("reading", exclusive, name="compute_mode", value=2)
    assert {gpu.uuid for gpu in gisagent.free_gpus()} == {exclusive, other}


def test_what_is_unknown_is_not_free(node):
    gpu_map = gisagent.gpus()
    gpu, wanted = gpu_map[1], free.Wanted(1, 2**30)
    known = Sample(0, {"memory_free_bytes": 2**30}, processes=(GpuProcess(9, compute=False),))

    def judged(samples):
        return free._by_use(Snapshot(0, 0, gpu_map, samples), [gpu], wanted)

    def obstacle(**changes):
        return judged({gpu.uuid: replace(known, **changes)})[0].obstacle

    assert obstacle() is None
    assert "does not say" in obstacle(processes=None) == judged({})[0].obstacle
    assert "unknown" in obstacle(values={})
    assert "only 512 MiB" in obstacle(values={"memory_free_bytes": 2**29})
    for cards in ({}, {gpu.uuid: (Health("warning"), "the daemon is paused")}):
        (candidate,) = free._by_health(judged({gpu.uuid: known}), cards, None)
        assert "health is unknown" in candidate.obstacle


def test_a_slice_is_free_beside_a_busy_one_and_is_chosen_only_alone(simulate):
    node = simulate("mig")
    busy, *others = (part.uuid for card in node.cards for part in card.slices)
    node.simulation.set_load(busy, FIRST_MADE_UP_PID)
    assert set(ids(gisagent.free_gpus())) == {*others, node.cards[2].uuid}
    with pytest.raises(gisagent.GisagentError, match="chosen only alone"):
        gisagent.free_gpus(2)
    with pytest.raises(UsageError, match=f"--uuid: {busy[:12]}"):
        named(nvml=0)
    seen = named(uuid=f"{others[2]},{busy}")
    assert ids(each.gpu for each in seen.candidates) == [others[2], busy]
    assert "one MIG slice" in seen.warnings[0]


@pytest.mark.parametrize(
    ("variables", "cause"),
    [
        ({CVD: "0"}, f"{CVD}=0 hides this GPU"),
        ({CVD: ""}, "hides every GPU"),
        ({"GISAGENT_SIMULATE_VISIBLE": "0"}, "it is hidden"),
        ({"SLURM_JOB_ID": "7", "SLURM_JOB_GPUS": "0", CVD: "0"}, "not in your job; yours is"),
        ({"SLURM_JOB_ID": "7", "SLURM_JOB_GPUS": "0", CVD: "5"}, "Leave it as Slurm sets it"),
    ],
)
def test_a_named_card_must_be_the_callers(node, monkeypatch, variables, cause):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(UnavailableError, match=cause):
        named(pci="01:00")


def test_in_a_slurm_job_that_lists_no_gpu_none_is_free(node, monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    with pytest.raises(gisagent.GisagentError, match="Slurm lists no GPU"):
        gisagent.free_gpus(1)


@pytest.mark.parametrize(
    ("nvml", "count", "memory", "wait", "cause"),
    [
        ([], None, None, False, "say which GPUs"),
        ([0], "1", None, False, "either it or the selector"),
        ([0], None, None, True, "--wait goes with --free"),
        ([0], None, "8G", False, "--min-free-memory goes with --free"),
        *(([], count, None, False, "--free: ") for count in ("0", "-1", "two", "1.5", "")),
        *(([], "1", size, False, "with a unit") for size in ("8000", "50%", "-1G", "", "1e3G")),
    ],
)
def test_bad_usage_names_its_cause(nvml, count, memory, wait, cause):
    with pytest.raises(UsageError, match=cause):
        asked_gpus(Selector.parse({"nvml": nvml}), count, memory, wait)


@pytest.mark.parametrize("text", ["1.5G", " 1.5 gb ", "1536MiB", "1610612736b"])
def test_a_size_is_read_as_people_type_it(text):
    assert parsers.named("size", parsers.size, text) == 3 * 2**29


def test_job_run_pin_runs_and_records_on_the_same_card(node):
    done = node.run("job", "run", "--pin", "--nvidia-smi", "2", "--", *LOAD, node.folder)
    assert (done.returncode, done.stdout.split()[1]) == (0, node.cards[2].uuid)
    assert "cuda:0" not in done.stderr
    (gpu,) = finished(node.folder)[0]["gpus"]
    assert (gpu["uuid"], gpu["index"]["cuda"]) == (node.cards[2].uuid, 0)


def test_a_pinned_job_keeps_its_card_when_its_wrapper_is_killed(node):
    wrapper = node.start("job", "run", "--free", "1", "--", *HOLD, **PIPES)
    pid, uuid = wrapper.stdout.readline().split()
    wrapper.kill()
    wrapper.wait()
    assert Reservations(node.settings).holder(uuid) == int(pid)
    wrapper.communicate()
    assert uuids(finished(node.folder)[0]) == {uuid}
    eventually(lambda: Reservations(node.settings).holder(uuid) is None)


def test_a_selector_without_pin_warns_that_the_command_uses_another_card(node):
    wrapper = node.start("job", "run", "--nvidia-smi", "2", "--", "cat", **PIPES)
    said = "".join(wrapper.stderr.readline() for _ in range(3))
    assert "records nvidia-smi 2 (RTX 3090" in said and "cuda:0 is nvidia-smi 1 (RTX 4090" in said
    assert "--pin" in said
    wrapper.communicate()
    gpu_map = gisagent.gpus()
    assert unpinned_warning(gpu_map, gpu_map[1:]) is None


@pytest.mark.parametrize("used", [1, 2])
def test_a_cuda_selector_warns_only_if_the_command_was_not_seen_on_it(node, used):
    command = [*LOAD, node.folder, node.cards[2].uuid] if used == 2 else ["cat"]
    wrapper = node.start("job", "run", "--torch", "1", "--", *command, **PIPES)
    eventually(lambda: list(node.folder.glob("gisagent-*.json")))
    said = wrapper.communicate()[1]
    if "slow or stuck" not in said:  # Else the wrapper left before the recorder could tell.
        assert ("was not seen on a recorded GPU" in said) == (used == 1)
    assert bool(finished(node.folder)[0]["gpus"][0]["processes"]) == (used == 2)


@pytest.mark.gpu
def test_cuda_numbers_the_real_gpus_in_the_order_asked():
    asked = ids(gpu for gpu in reversed(gisagent.gpus()) if gpu.index.cuda is not None)
    done = run("exec", "--uuid", ",".join(asked), "--", *GISAGENT, "resolve", "--to", "uuid")
    assert (done.returncode, done.stdout.strip().split(",")) == (0, asked)


@pytest.mark.gpu
def test_a_real_gpu_is_free_until_its_command_starts_and_again_when_it_ends():
    command = [*GISAGENT, "exec", "--free", "1", "--", *HOLD]
    with subprocess.Popen(command, text=True, **PIPES) as process:
        uuid = process.stdout.readline().split()[1]
        assert uuid not in ids(gisagent.free_gpus())
    assert uuid in ids(gisagent.free_gpus())
