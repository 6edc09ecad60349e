"""Finds the rows that batches of inputs read, by running the part of the graph that computes the ids."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

import numpy as np
import onnx_ir as ir
from onnx.reference import ReferenceEvaluator

from tensorsmith.dialect import embedding_bag
from tensorsmith.dialect.embedding_bag import Lookup
from tensorsmith.errors import InputError
from tensorsmith.graph.builder import has_subgraph, tensor_of
from tensorsmith.graph.extraction import behind, extract
from tensorsmith.passes.place_tables.tally import Tally
from tensorsmith.passes.place_tables.use import Bags, Use
from tensorsmith.passes.recognise.ids import source_inputs
from tensorsmith.signature import Array, Batch
from tensorsmith.units import format_bytes

LOADED_BYTES = 256 << 20
"""Ids are not computed here from more weights than this."""
BAG_IDS = 1 << 23
"""About how many ids, over all tables, are kept in their bags for partitioning."""
LEARNED = 0.8
"""The share of a log, from its start, that is not held out when hit rates are estimated."""


class BatchError(InputError):
    """A batch's ids cannot be looked up. The caller knows which file it came from."""

    def __init__(self, message: str, row: int | None = None) -> None:
        super().__init__(message)
        self.row = row


def readers(graph: ir.Graph) -> dict[ir.Value, list[Lookup]]:
    """Each table with its lookups."""
    found: dict[ir.Value, list[Lookup]] = {}
    for node in filter(embedding_bag.matches, graph):
        for lookup in embedding_bag.read(node):
            found.setdefault(lookup.table, []).append(lookup)
    return found


def count_use(model: ir.Model, batches: Iterable[Batch]) -> dict[str, Use]:
    counter = UseCounter(model)
    for batch in batches:
        counter.add(batch)
    return counter.finish()


