import copy
import pickle
import warnings

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.testing import assert_close

import sparsecl_kernels as sk
from sparsecl_kernels.nn import MaskedLinear, SparseLinear

from .support import convnet, largest, mlp, pruned_copy, swapped

pytestmark = pytest.mark.filterwarnings("error:sparsify_")
both_forms = pytest.mark.parametrize("to", ["sparse", "masked"])


@both_forms
@pytest.mark.parametrize(("build", "shape"), [(mlp, (3, 20)), (convnet, (2, 4, 9, 9))])
def test_outputs_and_gradients_are_the_pruned_dense_models(build, shape, to, device):
    model = build().to(device)
    want = pruned_copy(model, 0.2)
    assert sk.sparsify_(model, 0.2, to=to) is model
    assert swapped(model) == [
        name for name, layer in want.named_modules() if type(layer) in (nn.Linear, nn.Conv2d)
    ]
    x = torch.randn(shape, device=device, requires_grad=True)
    outs = model(x), want(x)
    assert_close(*outs, atol=1e-3 if x.is_cuda else 1e-5, rtol=1e-4)
    assert_close(
        *(torch.autograd.grad(out.square().sum(), x) for out in outs),
        atol=1e-3 if x.is_cuda else 1e-5,
        rtol=1e-4,
    )

    assert sk.densify_(model) is model
    assert repr(model) == repr(want)
    assert_close(model.state_dict(), want.state_dict())


@given(st.floats(0.3, 1), st.sampled_from([torch.float32, torch.bfloat16, torch.float64]))
def test_global_scope_keeps_the_largest_weights_of_the_whole_model(density, dtype):
    model = mlp().to(dtype)
    weights = torch.cat([model[0].weight.flatten(), model[2].weight.flatten()])
    sk.sparsify_(model, density, scope="global")
    kept = torch.cat([model[index].pattern.to_mask().flatten() for index in (0, 2)])
    assert kept.equal(largest(weights, density))
    assert model[0].values.dtype is dtype


@pytest.mark.parametrize(("kept", "taken"), [(1, True), (360, True), (600, False)])
def test_without_a_density_only_layers_at_most_60_percent_dense_are_swapped(kept, taken):
    model = pruned_copy(pruned_copy(mlp(), kept / 600, ["0"]), 0.1, ["2"])
    assert swapped(sk.sparsify_(model)) == ["0", "2"][not taken :]


def test_a_layer_pruned_by_70_percent_is_swapped_however_that_rounds():
    model = nn.Sequential(nn.Linear(7, 9))
    prune.l1_unstructured(model[0], "weight", 0.7)  # keeps 19 of 63
    assert swapped(sk.sparsify_(model)) == ["0"]


@both_forms
def test_torchs_pruning_is_read_as_it_stands_after_a_step(to):
    model, x = mlp(), torch.randn(4, 20)
    prune.global_unstructured(
        [(model[0], "weight"), (model[2], "weight")], prune.RandomUnstructured, amount=0.8
    )
    prune.l1_unstructured(model[0], "bias", 0.5)
    model(x).sum().backward()
    torch.optim.SGD(model.parameters(), 0.1).step()
    dense = nn.Sequential(*model)
    sk.sparsify_(model, to=to)
    assert swapped(model) == ["0", "2"]
    assert not prune.is_pruned(model)
    assert all(parameter.requires_grad for parameter in model.parameters())
    assert_close(copy.deepcopy(model)(x), dense(x))


@both_forms
def test_a_density_above_torchs_pruning_revives_nothing(to):
    model, x = mlp(), torch.randn(4, 20)
    prune.random_unstructured(model[0], "weight", 0.9)
    want = model(x)
    assert_close(sk.sparsify_(model, 1, to=to)(x), want)


def test_masks_of_torch_ao_pruning_are_read():
    pruning = pytest.importorskip("torch.ao.pruning")
    model, x = mlp(), torch.randn(4, 20)
    sparsifier = pruning.WeightNormSparsifier(0.8, (1, 1), 1)
    sparsifier.prepare(model, [{"tensor_fqn": "0.weight"}])
    sparsifier.step()
    want = model(x)
    assert swapped(sk.sparsify_(model)) == ["0"]
    assert_close(model(x), want)
    assert type(sk.densify_(model)[0]) is nn.Linear


