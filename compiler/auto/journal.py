"""Keeps each of the search's measurements in the cache as soon as it is made, so that a search can resume."""

from __future__ import annotations

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tensorsmith.compiler.cache import cached
from tensorsmith.hashing import hash_file, hash_json
from tensorsmith.version import VERSION

STAGE = "auto"
RESULT = "result.json"
DECIDING = ("account.py", "confirming.py", "recipes.py", "search.py", "solver.py", "units.py")
"""These modules measure nothing, and what they decide is in the keys."""


class Journal:
    """A key holds all that a measurement depends on, and the journal adds the code that measures."""

    def __init__(self) -> None:
        self.reused = 0
        modules = sorted(Path(__file__).parent.rglob("*.py"))
        self._code = [hash_file(path) for path in modules if path.name not in DECIDING]

    def folder(self, key: object, measure: Callable[[Path], object]) -> tuple[Any, Path]:
        """What `measure` gave, as plain data, and the folder in which it may have left files."""

        def make(folder: Path) -> None:
            (folder / RESULT).write_text(json.dumps(measure(folder)))

        folder, reused = cached(STAGE, hash_json([key, self._code, VERSION]), make)
        self.reused += reused
        return json.loads((folder / RESULT).read_text()), folder

    def value(self, key: object, measure: Callable[[], object]) -> Any:
        return self.folder(key, lambda folder: measure())[0]
