"""Every continual method, on the batches, models and loops that users have."""

import copy
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

import sparsecl_kernels as sk
from sparsecl_kernels import methods as M

from .test_continual import FEATURES, assert_same, own_loop, task

LAYERS = {
    "UCB": sk.nn.BayesianLinear,
    "UCBPrune": sk.nn.BayesianLinear,
    "Dendrites": partial(sk.nn.DendriticLinear, segments=2, context_features=FEATURES),
}
SHARING = ["Continual", "Joint", "Replay", "EWC", "SI", "MAS", "Selfless", "UCB", "Dendrites"]
ALL = [*SHARING, "UCBPrune", "CLNP", "SupSup"]


def built(name, classes=4, heads=True):
    torch.manual_seed(0)
    body = nn.Sequential(LAYERS.get(name, nn.Linear)(FEATURES, 32), nn.ReLU())
    last = (sk.nn.BayesianLinear if name == "UCB" else nn.Linear)(32, classes)
    if name == "SupSup":
        return M.SupSup(M.piggyback_(body).append(last), classes)
    kind = partial(getattr(M, name), **{"recruits": 8} if name == "CLNP" else {})
    return kind(body, last) if heads else kind(body.append(last))


def pairs(number, classes=range(4)):
    x, y = task(number, 96).tensors
    rows = torch.isin(y, torch.tensor(classes))
    return list(DataLoader(TensorDataset(x[rows], y[rows]), 24))


def learned(method, tasks, **options):
    for number, data in enumerate(tasks):
        torch.manual_seed(number)
        method.learn(data, data, **{"lr": 0.03} | options)
    return method


FORMS = {
    "triples": lambda x, y, task: (x, y, torch.full_like(y, task)),
    "an integer task": lambda x, y, task: [x, y, task],
    "mappings": lambda x, y, task: {"image": x, "label": y, "task": task},
    "the model's own name": lambda x, y, task: ({"input": x}, y),
}


@pytest.mark.parametrize("name", ALL)
def test_every_form_of_batch_teaches_the_same(name):
    expected = learned(built(name), [pairs(0), pairs(1)])
    for form in FORMS.values():
        data = [[form(*batch, number) for batch in pairs(number)] for number in range(2)]
        method = learned(built(name), data)
        assert_same(method, expected)
        assert method.accuracy(data[1], 1) == expected.accuracy(pairs(1), 1)


@pytest.mark.parametrize("name", ["MAS", "SupSup"])
def test_batches_that_carry_their_tasks_are_scored_under_them_and_checked(name):
    method = learned(built(name), [pairs(0), pairs(1)], epochs=5)
    (x, y), tasks = map(torch.cat, zip(pairs(0)[0], pairs(1)[0], strict=True)), torch.arange(48) // 24
    apart = [method.accuracy(pairs(number)[:1], number) for number in range(2)]
    assert method.accuracy(TensorDataset(x, y, tasks)) == pytest.approx(sum(apart) / 2)
    assert method.accuracy([(x, y, tasks)], task=0) == method.accuracy([(x, y)], 0) < min(apart)
    before = copy.deepcopy(method)
    with pytest.raises(ValueError, match="a batch of task 0 came while task 2 is learned"):
        method.learn([(x, y, tasks)])
    assert_same(method, before)


def test_one_shared_classifier_ignores_the_task_numbers():
    method = learned(built("SI", heads=False), [[(x, y, 0) for x, y in pairs(each)] for each in range(2)])
    assert_same(method, learned(built("SI", heads=False), [pairs(0), pairs(1)]))


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        ({"image": torch.ones(2, FEATURES)}, "must name its targets labels or"),
        ({"image": torch.ones(FEATURES), "label": torch.tensor(1)}, "must give batches"),
        ((*pairs(0)[0], torch.zeros(24)), "task must be an integer, or one for each"),
        ((*pairs(0)[0], "first"), "task must be an integer"),
    ],
)
def test_a_malformed_batch_is_named(batch, message):
    with pytest.raises((ValueError, TypeError), match=message):
        built("Continual").learn([batch])


def bert(name):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=9, max_position_embeddings=6, hidden_act="relu", **sizes)
    torch.manual_seed(0)
    if name == "Replay":
        return M.Replay(transformers.BertModel(config), nn.Linear(8, 2), capacity=9)
    model = transformers.BertForSequenceClassification(config)
    if name == "SupSup":
        return M.SupSup(M.piggyback_(model, filter_fn=lambda _, name: name != "classifier"), 2)
    return getattr(M, name)(model)


def texts(classes, length=5):
    labels, padded = torch.arange(6) % classes, torch.arange(length) < torch.randint(2, 6, (6, 1))
    return {"input_ids": torch.randint(9, (6, length)), "attention_mask": padded.long(), "labels": labels}