def test_masked_layers_keep_their_parameters_and_are_pruned_further_then_made_sparse():
    model = mlp()
    original, parameters = copy.deepcopy(model), list(model.parameters())
    for density in (0.6, 0.2, 0.9):
        sk.sparsify_(model, density, to="masked")
    assert all(now is before for now, before in zip(model.parameters(), parameters, strict=True))
    assert type(model[0]) is MaskedLinear
    assert model[0].weight_orig.equal(original[0].weight)
    assert type(sk.sparsify_(model)[0]) is SparseLinear
    assert model[0].pattern.to_mask().equal(largest(original[0].weight, 0.2))


def test_a_second_call_changes_nothing():
    model = sk.sparsify_(mlp(), 0.1)
    layers = list(model)
    assert list(sk.sparsify_(sk.sparsify_(model), 0.1)) == layers


def test_the_filter_sees_modules_and_names_and_narrows_the_global_count():
    model = nn.Sequential(mlp(), nn.Linear(10, 10))
    sk.sparsify_(
        model, 0.5, scope="global", filter_fn=lambda layer, name: name != "1" and layer.bias is not None
    )
    assert swapped(model) == ["0.0"]
    assert model[0][0].pattern.nnz == 300


def test_a_layer_used_twice_stays_one_layer():
    layer = nn.Linear(8, 8)
    model = sk.sparsify_(nn.Sequential(layer, nn.Sequential(layer), layer), 0.2)
    assert type(model[0]) is SparseLinear
    assert model[0] is model[1][0] is model[2]
    assert sk.densify_(model)[0] is model[2]


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


class Tagged(nn.Linear):
    def __init__(self, tag):
        super().__init__(8, 8)
        self.tag = tag


def test_what_cannot_be_swapped_is_named_in_one_warning():
    model = nn.ModuleDict(
        {
            "embedding": nn.Embedding(8, 8),
            "head": nn.Linear(8, 8),
            "attention": prune.identity(nn.MultiheadAttention(8, 2), "in_proj_weight"),
            "doubled": Doubled(8, 8),
            "normed": parametrizations.weight_norm(nn.Linear(8, 8)),
            "lazy": nn.LazyLinear(8),
            "plain": nn.Linear(8, 8),
        }
    )
    model.head.weight = model.embedding.weight
    with pytest.warns(
        UserWarning, match=r"head \(its weight is tied\), attention.out_proj .* doubled .* normed .* lazy"
    ) as caught:
        sk.sparsify_(model, 0.1)
    assert len(caught) == 1
    assert swapped(model) == ["plain"]
    assert model.head.weight is model.embedding.weight
    assert model.head.weight.all()


def test_without_a_density_only_pruned_layers_are_reported_as_skipped():
    model = nn.Sequential(pruned_copy(nn.Linear(8, 8), 0.1), Doubled(8, 8))
    sk.sparsify_(model)
    prune.l1_unstructured(model[1], "weight", 0.9)
    with pytest.warns(UserWarning, match="forward of its own"):
        sk.sparsify_(model)


def test_an_emptied_layer_and_a_call_that_does_nothing_are_warned_of():
    model = mlp()
    with pytest.warns(UserWarning, match="changed nothing"):
        sk.sparsify_(model)
    model[2].weight.data *= 1e-6
    with pytest.warns(UserWarning, match="empty, with no weight: 2$"):
        sk.sparsify_(model, 0.1, scope="global")
    assert not model(torch.randn(2, 20)).any()


@both_forms
def test_type_attributes_hooks_mode_and_freezing_survive_the_round_trip(to):
    model = nn.Sequential(Tagged("first")).eval()
    model[0].weight.requires_grad_(False)
    calls = []
    hook = model[0].register_forward_hook(lambda *_: calls.append(1))
    for step in (lambda: sk.sparsify_(model, 0.2, to=to), lambda: sk.densify_(model)):
        step()(torch.ones(8))
        assert (model[0].tag, model[0].training) == ("first", False)
        assert [name for name, parameter in model.named_parameters() if parameter.requires_grad] == ["0.bias"]
    hook.remove()
    model(torch.ones(8))
    assert len(calls) == 2
    assert type(sk.densify_(pickle.loads(pickle.dumps(sk.sparsify_(model, 0.2))))[0]) is Tagged


