"""Saves a model, and loads it into a freshly built one."""

import copy
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from ..formats.packing import with_packed_patterns
from ..nn.parts import mode_of
from ..runtime.checks import check_module, check_tensor
from ..runtime.torch_compat import tree_leaves
from ..surgery.descriptions import describe_layers, fitted
from ..surgery.kinds import PRUNABLE, form_of
from ..surgery.splitting import splitting
from ..surgery.swap import swap_
from ..surgery.tree import named_layers
from .file_format import Checkpoint, read, write

Model = TypeVar("Model", bound=nn.Module)


def save(model: nn.Module, path: str | os.PathLike[str]) -> None:
    """Writes the model's state, and which of its layers are sparse or masked, to one safetensors file.

    A failure leaves any earlier file at `path` as it was.

    >>> model = sk.sparsify_(nn.Sequential(nn.Linear(8, 4)), 0.25)
    >>> sk.save(model, "model.safetensors")
    """
    check_module("model", model)
    model = _unwrapped(model)
    state = model.state_dict(keep_vars=True)
    unsaved = {key: buffer for key, buffer in _unsaved_buffers(model) if not buffer.is_meta}
    for key, tensor in (state | unsaved).items():
        _check_savable(key, tensor)
    state = with_packed_patterns(state)
    tensors, ties, first_keys, storages = {}, {}, dict[int, str](), set()
    for key, tensor in (state | unsaved).items():
        if key in state and first_keys.setdefault(id(tensor), key) != key:
            ties[key] = first_keys[id(tensor)]
            continue
        tensor = tensor.detach().cpu().contiguous()
        storage = tensor.untyped_storage().data_ptr()
        tensors[key] = tensor.clone() if storage in storages else tensor  # safetensors refuses shared memory
        storages.add(storage)
    write(Checkpoint(tensors, describe_layers(model), ties, list(unsaved)), _checked_path(path))


def load(model: Model, path: str | os.PathLike[str]) -> Model:
    """Loads the file that `save` wrote at `path` into a freshly built `model`, and returns the model.

    Layers that were sparse when they were saved are converted first. A model on the meta device ends up on
    the CPU. A file that is damaged, or does not fit the model, raises ValueError and leaves the model
    unchanged.

    >>> sk.save(sk.sparsify_(nn.Sequential(nn.Linear(8, 4)), 0.25), "model.safetensors")
    >>> sk.load(nn.Sequential(nn.Linear(8, 4)), "model.safetensors")[0].density
    0.25
    """
    check_module("model", model)
    target = _unwrapped(model)
    with mode_of(target):
        checkpoint = read(_checked_path(path))
        try:
            # `load_state_dict` stops halfway at a fault, so it first runs on a copy that holds no values.
            _fill(_hollow_copy(target), checkpoint)
        except (ValueError, TypeError, IndexError, KeyError, RuntimeError) as error:
            raise ValueError(f"{path} does not fit the model: {error}") from error
        _fill(target, checkpoint)
    return model


def _checked_path(path: str | os.PathLike[str]) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"path must be a string or a Path; got {type(path).__name__}")
    return Path(path)


def _unwrapped(model: nn.Module) -> nn.Module:
    """So that a file does not depend on whether its model was compiled or distributed."""
    if isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel):
        return _unwrapped(model.module)
    inner = dict(model.named_children()).get("_orig_mod")
    return model if inner is None else _unwrapped(inner)


def _is_ours(module: nn.Module) -> bool:
    return any(base.__module__.startswith("sparsecl_kernels.") for base in type(module).__mro__)


