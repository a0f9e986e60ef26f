"""The network that `--model` names: a built-in ResNet, or one that the user's function makes."""

import inspect
import pkgutil
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..methods.outputs import output_layer, tensor_of
from ..methods.pruning.narrowing import follow_shapes_
from ..surgery.calling import evaluating
from ..surgery.swap import replace
from .resnet import resnet

Architecture = str | Callable[..., nn.Module]

_RESNET = re.compile(r"resnet(\d+)(?:-w([1-9]\d*))?")


class TensorOutput(nn.Module):
    """Around a model that returns its logits among other things, as Hugging Face's do."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Tensor) -> Tensor:
        return tensor_of(self.model(x))


def is_built_in(name: str) -> bool:
    return bool(_RESNET.fullmatch(name))


def build(architecture: Architecture, image_shape: Sequence[int], classes: int) -> nn.Module:
    """A fresh network from `(batch, *image_shape)` to `(batch, classes)`, in training mode."""
    if isinstance(architecture, str) and (match := _RESNET.fullmatch(architecture)):
        if min(image_shape[1:]) == 1:
            raise ValueError(f"--model {architecture} needs images; these data are flat")
        return resnet(int(match[1]), int(match[2] or 0), image_shape[0], classes)
    function = _imported(architecture) if isinstance(architecture, str) else architecture
    takes_shape = "image_shape" in inspect.signature(function).parameters
    arguments = {"num_classes": classes} | ({"image_shape": tuple(image_shape)} if takes_shape else {})
    try:
        inspect.signature(function).bind(**arguments)
    except TypeError as error:
        raise ValueError(f"--model must take num_classes, and may take image_shape; {error}") from None
    if not isinstance(model := function(**arguments), nn.Module):
        raise ValueError(f"--model must return a torch.nn.Module; got {type(model).__name__}")
    output = _probed(model.cpu(), image_shape)
    if not isinstance(logits := tensor_of(output), Tensor) or logits.shape[1:] != (classes,):
        got = f"shape {tuple(logits.shape)}" if isinstance(logits, Tensor) else type(logits).__name__
        raise ValueError(f"--model must give {classes} scores for each of a batch of 2; got {got}")
    return (model if logits is output else TensorOutput(model)).train()


def with_head_last(model: nn.Module, image_shape: Sequence[int]) -> nn.Sequential:
    """The same function, as a sequence whose last module is the output layer."""
    if type(model) is nn.Sequential and any(True for _ in model[-1].parameters(recurse=False)):
        return model
    head, expected = output_layer(model), _probed(model, image_shape)
    replace(model, {head: nn.Identity()})
    features = _probed(model, image_shape)
    if features.shape[1:] != (head.in_features,) or not torch.allclose(head(features), expected):
        raise ValueError(
            "for a head a task, the output of --model must be that of its last linear layer; "
            "or pass --set heads=one"
        )
    return nn.Sequential(model, head)


def resize_(model: nn.Module, shapes: Mapping[str, Sequence[int]]) -> nn.Module:
    """Gives dense layers and norms the `shapes` of a narrowed model's state, so that it can be loaded."""
    for prefix, module in model.named_modules():
        tensors = [*module.named_parameters(prefix, False), *module.named_buffers(prefix, False)]
        changed = {key: each for key, each in tensors if tuple(shapes.get(key, each.shape)) != each.shape}
        if changed:
            for key, each in changed.items():
                each.data = each.new_empty(tuple(shapes[key]))
            follow_shapes_(module)
    return model


def _imported(name: str) -> Callable[..., nn.Module]:
    if ":" not in name:
        raise ValueError(f"--model must be like resnet20, resnet18-w20 or module:function; got {name!r}")
    try:
        function = pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise ValueError(f"cannot import --model {name}: {error}") from error
    if not callable(function):
        raise ValueError(f"--model must name a function or a class; {name} is a {type(function).__name__}")
    return function


@torch.no_grad()
def _probed(model: nn.Module, image_shape: Sequence[int]) -> Any:
    x = torch.randn(2, *image_shape, generator=torch.Generator().manual_seed(0))
    try:
        with evaluating(model):
            return model(x)
    except (RuntimeError, ValueError, TypeError) as error:
        raise ValueError(f"--model cannot take a batch of shape {tuple(x.shape)}: {error}") from error
