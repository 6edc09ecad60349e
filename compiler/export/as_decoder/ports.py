"""Tells what each input and output of a language model is for, and turns its inputs into those of a step."""

from __future__ import annotations

import re
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from tensorsmith.compiler.export.as_decoder.refusal import Refusal
from tensorsmith.decoder import INPUT_IDS, LOGIT_ROWS, LOGITS, POSITIONS
from tensorsmith.graph.builder import Builder, replace
from tensorsmith.signature import Array, Batch, TensorSpec

TOKENS = "tokens"
PAST_OPERANDS = (4, 5)


@dataclass(frozen=True)
class Ports:
    ids: TensorSpec
    positions: list[TensorSpec]
    masks: list[TensorSpec]
    pasts: list[TensorSpec]
    logits: str

    @property
    def axis_names(self) -> dict[str, str]:
        """What a decoder calls each dynamic axis of the ids."""
        pairs = zip(self.ids.shape, ("batch", "sequence"), strict=True)
        return {own: name for own, name in pairs if isinstance(own, str)}

    def feeds(self, sequence: Array) -> Batch:
        """The model's own inputs for one sequence from its start, with no padding."""
        rows = {self.ids: sequence} | dict.fromkeys(self.positions, np.arange(len(sequence)))
        rows |= dict.fromkeys(self.masks, np.ones_like(sequence))
        return {spec.name: _empty(spec) for spec in self.pasts} | {
            spec.name: (row[None] if len(spec.shape) == 2 else row).astype(spec.dtype)
            for spec, row in rows.items()
        }


def find_ports(graph: ir.Graph) -> Ports:
    pasts = [_spec(value) for value in graph.inputs if _is_past(value)]
    others = [_spec(value) for value in graph.inputs if not _is_past(value)]
    masks = [spec for spec in others if "mask" in spec.name.lower() and len(spec.shape) == 2]
    integers = [spec for spec in others if spec.dtype in ("int32", "int64") and spec not in masks]
    positions = [spec for spec in integers if "pos" in spec.name.lower() and len(spec.shape) in (1, 2)]
    candidates = [spec for spec in integers if len(spec.shape) == 2]
    if not candidates:
        raise Refusal("none of its inputs is token ids, which are int32 or int64 [batch, sequence]")
    ids = min(candidates, key=lambda spec: (spec in positions, spec.name != INPUT_IDS))
    positions = [spec for spec in positions if spec != ids]
    if extra := [repr(spec.name) for spec in others if spec not in (ids, *positions, *masks)]:
        raise Refusal(
            f"it takes {', '.join(extra)} beside the token ids {ids.name!r}. A decoder may also take positions, "
            "with `pos` in their name, a [batch, sequence] mask, with `mask` in its name, and past keys and values"
        )
    for spec in (ids, *positions, *masks):
        if isinstance(spec.shape[-1], int):
            raise Refusal(f"the sequence axis of its input {spec.name!r} is fixed at {spec.shape[-1]}")
        if isinstance(spec.shape[0], int) and spec.shape[0] != 1:
            raise Refusal(f"the batch of its input {spec.name!r} is fixed at {spec.shape[0]}, and not at 1")
    return Ports(ids, positions, masks, pasts, _find_logits(graph))


def take_one_sequence(model: ir.Model, ports: Ports) -> None:
    """Gives `model` the inputs of a step. It reads only the ids so far, as one sequence, and gives its logits."""
    graph = model.graph
    given = {value.name: value for value in graph.inputs}
    logits = next(value for value in graph.outputs if value.name == ports.logits)
    graph.inputs.clear()
    graph.outputs.clear()
    graph.outputs.append(logits)
    build = Builder(graph, graph[0])
    sizes = {own: 1 if name == "batch" else TOKENS for own, name in ports.axis_names.items()}
    for value in (*graph.initializers.values(), *(value for node in graph for value in node.outputs)):
        if value.name in (INPUT_IDS, POSITIONS, LOGIT_ROWS, LOGITS):
            value.name = build.fresh(str(value.name))
        if value.shape is not None:
            value.shape = ir.Shape([s if isinstance(s, int) else sizes.get(str(s)) for s in value.shape])
    for name, axis in ((INPUT_IDS, TOKENS), (POSITIONS, TOKENS), (LOGIT_ROWS, "rows")):
        graph.inputs.append(ir.val(name, ir.DataType.INT64, [axis]))

    ids, (zero, one) = graph.inputs[0], (build.constant(each, np.int64) for each in (0, 1))
    places = build.Range(zero, build.Squeeze(build.Shape(ids), build.ints(0)), one)
    rows = {ports.ids: ids} | dict.fromkeys(ports.positions, places)
    for spec, row in (rows | dict.fromkeys(ports.masks, build.Expand(one, build.Shape(ids)))).items():
        new = build.Unsqueeze(row, build.ints(0)) if len(spec.shape) == 2 else row
        new = build.Cast(new, to=given[spec.name].dtype)
        new.shape = ir.Shape([1, TOKENS] if len(spec.shape) == 2 else [TOKENS])
        replace(given[spec.name], new)
    for spec in ports.pasts:
        for node, index in tuple(given[spec.name].uses()):
            if node.op_type == "Attention" and index in PAST_OPERANDS:
                node.replace_input_with(index, None)
        replace(given[spec.name], build.constant(_empty(spec), spec.dtype))


def _spec(value: ir.Value) -> TensorSpec:
    shape = tuple(size if isinstance(size, int) else str(size) for size in value.shape or ())
    return TensorSpec(str(value.name), value.dtype.numpy().name if value.dtype else "", shape)


def _is_past(value: ir.Value) -> bool:
    match _spec(value).shape:
        case (1 | str(), int(), str(), int()):
            return bool(re.search("past|cache", str(value.name), re.IGNORECASE)) or any(
                node.op_type == "Attention" and index in PAST_OPERANDS for node, index in value.uses()
            )
    return False


def _empty(past: TensorSpec) -> Array:
    return np.zeros((1, int(past.shape[1]), 0, int(past.shape[3])), past.dtype)


def _find_logits(graph: ir.Graph) -> str:
    specs = [spec for spec in map(_spec, graph.outputs) if len(spec.shape) == 3 and "float" in spec.dtype]
    if not specs:
        raise Refusal("none of its outputs is logits, which are floats [batch, sequence, vocabulary]")
    return min(specs, key=lambda spec: (spec.name != LOGITS, LOGITS not in spec.name.lower())).name
