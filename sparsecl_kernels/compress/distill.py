"""Training a pruned model towards the dense one, without labels."""

import os
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ..runtime.checks import check_integer, check_module, checked_positive
from ..surgery.calling import evaluating
from .batches import Batch, Data, device_of
from .coordinates import Coordinates
from .feed import Feed
from .objective import Objective
from .outputs import widened
from .progress import progress_bar

Model = TypeVar("Model", bound=nn.Module)

_DEFAULT_STEPS = 1000
_CHECKS = 10  # of the held-out loss, evenly spaced
_WARM_UP = 0.05
_SECONDS_BETWEEN_SAVES = 60


def distill_(
    model: Model,
    teacher: nn.Module,
    data: Data,
    *,
    steps: int | None = None,
    seconds: float | None = None,
    lr: float = 0.002,
    checkpoint: str | os.PathLike[str] | None = None,
) -> Model:
    """Trains `model` in place to match the outputs and hidden states of `teacher`, and returns it.

    Every parameter that requires a gradient is trained, apart from embedding tables, and no mask changes. In
    a process group, all ranks train one model together.

    - `teacher` is usually a copy of the model from before pruning. It must share no trained parameter with
      `model`.
    - `data` is an iterable of unlabelled batches, as for `sparsify_`. A few are held out, and the model is
      left in the state that did best on them, even after an error or an interrupt.
    - `steps` and `seconds` limit the training, which stops at whichever comes first. With neither, it takes
      1,000 steps.
    - `lr` is Adam's peak learning rate, as a fraction of the size of a typical weight.
    - `checkpoint` is a file in which to save progress. Repeating the call resumes from it.

    >>> import copy
    >>> dense = nn.Sequential(nn.Linear(16, 64), nn.GELU(), nn.Linear(64, 16))
    >>> model = sk.sparsify_(copy.deepcopy(dense), 0.25)
    >>> sk.distill_(model, dense, list(torch.randn(20, 32, 16)), steps=10) is model
    True
    """
    check_module("model", model)
    check_module("teacher", teacher)
    if steps is None and seconds is None:
        steps = _DEFAULT_STEPS
    budget = (
        torch.inf if steps is None else check_integer("steps", steps, 0),
        torch.inf if seconds is None else checked_positive("seconds", seconds, or_zero=True),
    )
    lr = checked_positive("lr", lr)
    if not isinstance(checkpoint, str | os.PathLike | None):
        raise TypeError(f"checkpoint must be a path or None; got {checkpoint!r:.80}")
    _check_trainable(model, teacher)
    with torch.inference_mode(False), evaluating(model), evaluating(teacher):
        _Training(model, teacher, lr, None if checkpoint is None else Path(checkpoint)).run(data, *budget)
    return model


def _trained(model: nn.Module) -> list[nn.Parameter]:
    """A batch touches few rows of an embedding table, but Adam would go through them all."""
    tables = {each.weight for each in model.modules() if isinstance(each, nn.Embedding | nn.EmbeddingBag)}
    return [each for each in model.parameters() if each.requires_grad and each not in tables]


def _check_trainable(model: nn.Module, teacher: nn.Module) -> None:
    if not (trained := _trained(model)) or any(each.is_inference() for each in trained):
        raise ValueError(
            "model must have parameters to train; got none that require a gradient. "
            "Call `requires_grad_()` on it, make it outside `inference_mode`, and distil before quantising"
        )
    if not set(trained).isdisjoint(teacher.parameters()):
        raise ValueError(
            "teacher must share no trained parameter with model; take a `deepcopy` before pruning"
        )


@dataclass
class _Progress:
    seed: int
    steps: int = 0
    seconds: float = 0.0
    checked: int = -1  # the last of the `_CHECKS` parts of the budget that began with a check
    best_loss: float = torch.inf
    best: list[Tensor] = field(default_factory=list)


