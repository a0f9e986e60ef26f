"""What layers with a pattern share: integer tensors that no arithmetic can reach unnoticed."""

import ctypes
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.compiler import is_compiling

from ..interop.optimizers import watch_optimizers
from ..interop.wrappers import pool_fingerprints, watch_wrappers
from ..ops.fingerprint import CANARY, SIZE, fingerprint_of, is_only
from ..runtime.checks import check_floating
from ..runtime.op import is_transformed
from ..runtime.plans import forget_plans
from ..runtime.precision import sparing
from ..runtime.torch_compat import assert_on_device, version_of, without_dispatch_modes
from .parts import check_entries, mode_of

Structure = dict[str, Tensor]

_GPU_CALLS_A_CHECK = 32
_MIXED = (
    "holds numbers from a layer with another pattern, mask or seed. Copy a model with load_state_dict, "
    "average one whose pattern changes with torch.optim.swa_utils.AveragedModel, and make the same change "
    "of pattern on every rank"
)


class StructureTensor:
    """The attribute for one tensor of a structure. Its reader may write to it, so it is hashed anew."""

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, layer: Any, owner: type | None = None) -> Any:
        if layer is None:
            return self
        if not is_compiling():
            layer._distrust()
        return layer._structure.get(self.name)

    def __set__(self, layer: "PatternedLayer", tensor: Tensor) -> None:
        layer._structure = layer._structure | {self.name: tensor}
        layer._distrust()


