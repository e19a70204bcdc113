"""How a card's energy is divided, so that the jobs' shares never sum to more than the card's."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice

from gisagent.model.gpu_map import Gpu
from gisagent.model.snapshot import GpuProcess, Snapshot
from gisagent.records.totals.claims import Claim

MAX_OTHERS = 8


@dataclass(frozen=True)
class Use:
    """One card's or slice's processes in one round."""

    gpu: Gpu
    # None where they cannot be listed.
    processes: tuple[GpuProcess, ...] | None

    def only(self, pids: Collection[int]) -> "Use":
        if not self.processes:
            return self
        return Use(self.gpu, tuple(process for process in self.processes if process.pid in pids))


@dataclass(frozen=True)
class Portion:
    """What is a job's on one GPU in one round."""

    card: str
    # None where the GPU's processes cannot be listed.
    own: Sequence[GpuProcess] | None
    # A few of the rest, for the record: all of them would cost each job the whole card.
    others: Sequence[GpuProcess]
    of_gpu: float
    of_card: float
    shared: bool
    # True if every process on the GPU is attributed to an owner.
    all_attributed: bool


@dataclass(frozen=True)
class Holder:
    """A job that records a GPU."""

    pids: Collection[int]
    # Of those that hold a GPU, the lowest standing pays for it while it idles.
    standing: int
    # It was given the GPU, so processes that cannot be attributed count as its own.
    allocated: bool
    # It counts processes that another job counts too, and takes nothing from the others.
    nested: bool = False


def uses_of(snapshot: Snapshot) -> dict[str, Use]:
    """By UUID. A process that is on a slice is not also on its card."""
    uses = {}
    for card in snapshot.map:
        on_slices: set[int] = set()
        for gpu in (*card.mig, card):
            sample = snapshot.samples.get(gpu.uuid or "")
            listed = sample.processes if sample else None
            if listed and gpu is not card:
                on_slices.update(process.pid for process in listed)
            elif listed and on_slices:
                listed = tuple(process for process in listed if process.pid not in on_slices)
            if gpu.uuid:
                uses[gpu.uuid] = Use(gpu, listed)
    return uses


def divide(
    use: Use, holders: Sequence[Holder], known: Collection[int], part_of_card: float
) -> list[Portion]:
    """Each holder's portion. ``known``: the PIDs whose owner is known."""
    listed = {process.pid: process for process in use.processes or ()}
    weights = _process_weights(listed.values())
    unattributed = [pid for pid in weights if pid not in known]
    # The unknown first, so that a record never takes a GPU for unused when it is not.
    by_interest = [*unattributed, *(pid for pid in weights if pid in known)]
    counted = [holder for holder in holders if not holder.nested]
    first = min((holder.standing for holder in counted), default=0)
    payers = sum(holder.standing == first for holder in counted)
    unclaimed = (sum(weights[pid] for pid in unattributed) if weights else 1.0) / max(payers, 1)
    card, portions = str(use.gpu.card_uuid), []
    for holder in holders:
        share = sum(weights.get(pid, 0.0) for pid in holder.pids)
        pays = holder.nested or holder.standing == first
        if pays and (holder.allocated or not weights):
            share += unclaimed
        others = list(islice((pid for pid in by_interest if pid not in holder.pids), MAX_OTHERS))
        stranger = len(weights) - len(unattributed) > sum(pid in weights for pid in holder.pids)
        # Rounding must not make a GPU that is all one job's look shared.
        share = round(share, 12)
        portions.append(
            Portion(
                card,
                None if use.processes is None else [listed[pid] for pid in holder.pids],
                [listed[pid] for pid in others],
                share,
                share * part_of_card,
                shared=stranger or (pays and payers > 1),
                all_attributed=not unattributed,
            )
        )
    return portions


def shares_of_one_job(
    snapshot: Snapshot, uuids: Collection[str], claims: Mapping[int, Claim]
) -> dict[str, float]:
    """The job's part of each GPU's card, for a recorder that knows of no other job."""
    uses = uses_of(snapshot)
    if ended := {pid for pid, claim in claims.items() if claim.ended}:
        listed = {process.pid for use in uses.values() for process in use.processes or ()}
        uses = {uuid: use.only(listed - ended) for uuid, use in uses.items()}
    parts, shares = parts_of_cards(uses, uuids), {}
    for uuid in uses.keys() & uuids:
        listed = {process.pid for process in uses[uuid].processes or ()}
        own = {pid for pid in listed & claims.keys() if claims[pid].ours}
        holder = Holder(own, standing=0, allocated=True)
        shares[uuid] = divide(uses[uuid], [holder], claims, parts[uuid])[0].of_card
    return shares


def _process_weights(processes: Iterable[GpuProcess]) -> dict[int, float]:
    """Each compute process's part of its GPU: by SM use, or equal where none is measured."""
    weights = {
        process.pid: use if 0 <= (use := process.sm_utilization_ratio or 0.0) <= 1 else 0.0
        for process in processes
        if process.compute
    }
    total = sum(weights.values())
    return {pid: use / total if total else 1 / len(weights) for pid, use in weights.items()}


def parts_of_cards(uses: Mapping[str, Use], held: Collection[str]) -> dict[str, float]:
    """Each GPU's part of its card: the slices that are held or used divide it by their size."""
    sizes = {uuid: _size(use.gpu) for uuid, use in uses.items() if use.processes or uuid in held}
    totals: Counter[str] = Counter()
    for uuid, size in sizes.items():
        totals[uses[uuid].gpu.parent_uuid or uuid] += size
    return {uuid: size / totals[uses[uuid].gpu.parent_uuid or uuid] for uuid, size in sizes.items()}


def _size(gpu: Gpu) -> int:
    # A MIG card itself stands for the processes whose slice is unknown.
    return min(part.memory_total_bytes or 1 for part in gpu.mig or (gpu,))
