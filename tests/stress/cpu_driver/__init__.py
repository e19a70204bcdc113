"""Builds the libcuda of driver.cpp, and lets a test give it defects."""

import ctypes
import shutil
import subprocess
from pathlib import Path

from gisagent.stress.worker.builtin import modules

HERE = Path(__file__).parent
ROOT = HERE.parents[2]
SM_IDS = (0, 2, 5)


class Defect(ctypes.Structure):
    _fields_ = (
        ("instruction", ctypes.c_char * 16),
        *((name, ctypes.c_int) for name in ("sm", "lane")),
        *((name, ctypes.c_uint) for name in ("bits", "only_if_zero")),
        *((name, ctypes.c_long) for name in ("skip", "count")),
    )


def build(folder):
    """scripts/build-kernels must have installed cuda.h."""
    (headers,) = ROOT.glob(".venv-kernels/lib/*/site-packages/nvidia/cuda_runtime/include")
    library = folder / "libcuda.so.1"
    includes = [f"-I{each}" for each in (HERE, modules.FOLDER, headers)]
    options = ["-std=c++17", "-O2", "-fno-strict-aliasing", "-shared", "-fPIC", *includes]
    subprocess.run(["g++", *options, HERE / "driver.cpp", "-o", library], check=True)
    return library


class Copy:
    """The library with a state of its own."""

    def __init__(self, library, folder):
        self.path = str(shutil.copy(library, folder))
        self._library = ctypes.CDLL(self.path)

    def set_defect(self, instruction, sm, lane, bits, only_if_zero=0, skip=0, count=2**40):
        defect = Defect.in_dll(self._library, "defect")
        defect.__init__(instruction.encode(), sm, lane, bits, only_if_zero, skip, count)

    def leave_sms_unused(self, count):
        ctypes.c_int.in_dll(self._library, "unused_sms").value = count
