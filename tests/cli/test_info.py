import subprocess
import sys

import torch

from sparsecl_kernels.runtime.extension import cap_instruction_set


def test_info_names_what_is_in_use(sparsecl):
    with cap_instruction_set("baseline"):
        lines = [" ".join(line.split()) for line in sparsecl("info").out.splitlines()]
    assert {
        f"torch {torch.__version__}",
        f"threads {torch.get_num_threads()}",
        "instruction set baseline",
    } <= set(lines)


def test_the_module_runs_as_a_program():
    done = subprocess.run(
        [sys.executable, "-m", "sparsecl_kernels.cli", "--help"], capture_output=True, text=True
    )
    assert done.returncode == 0
    assert done.stdout.startswith("Usage: sparsecl")
