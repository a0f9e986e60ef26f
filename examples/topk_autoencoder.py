"""Trains a top-k sparse autoencoder on GPT-2's residual stream, reviving dead units with a second selection.

The method is that of Gao et al., "Scaling and evaluating sparse autoencoders" (2024).
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import torch
from transformers import AutoModel, AutoTokenizer

import sparsecl_kernels as sk

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="openai-community/gpt2", help="a GPT-2 model's name or folder")
parser.add_argument("--text", type=Path, help="a UTF-8 file; by default, Python's language reference")
parser.add_argument("--layer", type=int, default=6, help="how many blocks come before the activations")
parser.add_argument("--tokens", type=int, default=100_000)
parser.add_argument("--width", type=int, default=8192)
parser.add_argument("--k", type=int, default=32)
parser.add_argument("--batch", type=int, default=1024)
parser.add_argument("--steps", type=int, default=500)
arguments = parser.parse_args()
torch.manual_seed(0)

CONTEXT, DEAD_AFTER_STEPS, REVIVAL_WEIGHT = 64, 20, 1 / 32


@torch.no_grad()
def residual_stream():
    """Passages in random order, `(passages, tokens, features)`."""
    text = arguments.text.read_text("utf-8") if arguments.text else "\n".join(topics.values())
    tokens = AutoTokenizer.from_pretrained(arguments.model)(" ".join(text.split()), verbose=False).input_ids
    passages = torch.tensor(tokens[: arguments.tokens]).unfold(0, CONTEXT, CONTEXT)
    model = AutoModel.from_pretrained(arguments.model, use_cache=False).eval()
    model.h, model.ln_f = model.h[: arguments.layer], torch.nn.Identity()
    states = [model(batch).last_hidden_state for batch in passages[torch.randperm(len(passages))].split(16)]
    return torch.cat(states)[:, 1:]  # the first token's are far larger than all others


states = residual_stream()
states = (states - states.mean((0, 1))) / states.var((0, 1)).mean().sqrt()
held_out, training = (part.flatten(0, 1) for part in states.tensor_split([len(states) // 10]))
features = training.shape[1]

encoder = sk.nn.TopKLinear(features, arguments.width, k=arguments.k, relu=True)
decoder = sk.nn.WinnersLinear(arguments.width, features)
with torch.no_grad():
    decoder.weight.copy_(torch.nn.functional.normalize(encoder.weight))
optimizer = torch.optim.Adam([*encoder.parameters(), *decoder.parameters()], 1e-3, fused=True)
schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0.1, arguments.steps)
idle_steps = torch.zeros(arguments.width, dtype=torch.int64)

for step in range(1, arguments.steps + 1):
    x = training[torch.randint(len(training), (arguments.batch,))]
    dead = idle_steps >= DEAD_AFTER_STEPS
    winners, dead_winners = encoder(x, dead=dead)
    error = x - decoder(winners)
    revival = error.detach() - sk.functional.winners_linear(dead_winners, decoder.weight)
    (error.square().mean() + REVIVAL_WEIGHT * revival.square().mean()).backward()
    optimizer.step()
    optimizer.zero_grad()
    schedule.step()
    idle_steps = (idle_steps + 1) * (winners.counts() == 0)

    with torch.no_grad():
        decoder.weight /= decoder.weight.norm(dim=1, keepdim=True)
        if step == 1 or step % 100 == 0 or step == arguments.steps:
            unexplained = (held_out - decoder(encoder(held_out))).square().mean() / held_out.var(0).mean()
            print(f"step {step}: {dead.sum()} dead units, held-out variance explained {1 - unexplained:.3f}")
