"""Words for the figures that are estimates, or that leave out some of the time."""

from collections import defaultdict
from collections.abc import Iterable

from gisagent.model.report import Figures, Phase, Total, Usage
from gisagent.util.words import duration, some

# The figures that readers ask about first. The rest are named by their keys.
NAMES = {
    "energy_joules": "energy",
    "health": "health",
    "uncorrectable_ecc_errors": "double-bit ECC errors",
    "correctable_ecc_errors": "single-bit ECC errors",
    "xid_errors": "XIDs",
    "pcie_replays": "PCIe replays",
    "energy_share_joules": "the job's share of the energy",
    "power_watts": "power",
}


def marked(figures: Figures | Usage | Phase, key: str, text: str) -> str:
    """``text`` is the figure's value, as it is shown."""
    if getattr(figures, key) is None:
        return text
    if key in figures.estimated:
        return f"about {text}{' or more' * (key in figures.unseen_seconds)}"
    return f"at least {text}" if key in figures.unseen_seconds else text


def names(keys: Iterable[str]) -> str:
    given = set(keys)
    known = [name for key, name in NAMES.items() if key in given]
    return some([*known, *sorted(given - NAMES.keys())], max(len(known), 3))


def unseen(figures: Figures) -> str:
    """Such as "3.0 s of energy, health; 10.0 s of XIDs"."""
    by_time = defaultdict(list)
    for key in (*NAMES, *sorted(figures.unseen_seconds.keys() - NAMES.keys())):
        if key in figures.unseen_seconds:
            by_time[duration(figures.unseen_seconds[key])].append(key)
    text = "; ".join(f"{time} of {names(keys)}" for time, keys in by_time.items())
    summed = text and isinstance(figures, Total) and figures.gpu_count > 1
    return f"{text} (summed over the GPUs)" if summed else text
