"""An image classifier's top-1 agreement with its dense self after one shot, beside magnitude pruning."""

import argparse
import copy
import random
from pathlib import Path

import torch
from records import measured, record
from transformers import AutoImageProcessor

import sparsecl_kernels as sk
from sparsecl_kernels.cli.pretrained import image_batches, load_model
from sparsecl_kernels.compress.passes import FastDense

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", help="microsoft/resnet-50 or google/vit-base-patch16-224")
parser.add_argument("densities", nargs="+", type=float)
parser.add_argument("--data", type=Path, required=True, help="a folder of ImageNet's .JPEG files")
parser.add_argument("--calibration", type=int, default=64, help="images")
parser.add_argument("--test", type=int, default=200, help="other images")
parser.add_argument("--scope", default="layer")
options = parser.parse_args()

dense, processor = load_model(options.model), AutoImageProcessor.from_pretrained(options.model)
files = sorted(options.data.glob("*.JPEG"))
random.Random(0).shuffle(files)
test = list(image_batches(dense, processor, files[: options.test]))
calibration = list(image_batches(dense, processor, files[-options.calibration :]))


@torch.no_grad()
def classes(model):
    with FastDense():
        return torch.cat([model(**batch).logits.argmax(1) for batch in test])


def scored(model):
    return {
        "agreement": round(100 * float((classes(model) == wanted).double().mean()), 1),
        "images": len(wanted),
    }


wanted = classes(dense)
for density in options.densities:
    run = f"{options.model}, density {density}"
    model = sk.sparsify_(copy.deepcopy(dense), density, filter_fn=lambda _, name: "classifier" not in name)
    record("images", f"{run}, magnitude", scored(model))
    model = copy.deepcopy(dense)
    torch.manual_seed(0)
    with measured(model) as figures:
        sk.sparsify_(model, density, data=calibration, scope=options.scope)
    record(
        "images",
        f"{run}, {options.scope}",
        figures | {"calibration_images": options.calibration} | scored(model),
    )
