"""Keeps `nn.TransformerEncoder` off its fused path, which reads weights and calls no layer."""

from typing import Any

import torch
from torch import Tensor, nn

from .kinds import form_of


def adapt_encoders(model: nn.Module) -> None:
    """To be called whenever layers have been swapped, in either direction."""
    for encoder in model.modules():
        if isinstance(encoder, nn.TransformerEncoder) and len(encoder.layers):
            hooks = encoder.layers[-1]._forward_hooks
            ours = [key for key, hook in hooks.items() if hook is _zero_padding]
            swapped = any(form_of(each) not in (None, "dense") for each in encoder.modules())
            if swapped and encoder.use_nested_tensor:
                encoder.use_nested_tensor = False
                encoder.layers[-1].register_forward_hook(_zero_padding, with_kwargs=True)
            elif ours and not swapped:
                encoder.use_nested_tensor = True
                del hooks[ours[0]]


def _zero_padding(layer: nn.Module, args: Any, kwargs: dict[str, Any], out: Tensor) -> Tensor:
    """The fused path drops the padding at the end of each sequence, and gives zeros there."""
    padding = kwargs.get("src_key_padding_mask")
    fused = not (layer.training or out.requires_grad or torch.is_autocast_enabled()) and out.dim() == 3
    if not fused or padding is None or kwargs.get("src_mask") is not None:
        return out
    padding = padding != 0
    at_the_end = (padding[:, 1:] >= padding[:, :-1]).all()
    return out.masked_fill((padding & at_the_end)[..., None], 0)
