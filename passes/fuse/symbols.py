"""Sizes that are known only at run time, and the arithmetic that proves two of them equal."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterable, Sequence

Size = int | str
"""A number, or the name of one that is never negative. Equal names are equal sizes."""
Dims = tuple[Size, ...]

PRIVATE = "?"
"""Starts the names that are made here. They are never written into a graph."""


class Symbols:
    def __init__(self) -> None:
        self._names: dict[Hashable, str] = {}
        self._factors: dict[str, tuple[int, Counter[str]]] = {}
        self._covered: dict[str, frozenset[str]] = {}
        self._clipped: dict[str, str] = {}

    def named(self, meaning: Hashable) -> str:
        """The same name for the same meaning."""
        return self._names.setdefault(meaning, f"{PRIVATE}{len(self._names)}")

    def fresh(self) -> str:
        return self.named(object())

    def product(self, sizes: Iterable[Size]) -> Size:
        number, names = 1, Counter[str]()
        for size in sizes:
            factor, more = self._factorise(size)
            number, names = number * factor, names + more
        return self._compose(number, names)

    def quotient(self, size: Size, divisor: Size) -> Size | None:
        """The quotient, where the division is exact whatever the names stand for."""
        (number, names), (factor, fewer) = self._factorise(size), self._factorise(divisor)
        if factor == 0 or number % factor or not fewer <= names:
            return None
        return self._compose(number // factor, names - fewer)

    def clipped(self, size: str, limit: int) -> str:
        """The smaller of the two, as when a table of positions is cut to a sequence's length."""
        name = self.named(("min", size, limit))
        self._clipped[name] = size
        return name

    def broadcast(self, shapes: Sequence[Dims]) -> Dims:
        """The shape that these give together, in every run in which they can be broadcast at all."""
        rank = max(map(len, shapes))
        columns = zip(*((1,) * (rank - len(shape)) + shape for shape in shapes), strict=True)
        return tuple(map(self._broadcast_axis, columns))

    def _broadcast_axis(self, sizes: Dims) -> Size:
        names: set[str] = set()
        for size in sizes:
            if isinstance(size, str):
                names |= self._covered.get(size, {size})
            elif size != 1:
                return size
        covered = frozenset(name for name in names if self._clipped.get(name) not in names)
        if len(covered) < 2:
            return next(iter(covered), 1)
        name = self.named(covered)
        self._covered[name] = covered
        return name

    def _factorise(self, size: Size) -> tuple[int, Counter[str]]:
        return (size, Counter()) if isinstance(size, int) else self._factors.get(size, (1, Counter([size])))

    def _compose(self, number: int, names: Counter[str]) -> Size:
        if number == 0 or not names:
            return number
        if number == 1 and names.total() == 1:
            return next(iter(names))
        name = self.named((number, *sorted(names.elements())))
        self._factors[name] = number, names
        return name
