"""What a sweep runs in another process: cases held to AVX2, and the import."""

import multiprocessing
import os
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from unittest.mock import patch

from .trial import Outcome, Trial

# Each library reads its own when it loads.
_AVX2 = {
    "SPARSECL_ISA": "avx2",
    "ATEN_CPU_CAPABILITY": "avx2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
}
_TIMED_IMPORT = (
    "import time, torch; t = time.perf_counter(); import sparsecl_kernels; print(time.perf_counter() - t)"
)


class Avx2Process:
    """Runs trials with our kernels and torch's held to AVX2. It starts when it is first needed."""

    def __init__(self) -> None:
        self._pool: ProcessPoolExecutor | None = None

    def run(self, trial: Trial, budget: float) -> Outcome:
        self._pool = self._pool or ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        with patch.dict(os.environ, _AVX2):
            outcome = self._pool.submit(trial.run, budget)
        try:
            return outcome.result()
        except BrokenProcessPool:
            self.close()
            return Outcome(trial.family, trial.draw()[2], failure="its process died")

    def close(self) -> None:
        if self._pool is not None:
            self._pool.shutdown(cancel_futures=True)
            self._pool = None


def import_seconds() -> float:
    """On top of torch's."""
    return float(subprocess.check_output([sys.executable, "-c", _TIMED_IMPORT]))
