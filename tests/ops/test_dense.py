import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from sparsecl_kernels import MaskStack
from sparsecl_kernels.ops.dense import quick_linear
from sparsecl_kernels.ops.dense.blocked import blocked_outer, blocked_product

from ..support import DTYPES, assert_rounded, dtypes, exact, layouts, relaid, seeds

sides = st.sampled_from([1, 2, 7, 16, 33, 70])


def check_blocked(batch, rows, columns, count, dtype, layout="contiguous"):
    """All three products, under `count` masks. A weight that no mask keeps is NaN."""
    x, grad, weight, bias = (
        relaid(torch.randn(shape).to(dtype), layout)
        for shape in [(batch, columns), (batch, rows), (rows, columns), rows]
    )
    masks = torch.rand(count, rows, columns) < 0.5 if count else torch.ones(1, rows, columns).bool()
    tasks = torch.randint(len(masks), (batch,))
    weight[~masks.any(0)] = torch.nan
    masking = (MaskStack.from_bool(masks).words if count else None, tasks if count > 1 else None)
    own = [(exact(weight).where(mask, 0), mask, (tasks == task)[:, None]) for task, mask in enumerate(masks)]
    forward = sum(exact(x) * mine @ kept.T for kept, _, mine in own) + exact(bias)
    assert_rounded(blocked_product(x, weight, bias, False, *masking), forward)
    transposed = sum(exact(grad) * mine @ kept for kept, _, mine in own)
    assert_rounded(blocked_product(grad, weight, None, True, *masking), transposed)
    outer = sum((exact(grad) * mine).T @ exact(x) * mask for _, mask, mine in own)
    assert_rounded(blocked_outer(grad, x, *masking), outer)


@settings(max_examples=30)
@given(sides, sides, sides, st.sampled_from([0, 1, 3]), dtypes, layouts, seeds)
def test_the_blocked_kernel_at_the_edges_of_its_tiles(
    threaded, batch, rows, columns, count, dtype, layout, seed
):
    torch.manual_seed(seed)
    check_blocked(batch, rows, columns, count, dtype, layout)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("sizes", [(1201, 37, 21), (9, 45, 2303), (13, 2303, 150), (531, 270, 301)])
def test_the_blocked_kernel_in_several_blocks_and_threads(threaded, sizes, dtype):
    for count in 0, 2:
        check_blocked(*sizes, count, dtype)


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
