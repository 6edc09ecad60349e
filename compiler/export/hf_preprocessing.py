"""A Hugging Face model's own tokenizer and image processor, as functions from raw samples to a batch."""

from __future__ import annotations

from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import transformers

from tensorsmith.compiler.export.failures import blaming
from tensorsmith.compiler.export.hf_files import ModelFiles
from tensorsmith.compiler.export.quiet import quiet
from tensorsmith.errors import DataError, MissingExtraError
from tensorsmith.signature import Batch

VOCABULARIES = (
    "tokenizer.json",
    "vocab.txt",
    "vocab.json",
    "spiece.model",
    "sentencepiece.bpe.model",
    "spm.model",
    "tokenizer.model",
)


def load_tokenizer(files: ModelFiles) -> Any:
    """None without a vocabulary, where transformers would make a tokenizer that knows no word."""
    if not any(files.find(name) for name in VOCABULARIES):
        return None
    with blaming(f"loading the tokenizer of {files.written}"):
        return transformers.AutoTokenizer.from_pretrained(files.location, trust_remote_code=False)


def load_image_processor(files: ModelFiles) -> Any:
    if files.find("preprocessor_config.json") is None:
        return None
    if find_spec("PIL") is None:
        raise MissingExtraError("reading an image processor", "pillow", "export")
    with blaming(f"loading the image processor of {files.written}"):
        from transformers.models.auto.image_processing_auto import AutoImageProcessor

        return AutoImageProcessor.from_pretrained(files.location, trust_remote_code=False)


def tokenize(tokenizer: Any, names: Sequence[str], texts: Sequence[str], longest: int) -> Batch:
    with quiet(), blaming("the tokenizer"):
        encoded = tokenizer(
            list(texts),
            padding=True,
            truncation=True,
            max_length=longest,
            return_attention_mask=True,
            return_token_type_ids="token_type_ids" in names,
        )
    return {name: np.asarray(encoded[name], np.int64) for name in names}


def read_pictures(processor: Any, channels: int, paths: Sequence[Path]) -> Batch:
    from PIL import Image, ImageOps

    pictures = []
    for path in paths:
        try:
            with Image.open(path) as picture:
                pictures.append(_process(processor, channels, ImageOps.exif_transpose(picture)))
        except (OSError, Image.DecompressionBombError) as error:
            raise DataError(f"cannot read the picture {path}: {error}. Replace or remove it") from None
        if pictures[-1].shape != pictures[0].shape:
            raise DataError(
                f"the image processor gives {path} another size than {paths[0]}. Resize them to one size"
            )
    return {"pixel_values": np.stack(pictures)}


def picture_size(processor: Any, config: Any, channels: int) -> tuple[int, int]:
    """What the processor makes of a square picture of the config's size."""
    size = getattr(config, "image_size", None) or 224
    height, width = (size, size) if isinstance(size, int) else size
    if processor is not None:
        from PIL import Image

        height, width = _process(processor, channels, Image.new("RGB", (width, height))).shape[-2:]
    return int(height), int(width)


def _process(processor: Any, channels: int, picture: Any) -> Any:
    with quiet():
        converted = picture.convert("L" if channels == 1 else "RGB")
    with quiet(), blaming("the image processor"):
        return np.asarray(processor(images=[converted], return_tensors="np")["pixel_values"][0], np.float32)
