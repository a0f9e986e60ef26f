import copy
import math

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import sparsecl_kernels as sk
from sparsecl_kernels.methods import SET, RigL, erk_, erk_densities
from sparsecl_kernels.nn import SparseConv2d, SparseLinear

pytestmark = pytest.mark.filterwarnings("ignore:Using padding=.same.")

STEPS = 4
SHARE = 0.3 * (1 + math.cos(math.pi / STEPS)) / 2  # at the first step
LAYERS = {
    "factors": (lambda: SparseLinear(40, 30, density=0.2), (4, 2, 40)),
    "matrix": (lambda: SparseLinear(40, 30, density=0.2), (50, 40)),
    "nearly full": (lambda: SparseLinear(40, 30, density=0.95), (4, 40)),
    "1-d": (lambda: sk.nn.SparseConv1d(6, 8, 4, padding="same", dilation=3, density=0.3), (4, 6, 12)),
    "convolution": (
        lambda: SparseConv2d(6, 8, 3, 2, 1, groups=2, padding_mode="reflect", density=0.3),
        (4, 6, 7, 7),
    ),
}


def loss_of(model, x):
    return model(x).tanh_().sum()


def largest(scores, k):
    return scores.flatten().argsort(descending=True, stable=True).argsort().view_as(scores) < k


def by_the_paper(layer, x):
    """The mask and weight after one rewiring, from the dense layer's gradient."""
    dense, mask = layer.to_dense().double(), layer.pattern.to_mask()
    dense(x.double()).tanh().sum().backward()
    weight, count = dense.weight.detach().flatten(1), round(SHARE * layer.pattern.nnz)
    kept = largest(weight.abs().masked_fill(~mask, -1), layer.pattern.nnz - count)
    mask = kept | largest(dense.weight.grad.flatten(1).abs().masked_fill(kept, -1), count)
    return mask, (weight * mask).float()


def assert_rewired_to(layer, mask, weight):
    assert layer.pattern.to_mask().equal(mask)
    assert layer.to_dense().weight.flatten(1).equal(weight)


@pytest.mark.parametrize("way", ["whole", "accumulated", "checkpointed"])
@pytest.mark.parametrize("name", LAYERS)
def test_rigl_makes_the_papers_choice(name, way):
    layer, x = LAYERS[name][0](), torch.randn(LAYERS[name][1])
    want, rigl = by_the_paper(layer, x), RigL(layer, STEPS, every=1)
    loss_of(copy.deepcopy(layer), x + 1).backward()  # a copy's gradient is its own
    reused = torch.empty_like(x.chunk(2)[0])
    for part in x.chunk(2) if way == "accumulated" else [x]:
        if way == "checkpointed":
            checkpoint(loss_of, layer, part, use_reentrant=False).backward()
        else:
            loss_of(layer, reused.copy_(part) if way == "accumulated" else part).backward()
    assert rigl.step()
    assert_rewired_to(layer, *want)


def test_rigl_sees_into_a_model_that_was_compiled_before_it():
    model, x = nn.Sequential(LAYERS["factors"][0]()), torch.randn(4, 40)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    loss_of(compiled, x).backward()
    rigl = RigL(compiled, STEPS, every=1)
    want = by_the_paper(model[0], x)
    loss_of(compiled, x).backward()
    rigl.step()
    assert_rewired_to(model[0], *want)
    torch.testing.assert_close(compiled(x), model[0].to_dense()(x))


def check_ranks_rewire_as_one_process(name):
    """Run by tests/integration/test_distributed.py. The ranks' batches differ in size."""
    torch.manual_seed(0)
    layer, x = LAYERS[name][0](), torch.randn(LAYERS[name][1])
    want, share = by_the_paper(layer, x), x.tensor_split([1])[dist.get_rank()]
    torch.manual_seed(dist.get_rank())
    rigl, wrapped = RigL(layer, STEPS, every=1), DistributedDataParallel(layer)
    loss_of(wrapped, share).backward()
    rigl.step()
    assert_rewired_to(layer, *want)
    SET(wrapped, STEPS, every=1).step()
    loss_of(wrapped, share).backward()
    masks = [None, None]
    dist.all_gather_object(masks, layer.pattern.to_mask())
    assert masks[0].equal(masks[1])
    assert not masks[0].equal(want[0])


@pytest.mark.parametrize("method", [RigL, SET])
def test_whole_blocks_move_and_those_at_an_edge_stay(method):
    layer = SparseLinear(42, 30, density=0.3, block=(4, 4))
    before, weight, rewiring = layer.pattern.to_mask(), layer.to_dense().weight, method(layer, STEPS, every=1)
    loss_of(layer, torch.randn(4, 42)).backward()
    rewiring.step()
    after = layer.pattern.to_mask()
    assert (layer.block, after.sum()) == ((4, 4), before.sum())
    assert after[28:].equal(before[28:])
    assert after[:, 40:].equal(before[:, 40:])
    sums = weight[:28, :40].abs().reshape(7, 4, 10, 4).sum((1, 3))
    dropped, stayed = ((before & each)[:28:4, :40:4] for each in (~after, after))
    assert sums[dropped].max() <= sums[sums > 0].quantile(SHARE + 0.05) < sums[stayed].max()


