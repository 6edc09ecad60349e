"""`quantize`: narrows the weights of products, convolutions and recurrent layers, and linear layers' inputs."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import onnx_ir as ir

from tensorsmith.dialect import dequantize, embedding_bag, linear
from tensorsmith.dialect.weight_formats import WeightFormat
from tensorsmith.graph import builder
from tensorsmith.graph.builder import Builder, tensor_of
from tensorsmith.graph.tensors import cast, dims, map_rows
from tensorsmith.passes import naming, ranges
from tensorsmith.passes.base import LossyPass, Stored
from tensorsmith.passes.quantize.blocks import Grid
from tensorsmith.passes.quantize.layers import Layer, find_layers
from tensorsmith.passes.quantize.plan import WeightPlan
from tensorsmith.passes.quantize.smoothing import InputProfile, choose_input_scale

KEY = ("passes", "quantize")
WIDTH_ORDER: tuple[WeightFormat, ...] = ("int4", "int8", "fp16", "fp32")
WORTH_A_MENTION_BYTES = 64 << 10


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
        """The input that met each weight in calibration, by the weight's name. Layers that have one are smoothed."""

    def check_names(self, model: ir.Model) -> None:
        names = [module for layer in find_layers(model, self.from_onnx) for module in layer.modules]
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
        layers = find_layers(model, self.from_onnx)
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
            self.log.applied[f"{format} {layer.kind}"] += 1
            self._rewire_others(layer, narrowed, format)
            self._rewire_linears(layer, narrowed, format)
            if any(map(embedding_bag.matches, layer.weight.consumers())):
                self.log.notes.append(
                    f"{layer.name} is tied to a table, which keeps a float32 copy. `quantize_tables` narrows that"
                )
        self._describe(model, layers)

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
        rounds_input = bool(layer.linears) and self.plan.activations != "float"
        grid = Grid(format, self.plan.block_size_for(format, inputs), headroom=rounds_input)
        # Only a linear layer can scale its input to make up for a smoothed weight.
        profile = self.profiles.get(str(name)) if rounds_input and not layer.others else None
        scale = None if profile is None else choose_input_scale(matrix, profile, grid)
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

    def _rewire_linears(self, layer: Layer, narrowed: Narrowed, format: WeightFormat) -> None:
        for node in layer.linears:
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

    def _rewire_others(self, layer: Layer, narrowed: Narrowed, format: WeightFormat) -> None:
        if not layer.others:
            return
        shape = dims(tensor_of(layer.weight))
        build = Builder.before(layer.others[0][0])
        restored = dequantize.write(
            build, narrowed.weight, narrowed.scales, format, narrowed.block_size, shape
        )
        for node, index in layer.others:
            node.replace_input_with(index, restored)
        if self.plan.activations == "int8":
            self.log.decline("int8 activations", layer.name, "only linear layers compute in integers")

    def _describe(self, model: ir.Model, layers: list[Layer]) -> None:
        done, considered = " ".join(self.log.applied), {layer.weight for layer in layers}
        for kind in dict.fromkeys(layer.kind for layer in layers if not layer.linears):
            if kind in done:
                self.log.notes.append(
                    f"{kind.capitalize()} are stored narrow and widened at load: smaller on disk, not faster"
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
                    reason = f"it is read by {', '.join(sorted(readers))}, not by a float32 layer of the main graph"
                    self.log.decline(f"{self.plan.weights} weights", name, reason)