class UseCounter:
    def __init__(self, model: ir.Model, batch_axis: str | None = None, *, one_sample: bool = False) -> None:
        """`batch_axis` names the axis that counts samples. With `one_sample`, each batch is one."""
        self._batch_axis, self._one_sample = batch_axis, one_sample
        self.uncounted: dict[str, str] = {}
        """Why, for the name of each table that is left out."""
        self._tables: list[list[Lookup]] = []
        for lookups in readers(model.graph).values():
            if reason := _obstacle(model, _needs(lookups)):
                self.uncounted |= {each.name: reason for each in lookups}
            else:
                self._tables.append(lookups)
        pooled = [len(lookups) > 1 or one_sample or _has_bags(lookups[0]) for lookups in self._tables]
        self._tallies = [Tally(BAG_IDS // max(1, sum(pooled))) for _ in self._tables]

        self._wanted = _needs([each for lookups in self._tables for each in lookups])
        part = extract(model, [], self._wanted)
        self._evaluator = ReferenceEvaluator(ir.to_proto(part))
        self.inputs = [str(value.name) for value in part.graph.inputs if not value.is_initializer()]
        """Those that a batch must hold."""
        sources = {name for value in self._wanted for name in source_inputs(value).split(", ")}
        self.shapes_only = [name for name in self.inputs if name not in sources]
        """Those of them whose values are not read."""

    def add(self, batch: Batch, start: float = 0.0, end: float = 0.0) -> None:
        """`batch` is the part of the log from `start` to `end`, as shares of it."""
        found = self.evaluate(batch)
        learned = np.clip((LEARNED - start) / (end - start), 0, 1) if end > start else start < LEARNED
        for lookups, tally in zip(self._tables, self._tallies, strict=True):
            # Lookups that see as many samples see the same ones.
            alike: dict[int, list[tuple[Array, Array]]] = {}
            for lookup in lookups:
                ids, owners, samples = self._read(lookup, found)
                alike.setdefault(samples, []).append((ids, owners))
            merged = [(*_by_sample(parts), samples) for samples, parts in alike.items()]
            cuts = [np.searchsorted(owners, math.ceil(learned * samples)) for _, owners, samples in merged]
            for (ids, owners, _), cut in zip(merged, cuts, strict=True):
                tally.count(ids[:cut], held_out=False)
                tally.collect(Bags.of(ids, owners))
            for (ids, _, _), cut in zip(merged, cuts, strict=True):
                tally.count(ids[cut:], held_out=True)

    def finish(self) -> dict[str, Use]:
        """A table's use under each of its names."""
        uses = [tally.finish() for tally in self._tallies]
        return {each.name: use for lookups, use in zip(self._tables, uses, strict=True) for each in lookups}

    def evaluate(self, batch: Batch) -> dict[ir.Value, Array]:
        try:
            with np.errstate(all="ignore"):
                results = self._evaluator.run(None, {name: batch[name] for name in self.inputs})
        except (IndexError, ValueError, TypeError, RuntimeError) as error:
            cause = str(error.__cause__ or error).partition("\n")[0][:200]
            raise BatchError(f"the model cannot compute its ids from these inputs: {cause}") from None
        return dict(zip(self._wanted, map(np.asarray, results), strict=True))

    def _read(self, lookup: Lookup, found: dict[ir.Value, Array]) -> tuple[Array, Array, int]:
        """The rows that it reads, the sample of each, and the number of samples."""
        ids = found[lookup.ids]
        if self._one_sample or ids.ndim == 0 or (ids.ndim == 1 and _pools_all(lookup)):
            sizes = np.array([ids.size])
        elif lookup.offsets is not None:
            starts = found[lookup.offsets].ravel()[: -1 if lookup.last_offset else None]
            sizes = np.diff(starts, append=ids.size)
            if (sizes < 0).any() or sizes.sum() != ids.size:
                raise BatchError(
                    f"the offsets of table {lookup.name!r} do not cut its {ids.size} ids into bags. They start "
                    "at 0 and never decrease",
                    int(np.argmax(sizes < 0)),
                )
        else:
            axes = [str(size) for size in lookup.ids.shape or ()]
            ids = np.moveaxis(ids, axes.index(self._batch_axis) if self._batch_axis in axes else 0, 0)
            sizes = np.full(len(ids), math.prod(ids.shape[1:]))
        ids, owners = ids.ravel().astype(np.int64), np.repeat(np.arange(len(sizes)), sizes)
        if (wrong := (ids < 0) | (ids >= lookup.rows)).any():
            at = int(np.argmax(wrong))
            origin = source_inputs(lookup.ids) or "the shapes of the inputs"
            raise BatchError(
                f"table {lookup.name!r} gets an id out of range from {origin}: {ids[at]}. Valid ids are 0 to "
                f"{lookup.rows - 1} (a table of {lookup.rows} rows)",
                int(owners[at]),
            )
        if lookup.pooling != "none" and lookup.padding >= 0:
            read = ids != lookup.padding
            ids, owners = ids[read], owners[read]
        return ids, owners, len(sizes)


def _pools_all(lookup: Lookup) -> bool:
    return lookup.pooling != "none" and lookup.offsets is None


def _has_bags(lookup: Lookup) -> bool:
    return lookup.pooling != "none" or lookup.ids.shape is None or len(lookup.ids.shape) > 1


def _by_sample(parts: Sequence[tuple[Array, Array]]) -> tuple[Array, Array]:
    if len(parts) == 1:
        return parts[0]
    ids, owners = (np.concatenate(each) for each in zip(*parts, strict=True))
    order = np.argsort(owners, kind="stable")
    return ids[order], owners[order]


def _needs(lookups: Sequence[Lookup]) -> list[ir.Value]:
    values = (value for each in lookups for value in (each.ids, each.offsets) if value is not None)
    return list(dict.fromkeys(values))


def _obstacle(model: ir.Model, wanted: Sequence[ir.Value]) -> str | None:
    needed = behind(wanted)
    nodes = {node for value in needed if (node := value.producer()) is not None}
    if hard := sorted(node.op_type for node in nodes if node.domain != "" or has_subgraph(node)):
        return f"its ids come from a layer, a lookup or a loop ({hard[0]}), so a log of inputs does not show them"
    if sum(tensor_of(value).nbytes for value in needed if value.is_initializer()) > LOADED_BYTES:
        return f"its ids are computed from more than {format_bytes(LOADED_BYTES)} of weights"
    try:
        ReferenceEvaluator(ir.to_proto(extract(model, [], wanted)))
    except (NotImplementedError, ImportError, RuntimeError) as error:
        return f"its ids come from an operator that cannot be evaluated here ({str(error)[:80]})"
    return None
