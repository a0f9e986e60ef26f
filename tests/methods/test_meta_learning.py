import copy
import math

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, Subset, TensorDataset

import sparsecl_kernels as sk
from sparsecl_kernels.methods import ANML, OML, Continual, Episode, Episodes
from sparsecl_kernels.methods.meta.unrolling import weight_of

METHODS = ["oml", "anml"]


def build(method, inputs=4, features=6, classes=5, k=None, bias=True, top_k=False, **options):
    network = nn.Sequential(nn.Linear(inputs, features), nn.Tanh())
    if top_k:
        network.append(sk.nn.TopKLinear(features, features, k=k))
    head = (sk.nn.WinnersLinear if k else nn.Linear)(features, classes, bias)
    gate = [nn.Linear(inputs, features)] if method == "anml" else []
    return (ANML if gate else OML)(network, *gate, head, k=None if top_k else k, **options)


def an_episode(dtype=torch.float64):
    x = torch.randn(9, 4, dtype=dtype)
    return Episode(x[:4], torch.tensor([1, 1, 3, 3]), x[4:], torch.tensor([1, 3, 0, 2, 4]))


def after_real_steps(model, episode):
    """A copy that has taken the inner loop with torch's own SGD."""
    model = copy.deepcopy(model)
    adapted = [model.head, model.encoder.representation] if isinstance(model, ANML) else [model.head]
    adapted = model if model.rule == "reptile" else nn.ModuleList(adapted)
    optimizer = torch.optim.SGD(adapted.parameters(), model.inner_lr)
    for x, y in zip(episode.x.split(1), episode.y.split(1), strict=True):
        optimizer.zero_grad()
        cross_entropy(model(x), y).backward()
        optimizer.step()
    model.zero_grad()
    return model


def outer_loss(model, episode):
    return cross_entropy(model(episode.outer_x), episode.outer_y)


def meta_gradient(model, episode):
    model.meta_step(episode, torch.optim.SGD(model.parameters(), 0))
    return [each.grad for each in model.parameters()]


@pytest.mark.parametrize("method", METHODS)
def test_one_inner_step_worked_by_hand(method):
    """The feature is 2x, or x through a gate of sigmoid(0). From a zero head the error is (-1/2, 1/2).

    So a step at rate 1 on x = 1 makes the head (f/2, -f/2) with f the feature, and moves nothing else.
    """
    network, gate, head = (
        nn.Linear(1, 1, bias=False),
        nn.Linear(1, 1, bias=False),
        nn.Linear(1, 2, bias=False),
    )
    for layer, value in (network, 2.0), (gate, 0.0), (head, 0.0):
        nn.init.constant_(layer.weight, value)
    options = {"inner_lr": 1.0, "reset": False}
    model, f = (
        (OML(network, head, **options), 2) if method == "oml" else (ANML(network, gate, head, **options), 1)
    )
    episode = Episode(torch.ones(1, 1), torch.tensor([0]), torch.ones(1, 1), torch.tensor([0]))
    assert model.adapted_logits(episode).tolist() == [[f * f / 2, -f * f / 2]]
    # The loss is log(1 + exp(-f^2)), and f = w * f / 2.
    assert float(meta_gradient(model, episode)[0]) == pytest.approx(-f * f / (1 + math.exp(f * f)))


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("options", [{}, {"bias": False}, {"k": 3}, {"k": 3, "top_k": True}])
def test_second_order_gradients_match_finite_differences(method, options):
    model, episode = build(method, **options, inner_lr=0.4, reset=False).double(), an_episode()
    torch.testing.assert_close(
        model.adapted_logits(episode), after_real_steps(model, episode)(episode.outer_x)
    )
    for parameter, grad in zip(model.parameters(), meta_gradient(model, episode), strict=True):
        direction, losses = torch.randn_like(parameter), []
        for step in 1e-6, -2e-6, 1e-6:
            parameter.data += step * direction
            losses.append(outer_loss(after_real_steps(model, episode), episode).item())
        assert float((grad * direction).sum()) == pytest.approx((losses[0] - losses[1]) / 2e-6, abs=1e-7)


