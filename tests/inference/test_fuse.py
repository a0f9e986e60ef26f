"""A fused model does what its model would, call after call."""

import copy
import gc
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import sparsecl_kernels as sk

from .support import Custom, error, products, quantized

pytestmark = pytest.mark.filterwarnings("ignore:sparsify_")


def block():
    return nn.Sequential(
        nn.Linear(32, 64), nn.BatchNorm1d(64), nn.GELU(), nn.Linear(64, 32), nn.LayerNorm(32)
    )


def assert_follows(fused, model, *args, **kwargs):
    with torch.no_grad():
        assert error(fused(*args, **kwargs), model(*args, **kwargs)) < 5e-3


def test_any_batch_on_several_threads_and_no_output_is_overwritten(graphs):
    model = quantized(block())
    before = copy.deepcopy(model)
    inputs = [torch.randn(rows, 32) for rows in (32, 2, 1100, 1100, 1100, 1100, 7, 1100)]
    fused = sk.fuse(model)
    with ThreadPoolExecutor(3) as pool:
        outputs = [fused(inputs[0]), *pool.map(fused, inputs[1:])]
    assert [len(products(graph)) for graph in graphs] == [1]
    with torch.no_grad():
        for x, out in zip(inputs, outputs, strict=True):
            assert model(x).equal(before(x))
            assert error(out, model(x)) < 5e-3


def test_it_follows_the_models_weights_hooks_and_mode():
    model, x = quantized(block()), torch.randn(6, 32)
    fused = sk.fuse(model)
    assert_follows(fused, model, x)
    model.load_state_dict(quantized(block()).state_dict())
    assert_follows(fused, model, x)
    model[1].running_mean.add_(1)
    assert_follows(fused, model, x)

    seen = []
    for hooked in model[2], model:
        with hooked.register_forward_hook(lambda module, args, out: seen.append(out.shape) or -out):
            assert_follows(fused, model, x)
    with nn.modules.module.register_module_forward_hook(lambda module, args, out: out + 1):
        assert_follows(fused, model, x)
    assert seen == [(6, 64)] * 2 + [(6, 32)] * 2
    assert_follows(fused, model, x)
    fused.train()
    assert model.training
    assert_follows(fused, model, x)


def test_attributes_weights_and_submodules_that_keep_changing_are_all_seen():
    model = sk.sparsify_(
        Custom(lambda self, x: self.layer(x) * self.gain[0], layer=nn.Linear(8, 8), gain=(1.0,)), 0.5
    )
    fused, x = sk.fuse(model), torch.randn(4, 8)
    changes = [
        lambda: None,
        lambda: setattr(model, "gain", (2.0,)),
        lambda: setattr(model.layer.bias, "data", torch.ones(8)),
        lambda: setattr(model, "layer", nn.Linear(8, 8)),
        lambda: setattr(model, "gain", (3.0,)),
        lambda: setattr(model.layer.weight, "data", torch.eye(8)),
    ]
    for change in changes:
        change()
        assert_follows(fused, model, x)


@pytest.mark.slow
def test_a_hook_that_fills_a_list_is_not_captured_for_ever(graphs):
    model, seen = nn.Sequential(nn.Linear(4, 4)), []
    model[0].register_forward_hook(lambda module, args, out: seen.append(out))
    fused = sk.fuse(model)
    outputs = [fused(torch.randn(2, 4)) for _ in range(9)]
    torch.testing.assert_close(seen, outputs)
    assert len(graphs) <= 4


def test_python_takes_its_own_path_in_each_call():
    def forward(self, x, twice=False):
        for each in self.blocks:
            x = each(x)
        return 2 * x if twice else x

    def branching(self, x):
        hidden = self.layers(x)
        return hidden if x.sum() > 0 else -hidden

    blocks = nn.ModuleList(
        Custom(branching, layers=nn.Sequential(nn.Linear(32, 32), nn.Tanh())) for _ in range(3)
    )
    model = quantized(Custom(forward, blocks=blocks))
    fused, x = sk.fuse(model), torch.rand(4, 32)
    for given, options in (x, {}), (-x, {}), (x, {"twice": True}):
        assert_follows(fused, model, given, **options)


def test_bad_input_raises_the_models_error_and_costs_no_fusion(graphs):
    model = quantized(block())
    fused = sk.fuse(model)
    with pytest.raises(ValueError, match=r"x must have shape \(..., 32\)"):
        fused(torch.randn(4, 31))
    assert_follows(fused, model, torch.randn(4, 32))
    assert [each.down is not None for each in products(graphs[-1])] == [True]
    with pytest.raises(TypeError, match=r"must be a torch\.nn\.Module"):
        sk.fuse(torch.relu)


def test_an_input_that_wants_a_gradient_gets_it_or_an_error():
    model, x = sk.sparsify_(block().eval(), 0.4), torch.randn(4, 32, requires_grad=True)
    torch.testing.assert_close(
        *(torch.autograd.grad(each(x).pow(3).sum(), x) for each in (sk.fuse(model), model))
    )
    with pytest.raises(RuntimeError, match="have no gradient"):
        sk.fuse(sk.quantize_(model))(x).sum().backward()


@pytest.mark.slow
def test_other_dtypes_run_as_before():
    model, x = quantized(block()), torch.randn(4, 32)
    with torch.autocast("cpu"), torch.no_grad():
        torch.testing.assert_close(sk.fuse(model)(x), model(x))


def test_it_copies_pickles_and_is_freed():
    fused, x = sk.fuse(quantized(block())), torch.randn(4, 32)
    expected = fused(x)
    assert sk.fuse(fused) is fused
    assert isinstance(fused, nn.Sequential)
    assert fused[:1](x).shape == (4, 64)
    assert copy.deepcopy(fused)[0].values.data_ptr() != fused[0].values.data_ptr()
    assert pickle.loads(pickle.dumps(fused))(x).equal(expected)
    weights = weakref.ref(fused[0].values)
    del fused
    for _ in range(2):
        gc.collect()
    assert weights() is None
