"""One job or pod, across its nodes. Its totals can be read after it has ended."""

from grafana_foundation_sdk.models.dashboard import Dashboard

from deploy.grafana.generator import style
from deploy.grafana.generator.page import lookup, nodes, page
from deploy.grafana.generator.panels import Panel, graph, stat
from deploy.grafana.generator.promql import (
    CARD,
    NODES,
    Scope,
    devices,
    holding,
    join,
    measured,
    newest,
    outer_join,
)
from deploy.grafana.generator.style import JOULES_IN_KWH, Style
from deploy.grafana.generator.tables import JOB, MODEL, NODE, UUID, Label, Value, table

OURS = Scope(f'{NODES.matchers}, job_id="$job"')
OWNER = "kind, user, job_name"
_RESTART = "A daemon that was killed counts from 0 again; gisagent report has both parts."


def busy_share(scope: Scope, window: str) -> str:
    """Of the time for which each GPU was held in the window. No series where it was not held."""
    used, held = (
        f"rate({scope(f'job_gpu_{n}_seconds_total')}[{window}])" for n in ("busy", "held")
    )
    return f"{used} / ({held} > 0)"


def with_owner(values: str) -> str:
    key = f"{CARD}, job_id"
    return join(values, newest(NODES("job_gpu_info"), "user, job_name", key), "user, job_name", key)


def jobs_table() -> Panel:
    def total(metric: str) -> str:
        running = f"{NODES(f'job_gpu_{metric}')} and {holding(NODES)}"
        return f"sum by (job_id) ({running})"

    held, busy = total("held_seconds_total"), total("busy_seconds_total")
    energy = f"{total('energy_joules_total')} / {JOULES_IN_KWH}"
    return table(
        "Running jobs",
        "Jobs, pods and containers that hold a GPU. Names show where the daemon exposes them.",
        [JOB, Label("Kind", "kind"), Label("User", "user"), Label("Name", "job_name"),
         Value("GPUs", f"count by (job_id) ({holding(NODES)})", style.COUNT),
         Value("GPU hours", f"{held} / 3600", Style(decimals=2)),
         Value("Busy", f"{busy} / ({measured(total)} > 0)", style.EFFICIENCY),
         Value("Energy", energy, style.KWH)],
        rows=f"{newest(NODES('job_gpu_info'), OWNER, 'job_id')} and on (job_id) {held}",
        size=(24, 10), sort="-GPU hours",
    )  # fmt: skip


def build() -> Dashboard:
    query = f"label_values({NODES('job_running')}, job_id)"
    job = lookup("job", "Job", "A Slurm job's ID, a pod's NAMESPACE/POD, or a name.", query)
    return page(
        "job",
        "A job's or a pod's GPUs across nodes: its energy, and how well it used them.",
        [nodes(), job],
        {
            "": [*_headline(), _gpus()],
            "Over time": _over_time(),
            "Each GPU": _each_gpu(),
            "Other jobs": [jobs_table()],
        },
        since="6h",
        folded=["Each GPU", "Other jobs"],
    )


def _last(metric: str) -> str:
    return f"max by ({CARD}) (last_over_time({OURS(f'job_gpu_{metric}')}[$__range]))"


HELD, BUSY = _last("held_seconds_total"), _last("busy_seconds_total")
MEASURED = measured(_last)
ENERGY, PEAK = _last("energy_joules_total"), _last("peak_memory_used_bytes")
# Its GPUs, for as long as it ran.
WHILE_RUNNING = f"and on ({CARD}) {holding(OURS)}"


def _placed(values: str, labels: str = "place") -> str:
    return outer_join(values, devices(NODES), labels)


def _headline() -> list[Panel]:
    owner = f"topk(1, group by ({OWNER}) (last_over_time({OURS('job_gpu_info')}[$__range])))"
    # A job whose daemon stopped while it ran has no last word: that is unknown, not "running".
    ended = f"max(last_over_time({OURS('job_running')}[$__range])) == 0"
    state = Style(words={"0": ("ended", "text"), "1": ("running", "green")})
    return [
        stat("Job", "Its kind; and its user and name, where the daemon exposes names.",
             f"{newest(OURS('job_gpu_info'), OWNER, 'job_id')} or on () {owner}", style.TEXT,
             label="{{kind}} {{user}} {{job_name}}", width=5),
        stat("State", "At the end of the time range.", f"max({OURS('job_running')}) or {ended}",
             state, width=2),
        stat("GPUs", "Cards and slices that it has held.", f"count({HELD})", style.COUNT, width=2),
        stat("GPU hours", f"Time held, over all its GPUs. {_RESTART}", f"sum({HELD}) / 3600",
             Style(decimals=2)),
        stat("Busy", "Share of the held time in which a kernel ran.",
             f"sum({BUSY}) / (sum{MEASURED} > 0)", style.EFFICIENCY),
        stat("Energy", f"Its share of its cards' energy. {_RESTART}",
             f"sum({ENERGY}) / {JOULES_IN_KWH}", style.KWH),
        stat("Mean power", "For each GPU: energy over time held.",
             f"sum({ENERGY}) / (sum({HELD} and {ENERGY}) > 0)", style.WATTS),
        stat("Peak memory", "The most that it held on any one GPU.", f"max({PEAK})", style.BYTES),
    ]  # fmt: skip


