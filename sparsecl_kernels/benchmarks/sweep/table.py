"""The targets that hold at any size, and how a measured case fares against them."""

import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from ...runtime.units import format_number
from ..case import Result

LARGE = "any op whose rival takes over 100 us: 0.8x the best rival"
SMALL = "smaller calls: at most 15 us over the rival, or 50 with backward"
ON_HOST = "the host's time in a smaller GPU call: the same"
AT_A_TENTH = "sparse forward, density 0.1, widths from 512: 2x dense"
MEAN_AT_A_TENTH = "the geometric mean of those: 3.5x dense"
AT_BATCH_256 = "sparse forward, batch 256, density 0.5 / 0.3 / 0.1 / 0.02: 1.1 / 1.9 / 4.5 / 13x dense"
TRAINING = "sparse with backward, batch 256, density 0.1: 3.8x dense, 3x SparseProp"
K_WINNERS = "k_winners, widths from 64: 10x topk, or 0.7x ReLU"
TWO_THREADS = "two threads, on large cases: 1.7x one"
FIRST_CALL = "first call, plans included: 20 dense forwards at batch 256"
IMPORT = "import, on top of torch's: 0.3 s"
ROWS = (
    LARGE,
    SMALL,
    ON_HOST,
    AT_A_TENTH,
    MEAN_AT_A_TENTH,
    AT_BATCH_256,
    TRAINING,
    K_WINNERS,
    TWO_THREADS,
    FIRST_CALL,
    IMPORT,
)

SMALL_CALL = 100e-6
AVX2_SHARE = 0.75
LEAST_AT_A_TENTH = 2


@dataclass(frozen=True)
class Verdict:
    """A case under one row. `margin` is how many times faster it ran than it had to: below 1 is a miss."""

    row: str
    margin: float
    figure: str
    ratio: float | None = None


def ratio_verdict(row: str, ratio: float, target: float, rival: str) -> Verdict:
    return Verdict(row, ratio / target, f"{format_number(ratio)}x {rival}", ratio)


def mean_at_a_tenth(verdicts: Sequence[Verdict]) -> Verdict:
    """Each case owes the share of the mean's target that it owed of its own."""
    ratio = statistics.geometric_mean(each.ratio or 0 for each in verdicts)
    margin = statistics.geometric_mean(each.margin for each in verdicts) * LEAST_AT_A_TENTH / 3.5
    return Verdict(MEAN_AT_A_TENTH, margin, f"{format_number(ratio)}x dense", ratio)


def overhead_verdict(row: str, ours: float, theirs: float, rival: str, backward: bool) -> Verdict:
    allowed = 50e-6 if backward else 15e-6
    return Verdict(row, (theirs + allowed) / ours, f"{(ours - theirs) * 1e6:+.0f} us {rival}")


def judge(
    result: Result, best: str, targets: Mapping[str, float], backward: bool, share: float
) -> Iterator[Verdict]:
    """`best` is the fastest rival, and `share` the part of each ratio that this instruction set owes."""

    def over(rival: str, row: str, target: float) -> Verdict:
        return ratio_verdict(row, result.speedups[rival].median, target * share, rival)

    large = result.seconds[best] > SMALL_CALL
    if large:
        yield over(best, LARGE, 0.8)
    else:
        yield overhead_verdict(SMALL, result.seconds["ours"], result.seconds[best], best, backward)
    for row, target in targets.items():
        if row != K_WINNERS:
            yield over("dense", row, target)
        elif large:
            yield max(over("topk", row, target), over("ReLU", row, 0.7), key=lambda verdict: verdict.margin)
    if "SparseProp" in result.speedups:
        yield over("SparseProp", TRAINING, 3)
