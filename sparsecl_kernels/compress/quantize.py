"""Swaps a model's layers for int8 ones."""

import math
import warnings
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from ..formats import Int8Weight, Pattern
from ..nn.parts import mode_of
from ..nn.sparse import SparseLayer
from ..surgery.kinds import EMBEDDING, LINEAR, form_of, is_swapped, kind_of
from ..surgery.layers import effective_weight, is_sparse_enough, kept_weights, quantized, stored, weight_shape
from ..surgery.swap import replace
from ..surgery.tree import choose
from .batches import Data, batches_of, device_of
from .smoothing import Inputs, input_scales, probes

Model = TypeVar("Model", bound=nn.Module)

# Smaller dense layers, such as a classifier's head or a depthwise convolution, lose more than they gain.
_FEWEST_WEIGHTS, _FEWEST_INPUTS = 4096, 32


def quantize_(model: Model, data: Data | None = None) -> Model:
    """Converts sparse layers, and large dense layers and embeddings, to int8 in place, and returns the model.

    The model can then be used only for inference. Each weight gets one scale per output, and activations are
    quantised dynamically, at run time. Tied weights stay tied.

    `data` is an iterable of unlabelled batches. It is used to find outlier input channels, which are scaled
    down before they are quantised. Without it, they are found from random inputs and from the weights.

    >>> model = sk.sparsify_(nn.Sequential(nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 64)), 0.1)
    >>> sk.quantize_(model, [torch.randn(32, 64)])[0].values.dtype
    torch.int8
    """
    choice = choose(model, None, keeping_ties=True)
    if form_of(model):
        raise ValueError(
            f"model must hold its layers; got a bare {type(model).__name__}. Wrap it in nn.Sequential"
        )
    layers = [each for each in choice.layers if "int8" in kind_of(each).forms and _is_worthwhile(each)]
    for layer in layers:
        if stored(layer, "weight").is_meta:
            raise ValueError(f"{choice.names[layer]} is on the meta device; load the model's weights first")

    linear = [each for each in layers if kind_of(each) is LINEAR]
    batches = batches_of(data, device_of(model)) if data is not None else probes(model) if linear else ()
    inputs = Inputs(model, linear, batches, are_random=data is None)
    with mode_of(model), torch.no_grad():
        scales = _input_scales(linear, inputs)
        successors: dict[nn.Module, nn.Module] = {}
        for tied in _grouped(layers, lambda each: id(stored(each, "weight"))):
            source = max(tied, key=lambda each: kind_of(each) is EMBEDDING)  # a table has no pattern
            weight = _int8_weight(source, next((scales[each] for each in tied if each in scales), None))
            successors |= {layer: quantized(layer, weight) for layer in tied}
    replace(model, successors)

    skipped = [each for each in choice.skipped if form_of(each) in ("masked", "sparse")]
    if skipped:
        choice.warn_of_the_rest("quantize_", skipped)
    elif not any(form_of(each) == "int8" for each in model.modules()):
        warnings.warn(
            "quantize_ changed nothing: it found no sparse layer, and no large dense one", stacklevel=2
        )
    return model


def _is_worthwhile(layer: nn.Module) -> bool:
    outputs, *inputs = weight_shape(layer)
    return is_swapped(layer) or (math.prod(inputs) >= max(_FEWEST_INPUTS, _FEWEST_WEIGHTS / outputs))


def _grouped(layers: Iterable[nn.Module], key: Any) -> list[list[nn.Module]]:
    groups = defaultdict(list)
    for layer in layers:
        groups[key(layer)].append(layer)
    return list(groups.values())


def _input_scales(layers: Sequence[nn.Module], inputs: Inputs) -> dict[nn.Module, Tensor | None]:
    """Layers that read one tensor get the same scales, so that `fuse` can quantise it once."""
    scales: dict[nn.Module, Tensor | None] = {}
    for group in _grouped(layers, lambda each: inputs.first_reader.get(each, each)):
        shared = input_scales(
            [effective_weight(each) for each in group], inputs.tokens.get(group[0]), inputs.are_random
        )
        scales |= {each: None if shared is None else shared.clone() for each in group}
    return scales


def _int8_weight(layer: nn.Module, scales: Tensor | None) -> Int8Weight:
    if isinstance(layer, SparseLayer):
        pattern = layer.pattern
        return Int8Weight.from_float(
            layer.values, Pattern(pattern.crow.clone(), pattern.col.clone(), pattern.shape), scales
        )
    matrix = effective_weight(layer).flatten(1)
    if kind_of(layer) is EMBEDDING or not is_sparse_enough(layer):
        return Int8Weight.from_float(matrix.contiguous(), None, scales)
    mask = kept_weights(layer).flatten(1)
    return Int8Weight.from_float(matrix[mask], Pattern.from_mask(mask), scales)
