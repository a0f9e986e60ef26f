import pytest
import torch

import sparsecl_kernels as sk

from .support import calls, error, products, quantized

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.filterwarnings("ignore:sparsify_")

SIZES = {"hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 4, "intermediate_size": 128}
TEXT = {**SIZES, "vocab_size": 100, "initializer_range": 0.1}
MODELS = {
    "distilbert": (
        "DistilBertForSequenceClassification",
        {"dim": 64, "hidden_dim": 128, "n_layers": 1, "n_heads": 4, "vocab_size": 100},
    ),
    "bert": ("BertForMaskedLM", {**TEXT, "attn_implementation": "eager"}),
    "mpnet": ("MPNetModel", TEXT),
    "gpt2": (
        "GPT2LMHeadModel",
        {"n_embd": 64, "n_layer": 1, "n_head": 4, "vocab_size": 100, "initializer_range": 0.1},
    ),
    "llama": ("LlamaForCausalLM", {**TEXT, "num_key_value_heads": 2}),
    "t5": (
        "T5ForConditionalGeneration",
        {
            "d_model": 64,
            "d_kv": 16,
            "d_ff": 128,
            "num_layers": 1,
            "num_heads": 4,
            "vocab_size": 100,
            "decoder_start_token_id": 0,
        },
    ),
    "vit": ("ViTForImageClassification", {**SIZES, "image_size": 32, "patch_size": 8}),
    "resnet": (
        "ResNetForImageClassification",
        {"embedding_size": 16, "hidden_sizes": [32, 64], "depths": [1, 1]},
    ),
}


def built(name):
    kind = getattr(transformers, MODELS[name][0])
    return kind(kind.config_class(**MODELS[name][1]))


def inputs_for(name, batch, length):
    if name in ("vit", "resnet"):
        return {"pixel_values": torch.randn(batch, 3, 32, 32)}
    ids = torch.randint(3, 100, (batch, length))
    mask = (torch.arange(length) < torch.randint(2, length + 1, (batch, 1))).long()
    return {"input_ids": ids, "attention_mask": mask} | (
        {"decoder_input_ids": ids[:, :3]} if name == "t5" else {}
    )


def slow_unless(*quick):
    return [name if name in quick else pytest.param(name, marks=pytest.mark.slow) for name in MODELS]


@pytest.mark.parametrize("name", slow_unless("distilbert"))
@torch.no_grad()
def test_one_graph_serves_any_batch_length_and_padding(graphs, name):
    model = quantized(built(name))
    fused = sk.fuse(model)
    unpadded = inputs_for(name, 5, 5)
    unpadded.get("attention_mask", torch.empty(0)).fill_(1)
    for inputs in unpadded, inputs_for(name, 2, 40), inputs_for(name, 3, 7):
        got, expected = fused(**inputs), model(**inputs)
        assert type(got) is type(expected)
        assert error(got[0], expected[0]) < 0.03
    (graph,) = graphs
    assert products(graph)
    assert not {"scaled_dot_product_attention", "softmax", "layer_norm", "batch_norm", "gelu"} & set(
        calls(graph)
    )

    got, expected = (each(**inputs, output_hidden_states=True) for each in (fused, model))
    for key in [key for key in expected if key.endswith("hidden_states")]:
        assert all(error(*pair) < 0.03 for pair in zip(got[key], expected[key], strict=True))


@pytest.mark.parametrize(
    "name", ["gpt2", *(pytest.param(each, marks=pytest.mark.slow) for each in ("llama", "t5"))]
)
def test_generate_runs_fused_with_its_cache_and_left_padding(graphs, name):
    model = quantized(built(name))
    ids, mask = torch.randint(3, 100, (2, 6)), torch.tensor([[1] * 6, [0, 0, 1, 1, 1, 1]])
    options = {
        "max_new_tokens": 5,
        "do_sample": False,
        "output_logits": True,
        "return_dict_in_generate": True,
    }
    got, expected = (
        each.generate(ids, attention_mask=mask, pad_token_id=0, **options) for each in (sk.fuse(model), model)
    )
    assert got.sequences.equal(expected.sequences)
    assert error(torch.stack(got.logits), torch.stack(expected.logits)) < 0.03
    assert 2 <= len(graphs) <= 3
    assert all({"_attention", "attend"} & set(calls(graph)) for graph in graphs)


@pytest.mark.parametrize("name", slow_unless("bert", "resnet"))
@torch.no_grad()
def test_a_quantized_model_comes_back_from_a_folder_and_from_a_file(tmp_path, name):
    model, inputs = quantized(built(name)), inputs_for(name, 2, 7)
    sk.fuse(model).save_pretrained(tmp_path)
    sk.save(model, tmp_path / "file")
    with torch.device("meta"):
        hollow = built(name)
    for loaded in (
        type(model).from_pretrained(tmp_path, attn_implementation=model.config._attn_implementation),
        sk.load(built(name), tmp_path / "file"),
        sk.load(hollow, tmp_path / "file"),
    ):
        assert loaded.eval()(**inputs)[0].equal(model(**inputs)[0])
        if name in ("bert", "gpt2", "t5"):
            assert loaded.get_output_embeddings().values is loaded.get_input_embeddings().values


@torch.no_grad()
def test_a_folder_without_a_head_loads_into_a_class_whose_head_is_tied(tmp_path):
    model, inputs = quantized(built("gpt2").transformer), inputs_for("gpt2", 2, 7)
    model.save_pretrained(tmp_path)
    logits = transformers.GPT2LMHeadModel.from_pretrained(tmp_path)(**inputs).logits
    assert error(logits, model(**inputs)[0] @ model.wte.weight.T) < 0.02
