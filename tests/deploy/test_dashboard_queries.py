"""Every query of every dashboard, on a real Prometheus that scrapes simulated daemons."""

import math

import pytest

from tests.deploy.fleet import GIB, POD
from tests.deploy.grafana import DASHBOARDS, layout, panels
from tests.deploy.prometheus import QueryError

pytestmark = pytest.mark.rig

CHOICES = {
    "fleet": [{}],
    "node": [{"node": "server"}, {"node": "workstation"}, {"node": "mig"}],
    "job": [{"job": "42"}, {"job": "41"}, {"job": POD}],
    "stress": [{}],
    "usage": [{}],
}
PANELS = [
    pytest.param(name, panel, id=f"{name}: {panel['title']}")
    for name, dashboard in DASHBOARDS.items()
    for panel in panels(dashboard)
]


def views(fleet, name):
    return [fleet.view(name, **chosen) for chosen in CHOICES[name]]


@pytest.mark.parametrize(("name", "panel"), PANELS)
def test_every_panel_shows_data_and_nothing_twice(fleet, name, panel):
    opened = views(fleet, name)
    for target in panel["targets"]:
        found = [one for view in opened for one in view.series(target)]
        assert found, target["expr"]
        assert all(math.isfinite(value) for one in found for value in one["values"].values())
    if panel["type"] == "table":
        shown = {title for view in opened for row in view.rows(panel) for title in row}
        # No simulated node has told us its Slurm numbering.
        assert set(layout(panel)["renameByName"].values()) - shown <= {"Slurm"}
    for view in opened:
        if panel["type"] == "stat":
            assert len(view.series(panel["targets"][0])) <= 1
        elif panel["type"] != "table":
            legends = [legend for legend, _ in view.lines(panel)]
            assert len(legends) == len(set(legends))


@pytest.mark.parametrize("name", DASHBOARDS)
def test_every_variable_offers_choices_and_every_annotation_marks_something(fleet, name):
    opened = views(fleet, name)
    assert all(options for view in opened for options in view.options.values())
    for mark in DASHBOARDS[name]["annotations"].get("list", ()):
        assert any(view.series(mark) for view in opened), mark["name"]


def test_the_renumbering_would_break_a_plain_join(fleet):
    plain = "gisagent_gpu_power_watts * on (uuid) group_left (dcgm_id) gisagent_gpu_info"
    with pytest.raises(QueryError, match="duplicate series"):
        fleet.prometheus.ask("query", query=plain, time=fleet.end)


def test_the_map_has_each_card_once_under_its_new_numbers(fleet):
    rows = fleet.view("node", node="workstation").table("Which GPU is which")
    columns = ("PCI", "nvidia-smi", "CUDA", "DCGM", "Minor")
    assert sorted(tuple(row[title] for title in columns) for row in rows) == [
        ("0000:01:00.0", "0", "2", "0", "1"),
        ("0000:41:00.0", "1", "0", "2", "2"),
        ("0000:af:00.0", "2", "1", "1", "0"),
    ]


def test_a_renumbered_card_keeps_one_unbroken_line(fleet):
    view = fleet.view("node", node="workstation", numbering="dcgm_id")
    lines = dict(view.lines(view.panel("Power draw")))
    assert sorted(lines) == ["GPU 0", "GPU 1", "GPU 2", "lowest limit"]
    for unjoined in view.series({"expr": 'gisagent_gpu_power_watts{instance="workstation"}'}):
        assert unjoined["values"] in lines.values()
    # The GTX 1080 Ti idles throughout. It was DCGM's 2, and is now its 0.
    assert all(watts == pytest.approx(12.6) for watts in lines["GPU 0"].values())


