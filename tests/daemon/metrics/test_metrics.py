import os
import re
import subprocess
import sys
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from prometheus_client import parser
from prometheus_client.openmetrics import parser as openmetrics_parser

from gisagent.daemon.agent import Agent
from gisagent.daemon.metrics import node as node_collectors
from gisagent.daemon.metrics.exposition import Encoder, metric
from gisagent.daemon.metrics.peaks import Peaks
from gisagent.health.watched_node import WatchedNode
from gisagent.model.snapshot import Sample
from gisagent.sources.fields import FIELDS
from tests.daemon.metrics_page import METRICS, SECTIONS, metrics_page
from tests.daemon.running import Scrape
from tests.support import DATA, ROOT, check_golden, eventually

# What depends on the clock, the build, or the machine that runs the test.
VARYING = (
    r"(?m)^(\w*(?:_age_|_timestamp_|(?i:energy)|_privilege|_rounds_|_readings)\w*(?:\{.*\})?) \S+$"
)


def steady(text):
    text = re.sub(r"(build_info)\{.*\}", r"\1", re.sub(VARYING, r"\1 VARIES", text))
    return re.sub(r'.*kind="timeout".*\n', "", text)


def meaning(text, *, openmetrics=False):
    """Each series' type, help and value, whatever the order and the spelling of numbers."""
    text = text.replace(" VARIES\n", " 0\n")
    families = (openmetrics_parser if openmetrics else parser).text_string_to_metric_families(text)
    return {
        (sample.name, *sorted(sample.labels.items())): (f.type, f.documentation, sample.value)
        for f in families
        for sample in f.samples
    }


@pytest.mark.parametrize("name", ["workstation", "mig"])
def test_the_scrape_is_the_golden_one_in_both_formats(simulate, serve, name):
    node = simulate(name)
    daemon = serve("--dcgm-exporter-metrics")
    active = sum(1 + len(card.slices) for card in node.cards if card.gpm)
    scrape = daemon.until(lambda scrape: scrape.text.count("_sm_activity_ratio{") == active)
    path = DATA / f"scrape-{name}.prom"
    if os.environ.get("UPDATE_GOLDEN"):
        path.write_text(steady(scrape.text))
    golden = path.read_text()
    assert meaning(steady(scrape.text)) == meaning(golden), "if it is meant, use UPDATE_GOLDEN=1"
    # The parser adds _total to a counter's name, and would hide that the daemon had done so.
    assert scrape.names == set(re.findall(r"(?m)^\w+", golden))
    other = daemon.get("/metrics", headers={"Accept": "application/openmetrics-text"}).body.decode()
    # OpenMetrics has no type for dcgm-exporter's counters.
    golden = re.sub(r"(# TYPE DCGM_\w+) counter", r"\1 untyped", golden)
    assert meaning(steady(other), openmetrics=True) == meaning(golden)


def test_a_collector_that_raises_fails_alone_and_is_counted_and_logged_once(node, monkeypatch):
    logged = []
    with WatchedNode(node.settings) as opened:
        agent = Agent(opened, lambda *line: logged.append(line))
        eventually(lambda: agent.take_round() or not agent.state.not_ready)
        whole = Scrape(agent.scrape(names=True).decode())
        monkeypatch.setattr(node_collectors, "SLOWDOWN_BITS", None)
        scrapes = [Scrape(agent.scrape(names=True).decode()) for _ in range(2)]
        agent.jobs.close()
    health = {declared.name for declared in SECTIONS["Health"]}
    assert "gisagent_gpu_slowdown" in whole.names - scrapes[0].names <= health
    failures = [s.value("errors_total", source="daemon") for s in (whole, *scrapes)]
    assert failures == [0, 1, 2]
    (message,) = [message for level, message in logged if level == "error"]
    assert message.startswith('the metrics collector "Health" failed: AttributeError')


def test_a_reading_that_is_passed_to_the_node_is_served_with_its_peak(node):
    extra = replace(FIELDS["power_watts"], name="draw_watts", dcgm=None)
    with WatchedNode(node.settings, fields={**FIELDS, extra.name: extra}) as opened:
        agent = Agent(opened, lambda *_: None)
        eventually(lambda: agent.take_round() or len(agent.state.samples) == len(node.cards))
        scrape = Scrape(agent.scrape(names=True).decode())
        agent.jobs.close()
    for card in node.cards:
        true = pytest.approx(node.simulation.readings(card)["power_watts"], rel=1e-3)
        assert scrape.value("gpu_draw_watts", uuid=card.uuid) == true
        assert scrape.value("gpu_peak_draw_watts", uuid=card.uuid) == true


