"""On a real two-node Slurm, as the user nobody."""

import json
import re
import subprocess
from contextlib import contextmanager

import pytest

from gisagent.records.store import write_record
from gisagent.settings import Settings
from tests.jobs.jobs_support import LOAD, answers, finished, records
from tests.jobs.slurm_rig import NODES, Cluster
from tests.reports.results import judged, stress
from tests.support import ROOT, eventually

pytestmark = pytest.mark.rig

DEPLOY = ROOT / "deploy" / "slurm"
WORK = " ".join([*LOAD, "."])


@pytest.fixture(scope="module")
def cluster():
    cluster = Cluster()
    try:
        cluster.wait_until_idle()
        yield cluster
    finally:
        cluster.close()


@pytest.fixture
def work(cluster):
    yield cluster.work_folder()
    cluster.run("scancel", "--partition=gpu", uid=0)
    eventually(lambda: not cluster.run("squeue", "-h").stdout, 120)
    cluster.install_hooks(False)
    # Not RESUME, which marks a node as not responding until its next ping.
    cluster.run("scontrol", "update", "NodeName=node2", "State=UNDRAIN", uid=0)
    cluster.wait_until_idle()


def report(cluster, work, job_id):
    done = cluster.run("gisagent", "report", "--json", "--job", job_id, work)
    assert done.returncode == 0, done.stderr + output(work, job_id)
    (job,) = json.loads(done.stdout)["jobs"]
    return job


def output(work, job_id):
    return (work / f"slurm-{job_id}.out").read_text()


def cards(job):
    return sorted((gpu["host"], gpu["index"]["minor"]) for gpu in job["gpus"])


def run_job(cluster, work, *words):
    job_id = cluster.submit(work, *words)
    assert cluster.wait_for(job_id)["ExitCode"] == "0:0", output(work, job_id)
    return job_id


def test_two_jobs_on_a_node_each_record_their_own_card(cluster, work):
    together = "touch here-$SLURM_JOB_ID; until [ $(ls here-* | wc -l) = 2 ]; do sleep 0.1; done"
    script = [DEPLOY / "shared-node.sbatch", "sh", "-c", f"{together}; exec {WORK}"]
    ids = [cluster.submit(work, "-w", "node1", *script) for _ in range(2)]
    jobs = [cluster.wait_for(job_id) and report(cluster, work, job_id) for job_id in ids]
    assert sorted(cards(job) for job in jobs) == [[("node1", 0)], [("node1", 1)]]
    for job_id, job in zip(ids, jobs, strict=True):
        (gpu,) = job["gpus"]
        printed, summary, where = output(work, job_id).splitlines()
        assert printed == f"{gpu['processes'][0]['pid']} {gpu['uuid']}"
        assert summary.startswith(f"gisagent: Job {job_id} (shared-node): 1 GPU for ")
        assert where.split()[:3] == ["The", "report", "is"]
        assert (job["job"]["name"], job["job"]["user"]) == ("shared-node", "nobody")
        assert (gpu["shared"], gpu["recorders"]) == (False, ["dcgm", "nvml"])


def test_the_tasks_of_two_nodes_merge_into_one_report(cluster, work):
    job_id = run_job(cluster, work, DEPLOY / "many-nodes.sbatch", *LOAD, ".")
    job = report(cluster, work, job_id)
    assert cards(job) == [(host, minor) for host in NODES for minor in (0, 1)]
    assert (len(job["run_ids"]), len(job["runs"]), job["missing_nodes"]) == (4, 1, [])
    assert [len(gpu["processes"]) for gpu in job["gpus"]] == [1] * 4


def test_tasks_that_see_the_same_cards_count_each_once(cluster, work):
    # Each record is first written at its first reading, so the two are sure to overlap.
    together = "until [ $(ls gisagent-*.json | wc -l) = 2 ]; do sleep 0.1; done; sleep 1"
    line = f"srun gisagent job run -- sh -c '{together}'"
    job_id = run_job(cluster, work, "-N1", "-n2", "--gres=gpu:2", "--wrap", line)
    job = report(cluster, work, job_id)
    assert (len(job["run_ids"]), len(job["gpus"])) == (2, 2)
    assert job["total"]["energy_joules"] < sum(r["total"]["energy_joules"] for r in records(work))


def test_wrapping_srun_warns_and_the_report_names_the_missing_node(cluster, work):
    line = f"gisagent job run -- srun -N1 -n1 -w node1 {WORK}"
    job_id = run_job(cluster, work, "-N2", "--gres=gpu:1", "--wrap", line)
    assert "only node1 is recorded, not node2" in output(work, job_id)
    assert report(cluster, work, job_id)["missing_nodes"] == ["node2"]


