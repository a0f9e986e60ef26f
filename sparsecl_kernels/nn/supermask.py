"""Layers whose weights are frozen, and which learn a mask over them."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.functional import conv2d, linear

from ..formats.bit_mask import BitMask
from ..interop.wrappers import broadcast_state
from ..ops.convolution import Size
from ..ops.dense import quick_linear
from ..ops.masked import apply_mask, masked_linear
from ..ops.multitask import multitask_product
from ..ops.multitask.vectorised import PickedMask, picked_linear
from ..ops.products import check_linear_shapes, operands
from ..ops.supermask import (
    check_rule,
    chosen_mask,
    scored_linear,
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
from .masked import checked_words
from .parts import checked_features, current, dense_linear, linear_weight, mode_of
from .patterned import Structure, StructureTensor
from .weight import WeightedLayer

Layer = TypeVar("Layer", bound="SupermaskLayer")

# How far above the threshold the scores of given weights start, at most. Piggyback's start at half of it.
_HEAD_START = 0.01


class SupermaskLayer(WeightedLayer):
    """Frozen weights, `weight_orig`, under a mask that comes from `scores` or, without them, is fixed.

    The weights are given, or seeded: weight i is negative where bit i of the seed's Philox words is set,
    counted as in a `BitMask`. Saved layers depend on that: it is a file format.
    """

    # `rule` holds the bits of `density` and `threshold` as float64, with NaN for None. A frozen layer has the
    # `sizes` of its matrix, since the words alone would fit other layers too. Between a `SupSup`'s tasks,
    # a layer has the last one's mask as `last_words`, and its scores are empty.
    _STRUCTURE = ("rule", "seed", "mask_words", "sizes", "last_words")
    _STORED = "weight_orig"
    rule, seed, mask_words = StructureTensor(), StructureTensor(), StructureTensor()
    sizes, last_words = StructureTensor(), StructureTensor()

    # Each of these is None in some state of the layer.
    scores: Any
    weight_orig: Any
    _negative_words: Any = None
    _lent_words: Any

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
        self._rule = (
            None if density is None else float(density),
            None if threshold is None else check_finite("threshold", threshold),
        )
        self._chosen_seed = None if seed is None else checked_seed(seed)
        self._fan_in = max(self.matrix_shape[1], 1)
        self._scale = torch.tensor(math.sqrt(2 / self._fan_in), dtype=torch.float32, device="cpu").item()

        self.register_buffer("_like", torch.empty(0, device=device, dtype=dtype), persistent=False)
        check_floating("dtype", self._like)
        self.scores = nn.Parameter(self._like.new_empty(self.weight_shape))
        for name in "weight_orig", "bias":
            self.register_buffer(name, None, persistent=name == "bias")
        self._lent_words = None
        self._structure = {"seed": self._like.new_zeros((), dtype=torch.int64)}
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draws the scores and, unless one was chosen, the seed. Given weights stay."""
        if self._is_seeded:
            seed = self._chosen_seed
            seed = int(draw_seed("cpu")) if seed is None and not self._like.is_meta else seed or 0
            self._rebind(seed=self._like.new_full((), seed, dtype=torch.int64))
            self._grow_from_seed()
        elif not self._has_structure:
            self._rebind()
        if not self.frozen:
            self.reset_scores()

    def _rebind(self, **changes: Tensor | None) -> None:
        structure = self._structure | changes | {"rule": _bits_of(self._rule, self._like.device)}
        self._bind({name: each for name in self._STRUCTURE if (each := structure.get(name)) is not None})

    @property
    def _is_seeded(self) -> bool:
        return "seed" in self._structure

    @property
    def density(self) -> float | None:
        """The share of the weights that the mask keeps, or None if the mask is set by `threshold`."""
        return self._rule[0]

    @density.setter
    def density(self, density: float | None) -> None:
        self._rule = density, self._rule[1]
        self._rebind()

    @property
    def threshold(self) -> float | None:
        """The lowest score that is kept, if there is no `density`. None means 0."""
        return self._rule[1]

    @threshold.setter
    def threshold(self, threshold: float | None) -> None:
        self._rule = self._rule[0], threshold
        self._rebind()

    @torch.no_grad()
    def reset_scores(self, shares: Tensor | None = None) -> None:
        """Restarts the mask: at random over seeded weights, and close to the dense layer over given ones.

        `shares` has the weight's shape and values from 0 to 1, such as the mean of earlier masks. With it,
        the mask starts with the weights whose shares are largest or, under a threshold, at least 0.5.
        """
        if shares is not None:
            check_floating("shares", shares)
            check_device("shares", shares, "the layer", self.scores)
            if shares.shape != self.weight_shape:
                raise ValueError(f"shares must have shape {self.weight_shape}; got {tuple(shares.shape)}")
        if "last_words" in self._structure:
            with mode_of(self):
                self._rebind(last_words=None)
                self._resize_scores(self.weight_shape)
        bound, threshold = self._fan_in**-0.5, self.threshold or 0
        if shares is not None:
            self.scores.copy_(
                shares * bound if self.density is not None else (2 * shares - 1) * bound + threshold
            )
        elif self._is_seeded:
            self.scores.uniform_(threshold - bound, threshold + bound)
        elif self.density is None:
            self.scores.uniform_(threshold, threshold + _HEAD_START)
        else:
            self.scores.copy_(self.weight_orig.abs())

    @property
    def frozen(self) -> bool:
        """Whether the layer holds a fixed mask, and no scores."""
        return self.scores is None

    @property
    def mask(self) -> BitMask:
        """The weights that are kept, in the weight's shape."""
        if (words := self._fixed_words()) is not None:
            return BitMask(words, self.weight_shape)
        return chosen_mask(self._ranked().detach(), self.density, self.threshold)

    def _fixed_words(self) -> Any:
        self._check()
        lent, structure = self._lent_words, self._structure
        if lent is None:
            return structure.get("mask_words", structure.get("last_words"))
        if isinstance(lent, PickedMask):
            raise RuntimeError("a layer that has a mask for each sample has no one mask, and no one weight")
        return lent

    def _lend(self, words: Tensor | PickedMask | None) -> None:
        """Puts a task's mask in place of the layer's own, until it is given None."""
        vars(self)["_lent_words"] = words  # sooner than through `Module.__setattr__`

    def _release_scores(self) -> None:
        """Keeps the mask as bits, and frees the scores until `reset_scores`. FSDP2 owns sharded ones."""
        if "last_words" not in self._structure and not (self.frozen or self._mesh or self.scores.is_meta):
            with mode_of(self):
                self._rebind(last_words=self.mask.words)
                self._resize_scores((0,))

    def _resize_scores(self, shape: tuple[int, ...]) -> None:
        """They stay the same Parameter, which DDP and optimisers hold."""
        if self.scores.shape != shape:
            self.scores.grad, self.scores.data = None, self.scores.new_zeros(shape)

    def freeze(self: Layer) -> Layer:
        """Fixes the mask and frees the scores, in place. Seeded weights are then stored as sign bits."""
        words = self.mask.words
        sizes = torch.tensor(self.matrix_shape, device=words.device)
        self._rebind(mask_words=words, sizes=sizes, last_words=None)
        self.scores = None
        if self._is_seeded:
            self._grow_from_seed()
        return self

    def _grow_from_seed(self) -> None:
        count = math.prod(self.weight_shape)
        negative = random_words(self._structure["seed"], word_count(count)).to(torch.int32)
        self._negative_words, weight = negative, None
        if not self.frozen:
            everything, signs = (BitMask(words, self.weight_shape) for words in (negative | -1, negative))
            weight = signed_weight(self._like, everything, signs, self._scale)
        self.register_buffer("weight_orig", weight, persistent=False)

    def _adopt(self: Layer, dense: nn.Module) -> Layer:
        weight, bias = current(dense, "weight").detach(), current(dense, "bias")
        self._like, self._negative_words = weight.new_empty(0), None
        self._rebind(seed=None)
        self.register_buffer("weight_orig", weight.clone(memory_format=torch.contiguous_format))
        self.bias = None if bias is None else bias.detach().clone()
        self.scores = nn.Parameter(torch.empty_like(self.weight_orig))
        self.reset_scores()
        return self.train(dense.training)

    def _ranked(self) -> Tensor:
        return self.scores if self.density is None else self.scores.abs()

    def _negative(self) -> BitMask:
        return BitMask(self._negative_words, self.weight_shape)

    def _stored(self) -> Tensor:
        return self._like if self.weight_orig is None else self.weight_orig

    def _applied_weight(self) -> Tensor:
        if (words := self._fixed_words()) is None:
            return supermask(self.weight_orig, self._ranked(), density=self.density, threshold=self.threshold)
        if self.weight_orig is None:
            return signed_weight(self._like, self.mask, self._negative(), self._scale)
        return apply_mask(self.weight_orig, words, False)

    def _kept_part(self, weight: Tensor) -> Tensor:
        if self._is_seeded:
            raise ValueError(
                f"this {type(self).__name__}'s weights come from its seed, and cannot be written to"
            )
        return weight.where(self._is_kept(), self.weight_orig)

    def _is_kept(self) -> Tensor:
        return self.mask.to_bool()

    def _dense_tensors(self) -> tuple[nn.Parameter, nn.Parameter | None]:
        bias = None if self.bias is None else nn.Parameter(self.bias.clone())
        return nn.Parameter(self._applied_weight().detach()), bias

    def _checked_structure(self, structure: Structure) -> Structure:
        shapes = {"rule": (2,), "seed": (), "sizes": (2,)}
        for name in shapes.keys() & structure.keys():
            if (given := structure[name]).dtype is not torch.int64 or given.shape != shapes[name]:
                raise ValueError(
                    f"{name} must be int64 of shape {shapes[name]}; "
                    f"got {given.dtype} of shape {tuple(given.shape)}"
                )
        if ("mask_words" in structure) != ("sizes" in structure):
            raise ValueError("a frozen layer's mask_words and sizes load together; one is missing")
        if "mask_words" in structure and "last_words" in structure:
            raise ValueError("it has both mask_words and last_words")
        sizes, rule = structure.get("sizes"), structure.get("rule")
        if sizes is not None and not sizes.is_meta and sizes.tolist() != list(self.matrix_shape):
            raise ValueError(f"sizes must be {self.matrix_shape}; got {sizes.tolist()}")
        if rule is not None and not rule.is_meta:
            check_rule(*_rule_from(rule))
        return {
            name: checked_words(each, self.weight_shape) if name.endswith("words") else each.clone()
            for name, each in structure.items()
        }

    def _saved_structure(self, saved: Mapping[str, Tensor]) -> Structure | None:
        """Given weights of format 1 come with no integer at all, and still replace a seed."""
        structure = super()._saved_structure(saved)
        if structure is None and "weight_orig" in saved:
            return {"rule": _bits_of(self._rule, saved["weight_orig"].device)}
        return structure

    def _check_saved(self, saved: Mapping[str, Tensor], structure: Structure | None) -> None:
        shapes = {
            "scores": (0,) if "last_words" in (structure or self._structure) else self.weight_shape,
            "weight_orig": self.weight_shape,
            "bias": self.weight_shape[:1],
        }
        for name in shapes.keys() & saved.keys():
            if saved[name].shape != shapes[name]:
                raise ValueError(f"{name} must have shape {shapes[name]}; got {tuple(saved[name].shape)}")
        if (
            structure is not None
            and "seed" not in structure
            and "weight_orig" not in saved
            and self._is_seeded
        ):
            raise ValueError("it has neither a seed nor weights")
        if structure is not None and "mask_words" not in structure and "scores" not in saved:
            if self.frozen:
                raise ValueError("it has neither a mask nor scores")
            if ("last_words" in structure) != ("last_words" in self._structure):
                raise ValueError("its scores are missing")

    def _take_structure(self, structure: Structure) -> None:
        """The layer becomes of the structure's kind: seeded or given, frozen or not."""
        rule, lead = structure.get("rule"), next(iter(structure.values()))
        if rule is not None and not rule.is_meta:
            self._rule = _rule_from(rule)
        regrow = structure is not self._structure
        self._like, self._structure = self._like.new_empty(0, device=lead.device), structure
        if rule is None:  # format 1 saved none
            self._rebind()
        else:
            self._bind(structure)
        if "mask_words" in structure:
            self.scores = None
        else:
            self.scores = nn.Parameter(self._like.new_empty(0)) if self.frozen else self.scores
            self._resize_scores((0,) if "last_words" in structure else self.weight_shape)
        if self._is_seeded and regrow:
            self.bias = None
            self._grow_from_seed()

    def _make_room(self, saved: Mapping[str, Tensor]) -> None:
        if "weight_orig" in saved and not self._is_seeded:
            self._negative_words = None
            self.register_buffer("weight_orig", self._like.new_empty(self.weight_shape))
            self.bias = self._like.new_empty(self.weight_shape[0]) if "bias" in saved else None

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if "last_words" in self._structure and self.scores.numel():
            destination[prefix + "scores"] = self.scores.new_empty(0)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """Seeded weights are grown again in a new dtype, so that they stay equal to what their signs give."""
        before = self._like.dtype
        super()._apply(fn, recurse)
        if self._like.dtype is not before and self._is_seeded and self._has_structure:
            self._grow_from_seed()
        return self

    def _load_from_state_dict(self, *arguments: Any) -> None:
        super()._load_from_state_dict(*arguments)
        lead = self._stored() if self.frozen else self.scores  # with `assign`, it has brought its own dtype
        if lead.dtype is not self._like.dtype:
            self._like = lead.new_empty(0)
            if self._is_seeded:
                self._grow_from_seed()

    def _move_structure(self, device: torch.device) -> None:
        if self._has_structure and self._negative_words is not None:
            self._negative_words = self._negative_words.to(device)
        super()._move_structure(device)

    def _agree_across_shards(self) -> None:
        """FSDP2 shards only the scores."""
        super()._agree_across_shards()
        given = [] if self._is_seeded or not self._has_structure else [self.weight_orig, self.bias]
        for group in self._mesh.get_all_groups():
            for each in filter(torch.is_tensor, given):
                dist.broadcast(each, dist.get_global_rank(group, 0), group)

    def _share_state(self, group: Any) -> None:
        broadcast_state(self, group)
        if not self.frozen:  # DDP sizes its buckets now
            self._resize_scores(self.weight_shape)

    def _describe_rule(self) -> str:
        if self.frozen:
            return "frozen"
        return f"threshold={self.threshold or 0}" if self.density is None else f"density={self.density}"


