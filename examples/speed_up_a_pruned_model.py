"""Prunes a Hugging Face model with PyTorch's own tools, then makes it faster and smaller with one call."""

import argparse
import tempfile
from pathlib import Path

import torch
from torch.nn.utils import prune
from transformers import AutoModel

import sparsecl_kernels as sk

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument(
    "--model", default="distilbert/distilbert-base-uncased", help="a text encoder's name or folder"
)
parser.add_argument("--tokens", type=int, default=128)
arguments = parser.parse_args()

model = AutoModel.from_pretrained(arguments.model).eval().requires_grad_(False)
tokens = torch.randint(model.config.vocab_size, (8, arguments.tokens))
for layer in model.modules():
    if isinstance(layer, torch.nn.Linear):
        prune.l1_unstructured(layer, "weight", amount=0.9)
expected = model(tokens).last_hidden_state

sk.sparsify_(model)

torch.testing.assert_close(model(tokens).last_hidden_state, expected, atol=1e-4, rtol=1e-4)
print(sk.profile(model, tokens))

with tempfile.TemporaryDirectory() as folder:
    path = Path(folder, "sparse.safetensors")
    sk.save(model, path)
    with torch.device("meta"):  # the dense weights are never allocated
        fresh = AutoModel.from_config(model.config).eval()
    sk.load(fresh, path)
    assert fresh(tokens).last_hidden_state.equal(model(tokens).last_hidden_state)
    print(f"Saved in {path.stat().st_size / 1e6:.1f} MB, and loaded with the same outputs.")
