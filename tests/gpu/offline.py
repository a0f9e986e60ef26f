"""Compiles and launches the Triton kernels with no GPU, and reports the faulty ones.

    python -m tests.gpu.offline CAPABILITY [--every-variant] [--kernels REGEX] [--part I --parts N]

A kernel is faulty if it spills, needs too much shared memory, does not compile for sizes of 1 or past 2^31,
or if a remembered launch sends the driver other bytes than Triton's own.

By default each launch configuration (tile sizes, warps and stages) is compiled once. So is each dtype, flag
and optional argument of each kernel, for one of the capabilities. `--every-variant` takes all combinations.
"""

import argparse
import re
import subprocess
import sys
import tempfile
from contextlib import suppress
from functools import partial
from unittest import mock

import torch
import triton
from triton.backends.nvidia.compiler import CUDABackend

from sparsecl_kernels.runtime.gpu import launch as launcher
from sparsecl_kernels.runtime.gpu import sums

from .stub_driver import STREAM, StubDriver
from .sweep import Launch, every_kernel, every_launch, meta

# Cards of capability 8.6 and 8.9 run what is built for 8.0, with less shared memory than it has.
SHARED_BYTES = {80: 99 * 1024, 90: 227 * 1024}
# The tiles that fill the registers were fitted to one release's assembler. Others may differ by a few words.
SPILLED_BYTES = 0 if triton.__version__.startswith("3.9.") else 256
# These tiles were timed, and others must be timed before they replace them. The first spills in float32, and
# the second on an A100 for a width that is not a multiple of 16.
KNOWN_SPILLS = {"sparse.sddmm": 40, "sparse.block_spmm": 16}
PROGRAMS = 7


def mapped(change, args):
    """`args` with each leaf changed. Named tuples stay so, since kernels read their fields."""
    changed = [mapped(change, each) if isinstance(each, tuple) else change(each) for each in args]
    return args._make(changed) if hasattr(args, "_make") else tuple(changed)


def kinds_of(args):
    for arg in args:
        if type(arg) is int:
            yield "1" if arg == 1 else "16n" if arg % 16 == 0 else "n"
        elif isinstance(arg, tuple):
            yield from kinds_of(arg)
        else:
            yield getattr(arg, "dtype", type(arg))


def configuration_of(launch):
    sizes = {name: value for name, value in launch.settings.items() if type(value) is int and name != "STEP"}
    return launch.kernel, *sizes.items()


def traits_of(launch):
    """What Triton specialises on."""
    jitted = launch.kernel.jitted
    named = zip(jitted.arg_names, launch.args, strict=False)
    fixed = [arg for name, arg in named if name not in jitted.do_not_specialize]
    return launch.kernel, *enumerate(kinds_of(fixed)), *launch.settings.items()


def branches_of(launch):
    """The absent arguments and the flags, which decide what code a kernel has."""
    absent = [kind is type(None) for kind in kinds_of(launch.args)]
    flags = [(name, value) for name, value in launch.settings.items() if type(value) is not int or value == 1]
    return launch.kernel, None, *enumerate(absent), *flags


def covering(launches, features_of, seen):
    """Yields the launch with the most features that are not in `seen`, and adds them, until none is left."""
    left = {}
    for launch in launches:
        kernel, *features = features_of(launch)
        left.setdefault(frozenset((kernel, each) for each in features), launch)
    while left := {covers: each for covers, each in left.items() if not covers <= seen}:
        best = max(left, key=lambda covers: len(covers - seen))
        seen |= best
        yield left[best]


def short_list(variants, capability):
    """A launch of each configuration, and this capability's half of those with the traits left over."""
    alike, seen = {}, set()
    for launch in variants:
        alike.setdefault(configuration_of(launch), []).append(launch)
    chosen = [next(covering(each, traits_of, seen), each[0]) for each in alike.values()]
    return chosen + list(covering(variants, traits_of, seen))[capability == 90 :: 2]


