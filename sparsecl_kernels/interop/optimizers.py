"""Optimisers' state follows the entries of a parameter whose layout changes.

torch keeps no list of optimisers, but calls a hook before every step. One that has been seen there follows at
once, and tags what it saves with the layouts. Any other catches up at its first step: by those tags if its
state was loaded, and else by the state's shape.
"""

import warnings
from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.optim import LBFGS, Muon, Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.utils.weak import WeakIdKeyDictionary

from ..runtime.torch_compat import restart_lbfgs, tree_leaves
from .layouts import Layout
from .parameters import Carry, Move, followers, layers

State = dict[str, Any]

_TAGS = "sparsecl_layouts"  # in each saved group of parameters

_up_to_date: WeakKeyDictionary[Optimizer, bool] = WeakKeyDictionary()
_earlier = WeakIdKeyDictionary()  # by parameter: its layouts since the last step, oldest first
_first = WeakIdKeyDictionary()  # by parameter: its dense layout, before it was first swapped
_latest = WeakIdKeyDictionary()
_heirs = WeakIdKeyDictionary()  # by parameter that was cut up or joined: those in its place


class _Optimizers:
    def entries_moved(self, moves: Mapping[Tensor, Move]) -> None:
        moved = {parameter: move for parameter, move in moves.items() if move.old is not move.new}
        for optimizer in [each for each, up_to_date in _up_to_date.items() if up_to_date and moved]:
            _follow(optimizer, {each: moved[each] for each in _parameters(optimizer) if each in moved})
        for parameter, move in moves.items():
            if move.loaded:  # a state without tags is from the same checkpoint
                _earlier.pop(parameter, None)
                _first.pop(parameter, None)
            elif move.old.pattern is None and parameter not in _latest:
                _first[parameter] = move.old
            else:
                known = _earlier.setdefault(parameter, [])
                known += [] if any(each.shape == move.old.shape for each in known) else [move.old]
            _latest[parameter] = (
                move.new if move.new.pattern is None else None
            )  # a layer knows its own pattern


_OPTIMIZERS = _Optimizers()


@cache
def watch_optimizers() -> None:
    followers.add(_OPTIMIZERS)
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)


def settle_optimizers() -> None:
    """Before a change that is no load, so that those which were loaded since their last step follow it."""
    for optimizer in list(_up_to_date):
        catch_up(optimizer)


def catch_up(optimizer: Optimizer) -> None:
    """Brings a state that was made or loaded unseen into the parameters' present layouts."""
    if _up_to_date.get(optimizer):
        return
    _take_up_heirs(optimizer)
    holders, moves = _holders(), {}
    for group in optimizer.param_groups:
        tags = group.pop(_TAGS, [])
        for place, parameter in enumerate(group["params"]):
            layer, tag = holders.get(parameter), tags[place] if place < len(tags) else None
            new = _latest.get(parameter) if layer is None else layer._layout
            if new is not None and (tag is None or tag != new.tag()):
                known = [*_earlier.get(parameter, ()), *filter(None, [_first.get(parameter)])]
                if (old := _layout_of_state(optimizer, parameter, tag, known, layer)) is not None:
                    moves[parameter] = Move.between(old, new)
    _follow(optimizer, moves)
    _check_sizes(optimizer)
    if optimizer not in _up_to_date:
        optimizer.register_load_state_dict_post_hook(_fall_behind)
        optimizer.register_state_dict_post_hook(_add_tags)
    _up_to_date[optimizer] = True


def _layout_of_state(
    optimizer: Optimizer, parameter: Tensor, tag: str | None, known: list[Layout], layer: Any
) -> Layout | None:
    """None if the state needs no move. One that fits no layout gets any, and so starts afresh."""
    shapes = {each.shape for each in _arrays(optimizer.state.get(parameter, {}))}
    if tag is None and shapes == {parameter.shape}:
        return next((each for each in known if each.shape == parameter.shape), None)
    known = known + ([] if layer is None else [layer._dense_layout])
    if tag is None:
        return next(
            (each for each in known if each.shape in shapes),
            known[0] if len(known) > (layer is not None) else None,
        )
    found = next((each for each in known if each.tag() == tag), None)
    if found is None and optimizer.state.pop(parameter, None):
        warnings.warn(
            f"{type(optimizer).__name__} was saved for another pattern than a layer now has, so its "
            "state for that layer starts afresh",
            stacklevel=2,
        )
    return found


def _holders() -> dict[Tensor, Any]:
    return {layer._stored(): layer for layer in list(layers) if layer._has_structure}


def _add_tags(optimizer: Optimizer, saved: State) -> None:
    holders = _holders()
    for group, saved_group in zip(optimizer.param_groups, saved["param_groups"], strict=True):
        if _up_to_date[optimizer] and any(each in holders for each in group["params"]):
            saved_group[_TAGS] = [
                holders[each]._layout.tag() if each in holders else None for each in group["params"]
            ]


