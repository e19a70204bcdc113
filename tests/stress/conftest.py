import os
import shlex
import sys
from pathlib import Path

import pytest


@pytest.fixture
def quick_workers(monkeypatch, short_tmp):
    """The simulated engine alone: importing torch takes seconds for each GPU."""
    words = [sys.executable, "-I", "-S", str(Path(__file__).with_name("quick_worker.py"))]
    python = short_tmp / "quick-python"
    python.write_text(f'#!/bin/sh\nexec {shlex.join(words)} "$@"\n')
    python.chmod(0o755)
    monkeypatch.setenv("GISAGENT_PYTHON", str(python))
    monkeypatch.setenv("GISAGENT_ENGINE", "builtin")


@pytest.fixture
def no_torch(monkeypatch, short_tmp):
    (short_tmp / "sitecustomize.py").write_text("import sys; sys.modules['torch'] = None")
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(short_tmp), *sys.path]))
