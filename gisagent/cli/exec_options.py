"""The options that `exec` and `job run` share: the command, and the GPUs that it gets."""

from typing import TYPE_CHECKING, Annotated

import typer

from gisagent.mapping.selector import Selector
from gisagent.util import parsers
from gisagent.util.errors import UsageError

if TYPE_CHECKING:
    from gisagent.jobs.launch.free import Wanted

Words = Annotated[list[str], typer.Argument(metavar="COMMAND...", help="The command, after --.")]
Free = Annotated[
    str | None,
    typer.Option("--free", metavar="N", help="Run on N free GPUs: idle, not failing, and yours."),
]
MinFreeMemory = Annotated[
    str | None,
    typer.Option(
        "--min-free-memory", metavar="SIZE", help="With --free: memory that each needs, as 20G."
    ),
]
Wait = Annotated[bool, typer.Option("--wait", help="With --free: wait until enough are free.")]


def require_command(words: list[str]) -> None:
    if not words[0]:
        raise UsageError("the command is empty. Write it after --, as in: -- python train.py")


def asked_gpus(
    selector: Selector, free: str | None, min_free_memory: str | None, wait: bool
) -> "Selector | Wanted":
    if free is None:
        if min_free_memory is not None or wait:
            flag = "--wait" if wait else "--min-free-memory"
            raise UsageError(f"{flag} goes with --free N. A GPU that you name is taken as it is.")
        if not selector:
            raise UsageError(
                "say which GPUs to use: a selector such as --nvidia-smi 1, or --free 1."
            )
        return selector
    if selector:
        raise UsageError("--free chooses the GPUs itself. Leave out either it or the selector.")
    # Imported late: the start-up of a plain `job run` is added to the user's job.
    from gisagent.jobs.launch.free import Wanted

    memory = "0" if min_free_memory is None else min_free_memory
    return Wanted(
        parsers.named("--free", parsers.positive_count, free),
        parsers.named("--min-free-memory", parsers.size, memory),
        wait,
    )
