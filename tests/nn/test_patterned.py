"""A layer computes with its own pattern, however its tensors were moved, shared or written to."""

import copy
from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.func import functional_call, stack_module_state
from torch.nn.functional import linear
from torch.testing import assert_close

import sparsecl_kernels as sk
from sparsecl_kernels.functional import masked_linear


def masked():
    return sk.nn.MaskedLinear.from_dense(nn.Linear(256, 256), torch.rand(256, 256) < 0.05)


def sparse():
    return sk.nn.SparseLinear(256, 256, density=0.05)


both = pytest.mark.parametrize("build", [masked, sparse])


@both
def test_shared_memory_leaves_no_plan_for_another_pattern(build):
    x, sent = torch.randn(64, 256), []
    for _ in range(10):
        layer = build()
        assert_close(layer(x), layer.to_dense()(x))
        sent.append([each.share_memory_() for each in layer.share_memory()._structure.values()])


@both
@pytest.mark.parametrize("mode", [nullcontext, torch.inference_mode])
def test_a_pattern_written_through_data_or_loaded_is_used(build, mode):
    with mode():
        layer, second, third, x = build(), build(), build(), torch.randn(64, 256)
        layer(x)
        for name in *layer._STRUCTURE, layer._STORED, "bias":
            getattr(layer, name).data.copy_(getattr(second, name))
        assert_close(layer(x), second(x))
        layer.load_state_dict(third.state_dict())
        assert_close(layer(x), third(x))


@both
def test_loading_an_equal_pattern_keeps_the_tensors_that_a_cuda_graph_would_hold(build):
    layer = build()
    before = [each.data_ptr() for each in (*layer._structure.values(), *layer.parameters(), *layer.buffers())]
    layer.load_state_dict(copy.deepcopy(layer).state_dict())
    assert [
        each.data_ptr() for each in (*layer._structure.values(), *layer.parameters(), *layer.buffers())
    ] == before


@both
def test_no_buffer_holds_integers_which_nccl_or_an_average_would_spoil(build):
    assert all(each.is_floating_point() for each in build().buffers())


@both
def test_a_functional_call_takes_a_whole_state_and_refuses_half_of_one(build):
    layer, other, x = build(), build(), torch.randn(5, 256)
    want = layer(x)
    assert_close(functional_call(layer, other.state_dict(), x), other(x))
    with pytest.raises(RuntimeError, match="another pattern"):
        functional_call(layer, (dict(other.named_parameters()), dict(other.named_buffers())), x)
    assert layer(x).equal(want)


def test_an_ensemble_under_vmap_needs_one_pattern():
    first, x = sparse(), torch.randn(5, 256)
    run = torch.vmap(lambda *state: functional_call(first, state, x))
    assert_close(run(*stack_module_state([first, copy.deepcopy(first)]))[1], first(x))
    with pytest.raises(RuntimeError, match="another pattern"):
        run(*stack_module_state([first, sparse()]))


def test_masks_that_a_compiled_graph_packs_each_get_their_own_plan():
    def chain(x, weights):
        for weight in weights:
            x = masked_linear(x, weight, sk.BitMask.from_bool(weight > 1.5))
        return x

    weights, want = list(torch.randn(4, 256, 256)), (x := torch.randn(64, 256))
    for weight in weights:
        want = linear(want, weight * (weight > 1.5))
    assert_close(torch.compile(chain, fullgraph=True)(x, weights), want, rtol=1e-4, atol=1)


@pytest.mark.parametrize("rule", [{"density": 0.2}, {"threshold": 0.1}])
def test_a_supermask_layer_s_rule_is_saved(rule):
    saved, layer, x = sk.nn.SupermaskLinear(20, 9, **rule), sk.nn.SupermaskLinear(20, 9), torch.randn(20)
    layer.load_state_dict(saved.state_dict())
    assert (layer.density, layer.threshold) == (saved.density, saved.threshold)
    assert layer(x).equal(saved(x))


def test_state_dicts_of_format_1_load():
    saved, layer, x = masked(), masked(), torch.randn(256)
    layer.load_state_dict({"weight": saved.weight_orig, "bias": saved.bias, "mask_words": saved.mask.words})
    assert layer(x).equal(saved(x))
