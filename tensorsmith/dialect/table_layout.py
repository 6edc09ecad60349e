"""Where a table's rows lie, and which of them stay in memory. A layout changes no answer."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial

import onnx_ir as ir

from tensorsmith.graph.tensors import RowTensor, dims, read_rows
from tensorsmith.signature import Array


@dataclass(frozen=True, eq=False)
class Layout:
    """Rows count within the table's own tensor, which may be a slice of the whole."""

    order: Array
    """The rows that come first, in the order in which they are stored. The others follow in the order of ids."""
    pinned: int | None = None
    """How many rows, from the start of that order, are always in memory. None is all of them."""
    cached: int = 0
    """How many of the others a cache holds."""
    interleaved: bool = False
    """Whether the pinned rows are held in blocks, a strip of each row at a time."""

    @property
    def tiered(self) -> bool:
        """Whether some rows stay in the file."""
        return self.pinned is not None


class PlacedTensor(RowTensor):
    """A table with a layout. It reads as its source does, in the order of ids."""

    def __init__(self, source: ir.TensorProtocol, layout: Layout) -> None:
        super().__init__(partial(read_rows, source), source.dtype, dims(source))
        self.source = source
        self.layout = layout


def layout_of(table: ir.Value) -> Layout | None:
    return table.const_value.layout if isinstance(table.const_value, PlacedTensor) else None
