"""Every private name of torch that the package uses, each with the route to take where torch lacks it.

A name with no public route raises when it is called, so its loss costs one feature and not the import.
"""

from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from importlib import import_module
from operator import attrgetter
from types import CodeType
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad


def _private(path: str, otherwise: Callable[..., Any] | None = None) -> Any:
    def missing(*args: Any, **kwargs: Any) -> Any:
        raise RuntimeError(f"this feature needs torch.{path}, which torch {torch.__version__} lacks")

    try:
        return attrgetter(path)(torch)
    except AttributeError:
        return otherwise or missing


def _perhaps() -> bool:
    """For a check that only opens a short cut. The general route is right in either case."""
    return True


class _Probe(torch.autograd.Function):
    """`torch.func` refuses a function that has no `setup_context`."""

    @staticmethod
    def forward(ctx: Any) -> None:
        return None


def _probe_transforms() -> bool:
    try:
        _Probe.apply()
    except RuntimeError:
        return True
    return False


def _any_requires_grad(*args: Any, **kwargs: Any) -> bool:
    given = *args, *kwargs.values()
    listed = (each for arg in given for each in (arg if isinstance(arg, list | tuple) else (arg,)))
    return any(isinstance(each, Tensor) and each.requires_grad for each in listed)


def _in_turn(method: Callable[..., Any]) -> Callable[..., list[Tensor]]:
    def foreach(tensors: Iterable[Tensor], others: Sequence[Tensor], **options: Any) -> list[Tensor]:
        return [method(each, other, **options) for each, other in zip(tensors, others, strict=True)]

    return foreach


# What surrounds a call. The public forms of these cost as much as a small kernel, or do not exist.
may_autocast = _private("_C._is_any_autocast_enabled", _perhaps)
may_intercept_ops = _private("_C._len_torch_dispatch_stack", _perhaps)
may_profile = _private("autograd._profiler_enabled", _perhaps)
is_tracing = _private("_C._is_tracing", torch.jit.is_tracing)
are_transforms_active = _private("_C._are_functorch_transforms_active", _probe_transforms)
any_requires_grad = _private("_C._any_requires_grad", _any_requires_grad)
without_autocast = _private("_C._DisableAutocast", lambda: torch.autocast("cpu", enabled=False))
without_dynamo = _private("_disable_dynamo", torch.compiler.disable)  # which imports Dynamo only when called
without_subclasses = _private("_C.DisableTorchFunctionSubclass")
without_dispatch_modes = _private("utils._python_dispatch._disable_current_modes", nullcontext)
assert_on_device = _private("_assert_async", lambda condition, message: None)
make_wrapper_subclass = _private("Tensor._make_wrapper_subclass")
DispatchKey, DispatchKeySet = _private("_C.DispatchKey"), _private("_C.DispatchKeySet")
HAS_DISPATCH_KEYS = isinstance(DispatchKey, type) and isinstance(DispatchKeySet, type)


def may_carry_tangents() -> bool:
    return getattr(forward_ad, "_current_level", 0) >= 0


def version_of(tensor: Tensor) -> int:
    """How many writes torch has counted. It counts none to an inference tensor."""
    return 0 if tensor.is_inference() else tensor._version


def base_of(tensor: Tensor) -> Tensor:
    """The tensor that a view keeps alive, or `tensor` itself."""
    return tensor if tensor._base is None else tensor._base


# One call for a list of tensors.
foreach_add_ = _private("_foreach_add_", _in_turn(Tensor.add_))
foreach_copy_ = _private("_foreach_copy_", _in_turn(Tensor.copy_))
foreach_mul = _private("_foreach_mul", _in_turn(Tensor.mul))
foreach_mul_ = _private("_foreach_mul_", _in_turn(Tensor.mul_))

# The int32 product of two int8 matrices.
int8_matmul = _private("_int_mm")

# Nested containers of tensors.
tree_leaves = _private("utils._pytree.tree_leaves")
tree_map_only = _private("utils._pytree.tree_map_only")
tree_flatten = _private("utils._pytree.tree_flatten")
tree_unflatten = _private("utils._pytree.tree_unflatten")
register_pytree_node = _private("utils._pytree.register_pytree_node", lambda *args, **kwargs: None)
GetAttrKey = _private("utils._pytree.GetAttrKey")

# The tensors of `torch.vmap`.
is_batched = _private("_C._functorch.is_batchedtensor", lambda tensor: False)
batch_level = _private("_C._functorch.maybe_get_level")
unwrap_batched = _private("_C._functorch._unwrap_batched")
add_batch_dim = _private("_C._functorch._add_batch_dim")
innermost_level = _private("_C._functorch.current_level")
outside_innermost_level = _private("_functorch.pyfunctorch.temporarily_pop_interpreter_stack", nullcontext)

# Where autograd stands, by which a recomputed call finds its first run.
saved_tensors_hooks = _private("_C._autograd._top_saved_tensors_default_hooks", lambda _: None)
next_sequence_number = _private("autograd._get_sequence_nr")
is_forward_grad_enabled = _private("_C._is_fwd_grad_enabled")
current_autograd_node = _private("_C._current_autograd_node")
current_backward_pass = _private("_C._current_graph_task_id")

