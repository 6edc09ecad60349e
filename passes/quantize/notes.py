"""Writes into the log what `quantize` did to each kind of layer, and what it left alone."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Sequence

import onnx_ir as ir

from tensorsmith.dialect import DOMAIN
from tensorsmith.graph.builder import tensor_of
from tensorsmith.passes import naming
from tensorsmith.passes.base import PassLog
from tensorsmith.passes.quantize.choices import Choice
from tensorsmith.passes.quantize.encoding import FEWEST_ROWS, Encoded
from tensorsmith.passes.quantize.layers import EXPERT_STACKS, LINEAR_LAYERS, Layer
from tensorsmith.passes.quantize.plan import INTEGER_FORMATS, WITHOUT_DATA, WeightPlan

WORTH_A_MENTION_BYTES = 64 << 10
COMPUTED_NARROW = (LINEAR_LAYERS, EXPERT_STACKS)


def describe_methods(log: PassLog, plan: WeightPlan, done: Sequence[tuple[Layer, Choice, Encoded]]) -> None:
    methods: Counter[tuple[str, str]] = Counter()
    starved: dict[str, dict[str, None]] = {}
    for layer, choice, encoded in done:
        if choice.format not in INTEGER_FORMATS:
            continue
        if encoded.starved and layer.kind == EXPERT_STACKS:
            names = (f"{layer.name}.{expert}" for expert in encoded.starved)
            starved.setdefault(WITHOUT_DATA[choice.method], {}).update(dict.fromkeys(names))
        elif encoded.starved:
            choice = choice.without_data(f"calibration gave {layer.name} under {FEWEST_ROWS} usable rows")
        but = ", though" if choice.needs_data else ", since"
        how = f"{choice.method}{but} {choice.remark}" if choice.remark else choice.method
        methods[f"{choice.format} {layer.kind}", how] += 1
    log.notes += [f"Method for {count} of the {kind}: {how}" for (kind, how), count in methods.items()]
    for method, experts in starved.items():
        log.notes.append(
            f"Calibration routed under {FEWEST_ROWS} tokens to {len(experts)} of the experts, which got {method} "
            f"instead: {naming.listed(list(experts))}. More or more varied data would reach them"
        )
    for kind in dict.fromkeys(layer.kind for layer, _, _ in done if layer.kind not in COMPUTED_NARROW):
        log.notes.append(
            f"{kind.capitalize()} are stored narrow and widened at load: smaller on disk, not faster"
        )
    if any(choice.input_precision != "float" for _, choice, _ in done):
        who = "The cpu target quantizes" if plan.activations == "auto" else "Every target quantizes"
        log.notes.append(
            f"{who} the activations of integer layers to int8 as they run, with a scale for each block of each row"
        )


def decline_the_rest(
    log: PassLog, plan: WeightPlan, model: ir.Model, considered: Collection[ir.Value]
) -> None:
    for graph in model.graphs():
        for name, weight in graph.initializers.items():
            tensor = tensor_of(weight)
            readers = {node.op_type for node in weight.consumers() if node.domain != DOMAIN}
            large = tensor.dtype.is_floating_point() and tensor.nbytes >= WORTH_A_MENTION_BYTES
            if large and readers and weight not in considered:
                reason = (
                    f"it is read by {', '.join(sorted(readers))}, not by a float32 layer of the main graph"
                )
                log.decline(f"{plan.weights} weights", name, reason)
