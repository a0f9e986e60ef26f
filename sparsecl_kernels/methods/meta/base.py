"""What OML and ANML share: features that are trained, beforehand, to be learned from without forgetting."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.optim import Optimizer

from ...formats.winners import Winners
from ...nn.winners import WinnersLinear
from ...ops.selection import select_winners
from ...runtime.checks import check_choice, check_integer, check_module, checked_positive
from ...runtime.torch_compat import foreach_add_
from ...surgery.calling import evaluating, train_unfrozen
from ..batches import Batches, Data
from .episodes import Episode, Episodes, check_episodes
from .online import OnlineClassifier, new_head
from .unrolling import Features, Head, dense, weight_of

RULES = "second-order", "first-order", "reptile"


class Activity(NamedTuple):
    """The mean share of the features that is `active` for an input, and the share that is `dead` for all."""

    active: float
    dead: float


class Encoder(nn.Module):
    """`representation(x)`, times `sigmoid(modulator(x))` if there is one; with `k`, as `Winners`."""

    def __init__(self, representation: nn.Module, modulator: nn.Module | None, k: int | None) -> None:
        super().__init__()
        self.representation, self.modulator, self.k = representation, modulator, k

    def forward(self, x: Tensor) -> Features:
        return self.selected(self.representation(x), self.gates(x))

    def gates(self, x: Tensor) -> Tensor | None:
        return None if self.modulator is None else self.modulator(x).sigmoid()

    def selected(self, features: Features, gates: Tensor | None) -> Features:
        if len(features.shape) != 2 or (gates is not None and gates.shape != features.shape):
            gated = "" if gates is None else f", and gates of shape {tuple(gates.shape)}"
            raise ValueError(f"features must be (batch, features); got {tuple(features.shape)}{gated}")
        if isinstance(features, Winners) and gates is not None:
            return Winners(
                features.values * gates.gather(1, features.indices), features.indices, features.width
            )
        gated_features = features if gates is None else dense(features) * gates
        return gated_features if self.k is None else select_winners(dense(gated_features), self.k)


class MetaLearner(nn.Module, ABC):
    """An encoder and the linear head that it is pre-trained with. A subclass has the inner loop."""

    def __init__(
        self,
        representation: nn.Module,
        modulator: nn.Module | None,
        head: Head,
        inner_lr: float,
        rule: str,
        reset: bool,
        k: int | None,
    ) -> None:
        super().__init__()
        check_module("the network", representation)
        if not isinstance(head, Head):
            raise TypeError(f"head must be a torch.nn.Linear or a WinnersLinear; got {type(head).__name__}")
        if k is not None and not isinstance(head, WinnersLinear):
            raise TypeError("with k the features are Winners, so head must be a WinnersLinear; got a Linear")
        check_choice("rule", rule, RULES)
        inner_lr = checked_positive("inner_lr", inner_lr)
        k = None if k is None else check_integer("k", k, 1, head.in_features)
        self.encoder, self.head = Encoder(representation, modulator, k), head
        self.inner_lr, self.rule, self.reset = inner_lr, rule, reset

    @abstractmethod
    def adapted_logits(self, episode: Episode) -> Tensor:
        """Of the outer batch, `(examples, classes)`, after SGD on each example of the trajectory in turn."""

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.encoder(x))

    def meta_train(self, episodes: Episodes, optimizer: Optimizer, steps: int) -> None:
        """`meta_step` on so many episodes."""
        check_episodes(episodes)
        if episodes.num_classes > self.head.out_features:
            raise ValueError(
                f"head must have an output for each of the {episodes.num_classes} classes; "
                f"got {self.head.out_features}"
            )
        train_unfrozen(self)
        for _ in range(check_integer("steps", steps, 0)):
            self.meta_step(episodes.sample(), optimizer)

    def meta_step(self, episode: Episode, optimizer: Optimizer) -> Tensor:
        """Resets the outputs of the trajectory's classes, and takes an outer step. Returns a scalar loss."""
        episode = Episode(*(each.to(self.head.weight.device) for each in episode))
        if self.reset:
            self.reset_outputs(episode.y)
        optimizer.zero_grad()
        if self.rule == "reptile":
            loss = self._reptile_gradient(episode)
        else:
            loss = cross_entropy(self.adapted_logits(episode), episode.outer_y)
            loss.backward()
        optimizer.step()
        return loss.detach()

    def pretrain(self, data: Data, optimizer: Optimizer, epochs: int, batch_size: int = 256) -> None:
        """The cheap route: ordinary training, with all of the outputs reset before each epoch."""
        batches = Batches(data, batch_size, self.head.weight.device)
        train_unfrozen(self)
        for _ in range(check_integer("epochs", epochs, 0)):
            if self.reset:
                self.reset_outputs(torch.arange(self.head.out_features, device=batches.device))
            for x, y in batches:
                optimizer.zero_grad()
                cross_entropy(self(x), y).backward()
                optimizer.step()

    @torch.no_grad()
    def reset_outputs(self, labels: Tensor) -> None:
        """Draws the weights of the classes `labels` `(n,)` anew, from N(0, 2 / features). Biases stay."""
        rows = weight_of(self.head).T
        # A label that repeats takes the draw of its first place, so the order of the writes is immaterial.
        first = (labels[:, None] == labels).byte().argmax(1)
        rows[labels] = rows.new_empty(len(labels), rows.shape[1]).normal_(0, (2 / rows.shape[1]) ** 0.5)[
            first
        ]

    def online(self, classes: int, head: str = "adam", lr: float | None = None) -> OnlineClassifier:
        """The encoder under a new head for so many classes: "adam", "sgd" or "mean"."""
        return OnlineClassifier(
            self.encoder, new_head(self.head, check_integer("classes", classes, 1), head, lr)
        )

    @torch.no_grad()
    def activity(self, data: Data, threshold: float = 0.0) -> Activity:
        """A feature is active where its magnitude is above `threshold`."""
        with evaluating(self):
            batches = Batches(data, 128, self.head.weight.device)
            parts = [((dense(self.encoder(x)).abs() > threshold).sum(0), len(x)) for x, _ in batches]
        counts = torch.stack([count for count, _ in parts]).sum(0).cpu().double()
        examples = sum(size for _, size in parts)
        return Activity(float(counts.mean()) / examples, float((counts == 0).double().mean()))

    def _reptile_gradient(self, episode: Episode) -> Tensor:
        """Sets each gradient to the start less the end of SGD along the trajectory, on every parameter."""
        trained = [each for each in self.parameters() if each.requires_grad]
        starts, losses = [each.detach().clone() for each in trained], []
        try:
            for x, y in zip(episode.x.split(1), episode.y.split(1), strict=True):
                losses.append(cross_entropy(self(x), y))
                grads = torch.autograd.grad(losses[-1], trained, materialize_grads=True)
                with torch.no_grad():
                    foreach_add_(list[Tensor](trained), grads, alpha=-self.inner_lr)
        finally:
            with torch.no_grad():
                for parameter, start in zip(trained, starts, strict=True):
                    parameter.grad = start - parameter
                    parameter.copy_(start)
        return torch.stack(losses).mean()

    def extra_repr(self) -> str:
        return f"inner_lr={self.inner_lr}, rule={self.rule!r}, reset={self.reset}, k={self.encoder.k}"
