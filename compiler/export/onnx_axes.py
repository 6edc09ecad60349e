"""Names the dynamic axes of an ONNX source. Where the file leaves doubt, small runs of the model settle it.

Axes with one name must be equal in every batch, and those with different names are validated at different
sizes. So two axes share a name exactly when the model cannot take one larger without the other.
"""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Callable, Collection, Iterator
from functools import cached_property

import numpy as np
import onnx_ir as ir

from tensorsmith.errors import ModelError
from tensorsmith.signature import Batch

Place = tuple[ir.Value, int]
"""An input and one of its axes."""
Shapes = dict[str, tuple[int, ...]]

PLACEHOLDER = re.compile(r"\W*|-?\d+|none|null|unk(nown)?(_*\d+)?|.*_dynamic_axes_\d+", re.IGNORECASE)
"""What tools write where nobody named the axis."""
TRACED = re.compile(r"s\d+")
"""What `torch.export` calls an axis that nobody named."""
TRIAL_SIZES = ((4, 4), (2, 32), (2, 224))
"""For first axes and for the others. A convolutional model may need a large picture."""
MOST_ELEMENTS = 1 << 24
MOST_TRIALS = 300
SIZED_BY_VALUES = frozenset({"NonZero", "Compress", "Unique", "NonMaxSuppression"})


