"""A recipe together with the place it was read from, which gives its paths and its errors their meaning."""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tensorsmith.compiler.recipe.sections import Recipe
from tensorsmith.errors import RecipeError
from tensorsmith.settings.document import Key
from tensorsmith.settings.files import line_of, resolve


@dataclass(frozen=True)
class RecipeFile:
    path: Path
    """As the user gave it, for messages."""
    folder: Path
    """Absolute, so that a change of the current folder does no harm."""
    recipe: Recipe
    lines: dict[Key, int] = field(default_factory=dict, repr=False)

    def resolve(self, written: str) -> Path:
        return resolve(self.folder, written)

    def locate(self, error: RecipeError) -> RecipeError:
        """`error` with the file and the line of its key in front. Doing so twice changes nothing."""
        if str(error).startswith(f"{self.path}:"):
            return error
        return RecipeError(f"{self.path}:{line_of(error.key, self.lines)}: {error}", key=error.key)

    def resolved(self) -> dict[str, Any]:
        """The recipe as plain data, with its defaults filled in and without absolute paths."""
        content = self.recipe.model_dump(mode="json", by_alias=True)
        adapters = content["adapters"] or {}
        for section in (
            content["passes"]["place_tables"] or {},
            content["model"],
            content["data"],
            adapters.get("lora", {}),
            adapters.get("router") or {},
        ):
            for name, written in section.items():
                is_name = section is adapters.get("router") and name == "fallback"
                if isinstance(written, str) and written.startswith(("/", "~")) and not is_name:
                    section[name] = self.portable(self.resolve(written))
        return content

    def portable(self, path: Path) -> str:
        """`path` relative to the recipe or, where it lies elsewhere, its last two parts after `.../`."""
        full = Path(os.path.normpath(self.folder / path))
        for folder in (Path(os.path.normpath(self.folder)), self.folder.resolve()):
            if full.is_relative_to(folder):
                return full.relative_to(folder).as_posix()
        return "/".join(["...", *full.parts[1:][-2:]])
