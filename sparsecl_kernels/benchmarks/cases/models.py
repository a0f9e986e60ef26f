"""Pretrained models, with every layer pruned by magnitude, against the dense model and `torch.sparse`.

They need `transformers`, and download the models once.
"""

import copy
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ...baselines.models import to_csr_, to_onednn_
from ...compress import sparsify_
from ...io import save
from ..case import Case, Race, assert_matches

DISTILBERT = "distilbert/distilbert-base-uncased"
RESNET = "microsoft/resnet-50"
DENSITY = 0.1


def _pretrained(name: str, device: torch.device) -> Any:
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return transformers.AutoModel.from_pretrained(name).to(device).eval()


def _pruned(name: str, device: torch.device) -> Any:
    """Pruned in plain PyTorch, so that the right answer owes nothing to our kernels."""
    model = _pretrained(name, device)
    for layer in model.modules():
        if isinstance(layer, nn.Linear | nn.Conv2d):
            magnitudes = layer.weight.detach().abs()
            threshold = magnitudes.flatten().kthvalue(round((1 - DENSITY) * magnitudes.numel())).values
            layer.weight.data = layer.weight.data.masked_fill(magnitudes <= threshold, 0)
    return model


def _inference(model: nn.Module, x: Tensor) -> Callable[[], Tensor]:
    return torch.inference_mode()(lambda: model(x).last_hidden_state)


def _tokens(model: Any, shape: tuple[int, int]) -> Tensor:
    return torch.randint(model.config.vocab_size, shape, device=model.device)


def _distilbert(shape: tuple[int, int], device: torch.device) -> Race:
    dense = _pruned(DISTILBERT, device)
    x = _tokens(dense, shape)
    baselines = {"dense": _inference(dense, x), "CSR": _inference(to_csr_(copy.deepcopy(dense)), x)}
    if torch.backends.mkldnn.is_available():
        baselines["oneDNN"] = _inference(to_onednn_(copy.deepcopy(dense), x.numel()), x)
    return Race(_inference(sparsify_(copy.deepcopy(dense)), x), baselines)


def _distilbert_training(shape: tuple[int, int], device: torch.device) -> Race:
    """With dropout and fused AdamW. The dense model is spared keeping its zeros."""
    dense = _pruned(DISTILBERT, device).train()
    ours = sparsify_(copy.deepcopy(dense))
    x, grad = _tokens(dense, shape), torch.randn(*shape, dense.config.dim, device=device)

    def backward(model: Any) -> Tensor:
        model.zero_grad()
        out = model(x).last_hidden_state
        out.backward(grad)
        return out

    def step(model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
        backward(model)
        optimizer.step()

    def check() -> None:
        answers = []
        for model in ours, dense:
            torch.manual_seed(0)
            answers.append((backward(model), model.get_input_embeddings().weight.grad))
        assert_matches(*answers)

    steps = [
        partial(step, each, torch.optim.AdamW(each.parameters(), 1e-6, fused=True)) for each in (ours, dense)
    ]
    return Race(steps[0], {"dense": steps[1]}, check).with_onednn("dense", device)


def _resnet(batch: int, layout: torch.memory_format, device: torch.device) -> Race:
    """`layout` is that of our input. Each baseline gets the one that suits it."""
    dense = _pruned(RESNET, device)
    x = torch.randn(batch, 3, 224, 224, device=device)
    ours, csr = sparsify_(copy.deepcopy(dense)), to_csr_(copy.deepcopy(dense))
    dense.to(memory_format=torch.channels_last)
    baselines = {
        "dense": _inference(dense, x.contiguous(memory_format=torch.channels_last)),
        "CSR": _inference(csr, x),
    }
    return Race(_inference(ours, x.contiguous(memory_format=layout)), baselines)


def _conversion(device: torch.device) -> Race:
    """Pruning and swapping, timed against one forward pass. The bytes are the saved linear layers'."""
    dense = _pretrained(DISTILBERT, device)
    names = [name for name, layer in dense.named_modules() if isinstance(layer, nn.Linear)]

    def convert() -> nn.Module:
        shared = {id(parameter): nn.Parameter(parameter.detach()) for parameter in dense.parameters()}
        return sparsify_(copy.deepcopy(dense, shared), DENSITY)

    def saved_bytes(model: nn.Module) -> int:
        with tempfile.TemporaryDirectory() as folder:
            save(nn.ModuleList(map(model.get_submodule, names)), path := Path(folder, "layers"))
            return path.stat().st_size

    def check() -> None:
        for name, layer in zip(names, map(convert().get_submodule, names), strict=True):
            magnitudes = dense.get_submodule(name).weight.detach().abs().flatten()
            largest = magnitudes.topk(round(DENSITY * len(magnitudes))).values
            assert_matches(layer.get_parameter("values").abs().sort(descending=True).values, largest)

    nbytes = {"ours": saved_bytes(convert()), "dense": saved_bytes(dense)}
    return Race(convert, {"forward": _inference(dense, _tokens(dense, (8, 128)))}, check, nbytes)


_case = partial(Case, "float-models", quick=False)

CASES = [
    _case("DistilBERT, 8x128 tokens", partial(_distilbert, (8, 128))),
    _case("DistilBERT, 1x16 tokens", partial(_distilbert, (1, 16))),
    _case("DistilBERT, 8x128 tokens, training step", partial(_distilbert_training, (8, 128))),
    _case("DistilBERT, sparsify_ and save", _conversion),
    *(
        _case(f"ResNet-50, batch {batch}, {name}", partial(_resnet, batch, layout))
        for batch in (1, 8)
        for name, layout in (("NCHW", torch.contiguous_format), ("channels-last", torch.channels_last))
    ),
]
