"""Decodes stored rows in NumPy, and measures how far they are from their source."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from tensorsmith.dialect.packing import unpack
from tensorsmith.dialect.table_formats import CODE_BITS, ROW_FORMATS, TableFormat, row_bytes, row_layout
from tensorsmith.graph.tensors import dims, take_rows
from tensorsmith.passes.place_tables.use import SEED
from tensorsmith.signature import Array

SAMPLED_ROWS = 1024


def decode(stored: Array, format: TableFormat, dim: int) -> Array:
    """Rows of a table in `format`, as float32."""
    if format == "by_use":
        rows = np.empty((len(stored), dim), np.float32)
        for tag, own in enumerate(ROW_FORMATS):
            if (chosen := stored[:, 0] == tag).any():
                rows[chosen] = decode(stored[chosen, 1 : 1 + row_bytes(own, dim)], own, dim)
        return rows
    stored = np.ascontiguousarray(stored)
    if format in ("fp32", "fp16"):
        return stored.view(np.float32 if format == "fp32" else np.float16).astype(np.float32, copy=False)
    fields = stored.view(row_layout(format, dim))[:, 0]
    codes = fields["codes"]
    if (bits := CODE_BITS.get(format, 8)) < 8:
        codes = unpack(codes, bits, dim)
    values: Array = (
        codes.astype(np.float32) * fields["scale"] + fields["bias" if format in CODE_BITS else "base"]
    )
    return values


def relative_error(source: ir.TensorProtocol, stored: ir.TensorProtocol, format: TableFormat) -> float:
    """The RMS of decoded minus source over the source's RMS, on a sample in which every row is as likely."""
    rows, dim = dims(source)
    ids = np.random.default_rng(SEED).choice(rows, min(rows, SAMPLED_ROWS), replace=False)
    wanted = take_rows(source, ids).astype(np.float64)
    if not (size := np.square(wanted).sum()):
        return 0.0
    return float(np.sqrt(np.square(decode(take_rows(stored, ids), format, dim) - wanted).sum() / size))
