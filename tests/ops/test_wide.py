import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.autograd import gradcheck, gradgradcheck
from torch.testing import assert_close

import sparsecl_kernels as sk
from sparsecl_kernels.functional import select_winners, wide_linear
from sparsecl_kernels.ops import wide as ops
from sparsecl_kernels.ops.wide.wiring import Wiring, synapses
from sparsecl_kernels.ops.winners import encoder
from sparsecl_kernels.ops.winners.rows import distinct_rows

from ..support import assert_rounded, dtypes, exact, layouts, relaid, seeds

SEED = 0x1234_5678_9ABC_DEF0


def whole(in_features, out_features, fan_out):
    return Wiring(in_features, out_features, fan_out, 0, fan_out)


def plain_synapse(seed, unit, stripe, out_features, fan_out):
    """The hash as its documentation gives it, in Python's integers."""

    def mix(word):
        word = (word ^ word >> 16) * 0x85EBCA6B % 2**32
        word = (word ^ word >> 13) * 0xC2B2AE35 % 2**32
        return word ^ word >> 16

    key0 = mix(seed % 2**32 ^ 0x9E3779B9)
    key1 = mix(seed >> 32 ^ key0)
    first = mix(unit ^ key0)
    word = (first ^ mix(stripe ^ key1)) * 0x85EBCA6B % 2**32
    word = (word ^ word >> 16 ^ mix(first ^ key1)) * 0xC2B2AE35 % 2**32
    start, stop = stripe * out_features // fan_out, (stripe + 1) * out_features // fan_out
    return start + word % 2**31 * (stop - start) // 2**31, word >= 2**31


@given(st.integers(0, 2**63 - 1), st.integers(0, 2**31 - 2), st.integers(20, 2**31 - 1), st.integers(1, 20))
def test_the_hash_is_the_documented_one(seed, unit, out_features, fan_out):
    found = synapses(torch.tensor(unit), torch.tensor(seed), whole(unit + 1, out_features, fan_out))
    want = [plain_synapse(seed, unit, stripe, out_features, fan_out) for stripe in range(fan_out)]
    assert list(zip(*(each.tolist() for each in found), strict=True)) == want


@pytest.mark.parametrize(
    ("seed", "unit", "signed_targets"),
    [
        (0, 0, [21828, -46349, -55947, -94848]),
        (1, 1000000, [16318, 35058, -53133, -84331]),
        (2**63 - 1, 2**31 - 2, [-13065, -45197, -63061, 94425]),
    ],
)
def test_golden_synapses(device, seed, unit, signed_targets):
    """Saved layers depend on these numbers."""
    winners = sk.Winners(torch.full((1,), 2.0, device=device), torch.tensor([unit], device=device), 2**31 - 1)
    out = wide_linear(winners, 100_003, fan_out=4, seed=seed)
    targets = out.nonzero()[:, 0]
    assert (targets * out[targets]).tolist() == signed_targets


def assert_chi_squared(counts):
    """The counts spread as those of independent uniform draws do: no more, and no less."""
    freedom = counts.numel() - 1
    statistic = (counts - counts.double().mean()).square().sum() / counts.double().mean()
    assert abs(statistic - freedom) < 4.5 * (2 * freedom) ** 0.5


@pytest.mark.parametrize(
    ("seed", "step", "stripe"), [(0, 1, 64), (1, 4096, 64), (SEED, 1, 37), (2**32, 3, 100)]
)
def test_targets_and_signs_are_uniform(seed, step, stripe):
    targets, negative = synapses(
        torch.arange(8192) * step, torch.tensor(seed), whole(2**31 - 1, 64 * stripe, 64)
    )
    offsets = targets % stripe
    assert_chi_squared((2 * targets + negative).flatten().bincount())
    assert_chi_squared((offsets[:, ::2] * stripe + offsets[:, 1::2]).flatten().bincount())
    assert_chi_squared((offsets[::2] * stripe + offsets[1::2]).flatten().bincount())


