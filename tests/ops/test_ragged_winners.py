"""Winners of varying count: the encoders that make them, and their products."""

from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.autograd import gradcheck, gradgradcheck
from torch.nn.functional import linear
from torch.testing import assert_close

import sparsecl_kernels as sk
from sparsecl_kernels.functional import batch_topk_linear, threshold_linear, threshold_winners, winners_linear
from sparsecl_kernels.ops import winners as ops
from sparsecl_kernels.ops.winners import encoder, products, screening, whole_rows

from ..support import DTYPES, assert_rounded, dtypes, exact, layouts, relaid, seeds
from .test_winners import dense_route, leading_shapes, whole_numbers

few = settings(max_examples=8)


def dense_rows(values, indices, lengths, width):
    rows = torch.repeat_interleave(lengths.flatten().cpu())
    flat = values.new_zeros(lengths.numel(), width).index_put((rows, indices.cpu()), values, accumulate=True)
    return flat.view(*lengths.shape, width)


def assert_same_gradients(out, inputs, want, twins):
    grad = whole_numbers(*out.shape, dtype=out.dtype, device=out.device).detach()
    grads = torch.autograd.grad(out, inputs, grad)
    for got, wanted in zip(grads, torch.autograd.grad(want, twins, exact(grad)), strict=True):
        assert_rounded(got, wanted)
    return grads


def check_decoder(lengths, units, features, dtype=torch.float32, device="cpu", layout="contiguous"):
    indices = torch.randint(units, (int(lengths.sum()),))
    values, weight, bias = inputs = [
        relaid(torch.randn(shape).to(device, dtype), layout).requires_grad_()
        for shape in (indices.shape, (units, features), (features,))
    ]
    places = (relaid(each.to(device), layout) for each in (indices, lengths))
    out = winners_linear(sk.RaggedWinners(values, *places, units), weight, bias)
    twins = [exact(each) for each in inputs]
    want = dense_rows(twins[0], indices, lengths, units) @ twins[1] + twins[2]
    assert_rounded(out, want)
    assert_same_gradients(out, inputs, want, twins)


@few
@given(leading_shapes, st.integers(1, 40), st.integers(1, 40), st.integers(0, 70), dtypes, layouts, seeds)
def test_decoder_equals_the_dense_formula(device, leading, longest, units, features, dtype, layout, seed):
    torch.manual_seed(seed)
    check_decoder(torch.randint(longest, leading), units, features, dtype, device, layout)