def near_misses():
    """Launches that differ only in what Triton specialises on, so that none may take another's binary."""
    outs = meta(1), meta(2)[1:], meta(1, dtype=torch.float16)
    arguments = [(out, meta(1), 48, 2) for out in outs]
    arguments += [(outs[0], meta(1), *sizes) for sizes in [(1, 2), (47, 2), (2**31, 2), (48, 2**31)]]
    return [Launch(sums._add_splits, each, {"TILE": 512}) for each in arguments]


def in_memory(args):
    """With a new address, aligned alike, for each meta tensor."""

    def placed(arg):
        if not isinstance(arg, torch.Tensor):
            return arg
        return torch.empty(17, dtype=arg.dtype)[arg.storage_offset() % 16 :]

    return mapped(placed, args)


def compiled(launch):
    return launch.kernel.jitted.warmup(*launch.args, grid=(1,), **launch.settings, **launcher.OPTIONS)


def spilled_bytes(binary):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(binary.asm["cubin"])
        file.flush()
        usage = subprocess.check_output(
            [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True
        )
    return int(re.search(r"STACK:(\d+)", usage)[1])


def faults_of(launch, driver, capability):
    kernel, settings = launch.kernel, launch.settings
    first, second = in_memory(launch.args), in_memory(launch.args)
    binary = compiled(launch._replace(args=first))
    if (spilled := spilled_bytes(binary)) > max(SPILLED_BYTES, KNOWN_SPILLS.get(kernel.name, 0)):
        yield f"{spilled} bytes spilled"
    if binary.metadata.shared > SHARED_BYTES[capability]:
        yield f"{binary.metadata.shared} bytes of shared memory"

    own = driver.sent_by(partial(kernel.jitted[(PROGRAMS,)], *second, **settings, **launcher.OPTIONS), binary)
    kernel._launch(1, 0, first, settings)
    with mock.patch.object(kernel, "jitted", None):
        if driver.sent_by(partial(kernel._launch, PROGRAMS, 0, second, settings), binary) != own:
            yield "a remembered launch differs from Triton's"


def size_faults_of(launch, size):
    """Triton makes 1 a constant and 2^31 an int64, and its interpreter does neither. Its front end tells."""
    args = mapped(lambda arg: size if type(arg) is int else arg, launch.args)
    try:
        with mock.patch.object(CUDABackend, "make_ttgir", side_effect=StopIteration), suppress(StopIteration):
            compiled(launch._replace(args=args))
    except triton.CompilationError as error:
        yield f"with sizes of {size}, {error}\n{error.__cause__ or ''}"


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("capability", type=int, choices=SHARED_BYTES)
    parser.add_argument("--every-variant", action="store_true")
    parser.add_argument("--kernels", default="", help="a regular expression for their names")
    parser.add_argument("--part", type=int, default=0)
    parser.add_argument("--parts", type=int, default=1)
    options = parser.parse_args()

    triton.runtime.driver.set_active(driver := StubDriver(options.capability))
    launcher.current_raw_stream = lambda device: STREAM
    variants = {}
    for launch in every_launch("triton"):
        variants.setdefault(traits_of(launch), launch)
    if missed := every_kernel() - {each.kernel for each in variants.values()}:
        sys.exit(f"tests/gpu/sweep.py never launches {sorted(each.name for each in missed)}")

    named = [each for each in variants.values() if re.search(options.kernels, each.kernel.name)]
    launches = named if options.every_variant else short_list(named, options.capability)
    checks = [(each, faults_of(each, driver, options.capability)) for each in launches + near_misses()]
    size = 1 if options.capability == 80 else 2**31 + 1  # the front end is the same for both
    checks += [(each, size_faults_of(each, size)) for each in covering(named, branches_of, set())]
    faults = 0
    for launch, found in checks[options.part :: options.parts]:
        for fault in found:
            faults += 1
            print(f"{launch.kernel.name} {launch.settings} {[*kinds_of(launch.args)]}: {fault}", flush=True)
    print(f"{len(checks)} checks, {faults} faults")
    sys.exit(faults > 0 or not named)


if __name__ == "__main__":
    main()
