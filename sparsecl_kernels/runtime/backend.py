"""Which back end runs an op."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from .gpu.cards import has_kernels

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

    float64 always runs on the reference. "triton" also takes the kernels that have never run on a GPU.
    """
    global _chosen
    previous, _chosen = _chosen, _checked(name, "name")
    try:
        yield
    finally:
        _chosen = previous


def _on_served_gpu(tensor: torch.Tensor) -> bool:
    return tensor.is_cuda and has_kernels(tensor.get_device())


def backend_module(lead: torch.Tensor) -> str:
    """The module of an op's family that serves this tensor: "reference", "cpu" or "gpu"."""
    if _chosen == "reference" or lead.dtype is torch.float64:
        return "reference"
    if _chosen == "auto":
        return "cpu" if lead.is_cpu else "gpu" if _on_served_gpu(lead) else "reference"
    if _chosen == "cpp" and lead.is_cpu:
        return "cpu"
    if _chosen == "triton" and (_on_served_gpu(lead) or os.environ.get("TRITON_INTERPRET") == "1"):
        return "gpu"
    if _chosen == "triton" and lead.is_cpu and torch.cuda.is_available():  # as while a model is being built
        return "cpu"
    raise ValueError(
        f'the "{chosen_backend()}" back end cannot run a tensor on {lead.device}; "auto" runs any'
    )
