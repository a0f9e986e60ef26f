"""What the scripts in this folder share: measuring a stage, and adding a run to a record in bench/results."""

import json
import time
from contextlib import contextmanager
from pathlib import Path

import torch

from sparsecl_kernels.benchmarks.environment import describe_environment
from sparsecl_kernels.runtime.memory import trim_heap

RESULTS = Path(__file__).parents[1] / "results"


def _resident_bytes(field):
    line = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith(field))
    return int(line.split()[1]) * 1024


@contextmanager
def measured(model):
    """Gives a dict, and fills it with CPU time and the peak memory of the model and the stage. Linux only."""
    size = sum(parameter.nbytes for parameter in model.parameters())
    with torch.no_grad():
        sum(parameter.sum() for parameter in model.parameters())  # weights are mapped, and read on first use
    trim_heap()
    Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
    figures, before, start = {}, _resident_bytes("VmRSS"), time.process_time()
    yield figures
    figures["cpu_seconds"] = round(time.process_time() - start)
    figures["memory_over_model"] = round(1 + (_resident_bytes("VmHWM") - before) / size, 2)


def record(name, run, figures):
    path = RESULTS / f"compress-{name}.json"
    kept = json.loads(path.read_text()) if path.exists() else {"runs": {}}
    kept["environment"] = describe_environment()
    kept["runs"][run] = figures | {"threads": torch.get_num_threads()}
    path.write_text(json.dumps(kept, indent=1) + "\n")
    print(run, figures, flush=True)
