"""XIDs and SXids, from the kernel's line or NVML's event to a card's health."""

import re
from collections import defaultdict

import pytest

from gisagent.health.xid_table import MEANINGS
from gisagent.health.xids import describe_xid, xid_problem, xid_problems
from gisagent.jobs.recording import Recording
from gisagent.model.gpu_map import GpuMap
from gisagent.model.job_info import JobInfo
from gisagent.model.xid import XidKind
from gisagent.node.node import Node
from gisagent.node.xids import MAX_KINDS, XidCounts
from gisagent.sources.machine import Machine
from gisagent.sources.xid_lines import parse_xid_line
from tests.records.scripted import card
from tests.support import ROOT, check_golden

XID = "NVRM: Xid (PCI:0000:10:00): "
SXID = "nvidia-nvswitch0: SXid (PCI:0000:c1:00.0): "
FATAL = "NETIR_LINK_EVT  Fatal   XC0 i0 Link 07 (0x0214e5c6 0x00000000)"
NONFATAL = FATAL.replace("Fatal", "Nonfatal")
RECOVERY = "154, GPU recovery action changed from 0x1 (GPU Reset Required) to "


def judged(*lines):
    kinds = [found[1] for line in lines if (found := parse_xid_line(line))]
    return [(problem.severity, problem.action) for problem in xid_problems(kinds)]


def test_each_code_up_to_the_newest_has_one_row():
    assert sorted(code for codes in MEANINGS.values() for code in codes) == list(range(1, 177))


def test_the_manual_lists_every_code():
    rows = ["| XID | Meaning | Cause | Action |", "|---|---|---|---|"]
    for remedy, meanings in MEANINGS.items():
        codes = defaultdict(list)
        for code, meaning in sorted(meanings.items()):
            codes[meaning].append(str(code))
        rows += [
            f"| {', '.join(own)} | {meaning} | {remedy.cause} | `{remedy.action}` |"
            for meaning, own in codes.items()
        ]
    page = ROOT / "docs/xids.md"
    table = "\n".join(rows)
    check_golden(page, re.sub(r"(?s)-->\n.*## L", f"-->\n\n{table}\n\n## L", page.read_text()))


@pytest.mark.parametrize(
    ("codes", "expected"),
    [
        ((48, 95, 119, 169, 171, 172, 175), ("failure", "reset")),
        ((79, 167, 173), ("failure", "reboot")),
        ((94,), ("warning", "restart_program")),
        ((149, 154, 999), ("warning", "inspect")),
        ((11, 13, 25, 31, 43, 63, 69, 80, 92, 137), None),
    ],
)
def test_a_code_has_the_catalogues_action(codes, expected):
    for code in codes:
        problem = xid_problem(code)
        assert (problem and (problem.severity, problem.action)) == expected
        assert problem is None or (problem.code, problem.xid) == ("xid", code)
    assert "reset" not in describe_xid(79).next_step


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        (f"{XID}149, {FATAL}", [("failure", "reset")]),
        (f"{XID}149, pid=7, name=python3, {FATAL}", [("failure", "reset")]),
        (f"{XID}149, {NONFATAL}", []),
        (f"{XID}74, pid='<unknown>', name=<unknown>, NVLink: non-fatal error", []),
        (f"{XID}119, Nonfatal", [("warning", "inspect")]),
        (f"{XID}{RECOVERY}0x4 (Drain and Reset)", [("failure", "reset")]),
        (f"{XID}{RECOVERY}0x2 (Node Reboot Required)", [("failure", "reboot")]),
        (f"{XID}{RECOVERY}0x3 (Drain P2P)", [("warning", "restart_program")]),
        (f"{XID}{RECOVERY}0x9 (New)", [("warning", "inspect")]),
        (f"{XID}{RECOVERY}0x0 (None)", []),
        (f"{XID}31, pid=7, name=app, a fatal page fault", []),
        (f"{XID}94, pid=7, name=a, Fatal, Contained: SM", [("warning", "restart_program")]),
        (f"{XID}79, pid=7, name=Nonfatal, GPU has fallen off the bus.", [("failure", "reboot")]),
        (f"{SXID}20034, Fatal, Link 30 LTSSM Fault Up", [("failure", "reset")]),
        (f"{SXID}12028, Non-fatal, Link 32 egress non-posted PRIV error (First)", []),
        (f"{SXID}20034, Severity 1 Engine instance 30 Sub-engine instance 00", []),
        ("NVRM: Xid (PCI:::): 79", []),
    ],
)
def test_the_whole_line_is_read(line, expected):
    assert judged(line) == expected


def test_the_latest_recovery_action_stands():
    needed, over = f"{XID}{RECOVERY}0x4 (Drain and Reset)", f"{XID}{RECOVERY}0x0 (None)"
    assert judged(needed, over) == []
    assert judged(needed, over, needed) == [("failure", "reset")]


