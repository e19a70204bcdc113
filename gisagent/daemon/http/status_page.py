"""The status page: plain HTML that reloads itself and runs no script."""

import html
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from urllib.parse import quote

from gisagent import __version__
from gisagent.daemon.privileges import Privilege
from gisagent.daemon.state import NodeState
from gisagent.health.report import card_title
from gisagent.model.gpu_map import Gpu, GpuMap, usual_number
from gisagent.model.health import Problem
from gisagent.tracking.view import JobRow, JobsView
from gisagent.util.text import printable

MAX_JOBS = 100
_GIB = 2**30
_LINKS = ("metrics", "api/v1/gpus", "api/v1/readings", "api/v1/jobs", "health", "ready")
_NUMBERINGS = {
    "nvidia_smi": "nvidia-smi",
    "nvml": "NVML",
    "cuda": "CUDA",
    "torch": "torch",
    "dcgm": "DCGM",
    "minor": "Minor",
    "slurm": "Slurm",
}
_PROBLEM_HEADINGS = "GPU|Severity|What|Since (UTC)|Action|Next step"
_TONES = {
    **dict.fromkeys(("ok", "up", "healthy", "pass", "running"), "good"),
    **dict.fromkeys(("warning", "inconclusive", "hidden", "paused", "simulated"), "warn"),
    **dict.fromkeys(("failure", "fail", "lost", "unresponsive", "down"), "bad"),
}
_STYLE = """
:root { color-scheme: light dark; --line: #8884; --dim: #777; }
body { font: 14px/1.45 system-ui, sans-serif; max-width: 78rem; margin: 1.5rem auto;
  padding: 0 1rem; }
h1 { font-size: 1.5rem; margin: 0; overflow-wrap: anywhere; }
h2 { font-size: 1.05rem; margin: 1.6rem 0 .3rem; }
section { overflow-x: auto; }
table { border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums; }
th, td { text-align: left; padding: .3rem .9rem .3rem 0; border-bottom: 1px solid var(--line); }
th, p, small { color: var(--dim); font-weight: 500; }
td { white-space: nowrap; }
#jobs td, #problems td, #sources td { white-space: normal; overflow-wrap: anywhere; }
p { margin: .3rem 0; }
nav a { margin-right: .9rem; }
.badge { font-size: .8rem; font-weight: 600; padding: .1rem .5rem; border-radius: 1rem;
  background: #8883; white-space: nowrap; }
.good { background: #2da44e44; } .warn { background: #e3a00866; } .bad { background: #e5484d66; }
mark { background: #e3a00866; color: inherit; padding: 0 .35rem; margin-left: -.35rem;
  border-radius: .3rem; }
meter { width: 3.5rem; margin-right: .4rem; }
"""


class _Markup(str):
    """Our own HTML. Any other value is escaped on its way into the page."""


def status_page(
    state: NodeState,
    view: JobsView,
    verdict: Callable[[str], str | None],
    privileges: Iterable[Privilege],
) -> str:
    gpu_map, host = state.map, _text(state.map.host)
    flags = [flag for flag in (gpu_map.simulated and "simulated", state.not_ready) if flag]
    jobs = sorted(view.jobs, key=lambda job: (not job.running, -job.start))[:MAX_JOBS]
    problems = list(_problem_rows(state))
    parts = [
        '<!doctype html><html lang="en"><meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width"><link rel="icon" href="data:,">',
        f'<meta http-equiv="refresh" content="5"><title>{host} - gisagent</title>',
        f"<style>{_STYLE}</style><h1>{host} {' '.join(map(_badge, flags))}</h1>",
        f"<p>gisagent {__version__}</p><nav>",
        *(f'<a href="{link}">/{link}</a>' for link in _LINKS),
        "</nav>",
        _table("Problems", _PROBLEM_HEADINGS, problems) if problems else "",
        _table(
            "Readings",
            "GPU|Health|Power|Temperature|Busy|SMs|Memory|SM clock|Source|Stress test",
            (_reading_row(state, gpu, verdict) for gpu in gpu_map.devices()),
            "No GPU was found.",
        ),
        _table(
            "Map",
            "|".join(("GPU", "State", *_NUMBERINGS.values(), "UUID")),
            (_map_row(gpu, gpu_map.card_of(gpu)) for gpu in gpu_map.devices()),
            "No GPU was found.",
        ),
        "<p>Marked numbers differ from nvidia-smi's. CUDA and torch are as the daemon sees them.",
        _table(
            "Jobs",
            "Job|State|Kind|User|Name|GPUs|Started (UTC)|Energy",
            (_job_row(job, gpu_map) for job in jobs),
            "No job holds a GPU.",
        ),
        _table(
            "Sources",
            "Source|State|Version|Note",
            (
                (name, _badge(status.state), status.version, status.reason or status.mode or "")
                for name, status in {**gpu_map.sources, **view.sources}.items()
            ),
        ),
        *(f"<p>{_text(privilege.without)}" for privilege in privileges if not privilege.held),
    ]
    return "\n".join(parts)


