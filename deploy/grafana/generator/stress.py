"""Stress runs and benchmarks that were published to the daemons."""

from grafana_foundation_sdk.models.dashboard import Dashboard

from deploy.grafana.generator import style
from deploy.grafana.generator.page import nodes, page
from deploy.grafana.generator.panels import Panel, graph, stat
from deploy.grafana.generator.promql import CARD, NODES, against_model, coded, devices, join, newest
from deploy.grafana.generator.style import Style
from deploy.grafana.generator.tables import MODEL, NODE, UUID, Label, Value, table

RUNNING = f"and on ({CARD}) {NODES('stress_running')} == 1"
GPU = Label("GPU", "place")
# run-stress and bench fail a card 10% below its model's median, unless told otherwise.
OF_MEDIAN = Style("percentunit", 1, steps=((0, "red"), (0.9, "orange"), (0.95, "green")))
NEVER = "none yet"


def build() -> Dashboard:
    return page(
        "stress",
        "Stress runs, diagnoses, and benchmarks against cards of the same model.",
        [nodes()],
        {
            "": [*_headline(), *_verdicts()],
            "Diagnoses": _diagnoses(),
            "Runs": _runs(),
            "Benchmarks": _benchmarks(),
        },
        since="6h",
    )


def _placed(values: str, labels: str = "place, name") -> str:
    return join(values, devices(NODES), labels)


def _each(metric: str, *labels: str) -> str:
    return f"max by ({', '.join((CARD, *labels))}) ({NODES(metric)})"


def _headline() -> list[Panel]:
    def ended(result: str) -> str:
        return "sum({})".format(NODES("stress_result", f'result="{result}"'))

    tested = NODES("stress_finished_timestamp_seconds")
    cards = f"group by ({CARD}) ({NODES('gpu_info')})"
    untested = f"count({cards}) - (count({cards} and on ({CARD}) {tested}) or vector(0))"
    return [
        stat("Under test", "GPUs that a stress run loads now.", f"sum({NODES('stress_running')})",
             Style(decimals=0, steps=((1, "blue"),)), width=4, empty=NEVER),
        stat("Passed", "GPUs whose last run passed.", ended("pass"),
             Style(decimals=0, steps=((1, "green"),)), width=4, empty=NEVER),
        stat("Failed", "GPUs whose last run failed.", ended("fail"), style.FAILURES, width=4,
             empty=NEVER),
        stat("Inconclusive", "GPUs that the last run could not test. That is no pass.",
             ended("inconclusive"), style.WARNINGS, width=4, empty=NEVER),
        stat("No verdict", "Cards with no verdict of their own; MIG slices have theirs.", untested,
             style.COUNT, width=4),
        stat("Oldest verdict", "When the least recent of the last runs ended.",
             f"min({tested}) * 1000", style.AGO, width=4, empty=NEVER),
    ]  # fmt: skip


def _verdicts() -> list[Panel]:
    verdict = coded(NODES, "stress_result", "result", list(style.VERDICTS))
    finished = _each("stress_finished_timestamp_seconds")
    judged = f"and on ({CARD}) {finished}"
    return [
        table("Last verdicts", "The worst first. A GPU under test shows that run's rate.",
              [Value("Verdict", _placed(verdict), style.codes(style.VERDICTS)), NODE, GPU, MODEL,
               Value("Ended", f"{finished} * 1000", style.AGO),
               Value("Length", _each("stress_duration_seconds"), style.DURATION),
               Value("Rate", f"{_each('stress_flops_per_second')} {judged}", style.FLOPS),
               Value("Wrong results", f"{_each('stress_wrong_results')} {judged}", style.FAILURES),
               UUID],
              size=(16, 10), sort="-Verdict"),
        table("Reasons", "Why a GPU did not pass. The run's own report has the next step.",
              [NODE, GPU, Label("Reason", "reason"), UUID],
              rows=_placed(_each("stress_reason", "reason"), "place"), size=(8, 10), sort="Node",
              empty="None"),
    ]  # fmt: skip


