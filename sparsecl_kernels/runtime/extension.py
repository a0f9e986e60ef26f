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

# What `SPARSECL_ISA` may name, worst first. Every kernel is built for baseline, avx2 and avx512, and the
# int8 ones for the others too, except AMX, which is left to a library.
CAPS = ("baseline", "dotprod", "avx2", "avx_vnni", "avx512", "avx512_vnni", "amx_int8")

_cap = os.environ.get("SPARSECL_ISA") or CAPS[-1]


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
    return _allowed(available_instruction_sets())[-1]


def available_int8_instruction_sets() -> list[str]:
    """The builds of the int8 kernels that this CPU runs, best last."""
    names = available_instruction_sets() + _load("baseline").int8_extensions()
    return [name for name in CAPS[:-1] if name in names]


def int8_instruction_set() -> str:
    """The one that the int8 kernels use."""
    return _allowed(available_int8_instruction_sets())[-1]


def has_amx() -> bool:
    return "amx_int8" in _allowed(_load("baseline").int8_extensions())


def _allowed(names: list[str]) -> list[str]:
    if _cap not in CAPS:
        raise ValueError(f"SPARSECL_ISA must be one of {', '.join(CAPS)}; got {_cap!r}")
    return [name for name in names if CAPS.index(name) <= CAPS.index(_cap)]


@cache
def kernels() -> Kernels:
    """The extension. Its functions take contiguous CPU tensors and fill the outputs that they are given."""
    return _load(instruction_set())


@cache
def int8_kernels() -> Kernels:
    """The best build of the kernels that multiply integers. It may hold no others."""
    return _load(int8_instruction_set())


@contextmanager
def cap_instruction_set(name: str) -> Iterator[None]:
    global _cap
    previous, _cap = _cap, name
    kernels.cache_clear()
    int8_kernels.cache_clear()
    try:
        yield
    finally:
        _cap = previous
        kernels.cache_clear()
        int8_kernels.cache_clear()
