"""Finds a Hugging Face `config.json`, and reads its sizes under any of their usual names."""

from __future__ import annotations

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tensorsmith.errors import ModelError
from tensorsmith.settings.values import show

NAME = "config.json"
MAX_BYTES = 16 << 20
LARGEST_SIZE = 1 << 24
OTHER_NAMES = {
    "hidden_size": ("n_embd", "dim", "d_model", "n_embed"),
    "num_hidden_layers": ("n_layer", "n_layers", "num_layers"),
    "num_attention_heads": ("n_head", "n_heads", "num_heads"),
    "intermediate_size": ("n_inner", "hidden_dim", "ffn_dim"),
    "max_position_embeddings": ("n_positions", "max_seq_len"),
    "num_experts": ("num_local_experts", "n_routed_experts"),
}


@dataclass(frozen=True)
class Config:
    name: str
    """As the user gave it, for messages."""
    content: dict[str, Any]

    def size(self, key: str, default: int | None = None, most: int = LARGEST_SIZE) -> int:
        """Without a `default` the config must have it. A size may be 0 only where its default is."""
        names = (key, *OTHER_NAMES.get(key, ()))
        found = next((name for name in names if self.content.get(name) is not None), None)
        if found is None:
            if default is None:
                raise ModelError(f"the config of {self.name} lacks {' or '.join(names)}. Add it")
            return default
        value, least = self.content[found], 0 if default == 0 else 1
        if type(value) is not int or not least <= value <= most:
            raise ModelError(
                f"{found} is {show(value)} in the config of {self.name}. "
                f"Write one whole number from {least} to {most:,}"
            )
        return value

    def switch(self, key: str, default: bool = False) -> bool:
        if (value := self.content.get(key)) is None:
            return default
        if not isinstance(value, bool):
            raise ModelError(f"{key} is {show(value)} in the config of {self.name}. Write true or false")
        return value

    def items(self, key: str) -> list[Any]:
        if not isinstance(value := self.content.get(key) or [], list):
            raise ModelError(f"{key} is {show(value)} in the config of {self.name}. Write a list")
        return value


def read_config(model: str) -> Config:
    """`model` is a config file, a folder that has one, or a hub id."""
    path = _find(model)
    try:
        with path.open("rb") as file:
            written = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise ModelError(
            f"{path} cannot be read: {error.strerror}. Name a {NAME}, or a folder that save_pretrained wrote"
        ) from None
    if len(written) > MAX_BYTES:
        raise ModelError(f"{path} is too large to be a config. Name the model's {NAME}")
    try:
        content = json.loads(written)
    except (ValueError, RecursionError) as error:
        raise ModelError(f"{path} is not JSON ({error}). Name the model's {NAME}") from None
    if not isinstance(content, dict):
        raise ModelError(f"{path} holds {show(content)}, not a mapping. Name the model's {NAME}")
    return Config(model, content)


def _find(model: str) -> Path:
    # Unlike pathlib's, these functions do not raise on an unknown user or an impossible name.
    local = os.path.expanduser(model)  # noqa: PTH111
    if os.path.isdir(local):  # noqa: PTH112
        return Path(local) / NAME
    if os.path.exists(local) or model.endswith(".json") or model.startswith((".", "/", "~")):  # noqa: PTH110
        return Path(local)
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(model, NAME))
    except Exception as error:
        reason = str(error).partition("\n")[0]
        raise ModelError(
            f"there is no file or folder {model!r}, and the hub did not give its {NAME} ({reason}). "
            "Check the name, the network and your access to the model"
        ) from error
