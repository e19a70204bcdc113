"""Scripted stress runs and benchmarks."""

from dataclasses import replace

from gisagent.model.report_results import BenchResult, Rate, Reason, StressResult, Verdict
from tests.records.scripted import GIB, card, record

WRONG = Verdict("fail", (Reason("wrong_result", "3 products were wrong", "Replace the card."),))
BENCH = BenchResult(
    {"bf16": Rate(6.6e14, 0.004, 9.5e11)},
    Rate(4.2e12, 0.001, 7e9),
    Rate(5.3e10, 0.002),
    Rate(5.1e10, 0.002),
    {"GPU-node1-1": Rate(3.7e11, 0.003)},
    4,
    5,
    8,
    16,
)


def judged(host, results, *, model="NVIDIA H100", **job):
    """A record with a card for each of ``results``, which are changes to its report."""

    def judge(report):
        gpus = zip(report.gpus, results, strict=True)
        passed = {"verdict": Verdict("pass")}
        return replace(report, gpus=tuple(replace(gpu, **passed | own) for gpu, own in gpus))

    cards = [card(number, host, name=model) for number in range(len(results))]
    return record(host=host, cards=cards, end={"judge": judge}, **{"kind": "stress", **job})


def stress(teraflops, **changes):
    result = StressResult("bf16", (8, 8, 8), teraflops * 1e12, 900, 0, 70 * GIB, 3e12, 0, 175.0)
    return {"stress": replace(result, **changes)}
