from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.autograd import gradcheck, gradgradcheck
from torch.nn.functional import linear
from torch.testing import assert_close

import sparsecl_kernels as sk
from sparsecl_kernels.functional import topk_linear, winners_linear
from sparsecl_kernels.ops import winners as ops
from sparsecl_kernels.ops.routing import forcing
from sparsecl_kernels.ops.winners import costs, encoder, rows, screening

from ..support import DTYPES, assert_rounded, dtypes, exact, layouts, relaid, saved_bytes, seeds

leading_shapes = st.sampled_from([(), (0,), (1,), (5,), (2, 3), (3, 0)])


def whole_numbers(*shape, **like):
    """Small enough that their products' sums are exact in any order, and often tie."""
    return torch.randint(-2, 3, shape).to(**like).requires_grad_()


def dense_route(taken):
    return forcing(costs.DENSE if taken else costs.GATHERED)


def check_decoder(
    leading, k, units, features, dtype=torch.float32, device="cpu", layout="contiguous", indices=None
):
    indices = torch.randint(units, (*leading, k)) if indices is None else indices
    shapes = indices.shape, (units, features), (features,)
    values, weight, bias = inputs = [
        relaid(torch.randn(shape).to(device, dtype), layout).requires_grad_() for shape in shapes
    ]
    out = winners_linear(sk.Winners(values, relaid(indices.to(device), layout), units), weight, bias)
    twins = [exact(each) for each in inputs]
    want = twins[0].new_zeros(*leading, units).scatter_add(-1, indices, twins[0]) @ twins[1] + twins[2]
    assert out.dtype is dtype
    assert_rounded(out, want)
    grad = relaid(torch.randn_like(out), layout)
    for got, wanted in zip(
        torch.autograd.grad(out, inputs, grad), torch.autograd.grad(want, twins, exact(grad)), strict=True
    ):
        assert_rounded(got, wanted)


@given(leading_shapes, st.integers(0, 20), st.integers(1, 40), st.integers(0, 70), dtypes, layouts, seeds)
def test_decoder_equals_the_dense_formula(device, leading, k, units, features, dtype, layout, seed):
    torch.manual_seed(seed)
    check_decoder(leading, k, units, features, dtype, device, layout)


@pytest.mark.parametrize(
    ("batch", "k", "units", "features"),
    [
        (150, 300, 700, 1500),
        (1, 700, 5000, 777),
        (700, 3, 4000, 499),
        (1100, 60, 300, 1130),
        (2000, 50, 9000, 3),
        (70, 150, 200, 1030),
        (3000, 20, 50, 100),
    ],
    ids=["strips", "one sample", "rows", "strips both ways", "narrow", "nearly dense", "short rows"],
)
@pytest.mark.parametrize("dtype", DTYPES[:2])
def test_decoder_on_threads(threaded, batch, k, units, features, dtype):
    with dense_route(False):
        check_decoder((batch,), k, units, features, dtype)


@pytest.mark.parametrize(("leading", "features"), [((), 5), ((2, 3), 1), ((300,), 21)])
@pytest.mark.parametrize("dtype", DTYPES)
def test_decoder_through_dense_rows(threaded, leading, features, dtype):
    with dense_route(True):
        check_decoder(leading, 170, 203, features, dtype, indices=torch.rand(*leading, 203).topk(170).indices)


def test_dense_rows_keep_what_losers_hold_out_of_the_result(threaded):
    values, indices = torch.ones(2, 3), torch.tensor([[1, 2, 2], [3, 1, 2]])
    weight, a = torch.ones(4, 2), torch.ones(2, 2)
    with dense_route(True):
        assert ops.winners_outer(values, indices, a, 4)[:, 0].tolist() == [0, 2, 3, 1]
        weight[0, 0], weight[3, 1], a[1, 1] = torch.nan, torch.inf, torch.inf
        assert winners_linear(sk.Winners(values, indices, 4), weight).tolist() == [[3, 3], [3, torch.inf]]
        assert ops.winners_outer(values, indices, a, 4)[0].tolist() == [0, 0]
        assert ops.winners_dots(a, indices, weight)[0].tolist() == [2, 2, 2]
        for call in (
            lambda: winners_linear(sk.Winners(values, indices + 1, 4), weight),
            lambda: ops.winners_dots(a, indices + 1, weight),
        ):
            with pytest.raises(IndexError, match="below the width, 4; got 4"):
                call()


def test_no_sample_is_dropped_when_all_choose_the_same_units(threaded):
    check_decoder((3000,), 2, 1000, 70, indices=torch.tensor([999, 7]).repeat(3000, 1))


