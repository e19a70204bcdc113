"""Every node at once. No graph here has a line for each node or card."""

from grafana_foundation_sdk.models.dashboard import Dashboard

from deploy.grafana.generator import style
from deploy.grafana.generator.job import busy_share, jobs_table, with_owner
from deploy.grafana.generator.page import choice, nodes, page
from deploy.grafana.generator.panels import Panel, graph, stat
from deploy.grafana.generator.promql import (
    CARD,
    NODES,
    against_model,
    busy,
    coded,
    devices,
    holding,
    join,
    last_xids,
    newest,
    outer_join,
    problems,
    with_card,
)
from deploy.grafana.generator.style import Style
from deploy.grafana.generator.tables import (
    BUS_ID,
    JOB,
    MODEL,
    NODE,
    PROBLEM,
    UUID,
    Label,
    Value,
    table,
)

POWER, BUSY = NODES("gpu_power_watts"), busy(NODES)
# A daemon is known by what it once served, so that its scrape job can have any name.
UP = (
    f"max by (instance) (up{{{NODES.matchers}}} and on (job, instance) "
    f"last_over_time({NODES('build_info')}[$__range]))"
)
HELD = holding(NODES)
# The busy share of each GPU that a job has held for the whole of the chosen time.
HELD_FOR_LONG = (
    f"({busy_share(NODES, '$idle')} and {HELD} "
    f"and {NODES('job_gpu_held_seconds_total')} offset $idle)"
)
IDLE_BELOW = 0.05


def build() -> Dashboard:
    windows = {window: window for window in ("15m", "5m", "1h", "6h")}
    idle = choice("idle", "Idle for", "How long a held GPU must be unused to count.", windows)
    return page(
        "fleet",
        "Health, use and power of every GPU node; idle allocations and outliers.",
        [nodes(), idle],
        {
            "": _headline(),
            "Health": _health(),
            "Use and power": _use(),
            "Nodes": _inventory(),
            "Outliers": _outliers(),
            "Running jobs": [jobs_table()],
        },
        since="3h",
        folded=["Running jobs"],
    )


def _in_health(state: str) -> str:
    return "sum({})".format(NODES("gpu_health", f'state="{state}"'))


def _headline() -> list[Panel]:
    gone = NODES("gpus", 'state=~"lost|unresponsive"')
    idle = f"sum(max by ({CARD}) ({HELD_FOR_LONG}) < bool {IDLE_BELOW})"
    return [
        stat("GPUs", "Cards on the nodes that answer.", f"sum({NODES('gpus')})", style.COUNT),
        stat("Nodes down", "Daemons that answered in this time range, and do not now.",
             f"sum(1 - {UP})", style.FAILURES),
        stat("Lost or hung", "Cards that fell off the bus, or whose driver calls do not return.",
             f"sum({gone})", style.FAILURES),
        stat("Failing", "Cards that should take no work. Problems, below, says why.",
             _in_health("failure"), style.FAILURES),
        stat("Warnings", "Cards that work, but need a look.", _in_health("warning"),
             style.WARNINGS),
        stat("Mean utilization", "Mean share of time in which a kernel ran.", f"avg({BUSY})",
             style.SHARE),
        stat("Power", "All the cards' draw.", f"sum({POWER})", style.WATTS),
        stat("Held but idle", "GPUs that a job holds and has used for under 5% of the time.",
             idle, style.WARNINGS, empty="none held"),
    ]  # fmt: skip


def _health() -> list[Panel]:
    unwell = NODES("gpu_health", 'state!="healthy"')
    xids = outer_join(last_xids(NODES), newest(NODES("gpu_info"), "bus_id"), "bus_id")
    began = outer_join(problems(NODES), newest(NODES("gpu_info"), "bus_id, name"), "bus_id, name")
    firing = f'ALERTS{{{NODES.matchers}, alertname=~"Gisagent.*", alertstate="firing"}}'
    return [
        table("Problems", "Why each card is not healthy. A problem with no card is its node's.",
              [Label("Severity", "severity", style.SEVERITIES, width=100), NODE, BUS_ID,
               *PROBLEM, Value("Since", began, style.AGO), MODEL, UUID],
              size=(14, 8), sort="Severity", empty="No problems"),
        graph("Cards that are not healthy", "Unknown: the card gives no readings, or is paused.",
              {"{{state}}": f"sum by (state) ({unwell})"}, style.COUNT,
              width=10, stacked=True, colors=style.HEALTH),
        table("XID errors", "The driver's error codes in this time range, and whom they blame.",
              [Value("Last seen", xids, style.AGO), NODE, BUS_ID,
               Label("XID", "xid", width=70), Label("Cause", "cause", style.CAUSES, width=110),
               Label("Meaning", "meaning"), UUID],
              size=(14, 8), sort="-Last seen", empty="No XIDs"),
        table("Alerts", "gisagent's alerts that fire now, if Prometheus has loaded the rules.",
              [Label("Severity", "severity", style.SEVERITIES, width=100),
               Label("Alert", "alertname"), NODE,
               Value("Count", f"count by (severity, alertname, instance) ({firing})", style.COUNT)],
              size=(10, 8), sort="Severity", empty="None firing"),
    ]  # fmt: skip


