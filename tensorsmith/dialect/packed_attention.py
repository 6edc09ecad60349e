"""`PackedAttention`: an encoder's attention for some tokens of a padded batch, which lie one after another.

Its inputs are `query, key, value, query_places, key_places, grid, mask?`. Its attributes are the fields of `Heads`,
and the list `starts`.
"""

from __future__ import annotations

from dataclasses import asdict, dataclass

import numpy as np
import onnx_ir as ir

from tensorsmith.dialect import DOMAIN
from tensorsmith.graph.builder import Builder, Operand, operand, required

OP_TYPE = "PackedAttention"


@dataclass(frozen=True)
class Heads:
    heads: int
    kv_heads: int
    head_size: int
    value_size: int
    scale: float

    @property
    def widths(self) -> tuple[int, int, int]:
        """Of a token's queries, keys and values."""
        return self.heads * self.head_size, self.kv_heads * self.head_size, self.kv_heads * self.value_size


@dataclass(frozen=True)
class PackedAttention:
    """It gives `[queries, heads * value_size]`. A query sees the keys of its own sequence, or gets zeros."""

    query: ir.Value
    key: ir.Value
    value: ir.Value
    """Each is float32 `[tokens, columns]`."""
    query_places: ir.Value
    key_places: ir.Value
    """int64 and rising. For each token, `sequence * length + position`."""
    grid: ir.Value
    """int64 `[2]`: the number of sequences and their padded length."""
    shape: Heads
    mask: Operand = None
    """As `Attention` takes it for the padded batch: bool or float32, with its last two axes in full."""
    starts: tuple[int, ...] = (0, 0, 0)
    """The first column that is read of `query`, `key` and `value`, so that they may be one tensor."""


def matches(node: ir.Node) -> bool:
    return node.domain == DOMAIN and node.op_type == OP_TYPE


def read(node: ir.Node) -> PackedAttention:
    attributes = node.attributes
    heads, kv_heads, head_size, value_size = (
        attributes[name].as_int() for name in ("heads", "kv_heads", "head_size", "value_size")
    )
    query, key, value, query_places, key_places, grid = (required(node, index) for index in range(6))
    shape = Heads(heads, kv_heads, head_size, value_size, attributes["scale"].as_float())
    starts = tuple(attributes["starts"].as_ints())
    return PackedAttention(query, key, value, query_places, key_places, grid, shape, operand(node, 6), starts)


def write(build: Builder, layer: PackedAttention) -> ir.Value:
    inputs = (layer.query, layer.key, layer.value, layer.query_places, layer.key_places, layer.grid)
    attributes = asdict(layer.shape) | {"starts": list(layer.starts)}
    output = build.node(OP_TYPE, (*inputs, layer.mask), attributes, domain=DOMAIN).outputs[0]
    output.dtype = ir.DataType.FLOAT
    tokens = layer.query.shape[0] if layer.query.shape else None
    output.shape = ir.Shape([tokens, layer.shape.heads * layer.shape.value_size])
    return output


def define(build: Builder, node: ir.Node) -> list[ir.Value]:
    """Pads the tokens again, and hides the keys that were not given."""
    layer = read(node)
    heads, last = layer.shape, build.ints(1)
    operands = [
        unpack(
            build, build.Slice(x, build.ints(start), build.ints(start + width), last), at, layer.grid, width
        )
        for x, at, start, width in zip(
            (layer.query, layer.key, layer.value),
            (layer.query_places, layer.key_places, layer.key_places),
            layer.starts,
            heads.widths,
            strict=True,
        )
    ]
    given = build.Unsqueeze(marks(build, layer.key_places, layer.grid), build.ints(1, 2))
    if layer.mask is None:
        mask = build.Expand(given, build.Gather(layer.grid, build.ints(1, 1)))
    elif layer.mask.dtype == ir.DataType.BOOL:
        mask = build.And(given, layer.mask)
    else:
        mask = build.Where(given, layer.mask, build.constant(-np.inf, np.float32))
    y = build.Attention(
        *operands, mask, q_num_heads=heads.heads, kv_num_heads=heads.kv_heads, scale=heads.scale
    )
    return [build.Gather(build.Flatten(y, axis=2), layer.query_places)]


def unpack(build: Builder, rows: ir.Value, places: ir.Value, grid: ir.Value, width: int) -> ir.Value:
    """`[sequences, length, width]`, with `rows` at their places and zeros elsewhere."""
    flat = build.Concat(build.ReduceProd(grid), build.ints(width), axis=0)
    zeros = build.Expand(build.constant(0, np.float32), flat)
    filled = build.ScatterND(zeros, build.Unsqueeze(places, build.ints(1)), rows)
    padded = build.Reshape(filled, build.Concat(grid, build.ints(width), axis=0), allowzero=1)
    padded.dtype, padded.shape = ir.DataType.FLOAT, ir.Shape([None, None, width])
    return padded


def marks(build: Builder, places: ir.Value, grid: ir.Value) -> ir.Value:
    """bool `[sequences, length]`, true at `places`, which may repeat."""
    none = build.Expand(build.constant(False, np.bool_), build.ReduceProd(grid))
    marked = build.ScatterElements(
        none, places, build.Expand(build.constant(True, np.bool_), build.Shape(places))
    )
    return build.Reshape(marked, grid, allowzero=1)
