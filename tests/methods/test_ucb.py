import copy
import math
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.testing import assert_close

import sparsecl_kernels as sk
from sparsecl_kernels.methods import UCB, Continual, UCBPrune
from sparsecl_kernels.nn import BayesianLinear

from .test_continual import CLASSES, FEATURES, assert_same, own_loop, task

ONE = [(torch.ones(1, 4), torch.zeros(1).long())]


def layer_with(mu, sigma):
    layer = BayesianLinear(*reversed(torch.tensor(mu).shape), bias=False)
    layer.weight_mu.data, layer.weight_rho.data = torch.tensor(mu), torch.tensor(sigma).expm1().log()
    return layer


def network(layer=BayesianLinear, *middle):
    return nn.Sequential(layer(FEATURES, 64), *middle, nn.ReLU(), layer(64, CLASSES))


def step_down_ones(method, optimizer):
    """How far each parameter of the model moves when every gradient is 1."""
    before = [each.detach().clone() for each in method.model.parameters()]
    for parameter in method.task_parameters():
        parameter.grad = torch.ones_like(parameter)
    method.step(optimizer(method.task_parameters(), lr=0.1))
    return [start - now for start, now in zip(before, method.model.parameters(), strict=True)]


@pytest.mark.parametrize("optimizer", [torch.optim.SGD, torch.optim.Adam])
@pytest.mark.parametrize(("constant", "rates"), [(False, [0.1, 0.2, 0.3, 0.6]), (True, [0.3] * 4)])
def test_later_tasks_scale_the_means_rates_by_the_sigma_that_they_began_with(optimizer, constant, rates):
    method = UCB(layer_with([[1.0] * 4], [[0.05, 0.1, 0.15, 0.3]]), gain=2, constant_rate=constant)
    first = copy.deepcopy(method)
    first.begin_task(ONE)
    assert_close(step_down_ones(first, optimizer), [torch.full((1, 4), 0.1)] * 2)
    method.begin_task(ONE)
    method.end_task()
    method.begin_task(ONE)
    for _ in range(2):
        assert_close(
            step_down_ones(method, optimizer), [0.1 * torch.tensor([rates]), torch.full((1, 4), 0.1)]
        )


def test_the_loss_shares_the_divergence_among_the_examples_and_averages_the_samples():
    method, (x, y) = UCB(network(), samples=2, divergence_weight=0.5), task(0, 8).tensors
    method.begin_task([(x, y)] * 5)
    torch.manual_seed(1)
    draws = [sk.with_divergence(method.model, x) for _ in range(2)]
    torch.manual_seed(1)
    assert_close(method.loss(x, y), sum(cross_entropy(out, y) + 0.5 * term / 40 for out, term in draws) / 2)


def test_pruning_keeps_the_least_share_by_signal_to_noise_that_validation_allows():
    # The ratios are 1, 4, 3 and 2, and the validation example needs the third weight: so two are kept.
    method = UCBPrune(layer_with([[-9.0, 0.4], [0.3, 2]], [[9, 0.1], [0.1, 1]]), tolerance=0)
    validation = [(torch.tensor([[1.0, 0.5]]), torch.tensor([1]))]
    method.begin_task(validation)
    method.end_task(validation=validation)
    assert_close(method.model.weight_mu, torch.tensor([[0, 0.4], [0.3, 0]]))
    assert method.free_share() == 0.5

    method.begin_task(validation)
    moved = step_down_ones(method, partial(torch.optim.AdamW, weight_decay=0.1))
    assert [each.bool().tolist() for each in moved] == [[[True, False], [False, True]]] * 2


def first_task_after_three(method):
    for number in range(3):
        method.learn(task(number), task(number, 64), epochs=10, batch_size=64, lr=0.02)
        assert method.accuracy(task(number), number) > 0.6
    return method.accuracy(task(0), 0)


@pytest.mark.parametrize("kind", [partial(UCB, gain=40), UCBPrune], ids=["ucb", "ucb-prune"])
def test_it_forgets_less_than_finetuning(kind):
    finetuned = first_task_after_three(Continual(network(nn.Linear)))
    assert first_task_after_three(kind(network())) > finetuned + 0.1


@pytest.mark.parametrize("heads", [False, True])
def test_after_pruning_a_task_s_outputs_never_change_and_its_mask_takes_a_bit_a_weight(heads):
    model, x = network(BayesianLinear, nn.BatchNorm1d(64)), torch.randn(5, FEATURES)
    method = UCBPrune(model, model.pop(-1) if heads else None, tolerance=0.02)
    method.learn(task(0), task(0, 64), epochs=5, lr=0.02)
    first, free = method(x, 0), method.free_share()
    method.learn(task(1), task(1, 64), epochs=5, lr=0.02)
    assert method.train()(x, 0).equal(first)
    assert 0 <= method.free_share() < free < 1
    assert method.state_dict()["memory.masks.0.weight_mu"].nbytes == 2 * FEATURES * 64 / 8


@pytest.mark.parametrize("kind", [UCB, UCBPrune])
def test_a_fresh_wrapper_goes_on_from_a_saved_one_in_the_middle_of_a_task(kind, tmp_path):
    method, data = kind(network()), [task(1, 32).tensors]
    method.learn(task(0, 32), task(0, 32))
    method.begin_task(data)
    sk.save(method, tmp_path / "saved")
    loaded = sk.load(kind(network()), tmp_path / "saved")
    for each in method, loaded:
        torch.manual_seed(1)
        own_loop(each.train(), data)
        each.end_task(validation=data)
    assert_same(method, loaded)


@pytest.mark.cuda
@pytest.mark.parametrize("kind", [partial(UCB, gain=40), UCBPrune], ids=["ucb", "ucb-prune"])
def test_it_learns_on_cuda(kind):
    first_task_after_three(kind(network().cuda()))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: UCB(network(nn.Linear)), "must have a BayesianLinear"),
        (lambda: UCB(network(), samples=0), "samples must be"),
        (lambda: UCB(network(), gain=math.inf), "gain must be"),
        (lambda: UCB(network()).begin_task(), "data must be given"),
        (lambda: UCB(network()).loss(*task(0).tensors), "no task is open"),
        (lambda: UCBPrune(network(), tolerance=2), "tolerance must be"),
        (lambda: UCBPrune(network()).learn(task(0)), "validation must be given"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_the_divergence_is_shared_by_the_examples_of_uneven_batches():
    method = UCB(network())
    method.begin_task(task(0, 130))
    assert method.memory["examples"] == 130