@pytest.mark.parametrize("name", ["Joint", "Replay", "EWC", "Selfless", "SupSup"])
def test_a_hugging_face_model_learns_grows_and_reloads(name, tmp_path):
    method, first, second = bert(name), texts(2), texts(3, 5 if name == "Replay" else 6)
    method.learn([first], lr=0.01)
    method.begin_task(num_classes=3)
    optimizer = method.optimizer(0.01)
    method.loss(second).backward()
    method.step(optimizer)
    method.end_task([second])
    sk.save(method, tmp_path / "saved")
    loaded, labels = sk.load(bert(name), tmp_path / "saved").eval(), second.pop("labels")
    logits, again = (getattr(out := each(**second, task=1), "logits", out) for each in (method, loaded))
    assert logits.shape == (6, 3)
    assert again.equal(logits)
    assert loaded.accuracy([(second, labels)], 1) == (logits.argmax(1) == labels).double().mean()


def test_importances_from_named_inputs_are_each_examples_own():
    method, batch = bert("EWC").double(), texts(2)
    method.learn([batch])
    weights, squares = dict(method.model.named_parameters()), dict.fromkeys(method.importance, 0)
    for row in range(6):
        loss = method.model(**{name: each[row : row + 1] for name, each in batch.items()}).loss
        for name, grad in zip(weights, torch.autograd.grad(loss, list(weights.values())), strict=True):
            squares[name] += grad.square() / 6
    assert_close(method.importance, squares)


@pytest.mark.parametrize("name", ALL)
def test_a_scaler_changes_no_step(name):
    scaler = torch.amp.GradScaler("cpu", growth_interval=3)
    method = learned(built(name), [pairs(0), pairs(1)], scaler=scaler)
    assert scaler.get_scale() > 2**16
    assert_close(method.state_dict(), learned(built(name), [pairs(0), pairs(1)]).state_dict())


@pytest.mark.parametrize("clipped", [False, True])
def test_a_step_that_overflows_is_skipped_whole(clipped):
    method, scaler = learned(built("SI"), [pairs(0)]), torch.amp.GradScaler("cpu", init_scale=2.0**22)
    method.begin_task()
    optimizer, moved = method.optimizer(0.01), []
    for x, y in pairs(1) * 3:
        before = copy.deepcopy(method.state_dict())
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16):
            loss = method.loss(x, y)
        scaler.scale(loss).backward()
        if clipped:
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(method.task_parameters(), 1)
        method.step(optimizer, scaler)
        scale = scaler.get_scale()
        scaler.update()
        moved.append(not all(each.equal(before[key]) for key, each in method.state_dict().items()))
        assert moved[-1] == (scaler.get_scale() == scale)
    assert (moved[0], moved[-1], method.end_task()) == (False, True, 1)


@pytest.mark.parametrize("name", ALL)
def test_tasks_differ_in_their_classes_and_reload(name, tmp_path):
    method, sizes, x = built(name, classes=2), (2, 4, 3), torch.randn(6, FEATURES)
    firsts = []
    for number, size in enumerate(sizes):
        data = pairs(number, range(size))
        method.learn(data, data, num_classes=size, epochs=15, lr=0.03)
        assert method.accuracy(data, number) > 0.7
        firsts.append(method(x, 0)[:, :2])
    sk.save(method, tmp_path / "saved")
    loaded, fresh = sk.load(built(name, classes=2), tmp_path / "saved").eval(), built(name, classes=2).eval()
    fresh.load_state_dict(method.state_dict())
    for number, size in enumerate(sizes):
        assert method(x, number).shape[1] == (4 if name == "SupSup" else size)
        assert loaded(x, number).equal(method(x, number))
        assert fresh(x, number).equal(method(x, number))
    mixed = method(x, torch.arange(6) % 3)
    assert_close(mixed[2::3, :3], method(x, 2)[2::3, :3])
    assert (mixed[::3].softmax(1)[:, 2:] == 0).all()
    if name in ("SupSup", "CLNP", "UCBPrune"):
        assert_close(firsts[0], firsts[-1])


@pytest.mark.parametrize("name", SHARING)
def test_a_shared_classifier_grows_and_keeps_its_rows(name, tmp_path):
    method, x = learned(built(name, 2, heads=False), [pairs(0, [0, 1])]), torch.randn(5, FEATURES)
    before, later = method(x, 0), pairs(0, [2, 3])
    untouched = copy.deepcopy(method)
    with pytest.raises(IndexError, match="out of bounds"):
        method.learn(later, num_classes=3)
    assert_same(method, untouched)
    method.begin_task(later, num_classes=4)
    assert_close(method(x, 0)[:, :2], before)
    sk.save(method, tmp_path / "saved")
    loaded = sk.load(built(name, 2, heads=False), tmp_path / "saved").eval()
    if name == "Joint":
        loaded.remember(pairs(0, [0, 1]))
    for each in method, loaded:
        torch.manual_seed(0)
        own_loop(each, later)
        each.end_task(later)
    assert_same(method, loaded)
    assert loaded(x).shape == (5, 4)


