"""The parts that a report is laid out in. The text and the page are made from the same ones."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

Tone = Literal["good", "warning", "bad", "plain"]


@dataclass(frozen=True)
class Table:
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    # This many columns hold words; the rest hold figures, and are aligned right.
    words: int = 1
    footer: Sequence[str] = ()
    caption: str = ""


@dataclass(frozen=True)
class Remark:
    tone: Tone
    message: str
    next_step: str = ""
    evidence: Sequence[str] = ()


@dataclass(frozen=True)
class Remarks:
    title: str
    items: Sequence[Remark]


Block = Table | Remarks


def without_empty_columns(table: Table, empty: str) -> Table:
    kept = [
        column
        for column in range(len(table.header))
        if any(row[column] != empty for row in table.rows)
    ]
    header, footer, *rows = (
        [row[column] for column in kept] if row else ()
        for row in (table.header, table.footer, *table.rows)
    )
    words = sum(column < table.words for column in kept)
    return Table(table.title, header, rows, words, footer, table.caption)