class _Training:
    def __init__(self, model: nn.Module, teacher: nn.Module, lr: float, checkpoint: Path | None) -> None:
        self.model, self.objective, self.checkpoint = model, Objective(model, teacher), checkpoint
        self.rank, self.ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        if self.ranks > 1:  # their patterns too, which differ if they pruned from different data
            model.load_state_dict(
                self._from_leader({name: each.cpu() for name, each in model.state_dict().items()})
            )
        self.parameters, self.lr = _trained(model), lr
        # Half precision would round most steps away, so they go to float32 copies of such parameters.
        self.masters = [widened(each.detach()) for each in self.parameters]
        # Adam starts each step from zero, which leaves the step itself to be taken to other coordinates.
        self.moves = {
            each: torch.zeros_like(widened(each), memory_format=torch.contiguous_format, requires_grad=False)
            for each in self.parameters
        }
        self.optimizer = torch.optim.Adam(self.moves.values(), betas=(0.9, 0.99), eps=1e-12, fused=True)
        self.progress = _Progress(self._from_leader(int(torch.randint(1 << 62, ()))))
        self.fingerprint = [
            [*each.shape, float(each.abs().sum(dtype=torch.float32))] for each in self.masters
        ]

    def run(self, data: Data, steps: float, seconds: float) -> None:
        saved = self._saved_state()
        progress = self.progress = _Progress(**saved["progress"]) if saved else self.progress
        feed = Feed(data, progress.seed, self.rank)
        batches = feed.training(progress.steps)
        # The first rank's, so that all take the same steps.
        sample = self._from_leader([Batch.of(each, torch.device("cpu")) for each in feed.held_out])
        coordinates = Coordinates(
            self.model, self.parameters, (each.to(device_of(self.model)) for each in sample)
        )
        started, last_save = time.monotonic() - progress.seconds, progress.seconds
        try:
            if saved:
                self._assign(saved["masters"])
                self.optimizer.load_state_dict(saved["optimizer"])
            with progress_bar("distilling", 1) as report:
                while True:
                    # The ranks must take every decision alike, so they share one clock.
                    progress.seconds = float(self._mean(torch.tensor(time.monotonic() - started)))
                    done = min(max(_share(progress.steps, steps), _share(progress.seconds, seconds)), 1)
                    if progress.checked != int(done * _CHECKS):
                        progress.checked = int(done * _CHECKS)
                        self._check(feed.held_out)
                    if done == 1 or progress.seconds - last_save >= _SECONDS_BETWEEN_SAVES:
                        last_save = progress.seconds
                        self._save()
                    if done == 1:
                        break
                    self._step(
                        next(batches),
                        coordinates,
                        min(max(done, 0.5 / steps) / _WARM_UP, (1 - done) / (1 - _WARM_UP)),
                    )
                    report(done, f"step {progress.steps}, held-out loss {progress.best_loss:.4f}")
        finally:
            self._assign(progress.best)

    @torch.no_grad()
    def _step(self, batch: object, coordinates: Coordinates, rate: float) -> None:
        with torch.enable_grad():
            parts = torch.autograd.grad(self.objective(batch), self.parameters, materialize_grads=True)
        whole = self._mean(torch.cat([widened(each).flatten() for each in parts]))
        self.progress.steps += 1
        if not (norm := whole.norm()).isfinite():
            return
        whole /= norm.clamp_min(1e-20)  # so that no one batch can upset Adam's averages
        for move, part in zip(
            self.moves.values(), whole.split([each.numel() for each in parts]), strict=True
        ):
            move.zero_().grad = part.view_as(move).to(move.dtype)
        coordinates.centre_({parameter: move.grad for parameter, move in self.moves.items()})
        self.optimizer.param_groups[0]["lr"] = self.lr * rate
        self.optimizer.step()
        coordinates.restore_(self.moves)
        self._assign(
            [master.add_(move) for master, move in zip(self.masters, self.moves.values(), strict=True)]
        )

    @torch.no_grad()
    def _check(self, held_out: list[Any]) -> None:
        progress = self.progress
        loss = float(self._mean(torch.stack([self.objective(batch) for batch in held_out]).mean()))
        if not (progress.best or loss < torch.inf):
            raise ValueError("model and teacher must give finite outputs on data; one of them does not")
        if loss < progress.best_loss:
            progress.best_loss, progress.best = loss, [each.clone() for each in self.masters]

    @torch.no_grad()
    def _assign(self, values: list[Tensor]) -> None:
        for parameter, master, value in zip(self.parameters, self.masters, values, strict=False):
            parameter.copy_(master if value is master else master.copy_(value))

    def _save(self) -> None:
        if self.checkpoint is not None and self.rank == 0:
            state = {
                "progress": vars(self.progress),
                "masters": self.masters,
                "fingerprint": self.fingerprint,
            }
            partial = self.checkpoint.with_name(self.checkpoint.name + ".partial")
            partial.parent.mkdir(parents=True, exist_ok=True)
            torch.save(state | {"optimizer": self.optimizer.state_dict()}, partial)
            partial.replace(self.checkpoint)

    def _saved_state(self) -> dict[str, Any] | None:
        found = self.rank == 0 and self.checkpoint is not None and self.checkpoint.exists()
        state = self._from_leader(torch.load(self.checkpoint, "cpu") if found else None)  # type: ignore[arg-type]
        if state is not None and not _alike(state.get("fingerprint", []), self.fingerprint):
            raise ValueError(f"checkpoint {self.checkpoint} comes from a run that began with another model")
        return state

    def _mean(self, tensor: Tensor) -> Tensor:
        if self.ranks > 1:
            dist.all_reduce(tensor := tensor.to(device_of(self.model)))
            return tensor / self.ranks
        return tensor

    def _from_leader(self, value: Any) -> Any:
        message = [value]
        if self.ranks > 1:
            dist.broadcast_object_list(message, 0, device=device_of(self.model))
        return message[0]


def _share(spent: float, budget: float) -> float:
    return spent / budget if budget else 1


def _alike(saved: list[list[float]], own: list[list[float]]) -> bool:
    first, second = (torch.tensor([number for each in side for number in each]) for side in (saved, own))
    return first.shape == second.shape and torch.allclose(first, second, rtol=1e-4)
