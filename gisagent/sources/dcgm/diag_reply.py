"""Reads the reply of DCGM's diagnostic, which has one layout in DCGM 3 and another in DCGM 4."""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from gisagent.sources.dcgm.connection import GPU_ENTITY
from gisagent.util.text import printable

Result = Literal["pass", "warning", "fail", "skipped"]
_RESULTS: dict[int, Result] = {0: "pass", 2: "warning", 3: "fail"}
_NOT_RUN = 4
# The level from which each test is due. DCGM says nothing of one whose plugin is not installed.
FIRST_LEVEL = {
    "memory": 2,
    "pcie": 2,
    "diagnostic": 3,
    "memory_bandwidth": 3,
    "targeted_stress": 3,
    "targeted_power": 3,
    "memtest": 4,
    "pulse_test": 4,
}
# DCGM 3 names a test by its position: those of the whole run, and those of each card.
SOFTWARE_TESTS_3 = (
    *("denylist", "nvml_library", "cuda_library", "cuda_toolkit_library", "permissions"),
    *("persistence_mode", "environment", "page_retirement", "graphics_processes", "inforom"),
)
CARD_TESTS_3 = (
    *("memory", "diagnostic", "pcie", "sm_stress", "targeted_stress", "targeted_power"),
    *("memory_bandwidth", "memtest", "pulse_test", "eud"),
)


@dataclass(frozen=True)
class Outcome:
    """One test of DCGM's on one card."""

    test: str
    result: Result
    # Each error's code and message.
    errors: tuple[tuple[int, str], ...] = ()
    notes: tuple[str, ...] = ()
    # DCGM 3 gives one result for all the cards of the run.
    shared: bool = False


def outcomes(reply: Any, gpu_id: int, level: int) -> list[Outcome]:
    """Every test that DCGM reports for this card, and every one of the level that it does not."""
    found = list(
        _of_dcgm_4(reply, gpu_id) if hasattr(reply, "tests") else _of_dcgm_3(reply, gpu_id)
    )
    due = [test for test, first in FIRST_LEVEL.items() if first <= level]
    if not any(outcome.shared for outcome in found):
        due.insert(0, "software")
    reported = {outcome.test for outcome in found}
    return found + [Outcome(test, "skipped") for test in due if test not in reported]


def _of_dcgm_4(reply: Any, gpu_id: int) -> Iterator[Outcome]:
    def about(items: Sequence[Any], number: int, *, whole_run: bool) -> list[Any]:
        return [
            item
            for item in items
            if item.testId == number
            and (
                (item.entity.entityGroupId, item.entity.entityId) == (GPU_ENTITY, gpu_id)
                or (whole_run and not item.entity.entityGroupId)
            )
        ]

    for number, test in enumerate(reply.tests[: reply.numTests]):
        own = about(reply.results[: reply.numResults], number, whole_run=False)
        errors = about(reply.errors[: reply.numErrors], number, whole_run=True)
        notes = about(reply.info[: reply.numInfo], number, whole_run=True)
        result = _RESULTS.get(own[0].result, "skipped") if own else "skipped"
        # An error of the whole test, such as a plugin's crash, may leave no card's result failed.
        of_whole_run = any(not error.entity.entityGroupId for error in errors)
        if of_whole_run and _RESULTS.get(test.result) == "fail":
            result = "fail"
        yield Outcome(
            re.sub("[^a-z0-9]+", "_", _text(test, "name").lower()).strip("_") or f"test_{number}",
            result,
            _errors(errors),
            tuple(dict.fromkeys(filter(None, (_text(note, "msg") for note in notes)))),
        )


def _of_dcgm_3(reply: Any, gpu_id: int) -> Iterator[Outcome]:
    tests = list(
        zip(SOFTWARE_TESTS_3, reply.levelOneResults[: reply.levelOneTestCount], strict=False)
    )
    # The entry of a card that took no part is all zeros, and zero means "pass".
    if (card := reply.perGpuResponses[gpu_id]).gpuId == gpu_id:
        tests += zip(CARD_TESTS_3, card.results, strict=False)
    for name, test in tests:
        if test.result != _NOT_RUN:
            # Before 3.3 a test has one error, and not a list.
            errors = [test.error] if hasattr(test.error, "msg") else test.error
            yield Outcome(
                name,
                _RESULTS.get(test.result, "skipped"),
                _errors(errors),
                tuple(filter(None, [_text(test, "info")])),
                shared=name in SOFTWARE_TESTS_3,
            )


def _errors(errors: Sequence[Any]) -> tuple[tuple[int, str], ...]:
    pairs = ((error.code, _text(error, "msg")) for error in errors)
    return tuple(dict.fromkeys(pair for pair in pairs if any(pair)))


def _text(struct: Any, name: str) -> str:
    try:
        text = os.fsdecode(getattr(struct, name))
    except UnicodeDecodeError as error:
        # DCGM cuts a message by bytes, and the bindings decode strictly.
        text = error.object.decode(errors="replace")
    return printable(" ".join(text.split()))
