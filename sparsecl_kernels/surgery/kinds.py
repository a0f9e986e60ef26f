"""The registry of layers: each kind of dense layer, and the class that it has in each form.

A form's class has `weight_shape`, `to_dense()`, `_STORED`, which names the tensor that holds its weights, and
`_SETTINGS`, the attributes that a file keeps for it. Built with its kind's `arguments`, the form's `blank`
ones, `device` and `dtype`, it loads any state dict of its class. Registering it is all that `sk.save`,
`sk.load` and `from_pretrained` need.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeGuard

from torch import nn

from .. import nn as our
from ..nn.convolution import convolution_settings
from ..nn.quantized import QuantizedConv2d, QuantizedEmbedding, QuantizedLinear

# The forms between which `sparsify_` and `densify_` move a layer.
PRUNABLE = "dense", "masked", "sparse"


class Form(NamedTuple):
    """A class, the arguments that make its cheapest instance, and whether it takes `bias`."""

    cls: Any
    blank: Mapping[str, Any] = {}
    has_bias: bool = True


class Kind(NamedTuple):
    """`arguments(layer, weight_shape)` are the constructor's, for a layer of this kind in any form."""

    dense: Any
    forms: dict[str, Form]
    arguments: Callable[[Any, tuple[int, ...]], dict[str, Any]]


LINEAR = Kind(
    nn.Linear,
    {
        "masked": Form(our.MaskedLinear),
        "sparse": Form(our.SparseLinear, {"density": 0}),
        "supermask": Form(our.SupermaskLinear, has_bias=False),
        "int8": Form(QuantizedLinear),
    },
    lambda layer, shape: {"in_features": shape[1], "out_features": shape[0]},
)
CONVOLUTION = Kind(
    nn.Conv2d,
    {
        "masked": Form(our.MaskedConv2d),
        "sparse": Form(our.SparseConv2d, {"density": 0}),
        "supermask": Form(our.SupermaskConv2d, has_bias=False),
        "int8": Form(QuantizedConv2d),
    },
    lambda layer, shape: convolution_settings(layer),
)
CONVOLUTION_1D = Kind(
    nn.Conv1d,
    {"masked": Form(our.MaskedConv1d), "sparse": Form(our.SparseConv1d, {"density": 0})},
    lambda layer, shape: convolution_settings(layer, nn.Conv1d),
)
EMBEDDING = Kind(
    nn.Embedding,
    {"int8": Form(QuantizedEmbedding, has_bias=False)},
    lambda layer, shape: {
        "num_embeddings": shape[0],
        "embedding_dim": shape[1],
        "padding_idx": layer.padding_idx,
    },
)
KINDS = [LINEAR, CONVOLUTION, CONVOLUTION_1D, EMBEDDING]


def classify(module: nn.Module) -> tuple[Kind, str | None] | None:
    """A module's kind and form, or None if it is no layer of the registry.

    torch's own embedding has no form: it multiplies nothing, so only `quantize_` and loading take it.
    """
    for kind in KINDS:
        for name, form in kind.forms.items():
            if isinstance(module, form.cls):
                return kind, name
    dense = next((kind for kind in KINDS if isinstance(module, kind.dense)), None)
    if dense is None and transposed_linear_base(type(module)):
        dense = LINEAR
    return dense and (dense, None if dense is EMBEDDING else "dense")


def form_of(module: nn.Module) -> str | None:
    found = classify(module)
    return found and found[1]


def is_swapped(module: nn.Module) -> bool:
    return form_of(module) not in (None, "dense")


def kind_of(layer: nn.Module) -> Kind:
    found = classify(layer)
    if found is None:
        raise TypeError(f"the layer must be linear or convolutional; got {type(layer).__name__}")
    return found[0]


def is_dense(module: nn.Module) -> TypeGuard[nn.Linear | nn.Conv2d]:
    """Whether it is torch's own linear layer or convolution. Ours derive from those too."""
    return isinstance(module, nn.Linear | nn.Conv2d) and form_of(module) == "dense"


def transposed_linear_base(cls: type) -> type | None:
    """Hugging Face's `Conv1D`, known by name so that `transformers` need not be installed."""
    for base in cls.__mro__:
        if base.__name__ == "Conv1D" and base.__module__.startswith("transformers."):
            return base
    return None
