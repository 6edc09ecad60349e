"""`quantize`: narrows the weights of linear layers and convolutions, and the inputs of linear layers."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import onnx_ir as ir

from tensorsmith.dialect import dequantize, embedding_bag, linear
from tensorsmith.dialect.weight_formats import WeightFormat
from tensorsmith.graph import builder
from tensorsmith.graph.builder import Builder, tensor_of
from tensorsmith.graph.tensors import cast, dims, map_rows
from tensorsmith.passes import naming, ranges
from tensorsmith.passes.base import LossyPass, Stored
from tensorsmith.passes.quantize.blocks import Grid
from tensorsmith.passes.quantize.plan import WeightPlan
from tensorsmith.passes.quantize.smoothing import InputProfile, choose_input_scale

KEY = ("passes", "quantize")
WIDTH_ORDER: tuple[WeightFormat, ...] = ("int4", "int8", "fp16", "fp32")
WORTH_A_MENTION_BYTES = 64 << 10


@dataclass
class Layer:
    """One weight and the nodes that use it. It is narrowed once, so that what was tied stays tied."""

    weight: ir.Value
    is_linear: bool
    nodes: list[ir.Node] = field(default_factory=list)
    modules: list[str] = field(default_factory=list)

    @property
    def name(self) -> str:
        return " + ".join(self.modules)


@dataclass(frozen=True)
class Narrowed:
    weight: ir.Value
    scales: ir.Value | None = None
    block_size: int = 0
    input_scale: ir.Value | None = None


class Quantize(LossyPass):
    name = "quantize"
    unit = "layer"

    def __init__(self, plan: WeightPlan, *, from_onnx: bool) -> None:
        super().__init__()
        self.plan = plan
        self.from_onnx = from_onnx
        self.profiles: Mapping[str, InputProfile] = {}
        """Each module's input in calibration. Layers that have one are smoothed."""

    def check_names(self, model: ir.Model) -> None:
        names = [module for layer in self._layers(model) for module in layer.modules]
        naming.require_matches(self.plan.skip, names, "layer", (*KEY, "skip"))
        naming.require_matches(self.plan.layers, names, "layer", (*KEY, "layers"))

    def remedy(self, harmful: Sequence[Stored]) -> str:
        modules = [module for layer in harmful for module in layer.name.split(" + ")]
        advice = f"Leave it out with `quantize: {{skip: {json.dumps([*self.plan.skip, *modules])}}}`"
        if any(layer.precision == "int4" for layer in harmful):
            advice += ", or give it int8 under `layers`"
        if self.plan.activations != "float" and any(layer.precision != "fp16" for layer in harmful):
            smoothing = "" if self.profiles else "`data.calibration` for smoothing, "
            advice += f". If its inputs have outliers, try {smoothing}a smaller `block_size` or `activations: float`"
        return advice

    def rewrite(self, model: ir.Model) -> None:
        build = Builder(model.graph)
        layers = self._layers(model)
        for layer in layers:
            if self.only is not None and layer.name not in self.only:
                continue
            tensor = tensor_of(layer.weight)
            format = self._precision(layer)
            if format == "fp32":
                self.log.stored.append(Stored(layer.name, format, tensor.nbytes, tensor.nbytes))
                continue
            narrowed = self._narrow(build, layer, format)
            values = (narrowed.weight, narrowed.scales, narrowed.input_scale)
            size = sum(tensor_of(value).nbytes for value in values if value is not None)
            self.log.stored.append(Stored(layer.name, format, tensor.nbytes, size))
            self.log.applied[f"{format} {'linear layers' if layer.is_linear else 'convolutions'}"] += 1
            (self._rewire_linear if layer.is_linear else self._rewire_convolution)(layer, narrowed, format)
        self._describe(model, {layer.weight for layer in layers})

    def _layers(self, model: ir.Model) -> list[Layer]:
        layers: dict[ir.Value, Layer] = {}
        for node in model.graph:
            weight = builder.operand(node, 1)
            if weight is None or not weight.is_initializer() or tensor_of(weight).dtype != ir.DataType.FLOAT:
                continue
            if linear.matches(node):
                modules = [part.module for part in linear.read(node).parts]
            elif node.domain == "" and node.op_type in ("Conv", "ConvTranspose"):
                modules = [naming.module_of(weight.name or "", self.from_onnx)]
            else:
                continue
            layer = layers.setdefault(weight, Layer(weight, linear.matches(node)))
            layer.nodes.append(node)
            layer.modules += [module for module in modules if module not in layer.modules]
        return list(layers.values())

    def _precision(self, layer: Layer) -> WeightFormat:
        asked = {self.plan.precision_of(module) for module in layer.modules}
        wanted = max(asked, key=WIDTH_ORDER.index)
        if len(asked) > 1:
            self.log.notes.append(
                f"{layer.name} share one weight, which takes the widest asked of them: {wanted}"
            )
        if wanted == "fp32":
            return wanted
        largest = ranges.peak(tensor_of(layer.weight))
        reason = ranges.why_not_finite(largest) or (
            ranges.why_not_fp16(largest) if wanted == "fp16" else None
        )
        if reason is None:
            return wanted
        self.log.decline(f"{wanted} weights", layer.name, f"kept wider, in fp32: {reason}")
        return "fp32"

    def _narrow(self, build: Builder, layer: Layer, format: WeightFormat) -> Narrowed:
        tensor, name = tensor_of(layer.weight), layer.weight.name
        inputs = math.prod(dims(tensor)[1:])
        matrix = map_rows(tensor, lambda rows: rows.reshape(len(rows), inputs), tensor.dtype, [inputs])
        if format != "int8" and format != "int4":
            return Narrowed(build.weight(f"{name}.fp16", cast(matrix, ir.DataType.FLOAT16)))
        rounds_input = layer.is_linear and self.plan.activations != "float"
        grid = Grid(format, self.plan.block_size_for(format, inputs), headroom=rounds_input)
        profiles = [self.profiles[module] for module in layer.modules if module in self.profiles]
        scale = (
            choose_input_scale(matrix, InputProfile.merged(profiles), grid)
            if profiles and rounds_input
            else None
        )
        if scale is not None:
            matrix = map_rows(matrix, lambda rows: rows / scale, matrix.dtype)
            self.log.applied["smoothed layers"] += 1
        codes, scales = grid.encode(matrix)
        return Narrowed(
            build.weight(f"{name}.{format}", codes),
            build.weight(f"{name}.scales", scales),
            grid.block_size,
            None if scale is None else build.weight(f"{name}.input_scale", ir.Tensor(scale)),
        )

    def _rewire_linear(self, layer: Layer, narrowed: Narrowed, format: WeightFormat) -> None:
        for node in layer.nodes:
            changed = replace(
                linear.read(node),
                format=format,
                weight=narrowed.weight,
                scales=narrowed.scales,
                block_size=narrowed.block_size,
                input_scale=narrowed.input_scale,
                input_precision="float" if format == "fp16" else self.plan.activations,
            )
            builder.replace_node(node, [linear.write(Builder.before(node), changed)])

    def _rewire_convolution(self, layer: Layer, narrowed: Narrowed, format: WeightFormat) -> None:
        shape = dims(tensor_of(layer.weight))
        build = Builder.before(layer.nodes[0])
        restored = dequantize.write(
            build, narrowed.weight, narrowed.scales, format, narrowed.block_size, shape
        )
        for node in layer.nodes:
            node.replace_input_with(1, restored)
        if self.plan.activations == "int8":
            self.log.decline("int8 activations", layer.name, "convolutions compute in float32")

    def _describe(self, model: ir.Model, considered: set[ir.Value]) -> None:
        done = " ".join(self.log.applied)
        if "convolutions" in done:
            self.log.notes.append(
                "Convolutions are stored narrow and widened at load: smaller on disk, not faster"
            )
        if self.plan.activations != "float" and ("int8 linear" in done or "int4 linear" in done):
            who = "The cpu target quantizes" if self.plan.activations == "auto" else "Every target quantizes"
            self.log.notes.append(
                f"{who} the activations of integer linear layers to int8 as they run, with a scale for each block "
                f"of each row. Method: {'smooth' if self.profiles else 'rtn'}"
            )
        for graph in model.graphs():
            for name, weight in graph.initializers.items():
                tensor = tensor_of(weight)
                readers = {
                    n.op_type
                    for n in weight.consumers()
                    if not (embedding_bag.matches(n) or linear.matches(n))
                }
                large = tensor.dtype.is_floating_point() and tensor.nbytes >= WORTH_A_MENTION_BYTES
                if large and weight not in considered and readers - {dequantize.OP_TYPE}:
                    reason = f"it is read by {', '.join(sorted(readers))}, not by a float32 linear layer or convolution"
                    self.log.decline(f"{self.plan.weights} weights", name, reason)
