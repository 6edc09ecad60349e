"""Where a value keeps the tokens of a padded batch, and the shape that it has once they are packed.

A packed value's first axis counts tokens. Its other axes are the value's own, without the tokens' share of each.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from tensorsmith.passes.fuse.symbols import Dims, Size, Symbols

SEQUENCES, POSITIONS = 0, 1


@dataclass(frozen=True)
class Token:
    """One of the two coordinates of a token."""

    kind: int
    size: Size


Factor = Token | int
Axis = tuple[Factor, ...]
"""From the slowest to the fastest. The axis `batch * heads` is `(Token(SEQUENCES, "batch"), heads)`."""
Layout = tuple[Axis, ...]


def plain(size: int) -> Axis:
    return () if size == 1 else (size,)


def tokens_in(*axes: Axis) -> list[Token]:
    return [factor for axis in axes for factor in axis if isinstance(factor, Token)]


def width(axis: Axis) -> int:
    return math.prod(factor for factor in axis if isinstance(factor, int))


def vanishes(axis: Axis) -> bool:
    return bool(tokens_in(axis)) and width(axis) == 1


def packed_dims(layout: Layout) -> list[int]:
    """After the first."""
    return [width(axis) for axis in layout if not vanishes(axis)]


def packed_axis(layout: Layout, axis: int) -> int:
    return 1 + len(packed_dims(layout[:axis]))


def grid_of(layout: Layout) -> Dims:
    """The number of sequences and their length."""
    return tuple(token.size for token in sorted(tokens_in(*layout), key=lambda token: token.kind))


def laid_out(dims: Dims, sequences: int, positions: int) -> Layout | None:
    """With the tokens on those two axes, if every other has a fixed size."""
    layout: list[Axis] = []
    for axis, size in enumerate(dims):
        if axis in (sequences, positions):
            layout.append((Token(POSITIONS if axis == positions else SEQUENCES, size),))
        elif isinstance(size, int) and size > 0:
            layout.append(plain(size))
        else:
            return None
    return tuple(layout)


def resized(layout: Layout, axis: int, size: Size) -> Layout | None:
    """With another size along an axis that holds no tokens."""
    if tokens_in(layout[axis]) or isinstance(size, str) or size < 1:
        return None
    axis %= len(layout)
    return (*layout[:axis], plain(size), *layout[axis + 1 :])


def broadcast_from(layout: Layout, dims: Dims, operand: Dims) -> Layout | None:
    """An operand's layout, where the result has `layout` and `dims`."""
    skipped = len(dims) - len(operand)
    triples = list(zip(layout[skipped:], dims[skipped:], operand, strict=True))
    if any(own not in (1, size) for _, size, own in triples):
        return None
    return tuple(axis if own == size else () for axis, size, own in triples)


def regrouped(symbols: Symbols, layout: Layout, dims: Dims) -> Layout | None:
    """The layout of the same elements in the shape `dims`, unless that cuts a token's coordinate in two."""
    waiting = _merged([factor for axis in layout for factor in axis])
    axes: list[Axis] = []
    for size in dims:
        taken: list[Factor] = []
        left: Size | None = size
        while waiting and left and (left != 1 or (not taken and _size(waiting[0]) == 1)):
            factor = waiting.pop(0)
            if isinstance(factor, int) and isinstance(left, int) and left < factor and factor % left == 0:
                waiting.insert(0, factor // left)
                factor = left
            taken.append(factor)
            left = symbols.quotient(left, _size(factor))
        if left != 1:
            return None
        axes.append(tuple(taken))
    return None if waiting else tuple(axes)


def _size(factor: Factor) -> Size:
    return factor if isinstance(factor, int) else factor.size


def _merged(factors: Sequence[Factor]) -> list[Factor]:
    merged: list[Factor] = []
    for factor in factors:
        if isinstance(factor, int) and merged and isinstance(last := merged[-1], int):
            merged[-1] = last * factor
        else:
            merged.append(factor)
    return merged