@pytest.mark.parametrize("method", METHODS)
def test_winners_on_the_kernels_give_the_same_meta_gradient(method, device):
    model, episode = build(method, k=3, inner_lr=0.4, reset=False), an_episode(torch.float32)
    with sk.use_backend("reference"):
        expected = meta_gradient(copy.deepcopy(model), episode)
    torch.testing.assert_close(meta_gradient(model.to(device), episode), expected, check_device=False)


@pytest.mark.parametrize("method", METHODS)
def test_first_order_takes_the_gradient_at_the_end_and_reptile_the_way_there(method):
    model, episode = build(method, rule="first-order", inner_lr=0.4, reset=False).double(), an_episode()
    end = after_real_steps(model, episode)
    expected = torch.autograd.grad(outer_loss(end, episode), list(end.parameters()))
    torch.testing.assert_close(meta_gradient(model, episode), expected)

    model.rule = "reptile"
    pairs = zip(model.parameters(), after_real_steps(model, episode).parameters(), strict=True)
    expected = [start.detach().lerp(end, 0.25) for start, end in pairs]
    model.meta_step(episode, torch.optim.SGD(model.parameters(), 0.25))
    torch.testing.assert_close(list(model.parameters()), expected)


@pytest.mark.parametrize("k", [None, 100])
def test_reset_draws_only_the_practised_classes_anew(k):
    model = build("oml", features=2000, k=k)
    before = copy.deepcopy(model.head)
    meta_gradient(model, an_episode(torch.float32))
    assert (weight_of(model.head) != weight_of(before)).any(0).tolist() == [False, True, False, True, False]
    assert weight_of(model.head)[:, [1, 3]].var().item() == pytest.approx(2 / 2000, rel=0.1)
    assert torch.equal(model.head.bias, before.bias)


@pytest.mark.parametrize("wrap", [lambda data: data, lambda data: Subset(data, range(len(data)))])
def test_episodes_hold_distinct_examples_class_after_class(wrap):
    labels = torch.tensor([0] * 4 + [2] * 9 + [5] * 4 + [6] * 7 + [9] * 5)[torch.randperm(29)]
    data = wrap(TensorDataset(torch.arange(29), labels))
    episodes, drawn = Episodes(data, classes=2, shots=3, queries=1, remember=5, apart=True), set()
    for _ in range(60):
        x, y, outer_x, outer_y = episodes.sample()
        assert torch.equal(labels[torch.cat([x, outer_x])], torch.cat([y, outer_y]))
        assert y.tolist() == outer_y[:2].repeat_interleave(3).tolist()
        assert len({*x.tolist(), *outer_x[:2].tolist()}) == 8
        assert min(y) >= 5 > max(outer_y[2:])
        drawn |= {*x.tolist(), *outer_x.tolist()}
    assert len(drawn) == 29
    same = Episodes(data, classes=1, shots=4, queries=0, remember=0).sample()
    assert torch.equal(same.x, same.outer_x)


@pytest.mark.parametrize("k", [None, 3])
@pytest.mark.parametrize(("head", "make"), [("adam", torch.optim.Adam), ("sgd", torch.optim.SGD)])
def test_online_heads_take_torchs_steps_and_go_on_from_a_state_dict(head, make, k):
    model, x, y = build("anml", k=k).double(), torch.randn(12, 4).double(), torch.arange(12) // 4
    first, second = model.online(3, head, 0.1), model.online(3, head, 0.1)
    layer = copy.deepcopy(first.head.layer).requires_grad_()
    optimizer = make(layer.parameters(), 0.1)
    for row, label in zip(x.split(1), y.split(1), strict=True):
        optimizer.zero_grad()
        cross_entropy(layer(model.encoder(row)), label).backward()
        optimizer.step()
    first.learn(DataLoader(TensorDataset(x[:7], y[:7]), 5))
    second.load_state_dict(first.state_dict())
    second.learn([(x[7:], y[7:])])
    torch.testing.assert_close(second(x), layer(model.encoder(x)))


def test_the_mean_head_and_activity_worked_by_hand():
    model = OML(nn.ReLU(), nn.Linear(3, 2))
    data = TensorDataset(torch.tensor([[2.0, 0, 0], [0, 5, -1], [3, 4, 0]]), torch.tensor([0, 0, 2]))
    learner = model.online(3, "mean")
    learner.learn(data)
    assert learner(torch.eye(3)[:1])[0].tolist() == pytest.approx([0.5**0.5, -math.inf, 0.6])
    assert model.activity(data) == pytest.approx((4 / 9, 1 / 3))


