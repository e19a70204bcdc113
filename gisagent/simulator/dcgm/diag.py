"""Simulates DCGM's diagnostic: what each test finds, in the reply of DCGM 3 or of DCGM 4."""

from collections.abc import Mapping

from gisagent.simulator.dcgm.structs import Struct
from gisagent.simulator.simulation import Simulation
from gisagent.simulator.spec import Card
from gisagent.sources.dcgm.diag_reply import CARD_TESTS_3, FIRST_LEVEL, SOFTWARE_TESTS_3

_PASS, _SKIP, _WARN, _FAIL, _NOT_RUN = range(5)
_RESULTS = {"pass": _PASS, "skip": _SKIP, "warn": _WARN, "fail": _FAIL}
_MAX_CARDS = 32


def diag_reply(
    simulation: Simulation, version: str, cards: Mapping[int, Card], level: int
) -> Struct:
    due = [test for test, first in FIRST_LEVEL.items() if first <= level]
    build = _reply_3 if version.startswith("3.") else _reply_4
    return build(simulation, cards, due)


def _finding(simulation: Simulation, card: Card, test: str) -> Struct:
    """What one test finds on one card, in the layout of DCGM 3."""
    for fault in simulation.faults("dcgm_diag", card.uuid):
        wanted = fault.details.get("test") or "software"
        # DCGM 3 reports the parts of the test that DCGM 4 calls "software".
        if wanted == test or (wanted, test) == ("software", "page_retirement"):
            result = _RESULTS.get(str(fault.details.get("result")), _FAIL)
            message = str(fault.details.get("message") or "A simulated finding.")
            if result in (_PASS, _SKIP):
                return Struct(result=result, error=[], info=message)
            error = Struct(code=fault.details.get("code") or 1, msg=message)
            return Struct(result=result, error=[error], info="")
    return Struct(result=_PASS, error=[], info="")


def _reply_3(simulation: Simulation, cards: Mapping[int, Card], due: list[str]) -> Struct:
    not_run = Struct(result=_NOT_RUN, error=[], info="")
    software = [
        not_run
        if test == "cuda_toolkit_library"
        else max((_finding(simulation, c, test) for c in cards.values()), key=lambda f: f.result)
        for test in SOFTWARE_TESTS_3
    ]
    per_card = [
        Struct(
            gpuId=n,
            results=[
                _finding(simulation, cards[n], test) if n in cards and test in due else not_run
                for test in CARD_TESTS_3
            ],
        )
        for n in range(max(_MAX_CARDS, *cards) + 1)
    ]
    return Struct(
        levelOneTestCount=len(software), levelOneResults=software, perGpuResponses=per_card
    )


def _reply_4(simulation: Simulation, cards: Mapping[int, Card], due: list[str]) -> Struct:
    tests, results, errors, notes = [], [], [], []
    for number, test in enumerate(["software", *due]):
        found = {gpu_id: _finding(simulation, card, test) for gpu_id, card in cards.items()}
        tests.append(Struct(name=test, result=max(each.result for each in found.values())))
        for gpu_id, each in found.items():
            about = {"testId": number, "entity": Struct(entityGroupId=1, entityId=gpu_id)}
            results.append(Struct(result=each.result, **about))
            errors += [Struct(**vars(error), **about) for error in each.error]
            notes += [Struct(msg=each.info, **about)] if each.info else []
    return Struct(
        tests=tests,
        numTests=len(tests),
        results=results,
        numResults=len(results),
        errors=errors,
        numErrors=len(errors),
        info=notes,
        numInfo=len(notes),
    )
