"""The products a task at a time: the weight is masked, on the back end in use, and torch multiplies."""

from collections.abc import Iterator

from torch import Tensor

from ...runtime.precision import widened, working_dtype
from ..dense.libraries import library_outer, library_product
from ..masked import apply_mask
from ..products import new_output


def samples_by_task(tasks: Tensor) -> Iterator[tuple[int, Tensor]]:
    """Each task that occurs, with the indices of its samples."""
    numbers, counts = (each.tolist() for each in tasks.unique(return_counts=True))
    return zip(numbers, tasks.argsort(stable=True).split(counts), strict=True)


def _masks_in_use(stack: Tensor, tasks: Tensor | None) -> Iterator[tuple[Tensor, Tensor | slice]]:
    if tasks is None:
        yield stack.flatten(), slice(None)
        return
    for task, samples in samples_by_task(tasks):
        if not 0 <= task < len(stack):
            raise IndexError(
                f"tasks must be at least 0 and below {len(stack)}, the number of masks; got {task}"
            )
        yield stack[task], samples


def multitask_product(
    x: Tensor, weight: Tensor, bias: Tensor | None, stack: Tensor, tasks: Tensor | None, transposed: bool
) -> Tensor:
    def product(x: Tensor, words: Tensor) -> Tensor:
        return library_product(x, apply_mask(weight, words, False), bias, transposed)

    if tasks is None:
        return product(x, stack.flatten())
    out = new_output(x, weight.shape[transposed])
    for words, samples in _masks_in_use(stack, tasks):
        out[samples] = product(x[samples], words)
    return out


def multitask_outer(a: Tensor, b: Tensor, stack: Tensor, tasks: Tensor | None) -> Tensor:
    total = a.new_zeros(a.shape[-1], b.shape[-1], dtype=working_dtype(a))
    for words, samples in _masks_in_use(stack, tasks):
        total += apply_mask(library_outer(widened(a[samples]), widened(b[samples])), words, False)
    return total.to(a.dtype)