@pytest.mark.parametrize(
    ("numbering", "number"),
    [
        *{"nvidia-smi": "2", "NVML": "2", "CUDA": "1", "torch": "1", "DCGM": "1"}.items(),
        *{"Minor": "0", "PCI": "0000:af:00.0", "Slurm": "0000:af:00.0", "UUID": None}.items(),
    ],
)
def test_a_card_is_picked_by_any_of_its_numbers(fleet, numbering, number):
    uuid = fleet.hosts["workstation"].uuids[2]
    chosen = {"node": "workstation"}
    chosen["numbering"] = fleet.view("node").options["numbering"][numbering]
    cards = fleet.view("node", **chosen).options["card"]
    assert len(cards) == 3
    assert cards[f"{number or uuid} · NVIDIA GeForce RTX 3090"] == uuid
    view = fleet.view("node", **chosen, card=uuid)
    assert [name for name, _ in view.lines(view.panel("SM clock"))] == [f"GPU {number or uuid}"]


def test_a_lost_card_keeps_its_row(fleet):
    rows = fleet.view("node", node="mig").table("Which GPU is which")
    assert sorted(row["State"] for row in rows) == ["lost", "ok", "ok"]


def test_the_fleet_counts_each_card_once_and_names_its_troubles(fleet):
    view = fleet.view("fleet")
    counts = {"GPUs": 14, "Nodes down": 1, "Lost or hung": 1, "Failing": 3, "Held but idle": 1}
    assert {title: view.number(title) for title in counts} == counts
    stressed = [row["UUID"] for row in view.table("Problems") if row["Problem"] == "stress_failed"]
    assert stressed == [fleet.hosts["server"].uuids[7]]
    assert sum(row["GPUs"] for row in view.table("Models")) == 14
    states = view.panel("Nodes")["fieldConfig"]["overrides"][1]["properties"][0]["value"][0]
    health = {
        r["Node"]: states["options"][f"{r['Health']:.0f}"]["text"] for r in view.table("Nodes")
    }
    assert health == {
        "server": "failure",
        "workstation": "healthy",
        "mig": "failure",
        "gone": "down",
    }
    assert {row["XID"]: row["Cause"] for row in view.table("XID errors")} == {
        "31": "application",
        "48": "hardware",
        "92": "harmless",
        "94": "other",
        # Its node went down afterwards.
        "119": "hardware",
    }
    assert [row["Job"] for row in view.table("Idle allocations")] == ["43"]
    assert {row["Job"]: row["GPUs"] for row in view.table("Running jobs")} == {
        "42": 4,
        "43": 1,
        POD: 1,
    }


@pytest.mark.parametrize(("name", "column"), [("fleet", "PCI"), ("node", "GPU")])
def test_problems_show_their_times_and_actions_and_the_nodes_own_have_no_card(fleet, name, column):
    chosen = {"nodes" if name == "fleet" else "node": "mig"}
    rows = fleet.view(name, **chosen).table("Problems")
    assert sorted((row["Problem"], row["Action"], column in row) for row in rows) == [
        ("expect_driver", "inspect", False),
        ("lost", "reboot", True),
    ]
    (lost,) = (row for row in rows if row["Problem"] == "lost")
    assert fleet.start <= lost["Since"] / 1000 <= fleet.end


def test_the_hot_and_slow_card_heads_the_outliers(fleet):
    view, uuid = fleet.view("fleet"), fleet.hosts["server"].uuids[0]
    hottest = max(view.table("Hotter than their model"), key=lambda row: row["Above median"])
    slowest = min(view.table("Slower than their model"), key=lambda row: row["Of median"])
    assert hottest["UUID"] == slowest["UUID"] == uuid
    assert slowest["Of median"] == pytest.approx(1e9 / 1.755e9)
    assert [row["UUID"] for row in view.table("Slowed by heat or hardware")] == [uuid]


def test_the_choice_of_nodes_narrows_the_fleet(fleet):
    assert fleet.view("fleet", nodes="(workstation|mig)").number("GPUs") == 6


