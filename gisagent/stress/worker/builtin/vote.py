"""Compares the checksums that the SMs made of the same work, and names those that differ."""

from __future__ import annotations

import struct
from collections import Counter
from ctypes import sizeof
from typing import Iterator, NamedTuple, Sequence

from .layout import GROUP_THREADS, GROUPS, RECORD_BYTES, Checksums, GroupReport, Record

_THREAD = struct.Struct("5I")
_GROUP_BYTES = GROUP_THREADS * sizeof(Checksums)
_REPORT_WORDS = sizeof(GroupReport) // 4
_REPORTS = struct.Struct(f"{GROUPS * _REPORT_WORDS}I")


class Difference(NamedTuple):
    # None if the vote cannot tell which SM is wrong.
    sm: int | None
    thread: int
    expected: int
    got: int
    words: int


class GroupVote(NamedTuple):
    report: GroupReport
    # The checksums of its threads that most SMs gave. None if there is no majority.
    agreed: bytes | None
    # For each SM that disagrees, its first wrong threads.
    dissent: list[list[Difference]]


class Vote(NamedTuple):
    # For each block; None if it moved, or left no record.
    sms: list[int | None]
    groups: list[GroupVote]
    # Of the slowest SM.
    cycles: int


def count_votes(records: bytes, seed: int) -> Vote:
    starts = range(0, len(records), RECORD_BYTES)
    headers = [_REPORTS.unpack_from(records, start) for start in starts]
    fresh = [header[::_REPORT_WORDS] == (seed,) * GROUPS for header in headers]
    if not any(fresh):
        raise RuntimeError("the kernel ended without writing its results")
    sms = [_sm(header) if written else None for header, written in zip(headers, fresh)]

    groups = []
    for group in range(GROUPS):
        first = Record.threads.offset + group * _GROUP_BYTES
        ballots = [records[start + first : start + first + _GROUP_BYTES] for start in starts]
        agreed, dissent = _count(ballots, sms, group * GROUP_THREADS)
        # From an SM that is right: a wrong one's report is as little to be trusted as its sums.
        block = ballots.index(agreed) if agreed else fresh.index(True)
        place = starts[block] + group * sizeof(GroupReport)
        groups.append(GroupVote(GroupReport.from_buffer_copy(records, place), agreed, dissent))
    return Vote(sms, groups, max(max(header[3::_REPORT_WORDS]) for header in headers))


def result_bits(checksums: bytes) -> Iterator[tuple[int, ...]]:
    """The XOR of each thread's results, by word."""
    return (words[:4] for words in _THREAD.iter_unpack(checksums))


def _sm(header: Sequence[int]) -> int | None:
    seen = {*header[1::_REPORT_WORDS], *header[2::_REPORT_WORDS]}
    return seen.pop() if len(seen) == 1 else None


def _count(
    ballots: list[bytes], sms: list[int | None], first_thread: int
) -> tuple[bytes | None, list[list[Difference]]]:
    if ballots.count(ballots[0]) == len(ballots):
        return ballots[0], []
    leader, votes = Counter(ballots).most_common(1)[0]
    if 2 * votes > len(ballots):
        losers = [(ballot, sm) for ballot, sm in zip(ballots, sms) if ballot != leader]
        return leader, [_differences(leader, *loser, first_thread) for loser in losers]
    other = next(ballot for ballot in ballots if ballot != leader)
    only_sm = sms[0] if len(set(sms)) == 1 else None
    return None, [_differences(leader, other, only_sm, first_thread)]


def _differences(right: bytes, wrong: bytes, sm: int | None, first_thread: int) -> list[Difference]:
    found = []
    pairs = zip(_THREAD.iter_unpack(right), _THREAD.iter_unpack(wrong))
    for thread, (expected, got) in enumerate(pairs, first_thread):
        # The first pair of words that differs; the chain only if the errors cancelled in those.
        for part in (slice(0, 2), slice(2, 4), slice(4, 5)):
            if expected[part] != got[part]:
                words = 2 if any(expected[part][1:] + got[part][1:]) else 1
                found.append(Difference(sm, thread, _join(expected[part]), _join(got[part]), words))
                break
        if len(found) == 4:
            break
    return found


def _join(words: Sequence[int]) -> int:
    return sum(word << 32 * place for place, word in enumerate(words))
