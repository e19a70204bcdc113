from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import settings as hypothesis_settings
from hypothesis import strategies as st

from gisagent.mapping.reconcile import reconcile
from gisagent.mapping.slurm import with_slurm_indices
from gisagent.model.bus_id import BusId
from gisagent.model.sighting import Sighting, SourceStatus, Survey

UP = SourceStatus("up")
SOURCES = ("nvml", "nvidia_smi", "cuda", "dcgm", "minor")


def bus(card):
    return BusId.of(card // 4 * 0x10000, 0x10 + card % 4, 0)


def uuid(card):
    return f"GPU-{card:08x}-0000-0000-0000-000000000000"


def seen(source, index, card, **more):
    return replace(Sighting(source, index, bus(card), uuid(card), "GPU"), **more)


def joined(*sightings):
    names = {"nvml", *(s.source for s in sightings)}
    return reconcile({n: Survey(UP, tuple(s for s in sightings if s.source == n)) for n in names})


@st.composite
def nodes(draw):
    """Every source with its own order; some cards hidden, some lost, some sources absent."""
    cards = range(draw(st.integers(1, 8)))
    fate = [draw(st.sampled_from(["ok", "ok", "ok", "hidden", "lost"])) for _ in cards]
    truth, surveys = {}, {}
    for source in draw(st.sets(st.sampled_from(SOURCES), min_size=1).map(sorted)):
        known = [c for c in cards if source in ("dcgm", "minor") or fate[c] != "hidden"]
        sightings = []
        for index, card in enumerate(draw(st.permutations(known))):
            truth[source, card] = index
            sighting = seen(source, index, card)
            if source == "minor" and fate[card] == "hidden":
                sighting = replace(sighting, state="hidden")
            if fate[card] == "lost" and source == "nvml":
                sighting = Sighting("nvml", index, None, None, state="lost")
            if fate[card] == "lost" and source == "nvidia_smi":
                sighting = replace(sighting, uuid=None, state="lost")
            if fate[card] != "lost" or source != "cuda":
                sightings.append(sighting)
        surveys[source] = Survey(UP, tuple(draw(st.permutations(sightings))))
    return fate, truth, surveys


@hypothesis_settings(max_examples=600)
@given(nodes())
def test_no_index_ever_lands_on_the_wrong_card(node):
    fate, truth, surveys = node
    gpu_map = reconcile(surveys)
    assert gpu_map.conflicts == ()
    for card, state in enumerate(fate):
        rows = [gpu for gpu in gpu_map if gpu.bus_id == bus(card)]
        assert len(rows) <= 1
        for gpu in rows:
            assert gpu.uuid in (None, uuid(card))
            assert gpu.index.torch == gpu.index.cuda
            for source in SOURCES:
                allowed = {truth.get((source, card))} | ({None} if state == "lost" else set())
                assert getattr(gpu.index, source) in allowed
        if state == "ok":
            assert rows[0].state == "ok" or surveys.keys() <= {"dcgm", "minor"}
    if {"nvml", "minor"} <= surveys.keys():
        assert [gpu.state for gpu in gpu_map] == fate


@given(st.data(), st.integers(1, 8), st.sampled_from(["nvml", "minor"]))
def test_a_slurm_index_is_right_or_unknown(data, count, slurm_follows):
    minors = data.draw(st.permutations(range(count)))
    slurm = minors if slurm_follows == "minor" else list(range(count))
    mine = sorted(data.draw(st.sets(st.integers(0, count - 1), min_size=1)))
    gpu_map = joined(
        *(seen("nvml", index, card) for index, card in enumerate(mine)),
        *(
            seen("minor", minors[card], card, state="ok" if card in mine else "hidden")
            for card in range(count)
        ),
    )
    numbered = with_slurm_indices(gpu_map, None, sorted(slurm[card] for card in mine))
    for card, gpu in enumerate(numbered):
        assert gpu.index.slurm in (None, slurm[card])
    if len(mine) == 1:
        assert numbered[mine[0]].index.slurm == slurm[mine[0]]


def test_another_card_at_the_same_address_is_a_conflict_and_gives_no_number():
    gpu_map = joined(seen("nvml", 0, 0), seen("dcgm", 5, 0, uuid=uuid(9)))
    assert [(gpu.uuid, gpu.index.dcgm) for gpu in gpu_map] == [(uuid(0), None)]
    assert uuid(9) in gpu_map.conflicts[0].message


def test_one_card_at_two_addresses_is_a_conflict_and_gives_no_number():
    gpu_map = joined(seen("nvml", 0, 0), seen("dcgm", 5, 0, bus_id=bus(1)))
    assert [gpu.index.dcgm for gpu in gpu_map] == [None]
    assert gpu_map.conflicts[0].source == "dcgm"


def test_a_number_that_a_source_gives_twice_goes_to_neither_card():
    gpu_map = joined(seen("nvml", 0, 0), seen("nvml", 1, 1), seen("dcgm", 3, 0), seen("dcgm", 3, 1))
    assert [gpu.index.dcgm for gpu in gpu_map] == [None, None]
    assert len(gpu_map.conflicts) == 2


def test_minors_that_disagree_are_a_conflict():
    gpu_map = joined(seen("nvml", 0, 0, minor=1), seen("minor", 2, 0))
    assert gpu_map[0].index.minor is None
    assert gpu_map.conflicts[0].source == "minor"


def test_a_swapped_card_is_not_held_against_its_successor():
    gpu_map = joined(seen("nvml", 0, 0), seen("earlier", None, 0, uuid=uuid(7)))
    assert [gpu.uuid for gpu in gpu_map] == [uuid(0)]
    assert gpu_map.conflicts == ()


@pytest.mark.case("I11")
def test_a_card_lost_before_anyone_saw_it_keeps_a_row_without_a_uuid():
    gpu_map = joined(seen("nvml", 0, 0), Sighting("nvml", 1, None, None, state="lost"))
    assert [(g.uuid, g.state, g.index.nvml) for g in gpu_map] == [
        (uuid(0), "ok", 0),
        (None, "lost", 1),
    ]
