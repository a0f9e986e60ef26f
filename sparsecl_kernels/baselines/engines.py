"""A dense model in int8 on OpenVINO and on ONNX Runtime, each quantised as its own guide advises.

`model` takes tensors by position and returns one. Both libraries are optional, and load on first use.
"""

import os
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

Inputs = tuple[Tensor, ...]
Runner = Callable[[Inputs], Any]

# The variables by which each library's telemetry is switched off. Set them before importing it.
WITHOUT_TELEMETRY = {"CI": "true", "NNCF_CI": "1", "ORT_DISABLE_TELEMETRY": "1"}


def _free_axes(tensor: Tensor) -> dict[int, str]:
    return {0: "batch"} if tensor.is_floating_point() else {0: "batch", 1: "tokens"}


def _is_transformer(model: nn.Module) -> bool:
    return any(isinstance(module, nn.LayerNorm) for module in model.modules())


def convert_to_openvino(model: nn.Module, calibration: Sequence[Inputs], folder: Path) -> None:
    import nncf
    import openvino

    example = calibration[0]
    shapes = [
        [-1 if at in _free_axes(each) else size for at, size in enumerate(each.shape)] for each in example
    ]
    converted = openvino.convert_model(model, example_input=example, input=shapes)
    data = nncf.Dataset(calibration, lambda inputs: [each.numpy() for each in inputs])
    kind = nncf.ModelType.TRANSFORMER if _is_transformer(model) else None
    quantized = nncf.quantize(converted, data, model_type=kind, subset_size=len(calibration))
    openvino.save_model(quantized, folder / "model.xml")


def openvino_runners(folder: Path, example: Inputs) -> Iterator[tuple[str, Runner]]:
    """For the shape of `example` or for any, with each precision that the steps between products can have."""
    import openvino

    core = openvino.Core()
    is_held_back = (
        "ONEDNN_MAX_CPU_ISA" in os.environ
    )  # it then still lists the CPU's bfloat16, and fails on it
    has_bfloat16 = not is_held_back and "BF16" in core.get_property("CPU", "OPTIMIZATION_CAPABILITIES")
    for precision, shapes in product(("bf16", "f32") if has_bfloat16 else ("f32",), ("static", "dynamic")):
        model = core.read_model(folder / "model.xml")
        if shapes == "static":
            model.reshape({at: list(each.shape) for at, each in enumerate(example)})
        settings = {
            "PERFORMANCE_HINT": "LATENCY",
            "INFERENCE_NUM_THREADS": torch.get_num_threads(),
            "INFERENCE_PRECISION_HINT": precision,
        }
        request = core.compile_model(model, "CPU", settings).create_infer_request()
        yield f"{shapes} shapes, {precision}", partial(_infer, request)


def _infer(request: Any, inputs: Inputs) -> Any:
    return request.infer([each.numpy() for each in inputs], share_inputs=True, share_outputs=True)[0]


def convert_to_onnx_runtime(model: nn.Module, calibration: Sequence[Inputs], folder: Path) -> None:
    """A transformer is fused and quantised dynamically, and a convolutional network statically."""
    from onnxruntime import quantization
    from onnxruntime.transformers.optimizer import optimize_model

    example, floats, target = calibration[0], folder / "float.onnx", folder / "model.onnx"
    names = [f"input{at}" for at in range(len(example))]
    axes = {name: _free_axes(each) for name, each in zip(names, example, strict=True)}
    torch.onnx.export(
        model, example, floats, input_names=names, dynamic_axes=axes, opset_version=17, dynamo=False
    )
    if _is_transformer(model):
        kind = "vit" if example[0].is_floating_point() else "bert"
        optimize_model(str(floats), kind, opt_level=0).save_model_to_file(str(floats))
        quantization.quantize_dynamic(
            floats, target, per_channel=True, extra_options={"DefaultTensorType": 1}
        )
    else:
        feeds = (
            {name: each.numpy() for name, each in zip(names, inputs, strict=True)} for inputs in calibration
        )
        reader = type("Reader", (), {"get_next": lambda self: next(feeds, None)})()
        unsigned = quantization.QuantType.QUInt8
        quantization.quantize_static(floats, target, reader, per_channel=True, activation_type=unsigned)
    floats.unlink()


def onnx_runtime_runner(folder: Path) -> Runner:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.add_session_config_entry("session.force_spinning_stop", "1")  # between calls, not within one
    session = onnxruntime.InferenceSession(folder / "model.onnx", options, ["CPUExecutionProvider"])
    names = [each.name for each in session.get_inputs()]
    return lambda inputs: session.run(
        None, {name: each.numpy() for name, each in zip(names, inputs, strict=True)}
    )[0]
