"""The order of a table's rows: the pinned by frequency, and then pages of rows that are read together."""

from __future__ import annotations

import numpy as np

from tensorsmith.artifact.table_file import rows_in_page
from tensorsmith.passes.place_tables.bisection import MOST_ROWS, partition
from tensorsmith.passes.place_tables.table import Holding, Table
from tensorsmith.passes.place_tables.use import Bags, Use
from tensorsmith.signature import Array

EFFORT = 48 << 20
"""The ids in all tables' bags, times the rounds of each halving."""
FEWEST_ROUNDS, MOST_ROUNDS = 6, 32


def rounds_for(bag_ids: int) -> int:
    return max(FEWEST_ROUNDS, min(MOST_ROUNDS, EFFORT // max(1, bag_ids)))


def order_rows(table: Table, holding: Holding, rounds: int) -> tuple[Array, str]:
    """The order, and what it goes by. The file keeps each format's rows together, so each is paged alone."""
    order = table.hottest[: holding.ordered].copy()
    by = "frequency" if len(order) else "id"
    for format, ranks in table.ranks.items():
        pinned, ordered = np.searchsorted(ranks, [holding.pinned or 0, holding.ordered]).tolist()
        size, places = rows_in_page(format, table.lookup.dim), ranks[pinned:ordered]
        paged = in_pages(order[places], table.use, size - pinned % size, size, rounds)
        if paged is not None:
            order[places], by = paged, "co-access"
    return order, by


def in_pages(rows: Array, use: Use, first: int, size: int, rounds: int) -> Array | None:
    """`rows`, which come hottest first, as a page of `first` rows and then pages of `size`, the hotter first.

    None where pages cannot help: each holds one row, one holds all, or no two of the rows share a bag.
    """
    if size == 1 or len(rows) <= first:
        return None
    bags = _among(use.bags, rows)
    if not len(bags):
        return None
    counts = use.counts[np.searchsorted(use.rows, rows)]
    # Among rows that are equally hot, those that first met in one bag stay together. Past `MOST_ROWS`, that is all.
    met = np.full(len(rows), len(bags))
    np.minimum.at(met, bags.ids, bags.owners().astype(met.dtype))
    start = np.lexsort((met, -counts))
    count = len(rows) if len(rows) <= MOST_ROWS else MOST_ROWS - (MOST_ROWS - first) % size
    head, heat = start[:count], counts[start[:count]]
    pages = partition(_among(bags, head), heat * use.bag_share, first, size, rounds)

    page_heat = np.bincount(pages, heat)
    # A page that is not full keeps its place, or it would shift the others off theirs.
    if first < size:
        page_heat[0] = np.inf
    if (count - first) % size:
        page_heat[-1] = -np.inf
    start[:count] = head[np.lexsort((pages, -page_heat[pages]))]
    return rows[start]


def _among(bags: Bags, rows: Array) -> Bags:
    """The bags' ids that are in `rows`, once each, as their places there."""
    by_id = np.argsort(rows)
    # Looking ids up in their order is several times as fast.
    visit = np.argsort(bags.ids)
    ids = bags.ids[visit]
    places = by_id[np.searchsorted(rows[by_id], ids).clip(max=len(rows) - 1)]
    found = rows[places] == ids
    pairs = np.sort(bags.owners()[visit[found]].astype(np.int64) * len(rows) + places[found])
    owners, members = np.divmod(pairs[np.diff(pairs, prepend=-1) != 0], len(rows))
    return Bags.of(members, owners)
