"""A Hugging Face encoder or vision model, from the hub or from a folder."""

from __future__ import annotations

import inspect
from functools import partial
from typing import Any

import torch
import transformers

from tensorsmith.compiler.adapters.files import find_merged
from tensorsmith.compiler.export import hf_preprocessing
from tensorsmith.compiler.export.example import Limits
from tensorsmith.compiler.export.failures import blaming
from tensorsmith.compiler.export.hf_files import ModelFiles
from tensorsmith.compiler.export.hf_loading import load_model
from tensorsmith.compiler.export.module_source import ModuleSource
from tensorsmith.compiler.export.source import Preprocessing
from tensorsmith.compiler.recipe import RecipeFile
from tensorsmith.errors import ModelError, RecipeError
from tensorsmith.hashing import hash_file
from tensorsmith.progress import Progress
from tensorsmith.signature import Axis, TensorSpec

USUAL_LENGTH = 512
"""The longest sequence for a model that states none."""
COMPANIONS = (
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "merges.txt",
    "preprocessor_config.json",
    "generation_config.json",
    "chat_template.jinja",
    "additional_chat_templates/*.jinja",
)


class HuggingFaceSource(ModuleSource):
    def __init__(self, file: RecipeFile, files: ModelFiles, config: Any, progress: Progress) -> None:
        super().__init__(progress, find_merged(file))
        self.versions["transformers"] = transformers.__version__
        with blaming(f"reading the checkpoint of {files.written}"):
            paths = [files.config, *files.checkpoint()]
        model, self.notes = load_model(files, config, self.merged)
        self.prepare(model, files, file)
        hashes = {path: hash_file(path) for path in paths}
        self.seal(files.config.parent, sorted(hashes.values()))
        folder = files.config.parent
        beside = (
            path for name in (*COMPANIONS, *hf_preprocessing.VOCABULARIES) for path in folder.glob(name)
        )
        hashes |= {path: hash_file(path) for path in sorted(beside) if path.is_file()}
        self.hashes = {
            file.portable(path) if files.is_local else f"{files.written}/{path.name}": digest
            for path, digest in hashes.items()
        } | (self.merged.hashes if self.merged else {})

    def prepare(self, model: Any, files: ModelFiles, file: RecipeFile) -> None:
        """Learns what the model takes, and adopts it."""
        arguments = inspect.signature(model.forward).parameters
        if "input_ids" in arguments and "pixel_values" not in arguments:
            specs = self._as_text(model, files, file)
        elif "pixel_values" in arguments and "input_ids" not in arguments:
            specs = self._as_vision(model, files)
        else:
            raise ModelError(
                f"{type(model).__name__} takes neither text alone nor pictures alone, which is not supported "
                "in this version. Wrap it in a module of yours, and name that as `model.torch`"
            )
        # The recipe's axes stay out of the example, so that changing them does not export again.
        limits = {"batch": Limits(opt=2)}
        if "sequence" in self.default_axes:
            limits["sequence"] = Limits(opt=11, max=self.default_axes["sequence"].max)
        self.adopt(model, specs, limits)

    def _as_text(self, model: Any, files: ModelFiles, file: RecipeFile) -> list[TensorSpec]:
        tokenizer = hf_preprocessing.load_tokenizer(files)
        arguments = inspect.signature(model.forward).parameters
        names = [name for name in ("input_ids", "attention_mask") if name in arguments]
        has_types = "token_type_ids" in arguments and getattr(model.config, "type_vocab_size", 0) > 1
        if has_types and (tokenizer is None or "token_type_ids" in tokenizer.model_input_names):
            names.append("token_type_ids")
        positions = _positions(model)
        longest = positions or min(USUAL_LENGTH, getattr(tokenizer, "model_max_length", USUAL_LENGTH))
        if positions and (asked := file.recipe.axes.get("sequence")):
            for field in ("min", "opt", "max"):
                if (size := getattr(asked, field) or 0) > positions:
                    raise RecipeError(
                        f"the model has positions for {positions} tokens, not {size}. Use {positions} or fewer",
                        key=("axes", "sequence", field),
                    )
        self.default_axes = {"batch": Axis(1, 8, 64), "sequence": Axis(1, min(64, longest), longest)}
        if type(model).__name__.endswith("ForMultipleChoice"):
            self.default_axes["choices"] = Axis(1, 4, 8)
            return [TensorSpec(name, "int64", ("batch", "choices", "sequence")) for name in names]
        texts = None if tokenizer is None else partial(hf_preprocessing.tokenize, tokenizer, names)
        self.preprocessing = Preprocessing(texts=texts, labels=_labels(model.config))
        return [TensorSpec(name, "int64", ("batch", "sequence")) for name in names]

    def _as_vision(self, model: Any, files: ModelFiles) -> list[TensorSpec]:
        processor = hf_preprocessing.load_image_processor(files)
        channels = getattr(model.config, "num_channels", 3)
        size = hf_preprocessing.picture_size(processor, model.config, channels)
        self.default_axes = {"batch": Axis(1, 4, 16)}
        pictures = None if processor is None else partial(hf_preprocessing.read_pictures, processor, channels)
        self.preprocessing = Preprocessing(pictures=pictures, labels=_labels(model.config))
        return [TensorSpec("pixel_values", "float32", ("batch", channels, *size))]


def _positions(model: torch.nn.Module) -> int | None:
    """A position table with a padding row counts its positions from the row after that one."""
    stated: int = getattr(model.config, "max_position_embeddings", None) or 0
    for name, table in model.named_modules():
        padding = getattr(table, "padding_idx", None)
        if "position" in name.rpartition(".")[2] and padding is not None and hasattr(table, "weight"):
            return min(stated, int(table.get_parameter("weight").shape[0] - padding - 1))
    return stated if stated > 0 else None


def _labels(config: Any) -> dict[str, int]:
    return {str(name): int(index) for index, name in (getattr(config, "id2label", None) or {}).items()}
