"""Triton's real launcher over a driver that only records what it is sent."""

import ctypes
import subprocess
import tempfile
from pathlib import Path

import triton
from torch.utils._pytree import tree_leaves
from triton.backends.nvidia.driver import CudaDriver

STREAM = 0x5EED


class StubDriver(CudaDriver):
    def __init__(self, capability):
        self._folder = tempfile.TemporaryDirectory()
        library, source = Path(self._folder.name, "libcuda.so.1"), Path(__file__).with_suffix(".c")
        subprocess.check_call(["cc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", library, source])
        self._library = ctypes.CDLL(library, ctypes.RTLD_GLOBAL)
        triton.knobs.nvidia.libcuda_path = self._folder.name
        super().__init__()
        self.get_current_device = lambda: 0
        self.get_current_stream = lambda device: STREAM
        self.get_device_capability = lambda device: divmod(capability, 10)

    def sent_by(self, launch, binary):
        """The bytes that reach the driver when `launch` runs, read as the parameters of `binary`."""
        kinds = [each for each in tree_leaves(list(binary.src.signature.values())) if each != "constexpr"]
        sizes = [8 if kind[0] == "*" else -(-int(kind.lstrip("iufp")) // 8) for kind in kinds]
        sizes += [8, 8, 0]  # Triton adds two pointers to scratch memory
        (ctypes.c_int * 256).in_dll(self._library, "parameter_sizes")[: len(sizes)] = sizes
        last = (ctypes.c_char * 4096).in_dll(self._library, "last_launch")
        last.raw = bytes(len(last))
        launch()
        assert any(last.raw), "nothing was launched"
        return last.raw
