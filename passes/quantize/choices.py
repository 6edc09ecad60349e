"""Decides each layer's precision and method. Calibration and the pass both ask here, so they agree."""

from __future__ import annotations

from dataclasses import dataclass, replace

import onnx_ir as ir

from tensorsmith.dialect.linear import InputPrecision
from tensorsmith.dialect.weight_formats import Method, WeightFormat
from tensorsmith.graph.builder import tensor_of
from tensorsmith.graph.tensors import dims
from tensorsmith.passes import naming, ranges
from tensorsmith.passes.base import PassLog
from tensorsmith.passes.quantize.blocks import Grid
from tensorsmith.passes.quantize.layers import Layer, find_layers
from tensorsmith.passes.quantize.plan import SCALED_FORMATS, WIDTH_ORDER, WITHOUT_DATA, WeightPlan
from tensorsmith.passes.quantize.roles import Role, find_roles


@dataclass(frozen=True)
class Choice:
    format: WeightFormat
    block_size: int = 0
    input_precision: InputPrecision = "float"
    method: Method = "rtn"
    shared: bool = False
    """A table or another operator reads the weight too, so it must go on standing for the source's values."""
    remark: str = ""
    """Why it gets less than the method in full, if it does."""
    by_row: bool = False
    static: bool = False
    """Calibration gives its input one scale, for a GPU to round it with."""

    @property
    def grid(self) -> Grid:
        format = self.format
        if format == "fp32" or format == "fp16":
            raise ValueError(f"{format} has no grid")
        return Grid(format, self.block_size, self.input_precision in ("auto", "int8"), self.by_row)

    @property
    def needs_data(self) -> bool:
        """Whether its method does."""
        return self.method in WITHOUT_DATA

    def without_data(self, remark: str) -> Choice:
        return replace(self, method=WITHOUT_DATA[self.method], remark=remark) if self.needs_data else self


def choose(
    model: ir.Model, plan: WeightPlan, log: PassLog, *, from_onnx: bool, has_data: bool
) -> list[tuple[Layer, Choice]]:
    layers = find_layers(model.graph, from_onnx)
    roles = find_roles(model, layers)
    spared: dict[Role, list[str]] = {}
    chosen = []
    for layer in layers:
        role = roles.get(layer.key)
        default = max(plan.weights, role.narrowest, key=WIDTH_ORDER.index) if role else plan.weights
        asked = {plan.precision_of(module, default) for module in layer.modules}
        wanted = max(asked, key=WIDTH_ORDER.index)
        if role and asked != set(map(plan.precision_of, layer.modules)):
            spared.setdefault(role, []).append(layer.name)
        if len(asked) > 1:
            log.notes.append(f"{layer.name} share one weight, which takes the widest asked of them: {wanted}")
        sizes = {plan.asked_block_size([module]) for module in layer.modules}
        if len(sizes) > 1 and wanted in SCALED_FORMATS:
            size = plan.asked_block_size(layer.modules)
            log.notes.append(
                f"{layer.name} are one product, which takes the smallest block asked of any: {size}"
            )
        elif wanted not in SCALED_FORMATS and sizes != {plan.block_size}:
            log.decline("a block size", layer.name, f"its weights are {wanted}, which has no blocks")
        chosen.append((layer, choice_for(layer, _fitting(layer, wanted, log), plan, has_data=has_data)))
    for role, names in spared.items():
        log.notes.append(
            f"Kept in {role.narrowest}: {naming.listed(names)}. Such layers {role.reason}. "
            "Name them under `layers` for another precision"
        )
    return chosen


def _fitting(layer: Layer, wanted: WeightFormat, log: PassLog) -> WeightFormat:
    if wanted == "fp32":
        return wanted
    largest = ranges.peak(tensor_of(layer.weight))
    reason = ranges.why_not_finite(largest) or (ranges.why_not_fp16(largest) if wanted == "fp16" else None)
    if reason is None:
        return wanted
    log.decline(f"{wanted} weights", layer.name, f"kept wider, in fp32: {reason}")
    return "fp32"


def choice_for(layer: Layer, format: WeightFormat, plan: WeightPlan, *, has_data: bool) -> Choice:
    if format in ("fp32", "fp16"):
        return Choice(format)
    plan = replace(plan, block_size=plan.asked_block_size(layer.modules))
    block_size = plan.block_size_for(format, dims(layer.matrix)[1])
    choice = Choice(
        format, block_size, method=plan.method_for(format, has_data=has_data), by_row=plan.by_row(format)
    )
    if not (layer.linears or layer.mixtures):
        return choice.without_data("only linear layers and experts are calibrated")
    choice = replace(
        choice,
        input_precision="float" if plan.gpu_only else plan.input_precision_for(format),
        shared=bool(layer.others) or layer.tied,
        static=plan.static and format == plan.activations and choice.by_row and bool(layer.linears),
    )
    if not has_data:
        return choice.without_data("there is no calibration data")
    if choice.shared and choice.needs_data:
        remark = "a weight that a table or another operator shares takes no input scale"
        return choice.without_data(remark) if choice.method == "smooth" else replace(choice, remark=remark)
    return choice
