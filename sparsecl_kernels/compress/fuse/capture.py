"""A model's forward under Dynamo, with a cheaper watch on its modules than Dynamo's own.

Dynamo guards each attribute that it read of each module. With the caches full of weights, those thousands of
guards take as long as a short sentence does. The version numbers of the modules' dicts say as much.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from itertools import count
from types import FunctionType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from ...runtime.torch_compat import CaptureSettings, capture_again, dict_version, tree_leaves
from .programs import Programs, backend

_ROOT = "fused_model"  # the name in `_caller`, which Dynamo's guards start with
_WATCHED = ("_parameters", "_buffers", "_modules", "_forward_hooks", "_forward_pre_hooks")
# These change only with a dict that is watched, or matter only to gradients.
_IMPLIED = (
    "__dict__",
    "_forward_hooks_with_kwargs",
    "_forward_pre_hooks_with_kwargs",
    "_backward_hooks",
    "_backward_pre_hooks",
)
_LIBRARIES = (
    "G['__builtins_dict",
    "G['__import_torch']",
    "G['__import_torch_dot_",
    "G['__import_sparsecl_kernels_dot_",
)
_MOST_CAPTURES = 4  # for calls that look alike
_IMMUTABLE = (bool, int, float, str, type(None), torch.dtype, torch.device)

_serial_numbers = count()


class Capture:
    """If `watching`, it holds only while `is_current`. Otherwise it keeps all of Dynamo's guards."""

    def __init__(self, model: nn.Module, watching: bool, example: Any) -> None:
        """`example` is a call's inputs. Images seldom change size, and free sides are slow to capture."""
        has_images = any(
            isinstance(each, Tensor) and each.dim() > 3 and each.is_floating_point()
            for each in tree_leaves(example)
        )
        self._settings = CaptureSettings(only_batch_varies=has_images)
        modules = list(model.modules()) if watching else []
        self._dicts = [table for each in modules for table in (vars(each), *map(vars(each).get, _WATCHED))]
        self._parameters = list(model.parameters()) if watching else []  # a cast swaps their memory
        self._state = self._present_state()
        covered = frozenset(_covered_names(_ROOT, model) if watching else ())

        def is_needed(guards: Sequence[Any]) -> list[bool]:
            return [not (guard.name in covered or _is_library_code(guard)) for guard in guards]

        self._programs = Programs(model, is_watched=watching)
        self._captures, self._counted, self._is_futile = Counter[Any](), 0, False
        self._call = _caller(model)
        self._captured = torch.compile(self._call, backend=backend, options={"guard_filter_fn": is_needed})

    def _present_state(self) -> tuple[int, ...]:
        return *map(dict_version, self._dicts), *map(Tensor.data_ptr, self._parameters)

    def is_current(self) -> bool:
        return self._state == self._present_state()

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._is_futile:
            with torch.no_grad():
                return self._call(*args, **kwargs)
        undo, graphs = self._settings.apply(), self._programs.graph_count
        try:
            with torch.no_grad(), self._programs:
                return self._captured(*args, **kwargs)
        except BaseException:
            capture_again(self._call.__code__)  # one bad input must not slow every later call
            raise
        finally:
            for each in undo:
                each()
            if self._programs.graph_count > graphs >= self._counted:  # calls that overlap count once
                self._counted = self._programs.graph_count
                self._count_capture((args, kwargs))

    def _count_capture(self, inputs: Any) -> None:
        """Python whose state moves on in every call, like a hook that fills a list, outdates each graph."""
        leaves = tree_leaves(inputs)
        kind = repr([(each.shape, each.dtype) if isinstance(each, Tensor) else each for each in leaves])
        self._captures[(kind, torch.is_inference_mode_enabled(), *inputs[1])] += 1
        self._is_futile = max(self._captures.values()) >= _MOST_CAPTURES


def _is_library_code(guard: Any) -> bool:
    """Whether it checks that nobody has replaced one of the functions of Python, torch or this package."""
    return guard.name.startswith(_LIBRARIES) and (
        callable(guard.value) or isinstance(guard.value, ModuleType)
    )


def _caller(fused_model: nn.Module) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        return fused_model.forward(*args, **kwargs)

    # Dynamo keeps graphs with a code object, and the sizes that it has seen with its name.
    return FunctionType(
        call.__code__.replace(co_name=f"fused_{next(_serial_numbers)}"),
        call.__globals__,
        closure=call.__closure__,
    )


def _covered_names(name: str, value: Any) -> Iterator[str]:
    """Of everything in `value` that can change only with a watched dict or a Parameter's memory."""
    if isinstance(value, (*_IMMUTABLE, tuple, nn.Module, nn.Parameter)):
        yield name
    if isinstance(value, tuple):
        for index, each in enumerate(value):
            yield from _covered_names(f"{name}[{index}]", each) if isinstance(each, _IMMUTABLE) else ()
    if isinstance(value, nn.Module):
        yield from (f"{name}.{each}" for each in (*_WATCHED, *_IMPLIED))
        yield from (f"{name}._buffers[{key!r}]" for key in value._buffers)
        for table in "_parameters", "_modules":
            for key, each in vars(value)[table].items():
                yield from _covered_names(f"{name}.{table}[{key!r}]", each)
        for key, each in vars(value).items():
            yield from _covered_names(f"{name}.{key}", each) if isinstance(each, (*_IMMUTABLE, tuple)) else ()
