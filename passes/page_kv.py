"""Gives a decoder a pool of key and value blocks, which each step writes and reads through block tables."""

from __future__ import annotations

import onnx_ir as ir

from tensorsmith.decoder import BLOCK_TABLES, POOL_IN, POOL_OUT, SEQUENCES, CacheFormat, PoolRecord
from tensorsmith.dialect import cache_formats, causal_attention, paged_attention
from tensorsmith.errors import RecipeError
from tensorsmith.graph.builder import Builder, replace_node
from tensorsmith.passes.base import Pass
from tensorsmith.units import format_bytes

DEFAULT_MEMORY = 1 << 30
DEFAULT_CONTEXTS = 256
"""By default, a pool holds no more than this many sequences of the full context."""


class PageKV(Pass):
    """The pool has `blocks` blocks, or as many as fit in `memory` bytes."""

    name = "page_kv"
    pool: PoolRecord
    """Set by running the pass."""

    def __init__(
        self,
        format: CacheFormat,
        block_size: int = 16,
        *,
        blocks: int | None = None,
        memory: int | None = None,
        context: int,
    ) -> None:
        super().__init__()
        if blocks is not None and memory is not None:
            raise RecipeError(
                "memory and blocks both give the pool's size. Keep one", key=("passes", "page_kv", "blocks")
            )
        self.format, self.block_size = format, block_size
        self.blocks, self.memory, self.context = blocks, memory, context

    def rewrite(self, model: ir.Model) -> None:
        graph = model.graph
        nodes = [node for node in graph if causal_attention.matches(node)]
        if not nodes:
            raise RecipeError(
                "the model has no causal attention, so it has no keys and values to page. Remove page_kv",
                key=("passes", "page_kv"),
            )
        positions = causal_attention.read(nodes[0]).positions
        sequences = ir.val(SEQUENCES, ir.DataType.INT64, positions.shape or ["tokens"])
        tables = ir.val(BLOCK_TABLES, ir.DataType.INT64, ["sequences", "table_width"])
        graph.inputs.extend([sequences, tables])

        block_bytes = 0
        for number, node in enumerate(nodes):
            attention = causal_attention.read(node)
            shape = attention.shape
            tensors = cache_formats.tensors(self.format, shape.head_size, shape.value_size)
            pool = tuple(
                ir.val(
                    f"{POOL_IN}{number}.{tensor.name}",
                    tensor.dtype,
                    ["blocks", shape.kv_heads, self.block_size * tensor.width],
                )
                for tensor in tensors
            )
            layer = paged_attention.Paged(attention, self.format, self.block_size, sequences, tables, pool)
            result, *updated = paged_attention.write(Builder.before(node), layer)
            replace_node(node, [result])
            for tensor, value in zip(tensors, updated, strict=True):
                value.name = f"{POOL_OUT}{number}.{tensor.name}"
                block_bytes += shape.kv_heads * self.block_size * tensor.width * tensor.dtype.bitwidth // 8
            graph.inputs.extend(pool)
            graph.outputs.extend(updated)
            self.log.applied["paged attention"] += 1

        blocks = self._count_blocks(block_bytes)
        if blocks * self.block_size < 2:
            raise RecipeError(
                "the pool holds one token, which leaves no room to generate after a prompt. Make it larger",
                key=("passes", "page_kv", "memory" if self.blocks is None else "blocks"),
            )
        self.pool = PoolRecord(self.format, self.block_size, blocks, block_bytes)
        self.log.notes.append(
            f"The pool has {blocks:,} blocks of {self.block_size} tokens in {self.format}: "
            f"{format_bytes(blocks * block_bytes)}, touched only as it fills."
        )
        if (tokens := blocks * self.block_size) < self.context:
            self.log.notes.append(
                f"It holds {tokens:,} tokens, so a sequence ends there, short of the context of {self.context:,}."
            )

    def _count_blocks(self, block_bytes: int) -> int:
        if self.blocks is not None:
            return self.blocks
        if self.memory is None:
            enough = DEFAULT_CONTEXTS * -(-self.context // self.block_size)
            return max(1, min(DEFAULT_MEMORY // block_bytes, enough))
        if self.memory < block_bytes:
            raise RecipeError(
                f"{format_bytes(self.memory)} does not hold one block: {self.block_size} tokens in {self.format} "
                f"take {block_bytes:,} bytes. Give more memory, or a smaller block_size",
                key=("passes", "page_kv", "memory"),
            )
        return self.memory // block_bytes
