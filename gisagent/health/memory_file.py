"""The daemon's open problems and baselines on disk, so that a restart ends none of them."""

import contextlib
import json
import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path

from gisagent.health.monitor import NodeMemory
from gisagent.settings import Settings
from gisagent.util import typed_json
from gisagent.util.errors import UsageError
from gisagent.util.files import replace_file
from gisagent.util.text import printable, read_bytes
from gisagent.util.threads import SerialExecutor

_MAX_BYTES = 4 * 2**20
_CLOSE_SECONDS = 2


class MemoryFile:
    """A file that is damaged or cannot be written costs a warning, and nothing else."""

    def __init__(self, settings: Settings, warn: Callable[[str], None]) -> None:
        self.path: Path = settings.state_folder / "health.json"
        self._warn = warn
        self._writer = SerialExecutor("health-memory")
        self._saved = NodeMemory()
        self._failing = False

    def load(self) -> NodeMemory:
        try:
            if not self.path.exists():
                return NodeMemory()
            data = json.loads(read_bytes(self.path, "health file", _MAX_BYTES))
            self._saved = typed_json.decode(NodeMemory, data)
        except (OSError, ValueError, RecursionError, UsageError) as error:
            shown = printable(str(self.path))
            self._warn(
                f"cannot read {shown}, so earlier problems are not known: "
                f"{printable(str(error)).rstrip('.')}. Look for them in `gisagent history`."
            )
        return self._saved

    def save(self, memory: NodeMemory) -> None:
        """Returns at once. A write that still waits for the disk will take the latest."""
        if memory != self._saved:
            self._saved = memory
            if not self._writer.waiting:
                self._writer.submit(lambda: self.write(self._saved))

    def keep_dcgm_xids(self, named: Mapping[str, tuple[int, ...]]) -> None:
        """Forget the XIDs that DCGM no longer names, so that they count if it names them again."""
        memory = self.load()
        kept = {
            uuid: tuple(code for code in codes if code in named.get(uuid, ()))
            for uuid, codes in memory.dcgm_xids.items()
        }
        with contextlib.suppress(OSError):
            # Root must not take the file from the daemon's user.
            if kept != memory.dcgm_xids and self.path.stat().st_uid == os.geteuid():
                self.write(replace(memory, dcgm_xids=kept))

    def close(self) -> None:
        self._writer.drain(_CLOSE_SECONDS)

    def write(self, memory: NodeMemory) -> None:
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            text = json.dumps({"format_version": 1, **typed_json.encode(memory)})
            replace_file(self.path, text, durable=True)
            self._failing = False
        except OSError as error:
            if not self._failing:
                self._warn(f"a restart will forget the cards' problems: {error}")
            self._failing = True
