from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import linear

from sparsecl_kernels import BitMask
from sparsecl_kernels.functional import masked_linear
from sparsecl_kernels.ops import masked
from sparsecl_kernels.ops.routing import forcing
from sparsecl_kernels.ops.sparse.costs import Kernel
from tests.ops.test_sparse import blocks, densities, leading, random_mask, sides
from tests.support import assert_rounded, dtypes, exact, layouts, relaid, seeds


def check_against_dense(mask, shape, dtype, device="cpu", layout="contiguous", straight_through=False):
    """The weights that are masked out are NaN, and must not show."""
    rows, columns = mask.shape
    tensors = (
        torch.randn(*shape, columns),
        torch.randn(rows, columns).where(mask, torch.nan),
        torch.randn(rows),
    )
    inputs = [relaid(each.to(device, dtype), layout).requires_grad_() for each in tensors]
    grad = relaid(torch.randn(*shape, rows).to(device, dtype), layout)
    x, weight, bias = map(exact, inputs)
    kept = weight.detach().nan_to_num().requires_grad_()

    got = masked_linear(
        *inputs[:2], BitMask.from_bool(mask.to(device)), inputs[2], straight_through=straight_through
    )
    want = linear(x, kept, bias)
    assert got.dtype is dtype
    assert_rounded(got, want, scale=columns**0.5 + 1)
    got.backward(grad)
    want.backward(exact(grad))
    for ours, theirs in zip(inputs, (x.grad, kept.grad * (mask | straight_through), bias.grad), strict=True):
        assert_rounded(ours.grad, theirs, scale=max(rows, grad.numel() // max(rows, 1)) ** 0.5)


@given(sides, sides, leading, densities, dtypes, layouts, st.booleans(), seeds)
def test_equals_dense(device, rows, columns, shape, density, dtype, layout, straight_through, seed):
    torch.manual_seed(seed)
    check_against_dense(random_mask(rows, columns, density), shape, dtype, device, layout, straight_through)


@pytest.mark.parametrize("kernel", Kernel)
@given(
    st.sampled_from([1, 7, 130, 600]),
    st.sampled_from([1, 65, 320, 501]),
    st.sampled_from([1, 2, 3, 7, 30, 70]),
    densities,
    blocks,
    dtypes,
    seeds,
)
def test_each_cpu_kernel(threaded, kernel, rows, columns, batch, density, block, dtype, seed):
    torch.manual_seed(seed)
    with forcing(kernel), mock.patch("sparsecl_kernels.ops.sparse.strips._STRIP_BYTES", 1):
        check_against_dense(random_mask(rows, columns, density, block), (batch,), dtype)


@given(st.lists(st.integers(0, 13), max_size=4), dtypes, layouts, seeds)
def test_apply_mask(device, shape, dtype, layout, seed):
    torch.manual_seed(seed)
    mask, dense = (torch.rand(shape) < 0.5).to(device), torch.randn(shape).to(device, dtype)
    spoilt = relaid(dense.where(mask, torch.nan), layout)
    assert masked.apply_mask(spoilt, BitMask.from_bool(mask).words, False).equal(dense * mask)


def small_operands(dtype=torch.float64):
    tensors = (torch.randn(size, dtype=dtype, requires_grad=True) for size in ((2, 3, 7), (5, 7), (5,)))
    return BitMask.from_bool(random_mask(5, 7, 0.4)), *tensors


def test_first_and_second_derivatives():
    mask, *inputs = small_operands()

    def run(x, weight, bias):
        return masked_linear(x, weight, mask, bias), masked.apply_mask(weight.sin(), mask.words, False)

    assert torch.autograd.gradcheck(run, inputs)
    assert torch.autograd.gradgradcheck(run, inputs)


def test_straight_through_second_derivatives():
    mask, x, weight, _ = small_operands()

    def penalty_gradients(out):
        grads = torch.autograd.grad(out.square().sum(), (x, weight), create_graph=True)
        return torch.autograd.grad(sum(grad.square().sum() for grad in grads), (x, weight))

    want = penalty_gradients(linear(x, weight - (weight * ~mask.to_bool()).detach()))
    torch.testing.assert_close(penalty_gradients(masked_linear(x, weight, mask, straight_through=True)), want)


def test_opcheck():
    mask, x, weight, bias = small_operands(torch.float32)
    grad = torch.randn(2, 3, 5, requires_grad=True)
    for op, args in [
        (masked.masked_product, (x, weight, bias, mask.words, False, False)),
        (masked.masked_product, (grad, weight, None, mask.words, True, True)),
        (masked.masked_outer, (grad, x, mask.words)),
        (masked.apply_mask, (weight, mask.words, False)),
    ]:
        torch.library.opcheck(op.overload, args)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"x": torch.zeros(2, 6)}, ValueError, r"x must have shape \(..., 7\)"),
        ({"weight": torch.zeros(35)}, ValueError, "weight must have 2 dimensions"),
        ({"weight": torch.zeros(7, 5)}, ValueError, "mask must have the weight's shape"),
        ({"weight": torch.zeros(5, 7).double()}, TypeError, "weight must have x's dtype"),
        ({"mask": torch.ones(5, 7, dtype=torch.bool)}, TypeError, "mask must be a BitMask"),
    ],
)
def test_bad_arguments(change, error, message):
    arguments = dict(zip(("mask", "x", "weight", "bias"), small_operands(torch.float32), strict=True))
    with pytest.raises(error, match=message):
        masked_linear(**arguments | change)


def test_a_large_straight_through_gradient_is_dense_and_can_be_written_to():
    x, weight, grad = (
        torch.randn(4, 32, 200),
        torch.randn(300, 200, requires_grad=True),
        torch.randn(4, 32, 300),
    )
    mask = BitMask.from_bool(torch.rand(300, 200) < 0.1)
    for _ in range(2):
        masked_linear(x, weight, mask, straight_through=True).backward(grad)
    assert_rounded(weight.grad, 2 * exact(grad).flatten(0, 1).T @ exact(x).flatten(0, 1), scale=30)
