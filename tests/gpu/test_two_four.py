"""2:4 patterns on cuSPARSELt or, where that cannot run, on a stand-in with its rules."""

from unittest import mock

import pytest
import torch

import sparsecl_kernels as sk
from sparsecl_kernels import Pattern
from sparsecl_kernels.functional import sparse_linear
from sparsecl_kernels.runtime.gpu.cards import H100

from ..support import assert_rounded, exact, relaid
from .test_products import check_against_dense, gpu

two_four = gpu.two_four
pytestmark = pytest.mark.parametrize("device", ["triton"], indirect=True)


def compress(weight):
    """As cuSPARSELt does, it keeps two of each four and drops any others without a word."""
    torch.sparse.SparseSemiStructuredTensorCUSPARSELT._validate_device_dim_dtype_shape(
        mock.Mock(wraps=weight, is_cuda=True, dtype=weight.dtype, shape=weight.shape)
    )
    groups = weight.view(-1, 4)
    places = (groups != 0).float().argsort(dim=1, descending=True, stable=True)[:, :2]
    return groups.gather(1, places), places


def multiply(compressed, dense, bias, *, transpose_result):
    assert dense.shape[1] % 8 == 0
    assert dense.is_contiguous() or dense.T.is_contiguous()
    assert all(each is None or each.data_ptr() % 16 == 0 for each in (dense, bias))
    kept, places = compressed
    weight = kept.new_zeros(len(kept), 4).scatter_(1, places, kept).view(-1, len(dense))
    out = (weight.float() @ dense.float() + (0 if bias is None else bias[:, None])).to(dense.dtype)
    return out.T.contiguous() if transpose_result else out


@pytest.fixture
def products(device):
    """Puts the route first, and gives a spy on the library's product."""
    real = device.type == "cuda"
    spy = mock.Mock(wraps=two_four.cusparselt_mm if real else multiply)
    library = {"cusparselt_compress": compress, "has_cusparselt": lambda _: True}
    with (
        mock.patch.multiple(two_four, cusparselt_mm=spy, **({} if real else library)),
        mock.patch.object(gpu.routes, "spmm_routes", return_value=["two_four", "dense"]),
        mock.patch.object(torch, "are_deterministic_algorithms_enabled", return_value=True),
    ):
        yield spy


def two_four_mask(rows, columns, both_ways=False, share=1.0):
    """`share` of the entries of a pattern with two in each four of a row and, if asked, of a column."""
    mask = torch.rand(rows, columns // 4, 4).argsort(2).view(rows, columns) < 2
    if both_ways:
        mask[1::2] = ~mask[::2]
    return mask & (torch.rand(rows, columns) < share)


def with_a_third(mask):
    mask[-1, -4:] = torch.tensor([True, True, False, True])
    return mask


@pytest.mark.parametrize(
    ("build", "calls", "dtype"),
    [
        (lambda: two_four_mask(16, 32), 1, torch.bfloat16),
        (lambda: two_four_mask(16, 32, both_ways=True, share=0.7), 2, torch.float16),
        (lambda: two_four_mask(32, 16).T.contiguous(), 1, torch.float16),
        (lambda: with_a_third(two_four_mask(16, 16, share=0.9)), 0, torch.float16),
    ],
    ids=["forward", "both ways", "backward", "one entry too many"],
)
def test_each_direction_takes_the_route_if_its_pattern_allows(device, products, build, calls, dtype):
    pattern = Pattern.from_mask(mask := build()).to(device)
    check_against_dense(
        lambda x, values, bias: sparse_linear(relaid(x, "offset"), values, pattern, relaid(bias, "offset")),
        *(torch.randn(pattern.nnz).to(device, dtype), mask, 11),
        lambda values: values.new_zeros(mask.shape).masked_scatter(mask, values),
    )
    assert products.call_count == calls


def test_a_write_that_torch_does_not_count_is_seen(device, products):
    pattern = Pattern.from_mask(mask := two_four_mask(16, 16)).to(device)
    x, values = (torch.randn(shape).to(device, torch.float16) for shape in ((2, 3, 16), pattern.nnz))
    sparse_linear(x, values, pattern)
    values.data.normal_()
    out = sparse_linear(x, values.requires_grad_(), pattern).add_(0)
    assert_rounded(out, exact(x) @ torch.zeros(16, 16).double().masked_scatter(mask, exact(values)).T)
    assert products.call_count == 2


def test_cublas_serves_until_the_answer_has_arrived(device, products):
    pattern = Pattern.from_mask(two_four_mask(16, 16)).to(device)
    x, values = (torch.randn(shape).to(device, torch.float16) for shape in ((8, 16), pattern.nnz))
    answer = gpu.Matrix(pattern.crow, pattern.col, 16).plan(two_four._sent_to_host)
    arrived = answer.clone()
    answer.fill_(two_four._UNKNOWN)
    early = sparse_linear(x, values, pattern)
    assert not products.called
    answer.copy_(arrived)
    assert_rounded(sparse_linear(x, values, pattern), exact(early))
    assert products.called


@pytest.mark.parametrize(
    ("batch", "side", "density", "precision", "first"),
    [
        (8192, 8192, 0.5, "half", True),
        (64, 8192, 0.5, "half", False),
        (8192, 8192, 0.6, "half", False),
        (8192, 8200, 0.5, "half", False),
        (8192, 8192, 0.5, "tf32", False),
    ],
)
def test_only_large_products_that_the_library_takes_rank_it_first(
    device, batch, side, density, precision, first
):
    problem = gpu.routes.Problem(H100, batch, side, side, int(density * side**2), (1, 1), precision)
    ranked = gpu.routes.spmm_routes(problem, False)
    assert ("two_four" in ranked[: ranked.index("dense")]) is first


@pytest.mark.parametrize("route", ["sparse", "dense", "two_four"])
def test_a_fused_layer_keeps_its_fastest_form_until_its_weight_changes(device, products, route):
    dense = torch.nn.Linear(32, 16, device=device, dtype=torch.float16)
    layer = sk.nn.SparseLinear.from_dense(dense, two_four_mask(16, 32, share=0.8).to(device))
    fused, x = sk.fuse(layer), torch.randn(2, 3, 32).to(dense.weight)
    with (
        mock.patch.multiple(gpu.routes, suits_two_four=lambda _: True, frozen_route=lambda *_: route),
        mock.patch.object(gpu.dense, "scatter", wraps=gpu.dense.scatter) as scatter,
        torch.no_grad(),
    ):
        for _ in range(2):
            want = exact(x) @ exact(layer.to_dense().weight).T + exact(layer.bias)
            assert_rounded(fused(x), want)
            scatter.reset_mock()
            assert_rounded(fused(x), want)
            assert scatter.called is (route == "sparse")
            layer.values.neg_()
    assert products.called is (route != "dense")


@pytest.mark.parametrize(
    ("batch", "density", "in_graph", "route"),
    [
        (1, 0.1, True, "sparse"),
        (64, 0.5, False, "dense"),
        (64, 0.5, True, "two_four"),
        (4096, 0.5, False, "two_four"),
    ],
)
def test_a_frozen_layer_takes_the_library_only_where_its_planning_is_hidden(
    device, batch, density, in_graph, route
):
    problem = gpu.routes.Problem(H100, batch, 8192, 8192, int(density * 8192**2), (1, 1), "half")
    assert gpu.routes.frozen_route(problem, True, in_graph) == route
