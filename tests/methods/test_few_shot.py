import copy

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.testing import assert_close
from torch.utils.data import TensorDataset

from sparsecl_kernels.methods import MAML, Episode, Episodes, Reptile

from .test_meta_learning import clusters

SHOTS, QUERIES = torch.tensor([0, 0, 1, 2]), torch.tensor([2, 0, 1])
NAMES = torch.tensor([7, 2, 5])  # of those classes in the data set


def network(inputs=4, width=6):
    return nn.Sequential(nn.Linear(inputs, width), nn.Tanh(), nn.Linear(width, 3))


def two_episodes():
    return [Episode(x[:4], NAMES[SHOTS], x[4:], NAMES[QUERIES]) for x in torch.randn(2, 7, 4).double()]


def trained(model, optimizer, x, steps):
    for _ in range(steps):
        optimizer.zero_grad()
        cross_entropy(model(x), SHOTS).backward()
        optimizer.step()
    return model


def after_sgd(model, x, steps=2):
    model = copy.deepcopy(model)
    return trained(model, torch.optim.SGD(model.parameters(), 0.4), x, steps)


def meta_gradient(method, episodes):
    method.meta_step(episodes, torch.optim.SGD(method.parameters(), 0))
    return [each.grad for each in method.parameters()]


def test_mamls_gradient_matches_finite_differences():
    maml, episodes = MAML(network().double(), inner_steps=2), two_episodes()
    for parameter, grad in zip(maml.parameters(), meta_gradient(maml, episodes), strict=True):
        direction, losses = torch.randn_like(parameter), []
        for step in 1e-6, -2e-6, 1e-6:
            parameter.data += step * direction
            each = [
                cross_entropy(after_sgd(maml.model, x)(queries), QUERIES) for x, _, queries, _ in episodes
            ]
            losses.append(sum(each).item() / 2)
        assert float((grad * direction).sum()) == pytest.approx((losses[0] - losses[1]) / 2e-6, abs=1e-7)


def test_first_order_takes_the_gradient_at_the_end_and_adapting_leaves_the_model():
    maml, (episode, _) = (
        MAML(network().double(), inner_steps=2, test_steps=2, first_order=True),
        two_episodes(),
    )
    end, before = after_sgd(maml.model, episode.x), copy.deepcopy(maml.state_dict())
    with torch.no_grad():
        assert_close(maml.adapted(episode.x, SHOTS).state_dict(), end.state_dict())
    assert_close(maml.state_dict(), before, rtol=0, atol=0)
    expected = torch.autograd.grad(cross_entropy(end(episode.outer_x), QUERIES), list(end.parameters()))
    assert_close(meta_gradient(maml, episode), expected)


def test_reptile_moves_towards_the_mean_of_where_torchs_adam_ends():
    reptile, episodes = Reptile(network().double(), inner_lr=0.05, inner_steps=3), two_episodes()
    start, model, ends = copy.deepcopy(reptile.model.state_dict()), copy.deepcopy(reptile.model), []
    optimizer = torch.optim.Adam(model.parameters(), 0.05, (0.0, 0.999))
    for episode in episodes:
        model.load_state_dict(start)
        ends.append(copy.deepcopy(trained(model, optimizer, episode.x, 3).state_dict()))
    reptile.meta_step(episodes, torch.optim.SGD(reptile.parameters(), 0.25))
    expected = {name: each.lerp((ends[0][name] + ends[1][name]) / 2, 0.25) for name, each in start.items()}
    assert_close(reptile.model.state_dict(), expected)


@pytest.mark.parametrize("kind", [MAML, Reptile])
def test_meta_training_helps_on_classes_that_it_never_saw(kind):
    known, new = (TensorDataset(*clusters(count, 8)) for count in (100, 30))
    test = Episodes(new, classes=3, shots=1, queries=5, remember=0)
    if kind is MAML:
        method, sizes = MAML(network(16, 32)), {"shots": 1, "queries": 7}
        optimizer = torch.optim.Adam(method.parameters(), 0.02)
    else:
        method, sizes = Reptile(network(16, 32), inner_lr=0.02, test_steps=10), {"shots": 8, "queries": 0}
        optimizer = torch.optim.SGD(method.parameters(), 1)
    before = method.accuracy(test, 30)
    method.meta_train(Episodes(known, classes=3, remember=0, **sizes), optimizer, 200, batch_size=2)
    assert method.accuracy(test, 30) > before + 0.1


def test_queries_of_other_classes_are_refused():
    episodes = Episodes(TensorDataset(*clusters(30, 4)), shots=1, queries=1)
    with pytest.raises(ValueError, match="remember=0"):
        MAML(network(16)).accuracy(episodes)
