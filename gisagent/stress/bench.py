"""Runs a benchmark: compute and memory on all GPUs at once, and links on one GPU at a time."""

import itertools
import random
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from statistics import fmean, geometric_mean
from typing import Any

from gisagent.model.report import Report
from gisagent.model.report_results import BenchResult, Rate, Verdict
from gisagent.stress import causes
from gisagent.stress.gpu_run import GpuRun
from gisagent.stress.session import Session
from gisagent.stress.targets import label
from gisagent.stress.verdict import Outcome, wrong_result
from gisagent.stress.worker.protocol import (
    Failed,
    KeepCopying,
    Measure,
    Measured,
    Ready,
    Refused,
    Reply,
    WorkerPlan,
    Wrong,
)
from gisagent.stress.worker.sampling import HOST_COPIES

# The driver averages power over the last second, so earlier readings include other work.
POWER_LAG_SECONDS = 1.1
BUSY_SECONDS, LINK_SECONDS, PEER_SECONDS = 1.5, 0.15, 0.08
# Host load comes in bursts, so host links are measured several times, seconds apart.
LINKS_AFTER = ("fp64", "fp16", "builtin_fp64", "builtin_tensor_fp16", "memory")
HANG_SECONDS = 60.0
LINK = tuple(f"pcie_link_{name}" for name in ("generation", "max_generation", "width", "max_width"))
# torch's speeds, or else the builtin engine's.
SCORED = (("fp32", "fp16", "memory"), ("builtin_fp32", "builtin_tensor_fp16", "memory"))
# Limits of the software or of the card's make. Any other error may be a fault of the card.
HARMLESS = ("unsupported", "no_kernel", "out_of_memory", "busy", "watchdog")


class _Card:
    """One GPU's measurements so far."""

    def __init__(self, gpu_run: GpuRun) -> None:
        self.gpu_run = gpu_run
        self.dtypes: tuple[str, ...] = ()
        self.rates: dict[str, Rate] = {}
        self.failed: set[str] = set()
        self.peers: dict[str, Rate] = {}
        self.link: dict[str, int] = {}
        self.faults: list[Verdict] = []
        self.powers: deque[tuple[float, float]] = deque(maxlen=1_000)

    def take(self, name: str, reply: Reply) -> None:
        """Record a result. A repeated measurement keeps its best rate, unless one attempt fails."""
        earlier = self.rates.pop(name, None)
        if isinstance(reply, Measured):
            rate = self.rate(name, reply)
            self.rates[name] = earlier if earlier and earlier.value > rate.value else rate
            return
        self.failed.add(name)
        if isinstance(reply, Wrong):
            self.faults.append(wrong_result(f"{name}: {reply.text}"))
        elif isinstance(reply, Refused):
            self.unmeasured(name, reply, self)

    def unmeasured(self, name: str, reply: Refused, measurer: "_Card") -> None:
        cause = causes.explain(Failed("run", reply.text), started=True)
        if cause.result == "fail":  # After such an error, every call in that worker fails.
            measurer.gpu_run.end(cause)
        else:
            self.missed(name, cause)

    def missed(self, name: str, cause: Verdict) -> None:
        (reason,) = cause.reasons
        message = f"{name} was not measured: {reason.message}"
        if reason.code in HARMLESS:
            self.gpu_run.warn("unmeasured", message, reason.next_step)
        else:
            self.faults.append(causes.ended("inconclusive", reason.code, message, reason.next_step))

    def outcome(self, interrupted: bool) -> Outcome:
        gpu_run, rates = self.gpu_run, self.rates
        parts = [*self.faults, *filter(None, [gpu_run.ending])]
        if not gpu_run.ending and (interrupted or not rates):
            message = "it was interrupted" if interrupted else "no measurement succeeded"
            code = "interrupted" if interrupted else "no_work"
            parts.append(causes.ended("inconclusive", code, message, "Run it again."))
        self._warn_of_slow_link()
        result = BenchResult(
            {dtype: rates[dtype] for dtype in self.dtypes if dtype in rates},
            rates.get("memory"),
            rates.get("host_to_device"),
            rates.get("device_to_host"),
            self.peers,
            **self.link,
        )
        findings = Verdict.worst([*parts, Verdict("pass", (), tuple(gpu_run.warnings))])
        return Outcome(
            gpu_run.gpu, findings, bench=result if rates else None, comparable=gpu_run.alone
        )

    def rate(self, name: str, reply: Measured) -> Rate:
        rates = reply.rates
        # At the power cap the clock oscillates. A mean smooths that, and a median does not.
        value = max(rates) if name in HOST_COPIES else fmean(sorted(rates)[1:-1] or rates)
        start = reply.settled or reply.began + POWER_LAG_SECONDS
        watts = [power for when, power in self.powers if start <= when <= reply.ended]
        # A slice has no power reading, and most of a link's power is used outside the card.
        known = watts and all(watts) and not self.gpu_run.gpu.parent_uuid
        per_joule = value / fmean(watts) if known and name in (*self.dtypes, "memory") else None
        return Rate(value, (max(rates) - min(rates)) / value, per_joule, reply.engine)

    def _warn_of_slow_link(self) -> None:
        for what, prefix in (("generation", "Gen"), ("width", "x")):
            now, best = (self.link.get(f"pcie_link_{word}{what}") for word in ("", "max_"))
            if now and best and now < best:
                message = f"under load its PCIe link runs at {prefix}{now}, not {prefix}{best}"
                step = "Check the slot's wiring, the riser and the card's seating."
                self.gpu_run.warn(f"link_{what}", message, step)


