"""Products with an int8 weight, for inference. Inputs and outputs are floats, and the sums are exact.

Each token is quantised to 256 levels that span its own values and zero. A token that holds NaN or an infinity
gives NaN in every output. Results have the dtype of `x`, whatever autocast says.
"""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...formats.int8_weight import Int8Weight
from ...runtime.backend import backend_module
from ...runtime.checks import check_device, check_floating, check_tensor
from ...runtime.extension import int8_kernels
from ...runtime.op import Op
from ...runtime.torch_compat import any_requires_grad
from ..convolution import Size, checked_geometry
from ..convolution.geometry import Geometry, pair
from ..epilogue import activation_code, check_residual
from ..products import new_output
from . import cpu

_MOST_SHAPES = 4096  # that a prepared product remembers


class Norm(NamedTuple):
    """A LayerNorm over the last dimension, or an RMSNorm if it is not `centered`."""

    weight: Tensor | None = None
    bias: Tensor | None = None
    eps: float = 1e-5
    centered: bool = True


def int8_linear(
    x: Tensor,
    weight: Int8Weight,
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
    residual: Tensor | None = None,
    norm_before: Norm | None = None,
    norm_after: Norm | None = None,
) -> Tensor:
    """`norm_after(activation(linear(norm_before(x), weight, bias) + residual))`.

    `x` is `(..., in)` and `weight` is `(out, in)`. `residual` and the result are `(..., out)`. `activation`
    is "relu", "relu6", "gelu", "gelu_tanh", "quick_gelu", "silu", "hardswish", "sigmoid" or "tanh".

    >>> weight = Int8Weight.from_float(torch.randn(8, 32))
    >>> int8_linear(torch.randn(5, 32), weight, activation="relu").shape
    torch.Size([5, 8])
    """
    return _linear(*_linear_arguments(x, weight, bias, activation, residual, norm_before, norm_after))


def int8_feed_forward(
    x: Tensor,
    up: Int8Weight,
    up_bias: Tensor | None,
    down: Int8Weight,
    down_bias: Tensor | None,
    *,
    activation: str | None,
    gated: bool = False,
    residual: Tensor | None = None,
    norm_before: Norm | None = None,
    norm_after: Norm | None = None,
) -> Tensor:
    """Two `int8_linear` calls with `activation` between them, fused so that the hidden values stay in cache.

    `x` is `(..., in)`, `up` is `(hidden, in)`, `down` is `(out, hidden)`, and the result is `(..., out)`.
    `norm_before` belongs to the first call, and `residual` and `norm_after` to the second. With `gated`, `up`
    has twice as many outputs, and `down` takes `activation(first half) * second half`.
    """
    options = activation, gated, residual, norm_before, norm_after
    return _feed_forward(*_feed_forward_arguments(x, up, up_bias, down, down_bias, *options))


