"""`diag --dcgm-diag`: DCGM's own diagnostic, as results of our checks."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from gisagent.health.rules import BY_INCIDENT
from gisagent.model.gpu_map import Gpu
from gisagent.model.report_results import CheckResult
from gisagent.node.dcgm import LOCAL_ENGINE, DiagStoppedError
from gisagent.node.node import Node
from gisagent.sources.dcgm import errors
from gisagent.sources.dcgm.diag import CardDiag, DiagRequest, WrongCardsError
from gisagent.sources.dcgm.diag_reply import Outcome
from gisagent.sources.dcgm.errors import DcgmError
from gisagent.util.errors import UnavailableError
from gisagent.util.text import printable

# By level, for one run. Each is several times what DCGM usually takes.
DEADLINE_SECONDS = {1: 180, 2: 1_800, 3: 5_400, 4: 18_000}
# Graphics processes, debug variables and persistence mode. DCGM's checks raise them as warnings,
# but DCGM 4 fails a card for any finding, and so would reject a sound workstation.
_ONLY_WARN = {25, 28, 29}

_DOCTOR = "Run `gisagent doctor`, and see what it says about DCGM."
_INSTALL = "Install DCGM's whole package, restart its engine, and check `dcgmi modules -l`."
_BUSY = "another diagnostic is running on DCGM's engine", "Run this again when it has ended."
# The cause and the next step, by DCGM's error code.
_REFUSALS = {
    errors.NO_MODULE: ("DCGM's diagnostic module cannot be loaded", _INSTALL),
    errors.NO_NVVS: ("DCGM's test program, nvvs, is not installed", _INSTALL),
    errors.IN_USE: _BUSY,
    errors.DIAG_RUNNING: _BUSY,
    errors.PAUSED: ("DCGM's engine is paused", "Run this again when it has been resumed."),
}


def run_dcgm_diag(
    node: Node, gpus: Sequence[Gpu], level: int, should_stop: Callable[[], bool]
) -> dict[str, list[CheckResult]]:
    """Run DCGM's diagnostic on just these cards. A slice gets the results of its card."""
    gpu_map, chosen = node.map(), {gpu.uuid for gpu in gpus}
    cards = {gpu.uuid: gpu_map.card_of(gpu_map.find(gpu.uuid) or gpu) for gpu in gpus if gpu.uuid}
    results: dict[str, list[CheckResult]] = {}
    # DCGM tests only cards of one model together.
    models: dict[str | None, list[str]] = {}
    for uuid, card in {card.uuid or "": card for card in cards.values()}.items():
        whole = uuid in chosen or (card.mig and chosen.issuperset(part.uuid for part in card.mig))
        if card.state != "ok":
            cause = f"the card is {card.state}: {card.reason}"
            results[uuid] = _not_run(cause, "Run `gisagent health`, or select another card.")
        elif level > 1 and not whole:
            cause = "DCGM would load the whole card, and only a part of it is selected"
            results[uuid] = _not_run(cause, "Select the whole card.")
        else:
            models.setdefault(card.name, []).append(uuid)
    for uuids in models.values():
        results |= _Run(node, level, should_stop).results(uuids)
    return {uuid: list(results[card.uuid or ""]) for uuid, card in cards.items()}


@dataclass(frozen=True)
class _Run:
    node: Node
    level: int
    should_stop: Callable[[], bool]

    def results(self, uuids: Sequence[str]) -> dict[str, list[CheckResult]]:
        try:
            found = self._ask(uuids)
        except UnavailableError as error:
            mixed = isinstance(error, DcgmError) and error.code == errors.MIXED_MODELS
            # Cards of one name may still come from different makers.
            if mixed and len(uuids) > 1:
                return {uuid: self.results([uuid])[uuid] for uuid in uuids}
            return dict.fromkeys(uuids, _not_run(*self._explain(error)))
        unknown = _not_run("DCGM's engine does not list this card", "Restart nvidia-dcgm.")
        return {
            uuid: self._checks(uuid, found[uuid], alone=len(found) == 1)
            if uuid in found
            else unknown
            for uuid in uuids
        }

    def _ask(self, uuids: Sequence[str]) -> dict[str, CardDiag]:
        seconds = DEADLINE_SECONDS[self.level]
        self.node.dcgm.require()
        request = DiagRequest(tuple(uuids), self.level, seconds, LOCAL_ENGINE)
        return self.node.dcgm.run_diag(request, self.should_stop)

    def _explain(self, error: UnavailableError) -> tuple[str, str]:
        cause = printable(" ".join(str(error).split()))
        by_hand = f"Run `dcgmi diag -r {self.level}` on the card, and read nvvs.log."
        if isinstance(error, WrongCardsError):
            return cause, f"Use the host engine at {LOCAL_ENGINE}, or restart the one that is used."
        if isinstance(error, DiagStoppedError):
            return cause, "Run it again, and let it end." if self.should_stop() else by_hand
        if isinstance(error, DcgmError):
            return _REFUSALS.get(error.code, (cause, by_hand))
        return cause, _DOCTOR

    def _checks(self, uuid: str, card: CardDiag, *, alone: bool) -> list[CheckResult]:
        checks = [self._check(outcome, card.gpu_id) for outcome in card.outcomes]
        if alone or not any(o.shared and o.result in ("fail", "warning") for o in card.outcomes):
            return checks
        # DCGM 3 does not say which card failed a software test. A run on this card alone does.
        own = replace(self, level=1).results([uuid])[uuid]
        if own[0].name == "dcgm_diag":
            return checks
        by_name = {check.name: check for check in own}
        return [by_name.get(check.name, check) for check in checks]

    def _check(self, outcome: Outcome, gpu_id: int) -> CheckResult:
        name = f"dcgm_{outcome.test}"
        said = " ".join(text for _, text in outcome.errors)
        if outcome.result == "skipped":
            why = said or " ".join(outcome.notes)
            basis = f"DCGM skipped it: {why}" if why else "DCGM did not run it"
            return CheckResult(name, "skipped", basis=basis)
        basis = f"DCGM's diagnostic at level {self.level}, on its GPU {gpu_id}"
        if outcome.result == "pass":
            return CheckResult(name, "pass", basis=basis)
        codes = [code for code, _ in outcome.errors]
        result = "warning" if codes and _ONLY_WARN.issuperset(codes) else outcome.result
        check = CheckResult(
            name,
            result,
            basis=basis,
            message=said or " ".join(outcome.notes) or "DCGM gives no reason",
            next_step=f"Read the details in `dcgmi diag -r {self.level} -i {gpu_id} -v`.",
            action="inspect" if result == "fail" else "none",
        )
        # DCGM's diagnostic and its health check share their error codes.
        rules = [BY_INCIDENT[code] for code in codes if code in BY_INCIDENT]
        if rule := min(rules, key=lambda rule: rule.severity != "failure", default=None):
            return replace(check, next_step=rule.next_step, action=rule.action)
        return check


def _not_run(cause: str, next_step: str) -> list[CheckResult]:
    return [CheckResult("dcgm_diag", "skipped", basis=cause, next_step=next_step)]
