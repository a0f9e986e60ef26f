import copy
import math

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import sparsecl_kernels as sk
from sparsecl_kernels.baselines import bayesian as plain
from sparsecl_kernels.nn import BayesianConv2d, BayesianLinear


def seeded(run, *args, **kwargs):
    torch.manual_seed(1)
    return run(*args, **kwargs)


@pytest.mark.parametrize("settings", [{"stride": 2, "groups": 2}, {"padding": 2, "padding_mode": "reflect"}])
def test_a_convolution_is_torchs_on_a_draw_of_its_weights(settings):
    dense, x = nn.Conv2d(4, 6, 3, **settings), torch.randn(2, 4, 7, 6)
    layer = BayesianConv2d.from_dense(dense, rho_init=-1)
    out, divergence = seeded(sk.with_divergence, layer, x)
    torch.manual_seed(1)
    (weight, first), (bias, second) = (sk.functional.gaussian_sample(*each) for each in layer.posteriors())
    assert_close(out, torch.func.functional_call(dense, {"weight": weight, "bias": bias}, x))
    assert_close(divergence, first + second)
    assert not torch.allclose(out, dense(x), atol=0.1)
    assert_close((layer.eval()(x), layer.to_dense()(x)), (dense(x), dense(x)))


def test_evaluation_uses_the_means_and_has_no_divergence():
    layer, x = BayesianLinear(5, 3).eval(), torch.randn(2, 4, 5)
    out, divergence = sk.with_divergence(layer, x)
    assert_close(out, x @ layer.weight_mu.T + layer.bias_mu)
    assert_close(layer.to_dense()(x), out)
    assert divergence == 0


def test_one_sample_serves_a_call_and_has_the_posterior_spread(device):
    layer = BayesianLinear(3, 3000, rho_init=math.log(math.expm1(0.5)), device=device)
    x = torch.ones(2, 3, device=device)
    noise = layer(x) - layer.eval()(x)
    assert_close(noise[0], noise[1])
    assert noise.std().item() == pytest.approx(0.5 * math.sqrt(3 + 1), rel=0.05)


def test_the_divergence_is_that_of_the_weights_that_were_used():
    layer = BayesianLinear(4, 3, prior=(0.5, 1.0, 0.1), rho_init=-2)
    out, divergence = sk.with_divergence(layer, torch.cat([torch.eye(4), torch.zeros(1, 4)]))
    want = 0
    for drawn, (mu, rho) in zip([(out[:4] - out[4]).T, out[4]], layer.posteriors(), strict=True):
        prior = sum(torch.distributions.Normal(0, each).log_prob(drawn).exp() / 2 for each in (1, 0.1))
        want += (torch.distributions.Normal(mu, rho.exp().log1p()).log_prob(drawn) - prior.log()).sum()
    assert_close(divergence, want)


def test_the_plain_baseline_has_the_same_mean_divergence():
    ours, theirs = (
        BayesianLinear(300, 300, rho_init=-4),
        plain.BayesianLinear(300, 300, (0.25, 1, math.exp(-6)), -4),
    )
    theirs.load_state_dict(ours.state_dict())
    x = torch.zeros(300)
    assert_close(sk.with_divergence(ours, x)[1], plain.with_divergence(theirs, x)[1], rtol=0.01, atol=0)


def test_asking_for_the_divergence_changes_no_output_and_leaves_nothing_behind():
    model, x = nn.Sequential(BayesianLinear(5, 4), BayesianLinear(4, 2, bias=False)), torch.randn(3, 5)
    assert torch.equal(seeded(sk.with_divergence, model, x)[0], seeded(model, x))
    with pytest.raises(ValueError, match=r"x must have shape \(\.\.\., 4\)"):
        sk.with_divergence(nn.Sequential(model, model[1]), x)
    copy.deepcopy(model)  # which refuses a tensor with a graph


def test_a_layer_called_twice_counts_once():
    layer, x = BayesianLinear(4, 4), torch.randn(4)
    first, second = seeded(sk.with_divergence, layer, x)[1], sk.with_divergence(layer, x)[1]
    assert_close(seeded(sk.with_divergence, nn.Sequential(layer, layer), x)[1], (first + second) / 2)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_inside_the_model_keeps_the_divergence_s_gradient(reentrant):
    class Checkpointed(nn.Sequential):
        def forward(self, x):
            return checkpoint(self[0], x, use_reentrant=reentrant)

    layer, x, grads = BayesianLinear(5, 3), torch.randn(2, 5, requires_grad=True), []
    for model in layer, Checkpointed(layer):
        layer.zero_grad()
        out, divergence = seeded(sk.with_divergence, model, x)
        (out.square().sum() + divergence).backward()
        grads.append([each.grad for each in layer.parameters()])
    assert_close(*grads)


def test_a_compiled_model_gives_its_divergence():
    layer, x = BayesianLinear(5, 3), torch.randn(2, 5)
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    assert_close(seeded(sk.with_divergence, compiled, x), seeded(sk.with_divergence, layer, x))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: BayesianLinear(-1, 3), ValueError, "in_features must be at least 0"),
        (lambda: BayesianLinear(2, 3, rho_init=math.nan), ValueError, "rho_init must be finite"),
        (lambda: BayesianLinear(2, 3, prior=(1, 2)), ValueError, "prior must be"),
        (lambda: BayesianLinear(2, 3)(torch.zeros(2).double()), TypeError, "must have x's dtype"),
        (
            lambda: sk.with_divergence(torch.relu, torch.zeros(2)),
            TypeError,
            "model must be a torch.nn.Module",
        ),
    ],
)
def test_bad_input_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call()
