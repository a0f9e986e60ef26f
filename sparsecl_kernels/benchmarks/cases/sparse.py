"""`SparseLinear` against the dense layer, `torch.sparse` CSR and, if it is installed, SparseProp."""

from functools import partial

import torch
from torch import Tensor, nn

from ...baselines import sparse as plain
from ...baselines.models import PackedLinear, QuickLinear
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
    baselines: dict[str, Contender] = {"dense": partial(dense, x)}
    layer(x)  # builds its plans, which count as memory
    nbytes = {"ours": held_bytes(layer), "dense": held_bytes(dense)}
    if x.dtype is torch.float32:  # torch has no half-precision CSR product on the CPU
        csr = plain.to_csr(dense.weight)
        baselines["CSR"] = partial(plain.csr_linear, x, csr, dense.bias)
        nbytes["CSR"] = csr.crow_indices().nbytes + csr.col_indices().nbytes + csr.values().nbytes
        if x.is_cpu and batch > plain.CSR_CHUNK:
            baselines["CSR in chunks"] = partial(plain.chunked_csr_linear, x, csr, dense.bias)
        if PackedLinear.suits(x):
            baselines["oneDNN"] = partial(PackedLinear(dense, batch), x)
    return Race(partial(layer, x), baselines, nbytes=nbytes)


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

    baselines: dict[str, Contender] = {"dense": partial(step, dense)}
    if PackedLinear.suits(x):
        baselines["oneDNN"] = partial(step, QuickLinear(dense))
    if x.is_cpu and x.dtype is torch.float32 and (theirs := plain.sparseprop_linear(dense)):
        baselines["SparseProp"] = partial(step, theirs)
    return Race(partial(step, layer), baselines, check)


def layer_case(
    features: tuple[int, int],
    batch: int,
    density: float,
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
    return Case("sparse", label + ", with backward" * backward, build, quick=quick)


CASES = [
    *(
        layer_case(features, 256, density, quick=features == _SMALL or density == 0.1)
        for features in (_SMALL, _LARGE)
        for density in (0.5, 0.3, 0.1, 0.02)
    ),
    layer_case(_SMALL, 256, 0.1, backward=True, quick=True),
    layer_case(_LARGE, 256, 0.1, backward=True),
    *(layer_case(_LARGE, 1, density, quick=density < 0.5) for density in (0.5, 0.1, 0.02)),
    layer_case(_SMALL, 4, 0.1),
    layer_case(_SMALL, 16, 0.1, quick=True),
    layer_case(_SMALL, 256, 0.1, block=(16, 16)),
    layer_case(_SMALL, 256, 0.1, dtype=torch.bfloat16),
]
