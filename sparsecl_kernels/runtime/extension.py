"""Loads the build of the C++ kernels that suits this CPU."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING, cast

import torch  # noqa: F401  Loaded first, so that the kernels share its OpenMP pool.

if TYPE_CHECKING:
    from .._cpu import Kernels
else:
    Kernels = ModuleType

INSTRUCTION_SETS = ("baseline", "avx2", "avx512")

_cap = os.environ.get("SPARSECL_ISA") or INSTRUCTION_SETS[-1]


def _load(name: str) -> Kernels:
    try:
        return cast(Kernels, import_module(f"sparsecl_kernels._cpu_{name}"))
    except ImportError as error:
        raise RuntimeError(
            f"the C++ kernels of sparsecl_kernels did not load ({error}). Reinstall the package with a C++ "
            "compiler at hand; in a clone, run `pip install -e .`"
        ) from error


def available_instruction_sets() -> list[str]:
    """Those that this CPU runs, best last."""
    return _load("baseline").instruction_sets()


def instruction_set() -> str:
    """The one in use: the best available that `SPARSECL_ISA` allows."""
    if _cap not in INSTRUCTION_SETS:
        raise ValueError(f"SPARSECL_ISA must be one of {', '.join(INSTRUCTION_SETS)}; got {_cap!r}")
    return available_instruction_sets()[: INSTRUCTION_SETS.index(_cap) + 1][-1]


@cache
def kernels() -> Kernels:
    """The extension. Its functions take contiguous CPU tensors and fill the outputs that they are given."""
    return _load(instruction_set())


@contextmanager
def cap_instruction_set(name: str) -> Iterator[None]:
    global _cap
    previous, _cap = _cap, name
    kernels.cache_clear()
    try:
        yield
    finally:
        _cap = previous
        kernels.cache_clear()
