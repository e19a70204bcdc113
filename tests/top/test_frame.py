"""The frame, from plain values."""

import re
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from rich.cells import cell_len

from gisagent.model.bus_id import BusId
from gisagent.model.gpu_map import Gpu, Indices
from gisagent.model.health import Health, Problem
from gisagent.top.frame import Viewport, live_frame, single_frame
from gisagent.top.history import MAX_BARS, History
from gisagent.top.keys import after_key, split_keys
from gisagent.top.look import Look
from gisagent.top.view import GpuView, NodeView, ProcessView

GIB = 2**30
PLAIN, COLOUR, ASCII = Look(), Look(colour=True), Look(unicode=False)
BUSY = {
    "utilization_ratio": 0.97,
    "memory_used_bytes": 71.3 * GIB,
    "memory_total_bytes": 179 * GIB,
    "power_watts": 1000,
    "power_limit_watts": 1000,
    "temperature_celsius": 71,
    "sm_activity_ratio": 0.88,
    "tensor_activity_ratio": 0.6,
}
PAST = {"utilization_ratio": (0, 0.5, None, 1), "power_watts": (0, 500, 1000)}
TRAINER = ProcessView(31337, "python train.py", "vision", "job 4242", 1, 70 * GIB)
LOST = Problem("lost", "failure", "the card is lost", "Reboot.")


def card(number=0, **more):
    bus_id = BusId.parse(f"0000:{number + 1:02x}:00.0")
    gpu = Gpu(f"GPU-{number}", bus_id, "NVIDIA B200", Indices(number, number, 7 - number))
    return replace(GpuView(gpu, BUSY, (TRAINER,), PAST, Health("healthy")), **more)


def view_of(*cards, **more):
    return NodeView("node1", False, 0, cards, ("NVML 580.178.04",), bar_seconds=3, **more)


def sliced(number):
    whole = card(number)
    values = {"graphics_activity_ratio": 0.5, "memory_used_bytes": GIB}
    slices = tuple(
        GpuView(
            Gpu(f"MIG-{number}-{n}", None, "B200 MIG 1g.23gb", parent_uuid=whole.gpu.uuid),
            values,
            (replace(TRAINER, pid=1_000 + 7 * number + n),),
        )
        for n in range(7)
    )
    return replace(whole, gpu=replace(whole.gpu, mig_enabled=True), processes=None, slices=slices)


LARGE = view_of(*map(sliced, range(8)))


def lines_of(view, width=80, look=PLAIN):
    return single_frame(view, width, look).split("\n")


def test_a_card_and_its_process_stand_whole_in_80_columns():
    assert lines_of(view_of(card()))[1:] == [
        "Readings from NVML 580.178.04; health without a daemon",
        "",
        "smi  cuda     GPU                 load    mem GiB   power W   temp     SM tensor",
        "  0  cuda:7   B200                 97%   71.3/179 1000/1000   71°C    88%    60%",
        "0000:01:00.0  ● healthy           ▁▄ ▇                  ▁▄▇",
        "     └ as cuda:1  vision  job 4242  70.0 GiB  31337 python train.py",
    ]


def test_what_is_unknown_is_never_shown_as_zero_or_as_healthy():
    nothing = GpuView(Gpu(None, None, None), processes=(ProcessView(77),))
    title, *_, numbers, state, process = lines_of(view_of(nothing))
    assert "1 unknown" in title
    assert numbers.split() == ["-", "-", "unknown", *"------"]
    assert state.split() == ["-", "●", "unknown"]
    assert process.split() == ["└", "as", "cuda:?", "-", "-", "77", "-"]


def test_a_list_of_processes_that_cannot_be_read_is_not_an_empty_one():
    assert "cannot be listed" in lines_of(view_of(card(processes=None)))[-1]
    assert "healthy" in lines_of(view_of(card(processes=())))[-1]


def test_without_nvidia_smi_the_numbers_are_called_nvmls():
    only_nvml = card(gpu=replace(card().gpu, index=Indices(nvml=3)))
    heading, numbers = lines_of(view_of(only_nvml))[3:5]
    assert (heading.split()[0], numbers.split()[0]) == ("NVML", "3")


def test_a_failure_shows_in_the_title_while_its_card_is_scrolled_away():
    lost = card(7, values={}, health=Health("failure", (LOST,)), reason="it fell off the bus")
    view = view_of(*map(card, range(7)), lost)
    first = live_frame(view, (80, 24), PLAIN, Viewport()).lines
    assert "1 failure  7 healthy" in first[0]
    assert not any("is lost" in line for line in first)
    assert [
        line.strip() for line in live_frame(view, (80, 24), PLAIN, Viewport(99)).lines[-4:-1]
    ] == [
        "failure: the card is lost.",
        "Reboot.",
        "No readings: it fell off the bus.",
    ]


def test_a_view_that_is_overdue_says_so_even_beside_a_long_host_name():
    view = replace(view_of(card()), host="gpu-" * 40)
    title = live_frame(view, (80, 24), PLAIN, Viewport(), stale=True).lines[0]
    assert re.fullmatch(r"gpu-.*…  1 healthy +no reading since \d\d:\d\d:\d\d", title)