@pytest.mark.parametrize(("step", "stripe"), [(1, 16), (65536, 16), (1, 25)])
def test_two_units_overlap_as_independent_draws_do(step, stripe):
    fan_out, units = 256, 1024
    wiring = whole(2**31 - 1, fan_out * stripe, fan_out)
    targets, negative = synapses(torch.arange(units) * step, torch.tensor(5), wiring)
    reached = torch.zeros(units, wiring.width).scatter_(1, targets, 1)
    pairs = torch.ones(units, units).triu(1).bool()
    for agreements, chance in (
        (reached @ reached.T, 1 / stripe),
        (negative.float() @ negative.float().T + (~negative).float() @ (~negative).float().T, 0.5),
    ):
        found = agreements[pairs].long().bincount(minlength=fan_out + 1)
        binomial = torch.distributions.Binomial(fan_out, torch.tensor(chance).double())
        want = binomial.log_prob(torch.arange(fan_out + 1)).exp() * pairs.sum()
        assert (found - want).abs().sum() < 0.015 * pairs.sum()
        assert not found[want < 1e-3].any()


def test_neighbouring_seeds_are_unrelated():
    wiring, units = whole(512, 16 * 256, 256), torch.arange(512)
    first, *others = (synapses(units, torch.tensor(seed), wiring)[0] for seed in (0, 1, 2**32))
    for other in others:
        assert_chi_squared((first % 16 * 16 + other % 16).flatten().bincount())


def dense_weight(wiring, weight, mask):
    """float64 `(in, width)`."""
    targets, negative = synapses(torch.arange(wiring.in_features), torch.tensor(SEED), wiring)
    weight = (1 - 2 * negative.double()) * wiring.fan_out**-0.5 if weight is None else weight
    kept = weight if mask is None else weight.where(mask, 0)
    return kept.new_zeros(wiring.in_features, wiring.width).scatter(1, targets, kept)


def check_layer(
    leading, active, wiring, k, trainable, density, dtype=torch.float32, device="cpu", layout="contiguous"
):
    shape = wiring.in_features, wiring.stripes
    indices = torch.randint(wiring.in_features, (*leading, active))
    mask = None if density is None else torch.rand(shape) < density
    inputs = [torch.randn(indices.shape) * (torch.rand(indices.shape) < 0.9)]
    if trainable:
        inputs.append(torch.randn(shape) if mask is None else torch.randn(shape).where(mask, torch.nan))
    inputs = [relaid(each.to(device, dtype), layout).requires_grad_() for each in inputs]
    twins = [exact(each) for each in inputs]
    winners = sk.Winners(inputs[0], relaid(indices.to(device), layout), wiring.in_features)
    words = None if mask is None else sk.BitMask.from_bool(mask).words.to(device)
    layer = inputs[1] if trainable else None, words, torch.tensor(SEED, device=device), wiring

    out = ops.propagate(winners, *layer, None, False)
    dense = twins[0].new_zeros(*leading, wiring.in_features).scatter_add(-1, indices, twins[0])
    want = dense @ dense_weight(wiring, twins[1] if trainable else None, mask)
    assert out.dtype is dtype
    assert_rounded(out, want, 1 + active**0.5)
    if k is not None:
        chosen, expected = ops.propagate(winners, *layer, k, False), select_winners(out, k)
        assert_close((chosen.values, chosen.indices), (expected.values, expected.indices), rtol=0, atol=0)
        out, want = chosen.values, want.gather(-1, chosen.indices.cpu())
        sampled = ops.wide_product(
            inputs[0], winners.indices, chosen.indices, *layer[:3], list(wiring), False
        )
        assert_rounded(sampled, want, 1 + active**0.5)
    grad = relaid(torch.randn_like(out), layout)
    for got, wanted in zip(
        torch.autograd.grad(out, inputs, grad), torch.autograd.grad(want, twins, exact(grad)), strict=True
    ):
        assert_rounded(got, wanted, 1 + max(wiring.stripes, indices.numel() / wiring.in_features) ** 0.5)


