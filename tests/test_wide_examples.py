import re
import struct

import pytest
import torch
from safetensors.torch import save_file

from .test_examples import run_example as run_example


def test_million_unit_mnist(run_example, tmp_path):
    shapes = torch.rand(10, 28, 28) < 0.15
    for part, count in ("train", 300), ("t10k", 100):
        labels = torch.arange(count) % 10
        images = (shapes[labels] ^ (torch.rand(count, 28, 28) < 0.05)) * 255
        for kind, values in ("images-idx3", images), ("labels-idx1", labels):
            header = struct.pack(f">HBB{values.dim()}I", 0, 8, values.dim(), *values.shape)
            (tmp_path / f"{part}-{kind}-ubyte").write_bytes(header + values.byte().numpy().tobytes())
    out = run_example(
        "million_unit_mnist.py", "--data", tmp_path, "--width", 20_000, "--fan-out", 200, "--k", 100
    )
    assert float(out.split()[-1]) > 0.9


@pytest.fixture
def tiny_gpt2(tmp_path):
    transformers, tokenizers = pytest.importorskip("transformers"), pytest.importorskip("tokenizers")
    letters = tokenizers.models.BPE({chr(code): code for code in range(128)}, [])
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(letters)).save_pretrained(
        tmp_path
    )
    config = transformers.GPT2Config(
        vocab_size=128, n_embd=16, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0
    )
    transformers.GPT2Model(config).save_pretrained(tmp_path)
    return "--model", tmp_path, "--layer", 1, "--tokens", 3000


def test_each_kind_of_autoencoder_learns(run_example, tiny_gpt2):
    out = run_example(
        "topk_autoencoder.py", *tiny_gpt2, "--width", 128, "--k", 4, "--batch", 64, "--steps", 150
    )
    for kind in "topk", "batchtopk", "jumprelu":
        first, *_, last = re.findall(rf"^{kind}, step \d+: (\S+) units .* explained (\S+)", out, re.M)
        assert float(last[1]) > max(float(first[1]) + 0.05, 0.6)
        assert 3 < float(last[0]) < 6


def test_a_sparsify_checkpoint_is_loaded(run_example, tiny_gpt2, tmp_path):
    """Each feature has a unit for either sign, so it gives back its input only if both biases are right."""
    axes = torch.cat([torch.eye(16), -torch.eye(16)])
    saved = {
        "encoder.weight": axes,
        "encoder.bias": torch.zeros(32),
        "W_dec": axes.clone(),
        "b_dec": torch.randn(16),
    }
    save_file(saved, tmp_path / "sae.safetensors")
    (tmp_path / "cfg.json").write_text('{"d_in": 16, "k": 16, "num_latents": 32, "activation": "topk"}')
    out = run_example("topk_autoencoder.py", *tiny_gpt2, "--checkpoint", tmp_path)
    assert "16.0 units a token, variance explained 1.000" in out
