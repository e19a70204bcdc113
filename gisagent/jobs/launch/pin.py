"""Gives the coming command its GPUs, for `gisagent exec` and `job run --pin`.

The driver is asked in a forked child. So this process, which becomes the command or forks it,
gains no thread, child or descriptor.
"""

import contextlib
import os
import pickle
import signal
from collections.abc import Callable, Sequence
from typing import TypeVar

from gisagent.jobs.launch.forks import fork_helper, reserve_standard_descriptors
from gisagent.jobs.launch.free import Candidate, Look, Wanted, choose_free, look_at_node
from gisagent.jobs.launch.reservations import Reservations
from gisagent.mapping.allocation import VISIBLE, allocation, short_uuid, title, why_not_ours
from gisagent.mapping.selector import Selector
from gisagent.model.gpu_map import Gpu, GpuMap
from gisagent.settings import Settings
from gisagent.util.errors import GisagentError, UnavailableError, UsageError

T = TypeVar("T")


def pin(settings: Settings, asked: Selector | Wanted, say: Callable[[str, str], None]) -> list[str]:
    """Choose and reserve the GPUs, and put their UUIDs in CUDA_VISIBLE_DEVICES. Returns those."""
    reserve_standard_descriptors()
    # Ctrl-C during the wait ends us as it would end the command.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    reservations = Reservations(settings)
    chosen: Sequence[Candidate]
    if isinstance(asked, Wanted):

        def look() -> Look:
            return _in_child(lambda: look_at_node(settings, asked))

        chosen = choose_free(look, asked, reservations, say, reserve=True)
    else:
        seen = _in_child(lambda: _look_up(settings, asked))
        chosen = seen.candidates
        for warning in seen.warnings:
            say("warning", warning)
        try:
            reservations.share(str(each.gpu.uuid) for each in chosen)
        except UnavailableError as error:
            say("warning", f"{error}\nAnother caller's --free may pick the same GPU.")
    if os.isatty(2):
        mark = " (simulated)" * settings.simulated
        lines = (f"cuda:{number} = {each.title}{mark}" for number, each in enumerate(chosen))
        say("gisagent", "\n".join(lines))
    uuids = [str(each.gpu.uuid) for each in chosen]
    os.environ[VISIBLE] = ",".join(uuids)
    return uuids


def named_gpus(gpu_map: GpuMap, selected: Sequence[Gpu]) -> Look:
    """The selected GPUs as they are, busy or not, if all are in the caller's allocation."""
    ours = allocation(gpu_map)
    gpus = list(dict.fromkeys(_runnable(gpu_map, gpu, ours) for gpu in selected))
    if not gpus:
        raise UnavailableError("the selector gives no GPU. `gisagent list` shows them all.")
    warnings = [
        f"{title(gpu_map, gpu)} is {gpu.state}: {gpu.reason}." for gpu in gpus if gpu.state != "ok"
    ]
    if len(gpus) > 1 and any(gpu.parent_uuid for gpu in gpus):
        warnings.append("CUDA may give a program one MIG slice, and none of the other GPUs.")
    return Look(tuple(Candidate(gpu, title(gpu_map, gpu)) for gpu in gpus), tuple(warnings))


def _runnable(gpu_map: GpuMap, gpu: Gpu, ours: Sequence[Gpu]) -> Gpu:
    name = title(gpu_map, gpu)
    if gpu.uuid is None:
        cause = gpu.reason or "the driver does not give it"
        raise UnavailableError(f"the UUID of {name} is unknown: {cause}. Choose another GPU.")
    if gpu.mig_enabled and not gpu.mig:
        raise UnavailableError(f"{name} is in MIG mode and has no slices. Choose another GPU.")
    parts = [part for part in gpu.mig or (gpu,) if part in ours]
    if not parts:
        raise UnavailableError(f"cannot use {name}: {why_not_ours(gpu_map, gpu)}.")
    if len(parts) > 1:
        slices = ", ".join(f"{short_uuid(part)} ({part.profile})" for part in parts)
        raise UsageError(
            f"{name} is cut into MIG slices, and a program runs on one of them.\n"
            f"Use --free 1, or name one with --uuid: {slices}."
        )
    return parts[0]


def _look_up(settings: Settings, selector: Selector) -> Look:
    from gisagent.jobs.selection import choose
    from gisagent.node.node import Node

    with Node(settings) as node:
        node.require_named_engine()
        return named_gpus(node.map(), choose(node, selector))


def _in_child(work: Callable[[], T]) -> T:
    """The result of ``work``, from a child that has ended by now."""
    was_pending = signal.SIGCHLD in signal.sigpending()
    try:
        reading, writing = os.pipe()
        pid = fork_helper(lambda: _answer(work, writing), "gisagent-choose", keep=[writing])
    except OSError as error:
        raise UnavailableError(
            f"cannot look at the GPUs: {error.strerror}. Check `ulimit -u` and `ulimit -n`."
        ) from None
    os.close(writing)
    with open(reading, "rb") as pipe:
        data = pipe.read()
    # Where SIGCHLD is ignored, the kernel reaps the child itself.
    with contextlib.suppress(ChildProcessError):
        os.waitpid(pid, 0)
    if not was_pending:
        # Where it is blocked, the command would inherit our child's signal.
        signal.sigtimedwait([signal.SIGCHLD], 0)
    try:
        answer: T | GisagentError = pickle.loads(data)
    except (EOFError, pickle.UnpicklingError):
        answer = UnavailableError("the process that looks at the GPUs was killed. Try again.")
    if isinstance(answer, GisagentError):
        raise answer
    return answer


def _answer(work: Callable[[], object], descriptor: int) -> None:
    from gisagent.node import spawn

    spawn.start_early(spawn.COLLECTOR)
    try:
        answer = work()
    except GisagentError as error:
        answer = error
    except Exception as error:
        cause = f"{type(error).__name__}: {error}"
        answer = UnavailableError(f"cannot look at the GPUs: {cause}. Run `gisagent doctor`.")
    with open(descriptor, "wb") as pipe:
        pickle.dump(answer, pipe)
