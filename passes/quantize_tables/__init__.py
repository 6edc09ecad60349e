"""`quantize_tables`: stores each embedding table in a precision of its own."""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import onnx_ir as ir

from tensorsmith.dialect import embedding_bag
from tensorsmith.dialect.table_formats import TableFormat, row_layout
from tensorsmith.dialect.weight_formats import WeightFormat
from tensorsmith.errors import RecipeError
from tensorsmith.graph import builder
from tensorsmith.graph.builder import Builder, tensor_of
from tensorsmith.graph.tensors import cast, dims, map_rows
from tensorsmith.passes import naming, ranges
from tensorsmith.passes.base import LossyPass, PassLog, Stored
from tensorsmith.passes.place_tables.counting import readers
from tensorsmith.passes.place_tables.use import Use
from tensorsmith.passes.quantize.layers import WAS_TIED
from tensorsmith.passes.quantize_tables.by_use import Breakdown, Demand, choose_mixes, least_bytes
from tensorsmith.passes.quantize_tables.decoding import relative_error
from tensorsmith.passes.quantize_tables.mixing import MixedTable, measure
from tensorsmith.passes.quantize_tables.rows import encode

KEY = ("passes", "quantize_tables")
WIDER = {"int2": "int4", "int4": "int8", "int8": "fp16", "fp16": "fp16+int8", "fp16+int8": "fp32"}
WIDTH_ORDER = ("by_use", *WIDER, "fp32")

RATIO = 8
SPARE = 0.005
"""The share of the `by_use` budget that is left for the headers of a split's slices."""
ALLOWANCE = 1.25
"""Where `RATIO` is out of reach, tables get this many times their least size, so that hot rows are still wider."""

TiedPrecisions = Callable[[ir.Model], Mapping[ir.Value, WeightFormat]]


@dataclass(frozen=True)
class TablePlan:
    default: TableFormat
    tables: Mapping[str, TableFormat]
    ratio: float | None = None
    """How many times smaller than fp32 the `by_use` tables are together. None is `RATIO`, as far as it can be had."""


@dataclass
class TablesLog(PassLog):
    by_use: list[Breakdown] = field(default_factory=list)


