"""One adapter in the layout of a slot, in memory or in a file."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from tensorsmith.adapters import AdapterRecord
from tensorsmith.artifact.manifest import REPAIR
from tensorsmith.errors import AdapterError, ArtifactError
from tensorsmith.runtime.adapters.mapping import Mapped, snapshot
from tensorsmith.runtime.adapters.tensor_file import TensorFile
from tensorsmith.signature import Array

DTYPES: dict[str, np.dtype[Any]] = {"fp32": np.dtype(np.float32), "fp16": np.dtype(np.float16)}
FILE_TYPES = {"fp32": "F32", "fp16": "F16"}


@dataclass(frozen=True, eq=False)
class Packed:
    index: Array
    """int64 [sites, 2]: each site's offset in `data`, and its rank."""
    data: Array
    notes: list[str] = field(default_factory=list)
    """Doubts that are no error. Each reads well after "adapter NAME:"."""
    mapped: Mapped | None = None
    """What `data` is a view of, if it lies in a file."""

    def save(self, path: Path) -> None:
        """As a safetensors file."""
        path.write_bytes(safetensors.numpy.save({"index": self.index, "data": self.data}))

    @classmethod
    def open(cls, path: Path, record: AdapterRecord) -> Packed:
        """Maps what `save` wrote. It stays valid if the file is deleted, or replaced by another."""
        try:
            with path.open("rb") as opened:
                file = TensorFile(opened, str(path))
                index, data = file.tensors["index"], file.tensors["data"]
                if (index.dtype, index.shape, data.dtype) != (
                    "I64",
                    (len(record.sites), 2),
                    FILE_TYPES[record.format],
                ):
                    raise ArtifactError(f"{path} is not an adapter of this artifact. {REPAIR}")
                mapped = Mapped(opened, data.stop)
                view = np.asarray(mapped)[data.start :].view(DTYPES[record.format])
                return cls(file.read(index), view, mapped=mapped)
        except (OSError, KeyError, AdapterError) as error:
            raise ArtifactError(f"{path} cannot be read ({error}). {REPAIR}") from None

    def on_disk(self) -> Packed:
        """The same, from a private file that is gone when this is."""
        mapped = snapshot(self.data)
        return replace(self, data=np.asarray(mapped).view(self.data.dtype), mapped=mapped)

    def copy_to(self, slot: Array) -> None:
        slot[: len(self.data)] = self.data
        if self.mapped:
            self.mapped.release()
