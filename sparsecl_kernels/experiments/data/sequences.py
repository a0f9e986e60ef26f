"""Pairs of sequences like ABCD and XBCY, whose last symbol only the first foretells."""

import torch

from .dataset import Dataset, Examples

_PER_TASK = 10
_USUAL_TASKS, _MOST_TASKS = 10, 200
_MIDDLE_LENGTH = 3
_MIDDLE_SYMBOLS = 100  # shared by all pairs, so that each is met in several contexts


def make_sequences(tasks: int | None, seed: int) -> tuple[Dataset, int]:
    """The sequences, and how many tasks they make. The test is of recall, on the same sequences.

    Of n, number i opens with symbol n + i and ends with symbol i. Its example is all but the last symbol,
    one-hot, as `(1, length, symbols)`, and its label is the last.
    """
    if not 1 <= (tasks := _USUAL_TASKS if tasks is None else tasks) <= _MOST_TASKS:
        raise ValueError(f"--tasks must be between 1 and {_MOST_TASKS} for this scenario; got {tasks}")
    count, generator = tasks * _PER_TASK, torch.Generator().manual_seed(seed)
    middles = torch.rand(count // 2, _MIDDLE_SYMBOLS, generator=generator).topk(_MIDDLE_LENGTH).indices
    endings = torch.arange(count)
    prefixes = torch.cat([count + endings[:, None], 2 * count + middles.repeat_interleave(2, 0)], 1)
    examples = Examples(torch.eye(2 * count + _MIDDLE_SYMBOLS, dtype=torch.uint8)[prefixes[:, None]], endings)
    return Dataset(examples, examples, list(map(str, range(count))), 0.0, 1.0), tasks
