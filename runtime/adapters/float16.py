"""Converts between float16 and float32 in a few integer operations, several times as fast as NumPy's casts."""

from __future__ import annotations

import numpy as np

from tensorsmith.signature import Array

BIAS_GAP = np.float32(2.0**112)
"""Divided by this, float16's range, with its subnormals, lies at the bottom of float32's, bit for bit."""
DROPPED_BITS = 13
SIGN, EXPONENT = 0x8000, 0x7C00


def narrow(values: Array) -> Array:
    """The nearest of each, which must be in range."""
    with np.errstate(under="ignore"):
        bits = (values * (1 / BIAS_GAP)).view(np.uint32)
    signs = (bits >> 16).astype(np.uint16)
    signs &= SIGN
    bits += 1 << (DROPPED_BITS - 1)
    bits >>= DROPPED_BITS
    halves: Array = bits.astype(np.uint16)
    halves |= signs
    return halves.view(np.float16)


def widen(halves: Array) -> Array:
    if (halves.view(np.uint16) & EXPONENT).max(initial=0) == EXPONENT:
        return halves.astype(np.float32)
    bits = halves.view(np.int16).astype(np.int32).view(np.uint32)
    bits <<= DROPPED_BITS
    bits &= SIGN << 16 | (SIGN - 1) << DROPPED_BITS
    values = bits.view(np.float32)
    values *= BIAS_GAP
    return values
