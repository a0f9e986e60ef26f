"""`torch.nn.MultiheadAttention`, calling its projections as layers."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import dropout, pad, scaled_dot_product_attention

from .split import Heirs, Split, are_plain, linear_over

_SEPARATE = "q_proj", "k_proj", "v_proj"


class SplitAttention(Split, nn.MultiheadAttention):
    """Its layers are `out_proj` and `in_proj` or, if keys or values have another width, one for each input.

    They hold the same Parameters, and `in_proj_weight` and its like still read them.
    """

    @staticmethod
    def suits(module: Any) -> bool:
        stock = nn.MultiheadAttention
        if not isinstance(module, stock) or type(module).forward is not stock.forward:
            return False
        return are_plain(module, [f"{name}_weight" for name in _projections(module)])

    def _layer_names(self) -> tuple[str, ...]:
        return *_projections(self), "out_proj"

    def _make_layers(self) -> Heirs:
        for name in _projections(self):
            bias = self._parameters.pop("in_proj_bias") if name == "in_proj" else None
            weight: Any = self._parameters.pop(f"{name}_weight")
            self._modules[name] = linear_over(weight, bias, self.training)
        self._modules["out_proj"] = self._modules.pop("out_proj")  # the order in which they are called
        return {}

    def _fuse_layers(self) -> Heirs:
        fused: dict[str, Any] = {}
        for name in _projections(self):
            layer: Any = self._modules.pop(name)
            fused[f"{name}_weight"] = layer.weight
            fused |= {"in_proj_bias": layer.bias} if name == "in_proj" else {}
        self._parameters = fused | self._parameters
        return {}

    def __getattr__(self, name: str) -> Any:
        layer, _, part = name.rpartition("_")
        if part in ("weight", "bias") and layer in self._modules:
            return getattr(self._modules[layer], part)
        return super().__getattr__(name)

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        _check_inputs(query, key, value)
        if is_causal and attn_mask is None:
            raise RuntimeError("is_causal is a hint about attn_mask, which must be given too")
        batched = query.dim() == 3
        sequence_first = batched and not self.batch_first
        q, k, v = (
            each.transpose(0, 1) if sequence_first else each if batched else each[None]
            for each in self._projected(query, key, value)
        )
        causal = is_causal and key_padding_mask is None and not need_weights
        mask = None if causal else self._merged(attn_mask, key_padding_mask, q, k.shape[1])
        k, v, mask = self._with_extra_keys(k, v, mask)
        q, k, v = (each.unflatten(2, (self.num_heads, self.head_dim)).transpose(1, 2) for each in (q, k, v))

        weights, chance = None, self.dropout if self.training else 0.0
        if need_weights:
            scores = (q * self.head_dim**-0.5) @ k.mT
            weights = dropout((scores if mask is None else scores + mask).softmax(-1), chance)
            out = weights @ v
            weights = weights.mean(1) if average_attn_weights else weights
        else:
            out = scaled_dot_product_attention(q, k, v, mask, chance, causal)
        out = (out.permute(2, 0, 1, 3) if sequence_first else out.transpose(1, 2)).flatten(2)
        if batched:
            return self.out_proj(out), weights
        return self.out_proj(out[0]), None if weights is None else weights[0]

    def _projected(self, query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
        if not self._qkv_same_embed_dim:
            parts = [self.q_proj(query), self.k_proj(key), self.v_proj(value)]
            if self.in_proj_bias is None:
                return parts
            biases = self.in_proj_bias.chunk(3)
            return [part + bias.to(part.dtype) for part, bias in zip(parts, biases, strict=True)]
        # The packed layer makes all three for each distinct input, and the spare ones are dropped.
        of_query = self.in_proj(query)
        of_key = of_query if key is query else self.in_proj(key)
        of_value = of_key if value is key else of_query if value is query else self.in_proj(value)
        if of_value is of_key is of_query:
            return list(of_query.chunk(3, -1))
        return [each.chunk(3, -1)[place] for place, each in enumerate((of_query, of_key, of_value))]

    def _merged(self, mask: Tensor | None, padding: Tensor | None, q: Tensor, keys: int) -> Tensor | None:
        """What to add to the scores, `(batch, heads, queries, keys)`."""
        (batch, queries, _), heads = q.shape, self.num_heads
        if mask is not None:
            if mask.shape != (batch * heads, queries, keys)[-max(mask.dim(), 2) :]:
                raise RuntimeError(
                    f"attn_mask must have shape {queries, keys} or {batch * heads, queries, keys}; "
                    f"got {tuple(mask.shape)}"
                )
            mask = _additive("attn_mask", mask, q)
            mask = mask.unflatten(0, (batch, heads)) if mask.dim() == 3 else mask
        if padding is None:
            return mask
        if torch.atleast_2d(padding).shape != (batch, keys):
            raise RuntimeError(f"key_padding_mask must have shape {batch, keys}; got {tuple(padding.shape)}")
        padding = _additive("key_padding_mask", padding, q).view(batch, 1, 1, keys)
        return padding if mask is None else mask + padding

    def _with_extra_keys(
        self, k: Tensor, v: Tensor, mask: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        given = k.shape[1]
        if self.bias_k is not None and self.bias_v is not None:
            k, v = (
                torch.cat([each, extra.to(each.dtype).expand(each.shape[0], 1, -1)], 1)
                for each, extra in ((k, self.bias_k), (v, self.bias_v))
            )
        if self.add_zero_attn:
            k, v = pad(k, (0, 0, 0, 1)), pad(v, (0, 0, 0, 1))
        return k, v, mask if mask is None or k.shape[1] == given else pad(mask, (0, k.shape[1] - given))


def _projections(module: nn.MultiheadAttention) -> tuple[str, ...]:
    return ("in_proj",) if module._qkv_same_embed_dim else _SEPARATE


def _check_inputs(query: Tensor, key: Tensor, value: Tensor) -> None:
    if any(each.is_nested for each in (query, key, value)):
        raise TypeError("attention with swapped projections takes no nested tensors; pad them")
    if query.dim() not in (2, 3) or key.dim() != query.dim() or key.shape[:-1] != value.shape[:-1]:
        shapes = ", ".join(str(tuple(each.shape)) for each in (query, key, value))
        raise RuntimeError(
            f"query, key and value must all have 2 or 3 dimensions, and each key a value; got {shapes}"
        )


def _additive(name: str, mask: Tensor, like: Tensor) -> Tensor:
    if mask.dtype is torch.bool:
        return like.new_zeros(mask.shape).masked_fill(mask, -torch.inf)
    if not mask.is_floating_point():
        raise TypeError(f"{name} must be bool or floating-point; got {mask.dtype}")
    return mask.to(like.dtype)
