"""Which GPU is which, and what a job did on it.

Importing this package starts nothing and never initialises CUDA. The names in ``__all__`` are
the public interface; every submodule is private.
"""

# Not imported from typing: every child process pays for what this module imports.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from gisagent.api import GisagentError, Gpu, GpuMap, free_gpus, gpus, load, resolve, track

__version__ = "0.1.0"
__all__ = [
    "GisagentError",
    "Gpu",
    "GpuMap",
    "__version__",
    "free_gpus",
    "gpus",
    "load",
    "resolve",
    "track",
]


def __getattr__(name: str) -> object:
    if name in __all__:
        from gisagent import api

        return getattr(api, name)
    raise AttributeError(f"module 'gisagent' has no attribute {name!r}")


def __dir__() -> list[str]:
    return list(__all__)
