import pytest
import torch
from torch import nn
from torch.testing import assert_close

import sparsecl_kernels as sk
from sparsecl_kernels.functional import select_winners, wide_linear
from sparsecl_kernels.nn import TopKLinear, WideLinear, WinnersLinear


def some_winners(width, k=6, batch=4, **like):
    return select_winners(torch.randn(batch, width, **like), k)


def test_the_autoencoder_layers_are_linear_layers_and_a_selection(device):
    torch.manual_seed(1)
    dense = nn.Linear(9, 30, device=device)
    torch.manual_seed(1)
    encoder, decoder = TopKLinear(9, 30, k=4, device=device), WinnersLinear(30, 7, device=device)
    assert_close(encoder.state_dict(), dense.state_dict())
    x = torch.randn(5, 9, device=device)
    assert_close(decoder(encoder(x)), sk.functional.k_winners(dense(x), 4) @ decoder.weight + decoder.bias)

    dead = encoder(x).counts() == 0
    winners, revived = encoder(x, dead=dead, dead_k=2)
    assert winners.indices.equal(encoder(x).indices)
    assert_close(revived.to_dense(), sk.functional.k_winners(dense(x).masked_fill(~dead, -1e9), 2))


def test_sparsify_leaves_layers_of_winners_alone():
    model = sk.sparsify_(nn.Sequential(nn.Linear(4, 9), TopKLinear(9, 30, k=4), WinnersLinear(30, 7)), 0.5)
    assert [type(each) for each in model] == [sk.nn.SparseLinear, TopKLinear, WinnersLinear]


@pytest.mark.parametrize("trainable", [False, True])
def test_a_wide_layer_is_its_dense_copy_and_its_function(device, trainable):
    layer = WideLinear(40, 101, fan_out=12, trainable=trainable, seed=7, device=device)
    assert layer.mask.count() == 40 * 12
    layer.set_mask(torch.rand(40, 12) < 0.7)
    winners = some_winners(40, device=device)
    assert_close(layer(winners), layer.to_dense()(winners.to_dense()))
    assert_close(layer(winners), wide_linear(winners, 101, fan_out=12, seed=7, mask=layer.mask))


def test_each_unit_has_one_synapse_in_each_stripe():
    weight = WideLinear(33, 101, fan_out=12).to_dense().weight
    for stripe in range(12):
        own = weight[stripe * 101 // 12 : (stripe + 1) * 101 // 12]
        assert (own.count_nonzero(0) == 1).all()
        assert_close(own.abs().sum(0), torch.full((33,), 12**-0.5))


def test_a_frozen_layer_stores_a_bit_a_synapse():
    layer = WideLinear(4096, 1 << 30, fan_out=256)
    assert not list(layer.parameters())
    assert sum(each.nbytes for each in layer.buffers()) < 4096 * 256 / 8 + 64


def test_the_seed_follows_torch():
    seeds = []
    for seed in 1, 1, 2:
        torch.manual_seed(seed)
        seeds.append(int(WideLinear(3, 9, fan_out=2).seed))
    assert seeds[0] == seeds[1] != seeds[2]


@pytest.mark.parametrize("kind", [torch.optim.SparseAdam, torch.optim.SGD, torch.optim.Adagrad])
def test_sparse_gradients_train_only_the_rows_that_fired(kind):
    model = nn.Sequential(
        WideLinear(60, 500, fan_out=25, k=40, trainable=True, sparse_grad=True),
        WinnersLinear(500, 3, bias=False, sparse_grad=True),
    )
    winners, goal, before = some_winners(60), torch.randn(4, 3), model[0].values.detach().clone()
    optimizer, losses = kind(model.parameters(), lr=0.5 if kind is torch.optim.SGD else 0.02), []
    for _ in range(40):
        optimizer.zero_grad()
        losses.append((model(winners) - goal).square().mean())
        losses[-1].backward()
        with torch.sparse.check_sparse_tensor_invariants():
            optimizer.step()
    assert losses[-1] < 0.1 * losses[0]
    changed = (model[0].values != before).any(1)
    assert changed.any()
    assert not changed[winners.counts() == 0].any()


@pytest.mark.parametrize("wide", [False, True])
def test_sparse_gradients_under_autocast_and_compile(wide):
    layer = (
        WideLinear(60, 500, fan_out=25, trainable=True, sparse_grad=True)
        if wide
        else WinnersLinear(60, 5, sparse_grad=True)
    )
    winners, weight = some_winners(60), next(layer.parameters())
    want = torch.autograd.grad(layer(winners).sum(), weight)[0].to_dense()
    for run in torch.autocast("cpu")(layer.forward), torch.compile(layer, backend="aot_eager"):
        (grad,) = torch.autograd.grad(run(winners).sum(), weight)
        assert grad.is_sparse
        assert_close(grad.to_dense(), want, rtol=0.02, atol=0.02)


def test_loading_leaves_an_old_mask_as_it_was():
    layer, other = WideLinear(5, 9, fan_out=3), WideLinear(5, 9, fan_out=3)
    other.set_mask(torch.zeros(5, 3, dtype=torch.bool))
    mask = layer.mask
    layer.load_state_dict(other.state_dict())
    assert (mask.count(), layer.mask.count()) == (15, 0)


def test_a_state_dict_of_another_width_is_refused_whole():
    layer = WideLinear(5, 9, fan_out=3, seed=1)
    with pytest.raises(ValueError, match=r"cannot load the WideLinear.*out_features=9.*out_features=10"):
        layer.load_state_dict(WideLinear(5, 10, fan_out=3, seed=2).state_dict())
    assert layer.seed == 1


def test_changing_the_type_spares_the_seed():
    layer, winners = WideLinear(40, 99, fan_out=9, trainable=True), some_winners(40)
    want = layer(winners)
    assert_close(layer.type(torch.float64).float()(winners), want)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: TopKLinear(3, 4, k=5), ValueError, "k must be between 0 and 4"),
        (lambda: WinnersLinear(-1, 4), ValueError, "in_features must be at least 0"),
        (lambda: WideLinear(3, 4, fan_out=5), ValueError, "fan_out must be between 1 and 4"),
        (lambda: WideLinear(3, 4, fan_out=2, k=5), ValueError, "k must be between 0 and 4"),
        (lambda: WideLinear(3, 4, fan_out=2, sparse_grad=True), ValueError, "sparse_grad needs trainable"),
        (lambda: WideLinear(3, 4, fan_out=2)(torch.ones(3)), TypeError, "winners must be Winners"),
        (
            lambda: WideLinear(3, 4, fan_out=2)(some_winners(8)),
            ValueError,
            "winners must have width 3; got 8",
        ),
        (lambda: WideLinear(3, 4, fan_out=2).set_mask(torch.ones(4, 3) > 0), ValueError, r"shape \(3, 2\)"),
        (lambda: WideLinear(3, 4, fan_out=2).targets(torch.tensor([3])), IndexError, "below the width, 3"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()
