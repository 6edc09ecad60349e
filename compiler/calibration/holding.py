"""Sets part of the calibration data aside, so that what was learnt from the rest can be judged on it."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tensorsmith.signature import Array, Batch, Signature


def hold_out(
    batches: Sequence[Batch], share: float, signature: Signature | None
) -> tuple[list[Batch], list[Batch]]:
    """What is learnt from, and about `share` that is not, taken evenly. Nothing is held of what cannot be cut.

    A single batch is cut by its rows, where `signature` says that they are independent.
    """

    def held(count: int) -> Array:
        wanted = min(max(1, round(share * count)), count - 1) if share else 0
        return np.diff(np.arange(count + 1) * wanted // count) > 0

    if share and len(batches) == 1 and signature and signature.independent_rows:
        rows = held(max(1, signature.count_rows(batches[0])))
        if rows.any():
            first, second = (signature.take_rows(batches[0], np.flatnonzero(each)) for each in (~rows, rows))
            return [first], [second]
    marks = list(zip(batches, held(len(batches)), strict=True))
    return [batch for batch, aside in marks if not aside], [batch for batch, aside in marks if aside]
