"""Averages of models are right where the patterns are equal, and right or refused where they differ."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.testing import assert_close

import sparsecl_kernels as sk

from ..integration.layers import LAYERS, every_device

DECAY = 0.9


def blended(mine, theirs):
    return DECAY * mine + (1 - DECAY) * theirs


def pairs(average, model):
    return zip(average.state_dict().values(), model.state_dict().values(), strict=True)


def in_place(average, model):
    for mine, theirs in pairs(average, model):
        mine.copy_(blended(mine, theirs))


def through_data(average, model):
    for mine, theirs in pairs(average, model):
        mine.data.copy_(blended(mine.data, theirs.data))


def floats_alone(average, model):
    for mine, theirs in pairs(average, model):
        if mine.is_floating_point():
            mine.lerp_(theirs, 1 - DECAY)


def integers_copied(average, model):
    for mine, theirs in pairs(average, model):
        mine.copy_(blended(mine, theirs) if mine.is_floating_point() else theirs)


def parameters_and_buffers(average, model):
    for mine, theirs in zip(
        *([*each.parameters(), *each.buffers()] for each in (average, model)), strict=True
    ):
        mine.data = blended(mine.data, theirs.data).to(mine.dtype)


def federated(average, model):
    theirs = model.state_dict()
    average.load_state_dict({key: blended(mine, theirs[key]) for key, mine in average.state_dict().items()})


def federated_from_zeros(average, model):
    total = {key: torch.zeros_like(each) for key, each in average.state_dict().items()}
    for share, client in (DECAY, average), (1 - DECAY, model):
        for key, each in client.state_dict().items():
            total[key] += (share * each).to(each.dtype)
    average.load_state_dict(total)


def federated_floats(average, model):
    theirs = {key: each for key, each in model.state_dict().items() if each.is_floating_point()}
    average.load_state_dict(
        {key: blended(average.state_dict()[key], theirs[key]) for key in theirs}, strict=False
    )


every_loop = pytest.mark.parametrize(
    "loop",
    [
        in_place,
        through_data,
        floats_alone,
        integers_copied,
        parameters_and_buffers,
        federated,
        federated_from_zeros,
        federated_floats,
    ],
)
PATTERNED = {
    "sparse": lambda: sk.nn.SparseLinear(400, 30, density=0.2),
    "masked": lambda: sk.sparsify_(nn.Sequential(nn.Linear(400, 30)), 0.2, to="masked"),
    "supermask": lambda: sk.nn.SupermaskLinear(400, 30).freeze(),
}
patterned = pytest.mark.parametrize("build", PATTERNED.values(), ids=PATTERNED)


def ema(model):
    average = AveragedModel(model, use_buffers=True, multi_avg_fn=get_ema_multi_avg_fn(DECAY))
    average.update_parameters(model)
    return average


@every_device
@pytest.mark.parametrize("name", LAYERS)
def test_the_average_of_a_model_with_itself_is_that_model(name, where):
    model, x = LAYERS[name].used(where).eval(), torch.randn(LAYERS[name].shape, device=where)
    averages, by_loop = [AveragedModel(model, use_buffers=True), ema(model)], copy.deepcopy(model)
    for _ in range(3):
        for average in averages:
            average.update_parameters(model)
        through_data(by_loop, model)
        federated(by_loop, model)
    for average in *averages, by_loop:
        assert_close(average(x), model(x))


@every_loop
@patterned
def test_with_equal_patterns_every_loop_is_right(build, loop):
    model, x = build(), torch.randn(5, 400)
    average = copy.deepcopy(model)
    want = average(x)
    for each in model.parameters():
        nn.init.normal_(each, std=0.1)
    for _ in range(3):
        loop(average, model)
        assert_close(average(x), want := blended(want, model(x)))


@every_loop
@patterned
def test_with_different_patterns_every_loop_is_refused(build, loop):
    model, average, x = build(), build(), torch.randn(5, 400)
    average(x)
    with pytest.raises((RuntimeError, ValueError), match=r"cannot load|another pattern"):  # noqa: PT012
        loop(average, model)
        average(x)
    average.load_state_dict(model.state_dict())
    assert_close(average(x), model(x))


def test_a_mixture_is_refused_when_compiled_saved_or_slight(tmp_path):
    model, average, x = PATTERNED["sparse"](), PATTERNED["sparse"](), torch.randn(400)
    compiled = torch.compile(average, backend="aot_eager", fullgraph=True)
    compiled(x)
    average.fingerprint.data.lerp_(model.fingerprint, 1e-6)
    with pytest.raises(RuntimeError, match="another pattern"):
        compiled(x)
    with pytest.raises(ValueError, match="another pattern"):
        model.load_state_dict(average.state_dict())
    with pytest.raises(RuntimeError, match="another pattern"):
        average.to_dense()


@patterned
def test_noise_on_every_float_is_no_mixture(build):
    model, x = build(), torch.randn(5, 400)
    want = model(x)
    noisy = {
        key: each + 1e-5 * torch.randn_like(each) if each.is_floating_point() else each
        for key, each in model.state_dict().items()
    }
    model.load_state_dict(noisy)
    assert_close(model(x), want, atol=1e-2, rtol=0)


def test_an_averaged_model_follows_a_changing_mask():
    model = sk.nn.MaskedLinear(40, 30, bias=False)
    want, average = model.weight_orig.detach().clone(), ema(model)
    for _ in range(3):
        model.set_mask(mask := torch.rand(30, 40) < 0.3)
        nn.init.normal_(model.weight_orig)
        average.update_parameters(model)
        want = blended(want, model.weight_orig.detach())
        assert_close(average(torch.eye(40)).T, want * mask)


def test_an_averaged_model_follows_rewiring():
    layer = sk.nn.SparseLinear(40, 30, bias=False, density=0.2)
    want, average = layer.weight.detach().clone(), ema(layer)
    for grown in 5, 50:
        absent = (~layer.pattern.to_mask()).nonzero()
        layer.rewire_(torch.rand(layer.pattern.nnz) < 0.8, absent[torch.randperm(len(absent))[:grown]].T)
        nn.init.normal_(layer.values)
        average.update_parameters(layer)
        want = blended(want, layer.weight.detach()) * layer.pattern.to_mask()
        assert_close(average(torch.eye(40)).T, want)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda each: pickle.loads(pickle.dumps(each))])
def test_a_copy_of_an_averaged_model_updates_itself(clone):
    model = sk.nn.SparseLinear(8, 8, density=0.5)
    first = AveragedModel(model, use_buffers=True)
    second = clone(first)
    second.update_parameters(model)
    assert (first.n_averaged, second.n_averaged) == (0, 1)


def test_an_edited_mask_loads_once_its_fingerprint_is_deleted():
    layer = sk.nn.MaskedLinear(8, 8)
    state = layer.state_dict()
    state["mask_words"][0] -= 1
    with pytest.raises(ValueError, match="delete the entry 'fingerprint'"):
        layer.load_state_dict(state)
    del state["fingerprint"]
    layer.load_state_dict(state)
    assert layer.mask.count() == 63
