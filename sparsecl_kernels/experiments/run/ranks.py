"""The processes that `torchrun` started, or just this one."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist

Value = TypeVar("Value")


@dataclass(frozen=True)
class Ranks:
    own: int = 0
    count: int = 1

    @property
    def leads(self) -> bool:
        """Only the leader reads and writes the run's folder, so the ranks need share no file system."""
        return self.own == 0

    def gather(self, value: Value) -> list[Value]:
        values: list[Any] = [value] * self.count
        if self.count > 1:
            dist.all_gather_object(values, value)
        return values

    def from_leader(self, value: Value) -> Value:
        return self.gather(value)[0]

    def device(self, wanted: torch.device) -> torch.device:
        """A GPU each, unless one was named."""
        if self.count > 1 and wanted.type == "cuda" and wanted.index is None:
            return torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count())
        return wanted


@contextmanager
def joined() -> Iterator[Ranks]:
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield Ranks()
        return
    dist.init_process_group("gloo")  # what travels is a few kilobytes of masks, from the CPU
    try:
        yield Ranks(dist.get_rank(), dist.get_world_size())
    finally:
        dist.destroy_process_group()
