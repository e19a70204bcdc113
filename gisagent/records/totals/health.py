"""A card's health over a job: every problem that it showed in it, however briefly."""

from collections.abc import Iterable, Mapping

from gisagent.health.evidence import Evidence
from gisagent.health.rules import BY_CODE, judge
from gisagent.health.xids import xid_problems
from gisagent.model.health import Health, Problem, health_of
from gisagent.model.sighting import GpuState
from gisagent.model.xid import XidKind
from gisagent.records.counts import SAMPLES

_ECC = "uncorrectable_ecc_errors"


class HealthTotals:
    def __init__(self) -> None:
        self._shown: dict[str, Problem] = {}

    def add(self, problems: Iterable[Problem]) -> None:
        for problem in problems:
            self._shown.setdefault(problem.code, problem)

    def over(
        self,
        state: GpuState,
        levels: Mapping[str, float],
        growth: Mapping[str, float],
        xids: Iterable[XidKind],
    ) -> Health:
        """The totals add what only the closing reading shows, or a state with no sample.

        ``levels``: each flag's highest value. ``growth``: each counter's, over the whole job.
        """
        totals = Evidence(
            state,
            {**levels, _ECC: growth.get(_ECC, 0)},
            # One recovery is a problem in any length of time. The other rules need a rate.
            {name: n for name, n in growth.items() if name.endswith("recovery_nvlink_errors")},
            lasting_slowdowns=int(levels.get("clock_event_reasons", 0)),
        )
        late = {p.code: p for p in judge(totals)[0] if BY_CODE[p.code].about_the_card}
        problems = (*(late | self._shown).values(), *xid_problems(xids))
        return health_of(problems, known=bool(growth.get(SAMPLES)))
