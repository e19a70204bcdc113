"""The checks of `diag`, a row each."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

from gisagent.diagnose import link_checks, software, speed_checks
from gisagent.diagnose.facts import Facts, Host, Missed, Skip
from gisagent.model.health import Action, Problem
from gisagent.model.report_results import CheckResult
from gisagent.stress.verdict import LOW_POWER_RATIO

_MILDEST_FIRST: tuple[Action, ...] = (
    "none",
    "restart_program",
    "inspect",
    "reset",
    "reboot",
    "replace",
)


@dataclass(frozen=True)
class Check:
    name: str
    level: int
    help: str
    # It leaves the name to the row, and may raise `Skip`.
    test: Callable[[Facts], CheckResult]
    # The reasons of a stress run or a benchmark that fail this check, and the action for them.
    codes: tuple[str, ...] = ()
    action: Action = "inspect"
    # Its warning is normal on a sound workstation, so it stays out of the verdict.
    advice: bool = False


def worst_action(actions: Iterable[Action | None]) -> Action:
    return max(
        (action or "inspect" for action in actions), key=_MILDEST_FIRST.index, default="none"
    )


def rejects(problem: Problem, card: Facts) -> bool:
    """For acceptance, a warning that asks for work on the card is a failure too."""
    if problem.severity == "failure":
        return True
    if problem.code == "pcie_narrow":
        return link_checks.has_wider_fellows(card)
    return problem.code != "thermal_slowdown" and problem.action in ("reset", "inspect")


def _of_problems(problems: Sequence[Problem], card: Facts, basis: str) -> CheckResult:
    bad = [problem for problem in problems if rejects(problem, card)]
    if not problems:
        return CheckResult("", "pass", 0, 0, "problems", basis)
    message = "; ".join(problem.message for problem in bad or problems)
    found = CheckResult(
        "", "fail" if bad else "warning", len(problems), 0, "problems", basis, message
    )
    action = worst_action(problem.action for problem in bad)
    decisive = next((problem for problem in bad if problem.action == action), problems[0])
    return replace(found, next_step=decisive.next_step, action=action)


def _health(card: Facts) -> CheckResult:
    if card.problems is None:
        raise Skip("it could not be read")
    return _of_problems(card.problems, card, "the health rules and expect_* settings")


def _node(card: Facts) -> CheckResult:
    if card.node_problems is None:
        raise Skip("cards were selected")
    return _of_problems(card.node_problems, card, "missing cards, the driver, NVSwitches")


def _units(card: Facts) -> CheckResult:
    stress = card.stress
    if not stress.wrong_results:
        card.require_whole_load()
    tested = [unit for unit in stress.units if not unit.not_tested]
    if card.reasons("sms_untested") or not tested:
        raise Missed("not every SM was tested")
    basis = f"{len(tested)} units on {tested[0].sms_total} SMs"
    basis += f", and {stress.products_checked:,} {stress.dtype} products" if stress.dtype else ""
    return CheckResult("", "pass", stress.wrong_results, 0, "wrong results", basis)


def _memory(card: Facts) -> CheckResult:
    stress = card.stress
    if stress.memory_errors is None:
        raise Missed("no memory was tested")
    if not stress.memory_errors:
        card.require_whole_load()
    basis = f"{(stress.memory_tested_bytes or 0) / 2**30:.1f} GiB in {stress.memory_passes} passes"
    return CheckResult("", "pass", stress.memory_errors, 0, "wrong words", basis)


def _load(card: Facts) -> CheckResult:
    stress = card.stress
    card.require_whole_load()
    basis = "no hang, CUDA error or overheating"
    return CheckResult("", "pass", stress.load_seconds, None, "s", basis)


def _power(card: Facts) -> CheckResult:
    card.require_whole_card()
    if not (limit := card.gpu.power_limit_watts):
        raise Skip("the driver does not give power_limit_watts")
    watts = card.under_load("power_watts", card.stress.load_power_watts)
    found = CheckResult(
        "", "pass", watts, limit, "W", f"its limit; under {LOW_POWER_RATIO:.0%} warns"
    )
    for low in card.reasons("low_power"):
        found = replace(found, result="warning", message=low.message, next_step=low.next_step)
    return found


def _speeds(level: int, hot: bool) -> Iterator[Check]:
    suffix, when = ("_hot", ", after the load") if hot else ("", "")
    for name, text, test in (
        ("compute_speed", "fp32 work in each clock cycle of its slowest SM", speed_checks.compute),
        ("memory_speed", "A copy, against its bus width and memory clock", speed_checks.memory),
        ("host_link", "Its PCIe generation and lanes under load", link_checks.host_link),
        ("host_speed", "Copies to and from the host, against that link", link_checks.host_speed),
    ):
        yield Check(name + suffix, level, text + when, partial(_with_speeds, test, hot))


def _with_speeds(test: Callable[[Facts], CheckResult], hot: bool, card: Facts) -> CheckResult:
    card.require_alone()
    return test(replace(card, gpu=replace(card.gpu, bench=card.hot if hot else card.cold)))


def _software(test: Callable[[Host], CheckResult], text: str, advice: bool = False) -> Check:
    def on_the_host(card: Facts) -> CheckResult:
        if card.host is None:
            raise Skip("the card is not in the node's map")
        return test(card.host)

    return Check(test.__name__, 1, text, on_the_host, advice=advice)


# fmt: off
CHECKS = (
    Check("health", 1, "The rules of `gisagent health`, before and during the run", _health),
    Check("node", 1, "Problems of the whole node, such as a missing card; not with a selector",
          _node),
    _software(software.device_permissions,
              "This process may open the card's device file and `/dev/nvidiactl`"),
    _software(software.device_count, "It may open a device file for every card that NVML counts"),
    _software(software.denylisted_driver,
              "nouveau holds no card. If it holds just the display card, that only warns"),
    _software(software.nvml_library, "NVML is installed, and has the loaded driver's version"),
    _software(software.cuda_library, "The driver's CUDA library loads, and is not a stub"),
    _software(software.persistence_mode, "Persistence mode is on", advice=True),
    _software(software.debug_variables, "No CUDA debugger or profiler variable is set"),
    _software(software.graphics_processes, "No graphics process, such as a desktop, uses the card",
              advice=True),
    Check("units", 2, "Every unit of every SM, and from level 3 torch's products", _units,
          ("wrong_result", "wrong_reference"), "replace"),
    Check("memory", 2, "All the free memory", _memory, ("memory_error",), "replace"),
    Check("load", 2, "The full load ends with no hang, CUDA error or overheating", _load,
          ("hang", "cuda_error", "max_temp", "lost", "unresponsive")),
    Check("power", 2, "The load reaches its power limit", _power),
    Check("clock", 2, "The clock that it holds under that load", speed_checks.clock),
    *_speeds(2, hot=False),
    Check("peers", 2, "Copies to and from each other card: right, and as fast as their links",
          link_checks.peers, ("peer_copy",)),
    Check("same_model", 2, "Its speeds, against cards of its model at the same power limit",
          speed_checks.fellows, ("slow",)),
    Check("history", 2, "Its speeds, against its first diagnosis at the same power limit",
          speed_checks.history),
    *_speeds(3, hot=True),
    Check("all_reduce", 3, "An all-reduce across the cards, through torch", link_checks.all_reduce,
          ("all_reduce",)),
)
# fmt: on


def run_checks(card: Facts, level: int) -> list[CheckResult]:
    return [replace(_run(check, card), name=check.name) for check in CHECKS if check.level <= level]


def _run(check: Check, card: Facts) -> CheckResult:
    try:
        found = check.test(card)
    except Missed as reason:
        found = CheckResult("", "skipped", basis=str(reason), next_step=reason.next_step)
    except Skip as reason:
        found = CheckResult("", "skipped", basis=str(reason))
    if reasons := card.reasons(*check.codes):
        message, step = reasons[0].message, reasons[0].next_step
        return replace(found, result="fail", message=message, next_step=step, action=check.action)
    if found.result == "fail" and found.action == "none":
        return replace(found, action=check.action)
    return found
