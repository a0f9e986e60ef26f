"""Questions about the nodes of a captured graph, and small edits to it."""

import inspect
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.fx import Node

from ...runtime.op import NAMESPACE
from ...runtime.torch_compat import HigherOrderOperator, schemas_of, size_hint

_WRITING_OPERATORS = frozenset(
    {"setitem", "delitem", "setattr", "iand", "ior", "ixor", "ilshift", "irshift"}
    | {"iadd", "isub", "imul", "itruediv", "ifloordiv", "imod", "ipow", "imatmul"}
)


class Value(NamedTuple):
    """A tensor as Dynamo saw it. A size that varies is its formula, as text, so equal sizes compare equal."""

    shape: tuple[int | str, ...]
    strides: tuple[int | str, ...]  # 0 where the size is 1
    offset: int | str
    traced_shape: tuple[int | None, ...]
    is_contiguous: bool
    dtype: torch.dtype
    device: torch.device
    memory: int  # equal for views of the same tensor

    @classmethod
    def of(cls, example: Tensor) -> "Value":
        shape = tuple(map(_plain, example.shape))
        strides = tuple(
            0 if size == 1 else _plain(each) for size, each in zip(shape, example.stride(), strict=True)
        )
        sizes, steps = tuple(map(size_hint, example.shape)), tuple(map(size_hint, example.stride()))
        is_contiguous = None not in sizes + steps and all(
            size == 1 or steps[at] == math.prod(sizes[at + 1 :]) for at, size in enumerate(sizes)
        )
        return cls(
            shape,
            strides,
            _plain(example.storage_offset()),
            sizes,
            is_contiguous,
            example.dtype,
            example.device,
            id(example.untyped_storage()),
        )

    @property
    def suits_kernels(self) -> bool:
        return self.dtype is torch.float32 and self.device.type == "cpu"


def _plain(size: int | torch.SymInt) -> int | str:
    return int(text) if (text := str(size)).isdigit() else text


def described_copy(graph: fx.Graph) -> fx.Graph:
    """A copy whose nodes hold a `Value` in place of Dynamo's fake tensors."""
    copy, nodes = fx.Graph(), dict[Node, Node]()
    for node in graph.nodes:
        nodes[node] = copy.node_copy(node, nodes.__getitem__)
        example, value = node.meta.get("example_value"), node.meta.get("value")
        is_plain = isinstance(example, Tensor) and example.layout is torch.strided and not example.is_nested
        nodes[node].meta = {"value": Value.of(example) if is_plain else value}
        nodes[node].meta["is_size"] = isinstance(example, torch.SymInt) or node.meta.get("is_size")
        nodes[node].type = None
    return copy


def value_of(argument: Any) -> Any:
    """Its `Value`, or None if it is no tensor."""
    return argument.meta.get("value") if isinstance(argument, Node) else None


def suits_kernels(*arguments: Any) -> bool:
    return all(value is not None and value.suits_kernels for value in map(value_of, arguments))


def name_of(node: Any) -> str:
    """Of the method, operator or function of torch or of this package that a node calls. Otherwise empty."""
    if not isinstance(node, Node) or node.op not in ("call_method", "call_function"):
        return ""
    if isinstance(node.target, str):
        return node.target
    if schemas := schemas_of(node.target):
        return schemas[0].name if schemas[0].name.startswith((NAMESPACE, "aten::_assert")) else ""
    package = (getattr(node.target, "__module__", None) or "").partition(".")[0]
    return getattr(node.target, "__name__", "") if package in ("torch", "_operator", "builtins") else ""


def arguments_of(node: Node, *names: str, **defaults: Any) -> list[Any]:
    """The node's arguments, however they were passed, in the order of its parameters as given here."""
    order = [*names, *defaults]
    given = defaults | dict(zip(order, node.args, strict=False)) | dict(node.kwargs)
    return [given.get(name) for name in order]


def is_number(argument: Any) -> bool:
    return type(argument) in (int, float)


def only_user(node: Node) -> Node | None:
    return next(iter(node.users)) if len(node.users) == 1 else None


def is_opaque(node: Node) -> bool:
    """Whether the node runs code of which nothing is known here."""
    if node.op == "call_module" or isinstance(node.target, HigherOrderOperator):
        return True
    return node.op == "call_function" and not name_of(node) and not node.meta.get("ours")


def may_write(node: Node) -> bool:
    name = name_of(node)
    if is_opaque(node) or "out" in node.kwargs or name.strip("_") in _WRITING_OPERATORS:
        return True
    if name.endswith("_") and not name.endswith("__") and name not in ("and_", "or_", "not_", "is_"):
        return True
    if name and inspect.isfunction(node.target):
        given = dict(zip(inspect.signature(node.target).parameters, node.args, strict=False))
        return bool(given.get("inplace") or node.kwargs.get("inplace"))
    return any(schema.is_mutable for schema in schemas_of(node.target))


def between(first: Node, last: Node) -> Iterator[Node]:
    node = last if first is last else first.next
    while node is not last:
        yield node
        node = node.next


def can_wait(first: Node, last: Node, *absorbed: Node) -> bool:
    """Whether `first` would read the same inputs if it ran where `last` does."""
    return not any(may_write(node) for node in between(first, last) if node not in absorbed)


def run(node: Node, value: Callable[[Node], Any]) -> Any:
    """Makes the node's call, on the `value` of each node that it reads."""
    args, kwargs = fx.node.map_arg((node.args, node.kwargs), value)
    if isinstance(node.target, str):
        return getattr(args[0], node.target)(*args[1:], **kwargs)
    return node.target(*args, **kwargs)


def call_before(anchor: Node, function: Callable[..., Any], *args: Any, like: Node | None = None) -> Node:
    """A new node that writes to none of its arguments. Its result is described as that of `like` is."""
    with anchor.graph.inserting_before(anchor):
        node = anchor.graph.call_function(function, args)
    node.meta = {"value": value_of(like), "ours": True}
    return node


def replace(old: Node, new: Node, *absorbed: Node) -> None:
    """Hands the users of `old` to `new`, then erases it and the `absorbed` nodes, given in their order."""
    old.replace_all_uses_with(new, lambda user: user is not new)
    for node in old, *reversed(absorbed):
        if not node.users:
            old.graph.erase_node(node)
