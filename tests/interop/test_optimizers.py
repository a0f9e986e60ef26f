"""Optimisers that were made before layers were swapped."""

import copy
import gc
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn.utils import prune
from torch.testing import assert_close
from torch.utils.data import TensorDataset

import sparsecl_kernels as sk

from ..models.support import convnet, mlp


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


def test_parameters_under_torchs_pruning_stay_the_same_and_the_old_layer_stays_whole():
    model = mlp()
    for name in "weight", "bias":
        prune.l1_unstructured(model[0], name, 0.9)
    optimizer, old = torch.optim.SGD(model.parameters(), 0.1), model[0]
    before = old.weight_orig.clone()
    step(sk.sparsify_(model), optimizer, torch.randn(20))
    assert holds_exactly(optimizer, model)
    assert old.weight_orig.equal(before)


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


def rewire(layer, optimizer=None):
    """Moves a fifth of the weights, and returns the mask of those that stay."""
    before, keep = layer.pattern.to_mask(), torch.rand(len(layer.values)) > 0.2
    absent = (~before).nonzero()
    layer.rewire_(keep, absent[torch.randperm(len(absent))[: int((~keep).sum())]].T, optimizer)
    return before & layer.pattern.to_mask()


def spread(layer, entries):
    return torch.zeros(layer.weight_shape).masked_scatter(layer.pattern.to_mask(), entries)


@pytest.mark.parametrize("loaded", [False, True])
def test_adam_follows_rewirings_that_it_was_not_told_of(loaded):
    layer, x = sk.nn.SparseLinear(20, 30, density=0.3), torch.randn(3, 20)
    step(layer, optimizer := torch.optim.Adam(layer.parameters(), fused=True), x)
    if loaded:
        saved, optimizer = optimizer.state_dict(), torch.optim.Adam(layer.parameters(), fused=True)
        optimizer.load_state_dict(saved)
    want = spread(layer, optimizer.state[layer.values]["exp_avg"]) * rewire(layer)
    layer.rewire_(torch.arange(len(layer.values)) >= 7)
    step(layer, optimizer, 0 * x)
    assert_close(optimizer.state[layer.values]["exp_avg"], 0.9 * want[layer.pattern.to_mask()])


@pytest.mark.parametrize("model_first", [False, True])
def test_a_checkpoint_from_before_a_rewiring_is_not_moved_again(model_first):
    layer, x = sk.nn.SparseLinear(20, 30, density=0.3), torch.randn(3, 20)
    step(layer, optimizer := torch.optim.Adam(layer.parameters()), x)
    saved = [(each, copy.deepcopy(each.state_dict())) for each in (optimizer, layer)]
    want = optimizer.state[layer.values]["exp_avg"].clone()
    rewire(layer)
    for each, state in saved[::-1] if model_first else saved:
        each.load_state_dict(state)
    step(layer, optimizer, 0 * x)
    assert_close(optimizer.state[layer.values]["exp_avg"], 0.9 * want)


def test_a_list_of_parameters_stays_good_also_after_gc_freeze():
    model = mlp()
    parameters, optimizer = list(model.parameters()), torch.optim.SGD(model.parameters(), 0.1)
    gc.freeze()
    before = sk.sparsify_(model, 0.2)[0].values.detach().clone()
    gc.unfreeze()
    step(model, optimizer, torch.randn(3, 20))
    assert not model[0].values.equal(before)
    assert list(map(id, parameters)) == list(map(id, model.parameters()))


@pytest.mark.parametrize(
    "change", [lambda model: rewire(model[0]), lambda model: sk.sparsify_(model, 0.1), sk.densify_]
)
def test_a_change_between_forward_and_backward_raises(change):
    model = sk.sparsify_(mlp()[:1], 0.3)
    loss = model(torch.randn(3, 20)).sum()
    change(model)
    with pytest.raises(RuntimeError, match=r"between the forward|modified by an inplace"):
        loss.backward()


def test_muon_steps_as_on_the_masked_matrix():
    models, x = [mlp(), None], torch.randn(3, 20)
    models[1] = copy.deepcopy(models[0])
    for model, to in zip(models, ("sparse", "masked"), strict=True):
        step(model, optimizer := torch.optim.Muon([model[0].weight], 0.1), x)
        state = optimizer.state[model[0].weight]
        sk.sparsify_(model, 0.3, to=to)
        if to == "masked":
            state["momentum_buffer"] *= model[0].mask.to_bool()
        for _ in range(2):
            step(model, optimizer, x)
    assert_close(models[0](x), models[1](x))


