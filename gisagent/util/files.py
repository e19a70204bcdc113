"""Writing files so that a reader, or a crash, never finds half of one."""

import contextlib
import os
from pathlib import Path

# What `replace_file` leaves behind if it is killed.
DRAFTS = f".{'[0-9a-f]' * 16}.tmp"


def replace_file(path: Path, text: str, *, mode: int = 0o666, durable: bool = False) -> None:
    """Replace ``path`` atomically, also on NFS. A link at that name is replaced, not followed."""
    draft = path.with_name(f".{os.urandom(8).hex()}.tmp")
    try:
        descriptor = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)
        with open(descriptor, "w", encoding="utf-8", errors="backslashreplace") as file:
            file.write(text)
            if durable:
                file.flush()
                os.fsync(descriptor)
        os.replace(draft, path)
    except BaseException as error:
        with contextlib.suppress(OSError):
            draft.unlink()
        if isinstance(error, OSError) and error.errno:
            # The draft's name would mean nothing to whoever reads the message.
            raise OSError(error.errno, error.strerror, str(path)) from None
        raise


def nearest_existing(path: Path) -> Path:
    """The absolute path itself, or the folder in which making it would have to begin."""
    return next(place for place in (path, *path.parents) if os.path.exists(place))