def test_a_job_adds_up_across_its_nodes(fleet):
    view = fleet.view("job", job="42")
    rows = view.table("Its GPUs")
    assert sorted((row["Node"], round(row["Busy"], 1)) for row in rows) == [
        *[("server", 1)] * 3,
        ("workstation", 0.5),
    ]
    energy = 'sum(gisagent_job_gpu_energy_joules_total{job_id="42"})'
    (joules,) = fleet.prometheus.ask("query", query=energy, time=fleet.end)["result"]
    assert view.number("Energy") * 3.6e6 == pytest.approx(float(joules["value"][1]))
    assert (view.number("GPUs"), view.number("Peak memory")) == (4, 8 * GIB)


def test_an_ended_job_and_a_pod_on_a_slice_have_their_totals(fleet):
    ended, pod = fleet.view("job", job="41"), fleet.view("job", job=POD)
    assert (ended.number("State"), pod.number("State")) == (0, 1)
    assert ended.number("Energy") > 0
    (row,) = pod.table("Its GPUs")
    assert row["GPU"].startswith("0000:17:00.0 MIG ")
    assert row["Model"] == "NVIDIA H200 3g.71gb"


def test_usage_names_who_wasted_gpu_hours_and_each_accounts_energy(fleet):
    view = fleet.view("usage")
    jobs = {row["Job"]: row for row in view.table("Jobs that wasted the most")}
    assert {"41", "42", "43", POD} <= jobs.keys()
    assert jobs["43"]["Wasted GPU hours"] == pytest.approx(jobs["43"]["GPU hours"])
    # Three of its cards work all the time, and the fourth for half of it.
    assert jobs["42"]["Wasted GPU hours"] / jobs["42"]["GPU hours"] == pytest.approx(
        1 / 8, abs=0.04
    )
    accounts = {row["Account"]: row["Energy"] for row in view.table("By account")}
    assert accounts.keys() == {"lab-train", "lab-notebook", "lab-test", "(none)"}
    assert accounts["lab-train"] == pytest.approx(jobs["42"]["Energy"])
    for label in ("user", "account", "partition", "namespace"):
        for title in ("GPU hours", "Wasted GPU hours", "Energy"):
            rows = view.table(f"By {label}")
            assert sum(row[title] for row in rows) == pytest.approx(view.number(title))


def test_verdicts_and_benchmarks_are_those_of_the_runs(fleet):
    view, cards = fleet.view("stress"), fleet.hosts["server"].uuids
    counts = {"Under test": 1, "Passed": 1, "Failed": 1, "Inconclusive": 0, "No verdict": 12}
    assert {title: view.number(title) for title in counts} == counts
    assert {row["UUID"] for row in view.table("Reasons")} == {cards[7]}
    assert [row["UUID"] for row in view.table("Under test now")] == [cards[4]]
    rows = view.table("Arithmetic")
    assert {row["UUID"] for row in rows} == set(cards[:4])
    assert all(row["Of median"] == pytest.approx(1, abs=0.1) for row in rows)


def test_the_rules_fire_on_what_real_daemons_serve(fleet):
    """Without their waits, which the promtool cases cover."""
    expected = {
        # The card that could not remap a row has an ECC error and XID 48 too, and pages once.
        *(("server", name) for name in ("RemapFailed", "XidApplication")),
        *(("server", name) for name in ("XidOther", "ThermalSlowdown")),
        *(("server", name) for name in ("PcieDegraded", "IdleAllocation", "StressFailed")),
        ("workstation", "MappingChanged"),
        *(("mig", name) for name in ("GpuLost", "MappingChanged", "NodeFailure")),
        *(("gone", name) for name in ("DaemonDown", "XidHardware")),
    }
    # Nothing ends the series of an alert that was firing when Prometheus stopped.
    since_restart = f"timestamp(ALERTS) > {fleet.restart}"
    firing = fleet.prometheus.ask("query", query=since_restart, time=fleet.end)["result"]
    names = [(one["metric"]["instance"], one["metric"]["alertname"]) for one in firing]
    assert sorted(names) == sorted((node, f"Gisagent{name}") for node, name in expected)
    for rule in fleet.prometheus.ask("rules")["groups"][0]["rules"]:
        assert rule["health"] == "ok", rule
        assert rule["type"] == "alerting" or fleet.prometheus.now(rule["name"]), rule["name"]
