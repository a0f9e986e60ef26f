"""Checks an installed copy, outside the checkout: prune, train, save, load, compress and run the command."""

import copy
import os
import sys
import tempfile
from importlib.resources import files
from pathlib import Path

import torch
from torch import nn
from torch.testing import assert_close

import sparsecl_kernels as sk
from sparsecl_kernels.cli import main
from sparsecl_kernels.runtime.extension import instruction_set


def network():
    return nn.Sequential(nn.Linear(256, 512), nn.GELU(), nn.Linear(512, 64))


def check_the_files():
    package = files(sk)
    assert not (Path(package).parent / "setup.py").exists(), f"{package} is a checkout"
    assert (package / "py.typed").is_file()
    assert (package / "_cpu.pyi").is_file()


def check_a_pruned_model():
    model, x, y = sk.sparsify_(network(), density=0.1), torch.randn(64, 256), torch.randn(64, 64)
    optimizer = torch.optim.SGD(model.parameters(), 0.5)
    before = (model(x) - y).square().mean()
    for _ in range(3):
        (model(x) - y).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    out = model(x)
    assert (out - y).square().mean() < before

    with tempfile.TemporaryDirectory() as folder:
        sk.save(model, Path(folder) / "model.safetensors")
        sk.load(loaded := network(), Path(folder) / "model.safetensors")
    assert_close(sk.densify_(loaded)(x), out)


def check_a_compressed_model():
    dense, mixing = network().eval(), torch.randn(8, 256)
    batches = [torch.randn(256, 8) @ mixing for _ in range(5)]
    model = sk.sparsify_(copy.deepcopy(dense), 0.2, data=batches[:4])
    sk.distill_(model, dense, batches[:4], steps=2)
    assert sk.compare(sk.fuse(sk.quantize_(model, batches[:1])), dense, batches[4:]).relative_error < 0.2


def check_the_threads():
    """The kernels start as many threads as torch is set to, and torch then starts no more."""

    def started_by(work):
        before = len(os.listdir("/proc/self/task"))
        work()
        return len(os.listdir("/proc/self/task")) - before

    x = torch.randn(1 << 18)
    torch.set_num_threads(3)
    assert started_by(lambda: sk.functional.expected_l0(x)) == 2
    assert started_by(x.exp) == 0


torch.manual_seed(0)
torch.set_num_threads(1)
check_the_files()
check_a_pruned_model()
check_a_compressed_model()
if sys.platform == "linux":
    check_the_threads()
print(f"Python {sys.version.split()[0]}, torch {torch.__version__}, {instruction_set()}: the main job ran")
main(["bench", "--seconds", "0", "sparse 768->3072 batch 16"])
