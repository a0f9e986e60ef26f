"""Compiles and launches CUDA C++ for Hopper GPUs, for what Triton cannot express.

NVRTC and its Python bindings come with torch's CUDA wheels, so no toolkit is needed.
"""

import ctypes
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ..torch_compat import current_raw_stream


def _checked(status: Any, *results: Any) -> Any:
    if status:
        raise RuntimeError(f"a CUDA call failed with {status.name}")
    return results[0] if results else None


def compiled(source: str) -> tuple[bytes, str]:
    """The binary, and what the assembler said of it."""
    from cuda.bindings import nvrtc

    options = [b"--gpu-architecture=sm_90a", b"--std=c++17", b"--ptxas-options=--verbose"]
    program = _checked(*nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", 0, [], []))
    try:
        (failed,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        log = bytearray(_checked(*nvrtc.nvrtcGetProgramLogSize(program)))
        _checked(*nvrtc.nvrtcGetProgramLog(program, log))
        if failed:
            raise RuntimeError(f"NVRTC could not compile a kernel:\n{log.decode()}")
        binary = bytearray(_checked(*nvrtc.nvrtcGetCUBINSize(program)))
        _checked(*nvrtc.nvrtcGetCUBIN(program, binary))
    finally:
        nvrtc.nvrtcDestroyProgram(program)
    return bytes(binary), log.decode()


class HopperKernel:
    """A kernel on one device, whose one parameter is a struct of 64-bit fields: pointers, then sizes."""

    def __init__(self, source: str, name: str, threads: int, shared_bytes: int, device: int) -> None:
        from cuda.bindings import driver

        self._driver, self._device, self._block = driver, device, (threads, 1, 1, shared_bytes)
        self._context = _checked(*driver.cuDevicePrimaryCtxRetain(device))
        _checked(*driver.cuCtxPushCurrent(self._context))
        try:
            module = _checked(*driver.cuModuleLoadData(compiled(source)[0]))
            self._function = _checked(*driver.cuModuleGetFunction(module, name.encode()))
            limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            _checked(*driver.cuFuncSetAttribute(self._function, limit, shared_bytes))
        finally:
            driver.cuCtxPopCurrent()

    def __call__(self, programs: int, tensors: Sequence[Tensor | None], sizes: Sequence[int]) -> None:
        driver, stream = self._driver, current_raw_stream(self._device)
        # The driver takes a list of pointers to parameters. Ours is the first word, and points at the rest.
        fields = [0, *[0 if each is None else each.data_ptr() for each in tensors], *sizes]
        words = (ctypes.c_int64 * len(fields))(*fields)
        address = ctypes.addressof(words)
        words[0] = address + 8
        driver.cuCtxPushCurrent(self._context)  # autograd's threads may have none
        outcome = driver.cuLaunchKernel(self._function, programs, 1, 1, *self._block, stream, address, 0)
        driver.cuCtxPopCurrent()
        _checked(*outcome)