def _problem_rows(state: NodeState) -> Iterator[Sequence[object]]:
    for problem in state.node_problems:
        yield _problem_row("The node", problem)
    for card in state.map:
        for problem in state.health_of(card).problems:
            yield _problem_row(card_title(card), problem)
    for conflict in state.map.conflicts:
        problem = Problem("conflict", "warning", conflict.message, "Run gisagent doctor.")
        yield _problem_row(conflict.bus_id, problem)


def _problem_row(owner: object, problem: Problem) -> Sequence[object]:
    since = problem.since_timestamp_seconds
    return (
        owner,
        _badge(problem.severity),
        problem.message,
        None if since is None else _utc(since),
        problem.action and problem.action.replace("_", " "),
        problem.next_step,
    )


def _reading_row(
    state: NodeState, gpu: Gpu, verdict: Callable[[str], str | None]
) -> Sequence[object]:
    sample = state.samples.get(gpu.uuid or "")
    values: Mapping[str, float] = sample.values if sample else {}
    tested = verdict(gpu.uuid or "")
    return (
        _title(gpu),
        "" if gpu.parent_uuid else _badge(state.health_of(gpu).state),
        _gauge(values.get("power_watts"), values.get("power_limit_watts"), 1, "W"),
        _amount(values.get("temperature_celsius"), 1, "°C"),
        _amount(values.get("utilization_ratio"), 0.01, "%"),
        _amount(values.get("sm_activity_ratio"), 0.01, "%"),
        _gauge(values.get("memory_used_bytes"), values.get("memory_total_bytes"), _GIB, "GiB"),
        _amount(values.get("sm_clock_hertz"), 1e6, "MHz"),
        ", ".join(sorted(set(sample.sources.values()))) if sample else None,
        tested and _badge(tested),
    )


def _map_row(gpu: Gpu, card: Gpu) -> Sequence[object]:
    usual = usual_number(card)
    numbers = [
        number if usual is None or number in (None, usual) else _Markup(f"<mark>{number}</mark>")
        for number in (getattr(gpu.index, kind) for kind in _NUMBERINGS)
    ]
    return _title(gpu), _badge(gpu.state), *numbers, _Markup(f"<small>{_text(gpu.uuid)}</small>")


def _job_row(job: JobRow, gpu_map: GpuMap) -> Sequence[object]:
    link = quote(job.job_id, safe="", errors="replace")
    held = (gpu_map.find(gpu.uuid) for gpu in job.gpus)
    joules = [gpu.energy_joules for gpu in job.gpus if gpu.energy_joules is not None]
    return (
        _Markup(f'<a href="api/v1/jobs/{link}">{_text(job.job_id)}</a>'),
        _badge("running" if job.running else "ended"),
        job.kind,
        job.user,
        job.name,
        ", ".join(f"{gpu.bus_id} {gpu.profile or ''}".strip() for gpu in held if gpu),
        _utc(job.start),
        f"{sum(joules) / 3_600:,.1f} Wh" if joules else None,
    )


def _title(gpu: Gpu) -> _Markup:
    if gpu.parent_uuid:
        instance = _text(gpu.gpu_instance_id)
        return _Markup(f"&emsp;MIG {_text(gpu.profile)} <small>instance {instance}</small>")
    return _Markup(f"{_text(gpu.name)} <small>{_text(gpu.bus_id)}</small>")


def _utc(seconds: float) -> str | None:
    try:
        return time.strftime("%Y-%m-%d %H:%M:%S", time.gmtime(seconds))
    except (OverflowError, OSError, ValueError):
        return None


def _amount(value: float | None, scale: float, unit: str) -> str | None:
    return None if value is None else f"{value / scale:,.0f} {unit}"


def _gauge(value: float | None, limit: float | None, scale: float, unit: str) -> str | None:
    if value is None or not limit:
        return _amount(value, scale, unit)
    meter = f'<meter value="{value / limit:.3f}"></meter>'
    return _Markup(f"{meter}{value / scale:,.1f} / {_amount(limit, scale, unit)}")


def _badge(word: str) -> _Markup:
    return _Markup(f'<span class="badge {_TONES.get(word, "")}">{_text(word)}</span>')


def _table(title: str, headings: str, rows: Iterable[Sequence[object]], empty: str = "") -> str:
    head = "".join(f"<th>{heading}" for heading in headings.split("|"))
    body = "\n".join("<tr>" + "".join(f"<td>{_text(cell)}" for cell in row) for row in rows)
    table = f"<table><thead><tr>{head}<tbody>{body}</table>" if body else f"<p>{empty}</p>"
    return f'<section id="{title.lower()}"><h2>{title}</h2>{table}</section>'


def _text(value: object) -> str:
    if isinstance(value, _Markup):
        return value
    return "&ndash;" if value is None else html.escape(printable(str(value)[:300]))
