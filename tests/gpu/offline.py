"""Compiles the Triton kernels with no GPU, and reports those that spill or need too much shared memory.

    python -m tests.gpu.offline CAPABILITY [--every-variant] [--kernels REGEX] [--part I --parts N]

By default each launch configuration (tile sizes, warps and stages) is compiled once, and so is each dtype,
flag and optional argument of each kernel. `--every-variant` compiles all their combinations.
"""

import argparse
import re
import subprocess
import sys
import tempfile
from typing import NamedTuple
from unittest import mock

import torch
import triton
from torch.utils._pytree import tree_leaves
from triton.backends.compiler import GPUTarget

from sparsecl_kernels.runtime.gpu.launch import OPTIONS, Kernel

from .sweep import call_every_op

# Cards of capability 8.6 and 8.9 run what is built for 8.0, with less shared memory than it has.
SHARED_BYTES = {80: 99 * 1024, 90: 227 * 1024}
# The tiles that fill the registers were fitted to one release's assembler. Others may differ by a few words.
SPILLED_BYTES = 0 if triton.__version__.startswith("3.9.") else 256


class AbsentDriver(NamedTuple):
    capability: int

    def get_current_device(self):
        return self.capability

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", self.capability, 32)


class Launch(NamedTuple):
    kernel: Kernel
    args: tuple
    settings: dict

    def configuration(self):
        sizes = {
            name: value for name, value in self.settings.items() if type(value) is int and name != "STEP"
        }
        return self.kernel, *sizes.items()

    def traits(self):
        """What Triton specialises on."""
        jitted = self.kernel.jitted
        named = [(name, arg) for name, arg in zip(jitted.arg_names, self.args, strict=False)]
        fixed = [arg for name, arg in named if name not in jitted.do_not_specialize]
        return [*enumerate(map(kind_of, tree_leaves(fixed))), *self.settings.items()]

    def compile(self):
        return self.kernel.jitted.warmup(*self.args, grid=(1,), **self.settings, **OPTIONS)

    def __str__(self):
        kinds = [kind_of(each) for each in tree_leaves(self.args)]
        return f"{self.kernel.jitted.__name__} {self.settings} {kinds}"


def kind_of(arg):
    if isinstance(arg, torch.Tensor):
        return str(arg.dtype).removeprefix("torch.")
    if isinstance(arg, int):
        return "1" if arg == 1 else "16n" if arg % 16 == 0 else "n"
    return type(arg).__name__


def launches_of(run):
    launches = []

    def record(kernel, programs, *args, **settings):
        launches.extend([Launch(kernel, args, settings)] if programs else [])

    with mock.patch.object(Kernel, "__call__", record):
        run()
    return launches


def distinct(launches, every_variant):
    """Every variant, or few that between them have each configuration and each trait."""
    variants = {
        frozenset((each.kernel, trait) for trait in each.traits()): each for each in reversed(launches)
    }
    if every_variant:
        return list(variants.values())
    left = {traits | {each.configuration()}: each for traits, each in reversed(variants.items())}
    chosen, seen = [], set()
    while left := {covers: each for covers, each in left.items() if not covers <= seen}:
        best = max(left, key=lambda covers: (left[covers].configuration() not in seen, len(covers - seen)))
        chosen.append(left[best])
        seen |= best
    return chosen


def resources(binary):
    """Bytes of registers that a thread spills, and of shared memory that a program needs."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(binary.asm["cubin"])
        file.flush()
        usage = subprocess.check_output(
            [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True
        )
    return int(re.search(r"STACK:(\d+)", usage)[1]), binary.metadata.shared


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("capability", type=int, choices=SHARED_BYTES)
    parser.add_argument("--every-variant", action="store_true")
    parser.add_argument("--kernels", default="", help="a regular expression for their names")
    parser.add_argument("--part", type=int, default=0)
    parser.add_argument("--parts", type=int, default=1)
    options = parser.parse_args()

    triton.runtime.driver.set_active(AbsentDriver(options.capability))
    named = [
        each for each in launches_of(call_every_op) if re.search(options.kernels, each.kernel.jitted.__name__)
    ]
    launches = distinct(named, options.every_variant)[options.part :: options.parts]
    faults = 0
    for launch in launches:
        spilled, shared = resources(launch.compile())
        if spilled > SPILLED_BYTES or shared > SHARED_BYTES[options.capability]:
            faults += 1
            print(f"{spilled} bytes spilled, {shared} shared: {launch}", flush=True)
    print(f"{len(launches)} kernels compiled, {faults} faulty")
    sys.exit(faults > 0 or not launches)


if __name__ == "__main__":
    main()
