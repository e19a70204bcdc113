"""One round of readings: what is due, from NVML and DCGM, checked and merged."""

import math
import time
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field

from gisagent.model.field import Fields, NvmlGpm, NvmlText, scaled
from gisagent.model.gpu_map import Gpu
from gisagent.model.sighting import GpuState
from gisagent.model.snapshot import CardReply, Reading, Sample
from gisagent.node.child import ChildDiedError
from gisagent.node.dcgm import DcgmClient
from gisagent.node.nvml import NvmlClient
from gisagent.node.xids import XidCounts
from gisagent.util.threads import finishes

UNRESPONSIVE_SECONDS = 6
# Less than the 5 s for which a Slurm hook waits to hear from the daemon.
_SLOW_CARD_SECONDS = 4
# How much longer than NVML a round waits for DCGM.
_DCGM_SECONDS = 0.5
# A card may pass its power limit for a moment, but never by this factor.
_MAX_OVERSHOOT = 3
# A survey finds a card lost by this reading, so the others cannot bring it back.
_SIGN_OF_LIFE = "temperature_celsius"
# A reading is due a little early, or a jitter in the caller's ticks would skip a whole one.
_EARLY = 0.98
# A card at rest has no activity to tell of, and asking for that costs 2 ms.
_RESTING_SECONDS = 10


@dataclass
class _Card:
    """The sampler's state for one card, kept between rounds."""

    # When each group was last read: by cadence, and whether its readings are costly or optional.
    read_at: dict[tuple[float, bool], float] = field(default_factory=dict)
    rounds: int = 0
    detail: bool = False
    asked_at: float = 0
    nvml: Future[CardReply] | None = None
    dcgm: Future[dict[int, float]] | None = None
    # By the ID of a MIG GPU instance. The child answers it before `dcgm`.
    instances: Future[dict[int, dict[int, float]]] | None = None
    samples: dict[str, Sample] = field(default_factory=dict)
    # Limits that a reading has passed. They are read again at once: one may have been raised.
    doubted: set[str] = field(default_factory=set)


@dataclass
class SampledRound:
    samples: dict[str, Sample] = field(default_factory=dict)
    # Cards that this round found worse, or better, than the map has them.
    states: dict[str, tuple[GpuState, str | None]] = field(default_factory=dict)
    map_in_doubt: bool = False


