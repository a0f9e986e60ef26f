"""A layer with a Gaussian over each weight, trained by Bayes by Backprop (Blundell et al., 2015)."""

from typing import Any

import torch
from torch import Tensor, nn

from ..ops.dense import quick_linear
from ..ops.gaussian import PRIOR, Prior, checked_prior, log_mixture, sample
from ..ops.products import check_linear_shapes, operands
from ..runtime.checks import check_finite, check_module
from ..runtime.philox import draw_seed
from .parts import checked_features, dense_linear, new_parameter, parameter_from


class BayesianLinear(nn.Module):
    """`torch.nn.Linear` with every weight and bias drawn from `N(mu, softplus(rho)^2)`.

    In training one sample serves a call; evaluation uses the means. `prior` is `gaussian_sample`'s. Call the
    model through `with_divergence` to get the term that ties the weights to it.

    >>> out, divergence = sk.with_divergence(sk.nn.BayesianLinear(100, 20), torch.randn(8, 100))
    """

    bias_mu: nn.Parameter | None
    bias_rho: nn.Parameter | None

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        prior: Prior = PRIOR,
        rho_init: float = -5.0,
    ) -> None:
        super().__init__()
        self.in_features, self.out_features = checked_features(in_features, out_features)
        self.prior, self.rho_init = checked_prior(prior), check_finite("rho_init", rho_init)
        self.weight_mu = new_parameter((self.out_features, self.in_features), device, dtype)
        self.weight_rho = new_parameter(self.weight_mu.shape, device, dtype)
        for name in "bias_mu", "bias_rho":
            self.register_parameter(
                name, new_parameter((self.out_features,), device, dtype) if bias else None
            )
        self._draws: list[tuple[list[Tensor], Tensor]] | None = None  # seeds and divergence, when asked for
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """The means as torch draws weights, and rho within about 0.1 of `rho_init`."""
        bound = self.in_features**-0.5 if self.in_features else 0
        for mu, rho in self.posteriors():
            nn.init.uniform_(mu, -bound, bound)
            nn.init.normal_(rho, self.rho_init, 0.1)

    def posteriors(self) -> list[tuple[nn.Parameter, nn.Parameter]]:
        """`(mu, rho)` of the weight, and of the bias if there is one."""
        pairs = [(self.weight_mu, self.weight_rho)]
        if self.bias_mu is not None and self.bias_rho is not None:
            pairs.append((self.bias_mu, self.bias_rho))
        return pairs

    def forward(self, x: Tensor) -> Tensor:
        """Maps `(..., in_features)` to `(..., out_features)`."""
        weight, bias = self.weight_mu, self.bias_mu
        if self.training:
            weight, bias = self._sample()
        x, weight, bias = operands(x, weight, bias, "the layer")
        check_linear_shapes(x, None, self.out_features, self.in_features)
        return quick_linear(x, weight, bias)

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

    def to_dense(self) -> nn.Linear:
        """A `torch.nn.Linear` with the means."""
        weight = parameter_from(self.weight_mu.detach().clone(), self.weight_mu)
        return dense_linear(weight, self.bias_mu, self.training)

    def extra_repr(self) -> str:
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        return f"{sizes}, bias={self.bias_mu is not None}"


def with_divergence(model: nn.Module, *args: Any, **kwargs: Any) -> tuple[Any, Tensor]:
    """`model(*args, **kwargs)`, and `log q(w) - log p(w)` of the weights that it drew, as a scalar.

    A layer that is called several times counts once, by its mean. One that draws nothing counts 0.
    """
    check_module("model", model)
    layers = [layer for layer in model.modules() if isinstance(layer, BayesianLinear)]
    try:
        for layer in layers:
            layer._draws = []
        out = model(*args, **kwargs)
        terms = [layer._mean_divergence() for layer in layers if layer._draws]
    finally:
        for layer in layers:
            layer._draws = None
    return out, sum(terms[1:], terms[0]) if terms else torch.zeros(())
