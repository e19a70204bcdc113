"""Pieces of PromQL that several dashboards share. None needs the recording rules."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

CARD = "instance, uuid"


@dataclass(frozen=True)
class Scope:
    """Makes selectors of our metrics, narrowed by a dashboard's variables."""

    matchers: str

    def __call__(self, metric: str, *more: str) -> str:
        return f"gisagent_{metric}{{{', '.join((self.matchers, *more))}}}"


NODES = Scope('instance=~"$nodes"')


def newest(info: str, labels: str, key: str = CARD) -> str:
    """An info metric with the value 1, and exactly one series for each key.

    When a label changes, the old series can linger for five minutes: Prometheus was restarted
    meanwhile, or the store has no staleness markers. A plain join would then fail, or count twice.
    """
    return f"group by ({key}, {labels}) (topk by ({key}) (1, timestamp({info})))"


def join(values: str, info: str, labels: str, key: str = CARD) -> str:
    return f"({values}) * on ({key}) group_left ({labels}) ({info})"


def outer_join(values: str, info: str, labels: str) -> str:
    """For the past: a value stays, without the labels, if its node or its slice is gone now."""
    return f"({join(values, info, labels)} or on ({CARD}) ({values}))"


def with_card(values: str, labels: str = "bus_id, name") -> str:
    return join(values, newest(NODES("gpu_info"), labels), labels)


def copy_label(series: str, source: str, target: str) -> str:
    """Where the source is empty, the target stays as it is."""
    return f'label_replace({series}, "{target}", "$1", "{source}", "(.+)")'


def devices(scope: Scope) -> str:
    """Cards and MIG slices alike: ``place`` is a bus ID or a slice's instance, ``name`` a model."""
    cards = copy_label(newest(scope("gpu_info"), "bus_id, name"), "bus_id", "place")
    slices = newest(scope("mig_info"), "parent_uuid, profile, gpu_instance_id")
    parents = copy_label(newest(scope("gpu_info"), "bus_id, name"), "uuid", "parent_uuid")
    slices = join(slices, parents, "bus_id, name", "instance, parent_uuid")
    slices = f'label_join({slices}, "place", " MIG ", "bus_id", "gpu_instance_id")'
    slices = f'label_join({slices}, "name", " ", "name", "profile")'
    return f"group by ({CARD}, place, name) ({cards} or {slices})"


def busy(scope: Scope) -> str:
    """Utilization; under MIG, where there is none, the graphics engine's activity."""
    return f"({scope('gpu_utilization_ratio')} or {scope('gpu_graphics_activity_ratio')})"


def holding(scope: Scope) -> str:
    """For how long each job that still runs has held each of its GPUs."""
    held, running = scope("job_gpu_held_seconds_total"), scope("job_running")
    return f"({held} and on (instance, job_id) {running} == 1)"


def measured(of: Callable[[str], str]) -> str:
    """The time held in which utilization was read. ``of`` makes the query for a job's counter.

    Time without readings is neither busy nor wasted. A daemon of the first release does not say.
    """
    held, busy = of("held_seconds_total"), of("busy_seconds_total")
    return f"({of('measured_seconds_total')} or {held} and {busy})"


def coded(scope: Scope, metric: str, label: str, values: Sequence[str]) -> str:
    """For each card, the place (from 1) of the last of ``values`` whose series is 1; else 0."""
    selectors = (scope(metric, f'{label}="{value}"') for value in values)
    terms = " or ".join(f"{selector} * {code}" for code, selector in enumerate(selectors, 1))
    return f"max by ({CARD}) ({terms})"


def against_model(values: str, operator: str, model: str = "name") -> str:
    """Each value set against the median of its model, where at least three can be compared."""
    median = f"quantile by ({model}) (0.5, {values}) and count by ({model}) ({values}) >= 3"
    return f"({values}) {operator} on ({model}) group_left () ({median})"


def problems(scope: Scope) -> str:
    """When each open problem began, in Grafana's milliseconds. The node's own have no UUID."""
    began = scope("gpu_problem_start_timestamp_seconds")
    return f"min by ({CARD}, reason, severity, action, xid) ({began}) * 1000"


def last_xids(scope: Scope) -> str:
    """When each code was last seen, in Grafana's milliseconds."""
    seen = f"max_over_time({scope('gpu_xid_timestamp_seconds')}[$__range])"
    return f"max by ({CARD}, xid, cause, meaning) ({seen}) * 1000 > $__from"
