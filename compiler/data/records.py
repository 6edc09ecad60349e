"""Texts and labels as they were written, and the names that their columns or keys go by."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from tensorsmith.errors import DataError

# The first of each is the documented name, and wins over the others.
TEXT_NAMES = (
    "text",
    "texts",
    "sentence",
    "sentences",
    "review",
    "content",
    "comment",
    "tweet",
    "message",
    "input",
)
LABEL_NAMES = ("label", "labels", "target", "class", "sentiment", "category", "y")


@dataclass
class Records:
    """Three lists of one length. A row without a label has an empty one."""

    lines: list[int] = field(default_factory=list)
    texts: list[str] = field(default_factory=list)
    labels: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def add(self, line: int, text: str, label: str = "") -> None:
        self.lines.append(line)
        self.texts.append(text.strip())
        self.labels.append(label.strip())


def fold_name(name: str) -> str:
    """A column's name without its case, and without the marks that people put around it."""
    return re.sub(r"^[\W_]+|[\W_]+$", "", name[:100]).casefold()


def find_name(names: Sequence[str], wanted: tuple[str, ...], place: str) -> int | None:
    """The index of the one name that is among `wanted`."""
    folded = [fold_name(name) for name in names]
    among = wanted[:1] if wanted[0] in folded else wanted
    found = [index for index, name in enumerate(folded) if name in among]
    if len(found) > 1:
        raise DataError(
            f"{place}: both {names[found[0]]!r} and {names[found[1]]!r} could hold the {wanted[0]}. "
            f"Name exactly one of them {wanted[0]!r}"
        )
    return found[0] if found else None