def _use() -> list[Panel]:
    idle = f"max by ({CARD}, job_id) ({HELD_FOR_LONG}) < {IDLE_BELOW}"
    idle = with_owner(join(idle, devices(NODES), "place, name"))
    held_for = f"max by ({CARD}, job_id) ({HELD} and {HELD_FOR_LONG} < {IDLE_BELOW})"
    return [
        graph("Utilization", "SM activity well under utilization means kernels that are too small.",
              {"utilization": f"avg({BUSY})",
               "SM activity": f"avg({NODES('gpu_sm_activity_ratio')})",
               "memory in use": f"sum({NODES('gpu_memory_used_bytes')})"
                                f" / sum({NODES('gpu_memory_total_bytes')})"},
              style.SHARE, width=8),
        graph("GPUs in use", "Held: cards and slices that jobs have. Busy: cards at 5% or more.",
              {"installed": f"sum({NODES('gpus')})", "held": f"count(group by ({CARD}) ({HELD}))",
               "busy": f"sum({BUSY} >= bool {IDLE_BELOW})"},
              style.COUNT, width=8, dashed="installed"),
        graph("Power draw", "All the cards' draw, and the sum of their limits.",
              {"draw": f"sum({POWER})", "limit": f"sum({NODES('gpu_power_limit_watts')})"},
              style.WATTS, width=8, dashed="limit"),
        table("Idle allocations", "GPUs that a job used for under 5% of the time chosen above.",
              [JOB, Label("User", "user"), Label("Name", "job_name"), NODE, Label("GPU", "place"),
               MODEL, Value("Busy", idle, Style("percentunit", 1)),
               Value("Held for", held_for, style.DURATION), UUID],
              sort="-Held for"),
    ]  # fmt: skip


def _inventory() -> list[Panel]:
    def per_node(title: str, how: str, expr: str, look: Style) -> Value:
        return Value(title, f"{how} by (instance) ({expr})", look)

    def per_model(title: str, how: str, expr: str, look: Style) -> Value:
        return Value(title, f"{how} by (name) ({with_card(expr, 'name')})", look)

    health = coded(NODES, "gpu_health", "state", list(style.HEALTH))
    for severity in ("warning", "failure"):
        own = NODES("gpu_problem", 'uuid=""', f'severity="{severity}"')
        health += f" or {own} * {list(style.HEALTH).index(severity) + 1}"
    down = f"({UP} == 0) + {len(style.HEALTH) + 1}"
    cards = newest(NODES("gpu_info"), "name")
    driver = newest(NODES("node_info"), "host, driver_version", "instance")
    return [
        table("Nodes", "Each node, the worst first. Click one to open it.",
              [NODE, Label("Host", "host"),
               per_node("Health", "max", f"{health} or {down}",
                        style.codes({**style.HEALTH, "down": "dark-red"})),
               per_node("GPUs", "sum", NODES("gpus"), style.COUNT),
               per_node("Jobs", "max", NODES("jobs"), style.COUNT),
               per_node("Utilization", "avg", BUSY, style.SHARE),
               per_node("Power", "sum", POWER, style.WATTS),
               per_node("Hottest", "max", NODES("gpu_temperature_celsius"), style.CELSIUS),
               Label("Driver", "driver_version")],
              rows=f"{driver} or on (instance) {UP}", size=(15, 10), sort="-Health"),
        table("Models", "The fleet by model of card.",
              [MODEL, Value("GPUs", f"count by (name) ({cards})", style.COUNT),
               per_model("Utilization", "avg", BUSY, style.SHARE),
               per_model("Power", "sum", POWER, style.WATTS)],
              size=(9, 10), sort="-GPUs"),
    ]  # fmt: skip


def _outliers() -> list[Panel]:
    def under_load(metric: str) -> str:
        return with_card(f"max by ({CARD}) ({NODES(metric)} and {BUSY} > 0.8)")

    hotter = against_model(under_load("gpu_temperature_celsius"), "-")
    slower = against_model(under_load("gpu_sm_clock_hertz"), "/")
    harmful = NODES("gpu_slowdown", 'reason!~"power|sync_boost"')
    slowed = f"max by ({CARD}, reason) (avg_over_time({harmful}[15m])) > 0"
    few = "Under three busy cards of a model"
    return [
        table("Hotter than their model", "Busy cards against their model's median: check cooling.",
              [NODE, BUS_ID,
               Value("Above median", f"topk(15, {hotter})",
                     Style("celsius", 0, steps=((8, "orange"), (15, "red")))), MODEL, UUID],
              size=(8, 9), sort="-Above median", empty=few),
        table("Slower than their model", "Busy cards' SM clock against their model's median.",
              [NODE, BUS_ID,
               Value("Of median", f"bottomk(15, {slower})",
                     Style("percentunit", 0, steps=((0, "red"), (0.8, "orange"), (0.9, "text")))),
               MODEL, UUID],
              size=(8, 9), sort="Of median", empty=few),
        table("Slowed by heat or hardware", "Share of the last 15 minutes; not power capping.",
              [NODE, BUS_ID, Label("Reason", "reason"),
               Value("Slowed", f"topk(15, {with_card(slowed, 'bus_id')})",
                     Style("percentunit", 0, "orange", limits=(0, 1))), UUID],
              size=(8, 9), sort="-Slowed", empty="None slowed"),
    ]  # fmt: skip