class Sampler:
    def __init__(self, fields: Fields, dcgm: DcgmClient, xids: XidCounts, profiling: bool) -> None:
        self._fields, self._dcgm, self._xids = fields, dcgm, xids
        self._gpm = [name for name, row in fields.items() if isinstance(row.nvml, NvmlGpm)]
        self._optional = {name for name, row in fields.items() if row.optional}
        self._texts = {name for name, row in fields.items() if isinstance(row.nvml, NvmlText)}
        self._groups: dict[tuple[float, bool], list[str]] = {}
        for name, row in sorted(fields.items(), key=lambda item: item[1].cadence):
            self._groups.setdefault((row.cadence, row.costly or row.optional), []).append(name)
        self._dcgm_rows = {
            name: row.dcgm
            for name, row in fields.items()
            if row.dcgm and (profiling or not row.dcgm.profiling) and name not in self._texts
        }
        self._instance_rows = {
            name
            for name, row in self._dcgm_rows.items()
            if row.profiling and fields[name].per_slice
        }
        self._limits = {name: row.limited_by for name, row in fields.items() if row.limited_by}
        self._cards: dict[str, _Card] = {}
        self.errors: Counter[tuple[str, str]] = Counter()

    def forget(self) -> None:
        self._cards = {}

    def sample(
        self,
        nvml: NvmlClient,
        cards: Mapping[str, Gpu],
        detail: Collection[str],
        everything: bool,
        costly: bool,
        deadline: float,
        *,
        patient: bool = False,
        spare_energy: Collection[str] = (),
    ) -> SampledRound:
        """``patient``: the deadline is put off for a card whose last reply came, but too late."""
        for uuid in self._cards.keys() - cards.keys():
            if self._cards[uuid].detail:
                self._cards[uuid].detail = False
                nvml.rest(uuid)
        result, asked = SampledRound(), {}
        waiting = {uuid for uuid, card in self._cards.items() if card.nvml and not card.nvml.done()}
        # The cards that are free come first, so that no other card uses up their time.
        for uuid, gpu in sorted(cards.items(), key=lambda item: item[0] in waiting):
            card = self._cards.setdefault(uuid, _Card())
            if everything and card.nvml:
                # A job's first or last reading has no next round to make up for it.
                finishes(card.nvml, min(deadline, card.asked_at + UNRESPONSIVE_SECONDS))
            if card.nvml and not card.nvml.done():
                if nvml.stopped:  # No fault of the card's: its time starts anew.
                    card.asked_at, result.map_in_doubt = time.monotonic(), True
                elif time.monotonic() - card.asked_at > UNRESPONSIVE_SECONDS:
                    result.states[uuid] = "unresponsive", "a driver call for it does not return"
                continue
            # A late reply's readings are stale, and its XIDs still count. Everything is then
            # asked for again, so with the same deadline a slow card would never be read.
            if self._reply(uuid, card) and patient:
                deadline = max(deadline, time.monotonic() + _SLOW_CARD_SECONDS)
            energy = everything or (uuid in detail and uuid not in spare_energy)
            asked[uuid] = self._ask(nvml, gpu, card, uuid in detail, energy, everything, costly)
        for uuid in asked:
            if (reply := self._cards[uuid].nvml) and not finishes(reply, deadline):
                self.errors["nvml", "timeout"] += 1
                if time.monotonic() > deadline + 1:  # We were suspended, as with a whole job.
                    self._cards[uuid].asked_at = time.monotonic()
        dcgm_deadline = min(deadline, time.monotonic() + _DCGM_SECONDS)
        for uuid, (names, dcgm) in asked.items():
            # Where DCGM is the only source, it gets all the time there is.
            patience = dcgm_deadline if cards[uuid].index.nvml is not None else deadline
            values = self._dcgm_values(cards[uuid], names, dcgm, patience)
            self._merge(cards[uuid], names, values, result)
        return result

    def _ask(
        self,
        nvml: NvmlClient,
        gpu: Gpu,
        card: _Card,
        detail: bool,
        energy: bool,
        everything: bool,
        costly: bool,
    ) -> tuple[list[str], Future[dict[int, float]] | None]:
        uuid, now = str(gpu.uuid), time.monotonic()
        # Energy comes first, so that it is read as near to a job's start and end as can be.
        names = ["energy_joules"] if energy else []
        resting = _rests(card.samples.get(uuid))
        for (cadence, is_costly), group in self._groups.items():
            wait = max(cadence, _RESTING_SECONDS) if cadence and resting else cadence
            due = now >= card.read_at.get((cadence, is_costly), -math.inf) + wait * _EARLY
            if (due and costly) if is_costly else (due or everything):
                card.read_at[cadence, is_costly] = now
                names += group
        # GPM needs two samples, so a first round has no value to carry over.
        if detail or card.rounds == 1:
            names += self._gpm
        names = [name for name in dict.fromkeys([*names, *card.doubted]) if name in self._fields]
        card.doubted.clear()
        card.rounds, card.asked_at, card.detail = card.rounds + 1, now, detail
        card.nvml = nvml.read(uuid, names, detail) if gpu.index.nvml is not None else None
        if gpu.state == "lost" or not self._dcgm.connected or (card.dcgm and not card.dcgm.done()):
            return names, None
        ids = [self._dcgm_rows[name].id for name in names if name in self._dcgm_rows]
        own = [self._dcgm_rows[name].id for name in self._instance_rows.intersection(names)]
        card.instances = self._dcgm.read_instances(uuid, own) if own and gpu.mig else None
        card.dcgm = self._dcgm.read(uuid, ids)
        return names, card.dcgm

    def _reply(self, uuid: str, card: _Card) -> CardReply | None:
        future, card.nvml = card.nvml, None
        if future is None:
            return None
        if error := future.exception():
            self.errors["nvml", "crash" if isinstance(error, ChildDiedError) else "failure"] += 1
            return CardReply({})
        reply = future.result()
        if reply.xids is not None:
            self._xids.add_from_nvml(uuid, reply.xids, reply.listening_since, card.asked_at)
        return reply

    def _dcgm_values(
        self, gpu: Gpu, names: list[str], future: Future[dict[int, float]] | None, deadline: float
    ) -> dict[str, dict[str, float]]:
        """By the UUID of the card, or of one of its slices."""
        if future is None:
            return {}
        if not finishes(future, deadline) or future.exception():
            self.errors["dcgm", "failure" if future.done() else "timeout"] += 1
            return {}
        values = {str(gpu.uuid): self._in_our_units(names, future.result())}
        instances = self._cards[str(gpu.uuid)].instances
        if instances and instances.done() and not instances.exception():
            for part in gpu.mig:
                if part.gpu_instance_id is not None:
                    raw = instances.result().get(part.gpu_instance_id, {})
                    values[str(part.uuid)] = self._in_our_units(names, raw)
        return values

    def _in_our_units(self, names: list[str], raw: Mapping[int, float]) -> dict[str, float]:
        rows = ((name, self._dcgm_rows.get(name)) for name in names)
        return {name: scaled(raw[row.id], row.scale) for name, row in rows if row and row.id in raw}

    def _merge(
        self, gpu: Gpu, names: list[str], dcgm: dict[str, dict[str, float]], result: SampledRound
    ) -> None:
        uuid = str(gpu.uuid)
        card = self._cards[uuid]
        hung = card.nvml is not None and not card.nvml.done()
        reply = None if hung else self._reply(uuid, card)
        readings = dict(reply.readings) if reply else {}
        silent = any(not reading.values for reading in readings.values())
        result.map_in_doubt |= gpu.state == "ok" and reply is not None and (silent or not readings)
        lost = reply.lost if reply else None
        if gpu.state == "lost" and uuid in readings and _SIGN_OF_LIFE in readings[uuid].failed:
            lost = gpu.reason
        if lost:
            result.states[uuid] = "lost", lost
        elif uuid in readings and readings[uuid].values and gpu.state != "ok":
            result.states[uuid], result.map_in_doubt = ("ok", None), True
        samples = {}
        if not hung and not lost:
            for key, reading in {uuid: Reading({}, {}, None), **readings}.items():
                found = (("nvml", reading.values), ("dcgm", dcgm.get(key, {})))
                if sample := self._sample(card, key, names, reading, found):
                    samples[key] = sample
        card.samples = samples
        if uuid not in samples:
            card.read_at.clear()
        result.samples.update(samples)

    def _sample(
        self,
        card: _Card,
        uuid: str,
        names: list[str],
        reading: Reading,
        found: Iterable[tuple[str, Mapping[str, float]]],
    ) -> Sample | None:
        old = card.samples.get(uuid)
        values, sources = (dict(old.values), dict(old.sources)) if old else ({}, {})
        for name in names:
            values.pop(name, None)
            sources.pop(name, None)
        fresh: set[str] = set()
        for source, answer in found:
            for name, value in answer.items():
                if name in fresh and self._fields[name].prefers_nvml:
                    continue
                if self._fields[name].accepts(value):
                    values[name], sources[name] = value, source
                    fresh.add(name)
                elif value != 0:  # An impossible 0 is a card's way to say that it has no sensor.
                    self.errors[source, "invalid_value"] += 1
        extremes = dict(reading.extremes)
        for name, limit in self._limits.items():
            most = _MAX_OVERSHOOT * (values.get(limit) or math.inf)
            if name in extremes and extremes[name][1] > most:
                del extremes[name]
            if name in fresh and values[name] > most:
                del values[name]
                fresh.remove(name)
                self.errors[sources.pop(name), "invalid_value"] += 1
                card.doubted.add(limit)
        if not fresh:
            return None
        # A reading that DCGM gave in NVML's place has not failed.
        failed = (reading.failed | (old.failed.difference(names) if old else set())) - fresh
        optional = dict(old.optional) if old else {}
        # A text is a label: a read that fails must not start new series.
        for name in self._optional.intersection(names) - self._texts:
            optional.pop(name, None)
            if name in values:
                optional[name] = values.pop(name)
                del sources[name]
        return Sample(
            card.asked_at,
            values,
            sources,
            frozenset(fresh - self._optional),
            extremes,
            reading.processes,
            failed - self._optional,
            {**optional, **reading.texts},
        )


def _rests(sample: Sample | None) -> bool:
    return bool(sample and sample.processes == () and sample.values.get("utilization_ratio") == 0)
