"""What a recipe asks of `quantize`, as plain data."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from tensorsmith.dialect.linear import InputPrecision
from tensorsmith.dialect.weight_formats import BLOCK_SIZES, Method, WeightFormat
from tensorsmith.passes import naming

DEFAULT_BLOCK_SIZES = {"int8": 128, "fp8": 128, "int4": 32}
SCALED_FORMATS: tuple[WeightFormat, ...] = ("int8", "fp8", "int4")
WIDTH_ORDER: tuple[WeightFormat, ...] = ("int4", "fp8", "int8", "fp16", "fp32")
"""From coarse to fine. fp8 spends four of its bits on a range that scaled weights hardly use."""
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
    gpu_targets: Sequence[str] = ()
    """Those of the recipe's targets that run on a GPU."""
    gpu_only: bool = False
    """No target rounds inputs as it runs, so int8 codes need no headroom."""
    block_sizes: Mapping[str, int] = field(default_factory=dict)

    def names(self, module: str) -> bool:
        return any(naming.covers(pattern, module) for pattern in (*self.skip, *self.layers))

    def asked_block_size(self, modules: Sequence[str]) -> int | None:
        """Layers that share a weight get the smallest that is asked of any."""
        sizes = (naming.choose(self.block_sizes, [module], self.block_size or 0) for module in modules)
        return min(filter(None, sizes), default=None)

    def precision_of(self, module: str, default: WeightFormat | None = None) -> WeightFormat:
        """`default` takes the place of `weights`, for a layer that `skip` and `layers` do not name."""
        if any(naming.covers(pattern, module) for pattern in self.skip):
            return "fp32"
        return naming.choose(self.layers, [module], default or self.weights)

    def block_size_for(self, format: WeightFormat, inputs: int) -> int:
        """No larger than a narrow layer needs: one block is one block, and a kernel pads to its size."""
        wanted = self.block_size or DEFAULT_BLOCK_SIZES[format]
        return min(size for size in BLOCK_SIZES if size >= min(inputs, wanted))

    def input_precision_for(self, format: WeightFormat) -> InputPrecision:
        """An input is rounded only to the kind of number that the weights are."""
        return self.activations if (format == "fp8") == (self.activations == "fp8") else "float"

    def by_row(self, format: WeightFormat) -> bool:
        """Whether each output has one scale. TensorRT's int8 kernels take nothing else, and fp8 needs no more."""
        if self.block_size or format == "int4":
            return False
        return format == "fp8" or self.static or "tensorrt" in self.gpu_targets

    @property
    def static(self) -> bool:
        """Whether inputs need scales from calibration, for a GPU to round them with."""
        return bool(self.gpu_targets) and self.activations in ("int8", "fp8")

    def method_for(self, format: WeightFormat, *, has_data: bool) -> Method:
        """The method that the recipe names, or else the best that is worth its time for a scaled `format`."""
        if self.method:
            return self.method
        if not has_data:
            return "search" if format == "int4" else "rtn"
        if "int4" in (format, self.weights):
            return "gptq"
        rounded = ("int8",) if self.gpu_only else ("auto", "int8")
        return "smooth" if self.input_precision_for(format) in rounded else "rtn"

    @property
    def reads_data(self) -> bool:
        """Whether calibration data would change the result."""
        asked = {self.weights, *self.layers.values()}.intersection(SCALED_FORMATS)
        return self.static or any(self.method_for(format, has_data=True) in WITHOUT_DATA for format in asked)
