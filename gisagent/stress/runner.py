"""A stress run: all GPUs at once, from the first reading to the verdict."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from gisagent.model.gpu_map import Gpu
from gisagent.model.report import Report
from gisagent.model.report_results import Reason, StressResult
from gisagent.model.snapshot import Snapshot
from gisagent.stress.load import Load
from gisagent.stress.plan import LoadPlan
from gisagent.stress.session import Session

# The load starts on all cards together, but we wait only this long for a late card.
LATE_SECONDS = 30.0
PUBLISH_SECONDS = 2.0

State = Literal["starting", "loading", "done", "skipped", "stopped", "failed"]


@dataclass(frozen=True)
class CardProgress:
    gpu: Gpu
    state: State
    dtype: str | None
    flops_per_second: float | None
    errors: int | None


@dataclass(frozen=True)
class Progress:
    # Since the load began; None while the workers start.
    seconds: float | None
    # 0 for an endless run.
    duration: float
    snapshot: Snapshot
    cards: tuple[CardProgress, ...]

    @property
    def ratio(self) -> float | None:
        return min(1.0, (self.seconds or 0) / self.duration) if self.duration else None

    def values(self, card: CardProgress) -> Mapping[str, float]:
        """A GPU's readings. A slice takes those that it lacks from its card."""
        uuids = (card.gpu.parent_uuid, card.gpu.uuid)
        samples = (self.snapshot.samples.get(uuid or "") for uuid in uuids)
        return {name: value for s in samples if s for name, value in s.values.items()}


Watchers = Sequence[Callable[[Progress], None]]


def run_stress(session: Session, plan: LoadPlan, watchers: Watchers) -> Report:
    """Run the stress test. The ``watchers`` are called after each round of readings."""
    loads = apply_load(session, plan, watchers)
    session.read_to_the_end()
    report = session.conclude([load.outcome() for load in loads])
    if not plan.inject_fault:  # An injected fault must not raise an alert on a healthy card.
        session.publish_results("stress_result", result_for_daemon(report))
    return report


def apply_load(session: Session, plan: LoadPlan, watchers: Watchers) -> list[Load]:
    loads = [Load(gpu_run, plan) for gpu_run in session.gpu_runs]
    for load in loads:
        load.start(session.engines)
    waited = published = 0.0
    while any(gpu_run.running for gpu_run in session.gpu_runs):
        elapsed, snapshots = session.tick()
        for load in loads:
            load.advance(elapsed)
            for snapshot in snapshots:
                load.observe(snapshot)
            if session.signal:
                load.stop()
        if waiting := [load for load in loads if load.waiting]:
            waited += elapsed
            if waited > LATE_SECONDS or all(t.ready for t in session.gpu_runs if t.running):
                for load in waiting:
                    load.begin(time.monotonic())
        for snapshot in snapshots:
            progress = _progress(loads, plan, snapshot)
            for watch in watchers:
                watch(progress)
            if time.monotonic() - published > PUBLISH_SECONDS:
                session.publish("stress_progress", _for_daemon(progress))
                published = time.monotonic()
    return loads


def _progress(loads: Sequence[Load], plan: LoadPlan, snapshot: Snapshot) -> Progress:
    seconds = max((load.seconds for load in loads if load.seconds is not None), default=None)
    return Progress(seconds, plan.duration, snapshot, tuple(map(_card_progress, loads)))


def _card_progress(load: Load) -> CardProgress:
    dtype, rate = load.speed
    shown = rate if _state(load) == "loading" else None
    return CardProgress(load.gpu_run.gpu, _state(load), dtype, shown, load.errors)


def _state(load: Load) -> State:
    gpu_run = load.gpu_run
    if gpu_run.running:
        return "starting" if load.seconds is None else "loading"
    if gpu_run.failed or load.errors:
        return "failed"
    if gpu_run.ending is None:
        return "done"
    return "stopped" if gpu_run.worker else "skipped"


def _for_daemon(progress: Progress) -> dict[str | None, object]:
    return {
        card.gpu.uuid: {
            "dtype": card.dtype,
            "flops_per_second": card.flops_per_second,
            "wrong_results": card.errors,
            "progress_ratio": progress.ratio,
        }
        for card in progress.cards
        if card.state in ("starting", "loading")
    }


def result_for_daemon(report: Report) -> dict[str, dict[str, object]]:
    return {
        gpu.uuid: {
            "result": gpu.verdict.result,
            "reasons": sorted({reason.code for reason in gpu.verdict.reasons}),
            **(_figures_for_daemon(gpu.stress) if gpu.stress else {}),
        }
        for gpu in report.gpus
        # A card that was never loaded keeps the verdict of its last real test.
        if gpu.uuid and gpu.verdict and not _only_skipped(gpu.verdict.reasons)
    }


def _figures_for_daemon(stress: StressResult) -> dict[str, object]:
    dtype, rate = stress.speed()
    units, products = (
        [each.unit for each in stress.units if each.checks],
        stress.product_seconds or 0,
    )
    seconds = {
        f"unit_{u}": max(0, (stress.load_seconds or 0) - products) / len(units) for u in units
    }
    return {
        "dtype": dtype,
        "flops_per_second": rate,
        "wrong_results": stress.wrong_results,
        "seconds": stress.load_seconds,
        "memory_tested_bytes": stress.memory_tested_bytes,
        "target_utilization_ratio": stress.target_utilization_ratio,
        "target_power_watts": stress.target_power_watts,
        "seconds_by_test": seconds | ({stress.dtype: products} if stress.dtype else {}),
        "pulsed": stress.pulsed,
    }


def _only_skipped(reasons: Sequence[Reason]) -> bool:
    return {reason.code for reason in reasons} == {"skipped"}