def _unsaved_buffers(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Those that a state dict omits and a model on the meta device lacks. Our layers rebuild theirs."""
    for prefix, module in model.named_modules():
        for name, buffer in module._buffers.items():
            if name in module._non_persistent_buffers_set and buffer is not None and not _is_ours(module):
                yield f"{prefix}.{name}".lstrip("."), buffer


def _check_savable(key: str, tensor: Tensor) -> None:
    check_tensor(f"the state {key!r}", tensor)
    if type(tensor.detach()) is not Tensor:
        raise TypeError(f"the state {key!r} must be a plain tensor; got {type(tensor).__name__}")
    if tensor.is_meta:
        raise ValueError(f"the state {key!r} is on the meta device, and has no values to save")


def _hollow_copy(model: nn.Module) -> nn.Module:
    """A copy on the meta device. It shares the objects that loading leaves alone, which may defy copying."""
    ready: dict[int, Any] = {}
    for tensor in (*model.parameters(), *model.buffers()):
        if not nn.parameter.is_lazy(tensor):
            hollow = torch.empty_like(tensor, device="meta")
            is_parameter = isinstance(tensor, nn.Parameter)
            ready[id(tensor)] = nn.Parameter(hollow, tensor.requires_grad) if is_parameter else hollow
    for module in model.modules():
        for tensor in getattr(module, "_structure", {}).values():
            ready[id(tensor)] = torch.empty_like(tensor, device="meta")
        for name, value in vars(module).items():
            ours = _is_ours(module) and "hook" not in name and name != "_origin"
            if not (ours or name in ("_parameters", "_buffers") or "state_dict" in name):
                shared = [leaf for leaf in tree_leaves(value) if not isinstance(leaf, nn.Module | set)]
                ready |= {id(leaf): leaf for leaf in shared if id(leaf) not in ready}
    return copy.deepcopy(model, ready)


def _fill(model: nn.Module, checkpoint: Checkpoint) -> None:
    for prefix, module in list(model.named_modules()):
        if _is_ours(module) and hasattr(module, "make_room"):  # for layers that it gains as it learns
            module.make_room(checkpoint.tensors, prefix + "." * bool(prefix))
    with splitting(model):
        swap_(model, _successors(model, checkpoint.layers), loaded=True)
    present = model.state_dict(keep_vars=True)
    state = {key: tensor for key, tensor in checkpoint.tensors.items() if key not in checkpoint.unsaved}
    state |= {key: checkpoint.tensors[source] for key, source in checkpoint.ties.items()}
    _bake_pruning(state, present)
    _check_dtypes(state, present)
    ties = _model_ties(state, present) | checkpoint.ties

    assign = any(tensor.is_meta for tensor in present.values())
    if assign:
        state |= {
            key: state[key].to(old.device) for key, old in present.items() if key in state and not old.is_meta
        }
    model.load_state_dict(state, assign=assign)
    for tensors in map(
        dict, (model.named_parameters(remove_duplicate=False), model.named_buffers(remove_duplicate=False))
    ):
        for key, source in ties.items():
            if key in tensors and source in tensors:
                _bind(model, key, tensors[source])
    for key, buffer in _unsaved_buffers(model):
        if buffer.is_meta and key in checkpoint.unsaved:
            _bind(model, key, checkpoint.tensors[key])


def _successors(model: nn.Module, saved: dict[str, dict[str, Any]]) -> dict[nn.Module, nn.Module]:
    layers = named_layers(model, None)
    if absent := saved.keys() - {names[0] for names in layers.values()}:
        raise ValueError(f"the model has no linear or convolutional layer named {', '.join(sorted(absent))}")
    successors = {}
    for layer, (name, *_) in layers.items():
        if name in saved or form_of(layer) in PRUNABLE:  # format 1 lists no supermask layer
            successors[layer] = fitted(layer, name, saved.get(name, {"form": "dense"}))
    if successors.get(model, model) is not model:
        raise ValueError(
            f"'' is {form_of(successors[model])} in the file, and cannot be swapped: it is the whole model"
        )
    return successors


def _bake_pruning(state: dict[str, Tensor], present: dict[str, Tensor]) -> None:
    """A layer that stayed dense under `torch.nn.utils.prune` loads into a plain one."""
    for key in present.keys() - state.keys():
        if f"{key}_orig" in state and f"{key}_mask" in state:
            state[key] = state.pop(f"{key}_orig") * state.pop(f"{key}_mask")


def _check_dtypes(state: dict[str, Tensor], present: dict[str, Tensor]) -> None:
    """torch would cast these without a word."""
    for key in state.keys() & present.keys():
        if state[key].is_floating_point() != present[key].is_floating_point():
            raise ValueError(f"{key} is {present[key].dtype}, and {state[key].dtype} in the file")


def _model_ties(state: dict[str, Tensor], present: dict[str, Tensor]) -> dict[str, str]:
    ties, first_keys = {}, dict[int, str]()
    for key, tensor in present.items():
        if key in state and (source := first_keys.setdefault(id(tensor), key)) != key:
            if state[key] is not state[source] and not state[key].equal(state[source]):
                raise ValueError(f"{key} is tied to {source}, but they differ in the file")
            ties[key] = source
    return ties


def _bind(model: nn.Module, key: str, tensor: Tensor) -> None:
    prefix, _, name = key.rpartition(".")
    setattr(model.get_submodule(prefix), name, tensor)
