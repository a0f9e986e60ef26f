"""Launches Triton kernels on their tensors' device and current stream."""

from collections.abc import Callable, Hashable
from functools import lru_cache
from typing import Any

import torch
import triton
from torch import Tensor

from ..torch_compat import current_cuda_device, current_raw_stream

OPTIONS = {"enable_fp_fusion": True}  # not the default in every release
_MOST_REMEMBERED = 1024
# A remembered launch calls Triton's internals, so only releases that tests/gpu has passed on get one.
_KNOWS_LAUNCHER = triton.__version__.startswith(("3.6.", "3.7.", "3.8.", "3.9."))


class Kernel:
    """A Triton kernel over a flat grid, called as `kernel(programs, first_tensor, ..., **settings)`.

    Triton takes longer to find a call's binary than a small kernel takes to run, so binaries are remembered
    here, under all that could have picked them: settings, dtypes, alignments and every integer's value.
    """

    def __init__(self, function: Callable[..., None], varying: tuple[str, ...]) -> None:
        family = function.__module__.removeprefix("sparsecl_kernels.").removeprefix("ops.").partition(".")[0]
        self.name = f"{family}.{function.__name__.removeprefix('_')}"  # as `proven.py` lists it
        self.jitted = triton.jit(function, do_not_specialize=varying)
        self._binaries: dict[Hashable, tuple[Any, ...]] = {}

    def __call__(self, programs: int, *args: Any, **settings: Any) -> None:
        device = args[0].get_device()
        if not programs:
            return
        if device < 0:  # the interpreter
            self.jitted[(programs,)](*args, **settings)
        elif device == current_cuda_device():
            self._launch(programs, device, args, settings)
        else:
            with torch.cuda.device(device):
                self._launch(programs, device, args, settings)

    def _launch(self, programs: int, device: int, args: tuple[Any, ...], settings: dict[str, Any]) -> None:
        traits = [device, *settings, *settings.values()]
        addresses = _addresses(args, traits)
        key = tuple(traits)
        if known := self._binaries.get(key):
            run, handles, constants, _ = known
            run(programs, 1, 1, current_raw_stream(device), *handles, *addresses, *constants)
            return
        if len(self._binaries) >= _MOST_REMEMBERED:
            self._binaries.clear()
        binary = self.jitted[(programs,)](*args, **settings, **OPTIONS)
        if not _KNOWS_LAUNCHER:
            return
        # The launcher as Inductor calls it, without Triton's hooks. Holding the binary keeps it loaded.
        handles = binary.function, binary.packed_metadata, None, None, None
        constants = [settings[name] for name in self.jitted.arg_names[len(args) :]]
        self._binaries[key] = binary.run, handles, constants, binary


def _addresses(args: tuple[Any, ...], traits: list[Any]) -> tuple[Any, ...]:
    """`args` with an address for each tensor. What a binary may depend on is added to `traits`."""
    plain: list[Any] = []
    for arg in args:
        if type(arg) is int or arg is None:  # first, since asking whether it is a tensor takes longer
            traits.append(arg)
            plain.append(arg)
        elif isinstance(arg, Tensor):
            address = arg.data_ptr()
            traits += arg.dtype, address % 16
            plain.append(address)
        elif isinstance(arg, tuple):
            plain.append(_addresses(arg, traits))
        else:
            traits.append(float if isinstance(arg, float) else arg)
            plain.append(arg)
    return tuple(plain)


def kernel(*varying: str) -> Callable[[Callable[..., None]], Kernel]:
    """Decorates a kernel. `varying` names the integers whose value should never cause a new compilation."""
    return lambda function: Kernel(function, varying)


def aligned(tensor: Tensor) -> Tensor:
    """Contiguous, at an address that suits loads of 16 bytes."""
    if tensor.is_contiguous() and not tensor.data_ptr() % 16:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def ceil_div(count: int, step: int) -> int:
    return -(-count // step)


def tile_for(count: int, smallest: int, largest: int) -> int:
    """The least power of two that covers `count`, within bounds."""
    return min(max(1 << max(count - 1, 0).bit_length(), smallest), largest)


def splits_for(tiles: int, steps: int, programs: int = 1024, most: int = 16) -> tuple[int, int]:
    """Shares each tile's `steps` among enough programs to fill a large GPU: how many, and the steps of each.

    Launch settings never ask the device, so that a test can list them all.
    """
    each = ceil_div(steps, max(1, min(programs // tiles, most, steps // 4)))
    return ceil_div(steps, each), each


@lru_cache(maxsize=1024)
def rounded(value: float, dtype: torch.dtype) -> float:
    return torch.tensor(value, dtype=dtype, device="cpu").item()


def dot_precision(dtype: torch.dtype) -> str:
    """What `tl.dot` must be told, since it uses TF32 whatever torch's setting."""
    return (
        "tf32" if dtype is torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32" else "ieee"
    )
