"""Bayes by Backprop as a careful user writes it."""

import math

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, softplus


def gaussian_sample(mu: Tensor, rho: Tensor, prior: tuple[float, ...]) -> tuple[Tensor, Tensor]:
    share, first, second = prior
    sigma, noise = softplus(rho), torch.randn_like(mu)
    weight = torch.addcmul(mu, sigma, noise)
    square = weight * weight
    log_prior = torch.logaddexp(
        square * (-0.5 / first**2) + math.log(share / first),
        square * (-0.5 / second**2) + math.log((1 - share) / second),
    )
    return weight, -sigma.log().sum() - 0.5 * noise.square().sum() - log_prior.sum()


class BayesianLinear(nn.Module):
    """Leaves the divergence of its last sample in `divergence`."""

    def __init__(
        self, in_features: int, out_features: int, prior: tuple[float, ...], rho_init: float
    ) -> None:
        super().__init__()
        self.prior, self.rho_init = prior, rho_init
        self.weight_mu, self.weight_rho = (
            nn.Parameter(torch.empty(out_features, in_features)) for _ in range(2)
        )
        self.bias_mu, self.bias_rho = (nn.Parameter(torch.empty(out_features)) for _ in range(2))
        self.divergence: Tensor | None = None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        bound = self.weight_mu.shape[1] ** -0.5
        for mu, rho in self.posteriors():
            nn.init.uniform_(mu, -bound, bound)
            nn.init.normal_(rho, self.rho_init, 0.1)

    def posteriors(self) -> list[tuple[nn.Parameter, nn.Parameter]]:
        return [(self.weight_mu, self.weight_rho), (self.bias_mu, self.bias_rho)]

    def forward(self, x: Tensor) -> Tensor:
        if not self.training:
            return linear(x, self.weight_mu, self.bias_mu)
        weight, bias = (gaussian_sample(mu, rho, self.prior) for mu, rho in self.posteriors())
        self.divergence = weight[1] + bias[1]
        return linear(x, weight[0], bias[0])


def with_divergence(model: nn.Module, x: Tensor) -> tuple[Tensor, Tensor]:
    out, terms = model(x), []
    for layer in model.modules():
        if isinstance(layer, BayesianLinear) and layer.divergence is not None:
            terms.append(layer.divergence)
            layer.divergence = None
    return out, torch.stack(terms).sum()
