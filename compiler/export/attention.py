"""Translates `scaled_dot_product_attention` into the standard `Attention`, in a form that ONNX Runtime takes."""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx_ir as ir
from onnxscript import opset23

op: Any = opset23
LOWEST = float(np.finfo(np.float32).min)


def translate_attention(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    """PyTorch takes any rank and broadcasts everything. `Attention` takes [batch, heads, tokens, width]."""
    if dropout_p:
        raise ValueError("dropout_p is not 0 in eval mode")
    operands = [query, key, value]
    rank = max(len(each.shape) for each in operands)
    matched = 3 if enable_gqa else 2
    leading = None
    if rank > 4 or len({str(each.shape[:-matched]) for each in operands}) > 1:
        if enable_gqa and rank > 4:
            raise ValueError("enable_gqa is supported up to four dimensions")
        leading = _common_shape(operands, matched)
        operands = [op.Expand(x, op.Concat(leading, _ints([1] * matched), axis=0)) for x in operands]
    mask = None if attn_mask is None else _full_mask(attn_mask, query, key)
    if mask is not None and attn_mask.dtype == ir.DataType.FLOAT:
        # ONNX Runtime reads the lowest float as -inf and zeroes a row of them, where PyTorch averages the values.
        lowest = op.Equal(mask, op.Constant(value_float=LOWEST))
        mask = op.Where(lowest, op.Constant(value_float=LOWEST / 2), mask)
    if rank > 4:
        if mask is not None:
            mask = _fold(op.Expand(mask, op.Concat(leading, _ints([1, 1]), axis=0)))
        operands = [_fold(each) for each in operands]
    elif rank < 4:
        operands = [op.Unsqueeze(each, _ints(list(range(4 - rank)))) for each in operands]
    result = op.Attention(*operands, mask, scale=scale, is_causal=int(is_causal))[0]
    if rank > 4:
        return op.Reshape(result, op.Concat(leading, op.Shape(result, start=2), axis=0), allowzero=1)
    return result if rank == 4 else op.Squeeze(result, _ints(list(range(4 - rank))))


def _ints(values: list[int]) -> Any:
    return op.Constant(value_ints=values)


def _common_shape(operands: list[Any], trailing: int) -> Any:
    common = op.Constant(value_int=0)
    for each in operands:
        common = op.Expand(common, op.Shape(each, end=-trailing))
    return op.Shape(common)


def _fold(tensor: Any) -> Any:
    return op.Reshape(tensor, op.Concat(_ints([-1]), op.Shape(tensor, start=-3), axis=0))


def _full_mask(mask: Any, query: Any, key: Any) -> Any:
    """ONNX Runtime broadcasts a mask over batch and heads, but not over queries or keys."""
    if len(mask.shape) == 4 and [str(size) for size in mask.shape[-2:]] == [
        str(x.shape[-2]) for x in (query, key)
    ]:
        return mask
    lengths = [op.Shape(each, start=-2, end=-1) for each in (query, key)]
    return op.Expand(mask, op.Concat(_ints([1, 1]), *lengths, axis=0))
