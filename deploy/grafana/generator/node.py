"""One node: which GPU is which, and each card's readings."""

from grafana_foundation_sdk.builders.dashboard import AnnotationQuery
from grafana_foundation_sdk.models.dashboard import Dashboard

from deploy.grafana.generator import style
from deploy.grafana.generator.page import Variable, choice, lookup, page
from deploy.grafana.generator.panels import DATASOURCE, Panel, graph, stat, timeline
from deploy.grafana.generator.promql import (
    CARD,
    Scope,
    busy,
    coded,
    copy_label,
    devices,
    holding,
    join,
    last_xids,
    newest,
    outer_join,
    problems,
)
from deploy.grafana.generator.style import Style
from deploy.grafana.generator.tables import BUS_ID, JOB, PROBLEM, UUID, Label, Value, table

HERE = Scope('instance="$node"')
PICKED = Scope(f'{HERE.matchers}, uuid=~"$card"')
NO_CARD = Scope(f'{HERE.matchers}, uuid=""')
NUMBERS = {
    "nvidia-smi": "nvidia_smi_index",
    "NVML": "nvml_index",
    "CUDA": "cuda_index",
    "torch": "torch_index",
    "DCGM": "dcgm_id",
    "Minor": "minor",
    "Slurm": "slurm_index",
}
NODE = Label("Node", "instance")


def build() -> Dashboard:
    return page(
        "node",
        "Which GPU is which on one node, and each card's readings and throttling.",
        _variables(),
        {
            "": [*_headline(), _map()],
            "Health and throttling": _health(),
            "Readings": _readings(),
            "Jobs and MIG slices": _tenants(),
            "Links and errors": _links(),
            "The daemon": _daemon(),
        },
        since="1h",
        folded=["Links and errors", "The daemon"],
        marks=_marks(),
    )


def _numbered(info: str) -> str:
    """Cards with their ``number`` in the chosen numbering, or their bus ID where they have none."""
    cards = newest(info, f"bus_id, name, {', '.join(NUMBERS.values())}")
    return copy_label(copy_label(cards, "bus_id", "number"), "$numbering", "number")


def _by_card(values: str) -> str:
    """A card keeps one line, under the number that it has at the end of the time range."""
    info = PICKED("gpu_info")
    cards = f"{_numbered(f'{info} @ end()')} or on ({CARD}) {_numbered(info)}"
    return join(f"max by ({CARD}) ({values})", cards, "number")


def _variables() -> list[Variable]:
    named = f'label_join({_numbered(HERE("gpu_info"))}, "card", " · ", "number", "name")'
    cards = f"query_result(group by (card, uuid) ({named}))"
    text = "The choice is kept by UUID, so it follows a card whose number changes."
    return [
        lookup("node", "Node", "Prometheus' instance label.",
               "label_values(gisagent_build_info, instance)"),
        choice("numbering", "Number by", "The numbers in the list of cards, and in the legends.",
               {**NUMBERS, "PCI": "bus_id", "UUID": "uuid"}),
        lookup("card", "Cards", text, cards, many=True)
        .regex('/card="(?<text>[^"]+)|uuid="(?<value>[^"]+)/g'),
    ]  # fmt: skip


def _marks() -> list[AnnotationQuery]:
    xids = AnnotationQuery().name("XIDs").icon_color("red").use_value_for_time(True)
    xids.expr(f"{PICKED('gpu_xid_timestamp_seconds')} * 1000")
    xids.title_format("XID {{xid}}: {{meaning}}").text_format("{{uuid}}")
    changes = AnnotationQuery().name("Renumbering").icon_color("purple")
    changes.expr(f"increase({HERE('mapping_changes_total')}[2m]) > 0")
    changes.title_format("A GPU came, went or was renumbered")
    return [mark.datasource(DATASOURCE).enable(True) for mark in (xids, changes)]


def _headline() -> list[Panel]:
    about = newest(HERE("node_info"), "host, driver_version", "instance")
    down = f"sum({HERE('source_expected')} * (1 - {HERE('source_up')}))"
    mode = Style(words={"0": ("reading", "green"), "1": ("simulated", "blue"),
                        "2": ("paused", "orange"), "3": ("paused", "orange")})  # fmt: skip
    return [
        stat("Host", "The node's own name.", about, style.TEXT, label="{{host}}"),
        stat("Driver", "NVIDIA's driver.", about, style.TEXT, label="{{driver_version}}"),
        stat("Daemon", "Paused: it has let go of the driver, and reads nothing.",
             f"max(2 * {HERE('paused')} + {HERE('simulated')})", mode, empty="down"),
        stat("Sources down", "Those that ought to answer, such as NVML, DCGM or the kubelet.",
             down, style.FAILURES),
        stat("Conflicts", "Disagreements between the sources. gisagent list describes them.",
             f"max({HERE('mapping_conflicts')})", style.FAILURES),
        stat("Mean utilization", "Over the chosen cards.", f"avg({busy(PICKED)})", style.SHARE),
        stat("Power", "The chosen cards' draw.", f"sum({PICKED('gpu_power_watts')})", style.WATTS),
        stat("Energy", "In this time range, by the chosen cards that have a counter.",
             f"sum(increase({PICKED('gpu_energy_joules_total')}[$__range]))"
             f" / {style.JOULES_IN_KWH}", style.KWH),
    ]  # fmt: skip


