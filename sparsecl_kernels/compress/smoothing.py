"""Chooses a layer's `input_scales`, so that a few large channels do not set every token's step.

Shrinking a channel enlarges its weights, which coarsens their rounding (SmoothQuant, arXiv:2211.10438). So
several strengths are tried on a sample of the layer's inputs, and the one with the least noise is kept.
"""

import inspect
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from typing import Any

import torch
from torch import Tensor, nn

from ..surgery.calling import evaluating
from ..surgery.kinds import EMBEDDING, LINEAR, kind_of
from ..surgery.layers import stored, weight_shape
from ..surgery.tree import named_layers
from .batches import Batch

SAMPLED_TOKENS = 256
_STRENGTHS = (0.25, 0.5, 0.75, 1.0)
_LEAST_GAIN = 1.2  # in the noise's variance; less is not worth the risk that other inputs differ
_SAMPLED_OUTPUTS = 1024
_SMALL_COLUMN = 4  # times below the median


class Inputs:
    """An even sample of the tokens that some layers read, and which of those layers read the same tensor."""

    def __init__(
        self, model: nn.Module, layers: Iterable[nn.Module], batches: Iterable[Batch], are_random: bool
    ) -> None:
        """A model may refuse batches that `are_random`. The layers that they reach until then are sampled."""
        self.are_random = are_random
        self.tokens: dict[nn.Module, Tensor] = {}
        self.first_reader: dict[nn.Module, nn.Module] = {}
        self._ranks: dict[nn.Module, Tensor] = {}
        self._generator = torch.Generator().manual_seed(0)
        self._latest: tuple[Any, Any] = None, None
        with ExitStack() as hooks, evaluating(model), torch.no_grad():
            for layer in layers:
                hooks.enter_context(layer.register_forward_hook(self._record, with_kwargs=True))
            for self._batch in batches:
                with suppress(*([Exception] if are_random else [])):
                    self._batch.through(model)

    def _record(self, layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], _: Any) -> None:
        x = next(iter((*args, *kwargs.values())))
        if x is not self._latest[0]:
            self._latest = x, layer
        self.first_reader.setdefault(layer, self._latest[1])
        if x.is_nested or not x.numel():
            return
        tokens = self._batch.rows(x)
        ranks = torch.rand(len(tokens), generator=self._generator, device="cpu")
        if layer in self.tokens:
            tokens, ranks = torch.cat([self.tokens[layer], tokens]), torch.cat([self._ranks[layer], ranks])
        self._ranks[layer], kept = ranks.topk(min(SAMPLED_TOKENS, len(ranks)))
        self.tokens[layer] = tokens[kept.to(tokens.device)]


def probes(model: nn.Module) -> Iterator[Batch]:
    """Random input for the model's first layer. Outliers sit in the same channels whatever the input is."""
    first: Any = next(iter(named_layers(model, None)), None)
    if first is None:
        return
    weight, generator = stored(first, "weight"), torch.Generator().manual_seed(0)
    rows, columns = weight_shape(first)[:2]
    options: dict[str, Any] = {"generator": generator, "device": "cpu"}
    if kind_of(first) is EMBEDDING:
        x = torch.randint(rows, (4, 32), **options)
    elif kind_of(first) is LINEAR:
        x = torch.randn(SAMPLED_TOKENS, columns, **options).to(first.weight.dtype)
    else:
        side = getattr(getattr(model, "config", None), "image_size", 224)
        x = torch.randn(1, first.in_channels, side, side, **options).to(first.weight.dtype)
    has_decoder = "decoder_input_ids" in inspect.signature(model.forward).parameters
    named = {"decoder_input_ids": x.to(weight.device)} if has_decoder and kind_of(first) is EMBEDDING else {}
    yield Batch((x.to(weight.device),), named)


def input_scales(weights: Sequence[Tensor], tokens: Tensor | None, are_random: bool) -> Tensor | None:
    """For `(out, in)` weights that read the same `(tokens, in)`, or None if they need none.

    No scale exceeds 1, so a channel that the sample never saw active cannot be blown up.
    """
    weight = torch.cat([each[:: max(1, len(each) // _SAMPLED_OUTPUTS)].float() for each in weights])
    peaks = torch.stack([each.abs().amax(0).float() for each in weights]).amax(0)
    smallness = (_typical(peaks) / peaks).nan_to_num(1, 1).clamp_min(1)
    suspected = smallness.where(smallness > _SMALL_COLUMN, 1)  # training gives a large channel small weights
    if tokens is None:
        return suspected.reciprocal() if suspected.max() > 1 else None

    tokens = tokens.float()
    tokens = (tokens / tokens.norm(dim=1, keepdim=True)).nan_to_num(0, 0, 0)  # each has its own step
    sizes = tokens.pow(4).mean(0).pow(0.25)
    largeness = (sizes / _typical(sizes)).nan_to_num(1, 1).clamp_min(1)
    if are_random:  # they miss the outliers that real inputs bring with them
        tokens, largeness = tokens * (suspected / largeness).clamp_min(1), largeness.maximum(suspected)
    divisors = [largeness**strength for strength in _STRENGTHS] + [(largeness * smallness).sqrt()]
    noises = torch.stack([_noise(weight * each, tokens / each) for each in divisors])
    is_worthwhile = _LEAST_GAIN * noises.min() < _noise(weight, tokens)
    return divisors[int(noises.argmin())].reciprocal() if is_worthwhile else None


def _typical(sizes: Tensor) -> Tensor:
    return sizes.where(sizes > 0, torch.nan).nanmedian()


def _noise(weight: Tensor, tokens: Tensor) -> Tensor:
    """Proportional to the outputs' variance from rounding both. Zeros round exactly."""
    token_steps = (tokens.amax(1).clamp_min(0) - tokens.amin(1).clamp_max(0)) / 255
    weight_steps = weight.abs().amax(1) / 127
    from_tokens = token_steps.square() @ ((tokens != 0) * weight.square().sum(0)).sum(1)
    from_weights = weight_steps.square() @ ((weight != 0) * tokens.square().sum(0)).sum(1)
    return from_tokens + from_weights
