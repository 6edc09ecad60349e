"""Estimates what each node and each crossing costs in a typical run. The unit is the time to stream one byte."""

from __future__ import annotations

import math

import onnx_ir as ir

from tensorsmith.decoder import DecoderRecord
from tensorsmith.dialect import (
    DOMAIN,
    causal_attention,
    embedding_bag,
    experts,
    linear,
    paged_attention,
    weight_rows,
)
from tensorsmith.graph.builder import required
from tensorsmith.graph.fences import RECURRENT
from tensorsmith.passes.split.pipeline.flow import CONVOLUTIONS, PRODUCTS, Flow
from tensorsmith.passes.split.sizes import stored_bytes
from tensorsmith.signature import Signature

MULTIPLY_ADD = 0.25
"""A core does about four of them in the time that it streams a byte."""
SENT_BYTE = 4.0
"""To the sender, and again to the receiver."""
UNKNOWN_SIZE = 16


class Costs:
    """A typical run has each axis at its `opt` size.

    For a decoder it is a step that gives each of `batch` sequences a token, so the head counts in full. Prefill runs
    the head on few rows, and leaves its stage a little idle.
    """

    def __init__(self, flow: Flow, signature: Signature, decoder: DecoderRecord | None) -> None:
        self._flow = flow
        self._sizes = {name: max(1, axis.opt) for name, axis in signature.axes.items()}
        self._context = self._sizes.get("sequence", UNKNOWN_SIZE)
        self._unknown = UNKNOWN_SIZE
        if decoder:
            self._sizes, self._unknown = {}, self._sizes.get("batch", 1)

    def of(self, node: ir.Node) -> float:
        written = sum(self._bytes(value) for value in node.outputs if value in self._flow.last_read)
        weights = stored_bytes(self._flow.weights(node))
        if embedding_bag.matches(node):
            return written + sum(4 * each.dim * self._elements(each.ids) for each in embedding_bag.read(node))
        if node.op_type in ("Gather", weight_rows.OP_TYPE):
            return 2 * written
        if experts.matches(node):
            mixture = experts.read(node)
            visits = self._elements(mixture.chosen)
            streamed = weights * min(1, visits / mixture.experts)
            return written + streamed + MULTIPLY_ADD * visits * 3 * mixture.features * mixture.hidden
        if causal_attention.matches(node) or paged_attention.matches(node):
            heads = causal_attention.read(node).shape
            seen = self._rows(node.outputs[0]) * min(self._context, heads.window or self._context)
            per_head = 2 * heads.kv_heads + MULTIPLY_ADD * heads.heads
            return written + seen * per_head * (heads.head_size + heads.value_size)
        return written + weights + MULTIPLY_ADD * self._multiply_adds(node)

    def sending(self, values: list[ir.Value]) -> float:
        return SENT_BYTE * sum(map(self._bytes, values))

    def _multiply_adds(self, node: ir.Node) -> float:
        if linear.matches(node):
            layer = linear.read(node)
            return self._rows(layer.x) * layer.in_features * layer.columns
        if node.domain == DOMAIN:
            return 0
        if node.op_type == "Attention":
            return 2 * self._elements(required(node, 0)) * math.prod(self._dims(required(node, 1))[-2:-1])
        if node.op_type in PRODUCTS:
            return self._elements(node.outputs[0]) * math.prod(self._dims(required(node, 0))[-1:])
        if node.op_type in CONVOLUTIONS:
            kernel = required(node, 3 if node.op_type == "QLinearConv" else 1)
            swept = required(node, 0) if node.op_type == "ConvTranspose" else node.outputs[0]
            return self._elements(swept) * math.prod(self._dims(kernel)[1:])
        if node.op_type in RECURRENT:
            return self._rows(required(node, 0)) * sum(self._elements(required(node, n)) for n in (1, 2))
        return 0

    def _dims(self, value: ir.Value) -> list[int]:
        def size(dim: int | ir.SymbolicDim) -> int:
            if isinstance(dim, int):
                return dim
            if dim.value in self._sizes:
                return self._sizes[dim.value]
            try:
                found = dim.evaluate(self._sizes)
            except (ValueError, TypeError):
                # An ONNX source may call an axis anything, which need not parse as an expression.
                return self._unknown
            return max(1, found) if isinstance(found, int) else self._unknown

        return [self._unknown] if value.shape is None else list(map(size, value.shape.dims))

    def _elements(self, value: ir.Value) -> int:
        return math.prod(self._dims(value))

    def _rows(self, value: ir.Value) -> int:
        return math.prod(self._dims(value)[:-1])

    def _bytes(self, value: ir.Value) -> int:
        return self._elements(value) * (8 if value.dtype == ir.DataType.INT64 else 4)
