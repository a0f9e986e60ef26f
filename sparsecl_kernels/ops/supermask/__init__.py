"""Supermasks, their superposition, and products straight from their bits."""

import math
from typing import Any

import torch
from torch import Tensor

from ...formats.bit_mask import BitMask
from ...formats.mask_stack import MaskStack
from ...runtime.checks import check_device, check_finite, check_floating, check_fraction, check_real
from ...runtime.op import Op, new_like
from ...runtime.precision import working_dtype
from ...runtime.torch_compat import may_autocast
from ..products import as_matrix, autocast, check_linear_shapes, new_output, operands
from ..selection import topk_mask


def supermask(
    weight: Tensor, scores: Tensor, *, density: float | None = None, threshold: float | None = None
) -> Tensor:
    """`weight` where `scores`, of the same shape, is not below `threshold` (default 0), and 0 elsewhere.

    Given `density` instead, the weights with the `round(density * numel)` largest scores are kept. A NaN
    score keeps its weight. The scores get the straight-through gradient `grad * weight`, so a dropped weight
    can come back.

    >>> sk.functional.supermask(torch.tensor([3.0, 4.0]), torch.tensor([-1.0, 1.0]))
    tensor([0., 4.])
    """
    check_floating("weight", weight)
    _check_alike("scores", scores, weight)
    check_rule(density, threshold)
    return _supermask(weight, scores, *_rule(weight, scores, density, threshold))


def scored_linear(
    x: Tensor, weight: Tensor, scores: Tensor, density: float | None, threshold: float | None
) -> Tensor:
    """Unchecked `linear(x, supermask(weight, scores, ...))`, for a `weight` that needs no gradient."""
    return scored_product(x, weight, scores, *_rule(weight, scores, density, threshold), False)


def _rule(
    weight: Tensor, scores: Tensor, density: float | None, threshold: float | None
) -> tuple[Tensor | None, float]:
    """As the ops take it: a mask's words, or else a threshold."""
    if density is None and scores.dtype is weight.dtype:
        return None, float(threshold or 0)
    return chosen_mask(scores, density, threshold).words, 0.0


def superpose(weight: Tensor, masks: MaskStack, alpha: Tensor) -> Tensor:
    """`weight * sum(alpha[t] * masks[t])`: the weight under a weighted sum of masks.

    `masks` is a `MaskStack` of T masks in the shape of `weight`, and `alpha` is `(T,)`.

    >>> masks = sk.MaskStack.from_bool(torch.tensor([[[True, False]], [[True, True]]]))
    >>> sk.functional.superpose(torch.tensor([[3.0, 4.0]]), masks, torch.tensor([0.5, 0.5]))
    tensor([[3., 2.]])
    """
    check_stack(masks, weight)
    check_floating("alpha", alpha)
    check_device("alpha", alpha, "weight", weight)
    if alpha.shape != (len(masks),):
        raise ValueError(f"alpha must have shape ({len(masks)},), a value a mask; got {tuple(alpha.shape)}")
    return _superpose(weight, masks.words, alpha.to(working_dtype(weight)))


def masked_sums(weight: Tensor, grad: Tensor, masks: MaskStack) -> Tensor:
    """`(weight * grad * masks[t]).sum()` for each mask t, which is the gradient of `superpose` for `alpha`.

    `weight`, `grad` and the T masks have one shape. The result is `(T,)`, in float32 at least.

    >>> masks = sk.MaskStack.from_bool(torch.tensor([[[True, False]], [[True, True]]]))
    >>> sk.functional.masked_sums(torch.tensor([[3.0, 4.0]]), torch.ones(1, 2), masks)
    tensor([3., 7.])
    """
    check_stack(masks, weight)
    _check_alike("grad", grad, weight)
    if grad.dtype is not weight.dtype:
        raise TypeError(f"grad must be {weight.dtype}, as weight is; got {grad.dtype}")
    return _masked_sums(weight, grad, masks.words)


