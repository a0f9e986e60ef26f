import math

import pytest
import torch
from torch import nn

import sparsecl_kernels as sk
from sparsecl_kernels.functional import hard_concrete
from sparsecl_kernels.nn import L0Linear

from ..support import assert_rounded, exact

every_gating = pytest.mark.parametrize("gates", ["input", "output", "weight"])


def spread_layer(gates, in_features=9, out_features=7, **options):
    """A layer with closed, open and fractional gates."""
    layer = L0Linear(in_features, out_features, gates=gates, **options)
    with torch.no_grad():
        layer.log_alpha.copy_(torch.linspace(-4, 4, layer.log_alpha.numel()).view_as(layer.log_alpha))
        if layer.bias is not None:
            layer.bias.normal_()
    return layer


def formula(x, weight, bias, gate, gates):
    if gates == "output":
        return (x @ weight.T + bias) * gate
    return x @ (weight * gate).T + bias


@every_gating
def test_one_sample_serves_a_training_call_and_its_gradients(gates, device):
    layer = spread_layer(gates, device=device, temperature=0.5)
    x = torch.randn(2, 3, 9, device=device, requires_grad=True)
    inputs = [x, layer.weight, layer.bias, layer.log_alpha]
    torch.manual_seed(1)
    seed = int(torch.randint(2**63 - 1, (), device=device))
    torch.manual_seed(1)
    out = layer(x)

    wide = [exact(each) for each in inputs]
    want = formula(*wide[:3], hard_concrete(wide[3], temperature=0.5, seed=seed), gates)
    assert_rounded(out, want)
    grads = torch.autograd.grad(out.square().sum(), inputs), torch.autograd.grad(want.square().sum(), wide)
    for got, expected in zip(*grads, strict=True):
        assert_rounded(got, expected)
    assert not torch.equal(layer(x), out)


@every_gating
@pytest.mark.parametrize("size", [(9, 7), (6, 6)])
def test_evaluation_and_to_dense_use_the_test_time_gates(gates, size):
    layer = spread_layer(gates, *size)
    dense = layer.to_dense()
    x = torch.randn(5, size[0])
    gate = (exact(layer.log_alpha).sigmoid() * 1.2 - 0.1).clamp(0, 1)
    want = formula(exact(x), exact(layer.weight), exact(layer.bias), gate, gates)
    assert type(dense) is nn.Linear
    assert (dense.weight == 0).any()
    assert_rounded(dense(x), want)
    assert_rounded(layer.eval()(x), want)
    assert dense.bias.data_ptr() != layer.bias.data_ptr()


def test_a_layer_without_a_bias_folds_to_one_without():
    assert spread_layer("output", bias=False).to_dense().bias is None


@pytest.mark.parametrize(("gates", "weights_a_gate"), [("input", 7), ("output", 9), ("weight", 1)])
def test_expected_l0_counts_weights(gates, weights_a_gate):
    layer = spread_layer(gates, temperature=0.5)
    want = (exact(layer.log_alpha) + 0.5 * math.log(11)).sigmoid().sum() * weights_a_gate
    assert_rounded(layer.expected_l0(), want)


@every_gating
def test_a_count_past_the_range_of_float16_stays_finite(gates):
    layer = L0Linear(400, 400, gates=gates, dtype=torch.float16)
    assert layer.expected_l0().item() == pytest.approx(160_000 / (1 + 11 ** (-2 / 3)), rel=1e-3)


def test_the_penalty_counts_each_layer_once():
    shared, other = spread_layer("input", 7, 7), spread_layer("weight")
    model = nn.Sequential(other, shared, nn.Sequential(nn.Linear(7, 7), shared))
    torch.testing.assert_close(sk.l0_penalty(model), shared.expected_l0() + other.expected_l0())
    assert sk.l0_penalty(nn.Linear(2, 2)) == 0


def test_gates_start_at_the_drop_rate():
    layer = L0Linear(500, 3, droprate_init=0.2)
    assert layer.log_alpha.sigmoid().mean().item() == pytest.approx(0.8, abs=1e-3)


def test_training_closes_the_gates_of_useless_inputs():
    layer = L0Linear(10, 1)
    optimizer = torch.optim.Adam(layer.parameters(), lr=0.1)
    for _ in range(300):
        x = torch.randn(64, 10)
        loss = (layer(x)[:, 0] - x[:, 2] + x[:, 7]).square().mean() + 0.05 * sk.l0_penalty(layer)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    assert layer.to_dense().weight[0].nonzero().flatten().tolist() == [2, 7]


@pytest.mark.parametrize(
    "bad",
    [{"gates": "unit"}, {"droprate_init": 0}, {"droprate_init": 1}, {"temperature": 0}, {"in_features": 0}],
)
def test_bad_arguments_are_named(bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        L0Linear(**{"in_features": 4, "out_features": 3} | bad)


@every_gating
def test_an_input_of_width_one_does_not_broadcast(gates):
    with pytest.raises(ValueError, match=r"\(\.\.\., 9\); got \(5, 1\)"):
        spread_layer(gates)(torch.ones(5, 1))


@every_gating
def test_mixed_dtypes_raise_outside_autocast(gates):
    with pytest.raises(TypeError, match="bfloat16"):
        spread_layer(gates)(torch.ones(5, 9, dtype=torch.bfloat16))


def test_a_large_batch_gets_the_same_gradients_whether_or_not_it_needs_its_own():
    layer, x = spread_layer("input", dtype=torch.float64), torch.randn(200, 9, dtype=torch.float64)

    def gradients(x):
        torch.manual_seed(1)
        return torch.autograd.grad(layer(x).square().sum(), list(layer.parameters()))

    torch.testing.assert_close(gradients(x), gradients(x.clone().requires_grad_()))
