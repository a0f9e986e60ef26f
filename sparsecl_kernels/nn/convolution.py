"""Convolutions with sparse or masked weights."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from ..formats.bit_mask import BitMask
from ..interop.taps import tapped
from ..ops.convolution import Size, masked_conv2d, sparse_conv2d
from ..ops.convolution.geometry import padded, padding_sides, pair
from ..runtime.checks import check_choice, check_floating, check_integer
from .masked import MaskedLayer
from .parts import copy_of
from .sparse import SparseLayer

_PADDING_MODES = ("zeros", "reflect", "replicate", "circular")
_ARGUMENTS = (
    "in_channels",
    "out_channels",
    "kernel_size",
    "stride",
    "padding",
    "dilation",
    "groups",
    "padding_mode",
)


class Convolution:
    """The settings of a `torch.nn.Conv2d`, under the same names."""

    _DENSE: Any = nn.Conv2d
    bias: Any
    kernel_size: Any
    stride: Any
    padding: Any
    dilation: Any
    padding_mode: Any
    training: bool
    transposed = False
    output_padding: Any = 0, 0

    def _configure(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Size,
        stride: Size,
        padding: Size | str,
        dilation: Size,
        groups: int,
        padding_mode: str,
    ) -> Sequence[int]:
        """Checks and keeps the settings, and returns the weight's shape."""
        self.in_channels = check_integer("in_channels", in_channels, 1)
        self.out_channels = check_integer("out_channels", out_channels, 1)
        self.kernel_size = pair("kernel_size", kernel_size, 1)
        self.stride = pair("stride", stride, 1)
        self.dilation = pair("dilation", dilation, 1)
        before, after = padding_sides(padding, self.kernel_size, self.stride, self.dilation)
        self.padding = padding if isinstance(padding, str) else before
        self.groups = check_integer("groups", groups, 1)
        if in_channels % groups or out_channels % groups:
            raise ValueError(
                f"groups must divide both channel counts, {in_channels} and {out_channels}; got {groups}"
            )
        check_choice("padding_mode", padding_mode, _PADDING_MODES)
        self.padding_mode = padding_mode
        # Reflection leaves out the edge, and wrapping goes round once.
        self._least_pixels = tuple(
            max(
                dilation * (kernel - 1) + 1 - first - last,
                {"reflect": last + 1, "circular": last}.get(padding_mode, 1),
                1,
            )
            for kernel, dilation, first, last in zip(
                self.kernel_size, self.dilation, before, after, strict=True
            )
        )
        return self.out_channels, self.in_channels // self.groups, *self.kernel_size

    def _check_images(self, x: Tensor) -> None:
        shape, (height, width) = x.shape, self._least_pixels
        if (
            len(shape) not in (3, 4)
            or shape[-3] != self.in_channels
            or shape[-2] < height
            or shape[-1] < width
        ):
            raise ValueError(
                f"x must have shape ([batch,] {self.in_channels}, height, width), with at least "
                f"{height}x{width} pixels; got {tuple(shape)}"
            )

    def _padded(self, x: Tensor) -> tuple[Tensor, Size | str]:
        """The input, and the padding with zeros that it still needs."""
        if self.padding_mode == "zeros":
            return x, self.padding
        check_floating("x", x)
        self._check_images(x)
        sides = padding_sides(self.padding, self.kernel_size, self.stride, self.dilation)
        return padded(x, *sides, self.padding_mode), 0

    def _dense_layer(self, weight: nn.Parameter) -> Any:
        dense = self._DENSE(**self._own_settings(), device="meta")
        dense.weight = weight
        dense.register_parameter("bias", copy_of(self.bias))
        return dense.train(self.training)

    def _own_settings(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _ARGUMENTS}

    def _describe(self) -> str:
        described = [f"{name}={value!r}" for name, value in self._own_settings().items()]
        return ", ".join([*described, f"bias={self.bias is not None}"])


