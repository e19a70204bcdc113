"""Simulates the module ``dcgm_structs``, with the same names."""

import ctypes
from types import SimpleNamespace
from typing import Any


class DCGMError(Exception):
    def __init__(self, value: int) -> None:
        super().__init__(f"simulated error {value}")
        self.value = value


class Struct(SimpleNamespace):
    @property
    def _fields_(self) -> list[tuple[str]]:
        return [(name,) for name in vars(self)]


class _VersionInfo(ctypes.Structure):
    _fields_ = (("version", ctypes.c_uint32), ("rawBuildInfoString", ctypes.c_char * 512))


def _check_return(code: int) -> None:
    if code:
        raise DCGMError(code)


def structs_module(agent: Any, version: str) -> SimpleNamespace:
    return SimpleNamespace(
        DCGMError=DCGMError,
        c_dcgmConnectV2Params_v2=Struct,
        c_dcgmGroupEntityPair_t=Struct,
        c_dcgmRunDiag_t=lambda: (
            Struct(gpuList="") if version.startswith("3.") else Struct(entityIds="", groupId=0)
        ),
        c_dcgmVersionInfo_v2=_VersionInfo,
        dcgmVersionInfo_version2=ctypes.sizeof(_VersionInfo) | 2 << 24,
        _dcgmCheckReturn=_check_return,
        _dcgmGetFunctionPointer=lambda name: getattr(agent, name),
    )