def _map() -> Panel:
    labels = f"bus_id, name, {', '.join(NUMBERS.values())}"
    states = {"ok": "green", "hidden": style.GREY, "unresponsive": "red", "lost": "red"}
    cards = join(newest(HERE("gpu_info"), labels), newest(HERE("gpu_state"), "state"), "state")
    health = coded(HERE, "gpu_health", "state", list(style.HEALTH))
    numbers = (Label(title, name, width=11 * len(title) + 45) for title, name in NUMBERS.items())
    return table(
        "Which GPU is which",
        "Every number of every card. CUDA's and torch's are the daemon's own: inside a job, run "
        "gisagent list. A number that is not certain is left out.",
        [BUS_ID, *numbers, Label("Model", "name", width=210),
         Label("State", "state", style.named(states)),
         Value("Health", f"max by (uuid) ({health})", style.codes(style.HEALTH)),
         Label("UUID", "uuid", width=350), NODE],
        rows=cards, size=(24, 10), sort="PCI",
    )  # fmt: skip


def _health() -> list[Panel]:
    health = coded(PICKED, "gpu_health", "state", list(style.HEALTH))
    slowdown = coded(PICKED, "gpu_slowdown", "reason", list(style.SLOWDOWNS))
    cards, number = _numbered(PICKED("gpu_info")), Label("GPU", "number")
    began = f"{outer_join(problems(PICKED), cards, 'number')} or {problems(NO_CARD)}"
    xids = outer_join(last_xids(PICKED), cards, "number")
    return [
        timeline("Health", "The worst of each card's problems.",
                 {"GPU {{number}}": _by_card(health)}, style.codes(style.HEALTH)),
        timeline("Throttling", "The gravest reason for lower clocks. Power is normal at full load.",
                 {"GPU {{number}}": _by_card(slowdown)},
                 style.codes(style.SLOWDOWNS, zero=("none", "green"))),
        table("Problems", "One with no GPU is the node's. gisagent health has the next steps.",
              [number, Label("Severity", "severity", style.SEVERITIES), *PROBLEM,
               Value("Since", f"min without (instance, uuid) ({began})", style.AGO)],
              size=(12, 6), sort="Severity", empty="No problems"),
        table("XID errors", "The driver's error codes in this time range, and whom they blame.",
              [Value("Last seen", f"max without (instance) ({xids})", style.AGO), number,
               Label("XID", "xid"), Label("Cause", "cause", style.CAUSES),
               Label("Meaning", "meaning", width=280), UUID],
              size=(12, 6), sort="-Last seen", empty="No XIDs"),
    ]  # fmt: skip


def _reading(title: str, text: str, values: str, look: Style, limit: str | None = None) -> Panel:
    lines = {"GPU {{number}}": _by_card(values)}
    if limit:
        lines["lowest limit"] = f"min({PICKED(limit)})"
    return graph(title, text, lines, look, width=8, dashed=limit and "limit")


def _readings() -> list[Panel]:
    profiled = "Needs Hopper or later, or --dcgm-profiling."
    return [
        _reading("Utilization", "Share of time in which a kernel ran; under MIG, engine activity.",
                 busy(PICKED), style.SHARE),
        _reading("Power draw", "Board draw, against the power limit.", PICKED("gpu_power_watts"),
                 style.WATTS, "gpu_power_limit_watts"),
        _reading("Temperature", "Against the temperature at which the hardware slows down.",
                 PICKED("gpu_temperature_celsius"), style.CELSIUS,
                 "gpu_slowdown_temperature_celsius"),
        _reading("Memory in use", "Against the installed memory.", PICKED("gpu_memory_used_bytes"),
                 style.BYTES, "gpu_memory_total_bytes"),
        _reading("SM clock", "A busy card that is below others of its model is throttled.",
                 PICKED("gpu_sm_clock_hertz"), style.HERTZ),
        _reading("Memory temperature", "Only some cards have this sensor.",
                 PICKED("gpu_memory_temperature_celsius"), style.CELSIUS),
        _reading("SM activity", f"Share of the SMs that were busy. {profiled}",
                 PICKED("gpu_sm_activity_ratio"), style.SHARE),
        _reading("Tensor activity", f"Share of time in which the tensor cores worked. {profiled}",
                 PICKED("gpu_tensor_activity_ratio"), style.SHARE),
        _reading("Peak power", "The highest reading of each minute, which a scrape alone can miss.",
                 PICKED("gpu_peak_power_watts"), style.WATTS, "gpu_power_limit_watts"),
    ]  # fmt: skip


