"""Well-known parents that read a layer's `weight`, which a sparse layer would have to build on every call."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from ..nn.sparse import SparseLinear
from ..runtime.torch_compat import tree_map_only, without_subclasses
from .layers import form_of


def adapt_parents(model: nn.Module) -> None:
    """To be called whenever layers have been swapped, in either direction."""
    for parent in model.modules():
        if isinstance(parent, nn.TransformerEncoderLayer):
            for layer in parent.linear1, parent.linear2:
                _hook_for_encoder(layer)
        # The feed-forward blocks of the T5 family ask three times a call for `wo.weight.dtype`.
        is_hugging_face = type(parent).__module__.startswith("transformers.")
        if is_hugging_face and type(output := getattr(parent, "wo", None)) is SparseLinear:
            output.__class__ = PeekedSparseLinear


def _hook_for_encoder(layer: nn.Module) -> None:
    """A layer with hooks keeps torch's encoder off its fused path, which would never call it.

    The encoder still drops padding by passing nested tensors, which these hooks unpack and pack again.
    """
    for hooks in layer._forward_pre_hooks, layer._forward_hooks:
        for key in [key for key, hook in hooks.items() if hook in (_unnest, _nest)]:
            del hooks[key]
    if form_of(layer) in ("sparse", "masked"):
        layer.register_forward_pre_hook(_unnest)
        layer.register_forward_hook(_nest, prepend=True)


def _unnest(layer: nn.Module, args: tuple[Any, ...]) -> tuple[Tensor] | None:
    if not (args and args[0].is_nested):
        return None
    sequences = args[0].unbind()
    tokens: Any = torch.cat(sequences)
    tokens.sequence_lengths = [len(sequence) for sequence in sequences]
    return (tokens,)


def _nest(layer: nn.Module, args: tuple[Any, ...], out: Tensor) -> Tensor:
    lengths = getattr(args[0], "sequence_lengths", None) if args else None
    return out if lengths is None else torch.nested.as_nested_tensor(list(out.split(lengths)))


class PeekedSparseLinear(SparseLinear):
    """A `SparseLinear` whose `weight` is built only once something wants more than its dtype."""

    @property
    def weight(self) -> Tensor:
        if torch.compiler.is_compiling():  # the compiler drops what is not used
            return super().weight
        deferred = self.values.detach().as_subclass(_Deferred)
        deferred.build = cache(lambda: super(PeekedSparseLinear, self).weight)
        return deferred


class _Deferred(Tensor):
    """Gives way to `build()` in every torch function."""

    build: Callable[[], Tensor]

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function != Tensor.dtype.__get__:  # type: ignore[attr-defined]
            args, kwargs = tree_map_only(cls, lambda deferred: deferred.build(), (args, kwargs))
        with without_subclasses():
            return function(*args, **kwargs or {})
