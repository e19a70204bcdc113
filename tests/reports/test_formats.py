import csv
import io
import json
import subprocess

import pytest

from gisagent.cli.output import write_file
from gisagent.model.report_results import Reason, Verdict
from gisagent.records.store import write_record
from gisagent.reports.render import FORMATS, render
from gisagent.util.words import duration, percent, scaled, size
from tests.records.scripted import card, record
from tests.reports.results import BENCH, WRONG, judged, stress
from tests.support import DATA, GISAGENT, gisagent

HOSTILE = '=cmd|"\x1b[2J<script>alert(1)</script>\n../\udcff'


@pytest.fixture
def show(tmp_path):
    def show(records, *arguments):
        for each in records:
            write_record(tmp_path, each)
        done = gisagent("report", tmp_path, *arguments, env={"TZ": "UTC"})
        assert done.returncode == 0, done.stderr
        return done.stdout

    return show


def words(text):
    return " ".join(text.split())


def test_the_text_gives_the_job_each_gpu_and_the_total(show):
    text = show([record(cards=[card(0), card(1)], name="train", user="ada")])
    for line in (
        "Job 42 (train)",
        "Ran 20.0 s, exit code 0",
        "Total 12.0 kJ 600 W 90% 20.0 GiB 60 C",
        "Indices nvidia-smi 1, NVML 1, CUDA 1, torch 1, DCGM 5",
        "Energy 6.00 kJ from the card's counter",
        "Throttling power 50%",
        "python100 100 20.0 s 9.00 GiB 86% 19%",
    ):
        assert line in map(words, text.splitlines())
    assert max(map(len, text.splitlines())) <= 100


def test_the_json_has_the_promised_keys_and_null_for_the_unknown(show):
    document = json.loads(show([record()], "--json"))
    [job] = document["jobs"]
    assert (document["format_version"], job["format_version"], job["simulated"]) == (1, 1, False)
    assert {"id": "42", "exit_code": 0, "signal": None, "complete": True}.items() <= job[
        "job"
    ].items()
    assert {
        "host": "node1",
        "bus_id": "0000:10:00.0",
        "recorders": ["nvml"],
        "seconds": 20,
        "energy_joules": 6_000,
        "power_watts": {"avg": 300, "max": 300, "min": 300},
        "max_memory_used_bytes": 10 * 2**30,
        "sm_activity_ratio": None,
    }.items() <= job["gpus"][0].items()
    assert (job["total"]["energy_joules"], job["verdict"]) == (6_000, None)


def test_the_csv_has_a_row_for_each_gpu_and_an_empty_cell_for_the_unknown(show):
    records = [record(cards=[card(0), card(1)]), judged("node2", [{"bench": BENCH}], id="7")]
    rows = list(csv.DictReader(io.StringIO(show(records, "--format", " CSV "))))
    rows.sort(key=lambda row: row["job_id"])
    assert [(row["job_id"], row["index_dcgm"]) for row in rows] == [
        ("42", "4"),
        ("42", "5"),
        ("7", "4"),
    ]
    assert (float(rows[0]["energy_joules"]), rows[0]["sm_activity_ratio_avg"]) == (6_000, "")
    assert (rows[2]["verdict_result"], float(rows[2]["bench_flops_per_second_bf16"])) == (
        "pass",
        6.6e14,
    )


def test_dcgmis_table_has_the_real_ones_rows_and_columns(show):
    def skeleton(text):
        lines = [line for line in text.splitlines()[1:] if line and "Power Health" not in line]
        return [(line[:38] if line[1] == " " else line, len(line)) for line in lines]

    real = (DATA / "recordings" / "h200-dcgmi-stats-every1s.txt").read_text()
    ours = show([record()], "--format", "dcgmi")
    assert skeleton(ours) == skeleton(real.replace("GPU ID: 0", "GPU ID: 4"))
    for row in (
        "Successfully retrieved statistics for job: 42.",
        "| Start Time | Fri Jan 15 08:00:00 2027 |",
        "| Energy Consumed (Joules) | 6000 |",
        "| SM Clock (MHz) | Avg: 1980, Max: 1980, Min: 1980 |",
        "| PCIe Rx Bandwidth (megabytes) | Avg: 200, Max: 200, Min: 200 |",
        "| Due to - Power (%) | 50 |",
        "| - Reliability (%) | Not Supported |",
    ):
        assert row in words(ours)


@pytest.mark.parametrize("format", FORMATS)
def test_hostile_names_stay_text(show, tmp_path, format):
    shown = show([record(id=HOSTILE, name=HOSTILE, user=HOSTILE, host=HOSTILE)], "--format", format)
    assert [path.is_file() for path in tmp_path.iterdir()] == [True]
    assert "\x1b" not in shown
    assert "\n../" not in shown
    if format == "html":
        assert "<script" not in shown
    if format == "csv":
        assert not any(
            cell.startswith("=") for row in csv.reader(io.StringIO(shown)) for cell in row
        )
    if format == "json":
        assert json.loads(shown)["jobs"][0]["job"]["id"] == HOSTILE


def test_a_stress_report_gives_each_reason_with_its_step_and_power_against_the_limit(show):
    text = words(show([judged("node1", [stress(680), stress(670) | {"verdict": WRONG}])]))
    assert "Verdict FAIL (1 failed, 1 passed)" in text
    assert "! GPU 1: 3 products were wrong Replace the card." in text
    assert "GPU 0 pass bf16 680 TFLOP/s 175 W 25% 60 C" in text


