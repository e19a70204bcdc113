"""Against a real gRPC server that stands for the kubelet."""

import contextlib
import re
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gisagent.node.node import Node
from gisagent.owners.devices import kubelet_device
from gisagent.owners.pod_resources import Grant, parse_grants
from tests.support import eventually
from tests.tracking.scene import ENERGY, PID, POD, POD_UID, held

pytestmark = pytest.mark.slow


def field(number, *parts):
    body = b"".join(part.encode() if isinstance(part, str) else part for part in parts)
    length, size = b"", len(body)
    while size > 127:
        length, size = length + bytes([size & 127 | 128]), size >> 7
    return bytes([number << 3 | 2]) + length + bytes([size]) + body


def pod(name, *device_ids, resource="nvidia.com/gpu", more=b""):
    devices = field(2, field(1, resource), *(field(2, each) for each in device_ids))
    cpu_ids = bytes([3 << 3, 0x96, 0x01])
    return field(
        1, field(1, name), field(2, "ml"), field(3, field(1, "main"), devices, cpu_ids, more)
    )


class Kubelet:
    def __init__(self, path):
        self.path, self.reply = path, b""
        self.asked, self.awake = threading.Event(), threading.Event()
        self.awake.set()
        self.start()

    def start(self):
        def answer(request, context):
            self.asked.set()
            self.awake.wait()
            return self.reply

        methods = {"List": grpc.unary_unary_rpc_method_handler(answer)}
        handler = grpc.method_handlers_generic_handler("v1.PodResourcesLister", methods)
        self._server = grpc.server(ThreadPoolExecutor(2), [handler])
        self._server.add_insecure_port(f"unix:{self.path}")
        self._server.start()

    def stop(self):
        self.awake.set()
        self._server.stop(0).wait()


@pytest.fixture
def kubelet(short_tmp):
    server = Kubelet(short_tmp / "kubelet.sock")
    yield server
    server.stop()


@pytest.fixture
def node(simulate):
    return simulate("server")


@pytest.fixture
def watch(node, serve, kubelet):
    return lambda *more: serve("--kubernetes", "--kubelet-socket", kubelet.path, *more)


def test_a_pod_is_recorded_from_its_grant_to_its_end(node, kubelet, watch):
    uuids = {node.cards[1].uuid, node.cards[2].uuid}
    kubelet.reply = pod("train", *uuids) + pod("nic", "0", resource="intel.com/sriov")
    daemon = watch()
    scrape = daemon.until(lambda scrape: len(scrape.all(ENERGY)) == 2)
    assert (held(scrape, "ml/train"), scrape.value("jobs")) == (uuids, 1)
    about = {"kind": "pod", "namespace": "ml", "pod": "train", "container": "main"}
    assert len(scrape.all("job_gpu_info", **about)) == 2
    kubelet.reply = b""
    daemon.until_value("job_running", 0)
    assert daemon.json("/api/v1/jobs/ml/train")["job"]["complete"]


def test_a_pods_process_and_its_grant_are_one_job(node, kubelet, watch):
    uuid = node.cards[0].uuid
    kubelet.reply = pod("train", f"{uuid}::0") + pod("idle", f"{uuid}::1")
    node.simulation.put_file(f"/var/log/pods/ml_train_{POD_UID}/main/0.log", "")
    node.simulation.set_load(uuid, PID, cgroup=POD)
    daemon = watch()
    daemon.until_value("job_running", 1, job_id="ml/idle")
    scrape = daemon.until_value("job_gpu_processes", 1, job_id="ml/train")
    assert len(scrape.all("job_running")) == 2


def test_without_the_pods_logs_nobody_guesses_whose_a_process_is(node, kubelet, watch):
    uuid = node.cards[0].uuid
    kubelet.reply = pod("train", uuid)
    node.simulation.set_load(uuid, PID, cgroup=POD)
    daemon = watch("--process-metrics")
    scrape = daemon.until(lambda scrape: scrape.value("job_gpu_busy_seconds_total"))
    assert scrape.labels("job_running")["job_id"] == "ml/train"
    assert scrape.value("job_gpu_processes") is None
    assert scrape.labels("process_info")["job_id"] == ""
    assert daemon.log.count("Mount /var/log/pods") == 1


def test_a_pod_that_comes_back_on_another_gpu_lets_go_of_the_first(node, kubelet, watch):
    first, second = node.cards[0].uuid, node.cards[1].uuid
    kubelet.reply = pod("train-0", first)
    daemon = watch("--dcgm-exporter-metrics")
    daemon.until(lambda scrape: held(scrape, "ml/train-0"))
    kubelet.reply = pod("train-0", second)
    scrape = daemon.until(lambda scrape: second in held(scrape, "ml/train-0"))
    assert held(scrape, "ml/train-0") == {second}
    assert scrape.labels("DCGM_FI_DEV_GPU_TEMP", pod="train-0")["UUID"] == second