def _gpus() -> Panel:
    shared = Style(words={"0": ("no", "text"), "1": ("yes", "orange")})
    return table(
        "Its GPUs",
        "The least busy first: one slow GPU holds back the rest. Shared cards split their energy.",
        [NODE, Label("GPU", "place"), MODEL,
         Value("Held for", _placed(HELD, "place, name"), style.DURATION),
         Value("Busy", f"{BUSY} / ({MEASURED} > 0)", style.EFFICIENCY),
         Value("Energy", f"{ENERGY} / {JOULES_IN_KWH}", style.KWH),
         Value("Peak memory", PEAK, style.BYTES),
         Value("Shared", _last("shared"), shared), UUID],
        sort="Busy",
    )  # fmt: skip


def _spread(values: str) -> dict[str, str]:
    return {"highest": f"max({values})", "mean": f"avg({values})", "lowest": f"min({values})"}


def _over_time() -> list[Panel]:
    def activity(name: str) -> str:
        either = (NODES(f"{kind}_{name}_activity_ratio") for kind in ("gpu", "mig"))
        return f"avg(({' or '.join(either)}) {WHILE_RUNNING})"

    cpu = f"rate({OURS('job_cpu_seconds_total')}[$__rate_interval])"
    power = f"rate({OURS('job_gpu_energy_joules_total')}[$__rate_interval])"
    slowdown = f"{NODES('gpu_slowdown')} {WHILE_RUNNING}"
    return [
        graph("Utilization", "Over its GPUs. A lowest far below the rest is a straggler.",
              _spread(busy_share(OURS, "$__rate_interval")), style.SHARE, width=8),
        graph("Activity", "Mean activity. Needs Hopper or later, or DCGM profiling.",
              {"SMs": activity("sm"), "tensor cores": activity("tensor"),
               "memory bandwidth": activity("dram")}, style.SHARE, width=8),
        graph("CPU", "Cores in use. Busy workers beside an idle GPU mean that it waits for input.",
              {"{{role}}": f"sum by (role) ({cpu})",
               "allowed": f"sum({OURS('job_cpu_cores')})"}, Style(decimals=1), width=8,
              dashed="allowed"),
        graph("Where the time went", "GPU hours so far, by part.",
              {"{{part}}": f"sum by (part) ({OURS('job_time_budget_seconds')}) / 3600"},
              Style(decimals=2), width=8, stacked=True),
        graph("Time without progress", "Since any of its GPUs, or a process of one, last worked.",
              {"no progress": f"min({OURS('job_gpu_no_progress_seconds')})"}, style.DURATION,
              width=8),
        graph("Power", "Its share of its cards' draw.", {"power": f"sum({power})"}, style.WATTS,
              width=8),
        graph("Memory", "What its processes hold on each GPU.",
              _spread(OURS("job_gpu_memory_used_bytes")), style.BYTES, width=8),
        graph("Temperature", "Over its cards.",
              _spread(f"{NODES('gpu_temperature_celsius')} {WHILE_RUNNING}"), style.CELSIUS,
              width=8),
        graph("Cards slowed", "How many of its cards have their clocks held down, by reason.",
              {"{{reason}}": f"sum by (reason) ({slowdown})"}, style.COUNT, width=8,
              colors=style.SLOWDOWNS),
    ]  # fmt: skip


def _each_gpu() -> list[Panel]:
    def lines(values: str) -> dict[str, str]:
        return {"{{instance}} {{place}}": _placed(f"max by ({CARD}) ({values})")}

    return [
        graph("Utilization, by GPU", "Share of time in which a kernel ran.",
              lines(busy_share(OURS, "$__rate_interval")), style.SHARE),
        graph("Memory, by GPU", "What its processes hold.",
              lines(OURS("job_gpu_memory_used_bytes")), style.BYTES),
    ]  # fmt: skip
