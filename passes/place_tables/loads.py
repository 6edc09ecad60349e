"""How often each table is looked up: by the log, or else as guessed from the shapes of its ids."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

from tensorsmith.dialect.embedding_bag import Lookup
from tensorsmith.passes.place_tables.use import Use

TYPICAL_LENGTH = 20
"""Of a bag or a sequence whose length is not fixed."""


def loads(readers: Sequence[Sequence[Lookup]], use: Mapping[str, Use]) -> list[float]:
    """For each list of one table's lookups. Those that `use` lacks are guessed, on the scale of the rest."""
    guesses = [sum(map(_ids_in_a_row, lookups)) for lookups in readers]
    counts = [use[first.name].lookups if first.name in use else None for first, *_ in readers]
    known = [(guess, count) for guess, count in zip(guesses, counts, strict=True) if count is not None]
    scale = sum(count for _, count in known) / max(1, sum(guess for guess, _ in known)) or 1.0
    return [guess * scale if count is None else count for guess, count in zip(guesses, counts, strict=True)]


def _ids_in_a_row(lookup: Lookup) -> int:
    if lookup.offsets is not None or lookup.ids.shape is None:
        return TYPICAL_LENGTH
    return math.prod(size if isinstance(size, int) else TYPICAL_LENGTH for size in lookup.ids.shape.dims[1:])
