"""Steps of the pruning methods, against the same in plain PyTorch."""

from collections.abc import Callable
from copy import deepcopy
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from ...baselines import pruning as plain
from ...methods import DPF, clamp_gates_, layerwise_l0_penalty, snip_
from ...nn.l0 import L0Linear
from ...profiling.profile import held_bytes
from ...runtime.torch_compat import foreach_mul_
from ..case import Case, Race, assert_matches

_BATCH, _DENSITY = 100, 0.05


def _perceptron(widths: tuple[int, ...], layer: Callable[[int, int], nn.Module]) -> nn.Sequential:
    return nn.Sequential(*[each for sizes in pairwise(widths) for each in (layer(*sizes), nn.ReLU())][:-1])


def _batch(widths: tuple[int, ...], device: torch.device) -> tuple[Tensor, Tensor]:
    return torch.randn(_BATCH, widths[0], device=device), torch.randint(widths[-1], (_BATCH,), device=device)


def _l0_step(widths: tuple[int, ...], device: torch.device) -> Race:
    x, labels = _batch(widths, device)
    strengths = [1e-6] * (len(widths) - 1)

    def stepper(layer: Any, penalty: Any, clamp: Any) -> tuple[nn.Module, Callable[[], Tensor]]:
        model = _perceptron(widths, partial(layer, gates="weight", droprate_init=0.5)).to(device)
        optimizer = torch.optim.Adam(model.parameters(), 1e-5, fused=True)

        def step() -> Tensor:
            optimizer.zero_grad()
            (loss := cross_entropy(model(x), labels) + penalty(model, strengths)).backward()
            optimizer.step()
            clamp(model)
            return loss

        return model, step

    our_model, ours = stepper(L0Linear, layerwise_l0_penalty, clamp_gates_)
    their_model, theirs = stepper(plain.L0Linear, plain.l0_penalty, plain.clamp_gates)

    def check() -> None:
        # The two draw other noise, so they are compared with gates that no noise can move.
        fresh = deepcopy(our_model.state_dict())
        decided = fresh | {name: 40 * each.sign() for name, each in fresh.items() if "log_alpha" in name}
        for model in our_model, their_model:
            model.load_state_dict(decided)
        assert_matches(ours(), theirs())
        for model in our_model, their_model:
            model.load_state_dict(fresh)

    return Race(ours, {"eager": theirs}, check).with_onednn("eager", device)


def _dpf_update(widths: tuple[int, ...], device: torch.device) -> Race:
    model = _perceptron(widths, nn.Linear).to(device)
    layers = plain.mask_layers(deepcopy(model))
    dpf = DPF(model, _DENSITY, steps=1, every=1)
    theirs = partial(plain.keep_largest, layers, [each.layer.weight for each in layers], _DENSITY)

    def check() -> None:
        # The baseline keeps every weight that ties with the last one kept.
        dpf.update(1)
        theirs()
        kept = [each.mask.to_bool() for each in dpf.layers.values()]
        if sum(int(mask.sum()) for mask in kept) != round(_DENSITY * sum(mask.numel() for mask in kept)):
            raise AssertionError("the masks do not have the density")
        if any((mask > each.mask).any() for mask, each in zip(kept, layers, strict=True)):
            raise AssertionError("the masks do not hold the largest weights")

    return Race(partial(dpf.update, 1), {"NumPy" if device.type == "cpu" else "kthvalue": theirs}, check)


def _snip_step(widths: tuple[int, ...], device: torch.device) -> Race:
    x, labels = _batch(widths, device)
    ours = _perceptron(widths, nn.Linear).to(device)
    snip_(ours, _DENSITY, cross_entropy(ours(x), labels))
    layers: list[Any] = list(ours)[::2]
    zeroed = deepcopy(ours)
    for place, layer in enumerate(layers):
        zeroed[2 * place] = layer.to_dense()
    masks = [layer.pattern.to_mask().float() for layer in layers]
    for layer, mask in zip(plain.mask_layers(masked := deepcopy(zeroed)), masks, strict=True):
        layer.mask = mask

    zeroed_weights: list[Any] = [layer.weight for layer in list(zeroed)[::2]]
    models = {"ours": ours, "masked weights": masked, "masked gradients": zeroed}
    optimizers = {
        name: torch.optim.SGD(each.parameters(), 1e-3, 0.9, fused=True) for name, each in models.items()
    }

    def step(name: str) -> Tensor:
        optimizers[name].zero_grad()
        cross_entropy(out := models[name](x), labels).backward()
        if name == "masked gradients":
            foreach_mul_([weight.grad for weight in zeroed_weights], masks)
        optimizers[name].step()
        return out

    def nbytes(name: str) -> int:
        """Weights, gradients and momentum. Our indices and plans count, and the baselines' masks do not."""
        step(name)
        parameters = sum(each.nbytes for each in models[name].parameters())
        return 2 * parameters + (held_bytes(ours) if name == "ours" else parameters)

    steps = {name: partial(step, name) for name in models}
    return Race(steps.pop("ours"), steps, nbytes={name: nbytes(name) for name in models})


CASES = [
    Case(
        "methods",
        "l0 step, a gate a weight, 784-300-100",
        partial(_l0_step, (784, 300, 100, 10)),
    ),
    Case("methods", "dpf mask update, 25M weights", partial(_dpf_update, (2048,) * 7)),
    Case(
        "methods",
        "snip step, 784-2048-2048-10, density 0.05",
        partial(_snip_step, (784, 2048, 2048, 10)),
    ),
]