def test_a_row_that_is_not_read_may_hold_nan(device):
    weight = torch.randn(9, 5, device=device)
    weight[[0, 8]] = torch.nan
    winners = sk.Winners(
        torch.randn(64, 6, device=device, requires_grad=True), torch.randint(1, 8, (64, 6), device=device), 9
    )
    out = winners_linear(winners, weight)
    assert out.isfinite().all()
    assert torch.autograd.grad(out.sum(), winners.values)[0].isfinite().all()


@pytest.mark.parametrize("stray", [-1, 6, 2**32 + 1])
def test_an_index_out_of_range_is_never_followed(device, stray, request):
    values, weight = torch.ones(2, 2, device=device), torch.ones(6, 3, device=device)
    indices, a = torch.tensor([[0, 1], [2, stray]], device=device), torch.ones(2, 3, device=device)
    if request.node.callspec.params["device"] == "triton":
        out = winners_linear(sk.Winners(values, indices, 6), weight)
        assert out.isnan().any(1).tolist() == [False, True]
        return
    for call in (
        lambda: winners_linear(sk.Winners(values, indices, 6), weight),
        lambda: ops.winners_dots(a, indices, weight),
        lambda: ops.winners_outer(values, indices, a, 6),
    ):
        with pytest.raises(IndexError, match=f"below the width, 6; got {stray}"):
            call()


def dense_topk(scores, k, relu):
    indices = scores.detach().sort(dim=-1, descending=True, stable=True).indices[..., :k].sort().values
    values = scores.gather(-1, indices)
    return values.relu() if relu else values, indices


def check_encoder(leading, features, width, k, relu, dead=None, dead_k=None, **like):
    inputs = [whole_numbers(*shape, **like) for shape in ((*leading, features), (width, features), (width,))]
    twins = [exact(each) for each in inputs]
    found = topk_linear(*inputs[:2], k, inputs[2], relu=relu, dead=dead, dead_k=dead_k)
    scores = linear(*twins)
    wanted = [dense_topk(scores, k, relu)]
    if dead is not None:
        values, indices = dense_topk(scores.masked_fill(~dead.cpu(), -torch.inf), dead_k, relu)
        wanted.append((values.where(dead.cpu()[indices], 0), indices))
    loss = want_loss = 0
    for got, (values, indices) in zip([found] if dead is None else found, wanted, strict=True):
        assert got.width == width
        assert got.indices.cpu().equal(indices)
        assert exact(got.values).equal(values)
        grad = whole_numbers(*values.shape, **like).detach()
        loss, want_loss = loss + (got.values * grad).sum(), want_loss + (values * exact(grad)).sum()
    for got, want in zip(
        torch.autograd.grad(loss, inputs), torch.autograd.grad(want_loss, twins), strict=True
    ):
        assert_rounded(got, want)


@given(leading_shapes, st.integers(0, 20), st.integers(1, 50), st.floats(0, 1), st.booleans(), dtypes, seeds)
def test_encoder_selects_exactly(device, leading, features, width, share, relu, dtype, seed):
    torch.manual_seed(seed)
    check_encoder(leading, features, width, round(share * width), relu, device=device, dtype=dtype)


@pytest.mark.parametrize("dead_share", [0, 0.1, 0.6, 1])
@pytest.mark.parametrize("relu", [False, True])
def test_second_selection_among_dead_units(device, dead_share, relu):
    dead = torch.rand(40, device=device) < dead_share
    check_encoder((2, 3), 9, 40, 3, relu, dead, 7, device=device, dtype=torch.float32)


@pytest.mark.parametrize("with_dead", [False, True])
@pytest.mark.parametrize("relu", [False, True])
def test_encoder_in_tiles_of_rows_and_columns(monkeypatch, relu, with_dead):
    monkeypatch.setattr(encoder, "_CPU_CHUNK_BYTES", 1 << 17)
    dead = (torch.rand(1027) < 0.01, 12) if with_dead else ()
    check_encoder((3, 200), 10, 1027, 5, relu, *dead, dtype=torch.float32)


