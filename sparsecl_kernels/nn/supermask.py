"""Layers whose weights are frozen, and which learn a mask over them."""

import math
from collections.abc import Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.functional import conv2d, linear

from ..formats.bit_mask import BitMask
from ..ops.convolution import Size
from ..ops.dense import quick_linear
from ..ops.masked import apply_mask, masked_linear
from ..ops.products import check_linear_shapes, operands
from ..ops.supermask import (
    check_rule,
    chosen_mask,
    scored_linear,
    scored_product,
    signed_linear,
    signed_weight,
    supermask,
)
from ..ops.supermask.vectorised import is_mapped, mapped_linear
from ..runtime.bits import word_count
from ..runtime.checks import check_device, check_finite, check_floating
from ..runtime.op import is_transformed
from ..runtime.philox import checked_seed, draw_seed, random_words
from ..runtime.torch_compat import may_autocast
from .convolution import Convolution, convolution_settings
from .patterned import PatternedLayer, check_entries, checked_features, current, dense_linear, linear_weight

Layer = TypeVar("Layer", bound="SupermaskLayer")

# How far above the threshold the scores of given weights start, at most. Piggyback's start at half of it.
_HEAD_START = 0.01


class SupermaskLayer(PatternedLayer):
    """A frozen `weight`, seeded or given, under a mask that comes from `scores` or, when set, `mask_words`.

    Seeded weight i is negative where bit i of the seed's Philox words is set, counted as in a `BitMask`.
    Saved layers depend on that: it is a file format.
    """

    _STRUCTURE = ("seed", "weight", "bias", "mask_words", "sizes", "_negative_words")

    # Each of these is None in some state of the layer.
    scores: Any
    seed: Any
    weight: Any
    bias: Any
    mask_words: Any
    sizes: Any  # of the weight as a matrix, once frozen: the words alone would fit other layers too
    _negative_words: Any

    _like: Tensor  # empty; it follows `to` even when no other float is left

    def __init__(
        self,
        weight_shape: Sequence[int],
        density: float | None,
        threshold: float | None,
        seed: int | None,
        device: Any,
        dtype: torch.dtype | None,
    ) -> None:
        super().__init__(weight_shape)
        check_rule(density, threshold)
        self.density = None if density is None else float(density)
        self.threshold = None if threshold is None else check_finite("threshold", threshold)
        self._chosen_seed = None if seed is None else checked_seed(seed)
        self._fan_in = max(self.matrix_shape[1], 1)
        self._scale = torch.tensor(math.sqrt(2 / self._fan_in), dtype=torch.float32, device="cpu").item()

        self.register_buffer("_like", torch.empty(0, device=device, dtype=dtype), persistent=False)
        check_floating("dtype", self._like)
        self.scores = nn.Parameter(self._like.new_empty(self.weight_shape))
        self.register_buffer("seed", self._like.new_empty((), dtype=torch.int64))
        for name in "weight", "bias", "mask_words", "sizes", "_negative_words":
            self.register_buffer(name, None, persistent=name != "_negative_words")
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draws the scores and, unless one was chosen, the seed. Given weights stay."""
        if self.seed is not None:
            seed = self._chosen_seed
            seed = int(draw_seed("cpu")) if seed is None and not self.seed.is_meta else seed or 0
            self.seed = torch.full_like(self.seed, seed)
            self._grow_from_seed()
        if not self.frozen:
            self.reset_scores()

    @torch.no_grad()
    def reset_scores(self, shares: Tensor | None = None) -> None:
        """Starts the mask afresh: at random over seeded weights, and as near the dense layer over given ones.

        With `shares`, of the weight's shape and between 0 and 1, it starts with the largest or, under a
        threshold, those from a half up.
        """
        bound, threshold = self._fan_in**-0.5, self.threshold or 0
        if shares is not None:
            check_floating("shares", shares)
            check_device("shares", shares, "the layer", self.scores)
            if shares.shape != self.weight_shape:
                raise ValueError(f"shares must have shape {self.weight_shape}; got {tuple(shares.shape)}")
            self.scores.copy_(
                shares * bound if self.density is not None else (2 * shares - 1) * bound + threshold
            )
        elif self.seed is not None:
            self.scores.uniform_(threshold - bound, threshold + bound)
        elif self.density is None:
            self.scores.uniform_(threshold, threshold + _HEAD_START)
        else:
            self.scores.copy_(self.weight.abs())

    @property
    def frozen(self) -> bool:
        """Whether the layer holds a fixed mask, and no scores."""
        return self.scores is None

    @property
    def mask(self) -> BitMask:
        """The weights that are kept, in the weight's shape."""
        if self.mask_words is not None:
            return BitMask(self.mask_words, self.weight_shape)
        return chosen_mask(self._ranked().detach(), self.density, self.threshold)

    def freeze(self: Layer) -> Layer:
        """Fixes the mask and drops the scores, in place. Seeded weights shrink to their signs."""
        self.mask_words, self.scores = self.mask.words, None
        self.sizes = torch.tensor(self.matrix_shape, device=self.mask_words.device)
        if self.seed is not None:
            self._grow_from_seed()
        return self

    def _grow_from_seed(self) -> None:
        count = math.prod(self.weight_shape)
        negative = random_words(self.seed, word_count(count)).to(torch.int32)
        self._negative_words, weight = negative, None
        if not self.frozen:
            everything, signs = (BitMask(words, self.weight_shape) for words in (negative | -1, negative))
            self._negative_words, weight = None, signed_weight(self._like, everything, signs, self._scale)
        self.register_buffer("weight", weight, persistent=False)

    def _adopt(self: Layer, dense: nn.Module) -> Layer:
        weight, bias = current(dense, "weight").detach(), current(dense, "bias")
        self._like, self.seed = weight.new_empty(0), None
        self.register_buffer("weight", weight.clone(memory_format=torch.contiguous_format))
        self.bias = None if bias is None else bias.detach().clone()
        self.scores = nn.Parameter(torch.empty_like(self.weight))
        self.reset_scores()
        return self.train(dense.training)

    def _ranked(self) -> Tensor:
        return self.scores if self.density is None else self.scores.abs()

    def _negative(self) -> BitMask:
        return BitMask(self._negative_words, self.weight_shape)

    def _masked_weight(self) -> Tensor:
        if self.mask_words is None:
            return supermask(self.weight, self._ranked(), density=self.density, threshold=self.threshold)
        if self.weight is None:
            return signed_weight(self._like, self.mask, self._negative(), self._scale)
        return apply_mask(self.weight, self.mask_words, False)

    def _dense_tensors(self) -> tuple[nn.Parameter, nn.Parameter | None]:
        bias = None if self.bias is None else nn.Parameter(self.bias.clone())
        return nn.Parameter(self._masked_weight().detach()), bias

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, metadata: Any, *rest: Any) -> None:
        """The layer becomes whichever kind was saved: seeded or given, frozen or not."""
        check_entries(state, prefix, metadata, self._like)
        saved = {key[len(prefix) :]: value for key, value in state.items() if key.startswith(prefix)}
        for name, dtype in ("seed", torch.int64), ("sizes", torch.int64), ("mask_words", torch.int32):
            if name in saved and saved[name].dtype is not dtype:
                raise ValueError(
                    f"cannot load {prefix + name!r}: it must be {dtype}; got {saved[name].dtype}"
                )
        expected = dict.fromkeys(("scores", "weight"), self.weight_shape)
        expected |= {"mask_words": (word_count(math.prod(self.weight_shape)),), "bias": self.weight_shape[:1]}
        for name, shape in (expected | {"seed": ()}).items():
            if name in saved and saved[name].shape != shape:
                raise ValueError(
                    f"cannot load {prefix + name!r}: it must have shape {shape}; "
                    f"got {tuple(saved[name].shape)}"
                )
        sizes = saved.get("sizes")
        if sizes is not None and not sizes.is_meta and sizes.tolist() != list(self.matrix_shape):
            raise ValueError(
                f"cannot load {prefix + 'sizes'!r}: it must be {self.matrix_shape}; got {sizes.tolist()}"
            )

        fresh = self._like.new_empty
        if "seed" in saved:
            self.seed, self.bias = fresh((), dtype=torch.int64), None
            self.register_buffer("weight", None, persistent=False)
        elif "weight" in saved:
            self.seed = self._negative_words = None
            self.register_buffer("weight", fresh(self.weight_shape))
            self.bias = fresh(expected["bias"]) if "bias" in saved else None
        if "mask_words" in saved:  # new memory, since a BitMask may share the old words
            self.mask_words, self.scores = fresh(expected["mask_words"], dtype=torch.int32), None
            self.sizes = torch.tensor(self.matrix_shape, device=self._like.device)
        elif "scores" in saved and self.frozen:
            self.mask_words, self.sizes, self.scores = None, None, nn.Parameter(fresh(self.weight_shape))

        super()._load_from_state_dict(state, prefix, metadata, *rest)
        # With `assign`, the loaded tensors bring their own device and dtype.
        lead = next(each for each in (self.scores, self.weight, self.mask_words) if each is not None)
        dtype = lead.dtype if lead.is_floating_point() else self._like.dtype
        self._like = torch.empty(0, device=lead.device, dtype=dtype)
        if self.seed is not None:
            self._grow_from_seed()

    def _share_structure(self, group: Any) -> None:
        share_state(self, group)

    def _describe_rule(self) -> str:
        if self.frozen:
            return "frozen"
        return f"threshold={self.threshold or 0}" if self.density is None else f"density={self.density}"


