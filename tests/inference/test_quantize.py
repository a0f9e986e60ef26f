import copy

import pytest
import torch
from torch import nn
from torch.nn.utils import prune

import sparsecl_kernels as sk
from sparsecl_kernels.nn.quantized import QuantizedConv2d, QuantizedEmbedding, QuantizedLinear

from .support import Custom, error


def mlp(width=128):
    return nn.Sequential(
        nn.Linear(width, width), nn.LayerNorm(width), nn.Linear(width, width), nn.Linear(width, 2)
    )


@torch.no_grad()
def test_it_takes_sparse_layers_and_large_dense_ones_and_stays_close(device):
    model = nn.Sequential(
        nn.Conv2d(3, 32, 3, padding="same", padding_mode="reflect"),
        nn.Conv2d(32, 32, 3, groups=32),
        nn.Conv2d(32, 16, 3, stride=2),
        nn.Flatten(),
        *mlp(64),
    ).to(device)
    sk.sparsify_(model, 0.5, filter_fn=lambda layer, name: name == "0")
    sk.sparsify_(model, 0.5, to="masked", filter_fn=lambda layer, name: name == "4")
    prune.l1_unstructured(model[6], "weight", 0.8)
    x = torch.randn(3, 3, 8, 8, device=device)
    expected = model[:7](x)
    assert sk.quantize_(model) is model
    kinds = [type(each) for each in model if not isinstance(each, nn.Flatten | nn.LayerNorm)]
    assert kinds == [QuantizedConv2d, nn.Conv2d, QuantizedConv2d, QuantizedLinear, QuantizedLinear, nn.Linear]
    assert [round(model[at].density, 1) for at in (0, 2, 4, 6)] == [0.5, 1, 0.5, 0.2]
    assert error(model[:7](x), expected) < 0.03
    assert model[0](x).is_contiguous()
    assert model[0](x.contiguous(memory_format=torch.channels_last)).stride(1) == 1
    assert error(sk.densify_(model)[:7](x), expected) < 0.02
    assert type(model[0]) is nn.Conv2d


@pytest.mark.parametrize("with_data", [False, True])
@pytest.mark.parametrize("source", ["a norm's gain", "a norm's shift", "the input"])
@torch.no_grad()
def test_outlier_channels_cost_no_accuracy(source, with_data):
    """They are 60 times the rest, and carry no more of the signal than the rest do."""
    model, x, outliers = mlp()[:3], torch.randn(300, 128), [3, 50, 77]
    if source == "the input":
        x[:, outliers] *= 60
        model[0].weight[:, outliers] /= 60
    elif source == "a norm's gain":
        model[1].weight[outliers] = 60
        model[2].weight[:, outliers] /= 60
    else:
        model[1].bias[outliers] = 60
        model[2].weight[:, outliers] /= 3
        model[2].bias -= model[2].weight @ model[1].bias
    expected = model(x[200:])
    sk.quantize_(model, [x[:100], (x[100:200],)] if with_data else None)
    assert error(model(x[200:]), expected) < (0.04 if source == "a norm's shift" else 0.02)


@torch.no_grad()
def test_padding_is_not_calibrated_on_and_readers_of_one_tensor_share_their_scales():
    def forward(self, x, attention_mask):
        return self.a(x) + self.b(x)

    x, mask = torch.randn(4, 30, 64), (torch.arange(30) < 15).expand(4, 30)
    x[..., 0] *= 50
    x[:, 15:, 1] = 1e4
    model = Custom(forward, a=nn.Linear(64, 64), b=nn.Linear(64, 64))
    sk.quantize_(model, [{"x": x, "attention_mask": mask}])
    assert model.a.input_scales.equal(model.b.input_scales)
    assert model.a.input_scales[0] < 0.5 < model.a.input_scales[1]


