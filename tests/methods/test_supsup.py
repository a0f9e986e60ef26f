import copy
import math
import pickle

import pytest
import torch
from torch import nn
from torch.nn.functional import linear

import sparsecl_kernels as sk
from sparsecl_kernels.methods import ScoreTrainer, SupSup, TaskStream
from sparsecl_kernels.methods.supermasks import task_inference
from sparsecl_kernels.methods.supermasks.task_inference import MODES, Search
from sparsecl_kernels.nn import SupermaskConv2d, SupermaskLinear

from ..support import assert_rounded, exact
from .toys import CLASSES, RATES, WIDTH, batches, perceptron, sample, trained


def normalised():
    layers = SupermaskLinear(WIDTH, 48), nn.BatchNorm1d(48), nn.ReLU(), nn.Dropout(0.1)
    return nn.Sequential(*layers, SupermaskLinear(48, 20))


def convolutional():
    features = SupermaskConv2d(4, 12, 3, padding=1, density=0.5), nn.BatchNorm2d(12, affine=False), nn.ReLU()
    return nn.Sequential(nn.Unflatten(1, (4, 4, 4)), *features, nn.Flatten(), SupermaskLinear(192, 20))


class Branching(nn.Module):
    """vmap cannot run this."""

    def forward(self, x):
        return x if x.sum() < 1e9 else -x


@pytest.fixture(scope="module")
def supsup():
    torch.manual_seed(0)
    return trained(perceptron(), 40)


@pytest.mark.parametrize("objective", ["G", "H"])
@pytest.mark.parametrize("mode", MODES)
def test_every_mode_finds_the_task(supsup, mode, objective):
    found = [
        supsup.infer_task(sample(task, 8)[0], mode=mode, objective=objective) for task in range(0, 40, 4)
    ]
    assert found == list(range(0, 40, 4))


def test_heats_weigh_the_whole_batch(supsup, monkeypatch):
    monkeypatch.setattr(task_inference, "_PASSES_A_HEAT", 80)
    x = torch.cat([sample(31, 1)[0], sample(17, 30)[0]])
    assert (supsup.infer_task(x[:1]), supsup.infer_task(x)) == (31, 17)


def test_a_mixed_batch_gets_a_task_a_sample(supsup):
    tasks = torch.randint(40, (12,))
    x, labels = map(torch.cat, zip(*(sample(int(task), 1) for task in tasks), strict=True))
    assert torch.equal(supsup.infer_tasks(x), tasks)
    assert torch.equal(supsup(x, tasks).argmax(1), labels)
    alone = [supsup.infer_task(each[None], mode="one-shot") for each in x]
    assert supsup.infer_tasks(x, mode="one-shot").tolist() == alone
    assert supsup.infer_tasks(x[:0]).shape == (0,)


@pytest.mark.parametrize("objective", ["G", "H"])
def test_searches_follow_the_float_formulas(device, objective):
    with device:
        model = nn.Sequential(SupermaskLinear(20, 9), nn.ReLU(), SupermaskLinear(9, 6))
    x = torch.randn(2, 20, device=device)
    supsup, masks = SupSup(model, CLASSES), []
    search = Search(model, supsup._layers, CLASSES, objective)
    for task in range(5):
        supsup.begin_task()
        masks.append([layer.mask.to_bool().cpu() for layer in model[::2]])
        supsup.end_task()
        if task in (1, 4):  # twice, since the sum of the masks is kept between calls
            slopes = search.slopes(supsup._bank, x)

    def outputs(alpha):
        first, last = (
            exact(model[2 * i].weight_orig) * sum(a * m[i] for a, m in zip(alpha, masks, strict=True))
            for i in (0, 1)
        )
        return linear(linear(exact(x), first).relu(), last)

    alpha = torch.full((5,), 0.2, dtype=torch.float64, requires_grad=True)
    mixed, own = outputs(alpha), torch.stack([outputs(row) for row in torch.eye(5)], 1).softmax(-1)
    if objective == "G":
        value = (mixed.softmax(-1).detach() * mixed)[:, CLASSES:].sum(1)
        doubts = (own[..., CLASSES:].sum(-1) / own[..., :CLASSES].sum(-1)).log()
    else:
        value, doubts = (torch.special.entr(each).sum(-1) for each in (mixed.softmax(-1), own))
    assert_rounded(slopes, torch.autograd.grad(value.mean(), alpha)[0], scale=1)
    assert_rounded(search._doubts_at_once(supsup._bank, x), doubts)


@pytest.mark.parametrize(
    "build", [perceptron, normalised, convolutional, lambda: perceptron().append(Branching())]
)
def test_earlier_tasks_never_change_and_are_found(build):
    supsup, tests, before = SupSup(build(), CLASSES), [sample(task) for task in range(3)], []
    for task, (x, _) in enumerate(tests):
        supsup.train().begin_task()
        ScoreTrainer(supsup).fit(batches(task, 60), RATES)
        before.append(supsup.eval()(x))
        supsup.end_task()
    supsup.train()
    for task, (x, labels) in enumerate(tests):
        supsup(x + 5, task)
        assert torch.equal(supsup(x, task), before[task])
        assert torch.equal(supsup(x).argmax(1), labels)
        with torch.inference_mode():
            assert supsup.infer_task(x[:1].clone()) == supsup.infer_task(x.clone(), mode="binary") == task
    supsup(x.requires_grad_(), 0).sum().backward()  # nothing kept was made in inference mode
    assert all(module.training for module in supsup.modules())


