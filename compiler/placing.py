"""Reads the recipe's access log, and places the tables of the last graph, or of each rank's shards."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

import numpy as np
import onnx_ir as ir

from tensorsmith.compiler import out_of_core
from tensorsmith.compiler.data.access_log import AccessLog, Part, WindowLog, open_log
from tensorsmith.compiler.data.loading import reading
from tensorsmith.compiler.export.source import Source
from tensorsmith.compiler.recipe import Recipe, RecipeFile
from tensorsmith.dialect.table_formats import ROW_FORMATS, row_bytes
from tensorsmith.dialect.table_order import tags_in_runs
from tensorsmith.errors import DataError
from tensorsmith.graph.builder import tensor_of
from tensorsmith.graph.checking import prune
from tensorsmith.graph.files import weight_bytes
from tensorsmith.passes.place_tables import Ask, PlacementLog, Use, place_tables
from tensorsmith.passes.place_tables.counting import BatchError, UseCounter, readers
from tensorsmith.passes.place_tables.placing import check_placing, nothing_to_place
from tensorsmith.passes.split import Split
from tensorsmith.progress import Progress
from tensorsmith.runtime.tables.timing import time_layouts
from tensorsmith.signature import Signature
from tensorsmith.units import format_bytes

ONNX_UNBOUNDED = (
    "The onnx target cannot bound memory: standard operators hold each table whole. place_tables.memory applies "
    "to the other targets"
)
NO_TABLE = (
    "it is indexed, but is no embedding table, so its {} stay in memory, outside the budget. A table is a matrix "
    "of floats that is looked up outside any loop, as by nn.Embedding"
)


@dataclass(frozen=True)
class Logged:
    """What the access log says. It is empty where the recipe has none."""

    use: dict[str, Use] = field(default_factory=dict)
    uncounted: dict[str, str] = field(default_factory=dict)
    hashes: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


def read_log(
    file: RecipeFile, model: ir.Model, source: Source, signature: Signature, progress: Progress
) -> Logged:
    """Also refuses now what can be told of the placement, before the source runs and weights are encoded."""
    passes = file.recipe.passes
    if passes.place_tables is None:
        return Logged()
    if not readers(model.graph) and not (file.recipe.adapters and file.recipe.adapters.router):
        raise nothing_to_place()
    if not (passes.quantize_tables or passes.split or file.recipe.adapters):
        # The minimum needs no map, and so no log.
        check_placing(model, _ask(file.recipe, Logged()))
    if passes.place_tables.access_log is None:
        return Logged()

    path = file.resolve(passes.place_tables.access_log)
    counter = UseCounter(model, signature.batch_name(), one_sample=source.decoder is not None)
    with reading(path), progress.stage("Read the access log", 1) as advance:
        log: AccessLog
        if source.decoder:
            log = WindowLog(path, source.decoder.vocabulary, source.decoder.context, source.text_files)
        else:
            log = open_log(path, signature, source.preprocessing, counter.inputs, counter.shapes_only)
        done = 0.0
        for part in log.parts():
            try:
                counter.add(part.batch, part.start, part.end)
            except BatchError as error:
                row = _failing_row(counter, part) if error.row is None else error.row
                raise DataError(f"{part.file}: row {part.first_row + row}: {error}") from None
            advance(part.end - done)
            done = part.end
        digest = log.digest(path)
    if not log.count:
        raise DataError(f"{path} has no rows. An access log needs at least one")
    name, use = file.portable(path), counter.finish()
    lookups = sum(each.lookups for each in set(use.values()))
    notes = [f"The access log has {lookups:,} lookups in {log.count:,} {log.noun} of {name}, all counted"]
    return Logged(use, counter.uncounted, {name: digest}, notes + [f"{name}: {note}" for note in log.notes])


def _failing_row(counter: UseCounter, part: Part) -> int:
    """The first row from which ids cannot be computed, where rows can be tried apart."""
    if part.signature is None:
        return 0
    low, high = 0, part.signature.count_rows(part.batch)
    while high - low > 1:
        middle = (low + high) // 2
        try:
            counter.evaluate(part.signature.take_rows(part.batch, np.arange(low, middle)))
            low = middle
        except BatchError:
            high = middle
    return low


def place(
    recipe: Recipe, model: ir.Model, split: Split | None, logged: Logged, progress: Progress
) -> tuple[ir.Model, PlacementLog | None]:
    """The graph to build. A split's shards are changed in place instead."""
    if recipe.passes.place_tables is None:
        return model, None
    if split:
        ranks = range(len(split.record.ranks))
        processes = [[split.shards[n] for n in split.record.shards_of(rank).values()] for rank in ranks]
    else:
        model = model.clone()
        prune(model)
        processes = [[model]]
    ask = _ask(recipe, logged)
    with progress.stage("Pass: place_tables"):
        log = place_tables(processes, ask)
    for name, size in _other_gathered(model).items():
        log.decline("placed table", name, NO_TABLE.format(format_bytes(size)))
    if ask.memory and "onnx" in recipe.targets:
        log.notes.append(ONNX_UNBOUNDED)
    for entry in log.declined:
        progress.note(f"{log.name} declined {entry.action} for {entry.where}: {entry.reason}")
    for note in log.notes:
        progress.note(note)
    return model, replace(log, notes=logged.notes + log.notes)


def bytes_to_write(model: ir.Model) -> int:
    """Its weights, without the padding that `by_use` rows have between passes."""
    total = weight_bytes(model)
    for table, (lookup, *_) in readers(model.graph).items():
        if lookup.format == "by_use":
            sizes = np.array([row_bytes(format, lookup.dim) for format in ROW_FORMATS])
            tensor = tensor_of(table)
            total += sum(int(sizes[tags].sum()) for tags in tags_in_runs(tensor)) - tensor.nbytes
    return total


def _other_gathered(model: ir.Model) -> dict[str, int]:
    """The bytes of each large weight that a user would call a table, and that no lookup of ours reads."""
    tables = readers(model.graph)
    return {
        str(value.name): tensor.nbytes
        for value, tensor in out_of_core.gathered_weights(model).items()
        if value.uses() and value not in tables and tensor.nbytes >= out_of_core.SMALLEST_BYTES
    }


def _ask(recipe: Recipe, logged: Logged) -> Ask:
    asked = recipe.passes.place_tables
    if asked is None:
        return Ask()
    timer = time_layouts if "cpu" in recipe.targets or asked.memory else None
    return Ask(asked.memory, asked.layout, logged.use, logged.uncounted, timer)
