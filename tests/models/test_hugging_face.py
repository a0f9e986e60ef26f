import copy

import pytest
import torch
from torch.testing import assert_close

import sparsecl_kernels as sk
from sparsecl_kernels.nn import sparse

from .support import HUGGING_FACE, hugging_face, pruned_copy, swapped

pytestmark = pytest.mark.filterwarnings("ignore:sparsify_ skipped")
every_model = pytest.mark.parametrize("name", HUGGING_FACE)


def sparse_and_pruned(model, density, to="sparse"):
    ours = sk.sparsify_(copy.deepcopy(model), density, to=to)
    return ours, pruned_copy(model, density, swapped(ours))


@every_model
@pytest.mark.parametrize("to", ["sparse", "masked"])
def test_every_untied_layer_is_swapped_trains_and_comes_back_for_export(name, to, tmp_path):
    build, inputs = hugging_face(name)
    ours, want = sparse_and_pruned(build(), 0.25, to)
    left = [
        path for path, layer in ours.named_modules() if type(layer).__name__ in ("Linear", "Conv1D", "Conv2d")
    ]
    assert left == {"distilbert": ["vocab_projector"], "resnet": []}.get(name, ["lm_head"])

    outs = [model(**inputs).logits for model in (ours, want)]
    assert_close(*outs)
    for out in outs:
        out.square().mean().backward()
    for path in swapped(ours):
        layer, dense = ours.get_submodule(path), want.get_submodule(path)
        grad, kept = dense.weight.grad, dense.weight != 0
        if type(dense).__name__ == "Conv1D":
            grad, kept = grad.T, kept.T
        assert_close(layer.values.grad if to == "sparse" else layer.weight.grad[kept], grad[kept])

    sk.densify_(ours).save_pretrained(tmp_path)
    assert repr(ours) == repr(want)
    assert_close(type(want).from_pretrained(tmp_path).state_dict(), want.state_dict(), atol=0, rtol=0)


@every_model
def test_inference_never_builds_a_dense_weight(name, monkeypatch):
    build, inputs = hugging_face(name)
    model = sk.sparsify_(build(), 0.1)
    monkeypatch.setattr(sparse, "scatter_values", lambda *_: pytest.fail("a dense weight was built"))
    with torch.no_grad():
        model(**inputs)


@every_model
@pytest.mark.parametrize("where", ["cpu", "meta"])
def test_a_saved_model_loads_into_a_fresh_one(name, where, tmp_path):
    build, inputs = hugging_face(name)
    model = sk.sparsify_(build(), 0.1)
    sk.save(model, tmp_path / "model.safetensors")
    with torch.device(where):
        fresh = build()
    sk.load(fresh, tmp_path / "model.safetensors")
    assert fresh(**inputs).logits.equal(model(**inputs).logits)
    assert len(list(fresh.parameters())) == len(list(model.parameters()))
    if name != "resnet":
        assert fresh.get_output_embeddings().weight is fresh.get_input_embeddings().weight
    assert repr(sk.densify_(fresh)) == repr(build())


def test_the_weight_that_t5_peeks_at_is_still_the_real_one():
    ours, want = sparse_and_pruned(hugging_face("t5")[0](), 0.25)
    layer, dense = (model.encoder.block[0].layer[1].DenseReluDense.wo for model in (ours, want))
    assert layer.weight.shape == dense.weight.shape
    assert layer.weight.tolist() == dense.weight.tolist()
    torch.cat([layer.weight, layer.weight]).sum().backward()
    assert (layer.values.grad == 2).all()


def pretrained(class_name, name):
    kind = getattr(pytest.importorskip("transformers"), class_name)
    try:
        return kind.from_pretrained(name).eval()
    except OSError as error:
        pytest.skip(f"{name} could not be downloaded: {error}")


@pytest.mark.download
@pytest.mark.parametrize(
    ("class_name", "name", "inputs"),
    [
        ("DistilBertModel", "distilbert/distilbert-base-uncased", "distilbert"),
        ("GPT2LMHeadModel", "distilbert/distilgpt2", "gpt2"),
        ("T5ForConditionalGeneration", "google-t5/t5-small", "t5"),
        ("ResNetForImageClassification", "microsoft/resnet-50", "resnet"),
    ],
)
@torch.no_grad()
def test_a_real_pruned_model_gives_the_same_outputs(class_name, name, inputs):
    model, inputs = pretrained(class_name, name), HUGGING_FACE[inputs][2]()
    for layer in model.modules():
        if type(layer).__name__ in ("Linear", "Conv1D", "Conv2d"):
            layer.weight *= layer.weight.abs() > layer.weight.abs().flatten()[::97].quantile(0.8)
    want = model(**inputs)[0]
    assert len(swapped(sk.sparsify_(model))) >= 24
    assert (model(**inputs)[0] - want).norm() < 1e-4 * want.norm()
