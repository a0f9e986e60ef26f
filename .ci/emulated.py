"""A pytest plugin that sends each call of a C++ kernel to another Python, which runs under an emulator.

    EMULATED="qemu-aarch64 -L root root/usr/bin/python3" python -m pytest -p emulated tests/ops

The tests and their answers stay on this CPU. The other Python needs no torch: it runs emulated_kernels.py.
"""

import ctypes
import os
import pickle
import shlex
import subprocess
from functools import cache
from importlib import import_module
from pathlib import Path

import torch
from emulated_kernels import Memory, Reference

from sparsecl_kernels.runtime import extension

FOLDER = Path(extension.__file__).parents[1]
EMULATOR = subprocess.Popen(
    [*shlex.split(os.environ["EMULATED"]), Path(__file__).with_name("emulated_kernels.py"), FOLDER],
    stdin=subprocess.PIPE,
    stdout=subprocess.PIPE,
)


def copy_of(tensor):
    return Memory(
        str(tensor.dtype), tensor.numel(), tensor.is_contiguous(), ctypes.string_at(*extent_of(tensor))
    )


def extent_of(tensor):
    return tensor.data_ptr(), tensor.nbytes if tensor.is_contiguous() else 0


def ask(function, *args):
    """Calls `function` over there, and writes what it changed back into the tensors."""
    copies = {}

    def sent(arg):
        if isinstance(arg, torch.Tensor):
            return copies.setdefault((extent_of(arg), arg.dtype), copy_of(arg))
        if isinstance(arg, list | tuple):
            return tuple(map(sent, arg))
        return arg.reference if isinstance(arg, Remote) else arg

    args = sent(args)
    pickle.dump((torch.get_num_threads(), function, args, list(copies.values())), EMULATOR.stdin)
    EMULATOR.stdin.flush()
    result, changes = pickle.load(EMULATOR.stdout)
    for ((address, size), _), change in zip(copies, changes, strict=True):
        if change is not None:
            ctypes.memmove(address, change, size)
    if isinstance(result, Exception):
        raise result
    return Remote(result) if isinstance(result, Reference) else result


class Remote:
    """A module, a function or a plan in the other Python."""

    def __init__(self, reference):
        self.reference = reference

    def __getattr__(self, name):
        return ask(getattr, self, name)

    def __call__(self, *args):
        return ask(self.reference, *args)


# Each is loaded only when the package picks it, from what the emulated CPU reports.
extension._load = cache(lambda name: ask(import_module, f"_cpu_{name}"))
