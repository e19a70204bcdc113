"""The labels and the command line that a user attaches to a job, within their limits."""

import shlex
from collections.abc import Iterable, Sequence

from gisagent.model.job_info import OWN_LABELS
from gisagent.util.errors import UsageError
from gisagent.util.text import quoted, storable

MAX_LABELS = 16
MAX_KEY_CHARACTERS = 64
MAX_VALUE_CHARACTERS = 256
MAX_COMMAND_CHARACTERS = 4_096


def parse_labels(typed: Iterable[str]) -> dict[str, str]:
    """From the values of ``--label``."""
    pairs = [text.partition("=") for text in typed]
    for key, equals, _ in pairs:
        if not equals:
            raise UsageError(f"the label {quoted(key)} has no value. Write it as in lr=0.1.")
    return checked_labels((key, value) for key, _, value in pairs)


def checked_labels(pairs: Iterable[tuple[object, object]]) -> dict[str, str]:
    labels: dict[str, str] = {}
    for pair in pairs:
        key, value = (storable(str(part).strip()) for part in pair)
        if not 0 < len(key) <= MAX_KEY_CHARACTERS:
            raise UsageError(
                f"{quoted(key)} is not a valid label key. "
                f"Give 1 to {MAX_KEY_CHARACTERS} characters."
            )
        if key.lower() in OWN_LABELS:
            raise UsageError(
                f"gisagent sets the label {quoted(key.lower())} itself. "
                f"Choose another key, such as my_{key.lower()}."
            )
        if len(value) > MAX_VALUE_CHARACTERS:
            raise UsageError(
                f"the value of the label {quoted(key)} is over the limit of "
                f"{MAX_VALUE_CHARACTERS} characters. Shorten it."
            )
        if labels.setdefault(key, value) != value:
            raise UsageError(f"the label {quoted(key)} is given two values. Keep one of them.")
        if len(labels) > MAX_LABELS:
            raise UsageError(f"a job can have {MAX_LABELS} labels at most. Leave some out.")
    return labels


def command_line(words: Sequence[str]) -> str:
    """As a shell would take it. A long one is cut, since that is no reason not to run it."""
    line = storable(shlex.join(words))
    return line if len(line) <= MAX_COMMAND_CHARACTERS else f"{line[:MAX_COMMAND_CHARACTERS]}..."
