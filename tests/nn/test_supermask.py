import copy
import math
import pickle

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.nn.functional import linear

import sparsecl_kernels as sk
from sparsecl_kernels.nn import SupermaskConv2d, SupermaskLinear
from sparsecl_kernels.profiling.profile import held_bytes

from ..support import DTYPES, assert_rounded, exact

KINDS = {
    "seeded": lambda **options: SupermaskLinear(37, 11, **options),
    "given": lambda **options: SupermaskLinear.from_dense(nn.Linear(37, 11, **options)),
    "frozen": lambda **options: KINDS["seeded"](**options).freeze(),
    "given and frozen": lambda **options: KINDS["given"](**options).freeze(),
}


def test_a_seed_always_gives_the_same_weights(device):
    """Philox's known answer for key and counter 0 begins with the word 0x6627e8d5."""
    weight = SupermaskLinear(8, 4, seed=0, device=device).weight_orig.flatten()
    assert weight.tolist() == [-0.5 if 0x6627E8D5 >> bit & 1 else 0.5 for bit in range(32)]
    negative = SupermaskConv2d(32, 50, 3, seed=2**40 + 7, device=device).weight_orig < 0
    assert sk.BitMask.from_bool(negative).words[[0, 1, 64, 256, 449]].tolist() == [
        871882489,
        1577213254,
        -185643367,
        -1334394503,
        -1527439163,
    ]


@pytest.mark.filterwarnings("error:.*batching rule")
def test_a_learning_layer_maps_over_inputs_and_carries_their_tangents():
    layer, (x, tangent) = SupermaskLinear(37, 11), torch.randn(2, 5, 37)
    torch.testing.assert_close(torch.vmap(layer)(x), layer(x))
    with forward_ad.dual_level():
        carried = forward_ad.unpack_dual(layer(forward_ad.make_dual(x, tangent))).tangent
    torch.testing.assert_close(carried, layer(tangent))


def test_seeds_follow_the_global_one():
    torch.manual_seed(1)
    first, second = SupermaskLinear(64, 64), SupermaskLinear(64, 64)
    torch.manual_seed(1)
    assert torch.equal(SupermaskLinear(64, 64).weight_orig, first.weight_orig)
    assert (first.weight_orig == second.weight_orig).float().mean().item() == pytest.approx(0.5, abs=0.03)
    assert [name for name, _ in first.named_parameters()] == ["scores"]


@pytest.mark.parametrize("rule", [{}, {"threshold": 0.2}, {"density": 0.3}])
def test_the_layer_is_a_masked_product_with_straight_through_scores(device, rule):
    layer, x = SupermaskLinear(37, 11, device=device, **rule), torch.randn(2, 3, 37, device=device)
    scores = exact(layer.scores)
    if "density" in rule:
        ranked = scores.abs()
        kept = ranked >= ranked.flatten().topk(round(0.3 * 37 * 11)).values[-1]
    else:
        ranked, kept = scores, scores >= rule.get("threshold", 0)
    assert 0.25 < kept.float().mean() < 0.6
    assert torch.equal(layer.mask.to_bool().cpu(), kept)
    assert_rounded(layer.weight_orig.abs(), torch.full((11, 37), math.sqrt(2 / 37)))
    got, want = layer(x), linear(exact(x), exact(layer.weight_orig) * (kept + ranked - ranked.detach()))
    assert_rounded(got, want)
    for out in got, want:
        out.square().sum().backward()
    assert_rounded(layer.scores.grad, scores.grad)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("kind", ["seeded", "given"])
def test_freezing_keeps_the_function_and_drops_the_scores(device, kind, dtype):
    layer = KINDS[kind](device=device, dtype=dtype)
    nn.init.normal_(layer.scores)
    x, dense = torch.randn(3, 37, device=device, dtype=dtype), layer.to_dense()
    assert layer.freeze() is layer
    assert not list(layer.parameters())
    assert torch.equal(layer.to_dense().weight, dense.weight)
    assert_rounded(layer(x), dense.cpu().double()(exact(x)))


def test_a_frozen_layer_holds_two_bits_a_weight_and_saves_one():
    layer = SupermaskLinear(256, 128).freeze()
    assert 0 < held_bytes(layer) - 256 * 128 // 4 < 700
    assert 0 < sum(each.nbytes for each in layer.state_dict().values()) - 256 * 128 // 8 < 400