def test_lbfgs_starts_afresh():
    model, x = mlp(), torch.randn(8, 20)
    optimizer = torch.optim.LBFGS(model.parameters(), max_iter=3, line_search_fn="strong_wolfe")

    def closure():
        optimizer.zero_grad()
        (loss := (model(x) - 1).square().mean()).backward()
        return loss

    optimizer.step(closure)
    sk.sparsify_(model, 0.3)
    assert optimizer.step(closure) > closure()


def test_a_fused_optimiser_refuses_a_state_of_another_size():
    sparse, dense, x = sk.sparsify_(mlp(), 0.2), mlp(), torch.randn(3, 20)
    first, second = (torch.optim.Adam(each.parameters(), fused=True) for each in (sparse, dense))
    step(sparse, first, x)
    second.load_state_dict(first.state_dict())
    with pytest.raises(ValueError, match="Adam holds a state of shape"):
        step(dense, second, x)


@pytest.mark.parametrize("kind", [sk.methods.EWC, sk.methods.MAS, sk.methods.SI])
def test_importances_follow_swaps_and_rewiring(kind):
    method = kind(mlp()[:1], nn.Linear(30, 4))
    data = TensorDataset(torch.randn(32, 20), torch.randint(4, (32,)))
    method.learn(data)
    want, method = method.importance["0.weight"], copy.deepcopy(method)
    layer = sk.sparsify_(sk.sparsify_(method.model, 0.5, to="masked"), 0.3)[0]
    assert_close(spread(layer, method.importance["0.values"]), want * layer.pattern.to_mask())
    want = want * rewire(layer)
    assert_close(spread(layer, method.importance["0.values"]), want)
    assert method.penalty() == 0
    assert method.learn(data) == 1


def trained_pair():
    layer = sk.nn.SparseLinear(20, 30, density=0.3)
    step(layer, optimizer := torch.optim.Adam(layer.parameters()), torch.randn(3, 20))
    return layer, optimizer


def moments_after_a_still_step(layer, optimizer):
    step(layer, optimizer, torch.zeros(20))
    return spread(layer, optimizer.state[layer.values]["exp_avg"]) / 0.9


def test_a_state_that_was_saved_after_a_rewiring_is_not_moved_again():
    layer, _ = trained_pair()
    rewire(layer)
    step(twin := copy.deepcopy(layer), theirs := torch.optim.Adam(twin.parameters()), torch.randn(20))
    (optimizer := torch.optim.Adam(layer.parameters())).load_state_dict(copy.deepcopy(theirs.state_dict()))
    assert_close(moments_after_a_still_step(layer, optimizer), moments_after_a_still_step(twin, theirs))


def test_a_state_of_an_unknown_pattern_starts_afresh():
    (_, theirs), (layer, optimizer) = trained_pair(), trained_pair()
    optimizer.load_state_dict(theirs.state_dict())
    with pytest.warns(UserWarning, match="another pattern"):
        assert not moments_after_a_still_step(layer, optimizer).any()


def test_a_compiled_step_follows():
    layer = sk.nn.SparseLinear(20, 30, density=0.3)
    optimizer = torch.optim.SGD(layer.parameters(), 0.1, momentum=0.9)
    compiled = torch.compile(lambda: optimizer.step(), backend="eager")
    layer(torch.randn(20)).sum().backward()
    compiled()
    want = spread(layer, optimizer.state[layer.values]["momentum_buffer"]) * rewire(layer)
    assert_close(spread(layer, optimizer.state[layer.values]["momentum_buffer"]), want)


def test_optimisers_that_have_never_been_seen_catch_up_and_so_do_their_checkpoints():
    """As in a process in which they stepped before the first sparse layer was built."""
    model, x = conv1d(), torch.randn(3, 20)
    step(model, seen := torch.optim.Adam(model.parameters()), x)
    saved = seen.state_dict()
    saved["param_groups"][0].pop("sparsecl_layouts", None)
    unseen = [torch.optim.Adam(model.parameters(), fused=True) for _ in range(2)]
    for optimizer in unseen:
        optimizer.load_state_dict(copy.deepcopy(saved))
    resumed = copy.deepcopy(sk.sparsify_(model, 0.3))
    unseen.append(torch.optim.Adam(resumed.parameters()))
    unseen[-1].load_state_dict(copy.deepcopy(saved))
    for optimizer, owner in zip(unseen, (model, model, resumed), strict=True):
        optimizer.step()
        assert_close(optimizer.state[owner[2].values], seen.state[model[2].values])
