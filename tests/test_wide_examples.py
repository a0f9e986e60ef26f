import re
import struct

import pytest
import torch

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


def test_topk_autoencoder(run_example, tmp_path):
    transformers, tokenizers = pytest.importorskip("transformers"), pytest.importorskip("tokenizers")
    letters = tokenizers.models.BPE({chr(code): code for code in range(128)}, [])
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(letters)).save_pretrained(
        tmp_path
    )
    config = transformers.GPT2Config(
        vocab_size=128, n_embd=16, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0
    )
    transformers.GPT2Model(config).save_pretrained(tmp_path)
    sizes = "--layer", 1, "--tokens", 3000, "--width", 128, "--k", 4, "--batch", 64, "--steps", 150
    out = run_example("topk_autoencoder.py", "--model", tmp_path, *sizes)
    first, *_, last = map(float, re.findall(r"explained (\S+)", out))
    assert last > max(first + 0.05, 0.7)
