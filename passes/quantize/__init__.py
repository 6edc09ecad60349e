"""`quantize`: narrows the weights of products, experts, convolutions and recurrent layers, and layers' inputs."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping, Sequence

import onnx_ir as ir

from tensorsmith.dialect.weight_formats import WeightFormat
from tensorsmith.graph.builder import Builder, tensor_of
from tensorsmith.passes import naming
from tensorsmith.passes.base import LossyPass, PassLog, Stored
from tensorsmith.passes.quantize import notes
from tensorsmith.passes.quantize.choices import Choice, choose
from tensorsmith.passes.quantize.decoding import weight_error
from tensorsmith.passes.quantize.encoding import Encoded, encode
from tensorsmith.passes.quantize.layers import Layer, find_layers
from tensorsmith.passes.quantize.plan import WeightPlan
from tensorsmith.passes.quantize.rewiring import install

KEY = ("passes", "quantize")


class Quantize(LossyPass):
    name = "quantize"
    unit = "layer"

    def __init__(self, plan: WeightPlan, *, from_onnx: bool) -> None:
        super().__init__()
        self.plan = plan
        self.from_onnx = from_onnx
        self.calibrated: Mapping[str, Encoded] | None = None
        """What calibration made of each layer that needs data, by the layer's key."""
        self._encoded: dict[str, Encoded] = {}
        """The last whole run's results, which restricted copies reuse."""

    def check_names(self, model: ir.Model) -> None:
        names = dict.fromkeys(
            module for layer in find_layers(model.graph, self.from_onnx) for module in layer.modules
        )
        naming.require_matches(self.plan.skip, list(names), "layer", (*KEY, "skip"))
        naming.require_matches(self.plan.layers, list(names), "layer", (*KEY, "layers"))
        naming.require_matches(self.plan.block_sizes, list(names), "layer", (*KEY, "block_sizes"))

    def choices(self, model: ir.Model, *, has_data: bool) -> list[tuple[Layer, Choice]]:
        """What the pass would do to each layer."""
        return choose(model, self.plan, PassLog(self.name), from_onnx=self.from_onnx, has_data=has_data)

    def tied_precisions(self, model: ir.Model) -> dict[ir.Value, WeightFormat]:
        """The precision that it would give each weight that is also a table."""
        if not any(layer.lookups for layer in find_layers(model.graph, self.from_onnx)):
            return {}
        return {
            layer.weight: each.format for layer, each in self.choices(model, has_data=False) if layer.lookups
        }

    def remedy(self, harmful: Sequence[Stored]) -> str:
        modules = [module for layer in harmful for module in layer.name.split(" + ")]
        advice = f"Leave it out with `quantize: {{skip: {json.dumps([*self.plan.skip, *modules])}}}`"
        if any(layer.precision in ("int4", "fp8") for layer in harmful):
            advice += ", or give it int8 under `layers`"
        if self.plan.activations != "float" and any(layer.precision != "fp16" for layer in harmful):
            data = "`data.calibration`, " if self.calibrated is None and self.plan.reads_data else ""
            blocks = "more varied calibration data" if self.plan.static else "a smaller `block_size`"
            advice += f". If its inputs have outliers, try {data}{blocks} or `activations: float`"
        return advice

    def rewrite(self, model: ir.Model) -> None:
        build, done = Builder(model.graph), []
        chosen = choose(
            model, self.plan, self.log, from_onnx=self.from_onnx, has_data=self.calibrated is not None
        )
        if self.only is None:
            self._encoded = dict(self.calibrated or {})
        for layer, choice in chosen:
            if self.only is not None and layer.name not in self.only:
                continue
            if choice.format == "fp32":
                self._count(layer, choice, tensor_of(layer.weight).nbytes)
                continue
            if layer.key not in self._encoded:
                self._encoded[layer.key] = encode(layer.matrix, choice)
            encoded = self._encoded[layer.key]
            self._count(layer, choice, encoded.nbytes, weight_error(layer.matrix, choice, encoded))
            self.log.applied[f"{choice.format} {layer.kind}"] += 1
            if encoded.input_scale is not None:
                self.log.applied["smoothed layers"] += 1
            if layer.lookups:
                self.log.notes.append(
                    f"{layer.name} and the table tied to it are stored once, in {choice.format}"
                )
            if encoded.input_step and encoded.input_step.acceptable:
                self.log.applied[f"calibrated {self.plan.activations} inputs"] += 1
            notes.decline_activations(self.log, self.plan, layer, choice, encoded)
            install(build, layer, choice, encoded)
            done.append((layer, choice, encoded))
        notes.describe_methods(self.log, self.plan, done)
        notes.describe_targets(self.log, self.plan, done)
        notes.decline_the_rest(self.log, self.plan, model, {layer.weight for layer, _ in chosen})

    def _count(self, layer: Layer, choice: Choice, after: int, error: float | None = None) -> None:
        """A mixture's two stacks have one name, and make one entry."""
        before, stored = tensor_of(layer.weight).nbytes, self.log.stored
        if stored and (stored[-1].name, stored[-1].precision) == (layer.name, choice.format):
            last = stored.pop()
            if error is not None and last.error is not None:
                squares = before * error**2 + last.bytes_before * last.error**2
                error = math.sqrt(squares / (before + last.bytes_before))
            before, after = before + last.bytes_before, after + last.bytes_after
        stored.append(Stored(layer.name, choice.format, before, after, error))
