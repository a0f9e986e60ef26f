"""GPT-2's perplexity on WikiText-2 after one shot, beside SparseGPT and Wanda on the same data."""

import argparse
import copy
import warnings
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import torch
from records import measured, record
from transformers import AutoTokenizer
from transformers.pytorch_utils import Conv1D

import sparsecl_kernels as sk
from sparsecl_kernels.baselines.one_shot import sparsegpt, wanda
from sparsecl_kernels.cli.pretrained import load_model
from sparsecl_kernels.compress.passes import FastDense
from sparsecl_kernels.ops.dense.libraries import library_linear

NAME = "openai-community/gpt2"

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("patterns", nargs="+", help="densities, 2:4 or dense")
parser.add_argument("--data", type=Path, required=True, help="a folder with valid.txt and wiki.test.raw")
parser.add_argument("--length", type=int, default=256)
parser.add_argument("--calibration", type=int, default=24, help="windows, evenly spaced over valid.txt")
parser.add_argument("--test", type=int, default=20, help="windows, evenly spaced over wiki.test.raw")
options = parser.parse_args()
warnings.filterwarnings("ignore", "sparsify_ skipped lm_head")


def windows(file, count):
    tokens = AutoTokenizer.from_pretrained(NAME)((options.data / file).read_text(), verbose=False)[
        "input_ids"
    ]
    rows = torch.tensor(tokens).unfold(0, options.length, options.length)
    return [{"input_ids": row[None], "use_cache": False} for row in rows[:: len(rows) // count][:count]]


@torch.no_grad()
def scored(model):
    with FastDense():
        losses = [model(**batch, labels=batch["input_ids"]).loss for batch in test]
    sizes = {
        "calibration_tokens": len(calibration) * options.length,
        "test_tokens": len(test) * options.length,
    }
    return {"perplexity": round(float(torch.stack(losses).mean().exp()), 2)} | sizes


@torch.no_grad()
def prune_blocks(model, method, density, two_of_four):
    """As both papers do: a block at a time, on the outputs of the pruned blocks before it."""

    def add(layer, args):
        x = args[0][0].T.contiguous()
        sums[layer] += x.square().sum(1) if method is wanda else library_linear(x, x, None)

    body = model.transformer
    states = [body.wte(batch["input_ids"]) + body.wpe.weight[: options.length] for batch in calibration]
    for block in body.h:
        sums = {layer: 0 for layer in block.modules() if isinstance(layer, Conv1D)}
        with ExitStack() as hooks, FastDense():
            for layer in sums:
                hooks.enter_context(layer.register_forward_pre_hook(add))
            for state in states:
                block(state)
        for layer, seen in sums.items():
            layer.weight.copy_(method(layer.weight.T, seen, density, two_of_four).T)
        with FastDense():
            states = [block(state) for state in states]
    # The blocks were called without a mask, which attention must have taken as causal.
    torch.testing.assert_close(body.ln_f(states[0]), body(**calibration[0])[0], atol=1e-2, rtol=1e-2)


def ours(model, density, two_of_four):
    sk.sparsify_(model, density, data=calibration, structure="2:4" if two_of_four else None)


dense = load_model(NAME)
calibration, test = windows("valid.txt", options.calibration), windows("wiki.test.raw", options.test)
methods = {
    "Wanda": partial(prune_blocks, method=wanda),
    "SparseGPT": partial(prune_blocks, method=sparsegpt),
    "ours": ours,
}
for pattern in options.patterns:
    if pattern == "dense":
        record("gpt2", pattern, scored(dense))
        continue
    for name, prune in methods.items():
        model = copy.deepcopy(dense)
        torch.manual_seed(0)
        with measured(model) as figures:
            prune(model, density=0.5 if pattern == "2:4" else float(pattern), two_of_four=pattern == "2:4")
        record("gpt2", f"{name}, {pattern}", figures | scored(model))
