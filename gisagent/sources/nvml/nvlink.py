"""A card's NVLinks: their states, and their errors link by link."""

import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

from gisagent.sources.nvml.binding import LOST, UNSUPPORTED
from gisagent.sources.nvml.values import Answer, read_values

_MAX_LINKS = 72
# A card without links refuses each one in turn, so it is asked only this often.
_SEARCH_SECONDS = 55
_SPEED, _SPEED_OF_A_LINK = 90, 164
# A bit error rate is a mantissa and a negative power of ten. This power means "no errors".
_NO_BIT_ERRORS = 255


class NvLinks:
    def __init__(self, nvml: Any, handle: Any) -> None:
        self._nvml, self._handle = nvml, handle
        self._states: dict[int, bool] | None = None
        self._searched_at = 0.0
        # By counter, then by link. A link that dies keeps its count: a sum that fell would be
        # taken for a reset.
        self._counts: defaultdict[tuple[str, int], dict[int, float]] = defaultdict(dict)

    def states(self) -> SimpleNamespace | None:
        if self._states == {} and time.monotonic() < self._searched_at + _SEARCH_SECONDS:
            return None
        states, self._searched_at = {}, time.monotonic()
        for link in range(min(_MAX_LINKS, self._nvml.NVML_NVLINK_MAX_LINKS)):
            try:
                states[link] = self._nvml.nvmlDeviceGetNvLinkState(self._handle, link) == 1
            except self._nvml.NVMLError_NotSupported:
                continue
            except self._nvml.NVMLError_InvalidArgument:
                break
        # A link that had a state and gives none any more is not up.
        self._states = states = dict.fromkeys(self._states or (), False) | states
        return SimpleNamespace(known=len(states), up=sum(states.values())) if states else None

    def error_counter(self, counter: int) -> float | None:
        """Sum the errors per link, as nvidia-smi does: on Hopper, NVML's totals stay at 0."""
        return self._sum(self._counts["counter", counter], partial(self._counter, counter))

    def error_field(self, field: int) -> float | None:
        """The sum of one of the error counts that Blackwell keeps as field values."""
        return self._sum(self._counts["field", field], partial(self._field, field))

    def bit_error_rate(self, field: int) -> float | None:
        """The rate of the worst link that is up."""
        packed = map(int, self._each(self.up(), partial(self._field, field)).values())
        parts = [(value >> 8 & 0xF, value & 0xFF) for value in packed]
        return max((0 if e == _NO_BIT_ERRORS else m / 10**e for m, e in parts), default=None)

    def speed(self) -> float | None:
        """One link's raw rate each way, in MB/s. Newer drivers drop the field for all links."""
        asked = [(_SPEED_OF_A_LINK, link) for link in self.up()[:1]]
        answers = read_values(self._nvml, self._handle, [*asked, (_SPEED, 0)]) if asked else ()
        return next((value for code, value in answers if value and not code), None)

    def up(self) -> list[int]:
        if self._states is None:
            self.states()
        return [link for link, up in (self._states or {}).items() if up]

    def _sum(self, counts: dict[int, float], read: Callable[[int], Answer]) -> float | None:
        up = self.up()
        counts.update(self._each(up, read))
        for link in counts.keys() - up:
            # Its last errors may have come after we last read it, and it may also answer 0.
            counts[link] = max(counts[link], read(link).value)
        return sum(counts.values()) if counts else None

    def _each(self, links: list[int], read: Callable[[int], Answer]) -> dict[int, float]:
        """The values of the links that answer. It raises only if none does."""
        values, failure = {}, 0
        for link in links:
            code, value = read(link)
            if not code:
                values[link] = value
            elif code in LOST:
                raise self._nvml.NVMLError(code)
            elif code not in UNSUPPORTED:
                failure = code
            elif not values:
                break  # The card has no such counter: do not ask each of its links.
        if failure and not values:
            raise self._nvml.NVMLError(failure)
        return values

    def _counter(self, counter: int, link: int) -> Answer:
        try:
            return Answer(
                0, self._nvml.nvmlDeviceGetNvLinkErrorCounter(self._handle, link, counter)
            )
        except self._nvml.NVMLError as error:
            return Answer(error.value)

    def _field(self, field: int, link: int) -> Answer:
        return read_values(self._nvml, self._handle, [(field, link)])[0]