class _Bench:
    def __init__(self, session: Session, show: Callable[[str], None]) -> None:
        self._session, self._show = session, show
        self.cards = [_Card(gpu_run) for gpu_run in session.gpu_runs]

    def run(self) -> None:
        for card in self.cards:
            if not card.gpu_run.ending:
                card.gpu_run.guard_temperature(None)
                card.gpu_run.start(
                    self._session.engines, WorkerPlan("bench", random.getrandbits(32))
                )
        self._show("starting")
        for card, reply in self._await(self.cards):
            if isinstance(reply, Ready):
                card.dtypes = reply.dtypes
                card.gpu_run.warn_of_torch(reply.torch_failure)
        dtypes = dict.fromkeys(dtype for card in self.cards for dtype in card.dtypes)
        for name in (*dtypes, "memory"):
            self._show(name)
            able = [card for card in self.cards if name in (*card.dtypes, "memory")]
            self._measure(able, name, BUSY_SECONDS)
            if name in LINKS_AFTER:
                self._show("host links")
                self._measure_links()
        whole = [c for c in self.cards if c.gpu_run.running and not c.gpu_run.gpu.parent_uuid]
        for card in self.cards:
            card.gpu_run.end()
        if len(whole) > 1 and not self._session.signal:
            self._show("GPU to GPU")
            self._measure_peers(whole)

    def _measure_links(self) -> None:
        # Cards behind one PCIe switch would halve each other's speed.
        for card in self.cards:
            self._read_link(card)
            for name in HOST_COPIES:
                if name not in card.failed:
                    self._measure([card], name, LINK_SECONDS)

    def _measure(self, cards: Sequence[_Card], name: str, seconds: float) -> None:
        cards = [card for card in cards if card.gpu_run.running and not self._session.signal]
        for card in cards:
            card.gpu_run.order(Measure(name, seconds))
        for card, reply in self._await(cards):
            card.take(name, reply)

    def _read_link(self, card: _Card) -> None:
        """Read the PCIe link state while the worker copies data: an idle card slows its link."""
        card.gpu_run.order(KeepCopying())
        if self._await([card]):
            sample = self._session.recorder.refresh().samples.get(card.gpu_run.card_uuid)
            values = sample.values if sample else {}
            card.link |= {name: int(values[name]) for name in LINK if name in values}

    def _measure_peers(self, cards: Sequence[_Card]) -> None:
        """Measure GPU-to-GPU copies. One worker uses all cards, so any of them can fail it."""
        leader = cards[0]
        for card in cards:
            if card.gpu_run.worker:  # A card in exclusive mode admits one process at a time.
                card.gpu_run.worker.wait(5)
        engines, plan = self._session.engines.for_copies(), WorkerPlan("bench", devices=len(cards))
        leader.gpu_run.start(engines, plan, [card.gpu_run.uuid for card in cards])
        self._await([leader])
        for (source, sender), (target, receiver) in itertools.permutations(enumerate(cards), 2):
            if not leader.gpu_run.running or self._session.signal:
                break
            leader.gpu_run.order(Measure("peer", PEER_SECONDS, source, target))
            for _, reply in self._await([leader]):
                if isinstance(reply, Measured):
                    sender.peers[receiver.gpu_run.uuid] = sender.rate("peer", reply)
                elif isinstance(reply, Wrong):
                    _blame_link(sender, receiver, reply.text)
                elif isinstance(reply, Refused):
                    sender.unmeasured(f"the link to {label(receiver.gpu_run.gpu)}", reply, leader)
            ending = leader.gpu_run.ending
            if ending and ending.reasons[0].code in ("hang", "cuda_error"):
                leader.gpu_run.ending = None
                _blame_link(sender, receiver, ending.reasons[0].message)
        ending = leader.gpu_run.ending
        if ending and ending.result != "fail":
            leader.gpu_run.ending = None
            leader.missed("GPU-to-GPU speed", ending)
        leader.gpu_run.end()

    def _await(self, cards: Iterable[_Card]) -> list[tuple[_Card, Reply]]:
        """The next reply of each card that still runs."""
        waiting, replies = list(cards), []
        while waiting := [card for card in waiting if card.gpu_run.running]:
            if self._session.signal:
                break
            elapsed, snapshots = self._session.tick()
            for card, snapshot in itertools.product(self.cards, snapshots):
                card.gpu_run.observe(snapshot)
                if "power_watts" in card.gpu_run.values:
                    card.powers.append(
                        (card.gpu_run.sample.monotonic, card.gpu_run.values["power_watts"])
                    )
            for card in list(waiting):
                gpu_run = card.gpu_run
                if reply := next(gpu_run.replies(elapsed), None):
                    replies.append((card, reply))
                    waiting.remove(card)
                elif gpu_run.ready:
                    gpu_run.end_if_silent(HANG_SECONDS)
        return replies


