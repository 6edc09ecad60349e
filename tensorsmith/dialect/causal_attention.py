"""`CausalAttention`: a decoder's attention over a flat run of whole sequences, with no cache.

Its inputs are `query, key?, value?, positions, cos?, sin?`. A token attends to itself and to the tokens before it
in its own sequence, which `positions` tells apart. `page_kv` turns it into `PagedAttention`.
"""

from __future__ import annotations

from dataclasses import asdict, dataclass, fields
from typing import Literal

import numpy as np
import onnx_ir as ir

from tensorsmith.dialect import DOMAIN
from tensorsmith.graph.builder import Builder, Operand, operand, required

OP_TYPE = "CausalAttention"

Rotary = Literal["none", "halves", "pairs"]


@dataclass(frozen=True)
class Heads:
    """The operator's attributes. Query head `h` reads key and value head `h // (heads // kv_heads)`."""

    heads: int
    kv_heads: int
    head_size: int
    value_size: int
    scale: float
    window: int = 0
    """If not 0, how many tokens a token sees, itself included."""
    softcap: float = 0.0
    """If not 0, a scaled score `s` becomes `softcap * tanh(s / softcap)`."""
    rotary: Rotary = "none"
    """Turns queries and keys: `(a, b)` becomes `(a cos - b sin, b cos + a sin)`. Angle `i` turns channels `i` and
    `i + rotary_size / 2` with `halves`, and `2i` and `2i + 1` with `pairs`."""
    rotary_size: int = 0
    """How many of a head's first channels are turned."""
    module: str = ""

    @property
    def widths(self) -> tuple[int, int, int]:
        """Of a token's queries, keys and values."""
        return self.heads * self.head_size, self.kv_heads * self.head_size, self.kv_heads * self.value_size


@dataclass(frozen=True)
class Attention:
    """Each float32 operand is `[..., width]`, and its leading axes hold the tokens in order."""

    shape: Heads
    query: ir.Value
    key: Operand
    value: Operand
    """Without `key` and `value`, `query` holds all three side by side."""
    positions: ir.Value
    """int64 [tokens]."""
    cos: Operand = None
    sin: Operand = None
    """`[..., rotary_size / 2]`: a row for each token."""

    @property
    def inputs(self) -> tuple[Operand, ...]:
        return self.query, self.key, self.value, self.positions, self.cos, self.sin


def matches(node: ir.Node) -> bool:
    return node.domain == DOMAIN and node.op_type == OP_TYPE


def read(node: ir.Node) -> Attention:
    """Also reads the part that `PagedAttention` shares."""
    shape = Heads(**{each.name: node.attributes[each.name].value for each in fields(Heads)})
    key, value, cos, sin = (operand(node, index) for index in (1, 2, 4, 5))
    return Attention(shape, required(node, 0), key, value, required(node, 3), cos, sin)


def attributes(shape: Heads) -> dict[str, object]:
    return asdict(shape) | {"scale": float(shape.scale), "softcap": float(shape.softcap)}


def write(build: Builder, layer: Attention) -> ir.Value:
    """The output has the query's leading axes, and `heads * value_size` columns."""
    node = build.node(OP_TYPE, layer.inputs, attributes(layer.shape), domain=DOMAIN)
    return declare(node.outputs[0], layer)


def declare(output: ir.Value, layer: Attention) -> ir.Value:
    output.dtype = ir.DataType.FLOAT
    if layer.query.shape is not None:
        output.shape = ir.Shape([*layer.query.shape.dims[:-1], layer.shape.heads * layer.shape.value_size])
    return output


def define(build: Builder, node: ir.Node) -> list[ir.Value]:
    layer = read(node)
    query, key, value = (
        build.Unsqueeze(build.Transpose(each, perm=[1, 0, 2]), build.ints(0))
        for each in split_heads(build, layer)
    )
    window = layer.shape.window
    visible = build.once(
        ("visible", layer.positions, window), lambda: _visible(build, layer.positions, window)
    )
    mixed = attend(build, layer.shape, query, key, value, visible)
    return [join_heads(build, layer, build.Transpose(mixed, perm=[0, 2, 1, 3]))]


def split_heads(build: Builder, layer: Attention) -> tuple[ir.Value, ir.Value, ir.Value]:
    """Queries, keys and values as `[tokens, heads, size]`, the first two turned."""
    shape = layer.shape
    query, key, value = layer.query, layer.key, layer.value
    if key is None or value is None:
        query, key, value = build.node(
            "Split", [query, build.ints(*shape.widths)], {"axis": -1}, outputs=3
        ).outputs
    return (
        _turn(build, layer, build.Reshape(query, build.ints(-1, shape.heads, shape.head_size))),
        _turn(build, layer, build.Reshape(key, build.ints(-1, shape.kv_heads, shape.head_size))),
        build.Reshape(value, build.ints(-1, shape.kv_heads, shape.value_size)),
    )


def join_heads(build: Builder, layer: Attention, mixed: ir.Value) -> ir.Value:
    """The operator's output, from a tensor that is in the order of tokens, then heads."""
    width = build.ints(layer.shape.heads * layer.shape.value_size)
    return build.Reshape(mixed, build.Concat(build.Shape(layer.query, end=-1), width, axis=0))


def attend(
    build: Builder, shape: Heads, query: ir.Value, key: ir.Value, value: ir.Value, visible: ir.Value
) -> ir.Value:
    """Operands are `[batch, heads, tokens, size]`. `visible` is boolean, and broadcasts over batch and heads."""
    if not shape.softcap:
        return build.Attention(query, key, value, visible, scale=shape.scale)
    # Runtimes disagree on whether `Attention` caps its scores before or after the mask, which would undo the mask.
    readers = build.ints(*(head * shape.kv_heads // shape.heads for head in range(shape.heads)))
    key, value = (build.Gather(each, readers, axis=1) for each in (key, value))
    scores = build.MatMul(query, build.Transpose(key, perm=[0, 1, 3, 2]))
    scores = build.Tanh(build.Mul(scores, build.constant(shape.scale / shape.softcap, np.float32)))
    scores = build.Mul(scores, build.constant(shape.softcap, np.float32))
    scores = build.Where(visible, scores, build.constant(-np.inf, np.float32))
    return build.MatMul(build.Softmax(scores, axis=-1), value)


def _visible(build: Builder, positions: ir.Value, window: int) -> ir.Value:
    zero, one = build.constant(0, np.int64), build.constant(1, np.int64)
    places = build.Range(zero, build.Size(positions), one)
    behind = build.Sub(build.Unsqueeze(places, build.ints(1)), places)
    reach = build.Min(positions, build.constant(window - 1, np.int64)) if window else positions
    return build.And(
        build.GreaterOrEqual(behind, zero), build.LessOrEqual(behind, build.Unsqueeze(reach, build.ints(1)))
    )


def _turn(build: Builder, layer: Attention, x: ir.Value) -> ir.Value:
    shape = layer.shape
    if shape.rotary == "none":
        return x
    angles = build.ints(-1, 1, shape.rotary_size // 2)
    turned = build.RotaryEmbedding(
        build.Unsqueeze(x, build.ints(2)),
        build.Reshape(layer.cos, angles),
        build.Reshape(layer.sin, angles),
        interleaved=int(shape.rotary == "pairs"),
        rotary_embedding_dim=shape.rotary_size,
    )
    return build.Squeeze(turned, build.ints(2))
