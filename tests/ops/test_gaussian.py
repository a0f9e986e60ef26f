import math
from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.autograd import forward_ad, gradcheck, gradgradcheck
from torch.distributions import Normal

from sparsecl_kernels.functional import gaussian_sample
from sparsecl_kernels.runtime.philox import normal

from ..support import assert_rounded, dtypes, exact, layouts, relaid, saved_bytes, seeds

PRIOR = (0.25, 1.0, math.exp(-6))
shapes = st.sampled_from([(), (0,), (1,), (3, 0, 2), (17,), (5, 51), (256,), (2, 3, 129), (2100,)])
priors = st.sampled_from([(0.5, 0.1, 2.0), (0.25, 1.0, 0.05), (1.0, 0.3, 5.0), (0.0, 5.0, 0.3)])


def formula(mu, rho, seed, prior):
    """From torch's own densities."""
    sigma = rho.exp().log1p()
    weight = mu + sigma * normal(torch.tensor(seed), mu.numel(), torch.float64).view(mu.shape)
    parts = [
        math.log(share) + Normal(mu.new_zeros(()), deviation, False).log_prob(weight)
        for share, deviation in zip((prior[0], 1 - prior[0]), prior[1:], strict=True)
        if share
    ]
    return weight, Normal(mu, sigma, False).log_prob(weight) - torch.stack(parts).logsumexp(0)


def check_sample(shape, dtype, layout, seed, prior, used, device, spread=(0.3, 2.0)):
    torch.manual_seed(seed)
    values = torch.randn(shape) * spread[0], torch.randn(shape) * spread[1] - 3, torch.randn(shape)
    *inputs, grad = (relaid(each.to(device, dtype), layout).requires_grad_() for each in values)
    wide = [exact(each) for each in inputs]
    weight, divergence = gaussian_sample(*inputs, prior=prior, seed=seed << 20)
    want, terms = formula(*wide, seed << 20, prior)
    assert (weight.dtype, divergence.dtype) == (dtype, torch.float32)
    assert_rounded(weight, want)
    assert_rounded(divergence, terms.sum(), scale=1 + terms.abs().sum().item())

    got = torch.autograd.grad([weight, divergence][used], inputs, [grad, divergence.new_tensor(0.5)][used])
    expected = torch.autograd.grad([want, terms.sum() / 2][used], wide, [exact(grad), None][used])
    for each, right in zip(got, expected, strict=True):
        assert_rounded(each, right, scale=4 * max([1, *right.abs().flatten().tolist()]))


@settings(max_examples=15)
@given(shapes, dtypes, layouts, seeds, priors, st.sampled_from([slice(2), slice(1), slice(1, 2)]))
def test_sample_divergence_and_gradients_follow_the_formula(device, shape, dtype, layout, seed, prior, used):
    check_sample(shape, dtype, layout, seed, prior, used, device)


def test_the_default_prior_with_weights_inside_its_spike(device):
    check_sample((700,), torch.float32, "contiguous", 1, PRIOR, slice(2), device, spread=(0.005, 0.1))


def test_threads_share_one_stream_of_noise(threaded):
    check_sample((101, 133), torch.float32, "contiguous", 5, (0.5, 0.1, 2.0), slice(2), "cpu")


def test_the_noise_is_standard_normal_and_uncorrelated(device):
    count = 256 * 100
    zero = torch.zeros(count, device=device)
    noise = gaussian_sample(zero, zero + math.log(math.e - 1))[0].cpu()
    distance = Normal(0, 1).cdf(noise.sort().values) - torch.arange(count) / count
    assert distance.abs().max() < 2 / math.sqrt(count)
    words = noise.view(-1, 4, 64).transpose(0, 1).flatten(1)  # those of one counter must be independent
    correlations = torch.cat([words, words.square()]).corrcoef() - torch.eye(8)
    assert correlations.abs().max() < 0.12


def test_the_mean_divergence_from_one_gaussian_has_its_closed_form():
    count, mu, sigma, deviation = 100_000, 0.3, 0.2, 0.5
    inputs = torch.full((count,), mu), torch.full((count,), math.log(math.expm1(sigma)))
    closed = math.log(deviation / sigma) + (sigma**2 + mu**2) / (2 * deviation**2) - 0.5
    assert gaussian_sample(*inputs, prior=(1, deviation, 1))[1] / count == pytest.approx(closed, abs=0.01)


