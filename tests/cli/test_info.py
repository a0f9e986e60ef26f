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


def test_info_explains_a_missing_extension(sparsecl, monkeypatch):
    monkeypatch.setitem(sys.modules, "sparsecl_kernels._cpu_baseline", None)
    status, out, _ = sparsecl("info")
    assert status == 0
    assert "did not load" in " ".join(out.split())


def test_the_module_runs_as_a_program():
    done = subprocess.run(
        [sys.executable, "-m", "sparsecl_kernels.cli", "--help"], capture_output=True, text=True
    )
    assert done.returncode == 0
    assert done.stdout.startswith("Usage: sparsecl")
    assert all(f"  {command} " in done.stdout for command in ("bench", "profile", "run", "suite", "info"))
