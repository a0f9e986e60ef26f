import pytest
import torch

pytest.importorskip("triton")

from sparsecl_kernels import use_backend
from sparsecl_kernels.runtime.gpu.proven import PROVEN, may_run

from .sweep import every_kernel, every_launch


def test_the_default_back_end_launches_only_kernels_that_have_run_on_a_gpu():
    launched = {each.kernel.name for each in every_launch("auto", [torch.bfloat16])}
    assert launched <= PROVEN
    assert {each.name for each in every_kernel()} & PROVEN <= launched


def test_each_kernel_has_a_name_of_its_own():
    assert len({each.name for each in every_kernel()}) == len(every_kernel())


@pytest.mark.parametrize(("backend", "runs"), [("auto", False), ("triton", True)])
def test_only_the_triton_back_end_runs_a_new_kernel(backend, runs):
    with use_backend(backend):
        assert may_run("sparse.spmv")
        assert may_run("sparse.spmv", "sparse.new") is runs