def regression(method, resume_at=None):
    """Each output depends on two of 60 inputs, and has room for six."""
    torch.manual_seed(0)
    inputs, truth = (
        torch.randn(90, 64, 60),
        torch.zeros(8, 60).scatter_(1, torch.rand(8, 60).argsort()[:, :2], 1),
    )

    def start():
        layer = SparseLinear(60, 8, density=0.1)
        return layer, torch.optim.SGD(layer.parameters(), 0.5, 0.5), method(layer, 70, every=10, fraction=0.6)

    parts, rewired = start(), []
    for step, x in enumerate(inputs, 1):
        layer, optimizer, rewiring = parts
        optimizer.zero_grad()
        (loss := (layer(x) - x @ truth.T).square().mean()).backward()
        optimizer.step()
        rewired += [step] * rewiring.step()
        if step == resume_at:
            states, parts = [each.state_dict() for each in parts], start()
            for part, state in zip(parts, states, strict=True):
                part.load_state_dict(state)
    assert rewired == [10, 20, 30, 40, 50, 60]
    assert layer.pattern.nnz == 48
    return loss.item()


def test_rigl_finds_the_weights_that_matter_and_resumes_exactly():
    loss = regression(RigL)
    assert loss < 0.01 < regression(SET)
    assert regression(RigL, resume_at=19) == loss


def test_a_layer_that_is_frozen_or_unused_or_overflowed_stays_as_it_is():
    layers = nn.ModuleList(SparseLinear(20, 20, density=0.2) for _ in range(4))
    layers[0].requires_grad_(False)
    before, rigl = [layer.pattern.to_mask() for layer in layers], RigL(layers, STEPS, every=1)
    x = torch.randn(3, 20, requires_grad=True)
    with torch.autocast("cpu"):
        (layers[0](x) + layers[2](x) * torch.inf + layers[3](x) * x).sum().backward()
    rigl.step()
    stayed = [layer.pattern.to_mask().equal(mask) for layer, mask in zip(layers, before, strict=True)]
    assert stayed == [True, True, True, False]


def test_erk_shares_weights_by_the_sum_of_a_layers_sides():
    shapes = [(16, 3, 3, 3), (64, 16, 3, 3), (500, 800), (10, 500)]
    densities = erk_densities(shapes, 0.1)
    counts = [density * math.prod(shape) for density, shape in zip(densities, shapes, strict=True)]
    assert sum(counts) == pytest.approx(0.1 * sum(map(math.prod, shapes)))
    assert densities[0] == densities[3] == 1
    assert counts[1] / 86 == pytest.approx(counts[2] / 1300)


def test_erk_swaps_the_layers_and_keeps_the_outputs_scale():
    model = nn.Sequential(
        nn.Conv2d(32, 64, 3), nn.Flatten(), nn.Linear(576, 500, bias=False), nn.Linear(500, 2)
    )
    x = torch.randn(50, 32, 5, 5)
    before = model[:3](x).std()
    erk_(model, 0.05)
    assert [type(layer) for layer in model] == [SparseConv2d, nn.Flatten, SparseLinear, nn.Linear]
    assert model[0].pattern.nnz + model[2].pattern.nnz + 1000 == pytest.approx(0.05 * 307_432, abs=1)
    assert 0.9 < model[:3](x).std() / before < 1.1


def test_every_projection_of_a_transformer_is_rewired():
    model = erk_(nn.TransformerEncoderLayer(16, 2, 32), 0.3)
    layers = [each for each in model.modules() if isinstance(each, SparseLinear)]
    assert sum(math.prod(each.matrix_shape) for each in layers) == 4 * 16 * 16 + 2 * 16 * 32
    before, rigl = [each.pattern.to_mask() for each in layers], RigL(model, STEPS, every=1)
    loss_of(model, torch.randn(5, 2, 16)).backward()
    rigl.step()
    assert not any(each.pattern.to_mask().equal(mask) for each, mask in zip(layers, before, strict=True))


def test_misuse_is_named():
    layer = SparseLinear(20, 20, density=0.2)
    with pytest.raises(ValueError, match="model must hold a sparse layer"):
        sk.methods.SET(nn.Linear(2, 2), 10)
    with pytest.raises(ValueError, match="erk_ takes dense layers"):
        erk_(nn.Sequential(layer), 0.1)
    rigl = RigL(nn.Sequential(layer), STEPS, every=1)
    (torch.randn(20) @ layer.weight).sum().backward()
    with pytest.raises(RuntimeError, match="did not see the gradient of 0"):
        rigl.step()
