"""What a recipe asks of `quantize`, as plain data."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from tensorsmith.dialect.linear import InputPrecision
from tensorsmith.dialect.weight_formats import BLOCK_SIZES, WeightFormat
from tensorsmith.passes import naming

Method = Literal["rtn", "search", "smooth", "awq", "gptq"]

DEFAULT_BLOCK_SIZES = {"int8": 128, "int4": 32}
INTEGER_FORMATS: tuple[WeightFormat, ...] = ("int8", "int4")
WIDTH_ORDER: tuple[WeightFormat, ...] = ("int4", "int8", "fp16", "fp32")
WITHOUT_DATA: dict[Method, Method] = {"smooth": "rtn", "awq": "search", "gptq": "search"}
"""The methods that need calibration, and what stands in for each where a weight's inputs are not seen."""


@dataclass(frozen=True)
class WeightPlan:
    weights: WeightFormat
    activations: InputPrecision = "auto"
    block_size: int | None = None
    skip: Sequence[str] = ()
    layers: Mapping[str, WeightFormat] = field(default_factory=dict)
    method: Method | None = None

    def precision_of(self, module: str, default: WeightFormat | None = None) -> WeightFormat:
        """`default` takes the place of `weights`, for a layer that `skip` and `layers` do not name."""
        if any(naming.covers(pattern, module) for pattern in self.skip):
            return "fp32"
        return naming.choose(self.layers, [module], default or self.weights)

    def block_size_for(self, format: WeightFormat, inputs: int) -> int:
        """No larger than a narrow layer needs: one block is one block, and a kernel pads to its size."""
        wanted = self.block_size or DEFAULT_BLOCK_SIZES[format]
        return min(size for size in BLOCK_SIZES if size >= min(inputs, wanted))

    def method_for(self, format: WeightFormat, *, has_data: bool) -> Method:
        """The method that the recipe names, or else the best that is worth its time for an integer `format`."""
        if self.method:
            return self.method
        if not has_data:
            return "search" if format == "int4" else "rtn"
        if "int4" in (format, self.weights):
            return "gptq"
        return "rtn" if self.activations == "float" else "smooth"

    @property
    def reads_data(self) -> bool:
        """Whether calibration data would change the result."""
        asked = {self.weights, *self.layers.values()}.intersection(INTEGER_FORMATS)
        return any(self.method_for(format, has_data=True) in WITHOUT_DATA for format in asked)
