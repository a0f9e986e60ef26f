"""A wide layer split among the ranks of a process group, by stripes of its outputs."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import pad

from ..formats.bit_mask import BitMask
from ..formats.winners import Winners, check_winners
from ..ops.wide.wiring import Wiring
from ..ops.winners.encoder import merged
from ..runtime.precision import working_dtype
from .wide import WideLinear


class ShardedWideLinear(WideLinear):
    """A `WideLinear` whose outputs and weights are split evenly among the ranks of a process `group`.

    All ranks must build it together, pass it the same `Winners`, and compute the same loss from its output,
    which is that of the whole layer. The seed is the first rank's. `values`, `mask`, `targets`, `to_dense`
    and the state dict cover only the rank's own `stripes`. The other keywords are those of `WideLinear`.

    It needs `torch.distributed.init_process_group` to have been called. By default `group` is all ranks.
    """

    def __init__(self, in_features: int, out_features: int, *, group: Any = None, **options: Any) -> None:
        if not (dist.is_available() and dist.is_initialized()):
            raise RuntimeError(
                "ShardedWideLinear needs torch.distributed.init_process_group to be called first"
            )
        self._ranks = _Ranks(group)
        super().__init__(in_features, out_features, **options)
        self._widths = [self._part(self.wiring, rank).width for rank in range(self._ranks.count)]

    def _part(self, layer: Wiring, rank: int) -> Wiring:
        first, last = (each * layer.fan_out // self._ranks.count for each in (rank, rank + 1))
        return layer._replace(first_stripe=first, stripes=last - first)

    def _own_part(self, whole: Wiring) -> Wiring:
        if whole.fan_out < self._ranks.count:
            raise ValueError(
                f"fan_out must be at least the number of ranks, {self._ranks.count}; got {whole.fan_out}"
            )
        return self._part(whole, self._ranks.own)

    def _new_seed(self) -> int:
        mine = torch.tensor([super()._new_seed(), *self.wiring[:3], self.k or 0], device=self._like.device)
        everyone = torch.stack(self._ranks.gather(mine, [len(mine)] * self._ranks.count))
        if not (everyone[:, 1:] == mine[1:]).all():
            raise ValueError(
                f"all ranks must give the same in_features, out_features, fan_out and k; "
                f"got {everyone[:, 1:].tolist()}"
            )
        return int(everyone[0, 0])

    def _share_state(self, group: Any) -> None:
        """Under DDP, only replicas of one shard may average their gradients."""
        own = dist.group.WORLD if self._ranks.group is None else self._ranks.group
        if len(set(dist.get_process_group_ranks(group)) & set(dist.get_process_group_ranks(own))) > 1:
            raise ValueError(
                "DistributedDataParallel must not span ranks that hold different shards of a layer"
            )
        super()._share_state(group)

    @property
    def stripes(self) -> slice:
        """The columns of the whole layer's `values` and `mask` that this rank holds."""
        return slice(self.wiring.first_stripe, self.wiring.first_stripe + self.wiring.stripes)

    def set_mask(self, mask: Tensor | BitMask) -> None:
        """Takes the whole layer's mask, `(in_features, fan_out)`, or its columns at this rank's `stripes`."""
        if isinstance(mask, Tensor | BitMask) and mask.shape == (self.in_features, self.fan_out):
            mask = (mask.to_bool() if isinstance(mask, BitMask) else mask)[:, self.stripes]
        super().set_mask(mask)

    def forward(self, input: Winners) -> Any:
        """The whole layer's `(..., out_features)` or, with `k`, its `Winners`, on every rank."""
        check_winners(input, self.in_features)
        shared = Winners(_Shared.apply(input.values, self._ranks), input.indices, input.width)
        if self.k is None:
            return _Joined.apply(self._propagate(shared, None), self._ranks, self._widths)

        # Every winner of the layer is among its own rank's k best.
        counts = [min(self.k, width) for width in self._widths]
        own = self._propagate(shared, counts[self._ranks.own])
        values = _Joined.apply(own.values, self._ranks, counts).split(counts, -1)
        indices = self._ranks.gather(own.indices, counts)
        return merged([Winners(*block) for block in zip(values, indices, self._widths, strict=True)], self.k)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, stripes={self.stripes.start}:{self.stripes.stop}"


class _Ranks:
    """A process group, which copies of a layer share."""

    def __init__(self, group: Any) -> None:
        self.group, self.own, self.count = group, dist.get_rank(group), dist.get_world_size(group)
        if self.own < 0:
            raise ValueError("this process is not a member of group")

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Ranks":
        return self

    def gather(self, own: Tensor, sizes: list[int]) -> list[Tensor]:
        """Every rank's tensor, given the sizes of their last dimensions."""
        padded = pad(own, (0, max(sizes) - own.shape[-1])).contiguous()
        parts = [torch.empty_like(padded) for _ in sizes]
        dist.all_gather(parts, padded, self.group)
        return [part[..., :size] for part, size in zip(parts, sizes, strict=True)]


# The gradients of these are made of each other, so they can be differentiated again.


class _Shared(torch.autograd.Function):
    """Hands a tensor that all ranks hold to each one's own work."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, ranks: _Ranks) -> Tensor:
        ctx.ranks = ranks
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _Summed.apply(grad, ctx.ranks), None


class _Summed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, ranks: _Ranks) -> Tensor:
        ctx.ranks = ranks
        total = x.to(working_dtype(x), memory_format=torch.contiguous_format, copy=True)
        dist.all_reduce(total, group=ranks.group)
        return total.to(x.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _Shared.apply(grad, ctx.ranks), None


class _Joined(torch.autograd.Function):
    """The ranks' tensors side by side."""

    @staticmethod
    def forward(ctx: Any, own: Tensor, ranks: _Ranks, sizes: list[int]) -> Tensor:
        ctx.layout = ranks, sizes
        return torch.cat(ranks.gather(own, sizes), -1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        ranks, sizes = ctx.layout
        return _Shared.apply(grad, ranks).split(sizes, -1)[ranks.own], None, None
