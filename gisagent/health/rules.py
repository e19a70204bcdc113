"""The one table of health rules. Every part that judges a card reads it through `judge`."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

from gisagent.health.evidence import Evidence
from gisagent.model.health import (
    HARDWARE_SLOWDOWN,
    SLOWDOWN_BITS,
    Action,
    Incident,
    Problem,
    Severity,
)

# A storm is this many in a minute. A healthy card has a few in a day.
ECC_STORM, NVLINK_STORM = 1_000, 100
# A storm comes and goes with the load, so it stands this long after it was last seen.
STORM_SECONDS = 3_600
# NVIDIA's limits, beyond which it takes a card back.
MAX_RETIRED_PAGES, MAX_UNCORRECTABLE_REMAPS = 63, 512
# Beyond this it does so if the count keeps growing.
MANY_UNCORRECTABLE_PAGES = 15
# DCGM's limits: bit errors that correction leaves, and any symbol error. "None" reads 15e-238.
_MAX_BIT_ERRORS = {"effective": 1e-12, "symbol": 1e-200}
# A link mends these itself, so they count only in a storm.
_MENDED_LINK_ERRORS = ("crc_flit", "crc_data", "replay", "effective", "transmit_discard")
# No bridge or board leaves just one of this many links unused.
_MANY_LINKS = 12
# An idle PCIe link may train down, so it is judged only from this utilization on.
BUSY = 0.5
SENSORS = ("temperature_celsius", "power_watts", "sm_clock_hertz")
# The counters whose growth a job's record must have seen before it calls a card healthy.
WATCHED_COUNTERS = ("uncorrectable_ecc_errors", "recovery_nvlink_errors")

# How a problem's message begins if our own readings do not show it.
FOUND_BY_DCGM = "DCGM's health check: "

_FABRIC_STARTING, _FABRIC_COMPLETED = (1, 2), 3
# The values of NVML's recovery action.
_RESETS, _REBOOTS = (1, 4, 6), (2, 7)
GIGATRANSFERS = {1: 2.5, 2: 5, 3: 8, 4: 16, 5: 32, 6: 64}
_RESET = "Drain the node and reset the GPU (nvidia-smi -r) or reboot."
_REBOOT = "Drain the node and reboot it."
REPLACE = "Replace the card. `gisagent history --bundle FILE` gathers the evidence."
_LINKS = "Check the links with nvidia-smi nvlink -s and -e, the bridge, and the fabric manager."
SLOT = "Reseat the card and its riser, and check the slot's settings in the firmware."
_COOLING = "Check the fans, the airflow and the inlet temperature."


class CannotTell(Exception):
    """The card is in no condition to show whether the rule holds."""


@dataclass(frozen=True)
class Rule:
    code: str
    severity: Severity
    action: Action
    next_step: str
    # What is wrong, in words, or a false value. A missing reading's KeyError is `CannotTell`.
    test: Callable[[Evidence], object]
    lingers_seconds: float = 0
    # Software that does not start says nothing of the card, so jobs and tests leave it out.
    about_the_card: bool = True
    # The codes of DCGM's incidents that mean the same.
    dcgm: tuple[int, ...] = ()

    def problem(self, message: object) -> Problem:
        return Problem(self.code, self.severity, str(message), self.next_step, self.action)


def _flag(name: str, message: str) -> Callable[[Evidence], object]:
    return lambda card: card.values[name] and message


def _recovery(actions: tuple[int, ...], message: str) -> Callable[[Evidence], object]:
    return lambda card: card.values["recovery_action"] in actions and message


def _other_recovery(card: Evidence) -> object:
    action = card.values["recovery_action"]
    return action not in (0, *_RESETS, *_REBOOTS) and (
        f"the driver asks for recovery action {action:.0f}, such as to stop traffic between GPUs"
    )


def _slowdown(bits: int, message: str) -> Callable[[Evidence], object]:
    def test(card: Evidence) -> object:
        return int(card.values["clock_event_reasons"]) & card.lasting_slowdowns & bits and message

    return test


def _uncorrectable(card: Evidence) -> object:
    count = card.values["uncorrectable_ecc_errors"]
    return count and "it has had an uncorrectable ECC error since the driver was loaded"


def _retired_pages(card: Evidence) -> object:
    count = card.values["correctable_retired_pages"] + card.values["uncorrectable_retired_pages"]
    return count >= MAX_RETIRED_PAGES and f"{count:.0f} memory pages are retired, which is too many"


def _many_retired_pages(card: Evidence) -> object:
    count = card.values["uncorrectable_retired_pages"]
    return count > MANY_UNCORRECTABLE_PAGES and (
        f"{count:.0f} memory pages are retired for uncorrectable errors"
    )


def _remapped_rows(card: Evidence) -> object:
    count = card.values["uncorrectable_remapped_rows"]
    return count >= MAX_UNCORRECTABLE_REMAPS and (
        f"{count:.0f} memory rows are remapped for uncorrectable errors, which is too many"
    )


def _sensors(card: Evidence) -> object:
    # Some healthy cards fail one such call for good. A wedged card fails them together.
    if len(card.silent.intersection(SENSORS)) > 1:
        return "its sensors do not answer"
    if len(card.values.keys() & set(SENSORS)) < len(SENSORS) - 1:
        raise CannotTell
    return None


def _power_sensor(card: Evidence) -> object:
    if "power_watts" in card.failing and len(card.silent.intersection(SENSORS)) == 1:
        return "the driver gives an error for its power draw"
    if "power_watts" not in card.values:
        raise CannotTell
    return None


def _thermal_slowdown(card: Evidence) -> object:
    message = "the driver lowered the clocks for heat"
    # The counter also shows a slowdown that came and went between two readings.
    if card.growth.get("slowed_thermal_seconds"):
        return message
    return _slowdown(SLOWDOWN_BITS["software_thermal"], message)(card)


def finding_of(incident: Incident) -> str:
    """DCGM's words, without its advice, and without a GPU number that no other tool may share."""
    # The advice follows with or without a full stop.
    words = re.split(r"\.(?: |$)| (?=(?:Check|Monitor|Reconnect|Run) )", incident.message)[0]
    return f"{FOUND_BY_DCGM}{re.sub('GPU [0-9]+', 'this GPU', words)}"


