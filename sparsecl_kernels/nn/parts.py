"""Small pieces from which the layers build and copy their parameters."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..runtime.checks import check_floating, check_integer, check_tensor


def mode_of(model: nn.Module) -> torch.inference_mode:
    """The mode that the model was made in. New tensors made in the caller's might never train."""
    made = [each for each in model.parameters() if not nn.parameter.is_lazy(each)]
    return torch.inference_mode(any(each.is_inference() for each in made))


def check_entries(state: dict[str, Any], prefix: str, metadata: dict[str, Any], like: Tensor) -> None:
    """For a layer that makes room before it loads: torch would find these faults only afterwards."""
    for key, entry in state.items():
        if key.startswith(prefix):
            check_tensor(f"the state {key!r}", entry)
            if entry.is_meta and not (like.is_meta or metadata.get("assign_to_params_buffers")):
                raise ValueError(f"cannot load {key!r}: it is on the meta device, and has no values")


def checked_features(in_features: int, out_features: int) -> tuple[int, int]:
    return check_integer("in_features", in_features, 0), check_integer("out_features", out_features, 0)


def new_parameter(shape: Sequence[int], device: Any, dtype: torch.dtype | None) -> nn.Parameter:
    empty = torch.empty(shape, device=device, dtype=dtype)
    check_floating("dtype", empty)
    return nn.Parameter(empty)


def parameter_from(data: Tensor, source: Tensor) -> nn.Parameter:
    """A parameter over `data` that is frozen if `source` is."""
    return nn.Parameter(data.detach(), requires_grad=source.requires_grad or not source.is_leaf)


def copy_of(bias: Tensor | None) -> nn.Parameter | None:
    return None if bias is None else parameter_from(bias.detach().clone(), bias)


def linear_weight(linear: nn.Module) -> Tensor:
    if not isinstance(linear, nn.Linear):
        raise TypeError(f"the layer must be a torch.nn.Linear; got {type(linear).__name__}")
    return current(linear, "weight")


def current(layer: nn.Module, name: str) -> Any:
    """The weight or bias that a layer applies. torch's pruning refreshes its copy only in `forward`."""
    if name == "weight" and hasattr(layer, "_applied_weight"):
        return layer._applied_weight()  # type: ignore[operator]
    if not hasattr(layer, f"{name}_mask"):
        return getattr(layer, name)
    original = getattr(layer, f"{name}_orig")
    return (original.detach() * getattr(layer, f"{name}_mask")).requires_grad_(original.requires_grad)


def dense_linear(weight: nn.Parameter, bias: Tensor | None, training: bool) -> nn.Linear:
    linear = nn.Linear(1, 1, device="meta")  # torch warns when it initialises an empty weight
    linear.out_features, linear.in_features = weight.shape
    linear.weight = weight
    linear.register_parameter("bias", copy_of(bias))
    return linear.train(training)