def test_a_pod_is_not_complete_if_only_the_kubelets_silence_ended_it(
    node, kubelet, tracking, monkeypatch
):
    monkeypatch.setattr("gisagent.owners.kubelet.STALE_SECONDS", 0)
    kubelet.reply = pod("train", node.cards[0].uuid)
    run = tracking(node, kubelet_socket=kubelet.path, interval=0.1)
    eventually(run.round)
    kubelet.stop()
    eventually(lambda: not run.round()["ml/train"].running)
    assert not run.tracker.report("ml/train").job.complete


def test_a_pod_that_has_ended_is_still_found_by_its_public_id(node, kubelet, serve):
    kubelet.reply = pod("train", node.cards[0].uuid)
    daemon = serve("--kubelet-socket", kubelet.path, "--job-series-expiry", "1s", listen=":0")
    public = daemon.until_value("jobs", 1).labels("job_running")["job_id"]
    kubelet.reply = b""
    daemon.until(lambda scrape: not scrape.all("job_running"))
    assert daemon.json(f"/api/v1/jobs/{public}")["job"]["complete"]


@pytest.mark.case("D7")
def test_the_child_that_asks_the_kubelet_does_not_hinder_a_pause(node, watch):
    watch().until_value("source_up", 1, source="kubelet")
    assert node.json("pause")["paused"]


def test_a_pod_that_asked_for_no_gpu_is_still_found(node, watch):
    node.simulation.set_load(node.cards[0].uuid, PID, cgroup=POD)
    watch().until_value("job_running", 1, job_id=f"pod-{POD_UID}")


@pytest.mark.case("J10")
def test_a_reply_over_4_mib_is_read(node, kubelet, watch):
    others = b"".join(pod(f"p{n}", "x" * 5_000, resource="a.com/b") for n in range(1_000))
    kubelet.reply = others + pod("train", node.cards[0].uuid)
    assert len(kubelet.reply) > 4 * 2**20
    assert len(watch().until_value("jobs", 1).all("gpu_power_watts")) == 8


@pytest.mark.case("J10")
@pytest.mark.parametrize("trouble", ["down", "junk"])
def test_a_kubelet_that_fails_costs_no_reading_and_ends_no_pod(node, kubelet, watch, trouble):
    good = kubelet.reply = pod("train", node.cards[0].uuid)
    daemon = watch()
    daemon.until_value("jobs", 1)
    if trouble == "down":
        kubelet.stop()
    kubelet.reply = b"\xff" * 99
    scrape = daemon.until_value("source_up", 0, source="kubelet")
    assert (len(scrape.all("gpu_power_watts")), scrape.value("jobs")) == (8, 1)
    kubelet.reply = good
    if trouble == "down":
        kubelet.start()
    daemon.until_value("source_up", 1, source="kubelet")
    assert daemon.log.count("the kubelet does not answer") == 1


@pytest.mark.case("J10")
def test_rounds_go_on_while_the_kubelet_hangs(node, kubelet, tracking):
    kubelet.awake.clear()
    run = tracking(node, kubelet_socket=kubelet.path)
    assert kubelet.asked.wait(60)
    run.round()
    # The call is still open: it has neither been answered nor run into its deadline.
    assert run.tracker.view.sources["kubelet"].reason == "it has not answered yet"


def test_without_grpcio_the_log_says_how_to_install_it(node, kubelet, serve, tmp_path):
    (tmp_path / "grpc.py").write_text("raise ImportError")
    daemon = serve("--kubelet-socket", kubelet.path, env={"PYTHONPATH": str(tmp_path)})
    daemon.until(lambda _: re.search(r"pip install (--python \S+ )?grpcio`", daemon.log))


def test_every_form_of_device_id_names_its_gpu(simulate):
    simulated = simulate("mig")
    card, small = simulated.cards[0], simulated.cards[2]
    part = card.slices[1]
    forms = {
        small.uuid: [small.uuid, f"{small.uuid}::3", "2", "2::1", "nvidia0", "nvidia0/vgpu1"],
        part.uuid: [part.uuid, f"{part.uuid}::0", f"nvidia1/gi{part.gpu_instance_id}/vgpu1"],
        None: ["", "9", "nvidia9", "nvidia0/gi7", "GPU-0", "gpu-0"],
    }
    with Node(simulated.settings) as node:
        for uuid, names in forms.items():
            found = [kubelet_device(node.map(), name) for name in names]
            assert [gpu and gpu.uuid for gpu in found] == [uuid] * len(names)


def test_a_dra_claim_counts_where_its_cdi_name_holds_a_uuid():
    uuid = f"GPU-{POD_UID}"
    names = (field(1, field(1, name)) for name in (f"nvidia.com/gpu={uuid}", "a.com/claim=gpu-0"))
    assert parse_grants(pod("p", more=field(5, field(4, *names)))) == (
        Grant("ml", "p", "main", uuid),
    )


@given(st.binary(max_size=30), st.integers(0, 60))
def test_any_reply_is_read_or_refused(junk, place):
    whole = pod("train", "GPU-1", "GPU-2")
    with contextlib.suppress(ValueError):
        parse_grants(whole[:place] + junk + whole[place:])
    if 0 < place < len(whole):
        with pytest.raises(ValueError, match="cut short"):
            parse_grants(whole[:place])