def share_state(module: nn.Module, group: Any) -> None:
    """Gives every rank of a process group the state of its first, whose shapes may differ from their own."""
    state = module.state_dict()
    if not any(tensor.is_meta for tensor in state.values()):
        message = [{name: tensor.cpu() for name, tensor in state.items()}]
        dist.broadcast_object_list(
            message, dist.get_global_rank(group, 0), group, next(module.buffers()).device
        )
        module.load_state_dict(message[0])


class SupermaskLinear(SupermaskLayer):
    """A linear layer, `(..., in_features)` to `(..., out_features)`, that learns only a mask.

    Its weights are `±sqrt(2 / in_features)`, with signs from `seed`. The mask keeps the `scores` that are not
    below `threshold` (default 0) or, given `density`, that share of them with the largest absolute values.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        *,
        density: float | None = None,
        threshold: float | None = None,
        seed: int | None = None,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        in_features, out_features = checked_features(in_features, out_features)
        super().__init__((out_features, in_features), density, threshold, seed, device, dtype)
        self.in_features, self.out_features = in_features, out_features

    @classmethod
    def from_dense(
        cls, layer: nn.Linear, *, density: float | None = None, threshold: float | None = None
    ) -> "SupermaskLinear":
        """A mask over frozen copies of `layer`'s weight and bias. All, or the largest, start kept."""
        out_features, in_features = linear_weight(layer).shape
        return cls(in_features, out_features, density=density, threshold=threshold, device="meta")._adopt(
            layer
        )

    def to_dense(self) -> nn.Linear:
        """A copy with zeros for the weights that are masked out."""
        return dense_linear(*self._dense_tensors(), self.training)

    def forward(self, input: Tensor) -> Tensor:
        weight, words = self.weight, self.mask_words
        if weight is None:
            x = operands(input, self._like, None, "the layer")[0]
            check_linear_shapes(x, None, *self.weight_shape)
            check_device("the mask", BitMask(words, self.weight_shape).words, "x", x)
            return signed_linear(x, words, self._negative_words, self.out_features, self._scale)
        if self.frozen:
            return masked_linear(input, weight, self.mask, self.bias)
        check_floating("x", input)
        check_linear_shapes(input, None, *self.weight_shape)
        if words is not None and is_mapped(words):
            x, weight, bias = operands(input, weight, self.bias, "the layer")
            out = mapped_linear(x, weight, words)
            return out if bias is None else out + bias
        # torch's own product has a batching rule and a forward-mode derivative.
        transformed = not torch.compiler.is_compiling() and is_transformed()
        if not transformed and self._may_run_from_bits(input, weight):
            if words is not None:  # by the same sums, so that a stored task answers as it did when learned
                return scored_product(input, weight, weight, self.mask.words, 0.0, False)
            return scored_linear(input, weight, self._ranked(), self.density, self.threshold)
        product = linear if transformed else quick_linear
        return product(*operands(input, self._masked_weight(), self.bias, "the layer"))

    def _may_run_from_bits(self, x: Tensor, weight: Tensor) -> bool:
        """A CPU multiplies by the signs of seeded weights sooner than by their floats."""
        plain = x.dtype is weight.dtype and not (weight.requires_grad or may_autocast())
        return plain and x.is_cpu and weight.is_cpu and self.seed is not None and self.bias is None

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, out_features={self.out_features}, {self._describe_rule()}"


