"""k-winners activations with boosting (Ahmad and Scheinkman, 2019)."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ..interop.checkpointing import Replay
from ..ops.selection import compete
from ..runtime.checks import check_device, check_floating, check_fraction, check_integer, check_real
from ..runtime.precision import sparing
from ..runtime.torch_compat import are_transforms_active

_STATISTICS = ("duty_cycle", "boost_strength", "rows_seen")


def _binary_entropy(p: Tensor) -> Tensor:
    return (torch.special.entr(p) + torch.special.entr(1 - p)) / math.log(2)


def _rounded(value: float) -> int:
    """`round`, halves to even, in the only steps that an exported program with dynamic sizes can save."""
    even = 2 * math.trunc(value / 2)
    rest = value - even
    return even + 1 - math.trunc(1.5 - rest) + math.trunc(rest / 1.5)


def _no_winners(n: int, percent_on: float, k_inference_factor: float) -> ValueError:
    return ValueError(
        f"percent_on and k_inference_factor must keep at least one of the {n} units, or every output is 0; "
        f"got {percent_on} and {k_inference_factor}"
    )


class _BoostedWinners(nn.Module):
    """Ranks `x * exp(-boost_strength * duty_cycle)`, so that units which seldom win are favoured."""

    duty_cycle: Tensor
    boost_strength: Tensor
    rows_seen: Tensor

    def __init__(
        self,
        shape: tuple[int, ...],
        percent_on: float,
        k_inference_factor: float,
        boost_strength: float,
        boost_strength_factor: float,
        duty_cycle_period: int,
        relu: bool,
        inplace: bool,
        device: torch.device | str | None,
    ) -> None:
        super().__init__()
        percent_on = check_real("percent_on", percent_on)
        k_inference_factor = check_real("k_inference_factor", k_inference_factor)
        boost_strength = check_real("boost_strength", boost_strength)
        boost_strength_factor = check_real("boost_strength_factor", boost_strength_factor)
        check_fraction("percent_on", percent_on)
        check_fraction("boost_strength_factor", boost_strength_factor)
        if not 0 <= percent_on * k_inference_factor <= 1:
            raise ValueError(
                "percent_on * k_inference_factor, the share kept in evaluation, must be between 0 and 1; "
                f"got {percent_on} * {k_inference_factor}"
            )
        if not 0 <= boost_strength < math.inf:
            raise ValueError(f"boost_strength must be finite and at least 0; got {boost_strength}")
        self.percent_on = percent_on
        self.k_inference_factor = k_inference_factor
        self.initial_boost_strength = boost_strength
        self.boost_strength_factor = boost_strength_factor
        self.duty_cycle_period = check_integer("duty_cycle_period", duty_cycle_period, 1)
        self.relu = bool(relu)
        self.inplace = bool(inplace)
        self.register_buffer("boost_strength", torch.empty((), device=device, dtype=torch.float32))
        self.register_buffer("duty_cycle", torch.empty(shape, device=device, dtype=torch.float32))
        self.register_buffer("rows_seen", torch.empty((), device=device, dtype=torch.int64))
        self._replay = Replay()
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Forgets the statistics and restores the first boost strength."""
        self.boost_strength.fill_(self.initial_boost_strength)
        self.duty_cycle.zero_()
        self.rows_seen.zero_()

    def update_boost_strength(self) -> None:
        """Multiplies the boost strength by `boost_strength_factor`. Call it once an epoch."""
        self.boost_strength.mul_(self.boost_strength_factor)

    def entropy(self) -> Tensor:
        """A scalar: the sum of the units' binary entropies, in bits, at their duty cycles."""
        return _binary_entropy(self.duty_cycle).sum()

    def max_entropy(self) -> Tensor:
        """A scalar: the entropy when every unit wins equally often."""
        n = self._competitors()
        return n * _binary_entropy(self.duty_cycle.new_full((), int(n * self.percent_on) / max(n, 1)))

    def _competitors(self) -> int:
        return self.duty_cycle.numel()

    def _compete(self, x: Tensor, k: int, start: int, stop: int) -> Tensor:
        """Among dimensions `start` to `stop - 1`, the first of which has the units."""
        duty_cycle = self.duty_cycle
        check_device("x", x, "the layer", duty_cycle)
        eager = not torch.compiler.is_compiling()
        boost = self._replay.recall() if eager and self.training else None
        count = self.training and boost is None and x.numel() > 0
        if boost is None:
            boost = (duty_cycle * self.boost_strength.neg()).exp_().flatten()
            if eager and self.training:
                self._replay.record(boost)
        out, wins = compete(
            x, boost.double() if x.dtype is torch.float64 else boost, k, start, stop, self.relu, count
        )
        if count:
            self._update_duty_cycle(wins, math.prod(x.shape[:start]), x.numel() // x.shape[start])
        return x.copy_(out) if self.inplace else out

    def _update_duty_cycle(self, wins: Tensor, rows: int, chances: int) -> None:
        if not torch.compiler.is_compiling() and are_transforms_active():
            return  # a transformed function must be pure
        window = self.rows_seen.add_(rows).clamp(max=self.duty_cycle_period).float()
        weight = window.reciprocal_().mul_(rows).clamp_(max=1)
        self.duty_cycle.lerp_(wins.float().div_(chances).view_as(self.duty_cycle), weight)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """Moves the statistics and never casts them: a slow average stalls in half precision."""
        return super()._apply(sparing(fn, lambda _: True), recurse)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        duty_cycle = state_dict.get(prefix + "duty_cycle")
        if isinstance(duty_cycle, Tensor) and prefix + "rows_seen" not in state_dict:
            # nupic.torch saves no count, and at 0 the next batch would overwrite a trained duty cycle.
            state_dict[prefix + "rows_seen"] = duty_cycle.any() * self.duty_cycle_period
        for name in _STATISTICS:
            if isinstance(saved := state_dict.get(prefix + name), Tensor):
                state_dict[prefix + name] = saved.to(getattr(self, name).dtype)
        super()._load_from_state_dict(state_dict, prefix, *args)


class KWinners(_BoostedWinners):
    """Keeps the `round(n * percent_on)` largest of the `n` units in `(..., n)`, and zeroes the rest.

    Evaluation keeps `k_inference_factor` times as many. `duty_cycle` `(n,)` is each unit's share of positive
    outputs over about the last `duty_cycle_period` training rows. Ties are always broken, whatever
    `break_ties` says, and the statistics are float32, whatever `dtype` says.

    Each unit is ranked by its input times `exp(-boost_strength * duty_cycle)`, and `update_boost_strength`
    multiplies that strength by `boost_strength_factor`. With `relu`, negative winners are zeroed too.

    >>> sk.nn.KWinners(4, percent_on=0.5)(torch.tensor([1.0, 4.0, 2.0, 3.0]))
    tensor([0., 4., 0., 3.])
    """

    def __init__(
        self,
        n: int,
        percent_on: float,
        k_inference_factor: float = 1.5,
        boost_strength: float = 1.0,
        boost_strength_factor: float = 0.9,
        duty_cycle_period: int = 1000,
        break_ties: bool = True,
        relu: bool = False,
        inplace: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        n = check_integer("n", n, 1)
        boosting = boost_strength, boost_strength_factor, duty_cycle_period
        super().__init__((n,), percent_on, k_inference_factor, *boosting, relu, inplace, device)
        self.n = n
        self.k = round(n * self.percent_on)
        self.k_inference = min(n, int(self.k * self.k_inference_factor))
        if not (self.k and self.k_inference):
            raise _no_winners(n, self.percent_on, self.k_inference_factor)

    def forward(self, x: Tensor) -> Tensor:
        check_floating("x", x)
        if not x.dim() or x.shape[-1] != self.n:
            raise ValueError(f"x must have shape (..., {self.n}); got {tuple(x.shape)}")
        return self._compete(x, self.k if self.training else self.k_inference, x.dim() - 1, x.dim())

    def extra_repr(self) -> str:
        return f"n={self.n}, k={self.k}, k_inference={self.k_inference}, relu={self.relu}"


class KWinners2d(_BoostedWinners):
    """`KWinners` for images, `(..., channels, height, width)`.

    All the values of a sample compete with each other or, with `local`, the channels at each pixel.
    `duty_cycle` has one value per channel, `(1, channels, 1, 1)`. The other arguments are as for `KWinners`.

    >>> layer = sk.nn.KWinners2d(8, percent_on=0.25, local=True)
    >>> layer(torch.randn(1, 8, 2, 2)).count_nonzero(1).tolist()
    [[[2, 2], [2, 2]]]
    """

    def __init__(
        self,
        channels: int,
        percent_on: float = 0.1,
        k_inference_factor: float = 1.5,
        boost_strength: float = 1.0,
        boost_strength_factor: float = 0.9,
        duty_cycle_period: int = 1000,
        local: bool = False,
        break_ties: bool = True,
        relu: bool = False,
        inplace: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        channels = check_integer("channels", channels, 1)
        boosting = boost_strength, boost_strength_factor, duty_cycle_period
        super().__init__(
            (1, channels, 1, 1), percent_on, k_inference_factor, *boosting, relu, inplace, device
        )
        self.channels = channels
        self.local = bool(local)
        self.pixels = 1  # of the last input

    def forward(self, x: Tensor) -> Tensor:
        check_floating("x", x)
        if x.dim() < 3 or x.shape[-3] != self.channels:
            raise ValueError(f"x must have shape (..., {self.channels}, height, width); got {tuple(x.shape)}")
        self.pixels = pixels = x.shape[-2] * x.shape[-1]
        n = self.channels if self.local else self.channels * pixels
        k = _rounded(
            n * (self.percent_on * (1 if self.training else self.k_inference_factor))
        )  # as nupic.torch
        if not torch.compiler.is_compiling() and n and not k:
            raise _no_winners(n, self.percent_on, self.k_inference_factor)
        start = x.dim() - 3
        out = self._compete(x, k, start, start + 1 if self.local else x.dim())
        if x.dim() == 4 and not x.is_contiguous() and x.is_contiguous(memory_format=torch.channels_last):
            return out.contiguous(memory_format=torch.channels_last)
        return out

    def entropy(self) -> Tensor:
        """A scalar, summed over the channels and the pixels of the last input."""
        return super().entropy() * self.pixels

    def _competitors(self) -> int:
        return self.channels * self.pixels

    def extra_repr(self) -> str:
        return f"channels={self.channels}, percent_on={self.percent_on}, local={self.local}, relu={self.relu}"


def update_boost_strength(module: nn.Module) -> None:
    """Multiplies a k-winners layer's boost strength by its `boost_strength_factor`.

    It ignores other modules, so pass it to `model.apply` once an epoch.

    >>> model = nn.Sequential(nn.Linear(8, 20), sk.nn.KWinners(20, percent_on=0.1))
    >>> model = model.apply(sk.nn.update_boost_strength)
    """
    if isinstance(module, _BoostedWinners):
        module.update_boost_strength()