@pytest.mark.parametrize(
    ("shape", "count"),
    [
        ("--gres=gpu:2", 4),
        ("--ntasks-per-node=2 --gpus-per-task=1", 4),
        ("--gpus=4 --ntasks=2", 4),
        ("--exclusive", 8),
    ],
)
def test_all_nodes_records_every_gpu_of_the_allocation(cluster, work, shape, count):
    launch = f"srun {WORK}" if "per-task" in shape else "true"
    line = f"gisagent job run --all-nodes -- sh -c '{launch} >/dev/null; exit 6'"
    job_id = cluster.submit(work, "-N2", *shape.split(), "--wrap", line)
    assert (cluster.wait_for(job_id)["ExitCode"], output(work, job_id)) == ("6:0", "")
    job = report(cluster, work, job_id)
    assert (len(job["gpus"]), job["missing_nodes"]) == (count, [])
    assert (job["job"]["complete"], job["job"]["exit_code"]) == (True, 6)
    assert job["total"]["process_count"] == (4 if launch != "true" else 0)
    (text,) = work.glob("*.txt")
    assert all(host in text.read_text() for host in NODES)


def test_all_nodes_also_works_from_a_shell_that_srun_started(cluster, work):
    line = "srun -N1 -n1 gisagent job run --all-nodes -- true"
    job_id = run_job(cluster, work, "-N2", "--gres=gpu:1", "--wrap", line)
    job = report(cluster, work, job_id)
    assert (cards(job), job["missing_nodes"]) == ([("node1", 0), ("node2", 0)], [])
    assert output(work, job_id) == ""


@pytest.mark.parametrize("launcher", ["exec", "srun"])
def test_scancel_reaches_the_command_once_and_the_record_is_finished(cluster, work, launcher):
    (work / "wait.py").write_text(
        "import signal\n"
        "signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGRTMIN])\n"
        "open('up', 'w').close()\n"
        "while True: signal.sigwait([signal.SIGRTMIN]); print('heard', flush=True)\n"
    )
    line = f"{launcher} gisagent job run -- python wait.py"
    # With the trap, the batch shell waits for its step, as Slurm's cgroups would make it.
    job_id = cluster.submit(work, "--gres=gpu:1", "--wrap", f"trap : TERM; {line}")
    eventually(lambda: (work / "up").exists() and records(work))
    cluster.run("scancel", "--signal=34", *(["--batch"] if launcher == "exec" else []), job_id)
    eventually(lambda: "heard" in output(work, job_id))
    cluster.run("scancel", job_id)
    assert cluster.wait_for(job_id)["JobState"] == "CANCELLED"
    assert output(work, job_id).count("heard") == 1
    assert finished(work)[0]["job"]["signal"] == 15


def test_scancel_leaves_a_record_of_each_of_all_nodes(cluster, work):
    line = "exec gisagent job run --all-nodes -- sleep 600"
    job_id = cluster.submit(work, "-N2", "--gres=gpu:1", "--wrap", line)
    eventually(lambda: len(records(work)) == 2)
    cluster.run("scancel", job_id)
    cluster.wait_for(job_id)
    assert cards(report(cluster, work, job_id)) == [("node1", 0), ("node2", 0)]
    eventually(lambda: not cluster.run("pgrep", "-u", "nobody", uid=0).stdout)


def test_the_examples_for_all_gpus_and_for_some_record_those(cluster, work):
    whole = run_job(cluster, work, DEPLOY / "all-gpus.sbatch", "true")
    some = run_job(cluster, work, DEPLOY / "some-gpus.sbatch", *LOAD, ".")
    assert [minor for _, minor in cards(report(cluster, work, whole))] == [0, 1, 2, 3]
    job = report(cluster, work, some)
    assert [minor for _, minor in cards(job)] == [0, 1]
    assert (job["job"]["exit_code"], job["total"]["process_count"]) == (0, 1)


