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
