import copy
import json
import os
import re
from dataclasses import fields

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gisagent.insight.explain import job_reports
from gisagent.model import explanation
from gisagent.model import report as model
from gisagent.model import report_results as results
from gisagent.records.files import MAX_RECORD_BYTES, read_records
from gisagent.records.store import write_record
from gisagent.reports.render import FORMATS, caveats, render
from tests.records.scripted import card, record
from tests.reports.results import judged, stress
from tests.support import DATA, ROOT, gisagent

FIXTURES = [DATA / "format1" / f"record-{kind}.json" for kind in ("job", "stress", "bench")]
ADDITIONS = [DATA / "format1-additions" / f"record-{kind}.json" for kind in ("diag", "phases")]


def leaves(value, path=()):
    if isinstance(value, dict | list) and value:
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from leaves(item, (*path, key))
    else:
        yield path, value


def assert_kept(stored, opened):
    stored, opened = dict(leaves(stored)), dict(leaves(opened))
    assert {place: opened.get(place, "lost") for place in stored} == stored


@pytest.mark.parametrize("path", [*FIXTURES, *ADDITIONS], ids=lambda path: path.stem)
def test_a_record_of_format_1_opens_whole(path):
    saved = json.loads(path.read_text())
    del saved["format"]
    [report] = read_records([path], pytest.fail, series=True)
    assert_kept(saved, report.to_json(series=True))
    [job] = json.loads(gisagent("report", path, "--json").stdout)["jobs"]
    assert job["total"]["energy_joules"] == saved["total"]["energy_joules"] > 0
    assert job["verdict"] == saved["verdict"]


def test_every_key_of_a_report_is_in_the_manual():
    pages = "".join((ROOT / f"docs/{name}.md").read_text() for name in ("reports", "slow-jobs"))
    manual = set(re.findall(r"\w+", " ".join(re.findall(r"`[^`\n]+`", pages))))
    kinds = [
        k
        for m in (model, results, explanation)
        for k in vars(m).values()
        if hasattr(k, "__dataclass_fields__")
    ]
    assert {row.name for kind in kinds for row in fields(kind)} - manual == set()


def test_a_truncated_foreign_or_newer_record_is_named_and_the_rest_merge(tmp_path):
    text = write_record(tmp_path, record()).read_text()
    write_record(tmp_path / "deeper", record(host="node2"))
    bad = {
        "cut.json": (text[:900], "cut short"),
        "empty.json": ("", "cut short"),
        "foreign.json": ('{"format_version": 1, "learning_rate": 0.1}', "not a gisagent record"),
        "nested.json": ("[" * 100_000, "not a gisagent record"),
        "newer.json": (text.replace('"format_version":1', '"format_version":2'), "Upgrade"),
        "wrong.json": (
            text.replace('"energy_joules":6000.0', '"energy_joules":NaN'),
            "energy_joules",
        ),
        "large.json": (" " * (MAX_RECORD_BYTES + 1), "over the limit"),
    }
    for name, (content, _) in bad.items():
        (tmp_path / f"gisagent-{name}").write_text(content)
    os.mkfifo(tmp_path / "pipe.json")
    (tmp_path / "deeper" / "loop").symlink_to(tmp_path)
    done = gisagent("report", tmp_path, "--json")
    assert json.loads(done.stdout)["jobs"][0]["total"]["energy_joules"] == 12_000
    assert len(done.stderr.splitlines()) == len(bad) + 1
    for name, (_, cause) in bad.items():
        assert re.search(f"{name} .*{cause}", done.stderr)


def test_other_programs_json_is_passed_over_unless_it_is_named(tmp_path):
    text = write_record(tmp_path, record()).read_text()
    for name, content in {"config": '{"lr": 0.1}', "empty": "", "big": " " * 2**24}.items():
        (tmp_path / f"{name}.json").write_text(content)
    assert gisagent("report", tmp_path).stderr == ""
    (tmp_path / "renamed.json").write_text(text[:900])
    warnings = gisagent("report", tmp_path, tmp_path / "config.json").stderr
    assert set(re.findall(r"(\w+)\.json is", warnings)) == {"config", "renamed"}


@pytest.mark.parametrize(
    ("host", "job_id", "kept", "result"),
    [
        ("node1", "42", 0, "inconclusive"),
        ("node2", "42", 900, "inconclusive"),
        ("node1", "42-node1", 0, "pass"),
        ("node1", "420", 900, "pass"),
    ],
)
def test_a_stress_run_with_a_record_cut_short_is_no_pass(tmp_path, host, job_id, kept, result):
    write_record(tmp_path, judged("node1", [stress(680)]))
    os.truncate(write_record(tmp_path, judged(host, [stress(680)], id=job_id)), kept)
    [job] = job_reports(read_records([tmp_path], lambda _: None))
    assert job.verdict.result == result
    assert len(job.notes) == len([*caveats(job, "csv")]) == (result != "pass")


