"""The interface that the continual methods share."""

import copy
import pickle
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, Subset, TensorDataset

import sparsecl_kernels as sk
from sparsecl_kernels.methods import CLNP, EWC, MAS, SI, Continual, Joint, Replay, Selfless

FEATURES, CLASSES = 12, 4
METHODS = {
    "finetune": Continual,
    "joint": Joint,
    "replay": partial(Replay, capacity=100),
    "ewc": partial(EWC, strength=1000),
    "si": partial(SI, strength=10),
    "mas": partial(MAS, strength=0.02),
    "selfless": partial(Selfless, strength=0.03),
    "clnp": partial(CLNP, recruits=12),
}


def task(number, count=256):
    generator = torch.Generator().manual_seed(number)
    centres = torch.randn(CLASSES, FEATURES, generator=generator)
    labels = torch.arange(count) % CLASSES
    return TensorDataset(centres[labels] + 0.8 * torch.randn(count, FEATURES, generator=generator), labels)


def built(name, heads=False):
    model = nn.Sequential(nn.Linear(FEATURES, 48), nn.ReLU(), nn.Linear(48, 48), nn.ReLU())
    last = nn.Linear(48, CLASSES)
    return METHODS[name](model, last) if heads else METHODS[name](model.append(last))


def first_task_after_three(name):
    torch.manual_seed(0)
    method = built(name)
    for number in range(3):
        assert method.learn(task(number), epochs=10, batch_size=64, lr=0.02) == number
        assert method.accuracy(task(number), number) > 0.8
    return method.accuracy(task(0), 0)


@pytest.fixture(scope="module")
def finetuned():
    return first_task_after_three("finetune")


@pytest.mark.parametrize("name", list(METHODS)[1:])
def test_it_forgets_less_than_finetuning(name, finetuned):
    assert first_task_after_three(name) > finetuned + 0.1


def own_loop(method, data):
    optimizer = torch.optim.SGD(method.task_parameters(), 0.05)
    for x, y in data:
        optimizer.zero_grad()
        method.loss(x, y).backward()
        method.step(optimizer)


