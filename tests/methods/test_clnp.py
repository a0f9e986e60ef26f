import copy
from functools import partial
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.nn.functional import cross_entropy

from sparsecl_kernels.methods import CLNP, CapacityError

from .networks import Branching, Inverted, ResNet, hugging_face_resnet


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


def wrapped(model, heads, **options):
    head = None
    if heads and isinstance(model, nn.Sequential):
        head = model.pop(-1)
    elif heads:
        head, model.fc = model.fc, nn.Identity()
    return CLNP(model, head, **options)


@pytest.mark.parametrize("heads", [False, True])
@pytest.mark.parametrize("build", [perceptron, convolutional, ResNet, Branching, Inverted])
def test_earlier_outputs_never_change(build, heads):
    method, x, outputs = wrapped(build(), heads, recruits=4, retraining=3), torch.randn(5, 2, 6, 6), []
    decaying = partial(torch.optim.AdamW, lr=0.05, weight_decay=0.1)
    for number in range(3):
        method.learn(task(number), epochs=20, optimizer=decaying)
        assert method.accuracy(task(number), number) > 0.8
        outputs.append(method(x, number))
    loaded = wrapped(build(), heads).train()
    loaded.load_state_dict(method.state_dict())
    for number, before in enumerate(outputs):
        assert loaded(x, number).equal(before)
        if heads:  # the whole network gives the same, so nothing interferes
            torch.testing.assert_close(method.heads[number](method.model(x)), before)
    layers = [each for each in method.model.modules() if isinstance(each, nn.Linear | nn.Conv2d)]
    layers = [each for each in layers if getattr(each, "groups", 1) == 1]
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


@pytest.mark.parametrize("build", [perceptron, ResNet, Branching, Inverted])
def test_an_open_task_is_the_whole_network_with_only_its_free_weights_trained(build):
    method = wrapped(build().double(), heads=True, margin=0.5)
    method.learn([(x.double(), y) for x, y in task(0)], epochs=3, lr=0.03)
    method.begin_task()
    whole = copy.deepcopy(nn.Sequential(method.model, method.heads[1])).eval()
    x, y = task(1)[0]
    inputs = [x.double().requires_grad_() for _ in range(2)]
    losses = [cross_entropy(network(each), y) for network, each in zip((method, whole), inputs, strict=True)]
    torch.testing.assert_close(*losses)
    sum(losses).backward()
    torch.testing.assert_close(*(each.grad for each in inputs))

    method.zero_grad()
    method.loss(x.double(), y).backward()
    layers = [each for each in whole.modules() if isinstance(each, nn.Linear | nn.Conv2d)]
    layers = [each for each in layers if getattr(each, "groups", 1) == 1]
    for depth, classes in enumerate(method.weight_classes()):
        expected = layers[depth].weight.grad[classes.free.to_bool()]
        got = method.draft.weights()[depth].grad.flatten()  # it holds the units in another order
        torch.testing.assert_close(got.sort().values, expected.sort().values)


def test_a_hugging_face_resnet_forgets_nothing():
    model, x = hugging_face_resnet("bottleneck"), torch.randn(5, 2, 6, 6)
    with pytest.raises(ValueError, match="pass one batch as example"):
        CLNP(model)
    method = CLNP(model, recruits=6, example={"pixel_values": x})
    method.learn(task(0), epochs=40, lr=0.02)
    before = method(pixel_values=x, task=0)
    method.learn(task(1), epochs=40, lr=0.02)
    assert method.subnetwork(0)(x).equal(before)
    assert min(method.accuracy(task(number), number) for number in range(2)) > 0.9


def test_a_task_that_the_first_version_left_open_loads_and_ends():
    state = load_file(Path(__file__).with_name("clnp-open-task.safetensors"))
    x, outputs = state.pop("x"), state.pop("outputs")
    model = nn.Sequential(nn.Linear(3, 6), nn.ReLU(), nn.BatchNorm1d(6), nn.Linear(6, 6), nn.ReLU())
    method = CLNP(model, nn.Linear(6, 2), recruits=2).eval()
    method.load_state_dict(state)
    torch.testing.assert_close(torch.stack([method(x, 0), method(x, 1)]), outputs)
    assert method.end_task([(x, torch.tensor([0, 1, 0, 1]))]) == 1


def test_running_out_of_units_is_an_error_that_loses_nothing():
    method = CLNP(perceptron(width=1))
    method.learn(task(0))
    before = copy.deepcopy(method.state_dict())
    with pytest.raises(CapacityError, match="hidden layer 1 has no free unit for task 1"):
        method.learn(task(1))
    torch.testing.assert_close(method.state_dict(), before, rtol=0, atol=0)


def test_units_that_cannot_be_told_apart_and_a_stale_optimiser_are_refused():
    with pytest.raises(ValueError, match="they pass through LayerNorm"):
        CLNP(nn.Sequential(nn.Linear(3, 4), nn.LayerNorm(4), nn.Linear(4, 2)))
    with pytest.raises(ValueError, match="units of BatchNorm1d"):
        CLNP(nn.Sequential(nn.BatchNorm1d(3), nn.Linear(3, 4), nn.Linear(4, 2)))
    with pytest.raises(ValueError, match="at least two dense"):
        CLNP(nn.Linear(3, 4))
    method = CLNP(perceptron())
    optimizer = torch.optim.SGD(method.parameters(), 0.1)
    method.begin_task()
    with pytest.raises(ValueError, match="after begin_task"):
        method.step(optimizer)
