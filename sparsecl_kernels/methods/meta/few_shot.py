"""MAML (Finn et al., 2017) and Reptile (Nichol et al., 2018): weights that learn a task in a few steps."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Iterable
from functools import partial
from statistics import fmean

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.optim import Optimizer

from ...runtime.checks import check_integer, check_module, check_tensor, checked_list, checked_positive
from ...surgery.calling import train_unfrozen
from ..batches import accuracy
from ..outputs import through
from .episodes import Episode, Episodes, check_episodes

_SMOOTHING, _EPS = 0.999, 1e-8  # Adam's


class FewShotLearner(nn.Module, ABC):
    """A model whose trainable parameters all adapt to a task. A subclass has the inner loop."""

    def __init__(self, model: nn.Module, inner_lr: float, inner_steps: int, test_steps: int) -> None:
        super().__init__()
        check_module("model", model)
        if not _trained(model):
            raise ValueError("model must have parameters to learn; got none")
        self.model, self.inner_lr = model, checked_positive("inner_lr", inner_lr)
        self.inner_steps = check_integer("inner_steps", inner_steps, 1)
        self.test_steps = check_integer("test_steps", test_steps, 1)

    def forward(self, x: Tensor) -> Tensor:
        """Scores `(batch, classes)` before any adaptation."""
        return through(self.model, x)

    def meta_train(self, episodes: Episodes, optimizer: Optimizer, steps: int, batch_size: int = 4) -> None:
        """`meta_step` so many times, each on `batch_size` episodes."""
        check_episodes(episodes)
        batch_size = check_integer("batch_size", batch_size, 1)
        for _ in range(check_integer("steps", steps, 0)):
            self.meta_step([episodes.sample() for _ in range(batch_size)], optimizer)

    def meta_step(self, episodes: Iterable[Episode], optimizer: Optimizer) -> Tensor:
        """Takes an outer step on the mean over some episodes, and returns their mean loss, a scalar."""
        batch = [episodes] if isinstance(episodes, Episode) else checked_list("episodes", episodes)
        if not batch:
            raise ValueError("episodes must hold at least one; got none")
        batch = [self._numbered(each) for each in batch]
        train_unfrozen(self)
        optimizer.zero_grad()
        losses = [self._add_gradient(each, 1 / len(batch)) for each in batch]
        optimizer.step()
        return torch.stack(losses).mean()

    @torch.enable_grad()
    def adapted(self, x: Tensor, y: Tensor) -> nn.Module:
        """A copy of the model, in evaluation mode, after `test_steps` on `x` and its labels `(examples,)`."""
        check_tensor("x", x)
        check_tensor("y", y)
        learner = copy.deepcopy(self)
        train_unfrozen(learner)
        learner._train_in_place(x.to(self._device), y.to(self._device), self.test_steps)
        return learner.model.eval()

    def accuracy(self, episodes: Episodes, count: int = 1000) -> float:
        """On the queries of `count` episodes, each after adapting to its shots."""
        check_episodes(episodes)
        shares = []
        for _ in range(check_integer("count", count, 1)):
            x, y, queries, labels = self._numbered(episodes.sample())
            shares.append(accuracy(partial(through, self.adapted(x, y)), [(queries, labels)]))
        return fmean(shares)

    @property
    def _device(self) -> torch.device:
        return next(self.parameters()).device

    def _numbered(self, episode: Episode) -> Episode:
        """With its classes numbered from 0, in the order in which they were drawn."""
        x, y, queries, labels = (each.to(self._device) for each in episode)
        classes = y.new_tensor(list(dict.fromkeys(y.tolist())))
        own, asked = (each[:, None] == classes for each in (y, labels))
        if not asked.any(1).all():
            raise ValueError("an episode asks about a class that it does not show; draw it with remember=0")
        return Episode(x, own.byte().argmax(1), queries, asked.byte().argmax(1))

    @abstractmethod
    def _add_gradient(self, episode: Episode, share: float) -> Tensor:
        """Adds that share of the episode's meta-gradient to the parameters', and returns its loss."""

    @abstractmethod
    def _train_in_place(self, x: Tensor, y: Tensor, steps: int) -> Tensor:
        """Returns the last loss."""

    def extra_repr(self) -> str:
        return f"inner_lr={self.inner_lr}, inner_steps={self.inner_steps}, test_steps={self.test_steps}"


class MAML(FewShotLearner):
    """Descends the loss on an episode's queries after `inner_steps` of SGD on its shots, through those steps.

    `model` maps a batch to `(batch, classes)`, with an output for each class of an episode. `first_order`
    leaves out the second derivatives. `adapted` takes `test_steps`.

    >>> data = torch.utils.data.TensorDataset(torch.randn(60, 8), torch.arange(60) % 10)
    >>> maml = sk.methods.MAML(nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 5)))
    >>> episodes = sk.methods.Episodes(data, classes=5, shots=1, queries=3, remember=0)
    >>> maml.meta_train(episodes, torch.optim.Adam(maml.parameters()), steps=2)
    >>> maml.adapted(torch.randn(5, 8), torch.arange(5))(torch.randn(3, 8)).shape
    torch.Size([3, 5])
    """

    def __init__(
        self,
        model: nn.Module,
        *,
        inner_lr: float = 0.4,
        inner_steps: int = 1,
        test_steps: int = 3,
        first_order: bool = False,
    ) -> None:
        super().__init__(model, inner_lr, inner_steps, test_steps)
        self.first_order = first_order

    @torch.enable_grad()
    def _add_gradient(self, episode: Episode, share: float) -> Tensor:
        weights = _trained(self.model)
        for _ in range(self.inner_steps):
            weights, _ = self._stepped(weights, episode.x, episode.y, not self.first_order)
        loss = cross_entropy(through(self.model, episode.outer_x, weights), episode.outer_y)
        (share * loss).backward()
        return loss.detach()

    def _train_in_place(self, x: Tensor, y: Tensor, steps: int) -> Tensor:
        weights = _trained(self.model)
        for _ in range(steps):
            stepped, loss = self._stepped(weights, x, y, False)
            for name, weight in weights.items():
                weight.detach().copy_(stepped[name].detach())
        return loss

    def _stepped(
        self, weights: dict[str, Tensor], x: Tensor, y: Tensor, differentiable: bool
    ) -> tuple[dict[str, Tensor], Tensor]:
        loss = cross_entropy(through(self.model, x, weights), y)
        grads = torch.autograd.grad(
            loss, [*weights.values()], create_graph=differentiable, materialize_grads=True
        )
        pairs = zip(weights.items(), grads, strict=True)
        return {name: weight.add(grad, alpha=-self.inner_lr) for (name, weight), grad in pairs}, loss.detach()


class Reptile(FewShotLearner):
    """Moves the weights towards where `inner_steps` on an episode's shots take them. It needs no queries.

    The outer optimiser gets the start less the end as its gradient, so give it SGD at a rate of about 1.
    The inner steps are Adam's without momentum, on `inner_batch` examples each, and its moments carry over
    from one episode to the next. `model`, `test_steps` and the methods are as for `MAML`.
    """

    steps: Tensor
    squares: Tensor

    def __init__(
        self,
        model: nn.Module,
        *,
        inner_lr: float = 1e-3,
        inner_steps: int = 5,
        inner_batch: int = 10,
        test_steps: int = 50,
    ) -> None:
        super().__init__(model, inner_lr, inner_steps, test_steps)
        self.inner_batch = check_integer("inner_batch", inner_batch, 1, 2**31)
        weights = list(_trained(model).values())
        self.register_buffer("steps", torch.zeros((), dtype=torch.int64, device=self._device))
        self.register_buffer("squares", weights[0].new_zeros(sum(each.numel() for each in weights)))

    def _add_gradient(self, episode: Episode, share: float) -> Tensor:
        weights = list(_trained(self.model).values())
        starts = [each.detach().clone() for each in weights]
        try:
            return self._train_in_place(episode.x, episode.y, self.inner_steps)
        finally:
            with torch.no_grad():
                for weight, start in zip(weights, starts, strict=True):
                    move = (start - weight).mul_(share)
                    weight.grad = move if weight.grad is None else move.add_(weight.grad)
                    weight.copy_(start)

    @torch.enable_grad()
    def _train_in_place(self, x: Tensor, y: Tensor, steps: int) -> Tensor:
        weights, size = list(_trained(self.model).values()), min(self.inner_batch, len(y))
        passes = torch.cat([torch.randperm(len(y)) for _ in range(-(-steps * size // len(y)))])
        for rows in passes[: steps * size].to(y.device).split(size):
            loss = cross_entropy(self(x[rows]), y[rows])
            grads = torch.autograd.grad(loss, weights, materialize_grads=True)
            self._adam_step(weights, torch.cat([each.reshape(-1) for each in grads]))
        return loss.detach()

    @torch.no_grad()
    def _adam_step(self, weights: list[Tensor], grad: Tensor) -> None:
        self.steps += 1
        self.squares.lerp_(grad.square(), 1 - _SMOOTHING)
        scales = (self.squares / (1 - _SMOOTHING ** self.steps.double())).sqrt_().add_(_EPS)
        for weight, move in zip(
            weights, (grad / scales).split([each.numel() for each in weights]), strict=True
        ):
            weight.sub_(move.view(weight.shape), alpha=self.inner_lr)


def _trained(model: nn.Module) -> dict[str, Tensor]:
    return {name: each for name, each in model.named_parameters() if each.requires_grad}
