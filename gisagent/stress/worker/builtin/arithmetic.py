"""Number formats: the masks that draw operands from a range of values, and exact arithmetic."""

from __future__ import annotations

from fractions import Fraction
from typing import NamedTuple, Tuple

RANGES = ("normal", "tiny", "huge", "subnormal", "cancelling")
ALL_BITS = (1 << 64) - 1

# Of 64 bits: those that are drawn at random, and those that are always set.
Masks = Tuple[int, int]


class Float(NamedTuple):
    exponent_bits: int
    mantissa_bits: int

    @property
    def width(self) -> int:
        return 1 + self.exponent_bits + self.mantissa_bits

    @property
    def bias(self) -> int:
        return (1 << self.exponent_bits - 1) - 1

    @property
    def sign(self) -> int:
        return 1 << self.width - 1

    def decode(self, bits: int) -> Fraction:
        """Of a finite number."""
        exponent, mantissa = divmod(bits & ~self.sign, 1 << self.mantissa_bits)
        mantissa |= bool(exponent) << self.mantissa_bits
        size = mantissa * Fraction(2) ** (max(exponent, 1) - self.bias - self.mantissa_bits)
        return -size if bits & self.sign else size

    def encode(self, value: Fraction | int) -> int:
        """Rounds to the nearest number, and a tie to the even one. It must not overflow."""
        size = abs(Fraction(value))
        power = size.numerator.bit_length() - size.denominator.bit_length()
        power -= size < Fraction(2) ** power
        exponent = max(power + self.bias, 1) if size else 1
        mantissa = round(size / Fraction(2) ** (exponent - self.bias - self.mantissa_bits))
        # The mantissa's leading 1 adds itself to the exponent.
        return ((exponent - 1 << self.mantissa_bits) + mantissa) | self.sign * (value < 0)

    def fma(self, a: int, b: int, c: int) -> int:
        exact = self.decode(a) * self.decode(b) + self.decode(c)
        return self.encode(exact) if exact else (a ^ b) & c & self.sign


class Integer(NamedTuple):
    width: int

    def decode(self, bits: int) -> int:
        return bits - (bits >> self.width - 1 << self.width)

    def encode(self, value: int) -> int:
        return value % (1 << self.width)


FP64, FP32, FP16, BF16, FP8 = Float(11, 52), Float(8, 23), Float(5, 10), Float(8, 7), Float(4, 3)
INT32, INT8 = Integer(32), Integer(8)


def pack(values: list[int], width: int) -> int:
    """64 bits filled with these values, over and over."""
    return sum(values[place % len(values)] << place * width for place in range(64 // width))


def unpack(bits: int, width: int) -> list[int]:
    return [bits >> place & (1 << width) - 1 for place in range(0, 64, width)]


def masks(operand: Float | Integer, addend: Float | Integer, name: str) -> list[Masks]:
    """For a, b and c of `a * b + c`. The product and c are of one size, so both affect the sum."""
    if isinstance(operand, Integer) or isinstance(addend, Integer):
        return [(ALL_BITS, 0)] * 3
    if name == "cancelling":
        return [_near_one(operand, True), _near_one(operand, False), _near_one(addend, True)]
    bias, shift = operand.bias, addend.bias - operand.bias
    # "huge" leaves room for a sum of 32 products.
    lowest = {"normal": bias - 3, "huge": max(bias + 1, 2 * bias - 10)}.get(name, 0)
    spread = name != "subnormal"
    return [
        _exponents(operand, lowest, spread),
        _exponents(operand, bias - 3, True),
        _exponents(addend, lowest + shift, spread),
    ]


def _exponents(kind: Float, lowest: int, spread: bool) -> Masks:
    """Any sign and mantissa, with the `lowest` exponent or, if `spread`, one of four from there."""
    drawn = kind.sign | (1 << kind.mantissa_bits + 2 * spread) - 1
    return pack([drawn], kind.width), pack([lowest << kind.mantissa_bits], kind.width)


def _near_one(kind: Float, signed: bool) -> Masks:
    drawn = kind.sign * signed | (1 << (kind.mantissa_bits + 1) // 2) - 1
    return pack([drawn], kind.width), pack([kind.encode(1)], kind.width)