class Axes:
    def __init__(self, graph: ir.Graph, run: Callable[[Batch], Batch]) -> None:
        self._graph, self._run = graph, run
        self._declared = {
            (value, axis): "" if PLACEHOLDER.fullmatch(size.value or "") else str(size.value)
            for value in graph.inputs
            for axis, size in enumerate(value.shape or ())
            if not isinstance(size, int)
        }
        self._groups: dict[str, list[Place]] = {}
        self._trials: dict[frozenset[Place], Shapes | None] = {}

    def name_inputs(self) -> list[str]:
        """Returns notes on the names that the file gave and that could not stay."""
        notes = []
        for declared in sorted(dict.fromkeys(self._declared.values()), key=lambda name: not name):
            groups = self._partition([place for place, name in self._declared.items() if name == declared])
            first = max(groups, key=self._counts_rows)
            if declared or (any(axis == 0 for _, axis in first) and "batch" not in self._groups):
                self._groups[declared or "batch"] = first
                groups.remove(first)
            for group in groups:
                name = self._fresh(*group[0])
                self._groups[name] = group
                if declared:
                    notes.append(
                        f"Axis {group[0][1]} of input {group[0][0].name!r} is called {name!r}, since it "
                        f"need not equal the other axes that the file calls {declared!r}."
                    )
        notes += self._join_traced()
        names = {place: name for name, group in self._groups.items() for place in group}
        for value in self._graph.inputs:
            value.shape = ir.Shape(
                [names.get((value, axis), size) for axis, size in enumerate(value.shape or ())]
            )
        return notes

    def name_outputs(self) -> None:
        """Completes what shape inference has found."""
        for value in self._graph.outputs:
            declared: ir.Shape | None = value.meta.get("declared")
            if value.shape is not None:
                sizes = list(value.shape)
            elif (shapes := self._trial(())) is not None:
                sizes = [ir.SymbolicDim(None)] * len(shapes[str(value.name)])
            elif declared is not None:
                sizes = [ir.SymbolicDim(None)] * len(declared)
            else:
                raise ModelError(
                    f"output {value.name!r} has no known rank. Export the model with its shape declared"
                )
            claims = declared.dims if declared is not None and len(declared) == len(sizes) else sizes
            value.shape = ir.Shape(
                size
                if isinstance(size, int) or size.value in self._groups
                else self._output_size(value, axis, claim)
                for axis, (size, claim) in enumerate(zip(sizes, claims, strict=True))
            )

    def _output_size(self, value: ir.Value, axis: int, claim: int | ir.SymbolicDim) -> int | str:
        if self._base is None:
            return str(claim) if str(claim) in self._groups else self._fresh(value, axis)
        if not any(node.op_type in SIZED_BY_VALUES for node in self._graph.all_nodes()):
            trials = {name: self._trial(group) for name, group in self._groups.items()}
            usual = self._base[2][str(value.name)][axis : axis + 1]
            grown = {
                name: size
                for name, shapes in trials.items()
                if shapes is not None and (size := shapes[str(value.name)][axis : axis + 1]) != usual
            }
            if not grown and usual == (claim,) and None not in trials.values():
                return usual[0]
            for name, size in grown.items():
                own = self._base[0][min(self._groups[name][0][1], 1)]
                if len(grown) == 1 and (*usual, *size) == (own, 2 * own):
                    return name
        return self._fresh(value, axis)

    def _fresh(self, value: ir.Value, axis: int) -> str:
        name = re.sub(r"\W+", "_", f"{value.name}_{axis}").strip("_")
        name = name if name.isidentifier() else f"axis_{name}"
        taken = {str(size) for output in self._graph.outputs for size in output.shape or ()}
        while name in self._groups or name in self._declared.values() or name in taken:
            name += "_"
        return name

    def _partition(self, places: list[Place]) -> list[list[Place]]:
        """`places` in groups whose sizes are free of each other."""
        name = self._declared[places[0]]
        # A traced graph reads a size from any input with that axis, and may run, wrongly, when they differ.
        if len(places) == 1 or TRACED.fullmatch(name) or (name and self._graph.meta.get("traced")):
            return [places]
        if self._base is None:
            if name:
                return [places]
            firsts = [place for place in places if place[1] == 0]
            return [group for group in (firsts, *([place] for place in places if place[1])) if group]
        groups, rest = [], list(places)
        for group in itertools.islice(_subsets(rest), MOST_TRIALS):
            if set(group) < set(rest) and self._is_free(group):
                groups.append(group)
                rest[:] = [place for place in rest if place not in group]
        return sorted([*groups, rest], key=lambda group: places.index(group[0]))

    def _join_traced(self) -> list[str]:
        """`torch.export` numbers each input's axes apart, even some that the model needs equal."""
        notes, groups = [], self._groups
        bound = [
            name for name, group in groups.items() if TRACED.fullmatch(name) and not self._is_free(group)
        ]
        for position in sorted({groups[name][0][1] for name in bound}):
            alike = [name for name in bound if name in groups and groups[name][0][1] == position]
            for pair in (*itertools.islice(itertools.combinations(alike, 2), MOST_TRIALS), alike):
                left = [name for name in pair if name in alike]
                if len(left) > 1 and self._is_free(
                    union := [place for name in left for place in groups[name]]
                ):
                    groups[left[0]] = union
                    for name in left[1:]:
                        del groups[name]
                        notes.append(f"Axis {name!r} is called {left[0]!r}, since the two must be equal.")
                    alike = [name for name in alike if name not in left]
        return notes

    def _is_free(self, group: list[Place]) -> bool:
        """Both ways are tried, since a model may take weights that are longer than their ids, but not shorter."""
        if self._trial(group) is None:
            return False
        return self._trial(self._declared.keys() - group) is not None or self._trial(self._declared) is None

    def _counts_rows(self, group: list[Place]) -> tuple[bool, bool]:
        """Ranks the groups that could be the batch: first axes, and best those that an output's follows."""
        first = any(axis == 0 for _, axis in group)
        if len(group) == len(self._declared) or not first or not self._trials:
            return first, False
        usual, grown = self._trial(()), self._trial(group)
        return first, bool(usual and grown and any(usual[name][:1] != grown[name][:1] for name in usual))

    @cached_property
    def _base(self) -> tuple[tuple[int, int], int, Shapes] | None:
        """Sizes and a value for all elements with which the model runs, and its outputs' shapes then."""
        for sizes, fill in itertools.product(TRIAL_SIZES, (1, 0)):
            if (shapes := self._shapes(sizes, fill, ())) is not None:
                return sizes, fill, shapes
        return None

    def _trial(self, doubled: Collection[Place]) -> Shapes | None:
        if self._base is None:
            return None
        sizes, fill, usual = self._base
        if (key := frozenset(doubled)) not in self._trials:
            self._trials[key] = self._shapes(sizes, fill, key) if key else usual
        return self._trials[key]

    def _shapes(self, sizes: tuple[int, int], fill: int, doubled: Collection[Place]) -> Shapes | None:
        batch = {}
        for value in self._graph.inputs:
            shape = [
                size if isinstance(size, int) else sizes[min(axis, 1)] * (1 + ((value, axis) in doubled))
                for axis, size in enumerate(value.shape or ())
            ]
            if math.prod(shape) > MOST_ELEMENTS or value.dtype is None:
                return None
            batch[str(value.name)] = np.full(shape, fill, value.dtype.numpy())
        try:
            return {name: array.shape for name, array in self._run(batch).items()}
        except ModelError:
            return None


def _subsets(rest: list[Place]) -> Iterator[list[Place]]:
    """The likeliest groups first. `rest` shrinks as groups are found."""
    positions = sorted({axis for _, axis in rest})
    # Axes that go together are mostly at the same position, in inputs that are listed together.
    for size, position in itertools.product(range(1, len(rest)), positions):
        alike = [place for place in rest if place[1] == position]
        yield from (alike[start : start + size] for start in range(len(alike) - size + 1))
    for anywhere in (False, True):
        for size in range(2, len(rest) // 2 + 1):
            for axis in [None] if anywhere else positions:
                pool = [place for place in rest if axis in (None, place[1])]
                yield from map(list, itertools.combinations(pool, size))
