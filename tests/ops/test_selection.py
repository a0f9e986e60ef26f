import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.autograd import gradcheck, gradgradcheck

import sparsecl_kernels as sk
from sparsecl_kernels.functional import k_winners, select_winners, topk_mask
from sparsecl_kernels.ops.selection import reference

from ..support import DTYPES, dtypes, layouts, relaid, saved_bytes, seeds

KINDS = ["normal", "ties", "special", "constant", "ascending", "descending", "rectified", "periodic"]
KINDS += ["rising ties", "falling ties", "a few special", "mostly zero", "masked"]
kinds = st.sampled_from(KINDS)
shares = st.sampled_from([0, 0.001, 0.03, 0.1, 0.3, 0.5, 0.8, 0.98, 1])
shapes = st.sampled_from(
    [(1,), (0, 5), (3, 0), (77,), (3, 33), (17, 64), (2, 300), (2, 40, 19), (3, 5, 2, 4)]
)


def draw(kind, shape, dtype=torch.float32):
    x = torch.randn(shape)
    if kind.endswith("special"):
        odd = torch.tensor([math.nan, -math.nan, math.inf, -math.inf, 0.0, -0.0, 1e-42, -1e-42, 1, -1])
        x = torch.where(
            torch.rand(shape) < (0.7 if kind == "special" else 0.005), odd[torch.randint(len(odd), shape)], x
        )
    elif kind in ("ascending", "descending"):
        x = x.flatten().sort(descending=kind == "descending").values.view(shape)
    elif kind in ("rising ties", "falling ties"):
        x = (x * 4).round().sort(descending=kind == "falling ties").values
    elif kind in ("mostly zero", "masked"):
        x = x.where(torch.rand(shape) < 0.004, 0 if kind == "mostly zero" else -math.inf)
    elif kind == "periodic":
        x = x + 100 * (torch.arange(x.numel()).view(shape) % 16 == 0)
    return {"ties": x.round(), "constant": x * 0 - 2, "rectified": x.relu()}.get(kind, x).to(dtype)


def winning(ranks, k, dim=-1):
    """By NumPy's stable sort on two keys: NaN first, then the value."""
    ranks = ranks.detach().cpu().double().numpy()
    order = np.lexsort((-np.where(np.isnan(ranks), 0, ranks), ~np.isnan(ranks)), axis=dim)
    won = np.zeros(ranks.shape, dtype=bool)
    np.put_along_axis(won, order.take(range(k), axis=dim), True, axis=dim)
    return torch.from_numpy(won)


def assert_same(got, want):
    torch.testing.assert_close(got.cpu(), want.cpu(), rtol=0, atol=0, equal_nan=True)


def draw_boost(form, x, dim):
    shape = {"unit": [x.shape[dim]] + [1] * (x.dim() - 1 - dim % x.dim()), "each": x.shape, "scalar": ()}
    return None if form is None else (torch.randint(0, 5, tuple(shape[form])) / 3).to(x.device)


def check_k_winners(x, k, dim=-1, boost=None, relu=False):
    x = x.detach().requires_grad_()
    kept = winning(x if boost is None else x.float() * boost, k, dim).to(x.device)
    if relu:
        kept &= ~(x <= 0)
    out, grad = k_winners(x, k, dim=dim, boost=boost, relu=relu), torch.randn_like(x)
    assert_same(out, x.where(kept, 0))
    assert_same(torch.autograd.grad(out, x, grad)[0], grad.where(kept, 0))


def check_select_winners(x, k, boost=None, relu=False):
    x = x.detach().requires_grad_()
    won = winning(x if boost is None else x.float() * boost, k)
    indices = won.nonzero()[:, -1].view(*x.shape[:-1], k).to(x.device)
    values = x.gather(-1, indices).relu() if relu else x.gather(-1, indices)
    winners, grad = select_winners(x, k, boost=boost, relu=relu), torch.randn_like(values)
    assert winners.width == x.shape[-1]
    assert_same(winners.indices, indices)
    assert_same(winners.values, values)
    assert_same(torch.autograd.grad(winners.values, x, grad)[0], torch.autograd.grad(values, x, grad)[0])


