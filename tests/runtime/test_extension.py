import sys

import pytest
import torch

from sparsecl_kernels import use_backend
from sparsecl_kernels.functional import hard_concrete
from sparsecl_kernels.runtime import extension


@pytest.mark.parametrize("name", extension.available_instruction_sets())
def test_a_cap_picks_its_own_build(name):
    with extension.cap_instruction_set(name):
        assert extension.instruction_set() == name
        assert extension.kernels().__name__ == f"sparsecl_kernels._cpu_{name}"


def test_a_cap_above_the_cpu_picks_its_best(monkeypatch):
    monkeypatch.setattr(extension, "available_instruction_sets", lambda: ["baseline"])
    with extension.cap_instruction_set("avx512"):
        assert extension.instruction_set() == "baseline"


def test_an_unknown_cap_names_the_variable():
    with extension.cap_instruction_set("sse"), pytest.raises(ValueError, match=r"SPARSECL_ISA.*'sse'"):
        extension.kernels()


def test_a_missing_extension_is_an_error_with_a_remedy_and_the_reference_still_runs(monkeypatch):
    monkeypatch.setitem(sys.modules, "sparsecl_kernels._cpu_baseline", None)
    with extension.cap_instruction_set("baseline"):
        with use_backend("auto"), pytest.raises(RuntimeError, match=r"did not load.*pip install"):
            hard_concrete(torch.zeros(3))
        with use_backend("reference"):
            assert hard_concrete(torch.zeros(()), training=False) == pytest.approx(0.5)
