"""Commands to put in a message, which work as they stand."""

import importlib.util
import shlex
import shutil
import sys


def install_command(package: str, python: str = sys.executable) -> str:
    """It names the package, never an extra of ours: gisagent is not on PyPI."""
    shown = shlex.quote(python)
    command = f"{shown} -m pip install {package}"
    # uv leaves pip out of the environments that it makes.
    if python != sys.executable or importlib.util.find_spec("pip"):
        return command
    if shutil.which("uv"):
        return f"uv pip install --python {shown} {package}"
    return f"{shown} -m ensurepip && {command}"
