import copy
import pickle

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from sparsecl_kernels.nn import MaskedConv2d, SparseConv2d

each_class = pytest.mark.parametrize("cls", [SparseConv2d, MaskedConv2d])


def pruned(**settings):
    dense = nn.Conv2d(8, 6, **{"kernel_size": 3, "padding": 1} | settings)
    dense.weight.data *= torch.rand_like(dense.weight) < 0.15
    return dense


def gradients(layer, x, run=None):
    return torch.autograd.grad((layer if run is None else run)(x).square().sum(), [x, *layer.parameters()])


@each_class
@pytest.mark.parametrize("mode", ["zeros", "reflect", "replicate", "circular"])
@pytest.mark.parametrize(
    "settings", [{"padding": (2, 1), "stride": 2, "groups": 2}, {"padding": "same", "kernel_size": (2, 4)}]
)
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_a_converted_layer_equals_the_dense_one_and_converts_back(cls, mode, settings):
    dense, x = pruned(padding_mode=mode, **settings).eval(), torch.randn(2, 8, 7, 6)
    layer = cls.from_dense(dense)
    torch.testing.assert_close(layer(x), dense(x))
    torch.testing.assert_close(layer(x[0]), dense(x[0]))
    assert layer(x.to(memory_format=torch.channels_last)).is_contiguous(memory_format=torch.channels_last)
    back = layer.to_dense()
    assert repr(back) == repr(dense)
    assert not back.training
    torch.testing.assert_close(back.state_dict(), dense.state_dict(), rtol=0, atol=0)


def test_a_new_sparse_layer_has_even_rows():
    layer = SparseConv2d(8, 6, (3, 5), groups=2, bias=False, density=0.1)
    assert layer.weight.shape == (6, 4, 3, 5)
    assert layer.pattern.to_mask().sum(1).tolist() == [6] * 6
    assert "density=0.1" in repr(layer)


def test_a_new_mask_takes_effect_at_once():
    layer, x = MaskedConv2d(8, 6, 3).to(memory_format=torch.channels_last), torch.randn(2, 8, 9, 9)
    for density in 1, 0.1, 0.1, 0:
        mask = torch.rand(layer.weight.shape) < density
        layer.set_mask(mask)
        expected = torch.conv2d(x, layer.weight * mask, layer.bias)
        torch.testing.assert_close(layer(x), expected)
        torch.testing.assert_close(layer.to_sparse()(x), expected)


@each_class
def test_copies_and_state_dicts(cls):
    layer, other, x = cls.from_dense(pruned()), cls.from_dense(pruned()), torch.randn(2, 8, 5, 5)
    other(x)
    other.load_state_dict(layer.state_dict())
    for same in other, copy.deepcopy(layer), pickle.loads(pickle.dumps(layer)):
        with torch.inference_mode():
            assert torch.equal(same(x), layer(x))
    assert layer.to("meta")(x.to("meta")).shape == (2, 6, 5, 5)


@each_class
def test_autocast(cls):
    dense, x = pruned(), torch.randn(2, 8, 5, 5, requires_grad=True)
    layer = cls.from_dense(dense)
    with torch.autocast("cpu"):
        torch.testing.assert_close(layer(x), dense(x), rtol=0.02, atol=0.02)
        assert all(each.dtype is torch.float32 for each in gradients(layer, x))


@each_class
def test_compile_export_checkpoint_and_func_grad(cls):
    layer, x = cls.from_dense(pruned(stride=2)), torch.randn(2, 8, 5, 7, requires_grad=True)
    expected = gradients(layer, x)
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True, dynamic=True)
    torch.testing.assert_close(gradients(layer, x, compiled), expected)
    torch.testing.assert_close(gradients(torch.export.export(layer, (x,)).module(), x), expected)
    torch.testing.assert_close(
        gradients(layer, x, lambda x: checkpoint(layer, x, use_reentrant=False)), expected
    )
    torch.testing.assert_close(torch.func.grad(lambda x: layer(x).square().sum())(x), expected[0])


def test_bad_settings_are_refused():
    with pytest.raises(ValueError, match="groups must divide"):
        SparseConv2d(8, 6, 3, groups=4, density=0.1)
    with pytest.raises(ValueError, match="padding_mode must be one of"):
        MaskedConv2d(8, 6, 3, padding_mode="mirror")
    with pytest.raises(TypeError, match=r"must be a torch\.nn\.Conv2d"):
        SparseConv2d.from_dense(nn.Linear(2, 2))


@each_class
def test_from_dense_keeps_a_masked_layer_s_mask(cls):
    layer = MaskedConv2d(2, 2, 3)
    layer.set_mask(mask := torch.rand(2, 2, 3, 3) < 0.5)
    assert cls.from_dense(layer).weight.equal(layer.weight_orig * mask)
