"""Averages of models must average weights, and never indices, bits or seeds."""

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


def by_averaged_model(**options):
    def start(model):
        average = AveragedModel(model, use_buffers=True, **options)
        average.update_parameters(model)
        return average.module, lambda: average.update_parameters(model)

    return start


def by_loop(step):
    def start(model):
        average = copy.deepcopy(model)
        return average, lambda: step(average, model)

    return start


def blend(mine, theirs):
    mine.copy_(DECAY * mine + (1 - DECAY) * theirs)


def blend_everything(average, model):
    for mine, theirs in zip(average.state_dict().values(), model.state_dict().values(), strict=True):
        blend(mine, theirs)


def blend_by_key(average, model):
    for key, mine in average.state_dict().items():
        blend(mine, model.state_dict()[key])


def blend_floats_and_copy_integers(average, model):
    for mine, theirs in zip(average.state_dict().values(), model.state_dict().values(), strict=True):
        blend(mine, theirs) if mine.is_floating_point() else mine.copy_(theirs)


ema = by_averaged_model(multi_avg_fn=get_ema_multi_avg_fn(DECAY))
every_ema = pytest.mark.parametrize(
    "start",
    [ema, by_loop(blend_everything), by_loop(blend_by_key), by_loop(blend_floats_and_copy_integers)],
    ids=["AveragedModel", "in pairs", "by key", "integers copied"],
)


@every_device
@pytest.mark.parametrize(
    "start", [by_averaged_model(), ema, by_loop(blend_everything)], ids=["swa", "ema", "loop"]
)
@pytest.mark.parametrize("name", LAYERS)
def test_the_average_of_a_model_with_itself_is_that_model(name, start, where):
    model, x = LAYERS[name].used(where).eval(), torch.randn(LAYERS[name].shape, device=where)
    average, update = start(model)
    for _ in range(3):
        update()
    assert_close(average(x), model(x))


@every_ema
def test_an_average_follows_a_changing_mask(start):
    model = nn.Sequential(sk.nn.MaskedLinear(40, 30, bias=False))
    want, (average, update) = model[0].weight.detach().clone(), start(model)
    for _ in range(3):
        mask = torch.rand(30, 40) < 0.3
        model[0].set_mask(mask)
        nn.init.normal_(model[0].weight)
        update()
        blend(want, model[0].weight.detach())
        assert_close(average(torch.eye(40)).T, want * mask)


def test_an_averaged_model_follows_rewiring():
    layer = sk.nn.SparseLinear(40, 30, bias=False, density=0.2)
    want, (average, update) = layer.weight.detach(), ema(layer)
    for grown in 5, 50:
        absent = (~layer.pattern.to_mask()).nonzero()
        layer.rewire_(torch.rand(layer.pattern.nnz) < 0.8, absent[torch.randperm(len(absent))[:grown]].T)
        nn.init.normal_(layer.values)
        update()
        want = (DECAY * want + (1 - DECAY) * layer.weight.detach()) * layer.pattern.to_mask()
        assert_close(average(torch.eye(40)).T, want)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda each: pickle.loads(pickle.dumps(each))])
def test_a_copy_of_an_averaged_model_updates_itself(clone):
    model = sk.nn.SparseLinear(8, 8, density=0.5)
    first = AveragedModel(model, use_buffers=True)
    second = clone(first)
    second.update_parameters(model)
    assert (first.n_averaged, second.n_averaged) == (0, 1)


def test_exact_writes_are_left_alone_beside_other_state_dicts():
    first, second, third = (sk.nn.WideLinear(40, 30, fan_out=8, seed=seed) for seed in (7, 20, 8))
    third.set_mask(torch.rand(40, 8) < 0.5)
    saved = copy.deepcopy(third.state_dict())
    held = [first.state_dict(), second.state_dict()]
    second.load_state_dict(saved)
    held.append(second.state_dict())
    held[-1]["mask_words"].copy_(~saved["mask_words"])
    held.clear()
    assert_close(second.state_dict(), saved | {"mask_words": ~saved["mask_words"]}, rtol=0, atol=0)
