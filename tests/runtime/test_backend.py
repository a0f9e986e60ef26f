import pytest
import torch

from sparsecl_kernels import use_backend
from sparsecl_kernels.runtime.backend import backend_module, chosen_backend


@pytest.mark.parametrize(
    ("name", "tensor", "module"),
    [
        ("auto", torch.ones(1), "cpu"),
        ("auto", torch.ones(1, dtype=torch.bfloat16), "cpu"),
        ("auto", torch.ones(1, dtype=torch.float64), "reference"),
        ("auto", torch.ones(1, device="meta"), "reference"),
        ("reference", torch.ones(1), "reference"),
        ("cpp", torch.ones(1), "cpu"),
        ("cpp", torch.ones(1, dtype=torch.float64), "reference"),
    ],
)
def test_the_back_end_follows_the_choice_and_the_tensor(name, tensor, module):
    with use_backend(name):
        assert backend_module(tensor) == module


@pytest.mark.cuda
def test_a_cuda_tensor_goes_to_triton():
    with use_backend("auto"):
        assert backend_module(torch.ones(1, device="cuda")) == "gpu"


def test_triton_takes_cpu_tensors_only_in_its_interpreter(monkeypatch):
    with use_backend("triton"):
        monkeypatch.setenv("TRITON_INTERPRET", "1")
        assert backend_module(torch.ones(1)) == "gpu"
        monkeypatch.delenv("TRITON_INTERPRET")
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        assert backend_module(torch.ones(1)) == "cpu"
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
        with pytest.raises(ValueError, match='"triton" back end cannot run a tensor on cpu'):
            backend_module(torch.ones(1))


def test_choices_nest_and_are_undone_by_an_error():
    with use_backend("cpp"):
        with pytest.raises(KeyError), use_backend("reference"):
            raise KeyError
        assert chosen_backend() == "cpp"


def test_an_unknown_name_is_refused_and_changes_nothing():
    before = chosen_backend()
    with pytest.raises(ValueError, match="auto, reference, cpp, triton; got 'cuda'"), use_backend("cuda"):
        pass
    assert chosen_backend() == before
