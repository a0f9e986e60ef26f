"""Sparse and masked products and convolutions."""

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from .... import functional
from ....baselines import sparse as stock
from ....baselines.convolution import masked_conv2d
from ....baselines.models import PackedLinear, QuickLinear
from ....nn import MaskedConv2d, MaskedLinear, SparseConv2d, SparseLinear
from ..comparison import Call, Comparison
from ..draw import Draw, Drawn


def sparse(draw: Draw) -> Drawn:
    return _sparse(draw, *draw.product(), draw.density(), draw.chance(0.3))


def sparse_at_a_tenth(draw: Draw) -> Drawn:
    draw.dtype, draw.backward = torch.float32, False
    return _sparse(draw, *_from_512(draw, None), 0.1, False)


def sparse_at_batch_256(draw: Draw) -> Drawn:
    draw.dtype, draw.backward = torch.float32, draw.chance(0.2)
    density = 0.1 if draw.backward else draw.pick([0.5, 0.3, 0.1, 0.02])
    return _sparse(draw, *_from_512(draw, 256), density, False)


def _from_512(draw: Draw, rows: int | None) -> tuple[int, int, int]:
    while True:
        batch, inputs, outputs = rows or draw.count(2, 8192), draw.width(512), draw.width(512)
        if draw.fits(batch * inputs * outputs, inputs * outputs):
            return batch, inputs, outputs


def _sparse(
    draw: Draw,
    batch: int,
    inputs: int,
    outputs: int,
    density: float,
    skewed: bool,
) -> Drawn:
    def build() -> Comparison:
        dense, x = nn.Linear(inputs, outputs, **draw.like), draw.normal(batch, inputs)
        mask = draw.mask(dense.weight.shape, density, skewed)
        dense.weight.data *= mask
        layer = SparseLinear.from_dense(dense, mask)
        arguments = layer.values, layer.pattern, layer.bias
        ours = draw.call(layer, lambda x: functional.sparse_linear(x, *arguments))
        baselines = dense_baselines(draw, dense, x)
        if not draw.backward:
            baselines |= _csr_baselines(dense, x)
        references = {}
        if (
            draw.backward
            and x.is_cpu
            and x.dtype is torch.float32
            and (theirs := stock.sparseprop_linear(dense))
        ):
            references["SparseProp"] = Call.of(theirs, x)
        return Comparison(
            Call.of(ours, x, layer), baselines, references, answer=lambda: linear(x, layer.weight, layer.bias)
        )

    return Drawn(f"{inputs}->{outputs}, batch {batch}, density {density}" + ", skewed" * skewed, build)


def dense_baselines(draw: Draw, dense: nn.Linear, x: Tensor) -> dict[str, Call]:
    """torch's layer or function and oneDNN, on a packed weight for inference."""
    weight, bias = dense.weight, dense.bias
    baselines = {"dense": Call.of(draw.call(dense, lambda x: linear(x, weight, bias)), x, dense)}
    if PackedLinear.suits(x):
        baselines["oneDNN"] = Call.of(QuickLinear(dense) if draw.backward else PackedLinear(dense, len(x)), x)
    return baselines


def _csr_baselines(dense: nn.Linear, x: Tensor) -> dict[str, Call]:
    if x.dtype is not torch.float32:
        return {}
    inputs = x, stock.to_csr(dense.weight), dense.bias
    baselines = {"CSR": Call(stock.csr_linear, inputs)}
    if x.is_cpu and len(x) > stock.CSR_CHUNK:
        baselines["CSR in chunks"] = Call(stock.chunked_csr_linear, inputs)
    return baselines


def masked(draw: Draw) -> Drawn:
    (batch, inputs, outputs), density, skewed = draw.product(), draw.density(), draw.chance(0.3)

    def build() -> Comparison:
        layer, x = MaskedLinear(inputs, outputs, **draw.like), draw.normal(batch, inputs)
        layer.set_mask(mask := draw.mask(layer.weight.shape, density, skewed))
        weight, bits, bias = layer.weight_orig, layer.mask, layer.bias
        ours = Call.of(draw.call(layer, lambda x: functional.masked_linear(x, weight, bits, bias)), x, layer)
        baseline = Call(stock.masked_linear, (x, weight, mask.to(draw.dtype), bias), ours.leaves)
        return Comparison(ours, {"weight * mask": baseline}).with_onednn()

    return Drawn(f"{inputs}->{outputs}, batch {batch}, density {density}" + ", skewed" * skewed, build)


def convolution(draw: Draw) -> Drawn:
    is_masked, density, skewed = draw.chance(0.25), draw.density(), draw.chance(0.3)
    kernel, stride, depthwise = draw.pick([1, 3, 5, 7], [4, 8, 1, 1]), draw.pick([1, 1, 2]), draw.chance(0.12)
    layout = draw.pick([torch.contiguous_format, torch.channels_last])
    while True:
        batch, inputs, side = draw.count(1, 256), draw.count(3, 2048), draw.count(4, 224)
        outputs, groups = (inputs, inputs) if depthwise else (draw.count(10, 2048), 1)
        weights, pixels = outputs * inputs // groups * kernel**2, batch * side**2
        if draw.backward and (kernel, stride) == (1, 2) and inputs < 16:
            layout = torch.contiguous_format  # or torch's own weight gradient corrupts the heap
        # A depthwise product is far from the peak rate.
        if draw.fits(
            weights * pixels / stride**2 * (20 if depthwise else 2), weights, pixels * (inputs + outputs)
        ):
            break

    def build() -> Comparison:
        dense = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, **draw.like)
        mask, sizes = draw.mask(dense.weight.shape, density, skewed), (stride, kernel // 2, 1, groups)
        dense.weight.data = (dense.weight.data * mask).contiguous(memory_format=layout)
        x = draw.normal(batch, inputs, side, side).detach().contiguous(memory_format=layout)
        x.requires_grad_(draw.backward)
        if is_masked:
            layer = MaskedConv2d.from_dense(dense, mask)
            arguments, factors = (
                (layer.weight_orig, layer.mask, layer.bias, *sizes),
                torch.empty_like(dense.weight),
            )
            factors.copy_(mask)
            ours = Call.of(draw.call(layer, lambda x: functional.masked_conv2d(x, *arguments)), x, layer)
            return Comparison(
                ours, {"weight * mask": Call.of(lambda x: masked_conv2d(x, dense, factors), x, dense)}
            )
        pruned = SparseConv2d.from_dense(dense, mask)
        stored, plain = (
            (pruned.values, pruned.pattern, kernel, pruned.bias, *sizes),
            (dense.weight, dense.bias, *sizes),
        )
        ours = Call.of(draw.call(pruned, lambda x: functional.sparse_conv2d(x, *stored)), x, pruned)
        return Comparison(
            ours, {"dense": Call.of(draw.call(dense, lambda x: torch.conv2d(x, *plain)), x, dense)}
        )

    words = [f"{inputs}->{outputs} {kernel}x{kernel}", f"{batch}x{side}x{side}", f"density {density}"]
    words += ["stride 2"] * (stride == 2) + ["depthwise"] * depthwise + ["skewed"] * skewed
    words += ["channels-last"] * (layout is torch.channels_last) + ["with-mask"] * is_masked
    return Drawn(", ".join(words), build)