class QuantizeTables(LossyPass):
    name = "quantize_tables"
    unit = "table"

    def __init__(
        self,
        plan: TablePlan,
        tied_precisions: TiedPrecisions | None = None,
        use: Mapping[str, Use] | None = None,
    ) -> None:
        """`tied_precisions` tells what a later `quantize` does with each table that is also a layer's weight.

        `use` is what the access log says, by a table's name. It is read when the pass runs.
        """
        super().__init__()
        self.plan = plan
        self.tied_precisions = tied_precisions
        self.use: Mapping[str, Use] = {} if use is None else use
        self._mixed: dict[str, MixedTable] = {}
        """A restricted copy inherits these, so blame tries the very rows that failed, and encodes none again."""

    def check_names(self, model: ir.Model) -> None:
        names = {name: None for table_names in _tables(model).values() for name in table_names}
        naming.require_matches(self.plan.tables, list(names), "table", (*KEY, "tables"))
        if self.plan.ratio and "by_use" not in (self.plan.default, *self.plan.tables.values()):
            raise RecipeError(
                "ratio sets the size of by_use tables, and there is none. Write default: by_use, or remove ratio",
                key=(*KEY, "ratio"),
            )

    def remedy(self, harmful: Sequence[Stored]) -> str:
        entries = ", ".join(
            f"{json.dumps(table.name)}: {WIDER.get(table.precision, 'int8')}" for table in harmful
        )
        widen = f"Widen it with `quantize_tables: {{tables: {{{entries}}}}}`, or wider still"
        if all(table.precision != "by_use" for table in harmful):
            return widen
        lower = max(1, math.floor((self.plan.ratio or RATIO) / 2))
        return (
            f"{widen}, or give `by_use` more room with `quantize_tables: {{ratio: {lower}}}`. Rows that the access "
            "log seldom reads are the narrowest, so the log and `data.validation` should both be real traffic"
        )

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        result = super().call(model)
        for mixed in self._mixed.values() if self.only is None else ():
            mixed.offer_parts(Builder(result.model.graph))
        return result

    def rewrite(self, model: ir.Model) -> None:
        self.log = log = TablesLog(self.name)
        narrowed: dict[ir.Value, tuple[ir.Value, TableFormat]] = {}
        tied = self.tied_precisions(model) if self.tied_precisions else {}
        tables = _tables(model)
        formats = {
            table: self._choose(names, tensor_of(table))
            for table, names in tables.items()
            if self.only is None or names[0] in self.only
            if not (table in tied and self._shares(names, tied[table]))
        }
        if self.only is None or not self._mixed:
            self._mixed = self._mix(
                model, {t: tables[t] for t, format in formats.items() if format == "by_use"}
            )
        for table, format in formats.items():
            names, tensor = tables[table], tensor_of(table)
            stored: ir.TensorProtocol
            if format == "by_use":
                stored, breakdown = self._mixed[names[0]].tensor, self._mixed[names[0]].mix.breakdown
                size = breakdown.stored_bytes
                log.by_use.append(breakdown)
            else:
                stored = narrow_table(tensor, format)
                size = stored.nbytes
            measured = format != "fp32" and self.only is None
            error = relative_error(tensor, stored, format) if measured else None
            self.log.stored.append(Stored(names[0], format, tensor.nbytes, size, error))
            if format == "fp32" and tied.get(table, "fp32") == "fp32":
                continue
            narrowed[table] = Builder(model.graph).weight(f"{table.name}.{format}", stored), format
            self.log.applied[f"{format} tables"] += 1
            if format != "fp32" and size >= tensor.nbytes:
                self.log.notes.append(
                    f"{names[0]} has rows so short that {format}, with its scales, saves nothing"
                )
            if not all(map(embedding_bag.matches, table.consumers())):
                table.metadata_props[WAS_TIED] = names[0]
                self.log.notes.append(
                    f"{names[0]} is tied to a layer, which keeps a copy in its own precision. To store them once, "
                    "leave the table to `quantize`"
                )

        for node in [node for node in model.graph if embedding_bag.matches(node)]:
            lookups = [
                replace(each, table=narrowed[each.table][0], format=narrowed[each.table][1])
                if each.table in narrowed
                else each
                for each in embedding_bag.read(node)
            ]
            builder.replace_node(node, embedding_bag.write(Builder.before(node), lookups))

    def _choose(self, names: list[str], tensor: ir.TensorProtocol) -> TableFormat:
        if self.only is not None and names[0] in self._mixed:
            return "by_use"
        wanted = naming.choose(self.plan.tables, names, self.plan.default)
        if wanted == "by_use" and not any(name in self.use for name in names):
            reason = "kept wider, in int8: the access log does not show which of its rows are read"
            self.log.decline("by_use table", names[0], reason)
            wanted = "int8"
        return self._widen_to_fit(names[0], tensor, wanted)

    def _mix(self, model: ir.Model, tables: Mapping[ir.Value, list[str]]) -> dict[str, MixedTable]:
        if not tables:
            return {}
        lookups = readers(model.graph)
        demands = [
            measure(names[0], lookups[table], next(self.use[name] for name in names if name in self.use))
            for table, names in tables.items()
        ]
        mixes = choose_mixes(demands, self._budget(demands))
        return {
            mix.breakdown.name: MixedTable(tensor_of(table), mix)
            for table, mix in zip(tables, mixes, strict=True)
        }

    def _budget(self, demands: Sequence[Demand]) -> float:
        whole, least = sum(4 * each.rows * each.dim for each in demands), least_bytes(demands)
        ratio = self.plan.ratio or RATIO
        if least <= whole / ratio:
            return max(least, (1 - SPARE) * whole / ratio)
        reason = (
            "rows are too short or too few: in the narrowest format, with scales, maps and checksums, these tables "
            f"are only {math.floor(100 * whole / least) / 100:g} times smaller than fp32"
        )
        if self.plan.ratio:
            raise RecipeError(
                f"a ratio of {ratio:g} is out of reach, since {reason}. Ask for less, or remove the key",
                key=(*KEY, "ratio"),
            )
        self.log.decline(
            f"by_use tables {ratio} times smaller",
            ", ".join(each.name for each in demands),
            f"kept wider, since {reason}. Hot rows get up to {ALLOWANCE - 1:.0%} more. `ratio` sets another size",
        )
        return ALLOWANCE * least

    def _shares(self, names: list[str], precision: WeightFormat) -> bool:
        """Whether a tied table reads its layer's weight, stored in `precision`, or needs a copy of its own."""
        asked = naming.choose(self.plan.tables, names, self.plan.default)
        if any(naming.covers(pattern, name) for pattern in self.plan.tables for name in names):
            shares = asked == precision
        else:
            # A default of fp32 asks for nothing. A copy that is no wider would cost bytes and gain nothing.
            width = WIDTH_ORDER.index("int8" if precision == "fp8" else precision)
            shares = asked == "fp32" or WIDTH_ORDER.index(asked) <= width
        if shares and asked != "fp32" and precision != "fp32":
            self.log.applied["tied tables left to quantize"] += 1
        if shares and asked not in (precision, "fp32"):
            reason = (
                f"it is tied to a layer that `quantize` keeps in {precision}, and shares that one copy. "
                "Name it under `tables` for a copy of its own"
            )
            self.log.decline(f"{asked} table", names[0], reason)
        return shares

    def _widen_to_fit(self, name: str, tensor: ir.TensorProtocol, wanted: TableFormat) -> TableFormat:
        if wanted == "fp32":
            return wanted
        largest = ranges.peak(tensor)
        format: TableFormat = "fp32"
        reason = ranges.why_not_finite(largest)
        if reason is None and wanted != "int8":
            # All the other formats hold fp16 values or fp16 scales.
            reason = ranges.why_not_fp16(largest)
            format = "int8" if wanted in ("int4", "int2", "by_use") else "fp32"
        if reason is None:
            return wanted
        self.log.decline(f"{wanted} table", name, f"kept wider, in {format}: {reason}")
        return format


def _tables(model: ir.Model) -> dict[ir.Value, list[str]]:
    """Each float32 table with all its names."""
    tables: dict[ir.Value, dict[str, None]] = {}
    for node in filter(embedding_bag.matches, model.graph):
        for lookup in embedding_bag.read(node):
            if lookup.format == "fp32":
                tables.setdefault(lookup.table, {}).update(
                    dict.fromkeys([lookup.name, *naming.aliases(lookup.table)])
                )
    return {table: list(names) for table, names in tables.items()}


def narrow_table(tensor: ir.TensorProtocol, format: TableFormat) -> ir.TensorProtocol:
    if format == "fp32" or format == "fp16":
        return cast(tensor, ir.DataType.FLOAT if format == "fp32" else ir.DataType.FLOAT16)
    row_bytes = row_layout(format, dims(tensor)[1]).itemsize
    return map_rows(tensor, lambda rows: encode(rows, format), ir.DataType.UINT8, [row_bytes])
