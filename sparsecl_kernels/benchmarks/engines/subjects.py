"""The models that are raced, and the inputs that they are timed and scored on."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ...baselines.engines import Inputs

TEXT_SHAPES, IMAGE_SHAPES = ((8, 128), (1, 128), (1, 16)), ((8,), (1,))
_IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".webp")
_SCORED_AT_ONCE = 8


@dataclass(frozen=True)
class Subject:
    """A dense Hugging Face model. Without a `compressed` folder, it is pruned by magnitude to `density`."""

    label: str
    dense: str
    compressed: Path | None = None
    data: Path | None = None
    density: float = 0.1

    def config(self) -> Any:
        return _transformers().AutoConfig.from_pretrained(self.dense)

    def identity(self) -> tuple[Any, ...]:
        """Changes when the dense model does."""
        files = sorted(Path(self.dense).glob("*")) if Path(self.dense).is_dir() else []
        stamps = [(each.resolve(), each.stat().st_mtime_ns) for each in files]
        return self.dense, getattr(self.config(), "_commit_hash", None), *stamps

    def takes_images(self) -> bool:
        return not hasattr(self.config(), "vocab_size")

    def is_classifier(self) -> bool:
        return any(name.endswith("Classification") for name in self.config().architectures or ())

    def load(self, source: str | Path, **options: Any) -> Any:
        library, config = _transformers(), self.config()
        kind = getattr(library, config.architectures[0]) if self.is_classifier() else library.AutoModel
        return kind.from_pretrained(source, dtype=torch.float32, **options).eval()

    def shapes(self) -> tuple[tuple[int, ...], ...]:
        return IMAGE_SHAPES if self.takes_images() else TEXT_SHAPES

    def random_inputs(self, shape: tuple[int, ...]) -> Inputs:
        """With no padding, which this package would skip in attention and the others would not."""
        config, generator = self.config(), torch.Generator().manual_seed(0)
        if self.takes_images():
            side = getattr(config, "image_size", 224)
            return (torch.randn(*shape, config.num_channels, side, side, generator=generator),)
        return torch.randint(config.vocab_size, shape, generator=generator), torch.ones(
            shape, dtype=torch.int64
        )

    def scored_inputs(self) -> list[Inputs]:
        """The batches of `data`. Without `data` there are none."""
        if self.data is None:
            return []
        if self.takes_images():
            return self._images(self.data)
        tokenizer = _transformers().AutoTokenizer.from_pretrained(self.dense)
        options = {"padding": True, "truncation": True, "max_length": 128, "return_tensors": "pt"}
        batches = [tokenizer(each, **options) for each in _in_batches(read_texts(self.data)[0])]
        return [(each["input_ids"], each["attention_mask"]) for each in batches]

    def labels(self) -> Tensor | None:
        if self.data is None or self.takes_images() or not self.is_classifier():
            return None
        labels = read_texts(self.data)[1]
        return None if labels is None else torch.tensor(labels)

    def _images(self, folder: Path) -> list[Inputs]:
        from PIL import Image
        from transformers.models.auto.image_processing_auto import AutoImageProcessor

        paths = sorted(each for each in folder.rglob("*") if each.suffix.lower() in _IMAGE_SUFFIXES)
        if not paths:
            raise ValueError(f"{self.label} needs a folder of images; {folder} holds none")
        processor = AutoImageProcessor.from_pretrained(self.dense)
        images = ([Image.open(path).convert("RGB") for path in batch] for batch in _in_batches(paths))
        return [(processor(each, return_tensors="pt")["pixel_values"],) for each in images]


SUBJECTS = (
    Subject("DistilBERT", "distilbert/distilbert-base-uncased-finetuned-sst-2-english"),
    Subject("BERT-base", "google-bert/bert-base-uncased"),
    Subject("MiniLM", "sentence-transformers/all-MiniLM-L6-v2"),
    Subject("ViT-B", "google/vit-base-patch16-224"),
    Subject("ResNet-50", "microsoft/resnet-50"),
)


class ByPosition(nn.Module):
    """A Hugging Face model as the engines want it: tensors in, and its first output out."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model
        self.training = False

    def forward(self, first: Tensor, attention_mask: Tensor | None = None) -> Tensor:
        named = {} if attention_mask is None else {"attention_mask": attention_mask}
        return self.model(first, **named)[0]


def read_texts(path: Path) -> tuple[list[str], list[int] | None]:
    """A text a line. If each line ends in a tab and an integer, apart from a header, those are its labels."""
    lines = [line for line in path.read_text(encoding="utf-8-sig").splitlines() if line.strip()]
    if not lines:
        raise ValueError(f"{path} holds no text")
    rows = [line.rpartition("\t") for line in lines]
    labelled = [(text, int(label)) for text, tab, label in rows if tab and label.strip().isdecimal()]
    has_header = not rows[0][2].strip().isdecimal()
    if labelled and len(labelled) == len(rows) - has_header:
        return [text for text, _ in labelled], [label for _, label in labelled]
    return lines, None


def _in_batches(items: list[Any]) -> list[list[Any]]:
    return [items[start : start + _SCORED_AT_ONCE] for start in range(0, len(items), _SCORED_AT_ONCE)]


def _transformers() -> Any:
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return transformers
