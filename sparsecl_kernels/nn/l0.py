"""Layers that learn what to prune, through hard-concrete gates (Louizos, Welling and Kingma, 2018)."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.functional import conv2d, linear

from ..ops.convolution import Size
from ..ops.dense import quick_linear
from ..ops.gates import TEMPERATURE, expected_l0, hard_concrete
from ..runtime.checks import (
    check_device,
    check_floating,
    check_integer,
    check_module,
    check_real,
    checked_positive,
)
from .convolution import Convolution, convolution_settings
from .parts import current, linear_weight, new_parameter, parameter_from

Dense = TypeVar("Dense", bound=nn.Module)
Gated = TypeVar("Gated", bound="GatedLayer")

_MANY_ROWS = 128


class GatedLayer(nn.Module):
    """A weight `(out, in, ...)` with a gate on each input, each output or each weight."""

    bias: nn.Parameter | None
    groups = 1

    def __init__(
        self,
        shape: Sequence[int],
        bias: bool,
        gates: str,
        droprate_init: float,
        temperature: float,
        device: torch.device | str | None,
        dtype: torch.dtype | None,
    ) -> None:
        super().__init__()
        gate_shapes = {"input": (shape[1] * self.groups,), "output": shape[:1], "weight": shape}
        if gates not in gate_shapes:
            raise ValueError(f'gates must be "input", "output" or "weight"; got {gates!r}')
        droprate_init = check_real("droprate_init", droprate_init)
        if not 0 < droprate_init < 1:
            raise ValueError(f"droprate_init must be strictly between 0 and 1; got {droprate_init}")
        self.gates, self.droprate_init, self.temperature = (
            gates,
            droprate_init,
            checked_positive("temperature", temperature),
        )
        self.weight = new_parameter(shape, device, dtype)
        self.register_parameter("bias", new_parameter(shape[:1], device, dtype) if bias else None)
        self.log_alpha = new_parameter(gate_shapes[gates], device, dtype)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draws new weights, and gates that start at `droprate_init`."""
        nn.init.kaiming_normal_(self.weight)
        if self.bias is not None:
            nn.init.zeros_(self.bias)
        nn.init.normal_(self.log_alpha, self._first_log_alpha, 0.01)

    @property
    def _first_log_alpha(self) -> float:
        return math.log((1 - self.droprate_init) / self.droprate_init)

    def _adopt(self: Gated, dense: nn.Module) -> Gated:
        """Takes a dense layer's weights, enlarged so that they are the same behind the test-time gates."""
        weight, bias = current(dense, "weight"), current(dense, "bias")
        self.log_alpha = nn.Parameter(weight.new_full(self.log_alpha.shape, self._first_log_alpha))
        gate = hard_concrete(weight.new_full((1,), self._first_log_alpha), training=False)
        if not (gate.is_meta or gate.item()):
            raise ValueError(
                f"droprate_init must leave the gates open, below 11/12; got {self.droprate_init}"
            )
        self.weight = parameter_from(weight.detach().contiguous() / gate, weight)
        if bias is not None:
            self.bias = parameter_from(bias.detach() / (gate if self.gates == "output" else 1), bias)
        return self.train(dense.training)

    def expected_l0(self) -> Tensor:
        """The expected number of weights behind open gates, biases apart: a scalar, in float32 at least."""
        wide = torch.promote_types(self.log_alpha.dtype, torch.float32)
        open_gates = expected_l0(self.log_alpha, temperature=self.temperature, dtype=wide)
        if self.gates == "weight":
            return open_gates
        return open_gates * (self.weight.numel() // self.log_alpha.numel())

    def _sample(self, weight: Tensor | None = None) -> Tensor:
        return hard_concrete(self.log_alpha, weight, training=self.training, temperature=self.temperature)

    def _check_input(self, x: Tensor) -> None:
        check_floating("x", x)
        check_device("x", x, "the layer", self.weight)
        if x.dtype is not self.weight.dtype and not torch.is_autocast_enabled(x.device.type):
            raise TypeError(f"x must be {self.weight.dtype}, as the layer is; got {x.dtype}")

    def _behind(self, gate: Tensor) -> tuple[Tensor, Tensor | None]:
        """The weight and the bias, times their gates."""
        bias = self.bias * gate if self.gates == "output" and self.bias is not None else self.bias
        if self.gates == "input":
            gate = gate.view(self.groups, -1).repeat_interleave(len(self.weight) // self.groups, 0)
        return self.weight * gate.view(*gate.shape, *[1] * (self.weight.dim() - gate.dim())), bias

    @torch.no_grad()
    def _folded_into(self, make_dense: Callable[..., Dense]) -> Dense:
        dense = make_dense(bias=self.bias is not None, device="meta")
        weight, bias = self._behind(hard_concrete(self.log_alpha, training=False))
        dense.register_parameter("weight", nn.Parameter(weight, self.weight.requires_grad))
        if bias is not None and self.bias is not None:
            dense.register_parameter("bias", nn.Parameter(bias.clone(), self.bias.requires_grad))
        return dense.train(self.training)


class L0Linear(GatedLayer):
    """`torch.nn.Linear` behind hard-concrete gates: `(..., in_features)` to `(..., out_features)`.

    `gates` puts one on each "input", each "output" (with its bias) or each "weight", and `log_alpha` has that
    shape. In training one sample serves a call; in evaluation the gates are fixed. Add `l0_penalty` to the
    loss to close them.

    >>> layer = sk.nn.L0Linear(100, 20)
    >>> loss = layer(torch.randn(8, 100)).square().mean() + 1e-4 * sk.l0_penalty(layer)
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        gates: str = "input",
        droprate_init: float = 0.5,
        temperature: float = TEMPERATURE,
    ) -> None:
        shape = check_integer("out_features", out_features, 1), check_integer("in_features", in_features, 1)
        super().__init__(shape, bias, gates, droprate_init, temperature, device, dtype)
        self.out_features, self.in_features = shape

    @classmethod
    def from_dense(cls, layer: nn.Linear, **options: Any) -> "L0Linear":
        """A layer with the outputs of `layer` in evaluation. The options are the constructor's keywords."""
        outputs, inputs = linear_weight(layer).shape
        return cls(inputs, outputs, layer.bias is not None, "meta", **options)._adopt(layer)

    def forward(self, x: Tensor) -> Tensor:
        self._check_input(x)
        if x.shape[-1:] != (self.in_features,):
            raise ValueError(f"x must have shape (..., {self.in_features}); got {tuple(x.shape)}")
        product: Any = quick_linear if x.is_cpu and not torch.is_autocast_enabled("cpu") else linear
        if self.gates == "weight":
            return product(x, self._sample(self.weight), self.bias)
        if self.gates == "input":
            gate = self._sample()
            if gate.requires_grad and not x.requires_grad and x.numel() >= _MANY_ROWS * self.in_features:
                # Gated inputs would need their gradient, a whole product that nothing else wants.
                return product(x, self.weight * gate, self.bias)
            return product(x * gate.to(x.dtype), self.weight, self.bias)
        out = product(x, self.weight, self.bias)
        return out * self._sample().to(out.dtype)

    def to_dense(self) -> nn.Linear:
        """A `torch.nn.Linear` of the same shape, with the test-time gates folded in."""
        return self._folded_into(partial(nn.Linear, self.in_features, self.out_features))

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"bias={self.bias is not None}, gates={self.gates!r}"
        )


class L0Conv2d(Convolution, GatedLayer):
    """`torch.nn.Conv2d` behind hard-concrete gates, as `L0Linear` is. Inputs and outputs are channels."""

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
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        gates: str = "output",
        droprate_init: float = 0.5,
        temperature: float = TEMPERATURE,
    ) -> None:
        shape = self._configure(
            in_channels, out_channels, kernel_size, stride, padding, dilation, groups, padding_mode
        )
        super().__init__(shape, bias, gates, droprate_init, temperature, device, dtype)

    @classmethod
    def from_dense(cls, layer: nn.Conv2d, **options: Any) -> "L0Conv2d":
        """A layer with the outputs of `layer` in evaluation. The options are the constructor's keywords."""
        settings = convolution_settings(layer)
        return cls(**settings, bias=layer.bias is not None, device="meta", **options)._adopt(layer)

    def forward(self, x: Tensor) -> Tensor:
        """Maps `(batch, in_channels, height, width)`, or one image, as `torch.nn.Conv2d` does."""
        self._check_input(x)
        self._check_images(x)
        by_weight = self.gates == "weight"
        weight, bias = (self._sample(self.weight), self.bias) if by_weight else self._behind(self._sample())
        x, padding = self._padded(x)
        return conv2d(x, weight, bias, self.stride, padding, self.dilation, self.groups)

    def to_dense(self) -> nn.Conv2d:
        """A `torch.nn.Conv2d` of the same shape, with the test-time gates folded in."""
        return self._folded_into(partial(nn.Conv2d, **self._own_settings()))

    def extra_repr(self) -> str:
        return f"{self._describe()}, gates={self.gates!r}"


def l0_penalty(model: nn.Module) -> Tensor:
    """The expected number of weights behind open gates in all of the model's L0 layers, as a scalar."""
    check_module("model", model)
    counts = [layer.expected_l0() for layer in model.modules() if isinstance(layer, GatedLayer)]
    return sum(counts[1:], counts[0]) if counts else torch.zeros(())
