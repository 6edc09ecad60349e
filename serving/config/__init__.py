"""`serve.yaml`, read with the same errors as a recipe."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from tensorsmith.errors import RecipeError
from tensorsmith.paths import expand_home
from tensorsmith.serving.config.sections import Config
from tensorsmith.serving.config.traffic import idle_keys
from tensorsmith.settings import values
from tensorsmith.settings.document import Key
from tensorsmith.settings.explaining import explain
from tensorsmith.settings.files import line_of, read_document, resolve, together

__all__ = ["Config", "ConfigFile"]

START = "every key is optional, and so is --config"
EXAMPLES = {
    "load_shedding": "load_shedding: {max_concurrent: 500, queue_size: 1000}",
    "limits": "limits: {body: 64MiB, timeout: 30s}",
    "batching": "batching: {max_rows: 256}",
    "admin": "admin: {folder: models}",
    "drain": "drain: {timeout: 30s}",
    "logs": "logs: {requests: true}",
    "cache": "cache: {features: true, results: {ttl: 5m}, cold_start: cold.json}",
    "canary": "canary: {artifact: build/next, percent: 10, scenes: [feed]}",
    "circuit_breaker": "circuit_breaker: {failure_threshold: 0.3, recovery_timeout: 30s}",
    "exploration": "exploration: {min_share: 0.02}",
    "workers": "workers: [{target: onnx, min_rows: 64}]",
}


class ConfigFile:
    def __init__(self, path: Path | None = None, **flags: object) -> None:
        """`flags` that are not None take the place of the file's keys."""
        self.path = path and expand_home(path)
        self._folder = self.path.absolute().parent if self.path else Path.cwd()
        self._flags = flags
        self._lines: dict[Key, int] = {}
        given = {key: value for key, value in flags.items() if value is not None}
        self.config = self._read().model_copy(update=given)
        if self.path and (errors := list(self._check())):
            raise together(self.path, errors, self._lines)

    def again(self) -> ConfigFile:
        """As the file now stands."""
        return ConfigFile(self.path, **self._flags)

    def resolve(self, written: str) -> Path:
        return resolve(self._folder, written)

    def holds(self, key: Key) -> bool:
        """Whether the file sets it, and no flag overrides that."""
        return key in self._lines and self._flags.get(str(key[0])) is None

    def refuse(self, key: Key, message: object) -> RecipeError:
        where = f"{self.path}:{line_of(key, self._lines)}: " if self.path else ""
        return RecipeError(f"{where}{message}", key=key)

    def _read(self) -> Config:
        if self.path is None:
            return Config()
        document = read_document(self.path, "configuration", START)
        self._lines = document.lines
        content: Any = {} if document.content is None else document.content
        if not isinstance(content, dict):
            raise self.refuse(
                (), f"the configuration is {values.show(content)}, not a mapping. Write keys; {START}"
            )
        try:
            return Config.model_validate(content)
        except ValidationError as invalid:
            raise together(self.path, explain(invalid, Config, EXAMPLES), self._lines) from None

    def _check(self) -> Iterator[RecipeError]:
        if (admin := self.config.admin) and not (folder := self.resolve(admin.folder)).is_dir():
            yield RecipeError(
                f"admin.folder is {folder}, which is not a folder. Create it, or correct the path",
                key=("admin", "folder"),
            )
        yield from idle_keys(self.config)
