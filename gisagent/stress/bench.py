"""Runs a benchmark: compute and memory on all GPUs at once, and links on one GPU at a time."""

import itertools
import random
from collections.abc import Callable, Iterable, Mapping, Sequence
from statistics import fmean, geometric_mean
from typing import Any

from gisagent.model.connection import Connection
from gisagent.model.report import Report
from gisagent.model.report_results import BenchResult, Rate, Verdict
from gisagent.stress import causes
from gisagent.stress.engines import Engines
from gisagent.stress.gpu_run import GpuRun
from gisagent.stress.peers import BAD_PAIR_STEP, Pair, bad_cards, blamed
from gisagent.stress.session import Session
from gisagent.stress.targets import label
from gisagent.stress.verdict import WRONG_STEP, Outcome, wrong_result
from gisagent.stress.worker.protocol import (
    Accepted,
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
BUSY_SECONDS, QUICK_SECONDS, LINK_SECONDS, PEER_SECONDS = 1.5, 0.6, 0.15, 0.08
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
        self.connections: dict[str, Connection] = {}
        self.capability: str | None = None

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
            measurer.gpu_run.end_worker(cause)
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
            none = causes.ended(
                "inconclusive", "no_work", "no measurement succeeded", "Run it again."
            )
            parts.append(causes.interrupted() if interrupted else none)
        self._warn_of_slow_link()
        result = BenchResult(
            {dtype: rates[dtype] for dtype in self.dtypes if dtype in rates},
            rates.get("memory"),
            rates.get("host_to_device"),
            rates.get("device_to_host"),
            self.peers,
            pcie_link_generation=self.link.get("pcie_link_generation"),
            pcie_link_max_generation=self.link.get("pcie_link_max_generation"),
            pcie_link_width=self.link.get("pcie_link_width"),
            pcie_link_max_width=self.link.get("pcie_link_max_width"),
            connections=self.connections,
            compute_capability=self.capability,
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
        during = [each for each in self.gpu_run.recent if start <= each.monotonic <= reply.ended]
        watts = [each.values["power_watts"] for each in during if "power_watts" in each.values]
        # A slice has no power reading, and most of a link's power is used outside the card.
        known = watts and all(watts) and not self.gpu_run.gpu.parent_uuid
        per_joule = value / fmean(watts) if known and name in (*self.dtypes, "memory") else None
        return Rate(
            value, (max(rates) - min(rates)) / value, per_joule, reply.engine, reply.per_sm_clock
        )

    def _warn_of_slow_link(self) -> None:
        for what, prefix in (("generation", "Gen"), ("width", "x")):
            now, best = (self.link.get(f"pcie_link_{word}{what}") for word in ("", "max_"))
            if now and best and now < best:
                message = f"under load its PCIe link runs at {prefix}{now}, not {prefix}{best}"
                step = "Check the slot's wiring, the riser and the card's seating."
                self.gpu_run.warn(f"link_{what}", message, step)


class Bench:
    def __init__(self, session: Session, show: Callable[[str], None]) -> None:
        self._session, self._show = session, show
        self.cards = [_Card(gpu_run) for gpu_run in session.gpu_runs]

    def run(self, engines: Engines, *, quick: bool = False) -> None:
        """A ``quick`` run is less exact, and is too short to tell the work per joule."""
        for card in self.cards:
            if not card.gpu_run.ending:
                card.gpu_run.guard_temperature(None)
                card.gpu_run.start(engines, WorkerPlan("bench", random.getrandbits(32)))
        self._show("starting")
        for card, reply in self._await(self.cards):
            if isinstance(reply, Ready):
                card.dtypes, card.capability = reply.dtypes, reply.compute_capability
                card.gpu_run.without_torch(reply.torch_failure)
        dtypes = dict.fromkeys(dtype for card in self.cards for dtype in card.dtypes)
        for name in (*dtypes, "memory"):
            self._show(name)
            able = [card for card in self.cards if name in (*card.dtypes, "memory")]
            self._measure(able, name, QUICK_SECONDS if quick else BUSY_SECONDS)
            if name in (LINKS_AFTER[-1:] if quick else LINKS_AFTER):
                self._show("host links")
                self._measure_links()
        whole = [c for c in self.cards if c.gpu_run.running and not c.gpu_run.gpu.parent_uuid]
        for card in self.cards:
            card.gpu_run.end()
        if len(whole) > 1 and not self._session.signal:
            self._show("GPU to GPU")
            self._measure_peers(whole, engines.without_torch())

    def outcomes(self) -> list[Outcome]:
        return [card.outcome(bool(self._session.signal)) for card in self.cards]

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
        if any(isinstance(reply, Accepted) for _, reply in self._await([card])):
            sample = self._session.recorder.refresh().samples.get(card.gpu_run.card_uuid)
            values = sample.values if sample else {}
            card.link |= {name: int(values[name]) for name in LINK if name in values}

    def _measure_peers(self, cards: Sequence[_Card], engines: Engines) -> None:
        """Measure GPU-to-GPU copies. One worker uses all cards, so any of them can fail it."""
        by_uuid, leader = {card.gpu_run.uuid: card for card in cards}, cards[0].gpu_run
        self._session.await_release()  # A card in exclusive mode admits one process at a time.
        leader.start(engines, WorkerPlan("bench", devices=len(cards)), list(by_uuid))
        self._await(cards[:1])
        tried: list[Pair] = []
        wrong: dict[Pair, str] = {}
        for (source, sender), (target, receiver) in itertools.permutations(enumerate(cards), 2):
            if not leader.running or self._session.signal:
                break
            tried.append(pair := (sender.gpu_run.uuid, receiver.gpu_run.uuid))
            leader.order(Measure("peer", PEER_SECONDS, source, target))
            if connection := self._session.node.connection(*pair):
                sender.connections[pair[1]] = connection
            for _, reply in self._await(cards[:1]):
                if isinstance(reply, Measured):
                    sender.peers[pair[1]] = sender.rate("peer", reply)
                elif isinstance(reply, Wrong):
                    wrong[pair] = reply.text
                elif isinstance(reply, Refused):
                    sender.unmeasured(f"the link to {label(receiver.gpu_run.gpu)}", reply, cards[0])
        if trouble := leader.end_shared_work():
            if trouble.result == "fail" and tried:
                wrong[tried[-1]] = trouble.reasons[0].message
            else:
                cards[0].missed("GPU-to-GPU speed", trouble)
        culprits = bad_cards(wrong, tried)
        for pair, what in wrong.items():
            source_name, target_name = (label(by_uuid[uuid].gpu_run.gpu) for uuid in pair)
            message = f"copying from {source_name} to {target_name}: {what}"
            for uuid in blamed(pair, culprits):
                step = WRONG_STEP if uuid in culprits else BAD_PAIR_STEP
                by_uuid[uuid].faults.append(causes.ended("fail", "peer_copy", message, step))

    def _await(self, cards: Iterable[_Card]) -> list[tuple[_Card, Reply]]:
        """The next reply of each card that still runs."""
        by_run = {card.gpu_run: card for card in cards}
        return [(by_run[run], reply) for run, reply in self._session.replies(by_run, HANG_SECONDS)]


def run_bench(session: Session, show: Callable[[str], None]) -> Report:
    """Run the benchmark. ``show`` is called with the name of each step as it begins."""
    bench = Bench(session, show)
    bench.run(session.engines)
    session.read_to_the_end()
    report = session.conclude(bench.outcomes())
    measured, unmeasured = {}, {}
    for gpu in report.gpus:
        if gpu.uuid and gpu.verdict:
            reasons = sorted({reason.code for reason in gpu.verdict.reasons})
            judged = {"result": gpu.verdict.result, "reasons": reasons}
            if gpu.bench:
                measured[gpu.uuid] = {**rates_for_daemon(gpu.bench), **judged}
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


def rates_for_daemon(result: BenchResult) -> dict[str, Any]:
    flops = result.flops_per_second
    copies = {
        "memory": result.memory_bytes_per_second,
        "host_to_device": result.host_to_device_bytes_per_second,
        "device_to_host": result.device_to_host_bytes_per_second,
        "all_reduce": result.all_reduce_bytes_per_second,
        "peer": min(result.peer_bytes_per_second.values(), key=lambda r: r.value, default=None),
    }
    return {
        "flops_per_second": {dtype: rate.value for dtype, rate in flops.items()},
        "flops_per_joule": {
            dtype: rate.per_joule for dtype, rate in flops.items() if rate.per_joule
        },
        "bytes_per_second": {name: rate.value for name, rate in copies.items() if rate},
    }
