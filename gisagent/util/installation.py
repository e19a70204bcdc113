"""Notices that gisagent's files were replaced or removed while this process runs, as by pip."""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping
    from importlib.machinery import ModuleSpec

PACKAGE = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
RESTART = "gisagent was upgraded or removed while this process ran. Restart the process"


def _read(path: str) -> bytes | None:
    try:
        with open(path, "rb") as file:
            return file.read()
    except (FileNotFoundError, NotADirectoryError):
        return None


# By path. Until `pin`, only the file that holds the version: one read costs no start-up time.
_hashes = {path: hash(_read(path)) for path in [os.path.join(PACKAGE, "__init__.py")]}


def changed() -> bool:
    return not all(map(_is_unchanged, _hashes))


def require_unchanged() -> None:
    """Call it before starting a process from our files: another version could misread us."""
    if changed():
        raise OSError(RESTART)


def pin() -> None:
    """For a long life: watch every module, and keep the source of those not yet imported."""
    import zlib

    kept = {}
    for folder, _, names in os.walk(PACKAGE):
        for path in (os.path.join(folder, name) for name in names if name.endswith(".py")):
            source = _read(path)
            _hashes[path] = hash(source)
            module = os.path.relpath(path, os.path.dirname(PACKAGE)).replace(os.sep, ".")
            module = module.removesuffix(".py").removesuffix(".__init__")
            if source is not None and module not in sys.modules:
                kept[module] = path, zlib.compress(source, 1)
    sys.meta_path.insert(0, _KeptModules(kept))


def _is_unchanged(path: str) -> bool:
    return hash(_read(path)) == _hashes[path]


class _KeptModules:
    """An import hook that gives a module's original source once its file has changed."""

    def __init__(self, kept: "Mapping[str, tuple[str, bytes]]") -> None:
        self._kept = kept

    def find_spec(self, name: str, path: object, target: object = None) -> "ModuleSpec | None":
        if name not in self._kept or _is_unchanged(self._kept[name][0]):
            return None
        import zlib
        from importlib.machinery import SourceFileLoader
        from importlib.util import spec_from_file_location

        file, source = self._kept[name]

        class Loader(SourceFileLoader):
            def get_code(self, name: str):  # type: ignore[no-untyped-def]
                return self.source_to_code(zlib.decompress(source), file)

        return spec_from_file_location(name, file, loader=Loader(name, file))