def assert_same(one, other):
    torch.testing.assert_close(one.state_dict(), other.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("heads", [False, True])
@pytest.mark.parametrize("name", METHODS)
def test_a_fresh_wrapper_goes_on_from_a_saved_one_in_the_middle_of_a_task(name, heads, tmp_path):
    method, data = built(name, heads), [list(DataLoader(task(number, 64), 32)) for number in range(2)]
    method.learn(data[0])
    method.begin_task()
    own_loop(method, data[1])
    sk.save(method, tmp_path / "saved")
    loaded = sk.load(built(name, heads), tmp_path / "saved")
    if name == "joint":
        with pytest.raises(ValueError, match="remember"):
            own_loop(loaded, data[1])
        loaded.remember(data[0])
    for each in method, loaded:
        torch.manual_seed(0)
        own_loop(each, data[1])
        assert each.end_task(data[1]) == 1
    assert_same(method, loaded)
    x = data[0][0][0]
    for twin in loaded, copy.deepcopy(method), pickle.loads(pickle.dumps(method)):
        assert twin(x, 0).equal(method(x, 0))
    assert method.double()(x.double(), 0).dtype is torch.float64
    method.float().load_state_dict((fresh := built(name, heads)).state_dict())
    assert_same(method, fresh)


@pytest.mark.parametrize("name", ["finetune", "si", "mas"])
def test_learn_is_the_hooks_in_a_loop(name):
    method = built(name, heads=True)
    by_hand = copy.deepcopy(method)
    for number in range(2):
        data = list(DataLoader(task(number, 64), 16))
        torch.manual_seed(number)
        method.learn(data, optimizer=partial(torch.optim.SGD, lr=0.05), anneal=False)
        torch.manual_seed(number)
        by_hand.begin_task()
        own_loop(by_hand, data)
        by_hand.end_task(data)
    assert_same(method, by_hand)


class Stream(IterableDataset):
    def __iter__(self):
        return zip(*task(0, 50).tensors, strict=True)


@pytest.mark.parametrize(
    "data",
    [
        task(0, 50),
        Subset(task(0), range(50)),
        DataLoader(task(0, 50), 16),
        Stream(),
        DataLoader(Stream(), 16),
    ],
)
def test_an_epoch_sees_each_example_once(data):
    seen, method = [], built("finetune")
    method.model.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    method.learn(data, epochs=2, batch_size=16)
    assert list(map(len, seen)) == [16, 16, 16, 2] * 2
    assert len(torch.cat(seen[:4]).unique(dim=0)) == 50


def test_a_task_leaves_earlier_heads_alone_and_must_be_named():
    method, x = built("finetune", heads=True), torch.randn(2, FEATURES)
    method.learn(task(0))
    first = copy.deepcopy(method.heads[0])
    method.learn(task(1))
    assert_same(first, method.heads[0])
    assert method(x, 1).equal(method.heads[1](method.model(x)))
    with pytest.raises(ValueError, match="task must be given"):
        method(x)
    with pytest.raises(IndexError, match="below 2"):
        method(x, 2)


def test_a_head_that_the_optimiser_missed_is_noticed():
    method = built("finetune", heads=True)
    optimizer = torch.optim.SGD(method.parameters(), 0.1)
    method.learn(task(0, 16))
    method.begin_task()
    method.loss(*task(1).tensors).backward()
    method.step(optimizer)
    with pytest.raises(ValueError, match="after begin_task"):
        method.end_task()


@pytest.mark.cuda
@pytest.mark.parametrize("name", METHODS)
def test_a_gpu_learns_what_a_cpu_does(name):
    methods = [method := built(name).double(), copy.deepcopy(method).cuda()]
    for number in range(2):
        data = [(x.double(), y) for x, y in DataLoader(task(number), 64)]
        for each in methods:
            torch.manual_seed(number)
            each.learn(data, lr=0.01)
    torch.testing.assert_close(
        *(each.state_dict() for each in methods), check_device=False, rtol=1e-3, atol=1e-5
    )


def test_heads_that_were_made_sparse_load_too(tmp_path):
    method, x = built("finetune", heads=True), torch.randn(2, FEATURES)
    for number in range(2):
        method.learn(task(number, 16))
    sk.save(sk.sparsify_(method, 0.2), tmp_path / "saved")
    assert sk.load(built("finetune", heads=True), tmp_path / "saved")(x, 1).equal(method(x, 1))


def test_the_joint_loss_is_the_mean_over_the_tasks_so_far():
    method = Joint(nn.Linear(1, 1, bias=False), criterion=nn.functional.mse_loss)
    nn.init.ones_(method.model.weight)
    method.begin_task()
    method.end_task([(torch.tensor([[1.0]]), torch.tensor([[3.0]]))])
    method.begin_task()
    assert method.loss(torch.tensor([[2.0], [2.0]]), torch.tensor([[6.0], [6.0]])) == (4 + 16) / 2


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"data": iter([])}, TypeError, "more than once"),
        ({"data": []}, ValueError, "at least one example"),
        ({"data": task(0, 0)}, ValueError, "at least one example"),
        ({"data": list(task(0).tensors)}, TypeError, "pairs of tensors"),
        ({"data": [(torch.ones(2, 5), torch.ones(2).long())]}, RuntimeError, "shapes"),
        ({"epochs": 0}, ValueError, "epochs must be positive"),
        ({"batch_size": 0}, ValueError, "batch_size"),
        ({"optimizer": torch.optim.SGD([torch.ones(1)])}, TypeError, "optimizer must make"),
    ],
)
@pytest.mark.parametrize("name", ["si", "clnp"])
def test_a_mistake_is_named_and_loses_nothing(name, arguments, error, message):
    method = built(name, heads=True)
    method.learn(task(0, 16))
    before = copy.deepcopy(method)
    with pytest.raises(error, match=message):
        method.learn(**{"data": task(1)} | arguments)
    assert_same(method, before)
    assert method.learn(task(1, 16)) == 1


@pytest.mark.parametrize("name", ["ewc", "clnp"])
def test_loading_some_weights_or_casting_keeps_what_the_tasks_left(name):
    method = built(name)
    method.learn(task(0))
    kept = copy.deepcopy(method.memory.tensors)
    method.load_state_dict({"model.0.bias": torch.zeros(48)}, strict=False)
    method.type(torch.float64).float()
    torch.testing.assert_close(method.memory.tensors, kept, rtol=0, atol=0)


@pytest.mark.parametrize("midway", [False, True])
def test_a_layer_replaced_by_hand_is_not_left_unguarded(midway):
    method = built("ewc", heads=True)
    method.learn(task(0))
    if midway:
        method.begin_task()
    method.model[0] = nn.Sequential(nn.Linear(FEATURES, 48))
    with pytest.raises(ValueError, match=r"earlier tasks rely on 0\.weight"):
        method.end_task(task(1)) if midway else method.begin_task()
    assert len(method.heads) == 1 + midway


def test_joint_is_copied_in_a_task_and_goes_back_to_an_earlier_state():
    method = built("joint")
    method.learn(task(0))
    earlier = copy.deepcopy(method.state_dict())
    method.learn(task(1))
    method.begin_task()
    method.loss(*task(2).tensors)
    method = copy.deepcopy(method)
    method.load_state_dict(earlier)
    assert method.learn(task(1)) == 1


def test_a_frozen_backbone_keeps_its_statistics():
    backbone = nn.Sequential(nn.Linear(8, 6), nn.BatchNorm1d(6)).requires_grad_(False)
    method = Continual(backbone, nn.Sequential(nn.BatchNorm1d(6), nn.Linear(6, 4)))
    method.learn(TensorDataset(torch.randn(32, 8) + 3, torch.randint(4, (32,))))
    assert not backbone[1].running_mean.any()
    assert method.heads[0][0].running_mean.any()
