"""Finds the files of a Hugging Face model, and downloads those that a compile reads and no others."""

from __future__ import annotations

import json
from pathlib import Path

from huggingface_hub import hf_hub_download
from huggingface_hub.errors import EntryNotFoundError, HFValidationError, LocalEntryNotFoundError

from tensorsmith.compiler.recipe import RecipeFile
from tensorsmith.errors import ModelError, RecipeError

KEY = ("model", "hf")
CHECKPOINTS = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
"""In the order in which transformers prefers them."""


class ModelFiles:
    """`location` is what `from_pretrained` takes: a folder, or a hub id."""

    def __init__(self, file: RecipeFile) -> None:
        self.written = str(file.recipe.model.hf)
        self._tried = file.resolve(self.written)
        self.is_local = self._tried.is_dir()
        self.location = str(self._tried) if self.is_local else self.written
        if (config := self.find("config.json")) is None:
            raise RecipeError(
                f"{self.location} has no config.json. Name a model that save_pretrained wrote", key=KEY
            )
        self.config = config

    def find(self, name: str) -> Path | None:
        if self.is_local:
            return self._tried / name if (self._tried / name).is_file() else None
        try:
            return Path(hf_hub_download(self.written, name))
        except Exception as error:
            absent = isinstance(error, EntryNotFoundError)
            # Without a network, a file that is not in the hub's cache counts as one that the model lacks.
            if absent and (name != "config.json" or not isinstance(error, LocalEntryNotFoundError)):
                return None
            reason = (
                "it is not a valid id"
                if isinstance(error, HFValidationError)
                else str(error).partition("\n")[0]
            )
            raise RecipeError(
                f"there is no folder {self._tried}, and the hub did not give {name} of {self.written!r} ({reason}). "
                "Check the name, the network and your access to the model",
                key=KEY,
            ) from error

    def checkpoint(self) -> list[Path]:
        for name in CHECKPOINTS:
            if (path := self.find(name)) is None:
                continue
            shards = (
                set(json.loads(path.read_bytes())["weight_map"].values()) if path.suffix == ".json" else set()
            )
            found = {shard: self.find(shard) for shard in sorted(shards)}
            if missing := [shard for shard, file in found.items() if file is None]:
                raise ModelError(
                    f"{self.location} lacks {', '.join(missing)}, which {name} lists. Copy it again"
                )
            return [path, *(file for file in found.values() if file is not None)]
        raise ModelError(f"{self.location} has no weights. Expected model.safetensors or pytorch_model.bin")
