import copy
import pickle
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy, linear, mse_loss
from torch.nn.utils import prune

import sparsecl_kernels as sk
from sparsecl_kernels.methods import EWC, MAS, SI, Selfless
from sparsecl_kernels.methods.per_example import gradients as per_example


def measured(method, *batches):
    method.begin_task()
    method.end_task(list(batches))
    return method


def unit(weight):
    layer = nn.Linear(len(weight[0]), len(weight), bias=False)
    layer.weight.data = torch.tensor(weight)
    return layer


def test_mas_worked_by_hand():
    # The outputs are 3 and -1, so the gradients are 6 * (1, 1) and -2 * (1, -1), and must not cancel.
    method = measured(MAS(unit([[1.0, 2.0]])), (torch.tensor([[1.0, 1.0], [1.0, -1.0]]), torch.zeros(2)))
    assert method.importance["weight"].tolist() == [[4, 4]]


def test_ewc_worked_by_hand():
    # Both classes have probability 1/2, so the gradients are -+x/2.
    method = measured(
        EWC(unit([[0.0], [0.0]]), strength=2), (torch.tensor([[2.0], [4.0]]), torch.tensor([0, 1]))
    )
    assert method.importance["weight"].tolist() == [[2.5], [2.5]]
    method.model.weight.data[0] = 3
    assert method.penalty() == 2 * 2.5 * 9


def test_si_worked_by_hand():
    method = SI(unit([[0.0]]), strength=1, damping=1, criterion=mse_loss)
    optimizer = torch.optim.SGD(method.parameters(), 0.25)

    def step(target):
        optimizer.zero_grad()
        method.loss(torch.ones(1, 1), torch.full((1, 1), target)).backward()
        method.step(optimizer)
        return method.model.weight.item()

    method.begin_task()
    assert [step(4.0), step(4.0)] == [2, 3]  # gradients of -8 and -4
    method.end_task()
    assert method.importance["weight"] == (8 * 2 + 4 * 1) / (9 + 1)
    method.begin_task()
    assert [step(7.0), step(7.0)] == [5, 4]  # -8, then -4 and the penalty's 8
    method.end_task()
    assert method.importance["weight"] == 2 + (8 * 2 - 4 * 1) / (1 + 1)


class Custom(nn.Module):
    def __init__(self, forward, **modules):
        super().__init__()
        self.compute = forward
        for name, module in modules.items():
            setattr(self, name, module)

    def forward(self, x):
        return self.compute(self, x)


def chain(*modules):
    return nn.Sequential(*modules, nn.Flatten(), nn.LazyLinear(3))


def pruned():
    return prune.random_unstructured(nn.Linear(6, 5), "weight", 0.5)


def masked():
    return sk.nn.MaskedLinear.from_dense(nn.Linear(6, 5), torch.rand(5, 6) < 0.5)


def hooked():
    layer = nn.Linear(6, 5)
    layer.register_forward_hook(lambda module, inputs, output: 3 * output)
    return layer


ROWS, TOKENS, IMAGES = (6,), (4, 6), (2, 5, 5)  # 4 is also the size of a batch
ONE_PRODUCT = {
    "in place": (lambda: chain(nn.Linear(6, 5), nn.ReLU(True), nn.Dropout()), ROWS),
    "one token": (lambda: chain(nn.Linear(6, 5), nn.ReLU(True)), (1, 6)),
    "sparse": (
        lambda: chain(
            sk.nn.SparseLinear(6, 5, density=0.5), sk.nn.KWinners(5, 0.4), nn.Linear(5, 6), masked()
        ),
        ROWS,
    ),
    "hooked": (lambda: chain(hooked()), ROWS),
}
VECTORISED = {
    "tokens": (lambda: chain(nn.Linear(6, 5), nn.LayerNorm(5), nn.GELU()), TOKENS),
    "images": (lambda: chain(nn.Conv2d(2, 4, 3, groups=2), nn.BatchNorm2d(4), nn.ReLU(True)), IMAGES),
    "twice": (lambda: chain(shared := nn.Linear(6, 6), nn.Tanh(), shared), ROWS),
    "tied": (lambda: Custom(lambda m, x: linear(m.a(x).tanh(), m.a.weight.T), a=nn.Linear(6, 5)), ROWS),
    "table": (lambda: Custom(lambda m, x: x @ m.a(torch.eye(4)).T, a=nn.Linear(4, 6)), ROWS),
    "unused": (lambda: Custom(lambda m, x: m.a(x), a=nn.Linear(6, 3), b=nn.Linear(2, 2)), ROWS),
    "attention": (lambda: chain(nn.TransformerEncoderLayer(6, 2, 8, batch_first=True)), TOKENS),
    "pruned": (lambda: chain(pruned()), ROWS),
    "sparse tokens": (lambda: chain(sk.nn.SparseLinear(6, 6, density=0.5), masked()), TOKENS),
    "sparse images": (
        lambda: chain(sk.nn.SparseConv2d(2, 4, 3, density=0.5), sk.nn.KWinners2d(4, 0.3)),
        IMAGES,
    ),
}
LOOPED = {
    "branching": (
        lambda: Custom(lambda m, x: m.a(x if x.abs().sum() > 0 else -x), a=chain(nn.LayerNorm(6))),
        ROWS,
    ),
    "recurrent": (lambda: chain(Custom(lambda m, x: m.a(x)[0], a=nn.LSTM(6, 3, batch_first=True))), TOKENS),
}