def test_paging_through_56_slices_shows_each_process_and_keeps_the_headings():
    viewport, seen = Viewport(), set()
    for _ in range(8):
        frame = live_frame(LARGE, (80, 24), PLAIN, viewport)
        assert frame.lines[3].startswith("smi  cuda")
        seen.update(map(int, re.findall(r"(\d+) python", "\n".join(frame.lines))))
        viewport = after_key(Viewport(frame.offset), b"\x1b[6~", frame.page)
    assert seen == set(range(1_000, 1_056))
    assert frame.lines[-1].endswith("lines 110-128 of 128")


def test_the_key_c_puts_eight_cards_on_one_screen():
    lines = live_frame(LARGE, (80, 24), PLAIN, after_key(Viewport(50), b"c", 19)).lines
    assert sum("B200" in line for line in lines) == 8
    assert "scroll" not in lines[-1]


@pytest.mark.parametrize(
    ("typed", "offset"),
    [
        (b"jj\x1b[B\x1bOBk", 13),
        (b" \x1b[5~\x1b[6~", 29),
        (b"\x1b[Hj", 1),
        (b"bbj", 1),
        # F2, Ctrl-Right, Alt-x and a letter outside ASCII
        (b"\x1bOQ\x1b[1;5C\x1bx\xc3\xa9", 10),
    ],
)
def test_keys_scroll_and_other_keys_do_nothing(typed, offset):
    viewport = Viewport(10)
    for key in split_keys(typed):
        assert key != b"Q"
        viewport = after_key(viewport, key, 19)
    assert viewport == Viewport(offset)


HOSTILE = [
    "\x1b[2J\x1b]0;x\x07",
    "a\nb\r\x9b1m",
    "\u202egnp.exe",
    "訓練" * 60,
    "e\u0301" * 90,
    "\udcff",
]


@settings(max_examples=80)
@given(
    st.sampled_from(HOSTILE) | st.text(max_size=120),
    st.integers(1, 250),
    st.integers(1, 60),
    st.sampled_from([PLAIN, COLOUR, ASCII]),
)
def test_any_text_on_any_screen_stays_plain_text_within_its_line(text, width, height, look):
    odd = card(
        gpu=replace(card().gpu, name=text),
        processes=(ProcessView(1, text, text, text), TRAINER),
        health=Health("failure", (replace(LOST, message=text),)),
    )
    view = replace(view_of(odd, sliced(1), notes=(text,)), host=text, sources=(text,))
    lines = live_frame(view, (width, height), look, Viewport()).lines
    assert len(lines) == height
    for painted in lines:
        line = re.sub(r"\x1b\[[0-9;]*m", "", painted) if look.colour else painted
        assert line.isprintable() and cell_len(line) <= width
        assert look.unicode or line.isascii()


def test_a_hostile_name_is_spelt_out_and_wide_letters_keep_the_columns_straight():
    processes = (replace(TRAINER, command="\x1b[31mred", user="訓練"), TRAINER)
    first, second = lines_of(view_of(card(processes=processes)))[-2:]
    assert first.endswith(r"\x1b[31mred")
    assert cell_len(first.partition("job")[0]) == cell_len(second.partition("job")[0])


def test_a_long_pod_name_keeps_the_end_that_tells_it_from_its_fellows():
    pod = replace(TRAINER, owner="pod machine-learning/large-model-pretraining-worker-17")
    assert re.search(
        r"pod machine.*….*worker-17  70.0 GiB", lines_of(view_of(card(processes=(pod,))))[-1]
    )


def test_a_wide_screen_has_a_longer_history_and_a_narrow_one_fewer_columns():
    view = view_of(card(history={"utilization_ratio": (1,) * MAX_BARS}))
    assert [lines_of(view, width)[5].count("▇") for width in (80, 140)] == [8, 18]
    assert lines_of(view, 60)[3].split()[-2:] == ["power", "W"]


def test_without_unicode_our_own_signs_need_no_escapes():
    assert "\\" not in "".join(live_frame(LARGE, (80, 24), ASCII, Viewport()).lines)


@pytest.mark.parametrize(
    ("environ", "encoding", "look"),
    [
        ({"LANG": "en_US.UTF-8"}, "utf-8", COLOUR),
        ({}, "utf-8", COLOUR),
        ({"NO_COLOR": "1", "LC_ALL": "de_DE.utf8"}, "utf-8", PLAIN),
        ({"NO_COLOR": ""}, "utf-8", COLOUR),
        ({"LC_ALL": "C", "LANG": "en_US.UTF-8"}, "utf-8", Look(True, False)),
        ({"LANG": "C", "LC_CTYPE": "C.UTF-8"}, "utf-8", Look(True, False)),
        ({"LANG": "de_DE"}, "iso8859-1", Look(True, False)),
    ],
)
def test_the_look_follows_the_locale_and_no_color(environ, encoding, look):
    assert Look.of(environ, encoding, terminal=True) == look
    assert not Look.of(environ, encoding, terminal=False).colour


def test_a_bar_is_a_mean_and_time_without_readings_is_a_gap():
    history = History()
    for bar, values in ((0, {"x": 1}), (0, {"x": 0}), (1, {}), (3, {"x": 1, "y": 2})):
        bars = history.add(bar, values)
    assert bars == {"x": (0.5, None, None, 1), "y": (2,)}
    assert history.add(10**9, {"x": 3})["x"] == (*[None] * (MAX_BARS - 1), 3)


def test_a_card_without_readings_does_not_show_its_idle_past_as_full_power():
    silent = card(values={}, history={"power_watts": (30, 30), "utilization_ratio": (0, 0)})
    assert re.findall("[▁-▇]+", single_frame(view_of(silent), 80, PLAIN)) == ["▁▁"]