def supermask_linear(x: Tensor, mask: BitMask, negative: BitMask, scale: float) -> Tensor:
    """`linear(x, W)` for a weight that is stored as two bit masks.

    W is 0 outside `mask`. Inside it, W is `-scale` where `negative` is set and `scale` elsewhere. `x` is
    `(..., in)`, both masks are `(out, in)`, and the result is `(..., out)`.

    >>> mask = sk.BitMask.from_bool(torch.tensor([[True, True, False]]))
    >>> negative = sk.BitMask.from_bool(torch.tensor([[False, True, False]]))
    >>> sk.functional.supermask_linear(torch.tensor([5.0, 1.0, 9.0]), mask, negative, 0.5)
    tensor([2.])
    """
    check_floating("x", x)
    for name, bits in ("mask", mask), ("negative", negative):
        if not isinstance(bits, BitMask):
            raise TypeError(f"{name} must be a BitMask; got {type(bits).__name__}")
        check_device(name, bits.words, "x", x)
    if len(mask.shape) != 2 or negative.shape != mask.shape:
        raise ValueError(
            "mask and negative must have one shape (out, in); "
            f"got {tuple(mask.shape)} and {tuple(negative.shape)}"
        )
    check_linear_shapes(x, None, *mask.shape)
    if may_autocast():
        (x,) = autocast(x)
    return signed_linear(x, mask.words, negative.words, mask.shape[0], check_finite("scale", scale))


def stacked_linear(x: Tensor, weight: Tensor, masks: MaskStack) -> Tensor:
    """`linear(x, weight * masks[t])` for all T masks at once, for inference on a few samples.

    `x` is `(batch, in)`, or `(batch, in, T)` to give each mask its own input. `weight` and each mask are
    `(out, in)`. The result is `(batch, out, T)`, and has no gradient.

    >>> masks = sk.MaskStack.from_bool(torch.tensor([[[True, False]], [[True, True]]]))
    >>> sk.functional.stacked_linear(torch.ones(1, 2), torch.tensor([[3.0, 4.0]]), masks)
    tensor([[[3., 7.]]])
    """
    x, weight, _ = operands(x, weight, None)
    check_stack(masks, weight)
    if weight.dim() != 2:
        raise ValueError(f"weight must have shape (out, in); got {tuple(weight.shape)}")
    inputs = weight.shape[1]
    if x.shape[1:] != (inputs,) and x.shape[1:] != (inputs, len(masks)):
        raise ValueError(
            f"x must have shape (batch, {inputs}) or (batch, {inputs}, {len(masks)}); got {tuple(x.shape)}"
        )
    return _stacked_linear(x.detach(), weight.detach(), masks.words)


def signed_weight(like: Tensor, mask: BitMask, negative: BitMask, scale: float) -> Tensor:
    """`supermask_linear`'s W, of any shape, in `like`'s dtype."""
    count = math.prod(mask.shape)
    return _signed_weight(like.detach(), mask.words, negative.words, count, scale).view(mask.shape)


def chosen_mask(scores: Tensor, density: float | None, threshold: float | None) -> BitMask:
    """The mask that `supermask` applies."""
    if density is None:
        return BitMask.from_bool(~(scores < (threshold or 0)))
    return topk_mask(scores, round(density * scores.numel()))


def check_rule(density: float | None, threshold: float | None) -> None:
    if density is not None and threshold is not None:
        raise ValueError(f"give density or threshold, not both; got {density} and {threshold}")
    if density is not None:
        check_fraction("density", density)
    if threshold is not None and math.isnan(check_real("threshold", threshold)):
        raise ValueError("threshold must be a number; got nan")


def _check_alike(name: str, value: Tensor, weight: Tensor) -> None:
    check_floating(name, value)
    check_device(name, value, "weight", weight)
    if value.shape != weight.shape:
        raise ValueError(f"{name} must have weight's shape {tuple(weight.shape)}; got {tuple(value.shape)}")


def check_stack(masks: MaskStack, weight: Tensor) -> None:
    check_floating("weight", weight)
    if not isinstance(masks, MaskStack):
        raise TypeError(f"masks must be a MaskStack; got {type(masks).__name__}")
    check_device("masks", masks.words, "weight", weight)
    if masks.shape != weight.shape:
        raise ValueError(f"masks must have weight's shape {tuple(weight.shape)}; got {tuple(masks.shape)}")


