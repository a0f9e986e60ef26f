import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.autograd import forward_ad, gradcheck, gradgradcheck
from torch.utils.checkpoint import checkpoint

import sparsecl_kernels as sk
from sparsecl_kernels.functional import expected_l0, hard_concrete
from sparsecl_kernels.runtime.philox import uniform

from ..support import assert_rounded, dtypes, exact, layouts, relaid, saved_bytes, seeds

shapes = st.sampled_from([(), (0,), (1,), (3, 0, 2), (17,), (5, 51), (256,), (2, 3, 129), (2100,)])


def formula(log_alpha, seed, temperature=2 / 3, low=-0.1, high=1.1):
    """The stretched sigmoid before it is clipped."""
    if seed is not None:
        u = uniform(torch.tensor(seed), log_alpha.numel()).double().view(log_alpha.shape)
        log_alpha = (u.log() - (1 - u).log() + log_alpha) / temperature
    return torch.sigmoid(log_alpha) * (high - low) + low


def check_gates(shape, dtype, layout, seed, training, weighted, device, temperature=2 / 3):
    torch.manual_seed(seed)
    log_alpha, weight, grad = (
        relaid((torch.randn(shape) * 2).to(device, dtype), layout).requires_grad_() for _ in range(3)
    )
    inputs = [log_alpha, weight][: 1 + weighted]
    out = hard_concrete(*inputs, training=training, seed=seed << 20, temperature=temperature)
    wide = [exact(each) for each in inputs]
    stretched = formula(wide[0], seed << 20 if training else None, temperature)
    want = stretched.clamp(0, 1) * (wide[1] if weighted else 1)
    assert out.dtype == dtype
    assert_rounded(out, want, scale=4)

    # Rounding decides whether a gate right at a corner is clipped.
    clear = (stretched.abs() > 1e-5) & ((stretched - 1).abs() > 1e-5)
    grads = torch.autograd.grad(out, inputs, grad), torch.autograd.grad(want, wide, exact(grad))
    for got, expected in zip(*grads, strict=True):
        assert_rounded(got.cpu() * clear, expected * clear, scale=16)


@given(shapes, dtypes, layouts, seeds, st.booleans(), st.booleans(), st.sampled_from([2 / 3, 0.2, 3.0]))
def test_gates_and_gradients_follow_the_formula(
    device, shape, dtype, layout, seed, training, weighted, temperature
):
    check_gates(shape, dtype, layout, seed, training, weighted, device, temperature)


def test_threads_share_one_stream_of_noise(threaded):
    check_gates((301, 333), torch.float32, "contiguous", 5, True, True, "cpu")
    log_alpha = torch.randn(200_003)
    assert_rounded(expected_l0(log_alpha), torch.sigmoid(log_alpha.double() + 2 / 3 * math.log(11)).sum())


@pytest.mark.parametrize("log_alpha", [-2.0, 0.0, 1.5])
def test_samples_have_the_closed_form_distribution(device, log_alpha):
    count = 40_000
    gates = hard_concrete(torch.full((count,), log_alpha, device=device))
    for point in 0, 0.1, 0.5, 0.9, 1 - 1e-6:
        s = (point + 0.1) / 1.2
        below = 1 / (1 + math.exp(log_alpha - 2 / 3 * math.log(s / (1 - s))))
        assert (gates <= point).float().mean().item() == pytest.approx(below, abs=2.5 / math.sqrt(count))


@given(shapes, dtypes, layouts, seeds)
def test_expected_l0_sums_the_chance_of_being_open(device, shape, dtype, layout, seed):
    torch.manual_seed(seed)
    log_alpha = relaid((torch.randn(shape) * 3).to(device, dtype), layout).requires_grad_()
    wide = exact(log_alpha)
    got = expected_l0(log_alpha, temperature=0.5, limits=(-0.2, 1.3))
    want = torch.sigmoid(wide - 0.5 * math.log(0.2 / 1.3)).sum()
    assert_rounded(got, want)
    assert_rounded(*torch.autograd.grad(3 * got, log_alpha), *torch.autograd.grad(3 * want, wide))


def test_expected_l0_can_count_past_the_range_of_float16():
    assert expected_l0(torch.full((100_000,), 30.0, dtype=torch.float16), dtype=torch.float32) == 100_000


