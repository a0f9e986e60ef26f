"""Lets `from_pretrained` load a folder with swapped layers. It is imported when transformers' quantisers are.

transformers loads everything else. Each swapped layer stays dense meanwhile, and takes only the placeholder
`weight` of its state dict, which shows the device that it belongs on. It is swapped and filled afterwards.
"""

import re
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor, nn
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from ..surgery.descriptions import FORMAT_VERSION, Description, fitted
from ..surgery.kinds import form_of
from ..surgery.layers import quantized, weight_shape
from ..surgery.pretrained import METHOD
from ..surgery.splitting import splitting
from ..surgery.swap import replace
from ..surgery.tree import named_layers


@register_quantization_config(METHOD)
class SparseclConfig(QuantizationConfigMixin):
    """The `quantization_config` of config.json."""

    def __init__(
        self, format_version: int, layers: dict[str, Description], quant_method: str = METHOD
    ) -> None:
        if format_version > FORMAT_VERSION:
            raise ValueError(
                f"the folder has format version {format_version}, and this release reads up to "
                f"{FORMAT_VERSION}; it needs a newer sparsecl_kernels"
            )
        self.format_version, self.layers, self.quant_method = format_version, layers, quant_method


@register_quantizer(METHOD)
class SparseclLoader(HfQuantizer):
    requires_calibration = True  # so that it refuses a dense checkpoint
    is_trainable = True

    def is_serializable(self, *args: Any, **kwargs: Any) -> bool:
        return True

    def update_weight_conversions(self, *args: Any, **kwargs: Any) -> list[Any]:
        """The folder was saved under the model's own names."""
        return []

    def _process_model_before_weight_loading(
        self, model: Any, checkpoint_files: Any = None, **kwargs: Any
    ) -> None:
        self.files = checkpoint_files
        self.swaps: dict[Any, tuple[str, nn.Module]] = {}
        with splitting(model, keeping=self.swaps):
            self._choose_swaps(model)

    def _choose_swaps(self, model: Any) -> None:
        layers: dict[str, Any] = {
            name: layer for layer, names in named_layers(model, None).items() for name in names
        }
        dense = _dense_layers(self.files)
        ignored = set(model._keys_to_ignore_on_load_unexpected or ())
        for saved_name, description in self.quantization_config.layers.items():
            name = _name_in(model, saved_name)
            if saved_name in dense:  # the config came from another folder
                continue
            ignored |= {rf"(^|\.){re.escape(each)}\." for each in (name or saved_name, saved_name)}
            if name is None:  # such as a head that this class lacks
                continue
            if name not in layers:
                raise ValueError(
                    f"{name!r} is {description['form']} in the folder, and no such layer in the model"
                )
            layer = layers[name]
            if list(weight_shape(layer)) != description["shape"]:  # a new head, which transformers reports
                continue
            self.swaps[layer] = saved_name, fitted(layer, name, description)
            layer.weight = nn.Parameter(layer.weight.new_empty(1))
            layer._is_hf_initialized = True  # some initialisers need a matrix
        model._keys_to_ignore_on_load_unexpected = ignored

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> Any:
        saved = self.quantization_config.layers
        ties = {name: saved[name].get("tied_to", name) for name, _ in self.swaps.values()}
        states = _read(self.files, [*ties, *ties.values()])
        for layer, (name, successor) in self.swaps.items():
            if layer.weight.is_meta:
                raise ValueError(f"{name!r} cannot be offloaded; give device_map a device for it")
            shared = {key: each for key, each in states[ties[name]].items() if key != "bias"}
            successor.load_state_dict(shared | states[name], assign=True)
            successor.to(layer.weight.device, layer.weight.dtype).eval()
            if ties[name] != name and successor.bias is not None:  # tying cut it to the placeholder's size
                layer.bias.data, successor.bias = successor.bias.data, layer.bias
        successors = {layer: successor for layer, (_, successor) in self.swaps.items()}
        replace(model, successors | _tied_heads(model, successors))
        # It is an ordinary model from here on, which may be cast, trained and swapped again.
        self.remove_quantization_config(model)
        for module in model.modules():
            vars(getattr(module, "config", self)).pop("_is_quantized", None)
        return model


def _tied_heads(model: nn.Module, successors: dict[Any, Any]) -> dict[nn.Module, nn.Module]:
    """For the layers that the folder lacks, and that transformers has tied to an int8 layer's placeholder."""
    sources = {id(layer.weight): each for layer, each in successors.items() if form_of(each) == "int8"}
    heads: dict[Any, Any] = {}
    for layer in named_layers(model, (None, "dense")).keys() - successors.keys():
        if (source := sources.get(id(layer.weight))) is not None:
            layer.weight = nn.Parameter(layer.weight.expand(source.weight_shape))  # type: ignore[operator]
            heads[layer] = quantized(layer, source.int8_weight)
    return heads


def _name_in(model: Any, saved: str) -> str | None:
    """A folder of a base model loads into a class with a head, and the other way round."""
    prefix = model.base_model_prefix + "."
    for name in saved, prefix + saved, saved.removeprefix(prefix):
        try:
            model.get_submodule(name)
        except AttributeError:
            continue
        return name
    return None


def _dense_layers(files: list[str]) -> set[str]:
    names = set()
    for path in files:
        with safe_open(path, "pt") as file:
            weights = [key for key in file.keys() if key.endswith(".weight")]  # noqa: SIM118
            names |= {
                key.removesuffix(".weight") for key in weights if len(file.get_slice(key).get_shape()) > 1
            }
    return names


def _read(files: list[str], layers: list[str]) -> dict[str, dict[str, Tensor]]:
    states: dict[str, dict[str, Tensor]] = {name: {} for name in layers}
    for path in files:
        with safe_open(path, "pt") as file, torch.device("cpu"):
            for key in file.keys():  # noqa: SIM118
                layer, _, name = key.rpartition(".")
                if layer in states:
                    states[layer][name] = file.get_tensor(key).clone()  # the file may be saved over
    return states
