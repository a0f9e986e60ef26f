"""Steps, importances and inference of the continual methods, against the same in plain PyTorch."""

from collections.abc import Callable
from copy import deepcopy
from functools import partial

import torch
from torch import Tensor, nn
from torch.func import functional_call, grad, vmap
from torch.nn.functional import cross_entropy

from ...experiments.learners.bases.learner import perceptron
from ...experiments.learners.clnp import PlainCLNP, Settings
from ...methods import CLNP, Continual
from ...methods.continual.per_example import mean_gradient_sizes
from ...runtime.backend import use_backend
from ...runtime.bits import pack_bits
from ..case import Case, Race, assert_matches

_PIXELS, _CLASSES = 784, 10
_RATE = 1e-5
_FINISHED, _TAKEN = 9, (62, 38)  # tasks, and the units that each holds: about as on permuted MNIST

Step = Callable[[], Tensor]


def _batch(size: int, device: torch.device) -> tuple[Tensor, Tensor]:
    return torch.randn(size, _PIXELS, device=device), torch.randint(_CLASSES, (size,), device=device)


def _stepper(method: Continual, batch: tuple[Tensor, Tensor], backend: str = "auto") -> Step:
    optimizer = method.train().optimizer(_RATE)

    def step() -> Tensor:
        optimizer.zero_grad()
        (loss := method.loss(*batch)).backward()
        with use_backend(backend):
            method.step(optimizer)
        return loss

    return step


def _agreeing(ours: Step, theirs: Step) -> Callable[[], None]:
    """A loss shows a wrong step only afterwards, and the first step is always torch's own."""
    return lambda: assert_matches(*([step() for _ in range(4)] for step in (ours, theirs)))


def _fisher(device: torch.device) -> Race:
    model, (x, y) = perceptron((_PIXELS, 256, 256, _CLASSES)).to(device), _batch(128, device)
    values = {name: each.detach() for name, each in model.named_parameters()}

    def ours() -> list[Tensor]:
        losses = partial(cross_entropy, reduction="none")
        return list(mean_gradient_sizes(model, model.parameters(), [(x, y)], losses, torch.square).values())

    def loss(values: dict[str, Tensor], x: Tensor, y: Tensor) -> Tensor:
        return cross_entropy(functional_call(model, values, x[None]), y[None])

    def vectorised() -> list[Tensor]:
        return [each.square_().mean(0) for each in vmap(grad(loss), (None, 0, 0))(values, x, y).values()]

    return Race(ours, {"vmap": vectorised})


def _after_many_tasks(device: torch.device) -> list[CLNP]:
    """Ours and the twin, with the default run's widths. Each task holds the next few units.

    At worst, as here, it also reads all of the earlier ones in the first layer.
    """
    model = perceptron((_PIXELS, *Settings.hidden, _CLASSES)).to(device)
    methods = [kind(deepcopy(model), recruits=Settings.recruits) for kind in (CLNP, PlainCLNP)]
    for method in methods:
        for depth, (width, taken) in enumerate(zip(Settings.hidden, _TAKEN, strict=True)):
            ages = (torch.arange(_FINISHED)[:, None] - torch.arange(width) // taken).to(device)
            method.memory[f"masks.{depth}"] = pack_bits(ages == 0 if depth else ages >= 0)
        method.num_tasks = _FINISHED
        layers = [each for each in method.model.modules() if isinstance(each, nn.Linear)]
        for layer, classes in zip(layers, method.weight_classes(), strict=False):
            layer.weight.detach().masked_fill_(classes.interference.to_bool().to(device), 0)
    return methods


def _clnp_inference(size: int, device: torch.device) -> Race:
    x = _batch(size, device)[0]
    ours, plain = (torch.no_grad()(partial(each, x, _FINISHED - 1)) for each in _after_many_tasks(device))
    return Race(ours, {"masked": plain})


def _clnp_step(device: torch.device) -> Race:
    methods, batch = _after_many_tasks(device), _batch(Settings.batch, device)
    for method in methods:
        method.begin_task()
    ours, plain = (_stepper(method, batch) for method in methods)
    masks = {"ours": methods[0].memory.group("masks").values(), "masked": methods[1].draft.trainable}
    nbytes = {name: sum(each.nbytes for each in held) for name, held in masks.items()}
    return Race(ours, {"masked": plain}, _agreeing(ours, plain), nbytes)


_case = partial(Case, "continual", quick=False)
CASES = [
    _case("per-example Fisher, 784-256-256, batch 128", _fisher),
    _case("clnp step, tenth task", _clnp_step),
    _case("clnp inference, ninth task, batch 256", partial(_clnp_inference, 256), quick=True),
    _case("clnp inference, ninth task, batch 1", partial(_clnp_inference, 1)),
]
