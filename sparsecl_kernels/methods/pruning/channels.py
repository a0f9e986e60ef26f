"""Which channels of a model are coupled, and so can only be removed together.

The graph is followed through the operations that are known to treat each channel on its own. Channels that
reach any other operation stay, with the reason, so an unknown operation never costs a wrong number.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.nn.utils import parametrize, prune

from ...surgery.kinds import classify, form_of
from ...surgery.tree import obstacles
from .tracing import NORMS, Example, traced

OUTPUT = "they are the model's output"

# By the names of modules, functions and methods, in lower case and without underscores.
_ELEMENTWISE = {
    *("relu", "relu6", "leakyrelu", "elu", "selu", "celu", "gelu", "silu", "mish", "softplus", "softsign"),
    *("tanh", "sigmoid", "hardtanh", "hardswish", "hardsigmoid", "clamp", "abs", "neg", "square"),
}
_UNCHANGED = {"identity", "contiguous", "clone", "detach", "dropout", "dropout1d", "dropout2d", "dropout3d"}
_POOLS = {f"{a}{b}pool{n}d": n for a in ("", "adaptive") for b in ("max", "avg") for n in (1, 2)}
_ARITHMETIC = {
    prefix + name: function
    for name, function in {"add": torch.add, "sub": torch.sub, "mul": torch.mul}.items()
    for prefix in ("", "i")
} | {"div": torch.div, "truediv": torch.div, "radd": torch.add, "rmul": torch.mul}
_METADATA = {"shape", "len", "size", "dim", "ndim", "dtype", "device", "requiresgrad", "iscuda", "newempty"}


@dataclass(eq=False)
class Group:
    """The output channels of `layers`, which a residual sum joins if they are several."""

    width: int
    layers: list[str]
    obstacle: str | None = None  # why they must all stay


Layout = tuple[Group, ...]  # along one axis; several after a concatenation


@dataclass
class Channels:
    """Modules go by name. `rows` are along the first axis of their tensors, `columns` a weight's second.

    `rows` also has the modules that pass each channel on: batch norms, PReLU and depthwise convolutions.
    `constants` has, for each channel that a layer reads, its value in evaluation, or NaN if that varies.
    """

    groups: list[Group] = field(default_factory=list)
    rows: dict[str, Layout] = field(default_factory=dict)
    columns: dict[str, Layout] = field(default_factory=dict)
    constants: dict[str, Tensor] = field(default_factory=dict)

    @property
    def removable(self) -> list[Group]:
        return [group for group in self.groups if group.obstacle is None]

    def readers(self, group: Group) -> list[str]:
        return [name for name, layout in self.columns.items() if group in layout]


def find_channels(model: nn.Module, example: Example | None = None) -> Channels:
    """The groups come in the order in which the model first computes them."""
    walk = _Walk(model)
    with torch.no_grad():
        for graph in traced(model, example):
            for node in graph.nodes:
                walk.visit(node)
    return walk.result()


def part_of(values: Tensor, layout: Layout, group: Group) -> Tensor:
    """`(times that the layout has the group, width)`, from one value for each channel of the layout."""
    parts = values.split([each.width for each in layout])
    return torch.stack([part for part, each in zip(parts, layout, strict=True) if each is group])


@dataclass(frozen=True)
class _Flow:
    """The channels of one tensor. `spatial` axes follow theirs, or are `flattened` into it."""

    layout: Layout
    constants: Tensor
    spatial: int
    rank: int | None
    flattened: bool = False

    def has_axis(self, dim: Any) -> bool:
        return dim == -1 - self.spatial or (self.rank is not None and dim == self.rank - 1 - self.spatial)


class _Walk:
    def __init__(self, model: nn.Module) -> None:
        self.model, self.found = model, Channels()
        self.flows: dict[fx.Node, _Flow] = {}
        self.merged: dict[Group, Group] = {}
        self.stuck = obstacles(model)

    def visit(self, node: fx.Node) -> None:
        module = self.model.get_submodule(str(node.target)) if node.op == "call_module" else None
        name = _name_of(node, module)
        plain = name.lower().replace("_", "")
        if node.op == "get_attr":
            if any(_name_of(user, None).replace("_", "") not in _METADATA for user in node.users):
                holder = self.model.get_submodule(str(node.target).rpartition(".")[0])
                self.stuck.setdefault(holder, "its tensors are used outside it")
            return
        if module is None and plain in _METADATA:
            return
        first = self._flow(node.args[0]) if node.args else None
        if module is not None and (module.state_dict() or isinstance(module, NORMS)):
            flow = self._through_layer(node, module, first)
        elif module is not None and not type(module).__module__.startswith("torch.nn."):
            flow = None
        elif plain in _ARITHMETIC:
            flow = self._combined(node, _ARITHMETIC[plain])
        elif plain in ("cat", "concat", "concatenate"):
            flow = self._concatenated(node)
        else:
            flow = first and _passed_on(node, module, plain, first)
        if flow is None:
            for each in filter(None, map(self._flow, node.all_input_nodes)):
                self._keep(each.layout, OUTPUT if node.op == "output" else f"they pass through {name}")
            return
        self.flows[node] = flow
        in_place = name.endswith("_") and not name.endswith("__")
        if first and (in_place or getattr(module, "inplace", False) or node.kwargs.get("inplace")):
            self.flows[node.all_input_nodes[0]] = flow

    def result(self) -> Channels:
        found = self.found
        for table in found.rows, found.columns:
            for name, layout in table.items():
                table[name] = tuple(map(self._root, layout))
                if reason := self.stuck.get(self.model.get_submodule(name)):
                    self._keep(layout, f"{name} cannot change: {reason}")
        found.columns = {name: layout for name, layout in found.columns.items() if layout}
        found.rows = {name: layout for name, layout in found.rows.items() if layout}
        found.groups = [group for group in found.groups if group not in self.merged]
        return found

    def _flow(self, argument: Any) -> _Flow | None:
        return self.flows.get(argument) if isinstance(argument, fx.Node) else None

    def _root(self, group: Group) -> Group:
        while group in self.merged:
            group = self.merged[group]
        return group

    def _keep(self, layout: Layout, reason: str) -> None:
        for group in map(self._root, layout):
            group.obstacle = group.obstacle or reason

    def _join(self, first: Layout, second: Layout) -> bool:
        if [each.width for each in first] != [each.width for each in second]:
            return False
        for pair in zip(first, second, strict=True):
            older, newer = sorted(map(self._root, pair), key=self.found.groups.index)
            if older is not newer:
                self.merged[newer] = older
                older.layers += newer.layers
                older.obstacle = older.obstacle or newer.obstacle
        return True

    def _bind(self, table: dict[str, Layout], name: str, layout: Layout) -> None:
        """A module that is called again couples the channels of its calls."""
        if not self._join(earlier := table.setdefault(name, layout), layout):
            self._keep(earlier + layout, f"{name} is also called on other channels")

    def _through_layer(self, node: fx.Node, module: Any, x: _Flow | None) -> _Flow | None:
        name, kind = str(node.target), _kind_of(module)
        if kind is None:
            self.stuck |= dict.fromkeys(module.modules(), "it is inside a module that is called whole")
            return None
        x, spatial = x if len(node.all_input_nodes) == 1 else None, len(getattr(module, "kernel_size", ()))
        if kind == "channelwise":
            flow = x if x and _fits(module, x) else None
            self._bind(self.found.rows, name, flow.layout if flow else ())
            return flow and replace(flow, constants=_constants_after(module, flow.constants))
        rank = spatial + 2 if spatial else x.rank if x else None
        rank = len(node.meta["shape"]) if "shape" in node.meta else rank
        if x is None or x.spatial != spatial or module.weight.shape[1] % len(x.constants):
            for each in filter(None, map(self._flow, node.all_input_nodes)):
                self._keep(each.layout, f"{name} reads them along another axis")
            self._bind(self.found.columns, name, ())
        else:
            self._bind(self.found.columns, name, x.layout)
            earlier = self.found.constants.setdefault(name, x.constants)
            if earlier.shape == x.constants.shape:
                self.found.constants[name] = earlier.where(earlier == x.constants, math.nan)
        if name not in self.found.rows:
            self.found.groups.append(group := Group(len(module.weight), [name]))
            self.found.rows[name] = (group,)
        bias = module.weight.new_zeros(len(module.weight)) if module.bias is None else module.bias
        constants = bias.masked_fill(module.weight.flatten(1).any(1), math.nan)
        return _Flow(self.found.rows[name], constants, spatial, rank)

    def _combined(self, node: fx.Node, function: Any) -> _Flow | None:
        flows = [self._flow(each) for each in node.args]
        widest = max(filter(None, flows), key=lambda each: len(each.constants), default=None)
        if widest is None or len(flows) != 2 or node.kwargs:
            return None
        if len(node.meta.get("shape", ())) > (widest.rank or 0):
            return None
        operands = []
        for argument, flow in zip(node.args, flows, strict=True):
            if isinstance(argument, int | float):
                operands.append(widest.constants.new_tensor(argument))
            elif flow is widest or (
                flow and _are_alike(flow, widest) and self._join(flow.layout, widest.layout)
            ):
                operands.append(flow.constants)
            elif _is_same_for_all_channels(argument, flow, widest):
                self._keep(flow.layout if flow else (), "they are broadcast")
                operands.append(widest.constants.new_tensor(math.nan))
            else:
                return None
        constants = function(*operands)
        if function is torch.mul:
            constants = constants.masked_fill((operands[0] == 0) | (operands[1] == 0), 0)
        return replace(widest, constants=constants)

    def _concatenated(self, node: fx.Node) -> _Flow | None:
        tensors = _argument(node, 0, "tensors")
        flows: list[Any] = [self._flow(each) for each in tensors] if isinstance(tensors, Sequence) else [None]
        if not all(flow and _are_alike(flow, flows[0]) for flow in flows):
            return None
        if not flows[0].has_axis(_argument(node, 1, "dim")):
            return None
        layout = tuple(group for flow in flows for group in flow.layout)
        return replace(flows[0], layout=layout, constants=torch.cat([flow.constants for flow in flows]))


def _name_of(node: fx.Node, module: nn.Module | None) -> str:
    if module is not None:
        return type(module).__name__
    if node.op in ("call_function", "call_method"):
        return str(node.args[1] if node.target is getattr else getattr(node.target, "__name__", node.target))
    return node.op


def _argument(node: fx.Node, place: int, name: str, default: Any = None) -> Any:
    return node.args[place] if place < len(node.args) else node.kwargs.get(name, default)


def _kind_of(module: Any) -> str | None:
    """Of a module with state: a "layer" makes new channels, and a "channelwise" one passes each on."""
    if prune.is_pruned(module) or parametrize.is_parametrized(module):
        return None
    if any(nn.parameter.is_lazy(each) for each in module.state_dict(keep_vars=True).values()):
        return None
    if isinstance(module, NORMS):
        return "channelwise" if type(module).forward is nn.BatchNorm2d.forward else None
    if type(module) is nn.PReLU:
        return "channelwise" if module.num_parameters > 1 else None
    if not (
        (found := classify(module)) and form_of(module) == "dense" and isinstance(module, found[0].dense)
    ):
        return None
    if getattr(module, "groups", 1) == 1:
        return "layer"
    return "channelwise" if module.groups == module.in_channels == module.out_channels else None


def _fits(module: Any, x: _Flow) -> bool:
    """Whether a channelwise module's channels are these."""
    width = module.num_features if isinstance(module, NORMS) else len(module.weight)
    if hasattr(module, "kernel_size"):
        return width == len(x.constants) and x.spatial == len(module.kernel_size)
    return width == len(x.constants) and (x.rank is None or x.has_axis(1))