def int8_conv2d(
    x: Tensor,
    weight: Int8Weight,
    kernel_size: Size,
    bias: Tensor | None = None,
    stride: Size = 1,
    padding: Size | str = 0,
    dilation: Size = 1,
    groups: int = 1,
    *,
    activation: str | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    """`activation(conv2d(x, weight, bias, ...) + residual)`, in the channels-last memory format.

    `x` is `(batch, in, height, width)` or one image, and `weight` is seen as
    `(out, in / groups * kernel height * kernel width)`, with no `input_scales`. A 1x1 kernel with one group
    and no padding quantises each pixel by itself, and any other each image.
    """
    sizes = stride, padding, dilation, groups
    out = _convolution(*_convolution_arguments(x, weight, kernel_size, bias, *sizes, activation, residual))
    return out if x.dim() == 4 else out[0]


def prepared(
    product: Callable[..., Tensor], *arguments: Any, in_place: bool = False, **options: Any
) -> Callable[..., Tensor]:
    """`product`, one of the three above, as a function of `(x, residual=None)` that checks each shape once.

    It is for eager calls on ordinary tensors. Prepare it again after writing to a weight's integers or
    indices. `in_place` lets a convolution overwrite its residual, which must share no memory with `x`.
    """
    flatten, bind = _STAGES[product]
    bind = partial(bind, in_place=True) if in_place else bind
    given = inspect.signature(product).bind(None, *arguments, **options)
    given.apply_defaults()
    launches: dict[Any, cpu.Launch] = {}

    def call(x: Tensor, residual: Tensor | None = None) -> Tensor:
        if backend_module(x) == "cpu" and not (torch.is_grad_enabled() and any_requires_grad(x, residual)):
            key = x.shape, None if residual is None else residual.shape, int8_kernels()
            if key in launches:
                return launches[key](x, residual)
            flat = flatten(**given.arguments | {"x": x, "residual": residual})
            if flat[0] is x and len(launches) < _MOST_SHAPES:
                return launches.setdefault(key, bind(*flat))(x, residual)
        return product(x, *arguments, residual=residual, **options)

    return call


def _linear_arguments(
    x: Tensor,
    weight: Int8Weight,
    bias: Any,
    activation: Any,
    residual: Any,
    norm_before: Any,
    norm_after: Any,
) -> tuple[Any, ...]:
    check_floating("x", x)
    layer, rows, columns = _flat_layer("weight", weight, bias, x)
    ends = _flat_ends(x, columns, rows, residual, norm_before, norm_after)
    return (x, *layer, activation_code(activation), *ends)


def _feed_forward_arguments(
    x: Tensor,
    up: Int8Weight,
    up_bias: Any,
    down: Int8Weight,
    down_bias: Any,
    activation: Any,
    gated: Any,
    residual: Any,
    norm_before: Any,
    norm_after: Any,
) -> tuple[Any, ...]:
    check_floating("x", x)
    first, hidden, columns = _flat_layer("up", up, up_bias, x)
    second, rows, inputs = _flat_layer("down", down, down_bias, x)
    if hidden != (expected := 2 * inputs if gated else inputs):
        raise ValueError(f"up must have {expected} outputs for the {inputs} inputs of down; got {hidden}")
    ends = _flat_ends(x, columns, rows, residual, norm_before, norm_after)
    return (x, *first, *second, activation_code(activation), bool(gated), *ends)


def _convolution_arguments(
    x: Tensor,
    weight: Int8Weight,
    kernel_size: Size,
    bias: Any,
    stride: Size,
    padding: Size | str,
    dilation: Size,
    groups: int,
    activation: Any,
    residual: Any,
) -> tuple[Any, ...]:
    check_floating("x", x)
    (*layer, input_scales, bias), rows, columns = _flat_layer("weight", weight, bias, x)
    if input_scales is not None:
        raise ValueError("a convolution's weight must have no input_scales")
    kernel = pair("kernel_size", kernel_size, 1)
    channels, rest = divmod(columns, kernel[0] * kernel[1])
    if rest:
        raise ValueError(f"weight must have whole kernels of {kernel} in a row; got {columns} columns")
    batch, geometry = checked_geometry(x, bias, rows, channels, kernel, stride, padding, dilation, groups)
    if residual is not None:
        check_residual(residual, x, (*x.shape[:-3], rows, *geometry.output_size(batch.shape)))
        residual = residual if x.dim() == 4 else residual[None]
    return (batch, *layer, bias, activation_code(activation), residual, *geometry)


def _check_vector(name: str, value: Tensor | None, length: int, x: Tensor) -> None:
    if value is None:
        return
    check_floating(name, value)
    check_device(name, value, "x", x)
    if value.shape != (length,):
        raise ValueError(f"{name} must have shape ({length},); got {tuple(value.shape)}")


def _flat_layer(name: str, weight: Int8Weight, bias: Tensor | None, x: Tensor) -> tuple[Any, int, int]:
    """A checked weight and bias as an op takes them, then the numbers of outputs and inputs."""
    if not isinstance(weight, Int8Weight):
        raise TypeError(f"{name} must be an Int8Weight; got {type(weight).__name__}")
    values, scales, pattern, input_scales = weight
    check_tensor("values", values)
    if values.dtype is not torch.int8:
        raise TypeError(f"the values of {name} must be int8; got {values.dtype}")
    check_device(name, values, "x", x)
    if values.dim() != 2 if pattern is None else values.shape != pattern.col.shape:
        expected = "(out, in)" if pattern is None else f"({pattern.nnz},), like the pattern"
        raise ValueError(f"the values of {name} must have shape {expected}; got {tuple(values.shape)}")
    rows, columns = weight.shape
    check_tensor("scales", scales)
    _check_vector("scales", scales, rows, x)
    _check_vector("input_scales", input_scales, columns, x)
    _check_vector("bias", bias, rows, x)
    indices = (None, None) if pattern is None else (pattern.crow, pattern.col)
    return (values, *indices, scales, input_scales, bias), rows, columns


def _flat_norm(name: str, norm: Norm | None, width: int, x: Tensor) -> tuple[Any, ...]:
    if norm is None:
        return None, None, None, False
    if not isinstance(norm, Norm):
        raise TypeError(f"{name} must be a Norm; got {type(norm).__name__}")
    _check_vector("a norm's weight", norm.weight, width, x)
    _check_vector("a norm's bias", norm.bias, width, x)
    return norm.weight, norm.bias, float(norm.eps), bool(norm.centered)


def _flat_ends(
    x: Tensor, columns: int, rows: int, residual: Tensor | None, before: Norm | None, after: Norm | None
) -> tuple[Any, ...]:
    """The checked residual and norms as an op takes them."""
    if not x.dim() or x.shape[-1] != columns:
        raise ValueError(f"x must have shape (..., {columns}); got {tuple(x.shape)}")
    if residual is not None:
        check_residual(residual, x, (*x.shape[:-1], rows))
    return residual, *_flat_norm("norm_before", before, columns, x), *_flat_norm("norm_after", after, rows, x)


def _layer_schema(prefix: str) -> str:
    kinds = "Tensor", "Tensor?", "Tensor?", "Tensor", "Tensor?", "Tensor?"
    names = "values", "crow", "col", "scales", "input_scales", "bias"
    return ", ".join(f"{kind} {prefix}{name}" for kind, name in zip(kinds, names, strict=True))


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.shapes = [getattr(each, "shape", None) for each in inputs]


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    wanted = zip(ctx.shapes, ctx.needs_input_grad, strict=False)
    return tuple(_no_gradient(grad, shape) if needed else None for shape, needed in wanted)


def _fake_convolution(x: Tensor, values: Tensor, crow: Any, col: Any, scales: Tensor, *rest: Any) -> Tensor:
    shape = x.shape[0], *Geometry(*rest[-5:]).output_size(x.shape), scales.shape[0]
    return x.new_empty(shape).permute(0, 3, 1, 2)


# An op, so that a compiled graph raises when its backward runs, and not when it is traced.
_no_gradient = Op(
    __name__,
    "int8_gradient(Tensor grad, SymInt[] shape) -> Tensor",
    lambda grad, shape: grad.new_empty(shape),
)
# A norm without an eps is absent.
_ENDS = "Tensor? residual, " + ", ".join(
    f"Tensor? {end}_weight, Tensor? {end}_bias, float? {end}_eps, bool {end}_centered"
    for end in ("before", "after")
)
_linear = Op(
    __name__,
    f"int8_linear(Tensor x, {_layer_schema('')}, int activation, {_ENDS}) -> Tensor",
    lambda x, values, crow, col, scales, *_: new_output(x, scales.shape[0]),
    _save,
    _backward,
)
_feed_forward = Op(
    __name__,
    f"int8_feed_forward(Tensor x, {_layer_schema('up_')}, {_layer_schema('down_')}, int activation, "
    f"bool gated, {_ENDS}) -> Tensor",
    lambda x, *layers: new_output(x, layers[9].shape[0]),
    _save,
    _backward,
)
_convolution = Op(
    __name__,
    "int8_convolution(Tensor x, Tensor values, Tensor? crow, Tensor? col, Tensor scales, Tensor? bias, "
    "int activation, Tensor? residual, SymInt[] kernel, SymInt[] stride, SymInt[] padding, "
    "SymInt[] dilation, SymInt groups) -> Tensor",
    _fake_convolution,
    _save,
    _backward,
)
_STAGES: dict[Callable[..., Tensor], tuple[Callable[..., tuple[Any, ...]], Callable[..., cpu.Launch]]] = {
    int8_linear: (_linear_arguments, cpu.bind_linear),
    int8_feed_forward: (_feed_forward_arguments, cpu.bind_feed_forward),
    int8_conv2d: (_convolution_arguments, cpu.bind_convolution),
}
