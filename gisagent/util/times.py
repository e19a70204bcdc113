"""Parses the points in time that users type."""

import contextlib
import re
import time
from datetime import date, datetime, timedelta

from gisagent.util.durations import parse_duration
from gisagent.util.errors import UsageError
from gisagent.util.text import quoted

_DAYS_AGO = {"today": 0, "yesterday": 1}
# The year stands first or the month is a word: 01/02/2026 is two different days.
_DATES = ("%Y-%m-%d", "%Y%m%d", "%d-%b-%Y", "%d-%B-%Y", "%b-%d-%Y", "%B-%d-%Y", "%Y-%m")
# To Grafana and journalctl, 1M is a month.
_AMBIGUOUS = re.compile(r"20[0-9]{2}|(now ?- ?|last )?[0-9]+ ?M( ago)?")
_CLOCK = re.compile(
    r"(?P<date>.+?)[t ]+(?P<clock>[0-9]{1,2}:[0-9]{2}(?::[0-9]{2})?)(?:\.[0-9]+)?"
    r" ?(?P<zone>z|utc|[-+][0-9]{2}:?[0-9]{2})?"
)


def parse_since(text: str, argument: str = "--since") -> float:
    """The Unix time of ``7d``, ``2 weeks ago``, ``yesterday`` or a date, which is local time."""
    words = " ".join(text[:100].lower().split())
    if _AMBIGUOUS.fullmatch(text[:100].strip()):
        raise UsageError(
            f"{argument}: {quoted(text)} could mean a year or a month, or seconds or minutes. "
            "Write it as 2026-01-01, 30d, 5min or 90s."
        )
    moment = _absolute(words)
    if moment is None:
        try:
            span = re.sub(r"^(now ?- ?|last )| ago$", "", words)
            moment = time.time() - parse_duration(f"1{span}" if span.isalpha() else span)
        except UsageError:
            raise UsageError(
                f"{argument}: {quoted(text)} is not a duration of up to ten years, nor a date. "
                "Write it as 7d, 12h, yesterday, 2026-03-01 or '2026-03-01 14:30'."
            ) from None
    if moment > time.time():
        raise UsageError(f"{argument}: {quoted(text)} is in the future. Give an earlier time.")
    return moment


def _absolute(words: str) -> float | None:
    if re.fullmatch(r"@?[0-9]{10}(\.[0-9]+)?", words):
        return float(words.lstrip("@"))
    parts = _CLOCK.fullmatch(words)
    day = _day(parts["date"] if parts else words)
    if day is None:
        return None
    clock = [int(part) for part in parts["clock"].split(":")] if parts else []
    hour, minute, second = (*clock, 0, 0, 0)[:3]
    try:
        zone = None
        if parts and parts["zone"]:
            zone = datetime.strptime(re.sub("z|utc", "+0000", parts["zone"]), "%z").tzinfo
        return datetime(day.year, day.month, day.day, hour, minute, second, 0, zone).timestamp()
    except (ValueError, OverflowError, OSError):
        return None


def _day(words: str) -> date | None:
    if words in _DAYS_AGO:
        return date.today() - timedelta(days=_DAYS_AGO[words])
    # A number with fewer digits than a date, or with one decimal point, is seconds.
    if not re.fullmatch(r"[0-9]{1,7}|[0-9]*\.[0-9]*", words):
        for layout in _DATES:
            with contextlib.suppress(ValueError):
                return datetime.strptime(re.sub(r"[-/., ]+", "-", words), layout).date()
    return None
