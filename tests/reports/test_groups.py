"""`gisagent report` over many runs."""

import csv
import io
import json
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx

from gisagent.jobs.labels import parse_labels
from gisagent.model.snapshot import GpuProcess
from gisagent.records.merge import merge
from gisagent.records.store import write_record
from gisagent.reports.groups import GROUPINGS, group_table, parse_grouping
from gisagent.reports.render import render_groups, render_jobs
from gisagent.reports.rows import MAX_LABEL_COLUMNS
from gisagent.reports.spreadsheet import series_as_csv
from tests.records.scripted import EPOCH, GIB, SLURM, card, owning, record, steady, workstation_job
from tests.records.test_merge import rising
from tests.reports.test_formats import HOSTILE, words
from tests.support import DATA, gisagent

DAY = 86_400
# The scripted clock may be ahead of the real one, and --since refuses the future.
PAST = round(1_700_000_000 - EPOCH)


def task(number, rate, *, user="ada", busy=0.9, start=None, code=0):
    """A task of array 3, whose last task has the array's own ID."""
    job_id = "3" if number == 2 else str(10 + number)
    array = {"slurm_job_id": job_id, "array_job_id": "3", "array_task_id": str(number)}
    labels = SLURM | array | {"account": "lab", "partition": "gpu", "lr": rate}
    start = PAST + DAY * number if start is None else start
    return record(
        range(start, start + 361, 10),
        lambda time: steady(time - PAST) | {"utilization_ratio": busy},
        id=job_id,
        name="train",
        user=user,
        labels=labels,
        interval=10,
        end={"exit_code": code},
    )


@pytest.fixture
def report(tmp_path):
    other = record(range(PAST + 3 * DAY, PAST + 3 * DAY + 37), id="solo", user="bob", host="node2")
    for each in (
        task(0, "0.01"),
        task(1, "3e-4", busy=0, code=1),
        task(2, "0.01", user="bob"),
        other,
    ):
        write_record(tmp_path, each)

    def run(*arguments, code=0):
        done = gisagent("report", tmp_path, *arguments, env={"TZ": "UTC"})
        assert done.returncode == code, done.stderr
        return done

    return run


def table(records, by, sort=None):
    return group_table(merge(records), by, sort)


def keys(done):
    return [group["key"] for group in json.loads(done.stdout)["groups"]]


def rows(text):
    return list(csv.DictReader(io.StringIO(text)))


def test_the_text_is_one_table_with_a_total(report):
    lines = list(map(words, report("--by", "User").stdout.splitlines()))
    assert [line for line in lines if line.strip("-= ")] == [
        "4 jobs by user",
        "User Exit codes Bottleneck Jobs GPU-hours Idle GPU-hours Utilization Peak memory kWh",
        "ada 0, 1 unknown 2 0.20 0.10 45% 10.0 GiB 0.060",
        "bob 0 (2x) unknown 2 0.11 0.00 90% 10.0 GiB 0.033",
        "Total 0 (3x), 1 unknown 4 0.31 0.10 61% 10.0 GiB 0.093",
        "kWh is the GPUs' energy only. Peak memory is that of one GPU.",
    ]


def test_json_and_csv_give_the_same_groups_and_json_keeps_its_jobs(report):
    document = json.loads(report("--by", "account", "--json").stdout)
    assert document["jobs"] == json.loads(report("--json").stdout)["jobs"]
    assert (document["by"], document["total"]["jobs"]) == ("account", 4)
    lab, none = document["groups"]
    assert (lab["key"], lab["exit_codes"], none["key"]) == ("lab", {"0": 2, "1": 1}, None)
    figures = [(1_080, 324_000), (36, 10_800), (1_116, 334_800)]
    shown = rows(report("--by", "account", "--format", "csv").stdout)
    for groups in ([lab, none, document["total"]], shown):
        assert [(float(g["gpu_seconds"]), float(g["energy_joules"])) for g in groups] == figures
    assert [(row["key"], row["is_total"]) for row in shown[1:]] == [
        ("", "false"),
        ("total", "true"),
    ]


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (["--by", "run"], ["3_0/train", "3_1/train", "3_2/train", "solo"]),
        (["--by", " Label:LR "], ["3e-4", "0.01", None]),
        (["--by", "nodes"], ["node1", "node2"]),
        (["--by", "partition"], ["gpu", None]),
        (["--by", "label:lr", "--sort", "GPU-hours"], ["0.01", "3e-4", None]),
        (["--sort", "Idle GPU-hours"], ["3_1", "3_0", "3_2", "solo"]),
        (["--sort", "label:LR"], ["3_1", "3_0", "3_2", "solo"]),
        (["--sort", "Labels"], ["3_0", "3_2", "3_1", "solo"]),
        (["--sort", "exit"], ["3_1", "3_0", "3_2", "solo"]),
        (["--by", "job", "--since", "2023-11-16"], ["3_2", "solo"]),
        (["--by", "job", "--job", "3"], ["3_0", "3_1", "3_2"]),
        (["--by", "job", "--job", "3_2"], ["3_2"]),
        (["--by", "job", "--job", "11", "--job", "solo"], ["3_1", "solo"]),
        (["--by", "job", "--job", "3_0, solo"], ["3_0", "solo"]),
        (["--by", "job", "--job", "3_[1-2%4]"], ["3_1", "3_2"]),
        (["--by", "job", "--job", "3_[0,2],solo"], ["3_0", "3_2", "solo"]),
    ],
)
def test_rows_are_grouped_chosen_and_sorted_as_asked(report, flags, expected):
    assert keys(report(*flags, "--json")) == expected


