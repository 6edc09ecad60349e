"""`layout: auto`: interleaves a table's wide rows only where its own bags pool clearly faster that way."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from tensorsmith.dialect.table_formats import TableFormat
from tensorsmith.passes.base import PassLog
from tensorsmith.passes.place_tables.budget import minimum
from tensorsmith.passes.place_tables.loads import TYPICAL_LENGTH
from tensorsmith.passes.place_tables.table import Table
from tensorsmith.passes.place_tables.use import SEED
from tensorsmith.signature import Array

CLEAR_GAIN = 1.15
TIMED_IDS = 1 << 15

Timer = Callable[[TableFormat, int, Array, Array], Mapping[str, float]]
"""From a format, a width, and bags as positions and offsets, to the seconds for `rows` and for `interleaved`."""


def choose_layouts(
    processes: Sequence[Sequence[Table]], memory: int | None, timer: Timer, log: PassLog
) -> None:
    """Tables of one format and width share the measurement of the busiest."""
    alike: dict[tuple[TableFormat, int], list[Table]] = {}
    for table in sorted((each for own in processes for each in own), key=lambda each: -each.load):
        # Without a log, a table that does not fit has no pinned rows to lay out.
        pins = len(table.hottest) or memory is None or table.whole()[0].bytes <= memory
        if table.wide_formats and pins:
            alike.setdefault((table.wide_formats[0], table.lookup.dim), []).append(table)
    for (format, dim), tables in alike.items():
        seconds = timer(format, dim, *_trial_bags(tables[0]))
        plain, interleaved = seconds["rows"], seconds["interleaved"]
        verdict = f"which is short of the {CLEAR_GAIN} times that is a clear gain, so they stay in rows"
        if plain > CLEAR_GAIN * interleaved:
            verdict = "so they are interleaved"
            for table in tables:
                table.interleaved = True
            if memory is not None and max(map(minimum, processes)) > memory:
                verdict = "but the budget has no room for the padding, so they stay in rows"
                for table in tables:
                    table.interleaved = False
        log.notes.append(
            f"For {format} rows of {dim} values, bags of {tables[0].lookup.name} took {plain * 1e3:.3g} ms in rows "
            f"and {interleaved * 1e3:.3g} ms interleaved, {verdict}"
        )


def _trial_bags(table: Table) -> tuple[Array, Array]:
    """The log's first bags, with rows numbered by their heat. Where it has none, bags are drawn."""
    use, random = table.use, np.random.default_rng(SEED)
    if len(use.bags):
        bounds = use.bags.bounds[: 1 + max(1, int(np.searchsorted(use.bags.bounds[:-1], TIMED_IDS)))]
        ranks = np.argsort(table.hottest)
        return ranks[np.searchsorted(use.rows, use.bags.ids[: bounds[-1]])], bounds[:-1]
    if use.lookups:
        drawn = random.choice(len(use.rows), TIMED_IDS, p=np.sort(use.counts)[::-1] / use.lookups)
        return drawn, np.arange(TIMED_IDS)
    length = 1 if table.lookup.pooling == "none" else TYPICAL_LENGTH
    return random.integers(0, table.rows, TIMED_IDS), np.arange(0, TIMED_IDS, length)
