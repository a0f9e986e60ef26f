import torch

from sparsecl_kernels.functional import k_winners


def test_the_profiler_sees_ops():
    with torch.profiler.profile() as profile:
        k_winners(torch.randn(4, 8), 2)
    assert "sparsecl::k_winners" in [event.name for event in profile.events()]