def test_a_slurm_job_whose_runs_have_ids_of_their_own_is_found_by_its_number(tmp_path):
    for job_id, number in (("epoch-1", "101"), ("epoch-1", "102"), ("103", "103"), ("x", "103")):
        write_record(tmp_path, record(id=job_id, labels=SLURM | {"slurm_job_id": number}))
    done = gisagent("report", tmp_path, "--by", "run", "--job", "102,103", "--json")
    assert (sorted(keys(done)), done.stderr) == (["102/epoch-1", "103"], "")


def test_a_job_that_is_missing_among_several_is_named(report):
    done = report("--by", "job", "--job", "solo", "--job", "99", "--json")
    assert (keys(done), "no record of job '99'" in done.stderr) == (["solo"], True)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--by", "lr"], "label:KEY"),
        (["--by", "label:"], "label:KEY"),
        (["--by", "label:lrr"], "Did you mean 'lr'?"),
        (["--sort", "enrgy"], "there is no column 'enrgy'"),
        (["--by", "job", "--format", "dcgmi"], "Choose text, csv, json or html"),
        (["--series", "--json"], "--series prints CSV"),
        (["--series", "--by", "job"], "--series prints CSV"),
        (["--since", "1h"], "the last record ends at 2023-11-17 22:13:56 UTC"),
        (["--since", "01/02/2023"], "Write it as 7d"),
    ],
)
def test_bad_input_is_refused_with_a_next_step(report, flags, message):
    done = report(*flags, code=2)
    assert (done.stdout, message in done.stderr) == ("", True), done.stderr


def test_a_folder_of_several_jobs_shows_the_table_first(report):
    text, page = report().stdout, report("--format", "html").stdout
    assert text.startswith(report("--by", "job").stdout)
    assert "3_1 train lr=3e-4 1 unknown 0.10 0.10 0% 10.0 GiB 0.030" in words(text)
    assert "Job 3_1 (train)" in text
    assert "Slurm job 11, array task 3_1, account lab, partition gpu" in words(text)
    assert page.index("4 jobs by job") < page.index("<h1>Job 3_0")
    assert report("--job", "solo").stdout.startswith("Job solo")


def test_the_csv_of_gpus_has_the_labels_and_slurms_names(report):
    first, *_, last = rows(report("--format", "csv").stdout)
    names = ("job_account", "job_partition", "job_array_job_id", "job_array_task_id", "label_lr")
    assert [first[name] for name in names] == ["lab", "gpu", "3", "0", "0.01"]
    assert [last[name] for name in names] == [""] * 5
    assert json.loads(first["job_labels"]) == {"lr": "0.01"}


def test_a_label_past_the_limit_of_columns_is_still_in_the_csv():
    jobs = merge(record([0, 1], id=str(n), labels={f"k{n}": "v"}) for n in range(70))
    shown = rows(render_jobs(jobs, "csv", 10))
    assert sum(name.startswith("label_") for name in shown[0]) == MAX_LABEL_COLUMNS
    assert len({row["job_labels"] for row in shown}) == 70


def test_series_come_as_csv_with_an_empty_cell_for_a_gap(report):
    shown = rows(report("--series", "--job", "3_1").stdout)
    assert [float(row["elapsed_seconds"]) for row in shown] == list(range(0, 360, 10))
    assert {(r["job_id"], r["power_watts"], r["label_lr"]) for r in shown} == {
        ("11", "300.0", "3e-4")
    }
    blind = record(readings=lambda time: None if 5 < time < 15 else steady(time))
    assert [row["power_watts"] for row in rows(series_as_csv([blind]))][4:6] == ["300.0", ""]


@given(
    st.lists(
        st.tuples(
            st.integers(0, 60), st.integers(1, 30), st.integers(0, 1), st.sampled_from("abc")
        ),
        min_size=1,
        max_size=6,
    ),
    st.sampled_from(GROUPINGS),
)
def test_the_total_counts_no_cards_time_or_energy_twice(runs, by):
    records = [
        record(range(start, start + length + 1), rising, cards=[card(number)], id=job, user=job)
        for start, length, number, job in runs
    ]
    held = {(n, time) for start, length, n, _ in runs for time in range(start, start + length)}
    joules = sum(rising(t + 1)["energy_joules"] - rising(t)["energy_joules"] for _, t in held)
    total = table(records, by).total
    assert (total.gpu_seconds, total.energy_joules) == (len(held), approx(joules))
    assert (total.runs, total.estimated, total.unseen_seconds) == (len(runs), (), {})


