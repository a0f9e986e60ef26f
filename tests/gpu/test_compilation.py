import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")

PARTS = 2


@pytest.mark.parametrize("part", range(PARTS))
@pytest.mark.parametrize("capability", [80, 90])
def test_every_launch_configuration_fits_the_device(capability, part):
    # In a process of its own, since kernels that were defined for the interpreter cannot be compiled.
    finished = subprocess.run(
        [sys.executable, "-m", "tests.gpu.offline", str(capability), f"--part={part}", f"--parts={PARTS}"],
        cwd=Path(__file__).parents[2],
        env={**os.environ, "TRITON_INTERPRET": "0"},
        capture_output=True,
        text=True,
    )
    assert finished.returncode == 0, finished.stdout + finished.stderr
