"""Reads from an attention's mask which tokens it lets each token see."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from tensorsmith.compiler.export.as_decoder.refusal import Refusal
from tensorsmith.passes.fuse.editor import place
from tensorsmith.passes.fuse.masks import WEAKEST_FILL
from tensorsmith.signature import Array


def read_reach(node: ir.Node, mask: Array | None, length: int) -> int:
    """How many tokens the last of `length` sees. Every other token sees as many, or all up to itself."""
    where = f"the attention {place(node)}"
    left = node.attributes.get_int("left_window_size", -1)
    widest = min(length, left + 1) if left >= 0 else length
    causal = node.attributes.get_int("is_causal", 0) or node.attributes.get_int("right_window_size", -1) == 0
    if mask is None and causal:
        return widest
    visible = np.ones((), bool) if mask is None else mask if mask.dtype == bool else mask == 0
    if mask is not None and mask.dtype != bool and not (visible | (mask <= WEAKEST_FILL)).all():
        raise Refusal(f"{where} adds a bias to its scores, as ALiBi and relative positions do")
    if not covers(visible, length):
        raise Refusal(f"{where} has a mask of shape {list(visible.shape)} for {length} tokens")
    visible = visible & (_band(length, widest) if causal else ~np.tri(length, k=-widest, dtype=bool))
    if (visible & ~np.tri(length, dtype=bool)).any():
        raise Refusal(f"{where} is bidirectional: a token sees later ones")
    reach = int(visible.reshape(-1, length)[-1].sum())
    if not reach or (visible != _band(length, reach)).any():
        raise Refusal(
            f"the mask of {where} is neither causal nor one sliding window for all heads, at {length} tokens"
        )
    return reach


def covers(mask: Array, length: int) -> bool:
    return all(size in (1, length) for size in mask.shape[-2:])


def _band(length: int, reach: int) -> Array:
    return np.triu(np.tri(length, dtype=bool), 1 - reach)
