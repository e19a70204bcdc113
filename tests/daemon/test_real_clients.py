"""A real Prometheus and a real browser, against the simulated daemon."""

import json
import re
import shutil
import subprocess
import urllib.parse
import urllib.request

import pytest

from tests.daemon.http.test_names import HOSTILE, start_job
from tests.support import eventually

pytestmark = pytest.mark.rig


@pytest.fixture
def prometheus(tmp_path):
    started = []

    def start(daemon):
        job = {"job_name": "gpu", "static_configs": [{"targets": [f"127.0.0.1:{daemon.port}"]}]}
        config = {"global": {"scrape_interval": "1s"}, "scrape_configs": [job]}
        (tmp_path / "prometheus.yml").write_text(json.dumps(config))
        log = tmp_path / "prometheus.log"
        with log.open("w") as file:
            command = ["prometheus", "--config.file=prometheus.yml", "--storage.tsdb.path=data"]
            command.append("--web.listen-address=127.0.0.1:0")
            started.append(subprocess.Popen(command, cwd=tmp_path, stderr=file))
        eventually(lambda: "ready to receive" in log.read_text())
        listening = r'Listening on"? address=(127\.0\.0\.1:[1-9][0-9]*)'
        address = eventually(lambda: re.search(listening, log.read_text()))[1]
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

        def query(text):
            url = f"http://{address}/api/v1/query?{urllib.parse.urlencode({'query': text})}"
            with opener.open(url, timeout=60) as reply:
                return json.load(reply)["data"]["result"]

        return query

    yield start
    for process in started:
        process.kill()
        process.wait()


@pytest.mark.parametrize("flags", [(), ("--dcgm-exporter-metrics",)], ids=["openmetrics", "text"])
def test_prometheus_joins_a_torch_index_to_a_power_reading(node, serve, prometheus, flags):
    start_job(node, HOSTILE)
    query = prometheus(serve("--process-metrics", *flags))
    join = (
        "gisagent_gpu_power_watts * on (instance, uuid) group_left (torch_index) gisagent_gpu_info"
    )
    rows = eventually(lambda: query(join))
    assert {row["metric"]["torch_index"]: float(row["value"][1]) for row in rows} == {
        str(card.cuda_rank): pytest.approx(node.simulation.readings(card)["power_watts"], abs=0.01)
        for card in node.cards
    }
    assert eventually(lambda: query("gisagent_job_gpu_info"))[0]["metric"]["job_id"] == "42"
    assert len(query("DCGM_FI_DEV_TOTAL_ENERGY_CONSUMPTION")) == (2 if flags else 0)


def test_promtool_finds_nothing_wrong_with_a_scrape(simulate, serve):
    node = simulate("server")
    start_job(node, HOSTILE)
    text = serve("--process-metrics").until(lambda scrape: scrape.all("job_gpu_info")).text
    command = ["promtool", "check", "metrics"]
    done = subprocess.run(command, input=text, text=True, capture_output=True)
    assert (done.returncode, done.stderr) == (0, "")


def test_the_status_page_shows_the_map_jobs_and_health_and_keeps_itself_current(node, serve):
    from playwright.sync_api import expect, sync_playwright

    start_job(node, HOSTILE)
    daemon = serve()
    daemon.until_value("jobs", 1)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 400, "height": 800})
        complaints = []
        page.on("console", lambda message: complaints.append(message.text))
        page.goto(daemon.url)
        expect(page).to_have_title("node1 - gisagent")
        expect(page.locator("h1")).to_contain_text("simulated")
        numbers = page.locator("#map tbody tr").first.locator("td").all_inner_texts()[2:8]
        assert numbers == [*"002221"]
        expect(page.locator("#readings tbody tr").nth(1)).to_contain_text("80 %")
        expect(page.locator("#jobs")).to_contain_text('<img src=x onerror="')
        expect(page.locator("img")).to_have_count(0)
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")

        node.simulation.inject("lost", node.cards[2].uuid)
        expect(page.locator("#problems")).to_contain_text("the card is lost", timeout=60_000)
        page.get_by_role("link", name="42").click()
        assert json.loads(page.locator("pre").inner_text())["job"]["id"] == "42"
        assert [text for text in complaints if "favicon" not in text and "404" not in text] == []
        browser.close()
