"""Measures a plan on calibration data, and projects how near it will come to each gate in validation."""

from __future__ import annotations

import abc
from dataclasses import dataclass

import onnx_ir as ir

from tensorsmith.compiler.auto.gauges.margins import Strain
from tensorsmith.compiler.auto.probing import Run
from tensorsmith.signature import Batch


@dataclass(frozen=True)
class Reading:
    error: float
    """In the smooth measure."""
    strains: list[Strain]

    @property
    def strain(self) -> float:
        """The plan keeps its margin at 1 or less. It grows in proportion to `error`."""
        return max((each.ratio for each in self.strains), default=0.0)


class Gauge(abc.ABC):
    measure: str
    """The name of the smooth measure, to which the errors of separate layers add up."""
    sample: list[Batch]
    """A few feeds of the float graph, for one run with each unit rounded."""

    @abc.abstractmethod
    def distance(self, exact: list[Batch], found: list[Batch]) -> float:
        """The smooth measure between two graphs' answers to `sample`."""

    @abc.abstractmethod
    def record(self, run: Run) -> None:
        """Takes the float graph's answers to all its data, which readings compare with."""

    @abc.abstractmethod
    def read_run(self, run: Run) -> Reading:
        """`run` takes the float graph's feeds."""

    @abc.abstractmethod
    def read_model(self, model: ir.Model) -> Reading:
        """`model` is quantized and, for a decoder, paged."""
