"""The HTML report in a real browser."""

import shutil

import pytest

from gisagent.records.store import write_record
from tests.records.scripted import card, record, steady
from tests.reports.results import WRONG, judged, stress
from tests.support import gisagent

pytestmark = pytest.mark.rig

POWER = 'figure[data-reading="power_watts"]'


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture
def visit(browser, tmp_path):
    """Opens the records' page; nothing may be fetched, run or complained of."""
    events = []

    def visit(records, width=1200):
        for each in records:
            write_record(tmp_path, each)
        path = tmp_path / "report.html"
        path.write_text(gisagent("report", tmp_path, "--format", "html").stdout)
        page = browser.new_page(viewport={"width": width, "height": 800})
        for event in ("console", "pageerror", "dialog"):
            page.on(event, lambda what: events.append(what))
        page.on("request", lambda r: r.url == path.as_uri() or events.append(r.url))
        page.goto(path.as_uri())
        return page

    yield visit
    assert events == []


def test_each_gpus_line_is_drawn_at_its_value_on_the_axis(visit):
    def readings(time):
        return lambda gpu: steady(time, 200 * (gpu.index.nvml + 1))

    page = visit([record(readings=readings, cards=[card(0), card(1)])])
    assert page.locator("h2 + .legend li").all_inner_texts() == ["GPU 0", "GPU 1"]
    assert page.locator("figure").count() == 5
    for line, watts in zip(page.locator(f"{POWER} .line").all(), ("200", "400"), strict=True):
        drawn = line.bounding_box()
        tick = page.locator(POWER).get_by_text(watts, exact=True).bounding_box()
        assert drawn["width"] > 350
        assert tick["y"] < drawn["y"] + drawn["height"] / 2 < tick["y"] + tick["height"]
    colours = page.eval_on_selector_all(
        f"{POWER} .line", "l => l.map(e => getComputedStyle(e).stroke)"
    )
    assert len(set(colours) - {"none"}) == 2


def test_a_gap_in_the_readings_is_a_gap_in_the_line(visit):
    page = visit([record([*range(11), *range(90, 101)])])
    assert page.locator(f"{POWER} .line").get_attribute("d").count("M") == 2


def test_a_gpus_details_open_on_a_click_and_fit_a_phone(visit):
    page = visit([record(cards=[card(number) for number in range(3)])], width=380)
    last = page.locator("details").last
    assert not last.get_by_text("DCGM 6").is_visible()
    last.locator("summary").click()
    assert last.get_by_text("DCGM 6").is_visible()
    assert page.evaluate("document.documentElement.scrollWidth") <= 380


def test_hostile_names_are_shown_as_they_are(visit):
    name = '</title><img src=x onerror=alert(1)>"é'
    page = visit([record(name=name, host=name, cards=[card(name=name)])])
    assert page.locator("h1").inner_text() == f"Job 42 ({name})"
    assert page.locator("img").count() == 0


def test_a_fleets_page_leads_with_its_outliers_and_shows_the_verdict(visit):
    records = [judged(f"node{n}", [stress(680), stress(500 if n == 3 else 681)]) for n in range(5)]
    page = visit([*records, judged("node9", [stress(680) | {"verdict": WRONG}])])
    assert "node3 GPU 1" in page.locator("section").first.inner_text()
    assert page.locator("header .badge").inner_text() == "FAIL (1 failed, 10 passed)"
    assert page.locator(f"{POWER} .band").count() == 1


def test_many_gpus_are_drawn_as_a_band_from_the_lowest_to_the_highest(visit):
    def readings(time):
        return lambda gpu: steady(time, 200 + 25 * gpu.index.nvml)

    page = visit([record(readings=readings, cards=[card(number) for number in range(9)])])
    band, mean = (page.locator(f"{POWER} {part}").bounding_box() for part in (".band", ".line"))
    heights = band["y"], mean["y"] + mean["height"] / 2, band["y"] + band["height"]
    for height, watts in zip(heights, ("400", "300", "200"), strict=True):
        tick = page.locator(POWER).get_by_text(watts, exact=True).bounding_box()
        assert tick["y"] < height < tick["y"] + tick["height"]
