"""What the compiler needs from a source model, whichever framework it is in."""

from __future__ import annotations

import abc
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from types import MappingProxyType
from typing import Protocol

import onnx_ir as ir

from tensorsmith.compiler.adapters.files import AdapterFiles
from tensorsmith.decoder import DecoderRecord
from tensorsmith.runtime.adapters.originals import Originals
from tensorsmith.signature import Axis, Batch


@dataclass(frozen=True)
class Preprocessing:
    """How a Hugging Face model turns raw samples into one batch of its inputs."""

    texts: Callable[[Sequence[str], int], Batch] | None = None
    """Tokenizes, cuts to the given number of tokens, and pads to the longest."""
    pictures: Callable[[Sequence[Path]], Batch] | None = None
    labels: dict[str, int] = field(default_factory=dict)
    """The class that each of the model's label names stands for."""


class Mix(Protocol):
    """The source's outputs where every layer gains each adapter's update, times that adapter's share."""

    def __call__(self, batch: Batch, shares: Sequence[float]) -> Batch: ...


class Source(abc.ABC):
    """An opened model. It is the reference for every answer, until `close` frees its memory."""

    framework: str
    """What runs the reference, as the report names it: "PyTorch" or "ONNX Runtime"."""
    hashes: dict[str, str]
    """The sha256 of each file that the model was built from, under a name that is not an absolute path."""
    key: str
    """A hash of everything that decides the exported graph and its weights."""
    versions: dict[str, str]
    """The frameworks' versions, for the manifest."""
    default_axes: dict[str, Axis]
    """Limits that the model itself suggests, such as its longest sequence."""
    bounds: Mapping[str, tuple[int, int | None]] = MappingProxyType({})
    """After `export`, the lowest and highest size of each axis for which the graph does not hold at all sizes."""
    working_sizes: Mapping[str, int] = MappingProxyType({})
    """Sizes of the axes at which the model is known to run."""
    notes: list[str]
    """What the user should know about how the model was read, such as a cast from bf16."""
    reads_tables: bool = False
    """After `export`, whether `run` reads large tables from their files, so that its time is not the framework's."""
    preprocessing: Preprocessing = Preprocessing()
    decoder: DecoderRecord | None = None
    """Set for a language model. `export` then gives its step without a pool, as `tensorsmith.decoder` describes,
    and `run` takes `input_ids` of `[batch, sequence]` alone and gives `logits` for every token."""
    text_files: Mapping[str, bytes] = MappingProxyType({})
    """The contents of `decoder.text_files`."""
    axis_names: Mapping[str, str] = MappingProxyType({})
    """Which of a decoder's axes, `batch` or `sequence`, each of the model's own names stands for."""

    @abc.abstractmethod
    def export(self) -> ir.Model:
        """The graph, with lazy weights that outlive `close`."""

    @abc.abstractmethod
    def run(self, batch: Batch) -> Batch:
        """The source model's outputs by name. Raises `ModelError` where the model itself fails."""

    @contextmanager
    def runner(self) -> Iterator[Callable[[Batch], Batch]]:
        """`run` with its setup done once, so that timing it does not charge the source for our own work."""
        yield self.run

    @abc.abstractmethod
    def with_adapters(self, adapters: Sequence[AdapterFiles]) -> AbstractContextManager[Mix]:
        """The reference for switched adapters. Meanwhile, nothing else may use the source."""

    def fingerprints(self) -> Originals:
        """Of the weights that PEFT may save, unchanged, beside an adapter."""
        return {}

    @abc.abstractmethod
    def close(self) -> None:
        """Frees the model."""
