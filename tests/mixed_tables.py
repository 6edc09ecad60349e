"""`by_use` tables with formats drawn at random, and their values worked out in NumPy."""

import numpy as np

from tensorsmith.dialect.packing import unpack
from tensorsmith.dialect.table_formats import CODE_BITS, ROW_FORMATS, row_bytes, row_layout
from tensorsmith.passes.quantize_tables.rows import encode


def encoded(values, format):
    """The rows as bytes, and the values that those stand for."""
    dim = values.shape[1]
    if format in ("fp32", "fp16"):
        narrow = values.astype(np.float32 if format == "fp32" else np.float16)
        return narrow.view(np.uint8), narrow.astype(np.float32)
    stored = encode(values, format)
    row = stored.view(row_layout(format, dim))[:, 0]
    if format == "fp16+int8":
        return stored, row["codes"] * row["scale"] + row["base"]
    codes = unpack(row["codes"], CODE_BITS[format], dim).astype(np.float32)
    return stored, codes * row["scale"] + row["bias"]


def mixed_table(rows, dim, formats=ROW_FORMATS, seed=0):
    """The padded rows, and their values."""
    rng = np.random.default_rng(seed)
    values = rng.normal(size=(rows, dim)).astype(np.float32)
    padded = np.zeros((rows, 1 + max(row_bytes(format, dim) for format in formats)), np.uint8)
    padded[:, 0] = rng.choice([ROW_FORMATS.index(format) for format in formats], rows)
    for format in formats:
        own = padded[:, 0] == ROW_FORMATS.index(format)
        padded[own, 1 : 1 + row_bytes(format, dim)], values[own] = encoded(values[own], format)
    return padded, values
