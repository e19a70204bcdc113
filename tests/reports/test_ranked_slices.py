"""Slices share their card's power limit, so a ranking holds only those that had the same room."""

from dataclasses import replace

from gisagent.reports.ranking import rank
from gisagent.reports.render import render
from tests.reports.results import judged, stress

SLICE = "NVIDIA H200 MIG 1g.18gb"


def sliced(host, *rates, **changes):
    results = [{**stress(rate), "parent_uuid": f"GPU-{host}", **changes} for rate in rates]
    return judged(host, results, model=SLICE, id=host)


def test_a_slice_is_no_outlier_for_sharing_its_card_with_more_slices():
    reports = [*(sliced(f"one{n}", 100) for n in range(4)), sliced("three", 80, 80, 60)]
    alone, together = rank(reports, 10)
    assert (alone.layout, together.layout) == ((SLICE,), (SLICE,) * 3)
    assert [card.value for card in alone.cards + together.cards if card.outlier] == [60e12]
    assert f"Ranking of {SLICE} (3 slices loaded on each card)," in render(reports, "text")


def test_a_slice_beside_a_strangers_work_on_its_card_is_not_ranked():
    reports = [*(sliced(f"one{n}", 100) for n in range(3)), sliced("crowded", 70, shared=True)]
    [ranking] = rank(reports, 10)
    assert {card.host for card in ranking.cards} == {"one0", "one1", "one2"}
    whole = [replace(r, gpus=(replace(r.gpus[0], parent_uuid=None),)) for r in reports[:3]]
    assert rank(whole, 10)[0].layout == ()


def test_the_title_names_the_slices_of_a_mixed_layout():
    report = sliced("mixed", 100, 300)
    small, large = report.gpus
    report = replace(report, gpus=(small, replace(large, name="NVIDIA H200 MIG 3g.71gb")))
    others = [replace(report, job=replace(report.job, id=n), run_ids=(n,)) for n in "abc"]
    others = [
        replace(r, gpus=tuple(replace(g, host=r.job.id, uuid=g.uuid + r.job.id) for g in r.gpus))
        for r in others
    ]
    assert "(1g.18gb + 3g.71gb loaded on each card)" in render(others, "text")