def _other_incident(card: Evidence) -> object:
    if card.incidents is None:
        raise CannotTell
    return next((finding_of(item) for item in card.incidents if item.code not in BY_INCIDENT), None)


def _cuda(card: Evidence) -> object:
    if card.cuda_failure is None:
        raise CannotTell
    return card.booted and card.cuda_failure


def _fabric(card: Evidence) -> object:
    state = card.values["fabric_state"]
    if state == _FABRIC_COMPLETED and (status := card.values["fabric_status"]):
        return f"it could not join the NVLink fabric (NVML error {status:.0f})"
    return card.booted and state in _FABRIC_STARTING and "it has not joined the NVLink fabric"


def _fabric_health(card: Evidence) -> object:
    # Two bits for each flag: 0 not supported, 1 true, 2 false. Four for the configuration.
    mask = int(card.values["fabric_health_mask"])
    if card.values["fabric_state"] != _FABRIC_COMPLETED:
        return None
    faults = {
        "its bandwidth is degraded": mask & 3 == 1,
        "a route is being recovered": mask >> 2 & 3 == 1,
        "a route is unhealthy": mask >> 4 & 3 == 1,
        "it is recovering from a timeout": mask >> 6 & 3 == 1,
        "it is wrongly configured": mask >> 8 & 15 > 1,
    }
    found = [text for text, holds in faults.items() if holds]
    return found and f"in the NVLink fabric {' and '.join(found)}"


