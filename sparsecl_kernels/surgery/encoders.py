"""Keeps `nn.TransformerEncoder` off its fused path, which reads weights and calls no layer."""

from typing import Any

import torch
from torch import Tensor, nn

from .kinds import is_swapped


def adapt_encoders(model: nn.Module) -> None:
    """To be called whenever layers have been swapped, in either direction."""
    for encoder in model.modules():
        if isinstance(encoder, nn.TransformerEncoderLayer):
            _adapt_layer(encoder)
        if isinstance(encoder, nn.TransformerEncoder) and len(encoder.layers):
            hooks = encoder.layers[-1]._forward_hooks
            ours = [key for key, hook in hooks.items() if hook is _zero_padding]
            swapped = any(map(is_swapped, encoder.modules()))
            if swapped and encoder.use_nested_tensor:
                encoder.use_nested_tensor = False
                encoder.layers[-1].register_forward_hook(_zero_padding, with_kwargs=True)
            elif ours and not swapped:
                encoder.use_nested_tensor = True
                del hooks[ours[0]]


def _adapt_layer(layer: Any) -> None:
    """Its fused path needs an activation that it knows. Under Dynamo, no lazy weight keeps it off."""
    known = vars(layer).pop("_known_activation", layer.activation_relu_or_gelu)
    swapped = any(map(is_swapped, layer.modules()))
    vars(layer).update(
        {"_known_activation": known} if swapped else {}, activation_relu_or_gelu=0 if swapped else known
    )


def _zero_padding(layer: nn.Module, args: Any, kwargs: dict[str, Any], out: Tensor) -> Tensor:
    """The fused path drops the padding at the end of each sequence, and gives zeros there."""
    padding = kwargs.get("src_key_padding_mask")
    fused = not (layer.training or out.requires_grad or torch.is_autocast_enabled()) and out.dim() == 3
    if not fused or padding is None or kwargs.get("src_mask") is not None:
        return out
    padding = padding != 0
    at_the_end = (padding[:, 1:] >= padding[:, :-1]).all()
    return out.masked_fill((padding & at_the_end)[..., None], 0)