@st.composite
def wirings(draw):
    fan_out = draw(st.integers(1, 70))
    first = draw(st.sampled_from([0, 0, fan_out // 3]))
    stripes = draw(st.sampled_from([fan_out - first, (fan_out - first + 1) // 2]))
    return Wiring(draw(st.integers(1, 30)), draw(st.integers(fan_out, 400)), fan_out, first, stripes)


@pytest.mark.parametrize("trainable", [False, True])
@given(
    st.sampled_from([(), (0,), (1,), (4,), (2, 3)]),
    st.integers(0, 20),
    wirings(),
    st.none() | st.floats(0, 1),
    st.sampled_from([None, 0.1, 0.7, 1]),
    dtypes,
    layouts,
    seeds,
)
def test_equals_the_dense_formula(
    device, trainable, leading, active, wiring, share, density, dtype, layout, seed
):
    torch.manual_seed(seed)
    k = None if share is None else round(share * wiring.width)
    check_layer(leading, active, wiring, k, trainable, density, dtype, device, layout)


@pytest.mark.parametrize(
    ("batch", "active", "out_features", "fan_out", "k"),
    [
        (1, 300, 70_001, 333, None),
        (5, 90, 40_000, 1000, None),
        (2, 400, 50_001, 257, 700),
        (7, 300, 3001, 20, 900),
        (400, 30, 50, 50, 9),
        (6, 6, 90_000, 40, 30),
        (3, 300, 90_000, 200, 99),
        (5, 2, 90_000, 20, 30),
        (90, 300, 700, 3, None),
        (50, 37, 701, 7, None),
        (90, 300, 7000, 1, 5),
        (40, 300, 9000, 900, 4),
    ],
)
@pytest.mark.parametrize("trainable", [False, True])
def test_on_threads(threaded, batch, active, out_features, fan_out, k, trainable):
    check_layer((batch,), active, whole(23, out_features, fan_out), k, trainable, 0.8)


@pytest.mark.parametrize(
    ("active", "fan_out", "k"), [(200, 300, 50), (20, 70, 300), (9, 70, 1)], ids=["dense", "sparse", "one"]
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_fused_selection_with_ties_nan_and_too_few_positives(threaded, active, fan_out, k, dtype):
    values = torch.randn(6, active).to(dtype)
    values[1], values[2], values[3, 1:], values[4, 0] = 1, 0, 0, torch.nan
    winners = sk.Winners(values.view(2, 3, -1), torch.randint(999, (2, 3, active)), 999)
    got, whole_rows = (wide_linear(winners, 100_003, fan_out=fan_out, seed=2, k=each) for each in (k, None))
    want = select_winners(whole_rows, k)
    assert_close((got.values, got.indices), (want.values, want.indices), rtol=0, atol=0, equal_nan=True)


def test_selection_in_chunks_of_the_batch(device, monkeypatch):
    for name in "_CPU_CHUNK_BYTES", "_GPU_CHUNK_BYTES":
        monkeypatch.setattr(encoder, name, 2000)
    check_layer((7,), 9, whole(20, 200, 5), 150, True, 0.8, device=device)


@pytest.mark.parametrize("k", [128, 4097])
def test_scratch_does_not_grow_with_the_batch(monkeypatch, k):
    monkeypatch.setattr(encoder, "_CPU_CHUNK_BYTES", 1 << 20)
    values = torch.randn(24, 128, requires_grad=True)
    winners = sk.Winners(values, torch.randint(500, values.shape), 500)
    with torch.profiler.profile(profile_memory=True) as profiler:
        wide_linear(winners, 1 << 16, fan_out=256, seed=1, k=k).values.sum().backward()
    assert values.nbytes <= max(event.self_cpu_memory_usage for event in profiler.events()) <= 1 << 20


@pytest.mark.parametrize("k", [None, 3])
@pytest.mark.parametrize("sparse_grad", [False, True])
def test_first_and_second_derivatives(k, sparse_grad):
    indices, mask = torch.randint(6, (3, 4)), sk.BitMask.from_bool(torch.rand(6, 5) < 0.8)

    def run(values, weight):
        out = wide_linear(
            sk.Winners(values, indices, 6),
            13,
            fan_out=5,
            seed=3,
            weight=weight,
            mask=mask,
            k=k,
            sparse_grad=sparse_grad,
        )
        return out if k is None else out.values

    def weight_gradient(values, weight):
        return torch.autograd.grad(run(values, weight).square().sum(), weight, create_graph=True)[
            0
        ].to_dense()

    inputs = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in ((3, 4), (6, 5))]
    assert gradcheck(lambda values: weight_gradient(values, inputs[1]), inputs[:1])
    if not sparse_grad:
        assert gradcheck(run, inputs)
        assert gradgradcheck(run, inputs)


@pytest.mark.parametrize(("count", "units"), [(0, 5), (1, 64), (300, 129), (50_000, 70_001), (3, 2**31 - 1)])
def test_distinct_rows_are_those_of_unique(threaded, count, units):
    indices = torch.randint(units, (2, count)).T
    assert_close(distinct_rows(indices, units), indices.unique(return_inverse=True))


@pytest.mark.parametrize("k", [None, 20])
@pytest.mark.parametrize("for_values", [False, True])
def test_sparse_gradient_is_the_dense_one(device, k, for_values):
    weight = torch.randn(50, 19, device=device, requires_grad=True)
    winners = sk.Winners(torch.randn(4, 3, device=device), torch.randint(9, (4, 3), device=device) * 5, 50)
    winners.values.requires_grad_(for_values)
    mask, grads = sk.BitMask.from_bool(torch.rand_like(weight) < 0.8), []
    for sparse_grad in False, True:
        out = wide_linear(
            winners, 99, fan_out=19, seed=1, weight=weight, mask=mask, k=k, sparse_grad=sparse_grad
        )
        leaves = [weight] + [winners.values] * for_values
        grads += torch.autograd.grad((out if k is None else out.values).square().sum(), leaves)
    dense, sparse = grads[: len(leaves)], grads[len(leaves) :]
    assert sparse[0].coalesce().indices()[0].equal(winners.indices.unique())
    assert_close([each.to_dense() for each in sparse], dense)


@pytest.mark.parametrize("stray", [-1, 6, 2**32 + 1])
@pytest.mark.parametrize("k", [None, 2])
def test_an_index_out_of_range_is_never_followed(device, stray, k, request):
    winners = sk.Winners(
        torch.ones(2, 2, device=device), torch.tensor([[0, 1], [2, stray]], device=device), 6
    )
    layer = sk.nn.WideLinear(6, 9000, fan_out=3, k=k, trainable=True, device=device)
    if request.node.callspec.params["device"] == "triton":
        out = layer(winners) if k is None else layer(winners).values
        assert out.isnan().any(1).tolist() == [False, True]
    else:
        with pytest.raises(IndexError, match=f"below the width, 6; got {stray}"):
            layer(winners)


def test_ops_agree_with_their_fakes_and_formulas():
    values, weight, a = (torch.randn(shape, requires_grad=True) for shape in ((3, 2), (7, 4), (3, 9)))
    indices, wiring = torch.randint(7, (3, 2)), (None, torch.tensor(1), list(whole(7, 9, 4)))
    at = torch.tensor([1, 5]).repeat(3, 1)
    for op, arguments in (
        (ops.wide_product, (values, indices, None, weight, *wiring, False)),
        (ops.wide_select, (values, indices, 2, weight, *wiring, False)),
        (ops.wide_dots, (values, indices, at, weight, *wiring)),
        (
            ops.wide_gradients,
            (values.detach(), indices, None, a.detach(), weight.detach(), *wiring, None, indices),
        ),
        (ops.wide_outer, (values, indices, None, a, *wiring, None)),
    ):
        torch.library.opcheck(op.overload, arguments)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"winners": torch.ones(2, 6)}, TypeError, "winners must be Winners"),
        ({"fan_out": 10}, ValueError, "fan_out must be between 1 and 9"),
        ({"out_features": 2**31}, ValueError, "out_features must be between 1 and 2147483647"),
        ({"k": 10}, ValueError, "k must be between 0 and 9"),
        ({"seed": -1}, ValueError, "seed must be between"),
        ({"seed": torch.tensor(1.0)}, TypeError, "seed must be an int or an int64 scalar"),
        ({"weight": torch.ones(3, 6)}, ValueError, r"weight must have shape \(6, 3\)"),
        ({"weight": torch.ones(6, 3).half()}, TypeError, "weight must have .* dtype"),
        ({"mask": torch.ones(6, 3) > 0}, TypeError, "mask must be a BitMask"),
        ({"mask": sk.BitMask.from_bool(torch.ones(6, 2) > 0)}, ValueError, r"mask must have shape \(6, 3\)"),
    ],
)
def test_bad_input(change, error, message):
    winners = sk.Winners(torch.ones(2, 1), torch.zeros(2, 1, dtype=torch.int64), 6)
    with pytest.raises(error, match=message):
        wide_linear(**{"winners": winners, "out_features": 9, "fan_out": 3, "seed": 0} | change)