def _bits_of(rule: tuple[float | None, float | None], device: torch.device) -> Tensor:
    numbers = [math.nan if each is None else each for each in rule]
    return torch.tensor(numbers, dtype=torch.float64, device="cpu").view(torch.int64).to(device)


def _rule_from(bits: Tensor) -> tuple[float | None, float | None]:
    density, threshold = (
        None if math.isnan(each) else each for each in bits.contiguous().view(torch.float64).tolist()
    )
    return density, threshold


class SupermaskLinear(SupermaskLayer, nn.Linear):
    """A linear layer whose weights are frozen, and which learns a mask over them.

    It maps `(..., in_features)` to `(..., out_features)`, and has no bias. The weights are
    `±sqrt(2 / in_features)`, with signs from `seed`, which by default follows `torch.manual_seed`.

    The only parameter is `scores`, `(out_features, in_features)`. The mask keeps each weight whose score is
    not below `threshold` (default 0). Given `density` instead, it keeps the `round(density * numel)` weights
    whose scores are largest in magnitude.

    >>> layer = sk.nn.SupermaskLinear(100, 20, density=0.25)
    >>> layer(torch.randn(8, 100)).shape, layer.mask.count()
    (torch.Size([8, 20]), 500)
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
        """A supermask layer over frozen copies of `layer`'s weight and bias.

        At first the mask keeps all the weights or, given `density`, the largest ones.
        """
        out_features, in_features = linear_weight(layer).shape
        return cls(in_features, out_features, density=density, threshold=threshold, device="meta")._adopt(
            layer
        )

    def to_dense(self) -> nn.Linear:
        """A copy with zeros for the weights that are masked out."""
        return dense_linear(*self._dense_tensors(), self.training)

    def forward(self, input: Tensor) -> Tensor:
        buffers: dict[str, Any] = self._buffers  # sooner than through `Module.__getattr__`
        weight, bias = buffers["weight_orig"], buffers["bias"]
        if isinstance(self._lent_words, PickedMask):
            self._check()
            return picked_linear(*self._operands(input, weight, bias), self._lent_words)
        words = self._fixed_words()
        if weight is None:
            x = self._operands(input, self._like, None)[0]
            check_device("the mask", BitMask(words, self.weight_shape).words, "x", x)
            return signed_linear(x, words, self._negative_words, self.out_features, self._scale)
        if "mask_words" in self._structure:
            return masked_linear(input, weight, self.mask, bias)
        check_floating("x", input)
        # torch's own product has a batching rule and a forward-mode derivative.
        if not torch.compiler.is_compiling() and is_transformed():
            if words is None or not is_mapped(words):
                return linear(*self._operands(input, self._applied_weight(), bias))
            x, weight, bias = self._operands(input, weight, bias)
            out = mapped_linear(x, weight, words)
            return out if bias is None else out + bias
        if self._may_run_from_bits(input, weight):
            check_linear_shapes(input, None, *self.weight_shape)
            if words is None:
                return scored_linear(input, weight, self._ranked(), self.density, self.threshold)
            return signed_linear(input, words, self._negative_words, self.out_features, self._scale)
        if words is None:
            return quick_linear(*self._operands(input, self._applied_weight(), bias))
        return multitask_product(*self._operands(input, weight, bias), words, None, False)

    def _operands(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor, Any]:
        x, weight, bias = operands(x, weight, bias, "the layer")
        check_linear_shapes(x, None, *self.weight_shape)
        return x, weight, bias

    def _may_run_from_bits(self, x: Tensor, weight: Tensor) -> bool:
        """A CPU multiplies by the signs of seeded weights sooner than by their floats."""
        plain = self._is_seeded and x.dtype is weight.dtype and not (weight.requires_grad or may_autocast())
        return plain and x.is_cpu and weight.is_cpu and self.bias is None

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, out_features={self.out_features}, {self._describe_rule()}"


class SupermaskConv2d(Convolution, SupermaskLayer, nn.Conv2d):
    """A convolution whose weights are frozen, and which learns a mask over them.

    `density`, `threshold` and `seed` are as for `SupermaskLinear`. The other arguments and the shapes are
    those of `torch.nn.Conv2d`, but there is no bias.

    >>> sk.nn.SupermaskConv2d(3, 8, 3, density=0.5)(torch.randn(2, 3, 10, 10)).shape
    torch.Size([2, 8, 8, 8])
    """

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
        """A supermask layer over frozen copies of `layer`'s weight and bias.

        At first the mask keeps all the weights or, given `density`, the largest ones.
        """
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
        x, weight, bias = operands(input, self._applied_weight(), self.bias, "the layer")
        self._check_images(x)
        x, padding = self._padded(x)
        return conv2d(x, weight, bias, self.stride, padding, self.dilation, self.groups)

    def extra_repr(self) -> str:
        return f"{self._describe()}, {self._describe_rule()}"