class Logged(Machine):
    """A machine whose kernel log is a list."""

    def __init__(self):
        super().__init__()
        self.lines = []

    def follow_kernel_log(self):
        return lambda: [self.lines.pop(0) for _ in range(len(self.lines))]


@pytest.fixture
def counted():
    machine = Logged()
    counts = XidCounts(machine, pairing_seconds=3_600)
    counts.follow(GpuMap((card(),)))
    return machine.lines, counts


@pytest.mark.parametrize("order", [("nvml", "kernel"), ("kernel", "nvml")])
def test_the_two_copies_of_an_xid_are_one_and_the_line_decides(counted, order):
    (lines, counts), uuid = counted, card().uuid
    for origin in order:
        lines += [f"{XID}149, {NONFATAL}"] * (origin == "kernel")
        counts.add_from_nvml(uuid, [XidKind(149)] * (origin == "nvml"), 0, 1)
        counts.read_kernel_log()
    assert counts.counts[uuid] == {149: 1}
    assert counts.kinds[uuid] == {XidKind(149, fatal=False): 1}


def test_the_same_code_in_two_slices_is_two_xids(counted):
    (lines, counts), uuid = counted, card().uuid
    counts.add_from_nvml(uuid, [XidKind(31, 1)], 0, 1)
    lines.append("NVRM: Xid (PCI:0000:10:00 GPU-I:05 GPU-CI:02): 31, pid=1, name=app")
    counts.read_kernel_log()
    assert counts.kinds[uuid] == {XidKind(31, 1): 1, XidKind(31, 5, 2): 1}


def test_a_flood_of_kinds_is_bounded_and_a_card_that_left_the_map_is_still_heard(counted):
    lines, counts = counted
    counts.follow(GpuMap())
    lines += [f"{XID}{code}, x" for code in (*range(1_000, 2_000), 79)]
    counts.read_kernel_log()
    kinds = list(counts.kinds[card().uuid])
    assert (len(kinds), kinds[-1]) == (MAX_KINDS, XidKind(79))


def recorded(simulated, choose, *faults):
    """The GPUs' reports of a job during which these faults came."""
    with Node(simulated.settings) as node:
        gpus = choose(node.map())
        recording = Recording(JobInfo(id="1"), gpus, interval=30, identify=lambda pids: {})
        recording.add(node.snapshot(wait=30))
        for kind, uuid, details in faults:
            simulated.simulation.inject(kind, uuid, **details)
        recording.add(node.snapshot(wait=30))
        recording.add(node.snapshot(wait=30))
    reports = {gpu.uuid: gpu for gpu in recording.report(complete=True, exit_code=0).gpus}
    return [reports[gpu.uuid] for gpu in gpus]


def test_a_job_is_judged_by_the_line(node):
    first, second = (card.uuid for card in node.cards[:2])
    failed, sound, _ = recorded(
        node,
        list,
        ("xid", first, {"code": 149, "text": FATAL}),
        ("xid", second, {"code": 149, "text": NONFATAL}),
    )
    assert failed.xids == sound.xids == {149: 1}
    assert (failed.health.state, sound.health.problems) == ("failure", ())


def test_a_fatal_sxid_fails_a_job_and_is_no_xid(node):
    for gpu in recorded(node, list, ("kernel_line", None, {"text": f"{SXID}20034, Fatal, Link 3"})):
        assert ([problem.code for problem in gpu.health.problems], gpu.xids) == (["sxid"], {})


def two_slices(gpu_map):
    return list(gpu_map.gpus[0].mig)


CUT = {"cards": [{"slices": ["3g.71gb", "1g.18gb"]}]}


def test_an_xid_in_a_slice_is_charged_to_that_slice_and_the_cards_to_all(simulate):
    node = simulate(CUT)
    uuid = node.cards[0].uuid
    faults = ("xid", uuid, {"code": 94, "instance": 2}), ("xid", uuid, {"code": 63})
    spared, hit = recorded(node, two_slices, *faults)
    assert (spared.xids, spared.health.problems) == ({63: 1}, ())
    assert (hit.xids, hit.health.state) == ({63: 1, 94: 1}, "warning")


def test_a_slices_xids_are_unknown_where_they_cannot_be_heard(simulate):
    node = simulate({**CUT, "faults": [{"kind": "no_kernel_log"}]})
    assert [gpu.xid_errors for gpu in recorded(node, two_slices)] == [None, None]
    fault = "xid", node.cards[0].uuid, {"code": 94, "instance": 2}
    assert [gpu.xids for gpu in recorded(node, two_slices, fault)] == [None, {94: 1}]