def _diagnoses() -> list[Panel]:
    verdict = coded(NODES, "diag_result", "result", list(style.VERDICTS))
    troubled = NODES("diag_check", 'result=~"fail|warning"')
    return [
        table("Last diagnoses", "The worst first, with what to do.",
              [Value("Verdict", verdict, style.codes(style.VERDICTS)), NODE, GPU, MODEL,
               Label("Action", "action"), Value("Level", _each("diag_level"), style.COUNT),
               Value("Ended", f"{_each('diag_finished_timestamp_seconds')} * 1000", style.AGO),
               UUID],
              rows=_placed(_each("diag_action", "action")), size=(16, 8), sort="-Verdict"),
        table("Checks that did not pass", "The diagnosis's own report has the figures.",
              [NODE, GPU, Label("Check", "check"), Label("Result", "result"), UUID],
              rows=_placed(f"max by ({CARD}, check, result) ({troubled})", "place"), size=(8, 8),
              sort="Node", empty="None"),
    ]  # fmt: skip


def _runs() -> list[Panel]:
    def by_model(values: str, *how: str) -> dict[str, str]:
        placed = _placed(f"max by ({CARD}) ({values} {RUNNING})", "name")
        words = {"min": "lowest", "avg": "mean", "max": "highest"}
        return {f"{{{{name}}}} {words[one]}": f"{one} by (name) ({placed})" for one in how}

    # A run changes its type when torch joins in, and the old type's series can linger.
    current = f"and on ({CARD}, dtype) {newest(NODES('stress_flops_per_second'), 'dtype')}"
    rate = _placed(f"{_each('stress_flops_per_second', 'dtype')} {current} {RUNNING}")
    power = f"{NODES('gpu_power_watts')} / {NODES('gpu_power_limit_watts')}"
    idle = "No run in this time range"
    return [
        graph("Rate", "Checked arithmetic under test. A lowest far below the mean is a slow card.",
              {"{{name}} {{dtype}} mean": f"avg by (name, dtype) ({rate})",
               "{{name}} {{dtype}} lowest": f"min by (name, dtype) ({rate})"},
              style.FLOPS, width=8, empty=idle),
        graph("Power against the limit", "A run that stays far below the limit proves little.",
              by_model(power, "avg", "min"), Style("percentunit", 0), width=8, empty=idle),
        graph("Temperature", "Of the cards under test.",
              by_model(NODES("gpu_temperature_celsius"), "avg", "max"), style.CELSIUS, width=8,
              empty=idle),
        table("Under test now", "A run held at a utilization or a power is slower by design.",
              [NODE, GPU, MODEL, Label("Type", "dtype"), Value("Rate", rate, style.FLOPS),
               Value("Progress", f"{_each('stress_progress_ratio')} {RUNNING}", style.SHARE),
               Value("Wrong results", f"{_each('stress_wrong_results')} {RUNNING}", style.FAILURES),
               UUID],
              sort="Node"),
    ]  # fmt: skip


def _benchmarks() -> list[Panel]:
    def ranked(title: str, metric: str, label: Label, look: Style, *more: Value) -> Panel:
        rates = _placed(_each(f"bench_{metric}", label.name))
        share = against_model(rates, "/", f"name, {label.name}")
        return table(
            title,
            "The slowest first, against the median of its model on the chosen nodes. That needs "
            "three GPUs of the model.",
            [NODE, GPU, MODEL, label, Value("Rate", rates, look),
             Value("Of median", share, OF_MEDIAN), *more, UUID],
            size=(24, 9), sort="Of median",
        )  # fmt: skip

    per_joule = Value("Per watt", _each("bench_flops_per_joule", "dtype"), style.FLOPS)
    return [
        ranked("Arithmetic", "flops_per_second", Label("Type", "dtype"), style.FLOPS, per_joule),
        ranked("Bandwidth", "bytes_per_second", Label("Path", "path"), style.BYTE_RATE),
    ]