def _links_up(card: Evidence) -> float:
    # MIG mode switches NVLink off on some models.
    if card.mig:
        return float("inf")
    return card.values["nvlink_links_up"]


def _nvlinks_lost(card: Evidence) -> object:
    up, most = _links_up(card), card.most_nvlinks
    return up < most and f"{up:.0f} NVLinks are up, and {most:.0f} were earlier"


def _nvlinks_few(card: Evidence) -> object:
    up, usual = _links_up(card), card.usual_nvlinks
    if card.expected.nvlinks is not None or up < card.most_nvlinks:
        return None
    if up < usual:
        return f"{up:.0f} NVLinks are up; other cards of its model have {usual:.0f}"
    links = card.values.get("nvlink_links", 0)
    # Not the median: a link between two cards is down at both ends, which is half of four cards.
    one_down = links >= _MANY_LINKS and up == links - 1 != card.best_nvlinks
    return one_down and f"one of its {links:.0f} NVLinks is down"


def _expected_nvlinks(card: Evidence) -> object:
    if not (wanted := card.expected.nvlinks):
        return None
    up = _links_up(card)
    return up < wanted and f"{up:.0f} NVLinks are up, and {wanted} are expected"


def _link_under_load(card: Evidence, name: str, enough: float) -> float:
    """A PCIe reading, if it is ``enough`` or the card is busy."""
    values = card.values
    # A chip that shares the host's memory is on no PCIe link, and answers "generation 1, x1".
    if "memory_total_bytes" not in values:
        raise CannotTell
    # Under MIG there is no plain utilization.
    busy = values.get("utilization_ratio", values.get("graphics_activity_ratio", 0)) >= BUSY
    if values[name] < enough and not busy:
        raise CannotTell
    return values[name]


