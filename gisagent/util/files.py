"""Atomic file writes: neither a reader nor a crash ever sees a partial file."""

import contextlib
import os
from pathlib import Path

# Glob for the temporary files that `replace_file` leaves behind if it is killed.
DRAFTS = f".{'[0-9a-f]' * 16}.tmp"


def replace_file(
    path: Path, text: str | bytes, *, mode: int = 0o666, durable: bool = False
) -> None:
    """Replace ``path`` atomically, also on NFS. A link at that name is replaced, not followed."""
    temporary = path.with_name(f".{os.urandom(8).hex()}.tmp")
    try:
        descriptor = os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)
        with open(descriptor, "wb") as file:
            file.write(text.encode(errors="backslashreplace") if isinstance(text, str) else text)
            if durable:
                file.flush()
                os.fsync(descriptor)
        os.replace(temporary, path)
    except BaseException as error:
        with contextlib.suppress(OSError):
            temporary.unlink()
        if isinstance(error, OSError) and error.errno:
            # Report the target path: the temporary name would mean nothing to the user.
            raise OSError(error.errno, error.strerror, str(path)) from None
        raise


def nearest_existing(path: Path) -> Path:
    """This absolute path if it exists, or else its nearest existing parent."""
    return next(place for place in (path, *path.parents) if os.path.exists(place))