def check_topk_mask(scores, k, magnitude=False):
    joined = torch.cat([each.flatten().double() for each in scores])
    masks = topk_mask(scores, k, magnitude=magnitude)
    assert [mask.shape for mask in masks] == [each.shape for each in scores]
    assert sum(mask.count() for mask in masks) == k
    got = torch.cat([mask.to_bool().flatten() for mask in masks])
    assert_same(got, winning(joined.abs() if magnitude else joined, k))


boosts = st.sampled_from([None, "unit", "each", "scalar"])


@given(shapes, kinds, dtypes, layouts, shares, st.integers(0, 3), boosts, st.booleans(), seeds)
def test_k_winners_is_exact(device, shape, kind, dtype, layout, share, dim, boost, relu, seed):
    torch.manual_seed(seed)
    x, dim = relaid(draw(kind, shape, dtype).to(device), layout), -1 - dim % len(shape)
    check_k_winners(x, math.ceil(share * shape[dim]), dim, draw_boost(boost, x, dim), relu)


@given(shapes, kinds, dtypes, layouts, shares, boosts, st.booleans(), seeds)
def test_select_winners_is_exact(device, shape, kind, dtype, layout, share, boost, relu, seed):
    torch.manual_seed(seed)
    x = relaid(draw(kind, shape, dtype).to(device), layout)
    check_select_winners(x, math.ceil(share * shape[-1]), draw_boost(boost, x, -1), relu)


@given(
    st.lists(st.tuples(shapes, dtypes, layouts), min_size=1, max_size=3), kinds, shares, st.booleans(), seeds
)
def test_topk_mask_is_exact(device, tensors, kind, share, magnitude, seed):
    torch.manual_seed(seed)
    scores = [relaid(draw(kind, shape, dtype).to(device), layout) for shape, dtype, layout in tensors]
    check_topk_mask(scores, math.ceil(share * sum(each.numel() for each in scores)), magnitude)


@pytest.mark.parametrize("kind", ["normal", "ties"])
def test_every_k_of_short_rows(threaded, kind):
    x = draw(kind, (19, 131))
    for k in range(132):
        expected = x.where(winning(x, k), 0)
        assert torch.equal(k_winners(x, k), expected)
        assert torch.equal(k_winners(x[0], k), expected[0])


@pytest.mark.parametrize("width", [64, 100, 257, 700, 1024, 1537, 5003])
def test_few_winners_among_rows_of_every_kind(threaded, width):
    for dtype, k in zip([*DTYPES, *DTYPES], [1, 2, 3, 5, 12, 40], strict=True):
        x = torch.cat([draw(kind, (3, width), dtype) for kind in KINDS])
        check_k_winners(x, k)
        check_select_winners(x[6:11], k, draw_boost("unit", x, -1))


@pytest.mark.parametrize("kind", ["ascending", "descending", "constant", "rising ties", "falling ties"])
@pytest.mark.parametrize("width", [33, 64, 97])
def test_sorted_rows_and_rows_that_nearly_are(threaded, kind, width):
    row = draw(kind, (1, width))
    for k in range(width + 1):
        assert torch.equal(k_winners(row, k), row.where(winning(row, k), 0))
    for flaw in math.nan, 100, -100:
        flawed = row.repeat(width, 1).fill_diagonal_(flaw)
        got = torch.stack([k_winners(each, 9) for each in flawed])
        assert_same(got, flawed.where(winning(flawed, 9), 0))


@pytest.mark.parametrize("kind", KINDS)
def test_a_long_row_is_shared_among_threads(threaded, kind):
    x = draw(kind, (66_001,))
    check_k_winners(x, 30)


@given(
    st.integers(2, 35),
    st.sampled_from([3, 40, 131, 900]),
    kinds,
    dtypes,
    shares,
    boosts,
    st.booleans(),
    seeds,
)
def test_any_number_of_contests_side_by_side(threaded, inner, n, kind, dtype, share, boost, relu, seed):
    torch.manual_seed(seed)
    x = draw(kind, (5, inner, n), dtype).mT.contiguous()
    check_k_winners(x, math.ceil(share * n), 1, draw_boost(boost, x, 1), relu)


