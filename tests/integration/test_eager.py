"""Every layer under PyTorch's eager features, against its own plain call."""

import copy
import io
import pickle
from functools import partial

import pytest
import torch
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import sparsecl_kernels as sk

from .layers import LAYERS, every_device, train_step

pytestmark = [pytest.mark.parametrize("name", LAYERS), every_device]
assert_same = partial(assert_close, atol=0, rtol=0)


@pytest.fixture
def model(name, where):
    """It has taken one batch, so that statistics and plans exist."""
    built = LAYERS[name].used(where)
    train_step(built, torch.randn(LAYERS[name].shape, device=where))
    built.zero_grad()
    return built


@pytest.fixture
def x(name, where):
    return torch.randn(LAYERS[name].shape, device=where)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast(name, where, model, x, dtype):
    want, want_grads = train_step(copy.deepcopy(model), x)
    out, grads = train_step(model, x, torch.autocast(where, dtype)(model.forward))
    assert out.dtype is (dtype if LAYERS[name].is_product else torch.float32)
    assert (out - want).norm() <= 0.03 * want.norm()
    assert grads.keys() == want_grads.keys()
    for key, grad in grads.items():
        assert (grad - want_grads[key]).norm() <= 0.1 * want_grads[key].norm()


def test_func_grad(model, x):
    def loss(parameters):
        torch.manual_seed(1)
        return torch.func.functional_call(model, parameters, x).square().mean()

    want = train_step(copy.deepcopy(model), x)[1]
    assert_close(torch.func.grad(loss)({key: model.get_parameter(key).detach() for key in want}), want)


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(model, x, reentrant):
    plain = copy.deepcopy(model)
    run = partial(checkpoint, model, use_reentrant=reentrant)
    assert_close(train_step(model, x.requires_grad_(), run), train_step(plain, x))
    assert_close(model.state_dict(), plain.state_dict())


@pytest.mark.parametrize(
    "kind", [torch.optim.SGD, partial(torch.optim.AdamW, eps=1e-3)], ids=["SGD", "AdamW"]
)
def test_fused_optimisers_whose_steps_bump_no_version(model, x, kind):
    histories = []
    for each, fused in (copy.deepcopy(model), False), (model, True):
        optimizer = kind(each.parameters(), lr=0.05, fused=fused)
        histories.append([])
        for _ in range(3):
            histories[-1].append(train_step(each, x)[0])
            optimizer.step()
    assert_close(*histories)
    assert not histories[1][0].equal(histories[1][2])


def test_inference_mode_on_the_first_call_does_not_spoil_training(name, where, x):
    model = LAYERS[name].used(where)
    untouched = copy.deepcopy(model)
    with torch.inference_mode():
        out = model.eval()(x)
    assert_close(out, untouched.eval()(x))
    assert_close(train_step(model.train(), x), train_step(untouched.train(), x))


def test_loading_under_inference_mode(name, where, model, x):
    with torch.inference_mode():
        fresh = LAYERS[name].fresh(where).eval()
        fresh.load_state_dict(model.state_dict())
        out = fresh(x)
    assert_close(out, model.eval()(x))


@pytest.mark.parametrize(
    "clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))], ids=["deepcopy", "pickle"]
)
def test_a_copy_is_equal_and_independent(model, x, clone):
    copied = clone(model)
    want = train_step(model, x)
    for tensor in model.state_dict().values():
        tensor.zero_()
    assert_close(train_step(copied, x), want)


@pytest.mark.parametrize("home", ["device", "meta", "to_empty"])
def test_a_state_dict_of_plain_tensors_loads_into_a_fresh_layer(name, where, model, x, home):
    file = io.BytesIO()
    torch.save(model.state_dict(), file)
    state = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    fresh = LAYERS[name].fresh(where if home == "device" else "meta")
    if home == "to_empty":
        fresh.to_empty(device=where)
    fresh.load_state_dict(state, assign=home == "meta")
    assert_close(train_step(fresh, x), train_step(model, x))


@pytest.mark.parametrize("on_meta", [False, True])
def test_save_and_load(name, where, model, x, on_meta, tmp_path):
    sk.save(model, tmp_path / "model")
    fresh = sk.load(LAYERS[name].fresh("meta" if on_meta else where), tmp_path / "model").to(where)
    assert_same(fresh.state_dict(), model.state_dict())
    assert_close(train_step(fresh, x), train_step(model, x))


def test_a_layer_built_on_meta_is_whole_after_reset_parameters(name, where, x):
    if name.endswith("-given"):
        pytest.skip("given weights can only be loaded")
    model = LAYERS[name].fresh("meta")
    assert all(tensor.is_meta for tensor in (*model.parameters(), *model.buffers()))
    model.to_empty(device=where)
    for tensor in (*model.parameters(), *model.buffers()):
        tensor.data.fill_(torch.nan if tensor.is_floating_point() else 113)
    for module in model.modules():
        getattr(module, "reset_parameters", lambda: None)()
    LAYERS[name].use(model.layer)
    out, grads = train_step(model, x)
    assert all(each.isfinite().all() and each.any() for each in (out, *grads.values()))


def test_shapes_flow_through_a_layer_on_meta(model, x):
    want = model(x).shape
    assert model.to("meta")(x.to("meta")).shape == want
