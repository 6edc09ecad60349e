"""Rewrites a model of whole sequences as a decoder's step: a batch of one, in which sequences follow each other."""

from __future__ import annotations

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import onnx_ir as ir

from tensorsmith.compiler.export.as_decoder import attention
from tensorsmith.compiler.export.as_decoder.flow import from_tokens
from tensorsmith.compiler.export.as_decoder.head import pick_rows
from tensorsmith.compiler.export.as_decoder.ports import Ports, take_one_sequence
from tensorsmith.compiler.export.as_decoder.positions import Limit, study_positions
from tensorsmith.compiler.export.as_decoder.probe import SHORT_LENGTHS, open_probe
from tensorsmith.compiler.export.as_decoder.sizes import Size, find_measurements
from tensorsmith.dialect import DOMAIN, VERSION
from tensorsmith.graph import builder
from tensorsmith.graph.checking import infer_shapes, prune
from tensorsmith.passes.recognise import Recognise


@dataclass(frozen=True)
class Step:
    model: ir.Model
    context: Limit
    picks_early: bool
    """Whether the output head runs on the wanted rows alone."""


def make_step(
    model: ir.Model,
    ports: Ports,
    *,
    from_onnx: bool,
    vocabulary: int,
    usual: int,
    bound: Limit | None,
    scratch: Path,
) -> Step:
    # Layers and tables get their names before the clean-up can fold a weight.
    model = Recognise(from_onnx=from_onnx)(model).model
    graph, model.opset_imports[DOMAIN] = model.graph, VERSION
    take_one_sequence(model, ports)
    layers = attention.find_attention(model, from_onnx)
    attention.look_up_angles(graph)

    measured = find_measurements(graph)
    operands = [
        value
        for node in layers
        for index in range(3)
        for value in attention.origins(builder.required(node, index))
    ]
    random = np.random.default_rng(0)
    with open_probe(model, [*measured, *operands], scratch) as probe:
        samples = [probe(random.integers(0, vocabulary, length)) for length in SHORT_LENGTHS]
    heads = {node: attention.read_heads(node, samples[-1], SHORT_LENGTHS[-1]) for node in layers}
    # With this, what follows from the length can be run at any length without running the layers.
    from_ids = from_tokens(graph)
    for value in measured:
        if value in from_ids and (size := Size.fit([seen[value] for seen in samples])):
            builder.replace(value, size.write(builder.Builder(graph, value.producer())))
    prune(model)

    positions = study_positions(model, layers, usual, bound, scratch)
    for node, shape in reversed(heads.items()):
        attention.make_causal(node, replace(shape, window=positions.windows[node]), samples[-1])
    positions.rewrite(graph)
    prune(model)
    infer_shapes(model)
    picks_early = pick_rows(graph, vocabulary)
    prune(model)
    infer_shapes(model)
    return Step(model, positions.context, picks_early)
