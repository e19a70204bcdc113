"""The lines for cards, slices and processes, at one width."""

import textwrap
from collections.abc import Iterator, Sequence

from gisagent.mapping.allocation import short_name
from gisagent.model.gpu_map import usual_number
from gisagent.model.health import Problem
from gisagent.top.columns import COLUMNS, Column
from gisagent.top.history import MAX_BARS
from gisagent.top.look import Line, Look, Span, cells
from gisagent.top.view import GpuView, ProcessView
from gisagent.util.words import UNKNOWN, size

# Two numbers, or a PCI bus ID, and a gap.
_NUMBERS = 14
_NAME, _WIDEST_NAME = 14, 28
_INDENT = " " * 5
_WIDEST_USER = 12
# Of a process's line: the indent, its cuda:N, its memory, and the gaps.
_PROCESS_FIXED = 31


class Table:
    """A wide screen gives longer names and histories. A narrow one loses the last columns."""

    def __init__(self, cards: Sequence[GpuView], width: int, look: Look) -> None:
        self._width, self._look = width, look
        # Where nvidia-smi is missing or hangs, NVML's numbers stand in, under their own name.
        self._by_smi = any(card.gpu.index.nvidia_smi is not None for card in cards)
        columns = list(COLUMNS)
        while (spare := width - _NUMBERS - _NAME - sum(c.width for c in columns)) < 0 and columns[
            1:
        ]:
            columns.pop()
        longest = max((cells(look.safe(short_name(card.gpu))) for card in cards), default=0)
        self._name = max(_NAME, min(longest, _WIDEST_NAME, _NAME + spare))
        # A single frame has no history that could use the room.
        more = max(0, spare - (self._name - _NAME)) * any(card.history for card in cards)
        self._columns = [(c, min(c.width + more // len(columns), MAX_BARS + 2)) for c in columns]
        processes = [
            p for card in cards for gpu in (card, *card.slices) for p in gpu.processes or ()
        ]
        self._pid = max((len(str(p.pid)) for p in processes), default=0)
        self._user = self._widest({p.user or UNKNOWN for p in processes}, _WIDEST_USER)
        room = width - _PROCESS_FIXED - self._pid - self._user
        self._owner = self._widest({p.owner or "" for p in processes}, max(room * 2 // 3, 12))

    def heading(self) -> Line:
        titles = "".join(column.title.rjust(width) for column, width in self._columns)
        numbers = "smi  cuda" if self._by_smi else "NVML cuda"
        return [(numbers.ljust(_NUMBERS) + "GPU".ljust(self._name) + titles, "dim")]

    def card(self, card: GpuView, *, cards_only: bool) -> Iterator[Line]:
        index, state = card.gpu.index, card.health.state
        number = index.nvidia_smi if self._by_smi else index.nvml
        yield [
            (f"{UNKNOWN if number is None else number:>3}  ", "bold"),
            self._cuda(card),
            (self._look.fit(short_name(card.gpu), self._name), "bold"),
            self._readings(card, COLUMNS),
        ]
        yield [
            (self._look.fit(str(card.gpu.bus_id or UNKNOWN), _NUMBERS), "dim"),
            (f"{self._look.sign('● ', '')}{state}".ljust(self._name), state),
            *((self._bars(card, c, width - 2).rjust(width), c.style) for c, width in self._columns),
        ]
        if cards_only:
            return
        for problem in card.health.problems:
            yield from self.problem(problem, _INDENT)
        if card.reason:
            yield from self.sentence(f"No readings: {card.reason}", "unknown", _INDENT)
            return
        # A MIG card's own list needs privileges, and its slices' lists do not.
        if card.processes or not card.gpu.mig_enabled:
            yield from self._processes(card)
        for part in card.slices:
            name = self._look.fit(f"MIG {part.gpu.profile or 'slice'}", self._name)
            # Power and temperature belong to the whole card.
            own = [column for column in COLUMNS if column.per_slice]
            yield [(_INDENT, ""), self._cuda(part), (name, ""), self._readings(part, own)]
            yield from self._processes(part)

    def problem(self, problem: Problem, indent: str = "") -> Iterator[Line]:
        yield from self.sentence(f"{problem.severity}: {problem.message}", problem.severity, indent)
        yield from self.sentence(problem.next_step, "", indent)

    def sentence(self, text: str, style: str, indent: str = "") -> Iterator[Line]:
        whole = self._look.safe(f"{' '.join(text.split()).rstrip('.')}.")
        room = max(self._width - len(indent), 20)
        for part in textwrap.wrap(whole, room, break_on_hyphens=False, max_lines=6):
            yield [(indent + part, style)]

    def _cuda(self, view: GpuView) -> Span:
        gpu = view.gpu
        text = UNKNOWN if gpu.index.cuda is None else f"cuda:{gpu.index.cuda}"
        differs = gpu.index.cuda is not None and usual_number(gpu) not in (None, gpu.index.cuda)
        return text.ljust(_NUMBERS - len(_INDENT)), "cyan" if differs else ""

    def _readings(self, view: GpuView, shown: Sequence[Column]) -> Span:
        degrees = self._look.sign("°", "")
        texts = (
            (column.text(view.values).replace("°", degrees) if column in shown else "").rjust(width)
            for column, width in self._columns
        )
        return "".join(texts), ""

    def _bars(self, card: GpuView, column: Column, count: int) -> str:
        past, signs = card.history.get(column.key, ())[-count:], self._look.bars
        top = card.values.get(column.top) if isinstance(column.top, str) else column.top
        if top is None and not card.values:
            return ""  # Its limit went with its readings, and an idle past would look full.
        # Without a known limit, the highest bar is the highest value in sight.
        span = (top or max(filter(None, past), default=0)) - column.bottom or 1
        last = len(signs) - 1
        return "".join(
            " " if v is None else signs[max(0, min(last, round((v - column.bottom) / span * last)))]
            for v in past
        )

    def _processes(self, view: GpuView) -> Iterator[Line]:
        if view.processes is None:
            yield [(f"{_INDENT}Its processes cannot be listed.", "dim")]
        for process in view.processes or ():
            yield self._process(process, last=process is (view.processes or ())[-1])

    def _process(self, process: ProcessView, *, last: bool) -> Line:
        look, index = self._look, process.cuda_index
        inside = f"as cuda:{'?' if index is None else index}" if process.compute else "graphics"
        owner = look.fit(process.owner or "", self._owner, keep_end=True) + "  " * bool(self._owner)
        line = [
            (_INDENT + (look.sign("└ ", "`-") if last else look.sign("├ ", "|-")), "dim"),
            (inside.ljust(11), "dim" if index is None else "cyan"),
            (f"{look.fit(process.user or UNKNOWN, self._user)}  {owner}", ""),
            (f"{size(process.memory_bytes):>8}  ", ""),
            (f"{process.pid:>{self._pid}} ", "dim"),
        ]
        room = self._width - sum(cells(text) for text, _ in line)
        return [*line, (look.fit(process.command or UNKNOWN, room), "")]

    def _widest(self, texts: set[str], most: int) -> int:
        return max(0, min(most, max((cells(self._look.safe(text)) for text in texts), default=0)))