def _narrow_link(card: Evidence) -> object:
    if card.expected.pcie_width is not None:
        return None
    most = card.values["pcie_link_max_width"]
    enough = max(card.most_lanes, most // 4 + 1)
    lanes = _link_under_load(card, "pcie_link_width", enough)
    return lanes < enough and f"its PCIe link has {lanes:.0f} of {most:.0f} lanes under load"


def _expected_lanes(card: Evidence) -> object:
    if not (wanted := card.expected.pcie_width):
        return None
    # A link at its best generation is awake, whatever the load.
    awake = card.values["pcie_link_generation"] >= card.values["pcie_link_max_generation"] > 1
    lanes = _link_under_load(card, "pcie_link_width", 0 if awake else wanted)
    return lanes < wanted and f"its PCIe link has {lanes:.0f} lanes, and {wanted} are expected"


def _expected_generation(card: Evidence) -> object:
    if not (wanted := card.expected.pcie_generation):
        return None
    found = _link_under_load(card, "pcie_link_max_generation", 0)
    if found >= wanted:
        found = _link_under_load(card, "pcie_link_generation", wanted)
    return found < wanted and f"its PCIe link is of generation {found:.0f}, not {wanted}"


def _expected_power(card: Evidence) -> object:
    if not (wanted := card.expected.power_limit):
        return None
    limit = card.values["power_limit_watts"]
    return limit < wanted - 0.5 and f"its power limit is {limit:g} W, and {wanted:g} W is expected"


def _expected_vbios(card: Evidence) -> object:
    if not (wanted := card.expected.vbios):
        return None
    if card.vbios is None:
        raise CannotTell
    return card.vbios.lower() != wanted.lower() and f"its VBIOS is {card.vbios}, not {wanted}"


def _ecc_storm(card: Evidence) -> object:
    count = card.growth["correctable_ecc_errors"]
    return count >= ECC_STORM and f"it corrected {count:,.0f} ECC errors in a minute"


def _replay_storm(card: Evidence) -> object:
    count = card.growth["pcie_replays"]
    # PCIe allows one wrong bit in 10^12. DCGM's limit is the same.
    lanes, generation = (card.values[f"pcie_link_max_{name}"] for name in ("width", "generation"))
    allowed = lanes * GIGATRANSFERS[int(generation)] * 60e9 / 1e12
    return count > allowed and f"its PCIe link had {count:,.0f} replays in a minute"


def _nvlink_errors(card: Evidence) -> object:
    if any(n for name, n in card.growth.items() if name.endswith("recovery_nvlink_errors")):
        return "an NVLink had to recover"
    grown = {
        name.removesuffix("_nvlink_errors"): count
        for name, count in card.growth.items()
        if count and name.endswith("_nvlink_errors")
    }
    if unmended := sorted(grown.keys() - _MENDED_LINK_ERRORS):
        return f"an NVLink had an error that it could not correct ({', '.join(unmended)})"
    count = sum(grown.values())
    return count >= NVLINK_STORM and f"its NVLinks had {count:,.0f} errors in a minute"


def _nvlink_bit_errors(card: Evidence) -> object:
    for kind, most in _MAX_BIT_ERRORS.items():
        if (rate := card.values[f"{kind}_nvlink_bit_error_ratio"]) > most:
            return f"an NVLink's {kind} bit error rate is {rate:.1e}"
    return None


def _hot_memory(card: Evidence) -> object:
    now, limit = (card.values[f"memory_temperature{part}_celsius"] for part in ("", "_limit"))
    return now > limit and f"its memory is at {now:.0f} C, above its limit of {limit:.0f} C"


# fmt: off
RULES = (
    Rule("lost", "failure", "reboot",
         "Look for XID 79 in dmesg, check its power cables and seating, and reboot.",
         lambda card: card.state == "lost" and "the card is lost"),
    Rule("unresponsive", "failure", "reboot", _RESET,
         lambda card: card.state == "unresponsive" and "driver calls for the card do not return"),
    Rule("sensor_errors", "failure", "reboot", f"Look for XIDs in dmesg. {_REBOOT}", _sensors),
    Rule("reset_required", "failure", "reset", _RESET,
         _recovery(_RESETS, "the driver asks for a reset"), dcgm=(125, 128)),
    Rule("reboot_required", "failure", "reboot", _REBOOT,
         _recovery(_REBOOTS, "the driver asks for a reboot"), dcgm=(126,)),
    Rule("recovery_required", "warning", "inspect",
         "Let its jobs end, and read the recovery action in nvidia-smi -q.",
         _other_recovery, dcgm=(127,)),
    Rule("power_unreadable", "warning", "inspect",
         "Look for XIDs in dmesg, and see whether a reset brings the reading back.",
         _power_sensor, dcgm=(11,)),

    Rule("uncorrectable_ecc", "failure", "reset",
         f"{_RESET} Replace the card if it happens again.", _uncorrectable, dcgm=(4,)),
    Rule("row_remap_failed", "failure", "replace", REPLACE,
         _flag("row_remap_failed", "a memory row could not be remapped"), dcgm=(80,)),
    Rule("sram_threshold", "failure", "replace", REPLACE,
         _flag("sram_threshold_exceeded", "its SRAM has had more errors than NVIDIA allows")),
    Rule("unrepairable_memory", "failure", "replace", REPLACE,
         _flag("unrepairable_memory", "its memory has a fault that cannot be repaired"),
         dcgm=(52,)),
    Rule("retired_pages_limit", "failure", "replace", REPLACE, _retired_pages, dcgm=(7,)),
    Rule("retired_pages_many", "warning", "inspect",
         "Replace the card if more than one page a week is retired.",
         _many_retired_pages, dcgm=(8,)),
    Rule("remapped_rows_limit", "failure", "replace", REPLACE, _remapped_rows, dcgm=(132,)),
    Rule("row_remap_pending", "warning", "reset", _RESET,
         _flag("row_remap_pending", "a memory row waits to be remapped")),
    Rule("retired_pages_pending", "warning", "reset", _RESET,
         _flag("retired_pages_pending", "a memory page waits to be retired"), dcgm=(6,)),
    Rule("channel_repair_pending", "warning", "reset", _RESET,
         _flag("channel_repair_pending", "a memory channel waits to be repaired")),
    Rule("tpc_repair_pending", "warning", "reset", _RESET,
         _flag("tpc_repair_pending", "a group of SMs (a TPC) waits to be repaired")),
    Rule("ecc_storm", "warning", "inspect",
         "Run `gisagent run-stress` on it, and replace the card if the errors go on.",
         _ecc_storm, STORM_SECONDS),
    Rule("inforom_corrupt", "warning", "inspect", "Ask the vendor to write the InfoROM again.",
         _flag("inforom_corrupt", "its InfoROM is corrupt"), dcgm=(9,)),

    Rule("cuda_cannot_start", "failure", "inspect",
         "Run `gisagent doctor`, and look for NVRM lines in dmesg.", _cuda, about_the_card=False),
    Rule("fabric_not_ready", "failure", "inspect",
         "Check that nvidia-fabricmanager runs, and read its log.", _fabric,
         about_the_card=False, dcgm=(123,)),
    Rule("fabric_degraded", "warning", "inspect", "Read the fabric manager's log.", _fabric_health,
         dcgm=(33,)),
    Rule("nvlinks_lost", "failure", "inspect", _LINKS, _nvlinks_lost),
    Rule("nvlinks_few", "warning", "inspect",
         f"{_LINKS} If the card has no bridge, set expect_nvlinks to 0.", _nvlinks_few,
         dcgm=(14,)),
    Rule("nvlink_errors", "warning", "inspect", _LINKS, _nvlink_errors, STORM_SECONDS,
         dcgm=(13, 70, 71)),
    Rule("nvlink_bit_errors", "warning", "inspect", _LINKS, _nvlink_bit_errors, dcgm=(119, 121)),
    Rule("pcie_narrow", "warning", "inspect",
         f"{SLOT} If the slot is that narrow, set expect_pcie_width.", _narrow_link),
    Rule("pcie_replays", "warning", "inspect", SLOT, _replay_storm, STORM_SECONDS, dcgm=(3,)),

    Rule("hardware_slowdown", "failure", "inspect", "Check the cooling and the power supply.",
         _slowdown(HARDWARE_SLOWDOWN,
                   "the hardware cut the clocks, for heat or by the power brake")),
    Rule("thermal_slowdown", "warning", "inspect", _COOLING, _thermal_slowdown, dcgm=(10,)),
    Rule("memory_too_hot", "warning", "inspect", _COOLING, _hot_memory),
    Rule("dcgm_incident", "warning", "inspect",
         "Read DCGM's own advice in dcgmi health -c.", _other_incident),

    Rule("expect_nvlinks", "failure", "inspect", _LINKS, _expected_nvlinks),
    Rule("expect_pcie_width", "failure", "inspect", SLOT, _expected_lanes),
    Rule("expect_pcie_generation", "failure", "inspect", SLOT, _expected_generation),
    Rule("expect_power_limit", "failure", "inspect",
         "Set the limit with nvidia-smi -pl, and check the power cables.", _expected_power),
    Rule("expect_vbios", "failure", "inspect",
         "Update the VBIOS, or change expect_vbios.", _expected_vbios),
)
# fmt: on
BY_CODE: Mapping[str, Rule] = {rule.code: rule for rule in RULES}
BY_INCIDENT: Mapping[int, Rule] = {code: rule for rule in RULES for code in rule.dcgm}


def judge(card: Evidence, rules: Iterable[Rule] = RULES) -> tuple[list[Problem], set[str]]:
    """The problems that the card shows, and the codes of the rules that cannot tell."""
    problems, untold = [], set()
    for rule in rules:
        try:
            if message := rule.test(card):
                problems.append(rule.problem(message))
        except (KeyError, CannotTell):
            untold.add(rule.code)
    return problems, untold
