import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.autograd import gradcheck, gradgradcheck

import sparsecl_kernels as sk
from sparsecl_kernels.ops.sparse_sparse import fanout_product

from ..support import assert_rounded, dtypes, exact, layouts, relaid, seeds


def operands(leading, k, units, columns, density, dtype=torch.float32, device="cpu"):
    """Winners may repeat, and some rows are empty."""
    mask = (torch.rand(units, columns) < density) & (torch.rand(units, 1) < 0.9)
    pattern = sk.Pattern.from_mask(mask.to(device))
    shapes = (*leading, k), (pattern.nnz,), (columns,)
    active, values, bias = (torch.randn(shape).to(device, dtype).requires_grad_() for shape in shapes)
    return mask, (active, torch.randint(units, shapes[0]).to(device), values, pattern.crow, pattern.col, bias)


def check_product(*sizes, layout="contiguous", **like):
    mask, (active, indices, values, crow, col, bias) = operands(*sizes, **like)
    out = fanout_product(
        *(relaid(each, layout) for each in (active, indices, values)), crow, col, bias, sizes[3]
    )
    wide = [exact(each) for each in (active, values, bias)]
    weight = torch.zeros(mask.shape, dtype=torch.float64).masked_scatter(mask, wide[1])
    want = (wide[0][..., None] * weight[indices.cpu()]).sum(-2) + wide[2]
    assert_rounded(out, want)
    grad = relaid(torch.randn_like(out), layout)
    grads = (
        torch.autograd.grad(out, (active, values, bias), grad),
        torch.autograd.grad(want, wide, exact(grad)),
    )
    for got, expected in zip(*grads, strict=True):
        assert_rounded(got, expected)


@given(
    st.sampled_from([(), (0,), (1,), (7,), (2, 3)]),
    st.sampled_from([3, 0, 1, 9]),
    st.sampled_from([19, 1, 40]),
    st.sampled_from([131, 1, 17, 64]),
    st.sampled_from([0.5, 0.0, 0.05, 1.0]),
    dtypes,
    layouts,
    seeds,
)
def test_product_and_gradients_equal_the_dense_ones(
    threaded, leading, k, units, columns, density, dtype, layout, seed
):
    torch.manual_seed(seed)
    check_product(leading, k, units, columns, density, layout=layout, dtype=dtype)


def test_every_back_end_agrees(device):
    check_product((3,), 4, 9, 21, 0.5, device=device)


@pytest.mark.parametrize("sizes", [((70,), 20, 300, 1001, 0.5), ((3,), 40, 2000, 1100, 0.4)])
def test_threads_share_strips_and_units(threaded, sizes):
    check_product(*sizes)


def test_first_and_second_derivatives():
    _, (active, indices, values, crow, col, bias) = operands((3,), 2, 5, 4, 0.6, torch.float64)
    for check in gradcheck, gradgradcheck:
        assert check(lambda a, v, b: fanout_product(a, indices, v, crow, col, b, 4), (active, values, bias))


def test_the_op_is_well_declared():
    torch.library.opcheck(torch.ops.sparsecl.fanout_product, (*operands((3,), 2, 5, 4, 0.6)[1], 4))


@pytest.mark.parametrize("stray", [-1, 5])
def test_an_index_outside_the_weight_raises(stray):
    _, (active, indices, *rest) = operands((3,), 2, 5, 4, 0.6)
    with pytest.raises(IndexError, match=f"below the width, 5; got {stray}"):
        fanout_product(active, indices.fill_(stray), *rest, 4)
