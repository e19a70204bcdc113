"""What each key does."""

import re
from dataclasses import replace

from gisagent.top.frame import Viewport

# A key's whole escape sequence, or one byte. A sequence's last letter must not count as a key.
_KEY = re.compile(rb"\x1b\[[0-?]*[ -/]*[@-~]|\x1bO.|.", re.DOTALL)
_FAR = 10**6
# By key: the lines and the pages that it scrolls down. Terminals send each in several ways.
_MOVES = {
    key: move
    for keys, move in (
        ((b"j", b"\x1b[B", b"\x1bOB"), (1, 0)),
        ((b"k", b"\x1b[A", b"\x1bOA"), (-1, 0)),
        ((b" ", b"\x1b[6~"), (0, 1)),
        ((b"b", b"\x1b[5~"), (0, -1)),
        ((b"G", b"\x1b[F", b"\x1bOF", b"\x1b[4~", b"\x1b[8~"), (_FAR, 0)),
        ((b"g", b"\x1b[H", b"\x1bOH", b"\x1b[1~", b"\x1b[7~"), (-_FAR, 0)),
    )
    for key in keys
}
QUIT = (b"q", b"Q")
# Ctrl-L
REDRAW = b"\x0c"


def split_keys(typed: bytes) -> list[bytes]:
    return _KEY.findall(typed)


def after_key(viewport: Viewport, key: bytes, page: int) -> Viewport:
    """The frame then limits the offset to the length of its list."""
    if key in (b"c", b"C"):
        return Viewport(cards_only=not viewport.cards_only)
    lines, pages = _MOVES.get(key, (0, 0))
    return replace(viewport, offset=max(0, viewport.offset + lines + pages * page))