def test_layers_that_were_built_sparse_densify_to_torchs():
    model = nn.Sequential(SparseLinear(6, 5, density=0.5), MaskedLinear(5, 4))
    x = torch.randn(6)
    want = model(x)
    assert [type(layer) for layer in sk.densify_(model)] == [nn.Linear] * 2
    assert_close(model(x), want)


@both_forms
def test_a_model_swapped_under_inference_mode_still_trains(to):
    model = mlp()
    with torch.inference_mode():
        sk.sparsify_(model, 0.2, to=to)
    model(torch.randn(20)).sum().backward()
    assert all(parameter.grad.any() for parameter in model.parameters())


def test_swapping_draws_no_random_number():
    model, state = convnet(), torch.get_rng_state()
    sk.densify_(sk.sparsify_(sk.sparsify_(model, 0.2, to="masked")))
    assert torch.get_rng_state().equal(state)


@both_forms
@pytest.mark.parametrize("padded", [False, True])
def test_torchs_encoder_really_calls_the_new_layers(to, padded, monkeypatch):
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), 2).eval()
    want = pruned_copy(model, 0.2, [f"layers.{layer}.linear{each}" for layer in (0, 1) for each in (1, 2)])
    sk.sparsify_(model, 0.2, to=to, filter_fn=lambda _, name: "linear" in name)
    kind, calls = type(model.layers[0].linear1), []
    forward = kind.forward  # a hook would itself turn the fused path off
    monkeypatch.setattr(kind, "forward", lambda layer, x: calls.append(1) or forward(layer, x))

    x = torch.randn(2, 5, 16)
    padding = torch.arange(5) >= torch.tensor([[5], [3]]) if padded else None
    with torch.no_grad(), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of torch's nested tensors
        assert_close(model(x, src_key_padding_mask=padding), want(x, src_key_padding_mask=padding))
    assert len(calls) == 4
    sk.densify_(model)
    assert not any(layer._forward_hooks or layer._forward_pre_hooks for layer in model.modules())


@pytest.mark.parametrize(
    "bad",
    [
        {"density": 1.5},
        {"density": "0.1"},
        {"density": float("nan")},
        {"scope": "all"},
        {"to": "csr"},
        {"filter_fn": "0"},
    ],
)
def test_bad_options_are_named_and_change_nothing(bad):
    model = mlp()
    with pytest.raises((ValueError, TypeError), match=f"^{next(iter(bad))} must"):
        sk.sparsify_(model, **{"density": 0.1} | bad)
    assert not swapped(model)


def test_bad_models_are_refused():
    with pytest.raises(ValueError, match="from_dense"):
        sk.sparsify_(nn.Linear(3, 3), 0.1)
    with pytest.raises(ValueError, match="to_dense"):
        sk.densify_(MaskedLinear(3, 3))
    with pytest.raises(TypeError, match="model must be"):
        sk.sparsify_(mlp().state_dict())
    with pytest.raises(ValueError, match="meta device"):
        sk.sparsify_(mlp().to("meta"), 0.1)


def test_scripted_parts_are_passed_over():
    model = nn.Sequential(nn.Linear(20, 20), torch.jit.trace(mlp(), torch.ones(20)))
    with pytest.warns(UserWarning, match=r"69% of the weights.*1\.0, 1\.2"):
        assert swapped(sk.sparsify_(model, 0.1)) == ["0"]
    with pytest.warns(UserWarning, match="found no linear"):
        sk.sparsify_(nn.Sequential(nn.ReLU()), 0.1)


def test_a_layer_that_cannot_be_densified_is_named():
    model = sk.sparsify_(mlp(), 0.1, to="masked")
    prune.identity(model[2], "weight_orig")
    with pytest.warns(UserWarning, match=r"densify_ skipped 2 \(it is reparametrised"):
        assert swapped(sk.densify_(model)) == ["2"]
