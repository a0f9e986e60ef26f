"""One-dimensional convolutions, which run as two-dimensional ones on images of a single row."""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

from torch import Tensor, nn

from ..formats.bit_mask import BitMask
from ..interop.taps import tapped
from ..ops.convolution import Size, masked_conv2d, sparse_conv2d
from ..ops.convolution.geometry import padded, padding_sides
from ..runtime.checks import check_floating
from .convolution import Convolution, convolution_settings
from .masked import MaskedLayer
from .sparse import SparseLayer

_ACROSS_THE_ROW = {"kernel_size": 1, "stride": 1, "padding": 0, "dilation": 1}


def as_planar(layer: Any) -> Any:
    """The settings of a convolution of one or two dimensions, as those of a two-dimensional one."""
    if not isinstance(layer, nn.Conv1d):
        return layer
    sizes = {name: _with_height(name, getattr(layer, name)) for name in _ACROSS_THE_ROW}
    return SimpleNamespace(**convolution_settings(layer, nn.Conv1d) | sizes)


def as_images(layer: nn.Module, activation: Tensor) -> Tensor:
    """A convolution's input, output or weight, for `as_planar(layer)`."""
    return activation.unsqueeze(-2) if isinstance(layer, nn.Conv1d) else activation


def _with_height(name: str, size: Any) -> Any:
    if name == "padding" and isinstance(size, str):
        return size
    sizes = size if isinstance(size, tuple | list) else (size,)
    if len(sizes) != 1:
        raise ValueError(f"{name} must be one integer; got {size}")
    return _ACROSS_THE_ROW[name], sizes[0]


class _Convolution1d(Convolution):
    """The settings of a `torch.nn.Conv1d`, under the same names."""

    _DENSE = nn.Conv1d
    output_padding: Any = (0,)

    def _configure(self, in_channels: int, out_channels: int, *settings: Any) -> Sequence[int]:
        sizes = map(_with_height, _ACROSS_THE_ROW, settings)
        super()._configure(in_channels, out_channels, *sizes, *settings[len(_ACROSS_THE_ROW) :])
        for name in _ACROSS_THE_ROW:
            if not isinstance(size := getattr(self, name), str):
                setattr(self, name, size[1:])
        return self.out_channels, self.in_channels // self.groups, *self.kernel_size

    def _image(self, x: Tensor) -> tuple[Tensor, tuple[Any, ...]]:
        """The input, padded unless that is with zeros, and the kernel's last arguments."""
        check_floating("x", x)
        least = self._least_pixels[1]
        if x.dim() not in (2, 3) or x.shape[-2] != self.in_channels or x.shape[-1] < least:
            raise ValueError(
                f"x must have shape ([batch,] {self.in_channels}, length), with a length from {least}; "
                f"got {tuple(x.shape)}"
            )
        kernel, stride, padding, dilation = (
            _with_height(name, getattr(self, name)) for name in _ACROSS_THE_ROW
        )
        image = x.unsqueeze(-2)
        if self.padding_mode != "zeros":
            image, padding = (
                padded(image, *padding_sides(padding, kernel, stride, dilation), self.padding_mode),
                0,
            )
        return image, (stride, padding, dilation, self.groups)


class SparseConv1d(_Convolution1d, SparseLayer, nn.Conv1d):
    """`torch.nn.Conv1d` with only a fraction of its weights. Shapes are those of `torch.nn.Conv1d`.

    `pattern` is over the weight seen as `(out_channels, in_channels / groups * kernel_size)`.

    >>> sk.nn.SparseConv1d(16, 32, 3, padding=1, density=0.1)(torch.randn(2, 16, 50)).shape
    torch.Size([2, 32, 50])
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
        cls, conv: nn.Conv1d, mask: Tensor | BitMask | None = None, block: Sequence[int] | None = None
    ) -> "SparseConv1d":
        """A copy of `conv` under `mask`, shaped as its weight or the pattern: by default, its non-zeros."""
        return cls(**convolution_settings(conv, nn.Conv1d), density=0, device="meta")._adopt(
            conv, mask, block
        )

    def to_dense(self) -> nn.Conv1d:
        """A copy, with zeros for the absent weights."""
        return self._dense_layer(self._dense_parameter())

    def forward(self, input: Tensor) -> Tensor:
        image, sizes = self._image(input)
        values, bias = self._parameter("values"), self._parameter("bias")
        out = sparse_conv2d(image, values, self.pattern, (1, *self.kernel_size), bias, *sizes)
        return tapped(self._tap, input, out.squeeze(-2))

    def extra_repr(self) -> str:
        return f"{self._describe()}, {self._describe_pattern()}"


class MaskedConv1d(_Convolution1d, MaskedLayer, nn.Conv1d):
    """`torch.nn.Conv1d` under a mask, as `MaskedConv2d` is in two dimensions. Shapes are `torch.nn.Conv1d`'s.

    >>> layer = sk.nn.MaskedConv1d(16, 32, 3)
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
        cls, layer: nn.Conv1d, mask: Tensor | BitMask | None = None, *, straight_through: bool = False
    ) -> "MaskedConv1d":
        """A copy of `layer` under `mask`, of its weight's shape: by default, its non-zeros."""
        settings = convolution_settings(layer, nn.Conv1d)
        return cls(**settings, straight_through=straight_through, device="meta")._adopt(layer, mask)

    def to_dense(self) -> nn.Conv1d:
        """A copy with zeros for the weights that are masked out."""
        return self._dense_layer(self._dense_parameter())

    def to_sparse(self) -> SparseConv1d:
        """A copy that stores only the kept weights."""
        return SparseConv1d(**self._own_settings(), density=0, device="meta")._adopt(self, self.mask)

    def forward(self, input: Tensor) -> Tensor:
        image, sizes = self._image(input)
        weight, bias = self._parameter("weight_orig").unsqueeze(2), self._parameter("bias")
        mask = BitMask(self.mask.words, weight.shape)
        return masked_conv2d(
            image, weight, mask, bias, *sizes, straight_through=self.straight_through
        ).squeeze(-2)

    def extra_repr(self) -> str:
        return f"{self._describe()}, straight_through={self.straight_through}"
