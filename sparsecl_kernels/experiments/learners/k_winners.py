"""The sparse CNN, or plain k-WTA on dense weights, tested also under pixel noise and under PGD."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ...baselines import pruning as plain
from ...methods import k_wta_, pgd, sparse_cnn, with_pixel_noise
from ...nn.k_winners import KWinners, KWinners2d
from ...nn.sparse import SparseLayer
from ...surgery.layers import kept_weights
from ...surgery.swap import replace
from ..data.scenarios import Scenario, Task
from .bases.learner import one_of
from .bases.pruner import Pruner, Recipe, densified

_BOOST_STRENGTH, _BOOST_DECAY, _BOOST_DECAYS = 1.4, 0.9, 10
_NOISE_SHARES = 0.05, 0.1, 0.15, 0.2, 0.25
_NOISE_VALUE = 2.0  # deviations above the mean pixel
_NOISY_IMAGES, _ATTACKED_IMAGES = 2000, 250


@dataclass(frozen=True)
class Settings(Recipe):
    channels: tuple[int, ...] = (30,)
    hidden: tuple[int, ...] = (150,)
    steps: int = 1000
    batch: int = 128
    lr: float = 0.1
    percent_on: float = 0.1
    activation: str = one_of("boosted", "k-wta")
    radius: float = 0.1


class OnKernels(Pruner):
    Settings = Settings
    takes_model = True

    def __init__(self, scenario: Scenario, settings: Any) -> None:
        super().__init__(scenario, settings)
        if settings.model and settings.activation != "k-wta" and not settings.dense:
            raise ValueError("boosting needs the sparse CNN, so --model needs --set activation=k-wta")

    def _sparse_cnn(self, widths: Sequence[int]) -> nn.Sequential:
        convolutions = len(self.settings.channels)
        return sparse_cnn(
            self.scenario.image_shape,
            self.scenario.num_classes,
            channels=widths[:convolutions],
            hidden=widths[convolutions:],
            percent_on=self.settings.percent_on,
            boost_strength=_BOOST_STRENGTH,
        )

    def dense_network(self, widths: Sequence[int]) -> nn.Sequential:
        model = densified(self._sparse_cnn(widths))
        for place, layer in enumerate(model):
            if isinstance(layer, KWinners | KWinners2d):
                model[place] = nn.ReLU()
            elif isinstance(layer, nn.Linear | nn.Conv2d):
                layer.reset_parameters()
        return model

    def network(self, widths: Sequence[int]) -> nn.Sequential:
        if self.settings.activation == "k-wta":
            return self.adapted(self.dense_network(widths))
        return self._sparse_cnn(widths)

    def adapted(self, model: Any) -> Any:
        return k_wta_(model, self.settings.percent_on)

    def prune(self, model: nn.Module, task: Task) -> nn.Module:
        strengths = [each for name, each in model.named_buffers() if name.endswith("boost_strength")]

        def weaken_boosting(step: int) -> None:
            if step % max(1, self.settings.steps // _BOOST_DECAYS) == 0:
                for strength in strengths:
                    strength.mul_(_BOOST_DECAY)

        self.fit(model, task, self.rates, after_step=weaken_boosting)
        return model

    @torch.no_grad()
    def report(self) -> dict[str, Any]:
        x, labels = next(self.scenario.task(0).test.sample(_NOISY_IMAGES, 0).in_order(_NOISY_IMAGES))

        def accuracy(images: Tensor) -> float:
            predicted = torch.cat([self.predict(part, 0) for part in images.split(self.settings.batch)])
            return float((predicted == labels[: len(images)]).double().mean())

        torch.manual_seed(self.scenario.seed)
        noisy = {
            f"{share:.0%}": accuracy(with_pixel_noise(x, share, _NOISE_VALUE)) for share in _NOISE_SHARES
        }
        low, high, few = float(x.min()), float(x.max()), slice(_ATTACKED_IMAGES)
        attack = pgd(self.model, x[few], labels[few], self.settings.radius * (high - low), limits=(low, high))
        return super().report() | {"accuracy_under_noise": noisy, "accuracy_under_pgd": accuracy(attack)}

    def remarks(self, result: Mapping[str, Any]) -> list[str]:
        noisy = ", ".join(
            f"{value:.1%} at {share}" for share, value in result["accuracy_under_noise"].items()
        )
        return [
            *super().remarks(result),
            f"Under pixel noise: {noisy}",
            f"Under PGD: {result['accuracy_under_pgd']:.1%}. k-winners masks gradients, and is no defence",
        ]


class Plain(OnKernels):
    on_kernels = False

    def adapted(self, model: Any) -> Any:
        relus = [each for each in model.modules() if type(each) is nn.ReLU]
        replace(model, {each: plain.KWTA(self.settings.percent_on) for each in relus})
        return model

    def network(self, widths: Sequence[int]) -> nn.Sequential:
        model = super().network(widths)
        for place, layer in enumerate(model):
            if isinstance(layer, KWinners | KWinners2d):
                model[place] = plain.KWinners(layer.duty_cycle.numel(), layer.percent_on, _BOOST_STRENGTH)
            elif isinstance(layer, SparseLayer):
                model[place] = masked = plain.Masked(layer.to_dense())  # type: ignore[operator]
                masked.mask.copy_(kept_weights(layer))
        return model


ON_KERNELS, PLAIN = OnKernels, Plain