def bequeath(heirs: Mapping[Any, list[nn.Parameter]]) -> None:
    """From its next step, an optimiser trains each parameter's heirs in its place, with a fresh state."""
    _heirs.update(heirs)
    for optimizer in list(_up_to_date) if heirs else ():
        _fall_behind(optimizer)


def _take_up_heirs(optimizer: Optimizer) -> None:
    while any(each in _heirs for each in _parameters(optimizer)):
        taken: set[Tensor] = set()  # parts that were joined may have been in several groups
        for group in optimizer.param_groups:
            names, named = group.get("param_names") or [""] * len(group["params"]), {}
            for parameter, name in zip(group["params"], names, strict=True):
                if parameter not in _heirs:
                    named[parameter] = name
                    continue
                optimizer.state.pop(parameter, None)
                group.pop(_TAGS, None)
                named |= {
                    each: f"{name}.{at}" for at, each in enumerate(_heirs[parameter]) if each not in taken
                }
            group["params"][:], names[:] = named.keys(), named.values()
            taken.update(named)
        if isinstance(optimizer, LBFGS):
            restart_lbfgs(optimizer)


def _fall_behind(optimizer: Optimizer) -> None:
    _up_to_date[optimizer] = False


def _before_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    # A compiled step already breaks its graph here, in torch's own code.
    (torch.compiler.disable(_prepare) if torch.compiler.is_compiling() else _prepare)(optimizer)


def _prepare(optimizer: Optimizer) -> None:
    catch_up(optimizer)
    for parameter in _parameters(optimizer) if _earlier else ():
        _earlier.pop(parameter, None)
    if isinstance(optimizer, Muon):
        _show_matrices(optimizer)


def _after_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    if isinstance(optimizer, Muon):
        (torch.compiler.disable(_take_values) if torch.compiler.is_compiling() else _take_values)(optimizer)


def _parameters(optimizer: Optimizer) -> Iterator[Tensor]:
    return (each for group in optimizer.param_groups for each in group["params"])


def _arrays(state: State) -> list[Tensor]:
    return [each for each in tree_leaves(state) if isinstance(each, Tensor) and each.dim()]


def _follow(optimizer: Optimizer, moves: Mapping[Tensor, Move]) -> None:
    """State that is not one float an entry, such as Adafactor's factors, starts afresh."""
    if moves and isinstance(optimizer, LBFGS):
        restart_lbfgs(optimizer)
    for parameter, move in moves.items():
        state = optimizer.state.get(parameter, {})
        if all(each.is_floating_point() and each.shape == move.old.shape for each in _arrays(state)):
            state.update(_carried(state, move.carry))
        else:
            del optimizer.state[parameter]


@torch.no_grad()
def _carried(state: State, carry: Carry) -> State:
    return {
        key: carry(each) if isinstance(each, Tensor) and each.dim() else each for key, each in state.items()
    }


def _check_sizes(optimizer: Optimizer) -> None:
    """Fused kernels check none, and would write past the end of a state that is too short."""
    for group in optimizer.param_groups:
        for parameter in group["params"] if group.get("fused") else ():
            for each in _arrays(optimizer.state.get(parameter, {})):
                if each.numel() not in (1, parameter.numel()):
                    raise ValueError(
                        f"{type(optimizer).__name__} holds a state of shape {tuple(each.shape)} for a "
                        f"parameter of shape {tuple(parameter.shape)}. Load the model from the same "
                        "checkpoint as the optimiser, with the same layers swapped"
                    )


# Muon orthogonalises whole matrices. For the length of a step, it is given the matrix in place of the values.

_shown = WeakIdKeyDictionary()  # by matrix: the values that it stands for, and their layout


def _show_matrices(optimizer: Optimizer) -> None:
    holders = _holders()
    for group in optimizer.param_groups:
        for place, values in enumerate(group["params"]):
            layout = holders[values]._layout if values in holders else None
            if layout is not None and layout.pattern is not None and values.grad is not None:
                spread = Move.between(layout, Layout(layout.weight_shape)).carry
                matrix = group["params"][place] = nn.Parameter(spread(values.detach()))
                matrix.grad, _shown[matrix] = spread(values.grad), (values, layout)
                optimizer.state[matrix] = _carried(optimizer.state.pop(values, {}), spread)


@torch.no_grad()
def _take_values(optimizer: Optimizer) -> None:
    for group in optimizer.param_groups:
        for place, matrix in enumerate(group["params"]):
            if matrix in _shown:
                values, layout = _shown.pop(matrix)
                group["params"][place] = values
                gather = Move.between(Layout(layout.weight_shape), layout).carry
                values.copy_(gather(matrix))
                optimizer.state[values] = _carried(optimizer.state.pop(matrix), gather)