large = st.sampled_from([((400, 70), 1), ((50, 555), 1), ((7, 4133), 1), ((70_001,), 0), ((2, 1500, 21), 1),
                         ((9, 4200), 0), ((20_000, 2), 0)])  # fmt: skip


@given(large, kinds, dtypes, shares, boosts, st.booleans(), seeds)
def test_large_inputs(threaded, case, kind, dtype, share, boost, relu, seed):
    torch.manual_seed(seed)
    shape, dim = case
    x, k = draw(kind, shape, dtype), math.ceil(share * shape[dim])
    check_k_winners(x, k, dim, draw_boost(boost, x, dim), relu)
    if dim == len(shape) - 1:
        check_select_winners(x, k, draw_boost(boost, x, dim), relu)


@given(kinds, dtypes, shares, st.booleans(), seeds)
def test_large_masks(threaded, kind, dtype, share, magnitude, seed):
    torch.manual_seed(seed)
    scores = draw(kind, (100_003,), dtype).split([5, 0, 60_000, 39_998])
    check_topk_mask(scores, math.ceil(share * 100_003), magnitude)


@pytest.mark.parametrize("sign", [1, -1])
def test_a_sample_that_misleads_does_not_change_the_mask(threaded, sign):
    """The kernel samples 1 in 120 of these scores, at the positions that are made extreme here."""
    scores = torch.randn(8100)
    index = torch.arange(len(scores) // 120)
    scores[index * 120 + (((index + 1) * 0x9E3779B9 % 2**32 >> 16) * 120 >> 16)] += 100 * sign
    check_topk_mask([scores], 4000)


@pytest.mark.parametrize(
    ("shape", "start", "stop"),
    [
        ((3, 5, 7, 2), 1, 4),
        ((3, 37, 7, 2), 1, 2),
        ((9, 70), 1, 2),
        ((3, 5, 7, 3), 1, 3),
        ((2, 5, 7, 19), 1, 3),
        ((2, 33, 70), 1, 2),
    ],
)
@pytest.mark.parametrize("relu", [False, True])
def test_bits_and_counts_match_the_reference(device, shape, start, stop, relu):
    arguments = (
        draw("special", shape).to(device),
        torch.rand(shape[start]).to(device),
        30,
        start,
        stop,
        relu,
        True,
    )
    for got, want in zip(
        torch.ops.sparsecl.k_winners(*arguments), reference.k_winners(*arguments), strict=True
    ):
        assert_same(got, want)


def test_the_tie_rule(device):
    x = torch.tensor([-0.0, 1, 0.0, math.nan, 1, math.inf, -math.nan], device=device)
    picks = [select_winners(x, k).indices.tolist() for k in (1, 3, 4, 6)]
    assert picks == [[3], [3, 5, 6], [1, 3, 5, 6], [0, 1, 3, 4, 5, 6]]


def test_float64_is_ranked_in_float64():
    x = torch.tensor([1, 1 + 1e-12], dtype=torch.float64)
    assert select_winners(x, 1).indices.tolist() == [1]
    assert [mask.count() for mask in topk_mask([torch.ones(1), x], 1)] == [0, 1]


def test_channels_last_stays_so(device):
    x = torch.randn(2, 9, 3, 4, device=device).contiguous(memory_format=torch.channels_last)
    assert k_winners(x, 2, dim=1).stride() == x.stride()
    check_k_winners(x, 2, 1, torch.rand(2, 9, 1, 4, device=device))


@pytest.mark.parametrize("dim", [0, 1])
def test_backward_keeps_one_bit_an_element(device, dim):
    x = torch.randn(32, 64, device=device, requires_grad=True)
    assert saved_bytes(lambda: k_winners(x, 5, dim=dim)) == x.numel() // 8


@pytest.mark.parametrize("relu", [False, True])
def test_first_and_second_derivatives(relu):
    x = torch.randn(3, 6, dtype=torch.float64, requires_grad=True)
    for function in (
        lambda x: k_winners(x, 2, dim=0, relu=relu) ** 2,
        lambda x: select_winners(x, 4, relu=relu).values ** 2,
    ):
        assert gradcheck(function, x)
        assert gradgradcheck(function, x)


def test_opcheck():
    x, ops = torch.randn(3, 40, 2, requires_grad=True), torch.ops.sparsecl
    torch.library.opcheck(ops.k_winners, (x, torch.rand(40), 3, 1, 2, True, True))
    torch.library.opcheck(ops.keep_winners, (x, ops.k_winners(x, None, 3, 1, 3, False, False)[1], 1, 3))
    torch.library.opcheck(ops.select_winners, (x, None, 1, True))
    torch.library.opcheck(ops.topk_mask, ([x.detach(), torch.randn(5)], 9, True))


def test_compile_export_and_func_grad():
    class Model(torch.nn.Module):
        def forward(self, x):
            hidden = k_winners(x, 4, boost=torch.arange(9.0)) * topk_mask(x, 20).to_bool()
            return select_winners(hidden, 2, relu=True)

    def loss(model, x):
        return model(x).to_dense().square().sum()

    x = torch.randn(5, 9, requires_grad=True)
    expected = torch.autograd.grad(loss(Model(), x), x)[0]
    assert_same(torch.func.grad(lambda x: loss(Model(), x))(x), expected)
    compiled = torch.compile(Model(), backend="aot_eager", fullgraph=True, dynamic=True)
    for model in compiled, torch.export.export(Model(), (x,)).module():
        assert_same(torch.autograd.grad(loss(model, x), x)[0], expected)


@pytest.mark.parametrize("dtype", DTYPES)
def test_autocast_leaves_the_dtype(dtype):
    with torch.autocast("cpu"):
        assert k_winners(torch.randn(4, dtype=dtype), 1).dtype == dtype


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: k_winners(x, 5), ValueError, "k must be between 0 and 4; got 5"),
        (lambda x: select_winners(x, -1), ValueError, "k must be between 0 and 4; got -1"),
        (lambda x: topk_mask([x, x], 25), ValueError, "k must be between 0 and 24; got 25"),
        (lambda x: k_winners(x, 1.0), TypeError, "k must be an integer"),
        (lambda x: k_winners(x, 1, dim=2), IndexError, "dim must be between -2 and 1; got 2"),
        (lambda x: k_winners(x[0, 0], 1), ValueError, "at least one dimension"),
        (lambda x: k_winners(x.long(), 1), TypeError, "x must be float32"),
        (lambda x: k_winners(x, 1, boost=torch.ones(3)), ValueError, "boost must broadcast"),
        (lambda x: k_winners(x, 1, boost=x[None]), ValueError, "boost must broadcast"),
        (lambda x: k_winners(x, 1, boost=x.to("meta")), ValueError, "boost must be on cpu"),
        (lambda x: topk_mask([x, None], 1), TypeError, "scores must be a tensor"),
    ],
)
def test_bad_input_is_refused(call, error, message):
    with pytest.raises(error, match=message):
        call(torch.randn(3, 4))


def test_the_raw_ops_bound_their_arguments():
    x, ops = torch.randn(3, 4), torch.ops.sparsecl
    with sk.use_backend("cpp"):
        for call in (
            lambda: ops.k_winners(x, None, 5, 1, 2, False, False),
            lambda: ops.k_winners(x, torch.ones(3), 1, 1, 2, False, False),
            lambda: ops.k_winners(x, torch.ones(0), 1, 1, 2, False, False),
            lambda: ops.keep_winners(x, torch.zeros(2, dtype=torch.int32), 1, 2),
            lambda: ops.select_winners(x, None, 5, False),
            lambda: ops.topk_mask([x], 13, False),
        ):
            with pytest.raises(ValueError, match=r"must|expected"):
                call()
