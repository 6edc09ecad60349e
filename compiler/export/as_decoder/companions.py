"""Reads the tokenizer and the Hugging Face settings that are saved beside an ONNX file."""

from __future__ import annotations

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from tensorsmith.decoder import CHAT_TEMPLATE, TOKENIZER
from tensorsmith.errors import ModelError

SETTINGS = ("tokenizer_config.json", "config.json", "generation_config.json")
"""A later one overrides an earlier one."""
CONTEXT_KEYS = ("max_position_embeddings", "n_positions")


@dataclass(frozen=True)
class Companions:
    paths: list[Path] = field(default_factory=list)
    settings: dict[str, Any] = field(default_factory=dict)
    text_files: dict[str, bytes] = field(default_factory=dict)
    tokenizer: Tokenizer | None = None

    @property
    def context(self) -> int | None:
        return next((size for key in CONTEXT_KEYS if isinstance(size := self.settings.get(key), int)), None)

    @property
    def special_tokens(self) -> dict[str, str]:
        named = {key: value for key, value in self.settings.items() if key.endswith("_token")}
        texts = {key: each.get("content") if isinstance(each, dict) else each for key, each in named.items()}
        return {key: text for key, text in texts.items() if isinstance(text, str)}

    def token_ids(self, role: str, vocabulary: int) -> list[int]:
        """`role` is `bos_token` or `eos_token`."""
        given, text = self.settings.get(f"{role}_id"), self.special_tokens.get(role)
        if given is None and text and self.tokenizer:
            given = self.tokenizer.token_to_id(text)
        listed = given if isinstance(given, list) else [given]
        return [each for each in listed if isinstance(each, int) and 0 <= each < vocabulary]


def read_companions(folder: Path) -> Companions:
    paths = [path for name in (*SETTINGS, TOKENIZER, CHAT_TEMPLATE) if (path := folder / name).is_file()]
    settings: dict[str, Any] = {}
    texts, tokenizer = {}, None
    for path in paths:
        try:
            text = path.read_text("utf-8-sig")
            if path.name in SETTINGS:
                settings |= {key: value for key, value in json.loads(text).items() if value is not None}
            else:
                texts[path.name] = text.encode()
            if path.name == TOKENIZER:
                tokenizer = Tokenizer.from_str(text)
        except Exception as error:  # The tokenizers package raises nothing narrower.
            raise ModelError(
                f"cannot read {path}: {error}. Repair it, or move it away from the model"
            ) from None
    if isinstance(template := settings.get("chat_template"), str):
        texts.setdefault(CHAT_TEMPLATE, template.encode())
    return Companions(paths, settings, texts if tokenizer else {}, tokenizer)
