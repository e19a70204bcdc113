"""What `list --verify` and `list --benchmark` add to the map."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from gisagent.cli.map_table import aligned
from gisagent.cli.output import say, warn
from gisagent.jobs.identity import identify
from gisagent.jobs.plan import Plan
from gisagent.mapping.selector import Selector
from gisagent.model.gpu_map import GpuMap
from gisagent.model.report import Report
from gisagent.model.report_results import BenchResult, Rate
from gisagent.node.node import Node
from gisagent.stress import bench
from gisagent.stress.session import Session
from gisagent.stress.targets import label, place
from gisagent.stress.verify import Verification
from gisagent.stress.verify import verify as verify_indices
from gisagent.util.text import printable
from gisagent.util.typed_json import encode


@dataclass
class Extras:
    # By JSON key, then by UUID.
    columns: dict[str, dict[str, object]] = field(default_factory=dict)
    text: str = ""
    exit_code: int = 0
    benchmark: Report | None = None

    def added_to(self, document: dict[str, Any]) -> dict[str, Any]:
        def extended(gpu: dict[str, Any]) -> dict[str, Any]:
            added = {key: column.get(gpu["uuid"]) for key, column in self.columns.items()}
            slices = {"mig": [*map(extended, gpu["mig"])]} if "mig" in gpu else {}
            return {**gpu, **slices, **added}

        return {**document, "gpus": [*map(extended, document["gpus"])]}


def gather(node: Node, *, verify: bool, benchmark: bool) -> Extras:
    extras, gpu_map = Extras(), node.map()
    if verify:
        found = verify_indices(node)
        extras.columns["verification"] = {uuid: encode(each) for uuid, each in found.items()}
        extras.text += _verification_text(gpu_map, found)
        results = {each.result for each in found.values()}
        extras.exit_code = 1 if "mismatch" in results else 3 if "unknown" in results else 0
    if benchmark:
        sound = {gpu.uuid for gpu in gpu_map.devices() if gpu.state == "ok"}
        plan = Plan(node.settings, identify(kind="bench"), Selector())
        with Session(plan, warn).open() as session:
            extras.benchmark = report = bench.run_bench(session, lambda step: say("bench", step))
        measured = {gpu.uuid: gpu.bench for gpu in report.gpus if gpu.uuid and gpu.bench}
        scores = bench.scores(measured)
        extras.columns["benchmark"] = {
            uuid: {**encode(result), "score": scores.get(uuid)} for uuid, result in measured.items()
        }
        extras.text += _benchmark_text(gpu_map, measured, scores)
        _warn_of_trouble(session, report)
        # A card that was lost already is in the list, and `list` does not fail for that.
        if any(g.verdict and g.verdict.result == "fail" and g.uuid in sound for g in report.gpus):
            extras.exit_code = 1
        elif not measured:
            extras.exit_code = extras.exit_code or 3
    extras.text = extras.text.strip("\n")
    return extras


def _verification_text(gpu_map: GpuMap, found: Mapping[str, Verification]) -> str:
    lines = []
    for uuid, each in sorted(found.items(), key=lambda item: item[1].torch_index or 0):
        gpu = gpu_map.find(uuid)
        proof = "by its UUID and by allocation" if each.torch_uuid else "by allocation"
        outcome = f"{each.result}: {each.reason}" if each.reason else f"{each.result} {proof}"
        lines.append(
            printable(f"cuda:{each.torch_index} is {label(gpu) if gpu else uuid}: {outcome}")
        )
    if any(each.result != "confirmed" for each in found.values()):
        lines.append("Try again with --force-detection; until it agrees, select GPUs by UUID.")
    return "\n" + "\n".join(lines) + "\n"


def _benchmark_text(
    gpu_map: GpuMap, results: Mapping[str, BenchResult], scores: Mapping[str, float]
) -> str:
    def figure(rate: Rate | None, unit: float) -> str:
        return "-" if rate is None else f"{rate.value / unit:.1f}"

    dtypes = dict.fromkeys(dtype for each in results.values() for dtype in each.flops_per_second)
    rows = [["GPU", "score", *dtypes, "memory", "to GPU", "to host"]]
    for gpu in gpu_map.devices():
        if result := results.get(uuid := gpu.uuid or ""):
            copies = (
                result.memory_bytes_per_second,
                result.host_to_device_bytes_per_second,
                result.device_to_host_bytes_per_second,
            )
            rows.append(
                [
                    place(gpu),
                    f"{scores[uuid]:.0f}" if uuid in scores else "-",
                    *(figure(result.flops_per_second.get(dtype), 1e12) for dtype in dtypes),
                    *(figure(rate, 1e9) for rate in copies),
                ]
            )
    return (
        "\n".join(["", *aligned(rows), "Compute in TFLOP/s, copies in GB/s.", ""])
        if results
        else ""
    )


def _warn_of_trouble(session: Session, report: Report) -> None:
    gpu_runs = {gpu_run.uuid: gpu_run for gpu_run in session.gpu_runs}
    for gpu in report.gpus:
        gpu_run = gpu_runs.get(gpu.uuid or "")
        if gpu_run and gpu.verdict and not gpu_run.target.skipped:
            for reason in (*gpu.verdict.reasons, *gpu.verdict.warnings):
                if reason not in gpu_run.target.warnings:  # The session has said those.
                    warn(f"{label(gpu_run.gpu)}: {reason.message}. {reason.next_step}")
