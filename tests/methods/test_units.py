"""L0 and Early-Bird, which remove whole units."""

import math
from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import sparsecl_kernels as sk
from sparsecl_kernels import methods
from sparsecl_kernels.nn import L0Conv2d, L0Linear

HALF_OPEN = -math.log(11) * 2 / 3


def half_open(layer):
    nn.init.constant_(layer.log_alpha, HALF_OPEN)
    return layer


def close(layer, *gates):
    nn.init.uniform_(layer.log_alpha, -1, 3)
    nn.init.normal_(layer.bias)
    layer.log_alpha.data[list(gates)] = -4
    return layer


def test_the_penalty_weighs_each_layer():
    model = nn.Sequential(half_open(L0Conv2d(2, 4, 3)), half_open(L0Linear(6, 5)))
    assert methods.layerwise_l0_penalty(model, [1, 10]).item() == pytest.approx(36 + 150)
    with pytest.raises(ValueError, match="each of 2 layers"):
        methods.layerwise_l0_penalty(model, [1])


def test_gates_are_clamped():
    layer = L0Linear(3, 1)
    layer.log_alpha.data = torch.tensor([-9.0, 1.0, 9.0])
    methods.clamp_gates_(layer)
    assert layer.log_alpha.tolist() == pytest.approx([-math.log(100), 1, math.log(100)])


@pytest.mark.parametrize(
    ("make", "shape", "flops"),
    [
        (lambda: L0Linear(6, 5, bias=False), (1, 6), (2 * 3 - 1) * 5),
        (lambda: L0Linear(6, 5), (1, 6), 2 * 3 * 5),
        (lambda: L0Conv2d(2, 4, 3, bias=False), (1, 2, 5, 9), (2 * 18 - 1) * 21 * 2),
        (lambda: L0Conv2d(2, 4, 3, stride=2, groups=2), (1, 2, 5, 9), 2 * 9 * 8 * 2),
    ],
)
def test_expected_flops(make, shape, flops):
    layer = half_open(make())
    assert methods.expected_flops(layer, torch.ones(shape)) == pytest.approx(flops)
    assert layer.training


@pytest.mark.parametrize("gates", ["input", "output", "weight"])
@pytest.mark.parametrize("training", [False, True])
def test_a_gated_convolution_is_the_formula(gates, training):
    settings = {"stride": 2, "padding": 1, "groups": 2, "padding_mode": "reflect"}
    layer, x = close(L0Conv2d(4, 6, 3, gates=gates, **settings), 1).train(training), torch.randn(2, 4, 7, 6)
    torch.manual_seed(1)
    gate = sk.functional.hard_concrete(layer.log_alpha, training=training)
    state = {"weight": layer.weight * gate if gates == "weight" else layer.weight, "bias": layer.bias}
    dense = nn.Conv2d(4, 6, 3, **settings)
    expected = torch.func.functional_call(dense, state, x * gate[:, None, None] if gates == "input" else x)
    torch.manual_seed(1)
    assert_close(layer(x), expected * gate[:, None, None] if gates == "output" else expected)
    assert_close(layer.to_dense()(x), layer.eval()(x))


def test_the_export_narrows_both_neighbours():
    features = nn.Sequential(close(L0Conv2d(1, 4, 3), 0), nn.BatchNorm2d(4), nn.Sigmoid(), nn.MaxPool2d(2))
    head = close(L0Linear(5 * 4, 6), *range(4, 9)), nn.ReLU(), close(L0Linear(6, 3), 2, 5)
    model = nn.Sequential(features, close(L0Conv2d(4, 5, 2), 4), nn.ReLU(), nn.Flatten(), *head)
    model(x := torch.randn(8, 1, 8, 8))
    exported = methods.export_l0(model)
    shapes = [exported.get_submodule(name).weight.shape for name in ("0.0", "0.1", "1", "4", "6")]
    assert shapes == [(3, 1, 3, 3), (3,), (3, 3, 2, 2), (4, 12), (3, 4)]
    assert model.training
    assert_close(exported(x), model.eval()(x))


@pytest.mark.parametrize("between", [nn.Sigmoid(), nn.Softmax(1)])
def test_the_export_keeps_a_dead_channel_that_still_matters(between):
    model = nn.Sequential(close(L0Conv2d(1, 3, 3), 0), between, nn.Conv2d(3, 2, 3, padding=1)).eval()
    with (
        pytest.warns(UserWarning, match="pass through Softmax")
        if type(between) is nn.Softmax
        else nullcontext()
    ):
        assert_close(methods.export_l0(model)(x := torch.randn(2, 1, 6, 6)), model(x))


def test_the_export_makes_thin_layers_sparse_and_refuses_empty_ones():
    layer = close(L0Linear(10, 4), *range(8)).eval()
    exported = methods.export_l0(layer)
    assert exported.density == 0.2
    assert_close(exported(x := torch.randn(3, 10)), layer(x))
    with pytest.raises(ValueError, match="every gate of layer '0' is closed"):
        methods.export_l0(nn.Sequential(close(L0Linear(2, 4), 0, 1)))


def test_mask_distance():
    first, second = (
        (torch.arange(40) < 35, torch.arange(10) < 2),
        (torch.arange(40) < 30, torch.arange(10) < 7),
    )
    masks = [[sk.BitMask.from_bool(each) for each in side] for side in (first, second)]
    assert methods.mask_distance(*masks) == 10 / 50


def normalised(first, second):
    layers = nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten()
    model = nn.Sequential(*layers, nn.Linear(16, 4), nn.BatchNorm1d(4), nn.ReLU(), nn.Linear(4, 2))
    for norm, scales in (model[1], first), (model[5], second):
        norm.weight.data, norm.bias.data = torch.tensor(scales), torch.rand(4)
    return model


def test_early_bird_waits_for_a_full_window_of_like_masks():
    model = normalised([4.0, 3.0, 0.0, 0.0], [-2.0, 1.0, 0.0, 0.0])
    search = methods.EarlyBird(model, window=3)
    assert search.penalty().item() == 10
    assert [search.settled(), search.settled()] == [False, False]
    model[1].weight.data[2] = 5
    assert [search.settled() for _ in range(3)] == [False, False, True]


def test_early_bird_removes_the_channels_of_least_scale():
    model = normalised([4.0, 0.0, -3.0, 2.0], [0.0, 0.0, 1.0, 0.0]).eval()
    expected = model(x := torch.randn(5, 1, 4, 4))
    methods.EarlyBird(model).prune()
    assert (model[1].weight.tolist(), model[4].in_features, model[7].in_features) == ([4, -3, 2], 12, 1)
    assert_close(model(x), expected)


def test_early_bird_leaves_no_layer_empty():
    model = normalised([4.0, 5.0, 6.0, 7.0], [0.0, 0.5, 0.25, 0.0])
    with pytest.warns(UserWarning, match="keeps only its best: 5"):
        methods.EarlyBird(model).prune()
    assert (model[1].weight.tolist(), model[5].weight.tolist()) == ([5, 6, 7], [0.5])
