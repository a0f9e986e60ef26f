"""OML (Javed and White, 2019): a representation on which a head can learn online and forget little."""

import torch
from torch import Tensor, nn

from .base import MetaLearner
from .episodes import Episode
from .unrolling import Head, couplings, dense, trajectory_errors


class OML(MetaLearner):
    """`representation` maps a batch to `(batch, features)`, which `head` maps to the pre-training classes.

    The inner loop trains the head alone, at the rate `inner_lr`. `rule` is "second-order", "first-order" or
    "reptile". `reset` draws a class's output weights anew before it is practised. With `k`, only so many
    features are kept, and `head` is a `WinnersLinear`.

    Call `meta_train`, or the cheaper `pretrain`; then `online` gives the classifier that learns new classes.
    """

    def __init__(
        self,
        representation: nn.Module,
        head: Head,
        *,
        inner_lr: float = 0.03,
        rule: str = "second-order",
        reset: bool = True,
        k: int | None = None,
    ) -> None:
        super().__init__(representation, None, head, inner_lr, rule, reset, k)

    def adapted_logits(self, episode: Episode) -> Tensor:
        sizes = len(episode.x), len(episode.outer_x)
        features = self.encoder(torch.cat([episode.x, episode.outer_x]))
        logits, outer_logits = self.head(features).split(sizes)
        everything = dense(features)
        learned = everything[: len(episode.x)]
        if self.rule == "first-order":
            learned = learned.detach()
        within, across = couplings(self.head, everything, learned, self.inner_lr).split(sizes)
        with torch.set_grad_enabled(torch.is_grad_enabled() and self.rule != "first-order"):
            errors = trajectory_errors(logits, within, episode.y)
        return torch.addmm(outer_logits, across, errors)