def _blame_link(sender: _Card, receiver: _Card, what: str) -> None:
    message = f"copying from {label(sender.gpu_run.gpu)} to {label(receiver.gpu_run.gpu)}: {what}"
    step = "Turn off PCIe ACS, or set the IOMMU to pass-through; check any NVLink between the two."
    for card in (sender, receiver):
        card.faults.append(causes.ended("fail", "peer_copy", message, step))


def run_bench(session: Session, show: Callable[[str], None]) -> Report:
    """Run the benchmark. ``show`` is called with the name of each step as it begins."""
    bench = _Bench(session, show)
    bench.run()
    session.read_to_the_end()
    report = session.conclude([card.outcome(bool(session.signal)) for card in bench.cards])
    measured, unmeasured = {}, {}
    for gpu in report.gpus:
        if gpu.uuid and gpu.verdict:
            reasons = sorted({reason.code for reason in gpu.verdict.reasons})
            judged = {"result": gpu.verdict.result, "reasons": reasons}
            if gpu.bench:
                measured[gpu.uuid] = {**_for_daemon(gpu.bench), **judged}
            elif gpu.verdict.result == "fail":
                unmeasured[gpu.uuid] = judged
    session.publish_results("bench_result", measured)
    # Published, these would erase the figures that the daemon serves.
    session.keep_results("bench_result", unmeasured)
    return report


def scores(results: Mapping[str, BenchResult]) -> dict[str, float]:
    """100 times the geometric mean of a GPU's fp32, fp16 and memory speed, over the best such mean.

    A GPU that lacks one of the three has no score. All scores come from one engine's speeds.
    """
    speeds = next(filter(None, (_mean_speeds(results, names) for names in SCORED)), {})
    return {uuid: 100 * speed / max(speeds.values()) for uuid, speed in speeds.items()}


def _mean_speeds(results: Mapping[str, BenchResult], names: Sequence[str]) -> dict[str, float]:
    speeds = {}
    for uuid, result in results.items():
        rates = {**result.flops_per_second, "memory": result.memory_bytes_per_second}
        row = [rate.value for name in names if (rate := rates.get(name))]
        if len(row) == len(names):
            speeds[uuid] = geometric_mean(row)
    return speeds


def _for_daemon(result: BenchResult) -> dict[str, Any]:
    flops = result.flops_per_second
    copies = {
        "memory": result.memory_bytes_per_second,
        "host_to_device": result.host_to_device_bytes_per_second,
        "device_to_host": result.device_to_host_bytes_per_second,
        "peer": min(result.peer_bytes_per_second.values(), key=lambda r: r.value, default=None),
    }
    return {
        "flops_per_second": {dtype: rate.value for dtype, rate in flops.items()},
        "flops_per_joule": {
            dtype: rate.per_joule for dtype, rate in flops.items() if rate.per_joule
        },
        "bytes_per_second": {name: rate.value for name, rate in copies.items() if rate},
    }
