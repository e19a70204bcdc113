"""Who held the GPUs over the time range, how much of that was wasted, and the energy."""

from collections.abc import Callable

from grafana_foundation_sdk.models.dashboard import Dashboard

from deploy.grafana.generator import style
from deploy.grafana.generator.page import nodes, page
from deploy.grafana.generator.panels import Panel, graph, stat
from deploy.grafana.generator.promql import CARD, NODES, join, measured
from deploy.grafana.generator.style import JOULES_IN_KWH, Style
from deploy.grafana.generator.tables import JOB, Label, Value, table

MOST_JOBS = 50
HOURS = Style(decimals=1)
_HOLDING = f"{CARD}, job_id"
_WASTED = "Wasted is the time held in which none of the job's kernels ran."
_NAMES = "shows where the daemon exposes names."


def _grown(metric: str) -> str:
    return f"sum by ({_HOLDING}) (increase({NODES(f'job_gpu_{metric}')}[$__range]))"


BUSY, ENERGY = _grown("busy_seconds_total"), _grown("energy_joules_total")
# A job inside another has only this of the three, and its time is the other's already.
HELD = f"({_grown('held_seconds_total')} and ({BUSY} or {ENERGY}))"
MEASURED = measured(_grown)
WASTED = f"clamp_min({MEASURED} - {BUSY}, 0)"


def _owners(labels: str, key: str) -> str:
    """One series for each key: a job whose labels changed has those that it had longest."""
    info = f"count_over_time({NODES('job_gpu_info')}[$__range])"
    return f"group by ({key}, {labels}) (topk by ({key}) (1, {info}))"


def _columns(total: Callable[[str], str]) -> list[Value]:
    """``total`` sums the values of each job on each GPU into the table's rows."""
    return [
        Value("GPU hours", f"{total(HELD)} / 3600", HOURS),
        Value("Wasted GPU hours", f"{total(WASTED)} / 3600", HOURS),
        Value("Busy", f"{total(BUSY)} / ({total(MEASURED)} > 0)", style.EFFICIENCY),
        Value("Energy", f"{total(ENERGY)} / {JOULES_IN_KWH}", style.KWH),
    ]


def _by(label: str, text: str, sort: str) -> Panel:
    # Without a value, Grafana would merge that row into every other.
    owners = f'label_replace({_owners(label, _HOLDING)}, "{label}", "(none)", "{label}", "")'

    def total(values: str) -> str:
        return f"sum by ({label}) ({join(values, owners, label, _HOLDING)})"

    columns = [Label(label.title(), label), *_columns(total)]
    return table(f"By {label}", text, columns, size=(12, 9), sort=f"-{sort}")


def _worst_jobs() -> Panel:
    worst = f"topk({MOST_JOBS}, sum by (job_id) ({WASTED}))"

    def total(values: str) -> str:
        return f"(sum by (job_id) ({values}) and {worst})"

    peak = f"max_over_time({NODES('job_gpu_peak_memory_used_bytes')}[$__range])"
    return table(
        "Jobs that wasted the most",
        f"The first {MOST_JOBS}, running or ended. {_WASTED}",
        [JOB, Label("User", "user"), Label("Account", "account"), Label("Name", "job_name"),
         *_columns(total),
         Value("Peak memory", f"max by (job_id) ({peak}) and {worst}", style.BYTES)],
        rows=f"{_owners('user, account, job_name', 'job_id')} and on (job_id) {worst}",
        size=(24, 12), sort="-Wasted GPU hours",
    )  # fmt: skip


def _headline() -> list[Panel]:
    return [
        stat("Jobs", "Jobs, pods and containers that held a GPU in the time range.",
             f"count(group by (job_id) ({HELD}))", style.COUNT, width=6),
        stat("GPU hours", "Time held. A GPU that jobs share counts for each of them.",
             f"sum({HELD}) / 3600", HOURS, width=6),
        stat("Wasted GPU hours", _WASTED, f"sum({WASTED}) / 3600", HOURS, width=6),
        stat("Energy", "The jobs' shares of their cards' energy. It leaves out the rest of a node.",
             f"sum({ENERGY}) / {JOULES_IN_KWH}", style.KWH, width=6),
    ]  # fmt: skip


def _over_time() -> Panel:
    def rate(metric: str) -> str:
        return f"rate({NODES(f'job_gpu_{metric}')}[$__rate_interval])"

    lines = {"held": f"sum{measured(rate)}", "busy": f"sum({rate('busy_seconds_total')})"}
    text = "GPUs that jobs hold, and how many GPUs' worth of work they do. The gap is wasted."
    return graph("Held and busy", text, lines, Style(decimals=1), width=24)


def build() -> Dashboard:
    return page(
        "usage",
        "GPU hours, waste and energy by user, account, partition and namespace.",
        [nodes()],
        {
            "": [
                *_headline(),
                _by("user", f"{_WASTED} A user's name {_NAMES}", "Wasted GPU hours"),
                _by("account", f"The GPUs' energy only. A Slurm account {_NAMES}", "Energy"),
                _by("partition", "Slurm's partitions.", "GPU hours"),
                _by("namespace", f"A Kubernetes namespace {_NAMES}", "GPU hours"),
                _worst_jobs(),
                _over_time(),
            ]
        },
        since="7d",
        refresh="1h",
    )
