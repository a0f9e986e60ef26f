"""Layers with int8 weights, for inference."""

import math
from collections.abc import Callable, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from ..formats.int8_weight import Int8Weight
from ..formats.packing import unpack_pattern
from ..formats.pattern import UNSTRUCTURED, Pattern
from ..ops.convolution import Size
from ..ops.convolution.geometry import is_channels_last
from ..ops.int8 import int8_conv2d, int8_linear, prepared
from ..ops.products import autocast
from ..ops.sparse import scatter_values
from ..ops.tokenwise import int8_embedding
from ..runtime.checks import check_floating, check_integer, check_tensor
from ..runtime.op import is_plain_inference, is_transformed
from ..runtime.precision import in_dtype, sparing
from ..runtime.torch_compat import is_tracing, may_autocast, tree_map_only, version_of
from .convolution import Convolution
from .parts import check_entries, checked_features, dense_linear, new_parameter
from .weight import PLACEHOLDER_SHAPE, LazyWeight

_STATE = ("values", "scales", "input_scales", "crow", "col", "geometry")
# Outside the layers, so that copies and pickles leave it behind. It holds the tensors whose ids it compares.
_PREPARED: WeakKeyDictionary[nn.Module, tuple[list[Any], Callable[..., Tensor]]] = WeakKeyDictionary()


