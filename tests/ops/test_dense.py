import pytest
import torch

from sparsecl_kernels.ops.dense import quick_linear

from ..support import assert_rounded, exact, relaid


@pytest.mark.parametrize("layout", ["contiguous", "transposed", "stepped"])
def test_a_large_product_and_two_orders_of_its_gradients(layout):
    def derivatives(product, *inputs):
        out = product(*inputs)
        first = torch.autograd.grad(out.square().sum(), inputs, create_graph=True)
        summed = torch.autograd.grad(out.sum(), inputs, retain_graph=True)
        return out, *first, *summed, *torch.autograd.grad(sum(each.square().sum() for each in first), inputs)

    shapes = (2, 129, 255), (259, 255), (259,)
    inputs = [relaid(torch.randn(shape) / 8, layout).requires_grad_() for shape in shapes]
    wanted = derivatives(torch.nn.functional.linear, *map(exact, inputs))
    for got, want in zip(derivatives(quick_linear, *inputs), wanted, strict=True):
        assert_rounded(got, want)


def test_it_works_under_func_grad():
    x, weight = torch.randn(256, 256), torch.randn(256, 256)
    got = torch.func.grad(lambda weight: quick_linear(x, weight, None).sum())(weight)
    assert_rounded(got, x.double().sum(0).expand(256, -1))
