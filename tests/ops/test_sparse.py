import gc
import weakref
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import linear

from sparsecl_kernels import Pattern
from sparsecl_kernels.functional import sparse_linear
from sparsecl_kernels.nn import SparseLinear
from sparsecl_kernels.ops import sparse
from sparsecl_kernels.ops.routing import forcing
from sparsecl_kernels.ops.sparse import cpu
from sparsecl_kernels.ops.sparse.costs import Kernel
from sparsecl_kernels.runtime import plans
from sparsecl_kernels.runtime.extension import kernels
from tests.support import DTYPES, assert_rounded, dtypes, exact, layouts, relaid, seeds

sides = st.sampled_from([0, 1, 2, 5, 16, 17, 33, 70])
leading = st.sampled_from([(), (0,), (1,), (2,), (3,), (2, 0), (2, 3), (17,), (5, 7), (67,)])
densities = st.sampled_from([0, 0.03, 0.2, 0.6, 1])
blocks = st.sampled_from([None, None, None, (1, 4), (2, 3), (4, 4), (16, 16)])


def random_mask(rows, columns, density, block=None, skewed=False):
    height, width = block or (1, 1)
    down, across = -(-rows // height), -(-columns // width)
    chance = density * (4 * torch.rand(down, 1) ** 4 * (torch.rand(down, 1) < 0.6) if skewed else 1)
    mask = torch.rand(down, across) < chance
    return mask.repeat_interleave(height, 0).repeat_interleave(width, 1)[:rows, :columns]


def check_against_dense(mask, shape, dtype, device="cpu", block=None, layout="contiguous", needs=(True,) * 3):
    rows, columns = mask.shape
    tensors = [torch.randn(size) for size in ((*shape, columns), (int(mask.sum()),), (rows,))]
    inputs = [
        relaid(t.to(device, dtype), layout).requires_grad_(n) for t, n in zip(tensors, needs, strict=True)
    ]
    grad = relaid(torch.randn(*shape, rows).to(device, dtype), layout)
    x, values, bias = wide = [exact(each) for each in inputs]

    got = sparse_linear(*inputs[:2], Pattern.from_mask(mask.to(device), block), inputs[2])
    want = linear(x, values.new_zeros(mask.shape).masked_scatter(mask, values), bias)
    assert got.dtype is dtype
    assert got.is_contiguous()
    assert_rounded(got, want, scale=columns**0.5 + 1)
    got.backward(grad)
    want.backward(exact(grad))
    for ours, theirs in zip(inputs, wide, strict=True):
        if ours.requires_grad:
            assert_rounded(ours.grad, theirs.grad, scale=max(rows, grad.numel() // max(rows, 1)) ** 0.5)


@given(sides, sides, leading, densities, blocks, st.booleans(), dtypes, layouts, seeds)
def test_equals_dense(device, rows, columns, shape, density, block, skewed, dtype, layout, seed):
    torch.manual_seed(seed)
    check_against_dense(
        random_mask(rows, columns, density, block, skewed), shape, dtype, device, block, layout
    )


@pytest.mark.parametrize("kernel", Kernel)
@given(
    st.sampled_from([1, 7, 130, 1100]),
    st.sampled_from([1, 65, 300, 701]),
    st.sampled_from([1, 2, 3, 4, 7, 9, 16, 30, 47, 150]),
    densities,
    blocks,
    st.booleans(),
    dtypes,
    st.sampled_from([(True, True, True), (True, False, False), (False, True, False)]),
    seeds,
)
def test_each_cpu_kernel(threaded, kernel, rows, columns, batch, density, block, skewed, dtype, needs, seed):
    torch.manual_seed(seed)
    mask = random_mask(rows, columns, density, block, skewed)
    with forcing(kernel):
        check_against_dense(
            mask, (min(batch, kernels().lanes()) if kernel is Kernel.INDEXED else batch,), dtype, needs=needs
        )


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("columns", [333, 32_801])
def test_one_sample_against_rows_of_every_density(threaded, columns, dtype):
    """Thin rows look the sample up by windows, which runs of entries overflow."""
    mask = torch.rand(43, columns) < torch.linspace(0, 0.5, 43)[:, None]
    mask[::3, 60:100] = True
    with forcing(Kernel.BITMAP):
        check_against_dense(mask, (1,), dtype, needs=(True, False, False))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("rows", [10, 1100])
def test_panels_whose_slices_are_packed_on_demand(threaded, rows, dtype):
    """Some bands lack some tiles, and one band has none."""
    mask = random_mask(rows, 1300, 0.1)
    mask[: rows // 2, 200:900] = mask[-rows // 3 :] = False
    with forcing(Kernel.TILED):
        check_against_dense(mask, (270,), dtype)


@pytest.mark.parametrize("kernel", Kernel)
@pytest.mark.parametrize("density", [0.3, 1])
def test_a_transposed_product_takes_a_bias(threaded, kernel, density):
    mask = random_mask(300, 470, density)
    pattern, weight = Pattern.from_mask(mask), torch.randn(mask.shape) * mask
    x, bias = torch.randn(3, 300), torch.randn(470)
    with forcing(kernel):
        got = sparse.sparse_product(x, weight[mask], bias, pattern.crow, pattern.col, 470, 1, 1, True)
    assert_rounded(got, exact(x) @ exact(weight) + bias)


@pytest.mark.parametrize("dtype", DTYPES)
def test_dense_strips_join_up(threaded, dtype):
    with forcing(Kernel.DENSE), mock.patch("sparsecl_kernels.ops.sparse.strips._STRIP_BYTES", 1):
        check_against_dense(random_mask(601, 555, 0.5), (9,), dtype)


@pytest.mark.parametrize("batch", [1, 20])
@pytest.mark.parametrize("shape", [(9, 32768), (9, 70001), (70001, 9)])
def test_long_sides(threaded, shape, batch):
    mask = random_mask(*shape, 0.0003)
    mask[-1, -1] = True
    check_against_dense(mask, (batch,), torch.float32)


def test_memory_follows_the_entries():
    layer = SparseLinear(500_000, 500_000, density=2e-6)  # a terabyte, if it were dense
    x = torch.randn(2, 500_000, requires_grad=True)
    layer(x).sum().backward()
    assert_rounded(layer.values.grad, exact(x).sum(0)[layer.col.long()])


@pytest.mark.parametrize("kernel", Kernel)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_nan_value_stays_in_its_row(threaded, kernel, dtype):
    mask = random_mask(40, 50, 0.2)
    values = torch.where(torch.arange(40)[:, None] == 7, torch.nan, torch.ones(40, 50))[mask]
    with forcing(kernel):
        out = sparse_linear(torch.ones(50, dtype=dtype), values.to(dtype), Pattern.from_mask(mask))
    assert out.isnan().nonzero().flatten().tolist() == [7]


@pytest.mark.parametrize("kernel", Kernel)
def test_repeats_bit_for_bit(threaded, kernel):
    layer, x = SparseLinear(600, 500, density=0.2), torch.randn(3 if kernel is Kernel.INDEXED else 200, 600)
    inputs = x.requires_grad_(), layer.values
    with forcing(kernel):
        first, second = (torch.autograd.grad(layer(x).square().sum(), inputs) for _ in range(2))
    assert all(map(torch.equal, first, second))


def small_operands(device="cpu", dtype=torch.float64):
    pattern = Pattern.from_mask(random_mask(5, 7, 0.4).to(device))
    sizes = (2, 3, 7), (pattern.nnz,), (5,)
    return pattern, *(torch.randn(size, device=device, dtype=dtype, requires_grad=True) for size in sizes)


def test_first_and_second_derivatives():
    pattern, *inputs = small_operands()

    def run(x, values, bias):
        dense = sparse.scatter_values(values, pattern.crow, pattern.col, 7)
        again = sparse.gather_values(dense.sin(), pattern.crow, pattern.col)
        return sparse_linear(x, again, pattern, bias)

    assert torch.autograd.gradcheck(run, inputs)
    assert torch.autograd.gradgradcheck(run, inputs)


def test_second_derivatives_on_the_kernels(device):
    pattern, *inputs = small_operands(device, torch.float32)
    mask = pattern.to_mask().cpu()

    def penalty_gradients(product, inputs):
        grads = torch.autograd.grad(product(*inputs).square().sum(), inputs, create_graph=True)
        return torch.autograd.grad(sum(grad.square().sum() for grad in grads), inputs)

    got = penalty_gradients(lambda x, values, bias: sparse_linear(x, values, pattern, bias), inputs)
    want = penalty_gradients(
        lambda x, values, bias: linear(x, values.new_zeros(5, 7).masked_scatter(mask, values), bias),
        [exact(each) for each in inputs],
    )
    for ours, theirs in zip(got, want, strict=True):
        assert_rounded(ours, theirs)


@given(sides, sides, densities, dtypes, seeds)
def test_scatter_and_gather(device, rows, columns, density, dtype, seed):
    torch.manual_seed(seed)
    mask, dense = random_mask(rows, columns, density).to(device), torch.randn(rows, columns).to(device, dtype)
    pattern = Pattern.from_mask(mask)
    assert sparse.gather_values(dense, pattern.crow, pattern.col).equal(dense[mask])
    assert sparse.scatter_values(dense[mask], pattern.crow, pattern.col, columns).equal(dense * mask)


def test_opcheck():
    pattern, x, values, bias = small_operands(dtype=torch.float32)
    indices, grad = (pattern.crow, pattern.col), torch.randn(2, 3, 5, requires_grad=True)
    for op, args in [
        (sparse.sparse_product, (x, values, bias, *indices, 7, 1, 1, False)),
        (sparse.sparse_product, (grad, values, None, *indices, 7, 1, 1, True)),
        (sparse.sampled_product, (grad, x, *indices, 1, 1)),
        (sparse.sparse_product_backward, (grad.detach(), x.detach(), values.detach(), *indices, 1, 1)),
        (sparse.scatter_values, (values, *indices, 7)),
        (sparse.gather_values, (torch.randn(5, 7, requires_grad=True), *indices)),
    ]:
        torch.library.opcheck(op.overload, args)


@pytest.mark.parametrize("kernel", Kernel)
@pytest.mark.parametrize(
    ("name", "position", "value"),
    [("col", 3, 50), ("col", 0, -1), ("crow", 2, 10**9), ("crow", 2, -5), ("crow", 0, 1), ("crow", -1, 0)],
)
def test_damaged_indices_raise(threaded, kernel, name, position, value):
    layer, x = SparseLinear(50, 40, density=0.3), torch.randn(50)
    with forcing(kernel):
        layer(x)
        getattr(layer, name)[position] = value
        with pytest.raises(IndexError, match="do not describe a sparse matrix"):
            layer(x)
        with pytest.raises(IndexError, match="do not describe a sparse matrix"):
            cpu.sparse_product_backward(torch.ones(40), x, layer.values, layer.crow, layer.col, 1, 1)
    with pytest.raises(IndexError, match="do not describe a sparse matrix"):
        layer.to_dense()


def test_plans_are_small_and_die_with_their_pattern():
    layer = SparseLinear(1024, 1024, density=0.1)
    with torch.no_grad():
        for batch in 1, 2, 16, 100:
            layer(torch.randn(batch, 1024))
    held = sum(each.nbytes for each in (*layer.state_dict().values(), *plans.plans_of(layer.crow)))
    assert 0.16 < held / (4 * 1024 * 1024) < 0.255
    owner = weakref.ref(layer.crow.untyped_storage())
    assert owner() is not None
    del layer
    gc.collect()
    assert owner() is None


def test_autocast(device):
    pattern, x, values, bias = small_operands(device, torch.float32)
    with torch.autocast(device.type, torch.bfloat16):
        got = sparse_linear(x, values, pattern, bias)
    assert got.equal(sparse_linear(x.bfloat16(), values.bfloat16(), pattern, bias.bfloat16()))
    got.sum().backward()
    assert values.grad.dtype is torch.float32


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"x": torch.zeros(2, 6)}, ValueError, r"x must have shape \(..., 7\)"),
        ({"x": torch.zeros(())}, ValueError, "x must have shape"),
        ({"x": torch.zeros(7, dtype=torch.int64)}, TypeError, "x must be float32"),
        ({"x": torch.zeros(7).half()}, TypeError, "values must have x's dtype"),
        ({"x": [0.0] * 7}, TypeError, "x must be a tensor"),
        ({"values": torch.zeros(1000)}, ValueError, "values must have shape"),
        ({"bias": torch.zeros(1)}, ValueError, r"bias must have shape \(5,\)"),
        ({"bias": torch.zeros(5, device="meta")}, ValueError, "bias must be on cpu"),
        ({"pattern": torch.ones(5, 7, dtype=torch.bool)}, TypeError, "pattern must be a Pattern"),
    ],
)
def test_bad_arguments(change, error, message):
    arguments = dict(
        zip(("pattern", "x", "values", "bias"), small_operands(dtype=torch.float32), strict=True)
    )
    with pytest.raises(error, match=message):
        sparse_linear(**arguments | change)
