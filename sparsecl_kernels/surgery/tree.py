"""The one walk over a model that every swap takes: which layers it gets, and what it leaves."""

import warnings
from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass

from torch import nn

from ..nn.split import Split
from ..runtime.checks import check_module
from .kinds import PRUNABLE, classify, form_of
from .layers import obstacle, stored, weight_shape

Filter = Callable[[nn.Module, str], bool]

_LARGE_SHARE = 0.1  # of a model's weights
_NAMED = 6


def named_layers(
    model: nn.Module, forms: Collection[str | None] | None = PRUNABLE
) -> dict[nn.Module, list[str]]:
    """Each layer of the registry in one of `forms`, or in any form, with every name that it has."""
    names: dict[nn.Module, list[str]] = {}
    for name, module in model.named_modules(remove_duplicate=False):
        if classify(module) and (forms is None or form_of(module) in forms):
            names.setdefault(module, []).append(name)
    return names


def obstacles(model: nn.Module, *, keeping_ties: bool = False) -> dict[nn.Module, str]:
    """The layers that must stay as they are, each with the reason.

    A swap that is `keeping_ties` takes embeddings too, and tied layers if it can take them all.
    """
    layers = named_layers(model, _taken_forms(keeping_ties))
    found = {layer: reason for layer in layers if (reason := obstacle(layer))}
    for module in model.modules():
        if isinstance(module, nn.MultiheadAttention) and form_of(module.out_proj) == "dense":
            found |= {} if isinstance(module, Split) else {module.out_proj: "its parent never calls it"}
        if type(module).__module__.startswith("sentence_transformers."):
            found |= {
                each: "its parent loads only dense layers"
                for each in module.children()
                if form_of(each) == "dense"
            }
    holders = Counter(
        _address(parameter) for module in model.modules() for parameter in module.parameters(recurse=False)
    )
    free = {
        layer: (id(stored(layer, "weight")), weight_shape(layer)) for layer in layers if layer not in found
    }
    sharers = Counter(free.values())
    for layer, weight in free.items():
        if holders[_address(stored(layer, "weight"))] > (sharers[weight] if keeping_ties else 1):
            found[layer] = "its weight is tied"
    return found


@dataclass(frozen=True)
class Choice:
    """The `layers` that a swap gets, and those that it must skip, with the reasons."""

    model: nn.Module
    names: dict[nn.Module, str]
    layers: list[nn.Module]
    skipped: dict[nn.Module, str]
    refused: list[nn.Module]  # by the caller's filter

    def warn_of_the_rest(self, caller: str, skipped: Collection[nn.Module] | None = None) -> bool:
        """Names the skipped layers, or some of them, and any large share of weights that is in no layer."""
        named = self.skipped if skipped is None else skipped
        reasons = ", ".join(f"{self.names[each]} ({self.skipped[each]})" for each in named)
        parts = [f"skipped {reasons}"] if reasons else []
        left, total = _other_weights(self.model)
        if (share := left.total() / max(total, 1)) >= _LARGE_SHARE:
            largest = ", ".join(name for name, _ in left.most_common(_NAMED))
            more = f" and {len(left) - _NAMED} more" if len(left) > _NAMED else ""
            parts.append(
                f"left {share:.0%} of the weights as they are, since they are in no layer that it takes: "
                f"{largest}{more}"
            )
        if parts:
            warnings.warn(f"{caller} {'. It also '.join(parts)}", stacklevel=3)
        return bool(parts)


def choose(model: nn.Module, filter_fn: Filter | None, *, keeping_ties: bool = False) -> Choice:
    """The layers that `filter_fn(layer, name)` takes under each of their names. Adapters are left alone."""
    check_module("model", model)
    if filter_fn is not None and not callable(filter_fn):
        raise TypeError(f"filter_fn must be a function of a module and its name; got {filter_fn!r}")
    adapters, reasons = _adapters(model), obstacles(model, keeping_ties=keeping_ties)
    found = {
        each: names
        for each, names in named_layers(model, _taken_forms(keeping_ties)).items()
        if each is not model and each not in adapters
    }
    wanted = {
        each: None
        for each, names in found.items()
        if not filter_fn or all(filter_fn(each, name) for name in names)
    }
    return Choice(
        model,
        {each: names[0] for each, names in found.items()},
        [each for each in wanted if each not in reasons and 0 not in weight_shape(each)],
        {each: reasons[each] for each in wanted if each in reasons},
        [each for each in found if each not in wanted],
    )


def _taken_forms(keeping_ties: bool) -> tuple[str | None, ...]:
    return (None, *PRUNABLE) if keeping_ties else PRUNABLE


def _adapters(model: nn.Module) -> set[nn.Module]:
    """The modules of PEFT's adapters, which the layer that holds them lists by name."""
    holders = (
        getattr(module, name, None)
        for module in model.modules()
        for name in getattr(module, "adapter_layer_names", ())
    )
    return {each for holder in holders if isinstance(holder, nn.Module) for each in holder.modules()}


def _other_weights(model: nn.Module) -> tuple[Counter[str], int]:
    """By module, the weights of matrices that no swap takes; and the model's total, without embeddings."""
    left, total, adapters = Counter[str](), 0, _adapters(model)
    for name, module in model.named_modules():
        if isinstance(module, nn.Embedding | nn.EmbeddingBag) or module in adapters:
            continue
        own = [each for each in module.parameters(recurse=False) if not nn.parameter.is_lazy(each)]
        count = sum(each.numel() for each in own if sum(side > 1 for side in each.shape) > 1)
        shape = getattr(module, "matrix_shape", None)
        total += count if shape is None else shape[0] * shape[1]
        if (
            count
            and not form_of(module)
            and not type(module).__module__.startswith(("sparsecl_kernels.", "torch.nn.utils."))
        ):
            left[name or "the model"] = count
    return left, total


def _address(parameter: nn.Parameter) -> object:
    """Equal for parameters that start at the same memory, as a transposed tie does."""
    try:
        return parameter.data_ptr() or id(parameter)
    except (RuntimeError, ValueError):  # lazy, sparse or distributed: it has no memory of its own
        return id(parameter)
