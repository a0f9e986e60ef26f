"""Optimisers' state follows the entries of a parameter whose layout changes.

torch keeps no list of optimisers, but calls a hook before every step. One that has been seen there follows at
once. Any other, made before the first sparse layer or just loaded, catches up at its next step.
"""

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
from .parameters import Carry, Move, followers

State = dict[str, Any]


class _Optimizers:
    def __init__(self) -> None:
        self.up_to_date: WeakKeyDictionary[Optimizer, bool] = WeakKeyDictionary()
        # By parameter: its layout now, and by shape the first one that no optimiser has followed it from.
        self.layouts = WeakIdKeyDictionary()
        self.earlier = WeakIdKeyDictionary()

    def entries_moved(self, moves: Mapping[Tensor, Move]) -> None:
        followed: set[Tensor] = set()
        moved = {parameter: move for parameter, move in moves.items() if move.old is not move.new}
        for optimizer in [each for each, up_to_date in self.up_to_date.items() if up_to_date and moved]:
            held = {each: moved[each] for each in _parameters(optimizer) if each in moved}
            _follow(optimizer, held)
            followed |= held.keys()
        for parameter, move in moves.items():
            self.layouts[parameter] = move.new
            earlier = self.earlier.setdefault(parameter, {})
            if parameter not in followed:
                earlier.setdefault(move.old.shape, move.old)
            if move.loaded:  # a state of this shape is from the same checkpoint
                earlier.pop(move.new.shape, None)

    def catch_up(self, optimizer: Optimizer) -> None:
        if self.up_to_date.get(optimizer):
            return
        moves = {}
        for parameter in _parameters(optimizer):
            earlier = self.earlier.pop(parameter, {})
            shapes = {each.shape for each in _arrays(optimizer.state.get(parameter, {}))}
            fitting = [old for shape, old in earlier.items() if shape in shapes]
            if fitting or (earlier and shapes != {parameter.shape}):
                moves[parameter] = Move.between([*fitting, *earlier.values()][0], self.layouts[parameter])
        _follow(optimizer, moves)
        _check_sizes(optimizer)
        if optimizer not in self.up_to_date:
            optimizer.register_load_state_dict_post_hook(_fall_behind)
        self.up_to_date[optimizer] = True


_OPTIMIZERS = _Optimizers()
catch_up = _OPTIMIZERS.catch_up


@cache
def watch_optimizers() -> None:
    followers.add(_OPTIMIZERS)
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)


def _fall_behind(optimizer: Optimizer) -> None:
    _OPTIMIZERS.up_to_date[optimizer] = False


def _before_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    if not torch.compiler.is_compiling():
        catch_up(optimizer)
        if isinstance(optimizer, Muon):
            _show_matrices(optimizer)


def _after_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    if not torch.compiler.is_compiling() and isinstance(optimizer, Muon):
        _take_values(optimizer)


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

_shown = WeakIdKeyDictionary()  # by matrix: the values that it stands for


def _show_matrices(optimizer: Optimizer) -> None:
    for group in optimizer.param_groups:
        for place, values in enumerate(group["params"]):
            layout = _OPTIMIZERS.layouts.get(values)
            if layout is not None and layout.pattern is not None and values.grad is not None:
                spread = Move.between(layout, Layout(layout.weight_shape)).carry
                matrix = group["params"][place] = nn.Parameter(spread(values.detach()))
                matrix.grad, _shown[matrix] = spread(values.grad), values
                optimizer.state[matrix] = _carried(optimizer.state.pop(values, {}), spread)


@torch.no_grad()
def _take_values(optimizer: Optimizer) -> None:
    for group in optimizer.param_groups:
        for place, matrix in enumerate(group["params"]):
            if matrix in _shown:
                values = group["params"][place] = _shown.pop(matrix)
                layout = _OPTIMIZERS.layouts[values]
                gather = Move.between(Layout(layout.weight_shape), layout).carry
                values.copy_(gather(matrix))
                optimizer.state[values] = _carried(optimizer.state.pop(matrix), gather)
