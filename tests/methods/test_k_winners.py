import pytest
import torch
from torch import nn

from sparsecl_kernels import methods


def test_the_sparse_cnn_has_the_published_sizes():
    model = methods.sparse_cnn()
    assert (len(model[0].values), len(model[4].values)) == (30 * 20, 150 * 1296)
    x = torch.randn(2, 1, 28, 28)
    assert [model[:end](x).flatten(1).count_nonzero(1).tolist() for end in (3, 6)] == [[432] * 2, [15] * 2]
    with pytest.raises(ValueError, match="too small"):
        methods.sparse_cnn((1, 5, 5))


@pytest.mark.parametrize(("density", "kept"), [(0.7, [0, -1, 0, 3]), (0.01, [0, 0, 0, 3])])
def test_k_wta_keeps_the_largest_signed_values_of_a_sample(density, kept):
    model = methods.k_wta_(nn.Sequential(nn.ReLU()), density)
    assert model(torch.tensor([-5.0, -1, -2, 3]).view(1, 2, 2, 1)).flatten().tolist() == kept


def test_pixel_noise_sets_an_exact_share():
    noisy = methods.with_pixel_noise(torch.zeros(3, 1, 4, 5), 0.25, 2.0)
    assert noisy.sum((1, 2, 3)).tolist() == [10] * 3


def test_pgd_reaches_the_worst_corner_of_a_linear_model():
    model = nn.Linear(3, 2, bias=False)
    model.weight.data = torch.tensor([[1.0, -1.0, 1.0], [0.0, 0.0, 0.0]])
    attack = methods.pgd(model, torch.tensor([[0.5, 0.5, 0.1]]), torch.tensor([0]), 0.25)
    assert attack.tolist() == [[0.25, 0.75, 0]]
    assert model.weight.grad is None
