"""The inputs of a graph that are the model's own tensors, and so are known while it is rewritten."""

from collections.abc import Callable, Hashable, Mapping
from typing import Any, TypeVar

from torch import Tensor, fx

from ...runtime.torch_compat import tree_leaves

Derived = TypeVar("Derived")


class Weights:
    def __init__(self, tensors: Mapping[fx.Node, Tensor], derived: dict[Hashable, Any]) -> None:
        self._tensors, self._derived = dict(tensors), derived
        self.used: set[fx.Node] = set()
        self.indices: set[int] = set()  # the ids of patterns' tensors, which never change

    def known(self, *arguments: Any) -> bool:
        """Whether each argument of a node is a plain value or one of the model's tensors."""
        return all(each in self._tensors for each in tree_leaves(arguments) if isinstance(each, fx.Node))

    def forget(self, node: fx.Node) -> None:
        self._tensors.pop(node, None)

    def values(self, *arguments: Any) -> Any:
        """Of arguments that are known."""

        def value(node: fx.Node) -> Tensor:
            self.used.add(node)
            return self._tensors[node]

        return fx.node.map_arg(arguments, value)

    def derived(self, build: Callable[..., Derived], tensors: Any, *arguments: Any) -> Derived:
        """`build(*arguments)`, made once for these tensors and shared by all the model's graphs."""
        key = build, *(id(each) if isinstance(each, Tensor) else each for each in tree_leaves(tensors))
        if key not in self._derived:
            self._derived[key] = tensors, build(*arguments)  # held, so that no other tensor takes their ids
        return self._derived[key][1]
