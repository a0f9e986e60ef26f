"""A Hugging Face model, with the batches that it takes from a file of texts or a folder of images."""

import hashlib
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from .texts import Example, read_texts

_TOKENS_A_BATCH = 512
_IMAGES_A_BATCH = 8
_MOST_EXAMPLES = 200_000
_MOST_HELD_OUT = 512
_FEWEST_SPLICED = 20_000


class Batches(Sequence[Any]):
    """Groups of examples, each encoded when it is asked for."""

    def __init__(self, groups: list[list[Any]], encode: Callable[[list[Any]], dict[str, Any]]) -> None:
        self.groups, self.encode = groups, encode

    def __len__(self) -> int:
        return len(self.groups)

    def __getitem__(self, place: Any) -> Any:
        return (
            Batches(self.groups[place], self.encode)
            if isinstance(place, slice)
            else self.encode(self.groups[place])
        )


@dataclass(frozen=True)
class Corpus:
    """Shuffled batches, the tokenizer or image processor that made them, and a digest of their examples."""

    training: Batches
    held_out: Batches
    processor: Any
    digest: str


def load_model(name: str, dtype: torch.dtype = torch.float32) -> Any:
    """With the head that it was saved with."""
    if find_spec("transformers") is None:
        raise ValueError("this command needs transformers: pip install transformers")
    import transformers

    transformers.logging.disable_progress_bar()
    config = transformers.AutoConfig.from_pretrained(name)
    kind = getattr(transformers, (config.architectures or ["AutoModel"])[0], transformers.AutoModel)
    model = kind.from_pretrained(name, dtype=dtype).eval()
    if model.main_input_name not in ("input_ids", "pixel_values"):
        raise ValueError(f"MODEL must take text or images; {name} takes {model.main_input_name}")
    return model


def takes_text(model: Any) -> bool:
    return bool(model.main_input_name == "input_ids")


def load_corpus(model: Any, path: Path, columns: Sequence[str], length: int, seed: int) -> Corpus:
    import transformers

    if takes_text(model) == path.is_dir():
        wanted = "a file of texts" if takes_text(model) else "a folder of images"
        raise ValueError(f"--data must be {wanted} for this model; got {path}")
    examples: list[Any] = read_texts(path, columns) if takes_text(model) else _image_files(path)
    if len(examples) < 2:
        raise ValueError(
            f"--data must hold at least two examples, one to hold out; {path} has {len(examples)}"
        )
    digest = hashlib.sha256(repr(examples).encode()).hexdigest()
    shuffler = random.Random(seed)
    examples = shuffler.sample(examples, min(len(examples), _MOST_EXAMPLES))
    held = min(max(len(examples) // 10, 1), _MOST_HELD_OUT)
    parts = examples[held:], examples[:held]
    if takes_text(model):
        processor = transformers.AutoTokenizer.from_pretrained(model.name_or_path)
        spliced = [] if model.can_generate() else _spliced(parts[0], shuffler)
        batches = [text_batches(model, part, length) for part in (parts[0] + spliced, parts[1])]
    else:
        processor = transformers.AutoImageProcessor.from_pretrained(model.name_or_path)
        batches = [image_batches(model, processor, part) for part in parts]
    for each in batches:
        shuffler.shuffle(each.groups)
    return Corpus(batches[0], batches[1], processor, digest)


def _spliced(examples: list[Example], draw: random.Random) -> list[Example]:
    """New examples, each the start of one and the end of another.

    A model is sure of the texts that it was trained on. Mixed ones show where it draws its boundaries.
    """

    def joined(first: str, second: str) -> str:
        head, tail = first.split(), second.split()
        stop, start = draw.randint((len(head) + 1) // 2, len(head)), draw.randint(0, len(tail) // 2)
        return " ".join(head[:stop] + tail[start:])

    count = min(max(len(examples), _FEWEST_SPLICED), 10 * len(examples))
    return [tuple(map(joined, *draw.choices(examples, k=2))) for _ in range(count)]


def text_batches(model: Any, examples: list[Example], length: int) -> Batches:
    """Texts of like length go together, so that little is padding."""
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(model.name_or_path)
    limit = min(length, tokenizer.model_max_length, getattr(model.config, "max_position_embeddings", length))
    tokenize = partial(_tokenized, tokenizer, limit)
    lengths = [len(ids) for ids in tokenize(examples)["input_ids"]]
    # Without a token for padding, a model cannot tell where a padded text ends.
    pads = tokenizer.pad_token is not None and getattr(model.config, "pad_token_id", None) is not None
    groups: list[list[Example]] = []
    previous = 0
    for tokens, example in sorted(zip(lengths, examples, strict=True), key=lambda pair: pair[0]):
        fits = groups and tokens * (len(groups[-1]) + 1) <= _TOKENS_A_BATCH
        if not (fits and (pads or (tokens == previous and model.can_generate()))):
            groups.append([])
        groups[-1].append(example)
        previous = tokens
    return Batches(groups, lambda group: completed(model, tokenize(group, padding=pads, return_tensors="pt")))


def _tokenized(tokenizer: Any, limit: int, examples: list[Example], **options: Any) -> Any:
    return tokenizer(*map(list, zip(*examples, strict=True)), truncation=True, max_length=limit, **options)


def image_batches(model: Any, processor: Any, files: list[Path]) -> Batches:
    from PIL import Image, ImageOps

    def opened(file: Path) -> Any:
        with Image.open(file) as image:
            return ImageOps.exif_transpose(image).convert("RGB")

    groups = [files[at : at + _IMAGES_A_BATCH] for at in range(0, len(files), _IMAGES_A_BATCH)]
    return Batches(
        groups, lambda group: completed(model, processor([*map(opened, group)], return_tensors="pt"))
    )


def _image_files(folder: Path) -> list[Path]:
    """Each is opened now, so that a bad one stops the run at its start and not in its middle."""
    from PIL import Image

    suffixes = {suffix for suffix, kind in Image.registered_extensions().items() if kind in Image.OPEN}
    files = sorted(
        file
        for file in folder.rglob("*")
        if file.suffix.lower() in suffixes
        and not any(part[0] == "." for part in file.relative_to(folder).parts)
    )
    for file in files:
        Image.open(file).close()
    return files


def completed(model: Any, inputs: Any) -> dict[str, Any]:
    """A processor's tensors, with whatever else the model's call needs."""
    inputs = dict(inputs)
    if model.config.is_encoder_decoder and model.can_generate():
        if not takes_text(model):
            raise ValueError(
                "MODEL must not generate text from images; give sk.sparsify_ its decoder's inputs"
            )
        # The text stands in for its own target.
        inputs["decoder_input_ids"] = model.prepare_decoder_input_ids_from_labels(inputs["input_ids"])
        inputs["decoder_attention_mask"] = inputs["attention_mask"]
    if model.can_generate():
        inputs["use_cache"] = False
    return inputs


def made_up_batch(model: Any, batch: int, length: int) -> dict[str, Any]:
    """Random tokens or pixels, in the shape that the model takes."""
    if takes_text(model):
        limit = getattr(model.config, "max_position_embeddings", length)
        if length > limit:
            raise ValueError(f"--length must be at most {limit} for this model; got {length}")
        tokens = torch.randint(model.config.vocab_size, (batch, length))
        return completed(model, {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)})
    side = getattr(model.config, "image_size", 224)
    sides = (side, side) if isinstance(side, int) else side
    pixels = torch.randn(batch, getattr(model.config, "num_channels", 3), *sides, dtype=model.dtype)
    return completed(model, {"pixel_values": pixels})