@torch.no_grad()
def test_tied_weights_stay_tied_or_stay_floats():
    model = nn.Sequential(nn.Embedding(100, 64), nn.Linear(64, 100, bias=False))
    model[1].weight = model[0].weight
    ids, held = torch.randint(100, (2, 9)), copy.deepcopy(model)
    expected = model(ids)
    sk.quantize_(model)
    assert type(model[0]) is QuantizedEmbedding
    assert model[0].values is model[1].values
    assert error(model(ids), expected) < 0.02
    with pytest.raises(IndexError):
        model(torch.tensor([100]))

    held.also = held[0].weight
    with pytest.warns(UserWarning, match="changed nothing"):
        sk.quantize_(held)


def test_it_keeps_modes_hooks_and_the_random_state_and_refuses_backward():
    model, seen = mlp(), []
    model[1].eval()
    state = torch.get_rng_state()
    sk.quantize_(model)
    assert torch.get_rng_state().equal(state)
    assert [each.training for each in model] == [True, False, True, True]
    hooked = mlp()
    hooked[0].register_forward_hook(lambda *_: seen.append(1))
    sk.quantize_(hooked, [torch.randn(4, 128)])
    seen.clear()
    with pytest.raises(RuntimeError, match="have no gradient"):
        hooked(torch.randn(4, 128)).sum().backward()
    assert seen == [1]


def test_bad_arguments_change_nothing():
    model = mlp()
    for data, kind in (torch.randn(4, 128), TypeError), ([], ValueError), ([torch.randn(4, 5)], RuntimeError):
        with pytest.raises(kind):
            sk.quantize_(model, data)
    assert all(type(each).__module__.startswith("torch") and not each._forward_pre_hooks for each in model)
    with pytest.raises(ValueError, match="bare Linear"):
        sk.quantize_(model[0])
    with pytest.raises(ValueError, match="meta device"):
        sk.quantize_(model.to("meta"))


@torch.no_grad()
def test_casts_spare_the_scales_and_the_weight_is_read_only():
    model = sk.quantize_(nn.Sequential(nn.Embedding(100, 64), nn.Linear(64, 64)))
    ids, scales = torch.arange(9), model[1].scales.clone()
    expected = model(ids)
    out = model.bfloat16()(ids)
    assert out.dtype is model[1].weight.dtype is torch.bfloat16
    assert model[1].scales.equal(scales)
    assert error(out.float(), expected) < 0.02
    with pytest.raises(ValueError, match="read-only"):
        model[1].weight.mul_(2)


@torch.no_grad()
def test_a_state_loads_whole_or_not_at_all():
    source = sk.quantize_(sk.sparsify_(mlp(), 0.2))[0]
    layer, x, state = QuantizedLinear(128, 128), torch.randn(5, 128), source.state_dict()
    layer(x)
    layer.load_state_dict(state)
    damaged = [
        state | {"col": state["col"] + 128},
        state | {"values": state["values"][1:]},
        state | {"scales": state["scales"].half()},
        {key: each for key, each in state.items() if key != "crow"},
        nn.Linear(128, 128).state_dict(),
    ]
    for each in damaged:
        with pytest.raises(ValueError, match="cannot load the QuantizedLinear"):
            layer.load_state_dict(each)
    assert layer(x).equal(source(x))
    with pytest.raises(RuntimeError, match="size mismatch"):
        nn.Linear(128, 128).load_state_dict(state, strict=False)


@pytest.mark.parametrize("tied", [False, True])
def test_a_model_with_an_int8_embedding_is_profiled_and_densified(tied):
    model = nn.Sequential(nn.Embedding(300, 64, padding_idx=2), nn.Linear(64, 300, bias=False))
    if tied:
        model[1].weight = model[0].weight
    tokens = torch.randint(300, (4, 8))
    sk.quantize_(model, [tokens])
    rows, weight = model[0](tokens), model[1].weight.clone()
    for each in model, sk.fuse(model):
        assert [(row.form, row.calls) for row in sk.profile(each, tokens).layers] == [("int8", 1)] * 2
    sk.densify_(model)
    assert (type(model[0]), model[0].padding_idx, list(model.state_dict())) == (
        nn.Embedding,
        2,
        ["0.weight", "1.weight"],
    )
    assert (model[1].weight is model[0].weight) is tied
    torch.testing.assert_close((model[0](tokens), model[1].weight), (rows, weight))
