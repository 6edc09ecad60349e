"""Reads the recipe's access log, and places the tables of the last graph, or of each rank's shards."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import onnx_ir as ir

from tensorsmith.compiler import out_of_core
from tensorsmith.compiler.data.access_log import AccessLog, Part, WindowLog, open_log
from tensorsmith.compiler.data.loading import reading
from tensorsmith.compiler.export.source import Source
from tensorsmith.compiler.recipe import Recipe, RecipeFile
from tensorsmith.compiler.stages import choose_passes
from tensorsmith.dialect.table_formats import ROW_FORMATS, row_bytes
from tensorsmith.dialect.table_order import tags_in_runs
from tensorsmith.errors import DataError
from tensorsmith.graph.builder import tensor_of
from tensorsmith.graph.checking import prune
from tensorsmith.graph.files import weight_bytes
from tensorsmith.passes import split as splits
from tensorsmith.passes.place_tables import Ask, PlacementLog, Use, place_tables
from tensorsmith.passes.place_tables.counting import BatchError, UseCounter, readers
from tensorsmith.passes.place_tables.placing import check_placing, nothing_to_place
from tensorsmith.passes.quantize_tables import QuantizeTables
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
    recipe, passes = file.recipe, file.recipe.passes
    if passes.place_tables is None:
        return Logged()
    if not readers(model.graph) and not (recipe.adapters and recipe.adapters.router):
        raise nothing_to_place()
    final = not (passes.quantize_tables or passes.split or recipe.adapters)
    if final:
        # The minimum needs no map, and so no log.
        check_placing([[model]], _ask(recipe, Logged()))
    name, logged = passes.place_tables.access_log, Logged()
    if name is not None:
        logged = _count(file, file.resolve(name), model, source, signature, progress)
    memory = passes.place_tables.memory
    if memory and not final and _foreseeable(recipe, source, logged) and memory < _ample(model, logged):
        with progress.stage("Check place_tables.memory"):
            check_placing(_rehearse(recipe, model, signature, logged), _ask(recipe, logged))
    return logged


def _foreseeable(recipe: Recipe, source: Source, logged: Logged) -> bool:
    """Whether each process's tables follow from `quantize_tables`, `split.tables` and the log alone."""
    if recipe.adapters or "quantize_tables" in recipe.passes.searched:
        return False
    if (asked := recipe.passes.split) is None:
        return True
    balanced_by_data = not logged.use and (recipe.data.calibration or recipe.data.validation)
    return not (asked.tensor or asked.expert or asked.pipeline or source.decoder or balanced_by_data)


def _ample(model: ir.Model, logged: Logged) -> int:
    """More than the minimum of any precision or split. A rehearsal reads every table, so a sound budget skips it."""
    total = 0
    for lookup, *_ in readers(model.graph).values():
        seen = len(logged.use[lookup.name].rows) if lookup.name in logged.use else 0
        # Buffers, a shard of the cache, the keys, and the map of a `by_use` table.
        total += (32 << 10) + 64 * lookup.dim + (lookup.rows * lookup.dim >> 17) + lookup.rows // 4 + 8 * seen
    return total


def _rehearse(recipe: Recipe, model: ir.Model, signature: Signature, logged: Logged) -> list[list[ir.Model]]:
    """The graphs of each process, with tables of their final sizes. These are lazy, so none is encoded."""
    for each in choose_passes(recipe, logged.use)[1]:
        if isinstance(each, QuantizeTables):
            model = each(model).model
    if recipe.passes.split is None:
        return [[model]]
    ask = splits.Ask(tables=recipe.passes.split.tables or 1)
    return _by_rank(splits.split(model, ask, signature=signature, decoder=None, use=logged.use))


def _by_rank(split: Split) -> list[list[ir.Model]]:
    ranks = range(len(split.record.ranks))
    return [[split.shards[n] for n in split.record.shards_of(rank).values()] for rank in ranks]


def _count(
    file: RecipeFile, path: Path, model: ir.Model, source: Source, signature: Signature, progress: Progress
) -> Logged:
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
        processes = _by_rank(split)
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
