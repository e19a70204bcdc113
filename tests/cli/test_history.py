"""gisagent history"""

import json
import time
from contextlib import closing
from dataclasses import replace
from functools import partial

import pytest

from gisagent.health.history import lookup
from gisagent.health.history.card import CardHistory
from gisagent.health.history.events import Event, Identity, xid_event
from gisagent.health.history.store import HistoryStore
from gisagent.settings import load_settings
from tests.support import gisagent

GONE = "GPU-0123abcd-0000-0000-0000-000000000000"
DAY = 86_400


def remember(settings, uuid, days_ago, *codes, serial="1650"):
    when, identity = time.time() - days_ago * DAY, Identity(serial=serial, host=settings.host)
    with closing(HistoryStore(settings, pytest.fail)) as store:
        store.change(uuid, partial(CardHistory.see, time=when, identity=identity))
        for code in codes:
            event = xid_event(when, settings.host, code, 1)
            store.change(uuid, partial(CardHistory.add, event=event))


def test_it_shows_the_cards_that_are_here_and_those_that_were(node):
    remember(node.settings, GONE, 40, 79)
    remember(node.settings, GONE, 1, 48, 48)
    shown = node.json("history")
    assert {gpu["uuid"] for gpu in shown["gpus"]} == {GONE, *(card.uuid for card in node.cards)}
    (gone,) = node.json("history", "--uuid", "0123ab", "--since", "30d")["gpus"]
    assert gone["serial"] == "1650"
    assert [(e["host"], e["kind"], e["code"], e["count"]) for e in gone["events"]] == [
        ("node1", "xid", "48", 2)
    ]
    assert "(2 times, the last at " in node.run("history", "--uuid", GONE).stdout


def test_a_number_selects_the_card_that_has_it_now(node):
    card = node.cards[1]
    remember(node.settings, card.uuid, 1, 31)
    (shown,) = node.json("history", "--minor", card.minor)["gpus"]
    assert (shown["uuid"], shown["bus_id"]) == (card.uuid, card.bus_id)
    assert shown["events"][-1]["xid"] == 31


def test_a_card_is_followed_between_hosts_on_a_machine_without_a_driver(tmp_path):
    first, second = (
        replace(load_settings(), state_dir=tmp_path / host, node_name=host) for host in ("a", "b")
    )
    remember(second, GONE, 1, 48)
    remember(first, GONE, 9, 79)
    remember(replace(first, simulate=True), GONE, 5, 13)
    folders = (second.state_dir, first.state_folder, first.state_dir)
    flags = [f"--state-dir={folder}" for folder in folders]
    (card,) = json.loads(gisagent("history", "--json", "--uuid", GONE, *flags).stdout)["gpus"]
    assert card["host"] == "b"
    assert [(e["host"], e["code"]) for e in card["events"]] == [
        ("a", "first_seen"),
        ("a", "79"),
        ("b", "first_seen"),
        ("b", "48"),
    ]


def test_a_files_text_cannot_steer_the_terminal_and_a_damaged_one_hides_no_other(node):
    remember(node.settings, GONE, 1, serial="\x1b[2J")
    with closing(HistoryStore(node.settings, pytest.fail)) as store:
        store.change(GONE, partial(CardHistory.add, event=Event(1e25, "\a", "new", "", "a\nb")))
    (node.settings.state_folder / "history" / "GPU-1.json").write_text("{")
    done = node.run("history", "--uuid", GONE)
    assert done.returncode == 0
    assert "serial \\x1b[2J" in done.stdout
    assert done.stdout.split()[-5:] == ["unknown", "time", "\\x07", "new", "a\\nb"]
    assert done.stderr.count("GPU-1.json: it is not JSON") == 1


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (("--since", "lately"), "--since: 'lately' is not a duration"),
        (("--state-dir", "nowhere"), "cannot list nowhere"),
        (("--bundle", "nowhere/b.tar.gz"), "Name a file in a folder"),
        (("--bundle", "b.zip"), "Name a .tar.gz file"),
        (("--reports", "."), "Add --bundle"),
        (("--uuid", GONE), "here or in the history"),
    ],
)
def test_bad_input_is_refused(node, flags, words):
    done = node.run("history", *flags)
    assert (done.returncode, done.stdout) == (2, "")
    assert words in done.stderr


def test_the_units_folder_is_read_while_its_daemon_is_down(tmp_path, monkeypatch):
    monkeypatch.setattr(lookup, "UNIT_STATE_DIR", tmp_path / "unit")
    monkeypatch.setattr(lookup, "SYSTEM_STATE_DIR", tmp_path / "root")
    monkeypatch.setattr("gisagent.settings._default_state_dir", lambda: tmp_path / "own")
    settings = replace(load_settings(), state_dir=None)
    remember(replace(settings, state_dir=tmp_path / "unit"), GONE, 1, 79)
    assert [history.uuid for history in lookup.of_this_node(settings, pytest.fail)] == [GONE]
