"""What a compiled language model is: the inputs of its step, and what an artifact records about it.

A step is a flat run of tokens. Those of one sequence are adjacent, and their positions count up by one. Without a
pool, each sequence starts at position 0. With one, its earlier tokens are read from the blocks of its table.
"""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any, Literal

INPUT_IDS = "input_ids"
"""int64 [tokens]."""
POSITIONS = "position_ids"
"""int64 [tokens]: each token's place in its own sequence, from 0."""
LOGIT_ROWS = "logit_rows"
"""int64 [rows]: the tokens whose logits are wanted. There may be none."""
LOGITS = "logits"
"""The output, float32 [rows, vocabulary]."""
DECODED = f"{LOGITS} (decode)"
"""The name of a decoder's step-by-step path among a record's outputs. Prefill goes by `logits`."""

SEQUENCES = "sequence_ids"
"""With a pool, int64 [tokens]: each token's row of the block tables. It never decreases."""
BLOCK_TABLES = "block_tables"
"""With a pool, int64 [sequences, table_width]: each sequence's blocks in order, padded with zeros."""
POOL_IN, POOL_OUT = "pool.", "updated_pool."
"""Each input `pool.X` is `[blocks, fixed sizes...]`. A runtime binds the output `updated_pool.X` to its memory."""

TOKENIZER = "tokenizer.json"
CHAT_TEMPLATE = "chat_template.jinja"

CacheFormat = Literal["fp32", "fp16", "int8", "fp8"]


@dataclass(frozen=True)
class PoolRecord:
    format: CacheFormat
    block_size: int
    """Tokens in a block."""
    blocks: int
    block_bytes: int
    """What one block takes in all layers together."""


@dataclass(frozen=True)
class DecoderRecord:
    vocabulary: int
    """Token ids are below this, and a row of logits is this wide."""
    context: int
    """The most tokens in a sequence."""
    context_reason: str = ""
    """Why `context` is shorter than the model claims, if it is. It reads well after "since"."""
    stop_tokens: list[int] = field(default_factory=list)
    start_token: int | None = None
    special_tokens: dict[str, str] = field(default_factory=dict)
    """What a chat template may name, such as `bos_token`."""
    text_files: list[str] = field(default_factory=list)
    """Those of `TOKENIZER` and `CHAT_TEMPLATE` that the artifact has."""
    pool: PoolRecord | None = None

    @property
    def longest(self) -> int:
        """The most tokens that one sequence can have run, in this context and this pool."""
        return min(self.context, self.pool.blocks * self.pool.block_size) if self.pool else self.context

    @classmethod
    def from_json(cls, content: dict[str, Any]) -> DecoderRecord:
        return replace(cls(**content), pool=content["pool"] and PoolRecord(**content["pool"]))
