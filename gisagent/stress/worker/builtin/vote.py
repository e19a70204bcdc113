"""Compares the checksums that the SMs made of the same work, and names those that differ."""

from __future__ import annotations

import struct
from collections import Counter
from ctypes import sizeof
from typing import Iterator, NamedTuple, Sequence

from .layout import GROUP_THREADS, GROUPS, RECORD_BYTES, Checksums, GroupReport, Record

_THREAD = struct.Struct("5I")
_GROUP_BYTES = GROUP_THREADS * sizeof(Checksums)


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
    words = memoryview(records).cast("I")
    seeds = zip(*(_of_each_block(words, "seed", group) for group in range(GROUPS)))
    fresh = [each == (seed,) * GROUPS for each in seeds]
    if not any(fresh):
        raise RuntimeError("the kernel ended without writing its results")
    ends = (_of_each_block(words, end, g) for end in ("first_sm", "last_sm") for g in range(GROUPS))
    sms = [
        seen[0] if written and seen.count(seen[0]) == len(seen) else None
        for seen, written in zip(zip(*ends), fresh)
    ]
    # The usual case, without a copy for each block: a paced load leaves the host little time.
    sums = records[Record.threads.offset : RECORD_BYTES]
    unanimous = all(records.startswith(sums, start + Record.threads.offset) for start in starts)

    groups = []
    for group in range(GROUPS):
        first = Record.threads.offset + group * _GROUP_BYTES
        voters = starts[:1] if unanimous else starts
        ballots = [records[start + first : start + first + _GROUP_BYTES] for start in voters]
        agreed, dissent = _count(ballots, sms, group * GROUP_THREADS)
        # From an SM that is right: a wrong one's report is as little to be trusted as its sums.
        block = ballots.index(agreed) if agreed and not unanimous else fresh.index(True)
        place = starts[block] + group * sizeof(GroupReport)
        groups.append(GroupVote(GroupReport.from_buffer_copy(records, place), agreed, dissent))
    return Vote(sms, groups, max(max(_of_each_block(words, "cycles", g)) for g in range(GROUPS)))


def result_bits(checksums: bytes) -> Iterator[tuple[int, ...]]:
    """The XOR of each thread's results, by word."""
    return (words[:4] for words in _THREAD.iter_unpack(checksums))


def _of_each_block(words: memoryview, field: str, group: int) -> list[int]:
    first = (group * sizeof(GroupReport) + getattr(GroupReport, field).offset) // 4
    return words[first :: RECORD_BYTES // 4].tolist()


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
