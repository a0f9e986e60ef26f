import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")

# Only the binaries are read. Line info stays on, as for users, since it changes what the assembler spills.
SETTINGS = {"TRITON_INTERPRET": "0", "TRITON_STORE_BINARY_ONLY": "1"}


@pytest.mark.parametrize("capability", [80, 90])
def test_every_kernel_compiles_fits_and_launches(capability):
    # In a process of its own, since kernels that were defined for the interpreter cannot be compiled.
    finished = subprocess.run(
        [sys.executable, "-m", "tests.gpu.offline", str(capability)],
        cwd=Path(__file__).parents[2],
        env=os.environ | SETTINGS,
        capture_output=True,
        text=True,
    )
    assert finished.returncode == 0, finished.stdout + finished.stderr