class SupermaskConv2d(Convolution, SupermaskLayer):
    """`torch.nn.Conv2d` with no bias argument, learning only a mask, as `SupermaskLinear` does."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Size,
        stride: Size = 1,
        padding: Size | str = 0,
        dilation: Size = 1,
        groups: int = 1,
        *,
        padding_mode: str = "zeros",
        density: float | None = None,
        threshold: float | None = None,
        seed: int | None = None,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        shape = self._configure(
            in_channels, out_channels, kernel_size, stride, padding, dilation, groups, padding_mode
        )
        super().__init__(shape, density, threshold, seed, device, dtype)

    @classmethod
    def from_dense(
        cls, layer: nn.Conv2d, *, density: float | None = None, threshold: float | None = None
    ) -> "SupermaskConv2d":
        """A mask over frozen copies of `layer`'s weight and bias. All, or the largest, start kept."""
        return cls(**convolution_settings(layer), density=density, threshold=threshold, device="meta")._adopt(
            layer
        )

    def to_dense(self) -> nn.Conv2d:
        """A copy with zeros for the weights that are masked out."""
        weight, bias = self._dense_tensors()
        dense = self._dense_layer(weight)
        dense.register_parameter("bias", bias)
        return dense

    def forward(self, input: Tensor) -> Tensor:
        """Maps `(batch, in_channels, height, width)`, or one image, as `torch.nn.Conv2d` does."""
        x, weight, bias = operands(input, self._masked_weight(), self.bias, "the layer")
        self._check_images(x)
        x, padding = self._padded(x)
        return conv2d(x, weight, bias, self.stride, padding, self.dilation, self.groups)

    def extra_repr(self) -> str:
        return f"{self._describe()}, {self._describe_rule()}"
