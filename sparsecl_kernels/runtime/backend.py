"""Which back end runs an op."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch

BACKENDS = ("auto", "reference", "cpp", "triton")


def _checked(name: str, source: str) -> str:
    if name not in BACKENDS:
        raise ValueError(f"{source} must be one of {', '.join(BACKENDS)}; got {name!r}")
    return name


_chosen = os.environ.get("SPARSECL_BACKEND") or "auto"  # checked at first use, so that the import never fails


def chosen_backend() -> str:
    return _checked(_chosen, "SPARSECL_BACKEND")


@contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Runs every op in the process on one back end: "auto", "reference", "cpp" or "triton".

    float64 always runs on the reference.
    """
    global _chosen
    previous, _chosen = _chosen, _checked(name, "name")
    try:
        yield
    finally:
        _chosen = previous


def backend_module(lead: torch.Tensor) -> str:
    """The module of an op's family that serves this tensor: "reference", "cpu" or "gpu"."""
    if _chosen == "reference" or lead.dtype is torch.float64:
        return "reference"
    if _chosen == "auto":
        return "cpu" if lead.is_cpu else "gpu" if lead.is_cuda else "reference"
    if _chosen == "cpp" and lead.is_cpu:
        return "cpu"
    if _chosen == "triton" and (lead.is_cuda or os.environ.get("TRITON_INTERPRET") == "1"):
        return "gpu"
    raise ValueError(
        f'the "{chosen_backend()}" back end cannot run a tensor on {lead.device}; "auto" runs any'
    )
