"""Layers with a Gaussian over each weight, trained by Bayes by Backprop (Blundell et al., 2015)."""

import math
from collections.abc import Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.functional import conv2d

from ..ops.convolution import Size
from ..ops.dense import quick_linear
from ..ops.gaussian import PRIOR, Prior, checked_prior, log_mixture, sample
from ..ops.products import check_linear_shapes, operands
from ..runtime.checks import check_finite, check_module
from ..runtime.philox import draw_seed
from .convolution import Convolution, convolution_settings
from .parts import (
    checked_features,
    copy_of,
    current,
    dense_linear,
    linear_weight,
    new_parameter,
    parameter_from,
)

Layer = TypeVar("Layer", bound="BayesianLayer")

RHO_INIT = -5.0


class BayesianLayer(nn.Module):
    """A mean `mu` and a deviation `softplus(rho)` for each bias, and each entry of a weight `(out, ...)`."""

    bias_mu: nn.Parameter | None
    bias_rho: nn.Parameter | None

    def __init__(
        self,
        shape: Sequence[int],
        bias: bool,
        prior: Prior,
        rho_init: float,
        device: torch.device | str | None,
        dtype: torch.dtype | None,
    ) -> None:
        super().__init__()
        self.prior, self.rho_init = checked_prior(prior), check_finite("rho_init", rho_init)
        self.weight_mu = new_parameter(shape, device, dtype)
        self.weight_rho = new_parameter(shape, device, dtype)
        for name in "bias_mu", "bias_rho":
            self.register_parameter(name, new_parameter(shape[:1], device, dtype) if bias else None)
        self._draws: list[tuple[list[Tensor], Tensor]] | None = None  # seeds and divergence, when asked for
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """The means as torch draws weights, and rho within about 0.1 of `rho_init`."""
        inputs = math.prod(self.weight_mu.shape[1:])
        bound = inputs**-0.5 if inputs else 0
        for mu, rho in self.posteriors():
            nn.init.uniform_(mu, -bound, bound)
            nn.init.normal_(rho, self.rho_init, 0.1)

    def posteriors(self) -> list[tuple[nn.Parameter, nn.Parameter]]:
        """`(mu, rho)` of the weight, and of the bias if there is one."""
        pairs = [(self.weight_mu, self.weight_rho)]
        if self.bias_mu is not None and self.bias_rho is not None:
            pairs.append((self.bias_mu, self.bias_rho))
        return pairs

    def _adopt(self: Layer, dense: nn.Module) -> Layer:
        """Takes a dense layer's weights as the means."""
        for name in ("weight", "bias")[: len(self.posteriors())]:
            mean = current(dense, name)
            rho = mean.new_empty(mean.shape).normal_(self.rho_init, 0.1)
            setattr(self, f"{name}_mu", parameter_from(mean.new_empty(mean.shape).copy_(mean.detach()), mean))
            setattr(self, f"{name}_rho", parameter_from(rho, mean))
        return self.train(dense.training)

    def _operands(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        weight, bias = self._sample() if self.training else (self.weight_mu, self.bias_mu)
        return operands(x, weight, bias, "the layer")

    def _sample(self) -> tuple[Any, Any]:
        seeds = [draw_seed(mu.device) for mu, _ in self.posteriors()]
        weight, bias, divergence = self._drawn_from(seeds)
        if self._draws is not None:
            self._draws.append((seeds, divergence))
        return weight, bias

    def _drawn_from(self, seeds: list[Tensor]) -> tuple[Tensor, Tensor | None, Tensor]:
        mixture = None if self._draws is None else log_mixture(self.prior)
        weight, divergence = sample(self.weight_mu, self.weight_rho, seeds[0], mixture)
        if self.bias_mu is None:
            return weight, None, divergence
        bias, of_bias = sample(self.bias_mu, self.bias_rho, seeds[1], mixture)
        return weight, bias, divergence + of_bias

    def _mean_divergence(self) -> Tensor:
        """Over the calls so far. One inside a reentrant checkpoint has no graph, so it is made again."""
        needs_graph = torch.is_grad_enabled() and any(each.requires_grad for each in self.parameters())
        terms = [
            self._drawn_from(seeds)[2] if needs_graph and not divergence.requires_grad else divergence
            for seeds, divergence in self._draws or ()
        ]
        return terms[0] if len(terms) == 1 else torch.stack(terms).mean()


class BayesianLinear(BayesianLayer):
    """`torch.nn.Linear` with every weight and bias drawn from `N(mu, softplus(rho)^2)`.

    In training one sample serves a call; evaluation uses the means. `prior` is `gaussian_sample`'s. Call the
    model through `with_divergence` to get the term that ties the weights to it.

    >>> out, divergence = sk.with_divergence(sk.nn.BayesianLinear(100, 20), torch.randn(8, 100))
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        prior: Prior = PRIOR,
        rho_init: float = RHO_INIT,
    ) -> None:
        self.in_features, self.out_features = checked_features(in_features, out_features)
        super().__init__((self.out_features, self.in_features), bias, prior, rho_init, device, dtype)

    @classmethod
    def from_dense(cls, layer: nn.Linear, **options: Any) -> "BayesianLinear":
        """A layer whose means are the weights of `layer`. The options are `prior` and `rho_init`."""
        outputs, inputs = linear_weight(layer).shape
        return cls(inputs, outputs, layer.bias is not None, "meta", **options)._adopt(layer)

    def forward(self, x: Tensor) -> Tensor:
        """Maps `(..., in_features)` to `(..., out_features)`."""
        x, weight, bias = self._operands(x)
        check_linear_shapes(x, None, self.out_features, self.in_features)
        return quick_linear(x, weight, bias)

    def to_dense(self) -> nn.Linear:
        """A `torch.nn.Linear` with the means."""
        weight = parameter_from(self.weight_mu.detach().clone(), self.weight_mu)
        return dense_linear(weight, self.bias_mu, self.training)

    def extra_repr(self) -> str:
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        return f"{sizes}, bias={self.bias_mu is not None}"


class BayesianConv2d(Convolution, BayesianLayer):
    """`torch.nn.Conv2d` with Gaussian weights and biases, as `BayesianLinear` has.

    >>> out, divergence = sk.with_divergence(sk.nn.BayesianConv2d(3, 8, 3), torch.randn(2, 3, 10, 10))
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
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        prior: Prior = PRIOR,
        rho_init: float = RHO_INIT,
    ) -> None:
        shape = self._configure(
            in_channels, out_channels, kernel_size, stride, padding, dilation, groups, padding_mode
        )
        super().__init__(shape, bias, prior, rho_init, device, dtype)

    @classmethod
    def from_dense(cls, layer: nn.Conv2d, **options: Any) -> "BayesianConv2d":
        """A layer whose means are the weights of `layer`. The options are `prior` and `rho_init`."""
        settings = convolution_settings(layer)
        return cls(**settings, bias=layer.bias is not None, device="meta", **options)._adopt(layer)

    def forward(self, x: Tensor) -> Tensor:
        """Maps `(batch, in_channels, height, width)`, or one image, as `torch.nn.Conv2d` does."""
        x, weight, bias = self._operands(x)
        self._check_images(x)
        x, padding = self._padded(x)
        return conv2d(x, weight, bias, self.stride, padding, self.dilation, self.groups)

    def to_dense(self) -> nn.Conv2d:
        """A `torch.nn.Conv2d` with the means."""
        dense = nn.Conv2d(**self._own_settings(), device="meta")
        dense.weight = parameter_from(self.weight_mu.detach().clone(), self.weight_mu)
        dense.register_parameter("bias", copy_of(self.bias_mu))
        return dense.train(self.training)

    def extra_repr(self) -> str:
        settings = self._own_settings() | {"bias": self.bias_mu is not None}
        return ", ".join(f"{name}={value!r}" for name, value in settings.items())


def with_divergence(model: nn.Module, *args: Any, **kwargs: Any) -> tuple[Any, Tensor]:
    """`model(*args, **kwargs)`, and `log q(w) - log p(w)` of the weights that it drew, as a scalar.

    A layer that is called several times counts once, by its mean. One that draws nothing counts 0.
    """
    check_module("model", model)
    layers = [layer for layer in model.modules() if isinstance(layer, BayesianLayer)]
    try:
        for layer in layers:
            layer._draws = []
        out = model(*args, **kwargs)
        terms = [layer._mean_divergence() for layer in layers if layer._draws]
    finally:
        for layer in layers:
            layer._draws = None
    return out, sum(terms[1:], terms[0]) if terms else torch.zeros(())
