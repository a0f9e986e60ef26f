"""Optimisers that were made before layers were swapped."""

import copy
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn.utils import prune
from torch.testing import assert_close

import sparsecl_kernels as sk

from .support import convnet, mlp


def conv1d():
    layer = pytest.importorskip("transformers.pytorch_utils").Conv1D
    return nn.Sequential(layer(30, 20), nn.Tanh(), layer(30, 30))


def step(model, optimizer, x):
    model(x).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()


def holds_exactly(optimizer, model):
    return {id(each) for each in optimizer.param_groups[0]["params"]} == set(map(id, model.parameters()))


@pytest.mark.parametrize("to", ["sparse", "masked"])
@pytest.mark.parametrize(
    ("build", "shape", "make"),
    [
        (mlp, (3, 20), partial(torch.optim.Adam, lr=0.01, fused=True)),
        (convnet, (2, 4, 9, 9), partial(torch.optim.SGD, lr=0.1, momentum=0.9)),
        (conv1d, (3, 20), partial(torch.optim.Adam, lr=0.01)),
    ],
)
def test_training_goes_on_as_if_the_dense_model_were_masked(build, shape, make, to):
    ours, x = build(), torch.randn(shape)
    dense = copy.deepcopy(ours)
    runs = [(model, make(model.parameters())) for model in (ours, dense)]
    for model, optimizer in runs:
        step(model, optimizer, x)
        model(x).square().mean().backward()  # a gradient that the swap must keep

    sk.sparsify_(ours, 0.2, to=to)
    pruned = sk.densify_(copy.deepcopy(ours))
    masks = {weight: kept != 0 for weight, kept in zip(dense.parameters(), pruned.parameters(), strict=True)}
    for change in None, None, sk.densify_:
        for weight, mask in masks.items():
            weight.data *= mask
        if change:
            assert_close(change(ours).state_dict(), dense.state_dict())
        for model, optimizer in runs:
            step(model, optimizer, x)
    assert holds_exactly(*runs[0][::-1])
    for (weight, mask), got in zip(masks.items(), ours.parameters(), strict=True):
        assert_close(got[mask], weight[mask])


def test_parameters_under_torchs_pruning_are_handed_over_and_left_whole():
    model = mlp()
    for name in "weight", "bias":
        prune.l1_unstructured(model[0], name, 0.9)
    optimizer, old = torch.optim.SGD(model.parameters(), 0.1), model[0].weight_orig
    before = old.clone()
    step(sk.sparsify_(model), optimizer, torch.randn(20))
    assert holds_exactly(optimizer, model)
    assert old.equal(before)


def test_factored_state_starts_afresh():
    model, x = mlp(), torch.randn(3, 20)
    optimizer = torch.optim.Adafactor(model.parameters())
    step(model, optimizer, x)
    step(sk.sparsify_(model, 0.2), optimizer, x)
    assert [optimizer.state[each]["step"] for each in model[0].parameters()] == [1, 2]


def test_load_hands_over_too(tmp_path):
    sk.save(sk.sparsify_(mlp(), 0.2), tmp_path / "file")
    model, x = mlp(), torch.randn(3, 20)
    optimizer = torch.optim.Adam(model.parameters())
    step(model, optimizer, x)
    before = sk.load(model, tmp_path / "file")[0].values.clone()
    step(model, optimizer, x)
    assert holds_exactly(optimizer, model)
    assert not model[0].values.equal(before)