def test_given_weights_start_as_the_dense_layer_or_its_largest():
    dense, x = nn.Linear(10, 6), torch.randn(4, 10)
    layer = SupermaskLinear.from_dense(dense, threshold=0.005)
    assert torch.equal(layer(x), dense(x))
    assert [name for name, _ in layer.named_parameters()] == ["scores"]
    kept = SupermaskLinear.from_dense(dense, density=0.5).mask.to_bool()
    assert dense.weight.abs()[kept].min() > dense.weight.abs()[~kept].max()


@pytest.mark.parametrize("into", KINDS)
@pytest.mark.parametrize("kind", KINDS)
def test_any_state_loads_into_any_layer_of_its_shape(kind, into):
    source, x = KINDS[kind](), torch.randn(3, 37)
    for target, assign in (KINDS[into](), False), (KINDS[into](device="meta"), True):
        target.load_state_dict(source.state_dict(), assign=assign)
        assert torch.equal(target(x), source(x))
        assert target.state_dict().keys() == source.state_dict().keys()


@pytest.mark.parametrize("kind", KINDS)
def test_copies_files_compile_and_export_keep_the_function(kind, tmp_path):
    model, x = nn.Sequential(KINDS[kind]()), torch.randn(3, 37)
    sk.save(model, tmp_path / "model")
    for other in (
        copy.deepcopy(model),
        pickle.loads(pickle.dumps(model)),
        sk.load(nn.Sequential(KINDS["seeded"](device="meta")), tmp_path / "model"),
        torch.compile(model, fullgraph=True, backend="aot_eager"),
        torch.export.export(model, (x,)).module(),
    ):
        assert torch.equal(other(x), model(x))


def test_a_meta_layer_can_be_materialised():
    layer = SupermaskLinear(8, 4, seed=3, device="meta").to_empty(device="cpu")
    layer.reset_parameters()
    assert torch.equal(layer.weight_orig, SupermaskLinear(8, 4, seed=3).weight_orig)


@pytest.mark.parametrize("kind", KINDS)
def test_products_follow_autocast_and_refuse_mixed_dtypes(kind):
    layer, x = KINDS[kind](), torch.randn(3, 37)
    with torch.autocast("cpu"):
        assert layer(x).dtype is torch.bfloat16
    with pytest.raises(TypeError, match="dtype"):
        layer(x.half())
    with pytest.raises(ValueError, match=r"x must have shape \(..., 37\)"):
        layer(x[:, 1:])
    assert layer.double()(x.double()).dtype is torch.float64


def test_convolutions_equal_their_dense_twins(device):
    geometry = {"stride": 2, "padding": 1, "groups": 2, "padding_mode": "reflect", "device": device}
    given, x = nn.Conv2d(4, 6, 3, **geometry), torch.randn(2, 4, 7, 8, device=device)
    for layer in SupermaskConv2d(4, 6, 3, **geometry), SupermaskConv2d.from_dense(given, density=0.5):
        twin = copy.deepcopy(given)
        twin.weight.data, twin.bias = (
            layer.weight_orig * layer.mask.to_bool(),
            given.bias if layer.bias is not None else None,
        )
        for each in layer, twin:
            each(x).square().sum().backward()
        assert_rounded(layer.scores.grad, twin.weight.grad * layer.weight_orig)
        for form in layer.to_dense(), layer.freeze():
            assert_rounded(form(x), twin(x))


def test_bad_input_is_named():
    with pytest.raises(ValueError, match="not both"):
        SupermaskLinear(3, 3, density=0.5, threshold=0.1)
    with pytest.raises(ValueError, match="seed must be between"):
        SupermaskLinear(3, 3, seed=-1)
    with pytest.raises(TypeError, match=r"must be a torch\.nn\.Conv2d"):
        SupermaskConv2d.from_dense(nn.Linear(2, 2))
    layer = SupermaskLinear(3, 3)
    with pytest.raises(ValueError, match=r"cannot load the SupermaskLinear: sizes must be \(3, 3\)"):
        layer.load_state_dict(SupermaskLinear(30, 3).freeze().state_dict())
    assert not layer.frozen
