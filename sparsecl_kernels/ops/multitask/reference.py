"""The products a task at a time: the weight is masked, on the back end in use, and torch multiplies."""

from collections.abc import Iterator

from torch import Tensor

from ...runtime.precision import widened, working_dtype
from ..dense.quickest import quickest_outer, quickest_product
from ..masked import apply_mask
from ..products import new_output


def samples_by_task(tasks: Tensor) -> Iterator[tuple[int, Tensor]]:
    """Each task that occurs, with the indices of its samples."""
    numbers, counts = (each.tolist() for each in tasks.unique(return_counts=True))
    return zip(numbers, tasks.argsort(stable=True).split(counts), strict=True)


def _masks_in_use(stack: Tensor, tasks: Tensor | None) -> list[tuple[Tensor, Tensor | None]]:
    """The words of each task that occurs, with the indices of its samples unless it has them all."""
    if tasks is None:
        return [(stack.flatten(), None)]
    if not len(tasks):
        return []
    lowest, highest = map(int, tasks.aminmax())
    if lowest < 0 or highest >= len(stack):
        task = lowest if lowest < 0 else highest
        raise IndexError(f"tasks must be at least 0 and below {len(stack)}, the number of masks; got {task}")
    if lowest == highest:
        return [(stack[lowest], None)]
    return [(stack[task], samples) for task, samples in samples_by_task(tasks)]


def _of_task(x: Tensor, samples: Tensor | None) -> Tensor:
    return x if samples is None else x.index_select(0, samples)


def multitask_product(
    x: Tensor, weight: Tensor, bias: Tensor | None, stack: Tensor, tasks: Tensor | None, transposed: bool
) -> Tensor:
    def product(words: Tensor, samples: Tensor | None) -> Tensor:
        return quickest_product(_of_task(x, samples), apply_mask(weight, words, False), bias, transposed)

    if len(in_use := _masks_in_use(stack, tasks)) == 1:
        return product(*in_use[0])
    out = new_output(x, weight.shape[transposed])
    for words, samples in in_use:
        out[samples] = product(words, samples)
    return out


def multitask_outer(a: Tensor, b: Tensor, stack: Tensor, tasks: Tensor | None) -> Tensor:
    total = a.new_zeros(a.shape[-1], b.shape[-1], dtype=working_dtype(a))
    for words, samples in _masks_in_use(stack, tasks):
        outer = quickest_outer(widened(_of_task(a, samples)), widened(_of_task(b, samples)))
        total += apply_mask(outer, words, False)
    return total.to(a.dtype)
