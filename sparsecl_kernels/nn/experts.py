"""The fused experts of transformers' mixtures of experts, with a linear layer for each expert's matrix."""

from typing import Any

import torch
from torch import Tensor, nn

from .split import Heirs, Split, are_plain, linear_over


class SplitExperts(Split):
    """Each weight `(experts, out, in)` becomes a list of layers under the same name, with their biases.

    It takes the modules that transformers has marked with `use_experts_implementation`. Those describe their
    layout in attributes, so that any implementation can serve them, and this is one more.
    """

    has_bias: bool
    is_transposed: bool

    @staticmethod
    def suits(module: Any) -> bool:
        marked = hasattr(module, "_apply_gate") and hasattr(type(module).forward, "__wrapped__")
        if not marked or getattr(module, "_is_expert_parallel", False):
            return False
        names = _projections(module)
        biases = [f"{name}_bias" for name in names if module.has_bias]
        return are_plain(module, [*names, *biases]) and all(
            getattr(module, name).dim() == 3 for name in names
        )

    def _layer_names(self) -> tuple[str, ...]:
        return _projections(self)

    def _make_layers(self) -> Heirs:
        heirs: Heirs = {}
        for name in _projections(self):
            weights = _cut(heirs, self._parameters.pop(name), self.is_transposed)
            biases: list[Any] = [None] * len(weights)
            if self.has_bias:
                biases = _cut(heirs, self._parameters.pop(f"{name}_bias"), False)
            layers = (linear_over(*each, self.training) for each in zip(weights, biases, strict=True))
            self._modules[name] = nn.ModuleList(layers).train(self.training)
        self._is_hf_initialized = True  # transformers' initialisers expect the fused weights
        return heirs

    def _fuse_layers(self) -> Heirs:
        heirs: Heirs = {}
        for name in _projections(self):
            layers: Any = self._modules.pop(name)
            self._parameters[name] = _stacked(heirs, [each.weight for each in layers], self.is_transposed)
            if self.has_bias:
                self._parameters[f"{name}_bias"] = _stacked(heirs, [each.bias for each in layers], False)
        return heirs

    def forward(self: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        up, down = (self._modules[name] for name in _projections(self))
        experts, order = top_k_index.flatten().sort(stable=True)
        # An index past the last expert marks a token that none takes.
        ends = torch.searchsorted(experts, torch.arange(len(up) + 1, device=experts.device))
        counts = ends.diff().tolist()
        experts, order = experts[: sum(counts)], order[: sum(counts)]
        tokens = order // top_k_index.shape[-1]

        hidden = _each_on_its_rows(up, hidden_states.index_select(0, tokens), counts)
        hidden = self._apply_gate(hidden) if getattr(self, "has_gate", True) else self.act_fn(hidden)
        out = _each_on_its_rows(down, hidden, counts)
        if getattr(self, "has_post_expert_norm", False):
            out = self._apply_post_expert_norm(out, experts)
        out = out * top_k_weights.flatten().index_select(0, order)[:, None]
        return (
            out.new_zeros(len(hidden_states), out.shape[1]).index_add_(0, tokens, out).to(hidden_states.dtype)
        )


def _projections(module: nn.Module) -> tuple[str, str]:
    return "gate_up_proj" if getattr(module, "has_gate", True) else "up_proj", "down_proj"


def _each_on_its_rows(layers: nn.ModuleList, x: Tensor, counts: list[int]) -> Tensor:
    """In training an idle expert is called too, for the zero gradient that DDP and optimisers expect."""
    all_run = torch.is_grad_enabled() or torch.compiler.is_compiling() or not any(counts)
    parts = zip(layers, x.split(counts), counts, strict=True)
    return torch.cat([layer(rows) for layer, rows, count in parts if all_run or count])


def _cut(heirs: Heirs, whole: Any, transposed: bool) -> list[nn.Parameter]:
    parts = whole.detach().mT if transposed else whole.detach()
    heirs[whole] = [nn.Parameter(part, whole.requires_grad) for part in parts]
    return heirs[whole]


def _stacked(heirs: Heirs, parts: list[nn.Parameter], transposed: bool) -> nn.Parameter:
    stack = torch.stack([part.detach().T if transposed else part.detach() for part in parts])
    whole = nn.Parameter(stack, any(part.requires_grad for part in parts))
    heirs.update({part: [whole] for part in parts})
    return whole
