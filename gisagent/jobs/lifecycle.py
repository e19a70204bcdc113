"""The life of a recorder, from opening the node to the clean-up. Every recorder goes through it."""

import contextlib
import importlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

from gisagent.health.watched_node import WatchedNode
from gisagent.jobs.identity import slurm_job_id
from gisagent.jobs.plan import Plan
from gisagent.jobs.selection import job_gpus
from gisagent.model.gpu_map import Gpu
from gisagent.model.snapshot import Snapshot
from gisagent.node.node import Node
from gisagent.util.errors import GisagentError
from gisagent.util.threads import in_background

if TYPE_CHECKING:
    from gisagent.jobs.recorder import Recorder


@contextlib.contextmanager
def recording(
    plan: Plan,
    warn: Callable[[str], None],
    *,
    choose: Callable[[Node, Plan], tuple[Gpu, ...]] = job_gpus,
    on_snapshot: Callable[[Snapshot], None] | None = None,
) -> Iterator["Recorder"]:
    """A recorder that has taken its first reading. The block calls `Recorder.stop`.

    If it does not, the record is left incomplete. Leaving the block can wait for a slow DCGM
    engine, so show the result inside it.
    """
    # A cached map holds for one cgroup, so a new Slurm job finds none. Not looking lets the
    # sources be asked side by side.
    settings = replace(plan.settings, no_cache=True) if slurm_job_id() else plan.settings
    with WatchedNode(settings, embed_dcgm=settings.dcgm_group) as node:
        # The code of the totals and of the health rules loads while we wait for the driver.
        in_background(_load, "gisagent.jobs.recorder", "gisagent.health.monitor")
        gpus = choose(node, plan)
        from gisagent.jobs.recorder import Recorder

        recorder = Recorder(node, plan, gpus, warn, on_snapshot)
        try:
            recorder.start()
            if not settings.dcgm_group:  # A group says by itself why it cannot be made.
                try:
                    node.require_named_engine()
                except GisagentError as error:
                    warn(str(error))
            yield recorder
        finally:
            recorder.close()


def _load(*modules: str) -> None:
    for name in modules:
        importlib.import_module(name)
