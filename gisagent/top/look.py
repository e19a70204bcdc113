"""Styled text for one terminal: its colours, its characters, and their widths."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from rich.cells import cell_len

from gisagent.util.text import printable

# A piece of text, and a key of `_STYLES` or "".
Span = tuple[str, str]
Line = list[Span]

# The terminal's own colours, so that light and dark themes both work.
_STYLES = {
    "bold": "1",
    "dim": "2",
    "green": "2;32",
    "blue": "2;34",
    "magenta": "2;35",
    "cyan": "36",
    "healthy": "32",
    "warning": "1;33",
    "failure": "1;31",
    "unknown": "33",
}


@dataclass(frozen=True)
class Look:
    colour: bool = False
    unicode: bool = True

    @classmethod
    def of(cls, environ: Mapping[str, str], encoding: str, *, terminal: bool) -> "Look":
        # Python turns the C locale into UTF-8, and sets LC_CTYPE to say so. The terminal stays.
        ctype = environ.get("LC_CTYPE", "").removeprefix("C.UTF-8")
        locale = environ.get("LC_ALL") or ctype or environ.get("LANG") or encoding
        unicode = all("utf8" in name.lower().replace("-", "") for name in (locale, encoding))
        return cls(terminal and not environ.get("NO_COLOR"), unicode)

    @property
    def bars(self) -> str:
        # No full block, which would touch the number above it.
        return "▁▂▃▄▅▆▇" if self.unicode else "_.-=+*#"

    def sign(self, unicode: str, plain: str) -> str:
        return unicode if self.unicode else plain

    def safe(self, text: str) -> str:
        """Anyone's text, with escapes for all that this terminal would obey or could not show."""
        text = printable(text)
        return text if self.unicode else text.encode("ascii", "backslashreplace").decode()

    def fit(self, text: str, width: int, *, keep_end: bool = False) -> str:
        """Anyone's text in exactly ``width`` cells. ``keep_end`` cuts its middle, not its end."""
        text = self.safe(text)
        if cells(text) > width:
            cut = self.sign("…", "~")[: max(width, 0)]
            end = _start(text[::-1], (width - 1) // 2)[::-1] if keep_end else ""
            text = _start(text, width - 1 - cells(end)) + cut + end
        return text + " " * (width - cells(text))

    def paint(self, line: Iterable[Span], width: int) -> str:
        """A line as it is sent to the terminal, in at most ``width`` cells."""
        painted = []
        for span, style in line:
            # Again here, so that no text can reach the terminal unchecked.
            text = self.safe(span)
            if (size := cells(text)) > width:
                # With the sign of a cut, or half a number would read as a whole one.
                text, size = self.fit(text.rstrip(), width), width
            width -= size
            styled = self.colour and style and text.strip()
            painted.append(f"\x1b[{_STYLES[style]}m{text}\x1b[m" if styled else text)
        return "".join(painted).rstrip()


def cells(text: str) -> int:
    return len(text) if text.isascii() else cell_len(text)


def _start(text: str, width: int) -> str:
    """As much of the start as fits."""
    if text.isascii():
        return text[: max(width, 0)]
    while text and cell_len(text) > width:
        # No character is wider than two cells.
        text = text[: -max(1, (cell_len(text) - width) // 2)]
    return text
