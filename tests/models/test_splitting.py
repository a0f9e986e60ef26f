"""Attention, fused experts and Conv1d, against the dense modules with the same zeros."""

import copy
import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

import sparsecl_kernels as sk

from ..support import seeds

flags = st.booleans()


def zeroed(model, density=0.3):
    """The model, with most of each matrix set to zero in place."""
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if "bias" in name:
                parameter.normal_(std=0.1)
            elif parameter.dim() > 1 and "embed" not in name:
                parameter *= torch.rand_like(parameter) < density
    return model


def sparse_layers(model):
    return [name for name, each in model.named_modules() if isinstance(each, sk.nn.SparseLinear)]


@given(
    st.sampled_from(["self", "memory", "keys", "all differ", "other widths"]),
    st.sampled_from([None, "bool", "float", "by head", "causal"]),
    st.fixed_dictionaries(dict.fromkeys(["bias", "add_bias_kv", "add_zero_attn", "batch_first"], flags)),
    st.fixed_dictionaries(dict.fromkeys(["need_weights", "average_attn_weights"], flags)),
    st.tuples(flags, flags),
    seeds,
)
@pytest.mark.filterwarnings("ignore:Support for mismatched")
def test_attention_equals_torchs(inputs, masking, settings, options, switches, seed):
    torch.manual_seed(seed)
    batched, padded = switches
    widths = {"kdim": 5, "vdim": 7} if inputs == "other widths" else {}
    dense = zeroed(nn.MultiheadAttention(12, 3, **settings, **widths))
    ours = sk.sparsify_(copy.deepcopy(dense))
    assert len(sparse_layers(ours)) == (4 if widths else 2)

    def draw(length, width=12):
        shape = (length,) if not batched else (2, length) if settings["batch_first"] else (length, 2)
        return torch.randn(*shape, width, requires_grad=True)

    query, memory = draw(4), draw(6)
    key, value = {
        "self": (query, query),
        "memory": (memory, memory),
        "keys": (query, draw(4)),
        "all differ": (memory, draw(6)),
        "other widths": (draw(6, 5), draw(6, 7)),
    }[inputs]
    keys = 4 if key is query else 6
    later = torch.ones(4, keys, dtype=torch.bool).triu(1)
    masks = {"bool": later, "causal": later, "float": torch.randn(4, keys)}
    masks["by head"] = torch.randn(6 if batched else 3, 4, keys)
    options = options | {"attn_mask": masks.get(masking), "is_causal": masking == "causal"}
    if padded:
        options["key_padding_mask"] = torch.arange(keys) >= torch.tensor([[3], [9]] if batched else 3)

    got, want = (each(query, key, value, **options) for each in (ours, dense))
    assert_close(got, want)
    assert_close(*(torch.autograd.grad(each[0].square().sum(), (query, key, value)) for each in (got, want)))


def transformer():
    return nn.Transformer(16, 2, 1, 1, 32, dropout=0, batch_first=True)


@pytest.mark.filterwarnings("error:sparsify_")
@pytest.mark.parametrize("to", ["sparse", "masked"])
def test_a_transformer_is_taken_whole_and_given_back(to, tmp_path):
    model, inputs = transformer(), (torch.randn(2, 5, 16), torch.randn(2, 3, 16))
    keys, parameters = list(model.state_dict()), set(model.parameters())
    sk.sparsify_(model, 0.25, to=to)
    attention = model.decoder.layers[0].multihead_attn
    assert attention.in_proj_weight.count_nonzero() == 3 * 16 * 16 // 4
    assert set(model.parameters()) == parameters

    want = model(*inputs)
    sk.save(model, tmp_path / "model")
    with torch.device("meta"):
        hollow = transformer()
    for twin in sk.load(hollow, tmp_path / "model"), pickle.loads(pickle.dumps(model)), model.eval():
        with torch.no_grad():
            assert_close(twin(*inputs), want)
    assert_close(
        torch.compile(attention, backend="eager", fullgraph=True)(*[want] * 3), attention(*[want] * 3)
    )

    sk.densify_(model)
    assert type(attention) is nn.MultiheadAttention
    assert list(model.state_dict()) == keys
    assert set(model.parameters()) == parameters
    assert_close(model(*inputs), want)
    sk.save(model, tmp_path / "dense")
    assert list(sk.load(hollow, tmp_path / "dense").state_dict()) == keys


def test_attention_that_computes_something_else_or_shares_its_weight_is_left():
    class Scaled(nn.MultiheadAttention):
        def forward(self, x):
            return super().forward(x, x, 2 * x)

    model = nn.ModuleList([Scaled(8, 2), nn.MultiheadAttention(8, 2), nn.MultiheadAttention(8, 2)])
    model[2].in_proj_weight = model[1].in_proj_weight
    with pytest.warns(UserWarning, match="0.out_proj .* 1.out_proj .* 2.out_proj"):
        assert not sparse_layers(sk.sparsify_(model, 0.5))