def convolution_settings(layer: object, dense: type = nn.Conv2d) -> dict[str, Any]:
    if not isinstance(layer, dense):
        raise TypeError(f"the layer must be a torch.nn.{dense.__name__}; got {type(layer).__name__}")
    return {name: getattr(layer, name) for name in _ARGUMENTS}


class SparseConv2d(Convolution, SparseLayer, nn.Conv2d):
    """`torch.nn.Conv2d` with only a fraction of its weights.

    `pattern` is over the weight seen as `(out_channels, in_channels / groups * height * width)`, and each row
    starts with `max(1, round(density * columns))` random entries. Shapes are those of `torch.nn.Conv2d`,
    and the output has the input's memory format.

    >>> sk.nn.SparseConv2d(16, 32, 3, padding=1, density=0.1)(torch.randn(2, 16, 8, 8)).shape
    torch.Size([2, 32, 8, 8])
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
        dtype: Any = None,
        *,
        density: float,
        block: Sequence[int] | None = None,
    ) -> None:
        shape = self._configure(
            in_channels, out_channels, kernel_size, stride, padding, dilation, groups, padding_mode
        )
        super().__init__(shape, bias, density, block, device, dtype)

    @classmethod
    def from_dense(
        cls, conv: nn.Conv2d, mask: Tensor | BitMask | None = None, block: Sequence[int] | None = None
    ) -> "SparseConv2d":
        """A copy of `conv` under `mask`, shaped as its weight or the pattern: by default, its non-zeros."""
        return cls(**convolution_settings(conv), density=0, device="meta")._adopt(conv, mask, block)

    def to_dense(self) -> nn.Conv2d:
        """A copy, with zeros for the absent weights."""
        return self._dense_layer(self._dense_parameter())

    def forward(self, input: Tensor) -> Tensor:
        x, padding = self._padded(input)
        out = sparse_conv2d(
            x,
            self._parameter("values"),
            self.pattern,
            self.kernel_size,
            self._parameter("bias"),
            self.stride,
            padding,
            self.dilation,
            self.groups,
        )
        return tapped(self._tap, input, out)

    def extra_repr(self) -> str:
        return f"{self._describe()}, {self._describe_pattern()}"


class MaskedConv2d(Convolution, MaskedLayer, nn.Conv2d):
    """A `torch.nn.Conv2d` under a mask that can change. It runs on sparse kernels when those are faster.

    Shapes are those of `torch.nn.Conv2d`. The parameter `weight_orig` holds all the weights, and the mask
    keeps all of them at first. With `straight_through`, the weights that are masked out get their gradient
    too.

    >>> layer = sk.nn.MaskedConv2d(16, 32, 3)
    >>> layer.set_mask(layer.weight_orig > 0)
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
        dtype: Any = None,
        *,
        straight_through: bool = False,
    ) -> None:
        shape = self._configure(
            in_channels, out_channels, kernel_size, stride, padding, dilation, groups, padding_mode
        )
        super().__init__(shape, bias, straight_through, device, dtype)

    @classmethod
    def from_dense(
        cls, layer: nn.Conv2d, mask: Tensor | BitMask | None = None, *, straight_through: bool = False
    ) -> "MaskedConv2d":
        """A copy of `layer` under `mask`, of its weight's shape: by default, its non-zeros."""
        return cls(**convolution_settings(layer), straight_through=straight_through, device="meta")._adopt(
            layer, mask
        )

    def to_dense(self) -> nn.Conv2d:
        """A copy with zeros for the weights that are masked out."""
        return self._dense_layer(self._dense_parameter())

    def to_sparse(self) -> SparseConv2d:
        """A copy that stores only the kept weights."""
        return SparseConv2d(**self._own_settings(), density=0, device="meta")._adopt(self, self.mask)

    def forward(self, input: Tensor) -> Tensor:
        x, padding = self._padded(input)
        sizes = self.stride, padding, self.dilation, self.groups
        weight, bias = self._parameter("weight_orig"), self._parameter("bias")
        return masked_conv2d(x, weight, self.mask, bias, *sizes, straight_through=self.straight_through)

    def extra_repr(self) -> str:
        return f"{self._describe()}, straight_through={self.straight_through}"
