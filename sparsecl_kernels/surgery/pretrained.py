"""`save_pretrained` for a Hugging Face model with swapped layers. io/pretrained.py loads the folder."""

from functools import partial
from typing import Any

from torch import nn

from ..formats.packing import with_packed_patterns
from .descriptions import FORMAT_VERSION, describe_layers, tied_layers

METHOD = "sparsecl"  # the `quant_method` in config.json


def adapt_pretrained(model: nn.Module) -> None:
    """To be called whenever layers have been swapped, in either direction.

    transformers' own hook for saving discards a `state_dict` that the caller gives, so the method is wrapped.
    """
    for module in model.modules():
        if any(base.__name__ == "PreTrainedModel" for base in type(module).__mro__):
            if describe_layers(module):
                vars(module)["save_pretrained"] = partial(_save_pretrained, module)
            elif getattr(vars(module).get("save_pretrained"), "func", None) is _save_pretrained:
                del vars(module)["save_pretrained"]


def _save_pretrained(
    model: Any,
    save_directory: Any,
    is_main_process: bool = True,
    state_dict: Any = None,
    *args: Any,
    **options: Any,
) -> Any:
    save = partial(type(model).save_pretrained, model, save_directory, is_main_process)
    if getattr(model, "_hf_peft_config_loaded", False):  # only the adapter is saved
        return save(state_dict, *args, **options)
    state = with_packed_patterns(model.state_dict() if state_dict is None else state_dict)
    layers = describe_layers(model)
    for name, source in tied_layers(model).items():  # safetensors refuses shared memory
        layers[name]["tied_to"] = source
        for buffer, _ in model.get_submodule(name).named_buffers(name):
            state.pop(buffer, None)
        if (bias := f"{name}.bias") in state:  # a parent may hold it too, and would keep the only copy
            state[bias] = state[bias].clone()
    model.config.quantization_config = {
        "quant_method": METHOD,
        "format_version": FORMAT_VERSION,
        "layers": layers,
    }
    try:
        # Conversions to a model's original checkpoint format split and stack dense weights.
        return save(state, *args, **options | {"save_original_format": False})
    finally:
        del model.config.quantization_config