def _tenants() -> list[Panel]:
    def of_jobs(metric: str) -> str:
        return f"max by (uuid, job_id) ({HERE(f'job_gpu_{metric}')} and {holding(HERE)})"

    def of_slices(metric: str) -> str:
        return f"max by (uuid) ({HERE(f'mig_{metric}')})"

    jobs = newest(HERE("job_gpu_info"), "user", f"{CARD}, job_id")
    jobs = join(f"{jobs} and on ({CARD}, job_id) {holding(HERE)}", devices(HERE), "place")
    slices = join(newest(HERE("mig_info"), "profile, cuda_index"), devices(HERE), "place")
    return [
        table("Jobs", "Who holds each of the node's GPUs now.",
              [Label("GPU", "place"), JOB, Label("User", "user"),
               Value("Held for", of_jobs("held_seconds_total"), style.DURATION),
               Value("Memory", of_jobs("memory_used_bytes"), style.BYTES), UUID],
              rows=f"group without (instance) ({jobs})", size=(12, 8), sort="GPU"),
        table("MIG slices", "The node's slices, by their card's bus ID and their GPU instance.",
              [Label("Slice", "place", width=180), Label("Profile", "profile"),
               Label("CUDA", "cuda_index"),
               Value("Memory", of_slices("memory_used_bytes"), style.BYTES),
               Value("SM activity", of_slices("sm_activity_ratio"), style.SHARE), UUID],
              rows=f"group without (instance) ({slices})", size=(12, 8), sort="Slice"),
    ]  # fmt: skip


def _links() -> list[Panel]:
    def now(title: str, metric: str, look: Style = style.COUNT, *more: str) -> Value:
        return Value(title, f"max by (uuid) ({PICKED(f'gpu_{metric}', *more)})", look)

    def grown(title: str, metric: str, look: Style, *more: str) -> Value:
        counter = PICKED(f"gpu_{metric}_total", *more)
        return Value(title, f"round(sum by (uuid) (increase({counter}[$__range])))", look)

    def both_ways(link: str, unit: str, wrap: str = "{}") -> str:
        return " + ".join(wrap.format(PICKED(f"gpu_{link}_{way}_{unit}")) for way in ("tx", "rx"))

    return [
        table("Links and memory", "Errors of this time range. An idle card slows its PCIe link.",
              [Label("GPU", "number"), now("PCIe gen", "pcie_link_generation"),
               now("Best gen", "pcie_link_max_generation"), now("Lanes", "pcie_link_width"),
               now("Most lanes", "pcie_link_max_width"),
               grown("Replays", "pcie_replays", style.WARNINGS),
               now("NVLinks up", "nvlink_links_up"),
               grown("NVLink errors", "nvlink_errors", style.WARNINGS),
               grown("ECC corrected", "ecc_errors", style.WARNINGS, 'type="correctable"'),
               grown("ECC uncorrected", "ecc_errors", style.FAILURES, 'type="uncorrectable"'),
               now("Remap pending", "row_remap_pending", style.WARNINGS),
               now("Remap failed", "row_remap_failed", style.FAILURES), UUID],
              rows=f"group by (uuid, number) ({_numbered(PICKED('gpu_info'))})", size=(24, 10),
              sort="GPU"),
        _reading("PCIe traffic", "Both directions together.",
                 both_ways("pcie", "bytes_per_second"), style.BYTE_RATE),
        _reading("NVLink traffic", "Payload in both directions, over all links.",
                 both_ways("nvlink", "bytes_total", "rate({}[$__rate_interval])"), style.BYTE_RATE),
        _reading("Fan", "Intended speed, as a share of the rated maximum. Server cards have none.",
                 PICKED("gpu_fan_speed_ratio"), Style("percentunit", 0)),
    ]  # fmt: skip


def _daemon() -> list[Panel]:
    sources = newest(HERE("source_info"), "state, version, mode", "source")
    states = style.named({"up": "green", "absent": style.GREY, "down": "red"})
    errors = f"sum by (source, kind) (rate({HERE('errors_total')}[$__rate_interval])) * 60"
    return [
        table("Sources", "DCGM answers where it is, and NVML where it is not.",
              [Label("Source", "source"), Label("State", "state", states),
               Label("Version", "version"), Label("Mode", "mode"),
               Value("Readings", f"sum by (source) ({HERE('gpu_readings')})", style.COUNT)],
              rows=sources, size=(12, 8), sort="Source"),
        graph("Errors a minute", "Failed calls, timeouts, crashes and impossible values.",
              {"{{source}} {{kind}}": errors}, Style("short")),
    ]  # fmt: skip
