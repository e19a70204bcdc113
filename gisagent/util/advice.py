"""Shell commands for error messages, ready to copy and run."""

import importlib.util
import shlex
import shutil
import sys


def install_command(package: str, python: str = sys.executable) -> str:
    """The command that installs a package. Not as a gisagent extra: gisagent is not on PyPI."""
    shown = shlex.quote(python)
    command = f"{shown} -m pip install {package}"
    # uv leaves pip out of the environments that it makes.
    if python != sys.executable or importlib.util.find_spec("pip"):
        return command
    if shutil.which("uv"):
        return f"uv pip install --python {shown} {package}"
    return f"{shown} -m ensurepip && {command}"
