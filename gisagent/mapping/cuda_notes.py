"""Notes for the user when a CUDA variable does not have the effect that it seems to have."""

import re
from collections.abc import Mapping

from gisagent.model.sighting import Survey
from gisagent.util.text import quoted


def cuda_notes(variables: Mapping[str, str], answer: Survey) -> list[str]:
    """Explain the driver's numbering. The variables are never used to compute it."""
    if answer.status.state != "up":
        return []
    order, listed = variables.get("CUDA_DEVICE_ORDER"), variables.get("CUDA_VISIBLE_DEVICES")
    count = max((s.index + 1 for s in answer.sightings if s.index is not None), default=0)
    if not count and order not in (None, "PCI_BUS_ID", "FASTEST_FIRST"):
        return [
            f"CUDA refuses CUDA_DEVICE_ORDER={quoted(order)}: "
            "write PCI_BUS_ID or FASTEST_FIRST, in capitals."
        ]
    if listed is None:
        return []
    if not listed.strip():
        return ["CUDA_VISIBLE_DEVICES is empty, which hides every GPU from CUDA."]
    items = listed.removesuffix(",").split(",")
    words = [item.strip() for item in items]
    if not count and "101" in (answer.status.reason or "") and len(set(words)) < len(words):
        repeated = next(word for n, word in enumerate(words) if word in words[:n])
        return [f"CUDA_VISIBLE_DEVICES repeats {quoted(repeated)}, so CUDA refuses all of it."]
    notes = [
        f"CUDA reads {quoted(item)} in CUDA_VISIBLE_DEVICES as {number[0]} alone: "
        "it takes no ranges, and only commas between numbers."
        for item in words[:count]
        if (number := re.match(r"[0-9]+(?=[^0-9])", item))
    ]
    if count < len(items):
        cause = "names no GPU that CUDA can use"
        if any(" MIG " in (s.name or "") for s in answer.sightings):
            return [*notes, f"CUDA uses {count} of {len(items)} listed devices: MIG limits it."]
        notes.append(
            f"CUDA_VISIBLE_DEVICES ends at item {count + 1}, {quoted(items[count])}, which {cause}."
        )
    return notes
