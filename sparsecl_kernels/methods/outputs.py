"""What a classifier returns, and the layer that gives it."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

# In Hugging Face's outputs: a classifier has the first, and a backbone one of the others.
_NAMES = "logits", "pooler_output", "last_hidden_state"


def tensor_of(output: Any) -> Any:
    """The logits or the features among a model's named outputs. Any other output is left as it is."""
    if isinstance(output, Tensor):
        return output
    found = (
        output.get(name) if isinstance(output, Mapping) else getattr(output, name, None) for name in _NAMES
    )
    return next((each for each in found if each is not None), output)


def output_layer(model: nn.Module) -> Any:
    """The last linear layer, of any kind."""
    layers = [each for each in model.modules() if hasattr(each, "out_features")]
    if not layers:
        raise ValueError(f"the {type(model).__name__} must end in a linear layer; it has none")
    return layers[-1]