@pytest.mark.parametrize("kind", [MAS, EWC, partial(EWC, criterion=nn.CrossEntropyLoss(label_smoothing=0.2))])
@pytest.mark.parametrize("name", [*ONE_PRODUCT, *VECTORISED, *LOOPED])
def test_importance_is_that_of_a_loop_over_the_examples(name, kind, monkeypatch):
    build, shape = (ONE_PRODUCT | VECTORISED | LOOPED)[name]
    model, x, y = build(), torch.randn(7, *shape), torch.randint(3, (7,))
    model(x)
    monkeypatch.setattr(per_example, "_ELEMENTS_AT_ONCE", 150)
    if name not in LOOPED:
        monkeypatch.delattr(per_example, "_gradients" if name in ONE_PRODUCT else "_one_by_one")
    method = measured(kind(model), (x[:4], y[:4]), (x[4:], y[4:]))
    assert model.training
    assert pickle.dumps(
        [getattr(each, "weight", None) for each in model.modules()]
    )  # nothing of vmap is left

    model.eval()
    expected = {name: torch.zeros_like(each) for name, each in model.named_parameters()}
    for example, label in zip(x.split(1), y.split(1), strict=True):
        score = model(example).square().sum() if kind is MAS else method.criterion(model(example), label)
        grads = torch.autograd.grad(score, list(model.parameters()), materialize_grads=True)
        for total, grad in zip(expected.values(), grads, strict=True):
            total += (grad.abs() if kind is MAS else grad.square()) / len(x)
    torch.testing.assert_close(method.importance, expected, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("anchors", ["latest", "each"])
def test_the_step_follows_the_sum_of_the_tasks_penalties(anchors):
    method, kept = MAS(nn.Linear(3, 2, bias=False), strength=0.3, decay=0.5, anchors=anchors), []
    weight, y = method.model.weight, torch.tensor([0, 1, 1, 0])
    for x in torch.randn(3, 4, 3):
        alone = measured(MAS(copy.deepcopy(method.model)), (x, y)).importance["weight"]
        kept = [(0.5 * importance, anchor) for importance, anchor in kept] + [
            (alone, weight.detach().clone())
        ]
        measured(method, (x, y))
        weight.data.normal_()
    penalty = sum(
        (each * (weight - (at if anchors == "each" else kept[-1][1])) ** 2).sum() for each, at in kept
    )
    expected = weight - torch.autograd.grad(cross_entropy(method(x), y) + 0.3 * penalty, weight)[0]
    method.begin_task()
    method.loss(x, y).backward()
    method.step(torch.optim.SGD([weight], 1))
    torch.testing.assert_close(weight, expected)


def test_training_past_the_penalty_is_refused():
    batch = torch.randn(4, 3), torch.tensor([0, 1, 1, 0])
    method = measured(EWC(nn.Linear(3, 2)), batch)
    method.begin_task()
    method.loss(*batch).backward()
    torch.optim.SGD(method.parameters(), 0.1).step()
    with pytest.raises(ValueError, match=r"call its step\(optimizer\)"):
        method.end_task([batch])
    method.penalty()
    with pytest.raises(ValueError, match="pass the task's"):
        method.end_task()
    with pytest.raises(ValueError, match="not finite"):
        method.end_task([(batch[0] * torch.nan, batch[1])])
    assert method.end_task([batch]) == 1


ACTIVITY = torch.tensor([[1.0, 2, 0], [0, 1, 3]])
NEAR = torch.e**-2  # neighbours, where the deviation is 3 / 6


@pytest.mark.parametrize(
    ("regulariser", "value"),
    [
        ("sni", 5),
        ("snid", 5),
        ("slni", 5 * NEAR),
        ("slnid", 5 * NEAR),
        ("l1", 3.5),
        ("decov", 0.25**2 + 2 * 0.75**2),
        ("none", 0),
    ],
)
def test_the_regularisers_worked_by_hand(regulariser, value):
    model = Custom(lambda m, x: m.a(x).relu(), a=unit(torch.eye(3).tolist()))
    method = Selfless(
        model, regulariser=regulariser, inhibition=2, criterion=lambda outputs, y: 0 * outputs.sum()
    )
    assert method.loss(ACTIVITY, None).item() == pytest.approx(2 * value)
    if value:
        activity = ACTIVITY.double().add(0.5).requires_grad_()
        assert torch.autograd.gradcheck(method.regularisation, activity)
        assert torch.autograd.gradgradcheck(method.regularisation, activity)
    assert method.active_shares([(ACTIVITY, torch.zeros(2))]) == [4 / 6]


@pytest.mark.parametrize(("discount", "exponents"), [("max", (3, 3)), ("sum", (4, 6))])
def test_the_discount_worked_by_hand(discount, exponents):
    model = nn.Sequential(unit(torch.eye(3).tolist()), nn.ReLU(True))
    method = Selfless(model, regulariser="snid", discount=discount, layers=[model[1]])
    assert method.regularisation(ACTIVITY) == 5
    measured(method, (ACTIVITY, torch.zeros(2)))  # the mean of 2h is (1, 3, 3)
    assert method.regularisation(ACTIVITY).item() == pytest.approx(
        2 * torch.e ** -exponents[0] + 3 * torch.e ** -exponents[1]
    )


@pytest.mark.parametrize("measure", ["mas", "ewc", "si"])
def test_inhibition_thins_the_channels_of_a_convolution(measure):
    data = [(torch.randn(16, *IMAGES), torch.randint(3, (16,)))]
    model, shares = nn.Sequential(nn.Conv2d(2, 6, 3), nn.ReLU(), nn.Flatten(), nn.Linear(54, 3)), []
    for inhibition in 0, 1:
        method = Selfless(copy.deepcopy(model), measure=measure, regulariser="snid", inhibition=inhibition)
        method.learn(data, epochs=15, lr=0.05)
        shares += method.active_shares(data)
    assert shares[1] < shares[0] / 2
    assert method.memory["units.0"].shape == (6,)


def test_l1_on_the_weights_pulls_them_to_zero():
    method = Selfless(unit([[1.0, -2.0]]), regulariser="l1-weights", inhibition=0.5, criterion=mse_loss)
    method.learn([(torch.zeros(1, 2), torch.zeros(1, 1))], optimizer=partial(torch.optim.SGD, lr=1))
    assert method.model.weight.tolist() == [[0.5, -1.5]]


def test_a_model_without_relus_must_name_its_layers():
    with pytest.raises(ValueError, match="calls no ReLU"):
        Selfless(nn.Linear(3, 2)).loss(ACTIVITY, torch.tensor([0, 1]))


@pytest.mark.parametrize("name", ["tied", "sparse"])
def test_a_task_can_be_learned_under_autocast(name):
    model, batch = (ONE_PRODUCT | VECTORISED)[name][0](), (torch.randn(64, 6), torch.randint(3, (64,)))
    model(batch[0])
    methods = [EWC(copy.deepcopy(model)) for _ in range(2)]
    for enabled, method in enumerate(methods):
        with torch.autocast("cpu", enabled=bool(enabled)):
            method.learn([batch], epochs=20, optimizer=partial(torch.optim.SGD, lr=0.3))
    torch.testing.assert_close(*(each.state_dict() for each in methods), rtol=0.05, atol=0.02)
