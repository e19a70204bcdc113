"""Known answers, worked out on the host. They catch a fault that every SM shares.

A question gives all threads the same operands for one step. So no answer depends on which thread
holds which element of a matrix, and the kernel is the very one that makes the load.
"""

from __future__ import annotations

import math
import random
from fractions import Fraction
from typing import Callable, NamedTuple, Protocol, Sequence

from .arithmetic import FP32, Float, Integer, masks, pack, unpack
from .layout import LANES

WORD = 0xFFFFFFFF
# The special functions are approximations, with errors of about 2^-20 on these operands.
TOLERANCE = 1e-5

# For each lane, the first words of its result.
Answer = Sequence[Sequence[int]]


class Question(NamedTuple):
    """64 bits each: the even and the odd words."""

    a: int
    b: int
    c: int


class Examiner(Protocol):
    exact: bool

    def ask(self, draw: random.Random, values: str) -> Question:
        """`values` names a range."""

    def answer(self, question: Question, terms: int) -> Answer:
        """`terms` is the number of products in each sum, which differs between cards."""


def is_right(got: Sequence[int], answer: Sequence[int], exact: bool) -> bool:
    if exact:
        return all(ours == right for ours, right in zip(got, answer))
    gaps = (FP32.decode(ours) - FP32.decode(right) for ours, right in zip(got, answer))
    return all(abs(gap) < TOLERANCE for gap in gaps)


def _in_every_lane(elements: list[int], width: int) -> Answer:
    return [unpack(pack(elements, width), 32) * 2] * LANES


class Fma:
    exact = True

    def __init__(self, kind: Float) -> None:
        self._kind = kind

    def ask(self, draw: random.Random, values: str) -> Question:
        size = max(self._kind.width, 32)
        drawn = (
            draw.getrandbits(64) & free | fixed
            for free, fixed in masks(self._kind, self._kind, values)
        )
        return Question(*(pack(unpack(bits, size)[:1], size) for bits in drawn))

    def answer(self, question: Question, terms: int) -> Answer:
        """The sum, and then what rounding takes off the product."""
        kind, words = self._kind, max(self._kind.width // 32, 1)
        elements = list(zip(*(unpack(operand, kind.width) for operand in question)))
        sums = [kind.fma(a, b, c) for a, b, c in elements]
        # Adding -0 changes nothing, not even the sign of a zero.
        roundings = [kind.fma(a, b, kind.fma(a, b, kind.sign) ^ kind.sign) for a, b, _ in elements]
        first, second = (unpack(pack(each, kind.width), 32)[:words] for each in (sums, roundings))
        return [(first + second) * (2 // words)] * LANES


class Matrix:
    """Odd integers below 2^bits, whose sums are exact however a tensor core aligns and rounds."""

    exact = True

    def __init__(self, operand: Float | Integer, addend: Float | Integer, bits: int) -> None:
        self._operand, self._addend, self._limit = operand, addend, 1 << bits
        self._in_a_word = max(1, 32 // operand.width)

    def ask(self, draw: random.Random, values: str) -> Question:
        def odd_numbers(kind: Float | Integer, count: int) -> int:
            numbers = (draw.randrange(1 - self._limit, self._limit, 2) for _ in range(count))
            return pack([kind.encode(number) for number in numbers], kind.width)

        a, b = (odd_numbers(self._operand, self._in_a_word) for _ in "ab")
        return Question(a, b, odd_numbers(self._addend, 1))

    def answer(self, question: Question, terms: int) -> Answer:
        operand, addend = self._operand, self._addend
        a, b = (
            [int(operand.decode(x)) for x in unpack(side, operand.width)] for side in question[:2]
        )
        products = sum(a[term % len(a)] * b[term % len(b)] for term in range(terms))
        c = int(addend.decode(unpack(question.c, addend.width)[0]))
        return _in_every_lane([addend.encode(products + c)], addend.width)


class SpecialFunctions:
    exact = False

    def ask(self, draw: random.Random, values: str) -> Question:
        return Question(pack([FP32.encode(Fraction(draw.uniform(0.5, 2)))], 32), 0, 0)

    def answer(self, question: Question, terms: int) -> Answer:
        x = float(FP32.decode(question.a & WORD))
        results = x**-0.5, 2**x, math.log2(x), math.sin(x)
        return [[FP32.encode(Fraction(result)) for result in results]] * LANES


class Words:
    """For a unit whose result is `formula(a, b, c, lane)`, of random words."""

    exact = True

    def __init__(self, formula: Callable[[int, int, int, int], Sequence[int]]) -> None:
        self._formula = formula

    def ask(self, draw: random.Random, values: str) -> Question:
        return Question(*(pack([draw.getrandbits(32)], 32) for _ in "abc"))

    def answer(self, question: Question, terms: int) -> Answer:
        a, b, c = (operand & WORD for operand in question)
        return [[word & WORD for word in self._formula(a, b, c, lane)] for lane in range(LANES)]


def integers(a: int, b: int, c: int, lane: int) -> list[int]:
    return [a * b + c, a * b >> 32, (b << 32 | a) << b % 32 >> 32, min(a, b) - (a | b) + c]


def storage(a: int, b: int, c: int, lane: int) -> list[int]:
    return [c ^ (c + 1) ^ (c + 2), c, c, c]


def shuffle(a: int, b: int, c: int, lane: int) -> list[int]:
    folded = 0
    for distance in range(1, 8):
        folded ^= (a ^ b ^ c) + (lane ^ distance)
    return [folded]


def atomics(a: int, b: int, c: int, lane: int) -> list[int]:
    return [c + a, (c + a) ^ b] * 2
