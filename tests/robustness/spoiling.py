"""The ways in which an argument goes wrong, and what counts as a clear refusal."""

import dis
import math
import traceback
from pathlib import Path

import torch
from torch import Tensor, nn

import sparsecl_kernels as sk

PACKAGE = Path(sk.__file__).parent
# No tensor of such a side can be allocated, and products of them overflow 64 bits.
HUGE = 2**62, 2**70


def spoiled_tensors(tensor):
    """Other shapes, dtypes, devices and indices, by name. A call may serve some of them."""
    tensor = tensor.detach()
    found = {"a scalar": tensor.new_ones(()), "one more dimension": tensor[None], "meta": tensor.to("meta")}
    for dtype in torch.float64, torch.float16, torch.complex64, torch.int64, torch.int32, torch.bool:
        if dtype is not tensor.dtype:
            found[str(dtype)] = tensor.to(dtype)
    if not tensor.dim() or not tensor.numel():
        return found
    found |= {
        "shorter": tensor[..., 1:],
        "longer": torch.cat([tensor, tensor], -1),
        "empty": tensor[..., :0],
        "stepped": torch.stack([tensor, tensor], -1)[..., 0],
        "broadcast": tensor[..., :1].expand(tensor.shape),
        "reversed": tensor.flip(-1),
    }
    if tensor.dim() > 1:
        found |= {"no rows": tensor[:0], "fewer rows": tensor[1:], "flat": tensor.flatten()}
        found |= {"transposed": tensor.transpose(0, -1), "one row": tensor[0]}
    if not tensor.is_floating_point() and tensor.dtype is not torch.bool:
        limits = torch.iinfo(tensor.dtype)
        for stray in (
            -1,
            min(int(tensor.max()) % 1000 + 100, limits.max - 2),
            limits.min,
            limits.max,
            min(2**32 + 1, limits.max - 1),
        ):
            found[f"holding {stray}"] = changed = tensor.clone(memory_format=torch.contiguous_format)
            changed.view(-1)[tensor.numel() // 2] = stray
    return found


def spoiled(value):
    """Values of the right type, by name."""
    if isinstance(value, Tensor):
        return spoiled_tensors(value)
    if isinstance(value, sk.BitMask | sk.MaskStack | sk.Pattern):
        flags = value.to_mask() if isinstance(value, sk.Pattern) else value.to_bool()
        make = getattr(type(value), "from_bool", sk.Pattern.from_mask)
        shapes = {"shorter": flags[..., 1:], "fewer rows": flags[1:], "transposed": flags.transpose(-2, -1)}
        shapes |= {"no rows": flags[:0], "all set": flags | True, "none set": flags & False}
        return {name: make(each) for name, each in shapes.items()} | {"meta": value.to("meta")}
    if isinstance(value, sk.Winners):
        values, indices, width = value.values, value.indices, value.width
        strays = {name: each for name, each in spoiled_tensors(indices).items() if "holding" in name}
        return {name: sk.Winners(values, each, width) for name, each in strays.items()} | {
            "wider": sk.Winners(values, indices, width + 1),
            "of no width": sk.Winners(values, indices, 0),
            "repeated": sk.Winners(values, indices * 0, width),
            "none": sk.Winners(values[..., :0], indices[..., :0], width),
            "no rows": sk.Winners(values[:0], indices[:0], width),
            "one row": sk.Winners(values[0], indices[0], width),
            "dense": value.to_dense(),
            "half": sk.Winners(values.half(), indices, width),
            "meta": value.to("meta"),
        }
    if type(value) is int:
        return {str(each): each for each in (-(2**70), -1, 0, 1, value + 1, 100, *HUGE)}
    if type(value) is float:
        return {str(each): each for each in (-math.inf, -0.5, 0.0, 1.0, 1.5, math.inf)}
    if isinstance(value, tuple | list) and value:
        found = {"empty": value[:0], "shorter": value[1:], "longer": value + value[:1]}
        firsts = spoiled(value[0])
        return found | {f"led by {name}": type(value)([each, *value[1:]]) for name, each in firsts.items()}
    return {}


def junk(value):
    """Values that can never stand for this one, by name."""
    found = {"text": "junk", "an object": object()}
    if isinstance(value, Tensor):
        found |= {"a list": value.tolist() if value.dim() else [], "an array": value.detach().numpy()}
        found |= {"torch.sparse": value.detach().to_sparse()}
    elif isinstance(value, sk.Winners):
        found |= {"a pair": (value.values, value.indices)}
    elif isinstance(value, nn.Module):
        found |= {"a state dict": value.state_dict()}
    elif type(value) is int:
        found |= {"a fraction": value + 0.5, "NaN": math.nan, "digits": str(value)}
    elif type(value) is float:
        found |= {"NaN": math.nan, "digits": str(value), "two": torch.ones(2)}
    elif isinstance(value, tuple | list) and value:
        found |= {f"led by {name}": type(value)([each, *value[1:]]) for name, each in junk(value[0]).items()}
    return found


def is_clear(error):
    """Whether the package itself explains it, and not some line that happened to fail."""
    if not isinstance(error, ValueError | TypeError | IndexError):
        return False
    *_, (frame, _) = traceback.walk_tb(trace := error.__traceback__)
    while trace.tb_next:
        trace = trace.tb_next
    raised = dis.opname[frame.f_code.co_code[trace.tb_lasti]] == "RAISE_VARARGS"
    from_a_kernel = isinstance(error, IndexError) and " must " in str(error)
    return (raised or from_a_kernel) and Path(frame.f_code.co_filename).is_relative_to(PACKAGE)