@pytest.mark.parametrize("by_hand", [False, True])
def test_new_classes_are_free_to_move_and_old_ones_are_held(by_hand):
    method = learned(built("MAS", 2, heads=False), [pairs(0, [0, 1])])
    old = method.importance["2.weight"].clone()
    if by_hand:
        small, method.model[2] = method.model[2], nn.Linear(32, 5)
        method.model[2].weight.data[:2], method.model[2].bias.data[:2] = small.weight, small.bias
    method.begin_task(num_classes=None if by_hand else 5)
    assert method.importance["2.weight"].equal(torch.cat([old, torch.zeros(3, 32)]))
    assert method.penalty() == 0


def test_importance_may_be_measured_on_the_first_batches_alone():
    limited, whole = built("Selfless"), built("Selfless")
    limited.measured_batches = 2
    for method, data in (limited, pairs(0)), (whole, pairs(0)[:2]):
        method.begin_task()
        method.end_task(data)
    assert_same(limited, whole)


def test_what_cannot_grow_says_so():
    sparse, masks = built("Continual", heads=False), M.SupSup(sk.nn.SupermaskLinear(FEATURES, 6), 4)
    sk.sparsify_(sparse.model, 0.3)
    for method, message in [
        (learned(built("UCBPrune", heads=False), [pairs(0)]), "build it with a head"),
        (sparse, "must be a plain"),
        (masks, "at most 6"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            method.begin_task(pairs(1), num_classes=7)
        assert not method.task_is_open
    masks.begin_task(num_classes=5)
    (fresh := M.SupSup(sk.nn.SupermaskLinear(FEATURES, 6), 4)).load_state_dict(masks.state_dict())
    assert fresh.num_classes == 5


def test_transfer_can_learn_a_class_that_the_last_task_lacked():
    method = learned(built("SupSup", classes=2), [pairs(0, [0, 1])])
    method.transfer = True
    method.learn(pairs(0), num_classes=4, epochs=10, lr=0.03)
    assert method.accuracy(pairs(0, [2, 3]), 1) > 0.8


def test_a_finished_task_is_normalised_by_its_own_statistics(tmp_path):
    def network():
        return M.Continual(nn.BatchNorm1d(FEATURES, affine=False), nn.Linear(FEATURES, 4))

    method, x = learned(network(), [pairs(0)], epochs=10), pairs(0)[0][0]
    shared, expected = copy.deepcopy(method), method(x, 0)
    shared.statistics_by_task = False
    for each in method, shared:
        each.learn([(3 * x + 5, y) for x, y in pairs(1)], epochs=10)
    sk.save(method, tmp_path / "saved")
    for each in method.train(), sk.load(network(), tmp_path / "saved"), method:
        assert each(x, 0).equal(expected)
    assert not shared(x, 0).allclose(expected, atol=0.1)
    assert method(x, 1).equal(method.heads[1](method.model.eval()(x)))


def test_the_buffer_is_a_bounded_uniform_sample_of_all_tasks():
    method = M.Replay(nn.Linear(1, 2), capacity=300)
    for rows in torch.arange(4000).split([1000, 3000]):
        method.begin_task()
        method.end_task(list(DataLoader(TensorDataset(rows[:, None].float(), rows % 2), 500)))
    kept = method.memory["buffer.inputs._"][:, 0].long()
    assert method.num_stored == len(kept.unique()) == 300
    assert method.memory["buffer.targets"].equal(kept % 2)
    assert method.memory["buffer.tasks"].equal((kept >= 1000).long())
    assert ((kept // 1000).bincount() - 75).abs().max() < 25


def test_the_replayed_half_of_the_loss_goes_through_each_examples_own_head():
    method, (first, second, third) = built("Replay"), (pairs(number)[0] for number in range(3))
    learned(method, [[(first[0][:6], first[1][:6])], [(second[0][:18], second[1][:18])]]).begin_task()
    losses = [
        cross_entropy(method(x[:count], number), y[:count])
        for number, (count, (x, y)) in enumerate([(6, first), (18, second), (24, third)])
    ]
    assert_close(method.loss(*third), (losses[0] / 4 + losses[1] * 3 / 4 + losses[2]) / 2)
    with pytest.raises(ValueError, match="examples of one shape"):
        method.loss(third[0][:, None], third[1])


def test_replay_keeps_the_classes_that_finetuning_loses():
    scores = []
    for name in "Continual", "Replay":
        method = learned(built(name, 2, heads=False), [pairs(0, [0, 1])], epochs=20)
        method.learn(pairs(0, [2, 3]), num_classes=4, epochs=40, lr=0.03)
        scores.append(method.accuracy(pairs(0, [0, 1])))
    assert scores[0] < 0.5 < 0.85 < scores[1]