class QuantizedLayer(nn.Module):
    """The state of a layer whose weight, seen as `(out, everything else)`, is an `Int8Weight`.

    Its buffers are that weight's tensors, the same on every machine. A new layer holds zeros, and is filled
    by `set_weight` or `load_state_dict`. Casts change the `dtype` that it reports and its bias, and no scale.
    """

    _STORED = "values"
    _SETTINGS = ()
    values: Tensor
    scales: Tensor
    bias: nn.Parameter | None

    def __init__(
        self, weight_shape: Sequence[int], bias: bool, device: Any, dtype: torch.dtype | None
    ) -> None:
        super().__init__()
        self.weight_shape = tuple(weight_shape)
        self.matrix_shape = self.weight_shape[0], math.prod(self.weight_shape[1:])
        zeros = new_parameter(self.weight_shape[:1], device, dtype)
        self.dtype = zeros.dtype
        self.register_parameter("bias", nn.init.zeros_(zeros) if bias else None)  # type: ignore[arg-type]
        integers = torch.zeros(self.matrix_shape, dtype=torch.int8, device=device)
        self._bind(Int8Weight(integers, torch.zeros_like(zeros, dtype=torch.float32)))

    @property
    def int8_weight(self) -> Int8Weight:
        """The weight as the kernels take it. It shares the layer's memory."""
        state: dict[str, Any] = self._buffers
        pattern = None if state["col"] is None else Pattern(state["crow"], state["col"], self.matrix_shape)
        return Int8Weight(state["values"], state["scales"], pattern, state["input_scales"])

    @property
    def weight(self) -> Tensor:
        """In floats, in the dense layer's shape, and read-only. It is built when its values are read."""
        if torch.compiler.is_compiling() or is_transformed() or is_tracing():
            return self._applied_weight()
        return LazyWeight.of(self, False, self.dtype)

    @property
    def density(self) -> float:
        """The share of the weights that exist."""
        return self.values.numel() / max(math.prod(self.matrix_shape), 1)

    def set_weight(self, weight: Int8Weight) -> None:
        """Takes `weight` without copying it, so two layers may share one."""
        self._check_weight(weight)
        self._bind(weight)

    def _multiply(self, product: Callable[..., Tensor], x: Tensor, **sizes: Any) -> Tensor:
        """Checking the weight takes longer than a product with one token, so it waits for a change."""
        bias = self.bias
        if not is_plain_inference(x, bias):
            return product(x, self.int8_weight, bias=bias, **sizes)
        state: dict[str, Any] = self._buffers
        stamp = [sizes, id(bias), *map(id, state.values()), version_of(state["values"])]
        if state["col"] is not None:
            stamp += version_of(state["crow"]), version_of(state["col"])
        kept = _PREPARED.get(self)
        if kept is None or kept[0] != stamp:
            kept = _PREPARED[self] = stamp, prepared(product, self.int8_weight, bias=bias, **sizes)
        return kept[1](x)

    def _stored(self) -> Tensor:
        return self.values

    def _applied_weight(self) -> Tensor:
        """In steps that write to nothing, so that a graph which wants only its dtype can drop them."""
        values, scales, pattern, input_scales = self.int8_weight
        weight = values.float()
        if pattern is not None:
            weight = scatter_values(weight, pattern.crow, pattern.col, pattern.shape[1])
        weight = weight * scales[:, None]
        return (
            (weight if input_scales is None else weight * input_scales).to(self.dtype).view(self.weight_shape)
        )

    def _write(self, weight: Tensor, *, whole: bool) -> None:
        raise ValueError(f"a {type(self).__name__}'s weight is read-only; call sk.densify_ first")

    def _dense_parameter(self) -> nn.Parameter:
        return nn.Parameter(self._applied_weight())

    def _bind(self, weight: Int8Weight) -> None:
        indices: tuple[Tensor | None, ...] = None, None, None
        if (pattern := weight.pattern) is not None:
            geometry = torch.tensor([*pattern.shape, *UNSTRUCTURED], device=pattern.device)
            indices = pattern.crow, pattern.col, geometry
        for name, tensor in zip(
            _STATE, (weight.values, weight.scales, weight.input_scales, *indices), strict=True
        ):
            self.register_buffer(name, tensor)

    def _check_weight(self, weight: Int8Weight) -> None:
        if not isinstance(weight, Int8Weight):
            raise TypeError(f"weight must be an Int8Weight; got {type(weight).__name__}")
        (rows, columns), pattern = self.matrix_shape, weight.pattern
        if pattern is not None and pattern.shape != self.matrix_shape:
            raise ValueError(f"pattern must have shape {self.matrix_shape}; got {tuple(pattern.shape)}")
        _check("values", weight.values, torch.int8, self.matrix_shape if pattern is None else (pattern.nnz,))
        _check("scales", weight.scales, torch.float32, (rows,))
        if weight.input_scales is not None:
            _check("input_scales", weight.input_scales, torch.float32, (columns,))

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        _PREPARED.pop(self, None)
        own = [each for each in self._buffers.values() if each is not None]
        self.dtype = fn(self.scales.new_empty(0, dtype=self.dtype)).dtype
        moved = sparing(fn, lambda tensor: any(tensor is each for each in own))
        return super()._apply(moved, recurse)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        """With a `weight` of one element, so that a dense layer refuses this state even if not strict."""
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[prefix + "weight"] = self.scales.new_zeros(PLACEHOLDER_SHAPE)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, metadata: Any, *rest: Any) -> None:
        """Takes a weight of any pattern. Its tensors mean nothing apart, so they load together."""
        check_entries(state, prefix, metadata, self.scales)
        try:
            if state.pop(prefix + "weight", self.scales[:1]).shape != PLACEHOLDER_SHAPE:
                raise ValueError("the state holds a float weight. Load it first, and then call sk.quantize_")
            unpack_pattern(state, prefix, self.matrix_shape)
            if saved := {name: state[prefix + name] for name in _STATE if prefix + name in state}:
                device = None if metadata.get("assign_to_params_buffers") else self.scales.device
                self.set_weight(self._saved_weight(saved, device))
        except (TypeError, ValueError) as error:
            raise ValueError(f"cannot load the {type(self).__name__} {prefix[:-1]!r}: {error}") from error
        state.update({prefix + name: self._buffers[name] for name in saved})
        super()._load_from_state_dict(state, prefix, metadata, *rest)

    def _saved_weight(self, saved: dict[str, Any], device: torch.device | None) -> Int8Weight:
        """In new tensors, so that nothing packed from the old ones outlives them. No device means no copy."""
        is_sparse = not saved.keys().isdisjoint(("crow", "col", "geometry"))
        needed = ("values", "scales", *(("crow", "col", "geometry") if is_sparse else ()))
        if missing := [name for name in needed if name not in saved]:
            raise ValueError(f"an int8 weight's tensors load together; {missing} are missing")
        pattern = Pattern.from_csr(saved["crow"], saved["col"], self.matrix_shape) if is_sparse else None
        if is_sparse and saved["geometry"].tolist() != [*self.matrix_shape, *UNSTRUCTURED]:
            raise ValueError(
                f"geometry must start with {self.matrix_shape}; got {saved['geometry'].tolist()}"
            )
        tensors = [saved.get(name) for name in ("values", "scales", "input_scales")]
        values, scales, input_scales = tree_map_only(
            Tensor, lambda each: each.to(device, copy=device is not None), tensors
        )
        return Int8Weight(values, scales, pattern and pattern.to(values.device), input_scales)


