"""What is known of one input, output or axis."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Batch = dict[str, Array]


@dataclass(frozen=True)
class Axis:
    """The sizes at which a dynamic axis is validated and timed."""

    min: int
    opt: int
    max: int
    lowest: int = 0
    highest: int | None = None
    """Any size is run, unless the model branches on it or limits it: the graph then holds between these only."""


@dataclass(frozen=True)
class TensorSpec:
    """One input or output. `dtype` is NumPy's name, and a string in `shape` names a dynamic axis."""

    name: str
    dtype: str
    shape: tuple[int | str, ...]
    batch_axis: int | None = None
    """The axis that counts rows. None for a tensor that all rows share, and for one cut up by `offsets`."""
    id_range: tuple[int, int] | None = None
    """The lowest and highest valid value, where every element is looked up in a table."""
    column_rows: tuple[int | None, ...] | None = None
    """For each column along `column_axis`, the rows of the table that looks it up, where columns go their own ways."""
    column_axis: int = -1
    smallest_table: int | None = None
    """The fewest rows among the tables that look up any part of it. Synthetic ids stay below this."""
    offsets: str | None = None
    """The input whose values cut this flat one (ids or their weights) into bags."""
    last_offset: bool = False
    """True on an offsets input that ends with the number of ids, and so has one entry more than bags."""
    lengths: bool = False
    """True on an input that stands for offsets and holds each bag's length instead."""
    shared: bool = False
    """True on an input that the recipe expects to be the same for a batch of candidates. It need not be."""

    def rows_by_column(self, unknown: int) -> Array:
        """`column_rows`, shaped to broadcast against the input."""
        rows = np.array([each or unknown for each in self.column_rows or (None,)])
        return rows.reshape(-1, *[1] * (-1 - self.column_axis))

    def describe(self) -> str:
        return f"{self.dtype} [{', '.join(map(str, self.shape))}]"
