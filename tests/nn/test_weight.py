"""`weight` is the weight that a layer applies, to parents that read it and to code that writes it."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.nn.functional import linear
from torch.nn.utils import fuse_conv_bn_eval
from torch.testing import assert_close

import sparsecl_kernels as sk

SWAPS = {
    "sparse": lambda model: sk.sparsify_(model, 0.3),
    "masked": lambda model: sk.sparsify_(model, 0.3, to="masked"),
    "supermask": lambda model: halved(sk.methods.piggyback_(model)),
}


def halved(model):
    for scores in model.parameters():
        nn.init.normal_(scores)
    return model


@pytest.fixture(params=SWAPS)
def swap(request):
    return SWAPS[request.param]


@pytest.fixture
def layer(swap):
    return swap(nn.Sequential(nn.Linear(12, 8)))[0]


def applied(layer):
    with torch.no_grad():
        return (layer(torch.eye(12)) - layer.bias).T


class Identity(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad


@pytest.mark.parametrize("read", [lambda weight: weight, lambda weight: weight.T.T, Identity.apply])
def test_a_parent_that_reads_it_gets_the_layer_s_output_and_gradient(layer, read):
    x, trained = torch.randn(5, 12), next(layer.parameters())
    got, want = linear(x, read(layer.weight), layer.bias), layer(x)
    assert isinstance(layer, nn.Linear)
    assert_close(got, want)
    assert_close(*(torch.autograd.grad(each.square().sum(), trained) for each in (got, want)))


def test_a_compiled_parent_reads_it_too(layer):
    x = torch.randn(5, 12)
    parent = torch.compile(lambda x: linear(x, layer.weight, layer.bias), backend="aot_eager", fullgraph=True)
    assert_close(parent(x), layer(x))


@pytest.mark.parametrize(
    "write",
    [
        lambda layer: nn.init.constant_(layer.weight, 2),
        lambda layer: nn.init.zeros_(layer.weight),
        lambda layer: layer.weight.data.mul_(torch.arange(12)),
        lambda layer: layer.weight.data[2:].T.fill_(3),
        lambda layer: layer.weight.detach().__setitem__(1, 0),
        lambda layer: torch.mul(layer.weight.data, 2, out=layer.weight.data),
        lambda layer: setattr(layer.weight, "data", -layer.weight.data),
        lambda layer: setattr(layer, "weight", nn.Parameter(3 * layer.weight.data)),
    ],
)
def test_writes_reach_the_kept_entries(layer, write):
    dense, kept = layer.to_dense(), applied(layer) != 0
    write(layer), write(dense)
    assert_close(applied(layer), dense.weight * kept)


def test_a_write_through_an_old_view_keeps_what_came_between(layer):
    view, before = layer.weight.data, applied(layer)
    layer.weight.data.mul_(2)
    view.mul_(3)
    assert_close(applied(layer), 6 * before)


def test_a_write_that_would_be_lost_raises_and_changes_nothing(layer):
    before, delta = applied(layer), torch.randn(8, 12)
    with pytest.raises(ValueError, match="would be lost"):
        layer.weight.data += delta
    with pytest.raises(ValueError, match="would be lost"):
        layer.weight = nn.Parameter(delta)
    with pytest.raises(ValueError, match="read-only"):
        layer.weight.detach().numpy()[0] = 1
    assert applied(layer).equal(before)


def test_a_weight_that_was_replaced_can_be_put_back(layer):
    before, original = applied(layer), layer.weight
    layer.weight = nn.Parameter(torch.zeros(8, 12))
    assert not applied(layer).any()
    layer.weight = original
    assert applied(layer).equal(before)


def test_assigning_another_layer_s_weight_ties_the_two():
    first, second, third = (
        sk.nn.MaskedLinear(4, 4),
        sk.nn.MaskedLinear(4, 4),
        sk.nn.SparseLinear(4, 4, density=1),
    )
    second.weight = first.weight
    assert second.weight_orig is first.weight_orig
    with pytest.raises(ValueError, match="can share a weight"):
        third.weight = first.weight


@pytest.mark.parametrize("initialise", [nn.init.trunc_normal_, nn.init.orthogonal_, nn.init.xavier_normal_])
def test_an_initialiser_draws_the_kept_entries(layer, initialise):
    kept = applied(layer) != 0
    torch.manual_seed(1)
    initialise(layer.weight)
    torch.manual_seed(1)
    assert_close(applied(layer), initialise(torch.empty(8, 12)) * kept)


def test_held_data_follows_training():
    layer = sk.nn.SparseLinear(12, 8, density=0.3)
    held = layer.weight.data
    nn.init.ones_(layer.values)
    assert_close(held, applied(layer))


def test_a_masked_layer_refuses_a_dense_state_that_it_would_hide():
    layer, state = sk.nn.MaskedLinear(12, 8), nn.Linear(12, 8).state_dict()
    layer.load_state_dict(state, strict=False)
    layer.set_mask(torch.rand(8, 12) < 0.5)
    with pytest.raises(ValueError, match="would hide"):
        layer.load_state_dict(state, strict=False)


def test_seeded_weights_refuse_writes():
    with pytest.raises(ValueError, match="come from its seed"):
        nn.init.zeros_(sk.nn.SupermaskLinear(4, 4).weight)


@pytest.mark.parametrize("to", ["sparse", "masked"])
def test_a_batch_norm_folds_into_a_convolution(to):
    model, x = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4)), torch.randn(2, 3, 6, 6)
    SWAPS[to](model)(x)
    assert_close(fuse_conv_bn_eval(*model.eval())(x), model(x))


@pytest.mark.parametrize("to", ["sparse", "masked"])
def test_its_gradient_and_freezing_are_the_parameter_s(to):
    layer = SWAPS[to](nn.Sequential(nn.Linear(12, 8)))[0]
    layer(torch.ones(12)).sum().backward()
    assert layer.weight.grad.equal((applied(layer) != 0).float())
    layer.weight.grad.zero_()
    assert not next(layer.parameters()).grad.any()
    layer.weight.requires_grad = False
    assert [each.requires_grad for each in layer.parameters()] == [False, True]


@pytest.mark.parametrize(
    "copied",
    [
        copy.deepcopy,
        lambda weight: pickle.loads(pickle.dumps(weight)),
        lambda weight: nn.Parameter(weight.data),
        lambda weight: torch.as_tensor(weight.tolist()),
    ],
)
def test_a_copy_is_a_plain_tensor_of_its_own(layer, copied):
    before, weight = applied(layer), copied(layer.weight)
    assert type(weight) in (torch.Tensor, nn.Parameter)
    assert_close(weight, before)
    weight.data.zero_()
    assert applied(layer).equal(before)


def test_a_huge_layer_is_inspected_pruned_and_profiled_without_its_dense_form(monkeypatch):
    monkeypatch.setattr("sparsecl_kernels.profiling.profile._LARGEST_DENSE_BYTES", 1 << 22)
    model = nn.Sequential(sk.nn.SparseLinear(10**6, 10**5, density=2e-6))
    weight, largest = model[0].weight, model[0].values.abs().topk(10**5).values
    assert (weight.shape, weight.dtype, len(weight), weight.dim()) == (
        (10**5, 10**6),
        torch.float32,
        10**5,
        2,
    )
    assert sk.sparsify_(model, 1e-6)[0].values.abs().sort(descending=True).values.equal(largest)
    assert len(sk.methods.prune_and_rewind_(model, 1e-7)[0].values) == 10**4
    (row,) = sk.profile(model, torch.randn(10**6)).layers
    assert row.extrapolated
    assert row.dense_nbytes == pytest.approx(4e11, rel=1e-3)


def test_resetting_a_masked_layer_keeps_its_mask():
    layer = sk.nn.MaskedLinear(12, 8)
    layer.set_mask(mask := torch.rand(8, 12) < 0.3)
    layer.reset_parameters()
    assert layer.mask.to_bool().equal(mask)


def test_a_dense_layer_refuses_the_state_even_if_not_strict(layer):
    with pytest.raises(RuntimeError, match="size mismatch for weight"):
        nn.Linear(12, 8).load_state_dict(layer.state_dict(), strict=False)
