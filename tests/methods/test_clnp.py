import copy
from functools import partial

import pytest
import torch
from torch import nn

from sparsecl_kernels.experiments.learners.clnp import PlainCLNP
from sparsecl_kernels.methods import CLNP, CapacityError


def perceptron(width=24):
    return nn.Sequential(
        nn.Flatten(), nn.Linear(72, width), nn.ReLU(), nn.Linear(width, 20), nn.ReLU(), nn.Linear(20, 3)
    )


def convolutional():
    first = nn.Sequential(nn.Conv2d(2, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU(True), nn.MaxPool2d(2))
    second = nn.Conv2d(16, 16, 2, bias=False), nn.GELU(), nn.Flatten(), nn.Dropout(0.1)
    return nn.Sequential(first, *second, nn.Linear(64, 20), nn.BatchNorm1d(20), nn.Tanh(), nn.Linear(20, 3))


def task(number):
    generator, labels = torch.Generator().manual_seed(number), torch.arange(48) % 3
    centres, noise = torch.randn(51, 2, 6, 6, generator=generator).split([3, 48])
    return [(centres[labels] + 0.3 * noise, labels)]


def wrapped(model, heads, kind=CLNP, **options):
    return kind(model, model.pop(-1) if heads else None, **options)


@pytest.mark.parametrize("heads", [False, True])
@pytest.mark.parametrize("build", [perceptron, convolutional])
def test_earlier_outputs_never_change(build, heads):
    method, x, outputs = wrapped(build(), heads, recruits=4, retraining=3), torch.randn(5, 2, 6, 6), []
    decaying = partial(torch.optim.AdamW, lr=0.05, weight_decay=0.1)
    for number in range(3):
        method.learn(task(number), epochs=30, optimizer=decaying)
        assert method.accuracy(task(number), number) > 0.9
        outputs.append(method(x, number))
    loaded = wrapped(build(), heads).train()
    loaded.load_state_dict(method.state_dict())
    for number, before in enumerate(outputs):
        assert loaded(x, number).equal(before)
        if heads:  # the whole network gives the same, so nothing interferes
            torch.testing.assert_close(method.heads[number](method.model(x)), before)
    layers = [each for each in method.model.modules() if isinstance(each, nn.Linear | nn.Conv2d)]
    for layer, classes in zip(layers, method.weight_classes(), strict=False):
        assert not layer.weight[classes.interference.to_bool()].any()
        assert (sum(each.to_bool() for each in classes) == 1).all()


def test_the_classes_of_weights_worked_by_hand():
    model = nn.Sequential(nn.Linear(1, 3), nn.ReLU(), nn.Linear(3, 2), nn.ReLU(), nn.Linear(2, 2))
    weights = [[1.0], [-1], [0.01]], [[1.0, 1, 0.5], [0.01, 0.01, 0]], [[0.0, 0], [1, 1]]
    for layer, weight, bias in zip(model[::2], weights, ([0.0, 0, 0], [0.0, 0], [1.0, 0]), strict=True):
        layer.weight.data, layer.bias.data = torch.tensor(weight), torch.tensor(bias)
    # Telling |x| above 1 from below takes the first two units, and one above them.
    x = torch.tensor([[2.0], [-2], [0.5], [-0.5]])
    method = CLNP(model, margin=0, retraining=0)
    method.begin_task()
    method.end_task([(x, torch.tensor([1, 1, 0, 0]))])
    assert [each.tolist() for each in method.units(0)] == [[True, True, False], [True, False]]
    assert method.capacity_left() == [1 / 3, 1 / 2]
    classes = [each.to_bool().int().tolist() for each in method.weight_classes()[1]]
    assert classes == [[[1, 1, 0], [0, 0, 0]], [[0, 0, 0], [1, 1, 1]], [[0, 0, 1], [0, 0, 0]]]
    assert model[2].weight[0].tolist() == [1, 1, 0]
    assert method(x, 0).tolist() == [[1, 2], [1, 2], [1, 0.5], [1, 0.5]]


def test_a_wider_margin_gives_up_more_units():
    model, left = perceptron(), []
    for margin in 0, 0.7:
        method = CLNP(copy.deepcopy(model), margin=margin, retraining=0)
        method.learn(task(0), epochs=20, lr=0.02)
        assert method.accuracy(task(0)) >= 1 - margin
        left.append(sum(method.capacity_left()))
    assert left[0] < left[1]


@pytest.mark.parametrize("heads", [False, True])
def test_narrow_training_is_that_of_the_whole_network_under_masks(heads):
    states = []
    for kind in CLNP, PlainCLNP:
        torch.manual_seed(0)
        method = wrapped(perceptron().double(), heads, kind, recruits=6, l1=1e-3, retraining=3)
        for number in range(3):
            method.learn([(x.double(), y) for x, y in task(number)], epochs=10, lr=0.03)
        states.append(method.state_dict())
    torch.testing.assert_close(*states)


def test_running_out_of_units_is_an_error_that_loses_nothing():
    method = CLNP(perceptron(width=1))
    method.learn(task(0))
    before = copy.deepcopy(method.state_dict())
    with pytest.raises(CapacityError, match="hidden layer 1 has no free unit for task 1"):
        method.learn(task(1))
    torch.testing.assert_close(method.state_dict(), before, rtol=0, atol=0)


def test_units_that_cannot_be_told_apart_and_a_stale_optimiser_are_refused():
    with pytest.raises(ValueError, match=r"must be a torch\.nn\.Sequential"):
        CLNP(nn.Sequential(nn.Linear(3, 4), nn.LayerNorm(4), nn.Linear(4, 2)))
    method = CLNP(perceptron())
    optimizer = torch.optim.SGD(method.parameters(), 0.1)
    method.begin_task()
    with pytest.raises(ValueError, match="after begin_task"):
        method.step(optimizer)