def test_a_parameter_that_thaws_later_spares_the_earlier_tasks():
    model = perceptron().append(nn.Linear(20, 20).requires_grad_(False))
    supsup, x = trained(model, 1), sample(0)[0]
    before = supsup(x, 0)
    model.requires_grad_(True)
    supsup.begin_task()
    ScoreTrainer(supsup).fit(batches(1, 5), RATES)
    supsup.end_task()
    assert torch.equal(supsup(x, 0), before)


@pytest.mark.parametrize("rule", [{}, {"density": 0.5}])
def test_transfer_starts_from_the_majority_of_earlier_masks(rule):
    layer = SupermaskLinear(20, 10, **rule)
    supsup, votes = SupSup(layer, 3), 0
    for _ in range(3):
        supsup.begin_task()
        votes += layer.mask.to_bool().int()
        supsup.end_task()
    supsup.begin_task(transfer=True)
    kept = layer.mask.to_bool()
    assert votes[kept].min() >= votes[~kept].max()
    assert 0.3 < kept.float().mean() < 0.7


def test_state_moves_into_a_wrapper_with_any_number_of_tasks(tmp_path):
    source, x = trained(normalised(), 2), sample(1)[0]
    sk.save(source, tmp_path / "tasks")
    targets = [SupSup(normalised(), CLASSES), trained(normalised(), 3)]
    for target in targets:
        target.load_state_dict(source.state_dict())
    with torch.device("meta"):
        hollow = SupSup(normalised(), CLASSES)
    targets += [
        sk.load(hollow, tmp_path / "tasks"),
        copy.deepcopy(source),
        pickle.loads(pickle.dumps(source)),
    ]
    for target in targets:
        assert target.num_tasks == 2
        assert torch.equal(target(x), source(x, 1))
        assert target.add_task(source.task_state(0)) == 2
        assert torch.equal(target(x, 2), source(x, 0))
    assert_rounded(source(x, 1), copy.deepcopy(source).double()(x.double()))
    compiled = torch.compile(source.eval(), fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(x, 1), source(x, 1))


def test_a_stream_gets_a_mask_for_each_new_task_and_none_for_an_old_one():
    supsup = SupSup(perceptron(), CLASSES)
    stream = TaskStream(supsup, RATES)
    stream.feed(
        batch
        for task, steps in [(0, 75), (1, 45), (0, 9), (2, 60), (1, 3), (3, 50)]
        for batch in batches(task, steps)
    )
    stream.close()
    assert supsup.num_tasks == 4
    for task in range(4):
        x, labels = sample(task)
        assert torch.equal(supsup(x, task).argmax(1), labels)


def test_a_module_that_is_used_twice_keeps_its_own_parameters():
    norm = nn.LayerNorm(8)
    supsup, weight = SupSup(nn.Sequential(norm, SupermaskLinear(8, 8), norm), 3), norm.weight
    supsup.begin_task()
    supsup(torch.randn(2, 8), supsup.end_task())
    assert norm.weight is weight


def test_misuse_is_named(supsup):
    fresh, x = SupSup(perceptron(outputs=CLASSES), CLASSES), sample(0)[0]
    damaged = supsup.state_dict() | {"tasks.0.mask_words": supsup.state_dict()["tasks.0.mask_words"][:3]}
    for call, error, message in [
        (lambda: SupSup(nn.Linear(2, 2), 2), ValueError, "model must have a SupermaskLinear"),
        (fresh.end_task, ValueError, "no task is open"),
        (lambda: fresh(x), ValueError, "no finished task"),
        (lambda: supsup(x, 40), IndexError, "below 40"),
        (lambda: supsup(x, -1), IndexError, "at least 0"),
        (lambda: supsup.infer_task(x, mode="best"), ValueError, "mode must be one of"),
        (lambda: supsup.infer_task(x[0]), ValueError, "x must be a batch"),
        (lambda: supsup.infer_task(x[:0]), ValueError, "at least one sample"),
        (lambda: supsup.infer_task(x * math.nan), ValueError, "not finite"),
        (lambda: supsup.add_task({}), ValueError, "a task must hold"),
        (lambda: supsup.load_state_dict(damaged), ValueError, "one number of tasks"),
        (lambda: trained(fresh.model, 2).infer_task(x, objective="G"), ValueError, "more outputs than"),
        (lambda: [fresh.begin_task() for _ in range(2)], ValueError, "still open"),
        (lambda: fresh.model[0].freeze() and fresh.infer_task(x), ValueError, "was frozen after"),
    ]:
        with pytest.raises(error, match=message):
            call()
    assert supsup.num_tasks == 40