def test_a_benchmark_gives_each_rate_with_its_spread_and_work_per_joule(show):
    text = words(show([judged("node1", [{"bench": BENCH}, {}], kind="bench")]))
    assert "bf16 660 TFLOP/s 0.4% 950 GFLOP" in text
    assert "To GPU 1 370 GB/s" in text
    assert "PCIe link under load: Gen4 x8 of Gen5 x16." in text


def test_many_nodes_cards_are_ranked_by_model_and_the_outliers_named(show):
    shared = Reason("shared", "another process used the card", "Run it again alone.")
    records = [
        *(
            judged(f"h{n}", [stress(rate)], id=str(n))
            for n, rate in enumerate([680, 500, 690, 640])
        ),
        *(judged(f"v{n}", [stress(100 + n)], model="V100") for n in range(3)),
        judged("held", [stress(340, target_utilization_ratio=0.5)]),
        judged("cut", [stress(200) | {"verdict": Verdict("inconclusive")}]),
        judged("beside", [stress(300) | {"verdict": Verdict("pass", (), (shared,))}]),
        judged("other-type", [stress(50, dtype="fp32")]),
    ]
    fast, old = json.loads(show(records, "--json"))["rankings"]
    assert [(c["host"], c["outlier"]) for c in fast["cards"]] == [
        ("h2", False),
        ("h0", False),
        ("h3", False),
        ("h1", True),
    ]
    assert (fast["median"], old["model"], old["median"]) == (6.6e14, "V100", 1.01e14)
    assert "h1 GPU 0 (GPU-h1-0) is 24% below the median in bf16 speed." in show([])
    assert "h3 GPU 0 (GPU-h3-0) is 3% below" in show([], "--outlier-percent", "2")


def test_a_stress_run_that_lacks_a_node_is_no_pass(show):
    [job] = json.loads(show([judged("n1", [stress(680)], nodes=("n[1-2]",))], "--json"))["jobs"]
    assert (job["verdict"]["result"], job["missing_nodes"]) == ("inconclusive", ["n2"])


def test_a_large_job_is_shown_by_node_and_stays_short(show):
    hosts = [f"node{number}" for number in range(70)]
    text = show(record([0, 1], host=h, cards=[card(0, h), card(1, h)]) for h in hosts)
    assert "node63 600 J 600 W" in words(text)
    assert "Total 42.0 kJ" in words(text)
    assert "The total also holds 6 more nodes." in text
    assert len(text.splitlines()) < 90


def test_a_reader_that_stops_early_causes_no_error(tmp_path):
    write_record(tmp_path, record(cards=[card(number) for number in range(64)]))
    command = [*GISAGENT, "report", tmp_path, "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert process.stderr.read() == b""


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        (scaled(999.6, "J"), "1.00 kJ"),
        (scaled(0, "J"), "0 J"),
        (size(1023.9 * 2**20), "1.00 GiB"),
        (percent(0.004), "<1%"),
        (percent(0.996), ">99%"),
        (duration(59.99), "1 min 00 s"),
        (duration(30 * 86_400), "30 d 0 h"),
    ],
)
def test_quantities_round_without_misleading(written, expected):
    assert written == expected


@pytest.mark.parametrize("name", ["a;=1+1", 'a; "@SUM(1)', "a\t-1;+2"])
def test_no_csv_cell_is_a_formula_where_a_spreadsheet_splits_at_another_separator(name):
    text = render([record(name=name)], "csv")
    for separator in ",;\t":
        cells = (cell for line in text.splitlines() for cell in line.split(separator))
        assert not any(cell.lstrip(' "').startswith(tuple("=+-@")) for cell in cells)


@pytest.mark.parametrize(
    ("name", "flags", "start"),
    [
        ("r.HTML", [], "<!doctype"),
        ("r.json", [], "{"),
        ("r.txt", ["--json"], "{"),
        ("r", [], "job"),
    ],
)
def test_a_report_goes_to_a_file_in_the_format_of_its_suffix(show, tmp_path, name, flags, start):
    assert show([record()], "-o", tmp_path / name, *flags) == ""
    assert (tmp_path / name).read_text().lower().startswith(start)


def test_a_report_goes_through_a_link_and_leaves_a_private_file_private(show, tmp_path):
    page, link = tmp_path / "page.html", tmp_path / "latest.html"
    page.touch(0o600)
    link.symlink_to(page)
    show([record()], "-o", link)
    assert link.is_symlink() and page.read_text().lower().startswith("<!doctype")
    write_file(page, "again")
    assert (page.read_text(), page.stat().st_mode & 0o777) == ("again", 0o600)


def test_a_report_never_replaces_a_record_or_a_folder(tmp_path):
    path = write_record(tmp_path, record())
    before = path.read_bytes()
    for target, cause in ((path, "is a job's record"), (tmp_path, "cannot write a file")):
        done = gisagent("report", tmp_path, "-o", target)
        assert done.returncode == 2 and cause in done.stderr
    assert path.read_bytes() == before


@pytest.mark.slow
def test_the_list_of_jobs_gives_a_stress_runs_verdict(node):
    node.run("run-stress", "--nvml", "0", "--engine", "builtin", "--duration", "1", "-o", "out")
    (row,) = node.run("job", "list", "-o", "out").stdout.splitlines()[1:]
    assert "pass" in row.split()