def _constants_after(module: Any, constants: Tensor) -> Tensor:
    if isinstance(module, nn.PReLU):
        return module.forward(constants[None])[0]
    bias = torch.zeros_like(constants) if module.bias is None else module.bias
    if not isinstance(module, NORMS):
        return bias.masked_fill((constants != 0) & module.weight.flatten(1).any(1), math.nan)
    normalised = torch.full_like(constants, math.nan)
    if module.running_mean is not None and module.running_var is not None:
        normalised = (constants - module.running_mean) * (module.running_var + module.eps).rsqrt()
    return (
        normalised
        if module.weight is None
        else bias.where(module.weight == 0, normalised * module.weight + bias)
    )


def _are_alike(first: _Flow, second: _Flow) -> bool:
    return first.spatial == second.spatial and not (first.flattened or second.flattened)


def _is_same_for_all_channels(argument: Any, flow: _Flow | None, widest: _Flow) -> bool:
    if flow is not None and _are_alike(flow, widest):
        return len(flow.constants) == 1
    shape = argument.meta.get("shape") if isinstance(argument, fx.Node) else None
    return shape is not None and (len(shape) <= widest.spatial or shape[-1 - widest.spatial] == 1)


def _passed_on(node: fx.Node, module: Any, name: str, x: _Flow) -> _Flow | None:
    """Through an operation on one tensor, which has no state."""

    def setting(place: int, key: str, default: Any = None) -> Any:
        return _argument(node, place, key, default) if module is None else getattr(module, key, default)

    if name in _UNCHANGED:
        return x
    if name in _ELEMENTWISE and len(node.all_input_nodes) == 1:
        values = x.constants.clone()
        if node.op == "call_method":
            return replace(x, constants=getattr(values, str(node.target))(*node.args[1:], **node.kwargs))
        function: Any = node.target if module is None else module.forward
        return replace(x, constants=function(values, *node.args[1:], **node.kwargs))
    if name in _POOLS and x.spatial == _POOLS[name] and not setting(7, "return_indices"):
        uneven = name.startswith("avg") and (setting(3, "padding") or setting(6, "divisor_override"))
        return replace(x, constants=x.constants.masked_fill(x.constants != 0, math.nan)) if uneven else x
    if name in ("upsample", "interpolate") and x.spatial:
        return x
    if x.rank != x.spatial + 2:
        return None
    if name in ("mean", "amax"):
        dims = setting(1, "dim")
        dims = dims if isinstance(dims, Sequence) else [dims]
        if not (dims and all(isinstance(each, int) and each % x.rank > 1 for each in dims)):
            return None
        return (
            x if setting(2, "keepdim") else replace(x, spatial=x.spatial - len(dims), rank=x.rank - len(dims))
        )
    if name == "flatten":
        flattens = setting(1, "start_dim") == 1 and setting(2, "end_dim", -1) in (-1, x.rank - 1)
    else:
        flattens = name in ("view", "reshape") and _keeps_only_the_batch(node)
    if not flattens:
        return None
    is_one_pixel = node.meta.get("shape", ())[1:] == x.constants.shape
    return replace(x, spatial=0, rank=2, flattened=(x.flattened or x.spatial > 0) and not is_one_pixel)


def _keeps_only_the_batch(node: fx.Node) -> bool:
    """As `x.view(len(x), -1)` does. A width that is written out would not follow the layers."""
    source, *sizes = node.args
    sizes = list(sizes[0]) if len(sizes) == 1 and isinstance(sizes[0], Sequence) else sizes
    if len(sizes) != 2 or sizes[1] != -1 or not isinstance(source, fx.Node):
        return False
    if "shape" in node.meta:
        return node.meta["shape"][0] == source.meta["shape"][0]
    size = sizes[0]
    return isinstance(size, fx.Node) and _name_of(size, None) in ("size", "getitem") and size.args[1:] == (0,)
