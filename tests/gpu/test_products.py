"""Every route of the Triton products, whichever the cost model would pick."""

from unittest import mock

import pytest
import torch
from torch.nn.functional import linear

from sparsecl_kernels import BitMask, MaskStack, Pattern, Winners
from sparsecl_kernels.functional import (
    masked_linear,
    masked_sums,
    sparse_linear,
    supermask_linear,
    superpose,
    wide_linear,
    winners_linear,
)

from ..ops.test_sparse_sparse import check_product
from ..support import DTYPES, assert_rounded, exact, on_reference, relaid

gpu = pytest.importorskip("sparsecl_kernels.ops.sparse.gpu")
winners_gpu = pytest.importorskip("sparsecl_kernels.ops.winners.gpu")
sparse_sparse = pytest.importorskip("sparsecl_kernels.ops.sparse_sparse.gpu")
pytestmark = pytest.mark.parametrize("device", ["triton"], indirect=True)


def skewed_mask(rows, columns):
    mask = torch.rand(rows, columns) < torch.rand(rows, 1) ** 3
    mask[0], mask[1], mask[:, -1] = False, True, False
    return mask


def block_mask(rows, columns, block):
    coarse = torch.rand(-(-rows // block[0]), -(-columns // block[1])) < 0.6
    coarse[-1, -1], coarse[0] = True, False
    return torch.kron(coarse, torch.ones(block, dtype=torch.bool))[:rows, :columns]


def check_against_dense(ours, weight, mask, batch, to_dense):
    """The output and all three gradients of `ours(x, weight, bias)`."""
    x, bias, grad = (
        torch.randn(shape).to(weight) for shape in ((batch, mask.shape[1]), len(mask), (batch, len(mask)))
    )
    inputs = [each.requires_grad_() for each in (x, weight, bias)]
    wide = [exact(each) for each in inputs]
    got, want = ours(*inputs), linear(wide[0], to_dense(wide[1]), wide[2])
    assert_rounded(got, want)
    for pair in zip(
        torch.autograd.grad(got, inputs, grad), torch.autograd.grad(want, wide, exact(grad)), strict=True
    ):
        assert_rounded(*pair)


def forced(route):
    for_gradient = route if route in ("blocks", "dense") else "sddmm"
    return mock.patch.multiple(gpu.routes, spmm_routes=lambda *_: [route], sddmm_route=lambda _: for_gradient)


def check_route(route, mask, batch, dtype, device, block=None, layout="contiguous"):
    pattern = Pattern.from_mask(mask, block).to(device)
    values = relaid(torch.randn(pattern.nnz).to(device, dtype), layout)
    with forced(route):
        check_against_dense(
            lambda x, values, bias: sparse_linear(x, values, pattern, bias),
            *(values, mask, batch),
            lambda values: values.new_zeros(mask.shape).masked_scatter(mask, values),
        )


@pytest.mark.parametrize(("batch", "dtype"), list(zip([1, 3, 37], DTYPES, strict=True)))
@pytest.mark.parametrize("route", ["spmv", "row_groups", "row_tiles", "dense"])
def test_unstructured_routes(device, route, batch, dtype):
    batch = min(batch, 7) if route == "spmv" else batch
    check_route(route, skewed_mask(21, 35), batch, dtype, device, layout="offset")


def test_row_groups_take_several_steps_and_strips(device):
    check_route("row_groups", skewed_mask(3, 300), 70, torch.float32, device)


def test_row_tiles_span_several_programs(device):
    check_route("row_tiles", skewed_mask(150, 9), 2, torch.float32, device)


@pytest.mark.parametrize(("batch", "by_gaps"), [(1, False), (1, True), (2, False)])
def test_long_rows_stream_by_columns_or_gaps(device, batch, by_gaps):
    mask = skewed_mask(5, 9001)
    mask[2] = True
    mask[2, 100:400] = False  # too wide a gap for a byte
    values, x = torch.randn(int(mask.sum()), device=device), torch.randn(batch, 9001, device=device)
    with (
        mock.patch.object(gpu.routes, "spmm_routes", return_value=["spmv"]),
        mock.patch.object(gpu.spmv, "_gaps_pay", return_value=by_gaps),
    ):
        got = sparse_linear(x, values, Pattern.from_mask(mask).to(device))
    assert_rounded(got, exact(x) @ torch.zeros(mask.shape).double().masked_scatter(mask, exact(values)).T)


def test_the_bitmap_rebuilds_the_matrix(device):
    with mock.patch.object(gpu.dense, "_bitmap_pays", return_value=True):
        check_route("dense", skewed_mask(4, 2101), 2, torch.float32, device)


@pytest.mark.parametrize(
    ("shape", "block", "batch", "dtype"),
    [
        ((70, 83), (16, 32), 3, torch.float32),
        ((192, 208), (64, 64), 70, torch.bfloat16),
        ((100, 130), (48, 128), 33, torch.float16),
        ((32, 1100), (16, 16), 1, torch.float32),
    ],
)
def test_blocks(device, shape, block, batch, dtype):
    check_route("blocks", block_mask(*shape, block), batch, dtype, device, block)


@pytest.mark.parametrize("route", ["spmv", "row_groups", "row_tiles", "blocks", "dense"])
def test_overwritten_indices_stay_in_bounds(device, route):
    """An address built from these would lie far outside the process."""
    pattern = Pattern.from_mask(block_mask(32, 32, (16, 16)), (16, 16)).to(device)
    crow, col = (
        torch.randint_like(pattern.crow, -(2**31), 2**31),
        torch.randint(-(2**31), 2**31, (pattern.nnz,)).to(pattern.crow),
    )
    x, values = torch.randn(2, 32, device=device), torch.randn(pattern.nnz, device=device)
    with forced(route):
        assert gpu.sparse_product(x, values, None, crow, col, 32, 16, 16, False).isfinite().all()
        assert gpu.sparse_product_backward(x, x, values, crow, col, 16, 16)[0].isfinite().all()


@pytest.mark.parametrize(
    ("shape", "batch", "dtype"),
    [
        ((5, 4500), 1, torch.float32),
        ((200, 37), 1, torch.float32),
        ((70, 601), 3, torch.bfloat16),
        ((601, 70), 33, torch.float16),
    ],
)
def test_masked_products_split_long_sums(device, shape, batch, dtype):
    mask = torch.rand(shape) < 0.5
    weight = torch.randn(shape).masked_fill(~mask, torch.nan).to(device, dtype)
    bits = BitMask.from_bool(mask).to(device)
    check_against_dense(
        lambda x, weight, bias: masked_linear(x, weight, bits, bias),
        *(weight, mask, batch),
        lambda weight: torch.where(mask, weight, 0),
    )


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("batch", [1, 19, 130])
def test_the_frozen_product_splits_long_sums(device, batch, dtype):
    mask, negative = torch.rand(2, 70, 1111) < 0.5
    x = torch.randn(batch, 1111).to(device, dtype)
    got = supermask_linear(x, *(BitMask.from_bool(each).to(device) for each in (mask, negative)), 0.25)
    assert_rounded(got, exact(x) @ (mask * torch.where(negative, -0.25, 0.25)).double().T)


def test_superposing_many_small_masks_shares_out_the_tasks(device):
    masks, weight, alpha = torch.rand(150, 7, 11) < 0.5, torch.randn(7, 11), torch.randn(150)
    got = superpose(weight.to(device), MaskStack.from_bool(masks).to(device), alpha.to(device))
    assert_rounded(got, weight * torch.einsum("t,tij->ij", alpha.double(), masks.double()))


def test_masked_sums_split_long_masks(device):
    masks, (weight, grad) = torch.rand(3, 8200) < 0.5, torch.randn(2, 8200, device=device)
    got = masked_sums(weight, grad, MaskStack.from_bool(masks).to(device))
    assert_rounded(got, masks.double() @ (exact(weight) * exact(grad)), scale=100)


@pytest.mark.parametrize("trained", [False, True])
def test_wide_products_span_several_programs(device, trained):
    values, indices = torch.randn(2, 11, device=device), torch.randint(5, (2, 11), device=device)
    weight = [torch.randn(5, 150, device=device, requires_grad=True)] * trained
    options = {
        "fan_out": 150,
        "seed": 2**62 + 5,
        "mask": BitMask.from_bool(torch.rand(5, 150, device=device) < 0.7),
    }

    def step():
        out = wide_linear(
            Winners(values.requires_grad_(), indices, 5),
            1001,
            weight=weight[0] if trained else None,
            **options,
        )
        return out, *torch.autograd.grad(out.square().sum(), [values, *weight])

    for got, want in zip(step(), on_reference(step), strict=True):
        assert_rounded(got, want)


@pytest.fixture(params=["gathered", "dense"])
def winners_route(request):
    with mock.patch.object(winners_gpu, "_route", return_value=getattr(winners_gpu, request.param)):
        yield


@pytest.mark.parametrize(
    ("batch", "k", "units", "features", "dtype"),
    [(3, 9, 4, 300, torch.float32), (2, 600, 3, 70, torch.float16), (1, 3, 5, 2100, torch.bfloat16)],
)
def test_winners_routes_add_up_repeated_units(device, winners_route, batch, k, units, features, dtype):
    indices, grad = torch.randint(units, (batch, k)), torch.randn(batch, features).to(device, dtype)
    values, weight = torch.randn(batch, k), torch.randn(units, features)
    inputs = [each.to(device, dtype).requires_grad_() for each in (values, weight)]
    wide = [exact(each) for each in inputs]
    got = winners_linear(Winners(inputs[0], indices.to(device), units), inputs[1])
    want = (wide[0][..., None] * wide[1][indices]).sum(1)
    assert_rounded(got, want)
    for pair in zip(
        torch.autograd.grad(got, inputs, grad), torch.autograd.grad(want, wide, exact(grad)), strict=True
    ):
        assert_rounded(*pair)


@pytest.mark.parametrize(("reads_rows", "dtype"), [(True, torch.float16), (False, torch.float32)])
def test_winners_times_a_sparse_weight(device, reads_rows, dtype):
    with mock.patch.object(sparse_sparse, "_reads_rows", return_value=reads_rows):
        check_product(
            (2,), 9, 3, 400 if reads_rows else 20, 0.8, layout="stepped", dtype=dtype, device=device
        )


def test_a_losers_row_never_reaches_the_result(device, winners_route):
    weight = torch.ones(3, 300, device=device)
    weight[0, 290], weight[2, 1] = torch.nan, torch.inf
    winners = Winners(torch.ones(2, 1, device=device), torch.tensor([[1], [2]], device=device), 3)
    assert winners_linear(winners, weight).equal(weight[1:])


def test_a_stray_index_spoils_only_its_own_row(device, winners_route):
    indices = torch.tensor([[0, 2], [1, 1 << 40], [-1, 0]], device=device)
    winners = Winners(torch.ones(3, 2, device=device), indices, 3)
    for out in (
        winners_linear(winners, torch.ones(3, 4, device=device)),
        wide_linear(winners, 8, fan_out=2, seed=0),
    ):
        assert out.isnan().any(1).tolist() == [False, True, True]