def test_a_cut_copy_of_a_record_that_is_whole_elsewhere_changes_nothing(tmp_path):
    run = judged("node1", [stress(680)])
    write_record(tmp_path, run)
    os.truncate(write_record(tmp_path / "copy", run), 900)
    [job] = job_reports(read_records([tmp_path], lambda _: None))
    assert (job.verdict.result, job.notes) == ("pass", ())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["nowhere"], "no record could be read in nowhere"),
        ([".", "--job", "43"], "Jobs there: '42'"),
        ([".", "--format", "htlm"], "Did you mean 'html'?"),
        ([".", "--format", "csv", "--json"], "two formats"),
    ],
)
def test_with_nothing_to_show_it_says_why_and_exits_2(tmp_path, arguments, message):
    write_record(tmp_path, record())
    done = gisagent("report", *arguments, cwd=tmp_path)
    assert (done.returncode, done.stdout) == (2, "")
    assert message in done.stderr


def test_one_job_is_picked_from_the_working_folder(tmp_path):
    for job_id in ("42", "../7"):
        write_record(tmp_path, record(id=job_id))
    done = gisagent("report", "--job", " ../7", "--json", cwd=tmp_path)
    assert [job["job"]["id"] for job in json.loads(done.stdout)["jobs"]] == ["../7"]


def test_two_runs_never_overwrite_each_other_however_long_their_names(tmp_path):
    long = dict.fromkeys(("id", "name", "step", "host"), "é/" * 500)
    assert len({write_record(tmp_path, record(**long, task=3, restart=2)) for _ in range(2)}) == 2


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_record_that_an_editor_saved_reads_the_same(tmp_path, encoding):
    report = record(name="modèle")
    path = write_record(tmp_path, report)
    data = json.loads(path.read_text()) | {"a_later_key": [1]}
    path.write_text(json.dumps(data, indent=2, ensure_ascii=False), encoding, newline="\r\n")
    assert read_records([path], pytest.fail) == [report]


def test_a_record_of_64_gpus_with_full_plots_is_under_1_mb(tmp_path):
    report = record(range(241), cards=[card(number) for number in range(64)])
    assert write_record(tmp_path, report).stat().st_size < 1e6


SAVED = [json.loads(path.read_text()) for path in FIXTURES if path.exists()]
ODD = st.sampled_from(
    [None, True, 0, -1, 1, 1e-300, 1e29, -1e29, 1e308, 10**40, "", "\x1b<\udcff", [], {}, [[]]]
)


@settings(max_examples=300)
@given(st.data())
def test_a_damaged_record_is_skipped_or_shown_and_never_a_crash(tmp_path, data):
    sound = data.draw(st.sampled_from(SAVED))
    damaged = copy.deepcopy(sound) | {"run_ids": ["another"]}
    for _ in range(data.draw(st.integers(1, 3))):
        places = [place for place, _ in leaves(damaged) if "values" not in place or place[-1] == 0]
        place = data.draw(st.sampled_from(places))
        *parents, key = place[: len(place) - data.draw(st.sampled_from([0, 0, 0, 1]))] or place
        holder = damaged
        for parent in parents:
            holder = holder[parent]
        holder[key] = copy.deepcopy(data.draw(ODD))
    (tmp_path / "gisagent-damaged.json").write_text(json.dumps(damaged))
    (tmp_path / "sound.json").write_text(json.dumps(sound))
    warnings = []
    records = read_records([tmp_path], warnings.append, series=True)
    assert len(records) + len(warnings) == 2
    if all(each.simulated for each in records):
        for format in FORMATS:
            assert render(job_reports(records), format).encode()


@pytest.mark.parametrize("separators", [(",", ":"), None])
def test_a_time_next_to_zero_makes_no_infinite_figure(tmp_path, separators):
    stored = json.loads((DATA / "recordings/h200-jobs/mlp_bf16.json").read_text())
    stored["gpus"][0]["seconds"] = stored["host_usage"]["seconds"] = 5e-324
    (tmp_path / "gisagent-a.json").write_text(json.dumps(stored, separators=separators))
    done = gisagent("report", tmp_path)
    assert (done.returncode, " inf " in done.stdout) == (0, False), done.stderr
    assert "of CPU time" in done.stdout
