"""Prunes and distils the SST-2 DistilBERT from unlabelled sentences, and scores it on the dev set."""

import argparse
import copy
import csv
from pathlib import Path

import torch
from records import measured, record
from torch import nn

import sparsecl_kernels as sk
from sparsecl_kernels.cli.compress import CALIBRATION_BATCHES
from sparsecl_kernels.cli.pretrained import load_corpus, load_model, text_batches
from sparsecl_kernels.compress.passes import FastDense

NAME = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument(
    "method", choices=["dense", "magnitude", "layer", "global", "gradual", "shallow", "folder"]
)
parser.add_argument(
    "--data", type=Path, required=True, help="GLUE's SST-2 folder, with train.tsv and dev.tsv"
)
parser.add_argument("--density", type=float, default=0.1)
parser.add_argument("--layers", type=int, default=3, help="of the shallow, dense student")
parser.add_argument("--steps", type=int, default=0)
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--folder", type=Path, help="to save in or, for `folder`, to score")
options = parser.parse_args()

dense = load_model(NAME)
with (options.data / "dev.tsv").open() as file:
    labels = {
        (text.strip(),): int(label)
        for text, label in list(csv.reader(file, "excel-tab", quoting=csv.QUOTE_NONE))[1:]
    }
dev = text_batches(dense, list(labels), 256)


@torch.no_grad()
def scored(model):
    with FastDense():
        predicted = torch.cat([model(**batch).logits.argmax(1) for batch in dev])
    right = predicted == torch.tensor([labels[example] for group in dev.groups for example in group])
    return {"accuracy": round(100 * float(right.double().mean()), 2), "sentences": len(right)}


class Stack(nn.ModuleList):
    """Several of the teacher's blocks as one, so that each of a shallow student's has its match."""

    def forward(self, hidden, *args, **kwargs):
        for block in self:
            hidden = block(hidden, *args, **kwargs)
        return hidden


def distilled(model, steps):
    with measured(model) as figures:
        sk.distill_(model, dense, corpus.training, steps=steps)
    with FastDense():
        error = sk.compare(model, dense, corpus.held_out).relative_error  # of training sentences, to tune by
    return {"steps": steps, "cpu_seconds": figures["cpu_seconds"], "held_out_error": round(error, 3)}


def pruned(model, density, scope):
    calibration = list(corpus.training[:CALIBRATION_BATCHES])
    with measured(model) as figures:
        sk.sparsify_(model, density, data=calibration, scope=scope)
    return figures | {"tokens": sum(int(batch["attention_mask"].sum()) for batch in calibration)}


if options.method in ("dense", "folder"):
    model = load_model(options.folder or NAME)
    record("distilbert", options.folder.name if options.folder else "dense", scored(model))
    raise SystemExit

model, density = copy.deepcopy(dense), options.density
corpus = load_corpus(dense, options.data / "train.tsv", (), 256, options.seed)
torch.manual_seed(options.seed)
run = f"{options.method}, density {density}, seed {options.seed}"
if options.method == "magnitude":
    sk.sparsify_(model, density, filter_fn=lambda _, name: "transformer" in name)
    record("distilbert", run, scored(model))
elif options.method == "shallow":
    blocks, each = dense.distilbert.transformer.layer, dense.config.n_layers // options.layers
    model.distilbert.transformer.layer = model.distilbert.transformer.layer[::each]
    dense.distilbert.transformer.layer = nn.ModuleList(
        Stack(blocks[at : at + each]) for at in range(0, len(blocks), each)
    )
    figures = distilled(model, options.steps)
    record(
        "distilbert", f"dense student, {options.layers} layers, seed {options.seed}", figures | scored(model)
    )
elif options.method == "gradual":
    # Twice the density for a third of the steps, then the density itself for the rest.
    stages = [pruned(model, 2 * density, "global"), distilled(model, options.steps // 3)]
    stages += [pruned(model, density, "global"), distilled(model, options.steps - options.steps // 3)]
    figures = stages[-1] | {
        "steps": options.steps,
        "cpu_seconds": sum(stage["cpu_seconds"] for stage in stages),
    }
    record("distilbert", f"{run}, distilled", figures | scored(model))
else:
    record("distilbert", f"{run}, one shot", pruned(model, density, options.method) | scored(model))
    if options.steps:
        record("distilbert", f"{run}, distilled", distilled(model, options.steps) | scored(model))
if options.folder:
    model.save_pretrained(options.folder)
    corpus.processor.save_pretrained(options.folder)
