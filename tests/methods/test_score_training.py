import copy
import math
from itertools import pairwise

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn.functional import cross_entropy, linear

from sparsecl_kernels.methods import ScoreTrainer
from sparsecl_kernels.methods.supermasks import score_training
from sparsecl_kernels.nn import SupermaskLinear

from ..support import exact, seeds
from .toys import RATES, batches, perceptron, sample


def network(widths, **rule):
    layers = [SupermaskLinear(*pair, **rule) for pair in pairwise(widths)]
    return nn.Sequential(nn.Flatten(), *(each for layer in layers for each in (layer, nn.ReLU())))[:-1]


def check_steps(widths, batch, background, threshold=0.0):
    """Against torch's RMSprop in float64. A large eps keeps a step continuous in its gradient."""
    model = network(widths, threshold=threshold)
    trainer = ScoreTrainer(model, smoothing=0.9, eps=1e-3)
    assert score_training._perceptron_layers(model)
    for _ in range(2):
        x, labels = torch.randn(batch, 1, widths[0]), torch.randint(widths[-1], (batch,))
        x = x if background is None else x.masked_fill(torch.rand_like(x) < 0.8, background)
        scores = [exact(layer.scores) for layer in model[1::2]]
        optimizer = torch.optim.RMSprop(scores, 1e-2, alpha=0.9, eps=1e-3)
        out = x.flatten(1).double()
        for layer, score, square in zip(model[1::2], scores, trainer.squares, strict=True):
            optimizer.state[score] = {"step": torch.zeros(()), "square_avg": exact(square)}
            mask = (score >= threshold) + score - score.detach()
            out = linear(out if layer is model[1] else out.relu(), exact(layer.weight_orig) * mask)
        loss = cross_entropy(out, labels)
        loss.backward()
        optimizer.step()
        assert trainer.fit([(x, labels)], [1e-2]).item() == pytest.approx(loss.item(), rel=1e-4, abs=1e-5)
        for layer, score in zip(model[1::2], scores, strict=True):
            torch.testing.assert_close(layer.scores.double(), score, rtol=0, atol=3e-5)


@given(
    st.lists(st.sampled_from([1, 5, 16, 33, 150]), min_size=2, max_size=4), st.sampled_from([1, 7, 40]), seeds
)
def test_a_fused_step_is_rmsprop_on_the_straight_through_gradient(threaded, widths, batch, seed):
    torch.manual_seed(seed)
    check_steps(widths, batch, None, threshold=0.125)


@pytest.mark.parametrize("background", [0.0, -0.42])
def test_a_constant_background_changes_nothing(threaded, background):
    check_steps([300, 140, 70, 200], 50, background)


def test_steps_do_not_depend_on_threads_or_on_how_they_are_grouped(threaded):
    whole = network([300, 140, 200])
    piecemeal = copy.deepcopy(whole)
    data = [(torch.randn(64, 300), torch.randint(9, (64,))) for _ in range(4)]
    ScoreTrainer(whole).fit(data, [1e-2] * 4)
    torch.set_num_threads(1)
    trainer, stream = ScoreTrainer(piecemeal), iter(data)
    for _ in range(2):
        trainer.fit(stream, [1e-2] * 2)
    assert all(map(torch.equal, whole.parameters(), piecemeal.parameters()))


@pytest.mark.parametrize("rule", [{}, {"density": 0.5}])
def test_it_learns_and_stops_untouched_at_a_loss_above_the_limit(rule):
    model = perceptron(**rule)
    trainer = ScoreTrainer(model)
    assert trainer.fit(batches(0, 100), RATES)[-1] < 0.1
    before = copy.deepcopy(model)
    assert len(trainer.fit(batches(1, 5), RATES, limit=1.0)) == 1
    assert all(map(torch.equal, before.parameters(), model.parameters()))


def test_models_that_the_kernel_would_misread_go_by_autograd():
    hooked, shared = perceptron(), SupermaskLinear(4, 4)
    hooked[1].register_forward_hook(lambda *_: None)
    for model in (
        hooked,
        perceptron(dtype=torch.float64),
        perceptron().append(nn.ReLU()),
        nn.Sequential(shared, nn.ReLU(), shared),
        nn.Sequential(shared, nn.Tanh(), SupermaskLinear(4, 4)),
        nn.Sequential(SupermaskLinear.from_dense(nn.Linear(4, 4))),
    ):
        assert not score_training._perceptron_layers(model)


def test_bad_batches_are_named_and_nan_shows():
    trainer, (x, labels) = ScoreTrainer(perceptron()), sample(0)
    for batch, error, message in [
        ((x, labels + 20), IndexError, "labels must be between 0 and 19"),
        ((x[:, 1:], labels), ValueError, r"shape \(n, 64\)"),
        ((x.double(), labels), TypeError, "must be float32"),
    ]:
        with pytest.raises(error, match=message):
            trainer.fit([batch], RATES)
    x[3, 5] = math.nan
    assert trainer.fit([(x, labels)], RATES).isnan().all()
