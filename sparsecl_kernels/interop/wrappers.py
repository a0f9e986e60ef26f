"""DDP and `AveragedModel` know only parameters and buffers, and a pattern is neither.

They take part through methods that a module may have: `_share_state(group)` takes the first rank's state when
DDP wraps it, and `_match_structure(other)` takes the pattern of the layer that it is an average of.
"""

from functools import cache, partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim.swa_utils import AveragedModel

from ..runtime.torch_compat import is_joining

# Not on the modules, which must pickle.
process_groups: WeakKeyDictionary[nn.Module, Any] = WeakKeyDictionary()


@cache
def watch_wrappers() -> None:
    """Neither wrapper tells a module that it has been wrapped, but both register it as a child."""
    nn.modules.module.register_module_module_registration_hook(_join)


def broadcast_state(module: nn.Module, group: Any) -> None:
    """Gives every rank of a process group the state of its first, whose shapes may differ from their own."""
    state = module.state_dict()
    if not any(tensor.is_meta for tensor in state.values()):
        message = [{name: tensor.cpu() for name, tensor in state.items()}]
        device = next(module.buffers()).device
        dist.broadcast_object_list(message, dist.get_global_rank(group, 0), group, device)
        module.load_state_dict(message[0])


def pool_fingerprints(layers: list[Any], group: Any) -> None:
    """Mixes the ranks' fingerprints, so that a layer whose pattern differs raises on every rank."""
    pooled = torch.stack([layer._sealed_fingerprint() for layer in layers])
    dist.all_reduce(pooled, dist.ReduceOp.MAX, group)
    for layer, fingerprint in zip(layers, pooled, strict=True):
        layer.fingerprint.copy_(fingerprint)


def _join(parent: nn.Module, name: str, module: nn.Module | None) -> None:
    if module is not None and isinstance(parent, DistributedDataParallel):
        _join_data_parallel(parent, module)
    elif module is not None and isinstance(parent, AveragedModel):
        vars(parent)["update_parameters"] = partial(_update_average, parent)


def _patterned(model: nn.Module) -> list[Any]:
    return [module for module in model.modules() if hasattr(type(module), "_match_structure")]


def _join_data_parallel(wrapper: DistributedDataParallel, model: nn.Module) -> None:
    for module in model.modules():
        if hasattr(type(module), "_share_state"):
            module._share_state(wrapper.process_group)  # type: ignore[operator]
            process_groups[module] = wrapper.process_group
    layers = set(_patterned(model))
    for path, module in model.named_modules():
        if module in layers:  # its buffers do not change, so DDP need not send them at every step
            wrapper.parameters_to_ignore.update(f"{path}.{name}".lstrip(".") for name in module._buffers)
    if layers:
        wrapper.register_forward_pre_hook(_compare_ranks)


def _compare_ranks(wrapper: Any, args: Any) -> None:
    """Only before a step whose gradients are averaged, in which every rank is sure to take part."""
    averaging = torch.is_grad_enabled() and wrapper.require_backward_grad_sync and not is_joining(wrapper)
    if averaging and (layers := _patterned(wrapper.module)):
        pool = (
            torch.compiler.disable(pool_fingerprints) if torch.compiler.is_compiling() else pool_fingerprints
        )
        pool(layers, wrapper.process_group)


def _update_average(average: AveragedModel, model: nn.Module) -> None:
    averaged, latest = _patterned(average.module), _patterned(model)
    if list(map(type, averaged)) != list(map(type, latest)):
        raise ValueError("the model's layers were swapped after its AveragedModel was made; make a new one")
    for mine, theirs in zip(averaged, latest, strict=True):
        mine._match_structure(theirs)
    type(average).update_parameters(average, model)
