import os
from contextlib import ExitStack
from importlib.util import find_spec

import pytest
import torch
from hypothesis import HealthCheck, settings

from sparsecl_kernels import use_backend
from sparsecl_kernels.runtime.extension import available_instruction_sets, cap_instruction_set

if not torch.cuda.is_available() and find_spec("triton"):
    os.environ["TRITON_INTERPRET"] = "1"  # read when a kernel is defined
    from .gpu import interpreter

    interpreter.speed_up()

# Left to itself, cuBLAS may add partial sums in half precision, which the tests' bounds do not allow for.
torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False
torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False

# pytest-xdist's workers already fill the cores, and idle OpenMP threads would spin against them.
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=25,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

BACKENDS = ["reference", *available_instruction_sets(), "triton"]


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(params=BACKENDS)
def device(request):
    """Runs the test on each back end and instruction set, and gives the device for its tensors.

    Without a GPU, Triton's kernels run in its interpreter, which is slow: keep the sizes small.
    """
    name = request.param
    if name == "triton" and not find_spec("triton"):
        pytest.skip("Triton is not installed")
    with ExitStack() as stack:
        if name in ("reference", "triton"):
            stack.enter_context(use_backend(name))
        else:
            stack.enter_context(cap_instruction_set(name))
        yield torch.device("cuda" if name == "triton" and torch.cuda.is_available() else "cpu")


@pytest.fixture(params=available_instruction_sets())
def threaded(request):
    """Runs the test on each instruction set with three threads, for sizes at which work is split."""
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    with cap_instruction_set(request.param):
        yield
    torch.set_num_threads(before)


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
