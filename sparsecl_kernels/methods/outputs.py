"""What a classifier returns, and the layer that gives it."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx, nn

from ..interop.layouts import Layout
from ..interop.parameters import Move, announce, relay_
from ..nn.bayesian import BayesianLinear
from ..nn.winners import WinnersLinear
from ..runtime.checks import check_finite, check_integer, check_tensor
from ..surgery.calling import call_with
from ..surgery.kinds import is_dense
from .samples import Samples

# In Hugging Face's outputs: a classifier has the first, and a backbone one of the others.
_NAMES = "logits", "pooler_output", "last_hidden_state"


def tensor_of(output: Any) -> Any:
    """The logits or the features among a model's named outputs. Any other output is left as it is."""
    if isinstance(output, Tensor):
        return output
    found = (
        output.get(name) if isinstance(output, Mapping) else getattr(output, name, None) for name in _NAMES
    )
    return next((each for each in found if each is not None), output)


def through(model: nn.Module, x: Any, tensors: Mapping[str, Tensor] = {}) -> Any:
    """`tensor_of` the model's output for one input or for `Samples`, with `tensors` in place of its own."""
    inputs, named = x.arguments() if isinstance(x, Samples) else ((x,), {})
    return tensor_of(call_with(model, tensors, *inputs, **named))


class Logits(nn.Module):
    """A model that may take named inputs or return named outputs, from one input to one tensor."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Any) -> Tensor:
        return self.model(x) if isinstance(x, fx.Proxy) else through(self.model, x)


def linear_layers(model: nn.Module) -> list[Any]:
    """Of any kind."""
    return [each for each in model.modules() if hasattr(each, "out_features")]


def output_layer(model: nn.Module) -> Any:
    """The last linear layer."""
    if not (layers := linear_layers(model)):
        raise ValueError(f"the {type(model).__name__} must end in a linear layer; it has none")
    return layers[-1]


@torch.no_grad()
def resize_outputs_(layer: Any, count: int, *, loaded: bool = False) -> None:
    """Keeps the weights of the first `count` outputs, and draws those of any new ones.

    The Parameters stay, and optimisers and importances follow them with zeros for the new entries.
    """
    if count == layer.out_features:
        return
    plain = is_dense(layer) and {name for name, _ in layer.named_parameters()} <= {"weight", "bias"}
    if not (plain or isinstance(layer, BayesianLinear | WinnersLinear)):
        raise TypeError(
            f"to go from {layer.out_features} classes to {count}, the last linear layer must be a plain, "
            f"Bayesian or winners layer; got a {type(layer).__name__}"
        )
    dims = {each: each.dim() - 1 if isinstance(layer, WinnersLinear) else 0 for each in layer.parameters()}
    resized = {each: with_length(each.detach(), count, dim) for each, dim in dims.items()}
    moves, kept = dict[Tensor, Move](), min(count, layer.out_features)
    for parameter, data in resized.items():
        carry = partial(with_length, length=count, dim=dims[parameter])
        moves[parameter] = Move(Layout(tuple(parameter.shape)), Layout(tuple(data.shape)), carry, loaded)
        relay_(parameter, data.clone(), moves[parameter])
    layer.out_features = count
    layer.reset_parameters()
    for parameter, dim in dims.items():
        parameter.narrow(dim, 0, kept).copy_(resized[parameter].narrow(dim, 0, kept))
    announce(moves)


def saved_sizes(state: Mapping[str, Tensor], key: str, count: int) -> list[int] | None:
    """So many numbers of classes or outputs from a state dict, or None from one of format 1."""
    if key not in state:
        return None
    check_tensor(key, saved := state[key])
    if saved.shape != (count,) or saved.is_complex():
        raise ValueError(f"{key} must be {count} integers; got {saved.dtype} of shape {tuple(saved.shape)}")
    # An average of state dicts has made them floats.
    return (
        None
        if saved.is_meta
        else [check_integer(key, round(check_finite(key, each)), 1) for each in saved.tolist()]
    )


def with_length(tensor: Tensor, length: int, dim: int = 0, fill: float = 0) -> Tensor:
    """A copy that is cut or filled up along `dim`."""
    return (
        nn.functional.pad(tensor.movedim(dim, -1), (0, length - tensor.shape[dim]), value=fill)
        .movedim(-1, dim)
        .contiguous()
    )