@pytest.mark.parametrize("chunk", [1 << 24, 1 << 13])
def test_selection_by_magnitude_keeps_signs(device, monkeypatch, chunk):
    monkeypatch.setattr(encoder, "_CPU_CHUNK_BYTES", chunk)
    x, weight = (whole_numbers(rows, 10, device=device, dtype=torch.float32) for rows in (9, 300))
    scores, dead = linear(x, weight), torch.arange(300, device=device) % 3 == 0
    indices, dead_indices = (dense_topk(each.abs(), 5, False)[1] for each in (scores, scores * dead))
    want = torch.zeros_like(scores).scatter(1, indices, scores.gather(1, indices))
    assert sk.functional.select_winners(scores, 5, magnitude=True).to_dense().equal(want)
    assert sk.functional.k_winners(scores.T, 5, dim=0, boost=x.new_ones(300, 1), magnitude=True).T.equal(want)
    winners, revived = topk_linear(x, weight, 5, magnitude=True, dead=dead)
    assert winners.to_dense().equal(want)
    assert revived.indices.equal(dead_indices)
    assert_close(*(torch.autograd.grad(each.sum(), weight) for each in (winners.values, want)))


def test_a_large_encoder(threaded):
    check_encoder((130,), 200, 3001, 17, False, dtype=torch.float32)


@pytest.mark.parametrize("features", [1, 29, 200])
@pytest.mark.parametrize("scale", [1, 1e-25, 1e-41, 1e15])
def test_the_screening_product_is_an_upper_bound(threaded, features, scale):
    # Just under a half of bfloat16's step, so that every rounding of the first rows goes the same way.
    x, weight, bias = torch.randn(40, features), torch.randn(90, features) * scale, torch.randn(90) * scale
    x[:5], weight[:5], bias[:2] = 1.0039, 1.0039 * scale, 1.0039 * scale
    bounds = (
        screening._with_bounds(x, None, False).double()
        @ screening._with_bounds(weight, bias, True).double().T
    )
    slack = bounds - linear(x.double(), weight.double(), bias.double())
    assert (slack >= 0).all()
    assert (
        scale < 1 or (slack < 0.03 * scale * features**0.5 * x.norm(dim=1, keepdim=True) + 0.05 * scale).all()
    )


@pytest.mark.parametrize("data", ["normal", "ties", "closer than bfloat16", "not finite"])
@pytest.mark.parametrize("relu", [False, True])
def test_screening_selects_exactly(monkeypatch, data, relu):
    monkeypatch.setattr(screening, "_BLOCK_BYTES", 40_000)
    x, weight, bias = torch.randn(50, 40), torch.randn(1000, 40), torch.randn(1000) - 16
    if data != "normal":
        x, weight, bias = x.round(), weight.round(), bias.round()
    if data == "closer than bfloat16":
        weight += 2000
    if data == "not finite":
        x[0], x[1, 0], weight[700, 3], bias[5] = 0, torch.nan, torch.nan, -torch.inf
    plain = mock.Mock(wraps=encoder.topk_product)
    monkeypatch.setattr(encoder, "topk_product", plain)
    got = screening.screened_topk(x, weight, bias, 6, relu, 15)
    values, indices = dense_topk(linear(x.double(), weight.double(), bias.double()), 6, relu)
    assert got[1].equal(indices)
    assert_rounded(got[0], values)
    redone = any(call.args[0].dtype is torch.float32 for call in plain.call_args_list)
    assert data == "ties" or redone == (data != "normal")


@pytest.mark.parametrize("dead_share", [None, 0.001, 0.1])
def test_an_encoder_large_enough_to_be_screened(dead_share):
    dead = () if dead_share is None else (torch.rand(3001) < dead_share, 12)
    check_encoder((2, 100), 130, 3001, 4, True, *dead, dtype=torch.float32)


def test_encoder_ranks_after_rounding(device):
    weight = torch.tensor([[256.0, 0], [256, 1]], dtype=torch.bfloat16, device=device)
    assert topk_linear(weight.new_ones(2), weight, 1).indices.tolist() == [0]


def test_encoder_never_hides_nan(device):
    weight = torch.randn(30, 4, device=device)
    weight[17, 2] = torch.nan
    winners = topk_linear(torch.randn(3, 4, device=device), weight, 1, relu=True)
    assert winners.values.isnan().all()
    assert (winners.indices == 17).all()


def autoencode(x, encoding, encoding_bias, decoding, decoding_bias):
    return winners_linear(topk_linear(x, encoding, 3, encoding_bias, relu=True), decoding, decoding_bias)


def autoencoder_inputs(batch, features, width, **like):
    shapes = (batch, features), (width, features), (width,), (width, features), (features,)
    return [torch.randn(shape, requires_grad=True, **like) for shape in shapes]


def test_first_and_second_derivatives():
    inputs = autoencoder_inputs(3, 4, 7, dtype=torch.float64)
    assert gradcheck(autoencode, inputs)
    assert gradgradcheck(autoencode, inputs)


