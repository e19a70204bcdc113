"""Settings, node files and the small parsers: forgiving where clear, a message where not."""

import contextlib
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gisagent.mapping.selector import NUMBERINGS, Selector
from gisagent.model.bus_id import BusId
from gisagent.settings import ROWS, load_settings
from gisagent.simulator import description
from gisagent.simulator.description import load_node
from gisagent.sources.nvidia_smi import survey_nvidia_smi
from gisagent.util.durations import parse_duration
from gisagent.util.errors import UsageError
from tests.support import DATA, gisagent

typed = st.text() | st.text("0123456789abcdefGPUMI-:.,; smh")
SAVED_AS = [
    lambda text: text.encode(),
    lambda text: text.encode("utf-8-sig"),
    lambda text: text.encode("utf-16"),
    lambda text: text.replace(" ", "\xa0").encode(),
    lambda text: text.replace("\n", "\r\n\r\n").encode(),
]


@pytest.mark.parametrize(
    ("text", "seconds"),
    [
        *[("90", 90), ("90s", 90), ("10m", 600), ("1.5h", 5400), ("1,5H", 5400), (" 10 Min ", 600)],
        *[("1h30m", 5400), ("250ms", 0.25), ("01:30:00", 5400), ("0", 0)],
    ],
)
def test_durations_read_as_people_type_them(text, seconds):
    assert parse_duration(text) == seconds


@pytest.mark.parametrize(
    "text", ["", "-1", "nan", "1,000", "1:30", "5x", "1e9", "9" * 99, "99999d"]
)
def test_an_unclear_duration_is_refused(text):
    with pytest.raises(UsageError):
        parse_duration(text)


@given(typed, st.sampled_from(sorted(NUMBERINGS)), st.sampled_from(sorted(ROWS)))
def test_any_typed_text_gives_a_value_or_a_message(text, kind, setting):
    bus_id = BusId.parse(text)
    assert bus_id is None or BusId.parse(bus_id) == bus_id
    with contextlib.suppress(UsageError):
        assert parse_duration(text) >= 0
    with contextlib.suppress(UsageError):
        assert Selector.parse({kind: [text]})
    with contextlib.suppress(UsageError):
        ROWS[setting].metadata["parse"](text)


@given(st.integers(0, 2**32 - 1), st.integers(0, 255), st.integers(0, 31))
def test_nvmls_and_cudas_spellings_are_one_bus_id(domain, bus, device):
    ours = BusId.parse(f"{domain:08X}:{bus:02X}:{device:02X}.0")
    assert ours == BusId.parse(f"{domain:04x}:{bus:02x}:{device:02x}.0")
    assert ours.numbers == (domain, bus, device, 0)


def test_a_flag_beats_a_variable_which_beats_the_file(tmp_path, monkeypatch):
    config = tmp_path / "gisagent.toml"
    config.write_text('interval = "3s"\njob_retention = "1d"\nmax_job_records = 7\n')
    monkeypatch.setenv("GISAGENT_INTERVAL", "2")
    monkeypatch.setenv("GISAGENT_JOB_RETENTION", "1h")
    settings = load_settings({"config": config, "interval": "500ms"})
    assert (settings.interval, settings.job_retention, settings.max_job_records) == (0.5, 3600, 7)


@pytest.mark.parametrize("save", SAVED_AS)
def test_a_config_reads_the_same_however_it_was_saved(tmp_path, save):
    (tmp_path / "c").write_bytes(save('Interval = 5\nlog-format = "JSON"\ndebug = true\n'))
    settings = load_settings({"config": tmp_path / "c"})
    assert (settings.interval, settings.log_format, settings.debug) == (5, "json", True)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("intervall = 1", "Did you mean 'interval'?"),
        ("interval = 0", "at least 0.01s"),
        ("[serve]\ninterval = 1", "plain key = value"),
        ("interval = 1\nINTERVAL = 2", "set twice"),
        ("interval: 1", "is not TOML"),
        ("format_version = 2", "Upgrade gisagent"),
        pytest.param("a = " + "[" * 30_000, "is not TOML", id="deep"),
        pytest.param("a." * 30_000 + "a = 1", "over 100 dots", id="dotted"),
        pytest.param("#" * 70_000, "over the limit", id="large"),
    ],
)
def test_a_bad_config_exits_2_with_the_cause(tmp_path, text, message):
    (tmp_path / "c.toml").write_text(text)
    done = gisagent("list", "--simulate", "--config", tmp_path / "c.toml")
    assert (done.returncode, done.stdout) == (2, "")
    assert message in done.stderr


