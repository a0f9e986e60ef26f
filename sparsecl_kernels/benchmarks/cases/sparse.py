"""`SparseLinear` against the dense layer, `torch.sparse` CSR and, if it is installed, SparseProp."""

from collections.abc import Mapping
from functools import partial

import torch
from torch import Tensor, nn

from ...baselines import sparse as baseline
from ...baselines.models import PackedLinear
from ...formats.pattern import Pattern
from ...nn.sparse import SparseLinear
from ...profiling.profile import held_bytes
from ...runtime.timer import Contender
from ..case import Case, Race, assert_matches

_SMALL, _LARGE = (768, 3072), (4096, 4096)


def pattern_race(pattern: Pattern, batch: int, device: torch.device) -> Race:
    """A forward pass through a layer with this pattern and random values."""
    rows, columns = pattern.shape
    return _forward(
        SparseLinear.from_dense(nn.Linear(columns, rows), pattern.to_mask(), pattern.block).to(device), batch
    )


def pattern_case(
    label: str, pattern: Pattern, batch: int = 256, family: str = "patterns", device_type: str = "cpu"
) -> Case:
    return Case(family, label, partial(pattern_race, pattern, batch), device_type=device_type)


def _forward(layer: SparseLinear, batch: int) -> Race:
    dense = layer.requires_grad_(False).to_dense()
    x = dense.weight.new_empty(batch, layer.in_features).normal_()
    rivals: dict[str, Contender] = {"dense": partial(dense, x)}
    layer(x)  # builds its plans, which count as memory
    nbytes = {"ours": held_bytes(layer), "dense": held_bytes(dense)}
    if x.dtype is torch.float32:  # torch has no half-precision CSR product on the CPU
        csr = baseline.to_csr(dense.weight)
        rivals["CSR"] = partial(baseline.csr_linear, x, csr, dense.bias)
        nbytes["CSR"] = csr.crow_indices().nbytes + csr.col_indices().nbytes + csr.values().nbytes
        if x.is_cpu and batch > baseline.CSR_CHUNK:
            rivals["CSR in chunks"] = partial(baseline.chunked_csr_linear, x, csr, dense.bias)
        if PackedLinear.suits(x):
            rivals["oneDNN"] = partial(PackedLinear(dense, batch), x)
    return Race(partial(layer, x), rivals, nbytes=nbytes)


def _training(layer: SparseLinear, batch: int) -> Race:
    dense = layer.to_dense()
    x = dense.weight.new_empty(batch, layer.in_features).normal_().requires_grad_()
    grad = x.new_empty(batch, layer.out_features).normal_()

    def step(module: nn.Module) -> tuple[Tensor, ...]:
        out = module(x)
        return out, *torch.autograd.grad(out, (x, *module.parameters()), grad)

    def check() -> None:
        out, grad_x, grad_weight, grad_bias = step(dense)
        assert_matches(step(layer), (out, grad_x, grad_weight[layer.pattern.to_mask()], grad_bias))

    rivals: dict[str, Contender] = {"dense": partial(step, dense)}
    if x.is_cpu and x.dtype is torch.float32 and (theirs := baseline.sparseprop_linear(dense)):
        rivals["SparseProp"] = partial(step, theirs)
    return Race(partial(step, layer), rivals, check)


def layer_case(
    features: tuple[int, int],
    batch: int,
    density: float,
    targets: Mapping[str, float],
    *,
    backward: bool = False,
    block: tuple[int, int] | None = None,
    dtype: torch.dtype = torch.float32,
    quick: bool = False,
) -> Case:
    def build(device: torch.device) -> Race:
        layer = SparseLinear(*features, density=density, block=block, device=device, dtype=dtype)
        return (_training if backward else _forward)(layer, batch)

    label = f"{features[0]}->{features[1]}, batch {batch}, density {density}"
    label += f", {block[0]}x{block[1]} blocks" if block else ""
    label += "" if dtype is torch.float32 else f", {str(dtype).removeprefix('torch.')}"
    return Case("sparse", label + ", with backward" * backward, build, targets, quick=quick)


_OVER_CSR = {"CSR": 2.0, "CSR in chunks": 2.0}
_TRAINING = {"dense": 3.8, "SparseProp": 3.0}
CASES = [
    *(
        layer_case(features, 256, density, targets, quick=features == _SMALL or density == 0.1)
        for features in (_SMALL, _LARGE)
        for density, targets in [
            (0.5, {"dense": 1.1}),
            (0.3, {"dense": 1.9, **_OVER_CSR}),
            (0.1, {"dense": 4.5, **_OVER_CSR}),
            (0.02, {"dense": 13.0, **_OVER_CSR}),
        ]
    ),
    layer_case(_SMALL, 256, 0.1, _TRAINING, backward=True, quick=True),
    layer_case(_LARGE, 256, 0.1, _TRAINING, backward=True),
    *(
        layer_case(_LARGE, 1, density, {"dense": target}, quick=density < 0.5)
        for density, target in [(0.5, 1.4), (0.1, 3.5), (0.02, 9)]
    ),
    layer_case(_SMALL, 4, 0.1, {"dense": 2}),
    layer_case(_SMALL, 16, 0.1, {"dense": 2}, quick=True),
    layer_case(_SMALL, 256, 0.1, {"dense": 4.5}, block=(16, 16)),
    layer_case(_SMALL, 256, 0.1, {"dense": 0.8}, dtype=torch.bfloat16),
]
