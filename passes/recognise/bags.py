"""Turns the loops that PyTorch's exporters make of `nn.EmbeddingBag` into pooled lookups."""

from __future__ import annotations

import onnx_ir as ir

from tensorsmith.dialect import DOMAIN, VERSION, embedding_bag
from tensorsmith.graph.builder import Builder, replace
from tensorsmith.passes.base import PassLog
from tensorsmith.passes.recognise.bag_parts import Parts, find_parts
from tensorsmith.passes.recognise.bag_probes import Meaning, Prober
from tensorsmith.passes.recognise.bag_region import NotABag
from tensorsmith.passes.recognise.ids import from_start, source_inputs
from tensorsmith.passes.recognise.weights import Weights

ACTION = "embedding bag"


def recognise_bags(model: ir.Model, log: PassLog, weights: Weights) -> None:
    """Leaves each loop that it replaces for `prune`."""
    for loop in [node for node in model.graph if node.domain == "" and node.op_type == "Loop"]:
        if (parts := find_parts(loop)) is None:
            continue
        name = str(parts.table.root.name)
        try:
            offsets, meaning, wrong_when_empty = _identify(model, loop, parts)
        except NotABag as reason:
            log.decline(ACTION, f"{name} in {loop.name}", f"the loop stays, since {reason}")
            continue
        pooled = _write(Builder.before(loop), parts, offsets, meaning, weights)
        if pooled.shape is not None and not pooled.shape.has_unknown_dim():
            parts.result.shape = pooled.shape
        replace(parts.result, pooled)
        model.opset_imports[DOMAIN] = VERSION
        log.applied[ACTION] += 1
        if wrong_when_empty:
            log.notes.append(
                f"An empty {meaning.pooling} bag of {name} gives zeros, as in PyTorch. "
                "The ONNX file gives no finite number there."
            )


def _identify(model: ir.Model, loop: ir.Node, parts: Parts) -> tuple[ir.Value | None, Meaning, bool]:
    if parts.table.dtype != ir.DataType.FLOAT:
        raise NotABag(f"it reads its table as {parts.table.dtype.numpy()}, not float32")
    if sum(len(value.uses()) + value.is_graph_output() > 0 for value in loop.outputs) > 1:
        raise NotABag("it has more than one result")
    failure = NotABag("no offsets cut its ids into bags")
    for offsets in parts.offsets:
        try:
            prober = Prober(model, parts, offsets)
            return offsets, prober.identify(), prober.wrong_when_empty
        except NotABag as reason:
            failure = reason
    raise failure


def _write(
    build: Builder, parts: Parts, offsets: ir.Value | None, meaning: Meaning, weights: Weights
) -> ir.Value:
    rows, dim = parts.table.shape
    ids, factors = parts.ids, parts.weights
    if offsets is not None and _rank(ids) != 1:
        ids = build.Reshape(ids, build.ints(-1))
        ids.type, ids.shape = parts.ids.type, ir.Shape([None])
    if factors is not None and _rank(factors) != _rank(ids):
        factors = build.Reshape(factors, build.Shape(ids), allowzero=1)
    lookup = embedding_bag.Lookup(
        name=str(parts.table.root.name),
        table=weights.get(parts.table),
        ids=from_start(build, ids, rows),
        dim=dim,
        pooling=meaning.pooling,
        offsets=offsets,
        last_offset=meaning.last_offset,
        weights=factors,
        padding=meaning.padding,
        source=source_inputs(ids),
    )
    return embedding_bag.write(build, [lookup])[0]


def _rank(value: ir.Value) -> int:
    return len(value.shape or ())
