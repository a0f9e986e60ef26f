"""The engines in the race: how each stores a model, and the settings under which it can run one."""

import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ...baselines import engines
from ...baselines.engines import Inputs, Runner
from ...compress import fuse, quantize_, sparsify_
from ...nn.quantized import QuantizedLayer
from .subjects import ByPosition, Subject

Runners = Iterator[tuple[str, Runner]]


@dataclass(frozen=True)
class Engine:
    """`store` writes a model to a folder. `open` reads it, and gives the runners for inputs of one shape.

    The last of those runners serves any shape.
    """

    name: str
    store: Callable[[Subject, list[Inputs], Path], None]
    open: Callable[[Subject, Path], Callable[[Inputs], Runners]]
    packages: tuple[str, ...] = ()
    is_pruned: bool = False

    def is_installed(self) -> bool:
        return all(map(find_spec, self.packages))

    def versions(self) -> dict[str, str]:
        return {name: metadata.version(name) for name in self.packages}


def _in_torch(model: nn.Module, setting: str) -> Callable[[Inputs], Runners]:
    call = torch.inference_mode()(ByPosition(model).forward)
    return lambda example: iter([(setting, lambda inputs: call(*inputs))])


def _store_dense(subject: Subject, calibration: list[Inputs], folder: Path) -> None:
    subject.load(subject.dense).save_pretrained(folder)


def _store_for_openvino(subject: Subject, calibration: list[Inputs], folder: Path) -> None:
    engines.convert_to_openvino(ByPosition(subject.load(subject.dense)), calibration, folder)


def _store_for_onnx_runtime(subject: Subject, calibration: list[Inputs], folder: Path) -> None:
    model = subject.load(subject.dense, attn_implementation="eager")  # the form that its optimiser knows
    engines.convert_to_onnx_runtime(ByPosition(model), calibration, folder)


def _pruned(subject: Subject) -> Any:
    if subject.compressed is not None:
        return subject.load(subject.compressed)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return sparsify_(subject.load(subject.dense), subject.density)


def _store_pruned(subject: Subject, calibration: list[Inputs], folder: Path) -> None:
    """Stores nothing if the subject's folder is already quantised."""
    model = _pruned(subject)
    if not any(isinstance(module, QuantizedLayer) for module in model.modules()):
        model.save_pretrained(folder)


def _store_quantized(subject: Subject, calibration: list[Inputs], folder: Path) -> None:
    model = _pruned(subject)
    if subject.data is None:
        quantize_(model)
    else:
        quantize_(ByPosition(model), calibration)
    model.save_pretrained(folder)


def _open_unfused(subject: Subject, folder: Path) -> Callable[[Inputs], Runners]:
    return _in_torch(subject.load(folder), "eager")


def _open_fused(subject: Subject, folder: Path) -> Callable[[Inputs], Runners]:
    return _in_torch(fuse(subject.load(folder)), "fused")


def _open_openvino(subject: Subject, folder: Path) -> Callable[[Inputs], Runners]:
    return lambda example: engines.openvino_runners(folder, example)


def _open_onnx_runtime(subject: Subject, folder: Path) -> Callable[[Inputs], Runners]:
    runner = engines.onnx_runtime_runner(folder)
    return lambda example: iter([("all optimisations", runner)])


DENSE = Engine("PyTorch float32", _store_dense, _open_unfused)
PRUNED = Engine("pruned float32", _store_pruned, _open_unfused, is_pruned=True)
OURS = Engine("pruned int8, fused", _store_quantized, _open_fused, is_pruned=True)
RIVALS = (
    Engine("ONNX Runtime int8", _store_for_onnx_runtime, _open_onnx_runtime, ("onnxruntime", "onnx")),
    Engine("OpenVINO int8", _store_for_openvino, _open_openvino, ("openvino", "nncf")),
)
ENGINES = (DENSE, *RIVALS, PRUNED, OURS)
