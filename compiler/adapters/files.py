"""Finds the PEFT folder of each adapter in a recipe, on disk or on the hub."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from tensorsmith.compiler.recipe import RecipeFile
from tensorsmith.errors import AdapterError, ModelError, RecipeError
from tensorsmith.hashing import hash_file
from tensorsmith.runtime.adapters.config import CONFIG
from tensorsmith.runtime.adapters.reading import PICKLED, WEIGHTS


@dataclass(frozen=True)
class AdapterFiles:
    name: str
    config: Path
    weights: Path
    hashes: dict[str, str]

    @property
    def folder(self) -> Path:
        return self.config.parent

    def merged_notes(self, doubts: Sequence[str]) -> list[str]:
        return [f"The adapter {self.name!r} is merged into the weights.", *self.notes(doubts)]

    def notes(self, doubts: Sequence[str]) -> list[str]:
        return [f"Adapter {self.name!r}: {doubt}" for doubt in doubts]

    @contextmanager
    def at_fault(self) -> Iterator[None]:
        """Gives what the body finds wrong the adapter's name, and its line in the recipe."""
        try:
            yield
        except (AdapterError, ModelError) as error:
            raise RecipeError(f"adapter {self.name!r}: {error}", key=_key(self.name)) from error


def find_adapters(file: RecipeFile) -> list[AdapterFiles]:
    named = file.recipe.adapters.lora if file.recipe.adapters else {}
    return [_find_adapter(file, name, written) for name, written in named.items()]


def find_merged(file: RecipeFile) -> AdapterFiles | None:
    return find_adapters(file)[0] if file.recipe.adapters_in("merge") else None


def _find_adapter(file: RecipeFile, name: str, written: str) -> AdapterFiles:
    folder = file.resolve(written)

    def first_of(*choices: str) -> Path:
        for choice in choices:
            path = folder / choice if folder.is_dir() else _download(name, written, folder, choice)
            if path and path.is_file():
                return path
        where = folder if folder.is_dir() else f"there is no folder {folder}, and {written!r} on the hub"
        raise RecipeError(
            f"adapter {name!r}: {where} has no {' or '.join(choices)}. Name what PEFT's save_pretrained wrote",
            key=_key(name),
        )

    paths = first_of(CONFIG), first_of(WEIGHTS, PICKLED)
    try:
        hashes = {f"adapter {name}: {path.name}": hash_file(path) for path in paths}
    except OSError as error:
        raise RecipeError(
            f"adapter {name!r}: {error.filename} cannot be read ({error.strerror}). Check its permissions",
            key=_key(name),
        ) from None
    return AdapterFiles(name, *paths, hashes)


def _download(name: str, hub_id: str, tried: Path, file_name: str) -> Path | None:
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError

    try:
        return Path(hf_hub_download(hub_id, file_name))
    except Exception as error:
        # Without a network, weights that are not in the hub's cache may be there in the other format.
        if isinstance(error, EntryNotFoundError) and file_name != CONFIG:
            return None
        reason = str(error).partition("\n")[0]
        raise RecipeError(
            f"adapter {name!r}: there is no folder {tried}, and the hub did not give {file_name} of {hub_id!r} "
            f"({reason}). Check the path, which is relative to the recipe, or the network and your access",
            key=_key(name),
        ) from error


def _key(name: str) -> tuple[str, ...]:
    return ("adapters", "lora", name)
