"""Times the finished models of pruning runs in every way that they can run, and adds that to a record.

python bench/pruned_models.py RECORD DENSE_RUN PRUNED_RUN...
"""

import argparse
import json
from copy import deepcopy
from functools import partial
from pathlib import Path
from statistics import median

import torch
from torch import nn

import sparsecl_kernels as sk
from sparsecl_kernels.baselines.models import PackedLinear
from sparsecl_kernels.benchmarks.case import assert_matches
from sparsecl_kernels.benchmarks.environment import describe_environment
from sparsecl_kernels.runtime.timer import time_contenders
from sparsecl_kernels.surgery.layers import kept_count, weight_shape
from sparsecl_kernels.surgery.swap import replace
from sparsecl_kernels.surgery.tree import named_layers


def ways_to_run(model, x):
    """In float32. TorchScript folds the batch norms of a model that has only torch's layers."""
    last = x.contiguous(memory_format=torch.channels_last)
    ways = {"eager": partial(model, x), "eager, channels last": partial(model, last)}
    fused = sk.fuse(deepcopy(model))
    ways |= {"fuse": partial(fused, x), "fuse, channels last": partial(fused, last)}
    packed = deepcopy(model)
    replace(
        packed, {each: PackedLinear(each, len(x)) for each in packed.modules() if type(each) is nn.Linear}
    )
    ways["linear layers on oneDNN"] = partial(packed, last)
    if not any(type(each).__module__.startswith("sparsecl_kernels.nn") for each in model.modules()):
        traced = partial(torch.jit.trace, deepcopy(model).to(memory_format=torch.channels_last), last)
        ways["frozen, channels last"] = partial(torch.jit.freeze(traced()), last)
        ways["frozen on oneDNN"] = partial(torch.jit.optimize_for_inference(torch.jit.trace(model, x)), x)
    for call in ways.values():
        assert_matches(call(), model(x))
    return ways


def multiply_adds(model, x):
    counts = []

    def count(layer, inputs, output):
        counts.append(kept_count(layer) * output[0].numel() // weight_shape(layer)[0])

    for layer in named_layers(model := deepcopy(model)):
        layer.register_forward_hook(count)
    model(x[:1])
    return sum(counts)


@torch.no_grad()
def race(folders, shape, seconds):
    x = torch.randn(shape)
    models = {folder.name: sk.load_run(folder).model for folder in folders}
    calls = {name: ways_to_run(model, x) for name, model in models.items()}
    flat = {f"{name}: {way}": call for name, ways in calls.items() for way, call in ways.items()}
    rounds = time_contenders(flat, x.device, seconds)
    times = {name: {way: median(rounds[f"{name}: {way}"]) for way in ways} for name, ways in calls.items()}
    best_dense = min(times[folders[0].name].values())
    return {
        name: {
            "dense": folders[0].name,
            "shape": shape,
            "against_best_dense": best_dense / min(each.values()),
            "multiply_adds": multiply_adds(models[name], x),
            "seconds": each,
        }
        for name, each in times.items()
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("record", help="the name of a file in bench/results")
    parser.add_argument("runs", nargs="+", type=Path, help="the runs' folders, with the dense one first")
    parser.add_argument("--shape", nargs="+", type=int, default=[64, 3, 32, 32], help="of the batch")
    parser.add_argument("--seconds", type=float, default=8)
    options = parser.parse_args()
    models = race(options.runs, options.shape, options.seconds)
    path = Path(__file__).parent / "results" / f"{options.record}.json"
    kept = json.loads(path.read_text()) if path.exists() else {}
    path.write_text(json.dumps(kept | {"environment": describe_environment()} | models, indent=1) + "\n")
    for name, figures in models.items():
        print(f"{name}: {figures['against_best_dense']:.2f}x the best dense")
