import copy

import pytest
import torch
from torch.nn.functional import linear
from torch.testing import assert_close

import sparsecl_kernels as sk


def scores_of(layer, x):
    return linear(x, layer.weight, layer.bias)


def test_batch_topk_evaluates_with_the_running_mean_of_its_smallest_winners():
    layer, batches = sk.nn.BatchTopKLinear(8, 50, k=3, momentum=0.25), torch.randn(3, 20, 8)
    smallest = [scores_of(layer, x).flatten().topk(60).values[-1].detach() for x in batches]
    for x in batches:
        assert layer(x).lengths.sum() == 60
    assert_close(layer.threshold, smallest[0].lerp(smallest[1], 0.25).lerp(smallest[2], 0.25))

    before, scores = layer.threshold.clone(), scores_of(layer, x)
    assert_close(layer.eval()(x).to_dense(), scores * (scores > before))
    assert_close(layer(x[3]).to_dense(), layer(x).to_dense()[3])
    assert layer.threshold == before


@pytest.mark.parametrize("x", [torch.zeros(0, 8), torch.zeros(2, 8), torch.full((2, 8), torch.nan)])
def test_a_batch_without_finite_winners_leaves_the_threshold(x):
    layer = sk.nn.BatchTopKLinear(8, 50, bias=False, k=3)
    layer(torch.randn(20, 8))
    before = layer.threshold.clone()
    layer(x)
    assert layer.threshold == before > 0
    assert layer.bfloat16().threshold.equal(before)


def test_batch_topk_selects_among_dead_units_too():
    layer, x, dead = sk.nn.BatchTopKLinear(8, 50, k=3), torch.randn(20, 8), torch.arange(50) % 4 == 1
    winners, revived = layer(x, dead=dead, dead_k=5)
    assert_close(winners.to_dense(), layer(x).to_dense())
    among = scores_of(layer, x).where(dead, -torch.inf)
    assert_close(revived.to_dense(), among.where(among >= among.topk(5).values[:, -1:], 0).relu())


def test_jump_relu_has_the_papers_straight_through_gradients(device):
    layer, width = sk.nn.JumpReLULinear(8, 30, bandwidth=0.4, device=device), 0.4
    with torch.no_grad():
        layer.threshold.uniform_(0.2, 0.8)
    x, grad, grad_l0 = (torch.randn(shape, device=device) for shape in ((2, 9, 8), (2, 9, 30), (2, 9)))
    winners = layer(x)
    torch.autograd.backward([winners.to_dense(), layer.l0(winners)], [grad, grad_l0])

    twin = copy.deepcopy(layer)
    scores, threshold = scores_of(twin, x), layer.threshold.detach()
    fires, near = scores > threshold, (scores - threshold).abs() < width / 2
    assert_close(winners.to_dense(), scores * fires)
    assert_close(layer.l0(winners), fires.sum(-1).float())
    assert winners.counts().equal(fires.sum((0, 1)))
    assert_close(layer.weight.grad, torch.autograd.grad(scores * fires, twin.weight, grad)[0])
    assert_close(layer.threshold.grad, -(near * (threshold * grad + grad_l0[..., None])).sum((0, 1)) / width)
    with torch.no_grad():
        assert layer(x).lengths.equal(fires.sum(-1))


def test_a_negative_threshold_counts_as_zero_and_can_rise_again():
    layer, x = sk.nn.JumpReLULinear(8, 30, bandwidth=0.5), torch.randn(200, 8)
    with torch.no_grad():
        layer.threshold.fill_(-1)
        assert_close(layer(x).to_dense(), scores_of(layer, x).relu())
    assert_close((winners := layer(x)).to_dense(), scores_of(layer, x).relu())
    layer.l0(winners).mean().backward()
    assert (layer.threshold.grad < 0).all()


def test_the_l0_penalty_brings_the_count_to_a_target():
    layer = sk.nn.JumpReLULinear(8, 64, bandwidth=0.2)
    optimizer = torch.optim.Adam([layer.threshold], 0.03)
    for _ in range(80):
        l0 = layer.l0(layer(torch.randn(64, 8))).mean()
        optimizer.zero_grad()
        (l0 - 8).square().backward()
        optimizer.step()
    assert 5 < l0 < 11


@pytest.mark.filterwarnings("error:Dynamo")
def test_a_graph_that_breaks_at_the_encoder_does_not_trace_its_back_end():
    model = torch.nn.Sequential(sk.nn.BatchTopKLinear(8, 50, k=3), sk.nn.WinnersLinear(50, 8))
    x = torch.randn(6, 8)
    assert_close(torch.compile(model, backend="eager")(x), model(x))
