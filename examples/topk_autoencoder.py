"""Trains sparse autoencoders on a language model's residual stream, or scores one from EleutherAI's sparsify.

The kinds are TopK (Gao et al., 2024), BatchTopK (Bussmann et al., 2024) and JumpReLU (Rajamanoharan et al.,
2024). The first two revive dead units with a second selection. JumpReLU learns thresholds that let k units
fire in a row on average. Every decoder's rows keep a norm of 1.
"""

import argparse
import json
from pathlib import Path
from pydoc_data.topics import topics

import torch
from safetensors.torch import load_file
from transformers import AutoModel, AutoTokenizer

import sparsecl_kernels as sk

KINDS = "topk", "batchtopk", "jumprelu"
parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--kinds", nargs="+", choices=KINDS, default=KINDS)
parser.add_argument("--checkpoint", type=Path, help="a folder with sparsify's cfg.json and sae.safetensors")
parser.add_argument("--model", default="openai-community/gpt2", help="a model's name or folder")
parser.add_argument("--text", type=Path, help="a UTF-8 file; by default, Python's language reference")
parser.add_argument("--layer", type=int, default=6, help="how many blocks come before the activations")
parser.add_argument("--tokens", type=int, default=50_000)
parser.add_argument("--width", type=int, default=8192)
parser.add_argument("--k", type=int, default=32)
parser.add_argument("--batch", type=int, default=1024)
parser.add_argument("--steps", type=int, default=300)
arguments = parser.parse_args()
torch.manual_seed(0)

CONTEXT, DEAD_AFTER_STEPS, REVIVAL_WEIGHT, SPARSITY_WEIGHT = 64, 20, 1 / 32, 0.5


@torch.no_grad()
def residual_stream():
    """Passages in random order, `(passages, tokens, features)`."""
    text = arguments.text.read_text("utf-8") if arguments.text else "\n".join(topics.values())
    tokens = AutoTokenizer.from_pretrained(arguments.model)(" ".join(text.split()), verbose=False).input_ids
    passages = torch.tensor(tokens[: arguments.tokens]).unfold(0, CONTEXT, CONTEXT)
    model = AutoModel.from_pretrained(arguments.model, use_cache=False, dtype=torch.float32).eval()
    blocks, states = next(each for each in model.modules() if isinstance(each, torch.nn.ModuleList)), []
    del blocks[arguments.layer :]
    blocks[-1].register_forward_hook(
        lambda _, __, out: states.append(out[0] if isinstance(out, tuple) else out)
    )
    for batch in passages[torch.randperm(len(passages))].split(16):
        model(batch)
    return torch.cat(states)[:, 1:]  # the first token's are far larger than all others


def load_sparsify(folder):
    """The encoder and decoder of a checkpoint. sparsify takes the decoder's bias off the input first."""
    config, saved = json.loads((folder / "cfg.json").read_text()), load_file(folder / "sae.safetensors")
    if config.get("activation", "topk") != "topk" or config.get("transcode") or "W_skip" in saved:
        parser.error("--checkpoint must be a top-k autoencoder without a skip connection")
    saved = {name: tensor.float() for name, tensor in saved.items()}
    width, features = saved["W_dec"].shape
    encoder, decoder = (
        sk.nn.TopKLinear(features, width, k=config["k"], relu=True),
        sk.nn.WinnersLinear(width, features),
    )
    bias = saved["encoder.bias"] - saved["encoder.weight"] @ saved["b_dec"]
    encoder.load_state_dict({"weight": saved["encoder.weight"], "bias": bias})
    decoder.load_state_dict({"weight": saved["W_dec"], "bias": saved["b_dec"]})
    return encoder, decoder


@torch.no_grad()
def report(label, encoder, decoder, x):
    winners = encoder.eval()(x)
    explained = 1 - (x - decoder(winners)).square().mean() / x.var(0).mean()
    print(f"{label}: {winners.counts().sum() / len(x):.1f} units a token, variance explained {explained:.3f}")
    encoder.train()


def new_autoencoder(kind, x):
    sizes = x.shape[1], arguments.width
    if kind == "topk":
        encoder = sk.nn.TopKLinear(*sizes, k=arguments.k, relu=True)
    else:
        encoder = sk.nn.BatchTopKLinear(*sizes, k=arguments.k)
    if kind == "jumprelu":  # it starts where k units fire, since at a threshold of 0 half of them would
        encoder(x[: arguments.batch])
        threshold = encoder.threshold.item()
        encoder = sk.nn.JumpReLULinear(*sizes, threshold=threshold, bandwidth=threshold / 4)
    decoder = sk.nn.WinnersLinear(*sizes[::-1])
    with torch.no_grad():
        decoder.weight.copy_(torch.nn.functional.normalize(encoder.weight))
    return encoder, decoder


def loss_and_winners(encoder, decoder, x, dead):
    if isinstance(encoder, sk.nn.JumpReLULinear):
        winners = encoder(x)
        excess = encoder.l0(winners).mean() / arguments.k - 1
        return (x - decoder(winners)).square().mean() + SPARSITY_WEIGHT * excess.square(), winners
    winners, dead_winners = encoder(x, dead=dead)
    error = x - decoder(winners)
    revival = error.detach() - sk.functional.winners_linear(dead_winners, decoder.weight)
    return error.square().mean() + REVIVAL_WEIGHT * revival.square().mean(), winners


def train(kind, training, held_out):
    encoder, decoder = new_autoencoder(kind, training)
    parameters = dict(torch.nn.Sequential(encoder, decoder).named_parameters())
    # Each weight of a unit moves its score, so the one threshold needs longer steps to keep up.
    groups = [
        {"params": each, "lr": 3e-2 if "threshold" in name else 1e-3} for name, each in parameters.items()
    ]
    optimizer = torch.optim.Adam(groups, fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0.1, arguments.steps)
    idle_steps = torch.zeros(arguments.width, dtype=torch.int64)

    for step in range(1, arguments.steps + 1):
        x = training[torch.randint(len(training), (arguments.batch,))]
        loss, winners = loss_and_winners(encoder, decoder, x, idle_steps >= DEAD_AFTER_STEPS)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        idle_steps = (idle_steps + 1) * (winners.counts() == 0)
        with torch.no_grad():
            decoder.weight /= decoder.weight.norm(dim=1, keepdim=True)
        if step == 1 or step % 100 == 0 or step == arguments.steps:
            report(f"{kind}, step {step}", encoder, decoder, held_out)


if arguments.checkpoint:
    report(arguments.checkpoint.name, *load_sparsify(arguments.checkpoint), residual_stream().flatten(0, 1))
else:
    states = residual_stream()
    states = (states - states.mean((0, 1))) / states.var((0, 1)).mean().sqrt()
    held_out, training = (part.flatten(0, 1) for part in states.tensor_split([len(states) // 10]))
    for kind in arguments.kinds:
        train(kind, training, held_out)
