"""Attention, fused experts and one-dimensional convolutions after `sparsify_`, in inference."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ...baselines.models import to_onednn_
from ...compress import sparsify_
from ...surgery.splitting import splitting
from ..case import Case, Race

_DENSITY = 0.1


def _race(dense: nn.Module, inputs: tuple[Tensor, ...], rows: int = 0) -> Race:
    """With `rows`, the dense weights also run as linear layers that oneDNN has packed for so many."""
    for weight in dense.eval().parameters():
        if weight.dim() > 1:
            weight.detach().normal_(std=weight.shape[-1] ** -0.5).mul_(torch.rand_like(weight) < _DENSITY)
    models = {"dense": dense}
    if rows > 1 and inputs[0].is_cpu and torch.backends.mkldnn.is_available():
        with splitting(packed := copy.deepcopy(dense)):
            models["oneDNN"] = to_onednn_(packed, rows)
        for layer in packed.modules():
            if isinstance(layer, nn.TransformerEncoderLayer):
                layer.activation_relu_or_gelu = 0  # or its fused path would look for plain weights

    def run(model: nn.Module) -> Callable[[], Tensor]:
        return torch.inference_mode()(lambda: model(*inputs))

    baselines = {name: run(model) for name, model in models.items()}
    return Race(run(sparsify_(copy.deepcopy(dense))), baselines)


def _encoder(batch: int, tokens: int, device: torch.device) -> Race:
    layer = nn.TransformerEncoderLayer(768, 12, 3072, batch_first=True, device=device)
    encoder = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
    return _race(encoder, (torch.randn(batch, tokens, 768, device=device),), batch * tokens)


def _decoder(batch: int, tokens: int, device: torch.device) -> Race:
    layer = nn.TransformerDecoderLayer(512, 8, 2048, batch_first=True, device=device)
    inputs = tuple(torch.randn(2, batch, tokens, 512, device=device))
    return _race(nn.TransformerDecoder(layer, 2), inputs, batch * tokens)


def _convolution(
    inputs: int, outputs: int, stride: int, shape: tuple[int, int], device: torch.device
) -> Race:
    model = nn.Sequential(nn.Conv1d(inputs, outputs, 3, stride, 1, device=device))
    return _race(model, (torch.randn(shape[0], inputs, shape[1], device=device),))


def _experts(tokens: int, device: torch.device) -> Race:
    """One layer's experts, on the implementation that transformers chooses by default."""
    import transformers

    sizes = {"hidden_size": 768, "intermediate_size": 1024, "num_local_experts": 8, "num_experts_per_tok": 2}
    rest: dict[str, Any] = {"num_hidden_layers": 1, "num_attention_heads": 8, "vocab_size": 8}
    model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model("mixtral", **sizes, **rest))
    shares, chosen = torch.rand(tokens, 8, device=device).topk(2)
    inputs = torch.randn(tokens, 768, device=device), chosen, shares
    return _race(model.layers[0].mlp.experts.to(device), inputs, tokens // 4)


_case = partial(Case, "modules", quick=False)

CASES = [
    _case("TransformerEncoder, 2 layers of 768, 8x128 tokens", partial(_encoder, 8, 128)),
    _case("TransformerEncoder, 2 layers of 768, 1x16 tokens", partial(_encoder, 1, 16)),
    _case("TransformerDecoder, 2 layers of 512, 8x64 tokens", partial(_decoder, 8, 64)),
    _case("Conv1d 512->512, kernel 3, stride 2, 1x3000", partial(_convolution, 512, 512, 2, (1, 3000))),
    _case("Conv1d 256->256, kernel 3, 32x200", partial(_convolution, 256, 256, 1, (32, 200))),
    _case("Conv1d 128->128, kernel 3, 1x20000", partial(_convolution, 128, 128, 1, (1, 20000))),
    *(_case(f"8 experts 768->1024->768, 2 a token, batch {n}", partial(_experts, n)) for n in (1, 32, 1024)),
]
