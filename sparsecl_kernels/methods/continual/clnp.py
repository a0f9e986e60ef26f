"""Continual Learning via Neural Pruning (Golkar, Kagan and Cho, 2019): each task takes a few idle units."""

import math
from bisect import bisect_left
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.optim import Optimizer

from ...formats.bit_mask import BitMask
from ...runtime.bits import pack_bits, unpack_bits
from ...runtime.checks import check_fraction, check_integer, checked_positive
from ...surgery.calling import copied
from ...surgery.kinds import is_dense
from ..batches import Batches, accuracy, as_inputs
from ..pruning.channels import part_of
from ..pruning.narrowing import by_source
from .base import Continual, Criterion
from .penalties import Penalty, penalised_step
from .subnetworks import Draft, Units, Wiring, call_quickly, in_sequence


class CapacityError(ValueError):
    """A layer has no free unit left for a new task."""


class WeightClasses(NamedTuple):
    """Of one layer: frozen between active units, trainable into free ones, and zero from free to active."""

    active: BitMask
    free: BitMask
    interference: BitMask


class CLNP(Continual):
    """Confines each task to units that earlier ones left free, so that their outputs never change.

    `model` is made of linear or convolutional layers and batch norms, and may have residual sums and
    concatenations. Layers whose outputs are summed count as one hidden layer. A model that `torch.fx` cannot
    trace needs an `example`, one batch of inputs. Without a `head`, the last layer is shared, and each task
    reads it through its own units of the last hidden layer. The task must be given.

    A task trains free units, at most `recruits` a layer, under an `l1` penalty on their weights. Both are
    one number, or one for each layer. As it ends, it gives up as many units as it can for `margin` of
    its validation accuracy, which is graceful forgetting, and trains the rest for `retraining` more epochs.
    """

    draft: Any  # the open task's network
    statistics_by_task = False  # a task's units have their own

    def __init__(
        self,
        model: nn.Module,
        head: nn.Module | None = None,
        *,
        l1: float | Sequence[float] = 1e-4,
        margin: float = 0.003,
        recruits: int | Sequence[int] | None = None,
        retraining: float = 1.0,
        retraining_lr: float = 1e-3,
        criterion: Criterion = cross_entropy,
        example: Any = None,
    ) -> None:
        super().__init__(model, head, criterion=criterion)
        if head is not None and not (isinstance(head, nn.Linear) and is_dense(head)):
            raise TypeError(f"head must be a torch.nn.Linear; got {type(head).__name__}")
        check_fraction("margin", margin)
        self._wiring = wiring = Wiring(
            self._network(0), None if example is None else (as_inputs(example, model),)
        )
        self.widths, self.margin = [group.width for group in wiring.groups], margin
        self.l1 = [checked_positive("l1", each, or_zero=True) for each in _each("l1", l1, len(wiring.layers))]
        wanted = _each("recruits", self.widths if recruits is None else recruits, len(self.widths))
        self.recruits = [check_integer("recruits", each, 1) for each in wanted]
        self.retraining = checked_positive("retraining", retraining, or_zero=True)
        self.retraining_lr = checked_positive("retraining_lr", retraining_lr)
        self.register_module("draft", None)
        self._finished: dict[int, nn.Sequential] = {}

    @property
    def needs_task(self) -> bool:
        return True

    def units(self, task: int) -> list[Tensor]:
        """Bool `(units,)` a hidden layer: a finished task's own units, and the earlier ones that it reads."""
        return [each[check_integer("task", task, 0, self.num_tasks - 1)] for each in self._units_by_task()]

    def capacity_left(self) -> list[float]:
        """The share of each hidden layer's units that are free."""
        return [int((~each).sum()) / len(each) for each in self._active()]

    def weight_classes(self) -> list[WeightClasses]:
        """For each linear or convolutional layer but the last. Inputs count as active."""
        wiring, network, active, found = self._wiring, self._network(0), self._active(), []
        for name in wiring.hidden:
            weight = network.get_parameter(f"{name}.weight")
            units = active[wiring.places(wiring.channels.rows[name])[0]][:, None]
            sources = torch.cat([active[place] for place in wiring.read_by(name)] or [units.new_ones(1)])
            classes = units & sources, ~units, units & ~sources
            grid = len(units), len(sources), weight[0].numel() // len(sources)
            masks = (each[..., None].expand(grid).reshape(weight.shape) for each in classes)
            found.append(WeightClasses(*map(BitMask.from_bool, masks)))
        return found

    def subnetwork(self, task: int) -> nn.Sequential:
        """A frozen copy of all that a finished task needs, in plain narrow layers."""
        units = self.units(task)
        network = self._wiring.subnetwork(self._network(task), units)
        if "bias" in self.memory:
            network.get_parameter(f"{self._wiring.output}.bias").copy_(self.memory["bias"][task])
        return network

    def prepare(self, data: Batches | None) -> None:
        for depth, left in enumerate(self.capacity_left()):
            if not left:
                raise CapacityError(
                    f"hidden layer {depth + 1} has no free unit for task {self.num_tasks}: earlier tasks "
                    f"hold all {self.widths[depth]}. Use a wider model, or a larger l1 or margin"
                )
        self.draft = self._draft(self._candidates()).train(self.training)

    def task_parameters(self) -> list[nn.Parameter]:
        if self.draft is None:
            raise ValueError("no task is open; call begin_task before making the optimiser")
        return [each for each in self.draft.parameters() if each.requires_grad]

    def outputs(self, x: Tensor, task: int | None) -> Tensor:
        if task == self.num_tasks or task is None:
            if self.draft is None:
                raise ValueError("there is no task yet; call learn, or begin_task")
            return self.draft(x)
        if task not in self._finished:
            if sum(map(_size, self._finished.values())) > _size(self.model):
                self._finished.clear()
            with torch.inference_mode(False):
                self._finished[task] = self.subnetwork(task)
        for step in self._finished[task]:
            x = call_quickly(step, x)
        return x

    def update(self, optimizer: Optimizer) -> None:
        weights = self.draft.weights()
        if not any(
            each is weights[max(weights)] for group in optimizer.param_groups for each in group["params"]
        ):
            raise ValueError("the optimiser must be made from task_parameters(), after begin_task")
        penalised_step(optimizer, {weight: Penalty(l1=self.l1[depth]) for depth, weight in weights.items()})

    def consolidate(self, data: Batches | None, validation: Batches | None) -> None:
        if data is None:
            raise ValueError("CLNP measures its units' activity on data; pass the task's to end_task")
        if not all(each.isfinite().all() for each in self.task_parameters()):
            raise ValueError("the task's weights are not finite; lower the rate")
        # Chosen in a copy, so that the units that are given up go back to their first weights.
        network = copied(self._network(self.num_tasks))
        self.draft.paste_into(network, not self.heads)
        units = self._fewest_units(network, data, data if validation is None else validation)
        trained, l1 = self.draft, self.l1
        self.draft, self.l1 = self._draft(units, network), [0.0] * len(l1)
        try:
            with torch.enable_grad():
                self.fit(
                    data, self.optimizer(self.retraining_lr), math.ceil(self.retraining * len(data)), True
                )
            final = self.draft
        finally:
            self.draft, self.l1 = trained, l1
        final.paste_into(network := self._network(self.num_tasks), not self.heads)
        for depth, each in enumerate(units):
            self.memory.append(f"masks.{depth}", pack_bits(each).to(self.device))
        bias = network.get_submodule(self._wiring.output).bias
        if not self.heads and isinstance(bias, Tensor):
            self.memory.append("bias", bias.detach())
        self.draft = None

    @torch.no_grad()
    def _fewest_units(self, network: nn.Sequential, data: Batches, validation: Batches) -> list[Tensor]:
        """From the top, each layer keeps the fewest units that cost no more than its share of the margin."""
        activities: dict[str, Any] = {}
        for x, _ in data:
            for name, sums in self.draft.activity_sums(x).items():
                activities[name] = activities.get(name, 0) + sums
        units = self._candidates()
        best = accuracy(self._wiring.subnetwork(network, units), validation)
        for done, depth in enumerate(reversed(range(len(units))), 1):
            scores = self._scores(network, units, depth, activities)
            least = best - self.margin * done / len(units)
            units = self._thinned(network, units, depth, scores, validation, least)
        return units

    def _scores(self, network: nn.Module, units: Units, depth: int, activities: dict[str, Tensor]) -> Tensor:
        """Each unit's activity times the norm of its weights into the task's own units, over its readers."""
        channels, group, active = self._wiring.channels, self._wiring.groups[depth], self._active()
        scores = torch.zeros(group.width)
        for name in channels.readers(group):
            weights = by_source(network.get_submodule(name), channels.columns[name])
            if name != self._wiring.output:
                (above,) = self._wiring.places(channels.rows[name])
                weights = weights[units[above] & ~active[above]]
            sizes = activities[name] * torch.linalg.vector_norm(weights.float(), dim=(0, 2))
            scores += part_of(sizes, channels.columns[name], group).sum(0).cpu()
        return scores

    def _thinned(
        self,
        network: nn.Sequential,
        units: Units,
        depth: int,
        scores: Tensor,
        validation: Batches,
        least: float,
    ) -> list[Tensor]:
        """By bisection, with so few of one layer's best units that the accuracy is only just `least`."""
        ranked = scores.masked_fill(~units[depth], -1).argsort(descending=True, stable=True)

        def keeping(count: int) -> list[Tensor]:
            chosen = torch.zeros_like(units[depth]).index_fill_(0, ranked[:count], True)
            return self._with_sources([*units[:depth], chosen, *units[depth + 1 :]])

        def suffices(count: int) -> bool:
            return accuracy(self._wiring.subnetwork(network, keeping(count)), validation) >= least

        return keeping(1 + bisect_left(range(1, int(units[depth].sum())), True, key=suffices))

    def _with_sources(self, units: list[Tensor]) -> list[Tensor]:
        """An earlier task's unit needs all that its task ran in the layers that it reads, and so on."""
        by_task, waiting = self._units_by_task(), set(range(len(units)))
        while waiting:
            depth = waiting.pop()
            owned = by_task[depth] & (by_task[depth].cumsum(0) == 1)
            owners = (owned & units[depth]).any(1)
            for source in self._wiring.sources(depth):
                needed = units[source] | by_task[source][owners].any(0)
                if not needed.equal(units[source]):
                    units[source] = needed
                    waiting.add(source)
        return units

    def _candidates(self) -> list[Tensor]:
        """The units that a new task starts with."""
        active = self._active()
        units = [each | ((~each).cumsum(0) <= most) for each, most in zip(active, self.recruits, strict=True)]
        # A shared output layer's weights from old units are taken, so those and all that need them go.
        private = set() if self.heads else set(self._wiring.read_by(self._wiring.output))
        for _ in units:
            private |= {depth for depth in range(len(units)) if private & self._wiring.sources(depth)}
        return [each & ~active[depth] if depth in private else each for depth, each in enumerate(units)]

    def _units_by_task(self) -> list[Tensor]:
        """For each hidden layer, bool `(tasks, units)` on the CPU."""
        if not self.num_tasks:
            return [torch.zeros(0, width, dtype=torch.bool) for width in self.widths]
        return [
            unpack_bits(self.memory[f"masks.{depth}"].cpu(), width) for depth, width in enumerate(self.widths)
        ]

    def _active(self) -> list[Tensor]:
        return [each.any(0) for each in self._units_by_task()]

    def _network(self, task: int) -> nn.Sequential:
        return in_sequence(self.model, *self.heads[task : task + 1])

    def _draft(self, units: Units, network: nn.Sequential | None = None) -> Draft:
        pairs = list(zip(units, self._active(), strict=True))
        old, own = [each & active for each, active in pairs], [each & ~active for each, active in pairs]
        return Draft(network or self._network(self.num_tasks), self._wiring, old, own)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        self._finished = {}
        return super()._apply(fn, recurse)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        super()._load_from_state_dict(state, prefix, *rest)
        self._finished, self.draft = {}, None
        if self.task_is_open:  # its draft must have the right shapes before it is loaded
            self.memory._load_from_state_dict(state, prefix + "memory.", *rest)
            self.draft = self._draft(self._candidates()).train(self.training)
            inside = prefix + "draft."
            keys = [key.removeprefix(inside) for key in state if key.startswith(inside)]
            for old, new in self.draft.renamed(keys):
                state[inside + new] = state.pop(inside + old)


def _each(name: str, value: Any, count: int) -> list[Any]:
    values = list(value) if isinstance(value, Sequence) else [value]
    if len(values) not in (1, count):
        raise ValueError(f"{name} must be one number, or {count} for this model; got {len(values)}")
    return values * (count // len(values))


def _size(module: nn.Module) -> int:
    return sum(each.numel() for each in module.parameters())
