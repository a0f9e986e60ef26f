"""Layers that keep a dense weight under a mask that may change at every step."""

import math
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from ..formats.bit_mask import BitMask
from ..ops.masked import apply_mask, check_mask, masked_linear
from ..runtime.bits import WORD_BITS, full_words
from ..runtime.checks import check_floating
from .parts import (
    checked_features,
    copy_of,
    current,
    dense_linear,
    linear_weight,
    mode_of,
    new_parameter,
    parameter_from,
)
from .patterned import Structure, StructureTensor
from .sparse import SparseLinear
from .weight import WeightedLayer

Layer = TypeVar("Layer", bound="MaskedLayer")


class MaskedLayer(WeightedLayer):
    """The state of a layer with every weight in the parameter `weight_orig`, under a `mask`."""

    _STRUCTURE = ("mask_words",)
    _STORED = "weight_orig"
    _SETTINGS = ("straight_through",)
    mask_words = StructureTensor()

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
        self.weight_orig = new_parameter(self.weight_shape, device, dtype)
        self._add_bias(bias, self.weight_orig)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draws new weights, as torch does. The mask stays; where there is none, all weights are kept."""
        self._draw_uniform(self.weight_orig, self.matrix_shape[1])
        if not self._has_structure:
            self._bind({"mask_words": full_words(math.prod(self.weight_shape), self.weight_orig.device)})

    @property
    def mask(self) -> BitMask:
        """The weights that are kept, in the weight's shape."""
        self._check()
        return BitMask(self._structure["mask_words"], self.weight_shape)

    def set_mask(self, mask: Tensor | BitMask) -> None:
        """Takes a bool tensor or a `BitMask` of the weight's shape. `weight_orig` keeps every value."""
        mask = (mask if isinstance(mask, BitMask) else BitMask.from_bool(mask)).to(self.weight_orig.device)
        check_mask(mask, self.weight_orig)
        if torch.compiler.is_compiling():
            self._bind({"mask_words": mask.words})
        elif not (mask.words.is_cpu and self._is_own({"mask_words": mask.words})):
            inference = mask.words.is_inference() or torch.is_inference_mode_enabled()
            with mode_of(self) if inference else nullcontext():
                self._bind({"mask_words": mask.words.clone() if inference else mask.words})

    def _adopt(self: Layer, dense: nn.Module, mask: Tensor | BitMask | None) -> Layer:
        """Copies the weights of a dense layer, under `mask`: by default, its non-zeros."""
        weight = current(dense, "weight")
        check_floating("the layer's weight", weight)
        self.weight_orig = parameter_from(
            weight.detach().clone(memory_format=torch.contiguous_format), weight
        )
        self.bias = copy_of(current(dense, "bias"))
        self.set_mask(self.weight_orig != 0 if mask is None else mask)
        return self.train(dense.training)

    def _applied_weight(self) -> Tensor:
        return apply_mask(self.weight_orig, self.mask.words, self.straight_through)

    def _kept_part(self, weight: Tensor) -> Tensor:
        return weight.where(self._is_kept(), self.weight_orig)

    def _is_kept(self) -> Tensor:
        return self.mask.to_bool()

    def _parameter_in(self, weight: Tensor) -> Tensor | None:
        if type(weight) is not nn.Parameter:
            return super()._parameter_in(weight)
        self._check_fits(weight, whole=True)
        return weight

    def _dense_parameter(self) -> nn.Parameter:
        return parameter_from(self._applied_weight().detach(), self.weight_orig)

    def _checked_structure(self, structure: Structure) -> Structure:
        return {"mask_words": checked_words(structure["mask_words"], self.weight_shape)}

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        is_dense = getattr(state.get(prefix + "weight"), "shape", None) == self.weight_shape
        if (
            is_dense
            and prefix + "mask_words" not in state
            and self._has_structure
            and not self._is_kept().all()
        ):
            raise ValueError(
                f"{prefix + 'weight'!r} is a dense layer's, and this layer would hide some of it. Call "
                "sk.densify_ first or, to keep the mask, name the entry 'weight_orig'"
            )
        super()._load_from_state_dict(state, prefix, *rest)


def checked_words(words: Tensor, shape: Sequence[int]) -> Tensor:
    """A copy of a mask's words that came from outside."""
    used = BitMask(words, shape).shape.numel() % WORD_BITS
    if used and not words.is_meta and int(words[-1]) >> used:
        raise ValueError("words must have no bit set beyond the last weight")
    return words.clone(memory_format=torch.contiguous_format)


class MaskedLinear(MaskedLayer, nn.Linear):
    """A `torch.nn.Linear` under a mask that can change. It runs on sparse kernels when those are faster.

    It maps `(..., in_features)` to `(..., out_features)`. The parameter `weight_orig` holds all the weights,
    and the mask keeps all of them at first. With `straight_through`, the weights that are masked out get
    their gradient too.

    >>> layer = sk.nn.MaskedLinear(100, 20)
    >>> layer.set_mask(layer.weight_orig.abs() > 0.09)
    >>> layer(torch.randn(8, 100)).shape
    torch.Size([8, 20])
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
        weight, bias = self._parameter("weight_orig"), self._parameter("bias")
        return masked_linear(input, weight, self.mask, bias, straight_through=self.straight_through)

    def extra_repr(self) -> str:
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        return f"{sizes}, bias={self.bias is not None}, straight_through={self.straight_through}"