def _check(name: str, tensor: Tensor, dtype: torch.dtype, shape: tuple[int, ...]) -> None:
    check_tensor(name, tensor)
    if tensor.dtype is not dtype:
        raise TypeError(f"{name} must be {dtype}; got {tensor.dtype}")
    if tensor.shape != shape:
        raise ValueError(f"{name} must have shape {shape}; got {tuple(tensor.shape)}")


def _as_autocast_asks(x: Tensor) -> Tensor:
    check_floating("x", x)
    return autocast(x)[0] if may_autocast() else x


class QuantizedLinear(QuantizedLayer):
    """`torch.nn.Linear` with a sparse or dense int8 weight. `sk.quantize_` makes them.

    Maps `(..., in_features)` to `(..., out_features)`. Each token is quantised by itself, so its result does
    not depend on the rest of the batch. Backward raises.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        in_features, out_features = checked_features(in_features, out_features)
        super().__init__((out_features, in_features), bias, device, dtype)
        self.in_features, self.out_features = in_features, out_features

    def to_dense(self) -> nn.Linear:
        """A copy in floats."""
        return dense_linear(self._dense_parameter(), self.bias, self.training)

    def forward(self, input: Tensor) -> Tensor:
        return self._multiply(int8_linear, _as_autocast_asks(input))

    def extra_repr(self) -> str:
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        return f"{sizes}, bias={self.bias is not None}, density={self.density:.4g}"


class QuantizedConv2d(Convolution, QuantizedLayer):
    """`torch.nn.Conv2d` with a sparse or dense int8 weight. `sk.quantize_` makes them.

    The output has the input's memory format, and channels-last is the faster. Backward raises.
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
        bias: bool = True,
        padding_mode: str = "zeros",
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        shape = self._configure(
            in_channels, out_channels, kernel_size, stride, padding, dilation, groups, padding_mode
        )
        super().__init__(shape, bias, device, dtype)

    def _check_weight(self, weight: Int8Weight) -> None:
        super()._check_weight(weight)
        if weight.input_scales is not None:
            raise ValueError("a convolution's weight must have no input_scales")

    def to_dense(self) -> nn.Conv2d:
        """A copy in floats."""
        return self._dense_layer(self._dense_parameter())

    def forward(self, input: Tensor) -> Tensor:
        x, padding = self._padded(_as_autocast_asks(input))
        sizes = {"stride": self.stride, "padding": padding, "dilation": self.dilation, "groups": self.groups}
        out = self._multiply(int8_conv2d, x, kernel_size=self.kernel_size, **sizes)
        return out if is_channels_last(x) else out.contiguous()

    def extra_repr(self) -> str:
        return f"{self._describe()}, density={self.density:.4g}"


class QuantizedEmbedding(QuantizedLayer):
    """`torch.nn.Embedding` with an int8 table and a scale for each row. `sk.quantize_` makes them.

    Maps integers `(...)` to `(..., embedding_dim)`.
    """

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        shape = (
            check_integer("num_embeddings", num_embeddings, 0),
            check_integer("embedding_dim", embedding_dim, 0),
        )
        super().__init__(shape, False, device, dtype)
        self.num_embeddings, self.embedding_dim = shape
        self.padding_idx = padding_idx

    def _check_weight(self, weight: Int8Weight) -> None:
        super()._check_weight(weight)
        if weight.pattern is not None:
            raise ValueError("an embedding's weight must have no pattern")

    def to_dense(self) -> nn.Embedding:
        """A copy in floats."""
        table = nn.Embedding.from_pretrained(self._applied_weight(), False, self.padding_idx)
        return table.train(self.training)

    def forward(self, input: Tensor) -> Tensor:
        return in_dtype(int8_embedding(input, self.int8_weight), self.dtype)

    def extra_repr(self) -> str:
        return f"{self.num_embeddings}, {self.embedding_dim}"
