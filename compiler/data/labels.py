"""Turns labels as people write them (1, 1.0, Positive) into class numbers."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from tensorsmith.errors import DataError
from tensorsmith.signature import Array

_UNLABELLED = {"", "-1", "-1.0"}
_SHOWN = 10


class Classes:
    """The classes of a model. Without names, any whole number from 0 is one."""

    def __init__(self, names: Mapping[str, int]) -> None:
        self.names = list(names)
        self._by_name = {_fold(name): number for name, number in names.items()}
        self._count = max(names.values()) + 1 if names else 2**63
        # A model with a single output scores one class against the other.
        self._count = max(self._count, 2)

    def knows(self, written: str) -> bool:
        return self._named(written) is not None or self._numbered(written) is not None

    def read(self, labels: Sequence[str], place: Callable[[int], str]) -> Array | None:
        """The class of each label, or None if all are blank. `place` says where a row stands, for errors."""
        distinct = list(dict.fromkeys(labels))
        if all(label in _UNLABELLED and not self.knows(label) for label in distinct):
            return None
        for label in distinct:
            if not self.knows(label):
                found = (
                    f"the label {label[:60]!r} is not one of the model's" if label else "the label is missing"
                )
                raise DataError(f"{place(labels.index(label))}: {found}. {self.describe()}")
        named = {label: self._named(label) for label in distinct}
        numbered = {label: self._numbered(label) for label in distinct}
        # Names that are themselves numbers, such as 1 to 5 stars, allow two readings of one file.
        readings = [reading for reading in (named, numbered) if None not in reading.values()]
        clashes = [label for label in distinct if len({named[label], numbered[label]} - {None}) == 2]
        if clashes and len(readings) != 1:
            label = clashes[0]
            raise DataError(
                f"{place(labels.index(label))}: the label {label!r} may be class {numbered[label]}, or the "
                f"model's name for class {named[label]}. Write classes as LABEL_0, LABEL_1 and so on"
            )
        classes = (
            readings[0]
            if readings
            else {label: numbered[label] if named[label] is None else named[label] for label in distinct}
        )
        return np.array([classes[label] for label in labels], np.int64)

    def describe(self) -> str:
        if not self.names:
            return "Write labels as class numbers from 0"
        more = ", ..." if len(self.names) > _SHOWN else ""
        return (
            f"Write a class from 0 to {self._count - 1}, or its name: {', '.join(self.names[:_SHOWN])}{more}"
        )

    def _named(self, written: str) -> int | None:
        return self._by_name.get(_fold(written))

    def _numbered(self, written: str) -> int | None:
        word = {"false": "0", "true": "1"}.get(_fold(written), _fold(written))
        found = re.fullmatch(r"(?:label_|\+|')?([0-9]{1,18})(?:[.,]0*)?(?:e\+?0+)?", word)
        return int(found[1]) if found and int(found[1]) < self._count else None


def _fold(name: str) -> str:
    return unicodedata.normalize("NFKC", name).strip().casefold()
