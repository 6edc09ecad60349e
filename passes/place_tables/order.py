"""The order of a table's rows: the pinned by frequency, and then pages of rows that are read together."""

from __future__ import annotations

from tensorsmith.passes.place_tables.table import Holding, Table
from tensorsmith.signature import Array


def order_rows(table: Table, holding: Holding) -> tuple[Array, str]:
    """The order, and what it goes by."""
    return table.hottest[: holding.ordered], "frequency" if holding.ordered else "id"
