"""A layer that stores no indices: where each synapse lands is a hash of the seed."""

from typing import Any

import torch
from torch import Tensor, nn

from ..formats.bit_mask import BitMask
from ..formats.winners import Winners, bounded_indices
from ..ops.wide import checked_wiring, propagate
from ..ops.wide.wiring import Wiring, synapses
from ..runtime.bits import full_words
from ..runtime.checks import check_device, check_floating, check_integer, check_tensor
from ..runtime.philox import checked_seed, draw_seed
from .parts import dense_linear
from .patterned import PatternedLayer, Structure, StructureTensor

_SYNAPSES_AT_A_TIME = 1 << 18  # while weights are drawn, so that the hash's temporaries stay in cache


class WideLinear(PatternedLayer):
    """A very wide sparse layer whose connections are computed from a seed, so that it stores no indices.

    It maps `Winners` of width `in_features` to `(..., out_features)`, and has no bias.

    - `fan_out` is the number of connections (synapses) from each input unit, from 1 to `out_features`.
      Synapse j reaches one of the outputs `[j * out // fan_out, (j + 1) * out // fan_out)`.
    - With `k`, the layer returns its `k` largest outputs as `Winners`, and its scratch memory does not grow
      with the batch.
    - The weights are `±1 / sqrt(fan_out)`, with signs from the seed, and the layer stores only its `mask`, at
      one bit per synapse. With `trainable`, they start at those values in the parameter `values`,
      `(in_features, fan_out)`.
    - With `sparse_grad`, the gradient of `values` is a sparse tensor of the active inputs' rows.
    - `seed` is drawn from torch's generator by default.

    >>> layer = sk.nn.WideLinear(100, 50_000, fan_out=64, k=20)
    >>> layer(sk.functional.select_winners(torch.randn(8, 100), 5)).values.shape
    torch.Size([8, 20])
    """

    _STRUCTURE = ("seed", "mask_words", "sizes")
    seed, mask_words = StructureTensor(), StructureTensor()
    sizes = StructureTensor()  # saved, since the same seed and mask mean other synapses at another width
    values: nn.Parameter | None
    _like: Tensor  # empty; it follows `to` in a layer that has no other float

    def __init__(
        self,
        in_features: int,
        out_features: int,
        *,
        fan_out: int,
        k: int | None = None,
        trainable: bool = False,
        sparse_grad: bool = False,
        seed: int | None = None,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        wiring = self._own_part(checked_wiring(in_features, out_features, fan_out))
        super().__init__((wiring.in_features, wiring.stripes))
        self.wiring = wiring
        self.in_features, self.out_features, self.fan_out = wiring[:3]
        self.k = None if k is None else check_integer("k", k, 0, self.out_features)
        if sparse_grad and not trainable:
            raise ValueError("sparse_grad needs trainable=True: a frozen layer has no gradient")
        self.sparse_grad = bool(sparse_grad)
        self._chosen_seed = None if seed is None else checked_seed(seed)

        self.register_buffer("_like", torch.empty(0, device=device, dtype=dtype), persistent=False)
        check_floating("dtype", self._like)
        values = nn.Parameter(self._like.new_empty(self.weight_shape)) if trainable else None
        self.register_parameter("values", values)
        self.reset_parameters()

    def _own_part(self, whole: Wiring) -> Wiring:
        return whole

    def _new_seed(self) -> int:
        return int(draw_seed("cpu")) if self._chosen_seed is None else self._chosen_seed

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Draws the seed, unless one was chosen, and the weights from it. Keeps every synapse."""
        device, (units, stripes) = self._like.device, self.weight_shape
        words = full_words(units * stripes, device)
        seed = torch.tensor(0 if words.is_meta else self._new_seed(), device=device)
        self._bind({"seed": seed, "mask_words": words, "sizes": torch.tensor(self.wiring, device=device)})
        if self.values is not None and not words.is_meta:
            step = max(_SYNAPSES_AT_A_TIME // stripes, 1)
            for first in range(0, units, step):
                rows = torch.arange(first, min(first + step, units), device=device)
                self.values[first : first + step] = self._seeded_weights(rows)

    def _seeded_weights(self, units: Tensor) -> Tensor:
        scale = self._like.new_full((), self.wiring.scale)
        return torch.where(synapses(units, self._structure["seed"], self.wiring)[1], -scale, scale)

    @property
    def trainable(self) -> bool:
        """Whether the weights are stored, in `values`."""
        return self.values is not None

    @property
    def mask(self) -> BitMask:
        """The synapses that are kept, `(in_features, fan_out)`."""
        self._check()
        return BitMask(self._structure["mask_words"], self.weight_shape)

    def set_mask(self, mask: Tensor | BitMask) -> None:
        """Takes a bool tensor or a `BitMask`, `(in_features, fan_out)`. Absent weights keep their values."""
        mask = mask if isinstance(mask, BitMask) else BitMask.from_bool(mask)
        if mask.shape != self.weight_shape:
            raise ValueError(f"mask must have shape {self.weight_shape}; got {tuple(mask.shape)}")
        self._bind(self._structure | {"mask_words": mask.to(self._device).words})

    def targets(self, units: Tensor) -> Tensor:
        """int64 `(..., fan_out)`: the output that each synapse of the int64 `units` `(...)` reaches."""
        check_tensor("units", units)
        check_device("units", units, "the layer", self._structure["seed"])
        if units.dtype is not torch.int64:
            raise TypeError(f"units must be int64; got {units.dtype}")
        return synapses(bounded_indices(units, self.in_features)[0], self._structure["seed"], self.wiring)[0]

    @torch.no_grad()
    def to_dense(self) -> nn.Linear:
        """A `torch.nn.Linear` with the same weights, and without the top-k selection. For small sizes."""
        units = torch.arange(self.in_features, device=self._device)
        weights = self._seeded_weights(units) if self.values is None else self.values
        dense = weights.new_zeros(self.wiring.width, self.in_features)
        dense.T.scatter_(1, self.targets(units), weights.where(self.mask.to_bool(), 0))
        trained = self.values is not None and self.values.requires_grad
        return dense_linear(nn.Parameter(dense, requires_grad=trained), None, self.training)

    def forward(self, input: Winners) -> Any:
        """`(..., out_features)` or, with `k`, its `Winners`."""
        return self._propagate(input, self.k)

    def _propagate(self, input: Winners, k: int | None) -> Any:
        self._check()
        words, seed = self._structure["mask_words"], self._structure["seed"]
        return propagate(input, self.values, words, seed, self.wiring, k, self.sparse_grad)

    def _checked_structure(self, structure: Structure) -> Structure:
        for name, own in reversed(self._structure.items()):
            given = structure.get(name)
            if given is None or given.dtype is not own.dtype or given.shape != own.shape:
                found = "none" if given is None else f"{given.dtype} of shape {tuple(given.shape)}"
                raise ValueError(f"{name} must be {own.dtype} of shape {tuple(own.shape)}; got {found}")
            if name == "sizes" and not given.is_meta and Wiring(*given.tolist()) != self.wiring:
                raise ValueError(f"this layer has {self.wiring}; got {Wiring(*given.tolist())}")
        return {
            name: structure[name].clone(memory_format=torch.contiguous_format) for name in self._STRUCTURE
        }

    def _make_room(self, saved: Any) -> None:
        self._like = torch.empty_like(self._like, device=self._device)

    def extra_repr(self) -> str:
        sizes = f"in_features={self.in_features}, out_features={self.out_features}, fan_out={self.fan_out}"
        return f"{sizes}, k={self.k}, trainable={self.trainable}" + ", sparse_grad=True" * self.sparse_grad
