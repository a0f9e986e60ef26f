import pytest
import torch
from torch.nn.functional import linear

from sparsecl_kernels import Pattern
from sparsecl_kernels.functional import sparse_linear
from sparsecl_kernels.ops.epilogue import ACTIVATIONS, activation_code, finish_


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_an_activation_is_accurate_everywhere_and_keeps_nan(threaded, activation):
    far = torch.logspace(-30, 30, 601)
    x = torch.cat([torch.linspace(-12, 12, 20_001), far, -far, torch.tensor([torch.nan, -torch.nan])])
    got = finish_(x.clone(), None, activation_code(activation))
    expected = ACTIVATIONS[activation](x.double()).float()
    torch.testing.assert_close(got, expected, atol=1e-6, rtol=1e-6, equal_nan=True)


def test_a_residual_may_have_other_strides(threaded):
    sums, residual = torch.randn(2, 30, 40, 30).permute(0, 3, 1, 2), torch.randn(2, 30, 30, 40)
    expected = (sums + residual).relu()
    assert finish_(sums, residual, activation_code("relu")).equal(expected)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 0.05)])
@pytest.mark.parametrize(("batch", "density"), [(1, 0.05), (75, 0.05), (75, 0.95)])
def test_a_float_product_has_the_epilogue(threaded, dtype, tolerance, batch, density):
    mask = torch.rand(300, 90) < density
    weight = (torch.randn(300, 90) * mask / 4).to(dtype)
    x, bias, residual = (torch.randn(shape).to(dtype) for shape in ((batch, 90), 300, (batch, 300)))
    got = sparse_linear(x, weight[mask], Pattern.from_mask(mask), bias, activation="gelu", residual=residual)
    expected = ACTIVATIONS["gelu"](linear(x.double(), weight.double(), bias.double()) + residual)
    assert got.dtype is dtype
    torch.testing.assert_close(got.double(), expected, atol=tolerance, rtol=tolerance)


def test_a_float_product_with_an_epilogue_has_gradients():
    pattern = Pattern.from_mask(torch.rand(4, 5) < 0.6)
    inputs = [
        torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in ((3, 5), pattern.nnz, (3, 4))
    ]
    torch.autograd.gradcheck(
        lambda x, values, residual: sparse_linear(x, values, pattern, activation="silu", residual=residual),
        inputs,
    )
