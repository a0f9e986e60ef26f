"""Measured costs, which `sparsecl calibrate` writes and a router reads."""

import json
import os
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from ...runtime.extension import Kernels
from ..machine import Machine

# By stage of a route, then by term: how much of it there is or, in a table, its nanoseconds.
Work = dict[str, dict[str, float]]

SHIPPED = Path(__file__).parent / "costs"
CALL = "call"  # the term that more threads do not shorten
LIBRARY = "dense"  # begins the name of each stage that torch runs

_LEAST_SHARED = 30_000  # nanoseconds; threads do not bring work below this


def arithmetic_of(stage: str, machine: Machine) -> str:
    return machine.library_arithmetic if stage.startswith(LIBRARY) else machine.kernel_arithmetic


@dataclass(frozen=True)
class CostTable:
    """`costs` are by arithmetic, then by the number of threads that they were measured with."""

    path: Path
    instruction_set: str
    costs: dict[str, dict[str, Work]]

    @classmethod
    def read(cls, path: Path) -> "CostTable":
        try:
            stored = json.loads(path.read_bytes())
            return cls(path, stored["environment"]["instruction_set"], stored["nanoseconds"])
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise ValueError(
                f"SPARSECL_COSTS must name a file from `sparsecl calibrate`; {path} gave {error!r}"
            ) from error

    def seconds(self, work: Work, machine: Machine, threads: int) -> float:
        try:
            return sum(self._stage(stage, terms, machine, threads) for stage, terms in work.items()) / 1e9
        except KeyError as missing:
            raise ValueError(
                f"{self.path} has no cost for {missing}; run `sparsecl calibrate` again"
            ) from None

    def _stage(self, stage: str, terms: dict[str, float], machine: Machine, threads: int) -> float:
        by_threads = self.costs[arithmetic_of(stage, machine)]
        measured = max(count for count in map(int, by_threads) if count <= threads)
        costs = by_threads[str(measured)][stage]
        shared = sum(amount * costs[term] for term, amount in terms.items() if term != CALL)
        return terms[CALL] * costs[CALL] + max(shared * measured / threads, min(shared, _LEAST_SHARED))


@cache
def cost_table(extension: Kernels) -> CostTable:
    """That of `SPARSECL_COSTS` if it was measured on this build of the kernels, or else the package's."""
    instruction_set = extension.__name__.rpartition("_cpu_")[2]  # type: ignore[attr-defined]
    own = os.environ.get("SPARSECL_COSTS")
    if own and (table := CostTable.read(Path(own))).instruction_set == instruction_set:
        return table
    return CostTable.read(SHIPPED / f"{instruction_set}.json")