def test_the_hooks_record_a_job_that_knows_nothing_of_us(cluster, work):
    cluster.install_hooks(True)
    job_id = cluster.submit(work, "-N2", "--gres=gpu:2", "--wrap", "read x <gate; exit 3", "-H")
    cluster.run("mkfifo", work / "gate")
    cluster.run("scontrol", "release", job_id, uid=0)

    def kept():
        paths = cluster.folder.glob(f"state/node*/**/gisagent-{job_id}-*.json")
        return [json.loads(path.read_text()) for path in paths]

    eventually(lambda: len(kept()) == 2)
    (work / "gate").write_text("go\n")
    cluster.wait_for(job_id)
    eventually(lambda: all(record["job"]["complete"] for record in kept()))
    both = sorted(card for record in kept() for card in cards(record))
    assert both == [(host, minor) for host in NODES for minor in (0, 1)]
    assert {record["job"]["user"] for record in kept()} == {"nobody"}
    assert 3 in {record["job"]["exit_code"] for record in kept()}
    assert sorted(path.name for path in work.iterdir()) == ["gate", f"slurm-{job_id}.out"]
    assert cluster.node_states() == ["idle", "idle"]


def test_the_epilog_of_a_requeued_job_ends_its_recording(cluster, work):
    cluster.install_hooks(True)
    job_id = cluster.submit(work, "-w", "node1", "--gres=gpu:1", "--requeue", "--wrap", "sleep 600")
    path = eventually(lambda: next(cluster.folder.glob(f"state/**/gisagent-{job_id}-*.json"), None))
    cluster.run("scontrol", "requeue", job_id, uid=0)
    eventually(lambda: json.loads(path.read_text())["job"]["complete"])


def test_with_a_daemon_the_hooks_give_it_the_idle_gpus_and_the_user_sees_them(cluster, work):
    serve = ["gisagent", "serve", "--listen", "127.0.0.1:0"]
    socket = {"GISAGENT_SOCKET": f"{cluster.folder}/control.sock"}
    line = f"echo $$ >{work}/pid; exec {' '.join(serve)}"
    env = {**socket, "SLURMD_NODENAME": "node1"}
    daemon = subprocess.Popen(cluster.command("sh", "-c", line, cwd="/", uid=0, env=env))
    try:
        # Its socket is there before it answers, and a prolog soon records without it.
        settings = Settings(simulate_node="slurm", socket=cluster.folder / "control.sock")
        eventually(lambda: answers(settings))
        cluster.install_hooks(True, **socket)
        show = "gisagent job show --json"
        wait = f"until {show} >shown; do sleep 0.2; done; exit 3"
        job_id = cluster.submit(work, "-w", "node1", "--gres=gpu:2", "--wrap", wait, env=socket)
        cluster.wait_for(job_id)
        assert cards(json.loads((work / "shown").read_text())) == [("node1", 0), ("node1", 1)]

        def ended():
            job = json.loads(cluster.run(*show.split(), job_id, env=socket).stdout)["job"]
            return job["complete"] and job

        assert [eventually(ended)[key] for key in ("user", "exit_code")] == ["nobody", 3]
    finally:
        cluster.run("sh", "-c", f"kill $(cat {work}/pid)", uid=0)
        daemon.wait()


@pytest.mark.parametrize("hook", ["prolog", "epilog"])
@pytest.mark.parametrize("broken", ["exit 1", "trap '' TERM; sleep 50; touch $0.late", None])
def test_a_hook_exits_0_without_waiting_for_a_broken_gisagent(cluster, hook, broken):
    program = cluster.write_script("broken", broken) if broken else "/no/such/gisagent"
    done = cluster.run("env", "-i", f"GISAGENT={program}", DEPLOY / f"{hook}.sh", uid=0)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")
    assert not (cluster.folder / "broken.late").exists()


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        (None, None),
        ({"kind": "lost"}, "is lost"),
        ({"kind": "vanished"}, "3 of 4 GPUs"),
        ({"kind": "hang"}, r"0000:02:00.0[^;]*: driver calls for the card do not return"),
        ({"kind": "driver_hang"}, "driver calls for the card do not return"),
        ({"kind": "reading", "name": "row_remap_failed", "value": 1}, "could not be remapped"),
    ],
)
def test_the_health_check_drains_a_sick_node_and_says_why(cluster, work, fault, reason):
    four = [{"model": "h200", "bus_id": f"0000:0{bus}:00.0"} for bus in range(1, 5)]
    node = {"format_version": 1, "cards": four, "faults": [{"gpu": 1, **fault}] if fault else []}
    (work / f"{work.name}.json").write_text(json.dumps(node))
    env = {"SLURMD_NODENAME": "node2", "GISAGENT_SIMULATE_NODE": f"{work}/{work.name}.json"}
    done = cluster.run("python", DEPLOY / "healthcheck.py", uid=0, env=env)
    assert done.returncode == (1 if fault else 0), done.stderr
    assert cluster.node_states() == ["idle", "drained" if fault else "idle"]
    assert re.search(reason or "none", drain_reason(cluster))


