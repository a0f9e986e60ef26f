import pytest
import torch
from torch import nn
from torch.nn.functional import linear
from torch.testing import assert_close

from sparsecl_kernels import BitMask
from sparsecl_kernels.nn import MaskedLinear


def test_starts_as_a_dense_layer():
    torch.manual_seed(1)
    dense = nn.Linear(11, 5)
    torch.manual_seed(1)
    layer, x = MaskedLinear(11, 5), torch.randn(3, 11)
    assert layer.mask.count() == 55
    assert_close(layer(x), dense(x))


@pytest.mark.parametrize("straight_through", [False, True])
def test_a_new_mask_every_step(device, straight_through):
    layer = MaskedLinear(11, 5, straight_through=straight_through, device=device)
    x = torch.randn(3, 11, device=device)
    for step in range(3):
        mask = torch.rand(5, 11, device=device) < 0.4
        layer.set_mask(BitMask.from_bool(mask) if step % 2 else mask)
        out = layer(x)
        assert_close(out, linear(x, layer.weight_orig * mask, layer.bias))
        assert_close(torch.autograd.grad(out.sum(), layer.weight)[0], x.sum(0) * (mask | straight_through))


def test_backward_uses_the_mask_of_its_forward():
    layer, x = MaskedLinear(4, 3), torch.randn(2, 4, requires_grad=True)
    out = layer(x)
    layer.set_mask(torch.zeros(3, 4, dtype=torch.bool))
    out.sum().backward()
    assert_close(x.grad, layer.weight_orig.sum(0).expand(2, 4))


def test_conversions():
    dense, mask = nn.Linear(11, 5), torch.rand(5, 11) < 0.4
    layer = MaskedLinear.from_dense(dense, mask)
    assert layer.weight_orig.equal(dense.weight)
    assert layer.weight_orig.data_ptr() != dense.weight.data_ptr()
    assert layer.to_dense().weight.equal(dense.weight * mask)
    assert layer.to_sparse().values.equal(dense.weight[mask])
    assert MaskedLinear.from_dense(layer.to_dense()).mask.to_bool().equal(mask)


def test_loading_leaves_earlier_masks_alone():
    layer, source = MaskedLinear(11, 5), MaskedLinear(11, 5)
    source.set_mask(torch.rand(5, 11) < 0.4)
    earlier, x = layer.mask, torch.randn(11)
    layer(x)
    layer.load_state_dict(source.state_dict())
    assert earlier.count() == 55
    assert layer(x).equal(source(x))


@pytest.mark.parametrize("words", [torch.zeros(3).int(), torch.zeros(2), torch.tensor([0, -1]).int()])
def test_a_damaged_mask_is_refused(words):
    layer = MaskedLinear(11, 5)
    with pytest.raises(ValueError, match="cannot load the MaskedLinear: words must"):
        layer.load_state_dict({**layer.state_dict(), "mask_words": words})
    assert layer.mask.count() == 55


def test_bad_masks():
    layer = MaskedLinear(11, 5)
    with pytest.raises(ValueError, match="the weight's shape"):
        layer.set_mask(torch.ones(11, 5, dtype=torch.bool))
    with pytest.raises(TypeError, match="must be a bool"):
        layer.set_mask(torch.ones(5, 11))


def test_a_mask_set_or_loaded_under_inference_mode_still_trains():
    layer, mask = MaskedLinear(8, 4), torch.rand(4, 8) < 0.5
    for change in lambda: layer.set_mask(mask), lambda: layer.load_state_dict(layer.state_dict()):
        with torch.inference_mode():
            change()
        layer.zero_grad()
        layer(torch.ones(8)).sum().backward()
        assert layer.weight.grad.equal(mask.float())
