"""Why a worker ended early, and whether that is the card's fault."""

import re
import signal

from gisagent.health.evidence import Evidence
from gisagent.health.rules import judge
from gisagent.model.report_results import Reason, Result, Verdict
from gisagent.model.sighting import BROKEN, GpuState
from gisagent.stress.engines import torch_advice
from gisagent.stress.worker.protocol import Exited, Failed

_DRAIN = "Look for an XID in dmesg and run again; replace the card if it happens again."

# The first that matches: (pattern, result, code, what happened, next step).
# fmt: off
_CAUSES: tuple[tuple[str, Result, str, str, str], ...] = (
    (r"error (209|218|22[123]|30[0-4]|999) in cuModuleLoad", "inconclusive", "no_jit",
     "the driver cannot compile gisagent's kernels",
     "Install the driver's libnvidia-ptxjitcompiler, unset CUDA_DISABLE_PTX_JIT, and point "
     "CUDA_CACHE_PATH at a folder that you can write; or use --engine torch."),
    ("builtin engine needs", "inconclusive", "unsupported", "this load cannot run here",
     "Use --engine torch."),
    ("peer mapping resources|peer access is not supported", "inconclusive", "unsupported",
     "these cards cannot reach each other", "Select fewer GPUs."),
    ("UnsupportedError|_scaled_mm|NOT_SUPPORTED|not implemented for", "inconclusive",
     "unsupported", "this load cannot run here", "Change --dtype, --size, --units or --memory."),
    ("no kernel image|invalid device function|ARCH_MISMATCH|PTX", "inconclusive", "no_kernel",
     "this torch has no kernels for this card",
     "Install a torch built for this card, name one with --python, or use --engine builtin."),
    ("error 802|system not yet initialized", "inconclusive", "fabric_manager",
     "CUDA waits for the NVSwitch fabric manager",
     "Start it: systemctl start nvidia-fabricmanager."),
    ("not compiled with CUDA", "inconclusive", "no_torch", "this torch is a CPU build",
     "Install a CUDA build of torch, or name one with --python."),
    ("driver.*(too old|insufficient)|error 80[34]", "inconclusive", "driver_too_old",
     "the driver does not match this CUDA version",
     "Reboot if the driver was upgraded. If torch is the cause, install one for an older CUDA."),
    (r"out of memory|ALLOC_FAILED|error 2\b", "inconclusive", "out_of_memory",
     "the card's memory ran out",
     "Lower --memory or --size, or end the other processes on the card."),
    (r"busy or unavailable|error 46\b", "inconclusive", "busy",
     "the card accepts no more processes",
     "Wait for its other process to end: the card is in an exclusive compute mode."),
    ("launch timed out|error 702", "inconclusive", "watchdog",
     "the display's watchdog ended a kernel", "Close what else uses the card, or lower --size."),
    ("uncorrectable|launch failure|illegal (memory|instruction)|misaligned|EXECUTION_FAILED"
     "|hardware stack|invalid program counter|contained|or a hardware error|shared address space"
     r"|unknown error|error (214|220|226|700|71[4-9]|999)\b", "fail", "cuda_error",
     "the card raised an error under load", _DRAIN),
)
# fmt: on


def ended(result: Result, code: str, message: str, next_step: str) -> Verdict:
    return Verdict(result, (Reason(code, message, next_step),))


def broken(state: GpuState) -> Verdict:
    """In the recorder's own words, so that a verdict says it once."""
    problem = judge(Evidence(state))[0][0]
    return ended("fail", problem.code, problem.message, problem.next_step)


def unread(state: GpuState) -> Verdict:
    """A card that gives no readings may have errors or heat that nobody sees."""
    if state in BROKEN:
        return broken(state)
    message = "it gives no readings, so its errors and temperature are unknown"
    step = "Run `gisagent doctor`. A container may have lost access to its GPUs: restart it."
    return ended("inconclusive", "unread", message, step)


def hung(seconds: float) -> Verdict:
    return ended("fail", "hang", f"the card finished no work for {seconds:.0f} s", _DRAIN)


def interrupted() -> Verdict:
    return ended("inconclusive", "interrupted", "it was interrupted", "Run it again.")


def suspended(seconds: float) -> Verdict:
    message = f"its worker was suspended for {seconds:.0f} s"
    return ended("inconclusive", "interrupted", message, "Run it again.")


def never_started(seconds: float) -> Verdict:
    message = f"CUDA or torch did not start within {seconds:.0f} s"
    return ended("inconclusive", "no_start", message, "Run `gisagent doctor`, and read dmesg.")


def explain(message: Failed | Exited, started: bool) -> Verdict:
    """Why a worker ended, or could not do as told. ``started`` once the engine had done work."""
    # torch adds advice on later lines that would match the wrong pattern.
    line = message.text.strip().partition("\n")[0]
    detail = line.removeprefix("UnsupportedError: ").removeprefix("CudaError: ")[:300]
    if isinstance(message, Exited):
        how = f"the worker {_exit_words(message.status)}" + (f": {detail}" if detail else "")
        step = "Look in dmesg for the OOM killer or an XID. If it is torch, use --engine builtin."
        return ended("inconclusive", "worker_died", how, step)
    if message.stage == "late":
        step = "Put torch on a faster disk, or use --engine builtin."
        return ended("inconclusive", "no_start", f"torch is too slow: {detail}", step)
    if message.stage == "import":
        step = torch_advice(message.python)
        return ended("inconclusive", "no_torch", f"torch cannot be imported: {detail}", step)
    # Until a first product has come out, this is as likely a cuBLAS that does not suit torch.
    if not started and "EXECUTION_FAILED" in detail:
        step = "Check LD_LIBRARY_PATH for another CUDA's cuBLAS, or try another torch."
        return ended("inconclusive", "worker_error", f"cuBLAS did not start: {detail}", step)
    for pattern, result, code, what, step in _CAUSES:
        # A card is never failed before it has had work to do.
        if re.search(pattern, line, re.IGNORECASE) and (result, message.stage) != ("fail", "start"):
            return ended(result, code, f"{what}: {detail}", step)
    if message.stage == "run":
        return ended("inconclusive", "worker_error", f"the load stopped: {detail}", _DRAIN)
    step = "Run `gisagent doctor`, and look in dmesg."
    return ended("inconclusive", "no_cuda", f"CUDA did not start: {detail}", step)


def may_be_the_card(failure: Failed) -> bool:
    """Of an error as torch starts: True for a CUDA error that the software does not explain."""
    line = failure.text.strip().partition("\n")[0]
    code = explain(Failed("run", line), started=False).reasons[0].code
    unexplained = code == "worker_error" and "CUDA error" in line and "CUBLAS" not in line
    return failure.stage in ("start", "run") and (code == "cuda_error" or unexplained)


def _exit_words(status: int) -> str:
    if status < 0:
        return f"was ended by a signal ({signal.strsignal(-status)})"
    return f"exited with status {status}"