def drain_reason(cluster):
    return cluster.run("sinfo", "-h", "-n", "node2", "-o", "%E").stdout


def test_a_fault_between_two_checks_drains_the_node_after_a_restart_of_the_daemon(cluster, work):
    node = work / f"{work.name}.json"
    cards = [{"model": "h200", "bus_id": f"0000:0{bus}:00.0"} for bus in range(1, 5)]
    node.write_text(json.dumps({"format_version": 1, "cards": cards}))
    env = {"SLURMD_NODENAME": "node2", "GISAGENT_SIMULATE_NODE": str(node)}
    env["GISAGENT_SOCKET"] = f"{work}/control.sock"
    line = f"echo $$ >{work}/pid; exec gisagent serve --listen 127.0.0.1:0"

    @contextmanager
    def daemon():
        process = subprocess.Popen(cluster.command("sh", "-c", line, cwd="/", uid=0, env=env))
        try:
            eventually(lambda: answers(Settings(simulate=True, socket=work / "control.sock")))
            yield
        finally:
            cluster.run("sh", "-c", f"kill -9 $(cat {work}/pid)", uid=0)
            process.wait()

    def check():
        return cluster.run("python", DEPLOY / "healthcheck.py", uid=0, env=env).returncode

    def simulate(call):
        code = "from gisagent.settings import load_settings as load\n"
        code += "from gisagent.simulator.simulation import Simulation\n"
        code += f"node = Simulation.open(load()); node.{call}"
        assert cluster.run("python", "-c", code, uid=0, env=env).returncode == 0

    with daemon():
        assert check() == 0
        simulate("inject('xid', node.spec.cards[1].uuid, code=95)")
        eventually(
            lambda: any("XID 95" in f.read_text() for f in cluster.folder.rglob("health.json"))
        )
    simulate("clear_fault()")
    with daemon():
        assert check() == 1
    assert cluster.node_states() == ["idle", "drained"]
    assert re.search("0000:02:00.0.*XID 95", drain_reason(cluster))


@pytest.mark.parametrize(("extra", "status"), [([], 3), (["--inject-fault", "flip"], 1)])
def test_burn_in_judges_each_node_and_never_passes_an_untested_one(cluster, work, extra, status):
    cluster.run("scontrol", "update", "NodeName=node2", "State=DRAIN", "Reason=test", uid=0)
    quick = ["--duration", "2s", "--cuda", "0", *extra]
    done = cluster.run(DEPLOY / "burn-in.sh", "gpu", "1", "out", *quick, cwd=work)
    assert done.returncode == status, done.stdout + done.stderr
    assert f"node1 {'FAILED' if extra else 'passed'}\nnode2 untested" in done.stdout
    assert (work / "out/report.html").stat().st_size


def test_burn_in_runs_diag_on_a_drained_node_too_and_merges_the_results(cluster, work):
    cluster.run("scontrol", "update", "NodeName=node2", "State=DRAIN", "Reason=test", uid=0)
    words = ("--diag", "2", "--drained", "gpu", "1", "out", "--duration", "4s")
    done = cluster.run(DEPLOY / "burn-in.sh", *words, cwd=work, uid=0)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "node1 passed\nnode2 passed" in done.stdout
    (report,) = json.loads(
        cluster.run("gisagent", "report", "out", "--json", cwd=work, uid=0).stdout
    )["jobs"]
    assert (report["job"]["kind"], report["hosts"]) == ("diag", list(NODES))
    assert {gpu["action"] for gpu in report["gpus"]} == {"none"}
    assert cluster.node_states() == ["idle", "drained"]


@pytest.mark.parametrize(("teraflops", "status"), [(590, 0), (450, 1)])
def test_burn_in_fails_on_a_node_that_passes_alone_and_lags_the_rest(
    cluster, work, teraflops, status
):
    for host, rates in zip(NODES, ([600] * 4, [teraflops] * 2), strict=True):
        write_record(work / host, judged(host, [stress(rate) for rate in rates], id="THE-ID"))
    # Simulated cards are all alike, so each node's run is replaced by its prepared record.
    program = cluster.write_script(
        "prepared",
        '[ "$1" = run-stress ] || exec gisagent "$@"\n'
        'sed "s/THE-ID/$3/" "$SLURMD_NODENAME"/*.json >"$7/$SLURMD_NODENAME.json"',
    )
    done = cluster.run(
        DEPLOY / "burn-in.sh", "gpu", "1", "out", cwd=work, env={"GISAGENT": program}
    )
    assert done.returncode == status, done.stdout + done.stderr
    assert "node1 passed\nnode2 passed" in done.stdout
