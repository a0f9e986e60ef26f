"""The per-example quantities, against a loop over the examples and against whole Jacobians."""

import pytest
import torch
from torch import nn
from torch.autograd.functional import hessian
from torch.nn.functional import cross_entropy, mse_loss
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

import sparsecl_kernels as sk
from sparsecl_kernels import methods

from .networks import hugging_face_resnet
from .test_importance import LOOPED, ONE_PRODUCT, ROWS, VECTORISED, Custom, chain, masked


def straight_through():
    layer = masked()
    layer.straight_through = True
    return chain(layer)


MODELS = {
    **ONE_PRODUCT,
    **VECTORISED,
    **LOOPED,
    "straight through": (straight_through, ROWS),
    "scalar": (lambda: chain(nn.Linear(6, 5), nn.PReLU()), ROWS),
    "frozen bias": (lambda: Custom(lambda m, x: m.a(x), a=frozen_bias()), ROWS),
}


def frozen_bias():
    layer = nn.Linear(6, 3)
    layer.bias.requires_grad_(False)
    return layer


def made(name, count=7):
    build, shape = MODELS[name]
    model, x = build(), torch.randn(count, *shape)
    model(x)
    return model.eval(), x, torch.randint(3, (count,))


def gradients(model, scalars):
    """By name, stacked."""
    named = {name: each for name, each in model.named_parameters() if each.requires_grad}
    found = [
        torch.autograd.grad(each, list(named.values()), retain_graph=True, materialize_grads=True)
        for each in scalars
    ]
    return dict(zip(named, map(torch.stack, zip(*found, strict=True)), strict=True))


def close(got, expected):
    assert_close(got, expected, rtol=1e-3, atol=1e-6)


@pytest.mark.parametrize("name", MODELS)
def test_norms_and_moments_are_those_of_a_loop(name):
    model, x, y = made(name)
    each = gradients(model, (cross_entropy(model(x[i : i + 1]), y[i : i + 1]) for i in range(7))).items()
    data = DataLoader(TensorDataset(x, y), 4)
    close(methods.gradient_norms(model.train(), data), {k: g.flatten(1).norm(dim=1) for k, g in each})
    close(methods.gradient_second_moment(model, iter(data)), {k: g.square().mean(0) for k, g in each})
    with torch.no_grad():
        close(methods.gradient_variance(model, data), {k: g.var(0, correction=0) for k, g in each})
    assert model.training
    assert all(parameter.grad is None for parameter in model.parameters())


def gauss_newton(model, x, y, criterion):
    total = {}
    for example, target in zip(x.split(1), y.split(1), strict=True):
        out = model(example)
        curvature = hessian(lambda z, target=target: criterion(z[None], target), out[0].detach())
        for name, jacobian in gradients(model, out[0]).items():
            diagonal = torch.einsum("a...,ab,b...->...", jacobian, curvature, jacobian)
            total[name] = total.get(name, 0) + diagonal / len(x)
    return total


@pytest.mark.parametrize("name", ["in place", "sparse", "straight through", "images", "twice", "recurrent"])
@pytest.mark.parametrize("loss", ["labels", "probabilities", "smoothed", "squares"])
def test_the_gauss_newton_diagonal_is_that_of_the_jacobians(name, loss):
    model, x, y = made(name, 5)
    criterion = {"smoothed": nn.CrossEntropyLoss(label_smoothing=0.2), "squares": mse_loss}.get(
        loss, cross_entropy
    )
    y = y if loss in ("labels", "smoothed") else torch.rand(5, 3)
    got = methods.gauss_newton_diagonal(model, [(x[:3], y[:3]), (x[3:], y[3:])], criterion)
    close(got, gauss_newton(model, x, y, criterion))


def test_for_a_linear_model_it_is_the_hessians_diagonal_whatever_the_number_of_classes():
    layer, x, y = nn.Linear(3, 20, bias=False), torch.randn(6, 3), torch.tensor([0, 5, 19, -100, 2, 2])
    whole = hessian(lambda w: cross_entropy(x @ w.T, y, reduction="sum") / 6, layer.weight)
    close(methods.gauss_newton_diagonal(layer, [(x, y)])["weight"], whole.view(60, 60).diagonal().view(20, 3))


def test_the_sampled_diagonal_is_unbiased():
    model, x, y = made("sparse")
    exact = methods.gauss_newton_diagonal(model, [(x, y)])
    sampled = methods.gauss_newton_diagonal(model, [(x.repeat(300, 1), y.repeat(300))], samples=4)
    assert_close(sampled, exact, rtol=0.1, atol=1e-7)


def test_named_inputs_and_outputs():
    model, x, y = hugging_face_resnet().eval(), torch.randn(2, 2, 8, 8), torch.tensor([0, 2])
    each = gradients(model, (model(x[i : i + 1], y[i : i + 1]).loss for i in range(2)))
    got = methods.gradient_norms(model, [{"pixel_values": x, "labels": y}])
    close(got, {name: stacked.flatten(1).norm(dim=1) for name, stacked in each.items()})


def test_half_precision_sums_in_float32():
    model = nn.Sequential(sk.nn.SparseLinear(6, 8, density=0.5), nn.Tanh(), nn.Linear(8, 3))
    x, y = torch.randn(64, 6), torch.randint(3, (64,))
    for quantity in methods.gradient_norms, methods.gradient_second_moment:
        expected = quantity(model, [(x, y)])
        with torch.autocast("cpu"):
            assert_close(quantity(model, [(x, y)]), expected, rtol=0.05, atol=1e-3)


@pytest.mark.parametrize(
    ("data", "criterion", "error", "message"),
    [
        ([], cross_entropy, ValueError, "at least one example"),
        (TensorDataset(torch.ones(3, 2), torch.ones(3, 2)), mse_loss, TypeError, "must be a DataLoader"),
        ((torch.ones(2, 2), torch.ones(2, 2)), mse_loss, TypeError, "must give batches"),
        ([(torch.ones(3, 2), torch.ones(1, 2))], mse_loss, ValueError, "a target for each"),
        ([(torch.ones(3, 2), torch.ones(3, 2))], lambda a, b: -mse_loss(a, b), ValueError, "must be convex"),
    ],
)
def test_a_mistake_is_named(data, criterion, error, message):
    with pytest.raises(error, match=message):
        methods.gauss_newton_diagonal(nn.Linear(2, 2), data, criterion)
