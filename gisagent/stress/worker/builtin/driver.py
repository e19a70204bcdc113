"""libcuda, through ctypes."""

from __future__ import annotations

import ctypes
from ctypes import c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p
from typing import Any

from .gpu import OutOfMemoryError

OUT_OF_MEMORY, PEER_ACCESS_ALREADY_ENABLED = 2, 704

_POINTER = _HANDLE = c_void_p
_ADDRESS = c_uint64
# Every call that the engine makes. Driver 460 has them all.
CALLS: dict[str, tuple[Any, ...]] = {
    "cuInit": (c_uint,),
    "cuGetErrorString": (c_int, _POINTER),
    "cuDriverGetVersion": (_POINTER,),
    "cuDeviceGet": (_POINTER, c_int),
    "cuDeviceGetName": (_POINTER, c_int, c_int),
    "cuDeviceGetAttribute": (_POINTER, c_int, c_int),
    "cuDeviceCanAccessPeer": (_POINTER, c_int, c_int),
    "cuDevicePrimaryCtxRetain": (_POINTER, c_int),
    "cuCtxSetCurrent": (_HANDLE,),
    "cuCtxEnablePeerAccess": (_HANDLE, c_uint),
    "cuModuleLoadDataEx": (_POINTER, c_char_p, c_uint, _POINTER, _POINTER),
    "cuModuleGetFunction": (_POINTER, _HANDLE, c_char_p),
    "cuFuncGetAttribute": (_POINTER, c_int, _HANDLE),
    "cuFuncSetAttribute": (_HANDLE, c_int, c_int),
    "cuLaunchKernel": (_HANDLE, *[c_uint] * 7, _HANDLE, _POINTER, _POINTER),
    "cuStreamCreate": (_POINTER, c_uint),
    "cuEventCreate": (_POINTER, c_uint),
    "cuEventRecord": (_HANDLE, _HANDLE),
    "cuEventSynchronize": (_HANDLE,),
    "cuEventElapsedTime": (_POINTER, _HANDLE, _HANDLE),
    "cuMemGetInfo_v2": (_POINTER, _POINTER),
    "cuMemAlloc_v2": (_POINTER, c_size_t),
    "cuMemAllocHost_v2": (_POINTER, c_size_t),
    "cuMemFree_v2": (_ADDRESS,),
    "cuMemsetD8Async": (_ADDRESS, ctypes.c_ubyte, c_size_t, _HANDLE),
    "cuMemcpyAsync": (_ADDRESS, _ADDRESS, c_size_t, _HANDLE),
}


class CudaError(RuntimeError):
    def __init__(self, status: int, text: str) -> None:
        super().__init__(text)
        self.status = status


class Driver:
    def __init__(self, library: str = "libcuda.so.1") -> None:
        self._library = ctypes.CDLL(library)
        for name, argument_types in CALLS.items():
            getattr(self._library, name).argtypes = argument_types
        self._context: int | None = None
        self.call("cuInit", 0)

    def use(self, context: int) -> None:
        """Make it the current one. Where torch is in the process too, there is only one."""
        if context != self._context:
            self.call("cuCtxSetCurrent", context)
            self._context = context

    def call(self, name: str, *arguments: Any) -> None:
        status = getattr(self._library, name)(*arguments)
        if status:
            words = c_char_p()
            self._library.cuGetErrorString(status, ctypes.byref(words))
            text = f"CUDA error {status} in {name}: {(words.value or b'').decode()}"
            raise OutOfMemoryError(text) if status == OUT_OF_MEMORY else CudaError(status, text)

    def get(self, kind: Any, name: str, *arguments: Any) -> Any:
        """For a call that returns a value of this C type through its first argument."""
        value = kind()
        self.call(name, ctypes.byref(value), *arguments)
        return value.value