@pytest.mark.parametrize("layout", ["contiguous", "transposed"])
@pytest.mark.parametrize(
    ("batch", "longest", "units", "features", "dtype"),
    [(1100, 90, 300, 270, DTYPES[0]), (3, 60, 4001, 131, DTYPES[1]), (300, 9, 2500, 150, DTYPES[2])],
    ids=["strips", "few rows", "rare units"],
)
def test_decoder_on_threads_with_empty_rows_and_a_long_one(
    threaded, batch, longest, units, features, dtype, layout
):
    lengths = torch.randint(longest, (batch,)) * (torch.rand(batch) < 0.8)
    lengths[batch // 2] = batch * 9
    with dense_route(False):
        check_decoder(lengths, units, features, dtype, layout=layout)


@pytest.mark.parametrize("layout", ["contiguous", "transposed"])
def test_decoder_through_dense_rows(layout):
    with dense_route(True):
        check_decoder(torch.randint(50, (4, 5)), 60, 21, layout=layout)


@pytest.mark.parametrize("batch", [1, 200])
def test_a_transposed_weight_is_not_copied_and_gets_a_gradient_in_its_own_layout(batch):
    layer, winners = torch.nn.Linear(2000, 64), sk.functional.select_winners(torch.randn(batch, 2000), 4)
    winners.values.requires_grad_()
    with torch.profiler.profile(profile_memory=True) as profiler:
        winners_linear(winners, layer.weight.T, layer.bias).square().sum().backward()
    made = [event for event in profiler.events() if event.self_cpu_memory_usage >= layer.weight.nbytes]
    assert len(made) == 1
    assert_close(
        layer.weight.grad, torch.autograd.grad(layer(winners.to_dense()).square().sum(), layer.weight)[0]
    )


def test_sparse_gradient_is_the_dense_one():
    weight, winners = torch.randn(50, 6, requires_grad=True), threshold_winners(torch.randn(4, 50), 1.5)
    dense, sparse = (
        torch.autograd.grad(winners_linear(winners, weight, sparse_grad=each).square().sum(), weight)[0]
        for each in (False, True)
    )
    assert_close(sparse.to_dense(), dense)


@pytest.mark.parametrize("lengths", [[1, 1], [2, 2], [4, -1], [2**63 - 1, 2**63 - 1, 5]])
@pytest.mark.parametrize("backend", ["cpp", "reference"])
def test_lengths_that_do_not_add_up_are_refused(backend, lengths):
    winners = sk.RaggedWinners(torch.ones(3), torch.arange(3), torch.tensor(lengths), 4)
    with sk.use_backend(backend), pytest.raises(ValueError, match="add up to the number of winners"):
        winners_linear(winners, torch.ones(4, 2))


@few
@given(leading_shapes, st.sampled_from([0, 1, 31, 32, 70, 2100]), st.booleans(), dtypes, layouts, seeds)
def test_threshold_winners(device, leading, width, magnitude, dtype, layout, seed):
    torch.manual_seed(seed)
    x = torch.tensor([-2, -1, -0.0, 0, 1, 2, torch.inf, torch.nan])[torch.randint(8, (*leading, width))]
    thresholds = torch.randint(-1, 3, (width,)).float()
    kept = ((x.abs() if magnitude else x) > thresholds) | x.isnan()
    x = relaid(x.to(device, dtype), layout).requires_grad_()
    winners = threshold_winners(x, thresholds.to(device), magnitude=magnitude)
    assert winners.lengths.cpu().equal(kept.sum(-1))
    assert winners.indices.cpu().equal(kept.nonzero()[:, -1])
    assert_close(winners.values.cpu(), x.cpu()[kept], equal_nan=True, rtol=0, atol=0)
    assert torch.autograd.grad(winners.values.sum(), x)[0].cpu().equal(kept.to(dtype))


def best_of_batch(scores, k):
    count = k * scores[..., :1].numel()
    best = scores.detach().flatten().sort(descending=True, stable=True).indices[:count]
    return torch.zeros(scores.numel(), dtype=torch.bool).index_fill(0, best, True).view_as(scores) & ~(
        scores <= 0
    )


def check_encoders(leading, features, width, k, threshold, layout="contiguous", **like):
    x, weight, bias = (
        whole_numbers(*shape, **like) for shape in ((*leading, features), (width, features), (width,))
    )
    inputs = x, relaid(weight, layout), bias
    twins, thresholds = [exact(each) for each in inputs], threshold + torch.randint(3, (width,)).float()
    for winners, keep in (
        (batch_topk_linear(*inputs[:2], k, bias), lambda scores: best_of_batch(scores, k)),
        (threshold_linear(*inputs[:2], thresholds.to(x.device), bias), lambda scores: scores > thresholds),
    ):
        kept = keep(scores := linear(*twins))
        assert winners.shape == kept.shape
        assert winners.lengths.cpu().equal(kept.sum(-1))
        assert winners.indices.cpu().equal(kept.nonzero()[:, -1])
        assert exact(winners.values).equal(scores[kept])
        assert_same_gradients(winners.values, inputs, scores[kept], twins)


@few
@given(leading_shapes, st.integers(0, 20), st.integers(0, 50), st.floats(0, 1), dtypes, seeds)
def test_encoders_select_exactly(device, leading, features, width, share, dtype, seed):
    torch.manual_seed(seed)
    check_encoders(leading, features, width, round(share * width), 1, device=device, dtype=dtype)


@pytest.mark.parametrize(("k", "width"), [(1, 1027), (300, 1027), (900, 1027), (5, 100)])
def test_encoders_in_tiles_of_rows_and_columns(monkeypatch, k, width):
    monkeypatch.setattr(encoder, "_CPU_CHUNK_BYTES", 1 << 17)
    check_encoders((3, 130), 10, width, k, 9, dtype=torch.float32)


@pytest.mark.parametrize("layout", ["contiguous", "transposed"])
def test_encoders_large_enough_to_be_screened(layout):
    check_encoders((2, 100), 130, 3001, 4, 65, layout, dtype=torch.float32)


@pytest.mark.parametrize(
    "data", ["ties", "one loud row", "closer than bfloat16", "not finite", "few positive"]
)
def test_screening_selects_exactly(monkeypatch, data):
    monkeypatch.setattr(screening, "_BLOCK_BYTES", 40_000)
    x, weight, bias = (torch.randn(shape).mul(4).round() for shape in ((50, 40), (1000, 40), (1000,)))
    if data == "one loud row":
        x[7] *= 64
    if data == "closer than bfloat16":
        x, weight = x[:1].abs().repeat(50, 1), weight + 4000
    if data == "not finite":
        x[0], weight[700, 3], bias[5], bias[6] = 0, torch.nan, -torch.inf, torch.inf
    if data == "few positive":
        bias -= 350
    scores = linear(x.double(), weight.double(), bias.double())
    plain = mock.Mock(wraps=screening.tiles)
    monkeypatch.setattr(screening, "tiles", plain)
    thresholds = scores[:, 10:].nan_to_num().quantile(0.99, interpolation="lower").float().repeat(1000)
    for got, kept in (
        (screening.screened_largest(x, weight, bias, 6, 15), best_of_batch(scores, 6)),
        (screening.screened_above(x, weight, bias, thresholds), ~(scores <= thresholds)),
    ):
        assert got.positions.equal(kept.flatten().nonzero()[:, 0])
        assert_close(got.values.double(), scores[kept], equal_nan=True)
    redone = any(call.args[0].dtype is torch.float32 for call in plain.call_args_list)
    assert redone == (data == "closer than bfloat16")


def test_one_row_may_take_every_winner_and_no_pass_holds_all_pre_activations(monkeypatch):
    monkeypatch.setattr(encoder, "_CPU_CHUNK_BYTES", 1 << 18)
    x, weight = torch.randn(1024, 64), torch.randn(4096, 64, requires_grad=True)
    x[900] *= 1e6
    for encode in (lambda: batch_topk_linear(x, weight, 1), lambda: threshold_linear(x, weight, 1e3)):
        with torch.profiler.profile(profile_memory=True) as profiler:
            winners = encode()
            winners_linear(winners, weight).sum().backward()
        assert winners.lengths[900] == len(winners.values) >= 1024
        assert max(event.self_cpu_memory_usage for event in profiler.events()) == weight.nbytes


@pytest.mark.parametrize("transposed", [False, True])
def test_first_and_second_derivatives(transposed):
    def autoencode(x, encoding, bias, decoding):
        decoding = decoding.T.contiguous().T if transposed else decoding
        both = batch_topk_linear(x, encoding, 2, bias), threshold_linear(x, encoding, 0.5, bias)
        return sum(winners_linear(winners, decoding) for winners in both)

    inputs = [
        torch.randn(shape, dtype=torch.float64, requires_grad=True)
        for shape in ((3, 2), (5, 2), (5,), (5, 2))
    ]
    assert gradcheck(autoencode, inputs, fast_mode=True)
    assert gradgradcheck(autoencode, inputs, fast_mode=True)


def test_ops_agree_with_their_fakes():
    x, weight, values = torch.randn(3, 4), torch.randn(7, 4), torch.randn(5)
    indices, lengths = torch.randint(7, (5,)), torch.tensor([2, 0, 3])
    for op, arguments in (
        (products.ragged_product, (values, indices, weight, None, False, lengths)),
        (products.ragged_dots, (x, indices, weight, lengths)),
        (products.ragged_outer, (values, indices, x, 7, True, lengths)),
        (ops.batch_topk_product, (x, weight, None, 2)),
        (ops.threshold_product, (x, weight, None, torch.zeros(7))),
        (ops.passing, (x, torch.zeros(4), True)),
        (ops.passing_winners, (x, torch.zeros(4), True)),
        (whole_rows.winners_to_rows, (values, indices, lengths, 7)),
        (whole_rows.winners_of_rows, (torch.randn(3, 7), indices, lengths)),
    ):
        torch.library.opcheck(op.overload, arguments, test_utils=("test_schema", "test_faketensor"))