@pytest.mark.parametrize("save", SAVED_AS)
def test_a_node_file_reads_the_same_however_it_was_saved(tmp_path, save):
    text = "Driver-Version: 535.10\ncards:\n  - Model: V100\n    bus_id: 01:00.0\n    minor: 010\n"
    (tmp_path / "n").write_bytes(save(text))
    spec = load_node(str(tmp_path / "n"), "host")
    card = spec.cards[0]
    assert (spec.driver_version, card.bus_id, card.minor) == ("535.10", "0000:01:00.0", 10)
    assert card.readings["power_limit_watts"] == 300


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "key: value"),
        ("cards: [{modle: h200}]", "Did you mean 'model'?"),
        ("cards: [{minor: 1}, {minor: 1}]", "same minor"),
        ("cards: [{}]\nfaults: [{kind: xid, gpu: 0}]", "needs code"),
        ("cards: [{}]\nfaults: [{kind: lost, gpu: 4}]", "gpu 4"),
        ("format_version: 2", "Upgrade gisagent"),
        ("cards: [{}]\ncards: [{}, {}]", "'cards' twice"),
        (
            "cards:\n- {}\n- minor: 1\n  'minor': 2",
            "'minor' twice in the block that starts on line 3",
        ),
        ('{\t"cards": [{"minor": 1, "minor": 2}]}', "'minor' twice"),
        ("cards: [{bus_id: 01:00.0, Bus-ID: 02:00.0}]", "'bus_id' twice"),
        ("a: &a [x]\nb: [*a, *a]", "alias"),
        pytest.param("cards: " + "[" * 200_000, "nest", id="deep"),
        pytest.param("cards: [" + "{}," * 65 + "]", "at most 64", id="many"),
        pytest.param(" " * 2**21, "over the limit", id="large"),
    ],
)
def test_a_bad_node_file_is_refused_with_the_cause(tmp_path, text, message):
    (tmp_path / "n.yaml").write_text(text)
    with pytest.raises(UsageError) as error:
        load_node(str(tmp_path / "n.yaml"), "host")
    assert message in str(error.value)


_KEYS = sorted({*description._NODE_KEYS, *description._CARD_KEYS, "kind", "gpu", "name", "code"})
_VALUES = st.recursive(
    st.none() | st.integers() | st.floats() | typed | st.sampled_from(["xid", "count", "h200"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(_KEYS), inner),
    max_leaves=8,
)


@given(text=typed, card=_VALUES, fault=_VALUES)
def test_any_file_gives_a_result_or_a_message(tmp_path, text, card, fault):
    path = tmp_path / "any"
    for content in (text, *(json.dumps({"cards": [c], "faults": [fault]}) for c in (card, {}))):
        path.write_text(content)
        with contextlib.suppress(UsageError):
            assert load_node(str(path), "host").driver_major >= 0
        with contextlib.suppress(UsageError):
            assert load_settings({"config": path}).interval > 0


def test_a_scripted_fault_starts_and_ends_on_time(simulate):
    faults = [
        {"kind": "lost", "gpu": 0, "after": "1h"},
        {"kind": "lost", "gpu": 1},
        {"kind": "lost", "gpu": 2, "until": 0},
    ]
    listing = simulate({"cards": [{}, {}, {}], "faults": faults}).json("list")
    assert [gpu["state"] for gpu in listing["gpus"]] == ["ok", "lost", "ok"]


@pytest.mark.case("I11")
@pytest.mark.parametrize(
    ("line", "index"),
    [
        ("Unable to determine the device handle for GPU 0000:3B:00.0: GPU is lost.  Reboot", None),
        ("Unable to determine the device handle for GPU0000:3B:00.0: Unknown Error", None),
        ("Unable to determine the device handle for GPU1: 0000:3B:00.0: Unknown Error", 1),
    ],
)
def test_nvidia_smis_error_lines_are_read_among_its_rows(line, index):
    class Machine:
        def run_nvidia_smi(self, arguments):
            return 15, f"{line}\n{(DATA / 'recordings/h200-nvidia-smi-query.csv').read_text()}"

    found = [(s.index, s.bus_id, s.state) for s in survey_nvidia_smi(Machine()).sightings]
    assert found == [(index, "0000:3b:00.0", "lost"), (0, "0000:00:06.0", "ok")]
