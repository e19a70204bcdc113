"""Runs a benchmark: compute and memory on all GPUs at once, and links on one GPU at a time."""

import itertools
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from statistics import fmean, geometric_mean
from typing import Any

from gisagent.model.report import Report
from gisagent.model.report_results import BenchResult, Rate, Verdict
from gisagent.stress import causes
from gisagent.stress.gpu_run import GpuRun
from gisagent.stress.plan import DTYPES
from gisagent.stress.process import Message
from gisagent.stress.session import Session
from gisagent.stress.targets import label
from gisagent.stress.verdict import Outcome, wrong_result

# The driver averages power over the last second, so earlier readings include other work.
POWER_LAG_SECONDS = 1.1
BUSY_SECONDS, LINK_SECONDS, PEER_SECONDS = 1.5, 0.15, 0.08
# Host load comes in bursts, so host links are measured several times, seconds apart.
LINKS_AFTER = (DTYPES[0], DTYPES[3], "memory")
SIMULATED_SPEED_UP = 5
HANG_SECONDS = 60.0
LINK = tuple(f"pcie_link_{name}" for name in ("generation", "max_generation", "width", "max_width"))
HOST_COPIES = ("host_to_device", "device_to_host")
SCORED = ("fp32", "fp16", "memory")


class _Card:
    """One GPU's measurements so far."""

    def __init__(self, gpu_run: GpuRun) -> None:
        self.gpu_run = gpu_run
        self.rates: dict[str, Rate] = {}
        self.failed: set[str] = set()
        self.peers: dict[str, Rate] = {}
        self.link: dict[str, int] = {}
        self.faults: list[Verdict] = []
        self.powers: deque[tuple[float, float]] = deque(maxlen=1_000)

    def take(self, name: str, reply: Message) -> None:
        """Record a result. A repeated measurement keeps its best rate, unless one attempt fails."""
        earlier = self.rates.pop(name, None)
        if reply["event"] == "measured":
            rate = self.rate(name, reply)
            self.rates[name] = earlier if earlier and earlier.value > rate.value else rate
            return
        self.failed.add(name)
        if reply["event"] == "wrong":
            self.faults.append(wrong_result(f"{name}: {reply['text']}"))
        elif reply["event"] == "unmeasured":
            self.unmeasured(name, reply, self)

    def unmeasured(self, name: str, reply: Message, measurer: "_Card") -> None:
        cause = causes.explain(reply, started=True)
        if cause.result == "fail":  # After such an error, every call in that worker fails.
            measurer.gpu_run.end(cause)
        else:
            message = f"{name} was not measured: {cause.reasons[0].message}"
            self.gpu_run.warn("unmeasured", message, cause.reasons[0].next_step)

    def outcome(self, interrupted: bool) -> Outcome:
        gpu_run, rates = self.gpu_run, self.rates
        parts = [*self.faults, *filter(None, [gpu_run.ending])]
        if not gpu_run.ending and (interrupted or not rates):
            message = "it was interrupted" if interrupted else "no measurement succeeded"
            code = "interrupted" if interrupted else "no_work"
            parts.append(causes.ended("inconclusive", code, message, "Run it again."))
        self._warn_of_slow_link()
        result = BenchResult(
            {dtype: rates[dtype] for dtype in DTYPES if dtype in rates},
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

    def rate(self, name: str, reply: Message) -> Rate:
        rates, simulated_card = reply["rates"], self.gpu_run.simulated_card
        if simulated_card:
            rates = [simulated_card.rate(name)]
        # At the power cap the clock oscillates. A mean smooths that, and a median does not.
        value = max(rates) if name in HOST_COPIES else fmean(sorted(rates)[1:-1] or rates)
        start = reply["began"] + (0 if simulated_card else POWER_LAG_SECONDS)
        watts = [power for when, power in self.powers if start <= when <= reply["ended"]]
        # A slice has no power reading, and most of a link's power is used outside the card.
        known = watts and all(watts) and not self.gpu_run.gpu.parent_uuid
        per_joule = value / fmean(watts) if known and name in (*DTYPES, "memory") else None
        return Rate(value, (max(rates) - min(rates)) / value, per_joule)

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
                card.gpu_run.start(self._session.python, {"task": "bench"})
        self._show("starting torch")
        self._await(self.cards)
        for name in (*DTYPES, "memory"):
            self._show(name)
            self._measure(self.cards, name, BUSY_SECONDS)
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
            self._order(card, name, seconds)
        for card, reply in self._await(cards):
            card.take(name, reply)
            card.gpu_run.show_load(0)

    def _order(self, card: _Card, name: str, seconds: float, **between: int) -> None:
        card.gpu_run.show_load(1)
        speed_up = SIMULATED_SPEED_UP if card.gpu_run.simulated_card else 1
        card.gpu_run.order(measure=name, seconds=seconds / speed_up, **between)

    def _read_link(self, card: _Card) -> None:
        """Read the PCIe link state while the worker copies data: an idle card slows its link."""
        card.gpu_run.show_load(1)
        card.gpu_run.order(keep_copying=True)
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
        plan = {"task": "bench", "devices": len(cards)}
        leader.gpu_run.start(self._session.python, plan, [card.gpu_run.uuid for card in cards])
        self._await([leader])
        for (source, sender), (target, receiver) in itertools.permutations(enumerate(cards), 2):
            if not leader.gpu_run.running or self._session.signal:
                break
            self._order(leader, "peer", PEER_SECONDS, source=source, target=target)
            for _, reply in self._await([leader]):
                if reply["event"] == "measured":
                    sender.peers[receiver.gpu_run.uuid] = sender.rate("peer", reply)
                elif reply["event"] == "wrong":
                    _blame_link(sender, receiver, reply["text"])
                else:
                    sender.unmeasured(f"the link to {label(receiver.gpu_run.gpu)}", reply, leader)
            ending = leader.gpu_run.ending
            if ending and ending.reasons[0].code in ("hang", "cuda_error"):
                leader.gpu_run.ending = None
                _blame_link(sender, receiver, ending.reasons[0].message)
        ending = leader.gpu_run.ending
        if ending and ending.result != "fail":
            leader.gpu_run.ending = None
            message = f"GPU-to-GPU speed was not measured: {ending.reasons[0].message}"
            leader.gpu_run.warn("unmeasured", message, ending.reasons[0].next_step)
        leader.gpu_run.end()

    def _await(self, cards: Iterable[_Card]) -> list[tuple[_Card, Message]]:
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
                elif gpu_run.ready and gpu_run.silence > HANG_SECONDS:
                    gpu_run.end(causes.hung(gpu_run.silence))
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

    A GPU that lacks one of the three has no score.
    """
    speeds = {}
    for uuid, result in results.items():
        rates = {**result.flops_per_second, "memory": result.memory_bytes_per_second}
        row = [rate.value for name in SCORED if (rate := rates.get(name))]
        if len(row) == len(SCORED):
            speeds[uuid] = geometric_mean(row)
    return {uuid: 100 * speed / max(speeds.values()) for uuid, speed in speeds.items()}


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