def mixture(family):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2, "num_key_value_heads": 2}
    sizes |= {"vocab_size": 32, "num_hidden_layers": 1, "num_local_experts": 4, "num_experts_per_tok": 2}
    config = transformers.AutoConfig.for_model(family, head_dim=8, initializer_range=0.3, **sizes)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])  # the second is transposed and has biases
def test_fused_experts_are_swapped_saved_and_given_back(family, tmp_path):
    dense, ids = zeroed(mixture(family)), torch.randint(32, (2, 7))
    model = sk.sparsify_(copy.deepcopy(dense))
    assert sum("experts" in name for name in sparse_layers(model)) == 8
    for each in model, dense:
        each(ids[:1, :1]).logits.square().sum().backward()
    assert all(each.grad is not None for each in model.parameters())
    assert_close(*(each.get_input_embeddings().weight.grad for each in (model, dense)), rtol=1e-3, atol=1e-3)

    sk.save(model, tmp_path / "file")
    model.save_pretrained(tmp_path / "folder")
    loaded = sk.load(mixture(family), tmp_path / "file"), type(dense).from_pretrained(tmp_path / "folder")
    for twin in model, *loaded, pickle.loads(pickle.dumps(model)):
        assert sparse_layers(twin) == sparse_layers(model)
        with torch.no_grad():
            assert_close(twin(ids).logits, dense(ids).logits, rtol=1e-4, atol=1e-4)
    assert_close(sk.densify_(loaded[1]).state_dict(), dense.state_dict())


def test_experts_that_stay_dense_keep_their_parameters_and_others_are_followed_by_an_optimiser(tmp_path):
    model, ids = mixture("mixtral"), torch.randint(32, (2, 7))
    experts, optimizer = model.model.layers[0].mlp.experts, torch.optim.Adam(model.named_parameters())
    kind, fused = type(experts), experts.down_proj
    sk.sparsify_(model, 0.5, filter_fn=lambda _, name: "experts" not in name)
    assert (type(experts), experts.down_proj) == (kind, fused)

    for swap in (
        lambda: sk.sparsify_(model, 0.5, filter_fn=lambda _, name: name.endswith(".1")),
        lambda: sk.densify_(model),
    ):
        swap()
        model(ids, labels=ids).loss.backward()
        optimizer.step()
        assert set(optimizer.state) == set(optimizer.param_groups[0]["params"]) == set(model.parameters())
        model.save_pretrained(tmp_path)
        assert_close(type(model).from_pretrained(tmp_path)(ids).logits, model(ids).logits)
    assert type(experts) is kind


@given(
    st.tuples(
        st.integers(1, 5), st.integers(1, 3), st.sampled_from([0, 2, "same", "valid"]), st.integers(1, 2)
    ),
    st.sampled_from([1, 2, 4]),
    st.sampled_from(["zeros", "reflect", "replicate", "circular"]),
    st.sampled_from([(), (3,)]),
    st.sampled_from(["sparse", "masked"]),
)
@pytest.mark.filterwarnings("ignore:Using padding")
def test_conv1d_equals_torchs(sizes, groups, mode, batch, to):
    kernel, stride, padding, dilation = sizes
    dense = nn.Conv1d(4, 8, kernel, 1 if padding == "same" else stride, padding, dilation, groups, True, mode)
    model = sk.sparsify_(nn.Sequential(copy.deepcopy(dense)), 0.5, to=to)
    assert isinstance(model[0], sk.nn.SparseConv1d if to == "sparse" else sk.nn.MaskedConv1d)
    assert (model[0].kernel_size, model[0].padding) == (dense.kernel_size, dense.padding)
    kept = dense.weight.abs() >= dense.weight.abs().flatten().topk(dense.weight.numel() // 2).values[-1]
    dense.weight.data *= kept
    x = torch.randn(*batch, 4, 21, requires_grad=True)
    for each in model, dense:
        each(x).square().sum().backward()
    assert_close(model(x), dense(x))
    assert_close(model[0].weight.grad, dense.weight.grad * kept, rtol=1e-4, atol=1e-4)
    assert_close(sk.densify_(model)[0].state_dict(), dense.state_dict())


@pytest.mark.parametrize("kind", ["attention", "experts", "conv1d"])
@pytest.mark.filterwarnings("ignore:sparsify_")
def test_pruning_from_data_beats_pruning_by_magnitude(kind):
    def smooth():
        return torch.randn(8, 16, 16).cumsum(-1).cumsum(-2) / 8

    dense, draw, own = {
        "attention": lambda: (nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), smooth, "self_attn"),
        "experts": lambda: (mixture("mixtral"), lambda: torch.randint(6, (8, 16)), "experts"),
        "conv1d": lambda: (nn.Sequential(nn.Conv1d(16, 16, 3, 2, 1), nn.Conv1d(16, 16, 2)), smooth, ""),
    }[kind]()
    errors, held_out = [], [draw()]
    for data in None, [draw() for _ in range(3)]:
        model = sk.sparsify_(
            copy.deepcopy(dense.eval()), 0.3, data=data, filter_fn=lambda _, name: own in name
        )
        errors.append(sk.compare(model, dense, held_out).relative_error)
    assert 0 < errors[1] < 0.6 * errors[0]
