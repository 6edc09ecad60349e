"""What a recipe asks of `quantize`, as plain data."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from tensorsmith.dialect.linear import InputPrecision
from tensorsmith.dialect.weight_formats import BLOCK_SIZES, WeightFormat
from tensorsmith.passes import naming

DEFAULT_BLOCK_SIZES = {"int8": 128, "int4": 32}


@dataclass(frozen=True)
class WeightPlan:
    weights: WeightFormat
    activations: InputPrecision = "auto"
    block_size: int | None = None
    skip: Sequence[str] = ()
    layers: Mapping[str, WeightFormat] = field(default_factory=dict)

    def precision_of(self, module: str) -> WeightFormat:
        if any(naming.covers(pattern, module) for pattern in self.skip):
            return "fp32"
        return naming.choose(self.layers, [module], self.weights)

    def block_size_for(self, format: WeightFormat, inputs: int) -> int:
        """No larger than a narrow layer needs: one block is one block, and a kernel pads to its size."""
        wanted = self.block_size or DEFAULT_BLOCK_SIZES[format]
        return min(size for size in BLOCK_SIZES if size >= min(inputs, wanted))
