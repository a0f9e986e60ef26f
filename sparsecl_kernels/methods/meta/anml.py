"""ANML (Beaulieu et al., 2020): a second network gates the features, and so what each example changes."""

import torch
from torch import Tensor, nn
from torch.func import functional_call

from ...runtime.checks import check_module
from .base import MetaLearner
from .episodes import Episode
from .unrolling import Features, Head, couplings, dense, one_hot, weight_of


class ANML(MetaLearner):
    """The features are `prediction(x) * sigmoid(modulator(x))`, each `(batch, features)`.

    The inner loop trains `prediction` and the head, on one example at a time, and never `modulator`. The
    other arguments and the methods are those of `OML`.
    """

    def __init__(
        self,
        prediction: nn.Module,
        modulator: nn.Module,
        head: Head,
        *,
        inner_lr: float = 0.1,
        rule: str = "second-order",
        reset: bool = True,
        k: int | None = None,
    ) -> None:
        check_module("modulator", modulator)
        super().__init__(prediction, modulator, head, inner_lr, rule, reset, k)

    @torch.enable_grad()
    def adapted_logits(self, episode: Episode) -> Tensor:
        encoder, head, lr, exact = self.encoder, self.head, self.inner_lr, self.rule != "first-order"
        all_gates = encoder.gates(torch.cat([episode.x, episode.outer_x]))
        assert all_gates is not None
        *gates, outer_gates = all_gates.split([1] * len(episode.x) + [len(episode.outer_x)])
        fast: dict[str, Tensor] = {
            name: each for name, each in encoder.representation.named_parameters() if each.requires_grad
        }
        weight = weight_of(head)
        # The head's steps so far, as in `unrolling`.
        learned, errors = (head.weight.new_empty(0, size) for size in (head.in_features, head.out_features))

        def encoded(x: Tensor, gate: Tensor) -> Features:
            return encoder.selected(functional_call(encoder.representation, fast, (x,)), gate)

        def adapted(logits: Tensor, features: Tensor) -> Tensor:
            return torch.addmm(logits, couplings(head, features, learned, lr), errors)

        targets = one_hot(episode.y, errors).split(1)
        for x, target, gate in zip(episode.x.split(1), targets, gates, strict=True):
            features = dense(encoded(x, gate))
            logits = adapted(features @ weight + (0 if head.bias is None else head.bias), features)
            error = logits.softmax(1) - target
            if fast:
                pull = torch.addmm(error @ weight.T, error @ errors.T, learned, alpha=-lr)
                grads = torch.autograd.grad(
                    features, list(fast.values()), pull, create_graph=exact, materialize_grads=True
                )
                fast = {name: fast[name].add(grad, alpha=-lr) for name, grad in zip(fast, grads, strict=True)}
            learned = torch.cat([learned, features if exact else features.detach()])
            errors = torch.cat([errors, error if exact else error.detach()])
        outer = encoded(episode.outer_x, outer_gates)
        return adapted(head(outer), dense(outer))
