"""DPF, SNIP and rewinding, on cases worked by hand."""

import math

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import sparsecl_kernels as sk
from sparsecl_kernels import methods


def chain(*weights):
    model = nn.Sequential()
    for weight in map(torch.tensor, weights):
        model.append(nn.Linear(weight.shape[1], weight.shape[0], bias=False))
        model[-1].weight.data = weight
    return model


def weights_of(model):
    return [layer.to_dense().weight.tolist() for layer in model]


def test_the_cubic_schedule():
    assert [methods.cubic_density(step, 4, 0.2) for step in (0, 2, 4, 9)] == pytest.approx([1, 0.3, 0.2, 0.2])


def test_dpf_lets_a_pruned_weight_return():
    model = chain([[4.0, -3.0, 2.0, 1.0]])
    optimizer = torch.optim.SGD(model.parameters(), 1.0)
    dpf = methods.DPF(model, 0.5, steps=1000, every=2)
    dpf.update(998)
    out = model(torch.tensor([1.0, 0.0, 0.0, -5.0]))
    assert out.item() == 4
    out.backward()
    optimizer.step()
    dpf.update(999)
    assert weights_of(model) == [[[3, -3, 0, 0]]]
    dpf.update(1000)
    model[0].weight.data[0, 2] = 9
    dpf.update(1002)  # too late
    assert weights_of(dpf.finish()) == [[[3, 0, 0, 6]]]
    assert isinstance(model[0], sk.nn.SparseLinear)


def test_dpf_finishes_at_its_density_under_one_threshold():
    model = methods.DPF(chain([[5.0, 1.0], [-6.0, 4.0]], [[2.0, 7.0]]), 2 / 3, steps=100).finish()
    assert weights_of(model) == [[[5, 0], [-6, 4]], [[0, 7]]]


@pytest.mark.parametrize(
    "prune",
    [
        lambda model, densest: methods.DPF(model, 0.5, steps=100, densest=densest).finish(),
        lambda model, densest: methods.prune_and_rewind_(model, 0.5, densest=densest),
    ],
)
def test_what_the_densest_layer_may_not_keep_goes_to_the_others(prune):
    weights = [[5.0, -8.0], [6.0, 7.0]], [[1.0, 4.0], [-3.0, 2.0]]
    assert weights_of(prune(chain(*weights), 0.75)) == [[[0, -8], [6, 7]], [[0, 4], [0, 0]]]
    assert weights_of(prune(chain(*weights), 0.5)) == [[[0, -8], [0, 7]], [[0, 4], [-3, 0]]]
    with pytest.raises(ValueError, match=r"densest must be between the density, 0\.5, and 1"):
        prune(chain(*weights), 0.25)


def test_snip_ranks_weight_times_summed_gradient():
    model = chain([[1.0, 2.0, 3.0, -4.0]])
    inputs = torch.tensor([[5.0, 9.0, 1.0, 1.0], [0.0, -9.0, 0.0, 0.0]])  # scores 5, 0, 3 and 4
    methods.snip_(model, 0.5, (model(x).sum() for x in inputs))
    assert weights_of(model) == [[[1, 0, 0, -4]]]
    assert model[0].values.grad is None


@pytest.mark.parametrize("factor", [0, math.nan])
def test_snip_refuses_a_loss_that_ranks_nothing(factor):
    model = chain([[1.0, 2.0]])
    with pytest.raises(ValueError, match="finite and not all zero"):
        methods.snip_(model, 0.5, model(torch.ones(2)).sum() * factor)
    assert type(model[0]) is nn.Linear


def test_a_repair_step_follows_the_gradient_of_the_norm():
    model = nn.Sequential(sk.nn.SparseConv2d(2, 3, 2, density=0.6))
    weight = model[0].weight.detach().clone().flatten(1).requires_grad_()
    (weight @ weight.T - torch.eye(3)).norm().backward()
    methods.repair_isometry_(model, steps=1, lr=0.1)
    assert_close(model[0].weight.flatten(1), weight - 0.1 * weight.grad * (weight != 0))


def test_the_repair_restores_what_pruning_took():
    def error(model):
        return (model[0].weight @ model[0].weight.T - torch.eye(8)).norm()

    model = methods.orthogonal_init_(nn.Sequential(nn.Linear(64, 8)))
    assert error(model) < 1e-5
    assert error(sk.sparsify_(model, 0.3)) > 0.5
    assert error(methods.repair_isometry_(model)) < 0.01


def test_rounds_and_rates():
    assert methods.pruning_rounds(0.512) == pytest.approx([0.8, 0.64, 0.512])
    assert methods.pruning_rounds(0.25, 2) == [0.5, 0.25]
    rates = [
        methods.retraining_rates([9, 5, 1], 2, each) for each in ("weights", "learning-rate", "fine-tune")
    ]
    assert rates == [[5, 1], [5, 1], [1, 1]]


def test_rewinding_masks_by_the_trained_weights_and_restores_the_early_ones():
    model = chain([[9.0, 8.0, 1.0, 2.0]]).append(nn.BatchNorm1d(1))
    start = methods.RewindPoint(model)
    model[0].weight.data = torch.tensor([[0.1, 3.0, -5.0, 4.0]])
    model[1].running_mean += 7
    methods.prune_and_rewind_(model, 0.75, start)
    assert (model[0].weight.tolist(), model[1].running_mean.item()) == ([[0, 8, 1, 2]], 0)
    model[0].values.data = torch.tensor([0.0, 0.0, 6.0])  # a survivor at 0 still outranks a pruned weight
    methods.prune_and_rewind_(model, 0.5, start)
    assert model[0].weight.tolist() == [[0, 8, 0, 2]]
    assert methods.prune_and_rewind_(model, 0.25)[0].weight.tolist() == [[0, 8, 0, 0]]


PRUNERS = {
    "dpf": lambda model, density: methods.DPF(model, density, 1).finish(),
    "rewind": methods.prune_and_rewind_,
    "snip": lambda model, density: methods.snip_(
        model, density, sum(p.square().sum() for p in model.parameters())
    ),
}


@pytest.mark.parametrize("prune", PRUNERS.values(), ids=PRUNERS)
def test_no_layer_is_left_empty(prune):
    model = chain([[5.0, 6.0], [7.0, 8.0]], [[0.25, -0.5]])
    with pytest.raises(ValueError, match="density must be above 0"):
        prune(model, 0)
    with pytest.warns(UserWarning, match="empty, so each keeps only its best: 1"):
        prune(model, 0.5)
    assert weights_of(model) == [[[0, 0], [7, 8]], [[0, -0.5]]]