def test_extremes_saturate_and_nan_shows(device):
    log_alpha = torch.tensor([-math.inf, -1e30, -200, 200, 1e30, math.inf, math.nan], device=device)
    gates = hard_concrete(log_alpha.requires_grad_())
    gates.sum().backward()
    assert_rounded(gates, torch.tensor([0, 0, 0, 1, 1, 1, math.nan]))
    assert_rounded(log_alpha.grad, torch.tensor([0, 0, 0, 0, 0, 0, math.nan]))
    assert expected_l0(log_alpha[:-1]).item() == pytest.approx(3)
    assert expected_l0(log_alpha).isnan()


def test_a_broadcast_weight_shares_each_gate(device):
    log_alpha, weight = torch.randn(7, device=device), torch.randn(3, 7, device=device)
    assert torch.equal(hard_concrete(log_alpha, weight, seed=3), hard_concrete(log_alpha, seed=3) * weight)


def test_noise_follows_the_global_seed(device):
    log_alpha = torch.zeros(100, device=device)
    torch.manual_seed(1)
    first, second = hard_concrete(log_alpha), hard_concrete(log_alpha)
    torch.manual_seed(1)
    assert torch.equal(hard_concrete(log_alpha), first)
    assert not torch.equal(first, second)


def test_backward_keeps_only_the_inputs_and_the_seed():
    log_alpha, weight = torch.randn(1000, requires_grad=True), torch.randn(1000, requires_grad=True)
    assert saved_bytes(lambda: hard_concrete(log_alpha, weight)) == log_alpha.nbytes + weight.nbytes + 8


@pytest.mark.parametrize("training", [True, False])
def test_first_and_second_derivatives(training):
    inputs = [torch.randn(12, dtype=torch.float64, requires_grad=True) for _ in range(2)]
    for check in gradcheck, gradgradcheck:
        assert check(lambda a, w: hard_concrete(a, w, training=training, seed=2), inputs)
        assert check(expected_l0, inputs[:1])


def test_ops_are_well_declared(device):
    log_alpha, weight = (torch.randn(3, 5, device=device).t().requires_grad_() for _ in range(2))
    seed = torch.tensor(4, device=device)
    torch.library.opcheck(torch.ops.sparsecl.hard_concrete, (log_alpha, weight, seed, 0.5, -0.1, 1.1))
    torch.library.opcheck(torch.ops.sparsecl.expected_l0, (log_alpha, 1.6))


def test_checkpointing_and_func_grad_see_the_same_noise():
    log_alpha = torch.randn(50, requires_grad=True)

    def loss(a):
        return hard_concrete(a).square().sum() + expected_l0(a)

    def seeded(run):
        torch.manual_seed(1)
        return run()

    (want,) = seeded(lambda: torch.autograd.grad(loss(log_alpha), log_alpha))
    (got,) = seeded(lambda: torch.autograd.grad(checkpoint(loss, log_alpha, use_reentrant=False), log_alpha))
    assert torch.equal(got, want)
    assert_rounded(seeded(lambda: torch.func.grad(loss)(log_alpha)), want)


def test_compiled_calls_draw_separately():
    twice = torch.compile(lambda a: (hard_concrete(a), hard_concrete(a)), fullgraph=True, backend="aot_eager")
    assert not torch.equal(*twice(torch.zeros(50, requires_grad=True)))


def test_forward_mode_raises():
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward-mode"):
        hard_concrete(forward_ad.make_dual(torch.zeros(3), torch.ones(3)))
    with pytest.raises(NotImplementedError, match="forward-mode"):
        torch.func.jvp(expected_l0, (torch.zeros(3),), (torch.ones(3),))


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"log_alpha": [0.0]}, TypeError, "log_alpha must be a tensor; got list"),
        ({"log_alpha": torch.zeros(3, dtype=torch.int64)}, TypeError, "log_alpha .* got torch.int64"),
        ({"weight": torch.zeros(4)}, ValueError, r"weight must broadcast .* got \(4,\)"),
        ({"weight": torch.zeros(3, device="meta")}, ValueError, "weight must be on cpu"),
        ({"temperature": 0}, ValueError, "temperature must be positive"),
        ({"limits": (0.1, 1.1)}, ValueError, "limits must be"),
        ({"seed": -1}, ValueError, "seed must be between"),
    ],
)
def test_bad_input_is_named(arguments, error, message):
    with pytest.raises(error, match=message):
        sk.functional.hard_concrete(**{"log_alpha": torch.zeros(3), **arguments})