def _save_supermask(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    weight, scores, words, ctx.threshold = inputs
    ctx.save_for_backward(weight, *((scores, words) if ctx.needs_input_grad[0] else ()))


def _supermask_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    weight, *rule = ctx.saved_tensors
    for_weight = _supermask(grad, *rule, ctx.threshold) if ctx.needs_input_grad[0] else None
    return for_weight, grad * weight if ctx.needs_input_grad[1] else None, None, None


def _save_inputs(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


def _superpose_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    weight, stack, alpha = ctx.saved_tensors
    for_weight = _superpose(grad, stack, alpha) if ctx.needs_input_grad[0] else None
    return for_weight, None, _masked_sums(weight, grad, stack) if ctx.needs_input_grad[2] else None


def _masked_sums_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    first, second, stack = ctx.saved_tensors
    for_first = _superpose(second, stack, grad) if ctx.needs_input_grad[0] else None
    return for_first, _superpose(first, stack, grad) if ctx.needs_input_grad[1] else None, None


def _save_signed(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, words, negative, _, ctx.scale = inputs
    ctx.save_for_backward(words, negative)
    ctx.width = x.shape[-1]


def _save_scored(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, weight, scores, words, ctx.threshold, ctx.transposed = inputs
    for_x, _, for_scores = ctx.needs_input_grad[:3]
    ctx.save_for_backward(x if for_scores else None, weight, scores if for_x else None, words)


def _scored_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    x, weight, scores, words = ctx.saved_tensors
    grad_x = grad_scores = None
    if scores is not None:
        grad_x = scored_product(grad, weight, scores, words, ctx.threshold, not ctx.transposed)
    if x is not None:
        a, b = (x, grad) if ctx.transposed else (grad, x)
        if torch.is_grad_enabled():  # this gradient may be differentiated in turn
            grad_scores = as_matrix(a).T @ as_matrix(b) * weight
        else:
            grad_scores = _score_gradient(a, b, weight)
    return grad_x, None, grad_scores, None, None, None


_supermask = Op(
    __name__,
    "supermask(Tensor weight, Tensor scores, Tensor? words, float threshold) -> Tensor",
    lambda weight, *_: new_like(weight),
    _save_supermask,
    _supermask_backward,
)
_superpose = Op(
    __name__,
    "superpose(Tensor weight, Tensor stack, Tensor alpha) -> Tensor",
    lambda weight, *_: new_like(weight),
    _save_inputs,
    _superpose_backward,
)
_masked_sums = Op(
    __name__,
    "masked_sums(Tensor weight, Tensor grad, Tensor stack) -> Tensor",
    lambda weight, grad, stack: weight.new_empty(stack.shape[0], dtype=working_dtype(weight)),
    _save_inputs,
    _masked_sums_backward,
)
_signed_weight = Op(
    __name__,
    "signed_weight(Tensor like, Tensor words, Tensor negative, SymInt count, float scale) -> Tensor",
    lambda like, words, negative, count, scale: like.new_empty(count),
)
# x @ W.T and x @ W, for the signed matrix W. Each is the other's gradient.
signed_linear: Op = Op(
    __name__,
    "signed_linear(Tensor x, Tensor words, Tensor negative, SymInt outputs, float scale) -> Tensor",
    lambda x, words, negative, outputs, scale: new_output(x, outputs),
    _save_signed,
    lambda ctx, grad: (_signed_transposed(grad, *ctx.saved_tensors, ctx.width, ctx.scale), *[None] * 4),
    by_sample=True,
)
_signed_transposed: Op = Op(
    __name__,
    "signed_transposed(Tensor x, Tensor words, Tensor negative, SymInt inputs, float scale) -> Tensor",
    lambda x, words, negative, inputs, scale: new_output(x, inputs),
    _save_signed,
    lambda ctx, grad: (signed_linear(grad, *ctx.saved_tensors, ctx.width, ctx.scale), *[None] * 4),
    by_sample=True,
)
# x @ W.T, or x @ W when transposed, for the W that the supermask op gives.
scored_product = Op(
    __name__,
    "scored_product(Tensor x, Tensor weight, Tensor scores, Tensor? words, float threshold, bool transposed)"
    " -> Tensor",
    lambda x, weight, *rest: new_output(x, weight.shape[int(rest[-1])]),
    _save_scored,
    _scored_backward,
    by_sample=True,
)
# (a.T @ b) * weight.
_score_gradient = Op(
    __name__,
    "score_gradient(Tensor a, Tensor b, Tensor weight) -> Tensor",
    lambda a, b, weight: new_like(weight),
)
_stacked_linear = Op(
    __name__,
    "stacked_linear(Tensor x, Tensor weight, Tensor stack) -> Tensor",
    lambda x, weight, stack: x.new_empty(x.shape[0], weight.shape[0], stack.shape[0]),
)
