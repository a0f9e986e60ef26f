"""What sparse and masked layers share: buffers that say which weights exist, the same on every rank."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from ..runtime.checks import check_floating, check_integer, check_tensor
from ..runtime.precision import sparing
from .loans import lend


class PatternedLayer(nn.Module):
    """A layer whose integer buffers, named in `_STRUCTURE`, say which of its weights exist.

    They are rebound and never written to, so the plans that kernels derive from them cannot go stale.
    """

    _STRUCTURE: tuple[str, ...]
    bias: nn.Parameter | None
    _mesh: Any = None  # of the ranks that shard its parameters
    _awaits_agreement = False

    def __init__(self, weight_shape: Sequence[int]) -> None:
        super().__init__()
        self.weight_shape = tuple(weight_shape)
        self.matrix_shape = self.weight_shape[0], math.prod(self.weight_shape[1:])

    def _add_bias(self, wanted: bool, like: Tensor) -> None:
        self.register_parameter(
            "bias", nn.Parameter(like.new_empty(self.weight_shape[0])) if wanted else None
        )

    def _draw_uniform(self, weights: Tensor, fan_in: float) -> None:
        """torch's default for linear and convolutional layers."""
        bound = 1 / math.sqrt(fan_in) if fan_in else 0
        for parameter in weights, self.bias:
            if parameter is not None:
                nn.init.uniform_(parameter, -bound, bound)

    def _take_structure(self, structure: dict[str, Tensor]) -> None:
        """Binds copies of another rank's tensors, by the names in `_STRUCTURE`."""
        for name, given in structure.items():
            setattr(self, name, given.to(getattr(self, name).device, copy=True))

    def _broadcast_structure(self, group: Any) -> None:
        """Gives every rank of a process group the structure of its first."""
        own = {name: buffer for name in self._STRUCTURE if (buffer := getattr(self, name)) is not None}
        device = next(iter(own.values())).device
        if device.type != "meta":
            message = [{name: buffer.cpu() for name, buffer in own.items()}]
            dist.broadcast_object_list(message, dist.get_global_rank(group, 0), group, device)
            self._take_structure(message[0])

    def _share_structure(self, group: Any) -> None:
        """Called when DDP wraps the layer."""
        self._broadcast_structure(group)

    def __setattr__(self, name: str, value: Any) -> None:
        """FSDP2 gives no other sign that it has sharded a parameter, or gathered it."""
        super().__setattr__(name, value)
        if not isinstance(value, nn.Parameter):
            return
        mesh = getattr(value, "device_mesh", None)
        if mesh is not None and self._mesh is None:
            self._mesh, self._awaits_agreement = mesh, value.is_meta
            self._agree_across_shards()
        elif mesh is None and self._awaits_agreement and not value.is_meta:
            self._awaits_agreement = False  # it was sharded on the meta device, and is about to run
            self._agree_across_shards()

    def _agree_across_shards(self) -> None:
        """Shards of a parameter mean something together only if every rank has the same structure."""
        for group in () if self._mesh is None else self._mesh.get_all_groups():
            self._broadcast_structure(group)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for name in () if keep_vars else self._STRUCTURE:
            if (entry := destination.get(prefix + name)) is not None and not entry.is_floating_point():
                lend(prefix + name, getattr(self, name), entry)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        return super()._apply(sparing(fn), recurse)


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
    """A dense layer's weight or bias. `torch.nn.utils.prune` refreshes its copy only in `forward`."""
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


def _join_data_parallel(parent: nn.Module, name: str, module: nn.Module | None) -> None:
    """DDP would resend the structure every step, in place, and has no int16. So it goes once, from here."""
    if not isinstance(parent, DistributedDataParallel) or module is None:
        return
    for path, layer in module.named_modules():
        if isinstance(layer, PatternedLayer):
            layer._share_structure(parent.process_group)
            parent.parameters_to_ignore.update(f"{path}.{each}".lstrip(".") for each in layer._STRUCTURE)


torch.nn.modules.module.register_module_module_registration_hook(_join_data_parallel)