def test_the_shares_of_two_users_of_one_card_sum_to_its_energy():
    both = [GpuProcess(1, True, GIB, 0.2), GpuProcess(2, True, GIB, 0.6)]
    records = [
        record(id=user, user=user, processes=both, identify=owning(pid, others=[1, 2]))
        for pid, user in ((1, "ada"), (2, "bob"))
    ]
    shown = table(records, "user", "key")
    assert [group.energy_joules for group in (*shown.groups, shown.total)] == [1_500, 4_500, 6_000]
    assert shown.total.gpu_seconds == 20
    assert "the total counts that time once" in words(render_groups([], shown, "text", 10))


def test_slices_of_one_card_count_their_own_time_and_its_energy_once():
    def on_slice(name):
        pid = ord(name)
        job = record(id=name, processes=[GpuProcess(pid, True, GIB, 0.9)], identify=owning(pid))
        gpu = replace(job.gpus[0], uuid=f"MIG-{name}", parent_uuid=card().uuid)
        return replace(job, gpus=(replace(gpu, energy_share_joules=3_000),))

    total = table(map(on_slice, "ab"), "job").total
    assert (total.gpu_count, total.gpu_seconds, total.energy_joules) == (2, 40, 6_000)


def test_a_workstation_job_is_billed_for_its_own_card_only():
    total = table([workstation_job()], "job").total
    assert (total.gpu_seconds, total.idle_gpu_seconds, total.energy_joules) == (20, 0, 6_000)


def test_an_unknown_figure_is_not_zero_and_the_total_says_that_it_lacks_it():
    blind = dict.fromkeys(("energy_joules", "power_watts", "utilization_ratio"))
    dark = record(range(30, 51), lambda time: steady(time) | blind, id="dark")
    shown = table([dark, record()], "job", "energy_joules")
    last = shown.groups[-1]
    assert (last.key, last.energy_joules, last.idle_gpu_seconds) == ("dark", None, None)
    assert shown.total.unseen_seconds == {"energy_joules": 20, "idle_gpu_seconds": 20}
    assert "at least 0.0017" in render_groups([], shown, "text", 10)


def test_by_run_parts_two_slurm_jobs_and_numbers_runs_of_one_name():
    records = [
        record(range(20 * n, 20 * n + 9), id="epoch-1", labels=SLURM | {"slurm_job_id": number})
        for n, number in enumerate(("101", "102", "102"))
    ]
    expected = ["101/epoch-1", "102/epoch-1", "102/epoch-1 #2"]
    assert [group.key for group in table(records, "run").groups] == expected


def test_a_job_on_two_hosts_is_in_the_row_of_each_and_in_the_total_once():
    shown = table([record(host="a"), record(host="b")], "host")
    assert [(g.jobs, g.gpu_seconds) for g in (*shown.groups, shown.total)] == [
        (1, 20),
        (1, 20),
        (1, 40),
    ]


def test_a_table_warns_of_the_records_that_it_lacks(tmp_path):
    write_record(tmp_path, record(nodes=("node[1-2]",)))
    assert "job '42' has no record from node2" in gisagent("report", tmp_path, "--by", "job").stderr


@pytest.mark.parametrize("by", ["run", "job", "name", "user", f"label:{HOSTILE}"])
@pytest.mark.parametrize("format", ["text", "csv", "html"])
def test_hostile_labels_stay_text(by, format):
    names = dict.fromkeys(("name", "user", "command", "part_of"), HOSTILE)
    jobs = merge(
        record(range(n, n + 2), id=HOSTILE + str(n // 4), labels={HOSTILE: HOSTILE}, **names)
        for n in (0, 2, 4)
    )
    shown = render_groups(jobs, group_table(jobs, by), format, 10) + render_jobs(jobs, format, 10)
    shown += series_as_csv(jobs[0].runs) if format == "csv" else ""
    assert shown.encode()
    assert not any(text in shown for text in ("\x1b", "\n../", *["<script"] * (format == "html")))
    if format == "csv":
        assert not any(c.startswith("=") for row in csv.reader(io.StringIO(shown)) for c in row)


def test_records_of_format_1_make_a_table():
    paths = sorted((DATA / "format1").glob("record-*.json"))
    groups = json.loads(gisagent("report", *paths, "--by", "run", "--json").stdout)["groups"]
    saved = [json.loads(path.read_text())["total"]["gpu_seconds"] for path in paths]
    assert sorted(group["gpu_seconds"] for group in groups) == sorted(saved)


def test_a_label_that_is_not_utf8_is_found_as_it_was_typed():
    jobs = merge([record(range(2), labels=parse_labels(["gr\udcf6sse=7"]))])
    table = group_table(jobs, parse_grouping("label:gr\udcf6sse"))
    assert json.loads(render_groups(jobs, table, "json", 10))["groups"][0]["key"] == "7"
