import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.data import TensorDataset

import sparsecl_kernels as sk
from sparsecl_kernels.methods import Continual, Dendrites
from sparsecl_kernels.nn import DendriticLinear, WinnersLinear

from .test_continual import assert_same, own_loop

FEATURES, CLASSES = 24, 4


def task(number, count=128):
    """All tasks have the same classes under shifted labels, and differ in their mean."""
    generator = torch.Generator().manual_seed(number)
    centres = torch.randn(CLASSES, FEATURES, generator=torch.Generator().manual_seed(99))
    classes, offset = torch.arange(count) % CLASSES, torch.randn(FEATURES, generator=generator)
    x = centres[classes] + offset + 0.3 * torch.randn(count, FEATURES, generator=generator)
    return TensorDataset(x, (classes + number) % CLASSES)


def network():
    shared = {"segments": 3, "context_features": FEATURES, "k": 12}
    return nn.Sequential(
        DendriticLinear(FEATURES, 128, **shared),
        DendriticLinear(128, 128, input_density=0.1, **shared),
        WinnersLinear(128, CLASSES),
    )


def test_the_prototype_is_the_mean_and_the_nearest_one_gates_an_example():
    layer = DendriticLinear(2, 1, False, segments=1, context_features=2, density=1)
    layer.synapses.values.data.fill_(1)
    layer.segments.data = torch.tensor([[[1.0, -1]]])
    method = Dendrites(layer)
    for batches in [[[0.0, 0], [2, 0]], [[4.0, 0]]], [[[0.0, 3]]]:
        method.begin_task([(torch.tensor(x), torch.zeros(len(x))) for x in batches])
        method.end_task()
    assert method.prototypes.tolist() == [[2, 0], [0, 3]]
    x = torch.tensor([[1.0, 1], [1, 2]])
    assert method.infer_tasks(x).tolist() == [0, 1]
    assert_close(method(x), torch.tensor([[2.0], [3]]) * torch.tensor([[2.0], [-3]]).sigmoid())
    assert_close(method(x, 1), torch.tensor([[2.0], [3]]) * torch.tensor(-3.0).sigmoid())


@pytest.mark.parametrize("equal_sizes", [False, True])
def test_one_distance_a_segment_trains_as_adam_does_on_whole_segments(equal_sizes):
    """Only `eps` tells them apart, and not even that where the context's elements are all of one size."""
    model, segments = network().double(), []
    start = model[0].segments.detach().clone()
    for whole in False, True:
        method = Dendrites(copy.deepcopy(model), whole_segments=whole)
        for number in range(2):
            x, y = task(number, 32).tensors
            mean = (x := x.double()).mean(0)
            data = [(x - mean + mean.sign() / 2 if equal_sizes else x, y)]
            optimizer = None if equal_sizes else lambda trained: torch.optim.Adam(trained, 0.003, eps=1e-30)
            method.learn(data, epochs=4, lr=0.003, optimizer=optimizer)
        segments.append([layer.segments for layer in method.layers])
    assert (segments[0][0] - start).abs().max() > 0.005
    assert_close(*segments, rtol=0, atol=1e-9)


def test_ending_a_task_changes_no_output():
    method, data = Dendrites(network()), [task(1, 32).tensors]
    method.learn(task(0, 32))
    method.begin_task(data)
    own_loop(method, data * 3)
    before = [method(data[0][0], number) for number in range(2)]
    method.end_task()
    assert_close([method(data[0][0], number) for number in range(2)], before)


def first_task_after_three(method):
    for number in range(3):
        method.learn(task(number), epochs=15, batch_size=64, lr=0.01)
        assert method.accuracy(task(number)) > 0.9
    return method.accuracy(task(0))


def test_it_forgets_less_than_finetuning_and_is_not_told_the_task():
    layers = nn.Linear(FEATURES, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, CLASSES)
    finetuned = first_task_after_three(Continual(nn.Sequential(*layers)))
    assert first_task_after_three(Dendrites(network())) > finetuned + 0.2


@pytest.mark.cuda
def test_it_learns_on_cuda():
    first_task_after_three(Dendrites(network().cuda()))


def test_a_fresh_wrapper_goes_on_from_a_saved_one_in_the_middle_of_a_task(tmp_path):
    method, data = Dendrites(network()), [task(1, 32).tensors]
    method.learn(task(0, 32))
    method.begin_task(data)
    own_loop(method, data)
    sk.save(method, tmp_path / "saved")
    twins = sk.load(Dendrites(network()), tmp_path / "saved"), copy.deepcopy(method)
    for each in method, *twins:
        own_loop(each, data)
        each.end_task()
        assert_same(each, method)
        assert each(data[0][0]).equal(method(data[0][0]))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Dendrites(nn.Linear(2, 2)), "must have a DendriticLinear"),
        (lambda: Dendrites(network()).begin_task(), "data must be given"),
        (lambda: Dendrites(network())(torch.zeros(1, FEATURES)), "no context yet"),
        (
            lambda: Dendrites(network()).learn([(torch.ones(2, 5), torch.ones(2))]),
            "context_features must be 5",
        ),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
