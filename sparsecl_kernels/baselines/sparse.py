"""Sparse and masked linear layers as a careful user writes them."""

import warnings
from importlib import import_module

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

CSR_CHUNK = 64


def to_csr(weight: Tensor) -> Tensor:
    """With int32 indices, which MKL takes as they are."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Sparse (CSR tensor support is in beta|invariant checks)")
        csr = weight.detach().to_sparse_csr()
        indices = csr.crow_indices().int(), csr.col_indices().int()
        return torch.sparse_csr_tensor(*indices, csr.values(), csr.shape, check_invariants=False)


def csr_linear(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """The result is left transposed in memory, which spares a copy."""
    if len(x) == 1:
        return torch.addmv(bias, weight, x[0])[None]
    return torch.addmm(bias[:, None], weight, x.T.contiguous()).T


def chunked_csr_linear(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """A few samples at a time, so that they stay in the cache."""
    return torch.cat([csr_linear(chunk, weight, bias).T for chunk in x.split(CSR_CHUNK)], dim=1).T


def masked_linear(x: Tensor, weight: Tensor, mask: Tensor, bias: Tensor) -> Tensor:
    return linear(x, weight * mask, bias)


def sparseprop_linear(dense: nn.Linear) -> nn.Module | None:
    """SparseProp's layer over the non-zeros of a float32 layer on the CPU, if that package is installed."""
    try:
        modules = import_module("sparseprop.modules")
    except ImportError:
        return None
    layer: nn.Module = modules.SparseLinear.from_dense(dense)
    return layer
