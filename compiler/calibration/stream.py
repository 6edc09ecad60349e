"""Carries the calibration batches through a graph's segments, keeping only the values that are still needed."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from itertools import count
from pathlib import Path

import numpy as np
import onnx_ir as ir

from tensorsmith.compiler.calibration.segments import Segment, as_model
from tensorsmith.compiler.trial import trial_engine
from tensorsmith.signature import Array, Batch

RESIDENT_BYTES = 384 << 20
"""What a stream keeps in memory. Values beyond that wait in files."""


class Stream:
    def __init__(self, model: ir.Model, batches: Sequence[Batch], folder: Path) -> None:
        folder.mkdir()
        self._model, self._folder = model, folder
        self._batches: list[dict[str, Array | Path]] = [dict(batch) for batch in batches]
        self._resident = sum(array.nbytes for batch in batches for array in batch.values())
        self._numbers = count()

    def advance(self, segment: Segment, change: Callable[[ir.Model], None] = lambda model: None) -> None:
        """Runs `segment` on every batch, after `change` has had its way with the segment's model."""
        if not segment.outputs:
            return
        model = as_model(segment, self._model, self._feeds(0, segment))
        change(model)
        with trial_engine(model, self._folder) as engine:
            for index, batch in enumerate(self._batches):
                results = list(engine.run(self._feeds(index, segment)).values())
                for value, flat, shape in zip(segment.outputs, results[::2], results[1::2], strict=True):
                    batch[str(value.name)] = self._keep(flat.reshape(shape))

    def read(self, index: int, value: ir.Value) -> Array:
        """`value` in batch `index`."""
        kept = self._batches[index][str(value.name)]
        return np.asarray(np.load(kept, mmap_mode="r")) if isinstance(kept, Path) else kept

    def drop(self, names: Iterable[str]) -> None:
        for name in names:
            for batch in self._batches:
                kept = batch.pop(name)
                if isinstance(kept, Path):
                    kept.unlink()
                else:
                    self._resident -= kept.nbytes

    def _feeds(self, index: int, segment: Segment) -> Batch:
        return {str(value.name): self.read(index, value) for value in segment.inputs}

    def _keep(self, array: Array) -> Array | Path:
        if self._resident + array.nbytes <= RESIDENT_BYTES or not array.size or array.dtype.hasobject:
            self._resident += array.nbytes
            # A copy, since the array may hold on to all of its engine's memory.
            return array.copy()
        path = self._folder / f"{next(self._numbers)}.npy"
        with path.open("wb") as file:
            np.save(file, array)
        return path
