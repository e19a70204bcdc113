"""`gisagent exec`: become a command, on the GPUs that were asked for."""

from gisagent.cli.exec_options import Free, MinFreeMemory, Wait, Words, asked_gpus, require_command
from gisagent.cli.options import CACHE, NODE, options
from gisagent.cli.output import say
from gisagent.jobs.launch.pin import pin
from gisagent.jobs.launch.wrapper import become
from gisagent.mapping.selector import Selector
from gisagent.settings import Settings


@options(*NODE, *CACHE, "socket")
def command(
    settings: Settings,
    selector: Selector,
    words: Words,
    free: Free = None,
    min_free_memory: MinFreeMemory = None,
    wait: Wait = False,
) -> None:
    """Run a command on the GPUs that you name, or on free ones.

    The command sees only those GPUs, as cuda:0, cuda:1 and so on in the order asked. Exits as the
    command does, or 3 if too few GPUs are free.
    """
    require_command(words)
    pin(settings, asked_gpus(selector, free, min_free_memory, wait), say)
    become(words)
