"""How values look: units, colours and words for codes."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from grafana_foundation_sdk.models import dashboard as model


@dataclass(frozen=True)
class Style:
    unit: str = "none"
    decimals: int | None = None
    # Grafana also gives the base colour to an unknown value, so it must not pass a verdict.
    # Each step is a value from which another colour holds.
    base: str = "text"
    steps: tuple[tuple[float, str], ...] = ()
    limits: tuple[float, float] | None = None
    # The text and colour that stand for a value.
    words: Mapping[str, tuple[str, str]] = field(default_factory=dict)

    @property
    def thresholds(self) -> list[model.Threshold]:
        return [model.Threshold(*step) for step in ((None, self.base), *self.steps)]

    @property
    def mappings(self) -> list[model.ValueMapping]:
        results = {
            value: model.ValueMappingResult(text=text, color=color, index=index)
            for index, (value, (text, color)) in enumerate(self.words.items())
        }
        return [model.ValueMap(results)] if results else []


def codes(colors: Mapping[str, str], zero: tuple[str, str] | None = None) -> Style:
    """Words for the numbers that `promql.coded` gives."""
    words = {
        str(code): (name.replace("_", " "), color)
        for code, (name, color) in enumerate(colors.items(), 1)
    }
    return Style(words={"0": zero, **words} if zero else words)


def named(colors: Mapping[str, str]) -> Style:
    return Style(words={name: (name, color) for name, color in colors.items()})


GREY = "#8e8e8e"
# Each from the best to the worst.
HEALTH = {"healthy": "green", "unknown": GREY, "warning": "orange", "failure": "red"}
VERDICTS = {"pass": "green", "inconclusive": "orange", "fail": "red"}
SLOWDOWNS = {
    "sync_boost": "purple",
    "power": "blue",
    "software_thermal": "orange",
    "hardware": "red",
    "hardware_thermal": "dark-red",
    "power_brake": "dark-purple",
}
SEVERITIES = named({"info": "blue", "warning": "orange", "failure": "red", "critical": "red"})
CAUSES = named({"harmless": GREY, "application": "blue", "other": "orange", "hardware": "red"})

TEXT = Style()
COUNT = Style(decimals=0)
FAILURES = Style(decimals=0, steps=((0, "green"), (1, "red")))
WARNINGS = Style(decimals=0, steps=((0, "green"), (1, "orange")))
SHARE = Style("percentunit", 0, "blue", limits=(0, 1))
EFFICIENCY = Style("percentunit", 0, "text", ((0, "red"), (0.2, "orange"), (0.6, "green")), (0, 1))
WATTS = Style("watt")
KWH = Style("kwatth", 2)
CELSIUS = Style("celsius", 0)
HERTZ = Style("hertz")
BYTES = Style("bytes")
BYTE_RATE = Style("Bps")
FLOPS = Style("flops")
DURATION = Style("dtdurations")
AGO = Style("dateTimeFromNow")
JOULES_IN_KWH = "3.6e6"
