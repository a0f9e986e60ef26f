"""What a model returns, and how far that is from what another returned."""

from collections.abc import Mapping
from dataclasses import fields, is_dataclass

import torch
from torch import Tensor

from .batches import Batch

# A confident classifier's probabilities say little about the other classes until they are softened.
TEMPERATURE = 2.0


def named_outputs(output: object, name: str = "output") -> dict[str, Tensor]:
    """The floating-point tensors in `output`, in order. A loss that comes with them is left out."""
    if isinstance(output, Tensor):
        return {name: torch.atleast_1d(output)} if output.is_floating_point() and output.numel() else {}
    if isinstance(output, Mapping):
        parts = dict(output)
    elif is_dataclass(output):
        parts = {field.name: getattr(output, field.name) for field in fields(output)}
    elif isinstance(output, tuple | list):
        parts = dict(zip(getattr(output, "_fields", range(len(output))), output, strict=True))
    else:
        return {}
    return {
        path: tensor
        for key, part in parts.items()
        if key != "loss"
        for path, tensor in named_outputs(part, f"{name}.{key}").items()
    }


def are_logits(name: str, rows: Tensor) -> bool:
    """Whether each row holds the scores of classes, as far as the output's name tells."""
    return name.endswith("logits") and rows.shape[1] > 1


def widened(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def real_rows(batch: Batch, output: Tensor) -> Tensor:
    """An output as `(rows, features)` without padding. Images have their features in dimension 1."""
    if output.dim() == 1:
        output = output[:, None]
    return widened(batch.rows(output.movedim(1, -1) if output.dim() == 4 else output))


def relative_error(got: Tensor, wanted: Tensor) -> Tensor:
    """The mean squared error, as a share of the mean square."""
    return torch.nn.functional.mse_loss(got, wanted) / wanted.square().mean().clamp_min(1e-12)


def divergence(got: Tensor, wanted: Tensor) -> Tensor:
    """Kullback-Leibler, between rows of logits at `TEMPERATURE`."""
    got, wanted = ((logits / TEMPERATURE).log_softmax(1) for logits in (got, wanted))
    return torch.nn.functional.kl_div(got, wanted, reduction="batchmean", log_target=True)


def paired_outputs(batch: Batch, got: object, wanted: object) -> list[tuple[str, Tensor, Tensor]]:
    """The name and the real rows of each output that two models share."""
    ours, theirs = named_outputs(got), named_outputs(wanted)
    if not (names := [name for name in ours if name in theirs]):
        raise ValueError(
            f"both models must return float tensors under the same names; got {[*ours]} and {[*theirs]}"
        )
    for name in names:
        if ours[name].shape != theirs[name].shape:
            shapes = tuple(ours[name].shape), tuple(theirs[name].shape)
            raise ValueError(f"the two models' {name} must have one shape; got {shapes[0]} and {shapes[1]}")
    return [
        (name, real_rows(batch, ours[name]), real_rows(batch, theirs[name].to(ours[name].device)))
        for name in names
    ]