# CUDA, without the Python objects that the public calls build.
current_cuda_device = _private("_C._cuda_getDevice", torch.cuda.current_device)
current_raw_stream = _private(
    "_C._cuda_getCurrentRawStream", lambda device: torch.cuda.current_stream(device).cuda_stream
)
# Where torch cannot name the graph, its class stands in: an owner that outlives every graph.
capturing_graph = _private("cuda.CUDAGraph.get_currently_capturing_graph", lambda: torch.cuda.CUDAGraph)

# 2:4 products. The public `to_sparse_semi_structured` warns that it is a prototype, and dispatches in Python.
cusparselt_compress = _private("_cslt_compress")
cusparselt_mm = _private("_cslt_sparse_mm")


def onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`linear` on oneDNN, for a plain weight or one from `onednn_packed`. It checks no shape."""
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


def onednn_packed(weight: Tensor, batch: int) -> Tensor:
    return torch.ops.mkldnn._reorder_linear_weight(weight, batch)


def has_onednn_linear() -> bool:
    return hasattr(torch.ops.mkldnn, "_linear_pointwise")


def unchecked_sparse_rows(rows: Tensor, values: Tensor, shape: tuple[int, int]) -> Tensor:
    make = getattr(torch.ops.aten, "_sparse_coo_tensor_with_dims_and_tensors", None)
    if make is None:
        return torch.sparse_coo_tensor(rows[None], values, shape, check_invariants=False)
    return make(
        1, 1, shape, rows[None], values, dtype=values.dtype, layout=torch.sparse_coo, device=values.device
    )


def restart_lbfgs(optimizer: torch.optim.LBFGS) -> None:
    """It remembers the total size of its parameters outside its state."""
    optimizer.state.clear()
    vars(optimizer)["_numel_cache"] = None


def is_joining(wrapper: torch.nn.parallel.DistributedDataParallel) -> bool:
    """Whether ranks may run out of input at different times, under `join`."""
    return getattr(getattr(wrapper, "_join_config", None), "enable", False)


# What `fuse` needs of TorchDynamo and its graphs.
HigherOrderOperator = _private("_ops.HigherOrderOperator")
_OpOverload, _OpOverloadPacket = _private("_ops.OpOverload"), _private("_ops.OpOverloadPacket")
has_global_hooks = _private("nn.modules.module._has_any_global_hook", _perhaps)
dict_version = _private("_C._dynamo.guards.dict_version", lambda table: object())
_write_count = attrgetter("_version")


def write_counts(tensors: Iterable[Tensor]) -> Iterable[int]:
    """`version_of` each, in a third of the time. None may be an inference tensor."""
    return map(_write_count, tensors)


def size_hint(size: Any) -> Any:
    """What a size was in the call that Dynamo traced. Unlike `int`, it does not fix the size at that."""
    return size.node.hint if isinstance(size, torch.SymInt) else size


def capture_again(code: CodeType) -> None:
    """Dynamo gives up for good on a function whose tracing has once ended in an error."""
    types = import_module("torch._dynamo.types")
    default = types.FrameExecStrategy(types.FrameAction.DEFAULT, types.FrameAction.DEFAULT)
    import_module("torch._dynamo.eval_frame").set_code_exec_strategy(code, default)


def schemas_of(target: Any) -> list[Any]:
    """Those of a registered op's overloads. Any other function has none."""
    if isinstance(target, _OpOverloadPacket):
        return [getattr(target, name)._schema for name in target.overloads()]
    return [target._schema] if isinstance(target, _OpOverload) else []


def unscale_and_check(scaler: Any, optimizer: torch.optim.Optimizer) -> bool:
    """All of `GradScaler.step` but the step: unscales, unless that was done, and tells whether to take it."""
    if not scaler.is_enabled():
        return True
    if not (state := scaler._per_optimizer_states[id(optimizer)])["found_inf_per_device"]:
        scaler.unscale_(optimizer)
    return not any(each.item() for each in state["found_inf_per_device"].values())


class CaptureSettings:
    """Dynamo's, for a function of `(*args, **kwargs)` whose inputs vary in every size, or only in the first.

    `apply` returns what undoes them. Any other size is found to vary when it first does.
    """

    def __init__(self, only_batch_varies: bool) -> None:
        inputs = r"L\['(args|kwargs)'\]" + (":0" if only_batch_varies else "")
        settings: dict[str, dict[str, Any]] = {
            "torch._dynamo.config": {
                "skip_nnmodule_hook_guards": False,  # a hook that is added later is seen
                "specialize_float": True,
                "suppress_errors": True,  # what cannot be traced runs as Python, and raises its own errors
                "record_runtime_overhead": False,
                "recompile_limit": 32,
            },
            "torch.compiler.config": {"dynamic_sources": inputs},
            "torch.fx.experimental._config": {"use_duck_shape": False},  # equal sizes need not stay so
        }
        self._patchers = [
            import_module(name)._make_closure_patcher(**each) for name, each in settings.items()
        ]

    def apply(self) -> list[Callable[[], None]]:
        return [patch() for patch in self._patchers]