class PatternedLayer(nn.Module):
    """A layer whose structure, the integer tensors named in `_STRUCTURE`, says which of its weights exist.

    They are no buffers, and a state dict gets copies, so no loop over a model's tensors can write to them.
    The float buffer `fingerprint` stands in for them. It goes wherever the weights go, and a call raises
    once it holds anything of another structure's. A subclass calls `_check` before it reads `_structure`.
    """

    _STRUCTURE: tuple[str, ...]
    bias: Any
    fingerprint: Tensor
    _own_buffer: Any
    canary: Tensor | None = None  # a key of the state dict, which `functional_call` wants to set
    _mesh: Any = None  # of the ranks that shard its parameters
    _awaits_agreement = False
    _matched: tuple[Any, Any] = None, None  # of an average: the model's structure, and its own copy of that

    def __init__(self, weight_shape: Sequence[int]) -> None:
        nn.Module.__init__(self)  # and not the dense base class, which would allocate a weight
        watch_optimizers()
        watch_wrappers()
        self.weight_shape = tuple(weight_shape)
        self.matrix_shape = self.weight_shape[0], math.prod(self.weight_shape[1:])
        self._structure: Structure = {}  # rebound and never changed, since replicas share it
        self._own_fingerprint = torch.empty(SIZE, device="meta")
        self._is_sealed = True  # whether `_own_fingerprint` is known to be the structure's
        self._checked: tuple[Any, Any] = None, None  # the buffer that last passed, and its bytes or version
        self._unchecked_calls = 0

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        watch_optimizers()
        watch_wrappers()

    def _add_bias(self, wanted: bool, like: Tensor) -> None:
        self.register_parameter(
            "bias", nn.Parameter(like.new_empty(self.weight_shape[0])) if wanted else None
        )

    def _parameter(self, name: str) -> Any:
        """Half a microsecond sooner than `Module.__getattr__`. A wrapper may have made it an attribute."""
        parameters = self._parameters
        return parameters[name] if name in parameters else getattr(self, name)

    def _draw_uniform(self, weights: Tensor, fan_in: float) -> None:
        """torch's default for linear and convolutional layers."""
        bound = 1 / math.sqrt(fan_in) if fan_in else 0
        for parameter in weights, self.bias:
            if parameter is not None:
                nn.init.uniform_(parameter, -bound, bound)

    # The structure.

    @property
    def _has_structure(self) -> bool:
        """False on the meta device, and after `to_empty` from there."""
        return bool(self._structure) and not next(iter(self._structure.values())).is_meta

    def _checked_structure(self, structure: Structure) -> Structure:
        """Copies of tensors from outside, in the layer's own dtypes. Raises unless they fit the layer."""
        raise NotImplementedError

    def _bind(self, structure: Structure) -> None:
        """Takes valid tensors as they are."""
        is_new = structure is not self._structure
        self._structure, self._is_sealed, self._checked = structure, True, (None, None)
        self._own_fingerprint = own = fingerprint_of(list(structure.values()))
        old = self._buffers.get("fingerprint")
        if (
            is_compiling()
            or old is None
            or old.device != own.device
            or old.is_inference()
            or own.is_inference()
        ):
            self._buffers["fingerprint"] = own.clone()
        elif is_new:
            old.data = own.clone()  # a list of buffers sees the change, and an earlier state dict does not
        else:
            old.copy_(own)
        self._own_buffer = self._buffers["fingerprint"]

    def _take_structure(self, structure: Structure) -> None:
        """Switches to a valid structure from a checkpoint or another rank."""
        self._bind(structure)

    def _is_own(self, structure: Structure) -> bool:
        own = self._structure
        return own.keys() == structure.keys() and all(
            not each.is_meta and each.device == own[name].device and each.equal(own[name])
            for name, each in structure.items()
        )

    def _adopt_structure(self, structure: Structure, device: torch.device) -> None:
        """An equal one leaves the layer's tensors in place, and with them its plans and any CUDA graph."""
        with mode_of(self):
            structure = {name: each.to(device) for name, each in structure.items()}
            self._take_structure(self._structure if self._is_own(structure) else structure)

    def _match_structure(self, other: "PatternedLayer") -> None:
        """Called on an average before each update. Comparing would synchronise, so it waits for a change."""
        if self._matched[0] is not other._structure or self._matched[1] is not self._structure:
            with mode_of(self):
                copies = {name: each.clone() for name, each in other._structure.items()}
            self._adopt_structure(copies, self._device)
            self._matched = other._structure, self._structure

    # The fingerprint.

    def _distrust(self) -> None:
        self._is_sealed, self._checked = False, (None, None)

    def _sealed_fingerprint(self) -> Tensor:
        """That of the structure as it is now. A write through its attribute counts as a change of pattern."""
        if not self._is_sealed:
            for each in self._structure.values():
                forget_plans(each)
            with mode_of(self):
                own, buffer = fingerprint_of(list(self._structure.values())), self.fingerprint
                if buffer is self._own_buffer:  # and not one that `functional_call` has put in its place
                    unmixed = is_only(buffer, self._own_fingerprint.to(buffer.device))
                    self._buffers["fingerprint"] = self._own_buffer = own.to(buffer).where(unmixed, buffer)
            self._own_fingerprint, self._is_sealed = own, True
        return self._own_fingerprint

    def _check(self) -> None:
        """Raises if the weights were mixed with another structure's. A third of a microsecond, as a rule."""
        buffer: Any = self._buffers["fingerprint"]
        if is_compiling():
            if self._is_sealed and not torch.compiler.is_exporting():
                assert_on_device(is_only(buffer, self._own_fingerprint), f"a layer {_MIXED}")
            return
        passed, mark = self._checked
        if buffer is passed:
            if buffer.is_cpu:  # its bytes, since torch does not count writes through `.data`
                if ctypes.string_at(buffer.data_ptr(), buffer.nbytes) == mark:
                    return
            elif version_of(buffer) == mark and self._unchecked_calls < _GPU_CALLS_A_CHECK:
                vars(self)["_unchecked_calls"] += 1
                return
        self._check_afresh(buffer)

    def _check_afresh(self, buffer: Tensor) -> None:
        if buffer.is_meta or type(buffer) is not Tensor:
            return
        if not self._has_structure:
            raise RuntimeError(f"this {type(self).__name__} is empty; load it, or call reset_parameters")
        if is_transformed():  # nothing that is made here may be kept
            if self._is_sealed:
                self._assert_unmixed(torch.func.debug_unwrap(buffer))
            return
        with without_dispatch_modes():
            if self._own_fingerprint.device != buffer.device:  # replicas and offloading move only buffers
                self._move_structure(buffer.device)
            self._sealed_fingerprint()
            self._assert_unmixed(buffer := self.fingerprint)
        mark = ctypes.string_at(buffer.data_ptr(), buffer.nbytes) if buffer.is_cpu else version_of(buffer)
        self._checked, self._unchecked_calls = (buffer, mark), 0

    def _assert_unmixed(self, buffer: Tensor) -> None:
        unmixed, message = is_only(buffer, self._own_fingerprint), f"this {type(self).__name__} {_MIXED}"
        if not buffer.is_cpu:
            assert_on_device(unmixed, message)
        elif not unmixed:
            raise RuntimeError(message)

    # Devices.

    def _move_structure(self, device: torch.device) -> None:
        if self._has_structure:
            self._structure = {name: each.to(device) for name, each in self._structure.items()}
            self._own_fingerprint, self._checked = self._own_fingerprint.to(device), (None, None)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        before = self.fingerprint
        super()._apply(sparing(fn, lambda each: each is before or not each.is_floating_point()), recurse)
        after = self._own_buffer = self.fingerprint
        if after is not before and not (before.is_meta or after.is_meta):
            after.copy_(before)  # `to_empty` leaves the structure as it is
        self._move_structure(after.device)
        return self

    # Ranks.

    def _share_state(self, group: Any) -> None:
        """Called when DDP wraps the layer. Gives every rank the structure of the first."""
        if self._has_structure:
            message, device = [{name: each.cpu() for name, each in self._structure.items()}], self._device
            dist.broadcast_object_list(message, dist.get_global_rank(group, 0), group, device)
            self._adopt_structure(self._checked_structure(message[0]), device)

    @property
    def _device(self) -> torch.device:
        return self.fingerprint.device

    def __setattr__(self, name: str, value: Any) -> None:
        """FSDP2 gives no other sign that it has sharded a parameter, or gathered it."""
        super().__setattr__(name, value)
        if not isinstance(value, nn.Parameter):
            return
        mesh = getattr(value, "device_mesh", None)
        if mesh is not None and self._mesh is None:
            self._mesh, self._awaits_agreement = mesh, value.is_meta
            self._agree_across_shards()
        elif mesh is None and self._mesh is not None and not value.is_meta:
            if self._awaits_agreement:  # it was sharded on the meta device, and is about to run
                self._awaits_agreement = False
                self._agree_across_shards()
            elif name != "bias" and not is_compiling():
                for group in self._mesh.get_all_groups():
                    pool_fingerprints([self], group)

    def _agree_across_shards(self) -> None:
        """Shards of a parameter mean something together only if every rank has the same structure."""
        for group in () if self._mesh is None else self._mesh.get_all_groups():
            PatternedLayer._share_state(self, group)

    # State dicts.

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        if self._has_structure and not is_compiling():
            self._sealed_fingerprint()
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for name, each in self._structure.items():
            empty = each.is_meta or self.fingerprint.is_meta
            destination[prefix + name] = (
                torch.zeros_like(each, device=self._device) if empty else each.clone()
            )
        destination[prefix + "canary"] = torch.full((), CANARY, device=self._device)
        self._unchecked_calls = _GPU_CALLS_A_CHECK  # a loop over a state dict is what writes to it

    def _load_from_state_dict(
        self, state: dict[str, Any], prefix: str, metadata: Any, strict: bool, missing: list[str], *rest: Any
    ) -> None:
        """Checks the saved structure, and takes it, before any weight is loaded."""
        check_entries(state, prefix, metadata, self.fingerprint)
        saved = {key.removeprefix(prefix): each for key, each in state.items() if key.startswith(prefix)}
        try:
            with mode_of(self):
                structure = self._saved_structure(saved)
                self._check_saved(saved, structure)
        except (TypeError, ValueError) as error:
            layer = f"{type(self).__name__} {prefix[:-1]!r}" if prefix else type(self).__name__
            raise ValueError(f"cannot load the {layer}: {error}") from error
        implied = structure is not None and structure is not self._structure
        if structure is not None:
            assigned = metadata.get("assign_to_params_buffers")
            self._adopt_structure(
                structure, next(iter(structure.values())).device if assigned else self._device
            )
        if saved.keys().isdisjoint(self._STRUCTURE) and not implied:
            missing += [prefix + name for name in self._structure]
        with mode_of(self):
            self._make_room(saved)
        for name in "canary", *self._STRUCTURE:
            state.pop(prefix + name, None)
        state[prefix + "fingerprint"] = self.fingerprint
        super()._load_from_state_dict(state, prefix, metadata, strict, missing, *rest)

    def _check_saved(self, saved: Mapping[str, Tensor], structure: Structure | None) -> None:
        """Raises if the other saved tensors do not go with `structure`."""

    def _make_room(self, saved: Mapping[str, Tensor]) -> None:
        """For a layer whose tensors depend on what was saved."""

    def _saved_structure(self, saved: Mapping[str, Tensor]) -> Structure | None:
        """The structure that the saved weights belong to, or None if the state does not say."""
        given = {name: saved[name] for name in self._STRUCTURE if name in saved}
        mixture, canary = saved.get("fingerprint"), saved.get("canary")
        if mixture is None or mixture.is_meta:
            return self._checked_structure(given) if given else None
        check_floating("fingerprint", mixture)
        if mixture.shape != (SIZE,):
            raise ValueError(f"fingerprint must have shape ({SIZE},); got {tuple(mixture.shape)}")

        if not given or (canary is not None and canary.tolist() != CANARY):
            # The integers were left out, or averaged. The fingerprint still says whose the weights are.
            if self._has_structure and is_only(mixture, self._sealed_fingerprint().to(mixture.device)):
                return self._structure
            if given.keys() != self._structure.keys():
                raise ValueError(f"it {_MIXED}")
            given = {
                name: each.double().round().to(self._structure[name].dtype) for name, each in given.items()
            }
        structure = self._checked_structure(given)
        if not is_only(mixture, fingerprint_of(list(structure.values())).to(mixture.device)):
            raise ValueError(f"it {_MIXED}. After editing indices or bits, delete the entry 'fingerprint'")
        return structure
