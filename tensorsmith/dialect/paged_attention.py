"""`PagedAttention`: `CausalAttention` whose keys and values are kept in a pool of blocks.

Its inputs are `query, key?, value?, positions, cos?, sin?, sequences, tables, pool...`, and its outputs are the
result and the updated pool. It stores all of the step's turned keys and its values first. Every token then
attends through the pool, to the step's own tokens too, so a result does not depend on how a prompt is chunked.
Slots that a sequence's tokens do not see may hold anything. `cache_formats.py` has the pool's layout.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import cast

import numpy as np
import onnx_ir as ir

from tensorsmith.decoder import CacheFormat
from tensorsmith.dialect import DOMAIN, cache_formats, causal_attention, query_tiles
from tensorsmith.dialect.cache_formats import PoolTensor
from tensorsmith.dialect.causal_attention import Attention
from tensorsmith.graph.builder import Builder, required

OP_TYPE = "PagedAttention"
SEQUENCES, TABLES, POOL = 6, 7, 8


@dataclass(frozen=True)
class Paged:
    attention: Attention
    format: CacheFormat
    block_size: int
    sequences: ir.Value
    """int64 [tokens]: each token's row of `tables`."""
    tables: ir.Value
    """int64 [sequences, table_width]. Position `p` is slot `p % block_size` of entry `p // block_size`."""
    pool: tuple[ir.Value, ...]
    """As `cache_formats.tensors` lists them."""


def matches(node: ir.Node) -> bool:
    return node.domain == DOMAIN and node.op_type == OP_TYPE


def read(node: ir.Node) -> Paged:
    return Paged(
        causal_attention.read(node),
        cast(CacheFormat, node.attributes["format"].as_string()),
        node.attributes["block_size"].as_int(),
        required(node, SEQUENCES),
        required(node, TABLES),
        tuple(required(node, index) for index in range(POOL, len(node.inputs))),
    )


def write(build: Builder, layer: Paged) -> list[ir.Value]:
    """The result, and then each updated tensor of the pool."""
    node = build.node(
        OP_TYPE,
        [*layer.attention.inputs, layer.sequences, layer.tables, *layer.pool],
        causal_attention.attributes(layer.attention.shape)
        | {"format": layer.format, "block_size": layer.block_size},
        domain=DOMAIN,
        outputs=1 + len(layer.pool),
    )
    causal_attention.declare(node.outputs[0], layer.attention)
    for before, after in zip(layer.pool, node.outputs[1:], strict=True):
        after.type, after.shape = before.type, before.shape
    return list(node.outputs)


def define(build: Builder, node: ir.Node) -> list[ir.Value]:
    layer = read(node)
    shape = layer.attention.shape
    step = layer.attention.positions, layer.sequences, layer.tables
    query, key, value = causal_attention.split_heads(build, layer.attention)
    tiles = build.once(("tiles", step), lambda: query_tiles.cut(build, *step))
    visible, live = build.once(
        ("masks", step, layer.block_size, shape.window),
        lambda: query_tiles.masks(build, tiles, layer.block_size, shape.window),
    )

    fresh = iter(cache_formats.encode(build, layer.format, key, value))
    updated, stored = [], []
    tensors = cache_formats.tensors(layer.format, shape.head_size, shape.value_size)
    for tensor, pool in zip(tensors, layer.pool, strict=True):
        numbers = build.Concat(*(next(fresh) for _ in tensor.fields), axis=-1)
        # Nothing may stand between this node and the graph's input and output, or the pool would be copied.
        updated.append(build.ScatterND(pool, _addresses(build, layer, tensor), numbers))
        stored += _gather(build, layer, tensor, updated[-1], tiles.tables)

    # A mask alone would let a stale NaN through, as zero times NaN.
    key, value = (
        build.Where(live, each, build.constant(0, np.float32))
        for each in cache_formats.decode(build, layer.format, stored)
    )
    query = build.Transpose(build.Gather(query, tiles.tokens), perm=[0, 2, 1, 3])
    mixed = build.Transpose(
        causal_attention.attend(build, shape, query, key, value, visible), perm=[0, 2, 1, 3]
    )
    mixed = build.Gather(build.Flatten(mixed, axis=2), tiles.places)
    return [causal_attention.join_heads(build, layer.attention, mixed), *updated]


def _addresses(build: Builder, layer: Paged, tensor: PoolTensor) -> ir.Value:
    """`[tokens, kv_heads, width, 3]`: the block, head and place of each new number. Like layers share it."""
    positions, heads = layer.attention.positions, layer.attention.shape.kv_heads

    def make() -> ir.Value:
        size = build.ints(layer.block_size)
        entries = [
            build.Unsqueeze(each, build.ints(1)) for each in (layer.sequences, build.Div(positions, size))
        ]
        blocks = build.GatherND(layer.tables, build.Concat(*entries, axis=1))
        places = build.Gather(
            build.constant(tensor.places(layer.block_size), np.int64), build.Mod(positions, size)
        )
        parts = (
            build.Unsqueeze(blocks, build.ints(1, 2, 3)),
            build.constant(np.arange(heads).reshape(-1, 1, 1), np.int64),
            build.Unsqueeze(places, build.ints(1, 3)),
        )
        whole = build.Concat(build.Shape(positions), build.ints(heads, tensor.width, 1), axis=0)
        return build.Concat(*(build.Expand(part, whole) for part in parts), axis=-1)

    return build.once(
        ("addresses", positions, layer.sequences, layer.tables, layer.block_size, heads, tensor), make
    )


def _gather(
    build: Builder, layer: Paged, tensor: PoolTensor, pool: ir.Value, tables: ir.Value
) -> list[ir.Value]:
    """Each field of the blocks in `tables`, as `[tiles, kv_heads, slots, size]`."""
    heads, slots = layer.attention.shape.kv_heads, layer.block_size
    sizes = build.ints(*(field.size * slots for field in tensor.fields))
    parts = build.node("Split", [build.Gather(pool, tables), sizes], {"axis": -1}, outputs=len(tensor.fields))
    fields = []
    for field, part in zip(tensor.fields, parts.outputs, strict=True):
        block, inner = ((slots, field.size), (3, 4)) if field.by_token else ((field.size, slots), (4, 3))
        ordered = build.Transpose(
            build.Reshape(part, build.ints(0, 0, heads, *block)), perm=[0, 2, 1, *inner]
        )
        fields.append(build.Reshape(ordered, build.ints(0, heads, -1, field.size)))
    return fields
