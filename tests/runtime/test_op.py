import pytest
import torch

from sparsecl_kernels.functional import k_winners


def test_the_profiler_sees_ops():
    with torch.profiler.profile() as profile:
        k_winners(torch.randn(4, 8), 2)
    assert "sparsecl::k_winners" in [event.name for event in profile.events()]


def test_a_lazily_negated_tensor_keeps_its_sign():
    x = torch.complex(torch.zeros(1), torch.ones(1)).conj().imag
    assert x.is_neg()
    assert k_winners(x, 1).item() == -1


@pytest.mark.parametrize("recording", [False, True])
def test_the_registered_op_records_and_negates_as_torch_would(recording):
    x = torch.complex(torch.zeros(2), torch.tensor([1.0, 2.0])).conj().imag
    for given in x.requires_grad_(), x.detach().resolve_neg().requires_grad_():
        with torch.set_grad_enabled(recording):
            out = torch.ops.sparsecl.k_winners(given, None, 1, 0, 1, False, False)[0]
        assert out.tolist() == [-1, 0]
        assert out.requires_grad == recording