def test_extreme_rho_stays_finite_and_nan_shows(device):
    rho = torch.tensor([-1000.0, -100, -85, -30, 0, 30, 100], device=device, requires_grad=True)
    mu = torch.full_like(rho, 0.5).requires_grad_()
    weight, divergence = gaussian_sample(mu, rho, prior=(1, 1, 1), seed=3)
    noise = normal(torch.tensor(3), 7, torch.float64)
    sigma = exact(rho).exp().log1p()
    log_sigma = torch.cat([exact(rho)[:4], sigma[4:].log()])
    assert_rounded(weight, 0.5 + sigma * noise)
    assert_rounded(divergence, (((0.5 + sigma * noise) ** 2 - noise**2) / 2 - log_sigma).sum())
    assert_rounded(torch.autograd.grad(divergence, rho)[0][:4], -torch.ones(4))
    for spoiled in (mu * math.nan, rho), (mu, rho * math.nan):
        assert all(each.isnan().all() for each in gaussian_sample(*spoiled))


def test_noise_follows_the_global_seed(device):
    zero = torch.zeros(100, device=device)
    torch.manual_seed(1)
    first, second = gaussian_sample(zero, zero)[0], gaussian_sample(zero, zero)[0]
    torch.manual_seed(1)
    assert torch.equal(gaussian_sample(zero, zero)[0], first)
    assert not torch.equal(first, second)


def test_backward_keeps_only_the_inputs_and_the_seed():
    mu, rho = torch.randn(1000, requires_grad=True), torch.randn(1000, requires_grad=True)
    assert saved_bytes(lambda: gaussian_sample(mu, rho)) == mu.nbytes + rho.nbytes + 8


def test_first_and_second_derivatives():
    inputs = [torch.randn(6, dtype=torch.float64, requires_grad=True) for _ in range(2)]
    for check in gradcheck, gradgradcheck:
        assert check(partial(gaussian_sample, prior=(0.3, 2.0, 0.4), seed=2), inputs)


def test_second_derivatives_on_the_kernels(device):
    def curvature(sampler, *inputs):
        weight, divergence = sampler(*inputs)
        grads = torch.autograd.grad(weight.square().sum() + divergence.sum(), inputs, create_graph=True)
        return torch.autograd.grad(sum(each.square().sum() for each in grads), inputs)

    options = {"prior": (0.3, 2.0, 0.4), "seed": 2}
    inputs = [torch.randn(40, device=device, requires_grad=True) for _ in range(2)]
    got = curvature(partial(gaussian_sample, **options), *inputs)
    for each, want in zip(got, curvature(partial(formula, **options), *map(exact, inputs)), strict=True):
        assert_rounded(each, want)


def test_the_op_is_well_declared(device):
    mu, rho = (torch.randn(3, 5, device=device).t().requires_grad_() for _ in range(2))
    arguments = mu, rho, torch.tensor(4, device=device), [-1.0, 1.0, 1.0, 9.0]
    torch.library.opcheck(torch.ops.sparsecl.gaussian_sample, arguments)


def test_forward_mode_raises():
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward-mode"):
        gaussian_sample(forward_ad.make_dual(torch.zeros(3), torch.ones(3)), torch.zeros(3))


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"mu": [0.0]}, TypeError, "mu must be a tensor; got list"),
        ({"rho": torch.zeros(3).half()}, TypeError, "rho must have mu's dtype"),
        ({"rho": torch.zeros(1)}, ValueError, r"rho must have mu's shape, \(3,\); got \(1,\)"),
        ({"rho": torch.zeros(3, device="meta")}, ValueError, "rho must be on cpu"),
        ({"prior": (1.5, 1, 1)}, ValueError, "prior must be"),
        ({"prior": (0.5, 1, 0)}, ValueError, "prior must be"),
        ({"prior": 1.0}, ValueError, "prior must be"),
        ({"seed": -1}, ValueError, "seed must be between"),
    ],
)
def test_bad_input_is_named(arguments, error, message):
    with pytest.raises(error, match=message):
        gaussian_sample(**{"mu": torch.zeros(3), "rho": torch.zeros(3), **arguments})
