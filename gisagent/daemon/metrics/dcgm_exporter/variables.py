"""dcgm-exporter's environment variables, as our settings."""

from collections.abc import Callable, Mapping

from gisagent.settings import ROWS
from gisagent.util.errors import UsageError
from gisagent.util.parsers import count

VARIABLES = {
    "DCGM_EXPORTER_COLLECTORS": "collectors",
    "DCGM_EXPORTER_LISTEN": "listen",
    "DCGM_EXPORTER_INTERVAL": "interval",
    "DCGM_EXPORTER_KUBERNETES": "kubernetes",
    "DCGM_REMOTE_HOSTENGINE_INFO": "dcgm_host",
    "DCGM_HPC_JOB_MAPPING_DIR": "hpc_job_mapping_dir",
    "DCGM_EXPORTER_NO_HOSTNAME": "no_hostname",
    "DCGM_EXPORTER_USE_OLD_NAMESPACE": "use_old_namespace",
    "DCGM_EXPORTER_WEB_CONFIG_FILE": "web_config_file",
    "DCGM_POD_RESOURCES_KUBELET_SOCKET": "kubelet_socket",
    "DCGM_EXPORTER_DEBUG": "debug",
    "DCGM_EXPORTER_LOG_FORMAT": "log_format",
}
# Pods are matched by UUID and by device name alike, so this one has nothing to choose.
_NEEDLESS = ("DCGM_EXPORTER_KUBERNETES_GPU_ID_TYPE",)
_PREFIXES = ("DCGM_EXPORTER_", "KUBERNETES_VIRTUAL_GPUS", "KUBERNETES_ENABLE_DRA")
# Kubernetes makes these in every pod for a Service called dcgm-exporter.
_SERVICE_LINKS = ("DCGM_EXPORTER_SERVICE_", "DCGM_EXPORTER_PORT")


def milliseconds(text: str, origin: str) -> str:
    try:
        return f"{count(text.strip())}ms"
    except UsageError as error:
        raise UsageError(f"{origin} is in milliseconds: {error}") from None


def exporter_settings(environ: Mapping[str, str], warn: Callable[[str], None]) -> dict[str, str]:
    """By setting, the checked text of each variable that no GISAGENT_* variable overrides."""
    values = {}
    for variable, text in sorted(environ.items()):
        name, text = VARIABLES.get(variable), text.strip()
        if name is None:
            known = variable in _NEEDLESS or variable.startswith(_SERVICE_LINKS)
            if variable.startswith(_PREFIXES) and not known:
                warn(f"{variable} has no effect in gisagent.")
        elif text and not environ.get(f"GISAGENT_{name.upper()}", "").strip():
            values[name] = milliseconds(text, variable) if name == "interval" else text
            try:
                ROWS[name].metadata["parse"](values[name])
            except UsageError as error:
                raise UsageError(f"{variable}: {error}") from None
    return values
