"""DCGM's return codes, and an exception for them that can be passed between processes."""

from gisagent.util.errors import UnavailableError

BAD_PARAMETER = -1
NO_SUCH_GROUP = -5
NOT_SUPPORTED = -6
TIMEOUT = -11
STRUCT_MISMATCH = -12
UNKNOWN_FIELD = -13
NO_SUCH_JOB = -14
NOT_WATCHED = -16
FUNCTION_MISSING = -20
DISCONNECTED = -21
MIXED_MODELS = -23
TABLE_FULL = -24
DUPLICATE = -26
NEEDS_ROOT = -29
NO_MODULE = -33
IN_USE = -34
DIAG_RUNNING = -39
NO_NVVS = -52
NVVS_KILLED = -53
PAUSED = -54
NO_NVML = -56

_VERSION_MISMATCH = (
    "DCGM's bindings, library and host engine differ in version. "
    "Install one version of all three, and restart the engine"
)
_MESSAGES = {
    TIMEOUT: "DCGM's host engine has stopped answering. Restart nvidia-dcgm",
    STRUCT_MISMATCH: _VERSION_MISMATCH,
    FUNCTION_MISSING: _VERSION_MISMATCH,
    DISCONNECTED: "the connection to DCGM's host engine was lost. Check that nvidia-dcgm runs",
    TABLE_FULL: "DCGM's table of groups is full. `dcgmi group -l` shows what can be deleted",
    NEEDS_ROOT: "DCGM's engine needs root for this. Use a host engine that runs as root",
    NO_MODULE: "a module of DCGM is not loaded. `dcgmi modules -l` shows which",
    NO_NVML: "DCGM's engine knows no GPU, perhaps because it started before the driver. Restart it",
}


class DcgmError(UnavailableError):
    """A failed DCGM call. ``detail`` is shown if we have no message of our own for the code."""

    def __init__(self, code: int, detail: str = "") -> None:
        super().__init__(code, detail)
        self.code = code
        self.detail = detail

    @property
    def refuses_request(self) -> bool:
        """Whether a sound engine turned down this very request, so that another may succeed."""
        return self.code not in (TIMEOUT, DISCONNECTED, TABLE_FULL, PAUSED)

    def __str__(self) -> str:
        return _MESSAGES.get(self.code) or f"DCGM gave error {self.code} ({self.detail})"
