"""The history on disk: its bounds, its lock, and what damage costs."""

import json
import subprocess
import sys
import time
from contextlib import closing
from dataclasses import replace
from functools import partial

import pytest

from gisagent.health.history import card, store
from gisagent.health.history.card import CardHistory
from gisagent.health.history.events import Event, Identity, without_processes, xid_event
from gisagent.health.history.store import HistoryStore, read_folder
from gisagent.settings import load_settings
from tests.support import eventually

UUID = "GPU-aaaaaaaa-0000-0000-0000-000000000000"
NOW = time.time()
WRITER = f"""
import itertools, sys, time
from gisagent.health.history.events import Event
from gisagent.health.history.store import HistoryStore
from gisagent.settings import load_settings
store = HistoryStore(load_settings(), sys.exit)
for _ in range(int(sys.argv[1])):
    store.change({UUID!r}, lambda h: h.add(Event(time.time(), "node1", "xid", "13", "XID 13")))
    store.read().result()
"""


@pytest.fixture
def path():
    return load_settings().state_folder / "history" / f"{UUID}.json"


def write(*events):
    """Returns the warnings."""
    warnings = []
    with closing(HistoryStore(load_settings(), warnings.append)) as opened:
        for event in events:
            opened.change(UUID, partial(CardHistory.add, event=event))
    return warnings


def xid(code, ago=0, count=1):
    return xid_event(NOW - ago, "node1", code, count)


def events(path):
    return json.loads(path.read_text())["events"]


def test_a_flood_is_one_entry_with_a_count_and_a_later_day_is_another(path):
    flood = [xid(code, ago=90_000 - second, count=5) for second in range(99) for code in (13, 43)]
    assert write(*flood, xid(13)) == []
    assert [(e["code"], e["count"]) for e in events(path)] == [("13", 495), ("43", 495), ("13", 1)]
    assert events(path)[0]["last_timestamp_seconds"] == NOW - 90_000 + 98


def test_it_is_bounded_in_size_and_age_and_lesser_events_push_out_no_failure(path):
    failure = replace(xid(79, ago=10_000), severity="failure")
    ancient = replace(xid(48, ago=card.MAX_AGE_SECONDS + 1), severity="failure")
    write(ancient, failure, *(xid(1_000 + n, ago=600 - n) for n in range(600)))
    assert [e["xid"] for e in events(path)] == [79, *range(1_101, 1_600)]


def test_keys_of_a_later_release_are_kept(path):
    write(xid(13))
    saved = json.loads(path.read_text())
    saved["more"] = saved["identity"]["more"] = saved["events"][0]["more"] = [1]
    path.write_text(json.dumps(saved))
    write(xid(13), xid(31))
    saved = json.loads(path.read_text())
    assert saved["more"] == saved["identity"]["more"] == saved["events"][0]["more"] == [1]
    assert [e["count"] for e in saved["events"]] == [2, 1]


@pytest.mark.parametrize(
    "text", ["", '{"format_version": 1, "uu', "[]", '{"format_version":1,"uuid":"x","events":[1]}']
)
def test_a_damaged_file_is_set_aside_with_one_warning(path, text):
    path.parent.mkdir(parents=True)
    path.write_text(text)
    (warning,) = write(xid(13), xid(31))
    (aside,) = path.parent.glob("*.damaged-*")
    assert str(aside) in warning
    assert aside.read_text() == text
    assert len(events(path)) == 2


def test_a_file_of_a_newer_format_is_left_alone(path):
    path.parent.mkdir(parents=True)
    path.write_text('{"format_version": 2}')
    (warning,) = write(xid(13))
    assert "newer format 2" in warning
    assert path.read_text() == '{"format_version": 2}'


def test_an_unwritable_history_costs_one_warning_and_catches_up(path, monkeypatch):
    monkeypatch.setattr(store, "RETRY_SECONDS", 0)
    path.parent.parent.mkdir(parents=True)
    path.parent.write_text("in the way")
    warnings = []
    with closing(HistoryStore(load_settings(), warnings.append)) as opened:
        for code in (13, 31, 43):
            opened.change(UUID, partial(CardHistory.add, event=xid(code)))
            assert opened.read().result(60)["warnings"]
        path.parent.unlink()
        opened.retry()
        assert opened.read().result(60)["warnings"] == []
    assert len(warnings) == 1
    assert [e["xid"] for e in events(path)] == [13, 31, 43]


def test_two_writers_lose_nothing(path):
    writers = [subprocess.Popen([sys.executable, "-c", WRITER, "40"]) for _ in range(2)]
    assert [writer.wait(120) for writer in writers] == [0, 0]
    assert [e["count"] for e in events(path)] == [80]


def test_a_killed_writer_leaves_a_whole_file_and_no_lock(path):
    with subprocess.Popen([sys.executable, "-c", WRITER, "1000000"]) as writer:
        try:
            eventually(lambda: path.exists() and events(path)[0]["count"] > 5)
        finally:
            writer.kill()
    (path.parent / f".{'0' * 16}.tmp").write_text("{")
    assert write(xid(79)) == []
    assert [e["code"] for e in events(path)] == ["13", "79"]
    assert {entry.name for entry in path.parent.iterdir()} == {".lock", path.name}


def test_a_real_cards_file_is_not_read_as_a_simulated_one(path):
    write(xid(13))
    assert read_folder(path.parent, True, pytest.fail) == []
    assert len(read_folder(path.parent, False, pytest.fail)) == 1


def test_what_changes_is_an_event_and_what_is_unknown_is_none():
    history = CardHistory(UUID)
    first = Identity(vbios="96.00", driver_version="570.1", host="a", bus_id="0000:01:00.0")
    for identity in (first, Identity(host="a"), first):
        history.see(NOW, identity)
    history.see(NOW, Identity(vbios="96.01", driver_version="580.2", host="b", bus_id="0000:02"))
    assert [e.code for e in history.events] == ["first_seen", "host", "slot", "driver", "vbios"]
    assert history.events[3].message == "driver changed from 570.1 to 580.2"


def test_a_result_that_arrives_twice_is_kept_once_and_another_run_is_not_folded(path):
    result = Event(NOW, "node1", "stress", "pass", "pass")
    write(result, replace(result, host="pod"), replace(result, timestamp_seconds=NOW + 1))
    assert [e["count"] for e in events(path)] == [1, 1]


@pytest.mark.parametrize(
    "name", ["secret", "my secret, job", "a,secret,b", "secret" * 9, "<secret>"]
)
@pytest.mark.parametrize("rest", ["", ", Ch 00000008, intr 10000000. MMU Fault"])
def test_a_process_is_taken_out_of_the_drivers_line(name, rest):
    line = without_processes(f"NVRM: Xid (PCI:0000:01:00): 31, pid=4242, name={name}{rest}")
    assert line == f"NVRM: Xid (PCI:0000:01:00): 31, [process removed]{rest}"
