import re
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st
from prometheus_client.openmetrics.parser import text_string_to_metric_families

from gisagent.daemon.metrics.catalog import METRICS
from gisagent.daemon.metrics.exposition import Exposition, labels
from gisagent.daemon.metrics.peaks import Peaks
from gisagent.model.snapshot import Sample
from gisagent.sources.fields import FIELDS
from tests.daemon.metrics_page import metrics_page
from tests.daemon.running import Scrape
from tests.support import DATA, ROOT, check_golden, eventually

# What depends on the clock, the build, or the machine that runs the test.
VARYING = (
    r"(?m)^(\w*(?:_age_|_timestamp_|(?i:energy)|_privilege|_rounds_|_readings)\w*(?:\{.*\})?) \S+$"
)


@pytest.mark.parametrize("name", ["workstation", "mig"])
def test_the_scrape_is_the_golden_one(simulate, serve, name):
    node = simulate(name)
    daemon = serve("--dcgm-exporter-metrics")
    active = sum(1 + len(card.slices) for card in node.cards if card.gpm)
    scrape = daemon.until(lambda scrape: scrape.text.count("_sm_activity_ratio{") == active)
    text = re.sub(r"(build_info)\{.*\}", r"\1", re.sub(VARYING, r"\1 VARIES", scrape.text))
    text = re.sub(r'.*kind="timeout".*\n', "", text)
    check_golden(DATA / f"scrape-{name}.prom", text)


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
        assert tuple(sample.labels) == METRICS[sample.name].labels, sample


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
            field = FIELDS[name]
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
    node.simulation.mend()
    eventually(lambda: power() == idle)
    for scrape in (daemon.scrape(), daemon.scrape()):
        assert scrape.value("gpu_power_watts", uuid=uuid) == idle
        assert scrape.value("gpu_peak_power_watts", uuid=uuid) == 444


def test_a_peak_waits_for_a_slow_scraper_and_then_goes():
    peaks = Peaks()
    peaks.highest(1_000, scrape=True)
    for second in range(1_001, 1_301):
        extremes = {"power_watts": (50, 700)} if second == 1_010 else {}
        peaks.add({"a": Sample(second, {"power_watts": 100}, extremes=extremes)}, second)
    assert peaks.highest(1_300, scrape=False) == {("a", "power_watts"): 100}
    assert peaks.highest(1_300, scrape=True) == {("a", "power_watts"): 700}
    assert peaks.highest(1_301, scrape=True) == {("a", "power_watts"): 100}


@given(st.text(st.characters() | st.sampled_from('"\\\n}{,=#\r\udcff'), max_size=30))
def test_any_text_stays_one_label_in_both_formats(text):
    scrape = Exposition()
    scrape.add("gisagent_gpu_up", labels(uuid=text), 1)
    (plain,) = Scrape(scrape.render(METRICS.values()).encode().decode()).samples
    (family,) = text_string_to_metric_families(scrape.render(METRICS.values(), openmetrics=True))
    assert plain.labels == family.samples[0].labels
    assert list(plain.labels) == ["uuid"]
    if text.replace("\n", "").isprintable():
        assert plain.labels["uuid"] == text


@pytest.mark.rig
def test_promtool_finds_nothing_wrong_with_any_metric():
    scrape = Exposition()
    for metric in METRICS.values():
        scrape.add(metric.name, labels(**dict.fromkeys(metric.labels, "x")), 1)
    text = scrape.render(METRICS.values())
    done = subprocess.run(
        ["promtool", "check", "metrics"], input=text, text=True, capture_output=True
    )
    assert (done.returncode, done.stderr) == (0, "")