def test_no_command_loads_prometheus_client_until_it_serves():
    script = (
        "import sys, gisagent.api, gisagent.cli.main as cli; cli.build_app(cli.COMMANDS); "
        "sys.exit('prometheus_client' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def test_the_page_of_metrics_is_current():
    check_golden(ROOT / "docs" / "metrics.md", metrics_page())


def test_every_series_has_the_labels_that_the_docs_give_it(simulate, serve):
    node = simulate("mig")
    cgroup = "0::/system.slice/slurmstepd.scope/job_42/step_0/user/task_0"
    node.simulation.set_load(node.cards[0].slices[0].uuid, 5_000_001, 1, 2**30, cgroup=cgroup)
    daemon = serve("--process-metrics")
    node.simulation.inject("xid", node.cards[0].uuid, code=48)
    scrape = daemon.until(lambda s: s.all("job_gpu_info") and s.all("gpu_problem"))
    for sample in scrape.samples:
        assert set(sample.labels) == set(METRICS[sample.name].labels), sample


@pytest.mark.parametrize("dcgm", ["auto", "off"])
def test_every_reading_has_its_cards_value_whichever_source_answers(simulate, serve, dcgm):
    node = simulate("server")
    for number, card in enumerate(node.cards):
        node.simulation.set_load(card.uuid, 5_000_000 + number, 0.1 * number, number * 2**30)
    daemon = serve("--dcgm-host", dcgm)
    scrape = daemon.until(lambda s: len(s.all("gpu_sm_activity_ratio")) == len(node.cards))
    for card in node.cards:
        source = "dcgm" if dcgm == "auto" else "nvml"
        daemon.until(lambda s, u=card.uuid, by=source: s.value("gpu_readings", uuid=u, source=by))
        assert dcgm == "auto" or scrape.value("gpu_readings", uuid=card.uuid, source="dcgm") == 0
        for name, true in node.simulation.readings(card).items():
            if (field := FIELDS.get(name)) is None:
                continue  # An optional reading.
            family = dict([field.family[1:]]) if field.family else {}
            served = scrape.value(field.metric.removeprefix("gisagent_"), uuid=card.uuid, **family)
            if field.kind == "counter" or name.endswith("temperature_celsius"):
                assert 0 <= served <= true + 1e-3, name
            else:
                assert served == pytest.approx(
                    true, rel=1e-3, abs=2**20 * ("memory" in name and "bytes" in name)
                ), name


def test_each_index_stands_on_its_own_card(node, serve):
    scrape = serve().scrape()
    for position, card in enumerate(node.cards):
        assert scrape.labels("gpu_info", uuid=card.uuid) == {
            "uuid": card.uuid,
            "bus_id": card.bus_id,
            "name": card.name,
            "nvml_index": str(position),
            "nvidia_smi_index": str(position),
            "cuda_index": str(card.cuda_rank),
            "torch_index": str(card.cuda_rank),
            "dcgm_id": str(card.dcgm_id),
            "minor": str(card.minor),
            "slurm_index": "",
        }


def test_a_peak_between_two_scrapes_is_shown_to_every_scraper(node, serve):
    daemon, uuid = serve(), node.cards[1].uuid

    def power():
        return daemon.json("/api/v1/readings")["gpus"][1]["values"]["power_watts"]

    idle = power()
    node.simulation.inject("reading", uuid, name="power_watts", value=444)
    eventually(lambda: power() == 444)
    node.simulation.clear_fault()
    eventually(lambda: power() == idle)
    for scrape in (daemon.scrape(), daemon.scrape()):
        assert scrape.value("gpu_power_watts", uuid=uuid) == idle
        assert scrape.value("gpu_peak_power_watts", uuid=uuid) == 444


def test_a_peak_waits_for_a_slow_scraper_and_then_goes():
    peaks = Peaks(FIELDS)
    peaks.highest(1_000, scrape=True)
    for second in range(1_001, 1_301):
        extremes = {"power_watts": (50, 700)} if second == 1_010 else {}
        peaks.add({"a": Sample(second, {"power_watts": 100}, extremes=extremes)}, second)
    assert peaks.highest(1_300, scrape=False) == {("a", "power_watts"): 100}
    assert peaks.highest(1_300, scrape=True) == {("a", "power_watts"): 700}
    assert peaks.highest(1_301, scrape=True) == {("a", "power_watts"): 100}


@given(st.text(st.characters() | st.sampled_from('"\\\n}{,=#\r\udcff'), max_size=30))
def test_any_text_stays_one_label_in_both_formats(text):
    def encoded(openmetrics=False):
        up = metric("gisagent_gpu_up", "uuid", "Help.", [(text, 0), (text, 1)])
        return Encoder(pytest.fail).encode({"test": [up]}, openmetrics=openmetrics).decode()

    (plain,) = Scrape(encoded()).samples
    (family,) = openmetrics_parser.text_string_to_metric_families(encoded(openmetrics=True))
    assert plain.labels == family.samples[0].labels
    assert list(plain.labels) == ["uuid"]
    if text.replace("\n", "").isprintable():
        assert plain.labels["uuid"] == text


@pytest.mark.rig
def test_promtool_finds_nothing_wrong_with_any_metric():
    metrics = [replace(m, rows=((*"x" * len(m.labels), 1),)) for m in METRICS.values()]
    text = Encoder(pytest.fail).encode({"test": metrics}, openmetrics=False).decode()
    assert text.count("# TYPE ") == len(METRICS)
    done = subprocess.run(
        ["promtool", "check", "metrics"], input=text, text=True, capture_output=True
    )
    assert (done.returncode, done.stderr) == (0, "")