@pytest.mark.parametrize("k", [None, 3])
def test_both_phases_run_under_autocast(k):
    model, data = build("anml", k=k), TensorDataset(torch.eye(4).repeat(2, 1), torch.arange(8) % 4)
    with torch.autocast("cpu"):
        model.meta_train(Episodes(data, shots=1, queries=1), torch.optim.SGD(model.parameters(), 0.01), 2)
        for head in "adam", "sgd", "mean":
            (learner := model.online(4, head)).learn(data)
    assert learner.accuracy(data) == 1


def clusters(classes, each):
    """A class is a point in the first 6 dimensions. The other 10 are loud noise."""
    labels = torch.arange(classes).repeat_interleave(each)
    signal = torch.randn(classes, 6)[labels] + 0.1 * torch.randn(len(labels), 6)
    return torch.cat([signal, 1.5 * torch.randn(len(labels), 10)], 1), labels


@pytest.mark.parametrize("route", ["oml", "anml", "iid"])
def test_pretraining_beats_the_untrained_network_and_forgets_less_than_finetuning(route):
    background, (x, y) = TensorDataset(*clusters(60, 8)), clusters(10, 20)
    tasks = [TensorDataset(x[y == label][:10], y[y == label][:10]) for label in range(10)]
    test = TensorDataset(x[torch.arange(200) % 20 >= 10], y[::2])
    model = build(route, 16, 48, 60, inner_lr=0.1)

    def learned_in_a_row(learner, **options):
        for task in tasks:
            learner.learn(task, **options)
        return learner.accuracy(test)

    untrained = learned_in_a_row(model.online(10, "sgd", 0.01))
    network = nn.Sequential(copy.deepcopy(model.encoder), nn.Linear(48, 10))
    finetuned = learned_in_a_row(Continual(network), batch_size=2, lr=0.03)
    optimizer = torch.optim.Adam(model.parameters(), 0.02, fused=True)
    if route == "iid":
        model.pretrain(background, optimizer, 15, batch_size=32)
    else:
        model.meta_train(Episodes(background, classes=3, shots=1, queries=3, remember=24), optimizer, 150)
    assert learned_in_a_row(model.online(10, "sgd", 0.01)) > max(untrained, finetuned) + 0.2


def test_bad_arguments_are_named():
    data = TensorDataset(torch.randn(12, 4), torch.arange(12) // 2)
    model = build("oml")
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for error, message, call in [
        (ValueError, "rule must be one of", lambda: build("oml", rule="maml")),
        (ValueError, "inner_lr must be positive", lambda: build("anml", inner_lr=0)),
        (ValueError, "k must be between 1 and 6", lambda: build("oml", k=7)),
        (TypeError, "must be a WinnersLinear", lambda: OML(nn.ReLU(), nn.Linear(4, 2), k=2)),
        (TypeError, "head must be", lambda: OML(nn.ReLU(), nn.Sequential())),
        (
            ValueError,
            "gates of shape",
            lambda: ANML(nn.ReLU(), nn.Linear(4, 1), nn.Linear(4, 2))(data[:2][0]),
        ),
        (ValueError, "= 10 examples; class 0 has 2", lambda: Episodes(data)),
        (TypeError, "must be a Dataset", lambda: Episodes(DataLoader(data))),
        (ValueError, "integer label", lambda: Episodes(TensorDataset(torch.ones(3), torch.ones(3)))),
        (
            ValueError,
            "each of the 6",
            lambda: model.meta_train(Episodes(data, shots=1, queries=1), optimizer, 1),
        ),
        (ValueError, "head must be one of", lambda: model.online(3, "ridge")),
        (ValueError, "label below 3", lambda: model.online(3).learn(data)),
    ]:
        with pytest.raises(error, match=message):
            call()


def test_accuracy_refuses_labels_that_would_broadcast():
    with pytest.raises(ValueError, match="class numbers of shape"):
        build("oml").online(5).accuracy([(torch.randn(6, 4), torch.zeros(6, 1).long())])


def test_adam_counts_every_step_in_half_precision():
    classifier = build("oml").online(5).bfloat16()
    classifier.learn([(torch.randn(300, 4).bfloat16(), torch.randint(5, (300,)))])
    assert classifier.head.steps.tolist() == [300, 300]
