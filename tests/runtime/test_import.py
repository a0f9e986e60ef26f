"""What happens as the package is imported, which only a new process can show."""

import json
import os
import subprocess
import sys

import pytest

PROBE = """
import json, sys, numpy, torch
before = set(sys.modules)
import sparsecl_kernels
loaded = sorted(set(sys.modules) - before)
import sparsecl_kernels.cli
from sparsecl_kernels.runtime import backend, extension
print(json.dumps({
    "loaded": loaded,
    "with_command": sorted(sys.modules),
    "hooks": len(torch.nn.modules.module._global_module_registration_hooks)
    + len(sys.modules["torch.optim.optimizer"]._global_optimizer_pre_hooks),
    "cuda": torch.cuda.is_initialized(),
    "backend": backend.chosen_backend(),
    "instruction_set": extension.instruction_set(),
}))
"""


def run_python(code, **variables):
    return subprocess.run(
        [sys.executable, "-c", code], env=os.environ | variables, capture_output=True, text=True
    )


@pytest.fixture(scope="module")
def probe():
    done = run_python(PROBE, SPARSECL_BACKEND="reference", SPARSECL_ISA="baseline")
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_the_import_loads_no_large_library_but_torch_and_numpy(probe):
    packages = {name.partition(".")[0] for name in probe["loaded"]}
    assert packages - sys.stdlib_module_names <= {"sparsecl_kernels", "torch", "numpy", "greenlet", "wrapt"}


def test_the_import_leaves_the_compiler_the_kernels_and_cuda_alone(probe):
    assert not {"torch._dynamo", "sparsecl_kernels._cpu_baseline"} & set(probe["loaded"])
    assert not probe["cuda"]


def test_the_import_installs_no_hook_in_torch(probe):
    assert not probe["hooks"]


def test_the_command_starts_without_what_its_commands_need(probe):
    assert not {"matplotlib", "torch._dynamo", "transformers", "pooch"} & set(probe["with_command"])


def test_the_environment_sets_the_defaults(probe):
    assert (probe["backend"], probe["instruction_set"]) == ("reference", "baseline")


def test_an_unknown_back_end_in_the_environment_is_named():
    done = run_python("from sparsecl_kernels.cli import main; main(['info'])", SPARSECL_BACKEND="gpu")
    assert done.stderr == "Error: SPARSECL_BACKEND must be one of auto, reference, cpp, triton; got 'gpu'\n"
