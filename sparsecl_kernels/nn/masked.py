"""Layers that keep a dense weight under a mask that may change at every step."""

import math
from collections.abc import Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from ..formats.bit_mask import BitMask
from ..ops.masked import apply_mask, check_mask, masked_linear
from ..runtime.bits import WORD_BITS, full_words
from ..runtime.checks import check_floating
from .patterned import (
    PatternedLayer,
    check_entries,
    checked_features,
    copy_of,
    current,
    dense_linear,
    linear_weight,
    mode_of,
    new_parameter,
    parameter_from,
)
from .sparse import SparseLinear

Layer = TypeVar("Layer", bound="MaskedLayer")


class MaskedLayer(PatternedLayer):
    """The state of a layer with a dense `weight` and a `mask`, whose words are the buffer `mask_words`."""

    _STRUCTURE = ("mask_words",)
    mask_words: Tensor

    def __init__(
        self,
        weight_shape: Sequence[int],
        bias: bool,
        straight_through: bool,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(weight_shape)
        self.straight_through = bool(straight_through)
        self.weight = new_parameter(self.weight_shape, device, dtype)
        self._add_bias(bias, self.weight)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draws new weights, as torch does, and keeps them all."""
        self._draw_uniform(self.weight, self.matrix_shape[1])
        self.register_buffer("mask_words", full_words(math.prod(self.weight_shape), self.weight.device))

    @property
    def mask(self) -> BitMask:
        """The weights that are kept, in the weight's shape."""
        buffers: dict[str, Any] = self._buffers  # sooner than through `Module.__getattr__`
        return BitMask(buffers["mask_words"], self.weight_shape)

    def set_mask(self, mask: Tensor | BitMask) -> None:
        """Takes a bool tensor or a `BitMask` of the weight's shape. Every weight keeps its value."""
        mask = (mask if isinstance(mask, BitMask) else BitMask.from_bool(mask)).to(self.weight.device)
        check_mask(mask, self.weight)
        self._bind(mask.words)

    def _bind(self, words: Tensor) -> None:
        if not torch.compiler.is_compiling() and words.is_inference():
            with mode_of(self):
                words = words.clone()
        self.mask_words = words

    def _adopt(self: Layer, dense: nn.Module, mask: Tensor | BitMask | None) -> Layer:
        """Copies the weights of a dense layer, under `mask`: by default, its non-zeros."""
        weight = current(dense, "weight")
        check_floating("the layer's weight", weight)
        self.weight = parameter_from(weight.detach().clone(memory_format=torch.contiguous_format), weight)
        self.bias = copy_of(current(dense, "bias"))
        self.set_mask(self.weight != 0 if mask is None else mask)
        return self.train(dense.training)

    def _dense_parameter(self) -> nn.Parameter:
        return parameter_from(apply_mask(self.weight.detach(), self.mask_words, False), self.weight)

    def _checked_words(self, words: Tensor) -> Tensor:
        used = BitMask(words, self.weight_shape).shape.numel() % WORD_BITS
        if used and not words.is_meta and int(words[-1]) >> used:
            raise ValueError("words must have no bit set beyond the last weight")
        return words.clone(memory_format=torch.contiguous_format)

    def _take_structure(self, structure: dict[str, Tensor]) -> None:
        self.mask_words = self._checked_words(structure["mask_words"]).to(self.mask_words.device)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, metadata: Any, *rest: Any) -> None:
        check_entries(state, prefix, metadata, self.weight)
        key = prefix + "mask_words"
        if key in state:
            try:
                state[key] = self._checked_words(state[key])
            except (TypeError, ValueError) as error:
                raise ValueError(f"cannot load {key!r}: {error}") from error
            self._bind(torch.empty_like(self.mask_words))  # a BitMask may share the old words
        super()._load_from_state_dict(state, prefix, metadata, *rest)


class MaskedLinear(MaskedLayer):
    """`torch.nn.Linear` under a mask, on the sparse kernels whenever the mask is sparse enough to pay.

    Maps `(..., in_features)` to `(..., out_features)`. All weights are kept at first. With
    `straight_through`, those that are masked out get their gradient too.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        straight_through: bool = False,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        in_features, out_features = checked_features(in_features, out_features)
        super().__init__((out_features, in_features), bias, straight_through, device, dtype)
        self.in_features, self.out_features = in_features, out_features

    @classmethod
    def from_dense(
        cls, layer: nn.Linear, mask: Tensor | BitMask | None = None, *, straight_through: bool = False
    ) -> "MaskedLinear":
        """A copy of `layer` under `mask`, `(out, in)`: by default, its non-zeros."""
        out_features, in_features = linear_weight(layer).shape
        return cls(in_features, out_features, straight_through=straight_through, device="meta")._adopt(
            layer, mask
        )

    def to_dense(self) -> nn.Linear:
        """A copy with zeros for the weights that are masked out."""
        return dense_linear(self._dense_parameter(), self.bias, self.training)

    def to_sparse(self) -> SparseLinear:
        """A copy that stores only the kept weights."""
        return SparseLinear(self.in_features, self.out_features, density=0, device="meta")._adopt(
            self, self.mask
        )

    def forward(self, input: Tensor) -> Tensor:
        return masked_linear(input, self.weight, self.mask, self.bias, straight_through=self.straight_through)

    def extra_repr(self) -> str:
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        return f"{sizes}, bias={self.bias is not None}, straight_through={self.straight_through}"