def test_gradients_repeat_bit_for_bit(threaded):
    inputs = autoencoder_inputs(500, 130, 400)
    first, second = (torch.autograd.grad(autoencode(*inputs).square().sum(), inputs) for _ in range(2))
    assert_close(first, second, rtol=0, atol=0)


def test_neither_pass_holds_all_pre_activations(monkeypatch):
    monkeypatch.setattr(encoder, "_CPU_CHUNK_BYTES", 1 << 18)
    batch, features, width = 2048, 64, 2048
    inputs = autoencoder_inputs(batch, features, width)
    with torch.profiler.profile(profile_memory=True) as profiler:
        autoencode(*inputs).sum().backward()
    assert max(event.self_cpu_memory_usage for event in profiler.events()) == inputs[0].nbytes
    assert saved_bytes(lambda: autoencode(*inputs)) < 3.5 * inputs[0].nbytes


def test_sparse_gradient_is_the_dense_one(device):
    weight = torch.randn(50, 6, device=device, requires_grad=True)
    winners = sk.Winners(torch.randn(4, 3, device=device), torch.randint(9, (4, 3), device=device) * 5, 50)
    dense, sparse = (
        torch.autograd.grad(winners_linear(winners, weight, sparse_grad=each).square().sum(), weight)[0]
        for each in (False, True)
    )
    assert sparse.coalesce().indices()[0].equal(winners.indices.unique())
    assert_close(sparse.to_dense(), dense)


@pytest.mark.parametrize(("shape", "units"), [((4, 3), 50), ((6, 5), 4), ((0, 3), 5), ((1, 1), 9)])
def test_distinct_rows_without_synchronising(shape, units):
    indices = torch.randint(units, shape)
    found, slots = rows.padded_rows(indices, units)
    assert len(found) == min(units, indices.numel())
    assert found[slots].equal(indices)
    assert found.unique_consecutive().equal(indices.unique())
    assert slots.equal(indices.unique(return_inverse=True)[1])


def test_ops_agree_with_their_fakes_and_formulas():
    x, weight, bias, _, _ = autoencoder_inputs(3, 4, 7)
    values, indices = torch.randn(3, 2, requires_grad=True), torch.randint(7, (3, 2))
    for op, arguments in (
        (ops.winners_product, (values, indices, weight, None, False)),
        (ops.winners_dots, (x, indices, weight)),
        (ops.winners_outer, (values, indices, x, 7)),
        (ops.topk_product, (x, weight, bias, 2, True, bias > 0, 1)),
    ):
        torch.library.opcheck(op.overload, arguments)


X, WEIGHT = torch.ones(2, 4), torch.ones(6, 4)
WINNERS = sk.Winners(torch.ones(2, 1), torch.zeros(2, 1, dtype=torch.int64), 6)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: topk_linear(X, WEIGHT, 7), ValueError, "k must be between 0 and 6"),
        (lambda: topk_linear(X, WEIGHT.T, 1), ValueError, r"x must have shape \(..., 6\)"),
        (lambda: topk_linear(X, WEIGHT[0], 1), ValueError, "weight must have 2 dimensions"),
        (lambda: topk_linear(X, WEIGHT.half(), 1), TypeError, "weight must have x's dtype"),
        (lambda: topk_linear(X, WEIGHT, 1, dead_k=1), ValueError, "dead_k needs dead"),
        (lambda: topk_linear(X, WEIGHT, 1, dead=torch.ones(6)), TypeError, "dead must be a bool"),
        (
            lambda: topk_linear(X, WEIGHT, 1, dead=torch.ones(5) > 0),
            ValueError,
            r"dead must have shape \(6,\)",
        ),
        (lambda: winners_linear(X, WEIGHT), TypeError, "winners must be Winners"),
        (lambda: winners_linear(WINNERS, WEIGHT.T), ValueError, "winners must have width 4; got 6"),
        (lambda: winners_linear(WINNERS, WEIGHT, torch.ones(6)), ValueError, r"bias must have shape \(4,\)"),
        (lambda: winners_linear(WINNERS, WEIGHT.half()), TypeError, "weight must have .* dtype"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.filterwarnings("error:Sparse invariant")
def test_a_sparse_gradient_draws_no_warning(request):
    torch.set_warn_always(True)
    request.addfinalizer(lambda: torch.set_warn_always(False))
    weight = torch.randn(8, 4, requires_grad=True)
    winners_linear(
        sk.functional.select_winners(torch.randn(3, 8), 2), weight, sparse_grad=True
    ).sum().backward()
    assert weight.grad.is_sparse
