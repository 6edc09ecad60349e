"""Decides every table's layout, and then wraps its tensor in it. It runs last, on a model or on its shards."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

import onnx_ir as ir

from tensorsmith.dialect import embedding_bag, weight_rows
from tensorsmith.dialect.table_layout import Layout, PlacedTensor
from tensorsmith.errors import RecipeError
from tensorsmith.graph.builder import tensor_of
from tensorsmith.passes.place_tables import curves
from tensorsmith.passes.place_tables.budget import Budget, minimum, resident
from tensorsmith.passes.place_tables.counting import readers
from tensorsmith.passes.place_tables.interleaving import Timer, choose_layouts
from tensorsmith.passes.place_tables.loads import loads
from tensorsmith.passes.place_tables.order import order_rows, rounds_for
from tensorsmith.passes.place_tables.placement import Placement, PlacementLog
from tensorsmith.passes.place_tables.table import Option, Table
from tensorsmith.passes.place_tables.use import SEED, Use
from tensorsmith.units import format_bytes

NAME = "place_tables"
KEY = ("passes", NAME)
TIED = (
    "a layer reads all of it too, so it stays in memory with that layer, outside the budget. Name it under "
    "`quantize_tables.tables` for a copy of its own"
)
NONE_PINNED = (
    "only pinned rows are cut into strips, and no wide row is pinned. Give `access_log`, or more `memory`"
)
NEVER_READ = "the access log never looks it up, or only for padding"


@dataclass(frozen=True)
class Ask:
    memory: int | None = None
    layout: Literal["auto", "rows", "interleaved"] = "rows"
    use: Mapping[str, Use] = field(default_factory=dict)
    uncounted: Mapping[str, str] = field(default_factory=dict)
    """Why the log says nothing of a table, by its name."""
    timer: Timer | None = None
    """For `auto`. None where no target has the native kernel, which alone can interleave."""


def place_tables(processes: Sequence[Sequence[ir.Model]], ask: Ask) -> PlacementLog:
    """Changes the graphs in place. Each process runs some of them, and has `ask.memory` for their tables."""
    log = PlacementLog(NAME, memory=ask.memory)
    tables = _survey(processes, ask, log)
    if ask.layout == "auto" and ask.timer:
        choose_layouts(tables, ask.memory, ask.timer, log)
    budgets = [Budget(own) for own in tables]
    chosen = [budget.divide(ask.memory) for budget in budgets]
    rounds = rounds_for(sum(len(table.use.bags.ids) for own in tables for table in own))
    for rank, (budget, options) in enumerate(zip(budgets, chosen, strict=True)):
        for table, option, tried in zip(budget.tables, options, budget.options, strict=True):
            log.tables.append(_place(table, option, tried, rounds, rank if len(processes) > 1 else None, log))
    log.resident_bytes = max(map(resident, chosen))
    log.hit_rate = curves.hit_rate(budgets, chosen)
    log.curve = curves.overall_curve(budgets, max(map(minimum, tables)), ask.memory)
    if ask.memory:
        expected = f", and hold about {log.hit_rate:.1%} of the log's later lookups" if log.hit_rate else ""
        log.notes.append(
            f"Tables add at most {format_bytes(log.resident_bytes)} to {'a rank' if tables[1:] else 'the process'}, "
            f"of {format_bytes(ask.memory)} allowed{expected}"
        )
    return log


def check_placing(processes: Sequence[Sequence[ir.Model]], ask: Ask) -> None:
    """Raises what `place_tables` would, for graphs whose tables have their final formats and rows."""
    _survey(processes, ask, PlacementLog(NAME))


def nothing_to_place(reasons: str = "") -> RecipeError:
    return RecipeError(
        f"the pass {NAME} changes nothing: the model has no embedding table that it may place{reasons}. "
        "Remove it from the recipe",
        key=KEY,
    )


def _survey(processes: Sequence[Sequence[ir.Model]], ask: Ask, log: PlacementLog) -> list[list[Table]]:
    tables = [[table for model in models for table in _find(model, ask, log)] for models in processes]
    if not any(tables):
        raise nothing_to_place("".join(f"; {each.where}: {each.reason}" for each in log.declined[:3]))
    log.minimum = max(map(minimum, tables))
    if ask.memory is not None and ask.memory < log.minimum:
        whose = "each rank's tables need" if len(processes) > 1 else "the tables need"
        raise RecipeError(
            f"place_tables.memory is too small: the minimum is {log.minimum} bytes ({format_bytes(log.minimum)}), "
            f"which {whose} for their maps, checksums and smallest caches. Set memory: {log.minimum} or more",
            key=(*KEY, "memory"),
        )
    return tables


def _find(model: ir.Model, ask: Ask, log: PlacementLog) -> list[Table]:
    for node in filter(weight_rows.matches, model.graph):
        log.decline("placed table", weight_rows.read(node).lookup.name, TIED)
    tables = []
    found = list(readers(model.graph).values())
    for (lookup, *_), load in zip(found, loads(found, ask.use), strict=True):
        if lookup.table.is_graph_output() or not all(map(embedding_bag.matches, lookup.table.consumers())):
            log.decline("placed table", lookup.name, TIED)
            continue
        if not lookup.held_rows:
            continue
        use = ask.use.get(lookup.name)
        if use is None and (ask.use or ask.uncounted):
            reason = ask.uncounted.get(lookup.name, "it is the router's, and the log is counted without it")
            log.decline("ordered table", lookup.name, reason)
            if ask.memory is None:
                continue
        if use is not None and not use.lookups:
            log.decline("ordered table", lookup.name, NEVER_READ)
        use = use and use.within(lookup.first_row, lookup.held_rows)
        table = Table(lookup, use, use.lookups if use else load * lookup.held_rows / lookup.rows)
        table.interleaved = ask.layout == "interleaved" and bool(table.wide_formats)
        if ask.layout == "interleaved" and not table.interleaved:
            reason = (
                "only rows of 256 bytes or more, whose values number a multiple of 16, are cut into strips"
            )
            log.decline("interleaved table", lookup.name, reason)
        tables.append(table)
    return tables


def _place(
    table: Table, option: Option, tried: Sequence[Option], rounds: int, rank: int | None, log: PlacementLog
) -> Placement:
    lookup, holding = table.lookup, option.holding
    order, by = order_rows(table, holding, rounds)
    sections = table.geometry(holding).sections
    if table.interleaved and not any(each.interleaved and each.pinned for each in sections):
        log.decline("interleaved table", lookup.name, NONE_PINNED)
        table.interleaved = False
    layout = Layout(order, holding.pinned, holding.cached, table.interleaved)
    lookup.table.const_value = PlacedTensor(tensor_of(lookup.table), layout)

    log.applied["tiered tables" if layout.tiered else "resident tables"] += 1
    if len(order):
        log.applied[f"tables in {by} order"] += 1
    elif len(table.hottest):
        reason = "the budget leaves no room for its map of ids. Raise `memory`"
        log.decline("ordered table", lookup.name, reason)
    if table.interleaved:
        log.applied["interleaved tables"] += 1
    if by == "co-access" and table.use.bag_share < 1:
        note = (
            f"{lookup.name}: every lookup was counted, and pages were learned from {table.use.bag_share:.1%} of the "
            f"log's samples, drawn with seed {SEED}"
        )
        log.notes += [note] * (note not in log.notes)
    return Placement(
        name=lookup.name,
        rank=rank,
        first_row=lookup.first_row,
        rows=table.rows,
        format=lookup.format,
        file_bytes=table.geometry(holding).stored_bytes,
        resident_bytes=option.bytes,
        order=by,
        ordered_rows=len(order),
        pinned_rows=holding.pinned,
        cached_rows=holding.cached,
        layout="interleaved" if table.interleaved else "rows",
        lookups=table.use.lookups,
        seen_rows=len(table.hottest),
        hit_rate=round(option.hit_rate, 4) if table.model.known else None,
        curve=curves.table_curve(tried) if table.model.known else [],
    )
